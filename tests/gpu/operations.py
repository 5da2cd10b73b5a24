"""Every pattern, built from data on a device, and every operation on it."""

import attnmask as am

# Each takes the device array `0..length-1`.
MASKS = {
    "causal": lambda t: am.causal(),
    "window": lambda t: am.sliding_window(64, sinks=4),
    "chunks": lambda t: am.same_chunk(64) & am.dilated(2) & am.block_causal(8) & am.band(9, 9),
    "grids": lambda t: am.neighborhood(len(t), 5) & am.block_diffusion(len(t) // 2, 4),
    "offset": lambda t: am.causal().at(t[:2]),
    "positions": lambda t: am.sliding_window(64).at(q_positions=t, kv_positions=t - 1),
    "ids": lambda t: am.sliding_window(64) & am.same_document(t[None] // 200),
    "position ids": lambda t: am.same_document(position_ids=t % 200),
    "lengths": lambda t: am.same_document(lengths=t[100:106].reshape(2, 3)),
    "cu_seqlens": lambda t: am.same_document(cu_seqlens=t[:4] * 100),
    "padding": lambda t: am.key_padding(t > 5) & am.key_padding(lengths=t[-2:], side="left"),
    "prefix": lambda t: am.prefix_lm(t[3:5]) | am.first_keys(flags=t < 2),
    "global": lambda t: ~am.global_tokens(t == 7),
    "tree": lambda t: am.tree(t[:16] // 2 - 1, t[-16]),
    "dense": lambda t: am.from_dense(t[:, None] < t, convention="hidden"),
    "function": lambda t: am.from_function(lambda q, k: (q + k) % 3 == 0),
}


def on_scores(mask, scores):
    """The results of all that needs no matrix product."""
    length, copy = scores.shape[-1], scores * 1
    return [
        mask.dense(length, like=scores),
        mask.additive(length, like=scores),
        am.apply_mask(scores, mask),
        am.apply_mask(copy, mask, fill=-1, out=copy),
        am.masked_softmax(scores, mask),
    ]


def on_tokens(mask, x):
    """The results of attention with grouped heads, and of merging two parts."""
    first = am.attention(x, x[:, :1], x[:, :1], mask, return_lse=True)
    second = am.attention(x, x, x, mask, return_lse=True)
    return [*first, *am.merge_attention(*zip(first, second, strict=True))]
