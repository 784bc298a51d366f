"""A robust fit: rules for its rows before the first step, and a second try if it ends badly."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_gvi.defences.breakdown import breakdown
from numpyro_gvi.defences.covariates import remote_rows, rows_disagree, wild_rows
from numpyro_gvi.defences.probing import Spread, can_probe
from numpyro_gvi.defences.rescue import blur_for, exact_fit, from_the_plain_fit
from numpyro_gvi.defences.small_cells import Rows, abandoned, kept, outweighing, weakly_held, witnessed
from numpyro_gvi.defences.split_likelihood import censored_by_hand
from numpyro_gvi.findings import Finding, VaguePrior
from numpyro_gvi.foundation.sharding import replication
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.start.initial_state import begin
from numpyro_gvi.start.landscape import robust_sites
from numpyro_gvi.start.leverage import FOREIGN, ordinariness
from numpyro_gvi.start.search import Start
from numpyro_gvi.step.placement import Reached

# A search that keeps some small groups may lose another.
_MOST_SEARCHES = 3


@dataclass(frozen=True)
class _Begun:
    """Where the search for a start ends, whatever state or parameters the user gave."""

    asked: Problem
    start: Start | None
    state: Reached

    @classmethod
    def of(cls, asked: Problem) -> "_Begun":
        problem, state = begin(asked.changed(init_state=None, init_params=None))
        return cls(asked, problem.request.start, state)

    @cached_property
    def fitted(self) -> Fitted:
        return Fitted.of(self.asked.stepper, self.state, self.asked.objective, self.asked.data)

    @property
    def spread(self) -> Spread | None:
        """None where it misleads: a hierarchy's scales are held, and first-order steps find no width."""
        if self.start is None or self.start.survey is None or self.asked.stepper.layout.is_hierarchical:
            return None
        return Spread.of(self.start.loc, self.start.root)

    def again(self, **rules: Any) -> "_Begun":
        return _Begun.of(self.asked.changed(objective=self.asked.objective.with_rules(**rules)))

    def problem(self, trusted: Rows) -> Problem:
        problem = self.asked.changed(objective=self.asked.objective.with_rules(trusted=trusted))
        is_users = problem.request.init_state is not None or problem.request.init_params
        return problem if is_users else problem.changed(init_state=self.state, start=self._under(trusted))

    def _under(self, trusted: Rows) -> Start | None:
        """A minimum that only gives trusted rows up for the prior is no rival any more."""
        if self.start is None or not trusted:
            return self.start
        points = np.vstack([self.start.loc, self.start.minima])
        each = {
            k: own.reshape(len(points), -1) for k, own in kept(self.fitted, points, list(trusted)).items()
        }
        gives_up = np.any(
            [(~own & trusted[k].ravel()).any(1) & (own.sum(1) < own[0].sum()) for k, own in each.items()], 0
        )
        return self.start._replace(scores=jax.device_put(np.where(gives_up[1:], np.inf, self.start.scores)))


def _united(*each: Rows) -> Rows:
    """A site with no such row is left out, so that a fit with none compiles nothing new."""
    names = {name for rows in each for name, flags in rows.items() if flags.any()}
    return {name: np.any([rows[name] for rows in each if name in rows], 0) for name in sorted(names)}


def _with_rules(begun: _Begun, sites: list[str]) -> tuple[_Begun, Rows]:
    """The start under the rules that the data call for, and the rows that are trusted."""
    if begun.start is None or begun.start.survey is None:
        return begun, {}
    survey = jax.device_get(begun.start.survey)
    if blur := blur_for(begun.fitted, survey, sites):
        begun = begun.again(blur=blur)
    if rows_disagree(survey):
        remote, observed = remote_rows(begun.fitted), begun.fitted.layout.observed
        begun = begun.again(ordinary={k: ordinariness(remote[k]) for k in sites if observed[k].is_discrete})
    lost: Rows = {}
    for _ in range(_MOST_SEARCHES):
        if (spread := begun.spread) is None or begun.start is None:
            return begun, lost
        has_discounted = not all(map(np.all, kept(begun.fitted, spread.loc[None], sites).values()))
        if not has_discounted or not (more := _united(abandoned(begun.fitted, spread, sites))):
            break
        # The search itself preferred the prior. With those rows trusted it finds where they lie.
        more = witnessed(begun.fitted, begun.start.minima, more)
        lost = _united(lost, more)
        begun = replace(begun.again(trusted=lost), asked=begun.asked)
    if (spread := begun.spread) is None:
        return begun, lost
    return begun, _united(
        lost, weakly_held(begun.fitted, spread, sites), _precise(begun.fitted, spread, sites)
    )


