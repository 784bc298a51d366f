"""The end of a fit: check the guide, and where the default one fails, fit its second stage and check that."""

from dataclasses import replace

import numpy as np
from jax import Array

from numpyro_gvi.assessment.improper import improper_posterior
from numpyro_gvi.assessment.rivals import rival_minimum
from numpyro_gvi.checking.check import Examiner, why_unchecked
from numpyro_gvi.checking.preparation import prepare
from numpyro_gvi.checking.refine import refine
from numpyro_gvi.divergences.schedule import frozen_at
from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import (
    GuideMisfit,
    Improper,
    Plateau,
    RivalMinimum,
    Unconfirmed,
    Unreliable,
    Unsettled,
)
from numpyro_gvi.guides.default import BENDS, STAGE, DefaultGuide, gaussian_in
from numpyro_gvi.guides.nested import scales_travel
from numpyro_gvi.hierarchy.angles import angles_at_the_cut
from numpyro_gvi.hierarchy.surrogate import nest
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.result.checked import Check
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.result.row_terms import kl_weight
from numpyro_gvi.start.second_stage import nested_problem

#: What a check can find, and so what a new check or a refinement replaces.
CHECK_FINDINGS = (GuideMisfit, Unconfirmed, Plateau, Improper)
# A check takes a thousand passes over all rows, or more. A subsampled model with more rows and
# coordinates than this has asked for fewer.
_MOST_ROWS_UNASKED = 10**6
# Beyond this many coordinates, the sampled estimate of Rényi's divergence under the nested guide is biased.
_MOST_FOR_A_PROPOSAL = 40
# The second stage starts near its end, and its check judges it whether or not it has settled.
_MOST_STEPS = 4096
# In the scales' sds: within this of where it was measured, a nesting still holds.
_NEAR, _MOST_NESTINGS = 1.5, 4


def checked_result(result: Result, rng_key: Array) -> Result:
    """The result with a new check of its guide."""
    result = result.without(*CHECK_FINDINGS)
    if reason := why_unchecked(result):
        return result.adding(check=Check("not checked", reason))
    return _with_check(result, Examiner(result.fitted, rng_key))


def _with_check(result: Result, examiner: Examiner) -> Result:
    check, findings = examiner.check()
    result = result.without(RivalMinimum)
    if rivals := list(rival_minimum(result, examiner.drawn.points)):
        check = replace(check, status="failed")
    if check.status == "failed" and (improper := list(improper_posterior(result))):
        return result.adding(*improper, check=check)
    return result.adding(*findings, *rivals, check=check)


def improved(result: Result, solve: Solve) -> Result:
    """The fit's last stage, with its check."""
    problem, layout = result.problem, result.problem.stepper.layout
    if result.ending is not Ending.SETTLED or result.verdict.status != "converged":
        return result.adding(check=Check("not checked", "the fit did not converge"))
    reason, is_default = why_unchecked(result), type(problem.stepper.program.guide) is DefaultGuide
    is_subsampled = bool(layout.plates or problem.stepper.program.model.plates)
    if reason is None and is_subsampled and result.own.layout.rows + layout.size > _MOST_ROWS_UNASKED:
        reason = "that takes many passes over all rows. Call posterior.check(key) to spend them"
    if reason is not None:
        is_allowed = not problem.objective.divergence.needs_checks() and layout.size <= _MOST_FOR_A_PROPOSAL
        if is_default and is_allowed and layout.is_hierarchical and kl_weight(result.own) is None:
            sequel = _second_stage(result, solve)
            if sequel is not None and _last_objective(sequel) < _last_objective(result):
                result = replace(result, sequel=sequel)
        return result.adding(check=Check("not checked", reason))
    examiner = Examiner(result.own, problem.request.rng_key)
    if is_default and not problem.request.stock_loss:
        at_a_cut = len(angles_at_the_cut(result.own, gaussian_in(result.own.setting.params))[0][0]) > 0
        if at_a_cut or examiner.check(hasty=True)[0].status != "passed":
            sequel = _second_stage(result, solve)
            later = None if sequel is None else Examiner(sequel.own, problem.request.rng_key)
            if later is not None and later.objective < examiner.objective:
                result, examiner = replace(result, sequel=sequel), later
    return _with_check(result, examiner)


def _second_stage(result: Result, solve: Solve) -> Result | None:
    """The nested guide's fit. Its nesting is measured again if the scales end far from where it was."""
    gaussian, sequel, params = gaussian_in(result.own.setting.params), None, None
    for _ in range(_MOST_NESTINGS):
        nesting = nest(result.own, gaussian, params)
        if nesting is None:
            break
        try:
            problem = nested_problem(result, nesting)
        except GVIError:  # The divergence has no estimator for this guide.
            break
        prepare(problem, checked=will_be_checked(problem))
        found = solve(problem.changed(steps=min(problem.request.steps, _MOST_STEPS), start=None))
        if found.ending is Ending.INTERRUPTED:
            raise KeyboardInterrupt
        if found.verdict.status not in ("converged", "max_steps"):
            break
        sequel, params = found, found.own.setting.params
        if scales_travel(params[STAGE], params[BENDS]) < _NEAR:
            break
    return sequel


def will_be_checked(problem: Problem) -> bool:
    """Whether a check is likely, as far as can be told before the fit."""
    request, layout = problem.request, problem.stepper.layout
    joint = frozen_at(problem.objective.divergence).joint()
    is_kl = joint is not None and joint[1].is_kl and not request.stock_loss
    has_densities = all(loss.needs_density for loss in problem.objective.losses(layout).values())
    is_whole = problem.stream is None and not layout.plates and not problem.stepper.program.model.plates
    return request.checks and is_kl and has_densities and is_whole


def may_stop_early(problem: Problem) -> bool:
    """Whether the Gaussian will be checked, and is likely to be only the first stage."""
    is_default = problem.request.guide is None and problem.request.optim is None
    return is_default and will_be_checked(problem) and problem.stepper.layout.is_hierarchical


def _last_objective(result: Result) -> float:
    return float(np.mean(result.losses[-512:]))


def refined(result: Result, rng_key: Array, progress_bar: bool) -> Result:
    """The result with draws from the exact optimum as its answer."""
    if reason := why_unchecked(result):
        raise GVIError(f"refine() is refused: {reason}. GVI.exact has other methods, for some divergences.")
    chains = refine(Examiner((result.sequel or result).own, rng_key), progress_bar)
    kept = result.without(*CHECK_FINDINGS, Unsettled, Unreliable)
    return replace(kept, chains=chains, check=None).adding(*chains.faults)
