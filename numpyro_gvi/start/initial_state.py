"""The state before the first step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.svi import SVIState

from numpyro_gvi.divergences.power import PowerFamily
from numpyro_gvi.divergences.schedule import LAST_STEP
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.archive import Leaves
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, stream
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.foundation.sharding import on_device
from numpyro_gvi.guides.default import DefaultGuide
from numpyro_gvi.guides.slots import placed, point_slots, slots_of
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.start import dispersal
from numpyro_gvi.start.landscape import Landscape, has_free_latents
from numpyro_gvi.start.search import Start, find_start, likely_shapes, prepare_search
from numpyro_gvi.step.stepper import RESERVED, Stepper, Tracker, tracker_of, with_tracker
from numpyro_gvi.supply.thinning import thinned
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.program import Params, Program


def begin(problem: Problem) -> tuple[Problem, SVIState]:
    """The first state, and the problem with the start that a search found."""
    request, stepper, objective, data = problem.request, problem.stepper, problem.objective, problem.data
    if isinstance(request.init_state, Leaves):
        return problem, _restored(request.init_state, stepper, objective, data)
    if request.init_state is not None:
        tracker_of(request.init_state)
        return problem, request.init_state
    state, start = initial_state(
        stepper, objective, data, request.rng_key, request.init_params, search=_searches(problem)
    )
    return problem.changed(start=start), state


def _searches(problem: Problem) -> bool:
    """With a guide and an optimiser of one's own, a run under a convex loss starts where SVI would."""
    request = problem.request
    as_in_svi = not request.until_settled and request.guide is not None and request.optim is not None
    return not as_in_svi or problem.objective.redescends(problem.stepper.layout)


def prepare_state(problem: Problem) -> SVIState:
    """Compile the first state's assembly in the background, and give its shapes."""
    request, program = problem.request, problem.stepper.program
    given, start = _checked(program, request.init_params or {}), None
    if _searches(problem) and _can_search(program, given) and not dispersal.component_count(program):
        start = likely_shapes(program.layout)
    inputs = problem.objective, problem.data, *program.initial_values(problem.data, request.rng_key, given)
    return assembled.prepare(problem.stepper, *inputs, given, start, request.rng_key)


def prepare_start(problem: Problem) -> None:
    """Compile the search in the background, if `begin` will make one."""
    request, program = problem.request, problem.stepper.program
    given = _checked(program, request.init_params or {})
    if _searches(problem) and _can_search(program, given):
        params, mutable = program.initial_values(problem.data, request.rng_key, given)
        prepare_search(*_to_search(program, problem.objective, problem.data, params | mutable))


def _to_search(program: Program, objective: Objective, data: Data, params: Params) -> tuple[Landscape, Any]:
    """The landscape, and the guide's own centre if that is a candidate."""
    has_own = not isinstance(program.guide, DefaultGuide) and objective.redescends(program.layout)
    own = _centre(program, data, params) if has_own or dispersal.component_count(program) else None
    model, smaller, fewer, share = thinned(program.model, objective, data)
    return Landscape(model, smaller, *on_device((fewer, params, share))), own


def _restored(saved: Leaves, stepper: Stepper, objective: Objective, data: Data) -> SVIState:
    """The state of a loaded posterior, in the structure that this fit gives its own."""
    like = initial_state(stepper, objective, data, jnp.asarray(fixed_key()), None, search=False)[0]
    if len(saved.arrays) == len(jax.tree.leaves(like)):
        # A search's record and the key are the two leaves whose shapes a fresh state cannot tell.
        own = jax.tree.unflatten(jax.tree.structure(like), saved.arrays)
        tracker = like.mutable_state[RESERVED]._replace(start_log_sd=own.mutable_state[RESERVED].start_log_sd)
        like = SVIState(like.optim_state, like.mutable_state | {RESERVED: tracker}, own.rng_key)
    return jax.device_put(saved.like(like, "init_state"))


def initial_state(
    stepper: Stepper, objective: Objective, data: Data, rng_key: Array, given: Params | None, *, search: bool
) -> tuple[SVIState, Start | None]:
    """The state, and what the search for a start found, if there was one."""
    program = stepper.program
    given = _checked(program, given or {})
    params, mutable = program.initial_values(data, rng_key, given)
    start, mixes = None, dispersal.component_count(program) > 0
    if search and _can_search(program, given):
        landscape, own = _to_search(program, objective, data, params | mutable)
        if mixes:
            start = dispersal.search_widely(
                partial(find_start, landscape), program, data, params | mutable, own
            )
        else:
            start = find_start(landscape, own)
    # Only a mixture reads more of the start than its Gaussian.
    read = start if start is None or mixes else Start(start.loc, start.root)
    state = assembled(stepper, objective, data, params, mutable, given, read, rng_key)
    if objective.divergence.needs_checks() and not stepper.is_stock:
        _check_finite(stepper, state, objective, data)
    if start is not None and mixes:
        start = dispersal.without_covered_minima(program, start)
    return state, start


