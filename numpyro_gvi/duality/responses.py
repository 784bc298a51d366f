"""The adversary's best response to a guide: the divergence's derivative in q, as a function of a point."""

from collections.abc import Iterator
from functools import singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.base import Divergence, Sum, Weighted
from numpyro_gvi.divergences.f_divergence import FDivergence, JensenShannon, ReverseKL, TotalVariation
from numpyro_gvi.divergences.ipm import IPM
from numpyro_gvi.divergences.kl import KL, McAllester
from numpyro_gvi.divergences.mmd import MMD
from numpyro_gvi.divergences.per_site import PerSite
from numpyro_gvi.divergences.power import PowerFamily
from numpyro_gvi.divergences.renyi import Renyi
from numpyro_gvi.divergences.requirements import require_unscaled
from numpyro_gvi.divergences.schedule import at_step
from numpyro_gvi.divergences.wasserstein import Wasserstein
from numpyro_gvi.duality.transport import transport
from numpyro_gvi.duality.unavailable import Unavailable
from numpyro_gvi.errors import GVIError
from numpyro_gvi.gaussians import Diagonal
from numpyro_gvi.kernels import RBF, gram
from numpyro_gvi.numerics import box_cox
from numpyro_gvi.tracing.pair import Pair


class Response(NamedTuple):
    """The perturbation at the pair's particle, and the perturbation's price: ``E_q l - D``."""

    value: Array
    price: Any


def weighted_terms(
    divergence: Divergence, pair: Pair, weight: Any = 1.0
) -> Iterator[tuple[Any, Divergence, Pair]]:
    """The weights, the plain divergences and the pairs of which a divergence is the sum."""
    if isinstance(divergence, Weighted):
        yield from weighted_terms(divergence.divergence, pair, weight * at_step(divergence.weight, pair.step))
    elif isinstance(divergence, Sum):
        for index, part in enumerate((divergence.first, divergence.second)):
            yield from weighted_terms(part, pair.scoped(index), weight)
    elif isinstance(divergence, PerSite):
        for part, smaller in divergence.split(pair):
            yield from weighted_terms(part, smaller, weight)
    elif pair.names or pair.prior_factors:
        yield weight, divergence, pair


def best_response(divergence: Divergence, pair: Pair) -> Response:
    if pair.guide_factors:
        raise Unavailable(f"the guide's factors {list(pair.guide_factors)} leave it without a known density")
    value = price = jnp.zeros(())
    for weight, term, part in weighted_terms(divergence, pair):
        response = _response(term, part)
        # A conditional term's price varies with what it is given, and so is part of the perturbation.
        if _is_conditional(part):
            response = Response(response.value - response.price, 0.0)
        value, price = value + weight * response.value, price + weight * response.price
    return Response(value, price)


def _is_conditional(pair: Pair) -> bool:
    parents = set().union(*(pair.layout.latents[name].parents for name in pair.names))
    for piece in pair.pieces:
        parents |= piece.parents | (set() if piece.diagonal else set(piece.latents) & set(pair.given))
    return bool(parents - set(pair.names))


def _log_ratio(pair: Pair) -> Array:
    try:
        require_unscaled(pair)
    except GVIError:
        raise Unavailable(
            "a scale or a minibatch covers a latent site, so the objective is no divergence"
        ) from None
    factors = sum(map(pair.run.model.log_prior, pair.prior_factors))
    return (pair.log_q() - pair.log_prior() if pair.names else jnp.zeros(())) - factors


def _priced(divergence: Divergence, pair: Pair, perturbation: Any) -> Response:
    """For a perturbation, given as a function of a pair at a draw, whose mean needs sampling."""
    if _is_conditional(pair):
        raise Unavailable(
            f"{divergence!r} at {list(pair.names)} is taken given other sites, and its price there has no "
            "closed form"
        )
    mean = pair.scoped(7).over_q(perturbation, pair.draws(256, 2048)).mean()
    return Response(perturbation(pair), mean - divergence.estimate(pair).value)


@singledispatch
def _response(divergence: Divergence, pair: Pair) -> Response:
    raise Unavailable(f"no dual is known for {divergence!r}")


