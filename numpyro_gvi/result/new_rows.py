"""The weights that a fit would give to rows that it has not seen."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.keys import fixed_key, stream, streams
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.losses.survival import with_limits
from numpyro_gvi.objective import Objective, Setting
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_weights import site_rows
from numpyro_gvi.result.serving import Serving
from numpyro_gvi.tracing.data_checks import check_data
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.predictive import replicate, sampled_sites
from numpyro_gvi.tracing.program import Program

# The predictive density is a mean over so many draws: to a tenth, where groups lie 30 noise sds apart.
_DRAWS = 4096
# The mean over so many new values of a row gives the typical weight to about 3%.
_REPLICATES = 128


def new_weights(serving: Serving, objective: Objective) -> dict[str, np.ndarray]:
    model, layout = serving.model, serving.model.layout
    objective.check_sites(layout)
    check_data(model, serving.data, serving.columns, objective.integrated_sites(layout))
    # A loss's weight by row is for the rows of the fit, and changes no row's pull against a typical one.
    objective = objective.with_losses(
        layout, {k: loss.replace(weight=1.0) for k, loss in objective.losses(layout).items()}
    )
    if serving.fresh:
        return _against_the_predictive(serving, objective)
    program = Program(model, serving.trained.guide, serving.data).whole(serving.data)
    rows = site_rows(Fitted(program, objective, serving.data, Setting(serving.trained.params, {}, {}, 0)))
    return {name: site.weights for name, site in rows.items()}


def _as_scored(loss: Loss, site: Observation) -> Observation:
    """With limits in place of flags, so that a replicate is scored as censored only if it is."""
    if isinstance(loss, DensityPowerLoss):
        return with_limits(site, free_of_units=loss.weighting != "fixed")[0]
    # The log-loss gives any row the weight 1, even one that has no replicates.
    return replace(site, distribution=dist.Normal().expand(site.shape), value=jnp.zeros(site.shape))


def _against_the_predictive(serving: Serving, objective: Objective) -> dict[str, np.ndarray]:
    """A row's predictive density to the loss's power, over the mean of that for typical rows.

    At one draw of a new group's effect nearly all its rows are outliers, so the effect is integrated out.
    """
    model, layout = serving.model, serving.model.layout
    names = () if layout.joins_rows else sampled_sites(model)
    losses = {name: loss for name, loss in objective.losses(layout).items() if name in names}
    for name, loss in losses.items():
        if not isinstance(loss, DensityPowerLoss | LogLoss):
            raise GVIError(
                f"The weights of new groups are defined for the log-, β- and γ-losses, but {name!r} has "
                f"{loss!r}. Compare the rows with the draws of predict."
            )
    powers = {name: getattr(loss, "power", 0.0) for name, loss in losses.items()}

    def weights(inputs: tuple, key: Array) -> dict[str, Array]:
        def sites_at(key: Array) -> dict[str, Observation]:
            run = model.run(inputs[0], inputs[2], stream(key, 1), serving.latents(inputs, key), others=None)
            return {name: _as_scored(loss, run.observations[name]) for name, loss in losses.items()}

        def replicates(key: Array) -> dict[str, Array]:
            sites = enumerate(sites_at(key).items(), 2)
            return {name: replicate(site, stream(key, place)) for place, (name, site) in sites}

        given, typical = sites_at(key), jax.vmap(replicates)(streams(stream(key, 0), _REPLICATES))
        values = {
            name: jnp.concatenate([jnp.broadcast_to(given[name].value, drawn.shape[1:])[None], drawn])
            for name, drawn in typical.items()
        }

        def add(sums: dict[str, Array], key: Array) -> tuple[dict[str, Array], None]:
            sites = sites_at(key)
            terms = {
                k: jax.vmap(lambda y, k=k: replace(sites[k], value=y).log_prob())(values[k]) for k in sums
            }
            return jax.tree.map(jnp.logaddexp, sums, terms), None

        empty = {name: jnp.full((1 + _REPLICATES, *site.shape), -jnp.inf) for name, site in given.items()}
        found = {}
        for name, log_density in jax.lax.scan(add, empty, streams(stream(key, 1), _DRAWS))[0].items():
            powered = jnp.where(powers[name] == 0, 0.0, powers[name] * log_density)
            relative = _REPLICATES * jnp.exp(powered[0] - logsumexp(powered[1:], 0))
            found[name] = jnp.where(given[name].mask, relative, jnp.nan)
        return found

    return jax.tree.map(np.array, serving.compute(weights, fixed_key()))
