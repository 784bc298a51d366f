"""A posterior on new arguments of its model."""

from typing import Any

import numpy as np
from jax import Array

from numpyro_gvi.foundation.isolation import undebugged
from numpyro_gvi.foundation.keys import checked
from numpyro_gvi.foundation.pytree import count
from numpyro_gvi.reporting.live import Live
from numpyro_gvi.reporting.prediction import PathDraws
from numpyro_gvi.result.new_rows import new_weights
from numpyro_gvi.result.row_weights import announced
from numpyro_gvi.result.serving import Serving, paths, predict, serve
from numpyro_gvi.result.tails import tail_probabilities
from numpyro_gvi.storage.restored import Restored


@undebugged
class Predictor:
    """A posterior, but for some sites that the model draws afresh. `Posterior.afresh` makes one.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import GVI
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)
    >>> key, y = jax.random.key(0), np.array([2.1, 1.8, 2.3, 1.6, 2.2, 8.0])
    >>> posterior = GVI(model).fit(key, y, progress_bar=False)
    >>> posterior.afresh("mu").predict(key, y, num_samples=100)["y"].shape
    (100, 6)
    """

    def __init__(self, source: Live | Restored, names: tuple[str, ...]) -> None:
        self._source, self._names = source, names

    def _serving(self, args: Any, kwargs: dict[str, Any]) -> Serving:
        trained, call = self._source.trained(args, kwargs)
        return serve(trained, *call, self._names)

    def predict(self, rng_key: Array, *args: Any, num_samples: int = 1000, **kwargs: Any) -> dict[str, Array]:
        """As `Posterior.predict`. The result also has the latents that were drawn afresh."""
        rng_key, number, serving = (
            checked(rng_key),
            count(num_samples, "num_samples"),
            self._serving(args, kwargs),
        )
        kinds, draws = paths(serving), predict(serving, rng_key, number)
        return PathDraws(draws, kinds) if kinds else draws

    def observation_weights(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """As `Posterior.observation_weights`, each row alone, with the fresh latents integrated out."""
        return announced(new_weights(self._serving(args, kwargs), self._source.objective))

    def tail_probabilities(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """As `Posterior.tail_probabilities`, each row alone, with the fresh latents integrated out."""
        return tail_probabilities(self._serving(args, kwargs))

    def __repr__(self) -> str:
        return f"Predictor(afresh={list(self._names)})"
