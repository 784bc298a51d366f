"""One multivariate Normal observation, read as rows: each value given those before it.

The joint density is the same, but a robust loss can now discount single values.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.primitives import Messenger

from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.tracing.arguments import as_array, is_foreign

#: The key under which a site keeps the law that its author wrote.
JOINT = "joint law"


def _value(site: dict[str, Any]) -> Array:
    return jnp.asarray(as_array(site["value"]) if is_foreign(site["value"]) else site["value"])


class InTurn(Messenger):
    """The model, with the named sites so read if they are multivariate Normal."""

    def __init__(self, fn: Callable[..., Any], names: tuple[str, ...]) -> None:
        self.names = names
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or msg["name"] not in self.names or msg["value"] is None:
            return
        law = msg["fn"]
        if isinstance(law, dist.MultivariateNormal | dist.LowRankMultivariateNormal) and not law.batch_shape:
            root = law.scale_tril
            shocks = solve_triangular(root, _value(msg) - law.loc, lower=True)
            mean = law.loc + jnp.tril(root, -1) @ shocks
            msg[JOINT], msg["fn"] = law, dist.Normal(mean, jnp.diagonal(root), validate_args=False)


def in_turn(model: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    """The same object for the same model and names, so that its compiled programs are reused."""
    return remembered(("in turn", id(model), names), lambda: InTurn(model, names)) if names else model


def names_in_turn(model: Callable[..., Any]) -> tuple[str, ...]:
    return model.names if isinstance(model, InTurn) else ()


class _Skipping(Messenger):
    def __init__(self, skipped: dict[str, Array]) -> None:
        self.skipped = skipped
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if JOINT not in msg or msg["name"] not in self.skipped:
            return
        law, gone = msg[JOINT], self.skipped[msg["name"]] > 0
        with_all = jnp.where(gone[:, None], 0, law.covariance_matrix)
        root = jnp.linalg.cholesky(jnp.where(gone, jnp.eye(len(gone)), with_all))
        shocks = solve_triangular(root, jnp.where(gone, 0, _value(msg) - law.loc), lower=True)
        # Each earlier shock's covariance with each value.
        loadings = jnp.triu(solve_triangular(root, with_all, lower=True), 1)
        whole = jnp.diagonal(law.covariance_matrix)
        left = jnp.maximum(whole - jnp.sum(loadings**2, 0), jnp.finfo(whole.dtype).eps * whole)
        sd = jnp.where(gone, jnp.sqrt(left), jnp.diagonal(root))
        msg["fn"] = dist.Normal(law.loc + shocks @ loadings, sd, validate_args=False)


def skipping(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model as a function of the values that no later one is to be given, and of its own arguments."""

    def run(skipped: dict[str, Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with _Skipping(skipped):
            model(*args, **kwargs)

    return remembered(("skipping", id(model)), lambda: run)
