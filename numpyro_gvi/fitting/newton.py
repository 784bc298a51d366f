"""A minimiser that is blind to the scale and the correlation of its coordinates."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import exact_products
from numpyro_gvi.foundation.steering import IN_TRACE, Steering

#: From a point and a context to the energy's terms, as a vector, and the context for the next iteration.
Energy = Callable[[Array, Any], tuple[Array, Any]]

_STEP_SIZES = np.array([0, 4.0**-8, 4.0**-6, 4.0**-4, 4.0**-3, 4.0**-2, 1 / 4, 1 / 2, 1, 2, 4, 16, 64])
# Their places, the likeliest first. Four of them are the fewest that can show Newton's own step to be best.
_LIKELIEST, _FEWEST_TRIALS = np.array([0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 2, 1]), 4
_SHRINKAGES = 4.0 ** -np.arange(8)
# A gain below this, in nats, moves the point by under a twentieth of an sd.
_CONVERGED = 1e-3
# A curvature below this marks a saddle, from which a step is at least `_ESCAPE` long.
_SADDLE, _ESCAPE = -1e-3, 0.3
# If the line search keeps less of a step than this, the quadratic model was wrong.
_OVERSHOT = 0.1
# The scores' curvature fades by quarters, and is dropped below this.
_LEAST_CAUTION = 0.05


class Minimum(NamedTuple):
    point: Array
    #: Columns along which the energy has unit curvature: a root of the Laplace covariance.
    basis: Any
    log_volume: Any
    context: Any
    #: How much the last iteration lowered the energy.
    gain: Any
    energy: Any


class Surface(NamedTuple):
    """All that Newton's method asks of an energy."""

    #: As `expansion`, without its first argument.
    expansion: Callable[[Array, Array, Any, Array], tuple[Array, Array, Any]]
    #: From points and a context to the terms at each.
    terms: Callable[[Array, Any], Array]
    steering: Steering = IN_TRACE
    #: So many points cost no more than one. On the host, a line search begins with only so many.
    block: int = len(_STEP_SIZES)

    @classmethod
    def of(cls, energy: Energy) -> "Surface":
        return cls(partial(expansion, energy), jax.vmap(lambda *at: energy(*at)[0], (0, None)))


def at_rest(point: Array, context: Any = None, basis: Any = None) -> Minimum:
    basis = np.eye(len(point), dtype=point.dtype) if basis is None else basis
    xp, unknown = jnp if isinstance(basis, jax.Array) else np, np.asarray(np.inf, point.dtype)
    return Minimum(point, basis, xp.linalg.slogdet(basis)[1].astype(point.dtype), context, unknown, unknown)


def expansion(
    energy: Energy, point: Array, basis: Array, context: Any, caution: Array
) -> tuple[Array, Array, Any]:
    """The gradient and the Hessian along the basis, and the context for the next iteration."""

    def total(offset: Array) -> tuple[Array, Any]:
        terms, later = energy(point + basis @ offset, context)
        return terms.sum(), (terms, later)

    def slope(offset: Array) -> tuple[Any, Any]:
        gradient, (terms, later) = jax.grad(total, has_aux=True)(offset)
        return (gradient, terms), (gradient, later)

    with exact_products():
        (hessian, scores), (gradient, later) = jax.jacfwd(slope, has_aux=True)(jnp.zeros_like(point))
        # A loss with kinks has no curvature between them. The rows' scores stand in after an overshoot.
        return gradient, hessian + jnp.where(caution > 0, caution * scores.T @ scores, 0.0), later


def _along_the_line(surface: Surface, trials: Array, context: Any, is_still: Any) -> tuple[Array, Array]:
    """Each trial's terms, and their rise from the first's. It is infinite for those that were not needed."""
    xp = surface.steering.xp

    def with_rises(terms: Any) -> tuple[Array, Array]:
        rises = xp.sum(terms - terms[0], 1)
        return terms, xp.where(xp.isfinite(rises), rises, np.inf)

    first, rest = np.split(_LIKELIEST, [max(surface.block, _FEWEST_TRIALS)])
    if xp is jnp or not len(rest):
        return with_rises(surface.terms(trials, context))
    found = surface.terms(trials[first], context)
    terms = np.full((len(trials), found.shape[1]), np.inf, found.dtype)
    terms[first] = found
    best = np.argmin(with_rises(terms)[1])
    rest = rest[np.where(rest > first.max(), best == first.max(), best <= first[1:].min() and not is_still)]
    if len(rest):
        terms[rest] = surface.terms(trials[rest], context)
    return with_rises(terms)


