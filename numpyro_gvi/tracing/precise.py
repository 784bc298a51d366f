"""Likelihoods whose ``log_prob`` in NumPyro cancels in float32, rewritten so that it does not.

Most tend to a simpler law as a concentration or the degrees of freedom grow. Near that limit the error
flatters the data by more than a vague prior charges, so the search for a start would end there. The censored
and truncated ones lose the mass of a far tail, in either width.
"""

import copy
import math
from functools import partial
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.nn import softplus
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, xlog1py
from numpyro.distributions.util import validate_sample
from numpyro.primitives import Messenger

from numpyro_gvi.foundation.numerics import log_rising, stirling_remainder, stirling_slope
from numpyro_gvi.tracing.tail_masses import log_mass, log_parts, log_tails, scaled_normal_mass
from numpyro_gvi.tracing.tail_sums import log_gamma_density
from numpyro_gvi.tracing.wrappers import TRUNCATIONS, base_of, interval_of, typical_value, window_of


def _log_multisets(size: Any, count: Any) -> Array:
    """``log(Γ(size + count) / (Γ(size) count!))``."""
    return _by_stirling(jnp.asarray(size, float), jnp.asarray(count, float))


@jax.custom_jvp
def _by_stirling(size: Array, count: Array) -> Array:
    """In a form where no large terms cancel."""
    more = count + 1
    large_terms = (size - 0.5) * jnp.log1p(more / size) + (count + 0.5) * jnp.log1p(size / more)
    # XLA never copies an exp into its users. So these are found once for all rows, and once for all draws.
    of_size, of_count = (jnp.exp(-stirling_remainder(own)) for own in (size, more))
    rest = jnp.sqrt((size + more) / math.tau) * of_size / (size + count) * of_count
    return large_terms + jnp.log(rest) + stirling_remainder(size + more)


@partial(_by_stirling.defjvp, symbolic_zeros=True)
def _by_stirling_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (size, count), value = primals, _by_stirling(*primals)
    more, tangent = count + 1, jnp.zeros_like(value)
    for own, other, change in zip((size, more), (more, size), tangents, strict=True):
        if not isinstance(change, SymbolicZero):
            # ψ(size + more) - ψ(own), less the step from size + count
            slope = jnp.log1p(other / own) + (stirling_slope(size + more) - stirling_slope(own))
            tangent += change * (slope + (0.5 / own - 0.5 / (size + more) - 1 / (size + count)))
    return value, tangent


def _gamma_poisson(d: Any, value: Any) -> Array:
    size, rate, count = (jnp.asarray(part, float) for part in (d.concentration, d.rate, value))
    return _log_multisets(size, count) - size * jnp.log1p(1 / rate) - xlog1py(count, rate)


def _negative_binomial_logits(d: Any, value: Any) -> Array:
    return (
        _log_multisets(d.total_count, value)
        - d.total_count * softplus(d.logits)
        - value * softplus(-d.logits)
    )


def _beta_binomial(d: Any, value: Any) -> Array:
    parts = _log_multisets(d.concentration1, value) + _log_multisets(d.concentration0, d.total_count - value)
    return parts - _log_multisets(d.concentration1 + d.concentration0, d.total_count)


def _dirichlet_multinomial(d: Any, value: Any) -> Array:
    """As in NumPyro, each row's own sum is its total."""
    whole = _log_multisets(d.concentration.sum(-1), jnp.sum(value, -1))
    return _log_multisets(d.concentration, value).sum(-1) - whole


def _standard_student(df: Any, size: int, square: Array) -> Array:
    peak = log_rising(df / 2, size / 2) - size / 2 * jnp.log(jnp.pi * df)
    return peak - (df + size) / 2 * jnp.log1p(square / df)


def _student(d: Any, value: Any) -> Array:
    return _standard_student(d.df, 1, ((value - d.loc) / d.scale) ** 2) - jnp.log(d.scale)


def _multivariate_student(d: Any, value: Any) -> Array:
    whiten = jnp.vectorize(partial(solve_triangular, lower=True), signature="(n,n),(n)->(n)")
    square = jnp.sum(whiten(d.scale_tril, value - d.loc) ** 2, -1)
    log_volume = jnp.log(jnp.diagonal(d.scale_tril, axis1=-2, axis2=-1)).sum(-1)
    return _standard_student(d.df, d.event_shape[0], square) - log_volume


