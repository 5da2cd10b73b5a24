"""Each exporter beside the framework's own builder. Our time includes making the Mask.

The results differ in form, so tests/export compares them, and this suite only times them.
"""

import importlib.util
from functools import partial

import numpy as np

import attnmask as am
from attnmask import export
from benchmarks.harness import Case

BATCH, HEADS = 4, 8


def case(ours, name, peer, target=0.9):
    return Case(ours, {name: peer}, target, tolerance=None)


def document_ids(backend, size, rows=BATCH):
    """Ten documents a row."""
    return backend.asarray(np.sort(np.random.default_rng(0).integers(10, size=(rows, size))))


def documents(ids):
    return am.causal() & am.same_document(ids)


def masks(backend, kind, rows, q_len, kv_len):
    """Functions that make a Mask, and by hand its `(batch or 1, q, kv)` cells in torch."""
    ids, past = document_ids(backend, kv_len, rows), kv_len - q_len
    valid, width = ids > 0, kv_len // 5

    def ones(rows):
        return valid.new_ones(rows, q_len, kv_len)

    def left_padding():
        return valid[:, None] if q_len == 1 else valid[:, None] & ones(1).tril_(past)

    make, cells = {
        "documents": (
            lambda: documents(ids),
            lambda: (ids[:, past:, None] == ids[:, None]).tril_(past),
        ),
        "left padding": (lambda: am.causal() & am.key_padding(valid), left_padding),
        "padding": (lambda: am.key_padding(valid), lambda: valid[:, None]),
        "window": (
            lambda: am.sliding_window(width),
            lambda: ones(1).tril_(past).triu_(past - width + 1),
        ),
    }[kind]
    return (lambda: make().at("end")) if past else make, cells


def flex(backend, kind, rows, q_len, kv_len):
    import torch
    from torch.nn.attention.flex_attention import create_block_mask

    ids, past = document_ids(backend, kv_len, rows), kv_len - q_len
    valid, width, row = ids > 0, kv_len // 5, ids[0]
    mask_mod = {
        "documents": lambda b, h, q, k: (k <= q) & (row[q] == row[k]),
        "left padding": lambda b, h, q, k: (k <= q + past) & valid[b, k],
        "window": lambda b, h, q, k: (k <= q + past) & (k > q + past - width),
    }[kind]
    mask = masks(backend, kind, rows, q_len, kv_len)[0]
    compiled = torch.compile(create_block_mask, dynamic=False)
    return case(
        lambda: export.to_flex(mask(), q_len, kv_len, device=ids.device),
        "compiled create_block_mask",
        partial(compiled, mask_mod, rows if rows > 1 else None, None, q_len, kv_len, ids.device),
        200 if q_len == 32768 and backend.name == "torch" else 0.9,
    )


def sdpa(backend, kind, rows, q_len, kv_len):
    mask, cells = masks(backend, kind, rows, q_len, kv_len)
    q, k = (backend.asarray(np.zeros((rows, HEADS, n, 1))) for n in (q_len, kv_len))
    return case(lambda: export.to_sdpa(mask(), q, k), "by hand", lambda: cells()[:, None])


def multihead(backend, kind, rows, q_len, kv_len):
    mask, cells = masks(backend, kind, rows, q_len, kv_len)
    module = backend.module.nn.MultiheadAttention(HEADS, HEADS, batch_first=True)
    q, k = (backend.asarray(np.zeros((rows, n, HEADS))) for n in (q_len, kv_len))

    def peer():
        hidden = ~cells()
        if kind == "left padding" and q_len > 1:  # a row that sees no key would be NaN
            hidden.diagonal(0, 1, 2).fill_(False)
        return hidden.repeat_interleave(HEADS, dim=0) if min(hidden.shape) > 1 else hidden

    return case(lambda: export.to_multihead_attention(mask(), module, q, k), "by hand", peer)


def transformer(backend, kind, rows, q_len, kv_len):
    nn = backend.module.nn
    layer = nn.TransformerEncoderLayer(HEADS, HEADS, batch_first=True)
    x = backend.asarray(np.zeros((rows, q_len, HEADS)))
    peer = partial(nn.Transformer.generate_square_subsequent_mask, q_len, x.device)
    ours = partial(export.to_transformer, am.causal(), layer, x)
    return case(ours, "generate_square_subsequent_mask", peer)


def hugging_face(backend, kind, rows, q_len, kv_len):
    """The peer is given the position ids, which ours also has to count."""
    import transformers
    from transformers.masking_utils import create_causal_mask

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=HEADS * 2, num_attention_heads=HEADS, num_hidden_layers=1
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    ids, cache, past = document_ids(backend, kv_len, rows), None, kv_len - q_len
    valid, new = None if kind == "documents" else ids > 0, ids[:, past:]
    if past:
        cache = transformers.DynamicCache()
        cache.update(*[backend.asarray(np.zeros((rows, HEADS, past, 2)))] * 2, 0)

    def ours():
        mask = documents(ids) if valid is None else am.causal() & am.key_padding(valid)
        return export.to_transformers(mask, model, new, cache=cache)

    x, positions = backend.asarray(np.zeros((rows, q_len, 1))), ours()["position_ids"]
    return case(
        ours, "create_causal_mask", partial(create_causal_mask, config, x, valid, cache, positions)
    )


