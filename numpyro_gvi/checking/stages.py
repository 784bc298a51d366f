"""The end of a fit: check the guide, and where the default one fails, draw from the exact optimum."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from jax import Array

from numpyro_gvi.checking import check
from numpyro_gvi.checking.angles import turned_frame
from numpyro_gvi.checking.check import why_unchecked
from numpyro_gvi.checking.contest import Contest
from numpyro_gvi.checking.drawing import (
    FOR_A_CHECK,
    FOR_A_FIT,
    LEAST_EFFECTIVE,
    MOST_NUMBERS,
    Drawn,
    draw,
)
from numpyro_gvi.checking.framing import Frame, GaussianFrame, frames_of
from numpyro_gvi.checking.improper import improper_posterior
from numpyro_gvi.checking.rivals import rival_minimum
from numpyro_gvi.checking.widening import widening_stages
from numpyro_gvi.divergences.schedule import frozen_at
from numpyro_gvi.energy.nest import Nest, nest_about
from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import (
    Finding,
    GuideMisfit,
    Improper,
    Plateau,
    RivalMinimum,
    Unconfirmed,
    Unreliable,
    Unsettled,
)
from numpyro_gvi.fitting.far_minima import past_flat_ground
from numpyro_gvi.fitting.far_start import can_look
from numpyro_gvi.fitting.gaussian_fit import Settled, best_gaussian
from numpyro_gvi.fitting.second_stage import nested_problem
from numpyro_gvi.foundation.keys import host_random
from numpyro_gvi.guides.default import FULL_RANK_LIMIT, DefaultGuide, gaussian_parts, outgrows_the_gaussian
from numpyro_gvi.problem.binding import MOST_ROWS_UNASKED, Problem
from numpyro_gvi.result.checked import Check
from numpyro_gvi.result.finished import Ending, Result, Solve

#: What a check can find, and so what a new check or a refinement replaces.
CHECK_FINDINGS = (GuideMisfit, Unconfirmed, Plateau, Improper)
# The nested guide starts near its end, and its check judges it whether or not it has settled.
_MOST_STEPS = 4096


def gaussian_near(result: Result) -> tuple[np.ndarray, np.ndarray]:
    if type(result.own.program.guide) is DefaultGuide:
        return gaussian_parts(result.own.setting.params)
    points = check.guide_draws(result.own)[0]
    return np.median(points, 0), np.ptp(np.quantile(points, [0.16, 0.84], 0), axis=0) / 2


def _nest_of(result: Result) -> Nest | None:
    if result.nest:
        return result.nest
    nest = nest_about(result.own.energy, *gaussian_near(result))
    # Only now can such a fit look for far minima.
    if nest and not can_look(result.problem.request.start):
        return past_flat_ground(Settled.of(nest), True)[0].nest or nest
    return nest


def _frames_for(result: Result) -> Iterable[Frame]:
    energy, (loc, root) = result.own.energy, gaussian_near(result)
    if (frame := turned_frame(result.own, loc, root)) is not None:
        return [frame]

    def gaussian() -> list[Frame]:
        is_fitted = root.ndim == 2 and result.nest is None
        found = (
            None
            if is_fitted or len(loc) > FULL_RANK_LIMIT
            else best_gaussian(energy, loc, root, roughly=True)
        )
        return [GaussianFrame(*(found[1:3] if found else (loc, root)))]

    is_nested = outgrows_the_gaussian(energy.layout)
    return frames_of(nest, gaussian) if is_nested and (nest := _nest_of(result)) else gaussian()


def _drawn(result: Result, rng_key: Array, budget: float, progress_bar: bool) -> Drawn:
    random = host_random(rng_key)
    return draw(Contest(result.own.energy, _frames_for(result), random), budget, progress_bar)


def _judged(
    result: Result, method: str, misfits: check.Misfits, findings: list[Finding], points: np.ndarray
) -> Result:
    """The result with a check, and with what the places of its ``points`` show."""
    result = result.without(RivalMinimum)
    findings = [*findings, *rival_minimum(result, points)]
    has_failed = any(not isinstance(each, Plateau) for each in findings)
    if has_failed:
        findings = list(improper_posterior(result)) or findings
    return result.adding(
        *findings,
        check=check.as_check(result.own.layout, "failed" if has_failed else "passed", method, misfits),
    )


def _by_weights(result: Result) -> Result | None:
    guide = (result.sequel or result).own
    found = None if turned_frame(result.own, *gaussian_near(result)) else check.by_weights(guide)
    return found and _judged(result, found[1], found[0], [], check.guide_draws(guide)[0])


def _against(result: Result, drawn: Drawn) -> tuple[Result, float]:
    """The checked guide, and a score that is below 1 if it is right beyond doubt."""
    guide = (result.sequel or result).own
    points = check.guide_draws(guide)[0]
    misfits, plateau = (
        check.by_chains(guide, points, drawn.chains.points),
        (each for each in drawn.chains.faults if isinstance(each, Plateau)),
    )
    faults = check.faults_of(guide, misfits, drawn, is_users=result.problem.request.guide is not None)
    checked = _judged(result, check.method_of(drawn), misfits, [*faults, *plateau], points)
    return checked, max(own.score(1) for own in misfits.values())


def _with_chains(result: Result, drawn: Drawn) -> Result:
    """The chains as the answer. Their check is that of one half of them against the other."""
    chains, kept = drawn.chains, result.without(*CHECK_FINDINGS, Unsettled, Unreliable)
    first, second = np.array_split(chains.points[:, :: 1 + chains.points[0].size // 20_000], 2)
    misfits = check.by_chains(result.own, np.concatenate(first), second)
    return _judged(
        replace(kept, chains=chains),
        check.method_of(drawn),
        misfits,
        chains.faults,
        chains.points[:, ::8].reshape(-1, chains.points.shape[2]),
    )


def checked_result(result: Result, rng_key: Array, progress_bar: bool = False) -> Result:
    """The result with a new check of its guide."""
    result = result.without(*CHECK_FINDINGS)
    if reason := why_unchecked(result):
        return result.adding(check=Check("not checked", reason))
    if passed := _by_weights(result):
        return passed
    if any(piece.components for piece in result.own.program.pieces.pieces):
        return result.adding(
            check=Check("not checked", "importance sampling could not decide, and chains do not cross modes")
        )
    return _against(result, _drawn(result, rng_key, FOR_A_CHECK, progress_bar))[0]


def waits_to_be_asked(problem: Problem) -> bool:
    """Whether the fit is to minibatches of so many rows that its check is left to the user."""
    stepped, whole = problem.stepper.layout, problem.stepper.program.model.whole.layout
    return bool(stepped.plates) and whole.rows + stepped.size > MOST_ROWS_UNASKED


def why_no_optimum(result: Result) -> str | None:
    """Why a fit does not look at its exact optimum unasked."""
    if (reason := why_unchecked(result)) is None and waits_to_be_asked(result.problem):
        return "that takes many passes over all rows. Call posterior.check(key) to spend them"
    return reason


def last_stages(result: Result, solve: Solve) -> Iterator[Result]:
    """Ever better answers, of which the last has its check."""
    request, layout = result.problem.request, result.own.layout
    if result.ending is not Ending.SETTLED or result.verdict.status != "converged":
        yield result.adding(check=Check("not checked", "the fit did not converge"))
        return
    reason, is_ours = why_no_optimum(result), request.guide is None and not request.stock_loss
    if reason is not None:
        result = result.adding(check=Check("not checked", reason))
        yield result
        if is_ours and type(result.own.program.guide) is DefaultGuide:
            yield from widening_stages(
                result,
                lambda: with_nested_guide(result, solve),
                lambda: _drawn(result, request.rng_key, FOR_A_CHECK, request.progress_bar),
            )
    elif not is_ours:
        yield checked_result(result, request.rng_key, request.progress_bar)
    elif not (result.nest and layout.is_hierarchical) and (passed := _by_weights(result)):
        yield passed
    elif request.refines and 2 * LEAST_EFFECTIVE * layout.size <= MOST_NUMBERS:
        drawn = _drawn(result, request.rng_key, FOR_A_FIT, request.progress_bar)
        checked, score = (
            (result, np.inf) if result.nest and layout.is_hierarchical else _against(result, drawn)
        )
        yield checked if score < 1 and not drawn.chains.faults else _with_chains(result, drawn)
    else:
        drawn = _drawn(result, request.rng_key, FOR_A_CHECK, request.progress_bar)
        checked, score = _against(result, drawn)
        yield checked
        if score > 1 and (nested := with_nested_guide(result, solve)).sequel is not None:
            later, its_score = _against(nested, drawn)
            yield later if its_score < score else checked


def with_nested_guide(result: Result, solve: Solve) -> Result:
    """The result with the nested guide as its sequel, if the model and the divergence allow one."""
    if (nest := _nest_of(result)) is None:
        return result
    try:
        problem = nested_problem(result, nest)
    except GVIError:  # The divergence has no estimator for this guide.
        return result
    found = solve(problem.changed(steps=min(problem.request.steps, _MOST_STEPS), start=None))
    if found.ending is Ending.INTERRUPTED:
        raise KeyboardInterrupt
    return replace(result, sequel=found) if found.verdict.status in ("converged", "max_steps") else result


def may_need_chains(problem: Problem) -> bool:
    """Whether the guide is ours and likely to be wrong, and the optimum has a density to draw from."""
    request, layout = problem.request, problem.stepper.layout
    joint = frozen_at(problem.objective.divergence).joint()
    is_kl = joint is not None and joint[1].is_kl and not request.stock_loss
    has_densities = all(loss.needs_density for loss in problem.objective.losses(layout).values())
    is_ours = request.guide is None and request.checks
    return is_ours and is_kl and has_densities and outgrows_the_gaussian(layout)


def may_be_rough(problem: Problem) -> bool:
    """Whether the Gaussian will be checked, and is likely to be only a first stage."""
    is_default = type(problem.stepper.program.guide) is DefaultGuide and problem.request.optim is None
    return is_default and problem.is_whole and may_need_chains(problem)


def refined(result: Result, rng_key: Array, progress_bar: bool) -> Result:
    """The result with draws from the exact optimum as its answer."""
    if reason := why_unchecked(result):
        raise GVIError(f"refine() is refused: {reason}. GVI.exact has other methods, for some divergences.")
    return _with_chains(result, _drawn(result, rng_key, FOR_A_FIT, progress_bar)).adding(is_refined=True)
