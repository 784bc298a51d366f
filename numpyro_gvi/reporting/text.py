"""A posterior, in words."""

import textwrap
from functools import partial
from html import escape
from typing import Any, NamedTuple

import numpy as np

from numpyro_gvi.fitting.search import start_method
from numpyro_gvi.foundation.isolation import undebugged
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.reporting.arrangement import MOST_ROWS
from numpyro_gvi.reporting.of_rows import unchecked_rows
from numpyro_gvi.result.checked import Check
from numpyro_gvi.result.choices import PowerCurve
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.row_weights import lacks_meaning, no_weights
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.row_names import label_text, row_names

# Below this weight, a group is more likely wild than sound.
_DISCOUNTED_GROUP = 0.5


class Page(NamedTuple):
    """What was found, a table, and how to read it: as plain text, or for a notebook."""

    heading: list[str]
    table: Any
    paragraphs: list[str]

    def _shown(self) -> tuple[Any, list[str]]:
        hidden = len(self.table) - MOST_ROWS
        more = [f"... and {hidden:,} more rows, which summary() has."] * (hidden > 0)
        return self.table.head(MOST_ROWS), more + self.paragraphs

    def text(self) -> str:
        table, paragraphs = self._shown()
        wrapped = partial(textwrap.fill, width=100, subsequent_indent="  ", break_on_hyphens=False)
        body = table.to_string(float_format="{:.4g}".format) if len(table) else ""
        parts = "\n".join(map(wrapped, self.heading)), body, "\n".join(map(wrapped, paragraphs))
        return "\n\n".join(part for part in parts if part)

    def html(self) -> str:
        table, paragraphs = self._shown()
        body = table.to_html(float_format="{:.4g}".format, escape=True) if len(table) else ""
        above, below = (
            "".join(f"<p>{escape(part)}</p>" for part in own) for own in (self.heading[1:], paragraphs)
        )
        # These classes keep MathJax from reading a `$` in a site's name.
        title = f"<p><b>{escape(self.heading[0])}</b></p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{above}{body}{below}</div>'


@undebugged
class Printed:
    """A report that shows as its `Page`, in a terminal and in a notebook."""

    def _page(self) -> Page:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def discounted_text(name: str, weights: np.ndarray, index: np.ndarray | None) -> str:
    if lacks_meaning(weights):
        return str(no_weights(name))
    flags, rows = weights < DISCOUNTED, int(np.sum(~np.isnan(weights)))
    if not flags.any():
        return f"Discounted rows of {name}: none of {rows:,}."
    names = listed(row_names(flags, index), 20)
    return f"Discounted rows of {name} ({flags.sum():,} of {rows:,}, weight below {DISCOUNTED}): {names}."


def groups_text(name: str, weights: np.ndarray, labels: np.ndarray) -> str:
    low = [at for at in np.argsort(weights, kind="stable") if weights[at] < _DISCOUNTED_GROUP]
    if not low:
        return f"Discounted groups of {name}: none of {len(weights):,}."
    names = listed([f"{label_text(labels[at])} ({weights[at]:.2f})" for at in low], 20)
    return f"Discounted groups of {name} ({len(low):,} of {len(weights):,}, with their weights): {names}."


def _power_text(curve: PowerCurve) -> str:
    if not len(curve.powers):
        return f"The power {curve.chosen:g} is the default, as these data cannot choose one."
    among = ", ".join(f"{power:g}" for power in curve.powers)
    return f"The power {curve.chosen:g} was chosen from {among}, for the least estimated error."


def _draws_text(result: Result) -> str:
    if (chains := result.chains) is not None:
        count, draws, _ = chains.points.shape
        diverged = int(chains.statistics["diverging"].sum())
        return (
            f"The draws are from the exact optimum: {count} chains of {draws}, with {diverged} divergences."
        )
    if result.sequel is not None:
        return "The guide is nested: it draws the scales first, and the rest given them."
    guide = result.problem.request.guide
    name = "Gaussian" if guide is None else getattr(guide, "__name__", type(guide).__name__)
    return f"The guide is {name}."


def provenance_of(result: Result, check: Check) -> dict[str, str]:
    """How each stage of the fit went, in their order."""
    said = {}
    if result.problem.request.start is not None:
        said["start"] = f"The starting point came from {start_method(result.problem)}."
    if result.power_curve:
        said["power"] = _power_text(result.power_curve)
    if result.calibration:
        factors = ", ".join(f"{name} by {factor:.3g}" for name, factor in result.calibration.factors.items())
        said["weight"] = f"Calibration multiplied the weight of {factors}, to make the intervals honest."
    if unchecked := " ".join(unchecked_rows(result)):
        said["rows"] = unchecked
    said["steps"] = f"The last optimisation took {int(np.isfinite(result.losses).sum()):,} steps."
    said["draws"] = _draws_text(result)
    return said | ({"check": repr(check)} if result.chains is None else {})


def origin_text(result: Result, check: Check, loss: str, divergence: str) -> str:
    """The objective, and what the draws come from."""
    curve, said = result.power_curve, f"The guide {check.status} its check."
    power = "" if curve is None else ", power chosen" if len(curve.powers) else ", default power"
    if result.chains is not None:
        said = "Draws from the exact optimum."
    elif check.status == "not checked":
        said, is_ours = repr(check), result.problem.request.guide is None and result.sequel is None
        if is_ours and result.own.layout.is_hierarchical:
            said += " It is Gaussian, which is often too narrow for a hierarchy's scales."
    return f"{loss}{power}; {divergence}. {said}"
