"""Saying where a step went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.svi import SVIState

from numpyro_gvi.compiling import sized_jit
from numpyro_gvi.fitting.stepper import RESERVED, Stepper, is_finite
from numpyro_gvi.keys import advance
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.program import Params


@sized_jit(0)
def _finite_terms(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> dict[str, Array]:
    # The failed step advanced the key, and nothing else.
    key = advance(state.rng_key, np.uint32(2**32 - 1))

    def by_term(raw: Params) -> dict[str, Array]:
        terms = stepper.terms(
            objective, data, stepper.setting(state, raw), stepper.noise(objective, key), key
        )
        named = {
            f"the loss at {name!r}" if name else "the ELBO": value for name, value in terms.losses.items()
        }
        return named | {
            f"the divergence at {', '.join(map(repr, k))}": v for k, v in terms.divergences.items()
        }

    raw = stepper.raw_params(state)
    # Each term gets a gradient of its own: in a shared one, 0 * NaN would blame them all.
    return {
        name: jnp.stack(
            [value, jnp.where(is_finite(jax.grad(lambda raw, k=name: by_term(raw)[k])(raw)), 0, jnp.nan)]
        )
        for name, value in by_term(raw).items()
    }


def failure_note(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> str:
    """Name the step that was not finite, and the site."""
    terms = jax.device_get(_finite_terms(stepper, state, objective, data))
    culprits = [f"{name} was {value}" for name, (value, _) in terms.items() if not np.isfinite(value)]
    culprits = culprits or [
        f"the gradient of {name} was not finite" for name, (_, slope) in terms.items() if slope != 0
    ]
    advice = "Check that every draw of the latents gives valid parameters there, or lower the step size."
    if any("the loss" in culprit and culprit.endswith(" inf") for culprit in culprits):
        advice += (
            " An infinite loss comes from a value that the likelihood cannot reach, or from a power integral "
            "that diverges, as a Gamma's does at a shape below β / (1 + β): bound that shape, or lower β."
        )
    cause = " and ".join(culprits) or "the optimiser's update overflowed"
    step = int(state.mutable_state[RESERVED].step) + 1
    return f"The fit stopped at step {step}, where {cause}. It keeps the last finite state. {advice}"
