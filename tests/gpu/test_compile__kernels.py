"""Every hand-written kernel compiles for sm_90. That needs no GPU, and is not a run on one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import attnmask as am
from attnmask._backends import kernel_inputs, on_cupy
from attnmask._masks.mask import place


@pytest.mark.needs("torch")
def test_triton():
    """In a process of its own, because this one may hold Triton's interpreter."""
    script = Path(__file__).with_name("compile_triton.py")
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    built = json.loads(run.stdout)
    assert len(built) == 16
    assert all(size > 0 and ".target sm_90" in ptx for size, ptx in built)
    assert all("st.global.v4" in ptx for _, ptx in built[:4])  # 16 bytes at a time when aligned


@pytest.mark.parametrize(
    ("operation", "element"),
    [(name, bits) for name in ("APPLY", "IN_PLACE") for bits in on_cupy.kernels._BITS.values()]
    + [("SOFTMAX", element) for element in on_cupy.kernels._FLOATS.values()],
)
def test_nvrtc(operation, element):
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.libs import nvrtc

    options = ["-arch=sm_90", "-std=c++17", f"-I{find_nvidia_header_directory('cudart')}"]
    for mask in (am.causal(), ~am.first_keys(2) | am.same_chunk(4) & am.bidirectional()):
        source, _ = kernel_inputs.inputs(place(mask, 9), np.empty((9, 9)))
        text = on_cupy.kernels.program(source, operation, element)
        program = nvrtc.createProgram(text, "masked.cu", [], [])
        try:
            nvrtc.compileProgram(program, options)
            assert b".text.masked" in nvrtc.getCUBIN(program)
        finally:
            print(nvrtc.getProgramLog(program))
            nvrtc.destroyProgram(program)


def test_cupy_arrays_that_overlap_are_refused():
    """Real CuPy arrays, over addresses that are never read."""
    import cupy

    memory = cupy.cuda.UnownedMemory(1 << 20, 1 << 10, None, device_id=0)

    def view(start, strides=(16, 4)):
        return cupy.ndarray((4, 4), "float32", cupy.cuda.MemoryPointer(memory, start), strides)

    for out in (view(0), view(64)):
        on_cupy.check_out(view(0), out)
    for out in (view(4), view(0, (4, 16)), view(64, (0, 4))):
        with pytest.raises(ValueError, match="overlap"):
            am.apply_causal_mask(view(0), out=out)
