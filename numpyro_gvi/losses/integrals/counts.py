"""Stable sums for the negative binomial and beta-binomial families."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp

from numpyro_gvi.foundation.numerics import log_rising, stirling_remainder, stirling_slope
from numpyro_gvi.losses.integrals.forward import by_slopes
from numpyro_gvi.losses.integrals.lattice import both_edges, edge_terms, is_short
from numpyro_gvi.losses.integrals.route import FINITE_SUM, STABLE_SUM, Route, rule
from numpyro_gvi.losses.integrals.special import (
    EXTREME_ODDS,
    LOG_2PI,
    leading,
)
from numpyro_gvi.losses.integrals.table import tabulated

_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(40)
# Where the integral takes over from the exact terms, counted from an end of the support.
_HANDOVER = 15.5
# Below this concentration nearly all the mass is at 0, and the gradient would overflow.
_SMALLEST_SIZE = 1e-6
# Above this, the law is a Poisson's to all digits.
_LARGEST_SIZE = 1e18
# Up to so many trials, adding every term costs less than the integral does.
_LONGEST_RECURRENCE = 512

#: The log-probabilities at the nodes, the first of which is 0, and the nodes' weights.
Terms = tuple[Array, Array]


def _log_sum(terms: Terms, power: Any, first: int) -> Array:
    """The sum from the count ``first``, which is 0 or 1."""
    log_pmf, weights = terms
    # Dividing by the same nodes' total mass cancels their common error, and gives 1 at power 0.
    log_mass = logsumexp(log_pmf, 0, weights)
    return logsumexp((1 + power) * log_pmf[first:], 0, weights[first:]) - (1 + power) * log_mass


def _gauss_legendre(low: Array, high: Array, batch_dim: int) -> tuple[Array, Array]:
    half = jnp.maximum(high - low, 0.0) / 2
    return low + half * leading(_ROOTS + 1, batch_dim), half * leading(_WEIGHTS, batch_dim)


def _stacked(*parts: Array) -> Array:
    batch = jnp.broadcast_shapes(*(part.shape[1:] for part in parts))
    return jnp.concatenate([jnp.broadcast_to(part, (len(part), *batch)) for part in parts])


def _log_pmf(counts: Array, size: Array, mean: Array) -> Array:
    """A negative binomial's at real counts, in a form where no large terms cancel. It has no slopes."""
    counts, size, mean = stop_gradient((counts, size, mean))
    count = jnp.where(counts > 0, counts, 1.0)
    less, gap = jnp.minimum(count, mean), jnp.abs(count - mean)
    large = size * jnp.log1p(gap / (size + less)) - count * jnp.log1p(
        gap / less * (size / (size + less + gap))
    )
    small = stirling_remainder(size + count) - stirling_remainder(count) - stirling_remainder(size)
    above_zero = jnp.sign(count - mean) * large - (jnp.log(count * (1 + count / size)) + LOG_2PI) / 2 + small
    return jnp.where(counts > 0, above_zero, -size * jnp.log1p(mean / size))


@jax.custom_jvp
def _gamma_slope(shape: Array, counts: Array, centre: Array) -> Array:
    """0, with the derivatives in ``shape`` of ``log Γ(shape + counts)``, less a part that is free of counts.

    The division by the mass cancels that part. Differentiating the log-probabilities would cost far more.
    """
    # JAX fails on a value that `vmap` finds constant, if its derivative is not.
    return jnp.where(shape + counts + centre > 0, 0.0, 0.0).astype(shape.dtype)


