"""Minima far out along a coordinate that only its prior holds.

Near a fit the data may say nothing of a latent: a rate so high that its curve has died away, or the
coefficient of a tiny covariate under a Cauchy prior. The fit is then a true minimum, and passes any check
that stays near it, though one far off may have all the mass. So the energy is read along such coordinates.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.fitting.gaussian_fit import Settled, from_its_mode
from numpyro_gvi.fitting.rays import dips
from numpyro_gvi.fitting.search import Rival, Start

# In nats: a mode with so much less mass gets no Gaussian, which on rough ground is slow to fail.
_HOPELESS = 10.0
# From one minimum to one that is better by so many nats, and so many times.
_BETTER, _MOST_MOVES = 1.0, 4
# In sds: a fit that ends nearer has come back.
_APART = 3.0
# A row begins to lose weight where so few rows would be as surprising by chance.
_BY_CHANCE = 0.1

Fit = TypeVar("Fit")


def softened(energy: Energy, loc: np.ndarray, sites: list[str]) -> Energy:
    """The log-loss in place of a robust one, which is flat far away.

    Rows that surprise at ``loc`` get Student's weights, as they may be those that a far minimum explains.
    """
    plain, weights = energy.log_loss({k: np.ones(energy.layout.observed[k].shape) for k in sites}), {}
    for name, (own,) in plain.at(
        loc[None], lambda all_: {k: all_.rows[k].log_densities for k in sites}
    ).items():
        limit = np.log(own.size / _BY_CHANCE)
        weights[name] = limit / np.fmax(np.nanmedian(own) - own, limit)
    return energy.log_loss(weights)


def _origins(fit: Settled) -> Iterator[tuple[Any, np.ndarray]]:
    """Points that may lie in another minimum's basin, each after the coordinates that took it there."""
    energy = fit.energy
    if fit.nest and (lifts := fit.nest.lifts()).any():
        yield lifts > 0, fit.loc + lifts
    if not energy.objective.redescends(energy.layout) and (fit.nest or fit.root.ndim == 2):
        yield from dips(fit)


def are_apart(one: Settled, other: Settled, places: Any = slice(None)) -> bool:
    return bool(np.any((abs(other.loc - one.loc) > _APART * np.minimum(one.sd, other.sd))[places]))


def far_fits(fit: Settled, nests: bool | None = None) -> Iterator[Settled]:
    """Other minima of the fit's energy, better or worse."""
    for places, point in _origins(fit):
        worst = fit.energy.values(fit.loc[None])[0] - fit.log_volume + _HOPELESS
        other = from_its_mode(fit.energy, point, fit.root / 10, nests, worst)
        if other and are_apart(fit, other, places):
            yield other


def best_afar(
    first: Fit, others: Callable[[Fit], Iterable[Fit]], cost: Callable[[Fit], float]
) -> tuple[Fit, Fit | None]:
    """The fit of least ``cost`` to which the ``others`` lead, and the next best if there is one."""
    best, rivals = first, list[Fit]()
    for _ in range(_MOST_MOVES):
        for other in others(best):
            if cost(other) < cost(best) - _BETTER:
                best, rivals = other, [*rivals, best]
                break
            rivals.append(other)
        else:
            break
    return best, min(rivals, key=cost, default=None)


def past_flat_ground(fit: Settled, nests: bool | None = None) -> tuple[Settled, Rival | None]:
    """The fit of most mass, and the next best."""
    best, other = best_afar(fit, lambda own: far_fits(own, nests), lambda own: own.free_energy)
    return best, other and Rival(other.loc, other.sd, other.free_energy - best.free_energy)


def start_at(fit: Settled) -> Start:
    loc, root = (part.astype(fit.energy.dtype) for part in (fit.loc, fit.root))
    return Start(loc, root, loc[None], np.zeros(1))
