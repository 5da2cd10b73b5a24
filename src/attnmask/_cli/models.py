"""Turns the MODEL argument into a model, an input and options for the checker."""

import importlib.util
import operator
import os
import pkgutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from attnmask._arrays import Array, namespace_named
from attnmask._check.calling import embedding_size
from attnmask._check.contents import Contents

SMALL_VOCABULARY = 16  # for a model that does not show its own


def load(given: Namespace) -> tuple[Any, Array, dict[str, Any]]:
    """The model, its input, and options that its factory asks for."""
    if given.model.endswith(".py"):
        raise ValueError(f"name the function that builds the model, as in {given.model}:build")
    is_factory = ":" in given.model and not Path(given.model).is_dir()
    made = _from_factory(given.model) if is_factory else _from_transformers(given.model)
    model, *rest = made if isinstance(made, tuple) and made else (made,)
    if not callable(model) or len(rest) > 2:
        raise TypeError(
            f"{given.model} must return model, (model, x) or (model, x, options), but returned "
            f"{type(made).__name__}"
        )
    contents = Contents(model)
    torch_modules, nnx_modules = contents.torch_roots, contents.nnx_roots
    if given.train:
        if not torch_modules and not nnx_modules:
            raise ValueError(
                "--train found no torch or Flax NNX module; set the mode in the factory"
            )
        for module in (*torch_modules, *nnx_modules):
            module.train()
    if not rest:
        rest = [_random_input(model, torch_modules, "jax" if nnx_modules else "numpy", given)]
    return model, rest[0], dict(*rest[1:])


def _from_factory(name: str) -> Any:
    sys.path.insert(0, os.getcwd())  # as with `python -m`; a console script does not do this
    place, _, attribute = name.rpartition(":")
    if not place.endswith(".py"):
        return pkgutil.resolve_name(name)()
    file = Path(place).resolve(strict=True)
    sys.path.insert(0, str(file.parent))
    # By its path, since the name may be no identifier, or that of a module already loaded.
    spec: Any = importlib.util.spec_from_file_location("attnmask_factory", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return operator.attrgetter(attribute)(module)()


def _from_transformers(name: str) -> Any:
    """The language model that was saved; for other heads, the body, whose output is per token."""
    if not importlib.util.find_spec("transformers"):
        raise ImportError(f"loading {name} needs transformers: pip install transformers torch")
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved = [kind for kind in config.architectures or () if "LM" in kind or "Generation" in kind]
    loader = getattr(transformers, saved[0], None) if saved else None
    return (loader or transformers.AutoModel).from_pretrained(name, trust_remote_code=False)


def _random_input(model: Any, torch_modules: list[Any], library: str, given: Namespace) -> Array:
    rng, shape = np.random.default_rng(given.seed), (given.batch, given.length)
    x: Array
    if given.width:
        x = rng.standard_normal((*shape, given.width), np.float32)
    else:
        size = given.vocab_size or embedding_size(model, torch_modules, 1) or SMALL_VOCABULARY
        x = rng.integers(size, size=shape)
    if not torch_modules:
        return namespace_named(library).asarray(x)
    x = namespace_named("torch").asarray(x)
    weight = next(torch_modules[0].parameters(), x)
    return x.to(weight) if given.width else x.to(weight.device)
