"""The sweep in JAX: eager beside the eager hand-written form, and jitted beside the jitted one.

Both sides make their mask in each call, from the same flags or ids, which `jit` traces.
"""

import itertools
import math
from functools import partial

from benchmarks import sweep
from benchmarks.harness import Case
from benchmarks.scores import label


def jitted(function, *inputs):
    import jax

    return partial(jax.jit(function), *inputs)


def race(backend, operation, name, shape, variant):
    import jax

    data = sweep.token_data(backend, name, shape[0], shape[:4][-1])
    inputs = sweep.inputs_for(backend, shape, variant)

    def form(side, data):
        masks = sweep.masks(backend, name, data, *shape[:4][-2:])
        return sweep.forms(backend, operation, *masks)[side]

    def forward(side, data, *inputs):
        return form(side, data)(*inputs)

    def gradients(side, data, *inputs):
        return jax.vjp(form(side, data), *inputs)[1](jax.numpy.sin(inputs[0]))

    traced = gradients if variant == "gradients" else forward
    ours, theirs = (
        partial(form(side, data), *inputs)
        if variant == "eager"
        else jitted(partial(traced, side), data, *inputs)
        for side in (0, 1)
    )
    tolerance = 0.05 if variant == "bfloat16" else 1e-3
    built = operation in ("dense", "additive")  # by hand, axes of size 1 are left out
    return Case(ours, {"hand": theirs}, tolerance=None if built else tolerance)


def variants(operation, name, shape):
    """All but "eager" are jitted. Each costs a compilation, so not every mask gets every one."""
    yield "jit"
    if name in ("causal", "documents"):
        yield "eager"
    large = math.prod(shape) > 10**6
    if large and name == "documents" and operation in ("softmax", "attention"):
        yield from ("bfloat16", "gradients")


def cases(backend):
    if backend.library != "jax":
        return
    for operation in ("dense", "additive", "apply", "softmax", "attention"):
        shapes = sweep.HEADS if operation == "attention" else sweep.SCORES
        for shape, name in itertools.product(shapes, sweep.NAMES):
            if name in sweep.NAMES[2:] and len(shape) < 4:
                continue
            for variant in variants(operation, name, shape):
                case = partial(race, backend, operation, name, shape, variant)
                yield f"sweep {operation} {name} {label(shape)} {variant}", case
    for shape in sweep.MERGES:
        for variant, bind in (("eager", partial), ("jit", jitted)):
            yield (
                f"sweep merge {label(shape)} {variant}",
                partial(sweep.merge, backend, shape, bind),
            )
