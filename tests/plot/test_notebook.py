import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import attnmask as am
from attnmask._masks.notebook import COLOURS, fitting_size


def drawn(mask):
    """The visible cells of each picture, read back from the markup."""
    grids = []
    for svg in ElementTree.fromstring(mask._repr_html_().replace("<br>", "")).iter("svg"):
        columns, rows = map(int, svg.get("viewBox").split()[2:])
        grids.append(np.zeros((rows, columns), bool))
        outline = svg.find(f"path[@fill='{COLOURS[2]}']").get("d")
        for start, row, stop in re.findall(r"M(\d+) (\d+)H(\d+)", outline):
            grids[-1][int(row), int(start) : int(stop)] = True
    return np.array(grids)


def test_the_picture_holds_each_batch_row_at_the_size_of_the_data(xp):
    valid = np.array([[1, 1, 0, 1, 1], [0, 0, 1, 1, 1]])
    grids = drawn(am.causal() & am.key_padding(xp.asarray(valid)))
    np.testing.assert_array_equal(grids, np.tri(5) * valid[:, None])


@pytest.mark.parametrize(
    "mask, size",
    [
        (am.causal(), (16, 16)),
        (am.sliding_window(4096), (16384, 16384)),
        (am.sliding_window(2**29), (2**21, 2**21)),
        (am.band(2**40, 0), (16, 16)),
        (am.prefix_lm([3, 10]), (40, 40)),
        (am.same_document(lengths=[3, 4]) & am.sliding_window(99), (7, 7)),
        (am.same_document(cu_seqlens=[0, 2, 300_000]), (300_000, 300_000)),
        (am.key_padding(lengths=[3, 5], side="left"), (5, 5)),
        (am.key_padding(lengths=2) & am.global_tokens([1, 0, 0]), (3, 3)),
        (am.tree([-1, 0, 0], start=2), (5, 5)),
        (am.neighborhood((3, 4), 3), (12, 12)),
        (am.block_diffusion(6, 2), (12, 12)),
        (am.from_dense(np.ones((2, 5), bool), convention="visible"), (2, 5)),
        (am.causal().at(offset="end"), (4, 16)),
        (am.causal().at(offset=[20, 30]), (8, 38)),
        (am.same_document([0, 0, 1, 1, 1]).at(offset=3), (2, 5)),
        (am.causal().at(q_positions=[4, 9]), (2, 10)),
        (am.causal().at(q_positions=[4], kv_positions=[4, -1, 2]), (1, 3)),
        (am.pattern("frames", am.per_token([0, 1, 0])[am.K // 4] == 1), (12, 12)),
    ],
    ids=str,
)
def test_a_fitting_size(mask, size):
    assert fitting_size(mask) == size
    markup = mask._repr_html_()
    assert f"{size[0]} queries (down) x {size[1]} keys" in markup and len(markup) < 20_000


def test_text_is_escaped_and_failures_are_shown():
    def failing(q, k):
        raise RuntimeError("<i>no</i>")

    failing.__name__ = "<script>"
    markup = am.from_function(failing)._repr_html_()
    assert "from_function(&lt;script&gt;)" in markup and "Not drawn: <code>&lt;i&gt;no" in markup
    assert "<script" not in markup and "<i>" not in markup


@pytest.mark.parametrize(
    "mask",
    [am.same_document([0, 1]) & am.key_padding([1, 1, 1]), am.causal().at(offset=2**29)],
    ids=str,
)
def test_a_mask_with_no_drawable_size_says_why(mask):
    assert "Not drawn" in mask._repr_html_()


@pytest.mark.needs("torch")
def test_data_without_values_is_not_drawn():
    import torch

    assert "Not drawn" in am.same_document(torch.arange(4, device="meta"))._repr_html_()


@pytest.mark.needs("plot")
def test_ipython_displays_masks_and_figures():
    from IPython.core.formatters import DisplayFormatter

    mask = am.causal() & am.same_chunk(2)
    bundle, _ = DisplayFormatter().format(mask)
    assert bundle["text/plain"] == "causal() & same_chunk(2)" and "<svg" in bundle["text/html"]
    assert DisplayFormatter().format([mask])[0]["text/plain"] == f"[{mask!r}]"
    assert DisplayFormatter().format(mask.show(2))[0]["text/plain"] == "# .\n# #"
    assert DisplayFormatter().format(am.plot.mask(mask, 4))[0]["image/png"][:4] == b"\x89PNG"


def test_only_plot_needs_matplotlib():
    code = """
import sys, attnmask as am
assert "<svg" in am.causal()._repr_html_() and "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None
am.plot
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "attnmask.plot needs matplotlib: run `pip install matplotlib`" in result.stderr
