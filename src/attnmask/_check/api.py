"""The public functions of the checker."""

from collections.abc import Callable
from typing import Any

from attnmask._arrays import Array, to_host
from attnmask._check.calling import real_tokens
from attnmask._check.options import Options
from attnmask._check.reach import CausalReach, Reach
from attnmask._check.report import Report
from attnmask._check.run import run
from attnmask._check.subject import Subject
from attnmask._formula.leaves import whole_number
from attnmask._masks.mask import Mask, unpack
from attnmask._masks.patterns import bidirectional

Model = Callable[..., Any]


def check_causal(model: Model, x: Array, **options: Any) -> Report:
    """Find out whether any output of `model` depends on a later token, or on another batch row.

    >>> import numpy as np, attnmask as am
    >>> x = np.random.default_rng(0).normal(size=(2, 8, 4))
    >>> am.check_causal(lambda x: x.cumsum(1), x).ok
    True
    >>> am.check_causal(lambda x: x - x.mean(1, keepdims=True), x).verdict
    'leak'

    The check changes later tokens and watches the earlier outputs, which takes about one forward
    pass per token. It runs in the model's own train or eval mode, and leaves the model, its
    arguments and the random state as they were.

    Args:
        model: any callable that returns one entry per token: an array, or a tuple, dict or
            transformers output that holds one. Of a transformers encoder-decoder, the decoder
            is checked.
        x: token ids or floats, (batch, time, ...), in NumPy, torch, JAX or CuPy.
        time_axis: the time axis of `x`, 1 by default. The first other axis is the batch.
        output_time_axis: the output's, if it is another.
        batched: False if there is no batch axis; `time_axis` is then required.
        args, kwargs: the model's other arguments, which stay the same in every pass.
        input_name: pass `x` by this keyword, not as the first argument.
        output: the index, key or attribute of the result to watch, or a function that picks it.
            By default `logits`, `last_hidden_state`, or else the arrays with an entry per token.
        vocab_size: new ids are drawn below this. By default it is read from a torch module's
            embedding; failing that, ids go up to the largest in `x`.
        keep: ids that are never replaced or drawn, such as those that the model makes masks from.
        budget: the forward passes to spend on a clean model. By default every forbidden pair is
            covered up to 512 tokens, and about 520 passes are spread over longer inputs.
        exhaustive: also change each key of one row alone, to fill `report.influence`.
        seed: for the replacement tokens.
    """
    subject = Subject(model, x, Options.of(model, x, options))
    judged = real_tokens(subject.input_name, subject.kwargs, subject.x.shape[:2])
    return run(subject, CausalReach(judged))


def check_mask(
    model: Model, x: Array, mask: Mask, layers: int | None = None, **options: Any
) -> Report:
    """Find out whether any output of `model` depends on a token that `mask` keeps from it.

    >>> import numpy as np, attnmask as am
    >>> x = np.random.default_rng(0).normal(size=(1, 4, 8))
    >>> documents = am.causal() & am.same_document(lengths=[2, 2])
    >>> report = am.check_mask(lambda x: x.cumsum(1), x, documents)
    >>> report.ok, report.cause[:34]
    (False, 'information flows across documents')

    `mask` is what the model should obey; it is not passed to the model. A query may always depend
    on its own token. Queries at padding, and those that see no key, may depend on anything.

    Args:
        layers: how many times the model applies the mask. Required where two layers reach further
            than one, as with a sliding window.
        options: as for `check_causal`.
    """
    unpack(mask)  # refuses anything but a Mask
    if layers is not None:
        layers = whole_number("layers", layers, 1)
    subject = Subject(model, x, Options.of(model, x, options))
    batch, length = subject.x.shape[:2]
    if mask.batch not in (None, 1, batch):
        raise ValueError(f"mask has {mask.batch} batch rows but x has {batch}; they must agree")
    # Padding is what stays hidden whatever else is allowed.
    visible, real = (
        to_host(part.dense(length)).reshape(-1, length, length)
        for part in (mask, mask | bidirectional())
    )
    return run(subject, Reach.of(visible, ~real[:, 0], batch, layers))


def assert_causal(model: Model, x: Array, **options: Any) -> Report:
    """`check_causal` for a test: raises `AssertionError` with the diagnosis unless it is ok.

    >>> import numpy as np, attnmask as am
    >>> am.assert_causal(lambda ids: ids.cumsum(1), np.arange(8)[None]).coverage
    1.0
    """
    __tracebackhide__ = True
    return _passed(check_causal(model, x, **options))


def assert_mask(
    model: Model, x: Array, mask: Mask, layers: int | None = None, **options: Any
) -> Report:
    """`check_mask` for a test: raises `AssertionError` with the diagnosis unless it is ok.

    >>> import numpy as np, attnmask as am
    >>> delay = lambda x: x + np.pad(x, [(0, 0), (1, 0)])[:, :-1]
    >>> am.assert_mask(delay, np.arange(8.0)[None], am.sliding_window(2), layers=1).ok
    True
    """
    __tracebackhide__ = True
    return _passed(check_mask(model, x, mask, layers, **options))


def _passed(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.ok:
        raise AssertionError(str(report))
    return report
