"""Reading an observed site, for the losses that need no normalised density."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.custom_derivatives import SymbolicZero
from numpyro.distributions import constraints

from numpyro_gvi.errors import GVIError
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.wrappers import CENSORINGS, innermost


def unexpanded(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution as its author wrote it, before a plate repeated it."""
    while isinstance(distribution, dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def all_values(observation: Observation) -> Array:
    """The data, with an event for every row."""
    return jnp.broadcast_to(observation.value, observation.shape + observation.distribution.event_shape)


def as_float(values: Any) -> Array:
    return jnp.asarray(values).astype(jnp.result_type(float))


def support_of(distribution: dist.Distribution) -> constraints.Constraint:
    """The support. A class that declares none is taken to be unconstrained."""
    if innermost(distribution).support is None:
        return constraints.independent(constraints.real, distribution.event_dim)
    return distribution.support


def find_part(distribution: dist.Distribution, kinds: Any) -> dist.Distribution | None:
    """The distribution itself, or one nested in it, that is an instance of ``kinds``."""
    parts = jax.tree.leaves(distribution, is_leaf=lambda part: isinstance(part, kinds))
    return next((part for part in parts if isinstance(part, kinds)), None)


def check_whole_rows(observation: Observation) -> None:
    """Refuse a site whose rows are not complete draws from its distribution."""
    name, distribution = observation.name, observation.distribution
    if isinstance(innermost(distribution), dist.Unit):
        raise GVIError(f"Site {name!r} is a factor, which has no data to score. Give it LogLoss().")
    if find_part(distribution, dist.MaskedDistribution) is not None:
        raise GVIError(
            f"Site {name!r} masks part of an event, but this loss scores whole events. Mask whole rows, or "
            "replace to_event by a plate."
        )
    if find_part(distribution, CENSORINGS) is not None:
        raise GVIError(
            f"Site {name!r} is censored, but this loss would take a bound for a value. Use BetaLoss."
        )
    found = observation.value.shape[max(observation.value.ndim - distribution.event_dim, 0) :]
    if found != distribution.event_shape:
        raise GVIError(
            f"Site {name!r} has events of shape {distribution.event_shape}, but its data has shape "
            f"{observation.value.shape}. The last axes of the data must be those of an event."
        )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def requiring_constant(message: str, constants: list[Any], result: Array) -> Array:
    """Return ``result``, but raise `GVIError` if it is differentiated through ``constants``.

    Under ``jit`` data and latents look alike, and only differentiation tells them apart.
    """
    return result


@partial(requiring_constant.defjvp, symbolic_zeros=True)
def _requiring_constant_jvp(message: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    if any(not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in tangents[0]):
        raise GVIError(message)
    return requiring_constant(message, *primals), tangents[1]


def requiring_fixed_support(observation: Observation, result: Array) -> Array:
    """Return ``result``, whose gradient would be wrong if the edge of the support moved with the latents."""
    message = (
        f"The support of site {observation.name!r} depends on a latent, and this loss cannot see its edge "
        "move. Fix the bounds, or use CRPSLoss or MMDLoss with a simulator that has a gradient."
    )
    bounds = jax.tree.leaves(support_of(observation.distribution))
    return requiring_constant(message, [bound for bound in bounds if isinstance(bound, jax.Array)], result)
