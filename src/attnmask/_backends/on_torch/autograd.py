"""Gradients for an engine that writes into tensors: a module such as `cpu`."""

from typing import Any

import torch

from attnmask._arrays import Array, is_plain_tensor
from attnmask._backends import portable
from attnmask._layout.grid import Grid


def tracked(*tensors: Array) -> bool:
    """Whether autograd follows any of the tensors."""
    for x in tensors:
        if x is not None and x.requires_grad:
            return torch.is_grad_enabled()
    return False


def apply(engine: Any, scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    if not tracked(scores, out):
        return engine.apply(scores, grid, fill, out)
    result = Apply.apply(scores, engine, grid, fill, out is scores)  # type: ignore[no-untyped-call]
    return result if out is scores else portable.deliver(result, out)


def softmax(engine: Any, scores: Array, grid: Grid, out: Array) -> Array:
    if not tracked(scores, out):
        return engine.softmax(scores, grid, out)
    return portable.deliver(Softmax.apply(scores, engine, grid), out)  # type: ignore[no-untyped-call]


def _is_plain(grad: Array) -> bool:
    """Whether an engine can take a gradient; `is_grads_batched` wraps them in a way of its own."""
    legacy = torch._C._functorch.is_legacy_batchedtensor
    return grad is None or (is_plain_tensor(grad) and not legacy(grad))


def _zero_hidden(x: Array, engine: Any, grid: Grid) -> Array:
    if _is_plain(x):
        return Apply.apply(x, engine, grid, 0.0, False)  # type: ignore[no-untyped-call]
    return portable.apply(x, grid, 0.0, None)


class Apply(torch.autograd.Function):
    """Masking is its own gradient, with a fill of 0."""

    @staticmethod
    def forward(
        ctx: Any, scores: Array, engine: Any, grid: Grid, fill: float, in_place: bool
    ) -> Array:
        ctx.engine, ctx.grid = engine, grid
        if in_place:
            ctx.mark_dirty(scores)
        return engine.apply(scores, grid, fill, scores if in_place else None)

    @staticmethod
    def backward(ctx: Any, grad: Array) -> Any:
        return _zero_hidden(grad, ctx.engine, ctx.grid), None, None, None, None


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Array, engine: Any, grid: Grid) -> Array:
        weights = engine.softmax(scores, grid, None)
        ctx.engine, ctx.grid = engine, grid
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Array) -> Any:
        (weights,), engine, grid = ctx.saved_tensors, ctx.engine, ctx.grid
        if not torch.is_grad_enabled() and _is_plain(grad):
            return engine.softmax_backward(grad, weights, grid), None, None
        grad = _zero_hidden(grad, engine, grid)  # a form that can be differentiated again
        grad = weights * (grad - (grad * weights).sum(-1, keepdim=True))
        return _zero_hidden(grad, engine, grid), None, None


class Attention(torch.autograd.Function):
    """Keeps the output and log-sum-exp, and computes scores again on the way back."""

    @staticmethod
    def forward(
        ctx: Any, q: Array, k: Array, v: Array, engine: Any, grid: Grid, scale: float
    ) -> Any:
        output, lse = engine.forward(q, k, v, grid, scale)
        ctx.engine, ctx.grid, ctx.scale = engine, grid, scale
        ctx.save_for_backward(q, k, v, output, lse)
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, d_output: Array, d_lse: Array) -> Any:
        saved, again = ctx.saved_tensors, torch.is_grad_enabled()
        if not again and _is_plain(d_output) and _is_plain(d_lse):
            grads = ctx.engine.backward(*saved, d_output, d_lse, ctx.grid, ctx.scale)
            return *grads, None, None, None
        # Second derivatives and batched gradients need ordinary operations.
        with torch.enable_grad():
            # Views, so that one tensor given as both k and v gets each gradient once.
            inputs = [
                x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in saved[:3]
            ]
            results = portable.attention(inputs[0], inputs[1], inputs[2], ctx.grid, ctx.scale)
        used = [
            pair for pair in zip(results, (d_output, d_lse), strict=True) if pair[1] is not None
        ]
        outputs, upstream = zip(*used, strict=True)
        grads = torch.autograd.grad(
            outputs, inputs, upstream, create_graph=again, allow_unused=True
        )
        return *grads, None, None, None
