"""A posterior as the groups of ArviZ's schema."""

from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import stream, streams
from numpyro_gvi.reporting.labels import OTHER_CHAIN, ExportNames, relabelled, storable
from numpyro_gvi.result.checked import Check
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_terms import follows_bayes_rule, kl_weight
from numpyro_gvi.result.row_weights import SiteRows
from numpyro_gvi.tracing.in_turn import JOINT
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.predictive import replicate
from numpyro_gvi.tracing.program import Noise
from numpyro_gvi.tracing.top_level import top_level
from numpyro_gvi.tracing.wrappers import innermost, over_event

Groups = dict[str, dict[str, Any]]

OF_THE_PRIOR = ("prior", "prior_predictive")
#: The groups that have draws; the last three for each row.
DRAWN = ("posterior", *OF_THE_PRIOR, "log_prior", "posterior_predictive", "log_likelihood", "pointwise_loss")
MOST_BYTES = 8 * 2**30
# The whole loss of each draw, which `datasets` puts beside the log-likelihood.
_LOSS = "minus_loss"
_PLAIN_LOO_IS_WRONG = "NotBayesRule: az.loo and az.waic are wrong for these draws. Use posterior.loo(rng_key)"


def site_values(layout: Layout, run: ModelRun) -> dict[str, Array]:
    return {name: jnp.asarray(run.sites[name]["value"]) for name in layout.drawn}


def groups_at(fitted: Fitted, run: ModelRun, rng_key: Array, wanted: tuple[str, ...]) -> Groups:
    """One draw's entry in these groups. The compiler drops the work of the others."""
    run = fitted.completed(run, rng_key)
    by_row = fitted.by_rows(partial(_groups_of_rows, fitted), run, rng_key)
    found = by_row | {"posterior": site_values(fitted.layout, run)}
    if "log_prior" in wanted:
        found["log_prior"] = _log_priors(fitted, run)
    if "log_likelihood" in wanted:
        found[_LOSS] = {_LOSS: fitted.loss(run, rng_key)}
    return {name: found[name] for name in found if name in (*wanted, _LOSS)}


def _log_priors(fitted: Fitted, run: ModelRun) -> dict[str, Array]:
    """Only the top-level ones, as a power of a prior that pools groups is another model."""
    sites = (run.sites[name] for name in top_level(fitted.program.model))
    factors = {name: run.log_prior(name) for name in fitted.objective.prior_factors}
    return {site["name"]: site["fn"].log_prob(site["value"]) for site in sites} | factors


def _replicates(run: ModelRun, rng_key: Array) -> dict[str, Array]:
    found = {}
    for index, (name, site) in enumerate(run.observed_sites.items()):
        # As in `predict`, a vector that the loss read value by value is drawn whole.
        if JOINT in run.sites.get(name, ()):
            site = Observation.of(name, run.sites[name][JOINT], site.value)
        if not site.is_factor:
            with suppress(NotImplementedError):
                found[name] = replicate(site, stream(rng_key, 50 + index))
    return found


def _groups_of_rows(fitted: Fitted, run: ModelRun, rng_key: Array) -> Groups:
    groups: Groups = {"posterior_predictive": _replicates(run, rng_key)}
    groups |= {"log_likelihood": {}, "pointwise_loss": {}}
    for name, (site, losses) in fitted.rows(run, rng_key).items():
        # A sum over discrete latents that joins the rows is the log-likelihood of them all.
        if site.is_factor and not fitted.layout.joins_rows:
            continue
        groups["pointwise_loss"][name] = jnp.where(site.mask, losses.values, 0.0)
        if getattr(innermost(site.distribution), "is_normalized", True):
            with suppress(NotImplementedError):
                groups["log_likelihood"][name] = jnp.where(site.mask, site.log_prob(), 0.0)
    return groups


@sized_jit(2, 3, passes=lambda fitted, key, count, _: count * fitted.loss_cost)
def _draws(fitted: Fitted, rng_key: Array, count: int, wanted: tuple[str, ...]) -> Groups:
    def from_guide(noise: Noise) -> Groups:
        return groups_at(fitted, fitted.run(noise).model, noise.key, wanted)

    def from_prior(key: Array) -> Groups:
        run = fitted.program.model.run(
            fitted.data, fitted.setting.params, key, others=None, sum_discrete=False
        )
        found = {"prior": site_values(fitted.layout, run), "prior_predictive": _replicates(run, key)}
        return {name: own for name, own in found.items() if name in wanted}

    guide_key, prior_key = jax.random.split(rng_key)
    groups = fitted.over_draws(from_guide, guide_key, count) if set(wanted) - set(OF_THE_PRIOR) else {}
    if set(wanted) & set(OF_THE_PRIOR) and not fitted.improper_sites:
        with suppress(NotImplementedError):
            groups |= fitted.in_batches(from_prior, streams(prior_key, count))
    return groups


def drawn_groups(fitted: Fitted, rng_key: Array, count: int, wanted: tuple[str, ...]) -> Groups:
    """The groups that have draws, with leading axes of one chain and ``count`` draws."""
    shapes = jax.tree.leaves(jax.eval_shape(lambda fitted: _draws(fitted, rng_key, count, wanted), fitted))
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in shapes)
    if needed > MOST_BYTES:
        raise GVIError(
            f"{count:,} draws for each of {fitted.layout.rows:,} rows would take {needed / 2**30:.0f} GB. "
            f"Lower num_samples to {max(1, count * MOST_BYTES // needed):,}, or ask for the latents "
            'alone with groups="posterior".'
        )
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], _draws(fitted, rng_key, count, wanted))


