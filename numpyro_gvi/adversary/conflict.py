"""How far out in its prior an estimate lies."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from scipy import special

from numpyro_gvi.divergences.pair.coordinates import coordinate_log_prior, prior_is_elementwise
from numpyro_gvi.divergences.pair.grids import prior_bulk, prior_grid
from numpyro_gvi.divergences.pair.laws import prior_as_gaussian
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.result.fitted import Fitted


def conflict_threshold(size: int) -> float:
    """The ``prior_z`` that sound priors on ``size`` coordinates pass in one fit of twenty; at least 3."""
    return float(max(3.0, -special.ndtri(0.025 / max(size, 1))))


@sized_jit()
def prior_z(fitted: Fitted, mean: Array) -> Array:
    """How surprising each coordinate's estimate is under its prior, as a Normal score.

    A site's prior is taken at its parents' estimates, so a conflict shows at the level that has it.
    """
    pair = fitted.pair(fixed_key())
    # Only the model moves, which any guide allows.
    pair = replace(pair, run=pair.run._replace(model=pair.model_at(mean)))
    return jnp.concatenate([_of_site(pair.only([name])) for name in pair.names])


def _of_site(pair: Pair) -> Array:
    name, point = pair.names[0], pair.point
    if not pair.layout.latents[name].proper:
        return jnp.full_like(point, jnp.nan)
    gaussian = prior_as_gaussian(pair, pair.run.model, stepwise=True)
    if gaussian is not None:
        return (point - gaussian.loc) / gaussian.sd
    try:
        prior_bulk(pair)
    except NotImplementedError:
        return jnp.full_like(point, jnp.nan)
    if not prior_is_elementwise(pair, name):
        low, centre, high = jnp.quantile(pair.sample_prior(1024), jnp.array([0.025, 0.5, 0.975]), axis=0)
        return 1.96 * (point - centre) / jnp.where(point < centre, centre - low, high - centre)
    # The prior's mass at lower densities. Unlike a rank, it accepts a scale near a HalfNormal's 0.
    points, mass = prior_grid(pair, 2048 if pair.size < 500 else 256)
    heights = jax.vmap(lambda point: coordinate_log_prior(pair, point, constrained=True))(points)
    lower = heights <= coordinate_log_prior(pair, point, constrained=True) + 1e-5
    tail = jnp.sum(mass * lower, 0) / mass.sum(0)
    peak = jnp.take_along_axis(points, jnp.argmax(jnp.where(mass > 0, heights, -jnp.inf), 0)[None], 0)[0]
    return -jnp.sign(point - peak) * ndtri(jnp.clip(tail / 2, 1e-25, 0.5))
