"""A model in which a few groups may be wild: their prior becomes a mixture with a very wide law.

In units of the prior's spread, a wild value is ``sinh(u)`` with u Normal. Its density falls nearly as
``1 / distance``, which no change of the spread can raise. So a wild group pulls on neither the spread nor the
centre, whereas under Student's t it pulls on the spread as hard as ν sound groups do, for any distance.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.tracing.model_run import is_continuous_latent
from numpyro_gvi.tracing.wide_prior import Doubting
from numpyro_gvi.tracing.wrappers import element_mask, innermost, over_event, typical_value

#: The prior chance that a group is wild, which it then is as likely as not at 3.4 sds from the centre. At
#: 0.01, two groups in twenty that lie 8 sds out still double the spread.
WILD_SHARE = 0.05
# The sd of u. A group 1,000 sds out then pulls on the spread less than a third as hard as a sound one.
_REACH = 5.0
_LOCATION_SCALE = (dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)


def _centre_and_spread(base: dist.Distribution) -> tuple[Array, Array]:
    """In unconstrained space. A vector's spread is a Cholesky factor."""
    if isinstance(base, dist.MultivariateNormal):
        return base.loc, base.scale_tril
    if isinstance(base, _LOCATION_SCALE):
        return base.loc, base.scale
    if base.event_shape:
        raise NotImplementedError
    transform, has_moments = biject_to(base.support), jnp.isfinite(base.variance)
    centre = transform.inv(jnp.where(has_moments, base.mean, typical_value(base)))
    slope = jnp.exp(transform.log_abs_det_jacobian(centre, transform(centre)))
    return centre, jnp.where(has_moments, jnp.sqrt(jnp.where(has_moments, base.variance, 1.0)) / slope, 1.0)


class Contaminated(dist.Distribution):
    """``base``, but for a share of wild values. Those that are ``freed`` are wild for certain."""

    # The layout reads from these which latents set the spread.
    arg_constraints: ClassVar[Any] = {"loc": constraints.real, "scale": constraints.positive}
    pytree_data_fields = ("base", "loc", "scale", "freed")

    def __init__(self, base: dist.Distribution, freed: Any = None) -> None:
        self.base, self.freed = base, freed
        self.loc, self.scale = _centre_and_spread(base)
        shape = jnp.broadcast_shapes(base.batch_shape, () if freed is None else freed.shape)
        super().__init__(shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.base.support

    @property
    def has_rsample(self) -> bool:
        return self.base.has_rsample

    @property
    def mean(self) -> Array:
        """That of the sound values, by which a start is placed."""
        return jnp.broadcast_to(typical_value(self.base), self.shape())

    def standardised(self, value: Array) -> Array:
        """In the spread's units, with the event on a last axis even if it is one number."""
        offset = biject_to(self.support).inv(value) - self.loc
        if not self.event_shape:
            return (offset / self.scale)[..., None]
        root = jnp.broadcast_to(self.scale, offset.shape + self.event_shape)
        return solve_triangular(root, offset[..., None], lower=True)[..., 0]

    def _log_parts(self, value: Array) -> tuple[Array, Array]:
        z, transform = self.standardised(value), biject_to(self.support)
        # The offset keeps the gradient finite at the centre.
        radius, size = jnp.sqrt(jnp.sum(z**2, -1) + 1e-12), z.shape[-1]
        u = jnp.arcsinh(radius)
        wild = -((u / _REACH) ** 2) / 2 - size * math.log(_REACH * math.sqrt(2 * math.pi))
        wild += (size - 1) * jnp.log(u / radius) - jnp.log1p(radius**2) / 2
        wild -= (
            jnp.log(jnp.diagonal(self.scale, 0, -2, -1)).sum(-1) if self.event_shape else jnp.log(self.scale)
        )
        wild -= transform.log_abs_det_jacobian(transform.inv(value), value)
        return math.log1p(-WILD_SHARE) + self.base.log_prob(value), math.log(WILD_SHARE) + wild

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        sound, wild = self._log_parts(value)
        mixed = jnp.logaddexp(sound, wild)
        return mixed if self.freed is None else jnp.where(self.freed, wild - math.log(WILD_SHARE), mixed)

    def soundness(self, value: Array) -> Array:
        """The chance that this value came from ``base``."""
        sound, wild = self._log_parts(value)
        return jax.nn.sigmoid(sound - wild)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        keys, shape = jax.random.split(key, 3), sample_shape + self.batch_shape
        u = _REACH * jax.random.normal(keys[0], shape + (self.event_shape or (1,)))
        length = jnp.sqrt(jnp.sum(u**2, -1, keepdims=True) + 1e-12)
        z = u / length * jnp.sinh(length)
        offset = jnp.sum(self.scale * z[..., None, :], -1) if self.event_shape else self.scale * z[..., 0]
        is_wild = jax.random.bernoulli(keys[1], WILD_SHARE, shape)
        is_wild = over_event(is_wild if self.freed is None else is_wild | self.freed, self.event_dim)
        # A sound draw's gradient must not meet a wild one's overflow.
        wild = biject_to(self.support)(self.loc + jnp.where(is_wild, offset, 0.0))
        return jnp.where(is_wild, wild, self.base.expand(self.batch_shape).sample(keys[2], sample_shape))


class Tolerant(Messenger):
    """The model, with a `Contaminated` prior at the named sites and at the latents of the named plates."""

    def __init__(
        self, fn: Callable[..., Any], names: tuple[str, ...], freed: dict[str, Any] | None = None
    ) -> None:
        self.names, self.freed = names, freed or {}
        self._met: dict[str, None] = {}
        super().__init__(fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._met = {}
        returned = super().__call__(*args, **kwargs)
        if unknown := [name for name in self.names if name not in self._met]:
            raise GVIError(
                f"outlying_groups names {unknown}, but the continuous latents and their plates are "
                f"{list(self._met)}. A reparameterised site goes by its new name."
            )
        return returned

    def process_message(self, msg: dict[str, Any]) -> None:
        if not is_continuous_latent(msg):
            return
        own = dict.fromkeys([*(frame.name for frame in msg["cond_indep_stack"]), msg["name"]])
        self._met |= own
        if not any(name in own for name in self.names):
            return
        fn, bare = msg["fn"], innermost(msg["fn"])
        try:
            if element_mask(fn) is not True or fn.shape() == bare.event_shape:
                raise NotImplementedError
            freed = self.freed.get(msg["name"])
            law = Contaminated(bare, freed[..., 0] if freed is not None and bare.event_shape else freed)
        except NotImplementedError:
            raise GVIError(
                f"outlying_groups cannot widen the {type(bare).__name__} prior of {msg['name']!r}. It needs "
                "an unmasked prior for each group: a MultivariateNormal, or a law of one number that has a "
                "mean and a variance. Name the sites that have one, in place of their plate."
            ) from None
        elements = fn.shape()[: len(fn.shape()) - bare.event_dim]
        msg["fn"] = law.expand(elements).to_event(fn.event_dim - bare.event_dim)


def tolerant(model: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    """The same object for the same model and names, so that its compiled programs are reused."""
    if not names or not callable(model):
        return model
    plain = sound(model)
    return remembered(("tolerant", id(plain), names), lambda: Tolerant(plain, names))


def sound(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model with the priors that its author wrote."""
    return sound(model.fn) if isinstance(model, Tolerant | Doubting) else model


def outlying_names(model: Callable[..., Any]) -> tuple[str, ...]:
    model = model.fn if isinstance(model, Doubting) else model
    return model.names if isinstance(model, Tolerant) else ()
