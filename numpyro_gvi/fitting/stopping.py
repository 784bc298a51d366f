"""Deciding from the iterates that a fit has settled.

The iterates of a stochastic optimiser circle the optimum. Once they are stationary, their average is the
estimate; the step is lowered until they circle closely, as a wide circle biases the average; and the fit
stops when the average's Monte Carlo error is small against the posterior's sd. This follows Dhaka and
others (2020), Robust, accurate stochastic optimization for variational inference.
"""

from typing import NamedTuple

import numpy as np

from numpyro_gvi.fitting.monitor import Reading

#: The most that the iterates may scatter: in sds for a mean, and in logs for an sd.
CALM = 0.06


class Verdict(NamedTuple):
    stationary: bool
    #: The iterates' scatter, and their average's Monte Carlo error, in the units of `CALM`.
    scatter: float
    error: float


def tolerance(steps: int) -> float:
    """The error that is small enough. A noisy objective would take for ever to reach the first value."""
    return float(np.clip(0.004 * steps / 4000, 0.004, 0.05))


def is_falling(losses: np.ndarray) -> bool:
    """Whether the objective is still going down by more than its noise, and by enough to matter."""
    if len(losses) < 16:
        return True
    means = np.median(losses[len(losses) % 16 :].reshape(16, -1).astype(float), 1)
    first, second = np.array_split(means, 2)
    noise = np.sqrt(np.mean(np.diff(means) ** 2) / 2) * np.sqrt(1 / len(first) + 1 / len(second))
    return bool(first.mean() - second.mean() > 3 * noise + 0.01 + 1e-6 * abs(second.mean()))


def _worst(values: np.ndarray) -> float:
    """Nearly the largest: among hundreds of noisy estimates, the very largest is mostly noise."""
    return float(max(np.quantile(values, 0.9), values.max() / 3)) if values.size else 0.0


def _moving(series: np.ndarray) -> np.ndarray:
    """Which columns have halves that differ by much more than their own scatter, as split R-hat asks."""
    first, second = np.array_split(series, 2)
    shift = np.abs(first.mean(0) - second.mean(0))
    within = np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / 2)
    # A drift that is small may still be on a long way, unless it is slowing down.
    keeps_pace = np.abs(second[-1] - second[0]) > 0.6 * np.abs(first[-1] - first[0])
    return (shift > 2.5 * within) & ((shift > 0.02) | (keeps_pace & (shift > 1e-4)))


def judge(readings: Reading, losses: np.ndarray) -> Verdict:
    """Assess a window of at least eight readings."""
    mean, sd, params = (np.asarray(part, float) for part in readings)
    spread = sd.min(0) > 1e-7 * np.abs(mean).max(0, initial=0)
    # A mean matters half as much as a log sd: 0.01 sd off is as good as 0.5% too wide.
    scaled = np.hstack([mean[:, spread] / (2 * sd[:, spread].mean(0)), np.log(sd[:, spread])])
    unscaled = np.hstack([mean[:, ~spread], params])
    moving = _moving(np.hstack([scaled, unscaled]))
    stationary = moving.sum() <= moving.size // 50 and not is_falling(losses)
    # A point estimate has no sd, so its scatter is measured against a tenth of its size.
    scaled = np.hstack([scaled, unscaled / (0.1 * np.maximum(np.abs(unscaled).mean(0), 1))])
    errors = [
        np.std([part.mean(0) for part in np.array_split(scaled, count)], 0, ddof=1) / np.sqrt(count)
        for count in (4, 8)
    ]
    return Verdict(bool(stationary), _worst(scaled.std(0)), _worst(np.maximum(*errors)))
