"""torch: chooses the CPU engine, the GPU paths, a graph operator or the portable expressions.

Shortcuts run only on plain tensors. Whatever is traced, transformed or subclassed gets ordinary
torch operations, which every such system understands.
"""

from typing import Any

import torch

from attnmask._arrays import Array, Target, is_dtensor, is_plain_tensor, is_traced
from attnmask._backends import portable
from attnmask._backends.arguments import Memory, check_distinct_cells, check_overlap
from attnmask._backends.on_torch import autograd, cpu
from attnmask._backends.on_torch.cpu import attention as cpu_attention
from attnmask._backends.on_torch.cpu.select import CPU
from attnmask._layout.grid import Grid


def _on_cpu(grid: Grid, x: Array, y: Array, z: Array = None) -> bool:
    """Whether the CPU engine can serve: plain CPU tensors, and a mask that is not on a GPU."""
    return is_plain_tensor(x, y, z) and x.is_cpu and (grid.diagonals is not None or grid.readable)


def _sharded() -> Any:
    """The DTensor engine, imported on first use: `torch.distributed` is slow to load."""
    import attnmask._backends.on_torch.sharded as sharded

    return sharded


def _gpu() -> Any:
    import attnmask._backends.on_torch.gpu as gpu

    return gpu


def _draws(grid: Grid, device: Any) -> bool:
    """Whether the CPU engine can make a mask's array for a device."""
    if is_traced() or not (grid.diagonals or grid.readable):
        return False
    if device is None:  # `set_default_device` and `with torch.device` work through a function mode
        return not torch._C._len_torch_function_stack() and torch._C._get_default_device() == "cpu"
    return bool(device == ("cpu" if type(device) is str else CPU.device))


def build(grid: Grid, target: Target) -> Array:
    return cpu.build(grid) if _draws(grid, target.device) else portable.build(grid, target)


def bias(grid: Grid, target: Target, dtype: Any, fill: float) -> Array:
    if _draws(grid, target.device):
        return cpu.bias(grid, dtype, fill)
    return portable.bias(grid, target, dtype, fill, apply)


def check_out(scores: Array, out: Array) -> None:
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise ValueError(
            "out is a leaf tensor that requires grad, which autograd cannot overwrite; "
            "leave out= out, or call this under torch.no_grad()"
        )
    if not is_plain_tensor(out, scores, negated=True):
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
    if not _on_cpu(grid, scores, out):
        if is_dtensor(scores):
            return _sharded().apply(scores, grid, fill, out)
        return (portable if scores.is_cpu else _gpu()).apply(scores, grid, fill, out)
    if (out is None or out is scores) and (
        done := cpu.apply_small(scores, grid, fill, out)
    ) is not None:
        return done
    return autograd.apply(cpu, scores, grid, fill, out)


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    if not _on_cpu(grid, scores, out):
        if is_dtensor(scores):
            return _sharded().softmax(scores, grid, out)
        return (portable if scores.is_cpu else _gpu()).softmax(scores, grid, out)
    return autograd.softmax(cpu, scores, grid, out)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    import attnmask._backends.on_torch.graph as graph  # any call lets an exported program load

    if _on_cpu(grid, q, k, v):
        if not autograd.tracked(q, k, v):
            return cpu_attention.forward(q, k, v, grid, scale)
        return autograd.Attention.apply(q, k, v, cpu_attention, grid, scale)  # type: ignore[no-any-return, no-untyped-call]
    if is_dtensor(q) or is_dtensor(k) or is_dtensor(v):
        return _sharded().attention(q, k, v, grid, scale)  # type: ignore[no-any-return]
    if not q.is_cpu:
        return _gpu().attention(q, k, v, grid, scale)  # type: ignore[no-any-return]
    if graph.can_serve(grid):
        return graph.attention(q, k, v, grid, scale)
    with torch.autocast("cpu", enabled=False):
        return portable.attention(q, k, v, grid, scale)


def merge(outputs: list[Array], lses: list[Array]) -> tuple[Array, Array]:
    merged = None
    if outputs[0].is_cpu and is_plain_tensor(*outputs, *lses):
        merged = cpu_attention.merge(outputs, lses)
    return merged or portable.merge(outputs, lses)
