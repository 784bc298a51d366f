"""The law of a hierarchy's effects given its scales: each term's Hessian, and what the scales do to it.

A *term* is a loss or a prior. If it is ``exp(power · δ) E(exp(stretches · δ) x)``, δ being the scales'
offset, then at every point its gradient g and Hessian H obey ``dg/dδ = power g + stretches g + H (stretches
x)``. That is linear in the unknowns, whatever the likelihood and the loss are, so least squares at a few
draws finds them. What they leave is a *tilt* of the gradient, which is all that a location needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from numpyro_gvi.energy.cholesky import SparseCholesky
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.energy.hessians import convex, hessians, reach
from numpyro_gvi.energy.partition import Pattern, narrow_root
from numpyro_gvi.tracing.layout import FEW_REALS, Layout

# The draws at which the scales' effect is found, and over which a Hessian is averaged if that is cheap.
_DRAWS, _CHEAP = 4, 3e6
# In a small site each coordinate has a stretch of its own; in a larger one, each place on a short axis.
_STRETCHED_ALONE, _SHORT_AXIS = 64, 8
# A location shifts a gradient alike at every draw, so the draws' mean counts only this much in the fit of
# powers.
_OF_THE_MEAN = 0.03
# Smaller powers are the draws' noise.
NO_POWER = 0.02
# Stretches count only if they leave less than this share of the squares that a power alone leaves.
_EXPLAINED = 0.05
# A power counts if it explains this share of what the stretches leave. A robust loss's noise scale does.
_POWER_EXPLAINS = 0.15
# Shifts count only if they are exact, but for so much of the squares.
_SHIFT_LEAVES = 1e-4


class Term(NamedTuple):
    """``x H x / 2 + slope · x``, with x the rest's offset from an origin, in its units."""

    slope: np.ndarray
    hessian: Any
    powers: np.ndarray
    stretches: np.ndarray
    #: What the powers and the stretches leave unexplained of the gradient's slopes in the scales.
    tilt: np.ndarray


class Given(NamedTuple):
    """The rest's Gaussian, with the scales at one place."""

    #: Of the whole flat vector.
    mean: np.ndarray
    factor: SparseCholesky


@dataclass(frozen=True)
class Surrogate:
    pattern: Pattern
    #: Where the scales are.
    scales: np.ndarray
    origin: np.ndarray
    unit: np.ndarray
    #: The first is all that no scale moves.
    terms: list[Term]
    #: A root of the Hessian of the pattern's narrow term, which the `precision` lacks.
    narrow: np.ndarray

    def moved(self, offset: np.ndarray) -> Self:
        """With the scales at another place."""
        terms = []
        for term in self.terms:
            root, hessian = np.exp(term.powers @ offset / 2), term.hessian
            scaling = root * np.exp(term.stretches @ offset)
            entries = hessian.data * scaling[hessian.row] * scaling[hessian.col]
            scaled = scipy.sparse.coo_array((entries, hessian.coords), hessian.shape)
            slope, tilt = term.slope + term.tilt @ offset, term.tilt * (root * scaling)[:, None]
            terms.append(term._replace(slope=slope * root * scaling, hessian=scaled, tilt=tilt))
        return replace(self, scales=self.scales + offset, terms=terms)

    def recentred(self, gradient: np.ndarray) -> Self:
        """After Newton's step on the rest, from the energy's ``gradient`` at their mean."""
        (first, *others), factor, slope = (
            self.terms,
            self.given.factor,
            gradient[self.pattern.rest] * self.unit,
        )
        # Each term takes its share, which then moves with the scales as that term does.
        step = factor.colour(factor.whiten(slope[:, None]))[:, 0]
        shares = [term.hessian.tocsr() @ step for term in others]
        pairs = zip((first, *others), (slope - sum(shares), *shares), strict=True)
        return replace(self, terms=[term._replace(slope=term.slope + share) for term, share in pairs])

    def gain(self, gradient: np.ndarray) -> float:
        """By how much that step should lower the energy."""
        return float(np.sum(self.whitened(gradient[None]) ** 2) / 2)

    @cached_property
    def precision(self) -> Any:
        data, rows, columns = (
            np.concatenate([getattr(term.hessian, part) for term in self.terms])
            for part in ("data", "row", "col")
        )
        return scipy.sparse.csr_array((data, (rows, columns)), self.terms[0].hessian.shape)

    @cached_property
    def given(self) -> Given:
        factor, pattern = SparseCholesky(self.precision, self.pattern.counts, self.narrow), self.pattern
        mean = np.empty(len(self.scales) + len(self.unit))
        mean[pattern.scales] = self.scales
        step = factor.colour(factor.whiten(sum(term.slope for term in self.terms)[:, None]))[:, 0]  # type: ignore[index]
        mean[pattern.rest] = self.origin - self.unit * step
        return Given(mean, factor)

    def offsets(self, noise: np.ndarray) -> np.ndarray:
        """From the mean, for each row of the rest's noise."""
        found = np.zeros((len(noise), len(self.given.mean)))
        found[:, self.pattern.rest] = self.given.factor.colour(noise.T).T * self.unit
        return found

    def whitened(self, gradients: np.ndarray) -> np.ndarray:
        """Each row's gradient in the rest's noise."""
        return self.given.factor.whiten((gradients[:, self.pattern.rest] * self.unit).T).T


