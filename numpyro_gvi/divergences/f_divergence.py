"""f-divergences with no closed form: ``E_prior f(q / prior)``."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import xlogy

from numpyro_gvi.divergences.conjugates import Generator, tabulated_generator
from numpyro_gvi.divergences.divergence import Divergence, Estimate
from numpyro_gvi.divergences.kl import gaussian_kl
from numpyro_gvi.divergences.pair.coordinates import coordinate_log_prior, coordinate_log_q, factorised
from numpyro_gvi.divergences.pair.grids import (
    mean_unless_heavy,
    prior_bulk,
    prior_grid,
    q_bulk,
    unless_divergent,
    where_alive,
    wide_grid,
)
from numpyro_gvi.divergences.pair.requirements import additive_scale, log_ratio_at
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.divergences.renyi import Renyi
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.foundation.gaussians import DENSE_LIMIT, Diagonal

_DRAWS = 64
# A generator is called up to this |log(q / prior)|, where a square still fits in float32.
_LARGEST_LOG = 40.0
# With more coordinates, draws from the guide miss where a power of the ratio has its mass.
_MOST_FOR_A_POWER = 20
# What float32 leaves of an exact 0: in a generator's value, and in differences of its values.
_NO_VALUE, _NO_BEND = 1e-6, 1e-3


class MixtureSampled(Divergence, ABC):
    """``E_q h + E_prior h``, with ``h = f(r) / (1 + r)`` and ``r = q / prior``.

    Under both laws together nothing is missed, and h is bounded for any generator of linear growth.
    """

    needs_density = allows_atoms = True

    @abstractmethod
    def damped(self, log_ratio: Array) -> Array:
        """``f(r) / (1 + r)``."""

    @abstractmethod
    def slope(self, log_ratio: Array) -> Array:
        """``f'(r)``."""

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        return self.priced(pair, lambda draw: self.slope(log_ratio_at(draw)))

    def between(self, pair: Pair) -> Estimate:
        if pair.size == 1 and factorised(pair):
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
            for law, log_density in enumerate(
                (partial(coordinate_log_q, pair), partial(coordinate_log_prior, pair))
            ):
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

    generator = Generator(
        lambda t: np.log(2) - (np.log1p(t) - xlogy(t, t / (1 + t))) / 2,
        lambda t: -np.log1p(1 / t) / 2,
        lambda u: 1 / np.expm1(-2 * u),
        True,
    )

    def slope(self, log_ratio: Array) -> Array:
        return (jnp.log(2) + jax.nn.log_sigmoid(log_ratio)) / 2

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

    generator = Generator(
        lambda t: np.maximum(1 - t, 0), lambda t: (t < 1) * -1.0, lambda u: (u > -1) * 1.0, True
    )

    def slope(self, log_ratio: Array) -> Array:
        return jnp.sign(log_ratio) / 2

    def moving_costs(self, locations: Callable[[], np.ndarray]) -> float:
        return 1.0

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
        if not abs(values[logs == 0][0]) <= _NO_VALUE:
            raise GVIError(f"A generator needs f(1) = 0, but this one has {values[logs == 0][0]:g}.")
        if not np.all(np.diff(slopes) >= -_NO_BEND * np.abs(slopes).max()):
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
        slopes = jnp.where(jnp.abs(slopes) > 10 * _NO_VALUE * jnp.abs(ends[::3]), slopes, 0.0)
        if self._growth is not None:
            value = direct(inside) + slopes[0] * jnp.minimum(log_ratio - inside, 0)
            return jnp.where(log_ratio > _LARGEST_LOG, jnp.inf, value)
        return direct(inside) + jnp.where(log_ratio < 0, slopes[0], slopes[1]) * (log_ratio - inside)

    def slope(self, log_ratio: Array) -> Array:
        # With f = (1 + r) h, f' = h + (1 + 1 / r) dh / d log r, which holds its digits for a large r.
        damped, rise = jax.value_and_grad(self.damped)(log_ratio)
        direct = jax.grad(self.f)(jnp.exp(jnp.clip(log_ratio, -80, 0)))
        return jnp.where(log_ratio > 0, damped + (1 + jnp.exp(-log_ratio)) * rise, direct)

    @property
    def generator(self) -> Generator:
        return remembered(("generator", self.f), lambda: tabulated_generator(self.f))

    @property
    def allows_atoms(self) -> bool:  # type: ignore[override]
        return self.generator.allows_atoms

    def between(self, pair: Pair) -> Estimate:
        estimate = super().between(pair)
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
    return jax.vmap(lambda point: coordinate_log_q(pair, point) - coordinate_log_prior(pair, point))(points)


def _is_straight(three: np.ndarray) -> bool:
    return bool(abs(three[0] - 2 * three[1] + three[2]) <= _NO_BEND * (1 + np.abs(three).min()))


class ReverseKL(Divergence):
    """``E_prior log(prior / q)``. It makes the guide cover the prior, so the posterior is too wide.

    Against a Gaussian guide it is infinite unless the prior has a variance in unconstrained space.

    Examples
    --------
    >>> from numpyro_gvi import KL
    >>> KL() + ReverseKL()  # Jeffreys' divergence
    KL() + ReverseKL()
    """

    needs_density = allows_atoms = handles_scales = True
    generator = Generator(lambda t: -np.log(t), lambda t: -1 / t, lambda u: -1 / u, True)

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        return -jnp.exp(-log_ratio_at(pair)), -1 - self.estimate(pair).value

    def between(self, pair: Pair) -> Estimate:
        return Estimate.total(_reverse_kl(part).times(additive_scale(part)) for part in pair.components())


def _reverse_kl(pair: Pair) -> Estimate:
    if gaussians := pair.gaussians():
        q, prior = gaussians
        if q.size <= DENSE_LIMIT or isinstance(q, Diagonal):
            return Estimate.of(pair, gaussian_kl(prior, q), "closed form")
    if factorised(pair):
        points, mass = prior_grid(pair, 512)
        terms = -mass * _coordinate_log_ratios(pair, points)
        return Estimate.of(pair, unless_divergent(terms).sum(), "quadrature")
    terms = jax.vmap(lambda point: pair.log_prior(point) - pair.log_q(point))(
        pair.sample_prior(pair.draws(_DRAWS))
    )
    return Estimate.of(pair, mean_unless_heavy(terms), "Monte Carlo, from the prior")
