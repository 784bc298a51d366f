"""Transformed distributions: ``I = ∫ p(x)^(1+b) |J(x)|^-b dx``, taken over the base's ``x``."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import transforms
from numpyro.distributions.util import sum_rightmost

from numpyro_gvi.losses.integrals.dispatch import route_of
from numpyro_gvi.losses.integrals.general import integrand_of
from numpyro_gvi.losses.integrals.quadrature import log_checked_integral
from numpyro_gvi.losses.integrals.route import CLOSED_FORM, QUADRATURE, NoRouteError, Route, rule
from numpyro_gvi.losses.integrals.sampling import sampled_route
from numpyro_gvi.losses.integrals.vector_forms import multivariate_normal
from numpyro_gvi.tracing.wrappers import bounds_of, element_mask, innermost, typical_value

_LINEAR = (
    transforms.AffineTransform,
    transforms.IdentityTransform,
    transforms.LowerCholeskyAffine,
    transforms.PermuteTransform,
    transforms.RecursiveLinearTransform,
    transforms.ReshapeTransform,
    transforms.ZeroSumTransform,
)


@rule(dist.TransformedDistribution)
def _transformed(d: Any) -> Route:
    base, bare, steps = route_of(d.base_dist), innermost(d.base_dist), _flattened(d.transforms)
    log_jacobian = partial(_log_jacobian, steps, d.base_dist.event_dim)
    if any(type(step) is transforms.AbsTransform for step in steps):
        raise NoRouteError("AbsTransform is not one-to-one. Use FoldedDistribution.")
    if element_mask(d.base_dist) is not True:
        raise NoRouteError("Its base is masked, but its Jacobian is not. Mask the transformed distribution.")

    def rescaled(power: Any, rng_key: Array) -> Array:
        return base.log_integral(power, rng_key) - power * log_jacobian(typical_value(d.base_dist))

    def elementwise(power: Any, _: Array) -> Array:
        integrand = integrand_of(bare, d.shape())._replace(log_jacobian=partial(_log_jacobian, steps, 0))
        return sum_rightmost(log_checked_integral(integrand, power), d.event_dim)

    if all(type(step) in _LINEAR for step in steps):
        return Route(base.name, rescaled, base.is_sampled)
    if bare.support.is_discrete:
        raise NoRouteError("A Jacobian has no meaning for counts. Undo the transform on the data instead.")
    if type(bare) is dist.MultivariateNormal and [type(step) for step in steps] == [transforms.ExpTransform]:
        return Route(CLOSED_FORM, lambda power, _: _multivariate_log_normal(d.base_dist, power))
    is_scalar = not bare.event_shape and bounds_of(bare.support) is not None
    if is_scalar and all(step.domain.event_dim == step.codomain.event_dim == 0 for step in steps):
        return Route(QUADRATURE, elementwise)
    return sampled_route(d.base_dist, log_jacobian)


def _flattened(steps: list[Any]) -> list[Any]:
    nested = (_flattened(s.parts) if type(s) is transforms.ComposeTransform else [s] for s in steps)
    return [step for part in nested for step in part]


def _log_jacobian(steps: list[Any], event_dim: int, x: Array) -> Array:
    total = jnp.zeros(())
    for step in steps:
        y, spare_dims = step(x), event_dim - step.domain.event_dim
        total = total + sum_rightmost(step.log_abs_det_jacobian(x, y), spare_dims)
        x, event_dim = y, step.codomain.event_dim + spare_dims
    return total


def _multivariate_log_normal(base: dist.Distribution, b: Any) -> Array:
    bare: Any = innermost(base)
    variance_of_sum = jnp.sum(jnp.sum(bare.scale_tril, -2) ** 2, -1)
    tilt = b**2 / (2 * (1 + b)) * variance_of_sum - b * jnp.sum(jnp.broadcast_to(bare.loc, bare.shape()), -1)
    vectors = jnp.broadcast_to(multivariate_normal(bare, b) + tilt, base.shape()[:-1])
    return sum_rightmost(vectors, base.event_dim - 1)
