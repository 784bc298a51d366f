"""The sound fit: the log-loss's, to the rows that the other rows do not contradict.

A robust start says which rows to leave out first. Each is then judged by its prediction from the rest, so a
row that nothing else can predict comes back.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.findings import Finding
from numpyro_gvi.fitting.far_minima import are_apart, best_afar, far_fits, softened
from numpyro_gvi.fitting.gaussian_fit import Settled, from_its_mode
from numpyro_gvi.fitting.search import Rival
from numpyro_gvi.robust.drift import Drift
from numpyro_gvi.robust.surprise import (
    ALONE,
    MILD,
    Rows,
    Surprises,
    chances,
    most_by_chance,
    surprises_at,
    too_rare,
    width_of,
)

# Rounds end once this many rows change sides, over the root of all rows. Each moves a scale by some 5 sds
# over that root.
_MOST_ROUNDS, _SETTLED = 30, 0.05
#: In rows and coordinates: above this, another fit takes seconds.
COSTLY = 20_000
# A weight that stays within this factor has not changed.
_SAME_WEIGHT = 1.5
# Mild outliers come back if that costs less than this share of the surprise that makes one.
_CHEAP, _WAVES = 0.6, 3
# They stay out only at such odds, as some of a sample's many subsets look wrong by chance.
_ODDS = 20
# A sound fit that is so many times narrower than the robust start has missed a part of its range.
_NARROWER = 1.5
# That of z²/2.
_MEDIAN_SURPRISE = 0.227


class Screened(NamedTuple):
    surprises: Surprises
    outliers: Rows
    #: In the sound fit: 0 for an outlier, and 1 for all but a few others.
    weights: Rows
    findings: tuple[Finding, ...] = ()
    #: Outliers that get no weight, however well they fit.
    barred: Rows = {}  # noqa: RUF012
    #: Outliers that nearly came back. The loss alone decides their weight.
    doubtful: Rows = {}  # noqa: RUF012
    rival: Rival | None = None

    @property
    def fit(self) -> Settled:
        return self.surprises.fit

    @property
    def has_outliers(self) -> bool:
        return any(rows.any() for rows in self.outliers.values())


def _outliers(energy: Energy, surprises: Rows, convicted: Rows) -> Rows:
    return {k: too_rare(chances(energy, k, own)) | convicted.get(k, False) for k, own in surprises.items()}


def outliers_at(energy: Energy, sites: list[str], loc: np.ndarray) -> Rows:
    return _outliers(energy, {k: own[0] for k, own in surprises_at(energy, sites, loc[None]).items()}, {})


def _convicted(chances: np.ndarray) -> np.ndarray:
    """The more of the suspects are surely wrong, the less surprise makes another one likely so."""
    sure = too_rare(chances)
    return sure | (chances < sure.sum() / max(np.sum(~np.isnan(chances)), 1) / 2)


def _judged(energy: Energy, predictive: Rows, at_centre: Rows, convicted: Rows) -> tuple[Rows, Rows]:
    """The outliers, and the rows' weights."""
    outliers, weights = _outliers(energy, predictive, convicted), {}
    for name, rows in outliers.items():
        # A small group comes back by Student's weights, so that its own rows can outvote a wild one.
        limit = most_by_chance(energy, name)
        weights[name] = ~rows * limit / np.fmax(at_centre[name], limit)
    return outliers, weights


def _is_among(weights: Rows, earlier: list[Rows]) -> bool:
    """Rounds may go in a circle, so any earlier one will do."""

    def changed(before: Rows) -> int:
        pairs = ((own, before[name]) for name, own in weights.items())
        return sum(int(np.sum(np.maximum(*pair) > _SAME_WEIGHT * np.minimum(*pair))) for pair in pairs)

    return min(map(changed, earlier)) <= _SETTLED * np.sqrt(sum(own.size for own in weights.values()))


def _drifted(found: Screened, convicted: Rows) -> Rows:
    """After rounds without a fit. Rows that come back widen the noise a little, which brings back others."""
    drift, earlier = Drift(found.surprises), [found.weights]
    last = drift.step(found.weights)
    for _ in range(_MOST_ROUNDS):
        weights = _judged(found.surprises.energy, *drift.surprises(), convicted)[1]
        # Steps that do not shrink fast have overshot, as the curvature has changed.
        if not (move := drift.step(weights)) < last / 2:
            break
        if _is_among(weights, earlier):
            return weights
        earlier, last = [*earlier, weights], move
    return earlier[-1]


