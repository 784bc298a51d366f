"""The PAC-Bayes bound on the risk of a bounded loss."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from scipy.special import rel_entr

from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.pair.requirements import require_proper, require_unscaled
from numpyro_gvi.errors import GVIError, Refusal
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, stream, streams
from numpyro_gvi.foundation.numerics import draws_within
from numpyro_gvi.foundation.pytree import number
from numpyro_gvi.guides.default import STAGE
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.gibbs import GibbsLoss
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.losses.sites import all_values, unexpanded
from numpyro_gvi.result.fitted import Fitted, repeated_terms
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.private import provenance

# Of the chance of failure, the share that each of the two Monte Carlo estimates may use.
_SAMPLING_SHARE = 0.05
_PRIOR_DRAWS = 256


@dataclass(frozen=True)
class Bound:
    """With probability ``1 - delta`` over the data, the risk is at most `value`. ``float(bound)`` is that.

    The risk is the mean loss on a new row, of a model that is drawn from the posterior.

    Attributes
    ----------
    value
        The bound in its tightest form, which inverts the binary KL. It allows for the Monte Carlo error.
    mcallester
        The looser ``empirical_risk + sqrt((kl + log(2 sqrt(n) / delta)) / 2n)``, for limits of 0 and 1.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import GVI
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)
    >>> key, y = jax.random.key(0), np.array([2.1, 1.8, 2.3, 1.6, 2.2, 8.0])
    >>> posterior = GVI(model).fit(key, y, progress_bar=False)
    >>> bound = posterior.bound(key, lambda law, y: abs(y - law.mean) > 3)
    >>> bound.rows, round(bound.empirical_risk, 2), bound.value > bound.empirical_risk
    (6, 0.17, True)
    """

    value: float
    mcallester: float
    empirical_risk: float
    kl: float
    rows: int
    delta: float
    limits: tuple[float, float]

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        # Rounded up, so that the sentence is true as it is printed.
        unit = 10.0 ** (math.floor(math.log10(self.limits[1] - self.limits[0])) - 3)
        vacuous = " That says nothing, as the loss cannot be more." * (self.value > self.limits[1] - unit)
        return (
            f"With probability {1 - self.delta:g}, the expected loss on a new row is at most "
            f"{math.ceil(self.value / unit) * unit:.10g}.{vacuous} On the {self.rows:,} rows it is "
            f"{self.empirical_risk:.4g}, and the KL from the prior is {self.kl:.4g}."
        )


@dataclass(frozen=True)
class _AsFloat:
    """Lets a function return booleans, as a 0-1 loss does."""

    fn: Any

    def __call__(self, distribution: Any, value: Array) -> Array:
        return jnp.asarray(self.fn(distribution, value), float)


def upper_risk(risk: float, budget: float) -> float:
    """The largest p with ``kl(risk ‖ p) <= budget``, for two coins."""

    def excess(p: float) -> float:
        return float(rel_entr(risk, p) + rel_entr(1 - risk, 1 - p)) - budget

    top = 1 - 1e-12
    return 1.0 if risk >= top or excess(top) <= 0 else float(scipy.optimize.brentq(excess, risk, top))


def _gives_booleans(fitted: Fitted, name: str, fn: Any) -> bool:
    def values(fitted: Fitted) -> Array:
        site = fitted.run(fitted.program.centre()).model.observations[name]
        return jnp.asarray(fn(unexpanded(site.distribution), all_values(site)))

    return callable(fn) and jax.eval_shape(values, fitted).dtype == bool


def _limits(fitted: Fitted, name: str, loss: Loss, limits: Any) -> tuple[float, float]:
    remedy = "Pass a bounded one, such as loss=lambda distribution, y: (distribution.mean > 0.5) != y."
    if isinstance(loss, LogLoss):
        raise GVIError(f"The bound needs a bounded loss, but the log-loss at {name!r} is unbounded. {remedy}")
    if limits is None:
        if isinstance(loss, DensityPowerLoss) and fitted.layout.observed[name].is_discrete and loss.power > 0:
            return 0.0, 1 / float(loss.power)
        raise GVIError(
            f"The bound needs a bounded loss, but {type(loss).__name__} at {name!r} is unbounded as far as "
            f"can be seen. If it is bounded, pass limits=(low, high). Otherwise: {remedy}"
        )
    if np.shape(limits) != (2,):
        raise GVIError(f"limits must be the loss's least and greatest values, as in (0, 1), not {limits!r}.")
    low = number(limits[0], "The lower limit")
    return low, number(limits[1], "The upper limit", above=low)


def _priors_that_read_the_data(fitted: Fitted, name: str) -> list[str]:
    """As far as can be seen: what a model computes in NumPy, or its caller, leaves no trace."""

    def parts(**arrays: Array) -> dict[str, Any]:
        values = {k: jnp.ones(latent.shape) for k, latent in fitted.layout.latents.items()}
        run = fitted.program.model.run(tuple(arrays.values()), {}, fixed_key(), values)
        priors = {k: run.sites[k]["fn"].log_prob(value) for k, value in values.items()}
        return priors | {name: jnp.asarray(run.sites[name]["value"])}

    if not fitted.data:
        return []
    sources = provenance(parts, **{f"{place:09}": array for place, array in enumerate(fitted.data)})
    return [latent for latent in fitted.layout.latents if sources[latent] & sources[name]]


def _check(fitted: Fitted, name: str, loss: Loss) -> None:
    layout = fitted.layout
    if loss.couples_rows:
        raise GVIError(
            f"The bound needs a loss of one row, but {type(loss).__name__} joins those of {name!r}."
        )
    if names := [k for k in (*fitted.program.model_params, *fitted.program.mutable_shapes) if k != STAGE]:
        raise GVIError(
            f"The bound pays only for what has a prior, but the model also fits {names} to the data. Make "
            "those latent sites, or constants."
        )
    plates = set(layout.axes[name]) - {None}
    for latent in layout.latents:
        if shared := plates & set(layout.axes[latent]):
            raise GVIError(
                f"The bound is about new rows, but {latent!r} shares the plate {shared.pop()!r} with "
                f"{name!r}, so a new row would need a latent that was not fitted. Integrate it out."
            )

    if tuned := _priors_that_read_the_data(fitted, name):
        raise GVIError(
            f"The bound needs a prior that was chosen without the data, but that of {tuned} is computed "
            f"from the values of {name!r}. Use constants, or other rows."
        )

    def require(fitted: Fitted) -> None:
        pair = fitted.pair(fixed_key())
        require_proper(pair)
        require_unscaled(pair)

    try:
        jax.eval_shape(require, fitted)
    except Refusal as error:
        raise GVIError(f"The bound needs a KL between two probability laws, and is refused {error}") from None


@sized_jit(1, 2, repeated=True)
def _risks(fitted: Fitted, name: str, count: int, loss: Loss, rng_key: Array) -> tuple[Array, Array]:
    """At draws from the guide and the prior: the rows' mean, least and greatest loss, and their number."""

    def of_run(run: ModelRun, key: Array) -> Array:
        site = run.observations[name]
        values, mask = loss.evaluate(site, key).values, jnp.broadcast_to(site.mask, site.shape)
        extremes = jnp.min(jnp.where(mask, values, jnp.inf)), jnp.max(jnp.where(mask, values, -jnp.inf))
        return jnp.stack([jnp.mean(values, where=mask), *extremes, mask.sum()])

    def from_prior(key: Array) -> Array:
        return of_run(fitted.program.model.run(fitted.data, fitted.setting.params, key, others=None), key)

    fit = fitted.over_draws(lambda own: of_run(fitted.run(own).model, own.key), stream(rng_key, 0), count)
    return fit, fitted.in_batches(from_prior, streams(stream(rng_key, 1), _PRIOR_DRAWS))


