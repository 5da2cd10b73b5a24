"""Pictures of masks, attention weights and the checker's reports. They need matplotlib.

Each function returns a `Figure` that pyplot knows nothing about: save it with `.savefig`, or end a
notebook cell with it. For a window, or to combine pictures, pass a figure or subfigure of your own
as `figure=`.
"""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "attnmask.plot needs matplotlib: run `pip install matplotlib`, or install attnmask with "
        "its plot extra. mask.show(T) and print(report) work without it",
        name="matplotlib",
    ) from error

from attnmask.plot._mask import mask
from attnmask.plot._report import report
from attnmask.plot._weights import weights

__all__ = ["mask", "report", "weights"]