@_response.register
def _of_kl(divergence: KL, pair: Pair) -> Response:
    return Response(_log_ratio(pair), 0.0)


@_response.register
def _of_mcallester(divergence: McAllester, pair: Pair) -> Response:
    kl = pair.scoped(7).over_q(lambda draw: KL().estimate(draw).value, pair.draws(256, 2048)).mean()
    value, slope = jax.value_and_grad(divergence.of_kl)(kl)
    return Response(slope * _log_ratio(pair), slope * kl - value)


@_response.register
def _of_renyi(divergence: Renyi, pair: Pair) -> Response:
    alpha, value = at_step(divergence.alpha, pair.step), divergence.estimate(pair).value
    return Response(alpha * box_cox(_log_ratio(pair) - value, alpha - 1), -value)


@_response.register
def _of_power(divergence: PowerFamily, pair: Pair) -> Response:
    alpha = at_step(divergence.renyi.alpha, pair.step)
    perturbation = divergence.coefficient(alpha) * alpha * box_cox(_log_ratio(pair), alpha - 1)
    return Response(perturbation, (alpha - 1) * divergence.estimate(pair).value)


@_response.register
def _of_reverse_kl(divergence: ReverseKL, pair: Pair) -> Response:
    return Response(-jnp.exp(-_log_ratio(pair)), -1 - divergence.estimate(pair).value)


@_response.register
def _of_jensen_shannon(divergence: JensenShannon, pair: Pair) -> Response:
    return _priced(divergence, pair, lambda draw: (jnp.log(2) + jax.nn.log_sigmoid(_log_ratio(draw))) / 2)


@_response.register
def _of_total_variation(divergence: TotalVariation, pair: Pair) -> Response:
    return _priced(divergence, pair, lambda draw: jnp.sign(_log_ratio(draw)) / 2)


@_response.register
def _of_generator(divergence: FDivergence, pair: Pair) -> Response:
    def slope(draw: Pair) -> Array:
        # With f = (1 + r) h, f' = h + (1 + 1 / r) dh / d log r, which holds its digits for a large r.
        log_ratio = _log_ratio(draw)
        damped, rise = jax.value_and_grad(divergence.damped)(log_ratio)
        direct = jax.grad(divergence.f)(jnp.exp(jnp.clip(log_ratio, -80, 0)))
        return jnp.where(log_ratio > 0, damped + (1 + jnp.exp(-log_ratio)) * rise, direct)

    return _priced(divergence, pair, slope)


@_response.register
def _of_wasserstein(divergence: Wasserstein, pair: Pair) -> Response:
    potential = transport(divergence, pair).potential
    factor = 1.0 if divergence.squared or divergence.order == 1 else 1 / (2 * divergence.estimate(pair).value)
    return _priced(divergence, pair, lambda draw: factor * potential(draw.point))


@_response.register
def _of_mmd(divergence: MMD, pair: Pair) -> Response:
    factor = 2.0 if divergence.squared else 1 / divergence.estimate(pair).value
    gaussians = divergence.gaussians(pair) if type(divergence.kernel) is RBF else None
    samples = [
        divergence.in_space(pair, sample(pair.draws(64, 512)))
        for sample in (pair.sample_q, pair.sample_prior)
    ]

    def witness(draw: Pair) -> Array:
        if gaussians:
            means = [
                divergence.mean_kernel(law, Diagonal(draw.point, jnp.zeros(pair.size))) for law in gaussians
            ]
        else:
            point = divergence.in_space(pair, draw.point[None])
            means = [gram(divergence.kernel, point, sample).mean() for sample in samples]
        return factor * (means[0] - means[1])

    return _priced(divergence, pair, witness)


@_response.register
def _of_critic(divergence: IPM, pair: Pair) -> Response:
    samples = (
        divergence.in_space(pair, sample(pair.draws(64))) for sample in (pair.sample_q, pair.sample_prior)
    )
    critic = divergence.witness(pair, *samples)
    return _priced(divergence, pair, lambda draw: critic(divergence.in_space(pair, draw.point[None])[0]))
