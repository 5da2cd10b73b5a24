"""DTensor on four gloo processes over loopback. Every process runs every `check_` function."""

import datetime
import math
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import attnmask as am
import oracle

WORLD, SIZES = 4, (1, 7, 24, 70)


def test_on_four_processes(tmp_path):
    tests = str(Path(__file__).parents[1])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {"PYTHONPATH": tests, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    done = subprocess.run(
        command, env=os.environ | options, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed") == WORLD * len(checks())


def spread(x, mesh, *axes):
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return distribute_tensor(torch.tensor(x), mesh, placements, src_data_rank=None)


def close(got, wanted, atol=1e-12):
    np.testing.assert_allclose(got.full_tensor().detach(), wanted, atol=atol)


def check_scores(mesh):
    """Uneven and empty shards, over every axis and over one axis twice."""
    layouts = [(2, None), (2, 2), (0, 2), (1, 3), (2, 3), (3, 3), (None, None)]
    for seed in range(21):
        mask, cells = oracle.draw(seed, SIZES)
        shape = (2, len(cells), 3, *cells.shape[-2:])
        values, upstream = np.random.default_rng(seed).standard_normal(shape)
        scores = spread(np.where(cells, values, np.nan), mesh, *layouts[seed % 7]).requires_grad_()
        pull, weights = spread(upstream, mesh, *layouts[seed % 7]), oracle.softmax(values, cells)[0]
        pulled = weights * (upstream - (upstream * weights).sum(-1, keepdims=True))
        for operation, wanted, gradient in (
            (am.apply_mask, np.where(cells, values, -np.inf), np.where(cells, upstream, 0)),
            (am.masked_softmax, weights, pulled),
        ):
            got, target = operation(scores, mask), scores.detach().clone()
            assert got.placements == scores.placements
            close(got, wanted)
            close(torch.autograd.grad(got, scores, pull)[0], gradient)
            assert operation(target, mask, out=target) is target
            close(target, wanted)


def check_no_communication(mesh):
    scores = spread(np.ones((2, 3, 9, 9)), mesh, 0, 2)
    with CommDebugMode() as traffic:
        masked = am.apply_causal_mask(scores, fill=0)
        am.masked_softmax(scores, am.causal())
    assert traffic.get_total_counts() == 0
    close(masked, np.broadcast_to(np.tri(9), masked.shape))


def check_out(mesh):
    scores, out = (spread(np.full((6, 6), x), mesh, 0, 1) for x in (1.0, 5.0))
    assert am.apply_causal_mask(scores, fill=0, out=out) is out
    close(out, np.tri(6))
    close(scores, np.ones((6, 6)))
    doubled = 2 * scores.requires_grad_()
    am.apply_causal_mask(doubled, fill=0, out=doubled)
    close(torch.autograd.grad(doubled.sum(), scores)[0], 2 * np.tri(6))


def check_attention(mesh):
    """Keys arrive sharded like the queries. Two key heads do not divide among four processes."""
    for seed, axes in enumerate([(2, None), (2, 2), (0, 2), (1, 2), (1, 1), (0, 1)] * 2):
        mask, cells = oracle.draw(seed, SIZES)
        qkv = [np.float64(x) for x in oracle.qkv(seed, len(cells), *cells.shape[-2:], v_width=5)]
        inputs = [spread(x, mesh, *axes).requires_grad_() for x in qkv]
        results = am.attention(*inputs, mask, return_lse=True)
        wanted = oracle.attention(*qkv, cells)
        upstream = [np.random.default_rng(seed).standard_normal(x.shape) for x in wanted]
        grads = torch.autograd.grad(results, inputs, [spread(x, mesh, *axes) for x in upstream])
        wanted += oracle.attention_gradients(*qkv, cells, *upstream)
        for got, value in zip((*results, *grads), wanted, strict=True):
            close(got, value, 1e-10)
        assert results[0].placements == inputs[0].placements
    merged, lse = am.merge_attention([results[0]] * 2, [results[1]] * 2)
    close(merged, wanted[0], 1e-10)
    close(lse, wanted[1] + math.log(2), 1e-10)
    q, k = (spread(np.ones((2, 2, n, 4)), mesh, 0, 1) for n in (3, 0))
    close(am.attention(q, k, k, am.bidirectional(), return_lse=True)[1], -np.inf)


def check_compiled(mesh):
    mask = am.causal() & am.same_document([0, 0, 0, 0, 1, 1])
    compiled = torch.compile(am.apply_mask, backend="aot_eager", fullgraph=True)
    wanted = np.where(mask.dense(6), 1, -np.inf)
    for axes in ((0, None), (0, 1)):
        close(compiled(spread(np.ones((6, 6)), mesh, *axes), mask), wanted)


def check_refusals(mesh):
    ones, causal = np.ones((1, 2, 4, 4)), am.causal()
    scores, plain = spread(ones, mesh, 2, None), torch.tensor(ones)
    with pytest.raises(ValueError, match="Partial"):
        am.apply_mask(DTensor.from_local(plain, mesh, [Partial(), Replicate()]), causal)
    with pytest.raises(ValueError, match="placements of scores"):
        am.apply_mask(scores, causal, out=spread(ones, mesh, 3, None))
    for source, out in ((scores, plain), (plain, scores)):
        with pytest.raises(TypeError, match="both be DTensors"):
            am.apply_mask(source, causal, out=out)
        with pytest.raises(TypeError, match="both be DTensors"):
            am.attention(source, out, out, causal)
    with pytest.raises(ValueError, match="over its width"):
        am.attention(spread(ones, mesh, 3, None), scores, scores, causal)
    with pytest.raises(TypeError, match="full_tensor"):
        am.same_document(spread(np.arange(4), mesh, 0, None))
    lopsided = torch.ones(1 + 2 * mesh.get_coordinate()[0], 4)
    lopsided = DTensor.from_local(
        lopsided, mesh, [Shard(0), Replicate()], shape=(4, 4), stride=(4, 1)
    )
    with pytest.raises(ValueError, match="positions are unknown"):
        am.apply_mask(lopsided, causal)


def checks():
    return [function for name, function in globals().items() if name.startswith("check_")]


def work(rank, store):
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, WORLD, rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2))
    warnings.filterwarnings("error", module="attnmask")
    for check in checks():
        check(mesh)
        print(check.__name__, "passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, sys.argv[1:], WORLD, start_method="fork")
