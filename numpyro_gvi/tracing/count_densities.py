"""Log-probabilities of counts, in forms where large counts and large concentrations do not cancel.

Each is its value at the parameters that suit the count best, less a deviance from those (Loader, 2000, Fast
and accurate computation of binomial probabilities). Both parts are small wherever the probability is not.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from numpyro_gvi.foundation.numerics import stirling_remainder, stirling_slope, stored

# Beyond this, a log-probability goes straight on in its logit, as the probability would soon underflow.
_STRAIGHT = 40.0


def _floats(*parts: Any) -> list[Array]:
    return [jnp.asarray(part, float) for part in parts]


def _tangent(value: Array, slopes: tuple[Array, ...], tangents: tuple[Any, ...]) -> Array:
    moved = (own * way for own, way in zip(slopes, tangents, strict=True) if type(way) is not SymbolicZero)
    return sum(moved, jnp.zeros_like(value))


def _root_factorial(count: Array) -> Array:
    """``count! (e / count)^count``. XLA never copies an exp, so this is found once for all draws."""
    some = jnp.where(count > 0, count, 1.0)
    return jnp.where(count > 0, jnp.sqrt(math.tau * some) * jnp.exp(stirling_remainder(some)), 1.0)


def log_poisson(count: Any, mean: Any) -> Array:
    count, mean = _floats(count, mean)
    ratio = jnp.where(count > 0, mean / jnp.where(count > 0, count, 1.0), 1.0)
    peak = jnp.where(count < 0, -jnp.inf, -jnp.log(_root_factorial(count)))
    return count * (jnp.log(ratio) - (ratio - 1)) + jnp.where(count == 0, -mean, peak)


def _log_ratios(hits: Array, misses: Array, odds: Array) -> tuple[Array, Array]:
    """Of the expected hits and misses to the true ones, or 0 where there are none."""
    missing = 1 / (1 + odds)
    hitting, trials = odds * missing, hits + misses
    # The gap's rounding cancels only if both logs read the very same number.
    gap = stored(misses * hitting - hits * missing)
    is_over = gap > 0
    size = jnp.where(is_over, gap, -gap)

    def log_ratio(count: Array, share: Array, rises: Array) -> Array:
        least = jnp.where(count > 0, jnp.where(rises, count, trials * share), 1.0)
        found = jnp.log1p(jnp.where(count > 0, size, 0.0) / least)
        return jnp.where(rises, found, -found)

    return log_ratio(hits, hitting, is_over), log_ratio(misses, missing, ~is_over)


@jax.custom_jvp
def _fall(hits: Array, misses: Array, odds: Array) -> Array:
    """From the log-probability at the odds ``hits / misses`` to that at these."""
    of_hits, of_misses = _log_ratios(hits, misses, odds)
    return hits * of_hits + misses * of_misses


@partial(_fall.defjvp, symbolic_zeros=True)
def _fall_jvp(primals: tuple[Array, Array, Array], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (hits, misses, odds), value = primals, _fall(*primals)
    slopes = (*_log_ratios(*primals), (hits / jnp.where(hits > 0, odds, 1.0) - misses) / (1 + odds))
    return value, _tangent(value, slopes, tangents)


def log_binomial(hits: Any, misses: Any, odds: Any) -> Array:
    hits, misses, odds = _floats(hits, misses, odds)
    peak = jnp.log(_root_factorial(hits + misses) / _root_factorial(misses) / _root_factorial(hits))
    return jnp.where((hits < 0) | (misses < 0), -jnp.inf, peak) + _fall(hits, misses, odds)


@jax.custom_jvp
def _peak(hits: Array, misses: Array) -> Array:
    trials = hits + misses
    rest = jnp.sqrt(misses / trials) * jnp.exp(-stirling_remainder(misses)) / _root_factorial(hits)
    return jnp.where(hits < 0, -jnp.inf, jnp.log(rest) + stirling_remainder(trials))


@partial(_peak.defjvp, symbolic_zeros=True)
def _peak_jvp(primals: tuple[Array, Array], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (hits, misses), value = primals, _peak(*primals)
    shared, some = stirling_slope(hits + misses) - 0.5 / (hits + misses), jnp.where(hits > 0, hits, 1.0)
    slopes = shared - stirling_slope(some) - 0.5 / some, shared - stirling_slope(misses) + 0.5 / misses
    return value, _tangent(value, slopes, tangents)


def negative_binomial_peak(hits: Any, misses: Any) -> Array:
    """`log_negative_binomial` at the odds ``hits / misses``."""
    return _peak(*_floats(hits, misses))


def log_negative_binomial(hits: Any, misses: Any, odds: Any) -> Array:
    """Of so many hits before the last of the misses."""
    return negative_binomial_peak(hits, misses) + _fall(*_floats(hits, misses, odds))


def at_logits(log_prob: Any, hits: Any, misses: Any, logits: Any) -> Array:
    """One of those two, at the logs of the odds."""
    near = jnp.clip(jnp.asarray(logits, float), -_STRAIGHT, _STRAIGHT)
    slope = jnp.where(logits < 0, hits, -jnp.asarray(misses, float))
    return log_prob(hits, misses, jnp.exp(near)) + slope * jnp.where(slope == 0, 0.0, logits - near)


def log_multinomial(counts: Any, total: Any, probs: Any) -> Array:
    """Independent Poisson counts, given their total."""
    return log_poisson(counts, jnp.expand_dims(total, -1) * probs).sum(-1) - log_poisson(total, total)


def log_multinomial_at_logits(counts: Any, total: Any, logits: Any) -> Array:
    logs = jax.nn.log_softmax(jnp.asarray(logits, float))
    near = jnp.maximum(logs, -_STRAIGHT)
    beyond = jnp.sum(counts * jnp.where(counts > 0, logs - near, 0.0), -1)
    return log_multinomial(counts, total, jnp.exp(near)) + beyond
