"""How far a guide's medians and intervals are from the optimum's, site by site."""

from typing import NamedTuple

import numpy as np

#: The most that a median may be off, in sds, and the largest factor between two intervals' widths.
LARGEST_SHIFT, LARGEST_FACTOR = 0.2, 1.2
_LEVELS = (0.05, 0.5, 0.95)
# A Normal's 90% interval, in sds.
_WIDTH_IN_SDS = 3.29


def quantiles(draws: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Along the first axis. Sorting rows is several times as fast as NumPy's own weighted quantiles."""
    rows, levels = np.ascontiguousarray(draws.T, float), np.array(_LEVELS)
    if weights is None:
        return np.sort(rows)[..., (levels * len(draws)).astype(int)].T
    order = np.argsort(rows)
    places = np.sum(np.cumsum(weights[order], -1)[..., None, :] < levels[:, None] * weights.sum(), -1)
    return np.take_along_axis(rows, np.take_along_axis(order, np.minimum(places, len(draws) - 1), -1), -1).T


class Misfit(NamedTuple):
    """For each watched element of one site."""

    shift: np.ndarray
    width: np.ndarray
    #: The two above, as shares of their limits, and those shares' standard errors.
    excess: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, guide: np.ndarray, optimum: np.ndarray, parts: np.ndarray | None = None) -> "Misfit":
        """From quantiles. ``parts`` has those of independent parts of the optimum's draws."""
        # A constant has no width, and the quantiles of a step function jump.
        judged = np.all(np.diff(guide, axis=0) > 0, 0) & np.all(np.diff(optimum, axis=0) > 0, 0)
        unit = np.where(judged, optimum[2] - optimum[0], np.inf)
        shift = np.where(judged, guide[1] - optimum[1], 0) / unit * _WIDTH_IN_SDS
        width = np.where(judged, (guide[2] - guide[0]) / unit, 1.0)
        limits = np.array([[LARGEST_SHIFT], [np.log(LARGEST_FACTOR)]])
        error = np.zeros((2, len(unit)))
        if parts is not None:
            scatter = np.stack([parts[:, 1].std(0) * _WIDTH_IN_SDS, (parts[:, 2] - parts[:, 0]).std(0)])
            error = np.where(judged, scatter, 0) / unit / np.sqrt(len(parts) - 1)
        return cls(shift, width, np.abs([shift, np.log(width)]) / limits, error / limits)

    def score(self, errors: float = 0.0) -> float:
        """Above 1 if the site fails, with so many standard errors added."""
        return float(np.max(self.excess + errors * self.error))

    def if_narrow(self) -> "Misfit":
        """With nothing held against the guide but intervals that are too narrow."""
        counts = np.stack([np.zeros(len(self.width)), self.width < 1])
        return self._replace(excess=self.excess * counts, error=self.error * counts)

    @property
    def by_chance(self) -> float:
        """The standard errors by which the worst of so many elements is off."""
        return float(np.sqrt(2 * np.log(len(self.shift))))

    def in_words(self, labels: list[str]) -> str:
        moved, stretched = np.argmax(self.excess, 1)
        if self.excess[0, moved] > self.excess[1, stretched]:
            way = "high" if self.shift[moved] > 0 else "low"
            return f"the median of {labels[moved]} is {abs(self.shift[moved]):.2g} sd too {way}"
        width = self.width[stretched]
        way = f"only {100 * width:.2g}% as wide" if width < 1 else f"{width:.3g} times as wide"
        return f"the 90% interval of {labels[stretched]} is {way} as it should be"
