"""CPU stand-ins for what only a GPU can run. They test the code around a kernel, not the GPU."""

import contextlib
import ctypes
import functools
import math
import subprocess
import tempfile

import numpy as np

from attnmask._backends.on_cupy import kernels

_ONE_LANE = """
#include <cmath>
using std::exp; using std::fmax;
#define __global__
#define __shfl_xor_sync(lanes, value, distance) value
struct { unsigned x, y; } blockIdx, threadIdx;
extern "C" void become(unsigned block, unsigned warp) { blockIdx.x = block; threadIdx.y = warp; }
"""


@functools.cache
def raw_kernel(source, operation, element):
    """The CUDA source built by the C++ compiler, with warps of one lane that run in turn."""
    text = kernels.program(source, operation, element)
    text = text.replace("#include <cuda_fp16.h>", "typedef _Float16 __half;")
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-xc++", "-", "-shared", "-fPIC", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=_ONE_LANE + text, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")

    def launch(grid, block, arguments):
        words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
        words = [ctypes.c_int64(word) for word in words]
        for place in np.ndindex(grid[0], block[1]):
            library.become(*place)
            library.masked(*words)

    return launch


def _check(flash, q, k, v, bias):
    """What torch's CUDA sources demand of the inputs."""
    for x in (q, k, v):
        assert x.stride(3) == 1
        assert not any(n % 8 for n in (x.shape[3], x.storage_offset(), *x.stride()[:3]))
    if flash:
        assert q.element_size() == 2
        assert q.shape[3] == v.shape[3] <= 256
    else:
        assert q.shape[1] == k.shape[1]
    if bias is not None:
        assert (bias.dtype, bias.shape) == (q.dtype, (*q.shape[:3], k.shape[2]))
        assert bias.stride(3) == 1
        assert not any(n % 8 for n in bias.stride()[:3])


def _scores(q, k, bias, causal, scale):
    scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    if causal:
        assert q.shape[2] == k.shape[2]  # otherwise the two kernels align it differently
        bias = scores.new_full(scores.shape[2:], -math.inf).triu(1)
    return scores if bias is None else scores + bias


def _forward(flash, q, k, v, bias, causal, scale):
    _check(flash, q, k, v, bias)
    scores = _scores(q, k, bias, causal, scale)
    output = scores.softmax(-1) @ v.float().repeat_interleave(q.shape[1] // k.shape[1], 1)
    lse = scores.new_full((*q.shape[:2], q.shape[2] + (0 if flash else -q.shape[2] % 32)), math.inf)
    lse[..., : q.shape[2]] = scores.logsumexp(-1)
    return output.to(q.dtype), lse, *[None] * (7 if flash else 2)


def _backward(flash, d_output, q, k, v, bias, output, lse, causal, scale):
    _check(flash, q, k, v, bias)
    assert output.shape == d_output.shape == (*q.shape[:3], v.shape[3])
    assert output.transpose(1, 2).is_contiguous()
    assert lse.is_contiguous()
    assert lse.shape[2] == q.shape[2] + (0 if flash else -q.shape[2] % 32)
    group, d_output = q.shape[1] // k.shape[1], d_output.float()
    keys, values = (x.float().repeat_interleave(group, 1) for x in (k, v))
    weights = (_scores(q, k, bias, causal, scale) - lse[..., : q.shape[2], None]).exp()
    pull = (output * d_output).sum(-1, keepdim=True)
    d_scores = weights * (d_output @ values.mT - pull) * scale
    shared = [d_scores.mT @ q.float(), weights.mT @ d_output]
    grads = [d_scores @ keys, *[x.unflatten(1, (-1, group)).sum(2) for x in shared]]
    return *[x.to(q.dtype) for x in grads], *([] if flash else [None])


@contextlib.contextmanager
def fused_kernels():
    """Gives SDPA's CUDA operators a CPU form. Like the real ones, it lets a hidden NaN spread."""
    import torch

    def flash(q, k, v, dropout=0.0, causal=False, *, scale):
        output, lse, *_ = _forward(True, q, k, v, None, causal, scale)
        return output, lse, None, None, 0, 0, None, None, None

    def efficient(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale):
        return _forward(False, q, k, v, bias, causal, scale)

    def flash_backward(grad, q, k, v, output, lse, *rest, scale):
        return _backward(True, grad, q, k, v, None, output, lse, rest[5], scale)

    def efficient_backward(grad, q, k, v, bias, output, lse, *rest, scale):
        return _backward(False, grad, q, k, v, bias, output, lse, any(rest[4:]), scale)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for function in (flash, efficient, flash_backward, efficient_backward):
            kernel, *direction = function.__name__.split("_")
            name = "_".join(["_scaled_dot_product", kernel, "attention", *direction])
            library.impl(name, function, "CPU")
        yield
