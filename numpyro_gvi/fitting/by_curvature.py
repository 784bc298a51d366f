"""Placing the default guide by the energy's curvature, in place of thousands of small steps."""

import numpy as np

from numpyro_gvi.fitting.checkpoint import claim
from numpyro_gvi.fitting.far_minima import past_flat_ground, start_at
from numpyro_gvi.fitting.far_start import looks_first
from numpyro_gvi.fitting.gaussian_fit import settled
from numpyro_gvi.fitting.initial_state import placement_of
from numpyro_gvi.guides.default import gaussian_parts
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.placement import Reached, start_log_sd
from numpyro_gvi.result.finished import Ending, Result
from numpyro_gvi.result.fitted import Fitted


def by_curvature(problem: Problem, reached: Reached) -> Result | None:
    """The default guide's fit from where it is; None where only small steps will do."""
    fitted, request = Fitted.of(problem.stepper, reached, problem.objective, problem.data), problem.request
    energy, (loc, root) = fitted.energy, gaussian_parts(fitted.setting.params)
    if request.checkpoint is not None:
        claim(problem, energy.values(np.stack([loc, loc + 0.1])))
    follows = bool(energy.inputs.log_units)
    if follows and not problem.objective.rules.offsets:
        energy = energy.following(loc, loc[None])[0]
    follows &= not problem.objective.rules.offsets
    if (found := settled(energy, loc, root, follows, request.rough)) is None:
        return None
    # A fit that goes on from a state stays at its minimum.
    if request.init_state is None and not looks_first(problem):
        (best, rival), start = past_flat_ground(found, request.rough), request.start
        if best is not found:
            found, start = (follows and settled(*best[:3], True, request.rough)) or best, start_at(best)
        problem = problem.changed(start=start and start._replace(rival=rival))
    energy, loc, root, history, nest = found
    placement = placement_of(energy, loc, root, start_log_sd(reached))
    if not follows:
        placement = placement._replace(
            log_units=fitted.setting.log_units, offsets=fitted.objective.rules.offsets
        )
    return Result(problem, placement, np.array(history, energy.dtype), Ending.SETTLED, nest=nest)
