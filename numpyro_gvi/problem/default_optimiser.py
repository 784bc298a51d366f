"""The optimiser that a fit uses when it is given none: Adam, in units that the guide itself sets.

A Gaussian guide's mean moves in steps of its own covariance's root, and that root is multiplied by a
matrix near the identity. One step size then suits data in any units and with any collinearity.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.optim import optax_to_numpyro

from numpyro_gvi.foundation.gaussians import diagonal
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.guides.slots import Slot, slots_of
from numpyro_gvi.tracing.program import Noise, Params, Program

#: The multiple of the step size with which a fit explores before it settles.
EXPLORING_RATE = 5.0
_STEP_SIZE = 0.02
_MOMENTUM = 0.9
# Adam's direction is this large only while the gradient keeps its sign. The gain then doubles in 24 steps.
_STEADY, _GAIN_GROWTH, _GAIN_DECAY = 0.7, 1.03, 0.7


class Moments(NamedTuple):
    first: Params
    second: Params
    #: The weights that the two running averages have gathered so far.
    weights: Array
    #: A factor on each step that grows while the gradient keeps its sign, for a start that is far off.
    gain: Params
    #: For each scale, the curvature that explains its gradient's noise.
    curvature: Params


def decaying_rate(step: Array) -> Array:
    """The rate where nothing watches for convergence, as in ``run``."""
    return jnp.maximum(EXPLORING_RATE / (1 + step / 200), 0.05)


def stand_in() -> Any:
    """What ``SVI`` holds until there is a program for the default: an optimiser with the same layout."""
    import optax

    return optax_to_numpyro(optax.adam(_STEP_SIZE))


class DefaultOptimiser:
    """Its state has the layout of an Optax optimiser's under NumPyro: ``(step, (params, moments))``."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return slots_of(self.program)

    def _origin(self, raw: Params) -> Params:
        """A step of zero: for a slot, in its own coordinates."""
        shapes = {
            name: self.program.param_shapes[name] for slot in self.slots for name in (slot.loc, slot.scale)
        }
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), raw | shapes)

    def init(self, raw: Params) -> Any:
        zeros = self._origin(raw)
        curvature = {slot.scale: zeros[slot.loc] for slot in self.slots}
        moments = Moments(zeros, zeros, jnp.zeros(2), jax.tree.map(jnp.ones_like, zeros), curvature)
        return jnp.zeros((), int), (raw, moments)

    @staticmethod
    def get_params(state: Any) -> Params:
        return state[1][0]

    def update(
        self, state: Any, evaluate: Callable[[Params, Params], Any], noise: Noise, rate: Array
    ) -> tuple[Any, Any]:
        """Take a step. ``evaluate`` maps raw parameters and constrained overrides to a value and extras."""
        count, (raw, moments) = state
        before = self.program.constrain(raw)
        before = {name: before[name] for slot in self.slots for name in (slot.loc, slot.scale)}
        others = {name: value for name, value in raw.items() if name not in before}
        result, (gradient, slopes) = jax.value_and_grad(
            staged(lambda others, slotted: evaluate(raw | others, slotted)), (0, 1), has_aux=True
        )(others, before)
        curvature = dict(moments.curvature)
        for slot in self.slots:
            gradient[slot.loc], by_stretch = _in_own_units(slot, before[slot.scale], slopes)
            gradient[slot.scale], curvature[slot.scale] = self._calmed(slot, by_stretch, moments, noise)
        exploring = rate > 1
        # A short memory forgets the huge gradients of a poor start; a long one leaves the optimum unbiased.
        memory = jnp.where(exploring, 0.9, 0.998)
        weights = 1 + jnp.array([_MOMENTUM, memory]) * (moments.weights - 1)
        first = jax.tree.map(lambda m, g: g + _MOMENTUM * (m - g), moments.first, gradient)
        second = jax.tree.map(lambda v, g: memory * v + (1 - memory) * g**2, moments.second, gradient)
        direction = jax.tree.map(
            lambda m, v: m / weights[0] / (jnp.sqrt(v / weights[1]) + 1e-12), first, second
        )
        gain = jax.tree.map(
            lambda gain, way: jnp.where(
                exploring & (jnp.abs(way) > _STEADY), gain * _GAIN_GROWTH, jnp.maximum(gain * _GAIN_DECAY, 1)
            ),
            moments.gain,
            direction,
        )
        step = jax.tree.map(lambda way, gain: -rate * _size(way, gain) * way, direction, gain)
        for slot in self.slots:
            step[slot.loc] = -rate * _STEP_SIZE * gain[slot.loc] * direction[slot.loc]
            step[slot.scale] = -rate * _STEP_SIZE * _damping(slot, step[slot.scale]) * direction[slot.scale]
        raw = {name: jax.tree.map(jnp.add, others[name], step[name]) for name in others}
        for slot in self.slots:
            raw |= self.program.unconstrain(_moved(slot, before, step))
        return result, (count + 1, (raw, Moments(first, second, weights, gain, curvature)))

    def _calmed(self, slot: Slot, gradient: Array, moments: Moments, noise: Noise) -> tuple[Array, Array]:
        """Take from a scale's gradient the part that only reflects this step's noise being wide or narrow.

        That part has mean zero whatever its coefficient, which is learned from earlier steps.
        """
        curvature, part = moments.curvature[slot.scale], self.program.pieces.noise[slot.source]
        if part.stop - part.start != curvature.size:
            return gradient, curvature
        normal = noise.normal[:, part].reshape(-1, *curvature.shape)
        excess, drift = jnp.mean(normal**2, 0) - 1, moments.first[slot.scale]
        if slot.dense:
            size = curvature.shape[-1]
            products = jnp.einsum("k...i,k...j->...ij", normal, normal) / len(normal) - jnp.eye(size)
            gradient -= curvature[..., None] * products * np.tri(size, dtype=gradient.dtype)
            residual = diagonal(gradient - drift)
        else:
            gradient -= curvature * excess
            residual = gradient - drift
        learned = curvature + 0.05 * jnp.clip(residual * excess / (excess**2 + 0.5), -2, 2)
        return gradient, jnp.clip(learned, 0, 10)