def pac_bayes_bound(
    fitted: Fitted, name: str, loss: Any, limits: Any, delta: float, candidates: int, rng_key: Array
) -> Bound:
    """``candidates`` is the number of losses from which the data chose this one."""
    if not number(delta, "delta", above=0.0) < 1:
        raise GVIError(f"delta is a probability and must be below 1, but it is {delta:g}.")
    if limits is None and _gives_booleans(fitted, name, loss):
        limits = 0.0, 1.0
    loss = loss if isinstance(loss, Loss) else GibbsLoss(_AsFloat(loss) if callable(loss) else loss)
    loss = loss.replace(weight=1.0, weighting="fixed")
    _check(fitted, name, loss)
    low, high = _limits(fitted, name, loss, limits)
    keys = jax.random.split(rng_key)
    count = draws_within(2e8 / (fitted.layout.rows + fitted.layout.size), 2**10, 2**16)
    found, at_prior = (np.asarray(part, float) for part in _risks(fitted, name, count, loss, keys[0]))
    # A vague prior may overflow the model itself, which says nothing of the loss.
    extremes = np.concatenate([found[:, 1:3].ravel(), at_prior[:, 1:3][~np.isnan(at_prior[:, 1:3])]])
    slack = 1e-4 * (high - low)
    if not (extremes.min() >= low - slack and extremes.max() <= high + slack):
        raise GVIError(
            f"The loss at {name!r} must lie between {low:g} and {high:g} for all latents, but it spans "
            f"{extremes.min():.4g} to {extremes.max():.4g} under the prior and the posterior. It may be "
            "unbounded: clip it, or widen the limits."
        )
    rows, risk = int(found[0, 3]), float(np.clip((found[:, 0].mean() - low) / (high - low), 0, 1))
    under_kl = replace(fitted, objective=fitted.objective.replace(divergence=KL()))
    kls = np.sum([np.asarray(part, float) for part in repeated_terms(under_kl, keys[1])[1].values()], 0)
    if not np.isfinite(kls).all():
        raise GVIError("The posterior's KL from the prior is infinite, so there is no bound. Fit with KL().")
    kl, sampling = max(float(kls.mean()), 0.0), _SAMPLING_SHARE * delta
    constant = math.log(2 * math.sqrt(rows) * candidates / delta)
    most_kl = kl + scipy.stats.t.isf(sampling, len(kls) - 1) * kls.std(ddof=1) / math.sqrt(len(kls))
    most_risk = upper_risk(risk, -math.log(sampling) / count)
    value = upper_risk(most_risk, (most_kl + constant - math.log1p(-2 * _SAMPLING_SHARE)) / rows)
    mcallester = risk + math.sqrt((kl + constant) / (2 * rows))
    scaled = [low + (high - low) * share for share in (value, mcallester, risk)]
    return Bound(scaled[0], scaled[1], scaled[2], kl, rows, float(delta), (low, high))
