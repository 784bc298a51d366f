"""A site as the β- and γ-losses score it: with limits in place of censoring flags, and free of units.

The power integral needs the limit at which each row would have been censored. A censored row shows its
own, and `imputed_limits` gives one to any other. If censoring is independent, the rows are then as if all
limits had been recorded, so the loss is consistent.

A density may be infinite at an edge, and beside an atom it is added to probabilities, so that in dollars it
would count for nothing. Both are mended by taking it on the scale of `integrals.unbounded`.
"""

import copy
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.losses.integrals.censored import Censored, censored_route
from numpyro_gvi.losses.integrals.route import Route, has_users_formula, rule
from numpyro_gvi.losses.integrals.special import LOG_2PI
from numpyro_gvi.losses.integrals.unbounded import HALF_LINE, Unbounded, fixed_ends, log_step, window_route
from numpyro_gvi.losses.sites import unexpanded
from numpyro_gvi.tracing.limits import SIDES, imputed_limits
from numpyro_gvi.tracing.model_run import sum_to
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.private import without_validation
from numpyro_gvi.tracing.wrappers import CENSORINGS, WRAPPERS, base_of, element_mask, innermost, typical_value


class _FreeOfUnits(Censored):
    """Its density is on the scale of the base's ends, or else of its limits.

    Imputed limits may lie next to a value, so flagged data with no ends are divided by their ``spread``.
    """

    pytree_data_fields = ("spread",)

    def __init__(self, base_dist: dist.Distribution, low: Any, high: Any, spread: Any = None) -> None:
        super().__init__(base_dist, low, high)
        self.spread = spread

    def _scale(self) -> tuple[Any, Any]:
        """Its ends, if any, and the log of a factor on the density."""
        if ends := fixed_ends(self.base_dist):
            return ends, 0.0
        if self.spread is not None:
            return None, jnp.log(self.spread)
        # With this factor, a Normal that is cut in half is about as high as its atom.
        return (self.low, self.high), LOG_2PI / 2

    def log_step(self, value: Array) -> Array:
        """What the change of variable adds to the log-density."""
        ends, log_factor = self._scale()
        step = log_factor + (log_step(value, ends) if ends else 0.0)
        return jnp.where((value > self.low) & (value < self.high), step, 0.0)

    def log_prob(self, value: Any) -> Array:
        return super().log_prob(value) + self.log_step(value)

    def _inner_route(self) -> Route:
        (ends, log_factor), window = self._scale(), (self.low, self.high)
        own = window_route(self.base_dist, ends, window, self.batch_shape) if ends else super()._inner_route()
        return Route(own.name, lambda power, key: own.log_integral(power, key) + power * log_factor)


rule(_FreeOfUnits)(censored_route)


def is_flagged(observation: Observation) -> bool:
    return type(innermost(observation.distribution)) in SIDES and not observation.distribution.event_shape


def with_limits(observation: Observation, free_of_units: bool) -> tuple[Observation, Any]:
    """The site as it is scored, and what that adds to each row's log-density.

    A site with flags becomes one with limits. Any other changes only if it is to be ``free_of_units``.
    """
    law, bare = observation.distribution, innermost(observation.distribution)
    if is_flagged(observation):
        times = observation.value.astype(float)
        try:
            limited = _FreeOfUnits(base_of(bare), *imputed_limits(observation))
        except GVIError:
            raise GVIError(
                f"Site {observation.name!r} censors a {type(innermost(bare.base_dist)).__name__}, but a "
                "robust loss needs a continuous scalar distribution with a cdf there. Give the site LogLoss."
            ) from None
        return replace(observation, distribution=limited, value=times), limited.log_step(times)
    if not free_of_units or (scored := _on_its_scale(bare)) is None:
        return observation, 0.0
    if isinstance(scored, dist.HurdleProbs):
        steps = jnp.where(observation.value == 0, 0.0, scored.base_dist.log_step(observation.value))
    else:
        steps = scored.log_step(observation.value)
    elements = observation.shape + law.event_shape[: law.event_dim - bare.event_dim]
    steps = jnp.broadcast_to(jnp.where(element_mask(law), steps, 0.0), elements)
    return replace(observation, distribution=_wrapped_like(law, scored)), sum_to(
        steps, len(observation.shape)
    )


def _on_its_scale(law: Any) -> Any:
    """None if the law's own scale is the one."""
    if law.support is None or law.support.is_discrete or has_users_formula(type(law)):
        return None
    if type(law) is Censored:
        return _FreeOfUnits(law.base_dist, law.low, law.high)
    if type(law).log_prob is dist.HurdleProbs.log_prob:
        base, twin = innermost(base_of(law)), copy.copy(law)
        twin.base_dist = Unbounded(without_validation(base), fixed_ends(base) or HALF_LINE)
        return twin
    ends = None if isinstance(law, CENSORINGS) else fixed_ends(law)
    return ends and Unbounded(law, ends)


def _wrapped_like(law: Any, inner: dist.Distribution) -> dist.Distribution:
    if not isinstance(law, WRAPPERS):
        return inner
    twin = copy.copy(law)
    twin.base_dist = _wrapped_like(law.base_dist, inner)
    return twin


def hurdle_parts(scored: Observation) -> tuple[Observation, Observation] | None:
    """Whether each row of a hurdle is 0, and its amount, with a stand-in for a 0. None for another site."""
    law: Any = unexpanded(scored.distribution)
    if not isinstance(law, dist.HurdleProbs) or not isinstance(law.base_dist, Unbounded):
        return None
    is_zero = jnp.broadcast_to(scored.value == 0, scored.shape)
    gate = {"logits": law.gate_logits} if isinstance(law, dist.HurdleLogits) else {"probs": law.gate}
    amounts = jnp.where(is_zero, typical_value(law.base_dist), scored.value)
    return (
        replace(scored, distribution=dist.Bernoulli(**gate, validate_args=False), value=is_zero.astype(int)),
        replace(scored, distribution=law.base_dist, value=amounts),
    )
