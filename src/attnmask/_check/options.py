"""The options that all four checking functions take, and the checks on their arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from attnmask._arrays import kind_of, library_of, target_of
from attnmask._formula.leaves import whole_number
from attnmask._masks.mask import Mask

LEAST = {"time_axis": -32, "output_time_axis": -32, "vocab_size": 2, "budget": 3, "seed": 0}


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
        options._check_types()
        options._check_input(x)
        return options

    def _check_types(self) -> None:
        for name, least in LEAST.items():
            if getattr(self, name) is not getattr(Options, name):
                whole_number(name, getattr(self, name), least)
        for name, kind in (("args", tuple | list), ("keep", tuple | list), ("kwargs", Mapping)):
            if not isinstance(value := getattr(self, name), kind) or isinstance(value, Mask):
                expected = "a dict" if kind is Mapping else "a tuple or list"
                raise TypeError(f"{name} must be {expected}, but got {type(value).__name__}")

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
