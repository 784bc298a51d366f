"""Reading the energy far out along the coordinates that only their priors hold."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from numpyro_gvi.energy.energy import total
from numpyro_gvi.energy.scale_search import MOST_FOR_A_ROW
from numpyro_gvi.fitting.gaussian_fit import Settled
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
# In nats: a fall along a ray that is worth a new fit.
_DIP = 2.0
# The loss turns where it changes so many times as much as at a ray's ends, or as this share of itself.
_TURN, _ROUNDED = 10, 1e-5
# So many get a new fit: of the lowest dips, of the sharpest, and of the places where the loss turns.
_TRIES = (2, 1, 1)
# Each is first read more closely, twice over, at so many points.
_ZOOMS, _IN_A_ZOOM = 2, 32


class _Lead(NamedTuple):
    """A stretch of a ray. The lower its score, the better."""

    score: float
    ends: np.ndarray
    #: From the energy's parts at some points to the first and the last of those that matter.
    narrow: Callable[[np.ndarray], list[int]]


def _held(fit: Settled) -> np.ndarray:
    """The coordinates worth a ray, the most firmly held first. A large site's need heavy tails."""
    energy, layout, latents = fit.energy, fit.energy.layout, fit.energy.layout.latents
    names = sorted(layout.parentless, key=lambda k: latents[k].size)
    # Where groups may be wild, a spread's two modes are weighed with those groups.
    names = [k for k in names if k not in layout.bounded] if outlying_names(energy.model.fn) else names
    effects = [name for name in layout.effects if latents[name].is_multiplied]
    few = layout.indices(k for k in names if latents[k].size <= SMALL_SITE and k not in effects)
    # A solver runs backwards for its gradient, which fails just where a curve has died away.
    if energy.model.has_solver:
        return few
    points = fit.loc + np.array([[-1], [1], [1e3]]) * fit.sd
    behind, ahead, far = np.abs(energy.gradients(points, np.isin(energy.sites, names))) * fit.sd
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


def _about(place: int, count: int) -> list[int]:
    return [max(place - 1, 0), min(place + 1, count - 1)]


def _lowest(parts: np.ndarray) -> list[int]:
    return _about(int(total(parts).argmin()), len(parts))


def _steepest(parts: np.ndarray) -> list[int]:
    first = int(np.nan_to_num(np.abs(np.diff(total(parts[:, :-1])))).argmax())
    return [first, first + 1]


def _turning(points: np.ndarray, parts: np.ndarray, rows: int) -> _Lead:
    """Where the loss goes from one level to another. The others may be too far off for a dip there."""
    # A solver that gives up has long since reached its last level.
    parts = parts[: max(np.argmin(np.append(np.isfinite(total(parts)), False)), 2)]
    losses, ends = total(parts[:, :-1]), _steepest(parts)
    changes = np.abs(np.diff(losses))
    turns = changes.max() > _TURN * max(changes[0], changes[-1], _ROUNDED * abs(losses[0]) + 0.01)
    is_in_reach = parts[ends[0], -1] - parts[0, -1] < MOST_FOR_A_ROW * rows
    return _Lead(-changes.max() if turns and is_in_reach else np.inf, points[ends], _steepest)


@np.errstate(all="ignore")  # Rays lead to where the energy is not finite.
def dips(fit: Settled) -> list[tuple[int, np.ndarray]]:
    """Coordinates, each with a point beyond a rise. A sharp dip may be high only for want of a refit."""
    energy, held = fit.energy, _held(fit)
    patience = energy.patience_at(fit.loc) if len(held) else None
    if not len(held) or (energy.model.has_solver and not patience):
        return []
    # At their mean, a hierarchy's effects would favour any scale that fits them more closely.
    spreads = np.zeros((1, len(fit.loc)))
    if fit.nest:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(fit.nest.surrogate.unit))
        spreads = fit.nest.surrogate.offsets(np.stack([signs, -signs]))
        spreads[:, held] = 0
    affordable = _BUDGET / energy.price / len(spreads)
    most = max(_FEWEST_RAYS, int(affordable / _FEWEST_POINTS))
    rays, found = list(_rays(fit, held[:most]))[:most], dict[tuple[int, int], _Lead]()
    count = int(np.clip(affordable / len(rays), _FEWEST_POINTS, _MOST_POINTS)) // 2

    def parts_at(points: np.ndarray) -> np.ndarray:
        return np.mean([energy.scouted(points + spread, patience) for spread in spreads], 0, float)

    def zoomed(lead: _Lead) -> np.ndarray:
        ends = lead.ends
        for _ in range(_ZOOMS):
            points = np.linspace(ends[0], ends[1], _IN_A_ZOOM)
            ends = points[lead.narrow(parts_at(points))]
        return ends.mean(0)

    for place, origin, way in rays:
        distances, log_widths = _stops(fit, place, count)
        for points in (origin + distances[:, None] * side for side in (way, -way)):
            parts = parts_at(points)
            ranked = _ranked(total(parts) - log_widths)
            leads = [_Lead(own.min(), points[_about(own.argmin(), len(own))], _lowest) for own in ranked]
            for kind, lead in enumerate([*leads, _turning(points, parts, energy.layout.rows)]):
                if lead.score < found.get((kind, place), (np.inf,))[0]:
                    found[kind, place] = lead
    order = sorted(found, key=lambda key: found[key].score)
    chosen = [key for kind, tries in enumerate(_TRIES) for key in [k for k in order if k[0] == kind][:tries]]
    return [(key[1], zoomed(found[key])) for key in chosen]
