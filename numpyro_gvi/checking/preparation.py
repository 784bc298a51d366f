"""Compiling a fit's later programs in the background, while its earlier ones are traced and run."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from numpyro_gvi.checking.check import prepare_draws
from numpyro_gvi.checking.ensemble import prepare_chains
from numpyro_gvi.checking.optimum_density import Frame
from numpyro_gvi.errors import attempt
from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.guides.default import STAGE
from numpyro_gvi.loop.chunks import prepare_chunks
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.result.fitted import Fitted, setting_of
from numpyro_gvi.result.site_draws import prepare_site_draws
from numpyro_gvi.start.initial_state import prepare_start, prepare_state

# From so many coordinates, importance sampling seldom passes a hierarchy's first stage.
_NEEDS_CHAINS = 10


def prepare(problem: Problem, *, checked: bool) -> None:
    """Begin to compile the start, the loop, and the check if there will be one. No number depends on this."""
    stepper, objective = problem.stepper, problem.objective
    # The shapes alone do not say where such a problem's arrays will be, or which programs it needs.
    is_placed = any(getattr(array, "committed", False) for array in problem.data)
    if not (is_placed or problem.stream or stepper.program.pieces.points):
        # Whatever fails here fails again in its turn, after the checks that come before it.
        key = "prepared", stepper, jax.tree.structure(objective)
        remembered(key, lambda: attempt(partial(_prepare, problem, checked)) is None)


def _prepare(problem: Problem, checked: bool) -> None:
    stepper, request, program = problem.stepper, problem.request, problem.stepper.program
    state = prepare_state(problem) if request.init_state is None else request.init_state
    # The loop takes the longest to compile.
    prepare_chunks(problem, state)
    if request.init_state is None:
        prepare_start(problem)
    if checked:
        setting = setting_of.prepare(stepper, state)
        fitted = Fitted(program.whole(problem.data), problem.objective, problem.data, setting)
        if shapes := problem.objective.uneven_sites(fitted.program.model):
            offsets = {name: np.zeros(shape, jax.numpy.result_type(float)) for name, shape in shapes.items()}
            fitted = replace(fitted, objective=problem.objective.with_rules(offsets=offsets))
        prepare_draws(fitted)
        if request.rough and STAGE not in setting.params and program.layout.size >= _NEEDS_CHAINS:
            prepare_chains(fitted, Frame.of_default(setting.params))
        if STAGE in setting.params or not request.rough:
            prepare_site_draws(fitted)
