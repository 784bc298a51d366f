"""What a file must hold so that a fitted guide can be drawn from without the training data."""

import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np

from numpyro_gvi.errors import attempt
from numpyro_gvi.foundation.archive import Leaves
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.default import STAGE
from numpyro_gvi.reporting.live import Live
from numpyro_gvi.reporting.tables import rows_of_sites
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.site_draws import draw_sites
from numpyro_gvi.storage.anonymous import anonymous
from numpyro_gvi.storage.likeness import likeness_of
from numpyro_gvi.storage.loss_record import choices_of
from numpyro_gvi.storage.outline import Outline, bind_outline, derived, families, is_scalar, outline_of
from numpyro_gvi.tracing.contamination import outlying_names, sound
from numpyro_gvi.tracing.in_turn import names_in_turn
from numpyro_gvi.tracing.program import Program
from numpyro_gvi.tracing.row_names import label_text
from numpyro_gvi.tracing.wide_prior import doubted_names

_MOST_DRAWS, _MOST_NUMBERS = 10_000, 10**7


def guide_kind(guide: Any) -> str | None:
    """None stands for the default guide."""
    return None if guide is None else getattr(guide, "__name__", type(guide).__name__)


def content_of(live: Live) -> dict[str, Any]:
    live = anonymous(live)
    page, request, chains = (
        live.page(),
        live.result.problem.request,
        live.result.is_refined and live.result.chains,
    )
    record = _record_of(live.result.fitted, request.guide, request.static_kwargs)
    # A deterministic site may hold data that the model closes over, so a file has no number of one.
    summary = rows_of_sites(live.summary, record["latents"])
    return {
        "record": record,
        "headers": live.result.problem.headers,
        "status": live.status,
        "notes": list(map(str, live.notes)),
        "codes": [getattr(note, "code", None) for note in live.notes],
        "check": asdict(live.check),
        "params": {k: v for k, v in live.params.items() if k not in record["values"]},
        "estimators": live.estimators,
        "losses": live.losses,
        "state": Leaves(jax.tree.leaves(live.state)),
        "loss_weights": live.loss_weights,
        "observation_weights": live.observation_weights() if live.has_data else None,
        "group_weights": {k: [own, _plain(labels)] for k, (own, labels) in live.group_weights.items()},
        "summary": {"data": summary.to_numpy(), "index": list(summary.index), "columns": list(summary)},
        "chains": len(chains.points) if chains else None,
        "description": live.description,
        "labels": live.user_labels(list(live.summary.index)),
        "heading": page.heading,
        "paragraphs": page.paragraphs,
        **choices_of(live.result, live.loss),
    }


def _plain(labels: np.ndarray) -> list[Any]:
    return labels.tolist() if labels.dtype.kind in "biuf" else list(map(label_text, labels))


def _record_of(fitted: Fitted, guide: Any, static_kwargs: dict[str, Any]) -> dict[str, Any]:
    """``guide`` is the one that the user gave, or None."""
    layout, model, params = fitted.layout, fitted.program.model, fitted.setting.params
    outlined = attempt(lambda: outline_of(fitted.program, fitted.data))
    outline = None if isinstance(outlined, Exception) else outlined
    record = {
        "guide": guide_kind(guide),
        "outlying_groups": list(outlying_names(model.fn)),
        "doubted_priors": list(doubted_names(model.fn)),
        "read_in_turn": list(names_in_turn(sound(model.fn))),
        "values": params,
        "mutable": [name for name in fitted.program.mutable_shapes if name != STAGE],
        "families": families(model),
        "latents": list(layout.latents),
        "axes": layout.axes,
        "static_kwargs": {name: value for name, value in static_kwargs.items() if is_scalar(value)},
        "omitted_kwargs": [name for name, value in static_kwargs.items() if not is_scalar(value)],
        "outline": None,
        "draws": None,
        "likeness": likeness_of(model.fn, outline, params),
    }
    # Discrete latents are drawn given the data, and deterministic sites may depend on them.
    drawn = jax.device_get(
        draw_sites(fitted, fixed_key(), 4, False, tuple(layout.latents) if layout.discrete else None)
    )
    latents = {name: drawn[name] for name in layout.latents}

    def on_ones(outline: Outline) -> dict[str, Any]:
        program, data = bind_outline(model.fn, guide, outline, params)
        if _variables(program) != _variables(fitted.program) or families(program.model) != record["families"]:
            return {}
        record.update(outline=outline)
        return draw_sites(
            replace(fitted, program=program.whole(data), data=data), fixed_key(), 4, False, tuple(drawn)
        )

    def alike(draw: Callable[[Outline], dict[str, Any]]) -> list[str]:
        """The sites that are drawn alike without the data. On ones, a model may fail in any way."""
        with warnings.catch_warnings(action="ignore"):
            again: Any = attempt(lambda: jax.device_get(draw(outline)) if outline else {})
        return [] if isinstance(again, Exception) else [k for k in drawn if _agree(drawn[k], again.get(k))]

    sites = alike(on_ones)
    if record["outline"] is not None and set(latents) <= set(sites):
        return record | {"sites": sites}
    names = [name for name in drawn if name not in latents]
    sites = alike(lambda own: derived(model.fn, own, params, latents, names)) if names else []
    held = {"sites": [*latents, *sites], "draws": _draws(fitted, list(latents), drawn)}
    return record | held | {"derived_on": outline if sites else None}


def _variables(program: Program) -> Any:
    return jax.tree.flatten((program.param_shapes, program.mutable_shapes))


def _agree(first: np.ndarray, second: np.ndarray | None) -> bool:
    return (
        second is not None
        and first.shape == second.shape
        and np.allclose(first, second, 1e-5, 0, equal_nan=True)
    )


def _draws(fitted: Fitted, sites: list[str], drawn: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    size = sum(math.prod(drawn[name].shape[1:]) for name in sites)
    count = int(np.clip(_MOST_NUMBERS // max(size, 1) // 100 * 100, 100, _MOST_DRAWS))
    return jax.device_get(draw_sites(fitted, fixed_key(), count, False, tuple(sites)))
