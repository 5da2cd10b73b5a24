"""Draws the pictures of docs/patterns.md. Needs matplotlib.

python examples/gallery.py docs/images
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import attnmask as am

T = 16
MASKS = [
    am.causal(),
    am.bidirectional(),
    am.sliding_window(4),
    am.sliding_window(4, sinks=2),
    am.band(2, 2),
    am.first_keys(4),
    am.prefix_lm(6),
    am.same_chunk(4),
    am.block_causal(4),
    am.dilated(3),
    am.global_tokens(np.arange(T) % 8 == 0),
    am.same_document(lengths=[5, 7, 3]),
    am.key_padding(lengths=12, side="left"),
    am.tree([-1, 0, 0, 1, 1, 2, 2, 3, 3, 4, 5, 6], start=4),
    am.neighborhood((4, 4), (3, 3)),
    am.block_diffusion(8, 2),
]


def patterns():
    figure = Figure(figsize=(10, 10.4), layout="constrained")
    for mask, part in zip(MASKS, figure.subfigures(4, 4).flat, strict=True):
        am.plot.mask(mask, T, figure=part)
        call = repr(mask)
        part.suptitle(call if len(call) < 34 else call.partition("(")[0] + "(...)", fontsize=9)
        part.axes[0].set_axis_off()
        part.legends.clear()
    return figure


def long_mask():
    documents = am.same_document(lengths=[250_000, 450_000, 300_000])
    return am.plot.mask(am.sliding_window(200_000) & documents, 1_000_000)


def weights():
    tokens = ["the", "cat", "sat", "on", "the", "mat", "and", "slept"]
    scores = np.random.default_rng(0).normal(size=(8, 8))
    off_by_one = am.band(None, 1)
    heads = np.stack([am.masked_softmax(scores, mask) for mask in (am.causal(), off_by_one)])
    return am.plot.weights(heads, am.causal(), tokens=tokens)


def main(folder):
    for draw in (patterns, long_mask, weights):
        draw().savefig(Path(folder, f"{draw.__name__}.png"), dpi=80)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else ".")
