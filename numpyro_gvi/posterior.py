"""The result of a fit."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_gvi.diagnostics.health import Finding, findings
from numpyro_gvi.diagnostics.tuning import Choices
from numpyro_gvi.diagnostics.weights import SiteRows, site_rows
from numpyro_gvi.duality.game import Game
from numpyro_gvi.errors import GVIError
from numpyro_gvi.fitting.fitted import draw_sites
from numpyro_gvi.fitting.refit import Fit
from numpyro_gvi.fitting.stepper import RESERVED
from numpyro_gvi.keys import checked, streams
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.pytree import count
from numpyro_gvi.reporting import groups, text
from numpyro_gvi.reporting.adversary import Adversary
from numpyro_gvi.reporting.arviz_data import to_arviz
from numpyro_gvi.reporting.labels import Columns, row_index
from numpyro_gvi.reporting.tables import shares_table, summary_table
from numpyro_gvi.tracing.fingerprint import compiled
from numpyro_gvi.tracing.model import bind_model
from numpyro_gvi.tracing.predictive import predict_once


class Posterior:
    """A fitted guide, with its model and its data. `GVI.fit` and `GVI.posterior` make one.

    Attributes
    ----------
    status
        ``"converged"``; ``"max_steps"`` if it had not settled when it stopped; ``"stalled"`` if it settled
        on something that is no answer; ``"diverged"`` if a step was not finite.
    notes
        What went wrong or deserves a look, in sentences.
    params
        The fitted parameters, as ``Predictive(model, guide=gvi.guide, params=...)`` takes them.
    losses
        The objective's estimate at each step.
    state
        The state from which ``init_state=`` resumes.
    estimators
        For each site, how its term of the objective was computed.
    """

    def __init__(
        self,
        fit: Fit,
        status: str,
        *,
        estimators: dict[str, str],
        found: list[Finding],
        columns: Columns,
        static_kwargs: dict[str, Any],
        method: str = "",
        stock_loss: str | None = None,
        choices: Choices | None = None,
    ) -> None:
        fitted, state, losses = fit.fitted, fit.outcome.state, fit.outcome.losses
        self._fit, self._choices = fit, choices or Choices()
        self._fitted, self._columns, self._static_kwargs = fitted, columns, static_kwargs
        self._method, self._stock_loss = method, stock_loss
        self.state, self.losses, self.estimators = state, losses, dict(estimators)
        self.params = {name: fitted.setting.params[name] for name in fitted.program.param_shapes}
        if status != "diverged":
            rows = self._rows if fitted.objective.redescends(fitted.layout) else {}
            found = findings(fitted, rows, state.mutable_state[RESERVED].start_log_sd) + found
        self.status = "stalled" if status != "diverged" and any(note.stalls for note in found) else status
        self.notes = [note.text for note in found]

    @cached_property
    def _rows(self) -> dict[str, SiteRows]:
        return site_rows(self._fitted)

    @cached_property
    def _indices(self) -> dict[str, np.ndarray | None]:
        return {name: row_index(rows, self._columns) for name, rows in self._rows.items()}

    @property
    def loss_weights(self) -> dict[str, Any]:
        """For each observed site, the number that multiplies its loss, or an array of them by row."""
        log_units = self._fitted.setting.log_units
        return {
            name: np.asarray(loss.weight, float)[()] * np.exp(-float(log_units.get(name, 0.0)))
            for name, loss in self._fitted.losses.items()
        }

    @property
    def loss(self) -> Any:
        """The loss, or a dict of them by site, with numbers in place of what the fit chose."""
        objective = self._fitted.objective
        if not objective.by_site and not objective.prior_factors:
            return objective.default
        return self._fitted.losses | dict.fromkeys(objective.prior_factors, "prior")

    def sample(self, rng_key: Array, num_samples: int = 1000) -> dict[str, Array]:
        """Draws of the latent and deterministic sites, draws first."""
        return draw_sites(self._fitted, checked(rng_key), count(num_samples, "num_samples"), False)

    def predict(self, rng_key: Array, *args: Any, num_samples: int = 1000, **kwargs: Any) -> dict[str, Array]:
        """Fresh draws of the observed and deterministic sites, for these arguments of the model."""
        fitted, size = self._fitted, count(num_samples, "num_samples")
        model, data = bind_model(fitted.program.model.fn, args, kwargs | self._static_kwargs)

        def draws(data: Any, params: Any, key: Array) -> dict[str, Array]:
            keys = streams(jax.random.split(key)[0], size)
            return fitted.in_batches(
                lambda key: predict_once(fitted.program, model.whole, data, params, key), keys
            )

        inputs = data, fitted.setting.params, checked(rng_key)
        return compiled(draws, *inputs)(*inputs)

    @cached_property
    def _summary(self) -> Any:
        return summary_table(self._fitted)

    def summary(self) -> Any:
        """A data frame of each element's mean, sd and 90% interval, the same at every call."""
        return self._summary.copy()

    def observation_weights(self) -> dict[str, np.ndarray]:
        """For each observed site, each row's pull on the fit against that of a typical row.

        It is near 1 for a typical row and near 0 for one that the fit ignored. Masked rows hold NaN.
        """
        return {name: rows.weights.copy() for name, rows in self._rows.items()}

    def shares(self) -> Any:
        """A data frame of each site's share of the objective, with its error and its estimator."""
        self._require_own_objective("shares")
        return shares_table(self._fitted, self.estimators)

    def adversary(self, rng_key: Array, *, annealed: bool = False) -> Adversary:
        """The dual game's report: does the prior fight the data, and is the guide too stiff?

        Parameters
        ----------
        annealed
            Estimate KL's gap by annealed importance sampling, which is slower but reaches further.
        """
        self._require_own_objective("adversary")
        if not self._fitted.layout.size:
            raise GVIError("The model has no continuous latent site, so there is no prior to play against.")
        return Adversary(Game(self._fitted, checked(rng_key)), annealed)

    def _require_own_objective(self, what: str) -> None:
        if self._stock_loss is not None:
            raise GVIError(
                f"{what}() needs a loss and a divergence, but this fit ran {self._stock_loss}. Use LogLoss()."
            )

    def to_inference_data(
        self, rng_key: Array, num_samples: int = 1000, coords: Any = None, dims: Any = None
    ) -> Any:
        """``InferenceData`` on ArviZ 0.x, and a ``DataTree`` on 1.x.

        Beside the usual groups it has ``pointwise_loss``, ``observation_weights`` and ``adversary``.
        ``log_likelihood`` is the model's own, whatever the loss.

        Parameters
        ----------
        coords, dims
            As in ArviZ. By default axes are named after plates, and a pandas index labels the rows.
        """
        fitted = self._fitted
        drawn = groups.drawn_groups(fitted, checked(rng_key), count(num_samples, "num_samples"))
        dimensions = groups.Dimensions(fitted.layout, coords, dims, self._indices)
        datasets = groups.datasets(fitted, drawn, self._rows, dimensions)
        if self._stock_loss is None and fitted.layout.size and self.status != "diverged":
            datasets["adversary"] = self.adversary(rng_key).to_dataset()
        return to_arviz(datasets, self._description | {"status": self.status})

    @property
    def _description(self) -> dict[str, str]:
        objective = self._fitted.objective
        if self._stock_loss is not None:
            return {"loss": self._stock_loss, "divergence": "that of the ELBO"}
        return {"loss": objective.loss_text, "divergence": repr(objective.divergence)}

    def _page(self) -> text.Page:
        fitted, described = self._fitted, self._description
        heading = [
            f"Posterior: {self.status} after {int(np.isfinite(self.losses).sum()):,} steps{self._method}",
            f"Loss: {described['loss']}. Divergence: {described['divergence']}.",
        ]
        paragraphs = [f"Note: {note}" for note in self.notes]
        if not all(isinstance(loss, LogLoss) for loss in fitted.losses.values()):
            for name, rows in self._rows.items():
                if np.nanmin(rows.weights, initial=1) != 1 or fitted.losses[name].redescends:
                    paragraphs.append(text.discounted_text(name, rows.weights, self._indices[name]))
        return text.Page(heading, self._summary, paragraphs + text.estimators_text(self.estimators))

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()