def _terms_of(energy: Energy, scales: np.ndarray) -> Iterator[np.ndarray]:
    """The first is the sum of all that no scale touches."""
    layout = energy.layout
    named = {name for name in layout.latents if np.isin(layout.indices([name]), scales).any()}
    fixed = np.array(
        [not named or (k in layout.latents and not layout.latents[k].parents & named) for k in energy.sites]
    )
    yield from (1.0 * fixed, *np.eye(len(fixed))[~fixed])


def _sets(layout: Layout, rest: np.ndarray, read: np.ndarray, alone: int) -> np.ndarray:
    """Flags for each set of the rest that is ``read``. Sites up to the size ``alone`` are sets of one."""
    labels, count = [], 0
    for latent in layout.latents.values():
        shape = latent.unconstrained_shape
        own = np.arange(latent.size)
        if latent.size > alone:
            own = np.indices(shape)[np.argmin(shape)].ravel() * (len(shape) > 1 and min(shape) <= _SHORT_AXIS)
        labels.append(count + own)
        count += own.max(initial=0) + 1
    own = np.concatenate(labels)[rest]
    return own == np.unique(own[read])[:, None]


def _stretchable(energy: Energy, term: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """A loss stretches only what the model multiplies, unless a sum over discrete latents hides that."""
    layout = energy.layout
    is_any = layout.discrete or energy.sites[term.argmax()] in layout.latents
    names = (name for name, own in layout.latents.items() if is_any or own.is_multiplied)
    return np.isin(rest, layout.indices(names))


def _are_locations(shifted: np.ndarray, cross: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """Which scales change the gradient as shifts of whole sites do, like the m of ``m * exp(effects)``.

    Those must leave less than is ``otherwise`` left, as a stretch of nearly equal effects is nearly a shift.
    """
    if not np.isfinite(shifted).all() or len(cross) < 2 * shifted.shape[1]:
        return np.zeros(cross.shape[1], bool)
    left = cross - shifted @ np.linalg.lstsq(shifted, cross)[0]
    return np.sum(left**2, 0) < np.minimum(_SHIFT_LEAVES * np.sum(cross**2, 0), np.sum(otherwise**2, 0))


def _effect_of_scales(
    energy: Energy, pattern: Pattern, term: np.ndarray, points: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A term's powers, its stretches and its tilt."""
    (scales, rest), layout = pattern[:2], energy.layout
    read, unit, found = reach(energy, term, rest)[0], units[rest], []
    members = _sets(layout, rest, read & _stretchable(energy, term, rest), _STRETCHED_ALONE)

    def expansion(point: np.ndarray, moved: np.ndarray, ways: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rest's gradient, and its slopes in the ``moved`` scales and along ``ways`` of the rest."""
        vectors = np.zeros((len(moved) + len(ways), len(point)))
        vectors[np.arange(len(moved)), moved], vectors[len(moved) :, rest] = 1, ways
        lengths = np.maximum(np.abs(vectors / units).max(1, keepdims=True), 1e-30)
        gradient, products, *_ = energy.expansion(point, vectors / lengths, term)
        return gradient[rest] * unit, products[:, rest] * unit * lengths

    for point in points:
        gradient, products = expansion(point, scales, members * point[rest])
        found.append((gradient, products[: len(scales)].T, (products[len(scales) :] + members * gradient).T))
    means = [np.mean(part, 0) for part in zip(*found, strict=True)]
    gradients, cross, design = (
        np.concatenate(part - (1 - _OF_THE_MEAN) * mean)
        for part, mean in zip(zip(*found, strict=True), means, strict=True)
    )
    size = gradients @ gradients + 1e-30
    # With the power solved for first, a stretch is used only for what no power can do.
    along, powers = gradients @ design / size, gradients @ cross / size
    left, normal = cross - np.outer(gradients, powers), design.T @ design
    ridge = float(np.finfo(energy.dtype).eps) * (normal.diagonal() + 10)
    stretches = np.linalg.solve(normal - size * np.outer(along, along) + np.diag(ridge), design.T @ left)
    stretches *= np.abs(stretches) > NO_POWER
    after = left - design @ stretches + np.outer(gradients, along @ stretches)
    stretches *= np.sum(after**2, 0) < _EXPLAINED * np.sum(left**2, 0) - 1e-6 * np.sum(cross**2, 0)
    powers, unpowered = powers - along @ stretches, cross - design @ stretches
    explained = size * powers**2 / (np.sum(unpowered**2, 0) + 1e-30)
    powers *= (np.abs(powers) > NO_POWER) & (explained > _POWER_EXPLAINS)
    gradient, first, stretched = found[0]
    by_power = np.outer(gradient, powers)
    is_beyond_a_power = np.sum((first - by_power) ** 2, 0) > _EXPLAINED * np.sum(first**2, 0)
    # A tilt follows a shift exactly, however far. A power or a stretch that mimics one soon goes astray.
    if np.any(is_beyond_a_power & ((powers != 0) | stretches.any(0))):
        shifted = expansion(points[0], scales[:0], _sets(layout, rest, read, FEW_REALS))[1].T
        is_scale = ~(
            is_beyond_a_power & _are_locations(shifted, first, first - by_power - stretched @ stretches)
        )
        powers, stretches = powers * is_scale, stretches * is_scale
    return powers, members.T @ stretches, means[1] - np.outer(means[0], powers) - means[2] @ stretches


def measure(energy: Energy, pattern: Pattern, points: np.ndarray, units: np.ndarray) -> Surrogate | None:
    """About ``points``, which share their scales and mirror each other in turn. None if not finite."""
    (scales, rest), centre, unit = pattern[:2], points.mean(0), units[pattern.rest]
    products = len(rest) - len(pattern.colours) + pattern.colours.max(initial=0)
    at = points[:_DRAWS] if products * energy.effort < _CHEAP else centre[None]
    still = np.zeros(len(scales)), *np.zeros((2, len(rest), len(scales)))
    terms: list[Term] = []
    weights = [term * (1 - pattern.narrow) for term in _terms_of(energy, scales)]
    if (measured := hessians(energy, pattern, weights, at, units)) is None:
        return None
    for term, hessian in zip(weights, measured, strict=True):
        gradient = energy.gradients(points, term + (not terms) * pattern.narrow).mean(0, float)[rest] * unit
        if not np.isfinite(gradient).all():
            return None
        effect = _effect_of_scales(energy, pattern, term, points[:_DRAWS], units) if terms else still
        terms.append(Term(gradient, convex(hessian, pattern.counts).tocoo(), *effect))
    if not all(np.isfinite(term.tilt).all() for term in terms):
        return None
    moves = [bool(term.powers.any() or term.stretches.any()) for term in terms]
    fixed = [term for term, own in zip(terms, moves, strict=True) if not own]
    steady = scipy.sparse.eye_array(len(rest)) * 1e-9
    first = fixed[0]._replace(
        slope=np.sum([term.slope for term in fixed], 0),
        hessian=sum((term.hessian for term in fixed), steady).tocoo(),
        tilt=np.sum([term.tilt for term in fixed], 0),
    )
    terms = [first, *(term for term, own in zip(terms, moves, strict=True) if own)]
    # A coordinate is stretched about 0. The others keep their digits by being measured from their centre.
    origin = np.where(np.any([term.stretches.any(1) for term in terms], 0), 0.0, centre[rest])
    terms = [
        term._replace(slope=term.slope + term.hessian.tocsr() @ ((origin - centre[rest]) / unit))
        for term in terms
    ]
    narrow = narrow_root(energy, centre, units, pattern.narrow)[rest]
    terms[0].slope[:] += narrow @ ((origin - centre[rest]) / unit @ narrow)
    return Surrogate(pattern, centre[scales], origin, unit, terms, narrow)
