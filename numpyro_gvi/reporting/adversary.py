"""The adversary's report."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from numpyro_gvi.duality.conflict import LARGE_DRAG, conflict_threshold, drag, prior_z
from numpyro_gvi.duality.game import Game
from numpyro_gvi.duality.gap import Gap
from numpyro_gvi.duality.stiffness import SEVERALFOLD, Flatness, flatness, understatement
from numpyro_gvi.errors import Unavailable
from numpyro_gvi.foundation.isolation import undebugged
from numpyro_gvi.reporting.arrangement import prominence
from numpyro_gvi.reporting.axes import as_text, new_axes
from numpyro_gvi.reporting.text import Page
from numpyro_gvi.tracing.data_checks import listed

_SHOWN = 15
_NOTABLE_GAP = 0.1
# A smaller atom may be the sampler's error.
_NOTABLE_ATOM = 0.01
# By the name in `Adversary.summary`: a printed column's title, and what it means.
_COLUMNS = {
    "prior_z": ("prior z", "how many sds from its prior's centre the estimate lies"),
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
        By site: how far out in its prior the posterior mean lies, as a Normal score. Is there a conflict?
    drag
        By site: how many standard errors the data would move it. Does the conflict matter?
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

    def __init__(
        self, game: Game, annealed: bool, labels: list[str] | None = None, names: dict[str, str] | None = None
    ) -> None:
        self._index = labels or game.fitted.labels
        # The user's own labels are for reading. Programs look rows up by position.
        self._labels = [(names or {}).get(label, label) for label in self._index]
        fitted, slopes, self._game = game.fitted, game.slopes, game
        self.expected_loss, self.divergence = float(game.losses.mean()), float(game.divergences.mean())
        self.objective = self.expected_loss + self.divergence
        self.gap: Gap = game.gap(annealed)
        self.assumptions = game.assumptions()
        self.unavailable = {"gap": self.gap.method} if self.gap.status == "unavailable" else {}
        self.price = Price(game.pool.price, 0.0, game)
        if game.no_response is not None:
            self.unavailable |= dict.fromkeys(("perturbation", "price"), game.no_response)
        self.flatness: Flatness | None = None
        if game.kl_weight is not None and game.no_response is None and not game.pool.noisy:
            self.flatness = flatness(fitted, game.pool, slopes, game.kl_weight)
        else:
            self.unavailable["flatness"] = "it is stable only under KL, with a loss that is not simulated"
        self._columns = {
            "prior_z": np.asarray(prior_z(fitted, slopes.points.mean(0)), float),
            "drag": drag(slopes, game.strength),
            "understatement": understatement(fitted, slopes, game.strength),
        }
        self.prior_z, self.drag, self.understatement = map(fitted.layout.unpack, self._columns.values())
        if unscored := [name for name, values in self.prior_z.items() if np.isnan(values).any()]:
            self.unavailable["prior_z"] = f"the prior of {unscored} is improper or cannot be sampled"
        if self.flatness is not None:
            self._columns["flatness_share"] = np.concatenate([*map(np.ravel, self.flatness.shares.values())])
        self.threshold = conflict_threshold(fitted.layout.size)
        self.sentences = [*self._of_conflicts(), *self._of_the_guide(), *self._of_limits()]

    def perturbation(self, draws: dict[str, Any]) -> np.ndarray:
        """The best response to the fit, at each of the draws. A site that is left out is at its mean.

        A constant in it is free, as it adds as much to the price. Under KL it is ``weight * log(q / prior)``,
        whose price is 0.
        """
        return self._game.perturbation(draws)

    def _ranked(self) -> np.ndarray:
        alarm = np.fmax(
            np.abs(self._columns["prior_z"]) / self.threshold,
            np.abs(self._columns["drag"]) / (2 * LARGE_DRAG),
        )
        # Among hundreds of effects some are always far out, and would crowd out the scales and coefficients.
        is_conflict = np.abs(self._columns["prior_z"]) > self.threshold
        return np.lexsort((-alarm, np.where(is_conflict, 0, self._prominence)))

    @cached_property
    def _prominence(self) -> np.ndarray:
        ranks = prominence(self._game.fitted.labels)
        return np.ones(len(ranks)) if len(ranks) <= _SHOWN else ranks

    def _of_conflicts(self) -> list[str]:
        labels, z, pull = self._labels, self._columns["prior_z"], self._columns["drag"]
        ranked, is_conflict = self._ranked(), np.abs(z) > self.threshold
        conflicts = ranked[is_conflict[ranked]].tolist()
        sentences = [
            f"{labels[i]} lies {abs(z[i]):.1f} prior sd from its prior's centre, and the prior holds it "
            f"{abs(pull[i]):.1f} standard errors from where the data point. Check that prior."
            if abs(pull[i]) > LARGE_DRAG
            else f"{labels[i]} conflicts with its prior ({abs(z[i]):.1f} sd), but the fit mostly follows the "
            f"data: the prior moves it by only {abs(pull[i]):.1f} standard errors."
            for i in conflicts[:5]
        ]
        if conflicts[5:]:
            sentences.append(f"So do {listed([labels[i] for i in conflicts[5:]])}.")
        layout = self._game.fitted.layout
        for name, flags in layout.unpack(is_conflict).items():
            spreads = sorted(layout.latents[name].spread_parents - {name})
            if flags.any() and spreads:
                sentences.append(
                    f"The spread of {name}'s prior is set by {listed(spreads)}, which may have grown to "
                    "excuse the conflict and so hide its effect."
                )
        moved = [i for i in ranked if not is_conflict[i] and abs(pull[i]) > LARGE_DRAG]
        if conflicts and moved:
            sentences.append(
                f"The priors also hold {listed([labels[i] for i in moved], 5)} up to "
                f"{np.abs(pull[moved]).max():.1f} standard errors from where the data point, which may hide "
                "the conflict's effect."
            )
        return sentences or ["No prior conflicts with the data."]

    def _of_the_guide(self) -> list[str]:
        gap, labels, factors = self.gap, self._labels, self._columns["understatement"]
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
        shares = self._columns.get("flatness_share")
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
        shown = {
            name: reason for name, reason in self.unavailable.items() if name not in ("flatness", "price")
        }
        return sentences + [f"The report has no {name}: {reason}." for name, reason in shown.items()]

    def summary(self) -> Any:
        """A data frame with a row for each coordinate: conflicts first, and then the shared latents."""
        import pandas as pd

        return pd.DataFrame(self._columns, self._index).iloc[self._ranked()]

    def _labelled(self) -> Any:
        return self.summary().set_axis([self._labels[place] for place in self._ranked()])

    def to_dataset(self) -> Any:
        """The report as the ``adversary`` group of ArviZ data."""
        import xarray as xr

        numbers = {
            name: float(getattr(self, name)) for name in ("objective", "expected_loss", "divergence", "price")
        }
        numbers |= {"gap": self.gap.value, "gap_se": self.gap.se, "threshold": self.threshold}
        numbers |= {} if self.flatness is None else {"flatness": self.flatness.value}
        texts = {
            "gap_method": self.gap.method,
            "gap_status": self.gap.status,
            "report": " ".join(self.sentences),
        }
        by_coordinate = {name: ("coordinate", values) for name, values in self._columns.items()}
        return xr.Dataset({**by_coordinate, **numbers}, {"coordinate": self._index}, texts)

    def plot(self, ax: Any = None) -> Any:
        """Plot the first rows of `summary`. A dot outside the band is a conflict; a long bar means that it
        changed the answer."""
        table = self._labelled().head(_SHOWN)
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
        gap, table = self.gap, self._labelled().round(2)
        # Shares of next to nothing are noise.
        if not gap.value > _NOTABLE_GAP + 2 * gap.se:
            table = table.drop(columns="flatness_share", errors="ignore")
        paragraphs = [f"{title}: {meaning}." for title, meaning in (_COLUMNS[name] for name in table)]
        size = {"estimate": f"{gap.value:.2g} ± {gap.se:.1g}", "at least": f"at least {gap.value:.2g}"}
        paragraphs.append(
            f"The objective is {self.objective:.5g}: an expected loss of {self.expected_loss:.5g} plus a "
            f"divergence of {self.divergence:.5g}."
            + (
                f" With no guide it would be {size[gap.status]} lower, by {gap.method}."
                if gap.status in size
                else ""
            )
        )
        titled = table.rename(columns={name: title for name, (title, _) in _COLUMNS.items()})
        return Page(["Adversary's report on the priors and the guide.", *self.sentences], titled, paragraphs)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()
