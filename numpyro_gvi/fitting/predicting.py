"""Draws of a model's observed sites under a fitted guide."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from numpyro_gvi.fitting.fitted import in_batches
from numpyro_gvi.keys import streams
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.fingerprint import compiled
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.predictive import predict_once
from numpyro_gvi.tracing.program import Params


def predict(
    model: BoundModel, guide: Callable[..., Any], data: Data, params: Params, rng_key: Array, count: int
) -> dict[str, Array]:
    whole = model.whole

    def draws(data: Data, params: Params, key: Array) -> dict[str, Array]:
        keys = streams(jax.random.split(key)[0], count)
        return in_batches(whole.layout, lambda key: predict_once(guide, whole, data, params, key), keys)

    return compiled(draws, data, params, rng_key)(data, params, rng_key)
