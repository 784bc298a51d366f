"""The state before the first step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.svi import SVIState

from numpyro_gvi.divergences.power import PowerFamily
from numpyro_gvi.divergences.schedule import LAST_STEP, frozen_at, settling_step
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.errors import GVIError
from numpyro_gvi.fitting import dispersal
from numpyro_gvi.fitting.landscape import Landscape, has_free_latents, prepare
from numpyro_gvi.fitting.search import Start, find_start
from numpyro_gvi.foundation.archive import Leaves
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, stream
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.guides.default import FULL_RANK_LIMIT, DefaultGuide
from numpyro_gvi.guides.slots import placed, point_slots, slots_of
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.placement import Placement, Reached, first_state, start_log_sd
from numpyro_gvi.problem.stepper import RESERVED, Stepper
from numpyro_gvi.problem.thinning import thinned
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.program import Params, Program

# No fit by gradient steps settles in fewer, so a lower limit asks for just those steps.
_FEWEST_STEPS = 1024


def begin(problem: Problem, is_searched: bool = False) -> tuple[Problem, Reached]:
    """The first state, and the problem with its start. If it ``is_searched``, it has that already."""
    request, stepper, objective, data = problem.request, problem.stepper, problem.objective, problem.data
    if isinstance(request.init_state, Leaves):
        return problem, _restored(request.init_state, stepper, objective, data)
    if request.init_state is not None:
        start_log_sd(request.init_state)
        return problem, request.init_state
    start = request.start if is_searched else None
    if goes_by_curvature(problem):
        energy = Energy.of(stepper.program.model, objective, data, {})
        if start is None:
            landscape = to_search(stepper.program, objective, data, {})[0]
            # The programs for all the rows compile while a sample of them is searched.
            prepare(energy, landscape.robust, with_curvature=False)
            start = find_start(landscape, is_rough=True)
        if np.isfinite(start.loc).all() and np.isfinite(start.root).all():
            energy = energy.following(start.loc, start.loc[None])[0] if energy.inputs.log_units else energy
            return problem.changed(start=start), placement_of(energy, start.loc, start.root)
    search = request.start if is_searched else _searches(problem)
    state, start = initial_state(
        stepper, objective, data, request.rng_key, request.init_params, search=search
    )
    return problem.changed(start=start), state


def goes_by_curvature(problem: Problem) -> bool:
    """Whether the guide is ours, and the objective is a fixed energy plus its entropy."""
    request, program, objective = problem.request, problem.stepper.program, problem.objective
    is_left_to_us = type(program.guide) is DefaultGuide and request.optim is None and not request.init_params
    wants_steps = request.takes_steps or request.steps < _FEWEST_STEPS
    if not is_left_to_us or wants_steps or not request.until_settled or request.stock_loss:
        return False
    joint, layout = frozen_at(objective.divergence).joint(), program.layout
    is_kl = joint is not None and joint[1].is_kl and not settling_step(objective)
    has_latents = layout.size > 0 and has_free_latents(layout)
    return is_kl and problem.is_whole and has_fixed_energy(problem) and has_latents


def has_fixed_energy(problem: Problem) -> bool:
    """Whether no loss is simulated, and the model has no parameters of its own."""
    model, losses = problem.stepper.program.model, problem.objective.losses(problem.stepper.layout)
    return all(loss.needs_density for loss in losses.values()) and not model.has_variables


def placement_of(energy: Energy, loc: np.ndarray, root: np.ndarray, start_log_sd: Any = None) -> Placement:
    """The default guide at this Gaussian, with the energy's units."""
    sd = root if root.ndim == 1 else np.linalg.norm(root, axis=1)
    if len(loc) <= FULL_RANK_LIMIT:
        spread = {"auto_scale_tril": np.diag(root) if root.ndim == 1 else root}
    else:
        spread = {"auto_scale": root if root.ndim == 1 else 1 / np.linalg.norm(np.linalg.inv(root), axis=0)}
    units, offsets = dict(energy.inputs.log_units), {}
    if uneven := [name for name, own in units.items() if np.ndim(own)]:
        sites, rows = energy.at(loc[None], lambda found: (found.site_units, found.log_units))
        offsets = {
            name: np.nan_to_num(rows[name][0] - sites[name][0], posinf=0.0, neginf=0.0) for name in uneven
        }
        units |= {name: np.median(units[name] - offsets[name]) for name in uneven}
    parts = {"auto_loc": loc} | spread, units, np.log(sd) if start_log_sd is None else start_log_sd, offsets
    return Placement(*jax.tree.map(lambda leaf: np.asarray(leaf, energy.dtype), parts))


def _searches(problem: Problem) -> bool:
    """With a guide and an optimiser of one's own, a run under a convex loss starts where SVI would."""
    request = problem.request
    as_in_svi = not request.until_settled and request.guide is not None and request.optim is not None
    return not as_in_svi or problem.objective.redescends(problem.stepper.layout)


def to_search(program: Program, objective: Objective, data: Data, params: Params) -> tuple[Landscape, Any]:
    """The landscape, and the guide's own centre if that is a candidate."""
    has_own = not isinstance(program.guide, DefaultGuide) and objective.redescends(program.layout)
    own = _centre(program, data, params) if has_own or dispersal.component_count(program) else None
    model, smaller, fewer, share = thinned(program.model, objective, data)
    return Landscape(
        model,
        smaller,
        fewer,
        {k: v for k, v in params.items() if k in (*program.model_params, *program.mutable_shapes)},
        share,
    ), own


def _restored(saved: Leaves, stepper: Stepper, objective: Objective, data: Data) -> SVIState:
    """The state of a loaded posterior, in the structure that this fit gives its own."""
    like = initial_state(stepper, objective, data, fixed_key(), None, search=False)[0]
    if len(saved.arrays) == len(jax.tree.leaves(like)):
        # A search's record and the key are the two leaves whose shapes a fresh state cannot tell.
        own = jax.tree.unflatten(jax.tree.structure(like), saved.arrays)
        tracker = like.mutable_state[RESERVED]._replace(start_log_sd=own.mutable_state[RESERVED].start_log_sd)
        like = SVIState(like.optim_state, like.mutable_state | {RESERVED: tracker}, own.rng_key)
    return jax.device_put(saved.like(like, "init_state"))


def initial_state(
    stepper: Stepper, objective: Objective, data: Data, rng_key: Array, given: Params | None, *, search: Any
) -> tuple[SVIState, Start | None]:
    """The state, and what a search found. ``search`` says whether to make one, or is its `Start`."""
    program = stepper.program
    given = _checked(program, given or {})
    params, mutable = program.initial_values(data, rng_key, given)
    start, mixes = None, dispersal.component_count(program) > 0
    if isinstance(search, Start):
        start = search
    elif search and _can_search(program, given):
        landscape, own = to_search(program, objective, data, params | mutable)
        if mixes:
            start = dispersal.search_widely(
                partial(find_start, landscape), program, data, params | mutable, own
            )
        else:
            start = find_start(landscape, own)
    # Only a mixture needs the other minima. Their shapes vary, and would compile `assembled` again.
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
    return program.layout.point_of(program.run(data, params, program.centre(), sum_discrete=False).model)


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
    return first_state(stepper, raw, mutable, Placement(params, units, start_log_sd, {}), rng_key)


@sized_jit(0)
def _divergences(
    stepper: Stepper, state: SVIState, objective: Objective, data: Data
) -> dict[tuple[str, ...], Array]:
    program, key = stepper.program, fixed_key()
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
