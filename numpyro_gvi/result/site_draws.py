"""Draws of a model's sites under a fitted guide."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, host_random, typed
from numpyro_gvi.foundation.memory import require_room
from numpyro_gvi.foundation.pytree import is_tracing
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.foundation.steering import ON_HOST
from numpyro_gvi.guides.default import BENDS, STAGE, DefaultGuide, gaussian_parts
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.program import Noise, Params, Program

# Draws are made in blocks, so that one program serves any number of them.
_BLOCK = 256
# Blocks are joined in a copy, which is not worth it for more numbers than this.
_MOST_COPIED = 2**25


def draw_sites(
    fitted: Fitted, rng_key: Array, count: int, paired: bool, names: tuple[str, ...] | None = None
) -> dict[str, Array]:
    """Draws of the named sites; by default, of the latent and deterministic ones."""
    names, layout = fitted.layout.drawn if names is None else names, fitted.layout
    dtype = jnp.result_type(float)
    require_room(
        count, {k: jax.ShapeDtypeStruct(layout.shapes.get(k, ()), dtype) for k in (*names, *layout.latents)}
    )
    if (points := default_points(fitted, rng_key, count, paired)) is not None:
        return jax.device_put(sites_at(fitted, points, rng_key, names))
    noise = _noise(fitted.program, rng_key, count, paired)
    numbers = count * sum(math.prod(layout.shapes.get(name, ())) for name in names)
    if count < _BLOCK or numbers > _MOST_COPIED or is_tracing((fitted, noise)):
        return _at_noise(fitted, noise, names)
    draw = _at_noise.for_a_loop()
    found = ON_HOST.in_blocks(lambda own: draw(fitted, own, names), ON_HOST.fetch(noise), _BLOCK)
    return jax.device_put(found)


def sites_at(
    fitted: Fitted,
    points: np.ndarray,
    rng_key: Any = None,
    names: tuple[str, ...] | None = None,
    keep: Callable[[Any], Any] = np.asarray,
) -> dict[str, np.ndarray]:
    """The sites' values at points of the flat vector, or what ``keep`` takes of each block of those."""
    layout, call = fitted.layout, _at_points.for_a_loop()
    names = layout.drawn if names is None else names
    size = int(np.clip(_MOST_COPIED // 16 // (layout.rows + layout.size), 1, _BLOCK))
    words = host_random(fixed_key() if rng_key is None else rng_key).integers(
        2**32, size=(len(points), 2), dtype=np.uint32
    )
    inputs = (
        fitted.program.model,
        names,
        fitted.program.sums_discrete and not set(names) <= set(layout.latents),
        fitted.data,
        fitted.model_params,
    )

    def block(own: Any) -> dict[str, Any]:
        return {name: keep(np.asarray(values)) for name, values in call(*inputs, *own).items()}

    return ON_HOST.in_blocks(block, (points.astype(jnp.result_type(float)), words), size)


def default_points(fitted: Fitted, rng_key: Array, count: int, paired: bool) -> np.ndarray | None:
    """Draws of the flat vector on the host; None for a guide that only JAX can draw from."""
    params = fitted.setting.params
    stage = params.get(STAGE, {})
    if (
        not isinstance(fitted.program.guide, DefaultGuide)
        or BENDS in params
        or not fitted.layout.size
        or fitted.layout.plates
        or is_tracing((fitted, rng_key))
    ):
        return None
    random = host_random(rng_key)
    if "draws" in stage:
        # Each draw comes once before any comes twice.
        held = np.asarray(stage["draws"])
        return held[np.resize(random.permutation(len(held)), count)]
    loc, root = gaussian_parts(params)
    noise = random.standard_normal(((count + 1) // 2 if paired else count, len(loc)), np.float32)
    noise = np.vstack([noise, -noise])[:count] if paired else noise
    return loc + (noise * root if root.ndim == 1 else noise @ root.T)


@sized_jit(0, 1, 2, passes=1000)
def _at_points(
    model: BoundModel,
    names: tuple[str, ...],
    infers: bool,
    data: Data,
    params: Params,
    points: Array,
    words: Array,
) -> dict[str, Array]:
    @staged
    def at(point: Array, words: Array) -> dict[str, Array]:
        key = typed(words)
        run = model.run(data, params, key, unconstrained=model.layout.unpack(point), sum_discrete=False)
        sites = (model.completed(data, params, key, run) if infers else run).sites
        return {name: jnp.asarray(sites[name]["value"]) for name in names}

    return jax.vmap(at)(points, words)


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
