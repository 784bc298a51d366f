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
from numpyro_gvi.fitting.search import Rival, Start
from numpyro_gvi.tracing.contamination import outlying_names
from numpyro_gvi.tracing.layout import SMALL_SITE

# A coordinate is held if, an sd away, its prior pulls with this share of the whole force.
_HELD = 0.05
# All rays cost no more than this in rows and coordinates, if each can still have the fewest points.
_BUDGET, _FEWEST_POINTS, _MOST_POINTS, _FEWEST_RAYS = 1e7, 48, 1024, 4
# How far a ray goes: in sds on the real line, and in logs or logits elsewhere.
_FURTHEST_SDS, _FURTHEST_LOG = 1e10, 24.0
# A rate shows only if its amplitude is not 0. So the other held coordinates are also moved, by so many sds.
_ASIDE = (0.3, -0.3, 0.01, -0.01)
# In nats: a fall along a ray that is worth a new fit. So many of the lowest get one.
_DIP, _TRIES = 2.0, 2
# In nats: a mode with so much less mass gets no Gaussian, which on rough ground is slow to fail.
_HOPELESS = 10.0
# From one minimum to one that is better by so many nats, and so many times.
_BETTER, _MOST_MOVES = 1.0, 4
# In sds: a fit that ends nearer has come back.
_APART = 3.0
# A row begins to lose weight where so few rows would be as surprising by chance.
_BY_CHANCE = 0.1

Fit = TypeVar("Fit")


def _held(fit: Settled) -> np.ndarray:
    """The coordinates worth a ray, the most firmly held first. A large site's need heavy tails."""
    energy, layout, latents = fit.energy, fit.energy.layout, fit.energy.layout.latents
    names = sorted(layout.parentless, key=lambda k: latents[k].size)
    # Where groups may be wild, a spread's two modes are weighed with those groups.
    names = [k for k in names if k not in layout.bounded] if outlying_names(energy.model.fn) else names
    points = fit.loc + np.array([[-1], [1], [1e3]]) * fit.sd
    behind, ahead, far = np.abs(energy.gradients(points, np.isin(energy.sites, names))) * fit.sd
    effects = [name for name in layout.effects if latents[name].is_multiplied]
    few = layout.indices(k for k in names if latents[k].size <= SMALL_SITE and k not in effects)
    own, share = layout.indices(names), np.maximum(ahead, behind)
    own = own[(share[own] > _HELD) & (np.isin(own, few) | (far[own] < share[own] / 10))]
    return own[np.argsort(-np.minimum(share[own], 0.5), stable=True)]


def _ridges(fit: Settled, axes: np.ndarray) -> np.ndarray:
    """For each axis, the way along which the other coordinates make up for it, to first order."""
    if fit.nest:
        ways = fit.nest.surrogate.offsets(fit.nest.surrogate.whitened(axes))
    else:
        # The Gaussian's own covariance is too rough to follow for thousands of sds.
        hessian = np.nan_to_num(fit.energy.expansion(fit.loc, fit.root.T).products @ fit.root)
        ways = (fit.root @ np.linalg.lstsq(hessian, (axes @ fit.root).T)[0]).T
    return ways / np.sum(ways * axes, 1, keepdims=True)


