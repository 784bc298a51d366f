"""A robust fit: its power and the rules for its rows before the first step, and a second try if it fails."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.findings import Finding, VaguePrior
from numpyro_gvi.fitting.dispersal import component_count
from numpyro_gvi.fitting.gaussian_fit import Settled, as_it_is
from numpyro_gvi.fitting.initial_state import begin, goes_by_curvature, to_search
from numpyro_gvi.fitting.landscape import robust_sites
from numpyro_gvi.fitting.leverage import FOREIGN
from numpyro_gvi.fitting.search import Start, rescored
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.placement import Reached
from numpyro_gvi.result.choices import PowerCurve
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.robust.automatic_power import (
    DEFAULT,
    PILOT,
    choosing_sites,
    doubt_of,
    power_curve,
    power_scale,
)
from numpyro_gvi.robust.breakdown import better_fit, breakdown
from numpyro_gvi.robust.covariates import by_covariates, rows_disagree, wild_rows
from numpyro_gvi.robust.feedback import mended_problem, without_feedback
from numpyro_gvi.robust.probing import Spread, can_probe
from numpyro_gvi.robust.rescue import blur_for, exact_fit, from_the_plain_fit
from numpyro_gvi.robust.rounding import Rounding
from numpyro_gvi.robust.rules import rules_for
from numpyro_gvi.robust.screening import Screened, convicted_by_the_rest, screened, with_groups_back
from numpyro_gvi.robust.split_likelihood import censored_by_hand
from numpyro_gvi.robust.surprise import Rows, Surprises, most_by_chance

# A row was given up if the fit's own uncertainty explains all but this share of its surprise.
_EXPLAINED = 0.25


class _Pilot(NamedTuple):
    """A first robust answer, by which the rows are judged."""

    problem: Problem
    reached: Reached
    #: The fit, if the search alone gave no answer.
    result: Result | None = None
    #: If it has spread the values over their rounding.
    rounding: Rounding | None = None

    @property
    def fitted(self) -> Fitted:
        return Fitted.of(self.problem.stepper, self.reached, self.problem.objective, self.problem.data)

    @property
    def start(self) -> Start | None:
        return None if self.result else self.problem.request.start


def _searched(problem: Problem, blur: Rows) -> _Pilot:
    objective = problem.objective.with_rules(blur=blur)
    return _Pilot(*begin(problem.changed(objective=objective, init_state=None, init_params=None)))


def _without_exact_fits(pilot: _Pilot, problem: Problem, sites: list[str]) -> _Pilot:
    """Rows that are fitted exactly have been rounded, or else have no noise."""
    if pilot.start is None or pilot.start.survey is None:
        return pilot
    rounding = Rounding(pilot.fitted.energy, sites, pilot.start.loc, pilot.start.survey.plain)
    rounded = _searched(problem, rounding.blur)._replace(rounding=rounding) if rounding.blur else None
    if rounded and rounded.start and not rounding.is_exact:
        return rounded
    # A scale that has collapsed gives up even rows that are off by a float's rounding. Slight noise stops it.
    blur = blur_for(pilot.fitted, pilot.start.survey, sites)
    exact = _searched(problem, blur) if blur else pilot
    fits = [(own.fitted.energy, own.start.loc) for own in (rounded, exact) if own and own.start]
    return rounded if rounded and len(fits) == 2 and rounding.explains_the_ties(*fits) else exact


def _pilot(problem: Problem, sites: list[str], solve: Solve) -> _Pilot:
    """The search's, whatever state the user gave. It cannot set a model's parameters, or see all its rows."""
    program = problem.stepper.program
    if not program.model.has_variables and not program.layout.plates:
        pilot = _without_exact_fits(_searched(problem, {}), problem, sites)
        if pilot.start is not None:
            return pilot
    result = solve(problem)
    return _Pilot(result.problem.changed(checkpoint=None), result.reached, result)


def _screened(pilot: _Pilot, sites: list[str], chooses: bool, solve: Solve) -> tuple[Screened | None, Rows]:
    """The sound fit, and the weights of rows whose unusual covariates are in doubt."""
    fitted, start = pilot.fitted, pilot.start
    layout, survey = fitted.layout, start and start.survey
    if (spread := Spread.of(start.loc, start.root) if start else Spread.of_guide(fitted)) is None:
        return None, {}
    objective, losses = fitted.objective.with_rules(offsets={}), fitted.losses
    fixed = {
        id(losses[k]): losses[k].replace(weighting="auto") for k in sites if losses[k].weighting == "fixed"
    }
    objective = objective.with_losses(layout, {k: fixed.get(id(losses[k]), losses[k]) for k in sites})
    energy = Energy.of(fitted.program.model, objective, fitted.data, fitted.model_params)
    loc, ordinary, suspects, is_guarded = spread.loc, Rows(), Rows(), False
    if survey:
        ordinary, suspects = by_covariates(fitted, survey, sites)
    if survey and chooses and (rival := better_fit(survey, spread, layout)) is not None:
        loc, suspects = survey.points[rival], {}
    elif survey and rows_disagree(survey):
        loc, is_guarded = survey.guarded, True
    elif survey and start:
        loc = with_groups_back(energy, loc, survey.plain, start.accepted)

    def by_steps(plain: Energy) -> Settled | None:
        objective = plain.objective.replace(divergence=fitted.objective.divergence)
        first = pilot.problem.changed(objective=objective, init_state=None, checkpoint=None, rough=True)
        result = solve(first.changed(takes_steps=True, progress_bar=False))
        spread = None if result.ending is Ending.NOT_FINITE else Spread.of_guide(result.own)
        return spread and as_it_is(plain, *spread)

    is_ours = layout.is_hierarchical and goes_by_curvature(pilot.problem)
    may_step = start and (chooses or is_ours)
    convicted = suspects and convicted_by_the_rest(
        energy, sites, suspects, loc, None if is_guarded else spread.root
    )
    remote = survey.remote if survey else {}
    unusual = {k: own > FOREIGN for k, own in remote.items() if own.shape == layout.observed[k].shape}
    return screened(
        energy, sites, loc, spread.root, convicted, by_steps if may_step else None, unusual
    ), ordinary


def _begun_at(problem: Problem, pilot: _Pilot, found: Screened, is_changed: bool) -> Problem:
    """From the sound fit, unless the user or the pilot's own fit says where to begin."""
    program, start = problem.stepper.program, pilot.start
    if start is None or component_count(program):
        return problem.changed(init_state=pilot.reached, start=pilot.problem.request.start)
    loc, root = (np.asarray(part, start.loc.dtype) for part in (found.fit.loc, found.fit.root))
    if program is not pilot.problem.stepper.program or root.ndim == 1:
        start = start._replace(minima=loc[None], scores=np.zeros(1))
    elif is_changed and len(start.scores) > 1:
        start = rescored(to_search(program, problem.objective, problem.data, {})[0], start)
    begun, reached = begin(
        problem.changed(start=start._replace(loc=loc, root=root, rival=found.rival)), is_searched=True
    )
    return begun.changed(init_state=reached)


