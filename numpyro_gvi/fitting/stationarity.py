"""Deciding from the iterates that a fit has settled.

The iterates of a stochastic optimiser circle the optimum. Once they are stationary, their average is the
estimate. A wide circle biases that average, so the step is lowered until the circle is small and a lower
step no longer moves the average. The fit stops when the average's Monte Carlo error is small against the
posterior's sd. The scheme is that of FASO and RAABBVI, in the VIABEL library.
"""

from typing import NamedTuple

import numpy as np

from numpyro_gvi.problem.monitor import Reading

#: The most that the iterates may scatter: in pairs of sds for a mean, and in logs for an sd.
CALM = 0.06
#: The most bias that the step size may leave, in the same units.
UNBIASED = 0.008
# The losses are judged by the medians of this many stretches, which a rare huge loss cannot move.
_STRETCHES = 16
# A smaller fall changes no sd by much; the second term is float32's rounding of a large objective.
_SMALL_FALL, _ROUNDING = 0.01, 1e-6
# Halves that differ by this many of their own sds have a split R-hat of about 2.
_APART = 2.5
# In the units of `CALM`: a drift that matters, and one that matters only if it does not slow down.
_DRIFT, _CREEP, _UNSLOWED = 0.02, 1e-4, 0.6
# Among hundreds of readings, one in this many passes any limit by chance.
_BY_CHANCE = 50
# The Monte Carlo error to reach by step 4,000, and the most that later steps will accept.
_PRECISE, _PRECISE_UNTIL, _LOOSEST = 0.004, 4000, 0.05


class Stationarity(NamedTuple):
    stationary: bool
    #: The iterates' scatter, and their average's Monte Carlo error, in the units of `CALM`.
    scatter: float
    error: float
    #: For each reading: its average, the unit of its errors, and the average's error in that unit.
    average: np.ndarray
    units: np.ndarray
    errors: np.ndarray

    def bias(self, earlier: "Stationarity", lowered_by: float) -> float:
        """What is left of a bias that is proportional to the step, given the verdict at a larger step."""
        if earlier.average.shape != self.average.shape:
            return 0.0
        shift = np.abs(self.average - earlier.average) / self.units - 2 * np.hypot(
            self.errors, earlier.errors
        )
        # Among hundreds of readings, a few pass two standard errors by chance.
        return float(np.sort(np.append(shift, 0))[-1 - len(shift) // _BY_CHANCE]) / (lowered_by - 1)


def tolerance(steps: int) -> float:
    """The error that is small enough. A noisy objective would take for ever to reach the first value."""
    return float(np.clip(_PRECISE * steps / _PRECISE_UNTIL, _PRECISE, _LOOSEST))


def is_falling(losses: np.ndarray) -> bool:
    """Whether the objective is still going down by more than its noise, and by enough to matter."""
    if len(losses) < _STRETCHES:
        return True
    means = np.median(losses[len(losses) % _STRETCHES :].reshape(_STRETCHES, -1).astype(float), 1)
    first, second = np.array_split(means, 2)
    noise = np.sqrt(np.mean(np.diff(means) ** 2) / 2) * np.sqrt(1 / len(first) + 1 / len(second))
    # In a fall over orders of magnitude, the first drop would pass for noise.
    noise *= first.min() <= second.max()
    return bool(first.mean() - second.mean() > 3 * noise + _SMALL_FALL + _ROUNDING * abs(second.mean()))


def has_no_width(readings: Reading) -> bool:
    """Whether some sd has shrunk to where floats cannot tell the draws from their mean."""
    resolution = np.finfo(readings.sd.dtype).eps * np.maximum(np.abs(readings.mean), 1e-7)
    return bool(len(readings.sd) and np.any(readings.sd[-1] < 2 * resolution[-1]))


def _worst(values: np.ndarray) -> float:
    """Nearly the largest: among hundreds of noisy estimates, the very largest is mostly noise."""
    return float(max(np.quantile(values, 0.9), values.max() / 3)) if values.size else 0.0


def _moving(series: np.ndarray) -> np.ndarray:
    """Which columns have halves that differ by much more than their own scatter, as split R-hat asks."""
    first, second = np.array_split(series, 2)
    shift = np.abs(first.mean(0) - second.mean(0))
    within = np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / 2)
    # A drift that is small may still be on a long way, unless it is slowing down.
    keeps_pace = np.abs(second[-1] - second[0]) > _UNSLOWED * np.abs(first[-1] - first[0])
    return (shift > _APART * within) & ((shift > _DRIFT) | (keeps_pace & (shift > _CREEP)))


@np.errstate(invalid="ignore")  # The sd of an improper posterior overflows.
def assess_window(readings: Reading, losses: np.ndarray) -> Stationarity:
    """Assess a window of at least eight readings."""
    mean, sd, params = (np.asarray(part, float) for part in readings)
    spread = sd.min(0) > 1e-7 * np.abs(mean).max(0, initial=0)
    series = np.hstack([mean[:, spread], np.log(sd[:, spread]), mean[:, ~spread], params])
    # A mean matters half as much as a log sd: 0.01 sd off is as good as 0.5% too wide.
    units = np.concatenate([2 * sd[:, spread].mean(0), np.ones(spread.sum())])
    # A point estimate has no sd, so it is measured against a tenth of its size.
    units = np.concatenate([units, 0.1 * np.maximum(np.abs(series[:, len(units) :]).mean(0), 1)])
    scaled = series / units
    moving = _moving(scaled)
    stationary = moving.sum() <= moving.size // _BY_CHANCE and not is_falling(losses)
    batches = ([part.mean(0) for part in np.array_split(scaled, count)] for count in (4, 8))
    errors = np.maximum(*(np.std(means, 0, ddof=1) / np.sqrt(len(means)) for means in batches))
    return Stationarity(
        bool(stationary), _worst(scaled.std(0)), _worst(errors), series.mean(0), units, errors
    )
