"""Signs that a fit, though it has ended, is no answer."""

import math
from typing import Any

import numpy as np
from jax import Array

from numpyro_gvi.findings import (
    Collapsed,
    Finding,
    HeldAtPrior,
    MostRowsDiscounted,
    TiedValues,
    VaguePrior,
    WideEvents,
)
from numpyro_gvi.fitting.landscape import MOST_FOR_NEWTON
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.default import DefaultGuide, gaussian_parts
from numpyro_gvi.losses.row_rules import COLLAPSED, DISCOUNTED, rounding_step
from numpyro_gvi.problem.monitor import moments
from numpyro_gvi.problem.placement import start_log_sd
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_weights import SiteRows
from numpyro_gvi.result.slopes import divergence_slope, slopes
from numpyro_gvi.tracing.data_checks import listed

_SAFE = "KL() and Renyi(0.5) give a usable posterior."
_FOR_TIES = "Give its scale a prior that keeps away from 0, model the rounding, or use LogLoss."


# A fit that ends this many times as wide as its start has left the data's minimum for the prior.
_WIDENING = 15
# From this many values in a row, a power of its density can leave all the weight to a few rows.
_WIDE_EVENT = 5
# A variance times its curvature is 1 under KL. Below this, the guide is nearly a point.
_NEARLY_A_POINT = 0.05
# In standard errors: further than this from Bayes' answer is no matter of taste.
_FAR_FROM_BAYES = 3
# So many equal rows may have caused a failure.
_TIED_SHARE = 0.1
# No data determine a mean to this share of its size.
_NO_SPREAD = 1e-4


def ailments(result: Result) -> list[Finding]:
    """What is wrong with a fit, the likeliest cause first."""
    objective, layout, found = result.problem.objective, result.problem.stepper.layout, []
    if objective.divergence.needs_checks() and layout.size:
        found += _of_divergence(result.fitted)
    if objective.redescends(layout):
        vague = None if any(found) else _vague_prior(result)
        found += [vague] if vague else [_of_site(result, *site) for site in result.rows.items()]
    return [finding for finding in found if finding]


def _of_site(result: Result, name: str, rows: SiteRows) -> Finding | None:
    fitted, or_guide = result.fitted, "leave the guide out, or " * (result.problem.request.guide is not None)
    loss, site = fitted.losses[name], fitted.layout.observed[name]
    counted = ~np.isnan(rows.weights)
    weights, counts = (
        rows.weights[counted].astype(float),
        np.broadcast_to(rows.counts, counted.shape)[counted],
    )
    if not loss.redescends or not counts.any():
        return None
    width, is_ignored = math.prod(site.event_shape), weights < DISCOUNTED
    effective = (
        weights.size * np.average(weights, 0, counts) ** 2 / max(np.average(weights**2, 0, counts), 1e-300)
    )
    if width >= _WIDE_EVENT and effective < weights.size / 4:
        return WideEvents(
            f"Each row of {name!r} is an event of {width} values, so about {effective:.0f} of its "
            f"{weights.size:,} rows take all the weight. Lower the loss's power to about {2 / width:.2g}, or "
            "observe the values one by one, with no to_event."
        )
    may_tie = loss.needs_density and not site.has_atoms and name not in fitted.objective.rules.blur
    if may_tie and width == 1 and _rests_on_ties(rows):
        return TiedValues(
            f"The likelihood of {name!r} has collapsed onto tied values, where {loss!r} has no lower bound. "
            + _FOR_TIES
        )
    if np.average(is_ignored, 0, counts) > 0.5:
        return MostRowsDiscounted(
            f"The fit ignores {is_ignored.sum():,} of the {weights.size:,} rows of {name!r}. It may have "
            f"begun far from the data, where a robust loss is flat: {or_guide}pass init_params. "
            "Or it ended at the prior, because that is vague or the model does not suit the data: tighten "
            "the priors, or lower the loss's power."
        )
    return None


def _rests_on_ties(rows: SiteRows) -> bool:
    """Whether the likelihood is far narrower than the step to which the data were rounded."""
    kept = rows.weights >= DISCOUNTED
    values = np.broadcast_to(rows.values.reshape(rows.values.shape[: kept.ndim]), kept.shape)
    values = values[~np.isnan(rows.weights)]
    step = rounding_step(values) if np.ptp(values) else 1e-3 * max(abs(float(values[0])), 1)
    return bool(kept.any() and step and np.median(rows.log_density[kept]) > np.log(COLLAPSED / step))


