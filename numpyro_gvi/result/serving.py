"""A fitted guide with other arguments of its model: predictions, and the weights of new rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_gvi.errors import GVIError, attempt
from numpyro_gvi.foundation.keys import fixed_key, stream, streams
from numpyro_gvi.result.fitted import in_batches
from numpyro_gvi.tracing.arguments import Data, Template, arrays_in
from numpyro_gvi.tracing.autoguides import hand_written
from numpyro_gvi.tracing.closures import refresh_closures
from numpyro_gvi.tracing.data_checks import check_integers
from numpyro_gvi.tracing.fingerprint import call_compiled
from numpyro_gvi.tracing.model import BoundModel, first_reading
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.predictive import fresh_sites, guide_draw, predict_once, sampled_sites, sites_given
from numpyro_gvi.tracing.program import Params
from numpyro_gvi.tracing.row_names import Columns, row_labels

# Two paths of ten coin flips are the same once in 1,000. So many paths are never all the same.
_PATHS = 32


class Trained(NamedTuple):
    """What a live posterior and a loaded one both have."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    params: Params
    #: Arguments on which the guide runs as it did in the fit, if there are any.
    own: tuple[Template, Data] | None
    #: The model on the fit's data, where those are at hand.
    fitted_to: tuple[BoundModel, Data] | None = None


@dataclass(frozen=True)
class Serving:
    """The model on new arguments, over all their rows."""

    trained: Trained
    model: BoundModel
    data: Data
    columns: Columns
    #: The sites that are drawn from the model though the guide or the data have values for them.
    fresh: frozenset[str]
    #: The guide's arguments: the model's, or the fit's if it cannot run on those.
    guide_reads: tuple[Template, Data]

    @property
    def inputs(self) -> tuple[Data, Data, Params]:
        return self.data, self.guide_reads[1], self.trained.params

    def latents(self, inputs: tuple[Data, Data, Params], rng_key: Array) -> Params:
        """A draw of the latents that keep their posterior."""
        call = self.guide_reads[0].fill(inputs[1])
        drawn = guide_draw(self.trained.guide, call, self.model, inputs[2], rng_key)
        return {name: value for name, value in drawn.items() if name not in self.fresh}

    def site_at(self, name: str, inputs: tuple[Data, Data, Params], rng_key: Array) -> Observation:
        """An observed site, at a draw of the latents."""
        latents = self.latents(inputs, rng_key)
        run = self.model.run(inputs[0], inputs[2], stream(rng_key, 1), latents, others=None)
        return run.observations[name]

    @property
    def kept(self) -> Params:
        """The shapes of `latents`."""
        return jax.eval_shape(self.latents, self.inputs, fixed_key())

    def compute(self, fn: Callable[..., Any], rng_key: Array) -> Any:
        """``fn(inputs, rng_key)``, compiled."""
        return call_compiled(fn, self.inputs, rng_key)


def serve(trained: Trained, args: Any, kwargs: dict[str, Any], afresh: tuple[str, ...]) -> Serving:
    refresh_closures(trained.model, trained.guide)
    columns = row_labels(args, kwargs)

    def build(bound: BoundModel, data: Data) -> Serving:
        model = bound.whole
        serving = Serving(trained, model, data, columns, fresh_sites(model, afresh), (model.template, data))
        # A guide's parameters have the size of the fit's groups, so it may fail on another number of them.
        if afresh and trained.own is not None and isinstance(attempt(lambda: serving.kept), Exception):
            serving = replace(serving, guide_reads=trained.own)
        _check_shapes(serving)
        check_integers(model, data, columns)
        return serving

    return first_reading(build, trained.model, args, kwargs, hand_written(trained.guide))[0]


def _check_shapes(serving: Serving) -> None:
    sites = sampled_sites(serving.model)
    for name, value in serving.kept.items():
        # NumPyro itself draws the steps of a scan that go beyond those of the fit.
        if name in sites and not sites[name].is_scanned and sites[name].shape != value.shape:
            raise GVIError(
                f"Latent site {name!r} has shape {sites[name].shape} for these arguments, but its posterior "
                f"has shape {value.shape}. Keep its size as in the fit, or draw new groups with "
                f"posterior.afresh({(*sites[name].plates, name)[0]!r})."
            )


