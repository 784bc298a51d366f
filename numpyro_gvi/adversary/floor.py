"""The lowest loss near a fit, or evidence that there is none."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.fitting.newton import Surface, at_rest, descend, minimise
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.result.fitted import Fitted

_STAGES, _STEPS = 6, 60
# In rows times coordinates.
_MOST_FOR_NEWTON = 10**5
# A loss runs away if a late stage falls by this much, and by nearly as much as the first.
_LARGE_FALL, _UNABATED = 10, 0.9
# A rise of this much, a hundredth of an sd from the minimum, marks a needle.
_NEEDLE = 100


class Floor(NamedTuple):
    loss: float
    point: np.ndarray
    bounded: bool


def along(basis: Array, offset: Array) -> Array:
    return basis * offset if basis.ndim == 1 else basis @ offset


@sized_jit()
def _descents(fitted: Fitted, start: Array, basis: Array, nudge: Array) -> tuple[Array, Array, Array]:
    def loss(offset: Array) -> Array:
        return fitted.loss(fitted.model_at(start + along(basis, offset)), fixed_key())

    def stage(offset: Array, _: None) -> tuple[Array, Array]:
        return (descend(jax.grad(loss), offset, _STEPS),) * 2

    offset, offsets = jax.lax.scan(stage, jnp.zeros_like(start), length=_STAGES)
    # First-order steps crawl down a funnel, as towards a scale of 0.
    if basis.ndim == 2 and fitted.layout.rows * len(start) <= _MOST_FOR_NEWTON:
        with suppress(NotImplementedError):  # The loss has no second derivative.
            last = minimise(Surface.of(lambda offset, _: (loss(offset)[None], None)), at_rest(offset)).point
            offsets = jnp.concatenate([offsets, last[None]])
    here, nudged = jax.lax.map(loss, jnp.concatenate([offsets, offsets + nudge])).reshape(2, -1)
    return start + jax.vmap(partial(along, basis))(offsets), here, nudged


def find_floor(fitted: Fitted, basis: np.ndarray, start: np.ndarray) -> Floor:
    """Descend the loss along ``basis``. It has no lower bound if it runs away, or if it ends on a needle."""
    nudge = 1e-2 * np.random.default_rng(0).standard_normal(len(start)) / np.sqrt(len(start))
    points, losses, nudged = (np.asarray(part, float) for part in _descents(fitted, start, basis, nudge))
    finite = np.isfinite(losses)
    if not finite.any():
        return Floor(-np.inf, start, bool(np.all(losses != -np.inf)))
    best = np.argmin(np.where(finite, losses, np.inf))
    falls = -np.diff(losses[:_STAGES][finite[:_STAGES]])
    runs_away = np.any(losses == -np.inf) or (
        len(falls) > 1 and falls[-1] > max(_LARGE_FALL, _UNABATED * falls[0])
    )
    on_a_needle = not nudged[best] - losses[best] < _NEEDLE + 1e-4 * abs(losses[best])
    return Floor(float(losses[best]), points[best], not (runs_away or on_a_needle))


def failed_assumptions(fitted: Fitted, divergence: Divergence, floor: Floor) -> list[str]:
    """Those of the duality theorem that do not hold."""
    failed = [
        f"{term!r} is not convex in q, so the best response's price may be too low"
        for term in divergence.terms()
        if not term.convex
    ]
    if improper := fitted.improper_sites:
        failed.append(f"the prior is improper, or has an unknown normaliser, at {improper}")
    if not floor.bounded:
        failed.append("the loss has no lower bound")
    return failed
