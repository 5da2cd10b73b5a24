"""No variable-length kernel runs on a CPU, so these tests spell out the documented rule."""

import inspect
import random

import numpy as np
import pytest
from export.exported import MEANS, placed, square, varlen_cells

import attnmask as am
import oracle
from attnmask.export import to_varlen


def assert_exact(found, cells):
    """Rows with a visible key are exact and stay in their batch row; others see one key at most."""
    batch, _, q_len, kv_len = cells.shape
    flat = varlen_cells(found, batch * q_len, batch * kv_len).reshape(batch, q_len, batch, kv_len)
    got = flat[range(batch), :, range(batch)][:, None]
    assert got.sum() == flat.sum()
    live = cells.any(-1)
    np.testing.assert_array_equal(got[live], cells[live])
    assert (got[~live].sum(-1) <= 1).all()


@pytest.mark.parametrize("name", [name for name in MEANS if name != "sinks"])
def test_small_cases(name):
    mask, values, expected = MEANS[name]
    cells = varlen_cells(to_varlen(mask, len(expected), len(values)), len(expected), len(values))
    np.testing.assert_allclose(cells @ values / cells.sum(1), expected)


def test_every_pattern_is_exact_or_refused():
    served = 0
    for mask, cells, *_ in [*square(12, 2), *square(9, None), *placed(200, 12)]:
        try:
            found = to_varlen(mask, *cells.shape[2:], batch=len(cells))
        except ValueError as error:
            assert "cannot express" in str(error)
        else:
            assert_exact(found, cells)
            served += 1
    assert served > 80


@pytest.mark.parametrize("seed", range(60))
def test_documents_in_windows_are_always_served(seed):
    rng = random.Random(seed)
    patterns = oracle.Patterns(rng, 14, rng.choice([None, 2]))
    names = ["document_bounds", "document_positions", "same_chunk"]
    spec = getattr(patterns, rng.choice(names))() & getattr(patterns, rng.choice(names))()
    spec &= rng.choice([patterns.band, patterns.causal])()
    rows, keys, q_len = patterns.batch or 1, range(14), rng.choice([14, 5, 1])
    cells = spec.cells([keys[-q_len:]] * rows, [keys] * rows)
    assert_exact(to_varlen(spec.mask.at("end"), q_len, 14, batch=rows), cells)


def test_lengths_follow_the_mask_data(xp):
    found = to_varlen(am.causal() & am.same_document(lengths=xp.asarray([3, 2], "int32")), 5)
    assert xp.read(found["cu_seqlens_q"]).dtype == np.int32
    assert sorted(set(xp.read(found["cu_seqlens_k"]).tolist())) == [0, 3, 5]
    assert (found["causal"], found["window_size"]) == (True, (-1, -1))


def test_padding():
    valid = np.array([[0, 1, 1], [1, 1, 1]])
    left = to_varlen(am.causal() & am.key_padding(valid), 3)
    assert left["cu_seqlens_q"].tolist() == left["cu_seqlens_k"].tolist() == [0, 1, 3, 6]
    cross = am.key_padding(valid[:, ::-1])
    assert_exact(to_varlen(cross, 5, 3), cross.dense(5, 3))
    with pytest.raises(ValueError, match=r"padding token.*same_document\(valid - 1\)"):
        to_varlen(am.causal() & cross, 3)
    right = to_varlen(am.causal() & am.same_document(valid[:, ::-1] - 1), 3)
    assert right["cu_seqlens_q"].tolist() == [0, 2, 3, 6]


def test_a_preallocated_cache_with_an_offset_for_each_row():
    mask = am.sliding_window(3).at(offset=[1, 4])
    assert_exact(to_varlen(mask, 2, 9), mask.dense(2, 9))


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (am.same_document([0, 1, 0, 1]), {}, "several pieces"),
        (am.key_padding([1, 0, 1, 1]), {}, "between visible ones"),
        (am.sliding_window(1, sinks=1), {}, "anything but documents"),
        (am.key_padding(lengths=[1, 2]), {"batch": 3}, "batch of 2"),
        (am.causal(), {"names": "xformers"}, "names must be"),
    ],
)
def test_refusals(mask, options, message):
    with pytest.raises(ValueError, match=message):
        to_varlen(mask, 4, **options)


@pytest.mark.needs("torch")
def test_torch_takes_these_names():
    import torch
    from torch.nn.attention.varlen import varlen_attn

    mask = am.causal() & am.same_document(lengths=[3, 2])
    found = to_varlen(mask, 5, names="torch", xp=torch, device="meta")
    assert found["window_size"] == (-1, 0)
    q = torch.empty(5, 2, 8, device="meta", dtype=torch.bfloat16)
    inspect.signature(varlen_attn).bind(q, q, q, **found)
    assert varlen_attn(q, q, q, **found).shape == q.shape


@pytest.mark.needs("jax")
@pytest.mark.parametrize("lengths", [[3, 0, 4], [[2, 5], [1, 3]]])
def test_bounds_that_cannot_be_read(lengths):
    import jax

    def cuts(lengths):
        return to_varlen(am.sliding_window(2) & am.same_document(lengths=lengths), 7)

    found = jax.jit(cuts)(np.array(lengths))
    cells = (am.sliding_window(2) & am.same_document(lengths=lengths)).dense(7)
    assert_exact(found, cells.reshape(-1, 1, 7, 7))
    with pytest.raises(ValueError, match="lengths= or cu_seqlens="):
        jax.jit(lambda ids: to_varlen(am.same_document(ids), 2))(np.array([0, 1]))
