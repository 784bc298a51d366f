"""What `GVI.exact` returns."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import ChainsDisagree, FewEffectiveDraws, Finding, OutsideTheorem, judge
from numpyro_gvi.foundation.isolation import undebugged
from numpyro_gvi.foundation.keys import checked, host_random
from numpyro_gvi.foundation.pytree import count
from numpyro_gvi.reporting import groups
from numpyro_gvi.reporting.arrangement import arranged
from numpyro_gvi.reporting.arviz_data import to_arviz
from numpyro_gvi.reporting.labels import row_index
from numpyro_gvi.reporting.of_chains import chain_datasets, chains_table
from numpyro_gvi.reporting.text import Page, Printed
from numpyro_gvi.result.checked import Chains
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_weights import site_rows
from numpyro_gvi.result.site_draws import sites_at
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.row_names import Columns

# Beyond these, the chains' quantiles cannot be trusted to a fraction of an sd.
_LARGEST_R_HAT, _FEWEST_EFFECTIVE = 1.05, 100


@undebugged
class ExactPosterior(Printed):
    """Draws from the objective's minimum over all distributions. `GVI.exact` makes one.

    If there is an `atom`, the draws, the summary and the ArviZ data describe the rest of the mass alone.

    Attributes
    ----------
    status
        ``"converged"``, or ``"unreliable"`` if a check on the chains failed.
    notes
        What went wrong or deserves a look, in sentences.
    method
        ``"NUTS"`` or ``"tempered SMC"``.
    value, value_se
        The objective's minimum and its Monte Carlo error. NUTS does not give them, and they are then None.
    atom
        None, or the ``mass``, ``se`` and ``location`` of the part that sits on the loss's minimiser.
    assumptions
        The assumptions of the duality theorem that fail here.
    loss_weights
        As in `Posterior`.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import GVI
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)
    >>> key, y = jax.random.key(0), np.array([2.1, 1.8, 2.3, 1.6, 2.2, 8.0])
    >>> optimum = GVI(model).exact(key, y, progress_bar=False)
    >>> optimum.status, round(float(optimum.sample(key, 4000)["mu"].mean()), 1)
    ('converged', 3.0)
    """

    def __init__(
        self,
        fitted: Fitted,
        chains: Chains,
        *,
        divergence: str,
        notes: list[Finding],
        assumptions: list[str],
        columns: Columns,
    ) -> None:
        self._fitted, self._chains, self._columns = fitted, chains, columns
        self._description = {"loss": fitted.objective.loss_text, "divergence": divergence}
        self.method, self.value, self.value_se = chains.method, chains.value, chains.value_se
        self.atom, self.assumptions, self.loss_weights = chains.atom, assumptions, fitted.loss_weights
        uncovered = [OutsideTheorem(f"The duality theorem does not cover this: {a}.") for a in assumptions]
        self._verdict = judge([*chains.faults, *self._disagreements(), *notes, *uncovered])
        self.status, self.notes, _ = self._verdict

    @property
    def _points(self) -> np.ndarray:
        return self._chains.points.reshape(-1, self._fitted.layout.size)

    @cached_property
    def _sites(self) -> dict[str, np.ndarray]:
        found, layout = jax.device_get(sites_at(self._fitted, self._points)), self._fitted.layout
        return {name: found[name] for name in (*layout.latents, *layout.deterministic) if name in found}

    @cached_property
    def _summary(self) -> Any:
        return chains_table(self._fitted, self._chains)

    def _disagreements(self) -> Iterator[Finding]:
        table = self._summary
        if (self._chains.points == self._chains.points[:, :1]).all((1, 2)).any():
            yield ChainsDisagree("A chain stayed at one point.")
        if len(apart := table[table["r_hat"] > _LARGEST_R_HAT]):
            yield ChainsDisagree(
                f"The chains disagree on {listed(list(apart.index))}: R-hat is up to "
                f"{apart['r_hat'].max():.2f}. Raise num_samples, or reparameterise the model."
            )
        elif len(few := table[table["ess"] < _FEWEST_EFFECTIVE]):
            yield FewEffectiveDraws(
                f"The effective sample size of {listed(list(few.index))} is as low as "
                f"{few['ess'].min():.0f}. Raise num_samples."
            )

    def sample(self, rng_key: Array, num_samples: int = 1000) -> dict[str, np.ndarray]:
        """Some of the chains' draws of the latent and deterministic sites, none twice, draws first."""
        random = host_random(checked(rng_key))
        if count(num_samples, "num_samples") > len(self._points):
            raise GVIError(
                f"The chains hold {len(self._points):,} draws, fewer than {num_samples:,}. Ask for fewer, or "
                "call exact with a larger num_samples."
            )
        chosen = random.permutation(len(self._points))[:num_samples]
        return {name: draws[chosen] for name, draws in self._sites.items()}

    def summary(self) -> Any:
        """A data frame of each element's mean, sd and 90% interval, the mean's error, ESS and R-hat."""
        return self._summary.copy()

    def to_inference_data(self, rng_key: Array, coords: Any = None, dims: Any = None) -> Any:
        """All the chains, as ``InferenceData`` on ArviZ 0.x and as a ``DataTree`` on 1.x.

        ``rng_key`` draws the posterior predictive. ``coords`` and ``dims`` are as in ArviZ.
        """
        fitted, rows = self._fitted, site_rows(self._fitted)
        indices = {name: row_index(site, self._columns) for name, site in rows.items()}
        dimensions = groups.Dimensions(fitted.layout.axes, coords, dims, indices)
        found = chain_datasets(fitted, self._chains, checked(rng_key), rows, dimensions)
        # These weights are the guide's, not the chains'.
        found.pop("observation_weights", None)
        # SMC also serves divergences under which a power of the prior does not reweight the draws.
        if self.method != "NUTS":
            found.pop("log_prior", None)
        attrs: dict[str, Any] = self._description | {"method": self.method, "status": self.status}
        if self.value is not None:
            attrs |= {"value": self.value, "value_se": self.value_se}
        if self.atom is not None:
            found["atom"], attrs["atom_mass"] = dimensions.dataset(self.atom.location), self.atom.mass
        return to_arviz(found, attrs)

    def _page(self) -> Page:
        chains, draws, _ = self._chains.points.shape
        heading = [f"Exact optimum: {self.status}, by {self.method}, {chains} chains of {draws:,} draws."]
        paragraphs = ["Loss: {loss}. Divergence: {divergence}.".format(**self._description)]
        if self.value is not None:
            paragraphs.append(f"The objective's least value is {self.value:.5g} ± {self.value_se:.2g}.")
        return Page(
            heading + [f"Note: {note}" for note in self.notes], arranged(self._summary, {}), paragraphs
        )
