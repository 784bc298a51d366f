"""f-divergences with no closed form: ``E_prior f(q / prior)``."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.base import Divergence, Estimate
from numpyro_gvi.divergences.kl import gaussian_kl
from numpyro_gvi.divergences.quadrature import (
    mean_unless_heavy,
    prior_bulk,
    prior_grid,
    q_bulk,
    unless_divergent,
    where_alive,
    wide_grid,
)
from numpyro_gvi.divergences.renyi import Renyi
from numpyro_gvi.divergences.requirements import additive_scale, require_proper, require_unscaled
from numpyro_gvi.errors import GVIError
from numpyro_gvi.gaussians import DENSE_LIMIT, Diagonal
from numpyro_gvi.tracing.pair import Pair

_DRAWS = 64
# A generator is called up to this |log(q / prior)|, where a square still fits in float32.
_LARGEST_LOG = 40.0
# With more coordinates, draws from the guide miss where a power of the ratio has its mass.
_MOST_FOR_A_POWER = 20


class MixtureSampled(Divergence, ABC):
    """``E_q h + E_prior h``, with ``h = f(r) / (1 + r)`` and ``r = q / prior``.

    Under both laws together nothing is missed, and h is bounded for any generator of linear growth.
    """

    @abstractmethod
    def damped(self, log_ratio: Array) -> Array:
        """``f(r) / (1 + r)``."""

    def estimate(self, pair: Pair) -> Estimate:
        require_proper(pair)
        require_unscaled(pair)
        if pair.size == 1 and pair.factorised:
            return Estimate.of(pair, self._by_quadrature(pair), "quadrature")
        count = pair.draws(_DRAWS)
        under_q = pair.over_q(lambda draw: draw.log_q() - draw.log_prior(), count)
        under_prior = jax.vmap(lambda point: pair.log_q(point) - pair.log_prior(point))(
            pair.sample_prior(count)
        )
        value = self.damped(under_q).mean() + mean_unless_heavy(self.damped(under_prior))
        return Estimate.of(pair, value, "Monte Carlo, from the guide and the prior")

    def _by_quadrature(self, pair: Pair) -> Array:
        # Each law gets a grid, and `share` hands each point to the finer one, however narrow a law is.
        bulks = q_bulk(pair), prior_bulk(pair)
        total = jnp.zeros(())
        for under, bulk in enumerate(bulks):
            points, weights = wide_grid(bulk, 1024)
            fineness = [jnp.log(jnp.hypot(points - other.centre, other.spread)) for other in bulks]
            share = jax.nn.sigmoid(4 * (fineness[1 - under] - fineness[under]))
            for law, log_density in enumerate((pair.coordinate_log_q, pair.coordinate_log_prior)):
                safe, density = where_alive(log_density, points, bulks[law])
                log_ratio = _coordinate_log_ratios(pair, safe)
                log_ratio = jnp.where(jnp.isfinite(log_ratio), log_ratio, 1e30 * (1 - 2 * law))
                terms = jnp.where(density > 0, share * weights * density * self.damped(log_ratio), 0.0)
                total += unless_divergent(terms).sum() if under == law else terms.sum()
        return total


class JensenShannon(MixtureSampled):
    """``(KL(q ‖ m) + KL(prior ‖ m)) / 2``, m being their average. It is bounded: fits tend to collapse.

    Examples
    --------
    >>> JensenShannon()
    JensenShannon()
    """

    def damped(self, log_ratio: Array) -> Array:
        log_ratio = jnp.clip(log_ratio, -80, 80)
        shares = jax.nn.log_sigmoid(jnp.stack([log_ratio, -log_ratio]))
        return (jnp.log(2) + jnp.sum(jnp.exp(shares) * shares, 0)) / 2


class TotalVariation(MixtureSampled):
    """``∫ |q - prior| / 2``. It is bounded: fits tend to collapse.

    Examples
    --------
    >>> TotalVariation()
    TotalVariation()
    """

    def damped(self, log_ratio: Array) -> Array:
        return jnp.abs(jnp.tanh(log_ratio / 2)) / 2


class FDivergence(MixtureSampled):
    """``E_prior f(q / prior)`` for a generator of one's own.

    Parameters
    ----------
    f
        Convex, with ``f(1) = 0``, elementwise, and written with ``jax.numpy``.

    Examples
    --------
    >>> def triangular(t):
    ...     return (t - 1) ** 2 / (t + 1)
    >>> FDivergence(triangular)
    FDivergence(f=triangular)
    """

    def __init__(self, f: Callable[[Array], Array]) -> None:
        self.f = f
        logs = np.arange(-40.0, 40.5, 0.5)
        try:
            with jax.ensure_compile_time_eval():
                values = np.asarray(jax.jit(f)(np.exp(logs)), float).reshape(logs.shape)
        except (TypeError, ValueError) as error:
            raise GVIError(
                f"A generator is an elementwise function written with jax.numpy: {error}"
            ) from error
        middle = np.abs(logs) <= 5
        slopes = np.diff(values[middle]) / np.diff(np.exp(logs[middle]))
        if not abs(values[logs == 0][0]) <= 1e-6:
            raise GVIError(f"A generator needs f(1) = 0, but this one has {values[logs == 0][0]:g}.")
        if not np.all(np.diff(slopes) >= -1e-3 * np.abs(slopes).max()):
            raise GVIError("A generator must be convex, or the divergence can be negative. This one is not.")
        damped = values / (1 + np.exp(logs))
        if not _is_straight(damped[[0, 10, 20]]):
            raise GVIError(
                "This generator grows like a power of 1 / t at 0, so the divergence is infinite for any "
                "guide that is much narrower than the prior. Use ReverseKL()."
            )
        # f grows like t^order; an overflow at the far end makes the straightness test fail, as it should.
        near = damped[(logs == 8) | (logs == 10)]
        order = 1 + np.log(abs(near[1] / near[0])) / 2 if not _is_straight(damped[[-21, -11, -1]]) else None
        self._growth = None if order is None else Renyi(max(round(float(order), 2), 1.01))

    def damped(self, log_ratio: Array) -> Array:
        def direct(log_ratio: Array) -> Array:
            return self.f(jnp.exp(log_ratio)) * jax.nn.sigmoid(-log_ratio)

        inside = jnp.clip(log_ratio, -_LARGEST_LOG, _LARGEST_LOG)
        # Further out it is a straight line in the log-ratio, unless f grows like a power.
        ends = direct(jnp.array([-_LARGEST_LOG, 10 - _LARGEST_LOG, _LARGEST_LOG - 10, _LARGEST_LOG]))
        slopes = jnp.stack([ends[1] - ends[0], ends[3] - ends[2]]) / 10
        slopes = jnp.where(jnp.abs(slopes) > 1e-5 * jnp.abs(ends[::3]), slopes, 0.0)
        if self._growth is not None:
            value = direct(inside) + slopes[0] * jnp.minimum(log_ratio - inside, 0)
            return jnp.where(log_ratio > _LARGEST_LOG, jnp.inf, value)
        return direct(inside) + jnp.where(log_ratio < 0, slopes[0], slopes[1]) * (log_ratio - inside)

    def estimate(self, pair: Pair) -> Estimate:
        estimate = super().estimate(pair)
        if self._growth is None:
            return estimate
        if pair.size > _MOST_FOR_A_POWER:
            raise pair.refusal(
                f"this generator grows like a power, which sampling underestimates in {pair.size} "
                "coordinates. Use PowerDivergence, which is exact."
            )
        finite = jnp.isfinite(jax.lax.stop_gradient(self._growth.estimate(pair).value))
        return estimate.mapped(pair, lambda value: jnp.where(finite, value, jnp.inf))


def _coordinate_log_ratios(pair: Pair, points: Array) -> Array:
    return jax.vmap(lambda point: pair.coordinate_log_q(point) - pair.coordinate_log_prior(point))(points)


def _is_straight(three: np.ndarray) -> bool:
    return bool(abs(three[0] - 2 * three[1] + three[2]) <= 1e-3 * (1 + np.abs(three).min()))


class ReverseKL(Divergence):
    """``E_prior log(prior / q)``. It makes the guide cover the prior, so the posterior is too wide.

    Against a Gaussian guide it is infinite unless the prior has a variance in unconstrained space.

    Examples
    --------
    >>> from numpyro_gvi import KL
    >>> KL() + ReverseKL()  # Jeffreys' divergence
    KL() + ReverseKL()
    """

    def estimate(self, pair: Pair) -> Estimate:
        require_proper(pair)
        return Estimate.total(_reverse_kl(part).times(additive_scale(part)) for part in pair.components())


def _reverse_kl(pair: Pair) -> Estimate:
    if gaussians := pair.gaussians():
        q, prior = gaussians
        if q.size <= DENSE_LIMIT or isinstance(q, Diagonal):
            return Estimate.of(pair, gaussian_kl(prior, q), "closed form")
    if pair.factorised:
        points, mass = prior_grid(pair, 512)
        terms = -mass * _coordinate_log_ratios(pair, points)
        return Estimate.of(pair, unless_divergent(terms).sum(), "quadrature")
    terms = jax.vmap(lambda point: pair.log_prior(point) - pair.log_q(point))(
        pair.sample_prior(pair.draws(_DRAWS))
    )
    return Estimate.of(pair, mean_unless_heavy(terms), "Monte Carlo, from the prior")
