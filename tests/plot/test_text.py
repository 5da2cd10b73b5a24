import pprint
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import attnmask as am

PAGE = Path(__file__).parents[2] / "docs" / "patterns.md"


def signs(text):
    return np.array([line.split() for line in text.split("\n\n")[0].splitlines()])


def test_cells_up_to_the_limit(xp):
    ids = np.arange(128) // 5
    shown = (am.causal() & am.same_document(xp.asarray(ids))).show(128)
    assert ((signs(shown) == "#") == np.tril(ids[:, None] == ids)).all()
    assert set(shown) == set("#. \n")


def test_batch_rows_have_headings_and_a_limit():
    mask = am.key_padding(lengths=[1, 2, 0])
    assert mask.show(1, 2) == "batch row 0\n# .\n\nbatch row 1\n# #\n\nbatch row 2\n. ."
    assert mask.show(1, 2, limit=2).endswith("# #\n\nand 1 more batch rows")


@pytest.mark.parametrize("q_len, kv_len", [(131, 131), (3, 200), (1100, 1100)])
def test_a_summary_is_exact_while_cells_are_affordable(xp, q_len, kv_len):
    flags = np.arange(kv_len) % 50 < 45
    mask = am.from_function(lambda q, k: k < q + 40) & am.key_padding(xp.asarray(flags))
    cells = (np.arange(kv_len) < np.arange(q_len)[:, None] + 40) & flags
    shown = mask.at(offset=0).show(q_len, kv_len)
    height, width = map(int, re.search(r"(\d+) x (\d+) cells", shown).groups())
    for (i, j), sign in np.ndenumerate(signs(shown)):
        block = cells[i * height : (i + 1) * height, j * width : (j + 1) * width]
        assert sign == ("#" if block.all() else "+" if block.any() else ".")
    assert signs(shown).shape == (-(-q_len // height), -(-kv_len // width))
    assert "unsure" not in shown


def test_a_million_tokens_fit_a_screen_and_little_memory():
    tracemalloc.start()
    shown = (am.causal() & am.same_chunk(500_000)).show(1_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    quarter = np.where(np.eye(16), "+", np.where(np.tri(16), "#", "."))
    empty = np.full((16, 16), ".")
    assert (signs(shown) == np.block([[quarter, empty], [empty, quarter]])).all()
    assert "31250 x 31250" in shown and peak < 50e6


def test_tiles_keep_batch_rows_apart(xp):
    shown = am.first_keys(xp.asarray([10**5, 0])).show(10**5, limit=2)
    assert shown.startswith("batch row 0\n# #\n# #\n\nbatch row 1\n. .\n. .\n")


def test_empty_and_bad_sizes():
    assert am.causal().show(0) == ""
    with pytest.raises(ValueError, match="limit must be at least 1"):
        am.causal().show(2, limit=0)


def test_prompts_show_the_grid_and_the_expression():
    assert repr(am.causal().show(2)) == "# .\n# #"
    mask = am.causal() & am.same_document([0, 0, 1])
    assert pprint.pformat(mask, width=10) == "causal() & same_document([0, 0, 1])"
    assert pprint.pformat([mask]) == f"[{mask!r}]"


def test_the_gallery_shows_every_pattern():
    page = PAGE.read_text(encoding="utf-8")
    for name in am.__all__:
        if getattr(getattr(am, name), "__annotations__", {}).get("return") is am.Mask:
            assert f"am.{name}(" in page
