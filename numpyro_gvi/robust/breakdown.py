"""A fit that outliers have taken over, as shown by another that explains most rows far better."""

import math
from collections.abc import Iterator

import jax
import numpy as np
import scipy

from numpyro_gvi.findings import Breakdown, Finding
from numpyro_gvi.fitting.landscape import firmer_power
from numpyro_gvi.fitting.search import Survey
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.robust.probing import Spread
from numpyro_gvi.tracing.layout import Layout

# In sds of the fit: two powers differ by about one on clean data.
_APART = 4.0
# What the rival gains in log-density on each of its likelier half of the rows: a scale 1.3 times as tight.
_BETTER = 0.25
# In a small sample, half of the rows lie near some curve by chance. That gains about so much a coordinate.
_BY_CHANCE = 2.0
# Cutting the tails off clean data gains up to three quarters of the log of the number of ways to choose the
# rows.
_PRICE = 0.85
# No single row decides.
_MOST_GAINED = 10.0


def likelier_half(log_densities: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each point, the mean log-density of the half of the rows that it suits best."""
    log_densities = np.nan_to_num(np.asarray(log_densities, float), nan=-1e30, neginf=-1e30)
    order = np.argsort(-log_densities, 1)
    weights = counts[order] * (np.cumsum(counts[order], 1) - counts[order] < counts.sum() / 2)
    return np.sum(weights * np.take_along_axis(log_densities, order, 1), 1) / weights.sum(1)


@np.errstate(invalid="ignore")  # A density may be infinite.
def _pays_for_its_outliers(survey: Survey) -> np.ndarray:
    """Whether each point gains enough on the rows that it keeps, for having been free to choose them."""
    counted = survey.counts > 0
    is_kept = (survey.log_weights > math.log(DISCOUNTED)) & counted
    gains = np.sum(
        (survey.log_densities - survey.log_densities[0]).clip(max=_MOST_GAINED), 1, float, where=is_kept
    )
    rows, kept = counted.sum(), is_kept.sum(1)
    log_choices = -np.log(rows + 1) - scipy.special.betaln(kept + 1, rows - kept + 1)
    return gains > _PRICE * np.maximum(log_choices, 1.0)


def _shown(fitted: Fitted, point: np.ndarray, place: int) -> str:
    """A coordinate in its site's own units, where it has such."""
    layout = fitted.layout
    name = next(name for name in layout.latents if place in layout.indices([name]))
    latent, own = layout.latents[name], layout.indices([name])
    if latent.transform is None or latent.shape != latent.unconstrained_shape:
        return f"{point[place]:.3g} (unconstrained)"
    return f"{np.ravel(latent.transform(point[own].reshape(latent.shape)))[place - own[0]]:.3g}"


def better_fit(survey: Survey, spread: Spread, layout: Layout) -> int | None:
    """Which of the minima under a larger power explains most rows far better than the ``spread`` does."""
    counts = survey.counts
    halves = likelier_half(survey.log_densities, counts)
    distances = np.abs(survey.points - spread.loc) / spread.sd
    # A hierarchy holds its effects together, so they are not free to chase half of the rows.
    free = len(spread.loc) - len(layout.indices(layout.effects if layout.is_hierarchical else []))
    half = float(np.sum(counts > 0)) / 2
    # A fit that has since left its start for the rival needs no note.
    is_rival = survey.is_sound & (distances.max(1) > np.maximum(_APART, distances[0].max()))
    is_rival &= (halves - halves[0] > max(_BETTER, _BY_CHANCE * (free + 1) / half)) & (half > 2 * free)
    is_rival &= _pays_for_its_outliers(survey)
    # One that differs in its scale alone says least.
    linear = layout.indices(name for name, own in layout.latents.items() if own.is_linear)
    return (
        int(np.argmax(is_rival * (1 + distances[:, linear].max(1, initial=0.0)))) if is_rival.any() else None
    )


def breakdown(result: Result) -> Iterator[Finding]:
    start, fitted = result.problem.request.start, result.own
    survey = None if start is None else jax.device_get(start.survey)
    if survey is None or not (spread := Spread.of_guide(fitted) or Spread.of(start.loc, start.root)):
        return
    if (rival := better_fit(survey, spread, fitted.layout)) is None:
        return
    distances = np.abs(survey.points[rival] - spread.loc) / spread.sd
    places = [place for place in np.argsort(-distances)[:3] if distances[place] > _APART]
    changes = [
        f"{fitted.labels[place]} is {_shown(fitted, survey.points[rival], place)}, not "
        f"{_shown(fitted, spread.loc, place)}"
        for place in sorted(places)
    ]
    loss = next(loss for loss in fitted.losses.values() if isinstance(loss, DensityPowerLoss))
    power = loss.power
    yield Breakdown(
        f"Outliers may have taken over this fit. With a larger {loss.power_name}, "
        f"{float(firmer_power(power)):.2g}, another fit explains most rows far better: there "
        f"{'; '.join(changes)}. Fit again with GammaLoss({float(firmer_power(power)):.2g}) or more, and "
        "compare the rows that each discounts."
    )
