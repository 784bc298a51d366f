"""Closed forms of ``log I`` for vectors and matrices. ``b`` is the power and ``c = 1 + b``."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.losses.integrals.route import formula
from numpyro_gvi.losses.integrals.scalar_forms import normal, over_total, standard_normal, standard_student
from numpyro_gvi.losses.integrals.special import log_gamma_tilt

_LOG_2, _LOG_PI = math.log(2), math.log(math.pi)


def _log_diagonal(triangle: Any) -> Array:
    return jnp.log(jnp.diagonal(triangle, axis1=-2, axis2=-1))


def _per_element(parameter: Any) -> Array:
    return jnp.asarray(parameter, float)[..., None]


@formula(dist.MultivariateNormal)
def multivariate_normal(d: Any, b: Any) -> Array:
    return d.event_shape[0] * standard_normal(b) - b * _log_diagonal(d.scale_tril).sum(-1)


@formula(dist.LowRankMultivariateNormal, dist.MatrixNormal, dist.CAR, dist.CirculantNormal)
def _gaussian(d: Any, b: Any) -> Array:
    peak = d.log_prob(jnp.broadcast_to(d.loc, d.shape()))
    return b * peak - math.prod(d.event_shape) / 2 * jnp.log1p(b)


@formula(dist.GaussianRandomWalk)
def _random_walk(d: Any, b: Any) -> Array:
    return d.num_steps * normal(d, b)


@formula(dist.MultivariateStudentT)
def _multivariate_student(d: Any, b: Any) -> Array:
    return standard_student(d.df, d.event_shape[0], b) - b * _log_diagonal(d.scale_tril).sum(-1)


@formula(dist.Dirichlet)
def _dirichlet(d: Any, b: Any) -> Array:
    total = log_gamma_tilt(jnp.sum(d.concentration, -1), -d.event_shape[0] * b, b)
    return over_total(log_gamma_tilt(d.concentration, -b, b).sum(-1), total)


def _wishart_family(d: Any, b: Any, sign: int) -> Array:
    """The power of a Wishart (sign -1) or its inverse (+1) is one with other degrees of freedom."""
    size = d.event_shape[-1]
    shapes = (_per_element(d.concentration) - np.arange(size)) / 2
    tilts = log_gamma_tilt(shapes, b * (sign * (size + 1) + np.arange(size)) / 2, b).sum(-1)
    constant = (
        size * (size - 1) / 4 * (jnp.log1p(b) + b * _LOG_PI) - sign * b * size * (size + 1) / 2 * _LOG_2
    )
    return tilts - constant - b * (size + 1) * _log_diagonal(d.scale_tril).sum(-1)


@formula(dist.Wishart)
def _wishart(d: Any, b: Any) -> Array:
    return _wishart_family(d, b, -1)


@formula(dist.InverseWishart)
def _inverse_wishart(d: Any, b: Any) -> Array:
    return _wishart_family(d, b, 1)


def _bartlett(d: Any, b: Any, degrees: Array, shift: Any) -> Array:
    """A triangle with chi variables on its diagonal and Normals below, times ``scale_tril``."""
    size = d.event_shape[-1]
    diagonal = log_gamma_tilt(degrees / 2, shift, b) + (shift + b) * _LOG_2
    scaling = b * np.arange(1, size + 1) * _log_diagonal(d.scale_tril)
    return jnp.sum(diagonal - scaling, -1) + size * (size - 1) / 2 * standard_normal(b)


@formula(dist.WishartCholesky)
def _wishart_cholesky(d: Any, b: Any) -> Array:
    return _bartlett(d, b, _per_element(d.concentration) - np.arange(d.event_shape[-1]), -b / 2)


@formula(dist.InverseWishartCholesky)
def _inverse_wishart_cholesky(d: Any, b: Any) -> Array:
    size = d.event_shape[-1]
    return _bartlett(d, b, _per_element(d.concentration) - np.arange(size), b * size / 2)


def _correlation_rows(d: Any, b: Any, shift: Any) -> Array:
    """Row ``i`` of a correlation's Cholesky factor has a Beta-like density on the ``i``-ball."""
    rows = np.arange(1, d.dimension)
    shapes = _per_element(d.concentration) + (d.dimension - 1 - rows) / 2
    total = log_gamma_tilt(shapes + rows / 2, shift - b * rows / 2, b)
    balls = over_total(log_gamma_tilt(shapes, shift, b), total) - rows / 2 * (jnp.log1p(b) + b * _LOG_PI)
    return balls.sum(-1)


@formula(dist.LKJCholesky)
def _lkj_cholesky(d: Any, b: Any) -> Array:
    return _correlation_rows(d, b, -b)


@formula(dist.LKJ)
def _lkj(d: Any, b: Any) -> Array:
    return _correlation_rows(d, b, -b * (d.dimension + 1 - np.arange(1, d.dimension)) / 2)
