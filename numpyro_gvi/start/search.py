"""Where a fit begins.

A robust loss is flat far from the data and has several minima. So candidates are fitted to random subsets
of the rows with the log-loss, refitted to the rows that suit them best, and then polished and ranked by the
robust loss itself. Nothing here knows what kind of model it is given.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.gaussians import Gaussian, cholesky_of_root, gaussian_of
from numpyro_gvi.foundation.steering import steering_for
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.start.candidates import (
    MOST_FOR_MANY_STARTS,
    REWEIGHTINGS,
    Candidates,
    Weighting,
    candidates,
    soft_weights,
)
from numpyro_gvi.start.landscape import Assessed, Landscape, Terrain, counts_of, end_to_end, robust_sites
from numpyro_gvi.start.newton import Minimum, at_rest, descend, minimise, trusted_basis
from numpyro_gvi.start.probe import Probe, prepare_probe, search_passes
from numpyro_gvi.tracing.layout import Layout

_POLISHED = 8
# So many of the best trimmed fits are polished under a larger power.
_SECOND_OPINIONS = 3
MOST_FOR_NEWTON = 300
# Two fits are alike if they agree, for this share of the rows, on which half those are in.
_ALIKE = 0.7
_HELD_SCALE = 0.1
# Candidates are one if they agree to this share of their size, and their energies to ten times that.
_SAME = 1e-3
# A minimum counts if it keeps this share of the rows, and its last Newton step gained less than this.
_MAJORITY, _AT_REST = 0.5, 0.1
# A row with this log-weight sits on a spike, as that of a mixture's component which has shrunk to a point.
_SPIKE = 7.0
# Of minima within this of the best, the one that discounts the fewest rows is taken.
_TIE = 1.0


class Survey(NamedTuple):
    """What else a robust search saw. Its rows are those of the robust sites, end to end."""

    #: The start, and then the minima under a larger power, with the rows' log-densities and log-weights.
    points: Array
    log_densities: Array
    log_weights: Array
    is_sound: Array
    counts: Array
    #: The best mean log-density that half of the rows can have, and the size of a typical datum.
    sharpest: Array
    size: Array
    #: The `remoteness` of the furthest row that the start does not discount.
    furthest: Array
    #: Twice what the rows with ordinary covariates gain from a fit of their own, and its degrees of freedom.
    strain: Array
    freedom: Array


class Start(NamedTuple):
    """The best minimum with its Laplace covariance, and all the minima that were polished."""

    loc: Any
    #: A Cholesky factor, or a scale for each coordinate.
    root: Any
    minima: Any = None
    #: Each minimum's Laplace approximation of the objective; infinite if it was rejected.
    scores: Any = None
    survey: Survey | None = None

    @property
    def gaussian(self) -> Gaussian:
        return gaussian_of(self.loc, self.root)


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


def _energies(xp: Any, assessed: Assessed) -> Array:
    totals = assessed.terms.sum(-1)
    return xp.where(xp.isfinite(totals), totals, np.inf)


def _distinct_best(xp: Any, points: Array, energies: Array, count: int, always: int) -> Array:
    """Many candidates repeat an earlier one, and they would crowd out a rival minimum."""
    near = xp.abs(points[:, None] - points) <= _SAME * (xp.abs(points) + xp.abs(points).mean(0) / 100)
    repeats = xp.tril(near.all(-1) & (xp.abs(energies[:, None] - energies) < 10 * _SAME), -1).any(1)
    ranks = xp.where(repeats, np.finfo(energies.dtype).max, energies)
    return xp.argsort(xp.where(np.arange(len(ranks)) < always, -np.inf, ranks), stable=True)[:count]


def _unlike_best(xp: Any, energies: Array, log_densities: Array) -> Array:
    """The best trimmed fit, and then the best of those that suit other rows than the ones before."""
    sample = log_densities[:, :: 1 + log_densities.shape[1] // 256]
    suits, chosen = sample >= xp.median(sample, 1, keepdims=True), []
    for _ in range(_SECOND_OPINIONS):
        chosen.append(xp.argmin(energies))
        is_alike = xp.mean(suits == suits[chosen[-1]], 1) > _ALIKE
        energies = xp.where(is_alike, xp.maximum(energies, np.finfo(energies.dtype).max), energies)
    return xp.stack(chosen)


class _Look(NamedTuple):
    """What is known before any point is ranked."""

    typical: Array
    remote: dict[str, Array]
    candidates: Candidates
    #: The fields of a `Survey` that no minimum changes, and each term's weight where covariates count.
    facts: Any = None
    weights: Any = None


@sized_jit(passes=search_passes)
def _first_look(landscape: Landscape) -> _Look:
    landscape = landscape.measured()
    found, robust = candidates(landscape), landscape.robust
    if not robust:
        return _Look(landscape.typical, landscape.remote, found)
    sites = landscape.run(found.points[0]).observations
    weights = end_to_end(
        landscape.ordinary[name] if name in landscape.bounded else jnp.ones(sites[name].shape)
        for name in landscape.objective.losses(landscape.layout)
    )
    total = sum(sites[name].total(jnp.ones(sites[name].shape)) for name in robust)
    some = end_to_end(sites[name].value for name in robust)[:: 1 + landscape.layout.rows // 256]
    facts = {
        "counts": end_to_end(counts_of(sites[name]) for name in robust),
        "sharpest": -found.trimmed.min() * landscape.share * landscape.strength / total,
        "size": jnp.median(jnp.abs(some)),
    }
    return _Look(landscape.typical, landscape.remote, found, facts, jnp.append(weights, 1.0))


def _polished(
    landscape: Landscape, probe: Probe, found: Candidates, own: Array | None
) -> tuple[Minimum, int]:
    """The minima, and how many are the objective's. Those of a larger power follow, and a guarded one."""
    steering, points, given = probe.surface.steering, found.points, int(own is not None)
    xp, always = steering.xp, given + (Weighting.SOFT + 1 if landscape.robust else 1)
    if own is not None:
        points = xp.concatenate([own[landscape.free][None].astype(points.dtype), points])
    assessed, count = probe.compare(points), min(len(points), _POLISHED)
    chosen = [np.arange(count)]
    if len(points) > count:
        chosen = [_distinct_best(xp, points, _energies(xp, assessed), count, always)]  # type: ignore[list-item]
    if landscape.powered:
        chosen.append(given + _unlike_best(xp, found.trimmed, assessed.log_densities[given:]))  # type: ignore[arg-type]
    unguarded = sum(map(len, chosen))
    order = xp.concatenate(chosen + [np.array([given + Weighting.ORDINARY])] * bool(landscape.bounded))
    places = np.arange(len(order))
    points, units = jax.tree.map(lambda leaf: leaf[order], (points, assessed.log_units))
    terrains = Terrain(units, (places >= count) & (places < unguarded), places >= unguarded)
    return steering.map(lambda at: minimise(probe.surface, at_rest(*at)), (points, terrains)), count


