"""The base of distributions that a user defines by a function of one row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_gvi.errors import GVIError


class RowwiseDistribution(dist.Distribution):
    """Holds ``fn`` and its parameters, which broadcast to the batch shape."""

    pytree_data_fields: tuple[str, ...] = ("params", "_support")
    pytree_aux_fields = ("fn",)

    def __init__(self, fn: Callable[..., Any], params: tuple[Any, ...]) -> None:
        if not callable(fn):
            raise GVIError(f"The first argument of {type(self).__name__} must be a function, not {fn!r}.")
        self.fn, self.params = fn, tuple(jnp.asarray(param) for param in params)

    def _set_shapes(self, event_shape: tuple[int, ...], support: constraints.Constraint) -> None:
        shapes = [param.shape for param in self.params]
        try:
            batch_shape = jnp.broadcast_shapes(*shapes)
        except ValueError as error:
            raise GVIError(
                f"The parameters of {type(self).__name__} have shapes {shapes}, which do not broadcast. Each "
                "holds one number for each row. Unpack a vector with *vector, or close over it."
            ) from error
        extra = len(event_shape) - support.event_dim
        if extra < 0:
            raise GVIError(f"The support {support} needs more axes than the event shape {event_shape} has.")
        self._support = constraints.independent(support, extra) if extra else support
        super().__init__(batch_shape, event_shape, validate_args=False)

    def _over_rows(self, first: Array, params: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
        """``fn(first, *params)`` at each element of ``shape``. ``first`` has those rows on one axis."""
        flat = (jnp.broadcast_to(param, shape).ravel() for param in params)
        results = jax.vmap(lambda *row: jnp.asarray(self.fn(*row)))(first, *flat)
        return results.reshape(shape + results.shape[1:])
