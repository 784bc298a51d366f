"""Optima whose density against the prior is a known function of the loss, from independent SMC runs."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from numpyro_gvi.adversary.floor import Floor
from numpyro_gvi.divergences.conjugates import Best, Conjugate
from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.errors import GVIError
from numpyro_gvi.exact.target import Target, TrialDraws
from numpyro_gvi.exact.tempering import Tempered, temper
from numpyro_gvi.findings import FewEffectiveDraws, Finding, MissedMass
from numpyro_gvi.result.checked import Atom, Chains
from numpyro_gvi.result.site_draws import sites_at

_FEWEST_PARTICLES, _FEWEST_EFFECTIVE = 500, 100
# Mass within this many of the divergence's weight from the least loss counts as the atom.
_RESOLUTION = 1e-4


class _Optimum(NamedTuple):
    """One run's answer."""

    points: np.ndarray
    loss: np.ndarray
    value: float
    atom: float
    effective_size: float


def _coldest(term: Divergence, weight: float, target: Target, trials: TrialDraws, floor: Floor) -> float:
    """How far the ladder must reach to resolve the optimum's peak."""
    if term.allows_atoms:
        rounding = 30 * np.finfo(target.loc.dtype).eps * abs(floor.loss)
        return max(0.1 / max(_RESOLUTION * weight, rounding), 3 / weight)
    if term.of_kl is not None:
        # A function of KL acts as KL times its slope. The slope at the fit's KL is near enough.
        return 3 / weight / float(jax.grad(term.of_kl)(max(-float(trials.log_ratio.mean()), 0.0)))
    return (1 if term.is_kl else 3) / weight


def _optimum(
    run: Tempered,
    conjugate: Conjugate,
    weight: float,
    least: float | None,
    resolution: float,
    count: int,
    random: np.random.Generator,
) -> _Optimum:
    """``least`` is the lowest loss anywhere, if an atom may form there."""
    h, log_weights = -run.loss / weight, run.log_weights
    if least is not None:
        # A particle that is next to the minimum would take the atom's mass as its own.
        h = np.append(np.minimum(h, -(least + resolution) / weight), -least / weight)
        log_weights = np.append(log_weights, -np.inf)
    best = Best(*conjugate(h, log_weights))
    masses = best.masses[: len(run.loss)]
    if not masses.sum() > 0:
        raise GVIError(
            "The optimum is one point, the loss's minimiser: this divergence charges too little for that. "
            "Raise its weight, or use KL()."
        )
    masses = masses / masses.sum()
    chosen = np.searchsorted(np.cumsum(masses), (np.arange(count) + random.random()) / count)
    chosen = random.permutation(np.minimum(chosen, np.flatnonzero(masses)[-1]))
    return _Optimum(
        run.points[chosen], run.loss[chosen], -weight * best.value, best.atom, 1 / np.sum(masses**2)
    )


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values)))


def by_smc(
    target: Target,
    trials: TrialDraws,
    floor: Floor,
    weight: float,
    term: Divergence,
    randoms: Iterable[np.random.Generator],
    num_samples: int,
) -> Chains:
    """A run for each of ``randoms``."""
    coldest, particles = (
        _coldest(term, weight, target, trials, floor),
        max(2 * num_samples, _FEWEST_PARTICLES),
    )
    optima, lost_mass, least, place = [], False, floor.loss, floor.point
    for random in randoms:
        run = temper(target, trials, coldest, particles, random)
        if run.loss.min() < least:
            least, place = run.loss.min(), run.points[np.argmin(run.loss)]
        options = least if term.allows_atoms else None, 0.1 / coldest, num_samples, random
        optima.append(_optimum(run, term.conjugate, weight, *options))
        lost_mass |= run.lost_mass
    faults: list[Finding] = []
    if lost_mass:
        faults.append(
            MissedMass(
                "SMC found less mass than the fitted Gaussian covers, so it missed a part of the optimum. "
                "Raise num_samples, or tighten the priors."
            )
        )
    if (effective := min(optimum.effective_size for optimum in optima)) < _FEWEST_EFFECTIVE:
        faults.append(
            FewEffectiveDraws(f"A run's draws rest on about {effective:.0f} particles. Raise num_samples.")
        )
    atom, (mass, se) = None, _mean_and_error([optimum.atom for optimum in optima])
    if mass > 0:
        sites = sites_at(target.fitted, place[None].astype(target.loc.dtype))
        atom = Atom(mass, se, {name: np.asarray(value)[0] for name, value in sites.items()})
    points, loss = (np.stack([optimum[part] for optimum in optima]) for part in (0, 1))
    value, value_se = _mean_and_error([optimum.value for optimum in optima])
    return Chains("tempered SMC", points, {"loss": loss}, faults, value, value_se, atom)
