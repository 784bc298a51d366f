"""Running the loop: for a number of steps, or until the fit has settled."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.divergences.schedule import settling_step
from numpyro_gvi.fitting.at_a_point import settled_point
from numpyro_gvi.fitting.checkpoint import Checkpoint
from numpyro_gvi.fitting.chunks import Chunk, Progress, chunks, traced_run
from numpyro_gvi.fitting.course import Course, Round
from numpyro_gvi.fitting.stationarity import has_no_width
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.stepper import Stepper, tracker_of
from numpyro_gvi.result.finished import Ending, Result


def optimise(problem: Problem, state: SVIState) -> Result:
    request, inputs = problem.request, (state, problem.objective, problem.data)
    if is_traced(inputs):
        state, losses = traced_run(problem.stepper, *inputs, request.steps, request.persist)
        return Result(problem, state, losses, Ending.COUNTED)
    if not request.until_settled:
        return _counted(problem, state)
    return settled_point(problem, state) or _until_settled(problem, state)


def _counted(problem: Problem, state: SVIState) -> Result:
    """The losses of steps that were not taken are NaN."""
    request, taken = problem.request, 0
    losses = np.full(request.steps, np.nan, jnp.result_type(float))
    try:
        with Progress(request.steps, request.progress_bar) as progress:
            for chunk in chunks(problem, state, request.steps, progress):
                state, losses[taken : taken + chunk.steps] = chunk.state, chunk.losses
                taken += chunk.steps
    except KeyboardInterrupt:
        return Result(problem, state, losses, Ending.INTERRUPTED)
    return Result(problem, state, losses, Ending.COUNTED if taken == request.steps else Ending.NOT_FINITE)


def _until_settled(problem: Problem, state: SVIState) -> Result:
    """Take rounds of steps until the `Course` has converged, and average the last iterates."""
    stepper, stream, max_steps = problem.stepper, problem.stream, problem.request.steps
    checkpoint = None if problem.request.checkpoint is None else Checkpoint(problem, state)
    scheduled = settling_step(problem.objective) - int(tracker_of(state).step)
    course = Course(
        problem.request.first_rate if stepper.is_default else 1.0, scheduled, rough=problem.request.rough
    )
    if checkpoint is not None:
        state, course = checkpoint.resumed(course)
        if stream is not None:
            stream.skip(course.taken)
    ending = None
    try:
        with Progress(None, problem.request.progress_bar) as progress:
            while course.taken < max_steps and not course.converged and ending is None:
                asked, origin, done = min(course.next_round, max_steps - course.taken), state, []
                in_round = course.taken
                for chunk in chunks(problem, state, asked, progress, course.rate):
                    state, course.losses = chunk.state, np.concatenate([course.losses, chunk.losses])
                    done.append(chunk)
                if course.taken - in_round < asked:
                    ending = Ending.OUT_OF_BATCHES if stream and stream.failed is None else Ending.NOT_FINITE
                elif not (stepper.is_stock or stepper.program.pieces.points) and has_no_width(
                    done[-1].readings
                ):
                    ending = Ending.NO_WIDTH
                else:
                    course.record(
                        _round(stepper, origin, in_round, done),
                        last=course.taken >= max_steps,
                        shortest=0 if stream is None else stream.steps_in_a_pass,
                    )
                    if checkpoint is not None and (course.taken < max_steps or course.converged):
                        checkpoint.write_if_due(state, course)
    except KeyboardInterrupt:
        ending = Ending.INTERRUPTED
    average = course.average() if ending in (None, Ending.OUT_OF_BATCHES) else None
    ending = ending or (Ending.SETTLED if course.converged else Ending.OUT_OF_STEPS)
    if average is None:
        return Result(problem, state, course.losses, ending)
    return Result(problem, _with_params(stepper, state, average), course.losses, ending, course.error)


def _round(stepper: Stepper, origin: SVIState, first_step: int, done: list[Chunk]) -> Round:
    steps = sum(chunk.steps for chunk in done)
    moves = zip(jax.tree.leaves(stepper.raw_params(origin)), jax.tree.leaves(done[-1].travel), strict=True)
    total = [steps * np.asarray(start, float) + np.asarray(moved) for start, moved in moves]
    readings = tuple(map(np.concatenate, zip(*(chunk.readings for chunk in done), strict=True)))
    return Round(first_step, steps, total, readings)


def _with_params(stepper: Stepper, state: SVIState, leaves: list[np.ndarray]) -> SVIState:
    old, structure = jax.tree.flatten(stepper.raw_params(state))
    new = [np.asarray(leaf, like.dtype) for leaf, like in zip(leaves, old, strict=True)]
    raw = jax.tree.unflatten(structure, jax.device_put(new))
    return state._replace(optim_state=stepper.with_raw_params(state.optim_state, raw))
