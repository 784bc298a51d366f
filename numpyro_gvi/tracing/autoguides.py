"""What the package needs to know about NumPyro's autoguides."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.infer.autoguide import AutoGuide, AutoGuideList, AutoLaplaceApproximation
from numpyro.primitives import Messenger

from numpyro_gvi.foundation.isolation import HANDLERS
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.arguments import ObservedAsArrays
from numpyro_gvi.tracing.model import execute
from numpyro_gvi.tracing.model_run import is_continuous_latent, is_latent
from numpyro_gvi.tracing.private import FlatAutoGuide


def autoguides_in(guide: Callable[..., Any]) -> Iterator[AutoGuide]:
    """The autoguides under any handlers and lists."""
    if isinstance(guide, Messenger):
        yield from autoguides_in(guide.fn)
    elif isinstance(guide, AutoGuide):
        yield guide
        for part in guide if isinstance(guide, AutoGuideList) else ():
            yield from autoguides_in(part)


def laplace_in(guide: Callable[..., Any]) -> Any:
    """The ``AutoLaplaceApproximation`` under any handlers, or None. NumPyro allows none in a list."""
    return next((part for part in autoguides_in(guide) if isinstance(part, AutoLaplaceApproximation)), None)


def hand_written(guide: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """The guide, if it reads the model's arguments in a way of its own."""
    return None if guide is None or any(autoguides_in(guide)) else guide


def unused_copy(guide: Callable[..., Any]) -> Callable[..., Any]:
    """The guide as it was before it saw any arguments."""
    if not any(autoguides_in(guide)):
        return guide
    guide = copy.deepcopy(guide, {id(part.model): part.model for part in autoguides_in(guide)})
    for part in autoguides_in(guide):
        part.prototype_trace = None
    return guide


class _SettingUp(ObservedAsArrays):
    """An autoguide keeps the model that it was set up on, so this does nothing once it is `done`."""

    def __init__(self, fn: Any = None, ignore_data: bool = False, hide_discrete: bool = False) -> None:
        self.ignore_data, self.hide_discrete, self.done = ignore_data, hide_discrete, False
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        if self.done:
            return
        super().process_message(msg)
        if self.ignore_data and msg["type"] == "sample" and msg["is_observed"]:
            msg["fn"] = msg["fn"].mask(False)
        if self.hide_discrete and is_latent(msg) and not is_continuous_latent(msg):
            msg["stop"], msg["kwargs"]["rng_key"] = True, fixed_key()
        # Outside jit, NumPyro compiles a new program to draw each minibatch, and JAX keeps them all.
        if msg["type"] == "plate" and msg["value"] is None:
            msg["value"] = jnp.arange(msg["args"][1])


def set_up(guide: Callable[..., Any], call: tuple[Any, Any], rng_key: Array, *, ignore_data: bool) -> None:
    """Let autoguides build their prototypes from concrete values, as they would in ``SVI.init``.

    They look for a point of finite log-likelihood, which a gross outlier or a simulator denies them.
    ``ignore_data`` hides the likelihood for the time of that search. Our own autoguides are not shown the
    discrete latents, which the objective sums out.
    """
    # Another thread may be setting up the same guide.
    with HANDLERS:
        fresh = [
            (part, _SettingUp(part.model, ignore_data, isinstance(part, FlatAutoGuide)))
            for part in autoguides_in(guide)
            if part.prototype_trace is None
        ]
        if not fresh:
            return
        try:
            for part, stand_in in fresh:
                part.model = stand_in
            # Values that are traced here would outlive their trace in the guide.
            with handlers.block(), jax.ensure_compile_time_eval() if is_traced(rng_key) else nullcontext():
                key = jax.random.split(fixed_key() if is_traced(rng_key) else rng_key, 3)[2]
                execute(guide, call, key, _SettingUp())
        except BaseException:
            # A guide that is half set up would fail in another way at the next try, and hide the cause.
            for part, _ in fresh:
                part.prototype_trace = None
            raise
        finally:
            for part, stand_in in fresh:
                part.model, stand_in.done = stand_in.fn, True
