"""Two ways in which a robust fit would fail though its data have an answer."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from numpyro_gvi.findings import ExactFit, Finding, MostRowsDiscounted, NotFinite, NoWidth, VaguePrior
from numpyro_gvi.fitting.search import Survey
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.result.finished import Result, Solve
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_weights import site_rows

# Residuals within so many roundings of the data are no noise at all.
_ROUNDINGS = 16
# As a share of the data's size: float32 still resolves a posterior this narrow.
_BLUR = 1e-4
# Data of which this share are one value are tied, and want another model.
_TIED = 0.25
# The failures that may be the start's.
_OF_THE_START = (NotFinite, NoWidth, MostRowsDiscounted, VaguePrior)


def blur_for(fitted: Fitted, survey: Survey, sites: list[str]) -> dict[str, np.ndarray]:
    """Slight noise for data of which most are exactly on a curve. Without it the loss has no minimum."""
    layout, site = fitted.layout, fitted.layout.observed[sites[0]]
    if len(layout.observed) > 1 or site.is_discrete or site.event_shape:
        return {}
    rounding = _ROUNDINGS * float(jnp.finfo(float).eps)
    if layout.rows < 2 * layout.size + 2 or not survey.sharpest > -math.log(
        rounding * float(survey.size) + 1e-300
    ):
        return {}
    values = np.broadcast_to(site_rows(fitted)[site.name].values, site.shape).astype(float)
    if np.unique(values, return_counts=True)[1].max() > _TIED * values.size:
        return {}
    # A value near 0 may be near the end of its support.
    sizes = np.minimum(float(survey.size), 100 * np.abs(values))
    noise = _BLUR * sizes * np.random.default_rng(0).standard_normal(site.shape)
    return {site.name: noise.astype(jnp.result_type(float))}


def exact_fit(result: Result) -> Iterator[Finding]:
    for name in result.problem.objective.rules.blur:
        rows = result.rows[name]
        others = f"All but {result.rows_text(name, rows.discounted)}" if rows.discounted.any() else "All rows"
        yield ExactFit(
            f"{others} of {name!r} fit the model exactly, so they show no noise. The fit added some, of a "
            f"part in {1 / _BLUR:,.0f}: trust the estimates, but not the noise's scale or the intervals' "
            "widths."
        )


def from_the_plain_fit(result: Result, asked: Problem, solve: Solve) -> Result:
    """If the fit failed from our start, one that goes on from the log-loss's, unless that fails too."""
    is_ours = result.problem.request.start is not None and not asked.request.init_params and not asked.stream
    grave = [finding for finding in result.findings if finding.status in ("stalled", "diverged")]
    if not is_ours or not grave or not all(isinstance(finding, _OF_THE_START) for finding in grave):
        return result
    objective, layout = result.problem.objective, asked.stepper.layout
    robust = [name for name, loss in objective.losses(layout).items() if loss.redescends]
    log_loss = objective.without_rules().with_losses(layout, dict.fromkeys(robust, LogLoss()))
    plain = solve(asked.changed(objective=log_loss, checkpoint=None))
    if plain.verdict.status != "converged":
        return result
    params = {name: plain.own.setting.params[name] for name in asked.stepper.program.param_shapes}
    later = solve(asked.changed(objective=objective, init_params=params, checkpoint=None))
    return later if later.verdict.status == "converged" else result
