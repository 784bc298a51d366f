"""The chance of a row as surprising as each of some rows, under the posterior's predictive law."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import GVIError, attempt
from numpyro_gvi.foundation.keys import fixed_key, stream, streams
from numpyro_gvi.losses.sites import all_values, find_part, unexpanded
from numpyro_gvi.losses.survival import with_limits
from numpyro_gvi.result.censored_tails import censored_chances, is_censored
from numpyro_gvi.result.serving import Serving
from numpyro_gvi.tracing.data_checks import check_data
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.predictive import replicate
from numpyro_gvi.tracing.private import without_validation
from numpyro_gvi.tracing.tail_masses import log_tails
from numpyro_gvi.tracing.wrappers import LABELS, TRUNCATIONS, innermost

# The predictive law is a mean over so many draws; more where a new group's effect is among them.
_DRAWS, _DRAWS_AFRESH = 512, 4096
# A row that is ranked among so many simulated ones gets a chance of at least 1 in 1,000.
_RIVALS = 999
# These may be improbable between two probable values, where no tail shows it.
_SEVERAL_MODES = (dist.MixtureSameFamily, dist.MixtureGeneral, dist.discrete.ZeroInflatedProbs)


def tail_probabilities(serving: Serving, names: list[str] | None = None) -> dict[str, np.ndarray]:
    model, layout = serving.model, serving.model.layout
    names = names or [name for name, site in layout.observed.items() if not site.is_factor]
    if layout.joins_rows or not names:
        raise GVIError(
            "tail_probabilities needs the data of an observed site, with a law for each row. Pass the data, "
            "and write a likelihood with discrete latents as a MixtureSameFamily."
        )
    check_data(model, serving.data, serving.columns)

    def chances(inputs: Any, key: Array) -> dict[str, Array]:
        def of_site(name: str) -> Array:
            def site_at(key: Array) -> Observation:
                site = serving.site_at(name, inputs, key)
                return replace(
                    site, distribution=without_validation(site.distribution), value=all_values(site)
                )

            site, keys = site_at(key), streams(stream(key, 0), _DRAWS_AFRESH if serving.fresh else _DRAWS)
            if is_censored(site):
                found = censored_chances(site_at, keys)
            else:
                found = _by_tails(site_at, keys) if _has_tails(site) else _by_density(site_at, site, keys)
            return jnp.where(site.mask, jnp.clip(found, 0.0, 1.0), jnp.nan)

        return {name: of_site(name) for name in names}

    return jax.tree.map(np.array, serving.compute(chances, fixed_key()))


def _has_labels(site: Observation) -> bool:
    return isinstance(unexpanded(site.distribution), LABELS)


def _has_tails(site: Observation) -> bool:
    law = unexpanded(site.distribution)
    if law.event_shape or _has_labels(site) or find_part(law, _SEVERAL_MODES) is not None:
        return False
    return not isinstance(attempt(lambda: law.cdf(1.0 * site.value)), Exception)


def _by_tails(site_at: Any, keys: Array) -> Array:
    """Twice the chance of the nearer tail, which includes a count itself."""

    def add(sums: Array, key: Array) -> tuple[Array, None]:
        site = site_at(key)
        law, value = unexpanded(site.distribution), 1.0 * site.value
        # NumPyro's cdf of a truncated law is 0 / 0 far from its base.
        below = under = jnp.exp(log_tails(law, value)[0]) if isinstance(law, TRUNCATIONS) else law.cdf(value)
        if law.support.is_discrete:
            under = jnp.where(law.support(value - 1), law.cdf(value - 1), 0.0)
        return sums + jnp.stack([below, 1 - under]) / len(keys), None

    return 2 * jax.lax.scan(add, jnp.zeros((2, *site_at(keys[0]).shape)), keys)[0].min(0)


def _by_density(site_at: Any, site: Observation, keys: Array) -> Array:
    """The chance of a value whose predictive density is no higher."""
    law = site.distribution.expand(site.shape)
    if isinstance(attempt(site.log_prob), Exception) or not getattr(innermost(law), "is_normalized", True):
        raise GVIError(
            f"tail_probabilities needs a normalised density, which the likelihood of {site.name!r} lacks. "
            "Compare the rows with the draws of predict."
        )
    if _has_labels(site):
        rivals = law.enumerate_support()
    else:
        rivals = jax.lax.map(
            lambda key: replicate(site_at(key), stream(key, 2)), streams(stream(keys[0], 3), _RIVALS)
        )
    values = jnp.concatenate([site.value[None], rivals])

    def add(sums: Array, key: Array) -> tuple[Array, None]:
        # Beside an atom, a density's rank would depend on the data's unit.
        here = with_limits(site_at(key), free_of_units=site.has_atoms)[0]
        return jnp.logaddexp(sums, jax.vmap(lambda y: replace(here, value=y).log_prob())(values)), None

    sums = jax.lax.scan(add, jnp.full((len(values), *site.shape), -jnp.inf), keys)[0]
    # Equal values must tie, however their sums were rounded.
    is_rarer = (sums[1:] <= sums[0]) | jnp.all(rivals == site.value, tuple(range(-law.event_dim, 0)))
    if _has_labels(site):
        return jnp.sum(jnp.exp(sums[1:]) * is_rarer, 0) / len(keys)
    return (1 + is_rarer.sum(0)) / (1 + _RIVALS)
