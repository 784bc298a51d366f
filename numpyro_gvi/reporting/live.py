"""A result that still has its model and its data, as a `Posterior` shows it."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from jax import Array

from numpyro_gvi import path
from numpyro_gvi.errors import GVIError
from numpyro_gvi.guides.default import BENDS, STAGE, as_users_see_it
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.objective import Objective
from numpyro_gvi.reporting.arrangement import arranged
from numpyro_gvi.reporting.groups import Dimensions
from numpyro_gvi.reporting.labels import relabelled, row_index
from numpyro_gvi.reporting.of_chains import chains_table
from numpyro_gvi.reporting.of_priors import PriorsReport, let_go_text
from numpyro_gvi.reporting.of_rows import rows_paragraphs
from numpyro_gvi.reporting.tables import summary_table
from numpyro_gvi.reporting.text import Page, discounted_text, groups_text, origin_text, provenance_of
from numpyro_gvi.result.checked import Check
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.group_weights import weights_by_group
from numpyro_gvi.result.serving import Serving, Trained
from numpyro_gvi.result.site_draws import draw_sites
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.contamination import sound
from numpyro_gvi.tracing.headers import Call, aligned
from numpyro_gvi.tracing.model import BoundModel, bind_model


class Live:
    """`storage.restored.Restored` offers the same from a file."""

    def __init__(self, result: Result) -> None:
        self.result, self.losses = result, result.losses
        self.status, self.notes, _ = result.verdict
        self._request, program = result.problem.request, result.problem.stepper.program
        self.axes, self.has_data = program.layout.axes, not result.problem.is_unordered
        self.check = result.check or Check("not checked", "call posterior.check(key) for that")
        own, last = result.own.setting.params, result.fitted.setting.params
        self.params = {name: last.get(name, own[name]) for name in program.param_shapes}
        self.params |= {name: last[name] for name in (STAGE, BENDS) if name in last}
        objective, stock = self._request.objective, self._request.stock_loss
        self.description = {"loss": objective.loss_text, "divergence": repr(objective.divergence)}
        if stock is not None:
            self.description = {"loss": stock, "divergence": "that of the ELBO"}

    @cached_property
    def estimators(self) -> dict[str, str]:
        problem = (self.result.sequel or self.result).problem
        if stock := self._request.stock_loss:
            return dict.fromkeys((*problem.stepper.layout.observed, *problem.stepper.layout.latents), stock)
        return dict(problem.objective.plan(problem.stepper.program).estimators)

    @property
    def provenance(self) -> dict[str, str]:
        return provenance_of(self.result, self.check)

    @property
    def state(self) -> Any:
        return self.result.state

    @cached_property
    def gaussian(self) -> Fitted:
        """The first stage."""
        return path.with_best_gaussian(self.result).own

    @cached_property
    def guided(self) -> Result:
        """The best answer that has a density."""
        return self.result if self.result.chains is None else path.with_best_guide(self.result)

    @cached_property
    def priors(self) -> PriorsReport:
        return PriorsReport(self.result)

    def with_data(self) -> Self:
        if not self.has_data:
            raise GVIError(
                "This needs all the rows at once, but the fit read them as Batches. observation_weights "
                "takes any rows as its arguments; for other reports, fit a sample that memory can hold."
            )
        return self

    @property
    def loss_weights(self) -> dict[str, Any]:
        return self.result.fitted.loss_weights

    @cached_property
    def indices(self) -> dict[str, np.ndarray | None]:
        # Without the user's columns there are no labels, and no need for a pass over the rows.
        columns, observed = self.result.problem.columns, self.result.own.layout.observed
        if not columns:
            return {name: None for name, site in observed.items() if not site.is_factor}
        return {name: row_index(rows, columns) for name, rows in self.result.rows.items()}

    @cached_property
    def summary(self) -> Any:
        chains = self.result.chains if self.result.is_refined else None
        return (
            summary_table(self.result.fitted) if chains is None else chains_table(self.result.fitted, chains)
        )

    def sample(self, rng_key: Array, count: int) -> dict[str, Array]:
        return draw_sites(self.result.fitted, rng_key, count, False)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Call:
        model, headers = self.result.fitted.program.model.fn, self.result.problem.headers
        return aligned(model, headers, args, kwargs | self._request.static_kwargs)

    def bound_model(self, args: Any, kwargs: dict[str, Any]) -> tuple[BoundModel, Data]:
        self.result.fitted.program.model.verify()
        return bind_model(self.result.fitted.program.model.fn, *self._call(args, kwargs))

    @property
    def guide(self) -> Any:
        return as_users_see_it(self.result.fitted.program)

    @property
    def objective(self) -> Objective:
        return self.result.fitted.objective.without_rules()

    @property
    def loss(self) -> Any:
        if not self.objective.by_site and not self.objective.prior_factors:
            return self.objective.default
        return self.result.fitted.losses | dict.fromkeys(self.objective.prior_factors, "prior")

    @property
    def choices(self) -> Result:
        return self.result

    def trained(self, args: Any, kwargs: dict[str, Any]) -> tuple[Trained, Call]:
        """What serves these arguments, and the model's whole call."""
        fitted, model = self.result.fitted, self.result.fitted.program.model
        model.verify()
        trained = Trained(
            sound(model.fn),
            fitted.program.guide,
            fitted.setting.params,
            (model.template, fitted.data),
            (model, fitted.data) if self.has_data else None,
        )
        return trained, self._call(args, kwargs)

    def on_its_own_rows(self) -> Serving:
        """With the model as it was fitted, and so with the stand-ins of a series' outliers."""
        fitted = self.with_data().result.fitted
        model, own = fitted.program.model, (fitted.program.model.template, fitted.data)
        trained = Trained(model.fn, fitted.program.guide, fitted.setting.params, own)
        return Serving(trained, model, fitted.data, self.result.problem.columns, frozenset(), own)

    def observation_weights(self) -> dict[str, np.ndarray]:
        return {name: site.weights.copy() for name, site in self.with_data().result.rows.items()}

    @cached_property
    def group_weights(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return weights_by_group(self.result, DISCOUNTED)

    def user_labels(self, labels: list[str]) -> dict[str, str]:
        """Those of the elements that the export would label from a pandas index, or that the user did."""
        dimensions = Dimensions(
            self.axes, self._request.group_labels, None, self.indices if self.has_data else {}
        )
        named = relabelled(labels, dimensions.names, dimensions.coords, True)
        return {old: new for old, new in zip(labels, named, strict=True) if old != new}

    def page(self) -> Page:
        result, losses = self.result, self.result.fitted.losses
        heading = [f"Posterior: {self.status}."]
        heading += [f"Note: {note}" for note in self.notes]
        if self.has_data and not all(isinstance(loss, LogLoss) for loss in losses.values()):
            for name, rows in result.rows.items():
                if np.any(rows.weights[~np.isnan(rows.log_density)] != 1) or losses[name].redescends:
                    heading.append(discounted_text(name, rows.weights, self.indices[name]))
            heading += rows_paragraphs(result)
        heading += [groups_text(name, *found) for name, found in self.group_weights.items()]
        heading += let_go_text(result)
        table = arranged(self.summary, self.user_labels(list(self.summary.index)))
        return Page(heading, table, [origin_text(result, self.check, **self.description)])
