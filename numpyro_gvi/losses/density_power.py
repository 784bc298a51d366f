"""The β- and γ-losses: robust losses built on a power of the density."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.numerics import box_cox, log_mean_exp, moving_like, stored
from numpyro_gvi.foundation.pytree import number
from numpyro_gvi.losses.integrals import log_power_integral, power_integral_route
from numpyro_gvi.losses.integrals.sampling import DRAWS, SAMPLING
from numpyro_gvi.losses.loss import Loss, RowLosses, only_fit_chooses
from numpyro_gvi.losses.survival import hurdle_parts, is_flagged, with_limits
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.wrappers import LABELS, bounds_of, innermost

# A row whose weight is below exp(-80) adds nothing in float32, but its gradient can be 0 * inf.
_LOG_NEGLIGIBLE = -80.0
# A lone vector longer than this is taken for a whole data set, as in a Gaussian process.
WIDEST_LONE_EVENT = 10
# No row of a true model has a log-density this far below its typical one.
_INEXPLICABLE = 18.0
# In logs: enough for scales a million times apart, at any usual power.
_MOST_RAISED = 14.0


class DensityPowerLoss(Loss):
    """What the β- and γ-losses share.

    The unit is divided out inside the exponentials, so data of any magnitude keeps its precision.
    The additive constant is the one that makes the value tend to ``-log p`` as the power goes to 0.
    """

    redescends = True
    has_unit = True
    #: What an unbiased estimate of the integral makes of the loss.
    _when_sampled: ClassVar[str]

    #: The attribute that holds the power.
    power_name: ClassVar[str]

    @property
    def power(self) -> Any:
        """β or γ."""
        if self.chooses_power:
            raise only_fit_chooses(f'The {self.power_name}="auto" of {type(self).__name__}')
        return getattr(self, self.power_name)

    @property
    def chooses_power(self) -> bool:
        return isinstance(getattr(self, self.power_name), str)

    def with_power(self, power: Any) -> Self:
        return self.replace(**{self.power_name: power})

    @abstractmethod
    def _log_row_unit(self, log_integral: Array) -> Array:
        """The log of each row's natural unit."""

    @abstractmethod
    def _combine(self, log_density: Array, log_integral: Array, log_unit: Any) -> Array:
        """The loss in the given unit, from a log-density that is already in that unit."""

    def estimator(self, observation: Observation) -> str:
        if not is_flagged(observation):  # A refusal names the user's class.
            power_integral_route(observation.distribution, observation.name)
        route = power_integral_route(self._limited(observation)[0].distribution, observation.name)
        _refuse_a_lone_row(observation, type(self).__name__)
        route += ", with censoring times from Kaplan-Meier" * is_flagged(observation)
        return f"power integral: {route}" + (f", {self._when_sampled}" if route == SAMPLING else "")

    def _limited(self, observation: Observation) -> tuple[Observation, Any]:
        return with_limits(observation, free_of_units=self.weighting != "fixed")

    def pointwise(self, observation: Observation, rng_key: Array) -> Array:
        return self._unweighted(observation, rng_key, 0.0).values

    def evaluate(self, observation: Observation, rng_key: Array, log_unit: Any = 0.0) -> RowLosses:
        rows = self._unweighted(observation, rng_key, log_unit)
        return rows._replace(values=self.row_weights(observation) * rows.values)

    def depths(self, observation: Observation, rows: RowLosses, log_unit: Any) -> Array:
        """About how far each row's bounded loss is below its level under a very wide likelihood."""
        height = (jnp.exp(rows.log_relative_weights) - rows.plain_share) * jnp.exp(rows.log_unit - log_unit)
        return self.row_weights(observation) * height / (self.power * (1 + self.power))

    def _unweighted(self, observation: Observation, rng_key: Array, log_unit: Any) -> RowLosses:
        scored, log_step = self._limited(observation)
        if parts := hurdle_parts(scored):
            rows = self._of_a_hurdle(*parts, rng_key, log_unit)
        else:
            rows = self._of_rows(scored, rng_key, log_unit)
        values = rows.values + log_step
        if self.weighting != "fixed":
            # The loss jumps as an edge passes a row, and no gradient shows that. So an edge may pass none.
            values = jnp.where(_left_outside(observation), jnp.inf, values)
        return rows._replace(values=values)

    def _of_a_hurdle(
        self, zeros: Observation, amounts: Observation, rng_key: Array, log_unit: Any
    ) -> RowLosses:
        """The parts are scored apart. Together, rare amounts would all be discounted."""
        rows, is_zero = self._of_rows(amounts, rng_key, log_unit), zeros.value == 1
        # The unit is the amounts'. A label has none.
        labels = self._of_rows(zeros, rng_key, 0.0)
        least = jnp.minimum(
            labels.log_relative_weights, jnp.where(is_zero, jnp.inf, rows.log_relative_weights)
        )
        return rows._replace(
            values=labels.values + jnp.where(is_zero, 0.0, rows.values), log_relative_weights=least
        )

    def _of_rows(self, observation: Observation, rng_key: Array, log_unit: Any) -> RowLosses:
        power = self.power
        log_integral = stored(log_power_integral(observation.distribution, power, rng_key))
        # A divergent row has an infinite loss. Kept out of the arithmetic, it spoils no other row.
        diverges = jnp.isposinf(log_integral)
        log_integral = jnp.where(diverges, 0.0, log_integral)
        log_density = stored(jax.lax.stop_gradient(observation.log_prob()))
        log_relative = jax.lax.stop_gradient(jnp.where(power == 0, 0.0, power * log_density) - log_integral)
        far = log_relative < _LOG_NEGLIGIBLE
        log_density = jnp.where(far, -jnp.inf, moving_like(log_density, observation.only(~far).log_prob()))
        shift = log_unit / jnp.where(power == 0, 1.0, power)
        values = self._combine(log_density - shift, log_integral, log_unit) - shift
        row_units = jnp.broadcast_to(
            jax.lax.stop_gradient(self._log_row_unit(log_integral)), observation.shape
        )
        unit = log_mean_exp(row_units, where=observation.mask & ~diverges)
        offsets = None
        if jnp.size(log_integral) > 1 and not isinstance(innermost(observation.distribution), LABELS):
            offsets = _offsets(row_units - unit, log_relative / jnp.where(power == 0, 1.0, power))
        return RowLosses(jnp.where(diverges, jnp.inf, values), unit, log_relative, offsets)


