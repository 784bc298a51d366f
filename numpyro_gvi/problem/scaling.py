"""Binding a model to a stream of batches, so that each batch stands for all the rows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from numpyro_gvi.errors import GVIError, attempt
from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.batches import Stream
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.autoguides import autoguides_in
from numpyro_gvi.tracing.headers import Call
from numpyro_gvi.tracing.model import BoundModel, bind_model
from numpyro_gvi.tracing.model_run import scale_of
from numpyro_gvi.tracing.private import is_finished_scan_site, provenance


class _Scale(Messenger):
    def __init__(self, fn: Callable[..., Any], sites: frozenset[str], factor: float) -> None:
        self.sites, self.factor = sites, factor
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.sites and not is_finished_scan_site(msg):
            msg["scale"] = self.factor * scale_of(msg)


def with_stream(
    stream: Stream, args: Any, kwargs: dict[str, Any], rows: int | None = None
) -> tuple[Any, Any]:
    """The first batch's arguments, and then the others."""
    own_args, own_kwargs = stream.call(rows)
    return (*own_args, *args), own_kwargs | kwargs


def scaled_model(
    model: Callable[..., Any], guide: Any, objective: Objective, stream: Stream, args: Any, kwargs: Any
) -> Callable[..., Any]:
    """The model with each site of a batch's rows scaled to all rows, unless it does that itself."""
    bound, data = bind_model(model, *with_stream(stream, args, kwargs))
    objective.check_sites(bound.layout)
    _check_objective(objective, bound)
    factor, scaled = stream.steps_in_a_pass, _scaled_by(stream.steps_in_a_pass, bound, data)
    for plate in bound.layout.plates:
        if (plate.size, plate.batch_size) != (stream.size, stream.rows):
            raise GVIError(
                f"The plate {plate.name!r} takes {plate.batch_size:,} of {plate.size:,} rows, but the "
                f"batches hold {stream.rows:,} of {stream.size:,}. Leave subsample_size out."
            )
    for name in _local_latents(bound, stream, args, kwargs):
        if guide is None or any(autoguides_in(guide)) or (name not in scaled and factor != 1):
            raise GVIError(
                f"The latent site {name!r} has a value for each row, which a stream cannot keep. Write a "
                "guide that computes it from the batch, and put the site under "
                "plate(name, size, subsample_size=len(batch)) in both."
            )
    plated = {
        name for name, axes in bound.layout.axes.items() if {p.name for p in bound.layout.plates} & set(axes)
    }
    sites = _sites_of_rows(bound, data, stream.places(data))
    if not sites:
        raise GVIError(f"None of the observed sites {list(bound.layout.observed)} depends on the batches.")
    sites -= scaled | plated
    # A program's key holds its model's identity, so equal wrappers must be one object.
    key = "scaled", id(model), sites, factor
    return remembered(key, lambda: _Scale(model, sites, factor)) if sites else model


def _check_objective(objective: Objective, bound: BoundModel) -> None:
    for name, loss in objective.losses(bound.layout).items():
        if np.ndim(loss.weight):
            cause = (
                "has a weight for each row. Put the weights in the batches, and use numpyro.handlers.scale"
            )
        elif loss.couples_rows:
            cause = "compares rows at random. Pass the data whole, with subsample_size in the plate"
        else:
            continue
        raise GVIError(f"With Batches, the loss at {name!r} cannot be used: {loss!r} {cause}.")


def takes_any_length(model: Callable[..., Any], stream: Stream, batch: Call, joined: Call) -> bool:
    """Whether the model takes all the rows in place of a batch, and then counts each once."""
    scaled = _scaled_by(stream.steps_in_a_pass, *bind_model(model, *batch))
    plain = attempt(lambda: _scaled_by(1, *bind_model(model, *joined)))
    return not isinstance(plain, Exception) and scaled <= plain


def _scaled_by(factor: float, bound: BoundModel, data: Data) -> set[str]:
    def scales(data: Data) -> dict[str, Any]:
        sites = bound.run(data, {}, fixed_key(), sum_discrete=False).sites
        return {name: jnp.mean(scale_of(site)) for name, site in sites.items() if site["type"] == "sample"}

    found = jax.device_get(jax.jit(scales)(data))
    return {name for name, scale in found.items() if np.isclose(scale, factor, 1e-3)}


def _sites_of_rows(bound: BoundModel, data: Data, places: list[int]) -> frozenset[str]:
    def observed(batch: list[Any]) -> dict[str, Any]:
        own = dict(zip(places, batch, strict=True))
        arrays = tuple(own.get(place, array) for place, array in enumerate(data))
        sites = bound.run(arrays, {}, fixed_key(), sum_discrete=False).observed_sites
        return {name: site.log_prob() if site.is_factor else site.value for name, site in sites.items()}

    found = provenance(observed, batch=[data[place] for place in places])
    return frozenset(name for name, sources in found.items() if sources)


def _local_latents(bound: BoundModel, stream: Stream, args: Any, kwargs: Any) -> list[str]:
    latents = bound.layout.latents
    # A model that fixes its batch's length cannot be asked; then the lengths themselves must tell.
    with suppress(TypeError, ValueError):
        if stream.rows > 1:
            fewer = bind_model(bound.fn, *with_stream(stream, args, kwargs, stream.rows - 1))[
                0
            ].layout.latents
            return [name for name, latent in latents.items() if latent.shape != fewer[name].shape]
    return [name for name, latent in latents.items() if stream.rows in latent.shape]
