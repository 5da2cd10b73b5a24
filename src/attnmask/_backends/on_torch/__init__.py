"""torch: chooses the CPU engine, the GPU paths, a graph operator or the portable expressions.

Shortcuts run only on plain tensors. Whatever is traced, transformed or subclassed gets ordinary
torch operations, which every such system understands.
"""

from typing import Any

import torch

from attnmask._arrays import Array, Target, is_dtensor, is_plain_tensor, is_traced
from attnmask._backends import portable
from attnmask._backends.arguments import Memory, check_distinct_cells, check_overlap
from attnmask._backends.on_torch import autograd, cpu, gpu, graph
from attnmask._backends.on_torch.cpu import attention as cpu_attention
from attnmask._layout.grid import Grid

_CPU = torch.device("cpu")


def _on_cpu(x: Array, grid: Grid) -> bool:
    """Whether the CPU engine can serve: a plain CPU tensor, and a mask that is not on a GPU."""
    return bool(is_plain_tensor(x) and x.is_cpu and (grid.diagonals or cpu.can_read(grid)))


def _sharded() -> Any:
    """The DTensor engine, imported on first use: `torch.distributed` is slow to load."""
    import attnmask._backends.on_torch.sharded as sharded

    return sharded


def _defaults_to_cpu() -> bool:
    """`torch.set_default_device` and `with torch.device(...)` work through a function mode."""
    return not torch._C._len_torch_function_stack() and torch._C._get_default_device() == "cpu"


def build(grid: Grid, target: Target) -> Array:
    device = target.device
    if device is None or type(device) is str:
        on_cpu = device == "cpu" or (device is None and not is_traced() and _defaults_to_cpu())
    else:
        on_cpu = device == _CPU
    if on_cpu and not is_traced() and (grid.diagonals or cpu.can_read(grid)):
        return cpu.build(grid)
    return portable.build(grid, target)


def check_out(scores: Array, out: Array) -> None:
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise ValueError(
            "out is a leaf tensor that requires grad, which autograd cannot overwrite; "
            "leave out= out, or call this under torch.no_grad()"
        )
    if not (is_plain_tensor(out) and is_plain_tensor(scores)):
        if is_dtensor(scores) or is_dtensor(out):
            _sharded().check_out(scores, out)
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
        if is_dtensor(scores):
            return _sharded().apply(scores, grid, fill, out)
        return (portable.apply if scores.is_cpu else gpu.apply)(scores, grid, fill, out)
    if (out is None or out is scores) and (
        done := cpu.apply_small(scores, grid, fill, out)
    ) is not None:
        return done
    return autograd.apply(cpu, scores, grid, fill, out)


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    if not _on_cpu(scores, grid):
        if is_dtensor(scores):
            return _sharded().softmax(scores, grid, out)
        return (portable.softmax if scores.is_cpu else gpu.softmax)(scores, grid, out)
    return autograd.softmax(cpu, scores, grid, out)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    if _on_cpu(q, grid) and is_plain_tensor(k) and is_plain_tensor(v):
        if not autograd.tracked(q, k, v):
            return cpu_attention.forward(q, k, v, grid, scale)
        return autograd.Attention.apply(q, k, v, cpu_attention, grid, scale)  # type: ignore[no-any-return, no-untyped-call]
    if is_dtensor(q) or is_dtensor(k) or is_dtensor(v):
        return _sharded().attention(q, k, v, grid, scale)  # type: ignore[no-any-return]
    if not q.is_cpu:
        return gpu.attention(q, k, v, grid, scale)
    if graph.can_serve(grid):
        return graph.attention(q, k, v, grid, scale)
    with torch.autocast("cpu", enabled=False):
        return portable.attention(q, k, v, grid, scale)
