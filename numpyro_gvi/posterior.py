"""The result of a fit."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_gvi.archive import Leaves, PathLike, write_archive
from numpyro_gvi.diagnostics.automatic_power import POWERS, PowerCurve
from numpyro_gvi.diagnostics.bound import Bound, pac_bayes_bound
from numpyro_gvi.diagnostics.calibration import Calibration
from numpyro_gvi.diagnostics.health import Finding, causes_of_failure, findings
from numpyro_gvi.diagnostics.influence import Response
from numpyro_gvi.diagnostics.loo import leave_out
from numpyro_gvi.diagnostics.rows import data_site, require_rows, require_smooth_guide
from numpyro_gvi.diagnostics.tuning import Choices
from numpyro_gvi.diagnostics.weights import SiteRows, on_other_rows, site_rows
from numpyro_gvi.duality.game import Game
from numpyro_gvi.errors import GVIError
from numpyro_gvi.fitting.fitted import Fitted, draw_sites
from numpyro_gvi.fitting.predicting import predict
from numpyro_gvi.fitting.refit import Fit
from numpyro_gvi.fitting.stepper import RESERVED
from numpyro_gvi.keys import checked
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.pytree import count
from numpyro_gvi.reporting import groups, plots, text
from numpyro_gvi.reporting.adversary import Adversary
from numpyro_gvi.reporting.arviz_data import to_arviz
from numpyro_gvi.reporting.elpd import to_elpd
from numpyro_gvi.reporting.influence import Influence
from numpyro_gvi.reporting.labels import Columns, row_index
from numpyro_gvi.reporting.tables import shares_table, summary_table, table_of_sites
from numpyro_gvi.storage.record import record_of
from numpyro_gvi.tracing.model import bind_model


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

    #: Why reports that need all the data cannot be made, if they cannot.
    _without_data: str | None = None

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
        guide: Any = None,
        streamed: bool = False,
    ) -> None:
        fitted, state, losses = fit.fitted, fit.outcome.state, fit.outcome.losses
        self._ended, self._choices, self._guide = fit, choices or Choices(), guide
        self._columns, self._static_kwargs = columns, static_kwargs
        self._method, self._stock_loss = method, stock_loss
        self.state, self.losses, self.estimators = state, losses, dict(estimators)
        rows = self._rows if fitted.objective.redescends(fitted.layout) else {}
        if status == "diverged":
            found = found + causes_of_failure(fitted, rows)
        else:
            found = findings(fitted, rows, state.mutable_state[RESERVED].start_log_sd) + found
        self.status = "stalled" if status != "diverged" and any(note.stalls for note in found) else status
        self.notes = [note.text for note in found]
        if streamed:
            self._without_data = (
                "This needs all the rows at once, but the fit read them as Batches. observation_weights "
                "takes any rows as its arguments; for other reports, fit a sample that memory can hold."
            )

    def _require_data(self) -> None:
        if self._without_data:
            raise GVIError(self._without_data)

    @property
    def _fit(self) -> Fit:
        self._require_data()
        return self._ended

    @property
    def _fitted(self) -> Fitted:
        return self._fit.fitted

    @property
    def params(self) -> dict[str, Any]:
        fitted = self._ended.fitted
        return {name: fitted.setting.params[name] for name in fitted.program.param_shapes}

    @cached_property
    def _rows(self) -> dict[str, SiteRows]:
        return site_rows(self._fitted)

    @cached_property
    def _indices(self) -> dict[str, np.ndarray | None]:
        return {name: row_index(rows, self._columns) for name, rows in self._rows.items()}

    @property
    def loss_weights(self) -> dict[str, Any]:
        """For each observed site, the number that multiplies its loss, or an array of them by row."""
        fitted = self._ended.fitted
        log_units = fitted.setting.log_units
        return {
            name: np.asarray(loss.weight, float)[()] * np.exp(-float(log_units.get(name, 0.0)))
            for name, loss in fitted.losses.items()
        }

    @property
    def loss(self) -> Any:
        """The loss, or a dict of them by site, with numbers in place of what the fit chose."""
        objective = self._ended.objective
        if not objective.by_site and not objective.prior_factors:
            return objective.default
        return self._ended.fitted.losses | dict.fromkeys(objective.prior_factors, "prior")

    @property
    def power_curve(self) -> PowerCurve | None:
        """The choice of a power of ``"auto"``, and the estimated error of each candidate."""
        return self._choices.curve

    @property
    def calibration(self) -> Calibration | None:
        """What ``weight="calibrated"`` did, and how well one weight serves each coordinate."""
        return self._choices.calibration

    def sample(self, rng_key: Array, num_samples: int = 1000) -> dict[str, Array]:
        """Draws of the latent and deterministic sites, draws first."""
        return draw_sites(self._ended.fitted, checked(rng_key), count(num_samples, "num_samples"), False)

    def predict(self, rng_key: Array, *args: Any, num_samples: int = 1000, **kwargs: Any) -> dict[str, Array]:
        """Fresh draws of the observed and deterministic sites, for these arguments of the model."""
        fitted, size = self._ended.fitted, count(num_samples, "num_samples")
        model, data = bind_model(fitted.program.model.fn, args, kwargs | self._static_kwargs)
        return predict(model, fitted.program.guide, data, fitted.setting.params, checked(rng_key), size)

    @cached_property
    def _summary(self) -> Any:
        return summary_table(self._ended.fitted)

    def summary(self) -> Any:
        """A data frame of each element's mean, sd and 90% interval, the same at every call."""
        return self._summary.copy()

    def observation_weights(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """For each observed site, each row's pull on the fit against that of a typical row.

        It is near 1 for a typical row and near 0 for one that the fit ignored. Masked rows hold NaN.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments for other rows than those of the fit.
        """
        if args or kwargs:
            other = on_other_rows(self._ended.fitted, args, kwargs | self._static_kwargs)
            return {name: rows.weights for name, rows in site_rows(other).items()}
        self._require_data()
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

    def loo(self, rng_key: Array, *, score: Any = "log", folds: int = 10, var_name: str | None = None) -> Any:
        """Leave-one-out cross-validation that is right for this loss, as ``az.compare`` takes it.

        The result is ArviZ's ``ELPDData``. It also has ``method``, and ``refitted`` for each row.

        Parameters
        ----------
        score
            ``"log"`` is the log predictive density. ``"robust"`` is minus a β-loss, which no one row can
            decide. A `Loss` scores by minus its mean over the draws. Compare only results of one score.
        folds
            The most refits. They serve the rows for which reweighting the draws would be wrong.
        var_name
            The observed site, if there are several.
        """
        name = self._site_for("loo", var_name)
        found = leave_out(self._fit, name, score, count(folds, "folds"), checked(rng_key))
        return to_elpd(found, self._indices[name], score if isinstance(score, str) else repr(score))

    def influence(self, *args: Any, var_name: str | None = None, **kwargs: Any) -> Influence:
        """What each row does to each posterior mean, without refitting.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments for new rows. Without them, the rows are those of the fit.
        var_name
            The observed site, if there are several.
        """
        name = self._site_for("influence", var_name)
        if not args and not kwargs:
            return Influence(self._response, name, self._indices[name])
        model, data = bind_model(self._fitted.program.model.fn, args, kwargs | self._static_kwargs)
        return Influence(self._response, name, None, self._response.new_rows(name, model.whole, data))

    @cached_property
    def _response(self) -> Response:
        require_smooth_guide(self._fitted, "influence()")
        return Response(self._fitted)

    def bound(
        self,
        rng_key: Array,
        loss: Any = None,
        *,
        limits: tuple[float, float] | None = None,
        delta: float = 0.05,
        var_name: str | None = None,
    ) -> Bound:
        """The PAC-Bayes bound on a bounded loss of new rows.

        It needs independent rows of one law, and a prior and a ``loss`` that were chosen without them.

        Parameters
        ----------
        loss
            A `Loss` or a function ``fn(distribution, value)``, such as the 0-1 loss. The default is the
            fit's own, without its weight.
        limits
            The loss's least and greatest values. They are known for booleans, and for the β- and γ-losses
            of discrete data.
        delta
            The chance that the bound fails.
        var_name
            The observed site, if there are several.
        """
        name = self._site_for("bound", var_name)
        candidates = len(POWERS) if loss is None and self.power_curve else 1
        loss = self._fitted.losses[name] if loss is None else loss
        return pac_bayes_bound(self._fitted, name, loss, limits, delta, candidates, checked(rng_key))

    def plot_objective(self, ax: Any = None) -> Any:
        """Plot the objective at each step, and return the axes."""
        return plots.plot_objective(self.losses, ax)

    def plot_weights(self, ax: Any = None, *, var_name: str | None = None) -> Any:
        """Plot `observation_weights` by row, and return the axes."""
        name = data_site(self._fitted, var_name, "plot_weights")
        return plots.plot_weights(name, self._rows[name].weights, self._indices[name], ax)

    def plot_power(self, ax: Any = None) -> Any:
        """Plot `power_curve`, and return the axes."""
        return plots.plot_power(self.power_curve, ax)

    def _site_for(self, what: str, var_name: str | None) -> str:
        """The observed site of a report on rows, if this fit can give one."""
        self._require_own_objective(what)
        if self.status == "diverged":
            raise GVIError(f"{what}() needs a fit that did not diverge. {' '.join(self.notes)}")
        require_rows(self._fitted, f"{what}()")
        return data_site(self._fitted, var_name, f"{what}()")

    def _require_own_objective(self, what: str) -> None:
        self._require_data()
        if self._stock_loss is not None:
            raise GVIError(
                f"{what}() needs a loss and a divergence, but this fit ran {self._stock_loss}. Use LogLoss()."
            )

    def to_inference_data(
        self, rng_key: Array, num_samples: int = 1000, coords: Any = None, dims: Any = None
    ) -> Any:
        """``InferenceData`` on ArviZ 0.x, and a ``DataTree`` on 1.x.

        Beside the usual groups it has ``pointwise_loss``, ``observation_weights`` and ``adversary``.
        ``log_likelihood`` is the model's own, whatever the loss. ``az.loo`` reads it as if Bayes' rule had
        made the draws, so a warning points to `loo` where it did not. A posterior that was loaded, or fitted
        to `Batches`, has only the group ``posterior``.

        Parameters
        ----------
        coords, dims
            As in ArviZ. By default axes are named after plates, and a pandas index labels the rows.
        """
        if self._without_data:
            draws = {
                name: np.asarray(value)[None] for name, value in self.sample(rng_key, num_samples).items()
            }
            alone = groups.Dimensions(self._axes, coords, dims, {}).dataset(draws, ("chain", "draw"))
            return to_arviz({"posterior": alone}, self._description | {"status": self.status})
        fitted = self._fitted
        drawn = groups.drawn_groups(fitted, checked(rng_key), count(num_samples, "num_samples"))
        dimensions = groups.Dimensions(self._axes, coords, dims, self._indices)
        datasets = groups.datasets(fitted, drawn, self._rows, dimensions)
        if self._stock_loss is None and fitted.layout.size and self.status != "diverged":
            datasets["adversary"] = self.adversary(rng_key).to_dataset()
        return to_arviz(datasets, self._description | {"status": self.status})

    def save(self, path: PathLike) -> None:
        """Write one file, atomically, with no pickle and none of the model's array arguments."""
        page = self._page()
        record = record_of(self._ended.fitted, self._guide, self._static_kwargs)
        content = {
            "record": record,
            "status": self.status,
            "notes": self.notes,
            "estimators": self.estimators,
            "losses": self.losses,
            "state": Leaves(jax.tree.leaves(self.state)),
            "loss_weights": self.loss_weights,
            "observation_weights": None if self._without_data else self.observation_weights(),
            "summary": table_of_sites(self._summary, record["sites"]),
            "description": self._description,
            "heading": page.heading,
            "paragraphs": page.paragraphs,
        }
        write_archive(path, "posterior", content)

    @staticmethod
    def load(path: PathLike, model: Callable[..., Any], guide: Any = None) -> "Posterior":
        """Read what `save` wrote. The result samples and predicts, but has no reports that need the data.

        Parameters
        ----------
        model, guide
            Those of the fit; a new autoguide will do. Others are refused.
        """
        from numpyro_gvi.loaded import LoadedPosterior

        return LoadedPosterior(path, model, guide)

    @property
    def _axes(self) -> dict[str, Any]:
        return self._ended.fitted.layout.axes

    @property
    def _description(self) -> dict[str, str]:
        objective = self._ended.objective
        if self._stock_loss is not None:
            return {"loss": self._stock_loss, "divergence": "that of the ELBO"}
        return {"loss": objective.loss_text, "divergence": repr(objective.divergence)}

    def _page(self) -> text.Page:
        fitted, described = self._ended.fitted, self._description
        heading = [
            f"Posterior: {self.status} after {int(np.isfinite(self.losses).sum()):,} steps{self._method}",
            f"Loss: {described['loss']}. Divergence: {described['divergence']}.",
        ]
        paragraphs = [f"Note: {note}" for note in self.notes] + text.choices_text(self._choices)
        if not self._without_data and not all(isinstance(loss, LogLoss) for loss in fitted.losses.values()):
            for name, rows in self._rows.items():
                if np.nanmin(rows.weights, initial=1) != 1 or fitted.losses[name].redescends:
                    paragraphs.append(text.discounted_text(name, rows.weights, self._indices[name]))
        return text.Page(heading, self._summary, paragraphs + text.estimators_text(self.estimators))

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()
