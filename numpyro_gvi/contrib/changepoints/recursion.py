"""The run-length recursion, over a fixed number of slots."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_gvi.contrib.changepoints.segment import Segment, absorb


class Settings(NamedTuple):
    prior: Segment
    hazard: float
    beta: float
    run_length_beta: float


class Runs(NamedTuple):
    """The hypotheses on where the current segment began. An empty slot has the start -1."""

    segments: Segment
    starts: Any
    log_probabilities: Any
    #: The score of the best segmentation that ends in each run, less that of the best of all.
    log_best: Any


class Record(NamedTuple):
    """What is kept of each reading."""

    starts: Any
    probabilities: Any
    log_predictive: Any
    weight: Any
    pruned: Any
    #: The last segment of the best segmentation so far.
    best_start: Any
    best_mean: Any
    best_sd: Any


def no_runs(prior: Segment, slots: int) -> Runs:
    segments = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], slots, 0), prior)
    return Runs(segments, np.full(slots, -1, np.int64), np.full(slots, -np.inf), np.full(slots, -np.inf))


@jax.jit
def advance(runs: Runs, settings: Settings, readings: Array, first_position: Array) -> tuple[Runs, Record]:
    """Take readings of shape ``(n, d)``. One that holds a NaN leaves the runs as they are."""
    positions = first_position + jnp.arange(len(readings))
    return jax.lax.scan(lambda runs, given: _step(runs, settings, *given), runs, (readings, positions))


def _step(runs: Runs, settings: Settings, reading: Array, position: Array) -> tuple[Runs, Record]:
    missing = jnp.isnan(reading).any()
    weakest = jnp.argmin(runs.log_probabilities)
    log_change, log_stay = jnp.log(settings.hazard), jnp.log1p(-settings.hazard)
    # A run that begins here takes the place of the least probable one.
    entered = jax.tree.map(
        lambda old, new: old.at[weakest].set(new),
        Runs(runs.segments, runs.starts, runs.log_probabilities + log_stay, runs.log_best + log_stay),
        Runs(settings.prior, position, log_change, log_change),
    )
    segments, (log_densities, scores, weights) = jax.vmap(absorb, (0, None, None, None))(
        entered.segments, reading, settings.beta, settings.run_length_beta
    )
    log_best = entered.log_best + scores
    taken = Runs(
        segments,
        entered.starts,
        jax.nn.log_softmax(entered.log_probabilities + scores),
        log_best - log_best.max(),
    )
    after = jax.tree.map(lambda old, new: jnp.where(missing, old, new), runs, taken)
    probabilities, best = jnp.exp(after.log_probabilities), jnp.argmax(after.log_best)
    return after, Record(
        after.starts,
        probabilities,
        logsumexp(jax.nn.log_softmax(entered.log_probabilities) + log_densities),
        jnp.where(missing, jnp.nan, jnp.sum(probabilities * weights)),
        jnp.where(missing, 0.0, jnp.exp(runs.log_probabilities[weakest])),
        after.starts[best],
        after.segments.mean[best],
        jnp.sqrt(jnp.sum(jnp.square(after.segments.root[best]), 0) / after.segments.noise_count[best]),
    )
