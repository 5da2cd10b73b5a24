"""Attention as one operator in a compiled graph, so that the graph does not depend on the plan."""

import ast
import functools
import operator
from typing import Any

import torch
from torch import Tensor

from attnmask._arrays import Array, library_of, wide_dtype
from attnmask._backends.on_torch import banded
from attnmask._backends.on_torch.cpu import attention as cpu_attention
from attnmask._formula.formula import Atom, Formula
from attnmask._formula.leaves import thaw
from attnmask._layout.grid import Grid, GuardedGrid


def can_serve(grid: Grid) -> bool:
    """Whether a compiler is at work, on a mask that can be written down as text."""
    transformed = torch._C._are_functorch_transforms_active()
    return torch.compiler.is_compiling() and not transformed and not grid.code.functions


def _plain(node: Any) -> Any:
    """Tuples of constants. torch.compile makes a symbol of any int that it has seen change."""
    if isinstance(node, tuple):
        return tuple([_plain(child) for child in node])
    return operator.index(node) if type(node) is int else node


@functools.lru_cache(maxsize=128)
def _from_text(text: str) -> Formula:
    program, *rest = ast.literal_eval(text)
    return Formula(tuple(x if isinstance(x, str) else Atom(*x) for x in program), *rest)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    values = [thaw(leaf) for leaf in grid.leaves]
    kinds = "".join(["-" if x is None else "t" if library_of(x) else "i" for x in values])
    tensors = [x if isinstance(x, Tensor) else torch.tensor(x) for x in values if library_of(x)]
    ints = [x for x in values if x is not None and not library_of(x)]
    return _forward(q, k, v, tensors, ints, kinds + " " + repr(_plain(grid.formula)), scale)  # type: ignore[no-any-return]


def _grid(q: Tensor, k: Tensor, tensors: list[Tensor], ints: list[int], mask: str) -> Grid:
    kinds, _, text = mask.partition(" ")
    arrays = (int(x) if x.ndim == 0 and x.is_cpu else x for x in tensors)
    sources: dict[str, Any] = {"t": arrays, "i": iter(ints), "-": iter(())}
    leaves = tuple(next(sources[kind], None) for kind in kinds)
    return GuardedGrid(_from_text(text), leaves, q.shape[2], k.shape[2])


def _engine(q: Tensor) -> Any:
    return cpu_attention if q.is_cpu else banded


@torch.library.custom_op("attnmask::attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], ints: list[int], mask: str, scale: float
) -> tuple[Tensor, Tensor]:
    output, lse = _engine(q).forward(q, k, v, _grid(q, k, tensors, ints, mask), scale)
    return output.contiguous(), lse.contiguous()


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=wide_dtype(torch, q.dtype))
    return q.new_empty((*q.shape[:3], v.shape[3])), lse


@torch.library.custom_op("attnmask::attention_backward", mutates_args=())
def _backward(
    saved: list[Tensor],
    d_output: Tensor | None,
    d_lse: Tensor | None,
    tensors: list[Tensor],
    ints: list[int],
    mask: str,
    scale: float,
) -> list[Tensor]:
    q, k = saved[:2]
    grads = _engine(q).backward(*saved, d_output, d_lse, _grid(q, k, tensors, ints, mask), scale)
    return [grad.contiguous() for grad in grads]


@_backward.register_fake
def _(saved: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3])
    ctx.set_materialize_grads(False)  # an unused lse then costs nothing on the way back
    ctx.rest = inputs[4:]


def _differentiate(ctx: Any, d_output: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    saved, tensors, ints = ctx.saved_tensors[:5], list(ctx.saved_tensors[5:]), ctx.rest[0]
    grads = _backward(list(saved), d_output, d_lse, tensors, *ctx.rest)
    return *grads, [None] * len(tensors), None if ints else [], None, None


_forward.register_autograd(_differentiate, setup_context=_save)
