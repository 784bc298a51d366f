"""What all plots share."""

from typing import Any

from numpyro_gvi.errors import GVIError

_LONGEST_LABEL = 32


def new_axes(ax: Any, size: tuple[float, float]) -> Any:
    """``ax``, or the axes of a new figure if that is None."""
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise GVIError("Plots need matplotlib: install the `plot` extra.") from error
    return plt.subplots(figsize=size, layout="constrained")[1]


def as_text(label: str) -> str:
    """A user's label, short enough for an axis, with no ``$`` left for matplotlib to read as mathematics."""
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL - 12]}…{label[-11:]}"
    return label.replace("$", r"\$")
