"""Robust losses for rows that hold a time and a flag that says whether it was censored.

The power integral needs the limit at which each row would have been censored. A censored row shows its
own, and `imputed_limits` gives one to any other. If censoring is independent, the rows are then as if all
limits had been recorded, so the loss is consistent.
"""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_gvi.errors import GVIError
from numpyro_gvi.losses.integrals.censored import Censored, censored_route
from numpyro_gvi.losses.integrals.general import integrand_of
from numpyro_gvi.losses.integrals.quadrature import log_integral_and_mass
from numpyro_gvi.losses.integrals.route import CLOSED_FORM, rule
from numpyro_gvi.losses.integrals.truncated import log_window_integral_and_mass
from numpyro_gvi.losses.integrals.weibull_window import as_weibull, log_window_integral
from numpyro_gvi.tracing.limits import SIDES, imputed_limits
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.wrappers import base_of, innermost


def _is_time(distribution: dist.Distribution) -> bool:
    return distribution.support is constraints.positive or distribution.support is constraints.nonnegative


class _FreeOfUnits(Censored):
    """Its density is that of a time's log, or of other data over their ``spread``.

    A density is added to probabilities in the loss. In days, the events would count for nothing.
    """

    pytree_data_fields = ("spread",)

    def __init__(self, base_dist: dist.Distribution, spread: Array, **limit: Array) -> None:
        super().__init__(base_dist, **limit)
        self.spread = spread

    def log_step(self, value: Array) -> Array:
        """What the change of variable adds to the log-density."""
        is_between = (value > self.low) & (value < self.high)
        return jnp.log(jnp.where(is_between, value if _is_time(self) else self.spread, 1.0))

    def log_prob(self, value: Any) -> Array:
        return super().log_prob(value) + self.log_step(value)

    def _closed_weibull(self) -> tuple[Any, Any] | None:
        return as_weibull(self.base_dist)

    def route_name(self) -> str:
        return CLOSED_FORM if type(self.base_dist) is dist.LogNormal else super().route_name()

    def log_between(self, power: Any) -> Array:
        base, (low, high) = self.base_dist, self._limits()
        if weibull := self._closed_weibull():
            return log_window_integral(*weibull, low, high, power, in_logs=True)
        if type(base) is dist.LogNormal:
            low = -math.inf if low is None else jnp.log(jnp.maximum(low, 0.0))
            high = math.inf if high is None else jnp.log(high)
            return log_window_integral_and_mass(base.base_dist, low, high, self.batch_shape, power)[0]
        if not _is_time(self):
            return super().log_between(power) + power * jnp.log(self.spread)
        window = jnp.asarray(self.low, float), jnp.asarray(self.high, float)
        in_logs = integrand_of(base, self.batch_shape)._replace(
            window=window, log_jacobian=lambda x: -jnp.log(x)
        )
        return log_integral_and_mass(in_logs, power)[0]


rule(_FreeOfUnits)(censored_route)


def is_flagged(observation: Observation) -> bool:
    return type(innermost(observation.distribution)) in SIDES and not observation.distribution.event_shape


def with_limits(observation: Observation, free_of_units: bool) -> tuple[Observation, Any]:
    """A site with flags as one with limits, and what that adds to each log-density.

    If ``free_of_units``, times with known limits change their variable too. Other sites stay as they are.
    """
    bare = innermost(observation.distribution)
    if (
        free_of_units
        and type(bare) is Censored
        and _is_time(bare)
        and not observation.distribution.event_shape
    ):
        law = _FreeOfUnits(bare.base_dist, jnp.ones(()), low=bare.low, high=bare.high)
        return replace(observation, distribution=law.expand(observation.shape)), law.log_step(
            observation.value
        )
    if not is_flagged(observation):
        return observation, 0.0
    times, (low, high, spread) = observation.value.astype(float), imputed_limits(observation)
    try:
        law = _FreeOfUnits(base_of(bare), spread, low=low, high=high)
    except GVIError:
        raise GVIError(
            f"Site {observation.name!r} censors a {type(innermost(bare.base_dist)).__name__}, but a robust "
            "loss needs a continuous scalar distribution with a cdf there. Give the site LogLoss."
        ) from None
    return replace(observation, distribution=law, value=times), law.log_step(times)
