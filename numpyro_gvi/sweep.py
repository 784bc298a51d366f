"""Fits under several losses and divergences, and whether their conclusions agree."""

import warnings
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from numpyro_gvi import path
from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.errors import GVIError, GVIWarning, attempt, warn
from numpyro_gvi.findings import FailedFits
from numpyro_gvi.foundation.isolation import undebugged
from numpyro_gvi.objective import GeneralizedELBO, Objective
from numpyro_gvi.posterior import Posterior
from numpyro_gvi.problem.request import Request
from numpyro_gvi.reporting.arrangement import prominence
from numpyro_gvi.reporting.live import Live
from numpyro_gvi.reporting.sensitivity import disagreements, hyperparameters, plot_sweep
from numpyro_gvi.reporting.text import Page, Printed
from numpyro_gvi.result.finished import Ending, Result
from numpyro_gvi.tracing.data_checks import listed

_SHOWN = 4


class Pairing(NamedTuple):
    loss: Any
    divergence: Divergence

    def __str__(self) -> str:
        return f"{self.loss!r} with {self.divergence!r}"


@undebugged
class Sweep(Printed, Sequence[Posterior]):
    """A `Posterior` for each pairing, with the divergence changing fastest. `GVI.sweep` makes one.

    A pairing that was refused holds None.

    Attributes
    ----------
    settings
        The ``loss`` and the ``divergence`` of each.
    statuses
        Each one's `Posterior.status`, or ``"refused"``.
    failures
        By position, why a fit was refused or did not converge. Those take no part in `sensitive`.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import GVI, KL
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)
    >>> key, y = jax.random.key(0), np.array([2.1, 1.8, 2.3, 1.6, 2.2, 8.0])
    >>> sweep = GVI(model).sweep(key, y, divergences=[0.5 * KL(), 2 * KL()], progress_bar=False)
    >>> sweep.statuses, sweep.sensitive
    (['converged', 'converged'], {})
    """

    def __init__(self, settings: list[Pairing], results: list[Result | Exception]) -> None:
        self.settings = settings
        self._posteriors = [Posterior(Live(each)) if isinstance(each, Result) else None for each in results]
        self.statuses = ["refused" if each is None else each.status for each in self._posteriors]
        self.failures = {
            place: " ".join(result.verdict.notes)
            if isinstance(result, Result)
            else f"{type(result).__name__}: {result}"
            for place, result in enumerate(results)
            if self.statuses[place] != "converged"
        }

    def __len__(self) -> int:
        return len(self.settings)

    def __getitem__(self, place: Any) -> Any:
        return self._posteriors[place]

    @cached_property
    def _varying(self) -> Any:
        """For each setting, the hyperparameters that differ between settings."""
        import pandas as pd

        table = pd.DataFrame([hyperparameters(*setting) for setting in self.settings])
        return table.loc[:, table.nunique() > 1]

    @cached_property
    def _table(self) -> Any:
        import pandas as pd

        summaries = {
            place: posterior.summary()
            for place, posterior in enumerate(self._posteriors)
            if posterior is not None and posterior.status != "diverged"
        }
        nothing = pd.DataFrame(np.nan, [""], ["mean", "sd", "5%", "95%"])
        nothing = next(iter(summaries.values()), nothing) * np.nan
        estimates = pd.concat(
            {place: summaries.get(place, nothing) for place in range(len(self))},
            names=["setting", "quantity"],
        )
        names = pd.DataFrame([map(repr, setting) for setting in self.settings], columns=Pairing._fields)
        described = names.join(self._varying).assign(status=self.statuses).rename_axis("setting")
        return described.join(estimates)

    def table(self) -> Any:
        """A data frame by setting and quantity: the hyperparameters that vary, the status, the estimates.

        ``sensitive`` marks the quantities whose conclusion depends on the setting.
        """
        return self._table.assign(sensitive=self._table.index.get_level_values(1).isin(list(self.sensitive)))

    @cached_property
    def sensitive(self) -> dict[str, str]:
        """The quantities whose conclusion depends on the setting, each with a sentence that says how.

        One does if its 90% interval is on one side of 0 in some fits and not in others, or if one fit's mean
        is outside another's interval.
        """
        return disagreements(self._table, list(map(str, self.settings)))

    def _leading(self) -> list[str]:
        labels = list(self._table.index.unique(1))
        ranked = [labels[place] for place in np.argsort(prominence(labels), kind="stable")]
        return sorted(ranked, key=lambda label: label not in self.sensitive)[:_SHOWN]

    def plot(self, ax: Any = None, *, var_names: list[str] | None = None) -> Any:
        """Plot means and 90% intervals against what varies, and return an array of axes.

        Parameters
        ----------
        ax
            Axes, one for each quantity.
        var_names
            Sites or their elements. The default is four, the `sensitive` ones first.
        """
        if set(self.statuses) <= {"refused", "diverged"}:
            raise GVIError("No fit of this sweep has estimates to plot. See its failures.")
        return plot_sweep(self.table(), self.settings, self._varying, var_names or self._leading(), ax)

    def _page(self) -> Page:
        heading = [f"Sweep: {self.statuses.count('converged')} of {len(self)} fits converged."]
        table = self._table.groupby(level=0)[["loss", "divergence", "status"]].first()
        for label in self._leading():
            own = self._table.xs(label, level=1)
            table.insert(
                table.shape[1],
                label,
                [
                    "" if np.isnan(m) else f"{m:.4g} ({s:.2g})"
                    for m, s in zip(own["mean"], own["sd"], strict=True)
                ],
                allow_duplicates=True,
            )
        paragraphs = [f"Depends on the choice: {text}" for text in list(self.sensitive.values())[:_SHOWN]]
        if len(self.sensitive) > _SHOWN:
            paragraphs.append(f"So do {listed(list(self.sensitive)[_SHOWN:])}.")
        if not self.sensitive and self.statuses.count("converged") > 1:
            paragraphs.append("The converged fits agree on every sign, and each mean is in every interval.")
        paragraphs += [f"Setting {k}, {self.statuses[k]}: {why}" for k, why in self.failures.items()]
        return Page(
            heading + paragraphs, table.rename_axis(None), ["Estimates are means, with sds in brackets."]
        )


