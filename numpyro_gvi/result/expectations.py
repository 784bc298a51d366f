"""What a posterior predicts for each row, and how unsure it is of that against the row's own noise."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import attempt
from numpyro_gvi.foundation.keys import fixed_key, stream, streams
from numpyro_gvi.losses.sites import all_values
from numpyro_gvi.result.serving import Serving
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.private import without_validation
from numpyro_gvi.tracing.wrappers import CENSORINGS, base_of, innermost, over_event

# So many draws give a leverage to 3%. They are fewer where they would hold more numbers than this.
_MOST_DRAWS, _FEWEST_DRAWS, _MOST_NUMBERS = 2048, 64, 5 * 10**7


class Expectations(NamedTuple):
    """Each has an entry for every value of a site. It is NaN where the likelihood does not define one."""

    values: np.ndarray
    predictions: np.ndarray
    leverages: np.ndarray


def expectations(serving: Serving, name: str) -> Expectations:
    """From the likelihood's mean and variance, or from its draws where it lacks those."""
    observed = serving.model.layout.observed[name]
    size = int(np.prod(observed.shape + observed.event_shape))
    count = int(np.clip(_MOST_NUMBERS // max(size, 1), _FEWEST_DRAWS, _MOST_DRAWS))

    def computed(fn: Callable[..., Any]) -> Any:
        def of_inputs(inputs: Any, key: Array) -> Any:
            return fn(partial(serving.site_at, name, inputs), streams(key, count))

        return jax.tree.map(np.array, serving.compute(of_inputs, fixed_key()))

    values, counted, *found = computed(_by_moments)
    if not all(np.isfinite(own[counted]).all() for own in found):
        drawn = attempt(lambda: computed(_by_draws))
        if not isinstance(drawn, Exception):
            found = [np.where(np.isfinite(own), own, other) for own, other in zip(found, drawn, strict=True)]
    return Expectations(values if counted.all() else np.where(counted, values, np.nan), *found)


def _uncensored(site: Observation) -> dist.Distribution:
    law = innermost(site.distribution)
    return without_validation(base_of(law) if isinstance(law, CENSORINGS) else law)


def _by_value(site: Observation, array: Any) -> Array:
    """An interval's two ends share what is said of the value between them."""
    is_interval = isinstance(innermost(site.distribution), dist.IntervalCensoredDistribution)
    return jnp.broadcast_to(over_event(array, int(is_interval)), all_values(site).shape)


def _by_moments(site_at: Callable[[Array], Observation], keys: Array) -> tuple[Array, ...]:
    def moments(key: Array) -> Array:
        site = site_at(key)
        found = (attempt(partial(getattr, _uncensored(site), name)) for name in ("mean", "variance"))
        return jnp.stack([_by_value(site, np.nan if isinstance(own, Exception) else own) for own in found])

    # Sums about one draw keep their digits when the data are far from 0.
    origin, site = 1.0 * moments(keys[0])[0], site_at(keys[0])

    def add(sums: Array, key: Array) -> tuple[Array, None]:
        mean, variance = moments(key)
        return sums + jnp.stack([mean - origin, (mean - origin) ** 2, variance]) / len(keys), None

    shift, square, noise = jax.lax.scan(add, jnp.zeros((3, *origin.shape)), keys)[0]
    counted = jnp.broadcast_to(over_event(site.mask, site.distribution.event_dim), origin.shape)
    leverages = jnp.where(jnp.isfinite(noise), jnp.maximum(square - shift**2, 0) / noise, jnp.nan)
    return all_values(site), counted, origin + shift, leverages


def _by_draws(site_at: Callable[[Array], Observation], keys: Array) -> tuple[Array, Array]:
    """The median, and the mean KL between the laws at two draws: a Normal mean's leverage."""

    def draw(key: Array) -> tuple[Array, Array]:
        site = site_at(key)
        law, other = _uncensored(site), _uncensored(site_at(stream(key, 3)))
        shape = all_values(site).shape
        if isinstance(innermost(site.distribution), dist.IntervalCensoredDistribution):
            shape = shape[:-1]
        value = law.expand(shape[: len(shape) - law.event_dim]).sample(stream(key, 2))
        gain = attempt(lambda: other.log_prob(value) - law.log_prob(value))
        if isinstance(gain, Exception) or not getattr(law, "is_normalized", True):
            gain = jnp.nan
        # This has the mean of minus the gain, as the two draws can be swapped, and far less noise.
        divergence = over_event(gain * jnp.tanh(gain / 2), law.event_dim)
        return _by_value(site, value), _by_value(site, divergence)

    values, divergences = jax.lax.map(draw, keys)
    law = _uncensored(site_at(keys[0]))
    if isinstance(law, dist.CategoricalLogits | dist.CategoricalProbs):
        counts = jax.lax.map(lambda label: jnp.sum(values == label, 0), jnp.arange(law.probs.shape[-1]))
        return counts.argmax(0), divergences.mean(0)
    return jnp.quantile(1.0 * values, 0.5, 0, method="lower"), divergences.mean(0)
