"""The one way through the package: a request goes in, and a result comes out."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array
from numpyro.infer.svi import SVIRunResult

from numpyro_gvi.adversary.wrong_prior import past_excuses, prior_conflict
from numpyro_gvi.checking.all_rows import with_enough_rows
from numpyro_gvi.checking.assess import assess, ending_of_run
from numpyro_gvi.checking.stages import last_stages, may_be_rough, refined, with_nested_guide
from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import Interrupted, OutliersFeedBack
from numpyro_gvi.fitting.by_curvature import by_curvature
from numpyro_gvi.fitting.checkpoint import holds_steps
from numpyro_gvi.fitting.far_start import far_start, looks_first
from numpyro_gvi.fitting.initial_state import begin, goes_by_curvature
from numpyro_gvi.fitting.landscape import MOST_FOR_NEWTON
from numpyro_gvi.fitting.optimise import optimise
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.foundation.sharding import on_device
from numpyro_gvi.guides.default import FULL_RANK_LIMIT, DefaultGuide
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.binding import Problem, bind
from numpyro_gvi.problem.placement import Placement, Reached, as_state
from numpyro_gvi.problem.request import Request
from numpyro_gvi.problem.stepper import RESERVED, Tracker, tracker_of
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.robust.defend import defended, doubts
from numpyro_gvi.robust.tune import calibrates, check_choices, pilot_objective, tune
from numpyro_gvi.robust.wild_groups import outlying_groups

_INTERRUPTED = (
    "It was interrupted before it had made its choices and its check. To go on, call fit with "
    "init_state=posterior.state."
)


def _from_afar(problem: Problem, reached: Reached) -> tuple[Problem, Reached]:
    start = far_start(problem)
    return begin(problem.changed(start=start), is_searched=True) if start else (problem, reached)


def solve(problem: Problem) -> Result:
    """One optimisation. Every fit, run and refit is a call of this."""
    begun, reached = begin(replace(problem, data=on_device(problem.data)))
    result = None
    if has_looked := looks_first(begun):
        begun, reached = _from_afar(begun, reached)
    if goes_by_curvature(begun):
        result = None if holds_steps(begun) else by_curvature(begun, reached)
        begun = begun.changed(takes_steps=True)
        # A large model's rough start has no width.
        if result is None and isinstance(reached, Placement) and begun.stepper.layout.size > MOST_FOR_NEWTON:
            begun, reached = begin(begun.changed(init_state=None))
    if result is None and not has_looked:
        begun, reached = _from_afar(begun, reached)
    result = result or optimise(begun, as_state(begun.stepper, reached, begun.request.rng_key))
    return result.adding(*assess(result))


def _stages(problem: Problem, asked: Objective, solve: Solve) -> Iterator[Result]:
    """Ever better answers."""
    pilot = defended(replace(problem, data=on_device(problem.data)), asked, solve)
    yield pilot
    result = tune(asked, past_excuses(pilot, solve), solve)
    result = past_excuses(result, solve) if calibrates(asked) else result
    # What was found of the data holds for every refit.
    lost = (
        each for each in pilot.findings if isinstance(each, OutliersFeedBack) and each not in result.findings
    )
    result = result.adding(*lost, power_curve=pilot.power_curve, screened=pilot.screened)
    yield result
    result = result.adding(*doubts(result))
    yield result
    for checked in last_stages(result, solve) if problem.request.checks else [result]:
        yield checked
    yield checked.adding(
        *outlying_groups(checked), *(prior_conflict(checked) if problem.request.checks else ())
    )


def fit(request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
    """Take the fit through its stages. Ctrl-C ends it with the best answer so far."""
    asked = request.objective
    if is_traced((request.rng_key, args, kwargs, asked)):
        raise GVIError(
            "fit decides in Python when to stop, so it cannot run under jit or vmap. Use run there."
        )
    problem = bind(request.changed(objective=pilot_objective(asked)), args, kwargs, streams=True)
    problem = with_enough_rows(problem, args, kwargs)
    check_choices(asked, problem)
    problem = problem.changed(rough=may_be_rough(problem) and not calibrates(asked))
    answers: list[Result] = []

    def watched(problem: Problem) -> Result:
        result = solve(problem)
        # A fit that only sorts the rows is no answer.
        answers.extend([] if answers or problem.objective.rules.batch_weights else [result])
        if result.ending is Ending.INTERRUPTED:
            raise KeyboardInterrupt
        return result

    try:
        for answer in _stages(problem, asked, watched):
            answers[:] = [answer]
    except KeyboardInterrupt:
        if not answers:
            raise
        if answers[0].ending is not Ending.INTERRUPTED:
            return replace(answers[0], ending=Ending.INTERRUPTED).adding(Interrupted(_INTERRUPTED))
    return answers[0]


def adopt(problem: Problem, run: SVIRunResult) -> Result:
    """The result of a run that has already taken its steps."""
    state, losses = run.state, np.asarray(run.losses)
    if problem.request.stock_loss and RESERVED not in (state.mutable_state or {}):
        tracker = Tracker(np.asarray(len(losses)), {}, {}, np.zeros(0))
        state = state._replace(mutable_state=(state.mutable_state or {}) | {RESERVED: tracker})
    tracker_of(state)
    problem = replace(problem, data=on_device(problem.data))
    result = Result(problem, state, losses, ending_of_run(problem, state, losses))
    result = result.adding(*assess(result))
    return result.adding(*doubts(result))


def with_best_gaussian(result: Result) -> Result:
    """The first stage at the objective's own minimum, which one that a nest placed is only near."""
    if result.nest is None:
        return result
    problem = result.continued({}).changed(progress_bar=False)
    found = solve(
        problem.changed(
            rough=problem.stepper.layout.size > FULL_RANK_LIMIT,
            takes_steps=problem.stepper.layout.size > FULL_RANK_LIMIT,
        )
    )
    return found.adding(nest=result.nest) if found.verdict.status == "converged" else result


def with_best_guide(result: Result) -> Result:
    """For the reports that need a density, where the answer is the chains' draws."""
    guided = replace(result, chains=None, is_refined=False)
    return (
        with_nested_guide(guided, solve)
        if guided.sequel is None
        and guided.own.layout.is_hierarchical
        and type(guided.own.program.guide) is DefaultGuide
        else guided
    )


def refit(result: Result, losses: dict[str, Loss], rng_key: Array) -> Result:
    """The fit with these sites' losses changed, as an answer of the same kind."""
    found = solve((result if result.chains else result.sequel or result).continued(losses))
    return refined(found, rng_key, False) if result.chains and found.verdict.status == "converged" else found
