"""Choosing β or γ by the estimated squared error of the posterior mean.

A small power is efficient, and biased if there are outliers (Warwick and Jones, 2005, Choosing a robustness
tuning parameter). The bias is how far the outliers would pull the sound fit, in the top-level coordinate that
they pull furthest and in its own sds. So the choice is free of units, and of a hierarchy's form.
"""

import math

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.findings import Finding, PowerInDoubt
from numpyro_gvi.fitting.gaussian_fit import Settled, settled
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.objective import Objective
from numpyro_gvi.result.choices import PowerCurve
from numpyro_gvi.robust.screening import COSTLY, Screened
from numpyro_gvi.robust.surprise import Rows, Surprises
from numpyro_gvi.tracing.layout import Layout

POWERS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7)
#: The power at which the start is sought, and the one that is taken where the data cannot choose.
PILOT, DEFAULT = 0.5, 0.3
# A row of more values than this needs smaller powers, or a few rows would take all the weight.
_WIDEST = 4
_MOST_JUDGED = 64
# In nats: a power is safe if it prefers the sound fit to the plain one by so much.
_SAFE = 5.0


def choosing_sites(asked: Objective, layout: Layout) -> list[str]:
    losses = asked.losses(layout).items()
    return [name for name, loss in losses if isinstance(loss, DensityPowerLoss) and loss.chooses_power]


def _width(layout: Layout, sites: list[str]) -> int:
    return max(math.prod(layout.observed[name].event_shape) for name in sites)


def power_scale(layout: Layout, sites: list[str]) -> float:
    """What multiplies `POWERS` for these sites."""
    return min(1.0, _WIDEST / _width(layout, sites))


def _top_level(layout: Layout) -> np.ndarray:
    """The coordinates that are no group's effect. Without a hierarchy, those are all."""
    effects = layout.effects if layout.is_hierarchical else []
    named = [name for name, own in layout.latents.items() if name not in effects and not own.spread_parents]
    smallest_first = sorted(named or layout.latents, key=lambda name: layout.latents[name].size)
    return np.concatenate([layout.indices([name]) for name in smallest_first])[:_MOST_JUDGED]


def _slopes(surprises: Surprises, coordinates: np.ndarray) -> np.ndarray:
    """Of each coordinate, in the noise of the fit's frame."""
    size = len(surprises.fit.loc)
    pull_back, each = surprises.frame(np.zeros((len(coordinates), size))).pull_back, np.arange(size)
    return pull_back(1.0 * (each == coordinates[:, None])) - pull_back(np.zeros((len(coordinates), size)))


def _objective(energy: Energy, surprises: Surprises) -> float:
    fit, noise = surprises.fit, surprises.with_scales_held[: 4 * energy.lanes]
    return energy.values(surprises.frame(noise).points).mean() - fit.log_volume


@np.errstate(all="ignore")  # An outlier's log-loss may overflow.
def power_curve(screened: Screened, sites: list[str], plain_start: np.ndarray, ordinary: Rows) -> PowerCurve:
    """``plain_start`` is a point from which to seek the log-loss's fit to all rows.

    ``ordinary`` has the weight that a row would keep for its covariates, if it is an outlier.
    """
    surprises, fit = screened.surprises, screened.fit
    energy, layout = surprises.energy, surprises.energy.layout
    powers = power_scale(layout, sites) * np.array(POWERS)
    # That of a Normal's mean (Basu and others, 1998).
    variance = (1 + powers**2 / (1 + 2 * powers)) ** (1 + _width(layout, sites) / 2)
    bias = np.zeros(len(powers))
    if any(screened.outliers[name].any() for name in sites):
        top = _top_level(layout)
        slopes, plain = _slopes(surprises, top), _plain_fit(screened, plain_start)
        sds = np.linalg.norm(slopes, axis=1)
        points, _, pull_back = surprises.frame(surprises.with_scales_held[: 2 * energy.lanes])
        kept = {k: np.where(screened.outliers[k], own, 1).astype(energy.dtype) for k, own in ordinary.items()}

        def distance(other: Settled) -> float:
            return np.max((other.loc - fit.loc)[top] ** 2 / sds**2)

        apart, pulls, energies = 0.0 if plain is None else distance(plain), bias.copy(), list[Energy]()
        rival = plain and Surprises(energy, sites, plain)
        for place, power in enumerate(powers):
            own = energy.with_power(sites, power).following(fit.loc, fit.loc[None])[0]
            # The log-loss has no rule for covariates.
            own = own.with_rules(ordinary=own.objective.rules.ordinary | kept) if power else own
            weights = own.objective.rules.ordinary
            theirs = own.with_rules(
                ordinary=weights | {k: screened.outliers[k] * weights.get(k, 1.0) for k in sites}
            )
            gradients = theirs.gradients(points, np.isin(energy.sites, sites)).astype(float)
            pull = np.mean(pull_back(gradients) - pull_back(np.zeros_like(gradients)), 0)
            bias[place] = np.nan_to_num(np.max((slopes @ pull / sds) ** 2), nan=1e30, posinf=1e30)
            pulls[place], energies = bias[place], [*energies, own]
            # A slight pull says nothing of another minimum, where the outliers have been taken in.
            if rival and _objective(own, rival) - _objective(own, surprises) < min(_SAFE, apart / 4):
                bias[place] = max(bias[place], apart) if power else apart
        # The plain fit may be nearly as good, and yet no minimum. Before doubting, see where it leads.
        for place in range(1, len(powers)) if plain and not _has_a_remedy(bias) else ():
            if reached := plain and settled(energies[place], plain.loc, plain.root):
                bias[place] = max(pulls[place], distance(reached))
    errors = bias + variance
    best = np.argmin(errors) if _has_a_remedy(bias) else -1
    return PowerCurve(float(powers[best]), powers, bias / variance[best], variance / variance[best])


def _has_a_remedy(bias: np.ndarray) -> bool:
    return not len(bias) or bias.min() < bias[0] or not bias[0] > _SAFE


def doubt_of(curve: PowerCurve) -> list[Finding]:
    text = (
        "At every power, a fit that takes the outliers in is as good as this one, which discounts them. If "
        f"they are wrong, GammaLoss({1.5 * curve.chosen:.2g}) holds them off. If they are a group of their "
        "own, give the model a mixture."
    )
    return [] if _has_a_remedy(curve.squared_bias * curve.variance[:1] ** -1) else [PowerInDoubt(text)]


def _plain_fit(screened: Screened, start: np.ndarray) -> Settled | None:
    energy = screened.surprises.energy
    weights = {name: np.ones_like(own) for name, own in screened.weights.items()}
    return None if energy.cost > COSTLY else settled(energy.log_loss(weights), start, screened.fit.root)
