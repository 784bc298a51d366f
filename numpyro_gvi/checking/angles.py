"""Angles whose posterior reaches the place where their circle is cut open."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from numpyro.distributions.transforms import AffineTransform, SigmoidTransform

from numpyro_gvi.checking.framing import CompiledFrame, Frame
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.gaussians import gaussian_of
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.nested import turned
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.layout import Latent

# In sds: nearer to the cut than this, an angle has mass beyond it.
_NEAR_THE_CUT = 4


def turned_frame(fitted: Fitted, loc: np.ndarray, root: np.ndarray) -> Frame | None:
    """The Gaussian's frame with the cut opposite each such angle; None if there is none."""
    layout = fitted.layout
    angles = layout.indices(name for name, latent in layout.latents.items() if _is_an_interval(latent))
    sd = root if root.ndim == 1 else np.linalg.norm(root, axis=1)
    share = scipy.special.expit(loc[angles])
    spread = sd[angles] * share * (1 - share)
    near = np.minimum(share, 1 - share) < _NEAR_THE_CUT * spread
    for name in layout.latents:
        if (own := near & np.isin(angles, layout.indices([name]))).any():
            near[own] = _is_periodic(fitted, loc, angles[own])
    if not near.any():
        return None
    loc, factors = loc.copy(), np.ones(len(loc))
    loc[angles[near]], factors[angles[near]] = 0, 4 * (share * (1 - share))[near]
    arrays = loc, (factors * root.T).T, angles[near], share[near] - 0.5
    return CompiledFrame(_turning, lambda: arrays, angles[near])


def _turning(arrays: Any, noise: Array) -> tuple[Array, Array]:
    point, log_slopes = turned(gaussian_of(*arrays[:2]).push(noise), *arrays[2:])
    return point, log_slopes.sum()


def _is_an_interval(latent: Latent) -> bool:
    parts: Any = getattr(getattr(latent.transform, "base_transform", latent.transform), "parts", ())
    return [type(part) for part in parts] == [SigmoidTransform, AffineTransform]


@sized_jit(passes=5)
def _densities(fitted: Fitted, points: Array) -> Array:
    def at(point: Array) -> Array:
        run = fitted.model_at(point)
        losses = (
            jnp.where(site.mask, own.values, 0.0) for site, own in fitted.rows(run, fixed_key()).values()
        )
        priors = (run.sites[name]["fn"].log_prob(run.sites[name]["value"]) for name in fitted.layout.latents)
        return jnp.concatenate([*map(jnp.ravel, losses), *map(jnp.ravel, priors)])

    return jax.lax.map(at, points)


def _is_periodic(fitted: Fitted, loc: np.ndarray, coordinates: np.ndarray) -> bool:
    """Whether every row and prior is the same at both ends of the interval, and not so between them."""
    points = np.tile(loc, (5, 1)).astype(jnp.result_type(float))
    points[:, coordinates] = scipy.special.logit([1e-5, 1 - 1e-5, 0.2, 0.47, 0.71])[:, None]
    first, *others = np.asarray(_densities(fitted, points), float)
    across, *between = np.abs(others - first).sum(1)
    return bool(across < 1e-2 * np.median(between))