def _rays(fit: Settled, held: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """A coordinate, an origin and a way, the likeliest to pay first."""
    axes = 1.0 * (held[:, None] == np.arange(len(fit.loc)))
    for place, *ways in zip(held, axes, _ridges(fit, axes), strict=True):
        yield from ((place, fit.loc, way) for way in ways if np.isfinite(way).all())
    for aside in _ASIDE if 1 < len(held) <= SMALL_SITE else ():
        for place, axis in zip(held, axes, strict=True):
            yield place, fit.loc + aside * fit.sd * (axes.sum(0) - axis), axis


def _stops(fit: Settled, place: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Distances along a ray, and the log of the width that a minimum may have at each."""
    layout = fit.energy.layout
    if place not in layout.indices(name for name, own in layout.latents.items() if own.is_linear):
        logs = np.linspace(0, _FURTHEST_LOG, min(count, _FEWEST_POINTS))
        return logs, 0 * logs
    near = max(count // 4, count - _FEWEST_POINTS)
    sds = np.r_[np.linspace(0, 4, near, endpoint=False), np.geomspace(4, _FURTHEST_SDS, count - near)]
    return fit.sd[place] * sds, np.log(np.hypot(sds, 1))


def _ranked(values: np.ndarray) -> np.ndarray:
    """Two scores for each stop, of which the least marks the lowest dip, and the sharpest."""
    # Far out, rounding alone makes dips.
    least = _DIP + 1e-3 * np.abs(values - values[0])
    # A ray may begin a little off its own minimum, and the fall to that is no dip.
    least[: np.argmin(np.append(np.diff(values) < 0, False)) + 1] = np.inf
    sides = np.pad(values, 2, constant_values=-np.inf)
    falls = np.maximum.accumulate(values) - values, np.minimum(sides[:-4], sides[4:]) - values
    return np.where(np.array(falls) > least, [values, -falls[1]], np.inf)


def _dips(fit: Settled) -> list[tuple[int, np.ndarray]]:
    """Coordinates, each with a point beyond a rise. A sharp dip may be high only for want of a refit."""
    energy, held = fit.energy, _held(fit)
    if not len(held):
        return []
    # At their mean, a hierarchy's effects would favour any scale that fits them more closely.
    spreads = np.zeros((1, len(fit.loc)))
    if fit.nest:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(fit.nest.surrogate.unit))
        spreads = fit.nest.surrogate.offsets(np.stack([signs, -signs]))
        spreads[:, held] = 0
    affordable = _BUDGET / energy.price / len(spreads)
    most = max(_FEWEST_RAYS, int(affordable / _FEWEST_POINTS))
    rays, found = list(_rays(fit, held[:most]))[:most], dict[tuple[int, int], tuple[float, np.ndarray]]()
    count = int(np.clip(affordable / len(rays), _FEWEST_POINTS, _MOST_POINTS)) // 2
    for place, origin, way in rays:
        distances, log_widths = _stops(fit, place, count)
        for points in (origin + distances[:, None] * side for side in (way, -way)):
            values = np.mean([energy.values(points + spread) for spread in spreads], 0) - log_widths
            for kind, scores in enumerate(_ranked(values)):
                if scores.min() < found.get((kind, place), (np.inf,))[0]:
                    found[kind, place] = scores.min(), points[scores.argmin()]
    order = sorted(found, key=lambda key: (key[0], found[key][0]))
    lowest, sharpest = ([(key[1], found[key][1]) for key in order if key[0] == kind] for kind in (0, 1))
    return lowest[:_TRIES] + sharpest[:1]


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
    with np.errstate(all="ignore"):  # Probes lead to where the energy is not finite.
        lifts = fit.nest.lifts() if fit.nest else 0 * fit.loc
    if lifts.any():
        yield lifts > 0, fit.loc + lifts
    # A solver may never end at wild values.
    can_roam = energy.model.has_forward_mode and not energy.objective.redescends(energy.layout)
    with np.errstate(all="ignore"):
        dips = _dips(fit) if can_roam and (fit.nest or fit.root.ndim == 2) else []
    yield from dips


def far_fits(fit: Settled, nests: bool | None = None) -> Iterator[Settled]:
    """Other minima of the fit's energy, better or worse."""
    for places, point in _origins(fit):
        worst = fit.energy.values(fit.loc[None])[0] - fit.log_volume + _HOPELESS
        other = from_its_mode(fit.energy, point, fit.root / 10, nests, worst)
        if other and np.any((abs(other.loc - fit.loc) > _APART * np.minimum(fit.sd, other.sd))[places]):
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
