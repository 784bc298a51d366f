"""What a file must hold so that a fitted guide can be drawn from without the training data."""

import math
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_gvi.fitting.fitted import Fitted, draw_sites
from numpyro_gvi.keys import fixed_key
from numpyro_gvi.storage.outline import bind_outline, families, is_scalar, outline_of, probe
from numpyro_gvi.tracing.program import Program

_MOST_DRAWS, _MOST_NUMBERS = 10_000, 10**7


def guide_kind(guide: Any) -> str | None:
    """None stands for the default guide."""
    return None if guide is None else getattr(guide, "__name__", type(guide).__name__)


def record_of(fitted: Fitted, guide: Any, static_kwargs: dict[str, Any]) -> dict[str, Any]:
    """``guide`` is the one that the user gave, or None."""
    layout, found = fitted.layout, {}
    jax.eval_shape(lambda fitted: found.update(families(fitted.run(fitted.program.centre()).model)), fitted)
    record = {
        "guide": guide_kind(guide),
        "values": fitted.setting.params,
        "mutable": list(fitted.program.mutable_shapes),
        "families": found,
        "latents": list(layout.latents),
        "axes": layout.axes,
        "static_kwargs": {name: value for name, value in static_kwargs.items() if is_scalar(value)},
        "omitted_kwargs": [name for name, value in static_kwargs.items() if not is_scalar(value)],
        "outline": None,
        "draws": None,
    }
    drawn = jax.device_get(draw_sites(fitted, fixed_key(), 4, False))
    # Run on ones, a model may fail in any way of its own. The file then holds draws.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        outline = outline_of(fitted.program.model.template.fill(fitted.data))
        program, data = bind_outline(fitted.program.model.fn, guide, outline)
        if _variables(program) == _variables(fitted.program):
            densities = {k: float(v) for k, v in probe(program, data, fitted.setting.params).items()}
            record |= {"outline": outline, "probe": densities}
            blind = replace(fitted, program=program.whole(data), data=data)
            again = jax.device_get(draw_sites(blind, fixed_key(), 4, False))
            same = [name for name in drawn if _agree(drawn[name], again[name])]
            if set(layout.latents) <= set(same):
                return record | {"sites": same}
    # A deterministic site that is larger than all the latents is one of rows, and would give the data away.
    sites = [k for k, value in drawn.items() if k in layout.latents or value[0].size <= layout.size]
    return record | {"sites": sites, "draws": _draws(fitted, sites, drawn)}


def _variables(program: Program) -> Any:
    return jax.tree.flatten((program.param_shapes, program.mutable_shapes))


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, 1e-5, 0, equal_nan=True)


def _draws(fitted: Fitted, sites: list[str], drawn: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    size = sum(math.prod(drawn[name].shape[1:]) for name in sites)
    count = int(np.clip(_MOST_NUMBERS // max(size, 1) // 100 * 100, 100, _MOST_DRAWS))
    return jax.device_get(draw_sites(fitted, fixed_key(), count, False, tuple(sites)))
