"""Users' readings, as float64 with NaN for what is missing."""

from typing import Any

import numpy as np

from numpyro_gvi.errors import GVIError


def as_numbers(values: Any, name: str) -> np.ndarray:
    """A copy. None, ``pd.NA`` and masked entries become NaN."""
    try:
        array = np.ma.asarray(values)
        if array.dtype == object:
            import pandas as pd

            array = np.ma.array(np.where(pd.isna(array.data), np.nan, array.data), float, mask=array.mask)
    except (TypeError, ValueError) as error:
        raise GVIError(f"{name} must be an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise GVIError(f"{name} must be real numbers, not of type {array.dtype}.")
    return np.array(np.ma.filled(array.astype(float), np.nan))


def as_series(readings: Any, first_position: int = 0) -> np.ndarray:
    """Readings of shape ``(n,)`` or ``(n, d)``, none of them infinite."""
    series = as_numbers(readings, "The readings")
    if series.ndim not in (1, 2) or 0 in series.shape[1:]:
        raise GVIError(f"The readings must have shape (n,) or (n, d), not {series.shape}.")
    refuse_any(np.isinf(series), first_position, "is infinite")
    return series


def refuse_any(faulty: np.ndarray, first_position: int, fault: str) -> None:
    if faulty.any():
        raise GVIError(
            f"The reading at position {first_position + np.argwhere(faulty)[0, 0]} {fault}, so no reading "
            "of this call was taken. Pass NaN in its place to skip it."
        )
