"""One run of BlackJAX's tempered SMC from the prior, with the particles of all its rungs pooled.

The rung of coldness β follows ``prior * exp(-β loss)``. Weighed against the mixture of all rungs, the
particles integrate against the prior at every scale of the loss.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit, logsumexp

from numpyro_gvi.errors import GVIError
from numpyro_gvi.exact.target import HOPELESS, Target, TrialDraws
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.gaussians import gaussian_of
from numpyro_gvi.foundation.keys import host_key, stream

_MOVES, _LEAPFROGS = 4, 6
# The share of its effective size that the population keeps from one rung to the next.
_KEPT = 0.8
_MOST_RUNGS = 500
# With a smaller share of usable draws, too few particles would found the population.
_FEWEST_USABLE = 0.02


class Tempered(NamedTuple):
    points: np.ndarray
    loss: np.ndarray
    #: The log of each particle's share of the prior's mass.
    log_weights: np.ndarray
    #: Whether the run found less mass than the fit is known to cover.
    lost_mass: bool


class _Population(NamedTuple):
    """The mean of the particles and a root of their covariance."""

    loc: Any
    root: Any


def _placed(target: Target, points: Array) -> tuple[Array, Array]:
    """The loss at each point, and the log of the prior over its even mixture with the fit's Gaussian."""
    loss, log_prior = target.fitted.in_batches(target.energies, points)
    return loss, np.log(2) + jax.nn.log_sigmoid(log_prior - jax.vmap(target.gaussian.log_prob)(points))


@sized_jit(2)
def _from_prior_and_fit(target: Target, rng_key: Array, count: int) -> tuple[Array, Array, Array]:
    """``count`` draws of the prior, and `_placed` for those and then as many of the fit."""
    points = target.fitted.pair(stream(rng_key, 0)).sample_prior(count)
    fits = jax.vmap(target.gaussian.push)(jax.random.normal(stream(rng_key, 1), points.shape, points.dtype))
    return points, *_placed(target, jnp.vstack([points, fits]))


def _move(
    target: Target, rng_key: Array, point: Array, log_density: Any, population: _Population, step: Array
) -> Any:
    """A Hamiltonian step in the population's units, and then a jump to a draw from the fit or the population.

    A robust loss is flat around a narrow well, which the prior's draws would not find by themselves.
    Jumps into the well are accepted only because jumps back out of it are offered too.
    """
    import blackjax

    uniforms = jax.random.uniform(stream(rng_key, 0), (3,))
    frame = gaussian_of(point, population.root)

    def nearby(offset: Array) -> Array:
        return log_density(frame.push(offset))

    # Steps of many sizes serve a population that is spread over wells of different widths.
    size = step * jnp.exp(-2 * uniforms[0])
    here = blackjax.hmc.init(jnp.zeros_like(point), nearby)
    moved, info = blackjax.hmc.build_kernel()(
        stream(rng_key, 1), here, nearby, size, jnp.ones_like(point), _LEAPFROGS
    )
    laws = target.gaussian, gaussian_of(*population)
    noise = jax.random.normal(stream(rng_key, 2), point.shape)

    def log_offered(point: Array) -> Array:
        return jnp.logaddexp(*(law.log_prob(point) for law in laws))

    point = frame.push(moved.position)
    offer = jnp.where(uniforms[1] < 0.5, laws[0].push(noise), laws[1].push(noise))
    gain = log_density(offer) - moved.logdensity + log_offered(point) - log_offered(offer)
    return jnp.where(jnp.log(uniforms[2]) < gain, offer, point), info.acceptance_rate


class _Walker(NamedTuple):
    position: Array