def defended(problem: Problem, asked: Objective, solve: Solve) -> Result:
    """``solve(problem)``, with the power that was ``asked`` for and what a bounded loss needs."""
    model, layout = problem.stepper.program.model, problem.stepper.layout
    robust, choosing = robust_sites(model, problem.objective), choosing_sites(asked, layout)
    sites = [k for k in robust if k in choosing or k in problem.objective.defended_sites(layout)]
    scale = power_scale(layout, choosing) if choosing else 1.0
    problem = problem.changed(objective=problem.objective.with_power(layout, choosing, PILOT * scale))
    problem = problem.changed(named_by=problem.objective)
    curve = PowerCurve(DEFAULT * scale, *np.zeros((3, 0))) if choosing else None
    is_users = problem.request.init_state is not None or bool(problem.request.init_params)
    pilot, found, ordinary = None, None, Rows()
    if sites and can_probe(problem) and (choosing or not layout.plates):
        pilot = _pilot(problem, sites, solve)
        problem = problem.changed(
            objective=pilot.problem.objective, checkpoint=pilot.problem.request.checkpoint
        )
        found, ordinary = _screened(pilot, sites, bool(choosing), solve)
    if found and pilot:
        first, found = found, found if layout.plates else without_feedback(found)
        survey = pilot.start and pilot.start.survey
        is_mended = found is not first
        found = pilot.rounding.with_near_ones_back(found) if pilot.rounding else found
        curve = curve and power_curve(found, choosing, survey.plain if survey else found.fit.loc, ordinary)
        if is_mended and (curve is None or curve.chosen):
            problem = mended_problem(problem, first, found)
    objective = problem.objective.with_power(layout, choosing, curve.chosen) if curve else problem.objective
    rounded = pilot.rounding.blur if pilot and pilot.rounding else {}
    rules = rules_for(objective, found, ordinary, choosing, rounded) if found else {}
    objective = objective.with_rules(blur={}) if rounded else objective
    is_changed = curve is not None or any(rules.values())
    problem = problem.changed(objective=objective.with_rules(**rules))
    if pilot and pilot.result and not is_changed and problem.stepper is pilot.problem.stepper:
        result = pilot.result
    elif pilot and not (is_users and pilot.start):
        begun = problem.changed(init_state=pilot.reached, start=pilot.problem.request.start)
        result = solve(_begun_at(problem, pilot, found, is_changed) if found else begun)
    else:
        result = solve(problem)
    result = from_the_plain_fit(result, problem, solve) if robust else result
    result = result.adding(*found.findings, screened=tuple(sites)) if found else result
    return result.adding(power_curve=curve)


def doubts(result: Result) -> list[Finding]:
    """What may be wrong with a robust fit that has not failed."""
    problem = result.problem
    sites = robust_sites(problem.stepper.program.model, problem.objective)
    if not sites or result.verdict.status in ("stalled", "diverged") or result.ending is Ending.INTERRUPTED:
        return []
    found = [
        *(doubt_of(result.power_curve) if result.power_curve else breakdown(result)),
        *censored_by_hand(problem),
        *exact_fit(result),
    ]
    return [*_given_up(result, sites), *found, *wild_rows(result)] if can_probe(problem) else found


def _given_up(result: Result, robust: list[str]) -> Iterator[Finding]:
    fitted = result.own
    # Where rows were screened, only those that the others contradict can have been discounted.
    unruled = [name for name in robust if name not in result.screened]
    sites = [k for k in unruled if hasattr(fitted.losses[k], "power") and result.rows[k].discounted.any()]
    if not sites or (spread := Spread.of_guide(fitted)) is None:
        return
    surprises = Surprises(fitted.energy, sites, Settled(fitted.energy, *spread, [], result.nest))
    for name in sites:
        limit, mean = most_by_chance(fitted.energy, name), surprises.mean[name]
        is_explained = surprises.predictive[name] < np.minimum(limit, _EXPLAINED * (mean - limit))
        is_explained &= np.asarray(fitted.objective.rules.ordinary.get(name, 1.0)) > 0
        if (rows := result.rows[name].discounted & is_explained).any():
            yield VaguePrior(
                f"The fit ignores {result.rows_text(name, rows)} of {name!r}, though no other rows "
                "contradict them: their latents went back to a wide prior, where a robust loss is flat. "
                "Tighten that "
                'prior, or use fit with a β- or γ-loss of weight "auto", which keeps such rows.'
            )
