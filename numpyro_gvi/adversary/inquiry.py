"""The search for the priors that the data contradict.

A wrong prior hides behind an excuse: a scale grows until the gap looks like chance, and near that fit nothing
is amiss. So each prior gives way to its wide twin in turn, the fit is followed to where the data take it, and
the two are compared by their mass. That ratio is a Bayes factor, which is 1 if the data say nothing.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from numpyro_gvi.adversary.basin import Basin, followed, log_odds
from numpyro_gvi.adversary.beliefs import Beliefs, Twins
from numpyro_gvi.adversary.released import Released
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.fitting.landscape import MOST_FOR_NEWTON, Landscape, has_free_latents
from numpyro_gvi.fitting.search import find_start
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.row_terms import kl_weight
from numpyro_gvi.tracing.top_level import top_level
from numpyro_gvi.tracing.wide_prior import doubted_names

#: A prior that moves an estimate by more standard errors than this has changed the answer.
LARGE_DRAG = 2.0
#: In sds. Nearer minima make one hump, which the check and the chains see whole.
APART = 3.0
# To first order, no mean moves by more sds than the sd of the log-ratio of two priors. Below this it is idle.
_IDLE = 0.3
# In nats: within this, the worse of two accounts holds over a twentieth of the mass.
_CLOSE = 3.0
# So many elements that were let go are tried again one by one.
_FEW = 8


class Account(NamedTuple):
    """Which coordinates' priors are let go, and where the fit then lies."""

    free: np.ndarray
    basin: Basin


class Ruling(NamedTuple):
    best: Account
    #: Those that differ by one step and are nearly as good, the best first.
    close: list[Account]


