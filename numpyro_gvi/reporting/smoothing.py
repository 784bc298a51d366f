"""Pareto-smoothed importance weights, from either generation of ArviZ."""

import numpy as np
from scipy.special import logsumexp

# A row's weights need no smoothing if the largest is within this of their mean, in logs.
_HARMLESS = 1.0


def pareto_smoothed(log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log-weights and Pareto k for each row of draws.

    The ratios of a row that a robust loss ignores are all but constant, and no tail can be fitted to them.
    Such rows are left as they are, with k = 0. A row with a ratio that is not finite has an infinite k.
    """
    finite = np.isfinite(log_ratios).all(-1)
    log_weights = np.where(finite[:, None], log_ratios, 0.0)
    log_weights -= log_weights.max(-1, keepdims=True)
    log_weights -= logsumexp(log_weights, -1, keepdims=True)
    pareto_k = np.where(finite, 0.0, np.inf)
    for row in np.flatnonzero(log_weights.max(-1) + np.log(log_weights.shape[-1]) > _HARMLESS):
        log_weights[row], pareto_k[row] = _smoothed(log_weights[row].astype(float))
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
