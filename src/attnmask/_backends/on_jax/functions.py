"""A user's `from_function` as a value: what it computes is static, what it closes over is traced.

The tile loops are traced once and cached, and their gradient is traced later still. A bare closure
would go stale in that cache, or carry a tracer out of its transformation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from attnmask._arrays import Array
from attnmask._backends.on_jax.sharding import TRACED
from attnmask._formula.formula import Atom, Formula
from attnmask._layout.cells import checked
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors


@dataclass(frozen=True)
class _Rule:
    """A function of one cell, equal to any that prints the same and holds the same arrays."""

    text: str
    held: tuple[int, ...]
    mesh: Any  # the one it was traced under
    jaxpr: Any = field(compare=False)

    def __call__(self, constants: list[Array], q: Array, k: Array) -> Array:
        if not self.mesh.explicit_axes:
            return self._cells(constants, q, k)
        specs = ([x.aval.sharding.spec for x in self.jaxpr.constvars], jax.P(), jax.P())
        cells = jax.sharding.explicit_axes(
            self._cells, axes=self.mesh.explicit_axes, in_sharding=specs
        )
        return cells(constants, q, k)

    def _cells(self, constants: list[Array], q: Array, k: Array) -> Array:
        def cell(q: Array, k: Array) -> Array:
            positions = (x.reshape(1, 1, 1) for x in (q, k))
            return jax.core.eval_jaxpr(self.jaxpr, constants, *positions)[0].reshape(())

        return jnp.vectorize(cell)(q, k)


def _held(jaxpr: Any) -> Iterator[Array]:
    """The arrays in a program that its text leaves out, such as those of an inner `jit`."""
    for equation in jaxpr.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, Literal) and jnp.shape(x.val))
        for value in jax.tree.leaves(equation.params):
            if isinstance(value, ClosedJaxpr):
                yield from value.consts
            if isinstance(value, (ClosedJaxpr, Jaxpr)):
                yield from _held(value)


def without_functions(formula: Formula) -> Formula:
    """A cache key that a new lambda does not change. `traced_functions` supplies what it lacks."""
    program = [
        item._replace(text="", rule=("fn", None, *item.rule[2:]))
        if isinstance(item, Atom) and item.rule[0] == "fn"
        else item
        for item in formula.program
    ]
    return formula._replace(program=tuple(program))


def traced_functions(grid: Grid) -> dict[int, Any]:
    """Each function in a mask as a pytree, by the index of its instruction."""
    vectors, position = Vectors(grid, TRACED), jnp.zeros((1, 1, 1), int)
    functions = {}
    for index, instruction in enumerate(grid.code.body):
        if instruction[0] == "fn":
            closed = jax.make_jaxpr(checked(instruction[1], vectors))(position, position)
            jaxpr, mesh = closed.jaxpr, jax.sharding.get_abstract_mesh()
            rule = _Rule(str(jaxpr), tuple(map(id, _held(jaxpr))), mesh, jaxpr)
            functions[index] = jax.tree_util.Partial(rule, closed.consts)
    return functions
