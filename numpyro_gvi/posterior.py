"""A view of a result, live or loaded."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array

from numpyro_gvi.checking.stages import checked_result, refined
from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import judge
from numpyro_gvi.foundation.archive import PathLike, write_archive
from numpyro_gvi.foundation.isolation import undebugged
from numpyro_gvi.foundation.keys import checked
from numpyro_gvi.foundation.pytree import count
from numpyro_gvi.predictor import Predictor
from numpyro_gvi.reporting import plots
from numpyro_gvi.reporting.adversary import Adversary
from numpyro_gvi.reporting.arviz_data import to_arviz
from numpyro_gvi.reporting.bound import Bound, pac_bayes_bound
from numpyro_gvi.reporting.elpd import to_elpd
from numpyro_gvi.reporting.export import exported
from numpyro_gvi.reporting.groups import Dimensions
from numpyro_gvi.reporting.influence import Influence
from numpyro_gvi.reporting.linear_response import LinearResponse
from numpyro_gvi.reporting.live import Live
from numpyro_gvi.reporting.loo import leave_out
from numpyro_gvi.reporting.row_table import frame_of, row_table
from numpyro_gvi.reporting.tables import shares_table
from numpyro_gvi.reporting.text import Page, Printed
from numpyro_gvi.result.checked import Check
from numpyro_gvi.result.choices import Calibration, PowerCurve
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.levels import units_of
from numpyro_gvi.result.new_rows import new_weights
from numpyro_gvi.result.row_terms import (
    chosen_site,
    data_site,
    require_rows,
    require_smooth_guide,
    require_spread,
)
from numpyro_gvi.result.row_weights import announced, lacks_meaning, no_weights
from numpyro_gvi.result.serving import serve
from numpyro_gvi.robust.automatic_power import POWERS
from numpyro_gvi.storage.restored import Restored
from numpyro_gvi.storage.snapshot import content_of
from numpyro_gvi.tracing.row_names import row_labels


@undebugged
class Posterior(Printed):
    """A fitted guide, with its model and its data. `GVI.fit` and `GVI.posterior` make one.

    Attributes
    ----------
    status
        ``"converged"``; ``"max_steps"`` if it had not settled when it stopped; ``"stalled"`` if it settled
        on something that is no answer; ``"diverged"`` if a step was not finite.
    notes
        What went wrong or deserves a look, in sentences. Each has a ``code``, which names its class in
        `numpyro_gvi.findings`.
    params
        The fitted parameters, as ``Predictive(model, guide=gvi.guide, params=...)`` takes them.
    losses
        The objective's estimate at each step.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import GVI
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)
    >>> key, y = jax.random.key(0), np.array([2.1, 1.8, 2.3, 1.6, 2.2, 8.0])
    >>> posterior = GVI(model).fit(key, y, progress_bar=False)
    >>> posterior.status, posterior.notes
    ('converged', [])
    >>> print(posterior.summary().loc["mu", ["mean", "sd"]].round(1).to_dict())
    {'mean': 3.0, 'sd': 0.4}
    """

    def __init__(self, source: Live | Restored) -> None:
        self._show(source)

    def _show(self, source: Live | Restored) -> None:
        self._source, self.status, self.notes = source, source.status, source.notes
        self.losses = source.losses

    @property
    def estimators(self) -> dict[str, str]:
        """For each site, how its term of the objective was computed."""
        return self._source.estimators

    @property
    def provenance(self) -> dict[str, str]:
        """How the fit was made, with a sentence for each stage that it had.

        The stages are ``start``, ``power``, ``weight``, ``rows``, ``steps``, ``draws`` and ``check``.
        """
        return dict(self._source.provenance)

    @property
    def state(self) -> Any:
        """The state from which ``init_state=`` resumes."""
        return self._source.state

    @property
    def _live(self) -> Live:
        return self._source.with_data()

    @property
    def _fitted(self) -> Fitted:
        return self._live.result.fitted

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._source.params)

    @property
    def loss_weights(self) -> dict[str, Any]:
        """For each observed site, the number that multiplies its loss, or an array of them by row."""
        return self._source.loss_weights

    @property
    def loss(self) -> Any:
        """The loss, or a dict of them by site, with numbers in place of what the fit chose."""
        return self._source.loss

    @property
    def guide(self) -> Callable[..., Any]:
        """The guide that gives the draws, as ``Predictive`` takes it with `params`."""
        return self._source.guide

    @property
    def power_curve(self) -> PowerCurve | None:
        """The choice of a power of ``"auto"``, and the estimated error of each candidate."""
        return self._source.choices.power_curve

    @property
    def calibration(self) -> Calibration | None:
        """What ``weight="calibrated"`` did, and how well one weight serves each coordinate."""
        return self._source.choices.calibration

    def sample(self, rng_key: Array, num_samples: int = 1000) -> dict[str, Array]:
        """Draws of the latent and deterministic sites, draws first. Discrete latents are given the data."""
        return self._source.sample(checked(rng_key), count(num_samples, "num_samples"))

    def predict(self, rng_key: Array, *args: Any, num_samples: int = 1000, **kwargs: Any) -> dict[str, Array]:
        """Fresh draws of the observed and deterministic sites, for these arguments of the model.

        In a ``scan``, a site whose data are passed is drawn one step ahead of them. Without its data, or
        through `afresh`, it is a fresh path. The result then has ``paths``, which says so for each site.
        """
        return Predictor(self._source, ()).predict(rng_key, *args, num_samples=num_samples, **kwargs)

    def afresh(self, *names: str) -> Predictor:
        """A view whose ``predict`` and reports on new rows draw some sites from the model, at any size.

        Parameters
        ----------
        *names
            Plates or sites. Their latents, and those that depend on them, come from the prior given the
            fitted parents, as for new groups. A site in a ``scan`` follows a fresh path.
        """
        if not names or not all(isinstance(name, str) for name in names):
            raise GVIError(
                f'afresh takes the names of plates or sites, as in afresh("subjects"), not {names}.'
            )
        return Predictor(self._source, names)

    def summary(self, var_names: str | list[str] | None = None, coords: Any = None, dims: Any = None) -> Any:
        """A data frame of each element's mean, sd and 90% interval, the same at every call.

        Parameters
        ----------
        var_names
            The sites or elements to keep.
        coords, dims
            As in `to_inference_data`: ``coords={"schools": names}`` labels the elements in that plate.
        """
        table = self._source.summary.copy()
        if coords or dims:
            table.index = Dimensions(self._source.axes, coords, dims, {}).labelled(list(table.index))
        return table if var_names is None else table.loc[plots.select(list(table.index), var_names)]

    def observation_weights(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """For each observed site, each row's pull on the fit against that of a typical row.

        It is near 1 for a typical row and near 0 for one that the fit ignored. Masked rows hold NaN, and so
        do all rows, with a warning, under a loss for which weights have no meaning.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments for other rows than those of the fit.
        """
        if args or kwargs:
            return Predictor(self._source, ()).observation_weights(*args, **kwargs)
        return announced(self._source.observation_weights())

    def tail_probabilities(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """For each observed site, the chance that a sound row would be at least as surprising as each row.

        If the model suits the sound rows, a share α of new ones falls below α, or less for discrete data.
        Masked rows hold NaN.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments, with the rows to judge.
        """
        return Predictor(self._source, ()).tail_probabilities(*args, **kwargs)

    def rows(self, *args: Any, var_name: str | None = None, **kwargs: Any) -> Any:
        """A data frame of one observed site's rows, under the labels of your pandas index.

        ``value`` is the datum, and ``prediction`` its predictive mean. ``weight`` and ``tail_probability``
        are those of `observation_weights` and `tail_probabilities`. ``leverage`` is the posterior variance of
        the row's mean over the variance of its noise. It is 1 / n for one of n equal rows, and near 1 for a
        row that alone decides its own prediction. A new or a discounted row's may be above 1.

        A likelihood with no mean predicts its median, or its likeliest category. With no variance, its
        leverage is the mean KL divergence between its laws at two draws. What it cannot give is NaN.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments for other rows than those of the fit. Without them a loaded posterior has
            only ``weight``, by position, as a file holds no row's value or label.
        var_name
            The observed site, if there are several.
        """
        source = self._source
        if args or kwargs:
            trained, call = source.trained(args, kwargs)
            serving = serve(trained, *call, ())
            weights = new_weights(serving, source.objective)
        else:
            weights = source.observation_weights()
        if not weights:
            raise GVIError(
                "rows() needs the data of an observed site, with a law for each row. Pass the data, and "
                "write a likelihood with discrete latents as a MixtureSameFamily."
            )
        name = chosen_site(list(weights), var_name, "rows()")
        if args or kwargs:
            return row_table(serving, name, weights[name])
        if isinstance(source, Live):
            return row_table(source.on_its_own_rows(), name, weights[name])
        return frame_of({"weight": weights[name]}, None, source.axes[name])

    def group_weights(self) -> dict[str, Any]:
        """For each plate in ``outlying_groups``, a pandas series of how much each group counts.

        It is the chance that the group is sound, times the share of its rows that are not discounted.
        """
        import pandas as pd

        if not (found := self._source.group_weights):
            raise GVIError(
                'This fit takes every group for sound. Name a plate: GVI(..., outlying_groups="clinic").'
            )
        return {
            name: pd.Series(weights, pd.Index(labels, name=name), name="weight", copy=True)
            for name, (weights, labels) in found.items()
        }

    def check(self, rng_key: Array) -> Check:
        """Compare the guide with the objective's minimum over all distributions.

        `GVI.fit` has done so once. This does it again, or for the first time after `GVI.posterior`. Its
        findings replace the earlier check's in `notes`. A loaded posterior gives the check that was saved.
        """
        if isinstance(self._source, Live) and self._source.result.chains is None:
            earlier, result = (
                self._source.result.findings,
                checked_result(self._source.result, checked(rng_key)),
            )
            self._show(Live(result))
            judge(each for each in result.findings if each not in earlier).warn()
        return self._source.check

    def refine(self, rng_key: Array, *, progress_bar: bool = True) -> "Posterior":
        """A posterior of draws from the exact optimum, by chains that start from the guide.

        The chains stop once they have mixed. The summary has their R-hat and effective sizes, and the status
        is ``"unreliable"`` if they gave up. It needs `KL`, with any weight, and a loss that is not simulated.
        """
        if self.status in ("stalled", "diverged"):
            raise GVIError(f"refine() starts from the fit, which is {self.status!r}. {' '.join(self.notes)}")
        result = refined(self._live.result, checked(rng_key), progress_bar)
        result.verdict.warn("The refined posterior")
        return Posterior(Live(result))

    def _guided(self, what: str) -> Fitted:
        """The fit, for a report that needs its guide's density."""
        self._require_own_objective(what)
        return self._live.guided.fitted

    def shares(self) -> Any:
        """A data frame of each site's share of the objective, with its error and its estimator.

        The default guide's nested stage has no divergence for each site. The latents' rows are then the
        Gaussian stage's, and a last row has what the nested stage changed, so the sum is still the objective.
        """
        self._guided("shares")
        return shares_table(self._live.guided)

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
        require_spread(self._fitted, "adversary()")
        return Adversary(self._live, checked(rng_key), annealed)

    def loo(
        self,
        rng_key: Array,
        *,
        score: Any = "log",
        folds: int = 10,
        var_name: str | None = None,
        by: Any = None,
    ) -> Any:
        """Leave-one-out cross-validation that is right for this loss, as ``az.compare`` takes it.

        The result is ArviZ's ``ELPDData``. It also has ``method``, and ``refitted`` for each row.

        Parameters
        ----------
        score
            ``"log"`` is the log predictive density. ``"robust"`` is minus a β-loss, which no one row can
            decide. A `Loss` scores by minus its mean over the draws. ``az.compare`` refuses a mix of scores.
        folds
            The most refits. They serve the rows for which reweighting the draws would be wrong.
        var_name
            The observed site, if there are several.
        by
            A plate's name, or a label for each row. Whole groups are then left out, and each is scored as a
            new group, with its own latents integrated out.
        """
        name, result = self._site_for("loo", var_name), self._live.result
        units = None if by is None else units_of(result.own, by, [name], result.rows, result.problem.columns)
        index = self._live.indices[name] if units is None else units.labels
        if isinstance(by, str):
            index = result.problem.request.group_labels.get(by, index)
        found = leave_out(result, name, score, count(folds, "folds"), checked(rng_key), index, units)
        return to_elpd(found, index, score)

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
            return Influence(self._response, name, self._live.indices[name])
        model, data = self._live.bound_model(args, kwargs)
        return Influence(self._response, name, None, (model.whole, data, row_labels(args, kwargs)))

    @cached_property
    def _response(self) -> LinearResponse:
        require_smooth_guide(self._live.result.own, "influence()")
        # The nested guide has too many parameters to differentiate in, and the same means to first order.
        return LinearResponse(self._live.gaussian, self._live.result.problem.request.progress_bar)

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
        return pac_bayes_bound(self._guided("bound"), name, loss, limits, delta, candidates, checked(rng_key))

    def plot_objective(self, ax: Any = None) -> Any:
        """Plot the objective at each step, and return the axes."""
        return plots.plot_objective(self.losses, ax)

    def plot_weights(self, ax: Any = None, *, var_name: str | None = None) -> Any:
        """Plot `observation_weights` by row, and return the axes."""
        name = data_site(self._fitted, var_name, "plot_weights")
        if lacks_meaning(weights := self._live.result.rows[name].weights):
            raise GVIError(str(no_weights(name)))
        return plots.plot_weights(name, weights, self._live.indices[name], ax)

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
        if stock := self._live.result.problem.request.stock_loss:
            raise GVIError(
                f"{what}() needs a loss and a divergence, but this fit ran {stock}. Use LogLoss()."
            )

    def to_inference_data(
        self,
        rng_key: Array,
        num_samples: int = 1000,
        coords: Any = None,
        dims: Any = None,
        *,
        groups: str | list[str] | None = None,
    ) -> Any:
        """``InferenceData`` on ArviZ 0.x, and a ``DataTree`` on 1.x.

        Beside the usual groups it has ``pointwise_loss``, ``observation_weights`` and ``adversary``.
        ``log_likelihood`` is the model's own, whatever the loss. Unless Bayes' rule made the draws, its
        first axis is ``generalized_chain``, so that ``az.loo`` fails: use `loo`. Under `KL` it then also has
        ``minus_loss``, which ArviZ's ``psense`` can take beside ``log_prior``. A posterior that was loaded,
        or fitted to `Batches`, has only the group ``posterior``.

        Parameters
        ----------
        coords, dims
            As in ArviZ. By default axes are named after plates, and a pandas index labels the rows.
        groups
            The groups to compute, such as ``["posterior", "log_likelihood"]``. The default is all, but for
            ``adversary`` above a million rows, where it takes far longer than the rest, and for
            ``prior_predictive`` above 100 million numbers. An improper prior has neither it nor ``prior``.
        """
        source, attrs = self._source, self._source.description | {"status": self.status}
        key, number = checked(rng_key), count(num_samples, "num_samples")
        return to_arviz(exported(source, key, number, coords, dims, groups), attrs)

    def save(self, path: PathLike) -> None:
        """Write one file, atomically, with no pickle and none of the rows' values or labels."""
        source = self._source
        write_archive(path, "posterior", content_of(source) if isinstance(source, Live) else source.content)

    @staticmethod
    def load(path: PathLike, model: Callable[..., Any], guide: Any = None, loss: Any = None) -> "Posterior":
        """Read what `save` wrote. It samples, predicts and weighs new rows, but has no report on the data.

        Parameters
        ----------
        model, guide
            Those of the fit; a new autoguide will do. Others are refused.
        loss
            The fit's `loss`, if that holds a function or a class of your own, which a file cannot.
        """
        return Posterior(Restored(path, model, guide, loss))

    def _page(self) -> Page:
        return self._source.page()