@np.errstate(all="ignore")  # Trials may lie where the energy is not finite.
def minimise(surface: Surface, start: Minimum, iterations: int = 40) -> Minimum:
    """Newton's method with the Hessian's eigenvalues made positive, and a wide line search.

    Each Hessian is taken in the basis that the last one whitened, so float32 is enough for raw covariates.
    """
    xp, dtype = surface.steering.xp, start.point.dtype

    def iterate(carry: tuple[Minimum, Array, Array]) -> tuple[Minimum, Array, Array]:
        (point, basis, log_volume, context, *_), caution, count = carry
        gradient, hessian, later = surface.expansion(point, basis, context, caution)
        jacobi = xp.maximum(xp.abs(hessian).diagonal(), 1e-6) ** -0.5
        hessian = jacobi[:, None] * (hessian + hessian.T) / 2 * jacobi
        usable = xp.isfinite(hessian).all() & xp.isfinite(gradient).all()
        jacobi = xp.where(usable, jacobi, 1)
        curvatures, axes = xp.linalg.eigh(xp.where(usable, hessian, np.eye(len(point), dtype=dtype)))
        lengths = xp.maximum(xp.abs(curvatures), 1e-5) ** -0.5
        change = jacobi[:, None] * axes * lengths
        step = -xp.where(usable, gradient, 0) @ change
        # At a saddle, such as equal components of a mixture, the gradient alone would never leave.
        stuck = (curvatures < _SADDLE) & (xp.abs(step) < _ESCAPE)
        step = xp.where(stuck, xp.where(step < 0, -_ESCAPE, _ESCAPE).astype(dtype), step)
        sizes = xp.asarray(_STEP_SIZES.astype(dtype))
        trials = point + sizes[:, None] * (basis @ (change @ step))
        terms, rises = _along_the_line(surface, trials, context, step @ step < _CONVERGED)
        best = xp.argmin(rises)
        overshot = sizes[best] < _OVERSHOT
        # An overshoot earns one more try, with the scores' curvature.
        gain = xp.where(overshot & (caution == 0) & (step @ step > 10 * _CONVERGED), np.inf, -rises[best])
        log_volume = log_volume + xp.sum(xp.log(jacobi * lengths))
        found = Minimum(trials[best], basis @ change, log_volume, later, gain, terms[best].sum())
        caution = xp.where(overshot, 1.0, xp.where(caution > _LEAST_CAUTION, caution / 4, 0.0))
        return found, caution.astype(dtype), count + 1

    def unfinished(carry: tuple[Minimum, Array, Array]) -> Array:
        return ((carry[0].gain > _CONVERGED) | (carry[2] < 2)) & (carry[2] < iterations)

    with exact_products() if xp is jnp else nullcontext():
        return surface.steering.while_loop(unfinished, iterate, (start, xp.zeros((), dtype), 0))[0]


@np.errstate(all="ignore")
def trusted_basis(surface: Surface, minimum: Minimum) -> Array:
    """The basis, with each column shortened until the energy rises along it about as a Gaussian's would."""
    xp, factors = surface.steering.xp, _SHRINKAGES.astype(minimum.point.dtype)
    at_minimum = surface.terms(minimum.point[None], minimum.context)

    def shortened(column: Array) -> Array:
        trials = minimum.point + np.concatenate([factors, -factors])[:, None] * column
        rises = xp.sum(surface.terms(trials, minimum.context) - at_minimum, 1).reshape(2, -1).mean(0)
        return column * xp.max(xp.where(rises < 2, factors, factors[-1]))

    return surface.steering.map(shortened, minimum.basis.T).T


def descend(
    slope: Callable[[Array], Array], point: Array, steps: int, steering: Steering = IN_TRACE
) -> Array:
    """Rprop, for too many coordinates for a Hessian. It follows signs, so it too is blind to scales."""
    xp = steering.xp

    def step(carry: tuple[Array, Array, Array, Any]) -> tuple[Array, Array, Array, Any]:
        point, size, last, count = carry
        sign = xp.nan_to_num(xp.sign(slope(point))).astype(point.dtype)
        size = size * xp.where(sign * last > 0, 1.2, xp.where(sign * last < 0, 0.5, 1.0)).astype(point.dtype)
        sign = sign * (sign * last >= 0)
        return point - sign * size, size, sign, count + 1

    start = point, xp.full_like(point, 1e-3), xp.zeros_like(point), 0
    return steering.while_loop(lambda carry: carry[3] < steps, step, start)[0]
