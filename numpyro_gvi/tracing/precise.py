"""Laws whose ``log_prob`` in NumPyro cancels in float32, rewritten so that it does not.

That happens at large counts, and as a concentration or the degrees of freedom grow. The error adds up over
rows and groups, until chains cannot move, or the search ends where it flatters the data. The censored and
truncated laws lose the mass of a far tail, in either width.
"""

import copy
import math
from functools import partial
from types import MethodType
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import i0e
from numpyro.distributions.util import clamp_probs, validate_sample
from numpyro.primitives import Messenger

from numpyro_gvi.foundation.numerics import log_rising
from numpyro_gvi.tracing.count_densities import (
    at_logits,
    log_binomial,
    log_multinomial,
    log_multinomial_at_logits,
    log_negative_binomial,
    log_poisson,
    negative_binomial_peak,
)
from numpyro_gvi.tracing.tail_masses import log_mass, log_parts, log_tails, scaled_normal_mass
from numpyro_gvi.tracing.tail_sums import log_gamma_density
from numpyro_gvi.tracing.wrappers import TRUNCATIONS, base_of, interval_of, typical_value, window_of

# A count over smaller odds could overflow.
_LEAST_ODDS = 1e-28


def _binomial(d: Any, value: Any) -> Array:
    probs = clamp_probs(d.probs)
    return log_binomial(value, d.total_count - value, jnp.maximum(probs / (1 - probs), _LEAST_ODDS))


def _beta_binomial(d: Any, value: Any) -> Array:
    """Independent negative binomials, given their total. Any odds would do, and these cancel least."""
    total, whole = d.total_count, d.concentration1 + d.concentration0
    part = partial(log_negative_binomial, odds=total / whole)
    return (
        part(value, d.concentration1)
        + part(total - value, d.concentration0)
        - negative_binomial_peak(total, whole)
    )


def _dirichlet_multinomial(d: Any, value: Any) -> Array:
    """As in NumPyro, each row's own sum is its total."""
    total, whole = jnp.sum(value, -1, keepdims=True), d.concentration.sum(-1, keepdims=True)
    part = partial(log_negative_binomial, odds=total / whole)
    return part(value, d.concentration).sum(-1) - negative_binomial_peak(total, whole)[..., 0]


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


def _von_mises(d: Any, value: Any) -> Array:
    return -2 * d.concentration * jnp.sin((value - d.loc) / 2) ** 2 - jnp.log(math.tau * i0e(d.concentration))


def _weibull(d: Any, value: Any) -> Array:
    """This one is here for speed: XLA computes a power one row at a time."""
    z = jnp.log(value / d.scale)
    return (d.concentration - 1) * z - jnp.exp(d.concentration * z) + jnp.log(d.concentration / d.scale)


def _gamma(d: Any, value: Any) -> Array:
    return log_gamma_density(*(jnp.asarray(part, float) for part in (d.concentration, d.rate, value)))


def _log_shares(concentrations: Any, total: Any, shares: Any) -> Array:
    """Independent Gammas. A share of exactly 0 is impossible, and must not pass for the likeliest of all."""
    concentrations, total, shares = (jnp.asarray(part, float) for part in (concentrations, total, shares))
    found = log_gamma_density(concentrations, total, jnp.where(shares == 0, 1.0, shares))
    return jnp.where(shares == 0, jnp.where(concentrations == 1, jnp.log(total), -jnp.inf), found)


def _beta(d: Any, value: Any) -> Array:
    total = d.concentration1 + d.concentration0
    parts = _log_shares(d.concentration1, total, value) + _log_shares(d.concentration0, total, 1 - value)
    return parts - _log_shares(total, total, 1.0)


def _dirichlet(d: Any, value: Any) -> Array:
    total = d.concentration.sum(-1)
    return _log_shares(d.concentration, total[..., None], value).sum(-1) - _log_shares(total, total, 1.0)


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
        dist.Poisson: lambda d, value: log_poisson(value, d.rate),
        dist.BinomialProbs: _binomial,
        dist.BinomialLogits: lambda d, value: at_logits(log_binomial, value, d.total_count - value, d.logits),
        dist.MultinomialProbs: lambda d, value: log_multinomial(value, d.total_count, d.probs),
        dist.MultinomialLogits: lambda d, value: log_multinomial_at_logits(value, d.total_count, d.logits),
        dist.GammaPoisson: lambda d, value: log_negative_binomial(value, d.concentration, 1 / d.rate),
        dist.NegativeBinomialLogits: lambda d, value: at_logits(
            log_negative_binomial, value, d.total_count, d.logits
        ),
        dist.BetaBinomial: _beta_binomial,
        dist.DirichletMultinomial: _dirichlet_multinomial,
        dist.StudentT: _student,
        dist.Weibull: _weibull,
        dist.Gamma: _gamma,
        dist.Beta: _beta,
        dist.Dirichlet: _dirichlet,
        dist.VonMises: _von_mises,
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