def varlen(backend, kind, rows, q_len, kv_len):
    from transformers import modeling_flash_attention_utils as theirs

    positions = backend.asarray(np.tile(np.arange(q_len) % (q_len // 10), (rows, 1)))
    valid = document_ids(backend, kv_len, rows) > 0

    def ours():
        if kind == "documents":
            mask = am.same_document(position_ids=positions.cpu())
        else:
            mask = am.key_padding(valid.cpu())
        return export.to_varlen(am.causal() & mask, q_len, like=positions)

    if kind == "documents":
        peer = partial(theirs.prepare_fa_kwargs_from_position_ids, positions)
    else:
        peer = partial(theirs._get_unpad_data, valid)
    return case(ours, peer.func.__name__, peer)


def flax(backend, size, jit):
    import jax
    from flax import nnx

    ids, q = document_ids(backend, size), backend.asarray(np.zeros((BATCH, size, HEADS, 1)))

    def ours(ids, q):
        return export.to_jax(documents(ids), q, q)["mask"]

    def peer(ids, q):
        same = nnx.make_attention_mask(ids, ids, jax.numpy.equal, dtype=bool)
        return nnx.combine_masks(nnx.make_causal_mask(ids, dtype=bool), same, dtype=bool)

    ours, peer = (partial(jax.jit(f) if jit else f, ids, q) for f in (ours, peer))
    return Case(ours, {"Flax's combine_masks": peer})


def splash(backend, size):
    from jax.experimental.pallas.ops.tpu import splash_attention as theirs
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask_info as info

    ids = np.arange(size) * 10 // size

    def kernel(head):
        info._process_mask.cache_clear()
        return theirs.make_splash_mha_single_device(theirs.MultiHeadMask([head])).fwd_mask_info

    return case(
        lambda: kernel(export.to_splash(documents(ids), size)),
        "NumpyMask",
        lambda: kernel(theirs.NumpyMask(np.tril(ids[:, None] == ids))),
    )


# Batch rows, queries and keys.
SHAPES = [(4, 16, 16), (3, 333, 333), (512, 37, 37), (4, 1024, 1024), (8, 1, 1531)]
TORCH = [
    ("to_flex", flex, "documents", [(1, 4096, 4096), (1, 32768, 32768)]),
    ("to_flex", flex, "left padding", [(64, 333, 333), (8, 1, 1531)]),
    ("to_flex", flex, "window", [(1, 9001, 9001)]),
    ("to_sdpa", sdpa, "documents", [*SHAPES, (4, 2048, 2048)]),
    ("to_sdpa", sdpa, "left padding", SHAPES),
    ("to_sdpa", sdpa, "window", [(1, 1531, 1531), (1, 1, 1531)]),
    ("to_multihead_attention", multihead, "documents", SHAPES[:4]),
    ("to_multihead_attention", multihead, "left padding", SHAPES),
    ("to_multihead_attention", multihead, "padding", [(512, 37, 37)]),
    ("to_multihead_attention", multihead, "window", [(1, 1531, 1531)]),
    ("to_transformer", transformer, "causal", [(4, 16, 16), (4, 333, 333), (4, 2048, 2048)]),
]
TRANSFORMERS = [
    ("to_transformers", hugging_face, "documents", [*SHAPES[:3], (4, 2048, 2048)]),
    ("to_transformers", hugging_face, "left padding", [*SHAPES[:3], (4, 1, 2048), (64, 5, 777)]),
    ("to_varlen", varlen, "documents", [(1, 333, 333), (1, 32768, 32768), (512, 37, 37)]),
    ("to_varlen", varlen, "left padding", [(8, 1531, 1531), (512, 37, 37)]),
]


def cases(backend):
    def each(name, make, sizes, *options):
        return [(f"{name} {size}", partial(make, backend, size, *options)) for size in sizes]

    if backend.library == "torch":
        table = TORCH + (TRANSFORMERS if importlib.util.find_spec("transformers") else [])
        for name, make, kind, shapes in table:
            for shape in shapes:
                size = "x".join(map(str, shape))
                yield f"{name} {kind} {size}", partial(make, backend, kind, *shape)
    if backend.library == "jax":
        if importlib.util.find_spec("flax"):
            yield from each("to_jax documents", flax, [16, 2048], False)
            yield from each("to_jax documents under jit", flax, [2048], True)
        yield from each("to_splash documents and its kernel", splash, [8192])
