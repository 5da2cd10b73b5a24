"""Corners of what masks mean, and the errors for what means nothing."""

import dataclasses
import sys
import tracemalloc

import numpy as np
import pytest

import attnmask as am
from backends import to_numpy


def rows(mask, *size):
    return ["".join("01"[int(x)] for x in row) for row in to_numpy(mask.dense(*size))]


def test_hidden_for_good():
    padded, slots = am.key_padding([1, 0, 1]), am.bidirectional().at(kv_positions=[0, -1, 2])
    for mask in (padded, slots):
        assert rows(mask | am.bidirectional(), 1, 3) == ["101"]
        assert rows(~mask, 1, 3) == ["000"]
        assert rows(~(mask & am.first_keys(1)), 1, 3) == ["001"]


def test_left_padding_by_lengths():
    assert rows(am.key_padding(lengths=2, side="left"), 1, 5) == ["00011"]


def test_ragged_lengths():
    dense = am.same_document(lengths=[[1, 2], [2]]).dense(3)
    assert dense[:, 0].sum(-1).tolist() == [[1, 2, 2], [2, 2, 0]]


def test_ids_that_differ_beyond_32_bits(xp):
    mask = am.same_document(np.array([2**32, 2**33, 2**32, 2**63 - 1]))
    dense = xp.read(mask.dense(4, like=xp.asarray([0])))
    assert dense.astype(int).tolist() == [[1, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]]


def test_sizes_beyond_any_length(xp):
    mask = am.sliding_window(sys.maxsize, sinks=10**12) & am.same_chunk(10**30)
    np.testing.assert_array_equal(xp.read(mask.dense(5, like=xp.asarray([0]))), np.tri(5))


@pytest.mark.parametrize("form", [int, lambda offset: [0, offset]])
def test_the_last_position(xp, form):
    mask, like = am.band(sys.maxsize, sys.maxsize).at(offset=form(2**30 - 3)), xp.asarray([0])
    assert xp.read(mask.dense(3, like=like)).all()
    with pytest.raises(ValueError, match=r"below 2\*\*30, but 4 queries"):
        mask.dense(4, like=like)


def test_a_callable_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Ahead:
        by: int

        def __call__(self, q, k):
            return k == q + self.by

    assert rows(am.from_function(Ahead(1)), 2) == ["01", "00"]


def test_a_placement_belongs_to_the_whole_expression():
    a, b = am.causal(), am.band(1, None)
    for mask in (a.at(offset=2) & b, a & b.at(offset=2), a.at(offset=2) & b.at(offset=np.int8(2))):
        assert rows(mask, 1, 4) == ["0110"]


def test_an_array_says_where_its_own_queries_sit():
    mask = am.from_dense([[1, 0, 1], [0, 1, 1]], convention="visible") & am.first_keys(2)
    assert rows(mask, 2, 3) == ["100", "010"]


@pytest.mark.only("strict", "cupy")
def test_unreadable_data_hides_what_it_does_not_cover(xp):
    at = xp.asarray([0, 1, 5, -1])
    mask = (~am.same_document(xp.asarray([0, 1, 2]))).at(q_positions=at, kv_positions=at)
    assert rows(mask, 4) == ["0100", "1000", "0000", "0000"]
    assert rows(am.tree(xp.asarray([-1, 2, 1, 9])), 4) == ["1000", "0000", "0000", "0000"]


def test_tiles_at_length():
    tracemalloc.start()
    tiles = am.causal().tiles(131072)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [(tiles == 1).sum(), (tiles == 2).sum()] == [1024, 523776]
    assert peak < 16 << 20


def test_unsorted_ids_visit_no_more_tiles():
    ids = np.arange(2000) // 150
    shuffled = np.random.default_rng(0).permutation(14)[ids]
    np.testing.assert_array_equal(*[am.same_document(x).tiles(2000) for x in (ids, shuffled)])


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("sliding_window(0)", ValueError, "size must be at least 1"),
        ("sliding_window(2, sinks=-1)", ValueError, "sinks must be at least 0"),
        ("same_chunk(2.0)", TypeError, "size must be an integer"),
        ("dilated(True)", TypeError, "step must be an integer"),
        ("band(-1, 0)", ValueError, "pass None"),
        ("causal().tiles(4, size=0)", ValueError, "size must be at least 1"),
        ("causal().additive(2, dtype='int32')", TypeError, "must be floating"),
        ("neighborhood((4, 4), (5, 3))", ValueError, "none larger"),
        ("neighborhood((2, 2), 1).dense(5)", ValueError, "covers 4 tokens"),
        ("block_diffusion(3, 1).dense(3)", ValueError, "covers 6 tokens"),
        ("same_document([0.0, 1.0])", TypeError, "ids must hold integers"),
        ("same_document([[0, 1], [0]])", ValueError, "different lengths"),
        ("same_document([[[0]]])", ValueError, "must have shape"),
        ("same_document([0], lengths=[1])", TypeError, "exactly one of"),
        ("same_document([0, 0]).dense(3)", ValueError, "covers 2 tokens"),
        ("same_document([0, 0, 0, 0]).dense(3)", ValueError, "covers 4 tokens"),
        ("same_document([0, 0, 0]).at(offset=3).dense(1, 3)", ValueError, "queries span 4"),
        ("same_document([0, 0]).at(offset=0).dense(1, 3)", ValueError, "keys span 3"),
        ("same_document(lengths=[2, -1])", ValueError, "at least 0"),
        ("same_document(lengths=[2, 2]).dense(3)", ValueError, "reach 4 tokens"),
        ("same_document(cu_seqlens=[2, 3])", ValueError, "start at 0"),
        ("key_padding([0.0, -1e9])", TypeError, "additive"),
        ("key_padding([0, -10000])", ValueError, "additive"),
        ("key_padding(lengths=[5]).dense(3)", ValueError, "reach 5 tokens"),
        ("key_padding(lengths=[1], side='top')", ValueError, "side must be"),
        (
            "key_padding(lengths=1, side='left').at(kv_positions=[0]).dense(1)",
            ValueError,
            "last key",
        ),
        ("(first_keys([1, 2]) & first_keys([1, 2, 3])).dense(3)", ValueError, "sizes 2 and 3"),
        ("tree([1, 0])", ValueError, "cycle"),
        ("tree([-1, 1])", ValueError, "cycle"),
        ("tree([-1, 5])", ValueError, "below 2"),
        ("tree([-1, 0], start=2).dense(5)", ValueError, "covers 4 tokens"),
        ("tree([-1]) & sliding_window(4)", ValueError, "measures distance"),
        ("(causal() | same_chunk(2)) & ~tree([-1])", ValueError, "measures distance"),
        ("causal().dense(2, 3)", ValueError, 'offset="end"'),
        ("causal().at(offset=1).at(offset=2)", ValueError, "different placement"),
        ("causal().at(offset=1) & causal().at(offset='end')", ValueError, "different placement"),
        ("causal().at()", TypeError, "either offset"),
        ("causal().at(q_positions=[0]).dense(2)", ValueError, "1 entries"),
        ("causal().at(kv_positions=[0]).dense(1)", ValueError, "needs q_positions"),
        ("from_function(lambda q, k: q - k).dense(2)", TypeError, "one bool per cell"),
        ("pattern('chain', 0 <= K <= Q)", TypeError, "join comparisons"),
    ],
)
def test_errors(source, error, words):
    with pytest.raises(error, match=words):
        eval(source, vars(am).copy())
