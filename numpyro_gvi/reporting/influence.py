"""The influence of rows, as tables and a plot."""

from typing import Any

import numpy as np
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.isolation import undebugged
from numpyro_gvi.foundation.keys import checked
from numpyro_gvi.foundation.pytree import count
from numpyro_gvi.reporting.axes import as_text, new_axes
from numpyro_gvi.reporting.linear_response import LinearResponse
from numpyro_gvi.reporting.plots import draw_rows, name_rows, select
from numpyro_gvi.reporting.text import Page, Printed
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.row_names import Columns, flat_labels, index_for

_SHOWN, _PLOTTED = 10, 4


@undebugged
class Influence(Printed):
    """What each row of one site does to the posterior, to first order. `Posterior.influence` makes one.

    Attributes
    ----------
    effects
        A data frame with a row for each row and a column for each element of a latent: how far the row's
        presence moves that posterior mean. Dropping a row of the data moves it as far the other way.
    standardized
        The same, in posterior sds. Beyond about 1, first order understates what a refit would do.
    function
        The influence function of the posterior means: their derivative in ε, when a share ε of the data is
        replaced by that row. It is n times the row's effect less the mean effect of the data's rows.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import GVI
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)
    >>> key, y = jax.random.key(0), np.array([2.1, 1.8, 2.3, 1.6, 2.2, 8.0])
    >>> posterior = GVI(model).fit(key, y, progress_bar=False)
    >>> round(float(posterior.influence().effects.loc[5, "mu"]), 1)
    0.8
    """

    def __init__(
        self,
        response: LinearResponse,
        site: str,
        index: np.ndarray | None,
        new: tuple[BoundModel, Data, Columns] | None = None,
    ) -> None:
        import pandas as pd

        self._response, self._site, self._new, self._is_new = response, site, new, new is not None
        moves, mean_move, counted = self._moves(response)
        self._rows = int(np.sum(response.shares[site] > 0))
        index = flat_labels(counted, index_for(counted, None, new[2]) if new else index)
        self.effects = pd.DataFrame(moves @ response.means, index, response.labels)
        self.standardized = self.effects / np.where(response.sd > 0, response.sd, np.inf)
        self.function = self._rows * (self.effects - mean_move @ response.means)

    def _moves(self, response: LinearResponse) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """In the response's steps: each row's, and the mean of the data's. Then which rows count."""
        own, in_data = response.rows[self._site], response.shares[self._site] > 0
        slopes, counted = response.new_rows(self._site, *self._new) if self._new else (own, in_data)
        return -slopes[:, counted].T.astype(float), -own[:, in_data].mean(1, dtype=float), counted

    def density(self, rng_key: Array, num_samples: int = 1000) -> tuple[dict[str, Array], np.ndarray]:
        """The posterior influence function, over the posterior's density: ``d log q(θ) / dε``.

        Returns
        -------
        draws
            Of the latents, draws first.
        values
            Of shape ``(num_samples, rows)``. For a Gibbs posterior it is ``-n (g - E_q g)``, where g is the
            row's weighted loss less the mean over the data.
        """
        if self._response.has_too_many_scales:
            raise GVIError(
                "The influence on the density needs the guide's scales to respond, and they are too many. "
                "Use the influence on the means, in effects and function."
            )
        rng_key, num_samples = checked(rng_key), count(num_samples, "num_samples")
        draws, slopes = self._response.with_scales.log_density_slopes(rng_key, num_samples)
        moves, mean_move, _ = self._moves(self._response.with_scales)
        return draws, self._rows * slopes.T @ (moves - mean_move).T

    def _most_moved(self, most: int) -> list[str]:
        return list(self.standardized.abs().max().nlargest(most).index)

    def plot(self, ax: Any = None, *, var_names: list[str] | None = None, x: Any = None) -> Any:
        """Plot each row's effect in posterior sds.

        Parameters
        ----------
        var_names
            Latent sites or columns of `effects`. The default is the four that some row moves the most.
        x
            A place for each row on the horizontal axis, such as the new values. Lines then join the rows.
        """
        table = self.standardized[
            select(list(self.effects), var_names) if var_names else self._most_moved(_PLOTTED)
        ]
        if x is not None and np.shape(x) != (len(table),):
            raise GVIError(
                f"x must give a place to each of {len(table):,} rows, but has shape {np.shape(x)}."
            )
        ax = new_axes(ax, (7, 3.6))
        ax.axhline(0, color="0.6", linewidth=0.8)
        lines = []
        for place, label in enumerate(table):
            values = table[label].to_numpy()
            if x is None:
                lines.append(draw_rows(ax, np.arange(len(values)), values, f"C{place}"))
            else:
                order = np.argsort(x)
                lines += ax.plot(np.asarray(x)[order], values[order], color=f"C{place}")
        rows = f"{'new ' * self._is_new}row of {as_text(self._site)}"
        ax.set(xlabel=rows, ylabel="effect on the mean (posterior sds)")
        ax.legend(
            lines,
            map(as_text, table),
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            ncols=2 if max(map(len, table)) > 14 else 4,
            frameon=False,
            fontsize="small",
        )
        if x is None:
            values = table.to_numpy()
            extreme = values[np.arange(len(values)), np.abs(values).argmax(1)]
            name_rows(ax, np.arange(len(values)), extreme, np.abs(extreme), table.index)
        return ax

    def _page(self) -> Page:
        largest = self.standardized.abs().max(axis=1).to_numpy()
        table = self.standardized.iloc[np.argsort(-largest, kind="stable")[:_SHOWN]]
        most = f": row {table.index[0]} moves {table.iloc[0].abs().idxmax()} the most" if len(table) else ""
        heading = [
            f"Influence of {len(largest):,} {'new ' * self._is_new}rows of {self._site}{most}.",
            "The table shows how far each row moves each posterior mean, in posterior sds.",
        ]
        notes = ["Effects beyond 1 sd are rough estimates. Refit without the row to be sure."] * bool(
            largest.max(initial=0) > 1
        )
        notes += [
            "The guide's scales are too many to follow, and were held fixed."
        ] * self._response.has_too_many_scales
        shown = [label for label in table if label in self._most_moved(6)]
        return Page(heading, table[shown].round(3), notes)
