"""Adaptive Gauss-Legendre quadrature of ``p^c`` and ``p``, for every row at once.

Knots cut the axis into panels, and a fixed number of bisections refines the worst of them. Beyond the
last panel the integrand is continued as a power law, which is also how a divergence is seen.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp

from numpyro_gvi.losses.integrals.axis import Axis
from numpyro_gvi.losses.integrals.special import leading

_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_NODES, _WEIGHTS = (_ROOTS + 1) / 2, _WEIGHTS / 2
# A panel's error is how far its interpolant misses the integrand just inside its ends.
_PROBES = np.array([1e-4, 1 - 1e-4])
_MISS = np.hstack([np.vander(_PROBES, 8) @ np.linalg.inv(np.vander(_NODES, 8)), -np.eye(2)])
# Panels added beyond the outermost knots, in the axis's coordinate.
_MARGINS = np.array([1.5, 5.0, 12.0])
_NEGLIGIBLE = 40.0
_MASS_TOLERANCE = 0.05


class Integrand(NamedTuple):
    """A scalar density and what is known of it.

    Attributes
    ----------
    knots
        Points where the density changes, of shape ``(count, *batch)``. A knot on a moving kink or jump
        must carry its gradient.
    splits
        The number of bisections.
    log_jacobian
        For the law of ``T(x)``, ``log |T'(x)|``. The density and the knots are those of ``x``.
    window
        Integrate between these two points only. Either may be infinite.
    atoms
        Further points and their weights, added to the integral.
    """

    log_density: Callable[[Array], Array]
    axis: Axis
    knots: Array
    splits: int
    log_jacobian: Callable[[Array], Array] | None = None
    window: tuple[Any, Any] = (-np.inf, np.inf)
    atoms: tuple[Array, Array] | None = None

    def log_raised(self, x: Array, log_density: Array, power: Any) -> Array:
        """The log of the power integral's integrand."""
        raised = (1 + power) * log_density
        return raised if self.log_jacobian is None else raised - power * self.log_jacobian(x)


def log_checked_integral(integrand: Integrand, power: Any) -> Array:
    """``log I`` of a normalised density. It is NaN if the same nodes do not give the density mass 1."""
    log_integral, log_mass = log_integral_and_mass(integrand, power)
    trusted = (jnp.abs(log_mass) < _MASS_TOLERANCE) | jnp.isposinf(log_integral)
    # Errors common to both sums cancel in the ratio, which is exactly 1 at power 0.
    return jnp.where(trusted, log_integral - (1 + power) * log_mass, jnp.nan)


def log_integral_and_mass(integrand: Integrand, power: Any) -> tuple[Array, Array]:
    """``log ∫ p^(1+power)`` and ``log ∫ p``."""
    integrand = integrand._replace(axis=_centred(integrand))
    edges, is_open = _edges(integrand)
    edges = jnp.sort(jnp.concatenate([edges, _bisections(integrand, edges, power)]), 0)
    batch, widths = edges.shape[1:], jnp.diff(edges, axis=0)
    inner = edges[:-1] + leading(_NODES, edges.ndim) * widths
    ends = jnp.stack([edges[0], edges[-1], edges[0] + 1, edges[-1] - 1])
    x, log_step = integrand.axis.point(jnp.concatenate([ends, inner.reshape(-1, *batch)]))
    # The slope at an end needs the step at the point that rounding really gave.
    rounding = stop_gradient(integrand.axis.coordinate(x[:4]) - ends)
    log_step = jnp.concatenate([integrand.axis.point(ends + rounding)[1], log_step[4:]])
    weights = (leading(_WEIGHTS, edges.ndim) * widths).reshape(-1, *batch)
    weights = jnp.concatenate([is_open, is_open, weights])
    if integrand.atoms is not None:
        points, masses = (jnp.broadcast_to(a, (len(a), *batch)) for a in integrand.atoms)
        x, weights = jnp.concatenate([x, points]), jnp.concatenate([weights, masses])
        log_step = jnp.concatenate([log_step, jnp.zeros_like(points)])

    x, matters = _without_negligible(integrand, x, log_step, weights != 0, power)
    log_density = integrand.log_density(x)
    run = 1 + jnp.stack([rounding[2] - rounding[0], rounding[1] - rounding[3]])
    raised = integrand.log_raised(x, log_density, power) + log_step
    log_integral, diverges = _with_tails(raised, weights, matters, run)
    log_mass, _ = _with_tails(log_density + log_step, weights, matters, run)
    return jnp.where(diverges, jnp.inf, log_integral), log_mass


def _centred(integrand: Integrand) -> Axis:
    if not integrand.axis.is_real_line:
        return integrand.axis
    knots, (low, high) = jnp.sort(stop_gradient(integrand.knots), 0), stop_gradient(integrand.window)
    middle, reach = len(knots) // 2, max(len(knots) // 6, 1)
    width = jnp.minimum(knots[middle + reach] - knots[middle - reach], high - low)
    return Axis(centre=jnp.clip(knots[middle], low, high), width=jnp.where(width > 0, width, 1.0))


