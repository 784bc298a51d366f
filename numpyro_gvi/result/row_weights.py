"""How much each row counts in a fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.errors import warn
from numpyro_gvi.findings import NoRowWeights
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, streams
from numpyro_gvi.foundation.numerics import draws_within
from numpyro_gvi.losses.pulls import derived_weights
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.site_draws import default_points
from numpyro_gvi.tracing.data_checks import observed_values
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.program import Noise

# Derived weights take 17 slopes at each draw, and a simulated loss needs many simulations for a slope.
_DERIVED_DRAWS, _MOST_KEYS, _ROWS_OF_ALL_KEYS = 8, 32, 200_000


class SiteRows(NamedTuple):
    """One observed site's rows under the posterior. Masked rows hold NaN."""

    #: Near 1 for a typical row and near 0 for one that the fit ignores. All NaN if they have no meaning.
    weights: np.ndarray
    #: The mean log-density, where the loss uses one.
    log_density: np.ndarray
    values: np.ndarray
    #: How many observations each row stands for: NumPyro's scale.
    counts: np.ndarray

    @property
    def discounted(self) -> np.ndarray:
        return self.weights < DISCOUNTED


def _count(fitted: Fitted) -> int:
    return draws_within(
        2e5 / (fitted.layout.rows * fitted.loss_cost**0.5), 128 if fitted.layout.rows < 10**4 else 16, 2048
    )


@sized_jit()
def _mean_rows(fitted: Fitted) -> dict[str, tuple[Array, ...]]:
    def of_rows(run: ModelRun, key: Array) -> dict[str, tuple[Array, ...]]:
        found = {}
        for name, (site, losses) in fitted.rows(run, key).items():
            loss = fitted.losses[name]
            log_density = site.log_prob() if loss.needs_density and loss.redescends else jnp.zeros(site.shape)
            both = losses.log_relative_weights, log_density
            found[name] = tuple(jnp.where(site.mask, jnp.maximum(part, -1e30), jnp.nan) for part in both)
        return found

    def at_draw(noise: Noise) -> dict[str, tuple[Array, ...]]:
        return fitted.by_rows(of_rows, fitted.run(noise).model, noise.key)

    means = fitted.over_draws(at_draw, fixed_key(), _count(fitted), paired=True, mean=True)
    sites = fitted.run(fitted.program.centre()).model.observations
    return {name: (*means[name], sites[name].value, jnp.asarray(sites[name].scale)) for name in means}


def _by_energy(fitted: Fitted) -> dict[str, tuple[np.ndarray, ...]] | None:
    """`_mean_rows` of a robust fit of the default guide, by the program that made it."""
    is_compiled = fitted.objective.redescends(fitted.layout) and not fitted.program.model.plates
    if not is_compiled or (points := default_points(fitted, fixed_key(), _count(fitted), True)) is None:
        return None
    found: dict[str, tuple[np.ndarray, ...]] = {}
    values = observed_values(fitted.program.model, fitted.data)
    for name, rows in fitted.energy.at(points, lambda all_: all_.rows).items():
        log_weights, densities = (
            np.maximum(part, -1e30).mean(0, float).astype(part.dtype) for part in rows[1:3]
        )
        found[name] = log_weights, densities, values[name], rows.counts[0]
    return found


@sized_jit(1)
def _derived(fitted: Fitted, name: str) -> tuple[Array, Array]:
    """The share of draws at which each row has a weight, and the weights' mean with 0 for the others."""
    keys = int(np.clip(_ROWS_OF_ALL_KEYS // fitted.layout.rows, 1, _MOST_KEYS))

    def of_rows(run: ModelRun, key: Array) -> tuple[Array, Array]:
        weights = derived_weights(fitted.losses[name], run.observations[name], streams(key, keys))
        return 1.0 * ~jnp.isnan(weights), jnp.nan_to_num(weights)

    def at_draw(noise: Noise) -> tuple[Array, Array]:
        return fitted.by_rows(of_rows, fitted.run(noise).model, noise.key)

    count = _DERIVED_DRAWS if keys > 1 else 2
    return fitted.over_draws(at_draw, fixed_key(), count, paired=True, mean=True)


def _with_derived(fitted: Fitted, name: str, rows: SiteRows) -> SiteRows:
    if fitted.losses[name].states_pull:
        return rows
    (known, total), counted = jax.device_get(_derived(fitted, name)), ~np.isnan(rows.weights)
    # Under a smooth loss a row lacks a weight only if it equals its prediction, so it counts in full.
    weights = np.where(known > 0, total / np.where(known > 0, known, 1), 1)
    has_meaning = known[counted].sum() > counted.sum() / 2
    return rows._replace(weights=np.where(counted & has_meaning, weights, np.nan).astype(total.dtype))


def site_rows(fitted: Fitted) -> dict[str, SiteRows]:
    """The rows of each site that holds data; none where a sum over discrete latents joins them."""
    if fitted.layout.joins_rows:
        return {}
    observed, found = fitted.layout.observed, _by_energy(fitted) or jax.device_get(_mean_rows(fitted))
    names = (name for name in observed if name in found and not observed[name].is_factor)
    # On the host, as JAX 0.10.1 compiles the exponential of "a constant or NaN" into a constant.
    with np.errstate(over="ignore"):
        rows = {name: SiteRows(np.exp(found[name][0]), *found[name][1:]) for name in names}
    return {name: _with_derived(fitted, name, own) for name, own in rows.items()}


def lacks_meaning(weights: np.ndarray) -> bool:
    return bool(weights.size and np.isnan(weights).all())


def no_weights(name: str) -> NoRowWeights:
    return NoRowWeights(
        f"The rows of {name!r} have no weights: its loss has a kink at the prediction, as an absolute error "
        "has, or no slope for each row. posterior.influence() shows what each row does, and a Loss can "
        "define pull."
    )


def announced(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The weights, with a warning for each site where they have no meaning."""
    for name in weights:
        if lacks_meaning(weights[name]):
            warn(no_weights(name))
    return weights
