"""Importance-weighted means for each row, and Pareto smoothing from either generation of ArviZ."""

from typing import Any, Self

import numpy as np
from scipy.special import logsumexp

# A row's weights need no smoothing if the largest is within this of their mean, in logs.
_HARMLESS = 1.0
#: A mean that rests on fewer draws than this is too low by an unknown amount.
FEWEST_EFFECTIVE = 10


def _log_sums(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over the first axis, the logs of the sum, of the sum of squares and of the largest."""
    top = logs.max(0)
    terms = np.exp(logs - np.where(np.isfinite(top), top, 0))
    top = top.astype(float)
    return top + np.log(terms.sum(0)), 2 * top + np.log(np.einsum("ij,ij->j", terms, terms)), top


class Average:
    """Each row's weighted mean over draws that come in blocks. ``is_log`` averages logs as densities."""

    def __init__(self, is_log: bool) -> None:
        self._is_log, self._count = is_log, 0
        # The logs of the weights' sum and largest, and of the weighted densities' sum and sum of squares.
        self._mass: Any = -np.inf
        self._top = self._sum = self._squares = self._mass
        self._mean: Any = 0.0

    @np.errstate(all="ignore")
    def add(self, values: np.ndarray, log_weights: np.ndarray | None = None) -> Self:
        """Both have the draws first."""
        log_weights = np.zeros((len(values), 1), values.dtype) if log_weights is None else log_weights
        (mass, _, top), before = _log_sums(log_weights), self._mass
        self._mass, self._top = np.logaddexp(before, mass), np.maximum(self._top, top)
        self._count += len(values)
        if self._is_log:
            total, squares, _ = _log_sums(values + log_weights)
            self._sum, self._squares = np.logaddexp(self._sum, total), np.logaddexp(self._squares, squares)
        else:
            own = np.sum(np.exp(log_weights - top.astype(values.dtype)) * values, 0, dtype=float)
            self._mean = self._mean * np.exp(before - self._mass) + own * np.exp(top - self._mass)
        return self

    @property
    @np.errstate(all="ignore")
    def scores(self) -> np.ndarray:
        return self._sum - self._mass if self._is_log else self._mean

    @property
    @np.errstate(all="ignore")
    def is_thin(self) -> np.ndarray:
        """Whether a log score rests on too few draws."""
        return np.zeros(len(self.scores), bool) | (self._squares - 2 * self._sum > -np.log(FEWEST_EFFECTIVE))

    @property
    @np.errstate(all="ignore")
    def is_uneven(self) -> np.ndarray:
        """Whether the weights need smoothing. Those of an ignored row are all but constant."""
        return ~(self._top - self._mass + np.log(self._count) <= _HARMLESS)


def pareto_smoothed(log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log-weights and Pareto k for each row of draws. A row with a ratio that is not finite has k = ∞."""
    finite = np.isfinite(log_ratios).all(-1)
    log_weights, pareto_k = np.where(finite[:, None], log_ratios, 0.0), np.full(len(finite), np.inf)
    for row in np.flatnonzero(finite):
        own = log_weights[row].astype(float)
        log_weights[row], pareto_k[row] = _smoothed(own - logsumexp(own))
    return log_weights, pareto_k


def _smoothed(log_ratios: np.ndarray) -> tuple[np.ndarray, float]:
    import arviz as az

    with np.errstate(all="ignore"):
        if hasattr(az, "psislw"):
            log_weights, k = az.psislw(log_ratios)
        else:
            from arviz_stats.base import array_stats

            try:
                # This one takes a log-likelihood, and negates it.
                log_weights, k = array_stats.psislw(-log_ratios)
            except ValueError:
                return log_ratios, np.inf
    return (log_weights, float(k)) if np.isfinite(k) else (log_ratios, np.inf)
