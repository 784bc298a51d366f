"""Choosing β or γ by the estimated squared error of the posterior mean.

A small power is efficient, and biased if there are outliers. Each candidate's bias is its distance from a
pilot that is robust, and its variance is the sandwich's (Warwick and Jones, 2005, Choosing a robustness
tuning parameter). The best candidate becomes the pilot, until that changes nothing. Distances are in the
pilot's standard errors, so the choice is free of units.
"""

import math

import numpy as np

from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import Finding, PowerInDoubt
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.result.choices import PowerCurve
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.result.slopes import DENSE_CURVATURE
from numpyro_gvi.start.initial_state import goes_by_curvature, with_new_units
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tuning.calibration import check_rows
from numpyro_gvi.tuning.sandwich import Sandwich

POWERS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7)
PILOT = 0.5
# A row of more values than this needs smaller powers, or a few rows would take all the weight.
_WIDEST = 4


def power_scale(layout: Layout, sites: list[str]) -> float:
    """What multiplies `POWERS` for these sites."""
    return min(1.0, _WIDEST / max(math.prod(layout.observed[name].event_shape) for name in sites))


def best_power(sandwiches: dict[float, Sandwich], pilot: float) -> PowerCurve:
    """Choose among the fits at several powers, of which ``pilot`` is trusted to be robust."""
    powers, visited = sorted(sandwiches), []
    while True:
        visited.append(pilot)
        centre, sd = sandwiches[pilot].mean, sandwiches[pilot].sd
        metric = np.linalg.inv(sandwiches[pilot].covariance / np.outer(sd, sd)) / np.outer(sd, sd) / len(sd)
        offsets = np.stack([sandwiches[power].mean - centre for power in powers])
        variance = np.array([np.sum(metric * sandwiches[power].covariance) for power in powers])
        # Two unbiased estimates differ too, by the variance that the more efficient one saves (Hausman).
        bias = np.maximum(np.einsum("ki,ij,kj->k", offsets, metric, offsets) - np.maximum(1 - variance, 0), 0)
        best = powers[int(np.argmin(bias + variance))]
        if best in visited:
            return PowerCurve(pilot, np.array(powers), bias, variance)
        pilot = best


def with_power(losses: dict[str, Loss], sites: list[str], power: float) -> dict[str, Loss]:
    """These sites' losses at another power. Sites that shared a loss still do."""
    changed = {id(losses[name]): losses[name].with_power(power) for name in sites}  # type: ignore[attr-defined]
    return {name: changed[id(losses[name])] for name in sites}


def choose_power(
    pilot: Result, sites: list[str], solve: Solve
) -> tuple[Result, PowerCurve | None, list[Finding]]:
    """Refit at each power, each time from its neighbour, and keep the best."""
    layout, what = pilot.fitted.layout, 'a power of "auto"'
    scale = power_scale(layout, sites)
    if pilot.verdict.status != "converged":
        text = f"The power was not chosen, because the fit at the pilot's {PILOT * scale:g} failed."
        return pilot, None, [PowerInDoubt(text)]
    fits, sandwiches = {PILOT * scale: pilot}, {PILOT * scale: Sandwich.of(pilot.fitted)}
    for name in sites:
        check_rows(sandwiches[PILOT * scale], name, what)
    failed = []
    for way in ([p for p in POWERS[::-1] if p < PILOT], [p for p in POWERS if p > PILOT]):
        last = pilot
        for power in (scale * p for p in way):
            problem = last.continued(with_power(last.problem.objective.losses(layout), sites, power))
            if not goes_by_curvature(problem):
                problem = problem.changed(
                    init_state=with_new_units(problem.stepper, last.state, problem.objective, problem.data)
                )
            fit = solve(problem)
            if fit.ending is Ending.INTERRUPTED:
                return fit, None, [PowerInDoubt("The power was not chosen, as the fit ended early.")]
            sandwich = _usable_sandwich(fit)
            if sandwich is None:
                failed.append(power)
            else:
                fits[power], sandwiches[power], last = fit, sandwich, fit
    curve = best_power(sandwiches, PILOT * scale)
    # Outliers may drag a small power away at no loss, but a failure next to the choice may hide a better one.
    neighbours = [scale * p for p in POWERS if scale * p < curve.chosen][-1:]
    notes: list[Finding] = [
        PowerInDoubt(f"The fit at the next smaller power, {power:g}, failed, so it was no candidate.")
        for power in neighbours
        if power in failed
    ]
    return fits[curve.chosen], curve, notes


def check_size(layout: Layout, sites: list[str]) -> None:
    if layout.size > DENSE_CURVATURE:
        raise GVIError(
            f'A power of "auto" at {sites[0]!r} needs the whole Hessian, so at most {DENSE_CURVATURE} latent '
            f"coordinates, but the model has {layout.size:,}. Compare a few powers with sweep or loo."
        )


def _usable_sandwich(fit: Result) -> Sandwich | None:
    if fit.verdict.status != "converged":
        return None
    try:
        sandwich = Sandwich.of(fit.fitted)
        return sandwich if np.isfinite(sandwich.covariance).all() else None
    except GVIError:
        return None
