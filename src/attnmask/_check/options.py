"""The options that all four checking functions take, and the checks on their arguments."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from attnmask._arrays import kind_of, library_of, target_of
from attnmask._check.outputs import leaves, part
from attnmask._formula.leaves import whole_number
from attnmask._masks.mask import Mask

LEAST = {"time_axis": -32, "output_time_axis": -32, "vocab_size": 2, "budget": 3, "seed": 0}
KINDS: dict[str, tuple[Any, str]] = {
    "args": (tuple | list, "a tuple or list"),
    "keep": (tuple | list, "a tuple or list"),
    "kwargs": (Mapping, "a dict"),
    "input_name": (str | None, "a string"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `check_causal` for what each one means."""

    time_axis: int = 1
    output_time_axis: int | None = None
    batched: bool = True
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    input_name: str | None = None
    output: int | str | Callable[[Any], Any] | None = None
    vocab_size: int | None = None
    keep: Sequence[int] = ()
    budget: int | None = None
    exhaustive: bool = False
    seed: int = 0

    @classmethod
    def of(cls, model: Any, x: Any, given: dict[str, Any]) -> "Options":
        if unknown := set(given) - set(cls.__dataclass_fields__):
            raise TypeError(
                f"unknown option {min(unknown)!r}; the options are "
                f"{', '.join(cls.__dataclass_fields__)}. The model's own keywords go in kwargs=."
            )
        if not callable(model):
            raise TypeError(f"model must be callable, but got {type(model).__name__}")
        options = cls(**given)
        if not options.batched and "time_axis" not in given:  # a wrong guess would clear a leak
            raise TypeError(
                "batched=False needs time_axis=: 0 for (time, features), 1 for (channels, time)"
            )
        options._check_types()
        options._check_input(x)
        return options

    def _check_types(self) -> None:
        for name, least in LEAST.items():
            if getattr(self, name) is not getattr(Options, name):
                whole_number(name, getattr(self, name), least)
        for name, (kind, expected) in KINDS.items():
            if not isinstance(value := getattr(self, name), kind) or isinstance(value, Mask):
                raise TypeError(f"{name} must be {expected}, but got {type(value).__name__}")
        if not all(isinstance(value, numbers.Real) or library_of(value) for value in self.keep):
            raise TypeError(
                f"keep must hold token ids, but got {self.keep!r}; leave out those that are not"
            )

    def _check_input(self, x: Any) -> None:
        if not library_of(x) or kind_of(target_of(x).xp, x.dtype) == "other":
            raise TypeError(
                f"x must be an array of token ids or real floats, but got "
                f"{getattr(x, 'dtype', type(x).__name__)}. Pass the one array to probe as x, and "
                "the model's other inputs in args= or kwargs=."
            )
        if x.ndim < 1 + self.batched or not -x.ndim <= self.time_axis < x.ndim or 0 in x.shape:
            raise ValueError(
                f"x must be a non-empty array with time along axis {self.time_axis}"
                f"{' and a batch axis' * self.batched}, but has shape {tuple(x.shape)}. For one "
                "sequence pass x[None], or batched=False with time_axis=0."
            )

    def select(self, result: Any) -> Any:
        """The part of the model's result that `output` names."""
        if callable(self.output):
            return self.output(result)
        try:
            return part(result, self.output)
        except (LookupError, AttributeError, TypeError):
            names = list(dict.fromkeys(path[0] for path, _ in leaves(result) if path))
            raise ValueError(
                f"output={self.output!r} is not in the model's result, a {type(result).__name__}"
                f"{f' with arrays under {names}' if names else ''}. Name a part of it, or pass a "
                "function that picks one."
            ) from None
