"""An integral probability metric whose critic is trained in the same step as the guide."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from numpyro_gvi.divergences.divergence import Estimate
from numpyro_gvi.divergences.metric import Metric
from numpyro_gvi.divergences.pair.grids import mean_unless_heavy
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.keys import stream

_DRAWS = 64
_WIDTH = 32


class IPM(Metric):
    """The largest ``E_q h - E_prior h`` that a learned 1-Lipschitz critic h finds.

    It is a lower bound on `Wasserstein` of order 1, and like it gives a posterior that is too narrow.

    Parameters
    ----------
    critic
        An object with ``init(key, x)`` and ``apply(params, x)``, such as a Flax module, from one vector to
        one number. It is divided by its steepest slope among the draws. The default is a small network
        that is 1-Lipschitz by construction.
    space
        ``"unconstrained"`` or ``"constrained"``: where the critic acts.

    References
    ----------
    Prach and Lampert (2022), Almost-orthogonal layers for efficient general-purpose Lipschitz networks.

    Examples
    --------
    >>> IPM()
    IPM(critic=None, space='unconstrained')
    """

    def __init__(self, critic: Any = None, *, space: str = "unconstrained") -> None:
        if critic is not None and not (hasattr(critic, "init") and hasattr(critic, "apply")):
            raise GVIError(f"A critic needs init(key, x) and apply(params, x), which {critic!r} lacks.")
        self.critic = critic
        super().__init__(space)

    def between(self, pair: Pair) -> Estimate:
        count = pair.draws(_DRAWS)
        x, y = self.in_space(pair, pair.sample_q(count)), self.in_space(pair, pair.sample_prior(count))
        witness = jax.vmap(self.witness(pair, x, y))
        value = witness(x).mean() - witness(y).mean()
        if pair.occasion.precise:
            has_mean = jnp.isfinite(mean_unless_heavy(jnp.linalg.norm(y - x.mean(0), axis=1)))
            value = jnp.where(has_mean, value, jnp.inf)
        return Estimate.of(pair, value, self.route("a lower bound, by a learned critic"))

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        samples = (
            self.in_space(pair, sample(pair.draws(_DRAWS))) for sample in (pair.sample_q, pair.sample_prior)
        )
        critic = self.witness(pair, *samples)
        return self.priced(pair, lambda draw: critic(self.in_space(pair, draw.point[None])[0]))

    def witness(self, pair: Pair, x: Array, y: Array) -> Callable[[Array], Array]:
        """The critic as a function of one point, given draws from the guide and from the prior."""
        size, critic = x.shape[1], _LipschitzNetwork if self.critic is None else self.critic
        params = pair.auxiliary("critic", lambda key: critic.init(key, jnp.zeros(size)))
        # The optimiser descends, and the critic must ascend.
        params = jax.tree.map(lambda leaf: 2 * stop_gradient(leaf) - leaf, params)
        centre = stop_gradient(x.mean(0))
        length = stop_gradient(jnp.mean(jnp.abs(jnp.concatenate([x, y]) - centre)))

        def unsigned(point: Array) -> Array:
            return length * jnp.reshape(critic.apply(params, (point - centre) / length), ())

        # When the guide passes the prior, the critic would push it on until it had learned to turn round.
        # Fresh draws choose its sign at once, and leave the estimate 0 on average at the prior.
        fresh = pair.scoped(1)
        draws = (
            self.in_space(pair, sample(pair.draws(_DRAWS // 2)))
            for sample in (fresh.sample_q, fresh.sample_prior)
        )
        under_q, under_prior = (stop_gradient(jax.vmap(unsigned)(points)).mean() for points in draws)

        def value(point: Array) -> Array:
            return jnp.where(under_q < under_prior, -1.0, 1.0) * unsigned(point)

        if self.critic is None:
            return value
        count = min(len(x), len(y))
        between = x[:count] + jnp.linspace(0, 1, count)[:, None] * (y[:count] - x[:count])
        slopes = jax.vmap(jax.grad(value))(stop_gradient(jnp.concatenate([x, y, between])))
        steepest = jnp.sqrt(jnp.max(jnp.sum(slopes**2, 1)) + 1e-12)
        return lambda point: value(point) / steepest


class _LipschitzNetwork:
    """Layers of spectral norm at most 1, with an activation that only sorts pairs of units."""

    @staticmethod
    def init(key: Array, x: Array) -> list[tuple[Array, Array]]:
        sizes = len(x), _WIDTH, _WIDTH, 1
        layers = []
        for index, shape in enumerate(pairwise(sizes)):
            weights = jax.nn.initializers.orthogonal()(stream(key, index), shape)
            layers.append((weights, jnp.zeros(shape[1])))
        return layers

    @staticmethod
    def apply(layers: list[tuple[Array, Array]], x: Array) -> Array:
        for weights, bias in layers:
            x = x @ _contractive(weights) + bias
            if len(x) > 1:
                first, second = jnp.split(x, 2)
                x = jnp.concatenate([jnp.maximum(first, second), jnp.minimum(first, second)])
        return x


def _contractive(weights: Array) -> Array:
    if weights.shape[0] < weights.shape[1]:
        return _contractive(weights.T).T
    return weights * jax.lax.rsqrt(jnp.abs(weights.T @ weights).sum(0) + 1e-12)
