"""The Gibbs posterior by NumPyro's NUTS, in coordinates where the fit is standard Normal."""

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc import hmc

from numpyro_gvi.exact.target import Target
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.guides.default import pushed
from numpyro_gvi.tracing.program import Params

MOST_LEAPFROGS = 2**10 - 1


@sized_jit(5, 6, repeated=True)
def run_chain(
    target: Target,
    frame: Params,
    weight: Array,
    start: Array,
    rng_key: Array,
    num_warmup: int,
    num_samples: int,
) -> tuple[Array, dict[str, Array]]:
    """One chain's points, and its statistics under ArviZ's names. ``start`` is in the fit's sds."""

    def potential(own: Array) -> Array:
        point, log_volume = pushed(frame, own)
        loss, log_prior = target.energies(point)
        return loss / weight - log_prior - log_volume

    initialise, step = hmc(potential, algo="NUTS")

    def transition(state: object, _: None) -> tuple[object, tuple[Array, dict[str, Array]]]:
        later = step(state)
        statistics = {
            "diverging": later.diverging,
            "energy": later.energy,
            "n_steps": later.num_steps,
            "acceptance_rate": later.accept_prob,
            "step_size": later.adapt_state.step_size,
        }
        return later, (pushed(frame, later.z)[0], statistics)

    first = initialise(start, num_warmup, target_accept_prob=0.9, rng_key=jnp.asarray(rng_key))
    history = jax.lax.scan(transition, first, length=num_warmup + num_samples)[1]
    return jax.tree.map(lambda leaf: leaf[num_warmup:], history)
