"""An unbiased estimate of ``I = E[p^b]``, for distributions with no sum or quadrature."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient

from numpyro_gvi.losses.integrals.knots import has_sampler
from numpyro_gvi.losses.integrals.route import NoRouteError, Route
from numpyro_gvi.tracing.private import without_validation
from numpyro_gvi.tracing.wrappers import innermost

DRAWS = 32
SAMPLING = f"sampling ({DRAWS} draws)"


def sampled_route(d: dist.Distribution, log_jacobian: Callable[[Array], Array] | None = None) -> Route:
    """Estimate the integral of ``d``, or of its image under a map with this log-Jacobian."""
    bare = innermost(d)
    if not has_sampler(bare):
        raise NoRouteError(
            "Its support allows no sum or quadrature, and it has no sample method. Give it one, "
            "or add a closed form with register_power_integral."
        )
    is_pathwise = not bare.support.is_discrete and _may_move(bare.support)
    if is_pathwise and not bare.has_rsample:
        raise NoRouteError(
            "Its support has parameters and its draws are not differentiable, so sampling would give "
            "a wrong gradient. Add a closed form with register_power_integral."
        )

    def log_integral(power: Any, rng_key: Array) -> Array:
        unchecked = without_validation(d)
        draws = _draw(unchecked, rng_key)
        log_density = unchecked.log_prob(draws if is_pathwise else stop_gradient(draws))
        log_raised = power * log_density
        if log_jacobian is not None:
            log_raised -= power * log_jacobian(draws if is_pathwise else stop_gradient(draws))
        top = stop_gradient(log_raised.max(0))
        terms = jnp.exp(log_raised - top)
        if not is_pathwise:
            # The ratio is 1, and its derivatives of every order are the score function's.
            ratio = jnp.exp(log_density - stop_gradient(log_density))
            others = stop_gradient(terms.sum(0) - terms) / (DRAWS - 1)
            terms = terms * ratio - (1 + power) * others * (ratio - 1)
        return top + jnp.log(terms.sum(0)) - math.log(DRAWS)

    return Route(SAMPLING, log_integral, is_sampled=True)


def _may_move(support: Any) -> bool:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    ends = (getattr(support, name, 0.0) for name in ("lower_bound", "upper_bound"))
    return not all(isinstance(end, int | float) for end in ends)


def _draw(d: dist.Distribution, rng_key: Array) -> Array:
    bare, shape = innermost(d), d.shape((DRAWS,))
    # NumPyro's multinomial sampler needs a concrete total, and its cost grows with the total.
    if type(bare) is dist.DirichletMultinomial:
        rng_key, shares_key = jax.random.split(rng_key)
        shares = jax.random.dirichlet(shares_key, stop_gradient(bare.concentration), shape[:-1])
    elif type(bare) in (dist.MultinomialLogits, dist.MultinomialProbs):
        shares = jnp.broadcast_to(stop_gradient(bare.probs), shape)
    else:
        return d.sample(rng_key, (DRAWS,))
    return jax.random.multinomial(rng_key, jnp.broadcast_to(bare.total_count, shape[:-1]), shares)
