"""Fitting a guide that is one point, by Newton's method.

The default optimiser steps in units of the guide's spread. A point has none, and steps of a fixed size would
leave a robust loss's minimum wherever a coefficient is small.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.infer.svi import SVIState

from numpyro_gvi.divergences.schedule import LAST_STEP, settling_step
from numpyro_gvi.fitting.landscape import MOST_FOR_NEWTON
from numpyro_gvi.fitting.newton import Surface, at_rest, minimise
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.numerics import differ
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.stepper import Stepper, tracker_of, with_tracker
from numpyro_gvi.result.finished import Ending, Result
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.program import Program

# Newton's method holds a score for each row and coordinate.
_MOST_SCORES = 2 * 10**7
# Each round takes up to 40 iterations. The first nearly always ends it, and the second confirms that.
_MOST_ROUNDS = 10
# A round that moves the point by less than this, in sds of its Laplace approximation, ends the fit.
_STILL = 0.02


@sized_jit(0, 1)
def _newton_round(
    program: Program, stepper: Stepper, state: SVIState, objective: Objective, data: Data
) -> tuple[SVIState, Array, Array, Array]:
    """The next state, its objective, how far it moved, and whether the objective is simulated."""
    start, unravel = ravel_pytree(stepper.raw_params(state))
    strength = objective.divergence.strength(LAST_STEP)

    def energy(point: Array, units: dict[str, Array], seed: int = 0) -> tuple[Array, dict[str, Array]]:
        setting, noise = (
            stepper.setting(state, unravel(point)),
            program.centre()._replace(key=fixed_key(seed)),
        )
        run = program.run(data, setting.params, noise)
        rows = objective.rows(program.layout, run.model, units, noise.key)
        prior = objective.divergence.named_estimate(
            objective.pair(program, data, setting, noise, run, noise.key)
        )
        terms = [jnp.ravel(jnp.where(site.mask, own.values, 0.0) * site.scale) for site, own in rows.values()]
        later = {name: rows[name][1].row_units for name in units}
        return jnp.concatenate([*terms, prior.value[None]]) / strength, later

    tracker, shapes = tracker_of(state), objective.uneven_sites(program.model)
    units = {name: jnp.broadcast_to(unit, shapes.get(name, ())) for name, unit in tracker.log_units.items()}
    found = minimise(Surface.of(energy), at_rest(start, units))
    terms, other = (energy(found.point, found.context, seed)[0] for seed in (0, 1))
    state = state._replace(optim_state=stepper.with_raw_params(state.optim_state, unravel(found.point)))
    units = objective.centre_units(program, data, stepper.setting(state).params)
    state = with_tracker(state, step=tracker.step + 1, log_units=units, followed=units)
    moved = jnp.linalg.norm(jnp.linalg.solve(found.basis, found.point - start))
    return state, strength * terms.sum(), moved, jnp.any(differ(terms, other))


def _suits(problem: Problem) -> bool:
    stepper, program = problem.stepper, problem.stepper.program
    pieces = program.pieces.pieces
    if stepper.is_stock or not stepper.is_default or not pieces or not all(piece.point for piece in pieces):
        return False
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(program.param_shapes))
    whole = program.model.whole.layout
    is_fixed = not (
        problem.stream or whole.plates or program.mutable_shapes or settling_step(problem.objective)
    )
    return is_fixed and 0 < size <= MOST_FOR_NEWTON and size * whole.rows <= _MOST_SCORES


def settled_point(problem: Problem, state: SVIState) -> Result | None:
    """The fit of a point guide; None for any other, and where only steps will do."""
    if not _suits(problem):
        return None
    program, losses = problem.stepper.program.whole(problem.data), []
    for _ in range(min(problem.request.steps, _MOST_ROUNDS)):
        try:
            state, *figures = _newton_round(program, problem.stepper, state, problem.objective, problem.data)
        except NotImplementedError:  # Some of JAX's functions have no second derivative.
            return None
        value, moved, is_simulated = jax.device_get(figures)
        if is_simulated or not np.isfinite(value):
            return None
        losses.append(value)
        if moved < _STILL:
            return Result(problem, state, np.array(losses), Ending.SETTLED)
    return Result(problem, state, np.array(losses), Ending.OUT_OF_STEPS)
