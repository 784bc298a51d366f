"""Where a fit begins.

A robust loss is flat far from the data and has several minima. So candidates are fitted to random subsets
of the rows with the log-loss, refitted to the rows that suit them best, and then polished and ranked by the
robust loss itself. Nothing here knows what kind of model it is given.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_gvi.energy.energy import Energy, total
from numpyro_gvi.energy.programs import Evaluation
from numpyro_gvi.fitting.candidates import (
    AT_REST,
    MOST_FOR_MANY_STARTS,
    REWEIGHTINGS,
    Candidates,
    Weighting,
    candidates,
    soft_weights,
    unlike_best,
)
from numpyro_gvi.fitting.landscape import MOST_FOR_NEWTON, Landscape, robust_sites
from numpyro_gvi.fitting.newton import Minimum, at_rest, minimise, trusted_basis
from numpyro_gvi.foundation.gaussians import Gaussian, cholesky_of_root, gaussian_of
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.problem.binding import Problem

# So many candidates are minimised under the objective's own loss.
_POLISHED = 8
# The steps between two weightings of the rows, in a model too large for a dense Hessian.
_DESCENT = 25
# So many of the best trimmed fits are polished under a larger power.
_AT_A_LARGER_POWER = 3
# The sd at which a coordinate starts if the search held it still.
_HELD_SCALE = 0.1
# Candidates are one if they agree to this share of their size, and their energies to ten times that.
_SAME = 1e-3
# A minimum counts if it keeps this share of the rows.
_MAJORITY = 0.5
# A row with this log-weight sits on a spike, as that of a mixture's component which has shrunk to a point.
_SPIKE = 7.0
# A robust loss this shallow no longer tells a row that is explained from one that is not.
_SHALLOW = 1e-6
# Of minima within this of the best, the one that discounts the fewest rows is taken.
_TIE = 1.0


class Survey(NamedTuple):
    """What else a robust search saw. Its rows are those of the robust sites, end to end."""

    #: The start, and then the minima under a larger power, with the rows' log-densities and log-weights.
    points: Any
    log_densities: Any
    log_weights: Any
    is_sound: Any
    counts: Any
    #: The best mean log-density that half of the rows can have, and the size of a typical datum.
    sharpest: Any
    size: Any
    #: Each row's `remoteness`, by site, and that of the furthest row that the start does not discount.
    remote: dict[str, Any]
    furthest: Any
    #: Twice what the rows with ordinary covariates gain from a fit of their own, and its degrees of freedom.
    strain: Any
    freedom: Any
    #: That fit, and the log-loss's to all rows.
    guarded: Any
    plain: Any


class Rival(NamedTuple):
    """Another minimum, and minus the log of its mass against the fit's."""

    loc: np.ndarray
    sd: np.ndarray
    rise: float


class Start(NamedTuple):
    """The best minimum with its Laplace covariance, and all the minima that were polished."""

    loc: Any
    #: A Cholesky factor, or a scale for each coordinate.
    root: Any
    minima: Any = None
    #: Each minimum's Laplace approximation of the objective; infinite if it was rejected.
    scores: Any = None
    survey: Survey | None = None
    #: One that lay beyond the search's reach, or that such a one has replaced.
    rival: Rival | None = None

    @property
    def gaussian(self) -> Gaussian:
        return gaussian_of(self.loc, self.root)

    @property
    def accepted(self) -> np.ndarray:
        """The minima that count. One that was rejected, as for collapsing onto a row, may lie lowest."""
        is_accepted = np.isfinite(self.scores)
        return self.minima[is_accepted] if is_accepted.any() else self.loc[None]


def start_method(problem: Problem) -> str:
    """How the start was found, in words."""
    model, objective, start = problem.stepper.program.model, problem.objective, problem.request.start
    size, robust = model.layout.size, robust_sites(model, objective)
    if start.root.ndim == 1:
        return "first-order steps" + (" on the log-loss, with reweighting" if robust else "")
    if robust:
        return (
            "fits to random subsets of rows" if size <= MOST_FOR_MANY_STARTS else "reweighted log-loss fits"
        )
    return "draws from the prior" if objective.redescends(model.layout) else "Newton's method"


def _distinct_best(xp: Any, points: Array, energies: Array, count: int, always: int) -> Array:
    """Many candidates repeat an earlier one, and they would crowd out a rival minimum."""
    near = xp.abs(points[:, None] - points) <= _SAME * (xp.abs(points) + xp.abs(points).mean(0) / 100)
    repeats = xp.tril(near.all(-1) & (xp.abs(energies[:, None] - energies) < 10 * _SAME), -1).any(1)
    ranks = xp.where(repeats, np.finfo(energies.dtype).max, energies)
    return xp.argsort(xp.where(np.arange(len(ranks)) < always, -np.inf, ranks), stable=True)[:count]


