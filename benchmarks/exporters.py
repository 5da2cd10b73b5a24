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


def case(ours, name, peer, target=None):
    return Case(ours, {name: peer}, {} if target is None else target, tolerance=None)


def document_ids(backend, size, rows=BATCH):
    """Ten documents a row."""
    return backend.asarray(np.sort(np.random.default_rng(0).integers(10, size=(rows, size))))


def documents(ids):
    return am.causal() & am.same_document(ids)


def flex(backend, size):
    import torch
    from torch.nn.attention.flex_attention import create_block_mask

    ids, compiled = (
        document_ids(backend, size, 1)[0],
        torch.compile(create_block_mask, dynamic=False),
    )

    def mask_mod(b, h, q, k):
        return (k <= q) & (ids[q] == ids[k])

    peer = partial(compiled, mask_mod, None, None, size, size, ids.device)
    target = 200 if size == 32768 and backend.name == "torch" else None
    return case(
        lambda: export.to_flex(documents(ids), size), "compiled create_block_mask", peer, target
    )


def torch_cells(ids):
    return (ids[:, None, :, None] == ids[:, None, None, :]).tril_()


def sdpa(backend, size):
    ids = document_ids(backend, size)
    q = backend.asarray(np.zeros((BATCH, HEADS, size, 1)))
    return case(
        lambda: export.to_sdpa(documents(ids), q, q), "== and tril_", lambda: torch_cells(ids)
    )


def modules(backend, size, packed):
    nn = backend.module.nn
    layer = nn.TransformerEncoderLayer(HEADS, HEADS, batch_first=True)
    x, ids = backend.asarray(np.zeros((BATCH, size, HEADS))), document_ids(backend, size)
    if packed:
        return case(
            lambda: export.to_multihead_attention(documents(ids), layer.self_attn, x, x),
            "==, tril_ and repeat_interleave",
            lambda: (~torch_cells(ids)[:, 0]).repeat_interleave(HEADS, dim=0),
        )
    peer = partial(nn.Transformer.generate_square_subsequent_mask, size, x.device)
    ours = partial(export.to_transformer, am.causal(), layer, x)
    return case(ours, "generate_square_subsequent_mask", peer)


def hugging_face(backend, size, step):
    import transformers
    from transformers.masking_utils import create_causal_mask

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=HEADS * 2, num_attention_heads=HEADS, num_hidden_layers=1
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    ids, cache, valid = document_ids(backend, size), None, None
    mask = partial(documents, ids)
    if step:
        cache, valid, ids = transformers.DynamicCache(), ids > 0, ids[:, -1:]
        cache.update(*[backend.asarray(np.zeros((BATCH, HEADS, size - 1, 2)))] * 2, 0)
        mask = lambda: am.causal() & am.key_padding(valid)  # noqa: E731

    def ours():
        return export.to_transformers(mask(), model, ids, cache=cache)

    x, positions = backend.asarray(np.zeros((*ids.shape, 1))), ours()["position_ids"]
    return case(
        ours, "create_causal_mask", partial(create_causal_mask, config, x, valid, cache, positions)
    )


def varlen(backend, size):
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    positions = backend.asarray(np.arange(size)[None] % (size // 10))
    return case(
        lambda: export.to_varlen(
            am.causal() & am.same_document(position_ids=positions.cpu()), size, like=positions
        ),
        "prepare_fa_kwargs_from_position_ids",
        lambda: prepare_fa_kwargs_from_position_ids(positions),
    )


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
    return Case(ours, {"Flax's combine_masks": peer}, {})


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


def cases(backend):
    def each(name, make, sizes, *options):
        return [(f"{name} {size}", partial(make, backend, size, *options)) for size in sizes]

    if backend.library == "torch":
        yield from each("to_flex documents", flex, [4096, 32768])
        yield from each("to_sdpa documents", sdpa, [16, 2048])
        yield from each("to_multihead_attention documents", modules, [16, 1024], True)
        yield from each("to_transformer causal", modules, [16, 2048], False)
        if importlib.util.find_spec("transformers"):
            yield from each("to_transformers documents", hugging_face, [16, 2048], False)
            yield from each("to_transformers decode step", hugging_face, [2048], True)
            yield from each("to_varlen documents", varlen, [32768])
    if backend.library == "jax":
        if importlib.util.find_spec("flax"):
            yield from each("to_jax documents", flax, [16, 2048], False)
            yield from each("to_jax documents under jit", flax, [2048], True)
        yield from each("to_splash documents and its kernel", splash, [8192])
