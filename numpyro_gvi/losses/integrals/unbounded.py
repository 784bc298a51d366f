"""A bounded variable's density and power integral on its unbounded scale: its log, or its logit.

There a density has no pole at an end, and no unit. With ``s = dy / du`` it is ``p s``, and the integral is
``∫ p^(1+b) s^b dy``.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import betaln
from numpyro.distributions import constraints, transforms
from numpyro.distributions.util import sum_rightmost

from numpyro_gvi.losses.integrals.dispatch import route_of
from numpyro_gvi.losses.integrals.forward import by_slopes
from numpyro_gvi.losses.integrals.general import integrand_of
from numpyro_gvi.losses.integrals.quadrature import Integrand, log_checked_integral, log_integral_and_mass
from numpyro_gvi.losses.integrals.route import CLOSED_FORM, QUADRATURE, STABLE_SUM, Route, rule
from numpyro_gvi.losses.integrals.sampling import sampled_route
from numpyro_gvi.losses.integrals.scalar_forms import soft_laplace, standard_normal
from numpyro_gvi.losses.integrals.special import leading, log_gamma_tilt
from numpyro_gvi.losses.integrals.truncated import log_window_integral_and_mass
from numpyro_gvi.losses.integrals.weibull_window import as_weibull, log_window_integral
from numpyro_gvi.tracing.tail_masses import log_mass
from numpyro_gvi.tracing.wrappers import TRUNCATIONS, innermost, is_absent, window_of

#: The points from which a scale measures. One that is infinite is none.
Ends = tuple[Any, Any]

HALF_LINE = 0.0, math.inf
_ENDS = {
    id(constraints.positive): HALF_LINE,
    id(constraints.nonnegative): HALF_LINE,
    id(constraints.simplex): HALF_LINE,
    id(constraints.unit_interval): (0.0, 1.0),
}
# Gauss's nodes, crowded towards both ends, reach to where a Normal's log-density has fallen so far.
_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(24)
_SHARES, _STEPS = (1 + np.sin(np.pi / 2 * _ROOTS)) / 2, np.pi / 4 * np.cos(np.pi / 2 * _ROOTS) * _WEIGHTS
_DEPTH = 13.0


def fixed_ends(law: dist.Distribution) -> Ends | None:
    """The ends of a support that no latent can move, as a scale that moved would bias the loss."""
    law = innermost(law)
    if isinstance(law, TRUNCATIONS):
        return fixed_ends(law.base_dist)
    if (affine := _affine(law)) and (ends := fixed_ends(law.base_dist)):
        numbers = (affine.loc,) if is_absent(ends[1]) else (affine.loc, affine.scale)
        if any(isinstance(number, jax.Array) for number in numbers):
            return None
        if is_absent(ends[1]):
            return (affine.loc, math.inf) if ends is HALF_LINE else None
        return affine.loc + affine.scale * ends[0], affine.loc + affine.scale * ends[1]
    support = law.support
    while isinstance(support, constraints.independent) and support is not constraints.simplex:
        support = support.base_constraint
    return _ENDS.get(id(support))


def _affine(law: Any) -> Any:
    steps = law.transforms if type(law) is dist.TransformedDistribution else []
    return steps[0] if [*map(type, steps)] == [transforms.AffineTransform] else None


def log_step(value: Any, ends: Ends) -> Array:
    """``log dy / du`` for each element."""
    return _log_step(value - ends[0], ends[1] - value, ends)


def _log_step(above: Any, below: Any, ends: Ends) -> Array:
    """From the distances to the ends, which may be more exact than the value."""
    tiny, total = jnp.finfo(jnp.result_type(float)).tiny, jnp.zeros(())
    for sign, length, absent in (
        (1, above, is_absent(ends[0])),
        (1, below, is_absent(ends[1])),
        (-1, ends[1] - ends[0], any(map(is_absent, ends))),
    ):
        if not absent:
            total += sign * jnp.log(jnp.where(jnp.isinf(length), 1.0, jnp.maximum(jnp.abs(length), tiny)))
    return total


class Unbounded(dist.Distribution):
    """The same law, with the density that it has on the scale of these ends."""

    pytree_data_fields = ("base_dist", "ends")

    def __init__(self, base_dist: dist.Distribution, ends: Ends) -> None:
        self.base_dist, self.ends = base_dist, ends
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.base_dist.sample(key, sample_shape)

    def _inside(self, value: Any) -> Array:
        """A value on an end was rounded to it, from as near as floats can tell."""
        info, value = jnp.finfo(jnp.result_type(float)), jnp.asarray(value, float)
        for end, other in (self.ends, self.ends[::-1]):
            if not is_absent(end):
                gap = np.sign(other - end) * np.maximum(2 * info.tiny, info.eps * np.abs(end))
                value = jnp.where(value == end, end + gap, value)
        return value

    def log_step(self, value: Any) -> Array:
        """What the change of variable adds to the log-density."""
        return sum_rightmost(log_step(self._inside(value), self.ends), self.event_dim)

    def log_prob(self, value: Any) -> Array:
        return self.base_dist.log_prob(self._inside(value)) + self.log_step(value)


def _gamma(shape: Any, b: Any) -> Array:
    return log_gamma_tilt(shape, 0.0, b)


def _beta(d: Any, b: Any) -> Array:
    ones, zeros = d.concentration1, d.concentration0
    return _gamma(ones, b) + _gamma(zeros, b) - _gamma(ones + zeros, b)


def _dagum(d: Any, b: Any) -> Array:
    area = betaln((1 + b) * d.concentration, 1 + b)
    return area + b * jnp.log(d.sharpness) + (1 + b) * jnp.log(d.concentration)


_FORMS: dict[Any, Callable[[Any, Any], Array]] = {
    dist.Gamma: lambda d, b: _gamma(d.concentration, b),
    dist.InverseGamma: lambda d, b: _gamma(d.concentration, b),
    dist.Exponential: lambda _, b: _gamma(1.0, b),
    dist.Weibull: lambda d, b: _gamma(1.0, b) + b * jnp.log(d.concentration),
    dist.HalfNormal: lambda _, b: _gamma(0.5, b) + b * math.log(2),
    dist.HalfCauchy: lambda _, b: soft_laplace(dist.SoftLaplace(0.0, 1.0), b),
    dist.Dagum: _dagum,
    dist.Beta: _beta,
    dist.Dirichlet: lambda d, b: _gamma(d.concentration, b).sum(-1) - _gamma(d.concentration.sum(-1), b),
}


@rule(Unbounded)
def _whole(d: Unbounded) -> Route:
    law: Any = d.base_dist
    if d.ends is fixed_ends(law):
        kin = [own for own in _FORMS if isinstance(law, own) and type(law).log_prob is own.log_prob]
        if kin:
            return Route(CLOSED_FORM, lambda power, _: _FORMS[kin[0]](law, power))
        if type(law).log_prob is dist.TransformedDistribution.log_prob:
            *others, last = law.transforms
            if type(last) in (transforms.ExpTransform, transforms.SigmoidTransform):
                return route_of(
                    dist.TransformedDistribution(law.base_dist, others) if others else law.base_dist
                )
    if _affine(law) and fixed_ends(law) and (base := innermost(law.base_dist)).event_shape == law.event_shape:
        return route_of(Unbounded(base, fixed_ends(base) or HALF_LINE))
    if law.event_shape:
        return sampled_route(law, lambda x: -d.log_step(x))
    parts: Any = innermost(law.component_distribution) if type(law) is dist.MixtureSameFamily else None
    if type(parts) is dist.LogNormal and d.ends is fixed_ends(law):
        of_logs = dist.Normal(parts.loc, parts.scale).expand(law.component_distribution.batch_shape)
        return route_of(dist.MixtureSameFamily(law.mixing_distribution, of_logs))
    if type(law) is dist.Normal:
        return Route(QUADRATURE, lambda power, _: _normal_on_both_sides(law, d.ends[0], power))
    if _is_normal_above_zero(law):

        def log_integral(power: Any, _: Array) -> Array:
            raised = _normal_between(law.base_dist, HALF_LINE, power)
            return raised - (1 + power) * log_mass(law.base_dist, *HALF_LINE)

        return Route(QUADRATURE, log_integral)
    return Route(
        QUADRATURE, lambda power, _: log_checked_integral(_integrand(law, d.ends, d.batch_shape), power)
    )


def _is_normal_above_zero(law: Any) -> bool:
    is_cut = type(law) is dist.LeftTruncatedDistribution and type(law.base_dist) is dist.Normal
    return is_cut and not isinstance(law.low, jax.Array) and not np.any(window_of(law)[0])


def _normal_on_both_sides(law: Any, point: Any, power: Any) -> Array:
    return jnp.logaddexp(
        *(_normal_between(law, ends, power) for ends in ((-math.inf, point), (point, math.inf)))
    )


def window_route(base: Any, ends: Ends, window: Ends, batch: tuple[int, ...]) -> Route:
    """The part of the integral that lies in a window. A Normal's ends are those of its window."""
    low, high = (None if is_absent(end) else jnp.asarray(end, float) for end in window)
    if weibull := as_weibull(base):
        return Route(
            STABLE_SUM, lambda power, _: log_window_integral(*weibull, low, high, power, in_logs=True)
        )
    if type(base) is dist.LogNormal:
        logs = (
            -math.inf if low is None else jnp.log(jnp.maximum(low, 0.0)),
            math.inf if high is None else jnp.log(high),
        )
        return Route(
            CLOSED_FORM, lambda power, _: log_window_integral_and_mass(base.base_dist, *logs, batch, power)[0]
        )
    if type(base) is dist.Normal:
        return Route(QUADRATURE, lambda power, _: _normal_between(base, window, power))

    def log_integral(power: Any, _: Array) -> Array:
        limits = jnp.asarray(window[0], float), jnp.asarray(window[1], float)
        return log_integral_and_mass(_integrand(base, ends, batch)._replace(window=limits), power)[0]

    return Route(QUADRATURE, log_integral)


