"""Does the prior fight the data, and does that change the answer?"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from scipy import special

from numpyro_gvi.compiling import sized_jit
from numpyro_gvi.divergences.quadrature import prior_bulk, prior_grid
from numpyro_gvi.fitting.fitted import Fitted
from numpyro_gvi.fitting.slopes import Slopes
from numpyro_gvi.keys import fixed_key
from numpyro_gvi.tracing.pair import Pair

#: A drag above this has changed the answer.
LARGE_DRAG = 2.0


def conflict_threshold(size: int) -> float:
    """The ``prior_z`` that sound priors on ``size`` coordinates pass in one fit of twenty; at least 3."""
    return float(max(3.0, -special.ndtri(0.025 / max(size, 1))))


@sized_jit()
def prior_z(fitted: Fitted, mean: Array) -> Array:
    """How surprising each coordinate's posterior mean is under its prior, as a Normal score.

    A site's prior is taken at its parents' posterior means, so a conflict shows at the level that has it.
    """
    pair = fitted.pair(jnp.asarray(fixed_key())).with_model_at(mean)
    return jnp.concatenate([_of_site(pair.only([name])) for name in pair.names])


def _of_site(pair: Pair) -> Array:
    name, point = pair.names[0], pair.point
    if not pair.layout.latents[name].proper:
        return jnp.full_like(point, jnp.nan)
    gaussian = pair.prior_gaussian(stepwise=True)
    if gaussian is not None:
        return (point - gaussian.loc) / gaussian.sd
    try:
        prior_bulk(pair)
    except NotImplementedError:
        return jnp.full_like(point, jnp.nan)
    if not pair.prior_is_elementwise(name):
        low, centre, high = jnp.quantile(pair.sample_prior(1024), jnp.array([0.025, 0.5, 0.975]), axis=0)
        return 1.96 * (point - centre) / jnp.where(point < centre, centre - low, high - centre)
    # The prior's mass at lower densities. Unlike a rank, it accepts a scale near a HalfNormal's 0.
    points, mass = prior_grid(pair, 2048 if pair.size < 500 else 256)
    heights = jax.vmap(lambda point: pair.coordinate_log_prior(point, constrained=True))(points)
    lower = heights <= pair.coordinate_log_prior(point, constrained=True) + 1e-5
    tail = jnp.sum(mass * lower, 0) / mass.sum(0)
    peak = jnp.take_along_axis(points, jnp.argmax(jnp.where(mass > 0, heights, -jnp.inf), 0)[None], 0)[0]
    return -jnp.sign(point - peak) * ndtri(jnp.clip(tail / 2, 1e-25, 0.5))


def drag(slopes: Slopes, strength: float) -> np.ndarray:
    """How many standard errors of the data each coordinate is from where the data would have it.

    For a hyperparameter, the priors of its children are its data.
    """
    evidence = slopes.loss + strength * slopes.children
    return -evidence.mean(0) / np.sqrt(np.abs(slopes.own_curvature(evidence)) + 1e-300)
