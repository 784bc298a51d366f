"""Where a guide is, without an optimiser. A state is made of it only if steps are to follow."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from numpyro.infer.svi import SVIState

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.objective import Setting
from numpyro_gvi.problem.stepper import RESERVED, Stepper, Tracker, tracker_of, with_tracker
from numpyro_gvi.tracing.program import Params


class Placement(NamedTuple):
    #: Constrained.
    params: Params
    log_units: dict[str, Any]
    #: Each coordinate's log sd at the start, where a search found one.
    start_log_sd: Any
    #: For the sites whose rows differ in their units, the log of each row's over the site's.
    offsets: dict[str, Any]


Reached: TypeAlias = SVIState | Placement


def first_state(
    stepper: Stepper, raw: Params, mutable: Params, placement: Placement, rng_key: Any
) -> SVIState:
    tracker = Tracker(jnp.zeros((), int), placement.log_units, placement.log_units, placement.start_log_sd)
    parts = stepper.optim.init(raw), mutable | {RESERVED: tracker}
    # A weak type here would compile the first step apart from the others.
    return SVIState(*jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), parts), rng_key)


@sized_jit(0, passes=1)
def _state_at(stepper: Stepper, placement: Placement, rng_key: Any) -> SVIState:
    return first_state(
        stepper, stepper.program.unconstrain(placement.params), {}, placement, jax.random.split(rng_key)[0]
    )


def as_state(stepper: Stepper, reached: Reached, rng_key: Any) -> SVIState:
    return (
        _state_at(stepper, reached._replace(offsets={}), rng_key)
        if isinstance(reached, Placement)
        else reached
    )


@sized_jit(0)
def _setting_at(stepper: Stepper, state: SVIState) -> Setting:
    return stepper.setting(state)


def as_setting(stepper: Stepper, reached: Reached) -> Setting:
    if isinstance(reached, Placement):
        return Setting(reached.params, {}, reached.log_units, 0)
    return _setting_at(stepper, reached)


def start_log_sd(reached: Reached) -> Any:
    return (reached if isinstance(reached, Placement) else tracker_of(reached)).start_log_sd


def with_start(reached: Reached, log_sd: Any) -> Reached:
    return (
        reached._replace(start_log_sd=log_sd)
        if isinstance(reached, Placement)
        else with_tracker(reached, start_log_sd=log_sd)
    )
