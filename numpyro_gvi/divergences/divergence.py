"""The contract of a divergence, and weights and sums of divergences."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.conjugates import Generator, Vector
from numpyro_gvi.divergences.pair.requirements import require_proper, require_unscaled
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.divergences.schedule import at_step, number_or_schedule
from numpyro_gvi.divergences.smooth_forms import Generated, Relative, Smooth
from numpyro_gvi.errors import GVIError, Refusal, Unavailable
from numpyro_gvi.foundation.pytree import Node, show

#: A bool, as a class's attribute or as a property.
Flag = Any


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
    """The base of all divergences. A subclass defines `between`, and may define the dual's two methods.

    ``0.5 * KL()`` weighs a divergence, ``KL() + MMD()`` adds two, and a weight may be an Optax schedule.

    Examples
    --------
    >>> import jax
    >>> class Jeffreys(Divergence):
    ...     def between(self, pair):
    ...         log_ratio = jax.vmap(lambda point: pair.log_q(point) - pair.log_prior(point))
    ...         return log_ratio(pair.sample_q(32)).mean() - log_ratio(pair.sample_prior(32)).mean()
    >>> 0.5 * Jeffreys()
    0.5 * Jeffreys()
    """

    #: Whether it is convex in q, as the duality theorem needs.
    convex: Flag = True
    #: Whether it charges only a finite amount for mass where the prior has none.
    allows_atoms: Flag = False
    #: Whether it is known to be finite and to give a posterior of a sensible width, so needs no checks.
    well_behaved: Flag = False
    #: Whether it compares rows with each other. Minibatches are then simple random samples.
    couples_rows: Flag = False
    #: Whether `between` itself deals with latents that are scaled or subsampled.
    handles_scales: Flag = False
    #: Whether draws in unconstrained space are too little for it.
    needs_density: Flag = False
    #: Whether it is KL, whose exact optimum is ``prior * exp(-loss / weight)`` even under an improper prior.
    is_kl: Flag = False
    #: If it is an increasing, concave function of KL: that function.
    of_kl: Any = None
    #: If it is the least cost of moving q onto the prior: a function that gives a pair's `Transport`.
    transport: Any = None

    # Lets a NumPy scalar on the left of `*` defer to `__rmul__`.
    __array_ufunc__ = None

    def between(self, pair: Pair) -> Array | Estimate:
        """The divergence from the guide to the prior: one number, exact or an unbiased estimate.

        Raise ``pair.refusal(...)`` where there is none. An `Estimate` also says how it was computed.
        """
        raise GVIError(f"{type(self).__name__} must define between(self, pair).")

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        """The divergence's derivative in q at ``pair.point``, and its mean under q less the divergence.

        These are the adversary's perturbation and its price.
        """
        raise Unavailable(f"no dual is known for {self!r}")

    def conjugate(self, h: Vector, log_prior: Vector) -> tuple[float, Vector]:
        """On a finite set: the largest ``E_q h - D(q ‖ prior)`` over all q, and the q that attains it.

        That q is the exact optimum for the loss ``-h``, so this gives the adversary's gap and `GVI.exact`.
        All is NumPy's float64. Mass that q leaves over is taken to sit where h is highest.
        """
        if self.generator is None:
            cause = "has no conjugate that draws can estimate" if self.convex else "is not convex in q"
            raise Unavailable(f"{self!r} {cause}")
        return self.generator.conjugate(h, log_prior)

    @property
    def has_conjugate(self) -> bool:
        try:
            self.conjugate(np.zeros(2), np.log([0.5, 0.5]))
        except Unavailable:
            return False
        return True

    @property
    def generator(self) -> Generator | None:
        """For an f-divergence, f with its slope and the slope's inverse."""
        return None

    def smooth_form(self, prior: Vector, locations: Callable[[], np.ndarray]) -> Smooth | None:
        """For `finite_game`: the divergence as a function of a vector, with two derivatives."""
        if self.is_kl:
            return Relative(prior)
        return None if self.generator is None else Generated(prior, self.conjugate, self.generator)

    def moving_costs(self, locations: Callable[[], np.ndarray]) -> np.ndarray | float | None:
        """For `finite_game`: the cost of a move from each atom to each, or one cost for all moves."""
        return None

    def estimate(self, pair: Pair) -> Estimate:
        """`between`, where the model and the guide allow it."""
        if not self.is_kl:
            require_proper(pair)
        if not self.handles_scales:
            require_unscaled(pair)
        value = self.between(pair)
        if isinstance(value, Estimate):
            return value
        if jnp.shape(value) != ():
            raise pair.refusal(f"between() must return one number, but it gave shape {jnp.shape(value)}.")
        return Estimate.of(pair, value, "the user's own estimator")

    def priced(self, pair: Pair, perturbation: Callable[[Pair], Array]) -> tuple[Array, Array]:
        """`best_response`, from the perturbation as a function of the pair at a draw."""
        if pair.has_outside_parents:
            raise Unavailable(
                f"{self!r} at {list(pair.names)} is taken given other sites, and its price there has no "
                "closed form"
            )
        mean = pair.scoped(7).over_q(perturbation, pair.draws(256, 2048)).mean()
        return perturbation(pair), mean - self.estimate(pair).value

    def named_estimate(self, pair: Pair) -> Estimate:
        """`estimate`, with this divergence's name on its routes and refusals."""
        if not pair.names and not pair.prior_factors + pair.guide_factors:
            return Estimate({}, {})
        try:
            estimate = self.estimate(pair)
        except Refusal as error:
            raise GVIError(f"{self!r} is refused {error}") from None
        name = type(self).__name__
        return Estimate(
            estimate.shares, {site: f"{name}: {route}" for site, route in estimate.routes.items()}
        )

    def terms(self) -> Iterator["Divergence"]:
        """The plain divergences that this one is made of."""
        yield self

    def summands(self, pair: Any = None) -> Iterator[tuple[Any, "Divergence", Any]]:
        """The weight, the plain divergence and the pair of each term. Schedules need a pair's step."""
        yield 1.0, self, pair

    def joint(self) -> tuple[float, "Divergence"] | None:
        """The weight and the plain divergence, if there is just one, over all latents together."""
        parts = [(float(weight), term) for weight, term, _ in self.summands()]
        if len(parts) == 1 and not isinstance(parts[0][1], Composite):
            return parts[0]
        return (sum(weight for weight, _ in parts), parts[0][1]) if all(t.is_kl for _, t in parts) else None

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

    def estimate(self, pair: Pair) -> Estimate:
        return Estimate.total(
            term.named_estimate(part).times(weight) for weight, term, part in self.summands(pair)
        )

    named_estimate = estimate


class Weighted(Composite):
    """``weight * divergence``."""

    def __init__(self, weight: Any, divergence: Divergence) -> None:
        self.weight = number_or_schedule(weight, "A divergence's weight", above=0.0)
        self.divergence = divergence

    def summands(self, pair: Any = None) -> Iterator[tuple[Any, Divergence, Any]]:
        own = at_step(self.weight, pair and pair.occasion.step)
        return ((own * weight, term, part) for weight, term, part in self.divergence.summands(pair))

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

    def summands(self, pair: Any = None) -> Iterator[tuple[Any, Divergence, Any]]:
        for index, part in enumerate((self.first, self.second)):
            yield from part.summands(pair and pair.scoped(index))

    def terms(self) -> Iterator[Divergence]:
        yield from self.first.terms()
        yield from self.second.terms()

    def strength(self, step: Any) -> Any:
        return jnp.maximum(self.first.strength(step), self.second.strength(step))

    def __repr__(self) -> str:
        return f"{self.first!r} + {self.second!r}"