class Dimensions:
    """Names for the sites' axes, from the plates or from the user, and coordinates for them."""

    def __init__(
        self, site_axes: dict[str, Any], coords: Any, dims: Any, indices: dict[str, np.ndarray | None]
    ) -> None:
        unknown = [name for name in dims or {} if name not in site_axes]
        if unknown:
            raise GVIError(f"dims names {unknown}, but the sites are {list(site_axes)}.")
        self.names, self.exported = {}, ExportNames(site_axes)
        for name, axes in site_axes.items():
            given = list((dims or {}).get(name, ()))
            if len(given) > len(axes):
                raise GVIError(f"dims gives {name!r} the axes {given}, but it has only {len(axes)}.")
            self.names[name] = [
                self.exported.axis(f"{name}_dim_{i}" if axis is None else axis)
                for i, axis in enumerate([*axes[: len(axes) - len(given)], *given])
            ]
        self._given = {self.exported.axes.get(k, k): np.asarray(own) for k, own in (coords or {}).items()}
        self.coords = {self.names[name][0]: index for name, index in indices.items() if index is not None}
        self.coords |= self._given

    def labelled(self, labels: list[str], *, unconstrained: bool = False) -> list[str]:
        """The names of elements, with the labels of ``coords`` in place of their positions."""
        return relabelled(labels, self.names, self._given, unconstrained)

    def dataset(self, arrays: dict[str, np.ndarray], leading: tuple[str, ...] = ()) -> Any:
        import xarray as xr

        ordered = [name for name in self.names if name in arrays]
        variables = {k: ((*leading, *self.names[k])[: arrays[k].ndim], arrays[k]) for k in ordered}
        variables |= {k: (leading, total) for k, total in arrays.items() if k not in self.names}
        sizes: dict[str, int] = {}
        for name, (axes, values) in variables.items():
            for axis, size in zip(axes, values.shape, strict=True):
                if sizes.setdefault(axis, size) != size or axes.count(axis) > 1:
                    raise GVIError(
                        f"{axis!r} names two axes of {name!r}, or axes of different sizes. Give each its own "
                        "name, as a plate or with dims."
                    )
        dataset = xr.Dataset({self.exported.site(name): own for name, own in variables.items()})
        for name, size in dataset.sizes.items():
            if len(self.coords.get(name, range(size))) != size:
                raise GVIError(
                    f"coords gives {name!r} {len(self.coords[name])} labels, but it has size {size}."
                )
        return dataset.assign_coords(
            {k: (k, *storable(self.coords.get(k, np.arange(n)))) for k, n in dataset.sizes.items()}
        )


@sized_jit()
def _values_and_masks(fitted: Fitted) -> dict[str, tuple[Array, Array]]:
    run = fitted.program.run(fitted.data, fitted.setting.params, fitted.program.centre(), sum_discrete=False)
    return {
        name: (
            jnp.broadcast_to(site.value, site.shape + site.distribution.event_shape),
            over_event(site.mask, site.distribution.event_dim),
        )
        for name, site in run.model.observed_sites.items()
        if not site.is_factor
    }


def _observed_data(fitted: Fitted) -> dict[str, np.ndarray]:
    found = jax.device_get(_values_and_masks(fitted))
    return {
        k: values if mask.all() else np.where(mask, values, np.nan) for k, (values, mask) in found.items()
    }


def datasets(
    fitted: Fitted, drawn: Groups, rows: dict[str, SiteRows], dimensions: Dimensions, with_data: bool = True
) -> dict[str, Any]:
    drawn, leading = dict(drawn), ("chain", "draw")
    # Only under KL is the optimum a product of prior and loss, whose powers reweight the draws.
    loss, weight = drawn.pop(_LOSS, None), None if fitted.program.pieces.points else kl_weight(fitted)
    if weight is None:
        drawn.pop("log_prior", None)
    groups = {name: dimensions.dataset(arrays, leading) for name, arrays in drawn.items() if arrays}
    if not follows_bayes_rule(fitted):
        # ArviZ cannot reweight draws that have no `chain`. Before it finds that out it refuses a second
        # variable, and quotes its name. Both hold after netCDF.
        if "log_likelihood" in groups:
            renamed = groups["log_likelihood"].rename(chain=OTHER_CHAIN)
            groups["log_likelihood"] = renamed.assign({_PLAIN_LOO_IS_WRONG: 0.0})
        if loss and weight:
            name = _LOSS + "_" * (_LOSS in dimensions.names)
            total = dimensions.dataset({name: -loss[_LOSS] / weight}, leading)
            groups["log_likelihood"] = (
                groups.get("log_likelihood", total).merge(total).assign({_PLAIN_LOO_IS_WRONG: 0.0})
            )
    if with_data and (observed := _observed_data(fitted)):
        groups["observed_data"] = dimensions.dataset(observed)
    if rows:
        groups["observation_weights"] = dimensions.dataset(
            {name: site.weights for name, site in rows.items()}
        )
    return {"posterior": groups.pop("posterior"), **groups} if "posterior" in groups else groups


def check_group(check: Check) -> dict[str, Any]:
    import xarray as xr

    columns = {name: ("element", getattr(check, name)) for name in ("shift", "width")}
    attrs = {"check_status": check.status, "check_method": check.method}
    return {"check": xr.Dataset(columns, {"element": list(check.labels)}, attrs)} if check.labels else {}


def group_weights_dataset(levels: dict[str, tuple[np.ndarray, Any]]) -> Any:
    import xarray as xr

    names = ExportNames(f"{name}_weight" for name in levels)
    weights = {names.site(f"{name}_weight"): (names.axis(name), own) for name, (own, _) in levels.items()}
    labels = {names.axis(name): storable(np.asarray(own)) for name, (_, own) in levels.items()}
    return xr.Dataset(weights, {axis: (axis, *own) for axis, own in labels.items()})