def _choices(given: Any, name: str) -> list[Any]:
    if not isinstance(given, list | tuple) or not given:
        raise GVIError(f"{name} must be a list with at least one entry, but it is {given!r}.")
    return list(given)


def pairings(request: Request, losses: Any, divergences: Any) -> list[Pairing]:
    own = request.objective
    if losses is None:
        losses = [own.by_site | dict.fromkeys(own.prior_factors, "prior") or own.default]
    divergences = [own.divergence] if divergences is None else divergences
    return [
        Pairing(*pair) for pair in product(_choices(losses, "losses"), _choices(divergences, "divergences"))
    ]


def fit_each(request: Request, settings: list[Pairing], args: Any, kwargs: Any) -> list[Result | Exception]:
    """Fit under every pairing.

    Hyperparameters are arguments of the compiled loop, so only a new structure compiles. Each fit stops
    when it has settled, and does not wait for the slowest as it would under ``vmap``.
    """
    if request.checkpoint is not None:
        raise GVIError(
            "A checkpoint holds one fit, so sweep takes none. Call fit with a file for each setting."
        )
    elbo = GeneralizedELBO(vectorize_particles=request.elbo.vectorize_particles)
    requests = [
        request.changed(elbo=elbo, objective=Objective(*each), progress_bar=False) for each in settings
    ]
    results: list[Result | Exception] = []
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", GVIWarning)
        for each in tqdm(requests, unit=" fits", disable=not request.progress_bar):
            try:
                results.append(attempt(partial(path.fit, each, args, kwargs)))
            except KeyboardInterrupt:
                if not results:
                    raise
                break
            if isinstance(results[-1], Result) and results[-1].ending is Ending.INTERRUPTED:
                break
    # What every fit said of the data is said once.
    for message in {str(each.message): each for each in heard}.values():
        warnings.warn(message.message, stacklevel=3)
    if isinstance(results[0], Exception) and all(isinstance(result, Exception) for result in results):
        raise results[0]
    return results


def reported(settings: list[Pairing], results: list[Result | Exception]) -> Sweep:
    sweep = Sweep(settings[: len(results)], results)
    if sweep.failures:
        failed = listed([f"{settings[place]} ({sweep.statuses[place]})" for place in sweep.failures], 4)
        warn(FailedFits(f"{len(sweep.failures)} of {len(sweep)} fits failed: {failed}. See sweep.failures."))
    for place, result in enumerate(results):
        for doubt in (
            result.verdict.doubts if isinstance(result, Result) and place not in sweep.failures else ()
        ):
            warn(type(doubt)(f"Under {settings[place]}: {doubt}"))
    return sweep