def _left_outside(observation: Observation) -> Any:
    """The rows beyond an end of the support that a latent may have moved."""
    law, value = observation.distribution, observation.value
    outside: Any = False
    if law.event_shape or observation.has_atoms:
        return False
    for side, end in zip((-1, 1), bounds_of(law.support) or (None, None), strict=True):
        if isinstance(end, jax.Array):
            outside |= (side * (value - end) > 0) & observation.mask
    return outside


def _offsets(own: Array, log_typicality: Array) -> Array:
    """A smaller unit raises a row's weight, which must not happen to one that the model cannot explain."""
    raised = jnp.maximum(own, -_MOST_RAISED) * jax.nn.sigmoid(log_typicality + _INEXPLICABLE)
    return jnp.nan_to_num(jnp.where(own < 0, raised, own), posinf=0.0)


def _checked_power(power: Any, name: str) -> Any:
    if not isinstance(power, str):
        return number(power, f"{name} (0 is the log-loss)", at_least=0.0)
    if power != "auto":
        raise GVIError(f'{name} must be one finite number or "auto", but it is {power!r}.')
    return power


def _refuse_a_lone_row(observation: Observation, loss: str) -> None:
    distribution = observation.distribution
    width = math.prod(distribution.event_shape)
    if math.prod(observation.shape) > 1 or observation.batches or width <= 1:
        return
    bare = innermost(distribution)
    problem = f"Site {observation.name!r} is one observation of {width} values, so {loss} can discount no row"
    if bare.event_shape != distribution.event_shape:
        raise GVIError(
            f"{problem}: to_event joins them all. Remove to_event from the axis of the rows, and put the "
            "site in a numpyro.plate over that axis."
        )
    if width > WIDEST_LONE_EVENT:
        raise GVIError(
            f"{problem}: it is one {type(bare).__name__}. Observe independent rows with no to_event, given "
            "a latent that carries any correlation, or give the site LogLoss."
        )


class BetaLoss(DensityPowerLoss):
    """The density-power loss ``-p^β / β + I / (1 + β)``, with ``I = ∫ p^(1+β)``, plus a constant.

    A row of low density has little pull on the fit. β = 0 is the log-loss; the GVI papers' β is ours + 1.

    Parameters
    ----------
    beta
        0 or more. 0.1 to 0.5 is usual: more is more robust, and less efficient on clean data.
        With ``"auto"``, `GVI.fit` chooses the one of least estimated error.
    weight
        ``"auto"`` is each row's ``1 / I``, which makes the posterior free of the data's units, and it
        scores bounded data by their logs or logits. ``1.0`` gives the papers' loss. An array gives a weight
        to each row. With ``"calibrated"``, `GVI.fit` finds the weight at which intervals have their
        nominal coverage.

    References
    ----------
    Basu, Harris, Hjort and Jones (1998), Robust and efficient estimation by minimising a density
    power divergence.

    Examples
    --------
    >>> BetaLoss(0.5)
    BetaLoss(beta=0.5, weight='auto')
    """

    power_name = "beta"
    _when_sampled = "unbiased"

    def __init__(self, beta: Any, weight: Any = "auto") -> None:
        super().__init__(weight)
        self.beta = _checked_power(beta, "beta")

    def _log_row_unit(self, log_integral: Array) -> Array:
        return log_integral

    def _combine(self, log_density: Array, log_integral: Array, log_unit: Any) -> Array:
        return -box_cox(log_density, self.beta) + (jnp.exp(log_integral - log_unit) - 1) / (1 + self.beta)


class GammaLoss(DensityPowerLoss):
    """The γ-loss ``-p^γ / (γ I^(γ/(1+γ)))``, with ``I = ∫ p^(1+γ)``, plus a constant.

    Unlike the β-loss, it does not inflate a scale when many rows are outliers. γ = 0 is the log-loss;
    the GVI papers' γ is ours + 1, and their loss is ours with ``weight=1 + gamma``.

    Parameters
    ----------
    gamma
        0 or more. 0.1 to 0.5 is usual. With ``"auto"``, `GVI.fit` chooses it.
    weight
        ``"auto"`` is each row's ``1 / I^(1/(1+γ))``, which makes the posterior free of the data's units.
        A number or an array by row is used as it is, and `GVI.fit` finds a ``"calibrated"`` one.

    References
    ----------
    Fujisawa and Eguchi (2008), Robust parameter estimation with a small bias against heavy contamination.

    Examples
    --------
    >>> GammaLoss(0.25, weight=1.0)
    GammaLoss(gamma=0.25, weight=1)
    """

    power_name = "gamma"
    _when_sampled = f"with a bias of order 1/{DRAWS}"

    def __init__(self, gamma: Any, weight: Any = "auto") -> None:
        super().__init__(weight)
        self.gamma = _checked_power(gamma, "gamma")

    def _log_row_unit(self, log_integral: Array) -> Array:
        return log_integral / (1 + self.gamma)

    def _combine(self, log_density: Array, log_integral: Array, log_unit: Any) -> Array:
        return -box_cox(log_density - log_integral / (1 + self.gamma), self.gamma)