def _moved(slot: Slot, before: Params, step: Params) -> Params:
    """A slot's constrained parameters after a step."""
    loc, scale, shift, stretch = before[slot.loc], before[slot.scale], step[slot.loc], step[slot.scale]
    if not slot.dense:
        return {slot.loc: loc + scale * shift, slot.scale: scale * jnp.exp(stretch)}
    identity = np.eye(scale.shape[-1], dtype=scale.dtype)
    factor = identity * jnp.exp(stretch * identity) + np.tri(len(identity), k=-1, dtype=scale.dtype) * stretch
    return {slot.loc: loc + jnp.sum(scale * shift[..., None, :], -1), slot.scale: scale @ factor}


def _in_own_units(slot: Slot, scale: Array, slopes: Params) -> tuple[Array, Array]:
    """The gradient in the step of `_moved` at 0, from that in the slot's parameters."""
    if not slot.dense:
        return scale * slopes[slot.loc], scale * slopes[slot.scale]
    lower = np.tri(scale.shape[-1], dtype=scale.dtype)
    return jnp.sum(scale * slopes[slot.loc][..., None], -2), lower * (scale.mT @ slopes[slot.scale])


def _size(direction: Array, gain: Array) -> Any:
    """The step size of a parameter of unknown meaning. A matrix is taken for a network's weights."""
    if direction.ndim < 2:
        return _STEP_SIZE / 2 * gain
    return _STEP_SIZE / 5 / max(1, (max(direction.shape) / 4) ** 0.5)


def _damping(slot: Slot, stretch: Array) -> Any:
    """The jitter of many entries off the diagonal adds up, widens the guide and so biases the optimum."""
    if not slot.dense:
        return 1.0
    size = stretch.shape[-1]
    return np.where(np.eye(size), 1.0, min(1.0, 3 / size)).astype(stretch.dtype)
