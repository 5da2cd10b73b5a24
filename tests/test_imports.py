"""Imports run one way, and load no framework that the caller has not."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import attnmask as am

PACKAGE = Path(am.__file__).parent
LAYERS = [
    {"_arrays"},
    {"_formula"},
    {"_layout"},
    {"_backends"},
    {"_masks"},
    {"_ops"},
    {"export", "_check", "plot"},
    {"_cli"},
    {"__main__"},
]
FRAMEWORKS = {"torch", "jax", "cupy", "dask", "matplotlib", "transformers", "triton"}


def imported(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return (
        [f"{node.module}.{a.name}" for a in node.names] if isinstance(node, ast.ImportFrom) else []
    )


def test_each_layer_imports_only_earlier_ones():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            others = [name.split(".")[1] for name in imported(node) if name.startswith("attnmask.")]
            upward += [
                (path.name, x) for x in others if x != own and level.get(x, -1) >= level[own]
            ]
    assert upward == []


@pytest.mark.only("numpy", "torch", "jax")
def test_a_call_imports_only_its_inputs_backend(xp):
    program = f"""
import sys, attnmask as am, {xp.module.__name__} as xp
x = xp.ones((1, 300, 300))
am.attention(x, x, am.masked_softmax(am.apply_causal_mask(x), am.causal()), am.sliding_window(9))
print(*{FRAMEWORKS} & set(sys.modules))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert set(result.stdout.split()) == {xp.library} - {"numpy"}