def _iterated(
    energy: Energy, weights: Rows, start: tuple[np.ndarray, np.ndarray], convicted: Rows, by_steps: Any
) -> Screened | None:
    found, earlier = None, [weights]
    for _ in range(_MOST_ROUNDS):
        plain = energy.log_loss(earlier[-1])
        if (fit := from_its_mode(plain, *start) or (by_steps and by_steps(plain))) is None:
            break
        surprises, start = Surprises(energy, list(weights), fit), (fit.loc, fit.root)
        found = Screened(surprises, *_judged(energy, surprises.predictive, surprises.at_centre, convicted))
        if _is_among(found.weights, earlier):
            break
        earlier.append(_drifted(found, convicted) if energy.cost > COSTLY else found.weights)
    return found


def _without_hidden_ones(found: Screened, convicted: Rows) -> Screened:
    """A row with an effect of its own looks sound while it is in the fit. With equal effects it shows."""
    surprises, fit, energy = found.surprises, found.fit, found.surprises.energy
    layout, weights, pooled = energy.layout, dict(found.weights), fit.loc.copy()
    if not layout.is_hierarchical:
        return found
    alone = {name: own > ALONE for name, own in surprises.leverages.items()}
    if not (count := sum(map(np.sum, alone.values()))):
        return found
    for own in (layout.indices([name]) for name in layout.effects if 2 * layout.latents[name].size >= count):
        pooled[own] = np.median(pooled[own])
    for name, (own,) in surprises_at(energy, list(alone), pooled[None]).items():
        dispersion = max(1, np.nanmedian(own) / _MEDIAN_SURPRISE)
        weights[name] = weights[name] * ~(alone[name] & too_rare(chances(energy, name, own / dispersion)))
    if all(np.array_equal(own, found.weights[name]) for name, own in weights.items()):
        return found
    return _iterated(energy, weights, (fit.loc, fit.root), convicted, None) or found


def _price(energy: Energy, name: str, rows: np.ndarray, unusual: Any) -> Any:
    """Of calling each of these rows an outlier, as a surprise. No search chose the ``unusual`` ones."""
    count = max(rows.sum(), 1)
    typical = width_of(energy, name) / 2
    return (
        typical + _CHEAP * (most_by_chance(energy, name) - np.log(count)) + ~unusual * np.log(_ODDS) / count
    )


def _with_mild_ones_back(found: Screened, convicted: Rows, unusual: Rows) -> Screened:
    """Rows that surprise for one shared reason, as a small group's do, cost little to take in together.

    So do the tails of a small sample, whose middle may by chance be very tight. Each wider fit makes further
    rows mild, so they come back in waves.
    """
    fit, energy, there = found.fit, found.surprises.energy, found.surprises.predictive
    untried = {name: rows & ~convicted.get(name, np.False_) for name, rows in found.outliers.items()}

    def are_mild(rows: Rows, surprises: Rows) -> Rows:
        return {k: own & (surprises[k] < MILD * most_by_chance(energy, k)) for k, own in rows.items()}

    wider, mild = fit, {name: np.zeros_like(rows) for name, rows in untried.items()}
    for _ in range(_WAVES if energy.cost <= COSTLY else 0):
        new = are_mild(untried, there)
        if not any(rows.any() for rows in new.values()):
            break
        mild, untried = {k: mild[k] | new[k] for k in new}, {k: untried[k] & ~new[k] for k in new}
        weights = {name: np.where(mild[name], 1.0, own) for name, own in found.weights.items()}
        reached = from_its_mode(energy.log_loss(weights), wider.loc, wider.root)
        if reached is None or (reached.nest is None) != (fit.nest is None):
            break
        wider, rows = reached, energy.at(reached.loc[None]).rows
        there = {k: own[0] for k, own in surprises_at(energy, list(mild), wider.loc[None]).items()}
        # A lone row was judged at the right odds already, unless it is the first of a tail.
        if sum(map(np.sum, [*mild.values(), *are_mild(untried, there).values()])) < 2:
            break
        cost = (wider.history[-1] - fit.history[-1]) / energy.inputs.strength
        for name, own in mild.items():
            # A row that surprises both fits is in favour of neither, and takes no part in the next wave.
            gains = np.maximum(_price(energy, name, own, unusual.get(name, np.False_)) - there[name], 0)
            cost += np.sum((rows[name].log_densities[0] - gains)[own])
            mild[name] = own & (gains > 0)
        if cost < 0:
            return _iterated(energy, weights, (wider.loc, wider.root), convicted, None) or found
        found = found._replace(doubtful=dict(mild)) if cost < np.log(_ODDS) else found
    return found


