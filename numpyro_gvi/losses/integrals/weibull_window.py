"""A Weibull's power integral up to a limit: an incomplete gamma function that is quick to compile."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import gammaln

# On each side of this point, so many terms are good to a part in ten million for a shape up to 4.
_SWITCH, _SERIES_TERMS, _FRACTION_TERMS = 5.0, 24, 7
# Beyond these, in logs, the cumulative hazard is as good as 0 or infinite.
_LEAST, _MOST = -80.0, 40.0
# By the size of a float: the relative step at which a central difference in the shape is most exact.
_STEP = {4: 1e-2, 8: 1e-5}


def as_weibull(base: dist.Distribution) -> tuple[Any, Any] | None:
    """The scale and the concentration, if the distribution is a Weibull."""
    if type(base) is dist.Exponential:
        return 1 / base.rate, 1.0
    return (base.scale, base.concentration) if type(base) is dist.Weibull else None


def _log_hazard(scale: Any, concentration: Any, limit: Array) -> Array:
    """The log of the cumulative hazard."""
    is_inside = (limit > 0) & jnp.isfinite(limit)
    own = concentration * jnp.log(jnp.where(is_inside, limit, 1.0) / scale)
    return jnp.where(is_inside, jnp.clip(own, _LEAST, _MOST), jnp.where(limit > 0, _MOST, _LEAST))


@jax.jit
def _by_terms(shape: Any, log_x: Array) -> Array:
    x = jnp.exp(log_x)
    is_near = x < _SWITCH
    near, far = jnp.where(is_near, x, 0.0), jnp.where(is_near, _SWITCH, jnp.minimum(x, 200.0))
    series, fraction = jnp.ones_like(near), far + 2 * _FRACTION_TERMS + 1 - shape
    for n in range(_SERIES_TERMS, 0, -1):
        series = 1 + series * near * (1 / (shape + n))
    for n in range(_FRACTION_TERMS, 0, -1):
        fraction = far + 2 * n - 1 - shape - n * (n - shape) / fraction
    upper = jnp.exp(shape * jnp.log(far) - far - gammaln(shape)) / fraction
    from_zero = shape * log_x - near + jnp.log(series / shape)
    return jnp.where(is_near, from_zero, gammaln(shape) + jnp.log1p(-upper))


@jax.custom_jvp
def log_lower_gamma(shape: Any, log_x: Array) -> Array:
    """``log ∫ t^(shape - 1) exp(-t)`` from 0 to ``x``."""
    return _by_terms(shape, log_x)


@partial(log_lower_gamma.defjvp, symbolic_zeros=True)
def _log_lower_gamma_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """Through the terms, derivatives would take many times as long to compile."""
    (shape, log_x), value = primals, log_lower_gamma(*primals)
    tangent = jnp.zeros_like(value)
    if not isinstance(tangents[0], SymbolicZero):
        above, below = (
            log_lower_gamma(shape * (1 + way * _STEP[value.dtype.itemsize]), log_x) for way in (1, -1)
        )
        tangent += tangents[0] * (above - below) / (2 * shape * _STEP[value.dtype.itemsize])
    if not isinstance(tangents[1], SymbolicZero):
        tangent += tangents[1] * jnp.exp(shape * log_x - jnp.exp(log_x) - value)
    return value, tangent


def log_window_integral(
    scale: Any, concentration: Any, low: Any, high: Any, power: Any, in_logs: bool
) -> Array:
    """``log ∫ p^(1+power)`` between the limits, for the time or for its log. None is no limit."""
    shape = 1 + power if in_logs else 1 + power - power / concentration
    converges = shape > 0
    shape = jnp.where(converges, shape, 1.0)

    def up_to(limit: Any) -> Array:
        return log_lower_gamma(
            shape, jnp.log1p(power) + _log_hazard(scale, concentration, jnp.asarray(limit, float))
        )

    part = gammaln(shape) if high is None else up_to(high)
    if low is not None:
        part += jnp.log(-jnp.expm1(jnp.minimum(up_to(low) - part, -1e-7)))
    height = jnp.log(concentration if in_logs else concentration / scale)
    return jnp.where(converges, part + power * height - shape * jnp.log1p(power), jnp.inf)
