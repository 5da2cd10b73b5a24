"""torch's two attention functions. Both give zeros for a row that sees no key."""

from typing import Any

from attnmask._arrays import Array, choose_target, namespace_named, target_of
from attnmask._formula.leaves import whole_number
from attnmask._layout.factors import outline
from attnmask._layout.grid import Grid
from attnmask._masks.mask import Mask, home_of, place, unpack
from attnmask._ops.inputs import check_batch
from attnmask.export._cells import built, check_tensor, moved


def to_sdpa(mask: Mask, q: Array, k: Array) -> dict[str, Any]:
    """Keyword arguments for `F.scaled_dot_product_attention(q, k, v, ...)`.

    >>> import torch
    >>> q = torch.zeros(2, 8, 3, 16)
    >>> am.export.to_sdpa(am.causal(), q, q)
    {'attn_mask': None, 'is_causal': True}
    >>> am.export.to_sdpa(am.key_padding(lengths=[3, 1]), q, q)["attn_mask"].shape
    torch.Size([2, 1, 1, 3])

    `q` and `k` are `(..., heads, tokens, width)`.
    """
    check_tensor("q", q, 2, "(..., heads, tokens, width)")
    check_tensor("k", k, 2, "(..., heads, tokens, width)")
    grid, target = Grid(*unpack(mask), q.shape[-2], k.shape[-2]), target_of(q)
    if grid.batch is not None:
        check_batch(grid, "q", q.shape, 4)
    form = outline(grid, target)
    if form is not None and form.keys is None and (form.causal or not form.banded):
        return {"attn_mask": None, "is_causal": form.causal}
    visible = built(grid, target) if form is None or form.banded else form.keys
    lead = 0 if grid.batch is None else (slice(None), *[None] * (q.ndim - 3))
    visible = moved(visible[lead], target)
    return {"attn_mask": visible, "is_causal": False}


def to_flex(
    mask: Mask,
    q_len: int,
    kv_len: int | None = None,
    *,
    device: Any = None,
    block_size: int | tuple[int, int] = 128,
) -> Any:
    """A `BlockMask` for `flex_attention`, made from tiles: no T x T array and no compile step.

    >>> import torch
    >>> am.export.to_flex(am.causal(), 256, device=torch.device("cpu")).to_dense()[0, 0].tolist()
    [[1, 0], [1, 1]]

    `device` defaults to that of the mask's tensors, or else torch's default. Masks that differ only
    in their numbers and data share one compiled graph.
    """
    from attnmask._backends.on_torch.flex import block_mask

    height, width = block_size if isinstance(block_size, (tuple, list)) else [block_size] * 2
    size = (whole_number("block_size", height, 1), whole_number("block_size", width, 1))
    q_len = whole_number("q_len", q_len, 1)
    grid = place(mask, q_len, q_len if kv_len is None else whole_number("kv_len", kv_len, 1))
    target = choose_target(None, namespace_named("torch"), device, home_of(grid))
    return block_mask(grid, target.device, size)
