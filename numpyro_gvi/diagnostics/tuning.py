"""Settling a loss's ``"auto"`` power and its ``"calibrated"`` weight, by a pilot fit and refits."""

from typing import NamedTuple

from numpyro_gvi.diagnostics.automatic_power import (
    PILOT,
    PowerCurve,
    check_size,
    choose_power,
    power_scale,
    with_power,
)
from numpyro_gvi.diagnostics.calibration import Calibration, calibrate
from numpyro_gvi.diagnostics.health import Finding
from numpyro_gvi.diagnostics.rows import require_rows, require_smooth_guide
from numpyro_gvi.fitting.refit import Fit, with_losses
from numpyro_gvi.losses.base import Loss
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.layout import Layout


class Choices(NamedTuple):
    curve: PowerCurve | None = None
    calibration: Calibration | None = None


def _chooses_power(loss: Loss) -> bool:
    return isinstance(loss, DensityPowerLoss) and loss.chooses_power


def _with_numbers(loss: Loss) -> Loss:
    if isinstance(loss, DensityPowerLoss) and loss.chooses_power:
        loss = loss.with_power(PILOT)
    if loss.weighting == "calibrated":
        loss = loss.replace(weight=1.0, weighting="auto" if loss.has_unit else "fixed")
    return loss


def pilot_objective(asked: Objective, layout: Layout | None = None) -> Objective:
    """The objective with a number for each choice. The model's layout refines them, but not the structure."""
    by_site = {name: _with_numbers(loss) for name, loss in asked.by_site.items()}
    pilot = asked.replace(default=_with_numbers(asked.default), by_site=by_site)
    if layout is None:
        return pilot
    sites = [name for name, loss in asked.losses(layout).items() if _chooses_power(loss)]
    if not sites:
        return pilot
    check_size(layout, sites)
    losses = pilot.losses(layout)
    return with_losses(pilot, losses, with_power(losses, sites, PILOT * power_scale(layout, sites)))


def tune(asked: Objective, fit: Fit) -> tuple[Fit, Choices, list[Finding]]:
    """From the fit of `pilot_objective` to that of what was ``asked``."""
    losses, choices = asked.losses(fit.stepper.layout), Choices()
    notes: list[Finding] = []
    if sites := [name for name, loss in losses.items() if _chooses_power(loss)]:
        require_rows(fit.fitted, 'A power of "auto"')
        require_smooth_guide(fit.fitted, 'A power of "auto"')
        fit, curve, notes = choose_power(fit, sites)
        choices = Choices(curve)
    if sites := [name for name, loss in losses.items() if loss.weighting == "calibrated"]:
        require_rows(fit.fitted, 'weight="calibrated"')
        require_smooth_guide(fit.fitted, 'weight="calibrated"')
        fit, calibration, more = calibrate(fit, sites)
        choices, notes = choices._replace(calibration=calibration), notes + more
    return fit, choices, notes
