"""The Binomial sum: its first terms where the variance is small, and Laplace's series where it is large."""

from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.losses.integrals.lattice import is_short
from numpyro_gvi.losses.integrals.polynomial import polynomial
from numpyro_gvi.losses.integrals.route import FINITE_SUM, STABLE_SUM, Route, rule
from numpyro_gvi.losses.integrals.special import EXTREME_ODDS, LOG_2PI, leading

# At this variance both the 40 terms and the series are good to a few parts in a million.
_SWITCH, _TERMS = 10.0, 40
# The terms are summed in runs that begin at these counts. None rises by more than twice the offset, in logs,
# so a run stays in float32's range up to a power of 20.
_RUNS, _OFFSET = (1, 4, 9), 3.4
# With c = 1 + power, the series is 1 + (c² - 1) Σ_j (c variance)^-j Σ_i (pq)^i P_ji(c). Each P is a divisor
# and the coefficients of 1, c, c² and so on. P_11 is no polynomial, and is added apart.
_SERIES = {
    (1, 0): (24, [1]),
    (2, 0): (1152, [23, 0, 1]),
    (2, 1): (-288, [13, 6, 5]),
    (2, 2): (288, [-1, -12, 25]),
    (3, 0): (414720, [11237, 0, -298, 0, 5]),
    (3, 1): (-69120, [7171, 2070, 436, 90, 25]),
    (3, 2): (6912, [313, 468, 238, 108, 25]),
    (3, 3): (-51840, [139, -270, -1556, 1350, 625]),
    (4, 0): (39813120, [2482411, 0, -241041, 0, -1887, 0, 5]),
    (4, 1): (-4976640, [1662593, 337110, -81129, -8940, -2097, 150, 25]),
    (4, 2): (1658880, [665971, 430260, 96951, 17880, 4185, 1140, 125]),
    (4, 3): (-1244160, [56201, 140850, 128775, 60660, 21759, 5850, 625]),
    (4, 4): (2488320, [571, 16680, -12849, -54960, 16065, 21000, 3125]),
}
_DEGREES = 7
_COEFFICIENTS = np.array([np.pad(own, (0, _DEGREES - len(own))) / by for by, own in _SERIES.values()])


@rule(dist.BinomialProbs, dist.BinomialLogits)
def _binomial(d: Any) -> Route:
    is_finite = is_short(d.total_count, _TERMS - 1)
    terms = int(np.max(d.total_count)) + 1 if is_finite else _TERMS

    def log_sum(power: Any, nonzero: bool) -> Array:
        if isinstance(d, dist.BinomialLogits):
            logits = d.logits
        else:
            logits = jnp.log(
                jnp.maximum(d.probs, 1 / EXTREME_ODDS) / jnp.maximum(1 - d.probs, 1 / EXTREME_ODDS)
            )
        logits = jnp.clip(jnp.asarray(logits, float), -np.log(EXTREME_ODDS), np.log(EXTREME_ODDS))
        total = jax.lax.stop_gradient(jnp.asarray(d.total_count, float))
        return _log_sum(terms, nonzero, jnp.asarray(power, float), total, logits)

    name = FINITE_SUM if is_finite else STABLE_SUM
    return Route(
        name, lambda power, _: log_sum(power, False), log_nonzero_part=partial(log_sum, nonzero=True)
    )


def _first_terms(
    terms: int, c: Array, total: Array, log_odds: Array, log_first: Array, with_zero: Any
) -> Array:
    """The sum of ``(exp(log_first) C(total, k) odds^k)^c``, as polynomials whose coefficients draws share."""
    trials, counts = jnp.maximum(total, 1), leading(np.arange(terms), total.ndim)
    # The odds at which the series takes over. Beyond them this sum is not read.
    log_most = jnp.log(jnp.minimum(4 * _SWITCH / trials, 1)) - 2 * jnp.log1p(
        jnp.sqrt(jnp.maximum(1 - 4 * _SWITCH / trials, 0))
    )
    log_x = jnp.where(log_odds > log_most, 0.0, log_odds - log_most)
    rises = jnp.log(jnp.maximum(total - counts, 1) / (counts + 1)) + log_most
    log_ways = jnp.tensordot(np.tri(terms, k=-1, dtype=rises.dtype), rises, 1, precision="highest")
    x, summed = jnp.exp(c * log_x), jnp.exp(c * jnp.where(with_zero, log_first, 0.0)) * with_zero
    for first, end in pairwise(edge for edge in (*_RUNS, terms) if edge <= terms):
        if first < end:
            within = jnp.exp(c * (log_ways[first:end] - log_ways[first] - _OFFSET))
            log_head = jnp.where(first <= total, log_first + log_ways[first] + first * log_x + _OFFSET, 0.0)
            summed += jnp.exp(c * log_head) * polynomial(
                jnp.where(counts[first:end] <= total, within, 0.0), x
            )
    return summed


@partial(jax.jit, static_argnums=(0, 1))
def _log_sum(terms: int, nonzero: bool, power: Array, total: Array, logits: Array) -> Array:
    # The rarer outcome is counted. Unlike abs, `where` keeps the curvature at 0.
    c, flipped = 1 + power, logits > 0
    log_odds = jnp.where(flipped, -logits, logits)
    odds = jnp.exp(log_odds)
    log_none = -total * jnp.log1p(odds)
    # Without its term at 0, the sum is as small as the term at 1.
    log_size = (
        jnp.where(flipped, 0, jnp.minimum(jnp.log(jnp.maximum(total, 1)) + log_odds, 0)) if nonzero else 0.0
    )
    summed = _first_terms(terms, c, total, log_odds, log_none - log_size, flipped | (not nonzero))
    if nonzero:
        summed -= jnp.where(flipped & (total < terms), jnp.exp(c * (log_none + total * log_odds)), 0.0)
    if terms < _TERMS:
        return jnp.log(summed) + c * log_size
    product = odds / (1 + odds) ** 2
    is_small = total * product < _SWITCH
    variance = jnp.where(is_small, _SWITCH, total * product)
    log_normal = -(power * (LOG_2PI + jnp.log(variance)) + jnp.log1p(power)) / 2
    series = _series(c, 1 / (c * variance), product)
    if nonzero:
        series -= jnp.where(flipped | is_small, 0.0, jnp.exp(c * log_none - log_normal))
    return jnp.log(jnp.where(is_small, summed, series)) + jnp.where(is_small, c * log_size, log_normal)


def _series(c: Array, small: Array, product: Array) -> Array:
    """The ratio to the Normal's integral. At ``product = 0`` it is the Poisson's."""
    values = (c * c - 1) * jnp.sum(_COEFFICIENTS.astype(c.dtype) * c ** np.arange(_DEGREES, dtype=c.dtype), 1)
    known = dict(zip(_SERIES, values, strict=True)) | {(1, 1): -(c - 1) * (5 * c - 1) / 12}
    series = jnp.zeros(())
    for order in range(max(known)[0], 0, -1):
        inner = known[order, order]
        for degree in range(order - 1, -1, -1):
            inner = known[order, degree] + product * inner
        series = small * (inner + series)
    return 1 + series
