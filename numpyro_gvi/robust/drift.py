"""How the rows' surprises change with their weights, at the cost of a few gradients in place of a fit."""

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.robust.surprise import Rows, Surprises


class Drift:
    """Newton's steps from a fit of the log-loss, all with that fit's own curvature."""

    def __init__(self, surprises: Surprises) -> None:
        self._surprises, self._shift = surprises, np.zeros(len(surprises.fit.loc))
        # The few draws have a slope even at the optimum.
        self._at_rest = self._slope(surprises.fit.energy)
        with np.errstate(all="ignore"):
            self._unexplained = {
                name: np.where(own > 0, surprises.predictive[name] / own, 1)
                for name, own in surprises.at_centre.items()
            }

    def _slope(self, energy: Energy) -> np.ndarray:
        noise = self._surprises.with_scales_held[: energy.lanes]
        points, _, pull_back = self._surprises.frame(self._shift + noise)
        return pull_back(energy.gradients(points).astype(float)).mean(0)

    def step(self, weights: Rows) -> float:
        """Towards the fit with these weights. Gives the longest move, in sds."""
        step = self._at_rest - self._slope(self._surprises.energy.log_loss(weights))
        self._shift += step
        return float(np.abs(step).max())

    def surprises(self) -> tuple[Rows, Rows]:
        """`Surprises.predictive` and `Surprises.at_centre`, where the steps have led."""
        centre = {name: own[0] for name, own in self._surprises.at(self._shift[None]).items()}
        return {name: own * self._unexplained[name] for name, own in centre.items()}, centre
