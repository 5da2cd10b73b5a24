"""The patterns against attention-gym's, which were written independently."""

import pytest
import torch
from attn_gym import masks
from torch.nn.attention.flex_attention import create_mask

import attnmask as am

FLAGS, BOUNDS, PARENTS = (
    torch.arange(36) % 11 == 3,
    torch.tensor([0, 9, 10, 36]),
    [-1, 0, 0, 1, 2, 1],
)
TREE = masks.generate_jetspec_tree_causal_mask_mod(
    30, masks.build_tree_ancestor_matrix(PARENTS, "cpu")
)
PAIRS = [
    (am.causal(), masks.causal_mask),
    (am.sliding_window(6), masks.generate_sliding_window(5)),  # theirs leaves out the own key
    (am.prefix_lm(7), masks.generate_prefix_lm_mask(7)),
    (am.band(8, 8) & am.dilated(3), masks.generate_dilated_sliding_window(8, 3)),
    (am.band(2, 2) | am.global_tokens(FLAGS), masks.generate_global_sliding_window(2, FLAGS)),
    (am.causal() & am.same_chunk(5), masks.batchify_mask_mod(masks.causal_mask, 5)),
    (
        am.causal() & am.same_document(cu_seqlens=BOUNDS),
        masks.generate_doc_mask_mod(masks.causal_mask, BOUNDS),
    ),
    (am.neighborhood((6, 6), (3, 5)), masks.generate_natten(6, 6, 3, 5)),
    (am.block_diffusion(18, 4), masks.generate_block_diffusion_mask(18, 4)),
    (am.tree(PARENTS, start=30).at("end"), TREE),
]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=[theirs.__name__ for _, theirs in PAIRS])
def test_same_cells(ours, theirs):
    q_len = len(PARENTS) if theirs is TREE else 36
    assert ours.dense(q_len, 36, xp=torch).equal(create_mask(theirs, 1, 1, q_len, 36, "cpu")[0, 0])