def _compared(landscape: Landscape, points: Any, origins: Any = None) -> Evaluation:
    """What the loss makes of each point, in the units that are typical of the ``origins``."""
    xp, found = landscape.xp, landscape.at(landscape.energy, points if origins is None else origins)

    def median(values: Array) -> Array:
        finite = xp.isfinite(values)
        ranked = xp.sort(xp.where(finite, values, np.inf), 0)
        return xp.nan_to_num(xp.take_along_axis(ranked, finite.sum(0, keepdims=True) // 2, 0)[0], posinf=0.0)

    units = {name: median(own) for name, own in found.log_units.items()}
    return (
        landscape.at(landscape.energy.changed(log_units=units), points)
        if units or origins is not None
        else found
    )


def _by_row(landscape: Landscape, found: Evaluation, field: str) -> Any:
    """For each point, the rows of the robust sites end to end."""
    parts = [getattr(found.rows[name], field).reshape(len(found.parts), -1) for name in landscape.robust]
    return landscape.xp.hstack([found.parts[:, :0], *parts])


def _polished(landscape: Landscape, found: Candidates, own: Array | None) -> tuple[Minimum, int]:
    """The minima, and how many are the objective's. Then come a larger power's, and the ordinary rows'."""
    xp, points, given = landscape.xp, found.points, int(own is not None)
    always = given + (Weighting.SOFT + 1 if landscape.robust else 1)
    if own is not None:
        points = xp.concatenate([own[landscape.free][None].astype(points.dtype), points])
    assessed, ranked = _compared(landscape, points), len(points) - found.rivals
    best = (
        np.arange(ranked)
        if ranked <= _POLISHED
        else _distinct_best(xp, points[:ranked], total(assessed.parts)[:ranked], _POLISHED, always)
    )
    best = xp.append(best, np.arange(ranked, len(points)))
    searches = [(landscape.energy, best)]
    if landscape.sites_with_a_power:
        count = min(_AT_A_LARGER_POWER, len(found.points) - found.rivals - Weighting.TRIMMED)
        unlike = unlike_best(landscape, found.points, found.trimmed, count)
        searches.append((landscape.at_larger_powers, given + unlike))
    if landscape.discrete_sites:
        searches.append((landscape.on_ordinary_rows, np.array([given + Weighting.ORDINARY])))
    minima, unit = [], np.eye(points.shape[1], dtype=points.dtype)
    # The guide's own point has no basis, so it borrows the plain fit's.
    known = unit[None] if found.bases is None else found.bases
    bases = known[np.clip(np.arange(len(points)) - given, 0, len(known) - 1)]
    for energy, chosen in searches:
        starts = jax.tree.map(lambda leaf, chosen=chosen: leaf[chosen], (points, assessed.log_units, bases))
        surface = landscape.surface(energy)
        minima.append(
            landscape.steering.map(
                lambda at, surface=surface: minimise(surface, at_rest(*at), landscape.most_iterations), starts
            )
        )
    return jax.tree.map(lambda *parts: xp.concatenate(parts), *minima), len(best)


def _scored(
    landscape: Landscape, minima: Minimum, origins: Any, count: int | None = None
) -> tuple[Any, Evaluation, Any]:
    """The first ``count`` minima's scores; what the loss makes of them all; and which are sound."""
    xp, assessed = landscape.xp, _compared(landscape, minima.point, origins)
    energies = total(assessed.parts)
    scores = (energies - minima.log_volume)[:count]
    # A scale that collapses onto a few rows lowers the loss without end.
    is_whole = ~xp.any(_by_row(landscape, assessed, "log_weights") > _SPIKE, 1)
    # Under a flat prior, so does one that grows until the loss has nothing to gain.
    is_whole &= (assessed.depth > _SHALLOW) | (not landscape.sites_with_a_power)
    tests = xp.isfinite(energies), is_whole, assessed.kept >= _MAJORITY, minima.gain < AT_REST
    for test in tests:
        acceptable = test[:count] & xp.isfinite(scores)
        scores = xp.where(acceptable | ~acceptable.any(), scores, np.inf)
    return scores, assessed, xp.stack(tests).all(0)


@np.errstate(all="ignore")  # Some candidates are not finite.
def _by_newton(landscape: Landscape, own: Array | None) -> Start:
    xp, found = landscape.xp, candidates(landscape)
    minima, count = _polished(landscape, found, own)
    scores, assessed, is_sound = _scored(landscape, minima, found.points, count)
    log_weights = _by_row(landscape, assessed, "log_weights")
    log_weights = xp.where(xp.isnan(log_weights), -np.inf, log_weights)
    # Of those that end at one minimum, the first is taken.
    best = xp.argmax(scores <= scores.min() + AT_REST)
    if landscape.robust:
        shares = xp.where(scores <= scores.min() + _TIE, assessed.kept[:count], -1.0)
        best = xp.argmin(xp.where(shares < shares.max(), np.inf, scores))
    minimum, units = jax.tree.map(lambda leaf: leaf[best], (minima, assessed.log_units))
    basis = trusted_basis(landscape.surface(landscape.energy), minimum._replace(context=units))
    held = _HELD_SCALE * np.eye(landscape.layout.size, dtype=basis.dtype)
    root = landscape.whole(landscape.whole(basis, 0).T, 0).T + held * ~np.isin(
        np.arange(len(held)), landscape.free
    )
    wholes, survey = landscape.whole(minima.point), None
    if landscape.robust:
        shown, overview = (
            xp.append(best, np.arange(count, len(wholes) - bool(landscape.discrete_sites))),
            landscape.overview,
        )
        remote, counts = (
            xp.concatenate([own[k].ravel() for k in landscape.robust])
            for own in (overview.remote, landscape.counts)
        )
        strain: Any = 0.0
        if landscape.discrete_sites:
            both = landscape.at(
                landscape.on_ordinary_rows.changed(log_units=units), minima.point[xp.array([best, -1])]
            )
            strain = 2 * xp.sum(both.parts[0] - both.parts[1])
        survey = Survey(
            wholes[shown],
            _by_row(landscape, assessed, "log_densities")[shown],
            log_weights[shown],
            is_sound[shown],
            counts,
            sharpest=-found.trimmed.min()
            * landscape.energy.inputs.strength
            / sum(own.sum() for own in overview.counts.values()),
            size=xp.median(xp.abs(xp.concatenate(overview.values))),
            remote=overview.remote,
            furthest=xp.max(xp.where(log_weights[best] > math.log(DISCOUNTED), remote, 0.0)),
            strain=strain,
            freedom=xp.clip(2 * (minima.log_volume[-1] - minimum.log_volume), 0, len(landscape.free)),
            guarded=wholes[-1],
            plain=landscape.whole(found.points[Weighting.PLAIN]),
        )
    return Start(wholes[best], cholesky_of_root(root, xp), wholes[:count], scores, survey)


@np.errstate(all="ignore")
def _by_descent(landscape: Landscape, own: Array | None, steps: int) -> Start:
    xp, dtype = landscape.xp, landscape.energy.dtype
    # A network whose units are all alike would stay so.
    signs = np.random.default_rng(0).standard_normal(len(landscape.free)).astype(dtype)
    point = landscape.overview.typical[landscape.free] + 0.01 * signs if own is None else own[landscape.free]

    def in_units_at(point: Array) -> Energy:
        units = landscape.at(landscape.energy, point[None]).log_units
        return landscape.energy.changed(log_units={name: own[0] for name, own in units.items()})

    def stage(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        if landscape.robust:
            surprises = landscape.surprises(carry[0])
            energy = landscape.log_loss(
                {k: soft_weights(own) * landscape.ordinary[k] for k, own in surprises.items()}
            )
        else:
            energy = in_units_at(carry[0])
        return landscape.descended(energy, carry[0], steps), carry[1] + 1

    if steps:
        point = landscape.steering.while_loop(lambda carry: carry[1] <= REWEIGHTINGS, stage, (point, 0))[0]
    scales = (3.0 ** -np.arange(2, 16)).astype(dtype)
    trials = point + np.r_[0, scales, -scales].astype(dtype)[:, None] * signs
    parts = landscape.at(in_units_at(point), trials, False).parts
    rises = (parts[1:] - parts[0]).sum(1).reshape(2, -1).mean(0)
    loc, scale = landscape.whole(point), xp.max(xp.where(rises < len(point), scales, scales[-1]))
    # A guide soon widens. But a network that starts as wide as its rough fit allows loses units for good.
    return Start(loc, xp.full_like(loc, scale / 10), loc[None], xp.zeros(1))


@np.errstate(all="ignore")
def rescored(landscape: Landscape, start: Start) -> Start:
    """With the minima sought again from where they were, as the objective has changed since."""
    points = start.accepted
    places = np.linalg.lstsq(start.root, (points - start.loc).T)[0].T if start.root.ndim == 2 else points[:1]
    distinct = np.unique(np.round(places / 2), axis=0, return_index=True)[1]
    if len(distinct) < 2 or landscape.layout.size > MOST_FOR_MANY_STARTS:
        return start._replace(minima=start.loc[None], scores=np.zeros(1))
    points = np.vstack([start.loc, points[distinct]]).astype(points.dtype)[:, landscape.free]
    surface, starts = landscape.surface(landscape.energy), (points, _compared(landscape, points).log_units)
    basis = start.root[np.ix_(landscape.free, landscape.free)]
    minima = landscape.steering.map(
        lambda at: minimise(surface, at_rest(at[0], at[1], basis), landscape.most_iterations), starts
    )
    return start._replace(
        minima=landscape.whole(minima.point), scores=_scored(landscape, minima, points[:1])[0]
    )


def find_start(landscape: Landscape, own: Any = None, *, is_rough: bool = False) -> Start:
    """Search for the best minimum of the loss and the prior together.

    ``own`` is the point where the guide's author starts it, as one more candidate. If the start ``is_rough``,
    Newton's method will follow at any size, so a large model needs no steps unless its loss is robust.
    """
    own = landscape.steering.fetch(own)
    if landscape.layout.size > MOST_FOR_NEWTON:
        start = _by_descent(landscape, own, 0 if is_rough and not landscape.robust else _DESCENT)
    else:
        start = _by_newton(landscape, own)
    held = landscape.holding_sunken_noises(start.loc) if landscape.xp is np else None
    return find_start(held, own, is_rough=is_rough) if held else start
