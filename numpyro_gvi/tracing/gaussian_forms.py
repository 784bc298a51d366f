"""Recognising a distribution as a transformed Gaussian."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import transforms as tf

from numpyro_gvi.foundation.gaussians import Diagonal, Gaussian, LowRank, Triangular
from numpyro_gvi.tracing.wrappers import innermost


class GaussianForm(NamedTuple):
    """``transforms`` applied in turn to a draw of ``gaussian`` that is reshaped to ``shape``."""

    gaussian: Gaussian
    shape: tuple[int, ...]
    transforms: list[tf.Transform]


def gaussian_form(distribution: dist.Distribution, shape: tuple[int, ...]) -> GaussianForm | None:
    """The form of a site whose value has this shape. Types must match exactly: a subclass may differ."""
    base = innermost(distribution)
    transforms: list[tf.Transform] = []
    while type(base) in (dist.TransformedDistribution, dist.LogNormal):
        base, transforms = innermost(base.base_dist), base.transforms + transforms
    if type(base) not in (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal):
        return None
    for transform in reversed(transforms):
        shape = tuple(transform.inverse_shape(shape))

    def flat(parameter: Any) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(parameter, float), shape).ravel()

    def blocks(matrix: jax.Array) -> jax.Array:
        full = jnp.broadcast_to(jnp.asarray(matrix, float), (*shape, matrix.shape[-1]))
        return full.reshape(-1, *full.shape[-2:])

    gaussian: Gaussian
    if type(base) is dist.Normal:
        gaussian = Diagonal(flat(base.loc), flat(base.scale))
    elif type(base) is dist.MultivariateNormal and shape[-1] == 1:
        gaussian = Diagonal(flat(base.loc), blocks(base.scale_tril).ravel())
    elif type(base) is dist.MultivariateNormal:
        gaussian = Triangular(flat(base.loc), blocks(base.scale_tril))
    else:
        gaussian = LowRank(flat(base.loc), flat(jnp.sqrt(base.cov_diag)), blocks(base.cov_factor))
    return GaussianForm(gaussian, shape, transforms)


def _keeps_each_element(transform: tf.Transform) -> bool:
    # The batched autoguides end in a permutation, which moves nothing unless they join several sites.
    if isinstance(transform, tf.PermuteTransform) and isinstance(order := transform.permutation, np.ndarray):
        return np.array_equal(order, np.arange(order.size))
    return isinstance(transform, tf.IdentityTransform | tf.ReshapeTransform)


def _steps(transforms: list[tf.Transform]) -> list[tf.Transform]:
    steps = []
    for transform in transforms:
        if isinstance(transform, tf.IndependentTransform):
            steps += _steps([transform.base_transform])
        elif isinstance(transform, tf.ComposeTransform):
            steps += _steps(list(transform.parts))
        elif not _keeps_each_element(transform):
            steps.append(transform)
    return steps


def _same_step(first: tf.Transform, second: tf.Transform) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, tf.AffineTransform):
        numbers = (first.loc, first.scale), (second.loc, second.scale)
        return all(isinstance(x, int | float) for x in jax.tree.leaves(numbers)) and numbers[0] == numbers[1]
    return isinstance(first, tf.ParameterFreeTransform | tf.ExpTransform)


def same_map(first: list[tf.Transform], second: list[tf.Transform]) -> bool:
    """Whether two chains of transforms are provably one function."""
    first, second = _steps(first), _steps(second)
    return len(first) == len(second) and all(map(_same_step, first, second))
