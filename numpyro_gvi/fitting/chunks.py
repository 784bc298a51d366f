"""The compiled loop, which runs in chunks so that Python can show progress and stop it."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.svi import SVIState
from tqdm.auto import tqdm

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import advance
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.guides.default import BENDS
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.batches import Stacked, Stream
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.monitor import reading
from numpyro_gvi.problem.stepper import Stepper, guarded_step, is_finite, tracker_of, with_tracker
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.data_checks import check_batches
from numpyro_gvi.tracing.program import Params

#: The steps between two readings of the guide.
BLOCK = 32
_BLOCKS_IN_A_CHUNK = 32
# Noise is drawn for a block at once, unless that would take more numbers than this.
_MOST_NOISE = 2**20
_SECONDS_A_CHUNK = 0.25
# A rough fit is short. Up to so many numbers in a step, optimising its loop would take longer than it saves.
# The nested guide's loop takes three times as long to optimise.
_BRIEF, _BRIEF_IF_NESTED = 6000, 18_000


class Chunk(NamedTuple):
    state: SVIState
    #: The steps that were taken; fewer than were asked for if one was not finite.
    steps: Any
    losses: Any
    #: The sum of the iterates since an origin, less as many copies of it, which keeps float32's digits.
    travel: Params
    #: A `Reading` for each block, if the loop is watched.
    readings: Any
    #: Whether all went well. If not, and the steps were not guarded, the rest means nothing.
    finite: Any = True


@sized_jit(0, 1, 2, passes=lambda stepper, guarded, brief, *_: 1 if brief else math.inf)
def _chunk(
    stepper: Stepper,
    guarded: bool,
    brief: bool,
    state: SVIState,
    objective: Objective,
    data: Data | Stacked,
    steps: Array,
    rate: Array | None,
    persist: Array,
    origin: Params,
    travel: Params,
    is_first: Array,
) -> Chunk:
    watched = rate is not None
    travel = jax.tree.map(lambda leaf: jnp.where(is_first, 0, leaf), travel)
    step = partial(guarded_step, stepper) if guarded else stepper.step
    reference = data.first if isinstance(data, Stacked) else data
    read = staged(partial(reading, stepper))
    ahead = BLOCK * stepper.particles * stepper.program.pieces.noise_size <= _MOST_NOISE

    def run_block(carry: tuple[Chunk, Array]) -> tuple[Chunk, Array]:
        first = carry[0].steps
        keys = jax.vmap(partial(advance, carry[0].state.rng_key))(jnp.arange(BLOCK))
        noises = jax.vmap(partial(stepper.noise, objective))(keys) if ahead else None

        def run_step(carry: tuple[Chunk, Array]) -> tuple[Chunk, Array]:
            chunk = carry[0]
            if ahead:
                noise = jax.tree.map(lambda leaf: leaf[chunk.steps - first], noises)
            else:
                noise = stepper.noise(objective, chunk.state.rng_key)
            batch = data.at(chunk.steps) if isinstance(data, Stacked) else data
            later, value = step(chunk.state, objective, batch, noise, rate)
            alive = persist | ~jnp.isnan(value) if guarded else jnp.array(True)
            travel = chunk.travel
            if watched:
                travel = jax.tree.map(
                    lambda total, new, old: total + (new - old), travel, stepper.raw_params(later), origin
                )
            return Chunk(
                later, chunk.steps + alive, chunk.losses.at[chunk.steps].set(value), travel, chunk.readings
            ), alive

        last = jnp.minimum(first + BLOCK, steps)
        chunk, alive = jax.lax.while_loop(lambda carry: carry[1] & (carry[0].steps < last), run_step, carry)
        if not guarded:
            recent = jax.lax.dynamic_slice_in_dim(chunk.losses, first, BLOCK)
            alive = is_finite(
                (jnp.where(first + jnp.arange(BLOCK) < last, recent, 0), stepper.raw_params(chunk.state))
            )
        if watched:
            now = read(chunk.state, reference)
            readings = jax.tree.map(lambda past, new: past.at[first // BLOCK].set(new), chunk.readings, now)
            chunk = chunk._replace(readings=readings)
        return chunk, alive

    readings = None
    if watched:
        shapes = jax.eval_shape(read, state, reference)
        readings = jax.tree.map(lambda leaf: jnp.zeros((_BLOCKS_IN_A_CHUNK, *leaf.shape), leaf.dtype), shapes)
    empty = Chunk(state, jnp.zeros((), int), jnp.full(BLOCK * _BLOCKS_IN_A_CHUNK, jnp.nan), travel, readings)
    chunk, alive = jax.lax.while_loop(
        lambda carry: carry[1] & (carry[0].steps < steps), run_block, (empty, jnp.array(True))
    )
    return chunk._replace(finite=alive)


def _without_start(state: SVIState) -> SVIState:
    """The loop does not read what the search found, and so can be compiled before that is known."""
    return with_tracker(state, start_log_sd=None)


def _is_brief(problem: Problem, state: SVIState) -> bool:
    stepper = problem.stepper
    numbers = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(_without_start(state)))
    most = _BRIEF_IF_NESTED if BENDS in stepper.program.param_shapes else _BRIEF
    rows = stepper.layout.rows * problem.objective.loss_cost(stepper.layout)
    return problem.request.rough and numbers + stepper.particles * rows <= most


class Progress:
    """A progress bar, and the size of chunk that keeps it moving and lets Ctrl-C through."""

    def __init__(self, total: int | None, shown: bool) -> None:
        self.bar = tqdm(total=total, unit=" steps") if shown else None
        self.steps, self._calls = BLOCK, 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    def record(self, losses: np.ndarray, seconds: float) -> None:
        # The first call's time is the compiler's.
        self._calls += 1
        affordable = int(len(losses) * _SECONDS_A_CHUNK / seconds) if self._calls > 1 else 2 * BLOCK
        if jax.process_count() > 1:
            # Processes must ask for the same chunks, and their clocks differ.
            affordable = 8 * BLOCK
        self.steps = BLOCK * int(np.clip(affordable // BLOCK, 1, _BLOCKS_IN_A_CHUNK))
        if self.bar is not None:
            finite = losses[np.isfinite(losses)]
            self.bar.set_postfix_str(
                f"objective: {finite.mean() if finite.size else np.nan:.4f}", refresh=False
            )
            self.bar.update(len(losses))


def chunks(
    problem: Problem, state: SVIState, steps: int, progress: Progress, rate: float | None = None
) -> Iterator[Chunk]:
    """Take ``steps`` steps, or stop at one that is not finite unless the request is to persist.

    A ``rate`` comes from a caller that watches the fit, and so gets readings and sums of the iterates.
    No number depends on how the steps fall into chunks, which the clock decides.
    """
    stepper, objective, persist = problem.stepper, problem.objective, problem.request.persist
    data, watched = problem.stream or problem.data, rate is not None
    origin = stepper.raw_params(state) if watched else {}
    travel, brief = origin, _is_brief(problem, state)
    start_log_sd, take = tracker_of(state).start_log_sd, _chunk.for_a_loop()
    while steps > 0:
        asked, began = min(steps, progress.steps), time.perf_counter()
        batches, asked = data.take(min(asked, BLOCK), BLOCK) if isinstance(data, Stream) else (data, asked)
        if not asked:
            return
        if isinstance(batches, Stacked):
            check_batches(stepper.program.model, *batches)
        sums = origin, travel, travel is origin
        inputs = brief, _without_start(state), objective, batches, asked, rate, persist, *sums
        chunk = take(stepper, persist, *inputs)
        # Guards slow every step, so they are put only on a second try at a chunk that has failed.
        if not chunk.finite:
            chunk = _chunk(stepper, True, *inputs)
        taken, losses, readings = jax.device_get((chunk.steps, chunk.losses, chunk.readings))
        readings = jax.tree.map(lambda leaf, blocks=taken // BLOCK: leaf[:blocks], readings)
        progress.record(losses[:taken], time.perf_counter() - began)
        if isinstance(data, Stream) and isinstance(batches, Stacked) and taken < asked:
            data.failed = batches.at(taken)
        state = with_tracker(chunk.state, start_log_sd=start_log_sd)
        yield Chunk(state, int(taken), losses[:taken], chunk.travel, readings)
        travel, steps = chunk.travel, steps - asked if taken == asked else 0


def traced_run(
    stepper: Stepper,
    state: SVIState,
    objective: Objective,
    data: Data,
    steps: int,
    persist: bool,
) -> tuple[SVIState, Array]:
    """The whole loop as one computation, for a caller's ``jit`` or ``vmap``."""
    size = BLOCK * _BLOCKS_IN_A_CHUNK

    def run_chunk(carry: tuple[SVIState, Array], asked: Array) -> tuple[tuple[SVIState, Array], Array]:
        asked = jnp.where(carry[1], asked, 0)
        chunk = _chunk(stepper, True, False, carry[0], objective, data, asked, None, persist, {}, {}, True)
        return (chunk.state, carry[1] & (chunk.steps == asked)), chunk.losses

    sizes = np.minimum(steps - np.arange(0, steps, size), size)
    (state, _), losses = jax.lax.scan(run_chunk, (state, jnp.array(True)), jnp.asarray(sizes))
    return state, losses.ravel()[:steps]
