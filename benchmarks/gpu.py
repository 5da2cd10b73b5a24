"""Runs every GPU test and benchmark, offline and from a bare checkout, within ten minutes.

    python benchmarks/gpu.py

Exits with 0 if all passed, 1 if a step failed or ran out of time, and 2 if nothing could run.
"""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BACKENDS = ("torch-cuda", "cupy", "jax-cuda")
TESTS_END, END = 290, 570  # seconds from the start
HUGE = "test_over_two_to_the_31_cells"


def run(arguments, deadline, path=""):
    """Run Python on the checkout. Returns a verdict and the output, which is kept on a timeout."""
    search = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(search),
        "ATTNMASK_GPU": path,
        "OMP_NUM_THREADS": "2",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the steps share one device
    }
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-u", *arguments]
        child = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            code = child.wait(max(deadline - time.monotonic(), 0))
            verdict = "ok" if code == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            verdict = "OUT OF TIME"
        log.seek(0)
        return verdict, log.read()


def pytest(backend, *arguments, only="test"):
    """A GPU backend also selects its library's CPU tests, which `-k` leaves out."""
    options = ["-q", "--tb=short", "--maxfail=5", "-rs", "-p", "no:cacheprovider"]
    chosen = f"({backend} or test_hardware) and {only}"
    return ["-m", "pytest", *options, f"--backend={backend}", "-k", chosen, *arguments]


def test_steps(backends):
    """Steps that can run side by side: a name, Python's arguments, and `ATTNMASK_GPU`."""
    for backend in backends:
        yield f"{backend} suite", pytest(backend, "--ignore=tests/gpu"), ""
        if backend == "jax-cuda":
            continue
        yield (
            f"{backend} suite, kernels",
            pytest(backend, "--ignore=tests/gpu", "--ignore=tests/check"),
            "kernels",
        )
        for name in ("scores", "attention", "hardware"):
            file = f"tests/gpu/test_{name}.py"
            yield (
                f"{backend} {name}",
                pytest(backend, file, "--with=kernels", only=f"not {HUGE}"),
                "",
            )


def lone_steps(backends):
    """Steps that need the device to themselves."""
    for backend in backends:
        if backend != "jax-cuda":
            huge = pytest(backend, "tests/gpu/test_hardware.py", only=HUGE)
            yield f"{backend} over 2**31 cells", huge
    for backend in backends:
        suite = "on_jax" if backend == "jax-cuda" else "gpu_cases"
        yield f"{backend} benchmarks", ["-m", "benchmarks", suite, "--quick", "--backend", backend]


def report(name, verdict, output):
    print(f"\n=== {name}: {verdict}\n{output.rstrip()}", flush=True)
    return name, verdict


def last_error(output):
    return "".join(re.findall(r"^[\w.]*Error: .{0,90}", output, re.MULTILINE)[-1:])


def main():
    start = time.monotonic()
    for module in ("pytest", "numpy", "array_api_compat"):
        if importlib.util.find_spec(module) is None:
            print(f"DID NOT RUN: no {module}. Install it, or put its wheel on PYTHONPATH.")
            return 2
    with ThreadPoolExecutor(16) as pool:
        probe = "from tests.backends import Backend; Backend({!r}).asarray([0]) + 1"
        probes = pool.map(lambda name: run(["-c", probe.format(name)], start + 60), BACKENDS)
        absent = {
            name: f"DID NOT RUN ({last_error(output) or verdict})"
            for name, (verdict, output) in zip(BACKENDS, probes, strict=True)
            if verdict != "ok"
        }
        backends = [name for name in BACKENDS if name not in absent]
        jobs = {
            name: pool.submit(run, arguments, start + TESTS_END, path)
            for name, arguments, path in test_steps(backends)
        }
        verdicts = dict(report(name, *job.result()) for name, job in jobs.items())
    verdicts.update(report(name, *run(step, start + END)) for name, step in lone_steps(backends))
    print("", *[f"{name}: {verdict}" for name, verdict in (verdicts | absent).items()], sep="\n")
    return int(set(verdicts.values()) != {"ok"}) if backends else 2


if __name__ == "__main__":
    sys.exit(main())
