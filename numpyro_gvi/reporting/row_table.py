"""One site's rows as a data frame, under the user's labels."""

from typing import Any

import numpy as np

from numpyro_gvi.errors import GVIError, attempt
from numpyro_gvi.result.expectations import expectations
from numpyro_gvi.result.serving import Serving
from numpyro_gvi.result.tails import tail_probabilities
from numpyro_gvi.tracing.row_names import index_for


def frame_of(columns: dict[str, np.ndarray], labels: np.ndarray | None, axes: Any) -> Any:
    """A line for each value, and a level of the index for each axis. A row's number serves all its values."""
    import pandas as pd

    shape = max((own.shape for own in columns.values()), key=len)
    levels = [pd.RangeIndex(size) for size in shape or (1,)]
    if labels is not None:
        levels[0] = pd.Index(labels)
    names = [*axes, *[None] * len(levels)][: len(levels)]
    index = pd.MultiIndex.from_product(levels, names=names) if len(levels) > 1 else levels[0].rename(names[0])
    return pd.DataFrame(
        {
            name: np.broadcast_to(own.reshape(own.shape + (1,) * (len(shape) - own.ndim)), shape).flatten()
            for name, own in columns.items()
        },
        index,
        # A float32 prints its rounding.
        dtype=float,
    )


def row_table(serving: Serving, name: str, weights: np.ndarray) -> Any:
    found = expectations(serving, name)
    tails = attempt(lambda: tail_probabilities(serving, [name])[name])
    # A likelihood that has no normalised density, or no draws, has no tails.
    if isinstance(tails, GVIError | NotImplementedError):
        tails = np.full_like(weights, np.nan)
    elif isinstance(tails, Exception):
        raise tails
    columns = {
        "value": found.values,
        "prediction": found.predictions,
        "weight": weights,
        "tail_probability": tails,
        "leverage": found.leverages,
    }
    labels = index_for(~np.isnan(found.values), found.values, serving.columns)
    return frame_of(columns, labels, serving.model.layout.axes[name])
