"""Saying where a step went wrong."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.svi import SVIState

from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import Finding, NotFinite
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import advance
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.stepper import Stepper, is_finite, tracker_of
from numpyro_gvi.result.finished import Result
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.data_checks import check_data, listed, rows_text
from numpyro_gvi.tracing.program import PARTICLE_AXES, Noise, Params


@sized_jit(0)
def _finite_terms(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> Any:
    # The failed step advanced the key, and nothing else.
    key = advance(state.rng_key, np.uint32(2**32 - 1))

    def terms(raw: Params) -> Any:
        return stepper.terms(
            objective, data, stepper.setting(state, raw), stepper.noise(objective, key), key
        )[:2]

    # Each term gets a gradient of its own: in a shared one, 0 * NaN would blame them all.
    def judged(kind: int, name: Any, value: Array) -> Array:
        slope = jax.grad(lambda raw: terms(raw)[kind][name])(stepper.raw_params(state))
        return jnp.stack([value, jnp.where(is_finite(slope), 0, jnp.nan)])

    found = enumerate(terms(stepper.raw_params(state)))
    return [{name: judged(kind, name, value) for name, value in each.items()} for kind, each in found]


@sized_jit(0)
def _failed_rows(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> dict[str, Array]:
    """The rows whose loss or slope is not finite at some draw. Forward mode keeps the rows apart."""
    program, raw = stepper.program, stepper.raw_params(state)

    def values(raw: Params, noise: Noise) -> dict[str, Array]:
        setting = stepper.setting(state, raw)
        run = program.run(data, setting.params, noise).model
        rows = objective.rows(program.layout, run, setting.log_units, noise.key)
        return {name: jnp.where(site.mask, own.values, 0.0) for name, (site, own) in rows.items()}

    def fails(noise: Noise) -> dict[str, Array]:
        try:
            parts = jax.jvp(lambda raw: values(raw, noise), (raw,), (jax.tree.map(jnp.ones_like, raw),))
        except TypeError:  # A custom_vjp has no forward mode.
            parts = (values(raw, noise),) * 2
        return jax.tree.map(lambda value, slope: ~jnp.isfinite(value + slope), *parts)

    noise = stepper.noise(objective, advance(state.rng_key, np.uint32(2**32 - 1)))
    return jax.tree.map(lambda flags: flags.any(0), jax.vmap(fails, (PARTICLE_AXES,))(noise))


def failure(result: Result) -> Finding:
    """Name the step that was not finite, and the site."""
    problem, data = result.problem, result.problem.data
    if problem.stream is not None and problem.stream.failed is not None:
        data = problem.stream.failed
        try:
            check_data(problem.stepper.program.model, data, [])
        except GVIError as error:
            return NotFinite(f"The fit stopped at the batch of step {len(result.losses) + 1}. {error}")
    losses, divergences = jax.device_get(
        _finite_terms(problem.stepper, result.state, problem.objective, data)
    )
    step, layout = int(tracker_of(result.state).step) + 1, problem.stepper.layout
    terms = {f"the divergence at {', '.join(map(repr, k))}": v for k, v in divergences.items()}
    terms |= {f"the loss at {name!r}" if name else "the ELBO": value for name, value in losses.items()}
    culprits = [f"{name} was {value}" for name, (value, _) in terms.items() if not np.isfinite(value)]
    culprits = culprits or [
        f"the gradient of {name} was not finite" for name, (_, slope) in terms.items() if slope != 0
    ]
    cause, advice = " and ".join(culprits) or "the optimiser's update overflowed", []
    failed = [
        name for name, parts in losses.items() if name in layout.observed and not np.isfinite(parts).all()
    ]
    if failed and problem.stream is None and not layout.plates and not layout.joins_rows:
        flags = jax.device_get(_failed_rows(problem.stepper, result.state, problem.objective, data))
        advice += [_about_rows(result, name, flags[name]) for name in failed if flags[name].any()]
    if priors := [k for sites, parts in divergences.items() if not np.isfinite(parts).all() for k in sites]:
        advice.append(
            f"Check that the prior of {listed(list(map(repr, priors)))} has valid parameters, and that the "
            "guide stays within its support."
        )
    if any(name and np.isposinf(value) for name, (value, _) in losses.items()):
        advice.append("An infinite loss comes from a value that the likelihood cannot reach.")
        if any(
            own.redescends and own.weighting == "fixed" for own in problem.objective.losses(layout).values()
        ):
            advice.append(
                "Or it comes from a power integral that diverges, as a Gamma's does at a shape below "
                'β / (1 + β): bound that shape, lower β, or leave the weight at "auto".'
            )
    # Before the first step has been taken, its size cannot be the cause.
    if step > 1 or not culprits:
        or_slower = ", or lower the step size" * (problem.request.optim is not None)
        advice.append(f"Check that every draw of the latents gives valid parameters{or_slower}.")
    if jnp.result_type(float) == np.float32:
        advice.append("If they are valid but can overflow or underflow, call numpyro.enable_x64() first.")
    return NotFinite(
        " ".join([f"The fit stopped at step {step}, where {cause}. It keeps the last finite state.", *advice])
    )


def _about_rows(result: Result, name: str, flags: np.ndarray) -> str:
    site = result.problem.stepper.layout.observed[name]
    rows = rows_text(flags, None) if site.is_factor else result.rows_text(name, flags)
    where = f"That is so in {'every row' if flags.all() else rows} of {name!r}"
    if site.support_parents:
        return (
            f"{where}, whose support depends on {listed(sorted(map(repr, site.support_parents)))}. Bound "
            "that by the data in its prior, so that every row stays inside."
        )
    return (
        f"{where}, where the likelihood's parameters are not valid or at the edge of their range, as at a "
        "scale or an exposure of 0. Correct or drop such rows, or keep the parameters in range."
    )
