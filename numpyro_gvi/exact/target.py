"""The prior and the loss as the samplers see them, with a Gaussian that says where to look."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.gaussians import Gaussian, gaussian_of
from numpyro_gvi.foundation.keys import fixed_key, streams
from numpyro_gvi.foundation.numerics import differ
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.layout import Layout

#: Stands in for a loss that is infinite or NaN, as 0 times either is NaN.
HOPELESS = 1e30


@partial(jax.tree_util.register_dataclass, data_fields=["fitted", "loc", "root"], meta_fields=[])
@dataclass(frozen=True)
class Target:
    """`fitted` holds the default guide, fitted under KL; `loc` and `root` are that guide's."""

    fitted: Fitted
    loc: Any
    #: A Cholesky factor, or a scale for each coordinate.
    root: Any

    @classmethod
    def of(cls, anchor: Fitted, own: Fitted) -> "Target":
        """The loss is that of ``own``, with its weights and its values of the model's parameters."""
        params = anchor.setting.params | {name: own.setting.params[name] for name in own.program.model_params}
        setting = anchor.setting._replace(params=params, log_units=own.setting.log_units)
        root = params["auto_scale_tril" if "auto_scale_tril" in params else "auto_scale"]
        objective = anchor.objective.replace(rules=own.objective.rules)
        return cls(replace(anchor, setting=setting, objective=objective), params["auto_loc"], root)

    @property
    def layout(self) -> Layout:
        return self.fitted.layout

    @property
    def gaussian(self) -> Gaussian:
        return gaussian_of(self.loc, self.root)

    def energies(self, point: Array, rng_key: Any = None) -> tuple[Array, Array]:
        """The loss and the log-prior."""
        run = self.fitted.model_at(point)
        loss = self.fitted.loss(run, fixed_key() if rng_key is None else rng_key)
        log_prior = self.fitted.log_prior(run)
        return jnp.where(loss < HOPELESS, loss, HOPELESS), jnp.where(
            jnp.isnan(log_prior), -jnp.inf, log_prior
        )


@sized_jit()
def _tried(target: Target, rng_key: Array) -> tuple[Array, ...]:
    def probe(noise: Array, key: Array) -> tuple[Array, ...]:
        point = target.gaussian.push(noise)
        loss, log_prior = target.energies(point, key)
        return point, loss, log_prior - target.gaussian.log_prob(point)

    noise = jax.random.normal(rng_key, (248, target.layout.size))
    return target.fitted.in_batches(
        lambda own: probe(*own), (jnp.vstack([noise, noise[:8]]), streams(rng_key, 256))
    )


@dataclass(frozen=True)
class TrialDraws:
    """Draws from the target's Gaussian."""

    points: np.ndarray
    loss: np.ndarray
    #: The log of the prior over the Gaussian.
    log_ratio: np.ndarray
    #: Whether the loss is simulated, and so differs between two calls at one point.
    noisy: bool

    @classmethod
    def of(cls, target: Target, rng_key: Array) -> "TrialDraws":
        points, loss, log_ratio = (np.asarray(part, float) for part in _tried(target, rng_key))
        noisy = bool(differ(loss[:8], loss[-8:]).any())
        return cls(points[:-8], loss[:-8], log_ratio[:-8], noisy)

    def least_log_total(self, coldness: float) -> float:
        """The ELBO less four standard errors: ``log E_prior exp(-coldness * loss)`` is above it."""
        terms = np.maximum(self.log_ratio - coldness * self.loss, -HOPELESS)
        return float(terms.mean() - 4 * terms.std() / np.sqrt(len(terms)))
