"""What a fit changes in a robust loss, row by row, for one data set."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.numerics import moving_like
from numpyro_gvi.foundation.pytree import Node
from numpyro_gvi.losses.loss import Loss, RowLosses
from numpyro_gvi.tracing.layout import Observed
from numpyro_gvi.tracing.observations import Observation

#: A row whose weight is below this, against 1 for a typical row, counts as discounted.
DISCOUNTED = 0.1
#: A density of this many times one over the data's `rounding_step` has collapsed onto tied values.
COLLAPSED = 10.0


class RowRules(Node):
    """Each attribute holds, for some sites, an array with an entry for every row."""

    def __init__(self) -> None:
        #: The log of each row's unit over the site's. Where a site has none, they follow the guide's centre.
        self.offsets: dict[str, Any] = {}
        #: The log-loss's share in each row's loss. It is above 0 where too few other rows could check it.
        self.trusted: dict[str, Any] = {}
        #: Weights that fall from 1 to 0 as a row's covariates become unusual.
        self.ordinary: dict[str, Any] = {}
        #: Added to observed values that the model would fit exactly, so that their scale can settle.
        self.blur: dict[str, Any] = {}
        #: The start's weights for a log-loss. These alone are for the rows of one minibatch.
        self.batch_weights: dict[str, Any] = {}

    def in_full(self, sites: list[Observed]) -> "RowRules":
        """Every rule but `offsets` at each of these sites, so that one program serves whichever apply."""
        trusted, ordinary = ({site.name: np.full(site.shape, idle) for site in sites} for idle in (0.0, 1.0))
        blur = {site.name: np.zeros(site.shape + site.event_shape) for site in sites}
        return self.replace(
            offsets={},
            trusted=trusted | self.trusted,
            ordinary=ordinary | self.ordinary,
            blur=blur | self.blur,
        )

    def blurred(self, site: Observation) -> Observation:
        if site.name not in self.blur or site.value.dtype.kind == "b":
            return site
        # It has an entry for each value, where the other rules have one for each row.
        added = self.blur[site.name] if site.distribution.event_shape else _cut(self.blur, site)
        dtype = site.value.dtype if site.has_atoms else jnp.result_type(site.value, float)
        return replace(site, value=site.value + jnp.asarray(added).astype(dtype))

    def evaluate(
        self, name: str, loss: Loss, site: Observation, rng_key: Array, log_unit: Any
    ) -> tuple[Observation, RowLosses]:
        site, own = self.blurred(site), partial(_cut, site=site)
        if name in self.batch_weights:
            # A log-loss may be infinite in a row that has no weight.
            weights = self.batch_weights[name]
            rows = loss.evaluate(site.only(weights > 0), rng_key)
            return site, rows._replace(values=weights * rows.values)
        rows = loss.evaluate(
            site, rng_key, log_unit + own(self.offsets) if name in self.offsets else log_unit
        )
        values, log_weights = rows.values, rows.log_relative_weights
        if name in self.ordinary:
            values = jnp.where(own(self.ordinary) > 0, values * own(self.ordinary), 0.0)
            log_weights += jnp.log(own(self.ordinary))
        if name in self.trusted:
            # Calibration raises a robust loss's weight towards the log-loss's, which is right as it is.
            share = own(self.trusted).astype(values.dtype)
            known = jnp.where(share > 0, jax.lax.stop_gradient(site.log_prob()), 0.0)
            plain = -jnp.minimum(loss.row_weights(site), 1.0) * moving_like(
                known, site.only(share > 0).log_prob()
            )
            rows = rows._replace(plain_share=share, plain_values=jnp.where(share > 0, share * plain, 0.0))
            values = jnp.where(share > 0, (1 - share) * values + rows.plain_values, values)
            log_weights = jnp.where(
                share > 0, jnp.log(share + (1 - share) * jnp.exp(log_weights)), log_weights
            )
        return site, rows._replace(values=values, log_relative_weights=log_weights)


def _cut(rule: dict[str, Any], site: Observation) -> Array:
    return site.take_rows(rule[site.name], "what the fit found for its rows")


def rounding_step(values: np.ndarray) -> float:
    """The step to which these values were rounded, or 0 if most of them have no equal."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2 or 2 * np.sum(counts == 1) > values.size:
        return 0.0
    gaps = np.diff(distinct.astype(float), prepend=-np.inf, append=np.inf)
    return float(np.quantile(np.repeat(np.minimum(gaps[:-1], gaps[1:]), counts), 1 / 4, method="lower"))
