"""One-dimensional integrals, for many coordinates side by side."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from numpyro_gvi.divergences.pair.coordinates import coordinate_log_prior
from numpyro_gvi.divergences.pair.view import Pair

#: From a point to one value for each of its coordinates.
Integrand = Callable[[Array], Array]

_NODES = 32
_NEGLIGIBLE = 20.0
# A wide grid ends at the sinh of this, in spreads.
_REACH = 12.0
# Below this log-density a point adds nothing in float32.
_DEAD = -60
# A grid's ends may hold this share of a convergent sum.
_DIED_OUT = 1e-4
# Hill's estimate of a tail needs some twenty of the largest draws.
_FEWEST_FOR_A_TAIL = 1000


class Bulk(NamedTuple):
    """Roughly where a density lies in each coordinate. It carries no gradient."""

    centre: Array
    spread: Array


def _bulk_of_draws(draws: Array) -> Bulk:
    low, centre, high = jnp.quantile(stop_gradient(draws), jnp.array([0.16, 0.5, 0.84]), axis=0)
    return Bulk(centre, (high - low) / 2)


def q_bulk(pair: Pair) -> Bulk:
    q = pair.q_gaussian()
    return _bulk_of_draws(pair.sample_q(32)) if q is None else stop_gradient(Bulk(q.loc, q.sd))


def prior_bulk(pair: Pair) -> Bulk:
    prior = pair.prior_gaussian()
    return (
        _bulk_of_draws(pair.sample_prior(32)) if prior is None else stop_gradient(Bulk(prior.loc, prior.sd))
    )


def log_integral(log_integrand: Integrand, low: Array, high: Array, kink: Array) -> Array:
    """``log ∫ exp(f)`` of each coordinate, for an f with one hump between ``low`` and ``high``.

    The window is narrowed to where f matters, and is then split at the kink into two Gauss-Legendre panels.
    """
    evaluate, even = jax.vmap(log_integrand), np.linspace(0, 1, _NODES)[:, None]
    nodes, node_weights = np.polynomial.legendre.leggauss(_NODES)

    def narrow(window: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        low, high = window
        points, cell = low + (high - low) * even, (high - low) / (_NODES - 1)
        values = stop_gradient(evaluate(points))
        values = jnp.where(jnp.isfinite(values), values, -jnp.inf)
        matters = values >= values.max(0) - _NEGLIGIBLE
        first, last = jnp.where(matters, points, high).min(0), jnp.where(matters, points, low).max(0)
        return (jnp.maximum(first - cell, low), jnp.minimum(last + cell, high)), None

    (low, high), _ = jax.lax.scan(narrow, stop_gradient((low, high)), length=4)
    split = jnp.where((low < kink) & (kink < high), kink, (low + high) / 2)
    starts, halves = jnp.stack([low, split])[:, None], jnp.stack([split - low, high - split])[:, None] / 2
    points = (starts + halves * (1 + nodes[:, None])).reshape(-1, len(low))
    weights = (halves * node_weights[:, None]).reshape(-1, len(low))
    return jax.nn.logsumexp(evaluate(points) + jnp.log(weights), 0)


def wide_grid(bulk: Bulk, count: int) -> tuple[Array, Array]:
    """Points and weights, of shape ``(count, size)``, that are dense in the bulk and reach far tails."""
    edges = np.linspace(-_REACH, _REACH, count + 1)[:, None]
    middles = (edges[1:] + edges[:-1]) / 2
    return bulk.centre + bulk.spread * np.sinh(middles), bulk.spread * np.cosh(middles) * (2 * _REACH / count)


def where_alive(log_density: Integrand, points: Array, bulk: Bulk) -> tuple[Array, Array]:
    """The points and the density there. Where it is 0 they are moved: an overflow poisons gradients."""
    height = stop_gradient(jax.vmap(log_density)(points)) + jnp.log(bulk.spread)
    alive = jnp.isfinite(height) & (height > _DEAD)
    points = jnp.where(alive, points, bulk.centre)
    return points, jnp.where(alive, jnp.exp(jax.vmap(log_density)(points)), 0.0)


def prior_grid(pair: Pair, count: int = 1024) -> tuple[Array, Array]:
    """A `wide_grid` over each coordinate of an elementwise prior, with the mass at each point."""
    bulk = prior_bulk(pair)
    points, weights = wide_grid(bulk, count)
    points, density = where_alive(partial(coordinate_log_prior, pair), points, bulk)
    return points, weights * density


def unless_divergent(terms: Array) -> Array:
    """The sums of a `wide_grid`'s terms; infinite where they have not died out at its ends."""
    total = terms.sum(0)
    ends = jnp.abs(terms[0]) + jnp.abs(terms[-1])
    return jnp.where(ends > _DIED_OUT * jnp.abs(terms).sum(0) + 1e-12, jnp.inf, total)


def mean_unless_heavy(terms: Array) -> Array:
    """The mean of many draws; infinite if Hill's estimate of their tail says that there is none."""
    if len(terms) < _FEWEST_FOR_A_TAIL:
        return terms.mean()
    largest = jnp.log(jax.lax.top_k(jnp.abs(stop_gradient(terms)) + 1.0, len(terms) // 50)[0])
    return jnp.where(jnp.mean(largest - largest[-1]) < 1.0, terms.mean(), jnp.inf)
