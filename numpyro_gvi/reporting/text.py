"""A posterior, in words."""

import textwrap
from functools import partial
from html import escape
from typing import Any, NamedTuple

import numpy as np

from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.reporting.arrangement import MOST_ROWS
from numpyro_gvi.result.checked import Check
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


def choices_text(result: Result) -> list[str]:
    said = []
    if (curve := result.power_curve) and not len(curve.powers):
        said.append(f"The power {curve.chosen:g} is the default, as these data cannot choose one.")
    elif curve:
        among = ", ".join(f"{power:g}" for power in curve.powers)
        said.append(f"The power {curve.chosen:g} was chosen from {among}, for the least estimated error.")
    if result.calibration:
        factors = ", ".join(f"{name} by {factor:.3g}" for name, factor in result.calibration.factors.items())
        said.append(f"Calibration multiplied the weight of {factors}, to make the intervals honest.")
    return said


def estimators_text(estimators: dict[str, str]) -> list[str]:
    routes = dict.fromkeys(estimators.values())
    parts = (
        f"{listed([site for site in estimators if estimators[site] == own], 6)}: {own}." for own in routes
    )
    return [" ".join(["How each site's term was computed.", *parts])]


def guide_text(result: Result, check: Check) -> str:
    """What the draws come from, and whether that was checked."""
    if (chains := result.chains) is not None:
        count, draws, _ = chains.points.shape
        diverged = int(chains.statistics["diverging"].sum())
        return (
            f"The draws are from the exact optimum: {count} chains of {draws}, with {diverged} divergences."
        )
    layout, said = result.own.layout, ""
    if result.sequel is not None:
        said = "The guide is nested: it draws the scales first, and the rest given them. "
    elif result.problem.request.guide is None and layout.is_hierarchical and check.status == "not checked":
        said = "The guide is Gaussian, which is often too narrow for a hierarchy's scales. "
    return f"{said}{check!r}"
