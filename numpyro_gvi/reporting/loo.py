"""Leave-one-out cross-validation that is right for any loss.

Under λ KL the posterior without row i is the posterior times ``exp(ℓ_i / λ)``, ℓ_i being the row's weighted
loss. That is ``1 / p_i`` only for the plain log-loss. Where the ratio does not hold, or has too heavy a
tail, the rows are refitted without, in folds.

A group is left out as one row that holds all of its own, and its latents are then drawn from their prior.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.csgraph import connected_components
from tqdm import tqdm

from numpyro_gvi import path
from numpyro_gvi.errors import GVIError, warn
from numpyro_gvi.findings import MaxSteps, ThinTail
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, stream
from numpyro_gvi.losses.density_power import BetaLoss
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.reporting.smoothing import FEWEST_EFFECTIVE, Average, pareto_smoothed
from numpyro_gvi.result.finished import Ending, Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.levels import Units
from numpyro_gvi.result.row_terms import is_simulated, kl_weight, row_parts, row_shares
from numpyro_gvi.tracing.data_checks import rows_text
from numpyro_gvi.tracing.predictive import fresh_sites
from numpyro_gvi.tracing.program import Noise
from numpyro_gvi.tracing.wrappers import innermost

ROBUST_POWER = 0.5
# In draws times rows: beyond the first there are fewer draws, and the second are held at a time.
_MOST_NUMBERS, _IN_A_BLOCK = 40_000_000, 8_000_000
# Few draws from a group's prior fall where its rows put it.
_FOR_NEW_GROUPS = 20_000
# Rows whose losses correlate less than this say little about each other. A refit may lack this share of all.
_RELATED, _FEW = 0.2, 0.001


class Score(NamedTuple):
    """Minus this loss, in the unit ``exp(log_unit)``."""

    loss: Loss
    log_unit: float = 0.0


class HeldOut(NamedTuple):
    """For each row that counts, or each group, flat."""

    scores: np.ndarray
    in_sample: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray
    #: Which of the site's rows those are.
    counted: np.ndarray
    draws: int
    good_k: float
    method: str
    unreliable: bool


def _score_of(fitted: Fitted, name: str, score: Any, values: np.ndarray) -> Score:
    """The score that the user asked for. ``values`` are the site's, with rows first."""
    site = fitted.layout.observed[name]
    if isinstance(score, Loss):
        if score.couples_rows:
            raise GVIError(f"{type(score).__name__} joins rows, so it cannot score one. Use HyvarinenLoss().")
        return Score(score.replace(weight=1.0, weighting="fixed"))
    if not isinstance(score, str) or score not in ("log", "robust"):
        raise GVIError(f'The score must be "log", "robust" or a loss such as CRPSLoss(), not {score!r}.')
    if score == "log":
        return Score(LogLoss())
    columns = values.reshape(len(values), -1).astype(float)
    power = ROBUST_POWER * min(1.0, 4 / columns.shape[1])
    # The unit comes from the data alone, so that it is the same for all models that are compared.
    spreads = np.median(np.abs(columns - np.median(columns, 0)), 0)
    spreads = np.where(spreads > 0, spreads, np.where(columns.std(0) > 0, columns.std(0), 1.0))
    return Score(BetaLoss(power, 1.0), 0.0 if site.is_discrete else -power * float(np.log(spreads).sum()))


@sized_jit(1)
def _shares_and_values(fitted: Fitted, name: str) -> tuple[Array, Array]:
    site = fitted.run(fitted.program.centre()).model.observations[name]
    values = jnp.broadcast_to(site.value, site.shape + site.distribution.event_shape)
    return row_shares(fitted.losses[name], site), values


