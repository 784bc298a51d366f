"""A smooth convex objective's minimum over mixtures, by Newton's method on a logarithmic barrier."""

from collections.abc import Iterator

import numpy as np
import scipy

from numpyro_gvi.divergences.conjugates import Vector
from numpyro_gvi.divergences.smooth_forms import Smooth

WeightedForms = list[tuple[float, Smooth]]

_BARRIERS = 4.0 ** -np.arange(26)
_NEWTON_STEPS = 50


def central_path(loss: Vector, terms: WeightedForms, members: np.ndarray) -> Iterator[tuple[Vector, float]]:
    """Ever better weights of the members, each with the blur at which it was found."""
    weights, total = np.full(len(members), 1 / len(members)), sum(weight for weight, _ in terms)
    for barrier in _BARRIERS * max(np.ptp(members @ loss), total):
        for _ in range(_NEWTON_STEPS if len(members) > 1 else 0):
            weights, decrement = _newton_step(loss, terms, members, weights, barrier, barrier / total)
            if not decrement > 1e-14 * barrier:
                break
        yield weights, barrier / total


def _newton_step(
    loss: Vector, terms: WeightedForms, members: np.ndarray, weights: Vector, barrier: float, blur: float
) -> tuple[Vector, float]:
    def gradient(at: Vector) -> Vector:
        slopes = members @ sum((weight * term.gradient(at @ members, blur) for weight, term in terms), loss)
        return slopes - at @ slopes + barrier * (len(at) - 1 / at)

    # The step is relative to the weights, which keeps the system well scaled as some of them vanish.
    scaled, hessian = weights[:, None] * members, barrier * np.eye(len(weights))
    for weight, term in terms:
        own = term.hessian(weights @ members, blur)
        hessian += weight * (scaled * own if own.ndim == 1 else scaled @ own) @ scaled.T
    system = np.block([[hessian, weights[:, None]], [weights, 0]])
    step = weights * np.linalg.solve(system, np.append(-weights * gradient(weights), 0))[:-1]
    decrement = -float(step @ gradient(weights))
    if not decrement > 0:
        return weights, 0.0

    # Slopes keep their digits long after values have lost theirs.
    def slope(length: float) -> float:
        return float(step @ gradient(weights + length * step))

    longest = 0.99 / max(0.99, np.max(-step / weights))
    moved = weights + step * (
        longest if slope(longest) <= 0 else scipy.optimize.brentq(slope, 0, longest, xtol=1e-4)
    )
    return moved / moved.sum(), decrement
