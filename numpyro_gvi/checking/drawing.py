"""Draws from the exact optimum: chains adapt, and then run unchanged until their draws are worth enough."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from numpyro_gvi.checking.contest import Contest, price_of_a_call
from numpyro_gvi.checking.sampler import Move, Sampler, stacked
from numpyro_gvi.findings import ChainsDisagree, FewEffectiveDraws, Finding, Plateau, RoughGeometry
from numpyro_gvi.result.checked import Chains
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.layout import Layout

# The moves over which the step size settles, before draws are kept.
_LAST_WINDOW = 8
#: With so many effective draws, a median is right to 0.07 sd and an interval's width to 6%.
LEAST_EFFECTIVE = 300
# Chains run on to 400, as Vehtari and others (2021) advise, and to more while they have cost less than this.
_WANTED, _COSTS = np.array([5000, 700, 400]), np.array([3e7, 1.5e8, np.inf])
#: In rows and coordinates, which take about 10 ns on a CPU: what a check and a fit may spend.
FOR_A_CHECK, FOR_A_FIT = 1e9, 1e10
#: The most draws that are kept, and the most numbers in them.
_MOST_DRAWS, MOST_NUMBERS = 8192, 2**26
# Chains whose draws are worth less than this share start again with longer paths, so many times at most.
_SLOW, _RETRIES = 0.06, 3
# Chains that would end with a note of divergences have so many more tries, with shorter steps.
_LAST_TRIES = 2
# Chains that have not met after so many calls will not.
_HOPELESS = 50_000
_BATCHES, _MOST_WATCHED = 64, 1000
# Steps of random sizes diverge now and then in any tail. A larger share means a region is out of reach.
_DIVERGING = 0.01
# If the density outside the basin is above this share of that inside, much mass may lie there.
_PLATEAU = 0.003
ACROSS_MODES = 'GVI.exact with method="smc" is slower, and can cross between modes.'


class Drawn(NamedTuple):
    chains: Chains
    #: The least effective size of each latent site.
    effective: dict[str, float]


def _effective_sizes(layout: Layout, points: np.ndarray) -> dict[str, float]:
    """Of the median and of the 90% interval's ends, by the means of batches of ``(moves, chains)`` points."""
    cuts, found = max(1, _BATCHES // points.shape[1]), {}
    length = len(points) // cuts
    for name in layout.latents:
        own = layout.indices([name])
        own = own[:: 1 + len(own) // _MOST_WATCHED]
        values = np.ascontiguousarray(
            points[len(points) - cuts * length :, :, own].transpose(2, 1, 0)
        ).reshape(len(own), -1)
        ends = np.sort(values, 1)[:, (np.array([0.05, 0.5, 0.95]) * values.shape[1]).astype(int)]
        below = (values[:, None] < ends[..., None]).reshape(len(own), 3, -1, length).mean(-1)
        count, share = below.shape[-1], below.mean(-1)
        sizes = count * share * (1 - share) / np.maximum(below.var(-1, ddof=1), 1e-12)
        # Among many estimates, the least is low by chance.
        found[name] = float(
            sizes.min(initial=np.inf) * (1 + np.sqrt(2 * np.log(max(sizes.size, 1)) * 2 / count))
        )
    return found


def draw(contest: Contest, budget: float, progress_bar: bool = False) -> Drawn:
    with tqdm(desc="Sampling", unit=" moves", disable=not progress_bar, delay=1) as bar:
        # A frame that takes over late needs tries of its own.
        tuned, earlier = None, list[Sampler]()
        while True:
            while (sampler := contest.adapted(budget / 3, bar)) is not tuned:
                (tuned := sampler).tune(_LAST_WINDOW)
            price, tries = price_of_a_call(sampler.energy, sampler.frame), earlier.count(sampler)
            earlier.append(sampler)
            for drawn, moves, growth in _looks(sampler, price, budget, bar):
                is_early, least = tries < _RETRIES, min(drawn.effective.values())
                is_rough = (
                    moves.are_rough(_DIVERGING / 2) if is_early else moves.diverging.mean() > _DIVERGING
                )
                is_slow = is_early and len(moves.diverging) > 64 and least < _SLOW * moves.diverging.size
                # Paths that are twice as long at best halve the cost, so past halfway it pays to go on.
                is_slow &= growth > 2
                may_retry = tries < _RETRIES + _LAST_TRIES and not sampler.is_stopped_by_rounding
                if (is_rough or is_slow) and may_retry and contest.spent < budget / 3:
                    # Rough chains are slow for sticking, which longer paths do not cure.
                    sampler.lengthen(1 if is_rough else 2, is_rough)
                    sampler.tune(_LAST_WINDOW)
                    break
            else:
                break
    if sampler.is_near_a_plateau(_PLATEAU):
        drawn.chains.faults.append(
            Plateau(
                "The exact optimum also has mass where most rows are discounted, as a robust loss is flat "
                "far from the data. This posterior describes only the part near the data. To remove the "
                "rest, tighten the priors or lower the loss's power."
            )
        )
    return drawn


def _looks(sampler: Sampler, price: float, budget: float, bar: tqdm) -> Iterator[tuple[Drawn, Move, float]]:
    """All the draws of one unchanging kernel so far, until they are enough; and how they must yet grow."""
    energy, layout = sampler.energy, sampler.energy.layout
    most = min(_MOST_DRAWS, MOST_NUMBERS // layout.size) // energy.lanes
    points: list[np.ndarray] = []
    moves: list[Move] = []
    stride, wanted = 1, max(32, _WANTED[1] // energy.lanes)
    while True:
        while len(moves) < wanted and (len(moves) < 32 or sampler.calls * price < budget):
            moves.append(sampler.move())
            points += [sampler.here.point.astype(energy.dtype)] * (len(moves) % stride == 0)
            if len(points) > most:
                points, stride = points[1::2], 2 * stride
            bar.update()
        effective, taken = _effective_sizes(layout, np.stack(points)), stacked(moves)
        faults = list(_faults(effective, taken, sampler.is_stopped_by_rounding))
        least, spent = min(effective.values()), sampler.calls * price
        is_stuck = least < 2 * _BATCHES and (sampler.calls > _HOPELESS or sampler.is_stopped_by_rounding)
        # How many times as long the chains must run: to the next goal, or until they cannot afford it.
        goals = np.minimum(_WANTED, 0.6 * most * energy.lanes)
        growth = np.max(np.minimum(goals / max(least, 1), _COSTS / spent))
        yield Drawn(_as_chains(np.stack(points), taken, stride, faults), effective), taken, growth
        # Chains end early if the whole budget would not be enough.
        if growth <= 1 or spent >= budget * min(1, least / LEAST_EFFECTIVE + 0.1) or is_stuck:
            return
        wanted = int(len(moves) * np.clip(1.1 * growth, 1.2, 2 if least < _WANTED[1] else 8))


def _as_chains(points: np.ndarray, moves: Move, stride: int, faults: list[Finding]) -> Chains:
    statistics = {
        k: getattr(moves, k)[stride - 1 :: stride].T for k in ("acceptance_rate", "n_steps", "step_size")
    }
    # A draw is marked if any move diverged on the way to it.
    statistics["diverging"] = (
        moves.diverging[: len(points) * stride].reshape(len(points), stride, -1).any(1).T
    )
    return Chains("HMC", points.swapaxes(0, 1), statistics, faults)


def _faults(effective: dict[str, float], moves: Move, is_rounded: bool) -> Iterator[Finding]:
    if is_rounded and (slow := [name for name, size in effective.items() if size < LEAST_EFFECTIVE]):
        yield ChainsDisagree(
            f"The chains cannot move in {listed(slow)}, as the loss changes erratically between values that "
            "are very close. Call numpyro.enable_x64() first, if the floats are too coarse for so narrow a "
            "posterior. If the model has steps in a latent, as from a comparison, make them smooth."
        )
        return
    remedy = (
        "Check that the data or proper priors determine them, or reparameterise them. If they can be "
        "swapped, as labels or a network's units can, read only what no swap changes, such as predictions."
    )
    # Chains that never meet are each worth one draw, and so is each of their batches.
    if apart := [name for name, size in effective.items() if size < 2 * _BATCHES]:
        yield ChainsDisagree(
            f"The chains disagree on {listed(apart)}, which may have several modes. {remedy} " + ACROSS_MODES
        )
    elif few := [name for name, size in effective.items() if size < LEAST_EFFECTIVE]:
        yield FewEffectiveDraws(
            f"The effective sample size of {listed(few)} is as low as {min(effective.values()):.0f}. {remedy}"
        )
    if moves.diverging.mean() > _DIVERGING:
        yield RoughGeometry(
            f"{moves.diverging.sum():,} of {moves.diverging.size:,} transitions diverged, so the chains may "
            "avoid a part of the posterior. Tighter priors on its scales often help."
        )
