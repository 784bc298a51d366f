"""Routes for any scalar distribution, from its ``log_prob`` and its support."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.losses.integrals.axis import Axis
from numpyro_gvi.losses.integrals.knots import knots_of, splits_for
from numpyro_gvi.losses.integrals.lattice import all_terms, both_edges, edge_terms, is_short
from numpyro_gvi.losses.integrals.quadrature import Integrand, log_checked_integral
from numpyro_gvi.losses.integrals.route import FINITE_SUM, QUADRATURE, STABLE_SUM, Route
from numpyro_gvi.tracing.precise import precise
from numpyro_gvi.tracing.private import without_validation
from numpyro_gvi.tracing.wrappers import bounds_of, innermost, typical_value

# Up to this many outcomes, adding them all is the safest way, as it assumes no smoothness.
_LONGEST_LIST = 1024
# Where the integral takes over from the exact terms, counted from an end of the support.
_HANDOVER = 31.5


def scalar_route(d: dist.Distribution) -> Route | None:
    """A sum or a quadrature, or None if the support is not an interval of integers or reals."""
    bounds = None if d.event_shape else bounds_of(d.support)
    if bounds is None:
        return None
    low, high = bounds
    if not d.support.is_discrete:
        return Route(QUADRATURE, lambda power, _: log_checked_integral(integrand_of(d, d.batch_shape), power))
    if low is None:
        return None
    if high is not None and not is_traced(bounds) and is_short(high - low, _LONGEST_LIST):
        return Route(FINITE_SUM, lambda power, _: _log_finite_sum(d, low, high, power))
    return Route(STABLE_SUM, lambda power, _: log_checked_integral(_count_integrand(d, low, high), power))


def integrand_of(d: dist.Distribution, batch: tuple[int, ...]) -> Integrand:
    """The quadrature of a continuous scalar distribution, for each element of ``batch``."""
    d = precise(without_validation(d))
    axis = Axis.between(*bounds_of(d.support) or (None, None))
    return Integrand(_log_density_of(d), axis, knots_of(d, batch), splits_for(d))


def _log_finite_sum(d: dist.Distribution, low: Any, high: Any, power: Any) -> Array:
    steps, weights = all_terms(high - low, len(d.batch_shape))
    log_pmf = _log_density_of(without_validation(d))((low + steps).astype(int))
    possible = log_pmf != -jnp.inf
    return logsumexp((1 + power) * jnp.where(possible, log_pmf, 0.0), 0, weights & possible)


def _count_integrand(d: dist.Distribution, low: Any, high: Any) -> Integrand:
    """Far from the ends the sum becomes an integral, so ``log_prob`` is called between the integers."""
    d, batch_dim = without_validation(d), len(d.batch_shape)
    if high is None:
        axis, window = Axis.between(low, None), (low + _HANDOVER, jnp.inf)
        steps, weights = edge_terms(batch_dim, _HANDOVER)
    else:
        total = jnp.asarray(high - low, float)
        steps, weights, is_long = both_edges(total, batch_dim, _HANDOVER)
        margin = jnp.where(is_long, _HANDOVER, total / 2)
        axis, window = Axis.between(low - 0.5, high + 0.5), (low + margin, high - margin)
    knots = knots_of(d, d.batch_shape)
    return Integrand(_log_density_of(d), axis, knots, splits_for(d), None, window, (low + steps, weights))


def _log_density_of(d: dist.Distribution) -> Callable[[Array], Array]:
    bare = innermost(d)
    return partial(_log_mixture_density, bare) if type(bare) is dist.MixtureGeneral else bare.log_prob


def _log_mixture_density(d: Any, x: Array) -> Array:
    """NumPyro evaluates each component outside its support too, which gives NaN gradients."""
    columns = []
    for component in d.component_distributions:
        low, high = bounds_of(component.support) or (None, None)
        slack = 0.5 if component.support.is_discrete else 0.0
        inside = jnp.ones(x.shape, bool)
        if low is not None:
            inside &= x > low - slack
        if high is not None:
            inside &= x < high + slack
        safe = jnp.where(inside, x, typical_value(component).astype(x.dtype))
        columns.append(jnp.where(inside, _log_density_of(component)(safe), -jnp.inf))
    log_shares = jax.nn.log_softmax(d.mixing_distribution.logits)
    return jax.nn.logsumexp(jnp.stack(jnp.broadcast_arrays(*columns), -1) + log_shares, -1)
