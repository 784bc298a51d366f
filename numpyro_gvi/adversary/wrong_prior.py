"""What a fit does about a wrong prior: it says so, or under `TolerantKL` it leaves the prior's excuse."""

from collections.abc import Iterable, Iterator

import numpy as np
from tqdm import tqdm

from numpyro_gvi.adversary.basin import Basin
from numpyro_gvi.adversary.estimates import answer_points, changes_text
from numpyro_gvi.adversary.inquiry import APART, LARGE_DRAG, Account, Inquiry
from numpyro_gvi.checking.stages import why_no_optimum
from numpyro_gvi.findings import ChainsDisagree, Finding, PriorConflict, PriorInDoubt
from numpyro_gvi.fitting.initial_state import assembled, goes_by_curvature, placement_of
from numpyro_gvi.fitting.search import Start
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.wide_prior import DOUBT, doubted_names

_ODDS = (1 - DOUBT) / DOUBT
_HAS_A_GUIDE = (Ending.SETTLED, Ending.OUT_OF_STEPS)


def _priors_of(fitted: Fitted, flags: np.ndarray) -> str:
    labels = [fitted.labels[place] for place in np.flatnonzero(flags)]
    return f"prior{'s' * (len(labels) > 1)} of {listed(labels, 5)}"


def _conflict(result: Result, free: np.ndarray, freed: Basin, remedy: str) -> Finding:
    fitted, held = result.own, np.median(answer_points(result), 0)
    return PriorConflict(
        f"The data contradict the {_priors_of(fitted, free)}, and that has changed the answer. With a vague "
        f"prior, {changes_text(fitted, fitted.labels, free, held, freed)}. {remedy}"
    )


def prior_conflict(result: Result) -> Iterator[Finding]:
    """Most fits pay for one batch of gradients, and those that a prior holds for one refit."""
    if (
        result.ending not in _HAS_A_GUIDE
        or why_no_optimum(result)
        or doubted_names(result.own.program.model.fn)
        # Such chains give no answer that a prior could have changed.
        or any(isinstance(finding, ChainsDisagree) for finding in result.findings)
    ):
        return
    is_stalled, fitted = result.verdict.status == "stalled", result.own
    inquiry = Inquiry(result, is_quick=not is_stalled and not fitted.objective.redescends(fitted.layout))
    # Where a robust fit has left its data, the loss is too flat to lead back.
    if not inquiry.beliefs.names or not (is_stalled or inquiry.may_be_held()):
        return
    count = inquiry.beliefs.flags(inquiry.beliefs.names).sum()
    is_shown = result.problem.request.progress_bar
    with tqdm(desc="Letting priors go", unit=" fits", disable=not is_shown, delay=2) as bar:
        inquiry.on_refit = bar.update
        free, freed = inquiry.settled(max(_ODDS, 10 * count)).best
    if free.any() and freed.distance(inquiry.held(np.median(answer_points(result), 0))) > LARGE_DRAG:
        yield _conflict(result, free, freed, "Correct that prior, or pass divergence=TolerantKL() to GVI.")


def _refitted_at(result: Result, basin: Basin, solve: Solve) -> Result:
    problem, params = result.problem, result.own.setting.params
    if goes_by_curvature(problem):
        return solve(result.continued({}, placement_of(basin.energy, basin.mean, basin.root)))
    program, start = problem.stepper.program, Start(basin.mean, basin.root)
    values, mutable = ({k: params[k] for k in own} for own in (program.param_shapes, program.mutable_shapes))
    state = assembled(
        problem.stepper, problem.objective, problem.data, values, mutable, {}, start, result.state.rng_key
    )
    return solve(result.continued({}, state))


def _is_apart(one: Basin, other: Basin) -> bool:
    return max(one.distance(other.mean), other.distance(one.mean)) > APART


def _two_modes(fitted: Fitted, here: Account, there: Account) -> Finding:
    differs = here.free != there.free
    changes = changes_text(fitted, fitted.labels, differs, here.basin.mean, there.basin)
    return PriorInDoubt(
        f"The data cannot settle whether to keep the {_priors_of(fitted, differs)}. So the posterior has two "
        f"modes, and this fit may describe only one. At the other, {changes}. Widen that prior if you doubt "
        "it, and use KL() if you do not."
    )


def _unsearched(names: Iterable[str]) -> Finding:
    return PriorInDoubt(
        f"The fit could not be followed without the prior of {listed(list(names))}. So it may be at a "
        "minimum where a scale has grown to excuse a wrong prior. Compare a fit with a wider prior there."
    )


def past_excuses(result: Result, solve: Solve) -> Result:
    """Under `TolerantKL`, the fit at the best of the minima that keep a prior or let it go."""
    names = doubted_names(result.own.program.model.fn)
    if not names or result.ending not in _HAS_A_GUIDE:
        return result
    result = result.without(PriorConflict, PriorInDoubt)
    if result.problem.stream or result.own.layout.plates:
        return result.adding(_unsearched(names))
    inquiry = Inquiry(result, names)
    here, (best, close) = inquiry.first, inquiry.settled(_ODDS)
    if best is not here or best.basin.distance(inquiry.fit.mean) > APART:
        later = _refitted_at(result, best.basin, solve)
        # A guide may be too stiff to reach the minimum, but it must not have slid back.
        mean = Basin.of_fit(later).mean if later.ending in _HAS_A_GUIDE else np.nan * best.basin.mean
        if best.basin.distance(mean) < max(APART, best.basin.distance(inquiry.fit.mean) / 2):
            here, result = best, later.adding(power_curve=result.power_curve, calibration=result.calibration)
        elif (missed := best.free & ~here.free).any():
            or_guide = ", or leave the guide out" * (result.problem.request.guide is not None)
            remedy = f"This fit could not get there. Correct that prior{or_guide}."
            return result.adding(_conflict(result, missed, best.basin, remedy))
    rivals = [own for own in (best, *close) if own is not here and _is_apart(own.basin, here.basin)]
    if rivals:
        return result.adding(_two_modes(result.own, here, rivals[0]))
    return result.adding(_unsearched(inquiry.lost)) if inquiry.lost else result
