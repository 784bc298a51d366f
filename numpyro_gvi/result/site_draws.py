"""Draws of a model's sites under a fitted guide."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import typed
from numpyro_gvi.foundation.pytree import is_tracing
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.foundation.steering import ON_HOST
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.program import Noise, Program

# Draws are made in blocks, so that one program serves any number of them.
_BLOCK = 256
# Blocks are joined in a copy, which is not worth it for more numbers than this.
_MOST_COPIED = 2**25


def draw_sites(
    fitted: Fitted, rng_key: Array, count: int, paired: bool, names: tuple[str, ...] | None = None
) -> dict[str, Array]:
    """Draws of the named sites; by default, of the latent and deterministic ones."""
    names, layout = fitted.layout.drawn if names is None else names, fitted.layout
    noise = _noise(fitted.program, rng_key, count, paired)
    numbers = count * sum(math.prod(layout.shapes.get(name, ())) for name in names)
    if count < _BLOCK or numbers > _MOST_COPIED or is_tracing((fitted, noise)):
        return _at_noise(fitted, noise, names)
    draw = _at_noise.for_a_loop()
    found = ON_HOST.in_blocks(lambda own: draw(fitted, own, names), ON_HOST.fetch(noise), _BLOCK)
    return jax.device_put(found)


def prepare_site_draws(fitted: Fitted) -> None:
    """Compile the draws in the background, for a fit of these shapes."""
    normal = jax.ShapeDtypeStruct((_BLOCK, fitted.program.pieces.noise_size), jnp.result_type(float))
    _at_noise.prepare(fitted, (normal, np.zeros((_BLOCK, 2), np.uint32)), fitted.layout.drawn)


@sized_jit(0, 2, 3, passes=lambda program, key, count, paired: count / 4)
def _noise(program: Program, rng_key: Array, count: int, paired: bool) -> tuple[Array, Array]:
    noise = program.noise(jax.random.split(rng_key)[0], count, paired=paired)
    return noise.normal, jax.random.key_data(noise.key)


@sized_jit(2)
def _at_noise(fitted: Fitted, noise: tuple[Array, Array], names: tuple[str, ...]) -> dict[str, Array]:
    @staged
    def draw(own: tuple[Array, Array]) -> dict[str, Array]:
        noise = Noise(own[0], typed(own[1]), {})
        run = fitted.program.run(fitted.data, fitted.setting.params, noise, sum_discrete=False).model
        sites = (run if set(names) <= set(fitted.layout.latents) else fitted.completed(run, noise.key)).sites
        return {name: jnp.asarray(sites[name]["value"]) for name in names}

    return fitted.in_batches(draw, noise)
