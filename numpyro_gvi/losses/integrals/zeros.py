"""Zero-inflated and hurdle distributions, from their base's integral."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid

from numpyro_gvi.losses.integrals.categories import raised
from numpyro_gvi.losses.integrals.dispatch import route_of
from numpyro_gvi.losses.integrals.route import Route, rule
from numpyro_gvi.losses.integrals.sampling import sampled_route
from numpyro_gvi.tracing.private import without_validation


def _gates(d: Any) -> tuple[Array, Array]:
    """The probabilities of the extra zero and of the base."""
    if isinstance(d, dist.ZeroInflatedLogits | dist.HurdleLogits):
        return jnp.exp(log_sigmoid(d.gate_logits)), jnp.exp(log_sigmoid(-d.gate_logits))
    return d.gate, 1 - d.gate


def _log_probability_of_zero(base: dist.Distribution) -> Array:
    zero = jnp.zeros((), int)
    return jnp.where(base.support(zero), without_validation(base).log_prob(zero), -jnp.inf)


def _nonzero_part(d: Any, base: Route, power: Any, rng_key: Array) -> Array:
    if base.log_nonzero_part is not None:
        return jnp.exp(base.log_nonzero_part(power))
    at_zero = raised(jnp.exp(_log_probability_of_zero(d.base_dist)), power)
    return jnp.maximum(jnp.exp(base.log_integral(power, rng_key)) - at_zero, 0.0)


@rule(dist.ZeroInflatedProbs, dist.ZeroInflatedLogits)
def _zero_inflated(d: Any) -> Route:
    base = route_of(d.base_dist)

    def log_integral(power: Any, rng_key: Array) -> Array:
        gate, rest = _gates(d)
        at_zero = gate + rest * jnp.exp(_log_probability_of_zero(d.base_dist))
        return jnp.log(raised(at_zero, power) + raised(rest, power) * _nonzero_part(d, base, power, rng_key))

    return sampled_route(d) if base.is_sampled else Route(base.name, log_integral)


@rule(dist.HurdleProbs)
def _hurdle(d: Any) -> Route:
    base = route_of(d.base_dist)

    def log_integral(power: Any, rng_key: Array) -> Array:
        gate, rest = _gates(d)
        if d.base_dist.support.is_discrete:
            # At power 0 the nonzero part is the mass that the hurdle renormalises.
            mass = _nonzero_part(d, base, jnp.zeros_like(power), rng_key)
            log_base = jnp.log(_nonzero_part(d, base, power, rng_key)) - (1 + power) * jnp.log(mass)
        else:
            log_base = base.log_integral(power, rng_key)
        diverges = jnp.isposinf(log_base)
        total = raised(gate, power) + raised(rest, power) * jnp.exp(jnp.where(diverges, 0.0, log_base))
        return jnp.where(diverges, jnp.inf, jnp.log(total))

    return sampled_route(d) if base.is_sampled else Route(base.name, log_integral)
