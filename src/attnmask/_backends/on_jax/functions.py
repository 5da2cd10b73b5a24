"""A user's `from_function` as a value: what it computes is static, what it closes over is traced.

The tile loops are traced once and cached, and their gradient is traced later still. A bare closure
would go stale in that cache, or carry a tracer out of its transformation.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from attnmask._arrays import Array
from attnmask._backends.on_jax.sharding import TRACED
from attnmask._layout.cells import checked
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors


@dataclass(frozen=True)
class _Rule:
    """A function of one cell, equal to any that prints the same."""

    text: str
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


def traced_functions(grid: Grid) -> dict[int, Any]:
    """Each function in a mask as a pytree, by the index of its instruction."""
    vectors, position = Vectors(grid, TRACED), jnp.zeros((1, 1, 1), int)
    functions = {}
    for index, instruction in enumerate(grid.code.body):
        if instruction[0] == "fn":
            closed = jax.make_jaxpr(checked(instruction[1], vectors))(position, position)
            rule = _Rule(str(closed.jaxpr), jax.sharding.get_abstract_mesh(), closed.jaxpr)
            functions[index] = jax.tree_util.Partial(rule, closed.consts)
    return functions
