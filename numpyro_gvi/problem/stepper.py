"""One step of the optimisation, as a pure function of the state, the objective and the data."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer import ELBO
from numpyro.infer.svi import SVIState
from numpyro.optim import Adam

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import remembered, sized_jit
from numpyro_gvi.foundation.isolation import HANDLERS
from numpyro_gvi.foundation.keys import advance, stream
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.objective import GeneralizedELBO, Objective, Setting, Terms
from numpyro_gvi.problem.default_optimiser import DefaultOptimiser, decaying_rate
from numpyro_gvi.tracing.arguments import Data, ObservedAsArrays
from numpyro_gvi.tracing.fingerprint import Keyed, fingerprint
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.program import Noise, Params, Program

#: The key of our own entries among the optimiser's parameters and in the mutable state.
RESERVED = "_gvi"
_WARM_UP = 500
# After the warm-up the unit moves only if it is off by this much, so that the objective is a fixed one.
_UNIT_TOLERANCE = 0.1


class Tracker(NamedTuple):
    """What a fit keeps beside the optimiser's state."""

    step: Any
    log_units: dict[str, Array]
    #: A running average of the units under the guide.
    followed: dict[str, Array]
    #: Each coordinate's log sd at the start, where a search found one.
    start_log_sd: Any


def tracker_of(state: Any) -> Tracker:
    if not isinstance(state, SVIState) or RESERVED not in (state.mutable_state or {}):
        raise GVIError(
            "This needs a state that GVI made, as from init or result.state, but got a "
            f"{type(state).__name__}. To go on from a stock SVI's result, pass init_params=result.params."
        )
    return state.mutable_state[RESERVED]


def with_tracker(state: SVIState, **changes: Any) -> SVIState:
    return state._replace(
        mutable_state=state.mutable_state | {RESERVED: tracker_of(state)._replace(**changes)}
    )


class Stepper(Keyed):
    """A program with an optimiser: the static argument of the compiled loop.

    Parameters
    ----------
    elbo
        A `GeneralizedELBO`, whose objective is passed to each step, or a stock one.
    optim
        A NumPyro optimiser, or None for the default.
    """

    def __init__(
        self, program: Program, elbo: ELBO, optim: Any, particles: int, forward_mode: bool = False
    ) -> None:
        self.program, self.elbo, self.particles, self.forward_mode = program, elbo, particles, forward_mode
        self.is_stock, self.is_default = not isinstance(elbo, GeneralizedELBO), optim is None
        self.optim: Any = DefaultOptimiser(program) if optim is None else optim
        how = (elbo, elbo.num_particles) if self.is_stock else elbo.over_particles
        self.key = (program, how, _optimiser_key(optim, program), particles, forward_mode)

    def of(self, program: Program) -> "Stepper":
        optim = None if self.is_default else self.optim
        return Stepper(program, self.elbo, optim, self.particles, self.forward_mode)

    @property
    def layout(self) -> Layout:
        return self.program.layout

    def raw_params(self, state: SVIState) -> Params:
        return self.optim.get_params(state.optim_state)

    def setting(self, state: SVIState, raw: Params | None = None, overrides: Params | None = None) -> Setting:
        raw = self.raw_params(state) if raw is None else raw
        mutable = dict(state.mutable_state)
        tracker = mutable.pop(RESERVED)
        params = self.program.constrain(raw) | (overrides or {}) | jax.lax.stop_gradient(mutable)
        return Setting(params, raw.get(RESERVED, {}), tracker.log_units, tracker.step)

    def noise(self, objective: Objective, rng_key: Array) -> Noise:
        return self.program.noise(rng_key, self.particles, paired=True, simple=objective.couples_rows)

    def terms(
        self, objective: Objective, data: Data, setting: Setting, noise: Noise, rng_key: Array
    ) -> Terms:
        program, key = self.program, stream(rng_key, 99)
        if not self.is_stock:
            return objective.terms(
                program, data, setting, noise, key, over_particles=self.elbo.over_particles
            )
        args, kwargs = program.model.template.fill(data)
        call = (key, setting.params, ObservedAsArrays(program.model.fn), program.guide, *args)
        with HANDLERS:
            if not program.mutable_shapes:
                return Terms({"": self.elbo.loss(*call, **kwargs)}, {}, {}, {})
            result = self.elbo.loss_with_mutable_state(*call, **kwargs)
        return Terms({"": result["loss"]}, {}, {}, result["mutable_state"] or {})

    def step(
        self, state: SVIState, objective: Objective, data: Data, noise: Noise, rate: Any
    ) -> tuple[SVIState, Array]:
        """The next state, and the objective's estimate at this one.

        ``rate`` multiplies the optimiser's step. None leaves the step to the optimiser.
        """
        tracker: Tracker = state.mutable_state[RESERVED]

        def evaluate(raw: Params, overrides: Params | None = None) -> tuple[Array, Terms]:
            terms = self.terms(objective, data, self.setting(state, raw, overrides), noise, state.rng_key)
            return terms.value, terms

        if self.is_default:
            rate = decaying_rate(tracker.step) if rate is None else rate
            (value, terms), optim_state = self.optim.update(state.optim_state, evaluate, noise, rate)
        elif _runs_its_own_loop(self.optim):
            (value, _), optim_state = self.optim.eval_and_update(
                lambda raw: (evaluate(raw)[0], None), state.optim_state
            )
            terms = evaluate(self.optim.get_params(optim_state))[1]
        else:
            (value, terms), optim_state = self.optim.eval_and_update(
                staged(evaluate), state.optim_state, self.forward_mode
            )
            if rate is not None:
                before, proposed = self.raw_params(state), self.optim.get_params(optim_state)
                shortened = jax.tree.map(lambda old, new: old + rate * (new - old), before, proposed)
                optim_state = self.with_raw_params(optim_state, shortened)
        mutable = state.mutable_state | terms.mutable | {RESERVED: _tracked(tracker, terms.log_units)}
        later = SVIState(optim_state, mutable, advance(state.rng_key, 1))
        return jax.tree.map(_like, later, state), value

    def with_raw_params(self, optim_state: Any, raw: Params) -> Any:
        """The optimiser's state with other parameters in it, wherever it keeps them."""
        leaves, structure = jax.tree.flatten(optim_state)
        places = jax.tree.leaves(
            self.optim.get_params(jax.tree.unflatten(structure, map(_Place, range(len(leaves)))))
        )
        for place, leaf in zip(places, jax.tree.leaves(raw), strict=True):
            leaves[place.index] = leaf
        return jax.tree.unflatten(structure, leaves)


