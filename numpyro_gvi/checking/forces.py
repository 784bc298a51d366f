"""Whether a run of a fixed length had settled when it ended."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.infer.svi import SVIState

from numpyro_gvi.fitting.stationarity import is_falling
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import streams
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.monitor import moments
from numpyro_gvi.problem.stepper import Stepper
from numpyro_gvi.tracing.arguments import Data

_GRADIENTS = 64
_PROBES = 8
# Fewer losses than this cannot show a trend.
_FEWEST_STEPS = 100
# In sds: a pull that matters, and the least that a parameter must move the guide to be judged.
_STRONG_PULL, _FELT = 0.5, 0.3


@sized_jit(0)
def _forces(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> Array:
    """Gradients of the objective, for a change of each parameter that moves the guide by about one sd."""
    flat, unravel = ravel_pytree(stepper.raw_params(state))
    keys = streams(state.rng_key, _GRADIENTS)

    def value(flat: Array, key: Array) -> Array:
        setting = stepper.setting(state, unravel(flat))
        return stepper.terms(objective, data, setting, stepper.noise(objective, key), key).value

    def shape(flat: Array) -> Array:
        mean, sd = moments(stepper.program, data, stepper.setting(state, unravel(flat)).params)
        return jnp.concatenate([mean / jax.lax.stop_gradient(sd), jnp.log(sd)])

    reading, pull_back = jax.vjp(shape, flat)
    probes = jax.random.rademacher(keys[0], (_PROBES, len(reading)), flat.dtype)
    sensitivity = jnp.sqrt(jnp.mean(jax.vmap(pull_back)(probes)[0] ** 2, 0))
    # A parameter that barely moves the marginals, such as a correlation near 0, is left out.
    unit = jnp.where(sensitivity * jnp.maximum(jnp.abs(flat), 1) > _FELT, 1 / sensitivity, 0.0)
    return jax.lax.map(lambda key: jax.grad(value)(flat, key) * unit, keys)


def has_settled(
    stepper: Stepper, state: SVIState, objective: Objective, data: Data, losses: np.ndarray
) -> bool:
    """Whether the objective had stopped falling, and no parameter is still pulled by half an sd or more."""
    if len(losses) < _FEWEST_STEPS or is_falling(losses[-max(len(losses) // 4, _FEWEST_STEPS) :]):
        return False
    forces = np.nan_to_num(np.asarray(_forces(stepper, state, objective, data), float))
    return not np.any(np.abs(forces.mean(0)) > _STRONG_PULL + 4 * forces.std(0) / np.sqrt(len(forces)))
