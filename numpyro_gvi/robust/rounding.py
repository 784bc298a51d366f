"""Data that were rounded about as coarsely as their noise, as scores and whole millimetres are.

Many such rows can be fitted exactly, and a robust loss would shrink the noise onto them. So the rows are
judged with each value put at random within its rounding, and the sound ones then get the log-loss.
"""

import math

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.losses.row_rules import COLLAPSED, rounding_step
from numpyro_gvi.robust.screening import Screened
from numpyro_gvi.robust.surprise import Rows, most_by_chance, surprises_at
from numpyro_gvi.tracing.data_checks import observed_values

# A typical row's density times the step is above this if a Normal's sd is under 1.4 steps.
_COARSE = 0.22
# A row with less weight than this is far from the fit, however it was rounded.
_FAR = 0.01
# In steps: within so many of the middle, floats keep a value this close to its place.
_NEAR_STEPS, _OFF_THE_GRID = 20, 0.01


def _is_a_grid(values: np.ndarray, step: float) -> bool:
    """Replicates that agree are tied too, but their gaps say nothing of the rounding."""
    steps = (values - np.quantile(values, 1 / 2, method="lower")) / step
    is_near = np.abs(steps) < _NEAR_STEPS
    return bool(np.mean(np.abs(steps - np.round(steps))[is_near] < _OFF_THE_GRID) > 3 / 4)


class Rounding:
    """Of the continuous ``sites``, as they look from a robust start at ``loc``. ``plain`` fits all rows."""

    def __init__(self, energy: Energy, sites: list[str], loc: np.ndarray, plain: np.ndarray) -> None:
        #: What spreads the values over their steps, at each site whose noise is not much wider than those.
        self.blur: Rows = {}
        self._steps: dict[str, float] = {}
        #: Whether the noise has collapsed, so that the rows may have none.
        self.is_exact = False
        observed = observed_values(energy.model, energy.inputs.data)
        for name, rows in energy.at(loc[None], lambda all_: {k: all_.rows[k] for k in sites}).items():
            site, counted = energy.layout.observed[name], rows.counts[0] > 0
            if site.has_atoms or site.event_shape:
                continue
            values = np.broadcast_to(observed[name], site.shape)
            if not (step := rounding_step(values[counted])) or not _is_a_grid(values[counted], step):
                continue
            sharpness = np.median(rows.log_densities[0][counted]) + math.log(step)
            if not sharpness < math.log(_COARSE):
                noise = step * (np.random.default_rng(0).random(site.shape) - 1 / 2).astype(energy.dtype)
                trial = energy.with_rules(blur=energy.objective.rules.blur | {name: noise}).at(plain[None])
                # A value at the end of its support moves inwards.
                self.blur[name] = np.where(np.isfinite(trial.rows[name].log_densities[0]), noise, -noise)
                self._steps[name] = step
                self.is_exact |= not sharpness < math.log(COLLAPSED)

    def explains_the_ties(self, blurred: tuple[Energy, np.ndarray], exact: tuple[Energy, np.ndarray]) -> bool:
        """Not if most of the rows that the ``exact`` fit gives up are also far from the ``blurred`` one."""
        return 2 * self._far(*blurred) < self._far(*exact)

    def with_near_ones_back(self, found: Screened) -> Screened:
        """A row is an outlier only if both ends of its step would be."""
        energy, outliers, weights = found.surprises.energy, dict(found.outliers), dict(found.weights)
        blur = energy.objective.rules.blur
        for name, step in self._steps.items():
            for end in (-step / 2, step / 2):
                moved = energy.with_rules(blur=blur | {name: blur[name] - self.blur[name] + end})
                (there,) = surprises_at(moved, [name], found.fit.loc[None])[name]
                is_near = there < most_by_chance(energy, name)
                outliers[name], weights[name] = outliers[name] & ~is_near, np.where(is_near, 1, weights[name])
        return found._replace(outliers=outliers, weights=weights)

    def _far(self, energy: Energy, loc: np.ndarray) -> int:
        rows = energy.following(loc, loc[None])[0].at(loc[None]).rows
        return sum(np.sum(~(rows[k].log_weights > math.log(_FAR)) & (rows[k].counts > 0)) for k in self.blur)