@sized_jit(repeated=True)
def _climb(
    target: Target,
    state: Any,
    colder: Array,
    offset: Array,
    population: _Population,
    step: Array,
    rng_key: Array,
) -> Any:
    """Resample and move the particles on their rung, and weigh them for the next."""
    from blackjax.smc import resampling, tempered

    def mcmc_step(key: Array, particle: _Walker, log_density: Any) -> tuple[_Walker, Array]:
        point, accepted = _move(target, key, particle.position, log_density, population, step)
        return _Walker(point), accepted

    batch = max(1, 2**20 // (target.layout.rows + target.layout.size))
    kernel = tempered.build_kernel(
        lambda point: target.energies(point)[1],
        lambda point: offset - target.energies(point)[0],
        mcmc_step,
        lambda point, _: _Walker(point),
        resampling.systematic,
        batch_size=batch if batch < len(state.weights) else 0,
    )
    state, info = kernel(rng_key, state, _MOVES, colder, {})
    return state, *_placed(target, state.particles), info.update_info.mean()


def _population(particles: np.ndarray, weights: np.ndarray, dense: bool) -> _Population:
    # The far draws of a heavy tail are left out. To clip them would break the correlations.
    points = particles.astype(float)
    reach = np.abs(points - np.median(points, 0))
    reach = np.max(reach / (np.quantile(reach, 0.75, 0) + 1e-30), 1)
    weights = weights * (reach <= max(np.quantile(reach, 0.98), 5)) + 1e-300
    weights /= weights.sum()
    centred = np.sqrt(weights)[:, None] * (points - weights @ points)
    sd = np.linalg.norm(centred, axis=0) + 1e-30
    root = sd
    if dense:
        root = sd[:, None] * np.linalg.cholesky((centred / sd).T @ (centred / sd) + 1e-10 * np.eye(len(sd)))
    return _Population((weights @ points).astype(particles.dtype), root.astype(particles.dtype))


def _next_coldness(
    loss: np.ndarray,
    weights: np.ndarray,
    coldness: float,
    log_total: float,
    trials: TrialDraws,
    coldest: float,
) -> float:
    """The coldest rung that keeps enough particles, and does not leap past the rise of the fit's well."""
    counted = (weights > 0) & (loss < HOPELESS)
    loss, weights = loss[counted], weights[counted] / weights[counted].sum()
    rises = (coldest - coldness) * 0.8 ** np.arange(250 if coldness == 0 else 60)
    behind = max(trials.least_log_total(coldness) - log_total, 0.0)
    for rise in rises:
        factors = np.exp(-rise * (loss - loss.min()))
        expected = log_total + np.log(weights @ factors) - rise * loss.min()
        keeps = (weights @ factors) ** 2 >= _KEPT * (weights @ factors**2)
        if keeps and (rise < 0.02 * coldness or trials.least_log_total(coldness + rise) < expected + behind):
            break
    return coldest if rise == rises[0] else coldness + rise


def _bridged(log_total: float, own: np.ndarray, known: np.ndarray) -> float:
    """``log_total``, kept within three standard errors of the rung's mass by bridge sampling.

    The sum over rungs goes astray where the particles lag behind the rise of a well, and never recovers.
    ``own`` and ``known`` are the log of the rung's density over a normalised one, at draws from each.
    """
    from scipy.optimize import brentq

    ratios = np.append(own, known) + np.log(len(own) / len(known)) - log_total
    ratios, share = np.clip(np.nan_to_num(ratios, nan=-1e4), -1e4, 1e4), len(own) / len(ratios)
    error = brentq(lambda error: expit(ratios - error).mean() - share, -2e4, 2e4)
    # Draws that do not overlap say nothing.
    margin = 3 / np.sqrt(expit(ratios - error) @ expit(error - ratios) + 1e-300)
    return log_total + float(np.clip(0, error - margin, error + margin))


def temper(
    target: Target, trials: TrialDraws, coldest: float, count: int, random: np.random.Generator
) -> Tempered:
    from blackjax.smc.tempered import TemperedSMCState

    def key() -> Array:
        return host_key(random)

    points, known_loss, known_ratio = jax.device_get(_from_prior_and_fit(target, key(), count))
    loss, known_loss = known_loss[:count], known_loss.astype(float)
    dtype, usable = points.dtype.type, np.isfinite(points).all(1) & (loss < HOPELESS)
    if usable.mean() < _FEWEST_USABLE:
        raise GVIError(
            "The loss is infinite or NaN at nearly all of the prior's draws, from which SMC starts. Tighten "
            "the priors, or use float64."
        )
    # Where the loss is infinite no colder rung has any mass.
    rungs = [(np.nan_to_num(points), np.where(usable, loss, HOPELESS), 0.0, 0.0)]
    weights, coldness, log_total, step = usable / usable.sum(), 0.0, float(np.log(usable.mean())), 0.5
    points, loss, lost_mass = rungs[0][0], rungs[0][1].astype(float), False
    while True:
        last = coldness == coldest
        colder = coldness if last else _next_coldness(loss, weights, coldness, log_total, trials, coldest)
        population = _population(points, weights, target.root.ndim == 2)
        state = TemperedSMCState(points, weights.astype(dtype), dtype(coldness))
        inputs = dtype(colder), dtype(loss.min()), population, dtype(step)
        state, loss, ratio, accepted = jax.device_get(_climb(target, state, *inputs, key()))
        points, loss, weights = state.particles, loss.astype(float), state.weights.astype(float)
        if coldness > 0:
            log_total = _bridged(log_total, ratio - coldness * loss, known_ratio - coldness * known_loss)
            rungs.append((points, loss, coldness, log_total))
        lost_mass |= log_total < trials.least_log_total(coldness) - 1
        if last:
            return _pooled(rungs, lost_mass)
        if len(rungs) > _MOST_RUNGS:
            raise GVIError(
                f"SMC did not reach the posterior in {_MOST_RUNGS} rungs. The loss may have no lower bound, "
                "or the priors may be far too wide. Tighten them, or use a guide."
            )
        log_total += logsumexp((coldness - colder) * loss) - np.log(count)
        weights, coldness = weights / weights.sum(), colder
        step = min(step * np.exp(2 * (float(accepted) - 0.75)), 2.0)


def _pooled(rungs: list[tuple[np.ndarray, np.ndarray, float, float]], lost_mass: bool) -> Tempered:
    points, loss = (np.concatenate([rung[part] for rung in rungs]) for part in (0, 1))
    log_mixture = np.full(len(loss), -np.inf)
    for _, _, coldness, log_total in rungs:
        log_mixture = np.logaddexp(log_mixture, -coldness * loss - log_total)
    return Tempered(points, loss, -log_mixture - logsumexp(-log_mixture), lost_mass)
