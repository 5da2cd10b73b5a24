"""torch: chooses the CPU engine, the GPU paths, a graph operator or the portable expressions.

Shortcuts run only on plain tensors. Whatever is traced, transformed or subclassed gets ordinary
torch operations, which every such system understands.
"""

import torch

from attnmask._arrays import Array, Target, is_plain_tensor
from attnmask._backends import portable
from attnmask._backends.arguments import Memory, check_distinct_cells, check_overlap
from attnmask._backends.on_torch import autograd, cpu, cpu_attention, gpu, graph
from attnmask._layout.grid import Grid


def _on_cpu(x: Array, grid: Grid) -> bool:
    """Whether the CPU engine can serve: a plain CPU tensor, and a mask that is not on a GPU."""
    return bool(is_plain_tensor(x) and x.is_cpu and (grid.diagonals or cpu.can_read(grid)))


def build(grid: Grid, target: Target) -> Array:
    if grid.static:
        sample = torch.empty(0, dtype=torch.bool, device=target.device)
        if _on_cpu(sample, grid):
            return cpu.build(grid)
    return portable.build(grid, target)


def check_out(scores: Array, out: Array) -> None:
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise ValueError(
            "out is a leaf tensor that requires grad, which autograd cannot overwrite; "
            "leave out= out, or call this under torch.no_grad()"
        )
    if not (is_plain_tensor(out) and is_plain_tensor(scores)):
        return
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode and is read-only here; pass a clone")
    if not out.is_contiguous():
        check_distinct_cells(out.shape, out.stride())
    if out is not scores and not out.is_meta:
        check_overlap(_memory(scores), _memory(out))


def _memory(x: Array) -> Memory:
    size = x.element_size()
    return Memory(x.data_ptr(), tuple(x.shape), tuple(size * s for s in x.stride()), size)


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    if not _on_cpu(scores, grid):
        return (portable.apply if scores.is_cpu else gpu.apply)(scores, grid, fill, out)
    if (out is None or out is scores) and (
        done := cpu.apply_small(scores, grid, fill, out)
    ) is not None:
        return done
    return autograd.apply(cpu, scores, grid, fill, out)


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    if not _on_cpu(scores, grid):
        return (portable.softmax if scores.is_cpu else gpu.softmax)(scores, grid, out)
    return autograd.softmax(cpu, scores, grid, out)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    if _on_cpu(q, grid) and is_plain_tensor(k) and is_plain_tensor(v):
        if not autograd.tracked(q, k, v):
            return cpu_attention.forward(q, k, v, grid, scale)
        return autograd.Attention.apply(q, k, v, cpu_attention, grid, scale)  # type: ignore[no-any-return]
    if not q.is_cpu:
        return gpu.attention(q, k, v, grid, scale)
    if graph.can_serve(grid):
        return graph.attention(q, k, v, grid, scale)
    with torch.autocast("cpu", enabled=False):
        return portable.attention(q, k, v, grid, scale)
