"""A likelihood whose normalising constant is unknown."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_gvi.errors import GVIError
from numpyro_gvi.losses.rowwise import RowwiseDistribution


class Unnormalized(RowwiseDistribution):
    """A distribution given by its log-density up to a constant, which may depend on the latents.

    It needs `HyvarinenLoss` or `KSDLoss`, which never see that constant.

    Parameters
    ----------
    fn
        ``fn(value, *params)`` gives one number for one observation. It may close over latents.
    *params
        Numbers, or arrays with an entry for each row. ``fn`` sees one number of each.
    event_shape
        The shape of one observation.
    support
        Where the density is positive. The losses rely on it, so give it if it has an edge.

    Examples
    --------
    >>> quartic = Unnormalized(lambda x, rate: -rate * x**4, 0.5)
    >>> quartic.log_prob(jnp.array([1.0, 2.0])).tolist()
    [-0.5, -8.0]
    """

    #: Tells the objective that ``log_prob`` must not be used as a likelihood.
    is_normalized = False

    def __init__(
        self,
        fn: Callable[..., Any],
        *params: Any,
        event_shape: tuple[int, ...] = (),
        support: constraints.Constraint = constraints.real,
    ) -> None:
        super().__init__(fn, params)
        self._set_shapes((event_shape,) if isinstance(event_shape, int) else tuple(event_shape), support)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        value = jnp.asarray(value)
        shape = jnp.broadcast_shapes(value.shape[: value.ndim - self.event_dim], self.batch_shape)
        rows = jnp.broadcast_to(value, shape + self.event_shape).reshape(math.prod(shape), *self.event_shape)
        log_density = self._over_rows(rows, self.params, shape)
        if log_density.shape != shape:
            raise GVIError(
                f"The function of Unnormalized gave shape {log_density.shape[len(shape) :]} for one "
                "observation. Return one number, and pass what varies by row as a parameter."
            )
        return log_density

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        raise NotImplementedError("An Unnormalized density cannot be sampled. Observe it with obs=.")