def _precise(fitted: Fitted, spread: Spread, sites: list[str]) -> Rows:
    if not (precise := _united(outweighing(fitted, spread, sites))):
        return {}
    # A row that knows much only by its covariates may have those wrong.
    remote = remote_rows(fitted)
    return {name: rows & (remote[name] < FOREIGN) for name, rows in precise.items()}


def _unguarded(result: Result, begun: _Begun, sites: list[str]) -> Rows:
    """The rows that only the fit itself shows to need trust."""
    spread = Spread.of_guide(result.own)
    if spread is None or result.ending is Ending.INTERRUPTED:
        return {}
    lost = _abandoned(result, spread, sites)
    if lost and begun.start is not None:
        lost = witnessed(begun.fitted, begun.start.minima, lost)
    if result.ending is not Ending.SETTLED:
        return lost
    if begun.spread is None:
        return _united(lost, weakly_held(result.own, spread, sites))
    # The start is a mode, whose noise is narrower than the fit's.
    has_discounted = spread.root.ndim == 2 and any(result.rows[name].discounted.any() for name in sites)
    return _united(lost, _precise(result.own, spread, sites) if has_discounted else {})


def _abandoned(result: Result, spread: Spread, sites: list[str]) -> Rows:
    has_discounted = any(result.rows[name].discounted.any() for name in sites)
    return _united(abandoned(result.own, spread, sites)) if has_discounted else {}


def doubts(result: Result, pilot: Result) -> list[Finding]:
    """What may be wrong with a robust fit that has not failed. The ``pilot`` made the search."""
    problem = result.problem
    sites = robust_sites(problem.stepper.program.model, problem.objective)
    if not sites or result.verdict.status in ("stalled", "diverged") or result.ending is Ending.INTERRUPTED:
        return []
    found = [*breakdown(result, pilot.problem.objective), *censored_by_hand(problem)]
    return [*_given_up(result, sites), *found, *wild_rows(result)] if can_probe(problem) else found


def _given_up(result: Result, sites: list[str]) -> Iterator[Finding]:
    spread = Spread.of_guide(result.own)
    for name, rows in () if spread is None else _abandoned(result, spread, sites).items():
        yield VaguePrior(
            f"The fit ignores {result.rows_text(name, rows)} of {name!r}, though no other rows contradict "
            "them: their latents went back to a wide prior, where a robust loss is flat. Tighten that "
            'prior, or use fit with a β- or γ-loss of weight "auto", which keeps such rows.'
        )


def defended(problem: Problem, solve: Solve) -> Result:
    """``solve(problem)``, with what a loss that is flat far from the data needs."""
    model, objective = problem.stepper.program.model, problem.objective
    robust = robust_sites(model, objective)
    sites = [name for name in objective.defended_sites(model.layout) if name in robust]
    if not sites or not can_probe(problem) or replication(problem.data) is not None:
        result = solve(problem)
        return from_the_plain_fit(result, problem, solve) if robust else result
    begun, trusted = _with_rules(_Begun.of(problem), sites)
    result = solve(begun.problem(trusted))
    if more := _unguarded(result, begun, sites):
        trusted = _united(trusted, more)
        result = solve(begun.again(trusted=trusted).problem(trusted).changed(checkpoint=None))
    result = from_the_plain_fit(result, problem, solve)
    return result.adding(*exact_fit(result))
