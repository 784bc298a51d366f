"""The adversary's report."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array

from numpyro_gvi.adversary.game import Game
from numpyro_gvi.adversary.gap import Gap
from numpyro_gvi.adversary.inquiry import LARGE_DRAG
from numpyro_gvi.adversary.stiffness import SEVERALFOLD, Flatness, flatness, understatement
from numpyro_gvi.errors import Unavailable
from numpyro_gvi.foundation.isolation import undebugged
from numpyro_gvi.reporting.arrangement import prominence
from numpyro_gvi.reporting.axes import as_text, new_axes
from numpyro_gvi.reporting.live import Live
from numpyro_gvi.reporting.text import Page
from numpyro_gvi.tracing.data_checks import listed

_SHOWN = 15
_NOTABLE_GAP = 0.1
# A smaller atom may be the sampler's error.
_NOTABLE_ATOM = 0.01
_NO_GUIDE = "The draws are from the exact optimum, so no guide limits them."
# By the name in `Adversary.summary`: a printed column's title, and what it means.
_COLUMNS = {
    "prior_z": ("prior z", "how many sds from its prior's centre it lies, once any wrong prior is let go"),
    "drag": ("drag", "how many standard errors the data would move it if the prior let go"),
    "understatement": ("too narrow by", "the factor by which missing correlations shrink its sd"),
    "flatness_share": ("share of misfit", "its part in what a richer guide would gain"),
}


class Price(float):
    """The best response's price. Call it with a perturbation of your own for the price of that.

    A perturbation maps a dict of draws, as `Posterior.sample` gives, to one number for each draw. Its price
    comes from importance sampling, with the error `se`, and is too low if the draws miss where it is high.
    """

    se: float
    _game: Game

    def __new__(cls, value: float, se: float, game: Game) -> "Price":
        price = super().__new__(cls, value)
        price.se, price._game = se, game
        return price

    def __call__(self, perturbation: Callable[[dict[str, np.ndarray]], Any]) -> "Price":
        try:
            return Price(*self._game.price_of(perturbation), self._game)
        except Unavailable as reason:
            raise Unavailable(f"The price of a given perturbation is unavailable: {reason}.") from None


@undebugged
class Adversary:
    """The dual problem's other player, who adds a function to the loss and pays a price set by the prior.

    `Posterior.adversary` makes one. Values by site are in unconstrained space.

    Attributes
    ----------
    objective, expected_loss, divergence
        The fit's objective and its two terms, the divergence with its weight.
    price
        What the best response costs. Call it to price a perturbation of your own.
    gap
        How much a guide with no constraints could lower the objective: ``value``, ``se``, ``method``,
        ``status``, ``khat`` and ``atom``.
    prior_z
        By site: how far out in its prior the estimate lies, as a Normal score, once the priors that the data
        contradict are let go. Is there a conflict?
    drag
        By site: how many standard errors the data would move it, if those priors and its own site's were let
        go. Does the conflict matter?
    flatness
        Under KL, the perturbed loss's sd (``value``) and each coordinate's part in it (``shares``).
    understatement
        By site: the factor by which the sd is too small for want of correlations in the guide.
    threshold
        The ``prior_z`` beyond which a conflict is reported.
    unavailable
        For each of these that is NaN or None, the reason.
    assumptions
        The assumptions of the duality theorem that fail here.
    sentences
        The findings, in words.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import GVI
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)
    >>> key, y = jax.random.key(0), np.array([2.1, 1.8, 2.3, 1.6, 2.2, 8.0])
    >>> posterior = GVI(model).fit(key, y, progress_bar=False)
    >>> posterior.adversary(key).sentences[0]
    'No prior conflicts with the data.'
    """

    def __init__(self, live: Live, rng_key: Array, annealed: bool, labels: list[str] | None = None) -> None:
        result, self._live, self._rng_key, self._annealed = live.result, live, rng_key, annealed
        self._index = labels or result.own.labels
        # The user's own labels are for reading. Programs look rows up by position.
        names = {} if labels else live.user_labels(self._index)
        self._labels, self._unpack = (
            [names.get(label, label) for label in self._index],
            result.own.layout.unpack,
        )
        # Chains have no guide, so a report on one would have to fit it. That waits until it is asked for.
        self._has_guide = result.chains is None or annealed
        of_the_guide = [*self._of_the_guide(), *self._of_limits()] if self._has_guide else [_NO_GUIDE]
        self._priors = priors = live.priors
        self.prior_z, self.drag = self._unpack(priors.prior_z.copy()), self._unpack(priors.drag.copy())
        self.threshold = priors.threshold
        self.sentences = [*priors.sentences(self._labels), *of_the_guide]
        self.sentences += [f"The report has no {name}: {reason}." for name, reason in self._unscored.items()]

    @cached_property
    def _game(self) -> Game:
        return Game(self._live.guided.fitted, self._rng_key)

    @cached_property
    def expected_loss(self) -> float:
        return float(self._game.losses.mean())

    @cached_property
    def divergence(self) -> float:
        return float(self._game.divergences.mean())

    @cached_property
    def objective(self) -> float:
        return self.expected_loss + self.divergence

    @cached_property
    def gap(self) -> Gap:
        return self._game.gap(self._annealed)

    @cached_property
    def assumptions(self) -> list[str]:
        return self._game.assumptions()

    @cached_property
    def price(self) -> Price:
        return Price(self._game.pool.price, 0.0, self._game)

    @cached_property
    def flatness(self) -> Flatness | None:
        game = self._game
        if game.kl_weight is None or game.no_response is not None or game.pool.noisy:
            return None
        return flatness(game.fitted, game.pool, game.slopes, game.kl_weight)

    @cached_property
    def understatement(self) -> dict[str, np.ndarray]:
        return self._unpack(self._of_stiffness["understatement"])

    @cached_property
    def unavailable(self) -> dict[str, str]:
        return self._unplayed | self._unscored

    @property
    def _unplayed(self) -> dict[str, str]:
        found = {"gap": self.gap.method} if self.gap.status == "unavailable" else {}
        if self._game.no_response is not None:
            found |= dict.fromkeys(("perturbation", "price"), self._game.no_response)
        if self.flatness is None:
            found["flatness"] = "it is stable only under KL, with a loss that is not simulated"
        return found

    @property
    def _unscored(self) -> dict[str, str]:
        found = {}
        if names := [name for name, values in self.prior_z.items() if np.isnan(values).any()]:
            found["prior_z"] = f"the prior of {names} is improper or cannot be sampled"
        if names := [name for name, values in self.drag.items() if np.isnan(values).any()]:
            found["drag"] = f"no minimum was found without the prior of {names}"
        return found

    @cached_property
    def _of_stiffness(self) -> dict[str, np.ndarray]:
        game = self._game
        found = {"understatement": understatement(game.fitted, game.slopes, game.strength)}
        if self.flatness is not None:
            found["flatness_share"] = np.concatenate([*map(np.ravel, self.flatness.shares.values())])
        return found

    def _columns(self, with_guide: bool = True) -> dict[str, np.ndarray]:
        return {"prior_z": self._priors.prior_z, "drag": self._priors.drag} | (
            self._of_stiffness if with_guide else {}
        )

    def perturbation(self, draws: dict[str, Any]) -> np.ndarray:
        """The best response to the fit, at each of the draws. A site that is left out is at its mean.

        A constant in it is free, as it adds as much to the price. Under KL it is ``weight * log(q / prior)``,
        whose price is 0.
        """
        return self._game.perturbation(draws)

    @cached_property
    def _ranked(self) -> np.ndarray:
        priors, ranks = self._priors, prominence(self._live.result.own.labels)
        alarm = np.fmax(np.abs(priors.prior_z) / self.threshold, np.abs(priors.drag) / (2 * LARGE_DRAG))
        # Among hundreds of effects some are always far out, and would crowd out the scales and coefficients.
        return np.lexsort((-alarm, np.where(priors.is_conflict, 0, ranks if len(ranks) > _SHOWN else 1)))

    def _of_the_guide(self) -> list[str]:
        gap, labels, factors = self.gap, self._labels, self._of_stiffness["understatement"]
        sentences = []
        narrow = [labels[i] for i in np.argsort(-factors) if factors[i] > SEVERALFOLD]
        if narrow:
            sentences.append(
                f"The guide understates the sd of {listed(narrow)}, by a factor of up to "
                f"{factors.max():.2g}, because it lacks their correlations. Use a full-covariance guide, or "
                "centre the covariates."
            )
        if gap.status == "unavailable":
            return sentences
        if gap.atom > _NOTABLE_ATOM:
            sentences.append(
                "Without the guide's constraint, this objective would put "
                f"{100 * np.floor(1000 * gap.atom) / 1000:.3g}% of the mass on one point. The spread comes "
                "from the guide family."
            )
        elif gap.value > _NOTABLE_GAP + 2 * gap.se:
            size = f"{'about' if gap.status == 'estimate' else 'at least'} {gap.value:.2f}"
            sentences.append(
                f"The guide is too stiff. A richer guide could lower the objective by {size}, and over "
                f"{_NOTABLE_GAP} matters.{self._misfit()}"
            )
        elif gap.status == "estimate":
            sentences.append(
                "A richer guide would gain little near this fit. Other modes were not ruled out."
            )
        else:
            sentences.append("What a richer guide would gain could not be measured. Try annealed=True.")
        return sentences

    def _misfit(self) -> str:
        shares = self._of_stiffness.get("flatness_share")
        if shares is None or np.isnan(shares).any():
            return ""
        worst = [self._labels[i] for i in np.argsort(-shares) if shares[i] > shares.max() / 2]
        factorised = (
            all(piece.diagonal for piece in self._game.fitted.program.pieces.pieces) and len(shares) > 1
        )
        remedy = "a full-covariance guide" if factorised else "refine, or a mixture"
        return f" The misfit is in {listed(worst, 5)}: try {remedy}."

    def _of_limits(self) -> list[str]:
        sentences = [f"The duality theorem does not cover this fit: {failed}." for failed in self.assumptions]
        shown = {name: reason for name, reason in self._unplayed.items() if name not in ("flatness", "price")}
        return sentences + [f"The report has no {name}: {reason}." for name, reason in shown.items()]

    def summary(self) -> Any:
        """A data frame with a row for each coordinate: conflicts first, and then the shared latents."""
        import pandas as pd

        return pd.DataFrame(self._columns(), self._index).iloc[self._ranked]

    def _labelled(self, with_guide: bool) -> Any:
        import pandas as pd

        return pd.DataFrame(self._columns(with_guide), self._labels).iloc[self._ranked]

    def to_dataset(self) -> Any:
        """The report as the ``adversary`` group of ArviZ data."""
        return self._dataset(True)

    def _dataset(self, with_guide: bool) -> Any:
        import xarray as xr

        numbers, texts = {"threshold": self.threshold}, {"report": " ".join(self.sentences)}
        if with_guide:
            terms = ("objective", "expected_loss", "divergence", "price")
            numbers |= {name: float(getattr(self, name)) for name in terms}
            numbers |= {"gap": self.gap.value, "gap_se": self.gap.se}
            numbers |= {} if self.flatness is None else {"flatness": self.flatness.value}
            texts |= {"gap_method": self.gap.method, "gap_status": self.gap.status}
        columns = {name: ("coordinate", values) for name, values in self._columns(with_guide).items()}
        return xr.Dataset({**columns, **numbers}, {"coordinate": self._index}, texts)

    def plot(self, ax: Any = None) -> Any:
        """Plot the first rows of `summary`. A dot outside the band is a conflict; a long bar means that it
        changed the answer."""
        table = self._labelled(False).head(_SHOWN)
        ax, rows = new_axes(ax, (7, 1.4 + 0.3 * len(table))), np.arange(len(table))
        ax.axvspan(-self.threshold, self.threshold, color="0.92", label="no conflict")
        ax.axvline(0, color="0.6", linewidth=0.8)
        ax.barh(
            rows, table["drag"], height=0.55, color="C0", label="held back by its prior (standard errors)"
        )
        ax.plot(table["prior_z"], rows, "o", color="C3", label="place in its prior (sds)")
        ax.set_yticks(rows, [as_text(label) for label in table.index])
        reach = 1.1 * max(1.2 * self.threshold, np.nanmax(np.abs(table[["drag", "prior_z"]].to_numpy())))
        ax.set(ylim=(len(table) - 0.4, -0.6), xlim=(-reach, reach))
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small")
        return ax

    def _page(self) -> Page:
        table = self._labelled(self._has_guide).round(2)
        # Shares of next to nothing are noise.
        if self._has_guide and not self.gap.value > _NOTABLE_GAP + 2 * self.gap.se:
            table = table.drop(columns="flatness_share", errors="ignore")
        paragraphs = [f"{title}: {meaning}." for title, meaning in (_COLUMNS[name] for name in table)]
        paragraphs += [self._of_the_objective()] if self._has_guide else []
        titled = table.rename(columns={name: title for name, (title, _) in _COLUMNS.items()})
        return Page(["Adversary's report on the priors and the guide.", *self.sentences], titled, paragraphs)

    def _of_the_objective(self) -> str:
        gap = self.gap
        size = {"estimate": f"{gap.value:.2g} ± {gap.se:.1g}", "at least": f"at least {gap.value:.2g}"}
        lower = (
            f" With no guide it would be {size[gap.status]} lower, by {gap.method}."
            if gap.status in size
            else ""
        )
        return (
            f"The objective is {self.objective:.5g}: an expected loss of {self.expected_loss:.5g} plus a "
            f"divergence of {self.divergence:.5g}.{lower}"
        )

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def adversary_group(live: Live, rng_key: Array, labels: list[str]) -> Any:
    """What the printed report shows, so that the export fits no guide that the answer does not use."""
    report = Adversary(live, rng_key, False, labels)
    return report._dataset(report._has_guide)
