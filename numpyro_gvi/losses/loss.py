"""The contract of a loss."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.pytree import Node, is_traced, show
from numpyro_gvi.tracing.observations import Observation


class RowLosses(NamedTuple):
    """A loss at one value of the latents.

    Attributes
    ----------
    values
        The weighted loss of each row, before the mask and NumPyro's scale.
    log_unit
        The log of the loss's natural unit here. ``weight="auto"`` is one over that unit.
    log_relative_weights
        For each row, the log of its pull on the fit against that of a typical row.
    log_offsets
        The log of each row's own unit over the site's; None where the rows share one.
    plain_share, plain_values
        The share that a rule has given to the log-loss in each row, and the part of `values` that is its.
    """

    values: Array
    log_unit: Array
    log_relative_weights: Array
    log_offsets: Array | None = None
    plain_share: Any = 0.0
    plain_values: Any = 0.0

    @property
    def row_units(self) -> Array:
        return self.log_unit if self.log_offsets is None else self.log_unit + self.log_offsets


def only_fit_chooses(what: str) -> GVIError:
    return GVIError(
        f"{what} is found by a pilot fit and refits, which only GVI.fit and GVI.sweep do. Call fit, and then "
        "pass its posterior.loss here, or give a number."
    )


class _NoWeight:
    """Answers for a loss that holds no weight, so that one which awaits calibration cannot be evaluated."""

    def __get__(self, loss: Any, owner: Any = None) -> float:
        if loss is not None and loss.weighting == "calibrated":
            raise only_fit_chooses(f'The weight="calibrated" of {type(loss).__name__}')
        return 1.0


class Loss(Node, ABC):
    """The base of all losses. A subclass defines `pointwise`.

    Parameters
    ----------
    weight
        A positive number, or an array with an entry for each row. With ``"calibrated"``, `GVI.fit` finds
        the number at which the posterior is as wide as its mean's error over new data.

    Examples
    --------
    >>> class AbsoluteError(Loss):
    ...     def pointwise(self, observation, rng_key):
    ...         return abs(observation.value - observation.distribution.mean)
    """

    #: Flat far from the data, so that it has several minima and a fit needs the robust start.
    redescends: ClassVar[bool] = False
    #: Whether the likelihood's ``log_prob`` is a normalised density that the package may call.
    needs_density: ClassVar[bool] = True
    #: Whether a row's loss depends on other rows. Minibatches are then simple random samples.
    couples_rows: ClassVar[bool] = False
    #: Whether the loss reports a natural unit, which ``weight="auto"`` needs.
    has_unit: ClassVar[bool] = False

    weight: Any = _NoWeight()
    #: ``"fixed"``; ``"auto"`` if the fit divides `weight` by the loss's natural unit; or ``"calibrated"``
    #: until `GVI.fit` has made it one of those.
    weighting: str = "fixed"

    def __init__(self, weight: Any = 1.0) -> None:
        if not isinstance(weight, str):
            self.weight, self.weighting = _checked_weight(weight), "fixed"
        elif weight == "calibrated":
            self.weighting = weight
        elif weight == "auto" and self.has_unit:
            self.weight, self.weighting = 1.0, weight
        else:
            choices = "a number or an array by row, or " + '"auto" or ' * self.has_unit + '"calibrated"'
            raise GVIError(f"The weight of {type(self).__name__} must be {choices}, not {weight!r}.")

    @abstractmethod
    def pointwise(self, observation: Observation, rng_key: Array) -> Array:
        """The unweighted loss of each row, of shape ``observation.shape``.

        The objective masks, scales and sums the result. A loss that simulates must be unbiased.
        """

    def estimator(self, observation: Observation) -> str:
        """Name how this site's loss is computed, or raise `GVIError` if it is undefined.

        It runs once, before the first step, and sees shapes and types but no values.
        """
        return "exact"

    def evaluate(self, observation: Observation, rng_key: Array, log_unit: Any = 0.0) -> RowLosses:
        """Everything that a fit needs. The values are divided by the unit ``exp(log_unit)``."""
        values = self.pointwise(observation, rng_key)
        if jnp.shape(values) != observation.shape:
            raise GVIError(
                f"{type(self).__name__} gave shape {jnp.shape(values)} at site {observation.name!r}, whose "
                f"rows have shape {observation.shape}. Return one loss for each row, and do not sum them."
            )
        pulls = jnp.broadcast_to(jnp.log(self.pull(observation)), observation.shape)
        return RowLosses(self.row_weights(observation) * values, jnp.zeros(()), jax.lax.stop_gradient(pulls))

    def pull(self, observation: Observation) -> Array:
        """Each row's pull on the fit, near 1 if it is typical: what `observation_weights` reports.

        Unless a subclass defines it, that is found from the slopes of `pointwise`.
        """
        return jnp.ones(observation.shape)

    @property
    def states_pull(self) -> bool:
        """Whether `evaluate` knows the rows' weights."""
        return type(self).pull is not Loss.pull or type(self).evaluate is not Loss.evaluate

    def row_weights(self, observation: Observation) -> Array:
        """`weight`, cut to the rows of this minibatch."""
        return observation.take_rows(self.weight, f"the weight of {type(self).__name__}")

    def __repr__(self) -> str:
        skipped = ("weight", "weighting")
        shown = [f"{k}={show(v)}" for k, v in self._attributes().items() if k[0] != "_" and k not in skipped]
        weight = show(self.weight) if self.weighting == "fixed" else repr(self.weighting)
        is_scaled = self.weighting == "auto" and show(self.weight) not in ("1", "<traced>")
        times = f" times {show(self.weight)}" if is_scaled else ""
        return f"{type(self).__name__}({', '.join([*shown, f'weight={weight}'])}){times}"


def _checked_weight(weight: Any) -> Any:
    if is_traced(weight):
        return weight
    values = np.asarray(weight)
    if values.dtype.kind not in "biuf" or not np.all(np.isfinite(values) & (values >= 0)) or not values.any():
        raise GVIError(f"A loss's weight must be finite, never negative and not all 0, but it is {weight!r}.")
    return float(values) if values.ndim == 0 else values.astype(float)