class _Place:
    """Stands in for a leaf, to find out where an optimiser keeps it."""

    def __init__(self, index: int) -> None:
        self.index = index


def _like(new: Array, old: Array) -> Array:
    return new if jnp.issubdtype(old.dtype, jax.dtypes.prng_key) else jnp.asarray(new, old.dtype)


def _runs_its_own_loop(optim: Any) -> bool:
    return type(optim).eval_and_update is not Adam.eval_and_update


def _optimiser_key(optim: Any, program: Program) -> Any:
    """Equal for two optimisers that do the same, so that a new ``Adam(0.01)`` compiles nothing."""
    if optim is None or _runs_its_own_loop(optim):
        return optim

    def one_step(raw: Params, value: Array) -> Any:
        return optim.update(raw, optim.init(raw), value=value)

    shapes = remembered(("raw", program), lambda: jax.eval_shape(program.unconstrain, program.param_shapes))
    return type(optim), fingerprint(one_step, shapes, 0.0)


def _tracked(tracker: Tracker, log_units: dict[str, Array]) -> Tracker:
    pace = jnp.where(tracker.step < _WARM_UP // 2, 0.05, 0.01)
    used, followed = {}, {}
    for name, last in tracker.followed.items():
        followed[name] = last + pace * jnp.where(jnp.isfinite(log_units[name]), log_units[name] - last, 0.0)
        follows = (tracker.step < _WARM_UP) | (
            jnp.abs(followed[name] - tracker.log_units[name]) > _UNIT_TOLERANCE
        )
        used[name] = jnp.where(follows, followed[name], tracker.log_units[name])
    return tracker._replace(step=tracker.step + 1, log_units=used, followed=followed)


def is_finite(tree: Any) -> Array:
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in floats]))


def guarded_step(
    stepper: Stepper, state: SVIState, objective: Objective, data: Data, noise: Noise, rate: Any
) -> tuple[SVIState, Array]:
    """A step that, if it is not finite, gives NaN and leaves all of the state but its key as it was."""
    later, value = stepper.step(state, objective, data, noise, rate)
    good = is_finite((value, stepper.raw_params(later)))
    kept = jax.tree.map(lambda new, old: jnp.where(good, new, old), later[:2], state[:2])
    return SVIState(*kept, later.rng_key), jnp.where(good, value, jnp.nan)


@sized_jit(0, 4, repeated=True)
def update(
    stepper: Stepper, state: SVIState, objective: Objective, data: Data, stable: bool
) -> tuple[SVIState, Array]:
    step = partial(guarded_step, stepper) if stable else stepper.step
    return step(state, objective, data, stepper.noise(objective, state.rng_key), None)


@sized_jit(0, repeated=True)
def evaluate(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> Array:
    noise = stepper.noise(objective, state.rng_key)
    return stepper.terms(objective, data, stepper.setting(state), noise, state.rng_key).value
