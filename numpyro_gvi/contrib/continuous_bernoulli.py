"""The continuous Bernoulli distribution, which NumPyro lacks."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from numpyro_gvi.foundation.numerics import expm1
from numpyro_gvi.losses.integrals import register_power_integral

# Below this logit the closed forms cancel in float32, and series are right to 1e-11.
_SMALL_LOGIT = 0.25


class ContinuousBernoulli(dist.Distribution):
    """The density ``η exp(ηx) / (exp(η) - 1)`` on [0, 1], for the logit η. At 0 it is uniform.

    Its log is the Bernoulli's cross-entropy with the normaliser that this lacks on grey pixels.

    Parameters
    ----------
    logits
        η, for each element.

    References
    ----------
    Loaiza-Ganem and Cunningham (2019), The continuous Bernoulli: fixing a pervasive error in variational
    autoencoders.

    Examples
    --------
    >>> round(float(ContinuousBernoulli(logits=2.0).mean), 4)
    0.6565
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real}
    reparametrized_params: ClassVar[list[str]] = ["logits"]
    support = constraints.unit_interval

    def __init__(self, *, logits: Any, validate_args: bool | None = None) -> None:
        self.logits = jnp.asarray(logits, jnp.result_type(logits, float))
        super().__init__(self.logits.shape, validate_args=validate_args)

    def _by_size(self) -> tuple[Array, Array, Array]:
        """Where the logit is small; the logit, safe for a series; and its size, safe for a closed form."""
        small = jnp.abs(self.logits) < _SMALL_LOGIT
        return small, jnp.where(small, self.logits, 0.0), jnp.where(small, 1.0, jnp.abs(self.logits))

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        small, near, far = self._by_size()
        series = near * (value - 0.5) - near**2 / 24 + near**4 / 2880 - near**6 / 181_440
        from_mode = jnp.where(self.logits > 0, 1 - value, value)
        return jnp.where(small, series, jnp.log(far / -expm1(-far)) - far * from_mode)

    @property
    def mean(self) -> Array:
        small, near, far = self._by_size()
        series = 0.5 + near / 12 - near**3 / 720 + near**5 / 30_240 - near**7 / 1_209_600
        from_mode = 1 / far + jnp.exp(-far) / expm1(-far)
        return jnp.where(small, series, jnp.where(self.logits > 0, 1 - from_mode, from_mode))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        u = jax.random.uniform(
            key, (*sample_shape, *self.batch_shape), self.logits.dtype, jnp.finfo(self.logits.dtype).eps
        )
        tiny = jnp.abs(self.logits) < 2e-3
        near, far = jnp.where(tiny, self.logits, 0.0), jnp.where(tiny, 1.0, jnp.abs(self.logits))
        series = u + near * u * (1 - u) * (0.5 + near * (1 - 2 * u) / 6)
        from_mode = -jnp.log1p(jnp.where(self.logits > 0, 1 - u, u) * expm1(-far)) / far
        return jnp.clip(jnp.where(tiny, series, jnp.where(self.logits > 0, 1 - from_mode, from_mode)), 0, 1)


@register_power_integral(ContinuousBernoulli)
def _log_power_integral(d: ContinuousBernoulli, power: Any) -> Array:
    """A power of the density is another of the family. With a formula, 0 and 1 stay ordinary values."""
    mode = jnp.where(d.logits > 0, 1.0, 0.0)
    return (1 + power) * d.log_prob(mode) - ContinuousBernoulli(logits=(1 + power) * d.logits).log_prob(mode)