def causes_of_failure(result: Result) -> list[Finding]:
    """What in the data or the objective may have driven a fit to a step that is not finite."""
    found: list[Finding] = []
    fitted = result.fitted
    for name, site in result.rows.items() if fitted.objective.redescends(fitted.layout) else ():
        observed, loss = fitted.layout.observed[name], fitted.losses[name]
        if loss.redescends and loss.needs_density and not observed.has_atoms and not observed.event_shape:
            values = np.broadcast_to(site.values, observed.shape)
            distinct, counts = np.unique(values, return_counts=True)
            if counts.max() > max(1, _TIED_SHARE * values.size):
                found.append(
                    TiedValues(
                        f"{counts.max():,} of the {values.size:,} rows of {name!r} equal "
                        f"{distinct[counts.argmax()]:g}, and {loss!r} has no lower bound where a scale "
                        f"collapses onto tied values. {_FOR_TIES}"
                    )
                )
    if fitted.objective.divergence.needs_checks() and _has_collapsed(fitted):
        found.append(
            Collapsed(
                f"The posterior had collapsed nearly to a point, because {fitted.objective.divergence!r} "
                f"charges too little for a narrow guide. {_SAFE}"
            )
        )
    return found


def _has_collapsed(fitted: Fitted) -> bool:
    mean, sd = (np.asarray(part) for part in guide_moments(fitted))
    return bool(np.any(sd < _NO_SPREAD * np.maximum(np.abs(mean), 1e-3)))


def guide_moments(fitted: Fitted) -> tuple[Any, Any]:
    if type(fitted.program.guide) is not DefaultGuide or not fitted.layout.size:
        return _moments(fitted)
    loc, root = gaussian_parts(fitted.setting.params)
    return loc, root if root.ndim == 1 else np.linalg.norm(root, axis=1)


@sized_jit()
def _moments(fitted: Fitted) -> tuple[Array, Array]:
    return moments(fitted.program, fitted.data, fitted.setting.params)


def _vague_prior(result: Result) -> Finding | None:
    fitted, log_sd = result.fitted, np.asarray(start_log_sd(result.reached))
    if not log_sd.size or log_sd.size > MOST_FOR_NEWTON or fitted.program.pieces.points:
        return None
    widening = np.log(np.asarray(guide_moments(fitted)[1], float)).mean() - log_sd.mean()
    if not widening > math.log(_WIDENING):
        return None
    return VaguePrior(
        f"The fit left the data and ended at the prior, {math.exp(widening):.0f} times as wide as the "
        "minimum that it started from. A robust loss gains only so much from each row, and that did not "
        "pay for leaving priors this vague. Tighten the priors, or lower the loss's power."
    )


def _of_divergence(fitted: Fitted) -> list[Finding | None]:
    found, divergence = slopes(fitted, fixed_key()), fitted.objective.divergence
    if not len(found.points):
        return []
    # At the optimum of KL, each coordinate's variance times its curvature is 1.
    slope = found.loss + found.prior
    curvature = found.curvature(slope)
    if curvature.ndim == 1:
        fullness = (found.points - found.points.mean(0)) * (slope - slope.mean(0))
    else:
        fullness = np.sum(curvature * np.atleast_2d(np.cov(found.points.T)), 1)[None]
    # In many coordinates the estimate is a mean over few draws, and may be near 0 by chance.
    by_draw = {k: part.reshape(len(part), -1).mean(1) for k, part in fitted.layout.unpack(fullness).items()}
    collapsed = [
        k for k, v in by_draw.items() if abs(v.mean()) + v.std() / np.sqrt(len(v) / 2) < _NEARLY_A_POINT
    ]
    # There the loss and the prior also pull equally hard.
    pull, unbalanced = found.loss.mean(0), slope.mean(0)
    distance = unbalanced * np.sign(pull) / np.sqrt(np.abs(found.own_curvature(slope)) + 1e-300)
    noise = found.loss.std(0) / np.sqrt(len(found.points) / 2)
    held = np.flatnonzero((distance > _FAR_FROM_BAYES) & (np.abs(unbalanced) > 4 * noise))
    held = _held_by_divergence(fitted, held[np.argsort(-distance[held])], pull)
    return [
        Collapsed(
            f"The posterior of {listed(list(map(repr, collapsed)))} has collapsed nearly to a point, because "
            f"{divergence!r} charges too little for a narrow guide. Its intervals mean nothing. {_SAFE}"
        )
        if collapsed
        else None,
        HeldAtPrior(
            f"The fit has ignored the data: {divergence!r} holds {listed([fitted.labels[i] for i in held])} "
            f"up to {distance[held].max():.0f} standard errors nearer the prior than Bayes' rule would. "
            f"{_SAFE}"
        )
        if held.size
        else None,
    ]


def _held_by_divergence(fitted: Fitted, suspects: np.ndarray, pull: np.ndarray) -> np.ndarray:
    """Leave out the coordinates that are off balance for another reason, such as an optimiser's jitter."""
    # A divergence of the rows' average has no counterpart in Bayes' rule, and its codes share an encoder.
    if not suspects.size or any(term.couples_rows for term in fitted.objective.divergence.terms()):
        return suspects[:0]
    resistance = -np.sign(pull) * np.asarray(divergence_slope(fitted, fixed_key()))
    return suspects[~(resistance < np.abs(pull) / 2)[suspects]]
