"""``jit`` with as much optimisation as a program's size repays.

On a small model nearly all of a first fit is the compiler's time. On a CPU, turning its optimisations down
makes it two to four times as fast.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax

from numpyro_gvi.pytree import is_traced
from numpyro_gvi.sharding import replication

# In rows times coordinates, and in rows plus coordinates.
_TINY, _SMALL = 5_000, 100_000


@cache
def _options(level: int) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {"xla_backend_optimization_level": level}
    # The older emitters compile sooner and run no slower, but not every JAX has them.
    with_older_emitters = options | {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0).lower().compile(with_older_emitters)
    except jax.errors.JaxRuntimeError:
        return options
    return with_older_emitters


def sized_jit(*static_argnums: int, repeated: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function whose first argument has a ``layout``. ``repeated`` marks an inner loop."""

    def decorate(fn: Callable[..., Any]) -> Any:
        @cache
        def jitted(level: int | None, results: Any = None) -> Any:
            options = None if level is None else _options(level)
            return jax.jit(fn, static_argnums=static_argnums, compiler_options=options, out_shardings=results)

        @wraps(fn)
        def call(*args: Any) -> Any:
            work = args[0].layout.rows * (args[0].layout.size + 1) + args[0].layout.size ** 2
            # Inside a caller's trace, only the caller may choose options.
            leaves = jax.tree.leaves(args)
            if is_traced((leaves, jax.device_put(0))):
                return jitted(None)(*args)
            results = replication(leaves)
            if results is not None or args[0].layout.rows + args[0].layout.size > _SMALL:
                return jitted(None, results)(*args)
            # A program that runs once repays less, as its products of matrices go to a library anyway.
            return jitted(2 if repeated and work > _TINY else int(repeated or work > _TINY))(*args)

        return call

    return decorate
