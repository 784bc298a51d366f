"""The points from which a robust loss is minimised: log-loss fits that weigh the rows in several ways."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_gvi.energy.energy import Energy, total
from numpyro_gvi.fitting.landscape import MOST_FOR_MANY_STARTS, RANDOM_STARTS, Landscape
from numpyro_gvi.fitting.newton import Minimum, at_rest, minimise

REWEIGHTINGS = 3
#: Minima differ if they are so many sds apart. One is reached once a Newton step gains less than this.
APART, AT_REST = 4, 0.1
# The log-loss is minimised from the typical point and from the best scattered ones, so many in all.
_PLAIN_STARTS = 6
# So many of Rprop's steps move a coordinate by up to a half.
_OFF_A_SADDLE = 25
# Two fits are alike if they agree, for this share of the rows, on which half those are in.
_ALIKE = 0.7
# Newton's iterations for a random subset and for its likelier half. Only the best few are then finished, as
# in Rousseeuw and Van Driessen (2006), Computing LTS regression for large data sets.
_FOR_A_SUBSET, _FOR_ITS_HALF, _FINISHED = 10, 3, 8
# A subset costs as much as all rows. There are fewer if they would pass this, in rows and coordinates.
_FOR_ALL_SUBSETS = 2_000_000


class Weighting(IntEnum):
    """All but the last start from the best plain fit. Only that gives unusual covariates their weight."""

    PLAIN = 0
    ORDINARY = 1
    #: Surprising rows count for less. None is dropped, so a small group keeps its place.
    SOFT = 2
    #: The less likely half of the rows is dropped.
    TRIMMED = 3
    #: As `TRIMMED`, from a fit to a few rows at random.
    SUBSET = 4


class Candidates(NamedTuple):
    points: Any
    #: For the fits to half of the rows, that half's log-loss; infinite for the others.
    trimmed: Any = None
    #: For each, a root of its covariance, if it is a fit.
    bases: Any = None
    #: So many of the last are reweighted from elsewhere: another minimum, or the typical point.
    rivals: int = 0


def soft_weights(surprise: Any) -> Any:
    """Those of a Student's t with two degrees of freedom."""
    return 1 / (1 + surprise)


