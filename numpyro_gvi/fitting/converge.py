"""Running the loop until the fit has settled."""

from typing import NamedTuple

import jax
import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.divergences.schedule import settling_step
from numpyro_gvi.fitting.batches import Stream
from numpyro_gvi.fitting.checkpoint import Checkpoint
from numpyro_gvi.fitting.course import Course, Round
from numpyro_gvi.fitting.default_optimiser import EXPLORING_RATE
from numpyro_gvi.fitting.loop import Chunk, Progress, chunks
from numpyro_gvi.fitting.stepper import RESERVED, Stepper
from numpyro_gvi.fitting.stopping import has_no_width
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data


class Outcome(NamedTuple):
    state: SVIState
    losses: np.ndarray
    #: ``"converged"``, ``"max_steps"``, ``"collapsed"``, ``"diverged"``, ``"interrupted"``, ``"exhausted"``.
    status: str
    #: The Monte Carlo error of the averaged iterates, where it is known.
    error: float | None = None


def converge(
    stepper: Stepper,
    state: SVIState,
    objective: Objective,
    data: Data | Stream,
    max_steps: int,
    progress_bar: bool,
    checkpoint: Checkpoint | None = None,
) -> Outcome:
    """Take rounds of steps until the `Course` has converged, and average the last iterates."""
    scheduled = settling_step(objective) - int(state.mutable_state[RESERVED].step)
    course, stream = Course(EXPLORING_RATE if stepper.is_default else 1.0, scheduled), _stream(data)
    if checkpoint is not None:
        state, course = checkpoint.resumed(course)
        if stream is not None:
            stream.skip(course.taken)
    status = None
    try:
        with Progress(None, progress_bar) as progress:
            while course.taken < max_steps and not course.converged and status is None:
                asked, origin, done = min(course.next_round, max_steps - course.taken), state, []
                in_round = course.taken
                for chunk in chunks(stepper, state, objective, data, asked, progress, rate=course.rate):
                    state, course.losses = chunk.state, np.concatenate([course.losses, chunk.losses])
                    done.append(chunk)
                if course.taken - in_round < asked:
                    status = "exhausted" if stream and stream.failed is None else "diverged"
                elif not stepper.is_stock and has_no_width(done[-1].readings):
                    status = "collapsed"
                else:
                    course.record(
                        _round(stepper, origin, in_round, done),
                        last=course.taken >= max_steps,
                        shortest=0 if stream is None else stream.steps_in_a_pass,
                    )
                    if checkpoint is not None and (course.taken < max_steps or course.converged):
                        checkpoint.write_if_due(state, course)
    except KeyboardInterrupt:
        status = "interrupted"
    average = course.average() if status in (None, "exhausted") else None
    status = status or ("converged" if course.converged else "max_steps")
    if average is None:
        return Outcome(state, course.losses, status)
    return Outcome(_with_params(stepper, state, average), course.losses, status, course.error)


def _stream(data: Data | Stream) -> Stream | None:
    return data if isinstance(data, Stream) else None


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
