"""The summary and the ArviZ groups of a sampler's draws."""

from typing import Any

import jax
import numpy as np
import scipy
from jax import Array
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import streams
from numpyro_gvi.reporting import groups
from numpyro_gvi.reporting.tables import table_of_draws
from numpyro_gvi.result.checked import Chains
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_weights import SiteRows
from numpyro_gvi.result.site_draws import sites_at


def mixing(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split R-hat and the effective size of each column's ranks, and of their distances from the middle."""
    ranks = scipy.stats.rankdata(np.concatenate(values), axis=0) / (values.shape[0] * values.shape[1] + 1)
    forms = [scipy.special.ndtri(ranks).reshape(values.shape), np.abs(ranks - 0.5).reshape(values.shape)]
    # An element that is constant has neither.
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.fmax(*(split_gelman_rubin(form) for form in forms))
        return r_hat, np.fmin(*(np.abs(effective_sample_size(form)) for form in forms))


@sized_jit(3)
def _groups_at(fitted: Fitted, points: Array, rng_key: Array, wanted: tuple[str, ...]) -> groups.Groups:
    keys = streams(jax.random.split(rng_key)[0], len(points))
    return fitted.in_batches(
        lambda own: groups.groups_at(fitted, fitted.model_at(own[0]), own[1], wanted), (points, keys)
    )


def _by_chain(chains: Chains, tree: Any) -> Any:
    return jax.tree.map(
        lambda leaf: np.asarray(leaf).reshape(*chains.points.shape[:2], *leaf.shape[1:]), tree
    )


def chains_table(fitted: Fitted, chains: Chains) -> Any:
    points = np.concatenate(chains.points)
    sites = sites_at(fitted, points)
    names = [name for name in fitted.layout.drawn if name not in fitted.layout.discrete]
    table = table_of_draws(sites, names, len(points))
    r_hat, ess = mixing(np.dstack([sites[k].reshape(*chains.points.shape[:2], -1) for k in names]))
    return table.assign(mcse=table["sd"] / np.sqrt(ess), ess=ess, r_hat=r_hat)


def chain_datasets(
    fitted: Fitted,
    chains: Chains,
    rng_key: Array,
    rows: dict[str, SiteRows],
    dimensions: groups.Dimensions,
    wanted: tuple[str, ...] = groups.DRAWN,
    prior_draws: int = 1000,
) -> dict[str, Any]:
    import xarray as xr

    points = np.concatenate(chains.points)
    by_row = len(set(wanted) & set(groups.DRAWN[-3:]))
    if (needed := by_row * points.itemsize * len(points) * fitted.layout.rows) > groups.MOST_BYTES:
        raise GVIError(
            f"{len(points):,} draws for each of {fitted.layout.rows:,} rows would take "
            f"{needed / 2**30:.0f} GB. Ask for fewer with num_samples, or use sample()."
        )
    drawn = _by_chain(chains, _groups_at(fitted, points, rng_key, wanted))
    if of_the_prior := tuple(name for name in groups.OF_THE_PRIOR if name in wanted):
        drawn |= groups.drawn_groups(fitted, rng_key, prior_draws, of_the_prior)
    found = groups.datasets(fitted, drawn, rows, dimensions)
    statistics = {name: (("chain", "draw"), values) for name, values in chains.statistics.items()}
    found["sample_stats"] = xr.Dataset(
        statistics, dict(zip(("chain", "draw"), map(np.arange, chains.points.shape), strict=False))
    )
    return found
