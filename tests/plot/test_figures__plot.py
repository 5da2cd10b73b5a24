import io
import subprocess
import sys
import tracemalloc
from itertools import combinations

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

import attnmask as am
from attnmask import plot

NOISE = np.random.default_rng(0).normal(size=(2, 8, 4))
LEAK = "hidden, but has weight"


def legend(figure):
    return {p.get_label(): to_hex(p.get_facecolor()) for p in figure.legends[0].get_patches()}


def cells(figure, meaning, panel=0):
    """Where a panel has the colour that the legend gives that meaning."""
    rgb = np.asarray(figure.axes[panel].images[0].get_array())
    return np.isclose(rgb, to_rgb(legend(figure)[meaning])).all(-1)


def labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_a_mask_has_a_panel_per_batch_row(xp):
    valid = np.array([[1, 1, 0], [0, 1, 1]])
    mask = am.causal() & am.key_padding(xp.asarray(valid))
    figure = plot.mask(mask, 3, tokens=xp.asarray([[7, 8, 0], [0, 5, 6]]))
    for row in range(2):
        np.testing.assert_array_equal(cells(figure, "visible", row), np.tri(3) * valid[row])
    assert labels(figure.axes[1].xaxis) == labels(figure.axes[1].yaxis) == ["0", "5", "6"]
    assert (cells(plot.mask(mask, 3, row=1), "visible") == cells(figure, "visible", 1)).all()


