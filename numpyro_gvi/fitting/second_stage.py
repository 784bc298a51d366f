"""Where the default guide's second stage begins: at the nesting about the Gaussian that was fitted."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.energy.nest import Nest
from numpyro_gvi.energy.nesting import nesting_of, with_small_core
from numpyro_gvi.fitting.initial_state import assembled
from numpyro_gvi.guides.default import BENDS, STAGE, staged_program
from numpyro_gvi.guides.nested import bend_count
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.stepper import Stepper, tracker_of, with_tracker
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.row_terms import kl_weight

# A draw costs a factorisation, and the bends need little precision.
_PARTICLES = 4
# The start is near the end, and thousands of bends would jitter at the usual first rate.
_FIRST_RATE = 1.5


def nested_problem(result: Result, nest: Nest) -> Problem:
    """The same objective over the nested guide. It raises `GVIError` if the divergence refuses that."""
    problem, old, fitted = result.problem, result.problem.stepper, result.own
    weight, objective = kl_weight(fitted), fitted.objective
    if weight is not None and not objective.divergence.is_kl:
        # The nested guide has no law for each site, but KL at each site is the joint KL.
        objective = objective.replace(divergence=weight * KL())
    nesting = nesting_of(with_small_core(nest))
    program, nesting = staged_program(old.program.model, problem.data, nesting, weight is not None)
    stepper = Stepper(program, old.elbo, None, problem.request.particles or min(old.particles, _PARTICLES))
    values = fitted.setting.params | {
        STAGE: nesting,
        BENDS: np.zeros(bend_count(nesting), jnp.result_type(float)),
    }
    params, mutable = (
        {name: values[name] for name in own} for own in (program.param_shapes, program.mutable_shapes)
    )
    # The two stages are compared, so they share the units of the rows.
    problem = problem.changed(objective=objective)
    state = assembled(
        stepper, problem.objective, problem.data, params, mutable, {}, None, result.state.rng_key
    )
    state = with_tracker(state, **tracker_of(result.state)._asdict())
    return replace(problem, stepper=stepper).changed(
        init_state=state, checkpoint=None, first_rate=_FIRST_RATE, rough=True
    )
