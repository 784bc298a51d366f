"""Stable sums for the negative binomial, Binomial and beta-binomial families."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient

from numpyro_gvi.losses.integrals.lattice import HANDOVER, all_terms, both_edges, edge_terms, is_short
from numpyro_gvi.losses.integrals.route import FINITE_SUM, STABLE_SUM, Route, rule
from numpyro_gvi.losses.integrals.special import leading, log_binomial, log_weighted_sum

_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(64)
# Odds are kept where their second derivatives fit float32. Beyond, all the mass is on one count.
_EXTREME_ODDS = 1e12
# Below this concentration nearly all the mass is at 0, and the gradient would overflow.
_SMALLEST_SIZE = 1e-6

#: The log-probabilities at the nodes, the first of which is 0, and the nodes' weights.
Terms = tuple[Array, Array]


def _summed(name: str, terms: Callable[[], Terms]) -> Route:
    def log_sum(power: Any, first: int) -> Array:
        log_pmf, weights = terms()
        # Dividing by the same nodes' total mass cancels their common error, and gives 1 at power 0.
        log_mass = log_weighted_sum(log_pmf, weights)
        return log_weighted_sum((1 + power) * log_pmf[first:], weights[first:]) - (1 + power) * log_mass

    return Route(name, lambda power, _: log_sum(power, 0), log_nonzero_part=lambda power: log_sum(power, 1))


def _gauss_legendre(low: Array, high: Array, batch_dim: int) -> tuple[Array, Array]:
    half = jnp.maximum(high - low, 0.0) / 2
    return low + half * leading(_ROOTS + 1, batch_dim), half * leading(_WEIGHTS, batch_dim)


def _stacked(*parts: Array) -> Array:
    batch = jnp.broadcast_shapes(*(part.shape[1:] for part in parts))
    return jnp.concatenate([jnp.broadcast_to(part, (len(part), *batch)) for part in parts])


def _bounded_odds(odds: Any) -> Array:
    return jnp.clip(odds, 1 / _EXTREME_ODDS, _EXTREME_ODDS)


@rule(dist.GammaPoisson, dist.NegativeBinomialLogits)
def _negative_binomial(d: Any) -> Route:
    def terms() -> Terms:
        # A larger concentration is a Poisson's to six digits. Lowering it keeps the mean, as bounding the
        # odds would not.
        size = jnp.minimum(d.concentration, 1e6 * (1 + stop_gradient(d.concentration / d.rate)))
        size, rate = jnp.maximum(size, _SMALLEST_SIZE), _bounded_odds(d.rate * (size / d.concentration))
        mean, variance = stop_gradient((size / rate, (1 + rate) / size))  # The variance is relative.
        low = jnp.maximum(np.log(HANDOVER), jnp.log(mean) - 6 * jnp.sqrt(variance) - 12 * variance)
        high = jnp.log(jnp.maximum(60.0, mean * (1 + 6 * jnp.sqrt(variance) + 18 * variance)))
        log_counts, steps = _gauss_legendre(low, high, len(d.batch_shape))
        edge, edge_weights = edge_terms(len(d.batch_shape))
        counts = _stacked(edge, jnp.exp(log_counts))
        log_pmf = log_binomial(size, counts, rate / (1 + rate), 1 / (1 + rate)) - jnp.log1p(counts / size)
        return log_pmf, _stacked(edge_weights, steps * jnp.exp(log_counts))

    return _summed(STABLE_SUM, terms)


def _trials(
    d: Any, log_pmf: Callable[[Array, Array], Array], odds_and_variance: Callable[[], tuple[Any, Any]]
) -> Route:
    """A count out of ``total_count``. The variance is that of the log-odds of the success probability."""
    batch_dim = len(d.batch_shape)

    def every_term() -> Terms:
        counts, weights = all_terms(d.total_count, batch_dim)
        return log_pmf(counts, d.total_count - counts), weights

    def edges_and_integral() -> Terms:
        total = stop_gradient(jnp.asarray(d.total_count, float))
        edges, edge_weights, is_long = both_edges(total, batch_dim)
        odds, variance = stop_gradient(odds_and_variance())
        variance = variance + (2 + odds + 1 / odds) / jnp.maximum(total, 1)
        reach = 6 * jnp.sqrt(variance) + 12 * variance
        limit = jnp.where(is_long, jnp.log(jnp.maximum(total / HANDOVER - 1, 1)), 0.0)
        low, high = (jnp.clip(jnp.log(odds) + side * reach, -limit, limit) for side in (-1, 1))
        logits, steps = _gauss_legendre(low, high, batch_dim)
        shares, rests = jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)
        log_terms = log_pmf(_stacked(edges, total * shares), _stacked(total - edges, total * rests))
        return log_terms, _stacked(edge_weights, steps * total * shares * rests)

    if is_short(d.total_count):
        return _summed(FINITE_SUM, every_term)
    return _summed(STABLE_SUM, edges_and_integral)


@rule(dist.BinomialProbs, dist.BinomialLogits)
def _binomial(d: Any) -> Route:
    def odds() -> Array:
        if isinstance(d, dist.BinomialLogits):
            return jnp.exp(jnp.clip(d.logits, -np.log(_EXTREME_ODDS), np.log(_EXTREME_ODDS)))
        return _bounded_odds(d.probs / jnp.maximum(1 - d.probs, 1 / _EXTREME_ODDS))

    def log_pmf(successes: Array, failures: Array) -> Array:
        ratio = odds()
        return log_binomial(successes, failures, 1 / (1 + 1 / ratio), 1 / (1 + ratio))

    return _trials(d, log_pmf, lambda: (odds(), 0.0))


@rule(dist.BetaBinomial)
def _beta_binomial(d: Any) -> Route:
    def log_pmf(successes: Array, failures: Array) -> Array:
        # Bayes' rule holds at any success probability. The posterior mean keeps every term small.
        prior = jnp.asarray(d.concentration1, float), jnp.asarray(d.concentration0, float)
        posterior = prior[0] + successes, prior[1] + failures
        p, q = stop_gradient([count / sum(posterior) for count in posterior])

        def log_beta(ones: Array, zeros: Array) -> Array:
            return log_binomial(ones, zeros, p, q) - jnp.log(1 / ones + 1 / zeros)

        return log_binomial(successes, failures, p, q) + log_beta(*prior) - log_beta(*posterior)

    ones, zeros = d.concentration1, d.concentration0
    return _trials(d, log_pmf, lambda: (ones / zeros, 1 / ones + 1 / zeros))
