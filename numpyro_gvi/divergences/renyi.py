"""Rényi's divergence, by the most exact route that the model and the guide allow."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.conjugates import Vector, gibbs, of_renyi
from numpyro_gvi.divergences.divergence import Divergence, Estimate
from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.mixture_proposal import mixture_renyi
from numpyro_gvi.divergences.pair.coordinates import (
    coordinate_log_prior,
    coordinate_log_q,
    factorised,
    prior_centre,
)
from numpyro_gvi.divergences.pair.grids import Integrand, log_integral, q_bulk
from numpyro_gvi.divergences.pair.requirements import (
    additive_scale,
    is_subsampled,
    log_ratio_at,
    require_unscaled,
)
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.divergences.proposal import log_integral_by_proposal
from numpyro_gvi.divergences.schedule import Schedule, at_step, number_or_schedule
from numpyro_gvi.divergences.smooth_forms import LogOfPower, Smooth
from numpyro_gvi.foundation.gaussians import DENSE_LIMIT, Diagonal, Gaussian, LowRank
from numpyro_gvi.foundation.numerics import box_cox
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.layout import is_real

BY_PROPOSAL = "importance sampling from a learned proposal"
# Closer to 1 than this, dividing by 1 - α costs more float32 digits than KL differs by.
_NEAR_ONE = 5e-4
# A dense guide's leaves cost a Cholesky factorisation at each value of their parents.
_DENSE_LEAVES = 32


class Renyi(Divergence):
    """``log(∫ q^α prior^(1-α)) / (α - 1)``, from the guide to the prior. α = 1 is `KL`.

    Below 1 it discounts a prior that the data contradict, and widens the posterior when they do. Above 1
    it narrows the posterior, and is infinite against many priors. The GVI papers divide it by α.

    Parameters
    ----------
    alpha
        Above 0, or an Optax schedule. 0.5 is usual.

    References
    ----------
    Knoblauch, Jewson and Damoulas (2022), An optimization-centric view on Bayes' rule.

    Examples
    --------
    >>> Renyi(0.5)
    Renyi(alpha=0.5)
    """

    needs_density = handles_scales = True

    def __init__(self, alpha: Any) -> None:
        self.alpha = number_or_schedule(alpha, "alpha", above=0.0)
        # These choose the route, so they are static. A traced α may be anything.
        if isinstance(self.alpha, Schedule):
            low, high = self.alpha.lowest, self.alpha.highest
        else:
            low, high = (0.0, 1.0) if is_traced(alpha) else (self.alpha, self.alpha)
        self._below_one, self._above_one = bool(low < 1 - _NEAR_ONE), bool(high > 1 + _NEAR_ONE)
        self._meets_one = bool(low <= 1 + _NEAR_ONE and high >= 1 - _NEAR_ONE)

    @property
    def well_behaved(self) -> bool:
        return not self._above_one

    @property
    def is_kl(self) -> bool:
        if isinstance(self.alpha, float):
            return abs(self.alpha - 1) <= _NEAR_ONE
        return not self._below_one and not self._above_one

    @property
    def convex(self) -> bool:
        return self.alpha <= 1 + _NEAR_ONE

    @property
    def allows_atoms(self) -> bool:
        return self.alpha < 1 - _NEAR_ONE

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        alpha, value = at_step(self.alpha, pair.occasion.step), self.estimate(pair).value
        return alpha * box_cox(log_ratio_at(pair) - value, alpha - 1), -value

    def conjugate(self, h: Vector, log_prior: Vector) -> tuple[float, Vector]:
        if self.is_kl:
            return gibbs(h, log_prior)
        return of_renyi(float(self.alpha), h, log_prior) if self.convex else super().conjugate(h, log_prior)

    def smooth_form(self, prior: Vector, locations: Callable[[], np.ndarray]) -> Smooth | None:
        if self.allows_atoms:
            return LogOfPower(prior, self.conjugate, float(self.alpha))
        return super().smooth_form(prior, locations)

    def between(self, pair: Pair) -> Estimate:
        if not self._below_one and not self._above_one:
            kl = KL().estimate(pair)
            return Estimate(kl.shares, {site: f"as KL, {route}" for site, route in kl.routes.items()})
        alpha = jnp.maximum(at_step(self.alpha, pair.occasion.step), 1e-3)
        at_one = self._meets_one and jnp.abs(alpha - 1) <= _NEAR_ONE
        safe_alpha = jnp.where(at_one, 0.5, alpha)
        estimates = []
        for component in pair.components():
            estimate = self._of_component(component, safe_alpha).times(additive_scale(component))
            if self._meets_one:
                value = jnp.where(at_one, KL().estimate(component).value, estimate.value)
                estimate = Estimate({component.names: value}, estimate.routes)
            estimates.append(estimate)
        return Estimate.total(estimates)

    def _of_component(self, pair: Pair, alpha: Array) -> Estimate:
        gaussians = pair.gaussians()
        too_wide = (
            gaussians and self._above_one and isinstance(gaussians[0], LowRank) and pair.size > DENSE_LIMIT
        )
        if gaussians and not too_wide:
            return Estimate.of(pair, gaussian_renyi(*gaussians, alpha), "closed form")
        if self._above_one and (of_mixture := mixture_renyi(pair, alpha)) is not None:
            return Estimate.of(pair, of_mixture, "importance sampling from tilted components")
        if factorised(pair):

            def by_coordinate(point: Array) -> Array:
                return alpha * coordinate_log_q(pair, point) + (1 - alpha) * coordinate_log_prior(pair, point)

            return Estimate.of(pair, self._by_quadrature(pair, by_coordinate, alpha), "quadrature")

        leaves = _gaussian_leaves(pair)
        roots = pair.only(name for name in pair.names if name not in leaves)

        def log_integrand(at_roots: Pair) -> Array:
            """At given roots, with the leaves integrated out."""
            value = alpha * at_roots.log_q() + (1 - alpha) * at_roots.log_prior()
            for leaf in (
                replace(pair, inputs=at_roots.inputs, run=at_roots.run).only(leaves, roots.names).components()
            ):
                conditionals = leaf.gaussians()
                assert conditionals is not None
                value += (alpha - 1) * gaussian_renyi(*conditionals, alpha)
            return value

        if roots.size == 1 and factorised(roots):
            value = self._by_quadrature(roots, lambda point: log_integrand(roots.at(point))[None], alpha)
            route = "quadrature"
        elif self._above_one:
            raise pair.refusal(
                "above 1 it can be infinite, which sampling cannot see, and these sites are not independent "
                "or Gaussian enough for a closed form or quadrature. Use an order below 1, or PerSite with "
                "a Gaussian guide."
            )
        else:
            if is_subsampled(pair):
                require_unscaled(pair)
            value = log_integral_by_proposal(roots, log_integrand) / (alpha - 1)
            value, route = jnp.where(alpha < 1, value, jnp.nan), BY_PROPOSAL
        given = f"closed form, given {', '.join(roots.names)}"
        return Estimate(
            {pair.names: value}, {name: given if name in leaves else route for name in pair.names}
        )

    def _by_quadrature(self, pair: Pair, log_integrand: Integrand, alpha: Array) -> Array:
        (centre, spread), kink = q_bulk(pair), prior_centre(pair)
        # A guide that is not Gaussian may have exponential tails.
        reach = spread * (60 / jnp.minimum(alpha, 1) if pair.q_gaussian() is None else 40 / jnp.sqrt(alpha))
        low, high = jnp.minimum(centre - reach, kink), jnp.maximum(centre + reach, kink)
        value = log_integral(log_integrand, low, high, kink).sum() / (alpha - 1)
        if not self._above_one and not self._meets_one:
            return value
        return jnp.where((alpha > 1) & _rises_in_a_tail(pair, log_integrand), jnp.inf, value)


def gaussian_renyi(q: Gaussian, prior: Gaussian, alpha: Any) -> Array:
    relative = q.relative_to(prior)
    blend = relative.blended(1 - alpha)
    value = alpha * blend.mahalanobis(jnp.zeros(q.size)) / 2
    value += jnp.sum(blend.log_scales / (1 - alpha) - relative.log_scales)
    return jnp.where((alpha > 1) & jnp.isnan(value), jnp.inf, value)


def _gaussian_leaves(pair: Pair) -> list[str]:
    """The sites that are Gaussian under both laws once the others are known, and on which none depends."""
    parents = set().union(*map(pair.prior_parents, pair.names), *(piece.parents for piece in pair.pieces))
    leaves = [name for name in pair.names if name not in parents and pair.only([name]).gaussians()]
    roots = pair.only(name for name in pair.names if name not in leaves)
    if not roots.names or not leaves:
        return []
    given_roots = pair.only(leaves, roots.names)
    if not all(leaf.gaussians() for leaf in given_roots.components()):
        return []
    if all(piece.diagonal for piece in given_roots.pieces):
        return leaves
    spread_varies = any(pair.layout.latents[name].spread_parents & set(roots.names) for name in leaves)
    costly = (
        spread_varies and given_roots.size > _DENSE_LEAVES and not isinstance(pair.q_gaussian(), Diagonal)
    )
    return [] if costly or roots.q_gaussian() is None else leaves


def _rises_in_a_tail(pair: Pair, log_integrand: Integrand) -> Array:
    """Whether the integrand grows far out, as it does when the prior's tail is lighter than the guide's."""
    centre, spread = q_bulk(pair)
    unbounded = {
        name: jnp.full(pair.layout.latents[name].size, is_real(pair.run.model.sites[name]["fn"].support))
        for name in pair.names
    }
    # Further than 30 from the centre, a positive site's density overflows whether or not its tail is light.
    far = jnp.where(pair.layout.pack(unbounded, pair.names), jnp.maximum(30.0, 1e4 * spread), 30.0)
    offsets = jnp.array([1.0, -1.0, 0.97, -0.97])[:, None] * far
    outer, inner = jnp.split(jax.lax.stop_gradient(jax.vmap(log_integrand)(centre + offsets)), 2)
    return jnp.any((outer > inner) | (outer == jnp.inf))
