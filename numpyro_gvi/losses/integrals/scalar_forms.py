"""Closed forms of ``log I`` for scalar families. Throughout, ``b`` is the power and ``c = 1 + b``."""

import math
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.nn import softplus
from jax.scipy.special import betaln, gammaln, i0e

from numpyro_gvi.foundation.numerics import box_cox
from numpyro_gvi.losses.integrals.route import formula
from numpyro_gvi.losses.integrals.special import LOG_2PI, is_above, log_gamma_tilt

_LOG_2 = math.log(2)


def standard_normal(b: Any) -> Array:
    """``log I`` of one standard Normal coordinate."""
    return -(b * LOG_2PI + jnp.log1p(b)) / 2


def standard_student(df: Any, size: int, b: Any) -> Array:
    """``log I`` of a Student t in ``size`` dimensions with the identity for its scale."""
    tilts = log_gamma_tilt(df / 2, b * size / 2, b) - log_gamma_tilt((df + size) / 2, 0.0, b)
    return tilts - size / 2 * (jnp.log1p(b) + b * jnp.log(math.pi * df))


def over_total(log_parts: Array, log_total: Array) -> Array:
    """The ratio in a Beta function. The total diverges only if a part does."""
    return log_parts - jnp.where(jnp.isposinf(log_total), 0.0, log_total)


@formula(dist.Normal)
def normal(d: Any, b: Any) -> Array:
    return standard_normal(b) - b * jnp.log(d.scale)


@formula(dist.HalfNormal)
def _half_normal(d: Any, b: Any) -> Array:
    return normal(d, b) + b * _LOG_2


@formula(dist.LogNormal)
def _log_normal(d: Any, b: Any) -> Array:
    return normal(d, b) - b * d.loc + (b * d.scale) ** 2 / (2 * (1 + b))


@formula(dist.StudentT)
def _student(d: Any, b: Any) -> Array:
    return standard_student(d.df, 1, b) - b * jnp.log(d.scale)


@formula(dist.Cauchy)
def _cauchy(d: Any, b: Any) -> Array:
    return gammaln(b + 0.5) - gammaln(b + 1.0) - math.log(math.pi) / 2 - b * jnp.log(math.pi * d.scale)


@formula(dist.HalfCauchy)
def _half_cauchy(d: Any, b: Any) -> Array:
    return _cauchy(d, b) + b * _LOG_2


@formula(dist.Laplace)
def _laplace(d: Any, b: Any) -> Array:
    return -b * jnp.log(2 * d.scale) - jnp.log1p(b)


@formula(dist.AsymmetricLaplace)
def _asymmetric_laplace(d: Any, b: Any) -> Array:
    return -b * jnp.log(d.left_scale + d.right_scale) - jnp.log1p(b)


@formula(dist.AsymmetricLaplaceQuantile)
def _quantile_laplace(d: Any, b: Any) -> Array:
    return b * jnp.log(d.quantile * (1 - d.quantile) / d.scale) - jnp.log1p(b)


@formula(dist.SoftLaplace)
def soft_laplace(d: Any, b: Any) -> Array:
    log_area = gammaln((1 + b) / 2) - gammaln(1 + b / 2) - math.log(math.pi) / 2
    return log_area - b * jnp.log(math.pi * d.scale)


@formula(dist.Logistic)
def _logistic(d: Any, b: Any) -> Array:
    return 2 * gammaln(1.0 + b) - gammaln(2.0 + 2 * b) - b * jnp.log(d.scale)


@formula(dist.Gumbel)
def _gumbel(d: Any, b: Any) -> Array:
    return gammaln(1.0 + b) - (1 + b) * jnp.log1p(b) - b * jnp.log(d.scale)


@formula(dist.Uniform)
def _uniform(d: Any, b: Any) -> Array:
    return -b * jnp.log(d.high - d.low)


