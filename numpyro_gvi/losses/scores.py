"""The gradient of a log-density in the data, which no normalising constant affects."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import IdentityTransform, IndependentTransform, Transform, biject_to

from numpyro_gvi.errors import GVIError
from numpyro_gvi.losses.sites import (
    all_values,
    as_float,
    check_whole_rows,
    find_part,
    requiring_fixed_support,
    support_of,
)
from numpyro_gvi.tracing.observations import Observation

_WITH_ATOMS = (dist.Delta, dist.HurdleProbs, dist.HurdleLogits)


def _to_support(observation: Observation) -> Transform:
    check_whole_rows(observation)
    name, support = observation.name, support_of(observation.distribution)
    if support.is_discrete or find_part(observation.distribution, _WITH_ATOMS) is not None:
        raise GVIError(
            f"Site {name!r} puts mass on single points, but this loss differentiates a density in the data. "
            "Use BetaLoss, CRPSLoss or MMDLoss."
        )
    try:
        return biject_to(support)
    except NotImplementedError as error:
        raise GVIError(
            f"Site {name!r} has support {support}, which has no unconstrained form for this loss to "
            "differentiate in. Use CRPSLoss or MMDLoss."
        ) from error


def data_score(observation: Observation) -> tuple[Array, Callable[[Array], Array]]:
    """The data as points of shape ``(*rows, d)``, and the function that gives their scores.

    Score-based losses integrate by parts, and are inconsistent if the support has an edge. So the points
    are unconstrained, and the score is that of their density.
    """
    transform, rows = _to_support(observation), observation.shape
    values = requiring_fixed_support(observation, as_float(all_values(observation)))
    points = transform.inv(values)

    def log_density(flat: Array) -> Array:
        free = flat.reshape(points.shape)
        value = transform(free)
        try:
            log_prob = observation.distribution.log_prob(value)
        except NotImplementedError as error:
            raise GVIError(
                f"This loss needs log_prob at site {observation.name!r}, up to a constant, but there is "
                "none. For a simulator, use MMDLoss, CRPSLoss or ABCLoss."
            ) from error
        if jnp.shape(log_prob) != rows:
            raise GVIError(
                f"log_prob gave shape {jnp.shape(log_prob)} at site {observation.name!r}, whose rows have "
                f"shape {rows}. Declare the event shape, and return one number for each row."
            )
        return jnp.sum(log_prob) + jnp.sum(transform.log_abs_det_jacobian(free, value))

    # Rows are independent, so the gradient of their sum holds each row's own.
    return _fill_masked(points.reshape(*rows, -1), observation.mask), jax.grad(log_density)


def _fill_masked(points: Array, mask: Any) -> Array:
    """Put real data in the masked rows: a user's density may have no derivative at their stand-in."""
    if mask is True:
        return points
    mask = jnp.broadcast_to(mask, points.shape[:-1])
    first = points.reshape(-1, points.shape[-1])[jnp.argmax(mask)]
    return jnp.where(mask[..., None], points, first)


def describe_score(observation: Observation) -> str:
    """Check that the site has a score, and say in which coordinates."""
    points, score = data_score(observation)
    jax.eval_shape(score, points)
    transform = _to_support(observation)
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    return "exact score" if isinstance(transform, IdentityTransform) else "exact score of unconstrained data"
