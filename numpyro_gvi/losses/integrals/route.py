"""A way to compute one distribution's power integral, and the table of them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import GVIError

CLOSED_FORM = "closed form"
FINITE_SUM = "finite sum"
STABLE_SUM = "stable sum"
QUADRATURE = "quadrature"


class Route(NamedTuple):
    """How ``log I`` is computed. Building one computes nothing.

    Attributes
    ----------
    log_integral
        ``(power, rng_key) -> log I``, broadcastable to the batch shape.
    is_sampled
        Whether the result is the log of an unbiased estimate.
    log_nonzero_part
        For a count, ``power -> log`` of the sum without its term at 0, if that needs no subtraction.
    """

    name: str
    log_integral: Callable[[Any, Array], Array]
    is_sampled: bool = False
    log_nonzero_part: Callable[[Any], Array] | None = None


class NoRouteError(GVIError):
    """A distribution has no power integral. The message gives the cause and the remedy."""


Rule = Callable[[Any], Route]
Formula = TypeVar("Formula", bound=Callable[[Any, Any], Any])

_RULES: dict[type, Rule] = {}
_USERS: set[type] = set()


def rule(*families: type) -> Callable[[Rule], Rule]:
    """Register a function that picks the route for these classes."""

    def register(pick: Rule) -> Rule:
        _RULES.update(dict.fromkeys(families, pick))
        return pick

    return register


def formula(*families: type, name: str = CLOSED_FORM) -> Callable[[Formula], Formula]:
    """Register ``(distribution, power) -> log I`` for these classes."""

    def register(log_integral: Formula) -> Formula:
        rule(*families)(lambda d: Route(name, lambda power, _: log_integral(d, power)))
        return log_integral

    return register


def registered_rule(family: type) -> Rule | None:
    """The nearest ancestor's rule, unless ``log_prob`` was overridden on the way there."""
    for ancestor in family.__mro__:
        if ancestor in _RULES:
            return _RULES[ancestor]
        if "log_prob" in vars(ancestor):
            break
    return None


def has_users_formula(family: type) -> bool:
    """Whether the class's rule came from `register_power_integral`."""
    return any(registered_rule(family) is _RULES[own] for own in _USERS & _RULES.keys())


def register_power_integral(family: type, log_integral: Callable[[Any, Any], Any] | None = None) -> Any:
    """Give a distribution class a closed form for ``log ∫ p^(1+power)``.

    Register it before the first fit: a compiled fit keeps the route that it was compiled with.
    Subclasses inherit the formula unless they override ``log_prob``. The class is then always scored on
    the data's own scale, even if its support is bounded.

    Parameters
    ----------
    family
        A subclass of ``numpyro.distributions.Distribution``.
    log_integral
        ``(distribution, power) -> array`` that broadcasts to the batch shape: the **log** of the
        integral, and ``inf`` where that diverges. ``power`` may be traced, and may be 0.
        Leave it out to use this function as a decorator.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> class Ramp(dist.Distribution):
    ...     support = dist.constraints.unit_interval
    ...     def log_prob(self, value):
    ...         return jnp.log(2 * value)
    >>> @register_power_integral(Ramp)
    ... def ramp(distribution, power):
    ...     return (1 + power) * jnp.log(2) - jnp.log(2 + power)
    """
    if not (isinstance(family, type) and issubclass(family, dist.Distribution)):
        raise GVIError(
            f"register_power_integral needs a Distribution class, but it got {family!r}. For a "
            "function such as Bernoulli, pass the class that it returns, such as BernoulliLogits."
        )
    _USERS.add(family)
    register = formula(family)
    return register if log_integral is None else register(log_integral)