def test_a_huge_mask_is_drawn_from_tiles():
    plot.mask(am.causal(), 2)  # fonts load once
    tracemalloc.start()
    figure = plot.mask(am.sliding_window(8, sinks=1), 2**20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    thin_lines = np.eye(256) + np.eye(256, k=-1) + (np.arange(256) == 0) > 0
    np.testing.assert_array_equal(cells(figure, "partly visible, or unsure"), thin_lines)
    assert figure.axes[0].get_xlim() == (-0.5, 2**20 - 0.5) and peak < 50e6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_weight_on_a_hidden_cell_stands_out(xp, dtype):
    weights = np.tile(np.tri(4) / 4, (2, 3, 1, 1))
    weights[1, 2, 0, 3] = 1e-30
    figure = plot.weights(xp.asarray(weights, dtype), am.causal(), row=1, heads=[0, 2])
    assert not cells(figure, LEAK, 0).any()
    assert np.argwhere(cells(figure, LEAK, 1)).tolist() == [[0, 3]]
    assert figure.axes[1].get_title() == "head 2\nup to 1e-30 on 1 hidden cell"
    np.testing.assert_array_equal(cells(figure, "hidden, weight 0"), 1 - np.tri(4))


def test_one_leak_survives_in_a_long_sequence():
    weights = np.tri(1000)
    weights[100, 700] = -1e-9
    figure = plot.weights(weights, am.causal())
    assert np.argwhere(cells(figure, LEAK)).tolist() == [[100 // 8, 700 // 8]]
    (cross,) = figure.axes[0].collections[0].get_offsets()
    assert np.abs(cross - [700, 100]).max() <= 4


def test_nan_is_shown_where_visible_and_is_a_leak_where_hidden():
    figure = plot.weights([[1, np.nan], [np.inf, 0]], am.causal())
    assert np.argwhere(cells(figure, "NaN or inf")).tolist() == [[1, 0]]
    assert np.argwhere(cells(figure, LEAK)).tolist() == [[0, 1]]
    figure.savefig(io.BytesIO())


@pytest.mark.parametrize("shape", [(2, 1, 3), (2, 2, 1, 3)])
def test_a_batch_of_masks_meets_axis_0(shape):
    figure = plot.weights(np.ones(shape), am.key_padding(lengths=[3, 1]), row=1)
    assert cells(figure, LEAK).tolist() == [[False, True, True]]


@pytest.mark.needs("torch")
def test_weights_may_require_gradients():
    import torch

    figure = plot.weights(torch.ones(2, 2, requires_grad=True).softmax(-1), am.causal())
    assert figure.axes[0].get_title() == "up to 0.5 on 1 hidden cell"


def test_a_report_shows_what_was_measured():
    def model(x):
        return x + np.pad(x, [(0, 0), (0, 1), (0, 0)])[:, 1:]

    figure = plot.report(am.check_causal(model, NOISE, exhaustive=True), tokens="abcdefgh")
    np.testing.assert_array_equal(cells(figure, "leak"), np.eye(8, k=1))
    np.testing.assert_array_equal(cells(figure, "allowed, has an effect"), np.eye(8))
    np.testing.assert_array_equal(cells(figure, "allowed"), np.tri(8, k=-1))
    np.testing.assert_array_equal(cells(figure, "hidden, no effect"), np.tri(8, k=-2).T)
    assert figure.get_suptitle().startswith("LEAK")


def test_a_report_tells_unprobed_and_other_rows_apart():
    partial = am.check_causal(lambda x: x.cumsum(1), NOISE[:1], budget=4)
    assert cells(plot.report(partial), "hidden, not probed").sum() == round(
        28 * (1 - partial.coverage)
    )
    mixed = plot.report(am.check_causal(lambda x: x + x[::-1], NOISE, exhaustive=True))
    np.testing.assert_array_equal(cells(mixed, "leak from another row"), np.eye(8))
    blind = plot.report(am.check_causal(lambda x: x * np.nan, NOISE))
    assert blind.get_suptitle().startswith("INCONCLUSIVE") and "leak" not in legend(blind)


@pytest.mark.parametrize("format", ["png", "svg", "pdf"])
def test_labels_are_plain_text(format):
    literal = ["$x$", r"$\frac{$", r"\$", "<b>&", "_{^", "Ġé", "", "%s{0}"]
    escaped = {"a\nb": r"a\nb", "\0\t": r"\x00\t", "中": r"\u4e2d", "\ud800": r"\ud800"}
    escaped |= {"\u202e": r"\u202e", "x" * 9999: "x" * 17 + "..."}
    mask = am.pattern(r"$\bad$", am.K <= am.Q, "$^$")
    figure = plot.mask(mask, 14, tokens=[*literal, *escaped])
    figure.savefig(io.BytesIO(), format=format)  # warns of a missing glyph, raises on bad math
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        assert labels(axis) == [*literal, *escaped.values()]
        assert not any(label.get_parse_math() for label in axis.get_ticklabels())


def test_tex_settings_do_not_reach_labels():
    with matplotlib.rc_context({"text.usetex": True}):
        figure = plot.mask(am.causal(), 2, tokens=[r"\input{x}", "%"])
    assert not any(label.get_usetex() for label in figure.axes[0].get_xticklabels())


def test_colours_differ_without_red_and_green():
    """The linear-RGB projections of Viénot, Brettel and Mollon for protanopes and deuteranopes."""
    figure = plot.report(am.check_causal(lambda x: x - x.mean(1, keepdims=True), NOISE))
    assert len(legend(figure)) >= 4
    for red in (0.112, 0.293):
        linear = np.array([to_rgb(colour) for colour in legend(figure).values()]) ** 2.2
        seen = (linear @ [[red, 0], [1 - red, 0], [0, 1]]) ** (1 / 2.2)
        assert min(np.linalg.norm(a - b) for a, b in combinations(seen, 2)) > 0.12


def test_drawing_into_the_callers_figure():
    part = Figure().subfigures(1, 2)[1]
    assert plot.mask(am.causal(), 3, figure=part) is part
    np.testing.assert_array_equal(cells(part, "visible"), np.tri(3))


def test_pyplot_and_settings_are_left_alone():
    code = """
import io, sys, matplotlib, attnmask as am
before = list(dict.items(matplotlib.rcParams))
am.plot.weights([[1.0]], am.causal()).savefig(io.BytesIO())
assert "matplotlib.pyplot" not in sys.modules and list(dict.items(matplotlib.rcParams)) == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: plot.mask(np.tri(2), 2), TypeError, "from_dense"),
        (lambda: plot.mask(am.causal(), 0), ValueError, "nothing to draw"),
        (lambda: plot.mask(am.causal(), 2, 3), ValueError, 'offset="end"'),
        (lambda: plot.mask(am.causal(), 2, tokens=["a"]), ValueError, "1 labels for 2 tokens"),
        (lambda: plot.mask(am.causal(), 2, tokens=3), TypeError, "tokens must be a list"),
        (lambda: plot.mask(am.causal(), 2, tokens=np.array(3)), TypeError, "tokens must be a list"),
        (lambda: plot.mask(am.first_keys([1, 2]), 2, row=2), ValueError, "row must be below 2"),
        (lambda: plot.mask(am.causal(), 2, figure="x"), TypeError, "figure must be"),
        (lambda: plot.weights(np.ones(3), am.causal()), ValueError, r"got shape \(3,\)"),
        (lambda: plot.weights(np.ones((3, 2, 2)), am.first_keys([1, 2])), ValueError, "batch of 2"),
        (lambda: plot.weights(np.eye(2), am.causal(), heads=[1]), ValueError, "heads must be"),
        (lambda: plot.weights(np.eye(2), am.causal(), heads=0), TypeError, "heads must be"),
        (lambda: plot.report(am.causal()), TypeError, "check_causal"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
