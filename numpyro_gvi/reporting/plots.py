"""Plots of a fit: its objective, its rows' weights, and the choice of its power."""

from typing import Any

import numpy as np

from numpyro_gvi.errors import GVIError
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.reporting.axes import as_text, new_axes
from numpyro_gvi.result.choices import PowerCurve
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.row_names import row_names

_NAMED = 8
# In font sizes: how far a label moves to clear another.
_LINE = 1.6
_MANY_ROWS = 2000


def select(labels: list[str], var_names: list[str] | str) -> list[str]:
    """The labels that are named, or that are elements of a site which is."""
    chosen = []
    for name in [var_names] if isinstance(var_names, str) else var_names:
        own = [label for label in labels if label == name or label.startswith(f"{name}[")]
        if not own:
            raise GVIError(f"var_names has {name!r}, but the choices are {listed(labels)}.")
        chosen += own
    return list(dict.fromkeys(chosen))


def draw_rows(ax: Any, places: np.ndarray, values: np.ndarray, color: str) -> Any:
    """A dot for each row. Many are drawn as an image, so that a PDF stays small."""
    many = len(places) > _MANY_ROWS
    size = 2 if many else 4 if len(places) > 200 else 6
    return ax.plot(places, values, ".", color=color, markersize=size, rasterized=many)[0]


def name_rows(ax: Any, places: np.ndarray, values: np.ndarray, priority: np.ndarray, names: Any) -> None:
    """Label the rows of highest priority. Each moves up until it is clear of the others, or is left out."""
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.margins(y=0.12)
    # Labels are measured on the page, so its layout must be final.
    page = ax.figure.figure
    page.draw_without_rendering()
    boxes: list[Any] = []
    for row in np.argsort(-priority, kind="stable")[:_NAMED]:
        point = places[row], values[row]
        label = ax.annotate(
            as_text(str(names[row])),
            point,
            (0, 3),
            textcoords="offset points",
            horizontalalignment="center",
            fontsize="x-small",
            in_layout=False,
        )
        if (box := label.get_window_extent()).x0 < ax.bbox.x0 or box.x1 > ax.bbox.x1:
            label.set_horizontalalignment("left" if box.x0 < ax.bbox.x0 else "right")
        box, size = label.get_window_extent().padded(page.dpi / 50), label.get_fontsize()
        lifted = (box.translated(0, level * _LINE * size * page.dpi / 72) for level in range(_NAMED))
        clear = (own for own in lifted if not own.count_overlaps(boxes) and own.y1 < ax.bbox.y1)
        if (found := next(clear, None)) is None:
            label.remove()
            continue
        boxes.append(found)
        if rise := (found.y0 - box.y0) * 72 / page.dpi:
            label.xyann = 0, 3 + rise


def plot_objective(losses: np.ndarray, ax: Any) -> Any:
    steps = np.flatnonzero(np.isfinite(losses))
    if not steps.size:
        raise GVIError("The fit took no finite step, so it has no objective to plot. See its notes.")
    ax, values = new_axes(ax, (7, 3.2)), np.asarray(losses, float)[steps]
    ax.plot(steps + 1, values, color="C0", alpha=0.35, linewidth=0.6, rasterized=len(steps) > _MANY_ROWS)
    blocks = np.array_split(np.arange(len(steps)), int(np.clip(len(steps) // 16, 1, 100)))
    medians = [np.median(values[block]) for block in blocks]
    ax.plot([steps[block].mean() + 1 for block in blocks], medians, color="C0", label="running median")
    # The first steps, and rare spikes, can be so high that they would flatten all the rest.
    low, high = np.quantile(values, [0.001, 0.95])
    if values.max() - high > 2 * (high - low) > 0:
        ax.set_ylim(low - 0.2 * (high - low), high + 2 * (high - low))
    ax.set(xlabel="step", ylabel="objective")
    ax.legend(loc="upper right", frameon=False, fontsize="small")
    return ax


def plot_weights(name: str, weights: np.ndarray, index: np.ndarray | None, ax: Any) -> Any:
    ax, flags = new_axes(ax, (7, 3.2)), weights < DISCOUNTED
    flat, low = weights.ravel(), np.flatnonzero(flags)
    kept = np.flatnonzero(flat >= DISCOUNTED)
    ax.axhline(DISCOUNTED, color="0.6", linewidth=0.8, linestyle="--")
    draw_rows(ax, kept, flat[kept], "C0")
    draw_rows(ax, low, flat[low], "C3")
    ax.set(xlabel=f"row of {as_text(name)}", ylabel="weight against a typical row")
    ax.set_title(f"{len(low):,} of {len(low) + len(kept):,} rows discounted", fontsize="medium")
    name_rows(ax, low, flat[low], -flat[low], row_names(flags, index))
    return ax


def plot_power(curve: PowerCurve | None, ax: Any) -> Any:
    if curve is None:
        raise GVIError('This fit chose no power. Fit with BetaLoss("auto") or GammaLoss("auto").')
    if not len(curve.powers):
        raise GVIError(f"This fit took the default power, {curve.chosen:g}, so it has no curve to plot.")
    ax = new_axes(ax, (5, 3.2))
    ax.plot(
        curve.powers, curve.squared_bias + curve.variance, "o-", color="C0", label="estimated squared error"
    )
    ax.plot(curve.powers, curve.variance, ".--", color="C1", label="of which variance")
    ax.axvline(curve.chosen, color="0.6", linewidth=0.8, label=f"chosen: {curve.chosen:g}")
    if np.max(curve.squared_bias + curve.variance) > 10:
        ax.set_yscale("log")
    ax.set(xlabel="power of the loss", ylabel="error (1 is the chosen fit's variance)")
    ax.legend(frameon=False, fontsize="small")
    return ax
