"""Results by row for a tall model, computed a block of rows at a time.

A model indexes its data with its plate's rows. Run on all rows at once, it would copy the data.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.foundation.keys import stream
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.plates import Subsampled
from numpyro_gvi.tracing.program import Params

BLOCK_ROWS = 2**14
_FEWEST_BLOCKS = 8


def plate_to_cut(model: BoundModel) -> Subsampled | None:
    """The one plate that the fit subsampled, if it is tall and holds no latent."""
    layout = model.layout
    # A factor may be scaled by the length of the batch, and would then differ in a block.
    has_factor = any(site.is_factor for site in layout.observed.values())
    if len(model.plates) != 1 or layout.plates or layout.discrete or has_factor:
        return None
    plate = model.plates[0]
    holds_latents = any(plate.name in layout.axes[name] for name in layout.latents)
    return None if holds_latents or plate.size < _FEWEST_BLOCKS * BLOCK_ROWS else plate


def in_row_blocks(
    fn: Callable[[ModelRun, Array], Any],
    model: BoundModel,
    data: Data,
    params: Params,
    run: ModelRun,
    rng_key: Array,
) -> Any:
    """``fn(run, rng_key)``, for a function that treats each row alone and ignores the plate's scale."""
    plate = plate_to_cut(model)
    if plate is None:
        return fn(run, rng_key)
    values = {name: run.sites[name]["value"] for name in model.layout.latents}

    @jax.checkpoint
    def of_block(index: Array) -> Any:
        rows = {plate.name: jnp.minimum(index * BLOCK_ROWS + jnp.arange(BLOCK_ROWS), plate.size - 1)}
        key = stream(rng_key, index)
        return fn(model.run(data, params, stream(key, 0), values, rows=rows), stream(key, 1))

    def joined(blocks: Array, whole: Array) -> Array:
        for axis, (own, wanted) in enumerate(zip(blocks.shape[1:], whole.shape, strict=True)):
            if own != wanted:
                padded = (*whole.shape[:axis], -1, *whole.shape[axis + 1 :])
                return jax.lax.slice_in_dim(
                    jnp.moveaxis(blocks, 0, axis).reshape(padded), 0, wanted, axis=axis
                )
        return whole

    stacked = jax.lax.map(of_block, jnp.arange(-(-plate.size // BLOCK_ROWS)))
    # The compiler drops the parts of the whole that the blocks replace.
    return jax.tree.map(joined, stacked, fn(run, rng_key))
