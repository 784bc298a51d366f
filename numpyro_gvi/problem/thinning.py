"""A smaller copy of a tall problem, for the start."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_gvi.errors import attempt
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model import BoundModel

_ROWS = 2000


def thinned(model: BoundModel, objective: Objective, data: Data) -> tuple[BoundModel, Objective, Data, float]:
    """The problem on at most a few thousand rows, with the share of the loss that those stand for."""
    layout = model.layout
    rows = max(_ROWS, 20 * layout.size)
    if layout.plates:
        return model.with_batches_of(rows), objective, data, 1.0
    longest = max(size for site in layout.observed.values() for size in (1, *site.shape))
    if longest <= 2 * rows:
        return model, objective, data, 1.0
    chosen = np.sort(np.random.default_rng(0).choice(longest, rows, replace=False))

    def cut(array: jax.Array) -> jax.Array:
        axes = [axis for axis, size in enumerate(jnp.shape(array)) if size == longest]
        return array.take(chosen, axes[0]) if len(axes) == 1 else array

    fewer = jax.tree.map(cut, data)
    # The model may fix its number of rows in ways that cannot be seen, and then fails in its own way.
    small = attempt(lambda: BoundModel(model.fn, model.template, fewer))
    if isinstance(small, BoundModel):
        shapes = [[latent.shape for latent in each.latents.values()] for each in (small.layout, layout)]
        if shapes[0] == shapes[1] and math.isclose(
            small.layout.rows / layout.rows, rows / longest, rel_tol=0.05
        ):
            return small, jax.tree.map(cut, objective), fewer, rows / longest
    return model, objective, data, 1.0
