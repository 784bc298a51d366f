"""A model that predicts from mended data, and observes the data as they came."""

from dataclasses import replace
from typing import Any

import jax
from jax import Array

from numpyro_gvi.foundation.sharding import gathered
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.fingerprint import fingerprint
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.model_run import ModelRun


class MendedModel(BoundModel):
    """``given`` at the ``sites``' values, and in all else ``mended`` on its own ``data``."""

    def __init__(self, given: BoundModel, mended: BoundModel, data: Data, sites: list[str]) -> None:
        vars(self).update({name: own for name, own in vars(given).items() if name != "_hash"})
        self.given, self._mended, self._data = given, mended, jax.device_get(jax.tree.map(gathered, data))
        self.mended_sites, self.layout, self.whole = sites, given.layout, self
        self.key = (*given.key, mended.key, fingerprint(lambda: self._data), *sites)

    def verify(self) -> None:
        self.given.verify()

    def run(self, data: Data, params: dict[str, Any], rng_key: Array, *args: Any, **kwargs: Any) -> ModelRun:
        run = self._mended.run(jax.tree.map(jax.numpy.asarray, self._data), params, rng_key, *args, **kwargs)
        read = self.given.run(data, params, rng_key, *args, **kwargs).sites
        values = {name: run.sites[name] | {"value": read[name]["value"]} for name in self.mended_sites}
        return replace(run, sites=run.sites | values)
