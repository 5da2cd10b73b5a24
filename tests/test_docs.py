"""Every snippet in the manual and every docstring example runs."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import attnmask as am

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: ([\w ,-]+) -->\n+)?```(?:python|pycon)\n(.*?)```", re.DOTALL)


def snippets():
    """Each block that names its needs, after the plain blocks above it; then all plain blocks."""
    for page in PAGES:
        plain = []
        for number, (needs, code) in enumerate(BLOCK.findall(page.read_text("utf-8")), 1):
            if needs:
                marks = pytest.mark.needs(*needs.replace(",", " ").split())
                yield pytest.param([*plain, code], marks=marks, id=f"{page.name}-{number}")
            else:
                plain.append(code)
        if plain:
            yield pytest.param(plain, id=page.name)


@pytest.mark.parametrize("blocks", list(snippets()))
@pytest.mark.filterwarnings("ignore:`torch.jit.script")  # torch's own, when its compiler loads
def test_snippets(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    for code in blocks:
        if code.startswith(">>>"):
            names = run_examples(code.replace("\n\n", "\n<BLANKLINE>\n"), names)
        else:
            exec(compile(code, "<snippet>", "exec"), names)


def run_examples(text, names):
    test = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(test, clear_globs=False).failed
    return test.globs


def docstrings():
    """Found by parsing, so that a module is imported only if its framework was asked for."""
    for path in sorted(Path(am.__file__).parent.rglob("*.py")):
        module = ".".join(path.relative_to(Path(am.__file__).parent.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            documented = isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef))
            if documented and ">>>" in (text := ast.get_docstring(node) or ""):
                code = "\n".join(line for line in text.splitlines() if ">>>" in line)
                needs = set(re.findall(r"\b(torch|jax|transformers)\b", code))
                needs |= {"plot"} if ".plot" in module else set()
                name = f"{module}.{getattr(node, 'name', '')}"
                yield pytest.param(module, text, marks=pytest.mark.needs(*needs), id=name)


@pytest.mark.parametrize(("module", "text"), list(docstrings()))
def test_docstrings(module, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = vars(importlib.import_module(module.removesuffix(".__init__")))
    run_examples(text, {**names, "am": am, "np": np})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [*am.__all__, *am.export.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []
