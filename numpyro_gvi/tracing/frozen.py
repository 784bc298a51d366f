"""A model, traced once: the data and the latents' values go in, and every site comes out.

The Python function may read globals that are rebound later. What it computed when it was bound stays here.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from numpyro_gvi.foundation.compiling import exact_products
from numpyro_gvi.foundation.jaxprs import with_own_constants
from numpyro_gvi.foundation.keys import fixed_key, stream, typed
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model_run import to_support
from numpyro_gvi.tracing.plates import Sites

_INERT = (jax.Array, np.generic, bool, int, float, str, type, type(None), slice, np.dtype)


class _Hole(NamedTuple):
    place: int


def _mapped(part: Any, fn: Callable[[Any], Any]) -> Any:
    """With ``fn`` of each array and hole, at any depth. What holds none stays the very same object."""
    if isinstance(part, jax.core.Tracer | _Hole | np.ndarray):
        return fn(part)
    if isinstance(part, _INERT) or (
        inspect.isfunction(part) and part.__module__.startswith("numpyro.") and not part.__closure__
    ):
        return part
    if isinstance(part, weakref.ref):  # A transform's cache of its inverse.
        return None
    if isinstance(part, dict):
        return {name: _mapped(item, fn) for name, item in part.items()}
    if isinstance(part, list | tuple):
        items = [_mapped(item, fn) for item in part]
        return type(part)(*items) if hasattr(part, "_fields") else type(part)(items)
    if not isinstance(part, Distribution | Transform | Constraint):
        raise TypeError(f"A {type(part).__name__} may hold anything.")
    held = _mapped(vars(part), fn)
    if all(held[name] is old for name, old in vars(part).items()):
        return part
    twin = copy.copy(part)
    vars(twin).update(held)
    return twin


class Frozen:
    """``run_with(data, key, values)`` is the model's one run. A site that holds a function is an error."""

    def __init__(
        self, run_with: Callable[[Data, Array, dict[str, Array]], Sites], data: Data, layout: Layout
    ) -> None:
        def computed(data: Data, key: Array, values: dict[str, Array]) -> list[Array]:
            arrays: list[Array] = []

            def hole(array: Any) -> Any:
                if isinstance(array, np.ndarray):
                    return array.copy()
                arrays.append(array)
                return _Hole(len(arrays) - 1)

            sites = run_with(data, key, values).items()
            self._sites = _mapped(
                {k: site for k, site in sites if site["type"] in ("sample", "deterministic", "plate")}, hole
            )
            return arrays

        self._latents, dtype = layout.latents, jnp.result_type(float)
        self._blank = {name: np.zeros(latent.shape, dtype) for name, latent in layout.latents.items()}
        with exact_products():
            traced = jax.make_jaxpr(computed)(data, fixed_key(), self._blank)
        self.traced = with_own_constants(traced)
        self.compute = jaxpr_as_fun(self.traced)

    def value_of(self, name: str, results: list[Any]) -> Any:
        """A site's value, from the results of the trace."""
        value = self._sites[name]["value"]
        return results[value.place] if isinstance(value, _Hole) else value

    def _at(self, data: Data, key: Array, values: dict[str, Array]) -> Sites:
        given = {
            name: jnp.asarray(values.get(name, blank), blank.dtype) for name, blank in self._blank.items()
        }
        key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else typed(key)
        arrays = self.compute(*map(jnp.asarray, data), key, *jax.tree.leaves(given))
        return _mapped(self._sites, lambda own: arrays[own.place] if isinstance(own, _Hole) else own)

    def sites(
        self,
        data: Data,
        key: Array,
        values: dict[str, Array],
        unconstrained: dict[str, Array],
        others: Callable[[dict[str, Any]], Array | None] | None,
    ) -> Sites | None:
        """As `BoundModel.run` takes them. None if a ``scan``'s latent needs its own law, step by step."""
        known, latents = {name: values[name] for name in self._latents if name in values}, self._latents
        known |= {
            k: to(point) for k, point in unconstrained.items() if (to := latents[k].transform) is not None
        }
        if any(jnp.shape(value) != latents[name].shape for name, value in known.items()):
            return None
        # Each pass gives the laws of the latents whose parents are known.
        while waiting := [name for name in latents if name not in known]:
            if not (ready := [name for name in waiting if latents[name].parents <= set(known)]):
                return None
            sites = self._at(data, key, known)
            for name in ready:
                site, shape = sites[name], latents[name].shape
                if name in unconstrained:
                    known[name] = to_support(site)(unconstrained[name])
                elif others is not None:
                    known[name] = jnp.broadcast_to(others(site), shape)  # type: ignore[arg-type]
                else:
                    rows = shape[: len(shape) - site["fn"].event_dim]
                    known[name] = site["fn"].expand(rows).sample(stream(key, 300 + [*latents].index(name)))
        return self._at(data, key, known)
