"""The Kullback-Leibler divergence, and McAllester's function of it."""

import math
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.divergences.conjugates import Best, Vector, gibbs, of_mcallester
from numpyro_gvi.divergences.divergence import Divergence, Estimate
from numpyro_gvi.divergences.pair.requirements import guide_is_masked, log_ratio_at, shared_scale
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.gaussians import (
    DENSE_LIMIT,
    LOG_SQRT_2PI,
    Diagonal,
    Gaussian,
    Triangular,
    take,
    whiten,
)
from numpyro_gvi.foundation.pytree import is_traced, number
from numpyro_gvi.tracing.wrappers import element_mask, innermost


class KL(Divergence):
    """``E_q log(q / prior)``. With `LogLoss` it gives standard variational inference.

    It is the only divergence that is defined, up to a constant, for an improper prior.

    Examples
    --------
    >>> 0.1 * KL()
    0.1 * KL()
    """

    well_behaved = handles_scales = needs_density = is_kl = True

    def between(self, pair: Pair) -> Estimate:
        estimates = [_of_piece(part) for part in pair.parts()]
        for name in pair.guide_factors:
            estimates.append(Estimate({(name,): pair.run.guide.log_density((name,))}, {name: "guide factor"}))
        for name in pair.prior_factors:
            estimates.append(Estimate({(name,): -pair.run.model.log_prior(name)}, {name: "prior factor"}))
        return Estimate.total(estimates)

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        return log_ratio_at(pair), 0.0

    def conjugate(self, h: Vector, log_prior: Vector) -> Best:
        return gibbs(h, log_prior)


class McAllester(Divergence):
    """``sqrt(n / 2) (sqrt(KL + C) - sqrt(C))``, with ``C = log(2 sqrt(n) / delta)``.

    With a loss between 0 and 1, minimising the objective minimises McAllester's PAC-Bayes bound.

    Parameters
    ----------
    n
        The number of rows.
    delta
        The probability with which the bound may fail.

    References
    ----------
    McAllester (1999), PAC-Bayesian model averaging.

    Examples
    --------
    >>> McAllester(100)
    McAllester(n=100, delta=0.05)
    """

    convex, needs_density = False, True

    def __init__(self, n: Any, delta: Any = 0.05) -> None:
        self.n = number(n, "n", at_least=1.0)
        self.delta = number(delta, "delta", above=0.0)
        if not is_traced(delta) and delta >= 1:
            raise GVIError(f"delta is a probability and must be below 1, but it is {delta:g}.")

    def of_kl(self, kl: Array) -> Array:
        constant = math.log(2) + jnp.log(self.n) / 2 - jnp.log(self.delta)
        # A sampled KL can fall below 0.
        kl = jnp.maximum(kl, -constant / 2)
        return jnp.sqrt(self.n / 2) * kl / (jnp.sqrt(kl + constant) + jnp.sqrt(constant))

    def between(self, pair: Pair) -> Estimate:
        pair.refuse_mixture()
        return KL().estimate(pair).mapped(pair, lambda kl: self.of_kl(kl if pair.given else pair.average(kl)))

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        kl = pair.scoped(7).over_q(lambda draw: KL().estimate(draw).value, pair.draws(256, 2048)).mean()
        value, slope = jax.value_and_grad(self.of_kl)(kl)
        return slope * log_ratio_at(pair), slope * kl - value

    def conjugate(self, h: Vector, log_prior: Vector) -> Best:
        return of_mcallester(float(self.n), float(self.delta), h, log_prior)


def gaussian_kl(q: Gaussian, prior: Gaussian) -> Array:
    relative = q.relative_to(prior)
    return jnp.sum((relative.loc**2 + relative.sd**2 - 1) / 2 - relative.log_scales)


def _of_piece(part: Pair) -> Estimate:
    """The terms of the sites that one piece of the guide draws."""
    if part.pieces[0].point:
        return _as_numpyro(part)
    scale, q = shared_scale(part), part.q_gaussian()
    if scale is None or guide_is_masked(part):
        return _as_numpyro(part)
    if q is not None:
        return Estimate.total(_of_gaussian_site(part, q, name) for name in part.names).times(scale)
    name = part.names[0]
    if part.pieces[0].kind == "direct" and _has_conditional(part, name):
        guide, model = part.run.guide.sites[name], part.run.model.sites[name]
        laws = innermost(guide["fn"]), innermost(model["fn"])
        if element_mask(model["fn"]) is True and laws[0].event_shape == laws[1].event_shape:
            batch = jnp.shape(model["value"])[: jnp.ndim(model["value"]) - laws[1].event_dim]
            with suppress(NotImplementedError):
                value = jnp.broadcast_to(dist.kl_divergence(*laws), batch).sum()
                return Estimate.of(part, scale * value, _closed_form(part, name))
    return Estimate.of(part, scale * (part.log_q() - part.log_prior()), "Monte Carlo")


def _has_conditional(part: Pair, name: str) -> bool:
    """Whether the site can be integrated out with its prior's parents held at their draws."""
    piece, parents = part.pieces[0], part.prior_parents(name)
    alone = name not in parents | piece.parents and (piece.diagonal or not parents)
    return alone and part.can_condition(name)


def _closed_form(part: Pair, name: str) -> str:
    conditional = part.layout.latents[name].parents or part.pieces[0].parents
    return "closed form, given draws of its parents" if conditional else "closed form"


def _of_gaussian_site(part: Pair, q: Gaussian, name: str) -> Estimate:
    single, own = part.only([name]), part.layout.indices([name], part.names)
    earlier = part.names[: part.names.index(name)]
    if (
        isinstance(q, Triangular)
        and q.size <= DENSE_LIMIT
        and set() < part.prior_parents(name) <= set(earlier)
    ):
        # A correlated guide has a Gaussian law of the site given its parents too.
        conditionals = part.only([name], earlier).gaussians() if part.can_condition(name) else None
        if conditionals:
            return Estimate.of(single, gaussian_kl(*conditionals), _closed_form(part, name))
    entropy = jnp.sum(take(q.log_scales, own)) + len(own) * (0.5 + LOG_SQRT_2PI)
    prior = single.prior_gaussian() if _has_conditional(part, name) else None
    if isinstance(prior, Diagonal):
        spread = jnp.sum((take(q.sd, own) / prior.scale) ** 2)
    elif prior is not None and isinstance(q, Diagonal):
        spread = jnp.sum(whiten(prior, jnp.diag(take(q.sd, own))) ** 2)
    elif prior is not None and q.size <= DENSE_LIMIT:
        spread = jnp.sum(whiten(prior, take(q.tril, own)) ** 2)
    else:
        return Estimate.of(single, -entropy - single.log_prior(), "Monte Carlo, with the exact entropy")
    value = spread / 2 - prior.log_prob(take(q.loc, own)) - entropy
    return Estimate.of(single, value, _closed_form(part, name))


def _as_numpyro(part: Pair) -> Estimate:
    """The ELBO's own formula, which gives a meaning to any scales and masks."""
    piece, model = part.pieces[0], part.run.model
    if piece.latents != part.names and not piece.point:
        raise part.refusal(
            "a scale or a mask covers a part of what the guide draws together. Use AutoNormal."
        )
    value = part.run.guide.log_density(part.names if piece.point else piece.sites)
    for name in part.names:
        if model.is_imputed(name) and not guide_is_masked(part):
            value -= model.log_joint_prior([name]) - model.log_jacobian(name).sum()
        else:
            value -= model.log_prior(name)
    return Estimate.of(part, value, "minus the log-prior, at a point" if piece.point else "Monte Carlo")
