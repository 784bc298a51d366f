"""The Multinomial sum: over every split of a few trials, or else at a cost that is the same for any total.

The counts are independent Poissons, given their total. So the sum is the product of the Poissons' sums, times
the chance of that total when each is drawn in proportion to ``p^c``. Fourier's inversion gives that chance.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient
from scipy.special import gammaln

from numpyro_gvi.foundation.numerics import stirling_remainder
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.losses.integrals.categories import log_sum_of_logits
from numpyro_gvi.losses.integrals.poisson import SWITCH, log_poisson_sum, series_coefficients
from numpyro_gvi.losses.integrals.polynomial import polynomial
from numpyro_gvi.losses.integrals.route import FINITE_SUM, STABLE_SUM, Route, rule
from numpyro_gvi.losses.integrals.special import EXTREME_ODDS, LOG_2PI

# This many terms still cost less than the inversion.
_MOST_SPLITS = 1025
_COUNTS = np.arange(32)
# So many angles cannot tell the total from one that is a period away. That is so many of its sds, or more.
_ANGLES, _PERIOD = 10, 6.5
_CENTRING_STEPS = 6
_TAYLOR = [(-1) ** order / math.factorial(2 * order) for order in range(11)]
# Rows times categories. Each takes some hundreds of floats at every draw, which should stay in the cache.
_BLOCK = 512


@rule(dist.MultinomialLogits, dist.MultinomialProbs)
def _multinomial(d: Any) -> Route:
    if not is_traced(d.total_count) and np.unique(d.total_count).size == 1:
        trials, (size,) = int(np.max(d.total_count)), d.event_shape
        if math.comb(trials + size - 1, trials) <= _MOST_SPLITS:
            return Route(FINITE_SUM, lambda power, _: _by_splits(power, trials, _log_shares(d)))

    def log_integral(power: Any, _: Array) -> Array:
        total, shares = stop_gradient(jnp.asarray(d.total_count, float)), jax.nn.softmax(_log_shares(d))
        return jnp.where(total > 0, _in_blocks(power, jnp.maximum(total, 1)[..., None], shares), 0.0)

    return Route(STABLE_SUM, log_integral)


def _log_shares(d: Any) -> Array:
    """The floors keep a category with no chance from giving 0 * inf."""
    if isinstance(d, dist.MultinomialLogits):
        return jnp.maximum(jax.nn.log_softmax(jnp.asarray(d.logits, float)), -np.log(EXTREME_ODDS))
    return jnp.log(jnp.maximum(d.probs, 1 / EXTREME_ODDS))


def _by_splits(power: Any, trials: int, log_shares: Array) -> Array:
    size = log_shares.shape[-1]
    choices = itertools.combinations_with_replacement(range(size), trials)
    splits = np.array([np.bincount(np.array(choice, int), minlength=size) for choice in choices])
    log_ways = gammaln(trials + 1) - gammaln(splits + 1).sum(-1)
    log_pmf = log_ways + jnp.matmul(log_shares, splits.T.astype(float), precision="highest")
    # Normalising again removes the rounding that the terms share.
    return log_sum_of_logits(log_pmf, power)


def _in_blocks(power: Array, total: Array, shares: Array) -> Array:
    parts = total, _centring(*stop_gradient((power, total, total * shares))), shares
    batch = parts[1].shape[:-1]
    rows, per_block = math.prod(batch), max(_BLOCK // shares.shape[-1], 1)
    if rows <= 2 * per_block:
        return _by_inversion(power, *parts)

    def blocked(part: Array) -> Array:
        flat = jnp.broadcast_to(part, (*batch, part.shape[-1])).reshape(rows, -1)
        filled = jnp.concatenate([flat, flat[: -rows % per_block]])
        return filled.reshape(-1, per_block, part.shape[-1])

    of_block = jax.checkpoint(lambda block: _by_inversion(power, *block), prevent_cse=False)
    return jax.lax.map(of_block, [*map(blocked, parts)]).ravel()[:rows].reshape(batch)


def _centring(power: Array, total: Array, means: Array) -> Array:
    """The log of a factor on the rates that makes the total a likely one. Any factor gives the same sum."""

    def step(_: Array, log_factor: Array) -> Array:
        rates = means * jnp.exp(log_factor)
        slopes = jax.jvp(lambda own: log_poisson_sum(own, power, 0), (rates,), (rates,))[1]
        expected = jnp.sum(rates + slopes / (1 + power), -1, keepdims=True)
        # The log of that rises with a slope between 1 and 1 + power.
        return log_factor - jnp.log(expected / total) / (1 + power / 2)

    return jax.lax.fori_loop(0, _CENTRING_STEPS, step, jnp.zeros_like(means[..., :1]))


def _cosine(angles: Array) -> Array:
    """XLA's own would take half of the sum's time, as on a CPU it goes one number at a time."""
    near = angles - 2 * np.pi * jnp.round(angles / (2 * np.pi))
    return polynomial(jnp.asarray(_TAYLOR), near * near)


@jax.jit
def _by_inversion(power: Array, total: Array, log_factor: Array, shares: Array) -> Array:
    c = 1 + power
    rates, surplus = total * jnp.exp(log_factor) * shares, total * jnp.expm1(log_factor)
    period = jnp.maximum(2 * _ANGLES, _PERIOD * jnp.sqrt(total))
    angles = 2 * np.pi * (np.arange(_ANGLES) + 0.5) / period
    is_small = rates < SWITCH
    small, large = jnp.where(is_small, rates, 1.0)[..., None], jnp.where(is_small, SWITCH, rates)

    # A count's characteristic function is a sum of waves: its first terms, or the series at a complex rate.
    terms = jnp.exp(c * (_COUNTS * jnp.log(small) - small - gammaln(_COUNTS + 1)))
    sizes = stop_gradient(jnp.where(is_small, terms.sum(-1), 1.0))
    series = jnp.stack(
        [own * (1 / (c * large)) ** order for order, own in enumerate(series_coefficients(c))], -1
    )
    amplitudes = jnp.concatenate([terms * (is_small / sizes)[..., None], series * ~is_small[..., None]], -1)
    multiples = jnp.append(1.0 * _COUNTS, -np.arange(series.shape[-1]) / c)[:, None]
    waves = _cosine(multiples * jnp.tile(angles, 2)[..., None, :] - np.repeat([0, np.pi / 2], _ANGLES))
    factors = jax.lax.complex(*jnp.split(jnp.matmul(amplitudes, waves, precision="highest"), 2, -1))
    log_sizes = jnp.where(is_small, jnp.log(sizes), -(power * (LOG_2PI + jnp.log(large)) + jnp.log(c)) / 2)

    # The series' leading factors are multiplied by hand, as their phases nearly cancel the total's.
    of_small, of_large, how_many = (
        jnp.sum(own, -1, keepdims=True) for own in (is_small * rates, ~is_small * rates, 1.0 - is_small)
    )
    phase = of_large * (c * jnp.sin(angles / c) - angles)
    phase += angles * (surplus - of_small - how_many * power / (2 * c))
    leading = jnp.exp(jax.lax.complex(-2 * c * of_large * jnp.sin(angles / (2 * c)) ** 2, phase))
    chance = jnp.sum(2 / period * jnp.real(leading * jnp.prod(factors, -2)), -1)
    log_poisson = total * log_factor - surplus - (LOG_2PI + jnp.log(total)) / 2 - stirling_remainder(total)
    return log_sizes.sum(-1) + jnp.log(chance) - c * log_poisson[..., 0]