def _edges(integrand: Integrand) -> tuple[Array, Array]:
    """The sorted edges of the first panels, and whether the integral goes on past each end."""
    axis = integrand.axis
    window = jnp.stack([jnp.broadcast_to(end, integrand.knots.shape[1:]) for end in integrand.window])
    points = jnp.concatenate([window, integrand.knots])
    inside = axis.contains(points)
    u = axis.coordinate(jnp.where(inside, points, axis.point(jnp.zeros(()))[0]))
    low, high = axis.limits()
    low, high = jnp.where(inside[0], u[0], low), jnp.where(inside[1], u[1], high)
    # Such a knot moves with its end. Held still, its coordinate's slope would magnify the sum's rounding.
    u = jnp.where(axis.hugs_an_end(points), stop_gradient(u), u)
    spare = jnp.sum(jnp.where(inside, u, 0.0), 0) / jnp.maximum(jnp.sum(inside, 0), 1)
    u = jnp.where(inside, u, stop_gradient(spare))
    margins = leading(_MARGINS, u.ndim - 1)
    u = jnp.concatenate([stop_gradient(u.min(0)) - margins, u, stop_gradient(u.max(0)) + margins])
    return jnp.sort(jnp.where(u <= low, low, jnp.where(u >= high, high, u)), 0), ~inside[:2]


def _bisections(integrand: Integrand, edges: Array, power: Any) -> Array:
    """The midpoints that halving the worst panel, again and again, adds to the edges."""

    def log_error(left: Array, right: Array) -> Array:
        u = left + leading(np.r_[_NODES, _PROBES], left.ndim) * (right - left)
        x, log_step = integrand.axis.point(u.reshape(-1, *left.shape[1:]))
        log_f = stop_gradient(integrand.log_raised(x, integrand.log_density(x), power) + log_step)
        log_f = jnp.where(jnp.isfinite(log_f), log_f, -1e30).reshape(u.shape)
        top = log_f.max(0)
        misses = jnp.tensordot(_MISS, jnp.exp(log_f - top), 1, precision="highest")
        return top + jnp.log((right - left) * jnp.abs(misses).sum(0))

    def split(panels: Array, slot: Array) -> tuple[Array, Array]:
        worst = jnp.argmax(panels[2], 0)
        left, right, _ = jnp.take_along_axis(panels, worst[None, None], 1)[:, 0]
        middle = (left + right) / 2
        lefts, rights = jnp.stack([left, middle]), jnp.stack([middle, right])
        halves = jnp.stack([lefts, rights, log_error(lefts, rights)])
        panels = jnp.where(leading(np.arange(panels.shape[1]), worst.ndim) == worst, halves[:, :1], panels)
        return panels.at[:, slot].set(halves[:, 1]), middle

    edges = stop_gradient(edges)
    first = jnp.stack([edges[:-1], edges[1:], log_error(edges[:-1], edges[1:])])
    empty = jnp.full((3, integrand.splits, *edges.shape[1:]), -jnp.inf, first.dtype)
    slots = len(edges) - 1 + jnp.arange(integrand.splits)
    return jax.lax.scan(split, jnp.concatenate([first, empty], 1), slots)[1]


def _without_negligible(
    integrand: Integrand, x: Array, log_step: Array, used: Array, power: Any
) -> tuple[Array, Array]:
    """Move the nodes that add nothing onto the best one, as their gradients can be ``0 * inf``."""
    log_density = integrand.log_density(x)
    matters = jnp.zeros_like(used)
    for log_f in (integrand.log_raised(x, log_density, power), log_density):
        log_f = stop_gradient(log_f + log_step)
        log_f = jnp.where(used & jnp.isfinite(log_f), log_f, -jnp.inf)
        matters |= log_f > log_f.max(0) - _NEGLIGIBLE
    best = jnp.take_along_axis(x, jnp.argmax(log_f, 0)[None], 0)
    return jnp.where(matters, x, stop_gradient(best)), matters


def _with_tails(log_f: Array, weights: Array, matters: Array, run: Array) -> tuple[Array, Array]:
    """Sum the nodes. The first four are the two ends, and a point one unit inside each."""
    decay = jnp.where(matters[2:4], (log_f[2:4] - log_f[:2]) / run, -1.0)
    # A slope within rounding of 0 is taken for the logarithmic divergence.
    decays = decay > 400 * jnp.finfo(log_f.dtype).eps
    tails = jnp.where(decays, 1 / jnp.where(decays, decay, 1.0), 0.0)
    weights = jnp.where(matters, jnp.concatenate([tails, jnp.zeros_like(tails), weights[4:]]), 0.0)
    return logsumexp(log_f, 0, weights), jnp.any(matters[:2] & ~decays, 0)
