"""Other minima that are nearly as good as the one that a fit describes."""

from collections.abc import Iterator

import numpy as np
import scipy

from numpyro_gvi.checking.check import guide_draws
from numpyro_gvi.findings import Finding, RivalMinimum
from numpyro_gvi.fitting.candidates import APART, AT_REST, MOST_FOR_MANY_STARTS
from numpyro_gvi.fitting.landscape import Landscape, has_free_latents
from numpyro_gvi.fitting.search import find_start
from numpyro_gvi.guides.default import DefaultGuide
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.problem.thinning import thinned
from numpyro_gvi.result.finished import Result
from numpyro_gvi.tracing.contamination import outlying_names
from numpyro_gvi.tracing.wide_prior import doubted_names

# Another minimum is a rival if it has at least exp(-2) of the fit's mass.
_MARGIN = 2


def _has_ridge(result: Result, point: np.ndarray, fit: np.ndarray) -> bool:
    """A search that holds some scales, or that stalls, may end on the slope of the fit's own minimum."""
    energies = result.own.energy.values(point + np.linspace(0, 1, 32)[:, None] ** 2 * (fit - point))
    return bool(energies.max() > energies[0] + AT_REST)


def _only_gives_up_rows(result: Result, point: np.ndarray) -> bool:
    """A small group's latent may leave for a wide prior. The screening has found those rows sound."""
    if not result.screened:
        return False
    rows = result.own.energy.at(point[None]).rows
    theirs, ours = (
        np.concatenate([np.ravel(own(name) & (rows[name].counts[0] > 0)) for name in result.screened])
        for own in (
            lambda k: rows[k].log_weights[0] < np.log(DISCOUNTED),
            lambda k: result.rows[k].discounted,
        )
    )
    return bool(np.all(theirs >= ours) and np.any(theirs > ours))


def _rival(
    result: Result, rise: float, where: int, there: np.ndarray, here: np.ndarray, remedy: str
) -> Finding:
    how = f"better ({-rise:.1f} lower)" if rise < -_MARGIN else f"nearly as good ({max(rise, 0):.1f} higher)"
    return RivalMinimum(
        f"Another minimum is {how}: there {result.own.labels[where]} is {there[where]:.3g}, not "
        f"{here[where]:.3g}, on its unconstrained scale. The posterior describes only one of the two. "
        + remedy
    )


def _afar(result: Result, draws: np.ndarray) -> Iterator[Finding]:
    """A latent may have one mode where its prior holds it, and another where the data do."""
    start, centre = result.problem.request.start, np.median(draws, 0)
    rival = start and start.rival
    # Under TolerantKL such a pair is that of a prior in doubt, which has its own note.
    if not rival or rival.rise > _MARGIN or doubted_names(result.own.program.model.fn):
        return
    # Effects follow their scale, so they are not what tells the two apart.
    tops = result.own.layout.indices(result.own.layout.parentless)
    where = tops[np.argmax(np.abs(rival.loc - centre)[tops] / np.minimum(rival.sd, draws.std(0))[tops])]
    near = min(2 * rival.sd[where], abs(rival.loc[where] - centre[where]) / 2)
    if np.mean(np.abs(draws[:, where] - rival.loc[where]) < near) < scipy.special.expit(-rival.rise) / 3:
        remedy = "Give it a prior of the size that the data's unit calls for."
        yield _rival(result, rival.rise, where, rival.loc, centre, remedy)


def rival_minimum(result: Result, draws: np.ndarray | None = None) -> Iterator[Finding]:
    """``draws`` are the guide's. With them, minima are sought even if the fit began without a search."""
    problem, start = result.problem, result.problem.request.start
    program = problem.stepper.program
    # The search holds a spread near its prior's, where a contaminated prior has minima that are no rivals.
    if outlying_names(problem.request.model):
        return
    yield from () if draws is None else _afar(result, draws)
    if (
        start is None
        and draws is not None
        and program.layout.size <= MOST_FOR_MANY_STARTS
        and has_free_latents(program.layout)
    ):
        model, objective, data, share = thinned(program.model, problem.objective, problem.data)
        params = {name: result.own.setting.params[name] for name in program.model_params}
        start = find_start(Landscape(model, objective, data, params, share), np.median(draws, 0))
    if start is None or len(start.scores) < 2:
        return
    loc, root, minima, scores = (np.asarray(part, float) for part in start[:4])
    if not np.isfinite(root).all() or not np.isfinite(scores.min()):
        return
    minima, scores = minima[np.isfinite(scores)], scores[np.isfinite(scores)]
    # A minimum belongs to the fit if it is near the guide's draws, in the best minimum's own sds.
    if draws is None and type(program.guide) is DefaultGuide:
        draws = guide_draws(result.own)[0]
    places = loc[None] if draws is None else draws[:1024].astype(float)
    own, theirs = (np.linalg.lstsq(root, (points - loc).T)[0].T for points in (places, minima))
    gaps = scipy.spatial.distance.cdist(theirs, own)
    distances = gaps.min(1)
    nearest = np.argmin(distances)
    apart = np.linalg.norm(theirs - theirs[nearest], axis=1) > APART
    # One search's curvature can be off by a few nats. Those that ended at the fit's minimum have a vote each.
    scores[nearest] = np.median(scores[~apart])
    # A mixture's components in another order are the same answer.
    sites = [program.layout.indices([name]) for name, own in program.layout.latents.items() if own.is_linear]
    if sites and not program.layout.is_hierarchical:
        sd = np.linalg.norm(root, axis=1)
        ranked, others = (np.hstack([fn(minima[:, own]) for own in sites]) for fn in (np.sort, np.asarray))
        limits = np.concatenate([np.full(len(own), sd[own].max()) for own in sites])
        is_permuted = np.all(np.abs(ranked - ranked[nearest]) < limits, 1)
        apart &= ~is_permuted | np.all(np.abs(others - others[nearest]) < limits, 1)
    rivals = np.flatnonzero(
        apart & (distances > APART + distances[nearest]) & (scores < scores[nearest] + _MARGIN)
    )
    candidates = (k for k in rivals[np.argsort(scores[rivals])] if not _only_gives_up_rows(result, minima[k]))
    rival = next((k for k in candidates if _has_ridge(result, minima[k], places[gaps[k].argmin()])), None)
    if rival is None:
        return
    where = int(np.argmax(np.abs(minima[rival] - minima[nearest]) / np.linalg.norm(root, axis=1)))
    remedy = "Rule one out with the priors, or fit both with the guide AutoMixture."
    yield _rival(result, scores[rival] - scores[nearest], where, minima[rival], minima[nearest], remedy)
