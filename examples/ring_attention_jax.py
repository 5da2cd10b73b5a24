"""Ring attention over packed documents with jax.shard_map: four CPU devices, zigzag shards.

Each device keeps its queries while keys, values and their positions travel round the ring. The
output and the gradients are compared with attention on one device.
Run: python examples/ring_attention_jax.py
"""

import functools

import jax
import numpy as np

import attnmask as am

DEVICES, LENGTHS = 4, [300, 84, 500, 140]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", DEVICES)
TOKENS = jax.P(None, None, "ring")


def zigzag(length):
    """An early and a late chunk for each device, so that all get an equal share of the work."""
    chunks = np.arange(length).reshape(2 * DEVICES, -1)
    return np.stack([chunks[:DEVICES], chunks[::-1][:DEVICES]], axis=1).ravel()


@functools.partial(
    jax.shard_map,
    mesh=jax.sharding.Mesh(jax.devices(), ("ring",)),
    in_specs=(TOKENS, TOKENS, TOKENS, jax.P(), jax.P("ring")),
    out_specs=TOKENS,
)
def ring_attention(q, k, v, mask, positions):
    def step(held, _):
        k, v, kv_positions = held
        pair = mask.at(q_positions=positions, kv_positions=kv_positions)
        part = am.attention(q, k, v, pair, return_lse=True)
        onward = [(i, (i + 1) % DEVICES) for i in range(DEVICES)]
        return jax.lax.ppermute(held, "ring", onward), part

    _, (outputs, lses) = jax.lax.scan(step, (k, v, positions), length=DEVICES)
    return am.merge_attention(outputs, lses)[0]


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(attend, inputs, upstream, *rest):
    output, pull_back = jax.vjp(lambda *qkv: attend(*qkv, *rest), *inputs)
    return [output, *pull_back(upstream)]


if __name__ == "__main__":
    mask = am.causal() & am.same_document(lengths=LENGTHS)
    *qkv, upstream = np.random.default_rng(0).standard_normal(
        (4, 1, 4, sum(LENGTHS), 32), "float32"
    )
    order = zigzag(sum(LENGTHS))

    whole = with_gradients(am.attention, qkv, upstream, mask)
    shards = [x[:, :, order] for x in qkv]
    ring = with_gradients(ring_attention, shards, upstream[:, :, order], mask, order)
    for got, wanted in zip(ring, whole, strict=True):
        np.testing.assert_allclose(got, np.asarray(wanted)[:, :, order], atol=2e-5)
    print(f"{DEVICES} devices: the output and gradients equal those on one device")
