"""The opt-in for GPU paths that have not yet been run and timed on hardware."""

import os

VARIABLE = "ATTNMASK_GPU"
_PATHS = ("kernels", "flex")


def chosen(path: str) -> bool:
    """Whether `ATTNMASK_GPU`, a comma-separated list, names `path`."""
    names = [name for name in os.environ.get(VARIABLE, "").split(",") if name]
    for name in names:
        if name not in _PATHS:
            raise ValueError(
                f'{VARIABLE} must be "kernels", "flex" or "kernels,flex", got {name!r}; '
                "unset it for the default paths"
            )
    return path in names
