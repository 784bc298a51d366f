"""An energy in which some priors have given way to their wide twins. It runs the fit's own programs."""

from typing import Any, Self

import numpy as np

from numpyro_gvi.adversary.beliefs import Beliefs, Twins
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.energy.programs import Evaluation, Expansion
from numpyro_gvi.tracing.wide_prior import doubted_names


class Released(Energy):
    """``energy`` with the twin at each ``free`` coordinate, and elsewhere the prior as it was written."""

    def __init__(self, energy: Energy, beliefs: Beliefs, twins: Twins, free: np.ndarray) -> None:
        vars(self).update(vars(energy), _evaluate=self._evaluated, _expand=self._expanded)
        self._plain, self._release = energy, (beliefs, twins, free)
        doubted = doubted_names(energy.model.fn)
        replaced = [k for k, own in beliefs.places.items() if k in doubted or free[own].any()]
        self._is_kept = np.array([name not in replaced for name in self.sites], self.dtype)
        self._parts = [(self.sites.index(name), beliefs.flags([name])) for name in replaced]

    def changed(self, **inputs: Any) -> Self:
        return type(self)(self._plain.changed(**inputs), *self._release)

    @property
    def _has_curvature(self) -> bool:  # type: ignore[override]
        return self._plain._has_curvature

    def _stand_ins(self, weights: np.ndarray, points: Any, ways: Any) -> list[np.ndarray]:
        """The value, the gradient and the Hessian's products of what replaces the term's priors."""
        beliefs, twins, free = self._release
        is_read = np.any([0 * free, *(flags for place, flags in self._parts if weights[place])], 0)
        wide, found = np.flatnonzero(is_read & free), [np.zeros(len(points)), 0.0 * ways, 0.0 * ways]
        value, slope, curvature = twins.only(wide).at(points[:, wide])
        found[0], found[1][:, wide], found[2][:, wide] = value.sum(1), slope, curvature * ways[:, wide]
        if (kept := is_read & ~free).any():
            found = [
                one + other for one, other in zip(found, beliefs.expansion(kept, points, ways), strict=True)
            ]
        return [part.astype(self.dtype) for part in found]

    def _evaluated(self, form: Any, leaves: Any, points: Any, weights: Any, well: Any) -> Evaluation:
        found = self._plain._evaluate(form, leaves, points, weights * self._is_kept, well)
        value, gradient, _ = self._stand_ins(weights, np.asarray(points), np.zeros(points.shape, self.dtype))
        parts = np.array(found.parts)
        parts[:, -1] += value
        return found._replace(parts=parts, gradient=np.asarray(found.gradient) + gradient)

    def _expanded(self, form: Any, leaves: Any, point: Any, weights: Any, vectors: Any) -> Expansion:
        found = self._plain._expand(form, leaves, point, weights * self._is_kept, vectors)
        _, gradients, products = self._stand_ins(weights, np.tile(point, (len(vectors), 1)), vectors)
        return found._replace(
            gradient=np.asarray(found.gradient) + gradients[0], products=np.asarray(found.products) + products
        )