@np.errstate(all="ignore")  # Some candidates are not finite.
def _by_newton(landscape: Landscape, own: Array | None) -> Start:
    steering, look = steering_for((landscape, own)), _first_look(landscape)
    landscape = replace(landscape, typical=look.typical, remote=look.remote)
    xp, probe, (look, own) = steering.xp, Probe(landscape, steering), steering.fetch((look, own))
    minima, count = _polished(landscape, probe, look.candidates, own)
    assessed = probe.compare(minima.point)
    energies = _energies(xp, assessed)
    scores = (energies - minima.log_volume)[:count]
    # A scale that collapses onto a few rows lowers the loss without end.
    is_whole = ~xp.any(assessed.log_weights > _SPIKE, 1)
    tests = xp.isfinite(energies), is_whole, assessed.share >= _MAJORITY, minima.gain < _AT_REST
    for test in tests:
        acceptable = test[:count] & xp.isfinite(scores)
        scores = xp.where(acceptable | ~acceptable.any(), scores, np.inf)
    # Of those that end at one minimum, the first is taken.
    best = xp.argmax(scores <= scores.min() + _AT_REST)
    if landscape.robust:
        shares = xp.where(scores <= scores.min() + _TIE, assessed.share[:count], -1.0)
        best = xp.argmin(xp.where(shares < shares.max(), np.inf, scores))
    minimum, at_best = jax.tree.map(lambda leaf: leaf[best], (minima, assessed))
    basis = trusted_basis(probe.surface, minimum._replace(context=Terrain(at_best.log_units)))
    is_free = np.isin(np.arange(landscape.layout.size), landscape.free)
    places = np.maximum(np.cumsum(is_free) - 1, 0)
    held = _HELD_SCALE * np.eye(len(places), dtype=basis.dtype)
    root = xp.where(is_free[:, None] & is_free, basis[np.ix_(places, places)], held)
    wholes, survey = xp.where(is_free, minima.point[:, places], look.typical), None
    if landscape.robust:
        shown = xp.append(best, count + np.arange(_SECOND_OPINIONS * bool(landscape.powered)))
        remote = xp.concatenate([look.remote[name].ravel() for name in landscape.robust])
        gains = look.weights * (at_best.terms - assessed.terms[-1])
        survey = Survey(
            wholes[shown],
            assessed.log_densities[shown],
            assessed.log_weights[shown],
            xp.stack(tests).all(0)[shown],
            furthest=xp.max(xp.where(at_best.log_weights > math.log(DISCOUNTED), remote, 0.0)),
            strain=2 * gains.sum() * bool(landscape.bounded),
            freedom=xp.clip(2 * (minima.log_volume[-1] - minimum.log_volume), 0, len(landscape.free)),
            **look.facts,
        )
    return Start(wholes[best], cholesky_of_root(root, xp), wholes[:count], scores, survey)


