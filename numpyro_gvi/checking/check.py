"""The check of a guide: importance sampling, which is nearly free, and then chains if that cannot decide."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from numpyro_gvi.checking.ensemble import CHAINS, TRANSITIONS, Ensemble, Leg
from numpyro_gvi.checking.misfit import Misfit, quantiles, stickiness, worst
from numpyro_gvi.checking.optimum_density import Frame, Well, density_parts, depth_at, watched, watched_labels
from numpyro_gvi.findings import Finding, GuideMisfit, Plateau, Unconfirmed
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, host_key, streams
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.guides.default import FULL_RANK_LIMIT, STAGE, DefaultGuide
from numpyro_gvi.result.checked import Check
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_terms import is_simulated, kl_weight
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.program import Noise

# Importance sampling decides alone if this share of its draws counts, and finds this share of the limits.
_EFFECTIVE_SHARE, _WELL_WITHIN = 0.6, 0.6
# In rows and coordinates, over all draws or gradients: what the draws may cost, and what the chains may.
_DRAWS_BUDGET, _CHAINS_BUDGET = 5e7, 4e8
_FEWEST_DRAWS, _MOST_DRAWS = 1024, 4096
# The rounds after which the chains are judged, by their later half.
_LOOKS = (2, 4, 6, 8, 12, 16, 24, 32)
# Before this round, neither the budget nor a clear failure ends chains that are still on their way.
_FEWEST_ROUNDS = 8
# Chains with less of their variance between them have each made five independent draws.
_MIXED = 0.2
# Chains seldom climb to the basin's rim. If this share of moves does, much mass may lie beyond it.
_STRAYING = 0.003
_GROUPS = 8


class Drawn(NamedTuple):
    """Draws from the guide."""

    points: Any
    values: dict[str, Any]
    #: The log of the optimum's density over the guide's, up to a constant.
    log_weights: Any
    #: The robust losses, and how far they could rise.
    robust: Any
    depths: Any


def _draw_count(layout: Layout) -> int:
    affordable = 2 ** int(np.log2(1 + _DRAWS_BUDGET / (layout.rows + layout.size)))
    return int(np.clip(affordable, _FEWEST_DRAWS, _MOST_DRAWS))


def _passes(fitted: Fitted, *_: Any) -> float:
    """With no gradient a draw costs about a third of a pass, and a nested guide's reads all of its terms."""
    layout, terms = fitted.layout, jax.tree.leaves(fitted.setting.params.get(STAGE))
    of_guide = sum(leaf.size for leaf in terms) / 4 / (layout.rows + layout.size)
    return _draw_count(layout) / 3 * (fitted.loss_cost + of_guide)


@sized_jit(passes=_passes)
def _weighed(fitted: Fitted, rng_key: Array, half: Array, weight: Array) -> Drawn:
    """``half`` is the noise of half of the draws, which the others mirror. NumPy's compiles nothing."""

    @staged
    def at_draw(own: tuple[Array, Array]) -> Any:
        pair = fitted.pair(rng_key, Noise(*own, {}))
        run = fitted.model_at(pair.point) if fitted.layout.discrete else pair.run.model
        log_density, robust = density_parts(fitted, weight, run)
        values = watched(fitted.layout, run)
        return Drawn(pair.point, values, log_density - pair.log_q(), robust, depth_at(fitted, run))

    return fitted.in_batches(at_draw, (jnp.concatenate([half, -half]), streams(rng_key, 2 * len(half))))


def _noise_shape(fitted: Fitted) -> tuple[int, int]:
    return _draw_count(fitted.layout) // 2, fitted.program.pieces.noise_size


def prepare_draws(fitted: Fitted) -> None:
    """Compile the check's draws in the background, for a fit of these shapes."""
    _weighed.prepare(
        fitted, fixed_key(), jax.ShapeDtypeStruct(_noise_shape(fitted), jnp.result_type(float)), 1.0
    )


def why_unchecked(result: Result) -> str | None:
    """Why there is no optimum to compare this fit with, or to draw from."""
    fitted, request = result.own, result.problem.request
    if result.problem.stream is not None or fitted.layout.plates:
        return "the fit never had all its rows at once"
    pieces = fitted.program.pieces
    if not fitted.layout.size or pieces.defect or pieces.factors or pieces.points:
        return "the guide has no density"
    if not request.stock_loss and kl_weight(fitted) is None:
        return f"under {request.objective.divergence!r} the optimum has no density that chains can follow"
    if any(not loss.needs_density and is_simulated(fitted, name) for name, loss in fitted.losses.items()):
        return "the loss is simulated, so the optimum's density is unknown"
    return None


