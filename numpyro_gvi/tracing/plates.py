"""Subsampled plates: which there are, and which rows they get."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.primitives import Messenger

from numpyro_gvi.foundation.keys import stream

Sites = dict[str, dict[str, Any]]


class Subsampled(NamedTuple):
    name: str
    size: int
    batch_size: int


def subsampled_plates(sites: Sites) -> tuple[Subsampled, ...]:
    plates = (site for site in sites.values() if site["type"] == "plate")
    found = (Subsampled(site["name"], site["args"][0], len(site["value"])) for site in plates)
    return tuple(plate for plate in found if plate.batch_size < plate.size)


def spread_rows(plates: tuple[Subsampled, ...]) -> dict[str, np.ndarray]:
    """One minibatch of each plate, evenly spaced."""
    return {plate.name: np.linspace(0, plate.size - 1, plate.batch_size).astype(int) for plate in plates}


class UseRows(Messenger):
    """Give the named plates these indices, however many the model asked for."""

    def __init__(self, indices: dict[str, Any]) -> None:
        self.indices = indices
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate" and msg["name"] in self.indices:
            size, batch_size = msg["args"]
            chosen_by_user = msg["value"] is not None and batch_size not in (None, size)
            if not chosen_by_user:
                msg["value"] = jnp.asarray(self.indices[msg["name"]])
                msg["args"] = (size, len(msg["value"]))


def draw_rows(rng_key: Array, plate: Subsampled) -> Array:
    """Distinct rows, each equally likely, at a cost that does not grow with the plate.

    One row comes from each of ``batch_size`` runs of consecutive rows, and the runs are rotated at random.
    """
    width, extra = divmod(plate.size, plate.batch_size)
    run = jnp.arange(plate.batch_size)
    # The rotation makes all rows equally likely, so within a run a cheap remainder will do.
    bits = jax.random.bits(rng_key, run.shape, jnp.uint32)
    within = (bits % (width + (run < extra)).astype(jnp.uint32)).astype(run.dtype)
    rotation = jax.random.randint(stream(rng_key, 0), (), 0, plate.size)
    rows = run * width + jnp.minimum(run, extra) + within - rotation
    return jnp.where(rows < 0, rows + plate.size, rows)


def draw_simple_rows(rng_key: Array, plate: Subsampled) -> Array:
    """A simple random sample, by Floyd's algorithm: its cost does not grow with the plate either."""
    limits = jnp.arange(plate.size - plate.batch_size, plate.size)
    drawn = jax.random.randint(rng_key, limits.shape, 0, limits + 1)

    def add(index: Array, rows: Array) -> Array:
        return rows.at[index].set(jnp.where(jnp.any(rows == drawn[index]), limits[index], drawn[index]))

    return jax.lax.fori_loop(0, plate.batch_size, add, jnp.full_like(drawn, -1))
