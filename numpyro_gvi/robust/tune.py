"""The refits after a pilot fit: for a weight that the loss leaves open, and for wild groups."""

from numpyro_gvi.errors import GVIError
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.result.finished import Result, Solve
from numpyro_gvi.result.row_terms import require_rows, require_smooth_guide
from numpyro_gvi.robust.automatic_power import PILOT
from numpyro_gvi.robust.calibration import calibrate
from numpyro_gvi.robust.wild_groups import check_groups, unmasked


def calibrates(asked: Objective) -> bool:
    return any(loss.weighting == "calibrated" for loss in (asked.default, *asked.by_site.values()))


def _with_numbers(loss: Loss) -> Loss:
    if isinstance(loss, DensityPowerLoss) and loss.chooses_power:
        loss = loss.with_power(PILOT)
    if loss.weighting == "calibrated":
        loss = loss.replace(weight=1.0, weighting="auto" if loss.has_unit else "fixed")
    return loss


def pilot_objective(asked: Objective) -> Objective:
    """The objective with a number for each choice."""
    by_site = {name: _with_numbers(loss) for name, loss in asked.by_site.items()}
    return asked.replace(default=_with_numbers(asked.default), by_site=by_site)


def check_choices(asked: Objective, problem: Problem) -> None:
    """Refuse, before the first step, a choice that could not be made after the last."""
    check_groups(problem)
    losses = asked.losses(problem.stepper.layout)
    calibrated = [name for name, loss in losses.items() if loss.weighting == "calibrated"]
    if problem.request.calibrate_by is not None and not calibrated:
        raise GVIError(
            f'calibrate_by needs a loss with weight="calibrated", but the loss is {asked.loss_text}.'
        )
    for name in calibrated if problem.stream else ():
        raise GVIError(
            f"With Batches, the loss at {name!r} cannot be used: {losses[name]!r} is chosen from all the "
            "rows at once. Choose it on a sample, and pass posterior.loss."
        )


def tune(asked: Objective, result: Result, solve: Solve) -> Result:
    """From the pilot's result to that of what was ``asked``."""
    losses = asked.losses(result.problem.stepper.layout)
    result, notes = unmasked(result, solve)
    if sites := [name for name, loss in losses.items() if loss.weighting == "calibrated"]:
        require_rows(result.fitted, 'weight="calibrated"')
        require_smooth_guide(result.fitted, 'weight="calibrated"')
        result, calibration, more = calibrate(result, sites, solve)
        result, notes = result.adding(calibration=calibration), notes + more
    return result.adding(*notes)
