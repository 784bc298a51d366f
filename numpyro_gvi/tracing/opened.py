"""A model whose own copies of its observed values are data too.

It may compute them from its arguments, as differences or logs, or read them from a global.
"""

import copy
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_gvi.foundation.jaxprs import evaluated
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.plates import Sites


class _OpenedModel(BoundModel):
    """Its data are the ``given`` model's, and then a value for each of these variables of its trace."""

    def __init__(self, given: BoundModel, frozen: Any, count: int, variables: list[int]) -> None:
        vars(self).update({name: own for name, own in vars(given).items() if name != "_hash"})
        self._given, self._count, self.frozen, self.whole = given, count, copy.copy(frozen), self

        def compute(*inputs: Any) -> list[Array]:
            end = count + len(variables)
            opened = dict(zip(variables, inputs[count:end], strict=True))
            return evaluated(frozen.traced, [*inputs[:count], *inputs[end:]], opened)[1]

        self.frozen.compute, self.key = compute, (*given.key, id(frozen), *variables)

    def verify(self) -> None:
        self._given.verify()

    def _executed(self, data: Data, *args: Any, **kwargs: Any) -> Sites:
        return self._given._executed(data[: self._count], *args, **kwargs)


def opened(model: BoundModel, data: Data, sites: list[str], share: float) -> tuple[BoundModel, Data]:
    """With each array as data that no latent moves, and that holds this share of a site's values."""
    if (frozen := model.frozen) is None:
        return model, data
    known, results = evaluated(frozen.traced, [*map(jax.numpy.asarray, data)], {})
    values = [np.asarray(own) for name in sites if (own := frozen.value_of(name, results)) is not None]
    copies = {
        variable: np.asarray(array)
        for variable, array in [*known.items()][len(data) :]
        if any(np.isin(own.astype(array.dtype), array).mean() >= share for own in values if np.ndim(array))
    }
    if not copies:
        return model, data
    return _OpenedModel(model, frozen, len(data), list(copies)), (*data, *copies.values())
