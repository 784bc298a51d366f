"""The weight at which a posterior is as wide as its mean's error.

With Σ the posterior's covariance, that error has covariance ``Σ (K + P) Σ``, and the two agree on average
over the coordinates when ``tr(ΣK) = tr(ΣJ)``. K grows as the weight's square and J as the weight, so
multiplying the weight by ``tr(ΣJ) / tr(ΣK)`` gets there. Under a flat prior this is ``d / tr(J⁻¹K)``; unlike
that, it is defined where only the prior tells latents apart, as in a hierarchy.
"""

import math

import numpy as np

from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import CalibrationInDoubt, Finding
from numpyro_gvi.problem.placement import start_log_sd, with_start
from numpyro_gvi.result.choices import Calibration
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.levels import Units, units_of
from numpyro_gvi.result.row_terms import kl_weight
from numpyro_gvi.result.slopes import DENSE_CURVATURE
from numpyro_gvi.robust.sandwich import Sandwich
from numpyro_gvi.tracing.data_checks import listed

FEWEST_ROWS = 10
_ROUNDS = 16
# In the log of the weight. The last correction is applied too, so what remains is a fraction of this.
_TOLERANCE = 0.05
# A 90% interval that is too narrow by this factor covers 76%.
_TOO_NARROW = 1.4
# The elements of a longer site each rest on few rows, so their ratios are noisy and are judged together.
_JUDGED_ALONE = 8


def check_rows(sandwich: Sandwich, name: str, what: str, unit: str = "rows") -> None:
    """Refuse a site whose rows are too few to show their scatter."""
    rows, determined = float(sandwich.probes.rows[name]), min(sandwich.curvature(name), len(sandwich.labels))
    if not rows >= max(FEWEST_ROWS, 2 * determined) - 0.01:
        raise GVIError(
            f"Site {name!r} has too few {unit} for {what}: {np.nan_to_num(rows):.0f}, which determine about "
            f"{determined:.0f} coordinates. It needs {FEWEST_ROWS}, and two for each coordinate. Give that "
            "site's loss a number instead."
        )


def weight_factor(sandwich: Sandwich, name: str, unit: str = "rows") -> float:
    """What the site's weight must be multiplied by."""
    check_rows(sandwich, name, 'weight="calibrated"', unit)
    curvature, scatter = sandwich.curvature(name), sandwich.scatter(name)
    if not curvature > 0:
        raise GVIError(
            f"The weight of {name!r} cannot be calibrated: its loss has no upward curvature under the "
            "posterior, so its Hessian is singular. Check that the loss depends on the latents and has a "
            "minimum; if its values are tiny, multiply them by a constant."
        )
    if not scatter > 0:
        raise GVIError(
            f"The weight of {name!r} cannot be calibrated: its rows' gradients do not differ, or simulation "
            "noise hides how they do. Raise num_simulations if the loss has it, or give the weight a number."
        )
    return curvature / scatter


def calibrate(
    fit: Result, sites: list[str], solve: Solve
) -> tuple[Result, Calibration | None, list[Finding]]:
    """Correct the weights and refit, until they stay."""
    by = fit.problem.request.calibrate_by
    units = None if by is None else units_of(fit.own, by, sites, fit.rows, fit.problem.columns)
    for _ in range(_ROUNDS):
        if fit.ending in (Ending.NOT_FINITE, Ending.INTERRUPTED):
            return fit, None, [CalibrationInDoubt("The weight is not calibrated, as the fit ended early.")]
        sandwich, losses = Sandwich.of(fit.fitted, units=units), fit.fitted.losses
        factors = {name: weight_factor(sandwich, name, "groups" if units else "rows") for name in sites}
        # A fit that ends far wider than its start is taken to have fled, so the start's width must follow.
        log_sd = start_log_sd(fit.reached) - math.log(min(factors.values())) / 2
        changed = {name: losses[name].replace(weight=losses[name].weight * factors[name]) for name in sites}
        fit = solve(fit.continued(changed, with_start(fit.reached, log_sd)))
        worst = max(factors, key=lambda name: abs(math.log(factors[name])))
        if abs(math.log(factors[worst])) < _TOLERANCE and fit.ending is not Ending.NOT_FINITE:
            return fit, *_report(fit.fitted, sites, units)
    raise GVIError(
        f"The weight of {worst!r} did not settle in {_ROUNDS} refits: the last one multiplied it by "
        f"{factors[worst]:.3g}. The model may fit the rows exactly, or the rows may say next to nothing "
        "about the latents. Give the weight a number."
    )


def _report(fitted: Fitted, sites: list[str], units: Units | None) -> tuple[Calibration, list[Finding]]:
    ratios, notes = np.zeros(0), []
    if fitted.layout.size <= DENSE_CURVATURE:
        try:
            sandwich = Sandwich.of(fitted, units=units)
            ratios = np.sqrt(sandwich.covariance.diagonal()) / sandwich.sd
        except GVIError as error:
            notes.append(f"The calibration could not be checked for each coordinate. {error}")
    if narrow := _too_narrow(fitted, ratios):
        notes.append(
            f"One weight cannot calibrate every coordinate: the intervals of {listed(list(narrow))} are up "
            f"to {max(narrow.values()):.1f} times too narrow. If the guide has no correlations, leave it "
            "out; otherwise model what the likelihood misses, such as a spread that varies by row."
        )
    if kl_weight(fitted) is None:
        notes.append(
            f"The weight is the one that calibrates KL. {fitted.objective.divergence!r} sets the width in "
            "its own way, so see calibration.error_ratios."
        )
    factors = {name: float(fitted.losses[name].weight) for name in sites}
    calibration = Calibration(factors, dict(zip(fitted.labels, ratios.tolist(), strict=False)))
    return calibration, [CalibrationInDoubt(note) for note in notes]


def _too_narrow(fitted: Fitted, ratios: np.ndarray) -> dict[str, float]:
    judged = {}
    for name in fitted.layout.latents if ratios.size else ():
        own = fitted.layout.indices([name])
        if len(own) > _JUDGED_ALONE:
            judged[name] = float(np.sqrt(np.mean(ratios[own] ** 2)))
        else:
            judged |= {fitted.labels[index]: float(ratios[index]) for index in own}
    return {label: ratio for label, ratio in judged.items() if ratio > _TOO_NARROW}