@formula(dist.LogUniform)
def _log_uniform(d: Any, b: Any) -> Array:
    span = jnp.log(d.high / d.low)
    return jnp.log(-box_cox(-span, b)) - b * jnp.log(d.low) - (1 + b) * jnp.log(span)


@formula(dist.Exponential)
def _exponential(d: Any, b: Any) -> Array:
    return b * jnp.log(d.rate) - jnp.log1p(b)


@formula(dist.Gamma)
def _gamma(d: Any, b: Any) -> Array:
    return log_gamma_tilt(d.concentration, -b, b) + b * jnp.log(d.rate)


@formula(dist.InverseGamma)
def _inverse_gamma(d: Any, b: Any) -> Array:
    return log_gamma_tilt(d.concentration, b, b) - b * jnp.log(d.rate)


@formula(dist.Levy)
def _levy(d: Any, b: Any) -> Array:
    return log_gamma_tilt(0.5, b, b) - b * jnp.log(d.scale / 2)


@formula(dist.Weibull)
def _weibull(d: Any, b: Any) -> Array:
    return log_gamma_tilt(1.0, -b / d.concentration, b) + b * jnp.log(d.concentration / d.scale)


@formula(dist.Beta)
def _beta(d: Any, b: Any) -> Array:
    parts = log_gamma_tilt(d.concentration1, -b, b) + log_gamma_tilt(d.concentration0, -b, b)
    return over_total(parts, log_gamma_tilt(d.concentration1 + d.concentration0, -2 * b, b))


@formula(dist.Kumaraswamy)
def _kumaraswamy(d: Any, b: Any) -> Array:
    left, right, c = d.concentration1, d.concentration0, 1 + b
    converges = is_above(c * left, b) & is_above(c * right, b)
    area = betaln(jnp.where(converges, c - b / left, 1.0), jnp.where(converges, c * right - b, 1.0))
    return jnp.where(converges, area + b * jnp.log(left) + c * jnp.log(right), jnp.inf)


@formula(dist.Dagum)
def _dagum(d: Any, b: Any) -> Array:
    c, shift = 1 + b, b / d.sharpness
    converges = is_above(c * d.concentration, shift)
    area = betaln(jnp.where(converges, c * d.concentration - shift, 1.0), c + shift)
    return jnp.where(
        converges, area + b * jnp.log(d.sharpness / d.scale) + c * jnp.log(d.concentration), jnp.inf
    )


def _power_law(low: Any, index: Any, b: Any) -> Array:
    return b * jnp.log(index / low) - jnp.log1p(b + b / index)


@formula(dist.Pareto)
def _pareto(d: Any, b: Any) -> Array:
    return _power_law(d.scale, d.alpha, b)


@formula(dist.LowerTruncatedPowerLaw)
def _lower_truncated_power_law(d: Any, b: Any) -> Array:
    return _power_law(d.low, -d.alpha - 1, b)


@formula(dist.VonMises)
def _von_mises(d: Any, b: Any) -> Array:
    concentration = jnp.asarray(d.concentration, float)
    return jnp.log(i0e((1 + b) * concentration)) - (1 + b) * jnp.log(i0e(concentration)) - b * LOG_2PI


@formula(dist.DiscreteUniform)
def _discrete_uniform(d: Any, b: Any) -> Array:
    return -b * jnp.log(d.high + 1 - d.low)


@formula(dist.GeometricProbs)
def _geometric_probs(d: Any, b: Any) -> Array:
    uncertain = d.probs != 1
    probs = jnp.where(uncertain, d.probs, 0.5)
    return jnp.where(uncertain, _geometric(jnp.log(probs), jnp.log1p(-probs), b), 0.0)


@formula(dist.GeometricLogits)
def _geometric_logits(d: Any, b: Any) -> Array:
    return _geometric(-softplus(-d.logits), -softplus(d.logits), b)


def _geometric(log_success: Array, log_failure: Array, b: Any) -> Array:
    return (1 + b) * log_success - jnp.log(-jnp.expm1((1 + b) * log_failure))