@_gamma_slope.defjvp
def _gamma_slope_jvp(inputs: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    shape, counts, centre = inputs
    near = jnp.abs(counts - centre) < (shape + centre) / 2
    ratio = jnp.where(near, counts - centre, 0.0) / (shape + centre)
    log_ratio = jnp.where(near, jnp.log1p(ratio), jnp.log((shape + counts) / (shape + centre)))
    digamma_less_log = stirling_slope(shape + counts) - 0.5 / (shape + counts)
    return _gamma_slope(*inputs), (log_ratio + digamma_less_log) * tangents[0]


def _negative_binomial_sum(first: int, power: Array, concentration: Array, rate: Array) -> Array:
    # A larger concentration is a Poisson's to six digits. Lowering it keeps the mean, as bounding the odds
    # would not.
    size = jnp.minimum(concentration, 1e6 * (1 + stop_gradient(concentration / rate)))
    size, rate = jnp.maximum(size, _SMALLEST_SIZE), rate * (size / concentration)
    rate = jnp.clip(rate, 1 / EXTREME_ODDS, EXTREME_ODDS)
    mean, variance = stop_gradient((size / rate, (1 + rate) / size))  # The variance is relative.
    low = jnp.maximum(np.log(_HANDOVER), jnp.log(mean) - 6 * jnp.sqrt(variance) - 12 * variance)
    high = jnp.log(jnp.maximum(60.0, mean * (1 + 6 * jnp.sqrt(variance) + 18 * variance)))
    log_counts, steps = _gauss_legendre(low, high, mean.ndim)
    edge, edge_weights = edge_terms(mean.ndim, _HANDOVER)
    counts = _stacked(edge, jnp.exp(log_counts))
    log_pmf, log_step = _log_pmf(counts, size, mean), jnp.log1p(rate)
    log_pmf += _gamma_slope(size, counts, mean) - (counts - mean) * (log_step - stop_gradient(log_step))
    return _log_sum((log_pmf, _stacked(edge_weights, steps * jnp.exp(log_counts))), power, first)


_WHOLE, _NONZERO = (tabulated(partial(_negative_binomial_sum, first)) for first in (0, 1))


@rule(dist.GammaPoisson, dist.NegativeBinomialLogits)
def _negative_binomial(d: Any) -> Route:
    def parameters() -> tuple[Array, Array]:
        # The table bounds the rate alone, which would change the mean.
        share = jnp.where(
            d.concentration > _LARGEST_SIZE, _LARGEST_SIZE / stop_gradient(d.concentration), 1.0
        )
        return d.concentration * share, d.rate * share

    return Route(
        STABLE_SUM,
        lambda power, _: _WHOLE(power, *parameters()),
        log_nonzero_part=lambda power: _NONZERO(power, *parameters()),
    )


def _by_recurrence(first: int, power: Array, total: Array, ones: Array, zeros: Array) -> Array:
    """A beta-binomial's sum, each term from the last."""

    def add(count: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        log_term, mass, summed = carry
        counted, left = jnp.where(count <= total, log_term, -jnp.inf), jnp.maximum(total - count, 1)
        summed += jnp.exp(jnp.where((count >= first) & (count <= total), (1 + power) * log_term, -jnp.inf))
        ratio = (ones + count) / (zeros + (left - 1)) * (left / (count + 1))
        return log_term + jnp.log(ratio), mass + jnp.exp(counted), summed

    # The first term only keeps the others in range, as the division by the mass cancels it.
    start = stop_gradient(log_rising(zeros, total) - log_rising(ones + zeros, total))
    blank = jnp.zeros_like(start)
    _, mass, summed = jax.lax.fori_loop(0, total.max().astype(int) + 1, add, (start, blank, blank))
    return jnp.log(summed) - (1 + power) * jnp.log(mass)


def _by_edges(first: int, power: Array, total: Array, *shapes: Array) -> Array:
    """A beta-binomial's sum, as the terms next to each end and an integral over the log-odds between them."""
    ones, zeros = stop_gradient(shapes)
    edges, edge_weights, is_long = both_edges(total, total.ndim, _HANDOVER)
    odds = ones / zeros
    variance = 1 / ones + 1 / zeros + (2 + odds + 1 / odds) / jnp.maximum(total, 1)
    reach = 6 * jnp.sqrt(variance) + 12 * variance
    limit = jnp.where(is_long, jnp.log(jnp.maximum(total / _HANDOVER - 1, 1)), 0.0)
    low, high = (jnp.clip(jnp.log(odds) + side * reach, -limit, limit) for side in (-1, 1))
    logits, steps = _gauss_legendre(low, high, total.ndim)
    shares, rests = jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)
    # Successes and failures are two negative binomials, given their total.
    counts = jnp.stack([_stacked(edges, total * shares), _stacked(total - edges, total * rests)])
    sizes = jnp.stack(jnp.broadcast_arrays(*shapes, total)[:2])[:, None]
    means = stop_gradient(sizes * (jnp.maximum(total, 1) / sizes.sum(0)))
    log_pmf = jnp.add(*_log_pmf(counts, sizes, means) + _gamma_slope(sizes, counts, means))
    return _log_sum((log_pmf, _stacked(edge_weights, steps * total * shares * rests)), power, first)


_RECURRENCES = [by_slopes(partial(_by_recurrence, first)) for first in (0, 1)]


@rule(dist.BetaBinomial)
def _beta_binomial(d: Any) -> Route:
    is_finite = is_short(d.total_count, _LONGEST_RECURRENCE)

    def log_sum(power: Any, first: int) -> Array:
        total = stop_gradient(jnp.asarray(d.total_count, float))
        total = total.reshape((1,) * (len(d.batch_shape) - total.ndim) + total.shape)
        inputs = (
            jnp.asarray(power, float),
            total,
            *(jnp.asarray(own, float) for own in (d.concentration1, d.concentration0)),
        )
        if is_finite:
            return _RECURRENCES[first](*inputs)
        return jax.lax.cond(
            total.max() <= _LONGEST_RECURRENCE, _RECURRENCES[first], partial(_by_edges, first), *inputs
        )

    name = FINITE_SUM if is_finite else STABLE_SUM
    return Route(name, lambda power, _: log_sum(power, 0), log_nonzero_part=partial(log_sum, first=1))
