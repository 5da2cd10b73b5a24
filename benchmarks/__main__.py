"""Runs the benchmark suites and ranks the targets that were missed."""

import argparse
import importlib
import os
import platform
import re

from benchmarks import harness
from tests.backends import MODULES, Backend

HEADLINES = ["scores", "attention", "on_jax", "gpu_cases", "exporters", "checker", "resources"]
SUITES = [*HEADLINES, "sweep", "sweep_jax", "patterns", "helpers", "commands"]


def present(name):
    try:
        Backend(name).asarray([0])
    except Exception:  # each library has its own error for a missing device
        return False
    return True


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--backend", help="comma-separated; default: all that are present")
    parser.add_argument("-k", default="", help="only cases whose name matches this expression")
    parser.add_argument(
        "--quick", action="store_true", help="fewer rounds, and by default fewer suites"
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args(argv)
    suites = options.suites or (HEADLINES if options.quick else SUITES)
    names = options.backend and options.backend.split(",")
    names = names or [name for name in MODULES if name != "strict" and present(name)]
    print(f"{platform.platform()}, {os.cpu_count()} cores, backends: {', '.join(names)}")
    results = []
    for backend in map(Backend, names):
        for suite in suites:
            for name, make in importlib.import_module(f"benchmarks.{suite}").cases(backend):
                if re.search(options.k, name):
                    results.append(
                        harness.run(name, make(), backend, 0.1 if options.quick else 0.5)
                    )
                    print(results[-1][0], flush=True)
    missed = sorted((result for result in results if result[1] < 1), key=lambda result: result[1])
    print(f"\n{len(results) - len(missed)} of {len(results)} cases met their targets")
    if missed:
        print("Furthest from their targets:", *[line for line, _ in missed[:10]], sep="\n")
    return int(options.strict and bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
