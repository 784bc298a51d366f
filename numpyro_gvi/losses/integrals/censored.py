"""A censored likelihood that knows its limits, as the power integral must."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.losses.integrals.route import STABLE_SUM, Route, rule
from numpyro_gvi.losses.integrals.truncated import log_window_integral_and_mass, window_route_name
from numpyro_gvi.losses.integrals.weibull_window import as_weibull, log_window_integral
from numpyro_gvi.tracing.precise import precise
from numpyro_gvi.tracing.private import after_a_scan, with_true_batch
from numpyro_gvi.tracing.tail_masses import log_tails
from numpyro_gvi.tracing.wrappers import bounds_of, element_mask, innermost, is_absent, typical_value


class Censored(dist.Distribution):
    """The law of ``clip(x, low, high)``: the base's density between the limits, and a mass on each.

    Use it where the limit at which each row would have been censored is known, as for a detection limit.
    Where only a flag is known, as in survival data, use NumPyro's ``RightCensoredDistribution``.

    Parameters
    ----------
    base_dist
        A continuous scalar distribution with a ``cdf``. If it is masked, so is the result.
    low, high
        The limits, for all rows or for each, inside the base's support. Infinite means no limit.
        An observation at or beyond a limit counts as censored there.

    Examples
    --------
    >>> tobit = Censored(dist.Normal(0.0, 1.0), low=0.0)
    >>> round(float(jnp.exp(tobit.log_prob(0.0))), 4)
    0.5
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields: tuple[str, ...] = ("base_dist", "low", "high")

    def __new__(cls, base_dist: Any = None, *args: Any, **kwargs: Any) -> Any:
        # A mask is seen only on the outside of a likelihood, so the base's moves there.
        if (mask := element_mask(base_dist)) is True or base_dist.event_shape:
            return super().__new__(cls)
        return cls(innermost(base_dist).expand(base_dist.batch_shape), *args, **kwargs).mask(mask)

    def __init__(self, base_dist: dist.Distribution, low: Any = -np.inf, high: Any = np.inf) -> None:
        family = type(innermost(base_dist))
        is_scalar = not base_dist.event_shape and bounds_of(base_dist.support) is not None
        if not is_scalar or base_dist.support.is_discrete or family.cdf is dist.Distribution.cdf:
            raise GVIError(
                f"Censored needs a continuous scalar distribution with a cdf, which this {family.__name__} "
                "is not. Apply to_event to the Censored distribution, not to its base."
            )
        if not is_traced((low, high)) and not np.all(np.less(low, high)):
            raise GVIError("Censored needs low < high in every row. Use an infinite limit for none.")
        self.base_dist, self.low, self.high = innermost(base_dist), low, high
        super().__init__(jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(low), jnp.shape(high)))

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.clip(
            self.base_dist.expand(self.batch_shape).sample(key, sample_shape), self.low, self.high
        )

    def log_prob(self, value: Any) -> Array:
        at_low, at_high = self.log_masses()
        below, above = jnp.less_equal(value, self.low), jnp.greater_equal(value, self.high)
        between = precise(self.base_dist).log_prob(
            jnp.where(below | above, typical_value(self.base_dist), value)
        )
        log_density = jnp.where(below, at_low, jnp.where(above, at_high, between))
        return jnp.broadcast_to(log_density, jnp.broadcast_shapes(log_density.shape, self.batch_shape))

    def log_masses(self) -> tuple[Array, Array]:
        """The log-probabilities of being censored at ``low`` and at ``high``."""
        base, (low, high), nothing = precise(self.base_dist), self._limits(), jnp.asarray(-jnp.inf)
        return (
            nothing if low is None else log_tails(base, low)[0],
            nothing if high is None else log_tails(base, high)[1],
        )

    def _inner_route(self) -> Route:
        """To the power integral of the density between the limits."""
        base, high = self.base_dist, self._limits()[1]
        # Above a limit the integral may converge where that from 0 does not.
        if is_absent(self.low) and (weibull := as_weibull(base)):
            return Route(
                STABLE_SUM, lambda power, _: log_window_integral(*weibull, None, high, power, in_logs=False)
            )
        window = self.low, self.high, self.batch_shape
        return Route(
            window_route_name(base), lambda power, _: log_window_integral_and_mass(base, *window, power)[0]
        )

    def _limits(self) -> list[Any]:
        return [None if is_absent(limit) else limit for limit in (self.low, self.high)]


@after_a_scan(Censored)
def _stacked(d: Censored) -> Censored:
    """The steps' axes come first in every array, so those of a lower rank get axes after them."""
    steps = len(with_true_batch(d.base_dist).batch_shape) - len(d.base_dist.batch_shape)

    def padded(array: Any, rank: int) -> Array:
        return jnp.expand_dims(array, range(steps, steps + len(d.batch_shape) - rank))

    base = jax.tree.map(partial(padded, rank=len(d.base_dist.batch_shape)), d.base_dist)
    return Censored(with_true_batch(base), *(padded(end, jnp.ndim(end) - steps) for end in (d.low, d.high)))


@rule(Censored)
def censored_route(d: Censored) -> Route:
    inner = d._inner_route()

    def log_integral(power: Any, rng_key: Array) -> Array:
        between = inner.log_integral(power, rng_key)
        parts = jnp.stack(jnp.broadcast_arrays(between, *d.log_masses()))
        finite = jnp.where(jnp.isinf(parts), 0.0, parts)
        total = logsumexp(finite.at[1:].multiply(1 + power), 0, ~jnp.isneginf(parts))
        return jnp.where(jnp.isposinf(between), jnp.inf, total)

    return Route(inner.name, log_integral)