class Inquiry:
    """Into the priors of these sites, or of all that have a twin. Nothing is computed until it is asked for.

    One that ``is_quick`` makes a new start only where the fit cannot be followed.

    Attributes
    ----------
    lost
        The sites whose priors hold the `settled` account, and without which no minimum was found.
    on_refit
        Is called after each refit.
    """

    def __init__(self, result: Result, names: tuple[str, ...] | None = None, is_quick: bool = False) -> None:
        self._fitted, self._energy, self.fit = result.own, result.own.energy, Basin.of_fit(result)
        known = [name for name, extent in top_level(self._energy.model).items() if extent]
        self.beliefs = Beliefs(
            self._energy, list(known if names is None else names), self.fit.mean, self.fit.sd
        )
        self._chains, self._is_quick = result.chains, is_quick
        self.lost: list[str] = []
        self.on_refit: Callable[[], object] = lambda: None
        self._known: dict[bytes, Account | None] = {}

    def _holding(self, basin: Basin, twins: Twins, free: np.ndarray) -> list[str]:
        """The sites whose priors are not idle."""
        term, draws = np.isin(basin.energy.sites, self.beliefs.names), basin.draws
        if self._chains is not None and basin.distance(self.fit.mean) < APART:
            # A nest can be too narrow along a ridge, which is just where a prior holds.
            points = np.concatenate(self._chains.points)
            draws = points[:: 1 + len(points) // len(draws)].astype(float)
        with np.errstate(all="ignore"):
            slopes = basin.energy.gradients(draws, term) - twins.at(draws)[1]
            changes = np.where(free, 0, slopes * (draws - draws.mean(0)))
            sizes = {k: np.mean(changes[:, own].sum(1) ** 2) for k, own in self.beliefs.places.items()}
        return [name for name, size in sizes.items() if not size < _IDLE**2]

    def may_be_held(self) -> bool:
        """Whether the fit moves far once no prior holds it. It compiles nothing."""
        beliefs, fit = self.beliefs, self.fit
        if not (names := self._holding(fit, beliefs.guessed_twins, beliefs.flags([]))):
            return False
        energy = Released(self._energy, beliefs, beliefs.guessed_twins, beliefs.flags(names))
        freed = followed(energy, fit.mean, fit.root, rounds=1)
        # Halfway down a curved valley the Gaussian is wide, and so near only by its own sds.
        if freed and freed.distance(fit.mean) <= LARGE_DRAG and fit.distance(freed.mean) > APART:
            freed = followed(energy, freed.mean, freed.root)
        return freed is None or freed.distance(fit.mean) > LARGE_DRAG

    @cached_property
    def _landscape(self) -> Landscape | None:
        """For a new start, where a valley may be curved or a loss flat. A hierarchy's nest needs none."""
        fitted, layout = self._fitted, self._fitted.layout
        is_small = layout.size <= MOST_FOR_NEWTON and not layout.is_hierarchical
        if not has_free_latents(layout) or not (is_small or fitted.objective.redescends(layout)):
            return None
        return Landscape(fitted.program.model, fitted.objective, fitted.data, fitted.model_params, 1.0)

    def _released(self, energy: Energy, free: np.ndarray) -> Released:
        return Released(energy, self.beliefs, self.beliefs.twins, free)

    def _new_start(self, free: np.ndarray, near: Basin) -> tuple[np.ndarray, np.ndarray] | None:
        if (landscape := copy.copy(self._landscape)) is None:
            return None
        landscape.energy = self._released(landscape.energy, free)
        if not landscape.robust:
            start = find_start(landscape, is_rough=True)
            return np.asarray(start.loc, float), np.asarray(start.root, float)
        # Rows that a prior has made look like outliers still pull on the log-loss.
        plain = followed(
            landscape.log_loss(jax.tree.map(np.ones_like, landscape.counts)), near.mean, near.root, 1
        )
        return (plain.mean, plain.root) if plain else None

    def _afresh(self, free: np.ndarray, near: Basin, found: Basin | None) -> Basin | None:
        """The minimum that a new start leads to, unless that start is at the one ``found``."""
        if (start := self._new_start(free, near)) is None or (found and found.distance(start[0]) < 1):
            return None
        return followed(self._released(self._energy, free), *start)

    @cached_property
    def _hides_a_minimum(self) -> bool:
        """Whether new starts can pay. A minimum that loses with all priors let go also loses with a few."""
        free, near = self.beliefs.flags(self.beliefs.names), self.first.basin
        if (found := followed(self._released(self._energy, free), near.mean, near.root)) is None:
            return True
        other = self._afresh(free, near, found)
        return bool(other and log_odds(other, found) > -_CLOSE and found.distance(other.mean) > APART)

    def _account(self, free: np.ndarray, near: Basin, afresh: bool = True) -> Account | None:
        if free.tobytes() not in self._known:
            found = followed(self._released(self._energy, free), near.mean, near.root)
            if afresh and (not found or (not self._is_quick and self._hides_a_minimum)):
                other = self._afresh(free, near, found)
                found = other if other and (not found or log_odds(other, found) > 0) else found
            self._known[free.tobytes()] = Account(free, found) if found else None
            self.on_refit()
        return self._known[free.tobytes()]

    @cached_property
    def first(self) -> Account:
        """The one that the fit gives."""
        doubted = [name for name in self.beliefs.names if name in doubted_names(self._energy.model.fn)]
        free = self.beliefs.flags(doubted) & (self.beliefs.doubt(self.fit.mean[None]) > 0.5)
        as_fitted = Account(free, replace(self.fit, energy=self._released(self.fit.energy, free)))
        self._known[free.tobytes()] = found = self._account(free, self.fit, afresh=False) or as_fitted
        return found

    def held(self, median: np.ndarray) -> np.ndarray:
        """Where the priors hold the answer. The approximation's error cancels if both ends come from it."""
        basin = self.first.basin
        return basin.mean if kl_weight(self._fitted) and basin.distance(median) < APART else median

    def _steps(self, account: Account, cost: float) -> Iterator[Account | None]:
        """Each prior that holds is let go, and then all, as two may share an excuse. Or one comes back."""
        beliefs, (free, basin) = self.beliefs, account
        holding = self._holding(basin, beliefs.twins, free)
        alone = {name: self._account(free | beliefs.flags([name]), basin) for name in holding}
        self.lost = [name for name, found in alone.items() if found is None]
        # The step that went furthest has the least way left to go.
        near = max(
            (basin, *(own.basin for own in alone.values() if own)), key=lambda own: own.distance(basin.mean)
        )
        for names in [[name] for name in holding] + [beliefs.names]:
            yield (wider := self._account(free | beliefs.flags(names), near))
            if wider and len(np.unique(beliefs.units[wider.free & ~free])) > 1:
                chosen = free.copy()
                for name in names:
                    evidence = beliefs.evidence(name, wider.basin.mean, wider.basin.sd)
                    chosen[beliefs.places[name]] |= evidence > cost
                yield self._account(chosen, wider.basin)
        units = np.unique(beliefs.units[free])
        singles = [beliefs.units == unit for unit in units] if len(units) <= _FEW else []
        for part in (*singles, *(beliefs.flags([name]) for name in beliefs.names)):
            yield self._account(free & ~part, basin)

    def _gain(self, one: Account, other: Account, cost: float) -> float:
        """The log of the first's odds, if each prior that is let go has this ``cost``."""
        beliefs, changes = self.beliefs, one.free.astype(int) - other.free
        is_unit = beliefs.units == np.arange(len(changes))

        def mean_ratio(basin: Basin) -> float:
            return sum(
                beliefs.log_ratios(name, basin.draws[:, own], basin.mean).mean(0)[read] @ changes[own][read]
                for name, own in beliefs.places.items()
                if (read := is_unit[own] & (changes[own] != 0)).any()
            )

        # By Jensen's inequality the odds lie between these, which a rough nest's error cannot move far.
        odds = np.fmin(
            np.fmax(log_odds(one.basin, other.basin), mean_ratio(other.basin)), mean_ratio(one.basin)
        )
        return float(odds - cost * changes[is_unit].sum())

    def settled(self, factor: float) -> Ruling:
        """The best account, if it takes this Bayes factor to let a prior go."""
        account, cost, seen = self.first, np.log(factor), set()
        while True:
            seen.add(account.free.tobytes())
            others = {own.free.tobytes(): own for own in self._steps(account, cost) if own}
            others.pop(account.free.tobytes(), None)
            gains = {key: self._gain(other, account, cost) for key, other in others.items()}
            ranked = sorted((key for key in gains if gains[key] > -_CLOSE), key=lambda key: -gains[key])
            if not (better := [key for key in ranked if gains[key] > 0 and key not in seen]):
                return Ruling(account, [others[key] for key in ranked])
            account = others[better[0]]

    def rivals(self, best: Account, factor: float) -> list[Account]:
        """The accounts seen so far that keep a prior which the best lets go, and are nearly as good."""
        others = (own for own in self._known.values() if own and (best.free & ~own.free).any())
        return [own for own in others if self._gain(own, best, np.log(factor)) > -_CLOSE]

    def drags(self, best: Account, held: np.ndarray) -> np.ndarray:
        """How many sds each coordinate moves from ``held``, once its own site's prior is let go as well."""
        beliefs, (free, basin) = self.beliefs, best
        holding = self._holding(basin, beliefs.twins, free)
        found = (basin.mean - held) / basin.sd if free.any() else np.zeros(len(held))
        # Idle priors do too little to get in each other's way, so one refit serves them all.
        for names in (*([name] for name in holding), [k for k in beliefs.names if k not in holding]):
            own = beliefs.flags(names) & ~free
            if (wider := self._account(free | own, basin, afresh=False)) is None:
                found[own] = np.nan
                continue
            mean, sd = wider.basin.mean, wider.basin.sd
            # Where the twin gives most of the precision, it is not the data that move the estimate.
            found[own] = np.where(beliefs.twins.at(mean)[2] * sd**2 > 0.5, 0.0, (mean - held) / sd)[own]
        return found