def _integrand(law: Any, ends: Ends, batch: tuple[int, ...]) -> Integrand:
    return integrand_of(law, batch)._replace(log_jacobian=lambda x: -log_step(x, ends))


def _normal_between(law: Any, ends: Ends, power: Any) -> Array:
    """In units of the Normal whose density is in proportion to ``p^(1+power)``."""
    unit, is_open = law.scale / jnp.sqrt(1 + power), [jnp.isinf(end) for end in ends]
    low, high = (
        jnp.where(own, end, (jnp.where(own, 0.0, end) - law.loc) / unit)
        for end, own in zip(ends, is_open, strict=True)
    )
    sides = not is_absent(ends[0]), not is_absent(ends[1])
    summed = _BY_SIDES[sides](jnp.asarray(power, float), low, high)
    # With no end, the scale is the data's own.
    lengths = jnp.where(is_open[0] & is_open[1], law.scale, jnp.sqrt(1 + power))
    return summed + standard_normal(power) - power * jnp.log(lengths)


def _standard_between(sides: tuple[bool, bool], power: Array, low: Array, high: Array) -> Array:
    """``log ∫ φ s^power``, by steps from the window's point nearest to 0, so that it holds at any depth."""
    nearest = jnp.where(low > 0, low, jnp.where(high < 0, high, 0.0))
    reach = jax.lax.stop_gradient(2 * _DEPTH / (jnp.hypot(nearest, math.sqrt(2 * _DEPTH)) + jnp.abs(nearest)))
    first, last = jnp.maximum(low - nearest, -reach), jnp.minimum(high - nearest, reach)
    shares, width = leading(_SHARES, first.ndim), last - first
    steps = first + width * shares
    above, below = (nearest - low + first) + width * shares, (high - nearest - last) + width * (1 - shares)
    ends = low if sides[0] else -math.inf, high if sides[1] else math.inf
    terms = jnp.exp(power * _log_step(above, below, ends) - steps * (steps / 2 + nearest))
    area = width * jnp.sum(leading(_STEPS, first.ndim) * terms, 0)
    return jnp.log(area / math.sqrt(math.tau)) - nearest**2 / 2


_BY_SIDES = {
    (low, high): by_slopes(partial(_standard_between, (low, high)))
    for low in (False, True)
    for high in (False, True)
}
