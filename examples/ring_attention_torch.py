"""Ring attention over packed documents on torch.distributed: two processes, zigzag shards.

Each process keeps its queries while keys and values travel round the ring. The output and the
gradients are compared with attention on one device. Run: python examples/ring_attention_torch.py
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import attnmask as am

WORLD, LENGTHS = 2, [300, 84, 500, 140]


def zigzag(length, rank):
    """An early and a late chunk for each rank, so that all get the same share of a causal mask."""
    chunks = torch.arange(length).chunk(2 * WORLD)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def shift(x, step):
    """Send `x` to the rank `step` further on, and return what arrives."""
    rank, arrived = dist.get_rank(), torch.empty(x.shape, dtype=x.dtype)
    sending = dist.isend(x.contiguous(), (rank + step) % WORLD)
    dist.recv(arrived, (rank - step) % WORLD)
    sending.wait()
    return arrived


class PassOn(torch.autograd.Function):
    """Gradients travel the other way round."""

    @staticmethod
    def forward(ctx, x):
        return shift(x, 1)

    @staticmethod
    def backward(ctx, grad):
        return shift(grad, -1)


def ring_attention(q, k, v, mask):
    rank, length = dist.get_rank(), WORLD * q.shape[2]
    held, parts = torch.stack([k, v]), []
    for step in range(WORLD):
        held = PassOn.apply(held) if step else held
        owner = (rank - step) % WORLD
        pair = mask.at(q_positions=zigzag(length, rank), kv_positions=zigzag(length, owner))
        parts.append(am.attention(q, *held, pair, return_lse=True))
    return am.merge_attention(*zip(*parts, strict=True))[0]


def with_gradients(attend, inputs, upstream, mask):
    inputs = [x.clone().requires_grad_() for x in inputs]
    output = attend(*inputs, mask)
    return [output, *torch.autograd.grad(output, inputs, upstream)]


def work(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD)
    torch.manual_seed(0)
    mask = am.causal() & am.same_document(lengths=LENGTHS)
    *qkv, upstream = torch.randn(4, 1, 4, sum(LENGTHS), 32)
    mine = zigzag(sum(LENGTHS), rank)

    whole = with_gradients(am.attention, qkv, upstream, mask)
    ring = with_gradients(ring_attention, [x[:, :, mine] for x in qkv], upstream[:, :, mine], mask)
    for got, wanted in zip(ring, whole, strict=True):
        torch.testing.assert_close(got, wanted[:, :, mine], atol=2e-5, rtol=0)
    print(f"rank {rank}: the output and gradients equal those on one device")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (Path(folder, "store").as_uri(),), WORLD)