@sized_jit(1, 2, 3, 4, repeated=True)
def _at_draws(
    fitted: Fitted,
    name: str,
    count: int,
    fresh: frozenset[str],
    size: int,
    members: Any,
    score: Score,
    rng_key: Array,
) -> tuple[Array, Array]:
    """The scores and the losses: by row, or summed over the ``members`` of each of ``size`` groups."""

    def at_draw(noise: Noise) -> tuple[Array, Array]:
        run = fitted.run(noise).model
        if fresh:
            kept = {k: run.sites[k]["value"] for k in fitted.layout.latents if k not in fresh}
            run = fitted.program.model.run(
                fitted.data, fitted.setting.params, stream(noise.key, 8), kept, others=None
            )
        site = run.observations[name]
        needs = f"This score needs a normalised density, but the likelihood of {name!r}"
        if score.loss.needs_density and not getattr(innermost(site.distribution), "is_normalized", True):
            raise GVIError(f"{needs} has no normaliser. Pass score=HyvarinenLoss().")
        try:
            score.loss.estimator(site)
            scores = -score.loss.evaluate(site, stream(noise.key, 7), score.log_unit).values
        except NotImplementedError:
            raise GVIError(f"{needs} can only be sampled. Pass score=CRPSLoss().") from None
        losses = row_parts(fitted, run, noise.key)[name]
        if members is None:
            return scores, losses
        # A wild draw of an effect may overflow, which is a density of 0.
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores) if fresh else scores
        sums = partial(jax.ops.segment_sum, segment_ids=members.ravel(), num_segments=size)
        return sums(scores.ravel()), sums(losses.ravel())

    return fitted.over_draws(at_draw, rng_key, count, paired=True)


def _why_refit(fitted: Fitted, name: str) -> str | None:
    """Why reweighting the draws would not give the fit without a row."""
    pieces = [piece for piece in fitted.program.pieces.pieces if piece.latents]
    if kl_weight(fitted) is None:
        return "the divergence is not KL"
    if fitted.losses[name].couples_rows:
        return "the loss joins rows in pairs"
    if fitted.program.model_params:
        return "the model has parameters that are optimised"
    if fitted.layout.size > 1 and (len(pieces) > 1 or pieces[0].diagonal or pieces[0].kind == "direct"):
        return "the guide is not one joint law"
    return "the loss is simulated" if is_simulated(fitted, name) else None


