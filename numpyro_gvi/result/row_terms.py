"""A fit's loss as a sum over rows, for the reports that ask what one row does."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.schedule import frozen_at
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.numerics import differ
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.ksd import KSDLoss
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.autoguides import laplace_in
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.observations import Observation


def require_spread(fitted: Fitted, what: str) -> None:
    if points := fitted.program.pieces.points:
        raise GVIError(
            f"{what} needs a posterior, but the guide is a point at {sorted(points)}. Leave it out."
        )


def require_smooth_guide(fitted: Fitted, what: str) -> None:
    if laplace_in(fitted.program.guide) is not None:
        raise GVIError(
            f"{what} needs a guide whose spread was fitted, as a Laplace guide's is not. Leave it out."
        )
    if any(piece.components for piece in fitted.program.pieces.pieces):
        raise GVIError(
            f"{what} is of first order about one mode, and would miss how AutoMixture's weights respond. "
            "Use a guide that is no mixture."
        )


def require_rows(fitted: Fitted, what: str) -> None:
    """Refuse a fit whose rows cannot be told apart. ``what`` is the subject of the message."""
    layout = fitted.layout
    if layout.joins_rows:
        raise GVIError(
            f"{what} needs a loss for each row, but the sum over the discrete sites {list(layout.discrete)} "
            "joins the rows. Write the likelihood as a MixtureSameFamily."
        )
    if layout.plates:
        raise GVIError(
            f"{what} needs all rows of plate {layout.plates[0].name!r}, but the model's arguments hold only "
            "a minibatch. Pass all the data, and cut it with numpyro.subsample."
        )
    if not layout.size:
        raise GVIError(f"{what} needs a posterior, but the model has no continuous latent site.")
    require_spread(fitted, what)
    for name, loss in fitted.losses.items():
        if loss.couples_rows and not isinstance(loss, KSDLoss):
            raise GVIError(
                f"{what} needs each row's part in the loss, but {type(loss).__name__} joins the rows of "
                f"{name!r} in a way that is unknown. Use KSDLoss, or a loss that sums over rows."
            )


def data_site(fitted: Fitted, var_name: str | None, what: str) -> str:
    """The observed site that the user named, or the only one."""
    if fitted.layout.joins_rows:
        require_rows(fitted, what)
    sites = [name for name in fitted.losses if not fitted.layout.observed[name].is_factor]
    if not sites:
        raise GVIError(f"{what} needs an observed distribution, but {list(fitted.losses)} are factors.")
    return chosen_site(sites, var_name, what)


def chosen_site(sites: list[str], var_name: str | None, what: str) -> str:
    if var_name is None and len(sites) == 1:
        return sites[0]
    if var_name is None or var_name not in sites:
        raise GVIError(
            f"{what} looks at one observed site. Pass one of {sites} as var_name, not {var_name!r}."
        )
    return var_name


def kl_weight(fitted: Fitted) -> float | None:
    """λ, if the divergence is λ KL."""
    joint = frozen_at(fitted.objective.divergence, int(fitted.setting.step)).joint()
    return joint[0] if joint and joint[1].is_kl else None


def follows_bayes_rule(fitted: Fitted) -> bool:
    """Whether the objective is the plain ELBO's."""
    return (
        kl_weight(fitted) == 1
        and not fitted.program.pieces.points
        and all(
            (isinstance(loss, LogLoss) or (isinstance(loss, DensityPowerLoss) and loss.power == 0))
            and np.all(np.asarray(loss.weight) == 1)
            for loss in fitted.losses.values()
        )
    )


def row_parts(fitted: Fitted, run: ModelRun, rng_key: Array) -> dict[str, Array]:
    """For each site, the derivative of the whole loss in the log of each row's weight. They sum to it."""
    rows = fitted.rows(run, rng_key)
    return {name: _parts(fitted.losses[name], site, losses.values) for name, (site, losses) in rows.items()}


def row_shares(loss: Loss, site: Observation) -> Array:
    """Each row's share of the site's weight."""
    weights = jnp.broadcast_to(jnp.where(site.mask, loss.row_weights(site), 0.0), site.shape)
    return weights / jnp.maximum(weights.sum(), jnp.finfo(weights.dtype).tiny)


def _parts(loss: Loss, site: Observation, values: Array) -> Array:
    values = jnp.where(site.mask, values, 0.0) * site.scale
    # A row stands on both sides of its pairs, and the sum over pairs is divided by the total weight.
    return 2 * values - row_shares(loss, site) * values.sum() if loss.couples_rows else values


@sized_jit(1)
def is_simulated(fitted: Fitted, name: str) -> Array:
    run = fitted.run(fitted.program.centre()).model
    first, second = (row_parts(fitted, run, fixed_key(seed))[name] for seed in (0, 1))
    return jnp.any(differ(first, second))
