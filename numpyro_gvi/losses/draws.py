"""Simulating from an observed site in a way that can be differentiated."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.numerics import safe_sqrt
from numpyro_gvi.losses.simulator import Simulator
from numpyro_gvi.losses.sites import (
    as_float,
    check_whole_rows,
    requiring_constant,
    requiring_fixed_support,
    unexpanded,
)
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.private import provenance
from numpyro_gvi.tracing.wrappers import innermost


class Gradient(Enum):
    """How the gradient passes through a simulation."""

    PATHWISE = "reparameterised"
    SCORE = "score function of the density"
    JITTER = "score function of the jitter"


class Draws(NamedTuple):
    """Simulations, on the first axis.

    ``log_weights`` is None if the values carry the gradient. Otherwise it is 0 for each simulation and
    row, and its derivatives are those of the simulation's log-density.
    """

    values: Array
    log_weights: Array | None


def checked_count(count: Any, at_least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < at_least:
        raise GVIError(f"num_simulations must be an integer of {at_least} or more, but it is {count!r}.")
    return int(count)


def distance(x: Array, y: Array) -> Array:
    """The Euclidean distance between two vectors. Its gradient is finite at a tie."""
    if x.size == 1:  # No square, which would overflow at a gross outlier.
        return jnp.abs(x - y).reshape(())
    return safe_sqrt(jnp.sum(jnp.square(x - y)))


def simulation_route(observation: Observation) -> Gradient:
    """The best route that the site allows, or `GVIError` if there is none."""
    check_whole_rows(observation)
    distribution = unexpanded(observation.distribution)
    bare = innermost(distribution)
    is_continuous = jnp.issubdtype(_simulation_dtype(bare, observation.name), jnp.floating)
    if isinstance(bare, Simulator) and bare.is_jittered:
        return Gradient.JITTER
    has_density = _has_density(bare)
    if is_continuous:
        followed = _followed_inputs(bare)
        if all(followed) or (any(followed) and not has_density):
            return Gradient.PATHWISE
    if has_density:
        return Gradient.SCORE
    raise GVIError(_no_gradient(observation.name))


def simulate(observation: Observation, rng_key: Array, count: int, *, share: bool = False) -> Draws:
    """``count`` simulations of each row. With ``share``, rows of one distribution get the same ones."""
    route, distribution = simulation_route(observation), unexpanded(observation.distribution)
    bare, rows = innermost(distribution), observation.shape
    if share:
        rows = (1,) * (len(rows) - len(distribution.batch_shape)) + distribution.batch_shape
    distribution = distribution.expand(rows)
    if route is Gradient.PATHWISE:
        followed = _followed_inputs(bare)
        lost = [x for x, seen in zip(_with_inputs(bare.sample)[1], followed, strict=True) if not seen]
        values = as_float(distribution.sample(rng_key, (count,)))
        return Draws(requiring_constant(_no_gradient(observation.name), lost, values), None)
    if route is Gradient.SCORE:
        sample, inputs = _with_inputs(lambda key: distribution.sample(key, (count,)), rng_key)
        values = sample(rng_key, *jax.lax.stop_gradient(inputs))
        log_density = requiring_fixed_support(observation, distribution.log_prob(values))
    else:
        grouped = distribution.event_shape[: distribution.event_dim - bare.event_dim]
        values, log_density = bare.sample_with_score(rng_key, (count, *rows, *grouped))
        log_density = log_density.reshape(count, *rows, -1).sum(-1)
        message = (
            f"The simulator at site {observation.name!r} uses a latent that has no jitter, so part of its "
            "gradient would be lost. Pass every latent as a parameter of Simulator, with a jitter."
        )
        log_density = requiring_constant(message, _unjittered_inputs(bare), log_density)
    return Draws(as_float(values), log_density - jax.lax.stop_gradient(log_density))


def _with_inputs(sample: Callable[[Array], Array], key: Any = None) -> tuple[Callable[..., Array], list[Any]]:
    """``sample`` as a function of a key and of the traced floats that it reads, and those floats."""
    return jax.closure_convert(lambda key: sample(key), fixed_key() if key is None else key)


def _followed_inputs(distribution: dist.Distribution) -> list[bool]:
    """For each traced float that the sampler reads, whether any gradient reaches it."""
    sample, inputs = _with_inputs(distribution.sample)

    def pull_back(inputs: list[Array], cotangent: Array) -> list[Array]:
        return jax.grad(lambda inputs: jnp.sum(sample(fixed_key(), *inputs) * cotangent))(inputs)

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    try:
        sources = provenance(pull_back, inputs=shapes, cotangent=np.float32(1))
    except (NotImplementedError, ValueError):  # JAX's words for a while loop, a callback or a missing rule
        return [False] * len(inputs)
    return ["cotangent" in source for source in sources]


def _unjittered_inputs(simulator: Simulator) -> list[Any]:
    blank = [np.zeros((), param.dtype) for param in simulator.params]
    closed_over = _with_inputs(lambda key: simulator.fn(key, *map(jnp.asarray, blank)))[1]
    pairs = zip(simulator.params, simulator.jitter, strict=True)
    return [*closed_over, *(param for param, width in pairs if width is None)]


def _simulation_dtype(distribution: dist.Distribution, name: str) -> Any:
    try:
        drawn = jax.eval_shape(lambda key: distribution.sample(key, (2,)), fixed_key())
    except NotImplementedError as error:
        raise GVIError(
            f"This loss simulates from site {name!r}, but {type(distribution).__name__} has no sample "
            "method. Add one, or use HyvarinenLoss or KSDLoss, which need only log_prob."
        ) from error
    if drawn.shape != distribution.shape((2,)):
        raise GVIError(
            f"At site {name!r}, sample(key, (2,)) has shape {drawn.shape}, but the batch and event shapes "
            f"call for {distribution.shape((2,))}. Correct them, or wrap the function in Simulator."
        )
    return drawn.dtype


def _has_density(distribution: dist.Distribution) -> bool:
    try:
        jax.eval_shape(lambda key: distribution.log_prob(distribution.sample(key)), fixed_key())
    except NotImplementedError:
        return False
    return True


def _no_gradient(name: str) -> str:
    return (
        f"The simulator at site {name!r} has no density, and its output has no gradient in some latent: it "
        "may count, round, branch, loop or leave JAX. Write it as Simulator(fn, *latents, jitter=...), "
        "which uses a score function."
    )
