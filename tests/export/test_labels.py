import random

import numpy as np
import pytest

import attnmask as am
import oracle

X = -100
IDS = [5, 6, 7, 8, 9]
DOCUMENTS = am.same_document([0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (am.causal(), [6, 7, 8, 9, X]),
        (am.causal() & DOCUMENTS, [6, X, 8, 9, X]),
        (DOCUMENTS, [6, X, 8, 9, X]),
        (am.sliding_window(1) & am.same_chunk(3) & DOCUMENTS, [6, X, 8, 9, X]),
        ((am.causal() & DOCUMENTS) | am.first_keys(2), [6, X, 8, 9, X]),
        (am.causal() & am.key_padding([0, 0, 1, 1, 1]), [X, X, 8, 9, X]),
        (am.causal() & am.key_padding(lengths=3), [6, 7, X, X, X]),
        (am.causal() & am.key_padding([1, 1, 0, 1, 1]), [6, X, X, 9, X]),
        (am.causal() & am.same_document(lengths=[1, 2]), [X, 7, X, X, X]),
        (am.from_dense((am.causal() & DOCUMENTS).dense(5), convention="visible"), [6, X, 8, 9, X]),
        (am.from_function(lambda q, k: q // 2 == k // 2), [6, X, 8, X, X]),
    ],
)
def test_labels(xp, mask, expected):
    ids = xp.asarray(IDS)
    assert xp.read(am.next_token_labels(ids, mask)).tolist() == expected
    assert xp.read(am.next_token_labels(ids, mask, shift=False)).tolist() == [X, *expected[:-1]]
    assert xp.read(ids).tolist() == IDS


@pytest.mark.parametrize("seed", range(12))
def test_random_documents_and_padding(xp, seed):
    patterns = oracle.Patterns(random.Random(seed), 11, 2, xp.asarray)
    name = ["document_ids", "document_bounds", "document_positions"][seed % 3]
    spec = getattr(patterns, name)() & patterns.key_padding()
    cells, ids = spec.cells([range(11)] * 2, [range(11)] * 2)[:, 0], np.arange(22).reshape(2, 11)
    expected = [
        [ids[b, t + 1] if t < 10 and cells[b, t + 1, t : t + 2].all() else -1 for t in range(11)]
        for b in range(2)
    ]
    mask = spec.mask & patterns.sliding_window().mask
    assert (
        xp.read(am.next_token_labels(xp.asarray(ids), mask, ignore_index=-1)).tolist() == expected
    )


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_narrow_ids_widen(xp, dtype):
    labels = am.next_token_labels(xp.asarray([200, 201], dtype), am.causal(), ignore_index=-99999)
    assert xp.read(labels).tolist() == [201, -99999]


@pytest.mark.needs("torch")
def test_labels_of_transposed_ids_can_be_flattened_for_a_loss():
    import torch

    labels = am.next_token_labels(torch.arange(12).view(4, 3).T, am.causal())
    assert labels.view(-1).tolist() == [3, 6, 9, X, 4, 7, 10, X, 5, 8, 11, X]


@pytest.mark.parametrize("ids", [[], [7]])
def test_nothing_to_predict(ids):
    assert am.next_token_labels(ids, am.causal()).tolist() == [X] * len(ids)


@pytest.mark.parametrize(
    ("ids", "mask", "error", "message"),
    [
        ([0.5, 1.0], am.causal(), TypeError, "integers"),
        ([[[1]]], am.causal(), ValueError, "shape"),
        ([1, 2], np.ones((2, 2)), TypeError, "from_dense"),
        ([1, 2], DOCUMENTS, ValueError, "covers 5 tokens"),
        ([1, 2], am.tree([-1, 0]), ValueError, "no single next token"),
        ([1, 2], am.causal().at(3), ValueError, "whole sequence"),
        ([[1, 2]], am.key_padding(lengths=[1, 2]), ValueError, "batch of 2"),
    ],
)
def test_bad_input(ids, mask, error, message):
    with pytest.raises(error, match=message):
        am.next_token_labels(ids, mask)


@pytest.mark.only("torch", "jax")
def test_under_a_compiler(xp):
    def labels(ids, documents):
        return am.next_token_labels(ids, am.causal() & am.same_document(documents))

    if xp.library == "jax":
        compiled = pytest.importorskip("jax").jit(labels)
    else:
        compiled = xp.module.compile(labels, fullgraph=True, backend="eager")
    got = compiled(xp.asarray([IDS]), xp.asarray([[0, 0, 1, 1, -1]]))
    assert xp.read(got).tolist() == [[6, X, 8, X, X]]


def test_a_function_is_held_to_its_contract():
    ids = np.arange(50_000)
    labels = am.next_token_labels(ids, am.from_function(lambda q, k: q * k >= 0))
    assert labels.tolist() == [*ids[1:], X]
    with pytest.raises(TypeError, match="one bool per cell"):
        am.next_token_labels(IDS, am.from_function(lambda q, k: (q >= k) * 1))
