"""Selects the tests for `--backend` and `--with`. What is asked for must be installed.

A test that takes `xp` runs once per backend. `@pytest.mark.needs("torch", "models")` keeps a test
only when all those names were asked for; on a test with `xp`, `@pytest.mark.only("torch", "jax")`
narrows it to those libraries. A module that imports a framework at its top names its needs after
double underscores (`test_sdpa__torch.py`), and is not collected without them.
"""

import os

import pytest

from backends import GPU, MODULES, Backend

EXTRAS = {
    "models": "downloads pretrained models",
    "transformers": "transformers with small random models",
    "peers": "other libraries' masks",
    "compile": "torch.compile through Inductor; slow, needs a C++ compiler",
    "plot": "matplotlib",
    "dask": "Dask arrays",
    "kernels": "Triton's interpreter, and compiling GPU kernels with no GPU",
}


def pytest_addoption(parser):
    parser.addoption("--backend", default="numpy", help=f"comma-separated: {', '.join(MODULES)}")
    parser.addoption("--with", default="", help=f"comma-separated: {', '.join(EXTRAS)}")
    parser.addoption("--only-with", action="store_true", help="run only tests that need --with")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*names): backends and extras that the test needs")
    config.addinivalue_line("markers", "only(*libraries): libraries that `xp` ranges over")
    for option, known in (("--backend", MODULES), ("--with", EXTRAS)):
        if unknown := set(_names(config, option)) - set(known):
            raise pytest.UsageError(f"{option}: unknown {sorted(unknown)}; use {list(known)}")
    if "kernels" in _names(config, "--with") and not set(GPU) & set(_names(config, "--backend")):
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which torch may do
    for name in _names(config, "--backend"):
        try:
            Backend(name).asarray([0])
        except Exception as error:
            raise pytest.UsageError(f"backend {name} was asked for: {error!r}") from error


def _names(config, option):
    return [name for name in config.getoption(option).split(",") if name]


def _asked(config):
    backends = _names(config, "--backend")
    return {*backends, *(Backend(b).library for b in backends), *_names(config, "--with")}


def _named_needs(path):
    return set(path.stem.split("__")[1:]) if path.name.startswith("test_") else set()


def pytest_ignore_collect(collection_path, config):
    return True if _named_needs(collection_path) - _asked(config) else None


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        names = _names(metafunc.config, "--backend")
        metafunc.parametrize("xp", [Backend(name) for name in names], ids=names)


def pytest_collection_modifyitems(config, items):
    asked, extras = _asked(config), set(_names(config, "--with"))

    def wanted(item):
        needs = _named_needs(item.path).union(*(m.args for m in item.iter_markers("needs")))
        only = item.get_closest_marker("only")
        if only and item.callspec.params["xp"].library not in only.args:
            return False
        return needs <= asked and bool(needs & extras or not config.getoption("--only-with"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