def _cost(found: Screened) -> float:
    """The fit's free energy, with the `_price` of each row that it left out."""
    fit, energy = found.fit, found.surprises.energy
    rows, cost = energy.at(fit.loc[None]).rows, fit.free_energy
    for name, weights in fit.energy.objective.rules.batch_weights.items():
        peaks = rows[name].log_densities[0] + found.surprises.at_centre[name]
        left_out = (1 - weights) * ~np.isnan(peaks)
        cost += left_out.sum() * (_price(energy, name, left_out, np.False_) - np.nanmedian(peaks))
    return cost


def with_groups_back(energy: Energy, loc: np.ndarray, plain: np.ndarray, minima: np.ndarray) -> np.ndarray:
    """A robust start may leave a small group for a wide prior. The plain fit or the lowest minimum has it.

    At a minimum, a coordinate that moves alone lowers the energy only if it finds rows that were given up.
    """
    energy = energy.following(loc, loc[None])[0]
    for other in (minima[np.argmin(energy.values(minima))], plain):
        values = energy.values(np.vstack([loc, np.where(np.eye(len(loc)), other, loc)]))
        loc = np.where(values[1:] < values[0] - 1 / 2, other, loc)
    return loc


def convicted_by_the_rest(
    energy: Energy, sites: list[str], suspects: Rows, loc: np.ndarray, root: np.ndarray | None
) -> Rows:
    """Suspects may surprise only mildly. If a few came back, they would pull the fit towards the others.

    Without a ``root``, ``loc`` is already the fit to the other rows.
    """
    found = {name: own[0] for name, own in surprises_at(energy, sites, loc[None]).items()}
    rest = {k: 1.0 - (rows | suspects.get(k, False)) for k, rows in _outliers(energy, found, {}).items()}
    if root is not None and (fit := from_its_mode(energy.log_loss(rest), loc, root)):
        found = Surprises(energy, sites, fit).predictive
    return {k: _convicted(np.where(own, chances(energy, k, found[k]), np.nan)) for k, own in suspects.items()}


def screened(
    energy: Energy,
    sites: list[str],
    loc: np.ndarray,
    root: np.ndarray,
    convicted: Rows,
    by_steps: Any = None,
    unusual: Rows | None = None,
) -> Screened | None:
    """From a robust start; None if no fit is found. The ``convicted`` rows stay out.

    ``by_steps`` fits an energy where curvature cannot. ``unusual`` marks rows whose covariates lie far out.
    """

    def begun_at(loc: np.ndarray, root: np.ndarray) -> Screened | None:
        first = {name: own[0] for name, own in surprises_at(energy, sites, loc[None]).items()}
        weights = {name: 1.0 - rows for name, rows in _outliers(energy, first, convicted).items()}
        return _iterated(energy, weights, (loc, root), convicted, by_steps)

    def afar(own: Screened) -> Iterator[Screened]:
        # Where the data only rule a stretch out, a Gaussian keeps to one side, and the start sees further.
        start = Settled(energy, np.asarray(loc, float), np.asarray(root, float), [])
        is_aside = own is first and not own.fit.nest and np.any(start.sd > _NARROWER * own.fit.sd)
        for fit in (own.fit, start)[: 1 + is_aside]:
            fits = far_fits(fit._replace(energy=softened(energy, fit.loc, sites)))
            yield from filter(None, (begun_at(other.loc, other.root) for other in fits))

    if (first := begun_at(loc, root)) is None:
        return None
    found, other = best_afar(first, afar, _cost)
    rival = None
    # One that only leaves out other rows is for the power to judge.
    if other and are_apart(found.fit, other.fit) and _is_among(other.weights, [found.weights]):
        rival = Rival(other.fit.loc, other.fit.sd, _cost(other) - _cost(found))
    found = _with_mild_ones_back(_without_hidden_ones(found, convicted), convicted, unusual or {})
    return found._replace(rival=rival)