def _poisson(d: Any, value: Any) -> Array:
    """This one is here for a rate of 0, as at no exposure, where NumPyro's gradient is 0 / 0."""
    rate, count = jnp.asarray(d.rate, float), jnp.asarray(value, float)
    return count * jnp.log(jnp.where((count == 0) & (rate == 0), 1.0, rate)) - gammaln(count + 1) - rate


def _weibull(d: Any, value: Any) -> Array:
    """This one is here for speed: XLA computes a power one row at a time."""
    z = jnp.log(value / d.scale)
    return (d.concentration - 1) * z - jnp.exp(d.concentration * z) + jnp.log(d.concentration / d.scale)


def _gamma(d: Any, value: Any) -> Array:
    return log_gamma_density(*(jnp.asarray(part, float) for part in (d.concentration, d.rate, value)))


def _without_poles(family: Any, d: Any, value: Any) -> Array:
    """A share of exactly 0 or 1 is impossible, and must not pass for the likeliest of all."""
    log_density = family.log_prob(d, value)
    return jnp.where(jnp.isposinf(log_density), -jnp.inf, log_density)


def _truncated(d: Any, value: Any) -> Array:
    base = precise(base_of(d))
    if type(base) is not dist.Normal:
        return base.log_prob(value) - log_mass(base, *window_of(d))
    mass, nearest = scaled_normal_mass(base, *window_of(d))
    step, depth = (value - nearest) / base.scale, (nearest - base.loc) / base.scale
    return -step * (step / 2 + depth) - jnp.log(math.sqrt(2 * math.pi) * base.scale) - mass


def _censored(side: int, d: Any, value: Any) -> Array:
    base = precise(base_of(d))
    # Each row gets a stand-in in the term that it does not use, whose gradient could be 0 * inf.
    tail = log_tails(base, jnp.where(d.censored, value, jnp.inf))[side]
    return jnp.where(d.censored, tail, _where_exact(base, ~d.censored, value))


def _interval_censored(d: Any, value: Any) -> Array:
    """As in NumPyro, a row with both flags lies outside its interval, and one with equal ends is exact."""
    base, left, right = precise(base_of(d)), d.left_censored, d.right_censored
    low, high = interval_of(d, value)
    below, between, above = log_parts(base, low, high)
    is_exact = ~left & ~right & jnp.isclose(low, high)
    outside = jnp.logaddexp(jnp.where(left & right, below, 0.0), jnp.where(left & right, above, 0.0))
    return jnp.where(is_exact, _where_exact(base, is_exact, low), jnp.where(left & right, outside, between))


def _where_exact(base: Any, is_exact: Array, value: Any) -> Array:
    return base.log_prob(jnp.where(is_exact, value, typical_value(base)))


_REWRITTEN = {
    family.log_prob: validate_sample(log_prob)
    for family, log_prob in {
        dist.Poisson: _poisson,
        dist.GammaPoisson: _gamma_poisson,
        dist.NegativeBinomialLogits: _negative_binomial_logits,
        dist.BetaBinomial: _beta_binomial,
        dist.DirichletMultinomial: _dirichlet_multinomial,
        dist.StudentT: _student,
        dist.Weibull: _weibull,
        dist.Gamma: _gamma,
        **{family: partial(_without_poles, family) for family in (dist.Beta, dist.Dirichlet)},
        dist.MultivariateStudentT: _multivariate_student,
        dist.LeftCensoredDistribution: lambda d, value: _censored(0, d, value),
        dist.RightCensoredDistribution: lambda d, value: _censored(1, d, value),
        dist.IntervalCensoredDistribution: _interval_censored,
        **dict.fromkeys(TRUNCATIONS, _truncated),
    }.items()
}


class PreciseLikelihoods(Messenger):
    """For NumPyro's own code, which calls each site's ``log_prob``."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["fn"] = precise(msg["fn"])


def precise(part: Any) -> Any:
    """A distribution in which those densities are replaced at any depth; the same one if it has none."""
    if type(part) in (list, tuple):
        items = [*map(precise, part)]
        return part if all(new is old for new, old in zip(items, part, strict=True)) else type(part)(items)
    if not isinstance(part, dist.Distribution):
        return part
    changed = {name: new for name, old in vars(part).items() if (new := precise(old)) is not old}
    rewritten = _REWRITTEN.get(type(part).log_prob)
    if not changed and rewritten is None:
        return part
    twin = copy.copy(part)
    vars(twin).update(changed if rewritten is None else {"log_prob": MethodType(rewritten, twin)})
    return twin
