"""What arrays on several devices need: under Auto and Explicit meshes, and inside `shard_map`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from attnmask._arrays import Array, Target

TRACED = Target("jax", jax.numpy, None)  # inside a program, the compiler places arrays


class Machine(NamedTuple):
    """What a program is shaped for. Any shape gives the same result."""

    cpu: bool
    spread: bool  # batch rows may lie on different devices


ONE_CPU = Machine(cpu=True, spread=False)


def machine_of(*arrays: Array) -> Machine:
    """Where an operation on `arrays` will run, as far as a trace can tell."""
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        mesh = jax.sharding.get_abstract_mesh()
        local = jax.device_count() == 1 or (not mesh.empty and mesh.are_all_axes_manual)
        return Machine(jax.default_backend() == "cpu", not local)
    devices = max((x.sharding.device_set for x in arrays), key=len)
    return Machine(next(iter(devices)).platform == "cpu", len(devices) > 1)


def _explicit_mesh(tree: Any) -> Any:
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    return next((m for m in [jax.sharding.get_abstract_mesh(), *meshes] if m.explicit_axes), None)


def propagated(function: Callable[..., Any], result: Any, *args: Any) -> Any:
    """`function(*args)`, sharded like `result`. An Explicit mesh leaves the inside to the compiler.

    Under one, every gather would otherwise have to name the sharding of its own result.
    """
    mesh = _explicit_mesh(args)
    if mesh is None:
        return function(*args)
    result = jax.tree.map(lambda sharding: NamedSharding(mesh, sharding.spec), result)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=result)(*args)


def whole_rows(vector: Array, scores: Array) -> Array:
    """Keep all tokens of a vector on every device that holds `scores`, if there are any.

    The compiler would cut it like the queries, and then gather it again for the keys.
    """
    mesh = None if scores is None else jax.typeof(scores).sharding.mesh
    if mesh is None or not mesh.auto_axes or not isinstance(vector, jax.core.Tracer):
        return vector
    spec = PartitionSpec(PartitionSpec.UNCONSTRAINED, None)
    return jax.lax.with_sharding_constraint(vector, NamedSharding(mesh, spec))


def of_attention(q: Array) -> tuple[Any, Any]:
    """The shardings of the output and the log-sum-exp: those of the queries."""
    sharding = jax.typeof(q).sharding
    return (NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:3])),) * 2


def place_mask(cells: Callable[[Any], Array], leaves: Any, place: Any) -> Array:
    """`cells(leaves)`, made where `place` says."""
    result = propagated(cells, jax.typeof(0).sharding, leaves)
    if isinstance(place, NamedSharding) and not place.mesh.explicit_axes:
        result = jax.lax.with_sharding_constraint(result, place)  # a trace ignores `device_put`
    return result if place is None else jax.device_put(result, place)


@jax.custom_batching.custom_vmap
def greatest(x: Array) -> Array:
    """`x`; under `vmap`, the greatest. If mapped, `cond` runs both branches and loops copy."""
    return x


@greatest.def_vmap
def _(size: int, mapped: Any, x: Array) -> tuple[Array, bool]:
    return greatest(x.max(initial=x.dtype.type(0))), False


def varying_like(tree: Any, *sources: Any) -> Any:
    """Inside `shard_map`, mark arrays as differing along every axis that any of `sources` does."""

    def axes(x: Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying  # type: ignore[no-any-return]

    wanted = frozenset[Any]().union(*map(axes, jax.tree.leaves(sources)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(wanted - axes(x)), to="varying"), tree)