def _has_fitted_rows(serving: Serving) -> bool:
    """Whether the arguments are those of the fit, or some of them."""
    if serving.trained.fitted_to is None:
        return False
    model, data = serving.trained.fitted_to
    old, new = (arrays_in(*each) for each in ((model.template, data), (serving.model.template, serving.data)))
    return all(
        serving.model.layout.shapes.get(k) == model.layout.shapes[k] for k in model.layout.discrete
    ) and all(
        any(np.allclose(array, own, 1e-6, 0, equal_nan=True) for own in old if own.shape == array.shape)
        for array in new
    )


def predict(serving: Serving, rng_key: Array, count: int) -> dict[str, Array]:
    model, fresh = serving.model, serving.fresh
    infers = bool(model.layout.discrete) and not fresh and not set(model.layout.discrete) <= set(serving.kept)
    fitted_to = serving.trained.fitted_to if infers and _has_fitted_rows(serving) else None
    states = model.layout.hidden_states
    if infers and states and (fitted_to is not None or model.layout.observed):
        raise GVIError(
            f"The discrete site {states[0]!r} is in a scan, where it cannot be drawn given the data. For "
            f"fresh paths from the fitted parameters, call posterior.afresh({states[0]!r}).predict."
        )

    def draws(inputs: Any, key: Array) -> dict[str, Array]:
        def draw(key: Array) -> dict[str, Array]:
            known = inputs[2] | serving.latents(inputs, key)
            if fitted_to is not None:
                discrete = fitted_to[0].discrete_given(fitted_to[1], known, stream(key, 2))
                return predict_once(model, inputs[0], known | discrete, fresh, key) | discrete
            found = predict_once(model, inputs[0], known, fresh, key)
            if infers and model.layout.observed:
                # New rows' data say what their latents are, but must not enter their own prediction.
                discrete = model.discrete_given(inputs[0], known, stream(key, 2))
                given = predict_once(model, inputs[0], known | discrete, fresh, key) | discrete
                found |= {name: value for name, value in given.items() if name not in model.layout.observed}
            return found

        return in_batches(model.layout, draw, streams(jax.random.split(key)[0], count))

    return serving.compute(draws, rng_key)


def paths(serving: Serving) -> dict[str, str]:
    """For each site that a scan predicts, what its draws are."""
    scanned = {name: site for name, site in sampled_sites(serving.model).items() if site.is_scanned}
    if not scanned:
        return {}
    states, found = set(scanned) & set(serving.kept), {}
    for name in (name for name in scanned if name not in states):
        if name in serving.fresh or not scanned[name].is_observed:
            found[name] = "fresh path" + ", given the fitted states" * bool(states)
        else:
            found[name] = "given the fitted states and the earlier data" if states else "one step ahead"
    asked = [name for name in scanned if name in serving.fresh]
    if asked and all(scanned[name].is_observed for name in asked) and not _feeds_back(serving, asked):
        remedy = (
            f"name the states too, as in afresh({min(states)!r})" if states else "carry that value forward"
        )
        raise GVIError(
            f"No step of the scan depends on what numpyro.sample returned at {asked} before it, so there is "
            f"no fresh path to follow. For one, {remedy}."
        )
    return found


def _feeds_back(serving: Serving, names: list[str]) -> bool:
    def laws(inputs: Any, key: Array) -> Any:
        values = inputs[2] | serving.latents(inputs, key)

        def on_a_path(key: Array) -> list[Any]:
            sites = sites_given(serving.model, inputs[0], values, serving.fresh, key)
            return jax.tree.leaves([sites[name]["fn"] for name in names])

        return jax.lax.map(on_a_path, streams(key, _PATHS))

    return any(np.any(leaf != leaf[0]) for leaf in jax.device_get(serving.compute(laws, fixed_key())))
