import math

import numpy as np
import pytest

import attnmask as am

CELLS = np.array([[[[1, 0, 0], [1, 1, 0]]], [[[0, 1, 0], [0, 0, 0]]]], dtype=bool)


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32"])
def test_both_polarities(xp, dtype):
    for convention, cells in (("visible", CELLS), ("hidden", ~CELLS)):
        mask = am.from_dense(xp.asarray(cells, dtype), convention=convention)
        assert (xp.read(mask.dense(2, 3)) == CELLS).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("fill", [-math.inf, -65504, -1e4])
def test_the_fills_that_frameworks_use(xp, dtype, fill):
    mask = am.from_dense(xp.asarray(np.where(CELLS, 0.0, fill), dtype), convention="additive")
    assert (xp.read(mask.dense(2, 3)) == CELLS).all()


def test_shapes():
    heads = np.repeat(CELLS, 2, axis=1)
    for mask in (
        am.from_dense(heads, convention="visible"),
        am.from_dense(heads.reshape(4, 2, 3), convention="visible", heads=2),
    ):
        assert (mask.dense(2, 3) == CELLS).all()
    keys = am.from_dense(CELLS[:, :, :1], convention="visible")
    assert (keys.dense(5, 3) == CELLS[:, :, :1]).all()


@pytest.mark.parametrize(
    ("array", "convention", "error", "message"),
    [
        (np.tri(3), "additive", ValueError, "hides nothing"),
        ([[0, -0.5]], "additive", ValueError, "bias"),
        ([[0, math.nan]], "additive", ValueError, "nan"),
        ([[0, -math.inf]], "visible", ValueError, 'convention="additive"'),
        ([[0, -1e9]], "hidden", ValueError, 'convention="additive"'),
        ([[0, 2]], "visible", ValueError, "only 0 and 1"),
        (CELLS, "additive", TypeError, "bool"),
        (CELLS, "causal", ValueError, "convention must be"),
        (CELLS[:, 0], "visible", ValueError, "heads="),
        (CELLS.swapaxes(0, 1), "visible", ValueError, "differs by head"),
        ([1, 0], "visible", ValueError, "shape"),
    ],
)
def test_contradictions(array, convention, error, message):
    with pytest.raises(error, match=message):
        am.from_dense(array, convention=convention)


def test_objects_that_only_describe_a_mask():
    for thing in (am.causal(), len):
        with pytest.raises(TypeError, match="Get its cells first"):
            am.from_dense(thing, convention="visible")


@pytest.mark.needs("jax")
def test_a_contradiction_that_cannot_be_read_reveals_nothing():
    import jax

    cells = jax.jit(lambda x: am.from_dense(x, convention="additive").dense(3))
    assert not cells(np.tri(3)).any()
    assert (cells(np.where(np.tri(3), 0, -np.inf)) == np.tri(3)).all()


@pytest.mark.parametrize("shape", [(3, 1), (2, 1, 3, 1), (1, 1)])
def test_a_single_column_does_not_stand_for_every_key(shape):
    column = am.from_dense(np.ones(shape, bool), convention="visible")
    assert column.dense(shape[-2], 1).all()
    with pytest.raises(ValueError, match="broadcast it"):
        column.dense(3)