def leave_out(
    fit: Result,
    name: str,
    asked: Any,
    folds: int,
    rng_key: Array,
    index: np.ndarray | None,
    units: Units | None,
) -> HeldOut:
    """``index`` labels the rows in messages, or the groups if there are ``units``."""
    fitted = fit.fitted
    shares, data = jax.device_get(_shares_and_values(fitted, name))
    counted, members, unit, fresh = shares > 0, None, "row", frozenset[str]()
    if units is not None:
        members, unit = np.where(counted, units.members[name], -1), "group"
        counted, fresh = np.isin(np.arange(len(units.labels)), members), _fresh(fitted, units, asked)
    rows = int(counted.sum())
    if rows < 2:
        raise GVIError(f"loo() needs at least two {unit}s, but {name!r} has {rows}. An event is one row.")
    score = _score_of(fitted, name, asked, data[shares > 0])
    draws = int(np.clip(_MOST_NUMBERS // counted.size // 400 * 400, 400, _FOR_NEW_GROUPS if fresh else 4000))
    good_k, bar = min(1 - 1 / np.log10(draws), 0.7), fit.problem.request.progress_bar
    block = max(
        own
        for own in range(2, draws + 1, 2)
        if not draws % own and (own == 2 or own * counted.size <= _IN_A_BLOCK)
    )

    def at_draws(
        fitted: Fitted, chosen: np.ndarray, fresh: frozenset[str] = frozenset()
    ) -> Iterator[list[np.ndarray]]:
        """The scores and the losses of the ``chosen`` rows, for one block of draws at a time."""
        keys = [rng_key] if block == draws else jax.random.split(rng_key, draws // block)
        places = np.flatnonzero(counted)[chosen] if len(chosen) < counted.size else slice(None)
        for key in tqdm(keys, "Scoring", disable=not bar, delay=1, leave=False):
            parts = _at_draws(fitted, name, block, fresh, counted.size, members, score, key)
            yield [np.asarray(part).reshape(block, -1)[:, places] for part in parts]

    def named(flags: np.ndarray) -> str:
        return rows_text(flags, index).replace("row", unit, 1)

    why = "a group has latents of its own" if fresh else _why_refit(fitted, name)
    is_log, strength = isinstance(score.loss, LogLoss), kl_weight(fitted) or 1.0
    plain, tilted = Average(is_log), Average(is_log)
    for values, losses in at_draws(fitted, np.arange(rows)):
        plain.add(values)
        tilted.add(values, losses / strength)
    scores, thin, pareto_k, refitted = tilted.scores, tilted.is_thin, np.zeros(rows), np.ones(rows, bool)
    if why is None:
        uneven = np.flatnonzero(tilted.is_uneven)
        for chosen in np.array_split(uneven, 1 + len(uneven) * draws // _IN_A_BLOCK) if len(uneven) else ():
            values, losses = map(np.vstack, zip(*at_draws(fitted, chosen), strict=True))
            log_weights, pareto_k[chosen] = pareto_smoothed(losses.T / strength)
            smoothed = Average(is_log).add(values, log_weights.T)
            scores[chosen], thin[chosen] = smoothed.scores, smoothed.is_thin
        why, refitted = f"Pareto k is above {good_k:.2f}", ~(pareto_k <= good_k)
    held, settled = np.flatnonzero(refitted), True
    if 1 < len(held) <= _FEW * rows:
        groups = _apart_if_related(held, np.vstack([own for _, own in at_draws(fitted, held)]), folds)
    else:
        # These depend on the rows alone, so that models which are compared share them.
        shuffled = np.random.default_rng(0).permutation(held)
        groups = np.array_split(shuffled, min(folds, len(held))) if len(held) else []
    for group in tqdm(groups, "Refitting", disable=not bar, delay=1, leave=False):
        flags = _flags(counted, group)
        refit = _without(
            fit, name, flags if members is None else flags[members] & (members >= 0), named(flags)
        )
        average, group = Average(is_log), np.sort(group)
        for values, _ in at_draws(refit.fitted, group, fresh):
            average.add(values)
        scores[group], thin[group] = average.scores, average.is_thin
        settled &= refit.ending is Ending.SETTLED
    remedy = "Compare the other groups' scores too." if fresh else 'Pass score="robust".'
    _check(name, _flags(counted, ~np.isfinite(scores)), _flags(counted, thin), settled, named, remedy)
    made = "1 fold" if len(groups) == 1 else f"{len(groups)} folds"
    parts = ["importance sampling with the loss's own ratios"] * (len(held) < rows)
    parts += [f"{len(held):,} of {rows:,} {unit}s refitted in {made}, as {why}"] * bool(groups)
    unreliable = bool(thin.any() or not settled)
    return HeldOut(
        scores, plain.scores, pareto_k, refitted, counted, draws, good_k, "; ".join(parts), unreliable
    )


def _apart_if_related(held: np.ndarray, losses: np.ndarray, folds: int) -> list[np.ndarray]:
    """The fewest folds for a few rows among many, from their ``losses`` at each draw."""
    _, kin = connected_components(~(np.abs(np.corrcoef(losses.T)) < _RELATED))
    turn = np.tril(kin[:, None] == kin, -1).sum(1) % folds
    return [held[turn == fold] for fold in np.unique(turn)]


def _fresh(fitted: Fitted, units: Units, asked: Any) -> frozenset[str]:
    """The latents that a group which the fit has not seen takes from their prior."""
    if units.local and not (isinstance(asked, LogLoss) or (isinstance(asked, str) and asked == "log")):
        raise GVIError(
            f"A new group's {list(units.local)} are unknown, and a loss's mean over their prior would favour "
            'the model with the narrowest one. Pass score="log", which integrates them out.'
        )
    return fresh_sites(fitted.program.model, units.local)


def _flags(counted: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    flags = np.zeros(counted.size, bool)
    flags[np.flatnonzero(counted)[chosen]] = True
    return flags.reshape(counted.shape)


def _without(fit: Result, name: str, held: np.ndarray, said: str) -> Result:
    loss = fit.fitted.losses[name]
    refit = path.refit(fit, {name: loss.replace(weight=np.where(held, 0.0, loss.weight))}, fixed_key())
    if refit.ending is Ending.INTERRUPTED:
        raise KeyboardInterrupt
    if refit.verdict.status in ("stalled", "diverged"):
        cause = refit.verdict.doubts[0]
        raise GVIError(f"loo's refit without {said} of {name!r} failed. {cause} More folds may help.")
    return refit


def _check(
    name: str, infinite: np.ndarray, thin: np.ndarray, settled: bool, named: Callable[..., str], remedy: str
) -> None:
    if infinite.any():
        raise GVIError(
            f"The score of {name!r} is not finite in {named(infinite)}: the model gives such a "
            f"value no density at all. {remedy}"
        )
    if thin.any():
        warn(
            ThinTail(
                f"The log score of {name!r} in {named(thin)} rests on fewer than "
                f"{FEWEST_EFFECTIVE} of the draws, as that is far in the tail. It is probably too low, and "
                f"may decide a comparison by itself. {remedy}"
            )
        )
    if not settled:
        warn(MaxSteps(f"Some of loo's refits of {name!r} reached max_steps before they had settled."))
