"""Names the first torch submodule whose input is clean and whose output leaks."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from attnmask._check.compare import Floats
from attnmask._check.meter import Meter, Sample, uncompiled
from attnmask._check.outputs import leaves
from attnmask._check.reach import Reach
from attnmask._check.trial import Trial

FILL = 1e30  # larger values are a mask's fill, and would drown a sum
Readings = list[Floats]  # one for each way to read a tensor's axes
Call = tuple[list[Readings], Readings]  # a call's inputs, and its first output that holds tokens


def first_leaking_module(trial: Trial, meter: Meter, reach: Reach) -> str | None:
    """`trial` changes a single token. Costs two passes."""
    if not meter.subject.modules:
        return None
    row = int(np.argwhere(trial.changed)[0, 0])
    blind = reach.blind_to(trial.changed)
    in_row = meter.change(trial.base, trial.other, blind).size[row].any()
    watched = blind[row] if in_row else np.arange(len(blind)) != row
    read = functools.partial(_read, shape=blind.shape, axis=int(in_row), watched=watched, row=row)
    before, after = (_trace(meter, sample, read) for sample in (trial.base, trial.other))
    moved = functools.partial(_moved, tolerance=meter.floor(trial.other))
    for (name, count), (inputs, output) in before.items():
        other_inputs, other_output = after.get((name, count), ([], []))
        if not inputs or len(inputs) != len(other_inputs):
            continue
        if moved(output, other_output) and not any(map(moved, inputs, other_inputs)):
            return name
    return None


def _moved(before: Readings, after: Readings, tolerance: float) -> bool:
    """Whether the watched tokens moved however the axes are read."""
    return bool(before) and all(
        a.shape == b.shape and np.abs(a - b).max() > tolerance * a.max()
        for a, b in zip(before, after or before, strict=False)
    )


def _read(tensor: Any, shape: tuple[int, int], axis: int, watched: Any, row: int) -> Readings:
    """A sum of magnitudes per watched token, which stands in for a copy of the tensor.

    Every axis of the right size is cut down to the watched tokens. Attention scores have two, and
    before masking they rightly hold the changed key. Tokens that were flattened into one axis may
    be in either order.
    """
    views = [tensor] if shape[axis] in tensor.shape else []
    if not views and tensor.ndim and len(tensor) == shape[0] * shape[1]:
        views = [tensor.unflatten(0, order) for order in (shape, shape[::-1])]
    index = sys.modules["torch"].as_tensor(np.flatnonzero(watched), device=tensor.device)
    # An axis 0 of that size is the batch, as long as the sequence by chance, if cutting it down
    # would lose the row that changed.
    may_be_batch = axis == 1 and shape[0] == shape[1] and not watched[row]
    readings = []
    for view in views:
        axes = [number for number, size in enumerate(view.shape) if size == shape[axis]]
        if may_be_batch and len(axes) > 1 and axes[0] == 0:
            axes = axes[1:]
        for number in axes:
            view = view.index_select(number, index)
        view = view.movedim(axes[0], 0).reshape(len(index), -1).abs().cpu().double()
        sums = view.sum(1)
        if not sums.max() < FILL:
            sums = view.where(view < FILL, 0).sum(1)
        readings.append(sums.numpy())
    return readings


def _trace(meter: Meter, sample: Sample, read: Any) -> dict[tuple[str, int], Call]:
    """Every call of a submodule in one pass, in the order in which they return."""
    torch = sys.modules["torch"]
    calls: dict[tuple[str, int], Call] = {}
    counts: Counter[str] = Counter()

    def readings(value: Any) -> Iterator[Readings]:
        for _, tensor in leaves(value):
            if not isinstance(tensor, torch.Tensor) or tensor.is_nested or not tensor.numel():
                continue
            if tensor.layout == torch.strided and tensor.dtype != torch.bool:
                with torch._C.DisableTorchFunction():  # reading needs no widening
                    found = read(tensor.detach())
                yield from filter(None, [found])

    def traced(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = list(readings((args, kwargs)))
        result = forward(*args, **kwargs)
        counts[name] += 1
        calls[name, counts[name]] = inputs, next(readings(result), [])
        return result

    @contextlib.contextmanager
    def tracing() -> Iterator[None]:
        # Hooks would turn TransformerEncoderLayer's fused path off, and a leak in it. The subject
        # takes these attributes away again after the pass.
        for root in meter.subject.modules:
            for name, module in root.named_modules():
                wrapper = functools.partial(traced, name, getattr(module, "forward", None))
                vars(module)["forward"] = functools.update_wrapper(wrapper, wrapper.args[1])
        with uncompiled():
            yield

    meter.run(sample, tracing())
    return calls
