"""The check of a guide: by importance sampling, which is nearly free, or else against the chains' draws."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from numpyro_gvi.checking.drawing import ACROSS_MODES, Drawn
from numpyro_gvi.checking.misfit import Misfit, quantiles
from numpyro_gvi.energy.energy import total
from numpyro_gvi.energy.programs import stretched
from numpyro_gvi.findings import Finding, GuideMisfit, Unconfirmed
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.numerics import draws_within
from numpyro_gvi.guides.default import DefaultGuide, gaussian_parts
from numpyro_gvi.result.checked import Check
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_terms import is_simulated, kl_weight
from numpyro_gvi.result.site_draws import sites_at
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.layout import Layout

# Importance sampling decides alone if this share of its draws counts, and finds this share of the limits.
_EFFECTIVE_SHARE, _WELL_WITHIN = 0.7, 0.6
# So many draws for each coordinate, or up to twice that, come first. They must meet these shares instead.
_FIRST_FOR_EACH, _NEARLY_ALL, _FAR_WITHIN = 64, 0.97, 0.3
# Half of its draws are so many times as wide along one coordinate, to see a tail that the guide lacks.
_WIDENING = 2.5
# In rows and coordinates, what its draws may cost.
_BUDGET, _FEWEST_DRAWS, _MOST_DRAWS = 5e7, 512, 8192
# A larger site is judged by this many of its elements, evenly spaced.
_MOST_WATCHED = 1024
_GROUPS = 8

Misfits = dict[str, Misfit]


def why_unchecked(result: Result) -> str | None:
    """Why there is no optimum to compare this fit with, or to draw from."""
    fitted, request = result.own, result.problem.request
    if result.problem.stream is not None or fitted.layout.plates:
        return "the fit never had all its rows at once"
    if not fitted.layout.size:
        return "the guide has no density"
    if not isinstance(fitted.program.guide, DefaultGuide):
        pieces = fitted.program.pieces
        if pieces.defect or pieces.factors or pieces.points:
            return "the guide has no density"
    if not request.stock_loss and kl_weight(fitted) is None:
        return f"under {request.objective.divergence!r} the optimum has no density that chains can follow"
    if any(not loss.needs_density and is_simulated(fitted, name) for name, loss in fitted.losses.items()):
        return "the loss is simulated, so the optimum's density is unknown"
    return None


def _chosen(size: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, _MOST_WATCHED)).round().astype(int)


def _watched(fitted: Fitted, points: np.ndarray) -> dict[str, np.ndarray]:
    """The values by which a guide is judged: those of the latent and deterministic sites, flat."""
    # A deterministic site may depend on a discrete latent, which is summed out.
    names = tuple(fitted.layout.latents) if fitted.layout.discrete else fitted.layout.drawn
    found = sites_at(
        fitted,
        points,
        names=names,
        keep=lambda own: own.reshape(len(own), -1)[:, _chosen(math.prod(own.shape[1:]))],
    )
    return {name: found[name] for name in names if found[name].dtype.kind == "f" and found[name].size}


def _labels(layout: Layout, name: str) -> list[str]:
    shape = layout.shapes[name]
    places = zip(*np.unravel_index(_chosen(math.prod(shape)), shape), strict=True) if shape else ()
    return [f"{name}[{', '.join(map(str, place))}]" for place in places] or [name]


def _count(fitted: Fitted) -> int:
    return draws_within(
        _BUDGET / (fitted.energy.effort + 20 * fitted.layout.size), _FEWEST_DRAWS, _MOST_DRAWS
    )


@sized_jit(1, passes=lambda fitted, count: count / 3)
def _with_densities(fitted: Fitted, count: int) -> tuple[Array, Array]:
    key = jnp.asarray(fixed_key())

    def at_draw(noise: Any) -> tuple[Array, Array]:
        pair = fitted.pair(key, noise)
        return pair.point, pair.log_q()

    return fitted.over_draws(at_draw, key, count, paired=True)


def guide_draws(
    fitted: Fitted, widened: bool = False, count: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points, the guide's log-density there, and its ratio to that of their own law. No key changes them."""
    count = count or _count(fitted)
    if type(fitted.program.guide) is not DefaultGuide:
        points, log_q = jax.device_get(_with_densities(fitted, min(count, 4096)))
        return points.astype(float), log_q.astype(float), np.ones(len(points))
    loc, root = gaussian_parts(fitted.setting.params)
    noise, ratios = np.random.default_rng(1).standard_normal((count // 2, len(loc))), np.ones(count // 2)
    if widened:
        axes = None if root.ndim == 1 else root / np.linalg.norm(root, axis=1, keepdims=True)
        wide, which = noise[: count // 4], np.arange(count // 4) % len(loc)
        ways = 1.0 * (which[:, None] == np.arange(len(loc))) if axes is None else axes[which]
        wide += (_WIDENING - 1) * np.sum(wide * ways, 1, keepdims=True) * ways
        scores = (noise if axes is None else noise @ axes.T)[:, : count // 4]
        shares = np.bincount(which) / len(which)
        ratios = 2 / (1 + np.exp(scores**2 * (1 - _WIDENING**-2) / 2) @ shares / _WIDENING)
    noise = np.vstack([noise, -noise])
    return (
        loc + (noise * root if root.ndim == 1 else noise @ root.T),
        -np.sum(noise**2, 1) / 2,
        np.tile(ratios, 2),
    )


def by_weights(fitted: Fitted) -> tuple[Misfits, str] | None:
    """None unless the guide is plainly right."""
    few = draws_within(2 * _FIRST_FOR_EACH * fitted.layout.size, _FEWEST_DRAWS, _MOST_DRAWS)
    # Any other guide would compile its draws once more for that count.
    may_pay = type(fitted.program.guide) is DefaultGuide and 4 * few <= _count(fitted)
    early = _reweighted(fitted, few, _NEARLY_ALL, _FAR_WITHIN) if may_pay else None
    return early or _reweighted(fitted, _count(fitted), _EFFECTIVE_SHARE, _WELL_WITHIN)


@np.errstate(all="ignore")
def _reweighted(fitted: Fitted, count: int, share: float, within: float) -> tuple[Misfits, str] | None:
    points, log_q, ratios = guide_draws(fitted, True, count)
    parts, robust, depths = fitted.energy.at(points, lambda found: (found.parts, found.robust, found.depth))
    energies, (_, level, _), depth = total(parts), quantiles(robust, ratios), quantiles(depths, ratios)[1]
    energies += stretched(robust.astype(float), level, depth, np) if depth > 0 else 0
    weights = ratios * np.nan_to_num(scipy.special.softmax(-energies - log_q))
    if not weights.sum() ** 2 / np.sum(weights**2) > share * ratios.sum() ** 2 / np.sum(ratios**2):
        return None
    misfits = {
        k: Misfit.of(quantiles(v, ratios), quantiles(v, weights)) for k, v in _watched(fitted, points).items()
    }
    is_right = max(each.score() for each in misfits.values()) < within
    return (misfits, f"importance sampling with {len(points):,} draws") if is_right else None


def by_chains(fitted: Fitted, points: np.ndarray, chains: np.ndarray) -> Misfits:
    """Draws of a guide against the ``(chains, draws)`` points of the optimum."""
    guide, optimum = _watched(fitted, points), _watched(fitted, np.concatenate(chains))
    return {
        name: Misfit.of(
            quantiles(guide[name]),
            quantiles(values),
            np.stack([*map(quantiles, np.array_split(values, min(_GROUPS, len(chains))))]),
        )
        for name, values in optimum.items()
    }


def method_of(drawn: Drawn) -> str:
    return "{} chains of {} Hamiltonian draws".format(*drawn.chains.points.shape)


def as_check(layout: Layout, status: str, method: str, misfits: Misfits) -> Check:
    columns = (np.concatenate([own[part] for own in misfits.values()]) for part in (0, 1))
    return Check(
        status, method, tuple(label for name in misfits for label in _labels(layout, name)), *columns
    )


def misfits_text(layout: Layout, misfits: Misfits) -> str:
    """What Monte Carlo error cannot explain, if anything."""
    scores = {name: own.score(-own.by_chance) for name, own in misfits.items()}
    failed = sorted((name for name in misfits if scores[name] > 1), key=lambda name: -scores[name])
    said = "; ".join(misfits[name].in_words(_labels(layout, name)) for name in failed[:3])
    return said and f"{said}." + f" It is also off at {listed(failed[3:])}." * bool(failed[3:])


def faults_of(fitted: Fitted, misfits: Misfits, drawn: Drawn, *, is_users: bool) -> Iterator[Finding]:
    stuck = [name for name, size in drawn.effective.items() if size < 128]
    remedy = "Call posterior.refine(key) for draws from the exact optimum"
    remedy += ", or leave the guide out." if is_users else "."
    if said := misfits_text(fitted.layout, misfits):
        further = " The truth may be further off, as the check's chains had not settled." * bool(stuck)
        yield GuideMisfit(f"The guide is not accurate: {said}{further} {remedy}")
    elif stuck:
        yield Unconfirmed(
            f"The guide could not be confirmed at {listed(stuck)}: the check's chains did not mix. The "
            f"posterior may have several modes there, or a very uneven shape. {ACROSS_MODES}"
        )
