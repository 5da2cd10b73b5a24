"""DTensor: each process runs the ordinary operation on its shard, placed at global positions."""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from attnmask._arrays import Array, wide_dtype
from attnmask._backends import on_torch as local
from attnmask._backends import portable
from attnmask._backends.on_torch.autograd import tracked
from attnmask._layout.grid import Grid
from attnmask._layout.parts import part_of


def _spans(name: str, x: Array) -> list[slice]:
    """What this process holds of each axis. Shards are cut as by `torch.chunk`."""
    spans, mesh = [slice(0, size) for size in x.shape], x.device_mesh
    place = mesh.get_coordinate()
    if place is None:
        raise ValueError(f"this process is not in the mesh of {name}; call this only where it is")
    for axis, placement in enumerate(x.placements):
        if type(placement) is Shard:
            span = spans[placement.dim]
            size = -(-(span.stop - span.start) // mesh.size(axis))
            start = min(span.start + place[axis] * size, span.stop)
            spans[placement.dim] = slice(start, min(start + size, span.stop))
        elif not placement.is_replicate():
            raise ValueError(
                f"{name} is a DTensor with the placement {placement!r}, whose local values are not "
                "a block of the whole; redistribute it to Shard or Replicate first"
            )
    expected, shape = [span.stop - span.start for span in spans], list(x.to_local().shape)
    if shape != expected:
        raise ValueError(
            f"{name} has a local shard of shape {shape} where its placements imply {expected}, so "
            "its positions are unknown; cut shards as torch.chunk does, or use to_local() and .at"
        )
    return spans


def _whole(part: Array, like: Array, shape: tuple[int, ...]) -> Array:
    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return DTensor.from_local(
        part.contiguous(),
        like.device_mesh,
        like.placements,
        shape=torch.Size(shape),
        stride=strides,
    )


def _check_mesh(name: str, x: Array, other: str, reference: Array) -> None:
    both = isinstance(x, DTensor) and isinstance(reference, DTensor)
    if not both or x.device_mesh != reference.device_mesh:
        raise TypeError(
            f"{name} and {other} must both be DTensors on one mesh, or neither; "
            "convert one with distribute_tensor or full_tensor()"
        )


def check_out(scores: Array, out: Array) -> None:
    _check_mesh("out", out, "scores", scores)
    if out.placements != scores.placements:
        raise ValueError(
            f"out must have the placements of scores, {scores.placements}, got {out.placements}; "
            "redistribute it, or leave out= out"
        )
    with torch.no_grad():
        local.check_out(scores.to_local(), out.to_local())


def _on_shard(scores: Array, grid: Grid, out: Array, operation: Any) -> Array:
    spans, shard = _spans("scores", scores), scores.to_local()
    part = part_of(grid, spans[0], *spans[-2:])
    if out is None or tracked(scores, out):
        result = _whole(operation(shard, part, None), scores, scores.shape)
        return result if out is None else out.copy_(result)
    operation(shard, part, shard if out is scores else out.to_local())
    torch.autograd.graph.increment_version(out)
    return out


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    return _on_shard(scores, grid, out, lambda x, part, out: local.apply(x, part, fill, out))


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    split = [placement.is_shard(scores.ndim - 1) for placement in scores.placements]

    def across(x: Array, op: str) -> Array:
        """One number for each row, reduced over the processes that share the row."""
        parts = [Partial(op) if shares else Replicate() for shares in split]
        whole = DTensor.from_local(x, scores.device_mesh, parts)
        return whole.full_tensor(grad_placements=parts)

    def split_rows(x: Array, part: Grid, out: Array) -> Array:
        masked = local.apply(x.to(wide_dtype(torch, x.dtype)), part, -math.inf, None)
        some = torch.nn.functional.pad(masked.detach(), (0, 1), value=-math.inf)  # x may be empty
        top = across(some.amax(-1, keepdim=True), "max")
        weights = torch.exp(masked - torch.where(top == -math.inf, 0, top))
        total = across(weights.sum(-1, keepdim=True), "sum")
        weights = weights / torch.where(total == 0, 1, total)
        return portable.deliver(local.apply(weights.to(x.dtype), part, 0.0, None), out)

    def whole_rows(x: Array, part: Grid, out: Array) -> Array:
        return local.softmax(x, part, out) if x.numel() else portable.deliver(x * 0, out)

    return _on_shard(scores, grid, out, split_rows if any(split) else whole_rows)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    """The queries stay put. Each process gets all the keys of its batch rows and heads."""
    _check_mesh("k", k, "q", q)
    _check_mesh("v", v, "q", q)
    batch, heads, rows, _ = _spans("q", q)
    if any(placement.is_shard(3) for placement in q.placements):
        raise ValueError("q is sharded over its width; redistribute it over batch, heads or tokens")
    mesh, group = q.device_mesh, q.shape[1] // k.shape[1]
    ways = math.prod([mesh.size(i) for i, p in enumerate(q.placements) if p.is_shard(1)])
    even = k.shape[1] % ways == 0  # whether each process's query heads make up whole groups
    shared = [p.is_shard(2) or (p.is_shard(1) and not even) for p in q.placements]
    wanted, summed = (
        [other if is_shared else p for p, is_shared in zip(q.placements, shared, strict=True)]
        for other in (Replicate(), Partial())
    )
    keys, values = (x.redistribute(mesh, wanted).to_local(grad_placements=summed) for x in (k, v))
    if not even:
        own = torch.arange(heads.start, heads.stop, device=keys.device) // group
        keys, values = keys[:, own], values[:, own]
    queries, part = q.to_local(), part_of(grid, batch, rows, slice(0, grid.kv_len))
    if queries.numel():
        output, lse = local.attention(queries, keys, values, part, scale)
    else:
        output, lse = portable.nothing_seen(queries, keys, values)
    return _whole(output, q, (*q.shape[:3], v.shape[3])), _whole(lse, q, q.shape[:3])