def _checked(program: Program, given: Params) -> Params:
    unknown = [name for name in given if name not in program.param_shapes]
    if unknown:
        raise GVIError(f"init_params names {unknown}, but the parameters are {list(program.param_shapes)}.")

    def conform(name: str, value: Any, wanted: Any) -> Any:
        if np.shape(value) != wanted.shape:
            raise GVIError(
                f"init_params gives {name!r} shape {np.shape(value)}, but it has shape {wanted.shape}."
            )
        return value if is_traced(value) else np.asarray(value, wanted.dtype)

    return {
        name: jax.tree.map(
            lambda wanted, leaf, name=name: conform(name, leaf, wanted), program.param_shapes[name], value
        )
        for name, value in given.items()
    }


def _can_search(program: Program, given: Params) -> bool:
    open_slots = {*(slot.loc for slot in slots_of(program)), *point_slots(program)} - set(given)
    return bool(open_slots) and has_free_latents(program.layout)


@sized_jit(0, passes=1)
def _centre(program: Program, data: Data, params: Params) -> Array:
    run = program.run(data, params, program.centre(), sum_discrete=False).model
    return program.layout.pack({name: run.unconstrained(name) for name in program.layout.latents})


@sized_jit(0, passes=1)
def assembled(
    stepper: Stepper,
    objective: Objective,
    data: Data,
    params: Params,
    mutable: Params,
    given: Params,
    start: Start | None,
    rng_key: Array,
) -> SVIState:
    program, rng_key = stepper.program, jax.random.split(rng_key)[0]
    params, mutable = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), (params, mutable))
    start_log_sd = jnp.zeros(0)
    if start is not None:
        found = jnp.isfinite(start.loc).all() & jnp.isfinite(start.root).all()
        moved, start_log_sd = placed(program, start.gaussian), jnp.log(start.gaussian.sd)
        if dispersal.component_count(program):
            moved = dispersal.dispersed(program, moved, start)
            start_log_sd = jnp.log(dispersal.overall_sd(program, start))
        params = params | {k: jnp.where(found, v, params[k]) for k, v in moved.items()} | given
    raw = program.unconstrain(params)
    initialisers = {} if stepper.is_stock else objective.plan(program).auxiliaries
    if initialisers:
        raw[RESERVED] = {
            name: make(stream(rng_key, 200 + i)) for i, (name, make) in enumerate(initialisers.items())
        }
    units = jax.tree.map(
        partial(jnp.nan_to_num, posinf=0.0, neginf=0.0),
        objective.centre_units(program, data, params | mutable),
    )
    tracker = Tracker(jnp.zeros((), int), units, units, start_log_sd)
    state = SVIState(stepper.optim.init(raw), mutable | {RESERVED: tracker}, rng_key)
    # A weak type here would compile the first step apart from the others.
    return SVIState(*jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state[:2]), rng_key)


@sized_jit(0)
def _divergences(
    stepper: Stepper, state: SVIState, objective: Objective, data: Data
) -> dict[tuple[str, ...], Array]:
    program, key = stepper.program, jnp.asarray(fixed_key())
    # A schedule may end at an order where the divergence is infinite, and start at one where it is not.
    settings = stepper.setting(state)
    shares = jax.lax.map(
        lambda step: (
            objective.terms(
                program, data, settings._replace(step=step), program.noise(key, 2), key, precise=True
            ).divergences
        ),
        jnp.array([0, LAST_STEP]),
    )
    return jax.tree.map(jnp.sum, shares)


def _check_finite(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> None:
    # A power family's finite value may overflow where the fit starts. Its logarithm does not.
    in_logs = jax.tree.map(
        lambda part: part.renyi if isinstance(part, PowerFamily) else part,
        objective,
        is_leaf=lambda part: isinstance(part, PowerFamily),
    )
    shares = _divergences(stepper, state, in_logs, data)
    if is_traced(shares):
        return
    for sites, share in jax.device_get(shares).items():
        if not np.isfinite(share):
            raise GVIError(
                f"{objective.divergence!r} is infinite at {', '.join(map(repr, sites))}, or too "
                "heavy-tailed to estimate: the guide has mass, or a spread, where the prior has next to "
                "none, or the other way round. A Gaussian guide's tail always outruns a HalfNormal's or a "
                "Gamma's, and a Cauchy prior has no moments. Use KL() or Renyi(0.5) there, as PerSite can, "
                "or change that prior; if the guide is only too wide, lower its init_scale."
            )


@sized_jit(0, passes=1)
def with_new_units(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> SVIState:
    """The state with the units of these losses, which it will follow as at the start of a fit."""
    units = objective.centre_units(stepper.program, data, stepper.setting(state).params)
    tracker = tracker_of(state)
    return with_tracker(state, step=0 * tracker.step, log_units=units, followed=units)
