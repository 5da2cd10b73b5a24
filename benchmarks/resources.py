"""Memory, scaling with length, import time and first calls. Each runs in a fresh process."""

import compileall
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import attnmask
from benchmarks.harness import Measurement

PRELUDE = """
import json, statistics, time
import numpy as np, {module} as xp
import attnmask as am

def resident(field="VmHWM"):
    lines = [line.split() for line in open("/proc/self/status") if line.startswith(field)]
    return int(lines[0][1]) * 1024

def forget_peak():
    open("/proc/self/clear_refs", "w").write("5")
    return resident("VmRSS")

def seconds(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    getattr(result, "block_until_ready", int)()
    return time.perf_counter() - start

def heads(length):
    rng = np.random.default_rng(0)
    return [xp.asarray(rng.standard_normal((1, 4, length, 64), np.float32)) for _ in "qkv"]
"""

PROGRAMS = {
    "window attention, 131072 tokens: peak memory over inputs and output": (
        2,
        """
seconds(am.attention, *heads(1024), am.sliding_window(256))
inputs = heads(131072)
size, before = inputs[0].nbytes, forget_peak()
seconds(am.attention, *inputs, am.sliding_window(256))
result = (resident() - before + 3 * size) / (4 * size)
""",
    ),
    "window attention: time for 131072 tokens over that for 13107": (
        12,
        """
sizes = [heads(13107), heads(131072)]
times = [[seconds(am.attention, *x, am.sliding_window(256)) for x in sizes] for _ in range(6)]
short, long = (statistics.median(column[1:]) for column in zip(*times))
result = long / short
""",
    ),
    "apply 4096x4096: peak MiB beyond the output": (
        4,
        """
seconds(am.apply_causal_mask, xp.ones((999, 999), dtype=xp.float32))
scores = xp.asarray(np.ones((4096, 4096), np.float32)) + 1
if xp.__name__ == "jax.numpy":
    seconds(am.apply_causal_mask, scores)  # compiles
before = forget_peak()
seconds(am.apply_causal_mask, scores)
result = max(resident() - before - scores.nbytes, 0) / 2**20
""",
    ),
    "tiles of 2**20 tokens in documents: peak MiB": (
        1024,
        """
mask, before = am.causal() & am.same_document(xp.arange(2**20) // 3001), forget_peak()
notes = f"{seconds(mask.tiles, 2**20):.2f} s"
result = (resident() - before) / 2**20
""",
    ),
    "10000 calls with changing shapes and masks: MiB gained after the first 2000": (
        8,
        """
rng = np.random.default_rng(0)
for call in range(10000):
    if call == 2000:
        before = resident("VmRSS")
    n = int(rng.integers(1, 12 if xp.__name__ == "jax.numpy" else 300))
    x = xp.asarray(np.ones((1, n, n), np.float32))
    ids = np.sort(rng.integers(0, 5, n))
    mask = am.causal() & am.same_document(ids) if call % 2 else am.sliding_window(n // 2 + 1)
    [am.apply_mask, am.masked_softmax, lambda x, m: am.attention(x, x, x, m)][call % 3](x, mask)
result = max(resident("VmRSS") - before, 0) / 2**20
""",
    ),
    "first call of apply, 512x512: ms": (
        None,
        """
scores = xp.asarray(np.ones((512, 512), np.float32))
hand = seconds(lambda: xp.where(xp.tril(xp.ones((512, 512), dtype=bool)), scores, -np.inf))
result, notes = 1e3 * seconds(am.apply_causal_mask, scores), f"by hand {1e3 * hand:.2f} ms"
""",
    ),
}

IMPORT = (
    "import time, numpy; t = time.perf_counter(); import attnmask; print(time.perf_counter() - t)"
)


def output_of(program):
    compileall.compile_dir(Path(attnmask.__file__).parent, quiet=1)  # as an installer does
    return subprocess.run(
        [sys.executable, "-c", program], check=True, stdout=subprocess.PIPE
    ).stdout


def measure(backend, most, program):
    prelude = PRELUDE.format(module=backend.module.__name__)
    value, notes = json.loads(
        output_of(f"{prelude}\nnotes = ''\n{program}\nprint(json.dumps([result, notes]))")
    )
    return Measurement(value, most, notes)


def import_time():
    return Measurement(1e3 * sorted(float(output_of(IMPORT)) for _ in range(7))[3], 50)


def cases(backend):
    if backend.name == "numpy":
        yield "import after NumPy: ms", import_time
    if backend.name in ("numpy", "torch", "jax") and sys.platform == "linux":
        for name, (most, program) in PROGRAMS.items():
            yield name, partial(measure, backend, most, program)
