"""Grids of tiles that are large enough to be judged band by band."""

import numpy as np
import pytest

import attnmask as am

N = 700
Q, K = np.arange(N)[:, None], np.arange(N)
IDS = np.stack([K // 300, K // 45])
ARRAY = (Q // 200 == K // 170) & (Q + K != 555)
CASES = {
    "sinks": (am.sliding_window(200, sinks=3), (K <= Q) & ((Q - K < 200) | (K < 3))),
    "documents": (am.same_document(IDS), IDS[:, None, :, None] == IDS[:, None, None]),
    "padding": (am.key_padding(lengths=401), (K < 401) & (Q >= 0)),
    "array": (am.from_dense(ARRAY, convention="visible"), ARRAY),
    "offset": (am.same_chunk(100).at(30), (Q + 30) // 100 == K // 100),
}


@pytest.mark.parametrize("name", CASES)
def test_tiles_of_one_token_are_the_cells(name):
    mask, cells = CASES[name]
    np.testing.assert_array_equal(mask.tiles(N, size=1), 2 * cells)
