"""The Poisson sum, at the price of a polynomial for each row.

``I = exp(-c m) Σ m^(c k) / k!^c`` is a Conway-Maxwell-Poisson normaliser. Its coefficients depend
on the power alone, so small rates use Horner's rule, and large ones the asymptotic series.
"""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.losses.integrals.polynomial import polynomial
from numpyro_gvi.losses.integrals.route import STABLE_SUM, Route, rule
from numpyro_gvi.losses.integrals.special import LOG_2PI

# At this rate both the 32 terms and the asymptotic series are good to a few parts in a million.
SWITCH = 10.0
_LOG_TERMS = np.array([k * math.log(SWITCH) - math.lgamma(k + 1) for k in range(32)])
# Centres the coefficients in float32's range, where they stay up to a power of 19.
_OFFSET = 3.7


@rule(dist.Poisson)
def _poisson(d: Any) -> Route:
    return Route(
        STABLE_SUM,
        lambda power, _: log_poisson_sum(d.rate, power, 0),
        log_nonzero_part=lambda power: log_poisson_sum(d.rate, power, 1),
    )


def log_poisson_sum(rate: Any, power: Any, first: int) -> Array:
    """The sum from the count ``first``, which is 0 or 1."""
    c = 1.0 + power
    rate = jnp.asarray(rate, float)
    rate = jnp.where(rate == 0, jnp.finfo(rate.dtype).tiny, rate)
    is_small = rate < SWITCH
    log_ratio = jnp.log(rate) - math.log(SWITCH)
    log_x = c * jnp.where(is_small, log_ratio, 0.0)
    series = polynomial(jnp.exp(c * (_LOG_TERMS[first:] - _OFFSET)), jnp.exp(log_x))
    log_value = jnp.log(jnp.where(is_small, series, _over_the_normal(jnp.where(is_small, SWITCH, rate), c)))
    normal = -(power * (LOG_2PI + math.log(SWITCH) + log_ratio) + jnp.log1p(power)) / 2
    return log_value + jnp.where(is_small, first * log_x + c * (_OFFSET - rate), normal)


def series_coefficients(c: Any) -> tuple[Any, ...]:
    """Of the ratio to the Normal's integral, in powers of ``1 / (c rate)``.

    See Gaunt, Iyengar, Olde Daalhuis and Simsek (2019).
    """
    s = c * c
    third = (11237 + s * (5 * s - 298)) / 414720
    fourth = (2482411 + s * (s * (5 * s - 1887) - 241041)) / 39813120
    return 1.0, *((s - 1) * own for own in (1 / 24, (s + 23) / 1152, third, fourth))


def _over_the_normal(rate: Array, c: Any) -> Array:
    inverse = 1 / (c * rate)
    return reduce(lambda higher, own: own + inverse * higher, series_coefficients(c)[::-1])
