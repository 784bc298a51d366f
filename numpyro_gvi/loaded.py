"""A posterior that was read from a file."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array

from numpyro_gvi.archive import PathLike, read_archive, write_archive
from numpyro_gvi.errors import GVIError
from numpyro_gvi.keys import checked
from numpyro_gvi.posterior import Posterior
from numpyro_gvi.pytree import count
from numpyro_gvi.reporting.text import Page
from numpyro_gvi.storage.restored import Restored


class LoadedPosterior(Posterior):
    """It has the fit's numbers and notes, and can sample and predict."""

    _without_data = (
        "A file holds no training data, which this needs. Fit again with init_state=posterior.state, which "
        "begins where the saved fit ended."
    )

    def __init__(self, path: PathLike, model: Callable[..., Any], guide: Any) -> None:
        saved = self._saved = read_archive(path, "posterior")
        try:
            self._restored = Restored(saved["record"], model, guide)
            self.status, self.notes, self.estimators = saved["status"], saved["notes"], saved["estimators"]
            self.losses, self.state = saved["losses"], saved["state"]
        except KeyError as error:
            raise GVIError(f"The file is damaged: it has no entry {error}.") from error

    @property
    def params(self) -> dict[str, Any]:
        return {k: v for k, v in self._restored.values.items() if k not in self._saved["record"]["mutable"]}

    @property
    def loss_weights(self) -> dict[str, Any]:
        return {name: np.array(weight)[()] for name, weight in self._saved["loss_weights"].items()}

    @property
    def _choices(self) -> Any:  # type: ignore[override]
        raise GVIError(f"A file keeps the loss and its choices only as text: {self._description['loss']}.")

    @property
    def loss(self) -> Any:
        return self._choices

    def sample(self, rng_key: Array, num_samples: int = 1000) -> dict[str, Array]:
        return self._restored.sample(checked(rng_key), count(num_samples, "num_samples"))

    def predict(self, rng_key: Array, *args: Any, num_samples: int = 1000, **kwargs: Any) -> dict[str, Array]:
        return self._restored.predict(checked(rng_key), args, kwargs, count(num_samples, "num_samples"))

    @cached_property
    def _summary(self) -> Any:
        import pandas as pd

        return pd.DataFrame(**self._saved["summary"])

    def observation_weights(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        if args or kwargs or self._saved["observation_weights"] is None:
            raise GVIError(self._without_data)
        return {name: weights.copy() for name, weights in self._saved["observation_weights"].items()}

    @property
    def _axes(self) -> dict[str, Any]:
        return self._saved["record"]["axes"]

    @property
    def _description(self) -> dict[str, str]:
        return self._saved["description"]

    def _page(self) -> Page:
        return Page(self._saved["heading"], self._summary, self._saved["paragraphs"])

    def save(self, path: PathLike) -> None:
        write_archive(path, "posterior", self._saved)