def unlike_best(landscape: Landscape, points: Any, energies: Any, count: int) -> Any:
    """The best trimmed fit, and then the best of those that suit other rows than the ones before."""
    xp, plain = landscape.xp, landscape.log_loss(jax.tree.map(landscape.xp.ones_like, landscape.counts))
    rows = landscape.at(plain, points).rows
    densities = xp.hstack([rows[name].log_densities.reshape(len(points), -1) for name in landscape.robust])
    sample = xp.nan_to_num(densities[:, :: 1 + densities.shape[1] // 256], nan=-np.inf)
    suits, chosen = sample >= xp.median(sample, 1, keepdims=True), []
    ranks = xp.where(xp.isfinite(energies), xp.argsort(xp.argsort(energies)), 9 * len(points))
    for _ in range(count):
        chosen.append(xp.argmin(ranks))
        is_alike = xp.mean(suits == suits[chosen[-1]], 1) > _ALIKE
        ranks += len(points) * (is_alike & (ranks < len(points)))
        ranks += 2 * len(points) * (np.arange(len(points)) == chosen[-1])
    return xp.stack(chosen)


def _one_origin(landscape: Landscape, energy: Energy) -> Any:
    """Where latents multiply, the typical point is a saddle. Small steps leave it by its steepest side."""
    point = landscape.with_room_for_rows(energy, landscape.overview.typical[landscape.free])
    if any(own.is_multiplied for own in landscape.layout.latents.values()):
        point = landscape.descended(energy, point, _OFF_A_SADDLE)
    return point[None]


def _plain_fits(landscape: Landscape) -> list[Minimum]:
    """The log-loss's best minimum, and the best of those far from it, if there is one."""
    xp = landscape.xp
    plain = landscape.log_loss({name: xp.ones_like(own) for name, own in landscape.counts.items()})
    if landscape.layout.size <= MOST_FOR_MANY_STARTS:
        points = landscape.scatter()
        found = landscape.at(plain, points)
        # The arcsinh damps large losses, or the outliers alone would rank the points.
        parts = [*(own.losses.reshape(len(points), -1) for own in found.rows.values()), found.parts[:, -2:]]
        energies = xp.where(np.arange(len(points)) > 0, total(xp.arcsinh(xp.hstack(parts) / 10)), -np.inf)
        origins = points[xp.argsort(energies)[:_PLAIN_STARTS]]
    else:
        origins = _one_origin(landscape, plain)
    surface = landscape.surface(plain)
    fits = landscape.steering.map(lambda origin: minimise(surface, at_rest(origin, {})), origins)
    order = xp.argsort(total(fits.energy[:, None]), stable=True)
    chosen = [order[0]]
    # Under a caller's jit no rival is sought: shapes are fixed there, and no note could name it.
    if xp is np and np.isfinite(fits.basis[order[0]]).all():
        offsets = np.linalg.lstsq(fits.basis[order[0]], np.nan_to_num(fits.point - fits.point[order[0]]).T)[0]
        is_rival = (
            (np.linalg.norm(offsets, axis=0) > APART) & (fits.gain < AT_REST) & np.isfinite(fits.energy)
        )
        chosen += [*order[is_rival[order]][:1]]
    return [jax.tree.map(lambda leaf, place=place: leaf[place], fits) for place in chosen]


def _weighted_fits(landscape: Landscape) -> Candidates:
    xp, steering, ordinary = landscape.xp, landscape.steering, landscape.ordinary

    def fit(start: Minimum, weights: dict[str, Any], iterations: int = 40) -> Minimum:
        return minimise(
            landscape.surface(landscape.log_loss(weights)), start, min(iterations, landscape.most_iterations)
        )

    def reweighted(start: Minimum, weigh: Any, rounds: int = REWEIGHTINGS, iterations: int = 40) -> Minimum:
        def refit(carry: tuple[Minimum, Any]) -> tuple[Minimum, Any]:
            weights = {name: weigh(name, own) for name, own in landscape.surprises(carry[0].point).items()}
            return fit(carry[0], weights, iterations), carry[1] + 1

        return steering.while_loop(lambda carry: carry[1] < rounds, refit, (start, 0))[0]

    def trimmed(start: Minimum, *effort: int) -> Minimum:
        return reweighted(start, lambda _, surprise: 1.0 * (surprise == 0), *effort)

    def from_subset(chance: dict[str, Any]) -> Minimum:
        few = {name: 1.0 * (own == 0) for name, own in landscape.surprises(typical, chance).items()}
        return trimmed(fit(at_rest(typical, {}), few, _FOR_A_SUBSET), 1, _FOR_ITS_HALF)

    def softened(start: Minimum) -> Minimum:
        return reweighted(start, lambda name, surprise: soft_weights(surprise) * ordinary[name])

    (plain, *rivals), typical = _plain_fits(landscape), landscape.overview.typical[landscape.free]
    guarded = fit(plain, ordinary)
    fits = jax.tree.map(lambda *parts: xp.stack(parts), plain, guarded, softened(guarded), trimmed(plain))
    if landscape.layout.size <= MOST_FOR_MANY_STARTS:
        random = np.random.default_rng(0)
        count = np.clip(_FOR_ALL_SUBSETS // landscape.energy.cost, _FINISHED, RANDOM_STARTS)
        chances = {name: random.random((count, *own.shape), np.float32) for name, own in ordinary.items()}
        rough = steering.map(from_subset, chances)
        best = unlike_best(landscape, rough.point, total(rough.energy[:, None]), _FINISHED)
        more = steering.map(
            lambda own: trimmed(own, REWEIGHTINGS - 1), jax.tree.map(lambda x: x[best], rough)
        )
        fits = jax.tree.map(lambda *parts: xp.concatenate(parts), fits, more)
    else:
        # Gross errors can take the plain fit so far that no reweighting leads back.
        rivals.append(at_rest(typical, {}))
    energies = xp.where(np.arange(len(fits.point)) < Weighting.TRIMMED, np.inf, fits.energy)
    for rival in map(softened, rivals):
        fits = jax.tree.map(lambda old, new: xp.concatenate([old, new[None]]), fits, rival)
        energies = xp.append(energies, np.inf).astype(energies.dtype)
    return Candidates(fits.point, total(energies[:, None]), fits.basis, len(rivals))


def candidates(landscape: Landscape) -> Candidates:
    """The points worth ranking. Under a robust loss, a `Weighting` is the index of its first fit."""
    overview = landscape.overview
    if landscape.robust:
        return _weighted_fits(landscape)
    if overview.drawn is not None:
        return Candidates(landscape.xp.vstack([overview.typical, overview.drawn])[:, landscape.free])
    if landscape.layout.size <= MOST_FOR_MANY_STARTS:
        return Candidates(landscape.scatter())
    return Candidates(_one_origin(landscape, landscape.energy))