@sized_jit(passes=search_passes)
def _by_descent(landscape: Landscape, own: Array | None) -> Start:
    landscape = landscape.measured()
    # A network whose units are all alike would stay so.
    signs = np.random.default_rng(0).standard_normal(len(landscape.free))
    point = landscape.typical[landscape.free] + 0.01 * signs if own is None else own[landscape.free]
    units = Terrain(landscape.no_units)

    def stage(point: Array, _: None) -> tuple[Array, None]:
        if not landscape.robust:
            here = landscape.energy(point, units)[1]
            return descend(lambda point: landscape.energy(point, here)[0].sum(), point, 25), None
        surprises = landscape.surprises(point)
        weights = {name: soft_weights(surprises[name]) * landscape.ordinary[name] for name in surprises}
        return descend(lambda point: landscape.log_loss(point, weights)[0].sum(), point, 25), None

    point = jax.lax.scan(stage, point, length=REWEIGHTINGS + 1)[0]
    units = landscape.energy(point, units)[1]
    at_point, scales = landscape.energy(point, units)[0], jnp.asarray(3.0 ** -np.arange(2, 16), point.dtype)

    def rise(scale: Array) -> Array:
        return (
            sum(landscape.energy(point + way * scale * signs, units)[0] for way in (1, -1)) / 2 - at_point
        ).sum()

    scale = jnp.max(jnp.where(jax.lax.map(rise, scales) < len(point), scales, scales[-1]))
    loc = landscape.whole(point)
    # A guide soon widens. But a network that starts as wide as its rough fit allows loses units for good.
    return Start(loc, jnp.full_like(loc, scale / 10), loc[None], jnp.zeros(1))


def find_start(landscape: Landscape, own: Any) -> Start:
    """Search for the best minimum of the loss and the prior together.

    ``own`` is the point where the guide's author starts it, as one more candidate.
    """
    if landscape.layout.size <= MOST_FOR_NEWTON:
        # Some of JAX's functions, such as the incomplete gamma, have no second derivative.
        with suppress(NotImplementedError):
            return _by_newton(landscape, own)
    return _by_descent(landscape, own)


def likely_shapes(layout: Layout) -> Start:
    """Those of the Gaussian that the search will find."""
    size, dtype = layout.size, jnp.result_type(float)
    root = (size, size) if size <= MOST_FOR_NEWTON else (size,)
    return Start(jax.ShapeDtypeStruct((size,), dtype), jax.ShapeDtypeStruct(root, dtype))


def prepare_search(landscape: Landscape, own: Array | None) -> None:
    """Compile the search's programs in the background."""
    if landscape.layout.size > MOST_FOR_NEWTON:
        _by_descent.prepare(landscape, own)
        return
    look = _first_look.prepare(landscape)
    with suppress(NotImplementedError):
        prepare_probe(replace(landscape, typical=look.typical, remote=look.remote))
