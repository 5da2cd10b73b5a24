"""Compiles every Triton kernel for sm_90, as real calls specialise it. Prints what it built."""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import attnmask as am
from attnmask._backends.on_torch import kernels
from attnmask._masks.mask import place


class CompileOnly:
    def __init__(self, kernel):
        self.kernel, self.built = kernel, []

    def __getitem__(self, grid):
        return lambda *arguments: self.built.append(self.kernel.warmup(*arguments, grid=grid))


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
kernels._kernel = compiler = CompileOnly(kernels._kernel)
formula = ~am.first_keys([1, 2]) | am.same_chunk(4) & am.key_padding(lengths=5)
for scores, mask in [
    (torch.empty(2, 4, 32, 32, dtype=torch.bfloat16), am.causal()),
    (torch.empty(2, 9, 9, dtype=torch.float16).mT, formula),
    (torch.empty(2, 1, 1, 1, 1, dtype=torch.float32), am.first_keys([0, 1])),  # 1 is a constant
    (torch.empty(3, 3, dtype=torch.float64), am.causal()),
]:
    grid = place(mask, *scores.shape[-2:])
    kernels.apply(scores, grid, -1.0, None)
    kernels.apply(scores, grid, -1.0, scores)
    kernels.softmax(scores, grid, None)
    kernels.softmax_backward(scores, scores, grid)
print(json.dumps([(len(x.asm["cubin"]), x.asm["ptx"]) for x in compiler.built]))
