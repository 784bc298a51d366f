"""Readings of the guide that mean the same whatever its parameters are."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.svi import SVIState

from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.default import BENDS
from numpyro_gvi.problem.stepper import Stepper
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.program import PARTICLE_AXES, Noise, Params, Program

_MOST_WATCHED = 256
_DRAWS = 16


class Reading(NamedTuple):
    """The means and sds of some unconstrained coordinates, and some of the model's own parameters."""

    mean: Any
    sd: Any
    params: Any


def _some(values: Array) -> Array:
    return (
        values
        if len(values) <= _MOST_WATCHED
        else values[np.linspace(0, len(values) - 1, _MOST_WATCHED).astype(int)]
    )


def moments(program: Program, data: Data, params: Params) -> tuple[Array, Array]:
    """Each coordinate's mean and sd, in the order of the guide's pieces.

    They are exact for Gaussians and their mixtures, and otherwise from the same few draws at every call.
    """
    pieces = [piece for piece in program.pieces.pieces if piece.latents]
    if not pieces:
        return jnp.zeros(0), jnp.zeros(0)
    rows = {plate.name: jnp.arange(plate.batch_size) for plate in program.layout.plates}
    if all((piece.gaussian or piece.components) and not piece.parents for piece in pieces):
        guide = program.run_guide(data, params, program.centre(rows))
        laws = [guide.mixture(piece) if piece.components else guide.gaussian(piece) for piece in pieces]
        return jnp.concatenate([law.loc for law in laws]), jnp.concatenate([law.sd for law in laws])
    names = [name for piece in pieces for name in piece.latents]

    def draw(noise: Noise) -> Array:
        return program.layout.point_of(program.run(data, params, noise, sum_discrete=False).model, names)

    noise = program.noise(fixed_key(), _DRAWS, paired=True)._replace(rows=rows)
    draws = jax.vmap(draw, (PARTICLE_AXES,))(noise)
    return draws.mean(0), draws.std(0)


def reading(stepper: Stepper, state: SVIState, data: Data) -> Reading:
    program, raw = stepper.program, stepper.raw_params(state)
    if BENDS in raw:
        # Bends are in the units of the guide's noise, and draws would compile the nested guide again.
        mean, sd = raw[BENDS], jnp.ones_like(raw[BENDS])
    else:
        mean, sd = moments(program, data, stepper.setting(state).params)
    own = [jnp.ravel(leaf) for name in program.model_params for leaf in jax.tree.leaves(raw[name])]
    return Reading(_some(mean), _some(sd), _some(jnp.concatenate([jnp.zeros(0), *own])))
