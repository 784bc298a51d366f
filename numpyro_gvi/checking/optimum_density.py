"""The optimum under KL, ``prior * exp(-loss / weight)``, in coordinates where a fit is standard Normal."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import exact_products
from numpyro_gvi.foundation.gaussians import gaussian_of
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.default import BENDS, STAGE
from numpyro_gvi.guides.nested import Nesting, push
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.program import Params

# A larger site is judged by this many of its elements, evenly spaced.
_MOST_WATCHED = 256
# A logarithm would end at the full depth, so from this share of it the stretched loss goes straight on.
_STRAIGHT_FROM = 0.9


class Frame(NamedTuple):
    """A map from noise to points: a Gaussian's, or the nested guide's."""

    loc: Any = None
    root: Any = None
    nesting: Nesting | None = None
    bends: Any = None

    @classmethod
    def of_default(cls, params: Params) -> "Frame":
        if STAGE in params:
            return cls(nesting=params[STAGE], bends=params[BENDS])
        return cls(params["auto_loc"], params.get("auto_scale_tril", params.get("auto_scale")))

    def push(self, noise: Array) -> tuple[Array, Any]:
        """The point, and the log-determinant up to a constant."""
        if self.nesting is None:
            with exact_products():
                return gaussian_of(self.loc, self.root).push(noise), 0.0
        return push(self.nesting, self.bends, noise)


class Well(NamedTuple):
    """How the loss enters the optimum's density.

    A robust loss levels off away from the data. In a small sample that gives the optimum long tails, towards
    fits that explain no row well, and nobody wants a guide to follow those. With a finite ``depth``, the
    robust losses' rise above ``level`` is stretched so that it never levels off. Where they are deep, as in
    a large sample, that changes nothing.
    """

    weight: Any
    level: Any = 0.0
    depth: Any = math.inf

    def stretch(self, robust_loss: Any, xp: Any = jnp) -> Any:
        """What is added to the log-density."""
        share = xp.maximum(robust_loss - self.level, 0.0) / self.depth
        bent = xp.minimum(share, _STRAIGHT_FROM)
        excess = -xp.log1p(-bent) + (share - bent) / (1 - _STRAIGHT_FROM) - share
        return -xp.where(xp.isfinite(self.depth), self.depth, 0.0) * excess / self.weight


def _powered(fitted: Fitted) -> dict[str, DensityPowerLoss]:
    return {name: loss for name, loss in fitted.losses.items() if isinstance(loss, DensityPowerLoss)}


def density_parts(fitted: Fitted, weight: Any, run: ModelRun) -> tuple[Array, Array]:
    """The optimum's log-density, and the part of the loss that levels off."""
    losses = fitted.site_losses(run, fixed_key())
    value = fitted.log_prior(run) - sum(losses.values(), jnp.zeros(())) / weight
    robust = sum((losses[name] for name in _powered(fitted)), jnp.zeros(()))
    return jnp.where(jnp.isfinite(value), value, -jnp.inf), jnp.where(jnp.isfinite(value), robust, 0.0)


def log_optimum(fitted: Fitted, well: Well, run: ModelRun) -> Array:
    value, robust = density_parts(fitted, well.weight, run)
    return value + well.stretch(robust) if _powered(fitted) else value


def depth_at(fitted: Fitted, run: ModelRun) -> Array:
    """How much the robust losses would rise if no row were explained."""

    def depths(run: ModelRun, key: Array) -> dict[str, Array]:
        rows, units = fitted.rows(run, key), fitted.setting.log_units
        return {k: loss.depths(*rows[k], units.get(k, 0.0)) for k, loss in _powered(fitted).items()}

    found = fitted.by_rows(depths, run, fixed_key())
    return sum((run.observations[name].total(own) for name, own in found.items()), jnp.zeros(()))


def in_basin(fitted: Fitted, run: ModelRun) -> Array:
    """Whether a point keeps a third of the rows. With fewer, a robust loss is nearly flat."""

    def weights(run: ModelRun, key: Array) -> dict[str, Array]:
        rows = fitted.rows(run, key).items()
        return {name: own.log_relative_weights for name, (_, own) in rows if fitted.losses[name].redescends}

    kept = total = jnp.zeros(())
    for name, found in fitted.by_rows(weights, run, fixed_key()).items():
        site = run.observations[name]
        kept, total = (
            kept + site.total(found > math.log(DISCOUNTED)),
            total + site.total(jnp.ones(site.shape)),
        )
    return 3 * kept >= total


def _chosen(size: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, _MOST_WATCHED)).round().astype(int)


def watched(layout: Layout, run: ModelRun) -> dict[str, Array]:
    """The values by which a guide is judged: those of the latent and deterministic sites, flat."""
    # A deterministic site may depend on a discrete latent, which the run has summed out.
    names = layout.latents if layout.discrete else layout.drawn
    values = {name: jnp.ravel(jnp.asarray(run.sites[name]["value"])) for name in names}
    return {
        name: value if value.size <= _MOST_WATCHED else value[_chosen(value.size)]
        for name, value in values.items()
        if jnp.issubdtype(value.dtype, jnp.floating) and value.size
    }


def watched_labels(name: str, shape: tuple[int, ...]) -> list[str]:
    places = zip(*np.unravel_index(_chosen(math.prod(shape)), shape), strict=True) if shape else ()
    return [f"{name}[{', '.join(map(str, place))}]" for place in places] or [name]
