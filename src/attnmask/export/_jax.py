"""JAX's attention, Flax and splash, in which a row that sees no key averages all the values."""

import sys
from typing import Any

from attnmask._arrays import HOST, Array, Target, library_of, namespace_named, target_of
from attnmask._formula.leaves import LIMIT, whole_number
from attnmask._layout.cells import aligned
from attnmask._layout.factors import has_keys, outline
from attnmask._layout.grid import Grid
from attnmask._masks.mask import Mask, place, unpack
from attnmask._ops.inputs import check_batch
from attnmask.export._cells import answered, moved, paired, workplace

_SPLASH_BLOCK = 128
_MODULE = "for a Flax module's input, which has no heads axis, pass axis=-2"


def to_jax(
    mask: Mask, q: Array, k: Array, *, axis: int | None = None, flags: bool | None = None
) -> dict[str, Any]:
    """Keyword arguments for `jax.nn.dot_product_attention(q, k, v, ...)`, and for Flax.

    >>> import jax.numpy as jnp
    >>> q = jnp.zeros((2, 3, 8, 16))
    >>> am.export.to_jax(am.causal(), q, q, flags=True)
    {'mask': None, 'is_causal': True}
    >>> am.export.to_jax(am.key_padding(lengths=[3, 1]), q, q)["mask"].shape
    (2, 1, 1, 3)

    `q` and `k` are `(batch, tokens, heads, width)`. For the `(batch, tokens, features)` inputs of a
    Flax module, pass `axis=-2`.

    `flags` says whether a causal mask may become `is_causal=True`. Flax Linen lacks that argument,
    so by default it may unless Flax has been imported.

    A query that sees no key sees its own instead. In cross-attention it has none, which raises
    unless the mask's data is traced or on an accelerator.
    """
    if axis not in (None, -2, -3):
        raise ValueError(f"axis must be -3, or -2 for arrays without a heads axis, got {axis}")
    for name, x in (("q", q), ("k", k)):
        if library_of(x) not in ("jax", "numpy"):
            raise TypeError(f"{name} must be a JAX array, got {type(x).__name__}; convert it first")
        if x.ndim < -(axis or -3):
            raise ValueError(
                f"{name} must have shape (batch, tokens, heads, width), got {x.shape}; {_MODULE}"
            )
    # Three axes may be a Flax module's input. A full array then fails there, and is not misread.
    unsure = axis is None and q.ndim == 3
    grid, lead = _place(mask, q, k, axis or -3, unsure), q.shape[: axis or -3]
    target = target_of(q) if library_of(q) == "jax" else Target("jax", namespace_named("jax"), None)
    causal = grid.formula.band == (-LIMIT, 0) and not grid.formula.placement
    if unsure and causal and flags is not False and q.shape[1] == k.shape[1]:
        return {"mask": None, "is_causal": True}  # right on either reading
    if unsure and grid.kv_len == 1:
        raise ValueError(
            f"k has shape {k.shape}: pass axis=-3 if that is (tokens, heads, width); {_MODULE}"
        )
    flags = "flax.linen" not in sys.modules if flags is None else flags
    form = None if unsure else outline(grid, target)
    if form is not None and form.keys is None and form.causal and flags:
        return {"mask": None, "is_causal": True}
    if form is not None and not form.banded and has_keys(grid, form):
        visible = form.keys
    else:
        visible = answered(grid, workplace(grid, q, target), paired(grid))
    if visible is None:
        return {"mask": None}
    visible = moved(aligned(target_of(visible).xp, visible, len(lead) + 3), target)
    if len(lead) > 1:  # Flax folds several batch axes into one, the mask's as well
        visible = target.xp.broadcast_to(visible, (*lead, *visible.shape[-3:]))
    return {"mask": visible}


def _place(mask: Mask, q: Array, k: Array, axis: int, unsure: bool) -> Grid:
    try:
        grid = Grid(*unpack(mask), q.shape[axis], k.shape[axis])
        if grid.batch is not None:
            check_batch(grid, "q", q.shape, 1 - axis)
    except ValueError as error:
        if not unsure:
            raise
        raise ValueError(f"{error}. q was read as (tokens, heads, width); {_MODULE}") from None
    return grid


def to_splash(
    mask: Mask, q_len: int, kv_len: int | None = None, *, heads: int | None = None
) -> Any:
    """A mask for JAX's splash attention, which reads it block by block.

    >>> from jax.experimental.pallas.ops.tpu import splash_attention as splash
    >>> blocks = am.export.to_splash(am.causal() & am.same_chunk(100), 256, heads=4)
    >>> kernel = splash.make_splash_mha_single_device(blocks)
    >>> blocks.shape
    (4, 256, 256)

    With `heads` it is the `MultiHeadMask` that `make_splash_mha` takes; without, one head's mask.
    Splash needs lengths in multiples of 128, data on the host, and one mask for the whole batch.
    """
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as splash

    from attnmask.export._splash import BlockReader

    grid = place(mask, q_len, kv_len)
    shape = (grid.q_len, grid.kv_len)
    if not (grid.static and grid.readable):
        raise ValueError(
            "splash reads its mask on the host, but this one holds traced or device data; build it "
            "from NumPy arrays outside jit, or give the kernel its own segment_ids"
        )
    if grid.batch not in (None, 1):
        raise ValueError(
            f"splash has one mask for the whole batch, but this one has a batch of {grid.batch}; "
            "export each row's mask, or give the kernel its own segment_ids"
        )
    if any(length % _SPLASH_BLOCK or not length for length in shape):
        raise ValueError(
            f"splash needs whole blocks of {_SPLASH_BLOCK} tokens, got {shape[0]} queries and "
            f"{shape[1]} keys; pad the sequence, and hide the padding with key_padding"
        )
    form = outline(grid, HOST)
    head: Any
    if form is None or form.keys is not None or not has_keys(grid, form):
        head = BlockReader(grid, _SPLASH_BLOCK)
    elif form.low is not None:
        head = splash.LocalMask(shape, (-form.low, form.high), 0)
    else:
        head = splash.FullMask(shape) if form.high is None else splash.CausalMask(shape, form.high)
    return head if heads is None else splash.MultiHeadMask([head] * whole_number("heads", heads, 1))
