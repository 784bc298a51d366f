"""The log-probability below a point, above it, and between two, at any depth in a tail.

Every censored or truncated likelihood takes its masses from here. NumPyro's own come from ``1 - cdf``.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient
from jax.nn import log_sigmoid, log_softmax, logsumexp

from numpyro_gvi.foundation.normal_tails import log_scaled_cdf, scaled_tail
from numpyro_gvi.tracing.private import without_validation
from numpyro_gvi.tracing.tail_sums import log_gamma_tail, log_tail_integral, log_tail_sum
from numpyro_gvi.tracing.wrappers import (
    CENSORINGS,
    TRUNCATIONS,
    base_of,
    bounds_of,
    innermost,
    is_absent,
    typical_value,
    window_of,
)

#: ``log P(X <= x)`` and ``log P(X > x)``.
Tails = tuple[Array, Array]

_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(4)
_LOG_HALF = math.log(0.5)


def log_tails(law: dist.Distribution, x: Any) -> Tails:
    """Both tails of a scalar law with a ``cdf``, at any ``x``. For a law with flags, those of its base."""
    if isinstance(innermost(law), CENSORINGS):
        return log_tails(base_of(innermost(law)), x)
    low, high = bounds_of(law.support) or (None, None)
    x = jnp.asarray(x, float)
    x = jnp.floor(x) if law.support.is_discrete else x
    low = -jnp.inf if low is None else low - 1 if law.support.is_discrete else low
    is_under, is_over = x <= low, x >= (jnp.inf if high is None else high)
    inside = jnp.where(is_under | is_over, typical_value(law), x)
    below, above = _FORMS.get(type(law).cdf, _from_cdf)(law, inside)
    return (
        jnp.where(is_under, -jnp.inf, jnp.where(is_over, 0.0, below)),
        jnp.where(is_under, 0.0, jnp.where(is_over, -jnp.inf, above)),
    )


def log_mass(law: dist.Distribution, low: Any, high: Any) -> Array:
    """``log P(low < X <= high)``. Either end may be infinite."""
    if is_absent(low) or is_absent(high):
        return log_tails(law, high)[0] if is_absent(low) else log_tails(law, low)[1]
    return log_parts(law, low, high)[1]


def log_parts(law: dist.Distribution, low: Any, high: Any) -> tuple[Array, Array, Array]:
    """The log-probabilities up to ``low``, between the two, and above ``high``."""
    ends = jnp.stack(jnp.broadcast_arrays(low, high, jnp.zeros(law.batch_shape))[:2]).astype(float)
    below, above = log_tails(law, ends)
    # The difference is taken in the smaller tails, which have the digits.
    is_upper = above[0] < below[1]
    whole, rest = jnp.where(is_upper, above[0], below[1]), jnp.where(is_upper, above[1], below[0])
    gap = rest - jnp.where(jnp.isneginf(whole), 0.0, whole)
    if law.support.is_discrete:
        return below[0], whole + log_complement(gap), above[1]
    is_narrow = (gap > -_few_digits(gap)) & (ends[0] < ends[1])
    start, stop = jnp.where(is_narrow, ends, typical_value(law))
    narrow = _log_mean_density(law, start, stop - start) + jnp.log(jnp.where(is_narrow, stop - start, 1.0))
    return below[0], jnp.where(is_narrow, narrow, whole + log_complement(gap)), above[1]


def scaled_normal_mass(law: Any, low: Any, high: Any) -> tuple[Array, Array]:
    """A Normal's `log_mass` plus ``z² / 2`` at the window's point nearest to the mean, and that point.

    Far from the mean that square dwarfs all else, and it cancels in a truncated density.
    """
    low_open, high_open = jnp.isinf(low), jnp.isinf(high)
    nearest = jnp.where(law.loc < low, low, jnp.where(law.loc > high, high, law.loc))
    first, last = jnp.where(low_open, law.loc, low), jnp.where(high_open, law.loc, high)
    # Mirror the window so that most of it is below the mean.
    is_upper = high_open | (~low_open & (first + last > 2 * law.loc))
    z = jnp.where(is_upper, law.loc - first, last - law.loc) / law.scale
    whole = jnp.where(low_open & high_open, 0.0, log_scaled_cdf(z))
    if is_absent(low) or is_absent(high):
        return whole, nearest
    is_open = low_open | high_open
    width = jnp.where(is_open, 1.0, (last - first) / law.scale)
    drop, inner = jnp.where(z < 0, width, width - z), jnp.where(z < 0, z, 0.0)
    gap = log_scaled_cdf(z - width) - whole - drop * (drop / 2 - inner)
    # Simpson's rule, where the two tails would cancel.
    is_narrow = gap > -10 * _few_digits(gap)
    offsets = (jnp.where(is_narrow, z - inner - share * width, 0.0) for share in (0, 0.5, 1))
    heights = [jnp.exp(-offset * (offset / 2 + inner)) for offset in offsets]
    narrow = jnp.log(width * (heights[0] + 4 * heights[1] + heights[2]) / (6 * math.sqrt(2 * math.pi)))
    return jnp.where(is_open, whole, jnp.where(is_narrow, narrow, whole + log_complement(gap))), nearest


def log_complement(log_p: Array) -> Array:
    """``log(1 - p)``, whose slope is finite even where ``p`` is 0 or 1."""
    is_large, is_all = log_p > _LOG_HALF, log_p >= 0
    large = jnp.log(-jnp.expm1(jnp.where(is_large & ~is_all, log_p, -1.0)))
    small = jnp.log1p(-jnp.exp(jnp.where(is_large, -1.0, log_p)))
    return jnp.where(is_all, -jnp.inf, jnp.where(is_large, large, small))


def _few_digits(like: Array) -> float:
    """A difference of numbers near 1 that is below this has lost a third of its digits."""
    return float(jnp.finfo(like.dtype).eps) ** (1 / 3)


def _log_mean_density(law: dist.Distribution, start: Array, width: Array) -> Array:
    roots, weights = (part.reshape(-1, *(1,) * start.ndim) for part in (_ROOTS, _WEIGHTS))
    log_density = without_validation(law).log_prob(start + width * (roots + 1) / 2)
    return logsumexp(log_density + np.log(weights / 2), 0)


def _from_smaller(smaller: Array, is_upper: Array) -> Tails:
    larger = jnp.log1p(-jnp.exp(smaller))
    return jnp.where(is_upper, larger, smaller), jnp.where(is_upper, smaller, larger)


def _in_proportion(below: Array, above: Array) -> Tails:
    return jnp.log(below / (below + above)), jnp.log(above / (below + above))


def _from_cdf(law: Any, x: Array, stand_in: Any = None) -> Tails:
    """Any law: its ``cdf`` in the bulk, and a sum over its density in a tail."""
    law, cdf = without_validation(law), stop_gradient(law.cdf(x))
    is_upper = cdf > 0.5
    mass = jnp.where(is_upper, 1 - cdf, cdf)
    if law.support.is_discrete:
        summed = log_tail_sum(law, x, is_upper)
    else:
        low, high = bounds_of(law.support) or (None, None)
        end = jnp.where(is_upper, jnp.inf if high is None else high, -jnp.inf if low is None else low)
        summed = log_tail_integral(law.log_prob, x, end, typical_value(law))
    # The nodes may miss a second mode in the tail, which the cdf then shows.
    agrees = jnp.abs(jnp.exp(stop_gradient(summed)) / mass - 1) < 0.02
    is_far = (mass < 50 * jnp.finfo(x.dtype).eps) | ((mass < _few_digits(x)) & agrees)
    # Far out, the slope of the cdf can be 0 * inf.
    cdf = law.cdf(jnp.where(is_far, typical_value(law) if stand_in is None else stand_in, x))
    mass = jnp.where(is_far, 1.0, jnp.where(is_upper, 1 - cdf, cdf))
    return _from_smaller(jnp.where(is_far, summed, jnp.log(mass)), is_upper)


def _from_hazard(log_hazard: Array) -> Tails:
    """From the log of the cumulative hazard. One that nearly overflows is infinite, with no slope."""
    is_vast = log_hazard > 0.75 * math.log(jnp.finfo(log_hazard.dtype).max)
    hazard = jnp.exp(jnp.where(is_vast, 0.0, log_hazard))
    above = jnp.where(is_vast, -jnp.inf, -hazard)
    # Second derivatives square the inverse of a small hazard.
    is_slight = hazard < math.sqrt(jnp.finfo(hazard.dtype).eps)
    below = log_complement(jnp.where(is_slight, -1.0, above))
    return jnp.where(is_slight, log_hazard - hazard / 2, below), above


def _gompertz(d: Any, x: Array) -> Tails:
    return _from_hazard(jnp.log(d.concentration) + d.rate * x + log_complement(-d.rate * x))


def _gamma(d: Any, x: Array) -> Tails:
    tail, is_upper = log_gamma_tail(jnp.asarray(d.concentration, float), d.rate * x)
    rest = log_complement(tail)
    return jnp.where(is_upper, rest, tail), jnp.where(is_upper, tail, rest)


def _symmetric(log_beyond: Callable[[Array], Array]) -> Callable[[Any, Array], Tails]:
    """From the mass beyond a standardised distance."""

    def tails(d: Any, x: Array) -> Tails:
        z = (x - d.loc) / d.scale
        return _from_smaller(log_beyond(jnp.where(z > 0, z, -z)), z > 0)

    return tails


def _student(d: Any, x: Array) -> Tails:
    """NumPyro's cdf has a slope of NaN at the centre, where one node of Gauss's rule is exact enough."""
    is_central = jnp.abs(x - d.loc) < _few_digits(x) ** 0.5 * d.scale
    step, aside = jnp.where(is_central, x - d.loc, 0.0), d.loc + d.scale
    shift = step * jnp.exp(d.log_prob(d.loc + step / math.sqrt(3)))
    below, above = _from_cdf(d, jnp.where(is_central, aside, x), aside)
    return jnp.where(is_central, jnp.log(0.5 + shift), below), jnp.where(
        is_central, jnp.log(0.5 - shift), above
    )


def _negative_binomial(d: Any, count: Array) -> Tails:
    return log_tails(dist.Beta(count + 1, d.concentration), 1 / (1 + d.rate))[::-1]


def _transformed(d: Any, x: Array) -> Tails:
    sign = 1
    for transform in reversed(d.transforms):
        sign, x = sign * transform.sign, transform.inv(x)
    below, above = log_tails(d.base_dist, x)
    return jnp.where(sign < 0, above, below), jnp.where(sign < 0, below, above)


def _mixture(d: Any, x: Array) -> Tails:
    if isinstance(d, dist.MixtureSameFamily):
        each = jnp.stack(log_tails(d.component_distribution, x[..., None]))
    else:
        each = jnp.stack([jnp.stack(log_tails(part, x)) for part in d.component_distributions], -1)
    below, above = logsumexp(each + log_softmax(d.mixing_distribution.logits), -1)
    return below, above


def _truncated(d: Any, x: Array) -> Tails:
    base, (low, high) = base_of(d), window_of(d)
    whole = log_mass(base, low, high)
    return log_mass(base, low, x) - whole, log_mass(base, x, high) - whole


# By the cdf, so that a subclass keeps its parent's form unless it has a cdf of its own.
_FORMS: dict[Any, Callable[[Any, Array], Tails]] = {
    family.cdf: form
    for family, form in {
        dist.Normal: _symmetric(lambda z: jnp.log(scaled_tail(z)) - z**2 / 2),
        dist.Cauchy: _symmetric(lambda z: jnp.log(jnp.arctan2(1.0, z) / math.pi)),
        dist.Laplace: _symmetric(lambda z: _LOG_HALF - z),
        dist.Logistic: _symmetric(lambda z: log_sigmoid(-z)),
        dist.StudentT: _student,
        dist.HalfCauchy: lambda d, x: _in_proportion(jnp.arctan2(x, d.scale), jnp.arctan2(d.scale, x)),
        dist.Uniform: lambda d, x: _in_proportion(x - d.low, d.high - x),
        dist.Exponential: lambda d, x: _from_hazard(jnp.log(d.rate) + jnp.log(x)),
        dist.Weibull: lambda d, x: _from_hazard(d.concentration * (jnp.log(x) - jnp.log(d.scale))),
        dist.Gumbel: lambda d, x: _from_hazard((d.loc - x) / d.scale)[::-1],
        dist.Gompertz: _gompertz,
        dist.Gamma: _gamma,
        dist.Poisson: lambda d, count: log_tails(dist.Gamma(count + 1), d.rate)[::-1],
        dist.GammaPoisson: _negative_binomial,
        dist.TransformedDistribution: _transformed,
        dist.MixtureSameFamily: _mixture,
        **dict.fromkeys(TRUNCATIONS, _truncated),
    }.items()
}
