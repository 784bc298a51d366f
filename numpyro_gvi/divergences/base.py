"""The contract of a divergence, and weights and sums of divergences."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.requirements import require_proper, require_unscaled
from numpyro_gvi.divergences.schedule import at_step, number_or_schedule
from numpyro_gvi.errors import GVIError
from numpyro_gvi.pytree import Node, show
from numpyro_gvi.tracing.pair import Pair


@dataclass(frozen=True)
class Estimate:
    """A divergence at one particle.

    Attributes
    ----------
    shares
        The terms of the sum, by the sites that each covers.
    routes
        For each site, how its term is computed.
    """

    shares: dict[tuple[str, ...], Array]
    routes: dict[str, str]

    @classmethod
    def of(cls, pair: Pair, value: Array, route: str) -> "Estimate":
        return cls({pair.names: value}, dict.fromkeys(pair.names, route))

    @classmethod
    def total(cls, estimates: Iterable["Estimate"]) -> "Estimate":
        shares: dict[tuple[str, ...], Array] = {}
        routes: dict[str, str] = {}
        for estimate in estimates:
            shares |= {sites: shares.get(sites, 0.0) + share for sites, share in estimate.shares.items()}
            routes |= {k: f"{routes[k]} + {v}" if k in routes else v for k, v in estimate.routes.items()}
        return cls(shares, routes)

    @property
    def value(self) -> Array:
        return sum(self.shares.values(), jnp.zeros(()))

    def times(self, factor: Any) -> "Estimate":
        return Estimate({sites: factor * share for sites, share in self.shares.items()}, self.routes)

    def mapped(self, pair: Pair, fn: Callable[[Array], Array]) -> "Estimate":
        """A function of the whole, which no longer splits by site."""
        return Estimate({pair.names: fn(self.value)}, self.routes)


class Divergence(Node):
    """The base of all divergences. A subclass defines `between`.

    ``0.5 * KL()`` weighs a divergence, ``KL() + MMD()`` adds two, and a weight may be an Optax schedule.

    Examples
    --------
    ``pair`` offers ``sample_q(count)``, ``sample_prior(count)``, ``log_q(point)``, ``log_prior(point)``
    and ``gaussians()``, over the latents' unconstrained values as one flat vector.

    >>> import jax
    >>> class Jeffreys(Divergence):
    ...     def between(self, pair):
    ...         log_ratio = jax.vmap(lambda point: pair.log_q(point) - pair.log_prior(point))
    ...         return log_ratio(pair.sample_q(32)).mean() - log_ratio(pair.sample_prior(32)).mean()
    >>> 0.5 * Jeffreys()
    0.5 * Jeffreys()
    """

    #: Whether it is known to be finite and to give a posterior of a sensible width, so needs no checks.
    well_behaved: ClassVar[bool] = False
    #: Whether it compares rows with each other. Minibatches are then simple random samples.
    couples_rows: ClassVar[bool] = False

    # Lets a NumPy scalar on the left of `*` defer to `__rmul__`.
    __array_ufunc__ = None

    def between(self, pair: Pair) -> Array:
        """The divergence from the guide to the prior: one number, exact or an unbiased estimate."""
        raise GVIError(f"{type(self).__name__} must define between(self, pair).")

    def estimate(self, pair: Pair) -> Estimate:
        """The value by site, with its routes. Raise ``pair.refusal(...)`` if there is none."""
        require_proper(pair)
        require_unscaled(pair)
        value = self.between(pair)
        if jnp.shape(value) != ():
            raise pair.refusal(f"between() must return one number, but it gave shape {jnp.shape(value)}.")
        return Estimate.of(pair, value, "the user's own estimator")

    def named_estimate(self, pair: Pair) -> Estimate:
        """`estimate`, with this divergence's name on its routes and refusals."""
        if not pair.names and not pair.prior_factors + pair.guide_factors:
            return Estimate({}, {})
        try:
            estimate = self.estimate(pair)
        except GVIError as error:
            if not str(error).startswith("at "):
                raise
            raise GVIError(f"{self!r} is refused {error}") from None
        name = type(self).__name__
        return Estimate(
            estimate.shares, {site: f"{name}: {route}" for site, route in estimate.routes.items()}
        )

    def terms(self) -> Iterator["Divergence"]:
        """The divergences that this one is made of."""
        yield self

    def needs_checks(self) -> bool:
        return not all(term.well_behaved for term in self.terms())

    def strength(self, step: Any) -> Any:
        """Roughly the weight of the prior against that which it has in Bayes' rule. It guides the start."""
        return 1.0

    def __mul__(self, weight: Any) -> "Divergence":
        return Weighted(weight, self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Divergence":
        return Weighted(1 / divisor, self)

    def __add__(self, other: Any) -> "Divergence":
        return Sum(self, checked_divergence(other))

    def __radd__(self, other: Any) -> "Divergence":
        return self if isinstance(other, int) and other == 0 else Sum(checked_divergence(other), self)


def checked_divergence(divergence: Any) -> Divergence:
    if isinstance(divergence, type) and issubclass(divergence, Divergence):
        raise GVIError(f"Pass an instance, {divergence.__name__}(...), and not the class.")
    if not isinstance(divergence, Divergence):
        raise GVIError(f"A divergence is an object such as KL() or Renyi(0.5), not {divergence!r}.")
    return divergence


class Composite(Divergence):
    """A divergence made of others, which name themselves."""

    def named_estimate(self, pair: Pair) -> Estimate:
        return self.estimate(pair)


class Weighted(Composite):
    """``weight * divergence``."""

    def __init__(self, weight: Any, divergence: Divergence) -> None:
        self.weight = number_or_schedule(weight, "A divergence's weight", above=0.0)
        self.divergence = divergence

    def estimate(self, pair: Pair) -> Estimate:
        return self.divergence.named_estimate(pair).times(at_step(self.weight, pair.step))

    def terms(self) -> Iterator[Divergence]:
        return self.divergence.terms()

    def strength(self, step: Any) -> Any:
        return at_step(self.weight, step) * self.divergence.strength(step)

    def __repr__(self) -> str:
        inner = f"({self.divergence!r})" if isinstance(self.divergence, Sum) else repr(self.divergence)
        return f"{show(self.weight)} * {inner}"


class Sum(Composite):
    """``first + second``."""

    def __init__(self, first: Divergence, second: Divergence) -> None:
        self.first, self.second = first, second

    def estimate(self, pair: Pair) -> Estimate:
        parts = enumerate((self.first, self.second))
        return Estimate.total(part.named_estimate(pair.scoped(index)) for index, part in parts)

    def terms(self) -> Iterator[Divergence]:
        yield from self.first.terms()
        yield from self.second.terms()

    def strength(self, step: Any) -> Any:
        return jnp.maximum(self.first.strength(step), self.second.strength(step))

    def __repr__(self) -> str:
        return f"{self.first!r} + {self.second!r}"
