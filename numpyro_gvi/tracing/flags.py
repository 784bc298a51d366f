"""Integers that are read as flags. ``~`` turns 0 and 1 into -1 and -2, and both of those count as true.

NumPyro casts flags and masks to booleans as it builds a distribution, so they are marked before it does.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.extend.core import jaxpr_as_fun

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.jaxprs import equations, rewritten
from numpyro_gvi.foundation.numerics import differ
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.arguments import as_array
from numpyro_gvi.tracing.wrappers import CENSORINGS

_NAMES = ("censored", "left_censored", "right_censored", "mask")


class MisreadFlags(GVIError):
    """No other reading of the arguments may be tried after it, as NumPy's ``~`` would go unseen."""

    @classmethod
    def at(cls, name: str, rows: str) -> "MisreadFlags":
        return cls(
            f"Site {name!r} depends on a flag or mask that is neither true nor false in {rows}. On integers, "
            "~ turns 0 and 1 into -1 and -2, which both count as true. Make booleans by a comparison: "
            "`died == 0` for `~died`, or `status == 1` for other codes. A missing flag needs its row dropped."
        )


@jax.jit
def _read_as_flags(numbers: Array) -> Array:
    return numbers != 0


def _marked(flags: Any) -> Any:
    """The same flags, unless they may be other than 0 and 1."""
    numbers = flags if isinstance(flags, jax.Array) else as_array(flags)
    if not hasattr(numbers, "dtype") or numbers.dtype == bool:
        return flags
    is_sound = not is_traced(numbers) and np.isin(numbers, (0, 1)).all()
    return flags if is_sound else _read_as_flags(numbers)


def with_marked_flags(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Distribution | None:
    """A censored or masked distribution whose flags the jaxpr shows; None if there is nothing to show."""
    if kind not in (*CENSORINGS, dist.MaskedDistribution):
        return None
    places = [*args[:1], *map(_marked, args[1:])]
    names = {name: _marked(value) if name in _NAMES else value for name, value in kwargs.items()}
    pairs = zip((*places, *names.values()), (*args, *kwargs.values()), strict=True)
    return None if all(new is old for new, old in pairs) else kind(*places, **names)


def _as_meant(equation: Any) -> Callable[[Array], Array] | None:
    """The logical ``not`` of an array of 0 and 1, and the other reading of a number that is neither."""
    if equation.primitive.name == "not" and equation.outvars[0].aval.dtype != bool:
        return lambda x: jnp.where(jnp.all((x == 0) | (x == 1)), 1 - x, ~x)
    if equation.params.get("name") == "_read_as_flags":
        return lambda x: x == 1
    return None


def has_doubtful_flags(traced: Any) -> bool:
    return any(map(_as_meant, equations(traced)))


def misread(fn: Callable[[Any], Any], inputs: Any) -> Any:
    """Which elements of ``fn(inputs)`` depend on it. None do for ``~a & b``, which is right on 0 and 1."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(inputs)
    given, meant = (
        jaxpr_as_fun(own)(*jax.tree.leaves(inputs)) for own in (traced, rewritten(traced, _as_meant))
    )
    changes = [
        differ(new, old) | (jnp.isfinite(new) != jnp.isfinite(old))
        for new, old in zip(meant, given, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), changes)