class Examiner:
    """One check, which goes only as far as it is asked to."""

    def __init__(self, fitted: Fitted, rng_key: Array) -> None:
        self.fitted, self.weight = fitted, kl_weight(fitted) or 1.0
        self.random = np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))
        self.cost = fitted.layout.rows + fitted.layout.size
        half = self.random.standard_normal(_noise_shape(fitted), jnp.result_type(float))
        self.drawn: Drawn = jax.device_get(_weighed(fitted, host_key(self.random), half, float(self.weight)))
        depth = float(np.median(self.drawn.depths))
        self.well = Well(self.weight, float(np.median(self.drawn.robust)), depth if depth > 0 else np.inf)
        self.guide = {name: quantiles(values) for name, values in self.drawn.values.items()}
        self.labels = {name: watched_labels(name, fitted.layout.shapes[name]) for name in self.guide}

    @property
    def objective(self) -> float:
        """The guide's, over the divergence's weight, and without the worst hundredth of its draws."""
        log_weights = np.nan_to_num(self.drawn.log_weights.astype(float), nan=-np.inf)
        return float(-np.maximum(log_weights, np.quantile(log_weights, 0.01, method="higher")).mean())

    @cached_property
    def ensemble(self) -> Ensemble:
        fitted, points = self.fitted, self.drawn.points.astype(float)
        if isinstance(fitted.program.guide, DefaultGuide):
            frame = Frame.of_default(fitted.setting.params)
            noise = self.random.standard_normal((CHAINS, fitted.layout.size))
            return Ensemble(fitted, frame, self.well, noise, self.random)
        loc, root = points.mean(0), points.std(0)
        if len(loc) <= FULL_RANK_LIMIT and not all(piece.diagonal for piece in fitted.program.pieces.pieces):
            root = np.linalg.qr((points - loc) / np.sqrt(len(points))).R.T
        offsets = points[:CHAINS] - loc
        noise = offsets / root if root.ndim == 1 else np.linalg.solve(root, offsets.T).T
        return Ensemble(fitted, Frame(loc, root), self.well, noise, self.random)

    def _by_weights(self) -> dict[str, Misfit] | None:
        log_weights = self.drawn.log_weights + self.well.stretch(self.drawn.robust.astype(float), np)
        if not np.isfinite(log_weights).all():
            return None
        weights = scipy.special.softmax(log_weights)
        if len(weights) * np.sum(weights**2) > 1 / _EFFECTIVE_SHARE:
            return None
        misfits = {k: Misfit.of(self.guide[k], quantiles(v, weights)) for k, v in self.drawn.values.items()}
        return misfits if max(each.score() for each in misfits.values()) < _WELL_WITHIN else None

    def _by_chains(self, hasty: bool) -> tuple[dict[str, Misfit], list[str], Leg]:
        ensemble = self.ensemble
        for rounds in _LOOKS:
            if rounds < len(ensemble.legs):
                continue
            while len(ensemble.legs) < rounds:
                ensemble.advance(adapt=len(ensemble.legs) > 0)
            leg, misfits, stuck = ensemble.last(rounds // 2), {}, []
            for name, values in leg.values.items():
                parts = [quantiles(np.concatenate(part)) for part in np.split(values, _GROUPS, 1)]
                misfits[name] = Misfit.of(
                    self.guide[name], quantiles(np.concatenate(values)), np.stack(parts)
                )
                sticky = stickiness(values)
                stuck += [name] * bool(sticky[worst(sticky)] > _MIXED)
            fails = max(each.score(-3) for each in misfits.values()) > 1
            passes = max(each.score(1.5) for each in misfits.values()) < 1
            spent = rounds >= _FEWEST_ROUNDS and CHAINS * ensemble.leapfrogs * self.cost > _CHAINS_BUDGET
            if spent or (fails and (hasty or rounds >= _FEWEST_ROUNDS)) or ((fails or passes) and not stuck):
                break
        return misfits, stuck, leg

    def check(self, *, hasty: bool = False) -> tuple[Check, list[Finding]]:
        """``hasty`` stops at the first clear failure, before its size is known."""
        misfits, findings = self._by_weights(), []
        method = f"importance sampling with {len(self.drawn.points):,} draws"
        if misfits is None and any(piece.components for piece in self.fitted.program.pieces.pieces):
            return Check(
                "not checked", "importance sampling could not decide, and chains do not cross modes"
            ), []
        if misfits is None:
            misfits, stuck, leg = self._by_chains(hasty)
            method = f"{CHAINS} chains of {TRANSITIONS * len(self.ensemble.legs)} Hamiltonian steps"
            findings = [*self._faults(misfits, stuck), *plateau(leg)]
        status = "failed" if any(not isinstance(each, Plateau) for each in findings) else "passed"
        names = [name for name in self.fitted.layout.drawn if name in misfits]
        columns = (np.concatenate([misfits[name][part] for name in names]) for part in (0, 1))
        return Check(
            status, method, tuple(k for name in names for k in self.labels[name]), *columns
        ), findings

    def _faults(self, misfits: dict[str, Misfit], stuck: list[str]) -> Iterator[Finding]:
        failed = sorted((k for k in misfits if misfits[k].score() > 1), key=lambda k: -misfits[k].score())
        is_default = isinstance(self.fitted.program.guide, DefaultGuide)
        remedy = "Call posterior.refine(key) for draws from the exact optimum"
        remedy += "." if is_default else ", or leave the guide out."
        if failed:
            said = "; ".join(misfits[name].in_words(self.labels[name]) for name in failed[:3])
            more = f" It is also off at {listed(failed[3:])}." if failed[3:] else ""
            further = " The truth may be further off, as the check's chains had not settled." * bool(stuck)
            yield GuideMisfit(f"The guide is not accurate: {said}.{more}{further} {remedy}")
        elif stuck:
            yield Unconfirmed(
                f"The guide could not be confirmed at {listed(stuck)}: chains that began at its draws barely "
                f"moved. The posterior may have several modes there, or a very uneven shape. {remedy}"
            )


def plateau(leg: Leg) -> Iterator[Finding]:
    if leg.strayed.mean() > _STRAYING:
        yield Plateau(
            "The exact optimum also has mass where most rows are discounted, as a robust loss is flat far "
            "from the data. This posterior describes only the part near the data. To remove the rest, "
            "tighten the priors or lower the loss's power."
        )
