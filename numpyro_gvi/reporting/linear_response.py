"""What one row does to the posterior, by differentiating the guide's optimum.

At the optimum the objective's gradient in the guide's parameters is 0. A little more of a row's loss ℓ moves
the parameters by ``-H⁻¹ ∇E_q ℓ``, H being the objective's Hessian. That holds for any divergence and any
guide. H comes from differences of gradients across a fraction of the posterior's width, because automatic
differentiation would see no curvature in a loss with kinks.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from tqdm import tqdm

from numpyro_gvi.divergences.ipm import IPM
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.numerics import draws_within
from numpyro_gvi.guides.default import DefaultGuide, gaussian_parts
from numpyro_gvi.guides.slots import slots_of
from numpyro_gvi.losses.ksd import KSDLoss
from numpyro_gvi.losses.stein import stein_sums
from numpyro_gvi.result.fitted import Fitted, element_labels
from numpyro_gvi.result.row_terms import row_parts, row_shares
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.data_checks import check_data, listed
from numpyro_gvi.tracing.fingerprint import call_compiled
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.program import Noise
from numpyro_gvi.tracing.row_names import Columns

_MOST_PARAMETERS = 600
# Draws for each coordinate, and what the Hessian may cost in draws times parameters times the data's size.
_FOR_EACH, _MOST_WORK = 4, 1e10
# Beyond this cost, about two seconds, the scales respond only on request. Among so many rows they hardly
# move the means.
_MOST_UNASKED = 2e9
# In sds of the posterior.
_STEP = 0.1
# Differences of float32 gradients cannot resolve a curvature below this share of the largest.
_SINGULAR = 1e-4


def _size(fitted: Fitted, names: Any) -> int:
    return sum(np.size(leaf) for name in names for leaf in jax.tree.leaves(fitted.setting.params[name]))


def _free_names(fitted: Fitted) -> tuple[str, ...]:
    """The parameters that respond: all, or all but the Gaussians' scales where those are too many."""
    names = tuple(fitted.program.param_shapes)
    if _size(fitted, names) > _MOST_PARAMETERS:
        names = tuple(k for k in names if k not in {slot.scale for slot in slots_of(fitted.program)})
    return names


def _flat(fitted: Fitted) -> tuple[Array, Callable[[Array], Any]]:
    params = fitted.setting.params
    return ravel_pytree(fitted.program.unconstrain({name: params[name] for name in _free_names(fitted)}))


def _moved(fitted: Fitted, change: Array) -> Fitted:
    flat, unravel = _flat(fitted)
    transforms: Any = fitted.program.transforms
    moved = {name: transforms[name](raw) for name, raw in unravel(flat + change).items()}
    return replace(fitted, setting=fitted.setting._replace(params=fitted.setting.params | moved))


def _over_noise(fitted: Fitted, fn: Callable[[Noise], Any], noise: Noise, mean: bool = True) -> Any:
    return fitted.in_batches(lambda own: fn(Noise(own[0], own[1], {})), noise[:2], mean)


def _slopes(fitted: Fitted, fn: Callable[[Fitted], Any], directions: Array) -> Any:
    """The derivatives of ``fn`` along each of the directions, which are the first axis."""
    origin = jnp.zeros(directions.shape[1])
    return jax.lax.map(lambda way: jax.jvp(lambda t: fn(_moved(fitted, t)), (origin,), (way,))[1], directions)


@sized_jit(1)
def _raw_noise(fitted: Fitted, count: int) -> Noise:
    return fitted.noise(fixed_key(), count, paired=True)


def _matched_noise(fitted: Fitted, count: int) -> Noise:
    """Mirrored noise of variance 1. Given enough draws, the means of quadratics are exact."""
    noise = _raw_noise(fitted, count)
    normal = np.asarray(noise.normal, float)
    if count <= 2 * normal.shape[1]:
        white = normal / normal.std(0)
    else:
        white = np.linalg.solve(np.linalg.cholesky(normal.T @ normal / len(normal)), normal.T).T
    return noise._replace(normal=white.astype(noise.normal.dtype))


@sized_jit()
def _metric(fitted: Fitted, noise: Noise) -> Array:
    """How far each pair of parameters moves the draws, in the guide's own whitened coordinates."""

    def points(fitted: Fitted) -> Array:
        return _over_noise(fitted, lambda own: fitted.point_of(fitted.run(own).model), noise, False)

    here = points(fitted)
    triangle = jnp.linalg.qr((here - here.mean(0)) / np.sqrt(len(here)), "r")

    def whitened(change: Array) -> Array:
        return jax.scipy.linalg.solve_triangular(triangle, points(_moved(fitted, change)).T, trans=1)

    origin = jnp.zeros_like(_flat(fitted)[0])
    push, pull = jax.linearize(whitened, origin)[1], jax.vjp(whitened, origin)[1]
    return jax.lax.map(lambda way: pull(push(way))[0], jnp.eye(len(origin))) / len(here)


@sized_jit(repeated=True)
def _gradients(fitted: Fitted, noise: Noise, changes: Array) -> Array:
    def objective(change: Array) -> Array:
        at = _moved(fitted, change)
        return at.objective.terms(at.program, at.data, at.setting, noise, fixed_key(1), precise=True).value

    return jax.lax.map(jax.grad(objective), changes)


def _latent_values(fitted: Fitted, run: ModelRun) -> Array:
    return jnp.concatenate([jnp.ravel(run.sites[name]["value"]) for name in fitted.layout.latents])


@sized_jit()
def _latent_sd(fitted: Fitted, noise: Noise) -> Array:
    return _over_noise(fitted, lambda own: _latent_values(fitted, fitted.run(own).model), noise, False).std(0)


@sized_jit(repeated=True)
def _row_and_mean_slopes(fitted: Fitted, noise: Noise, directions: Array) -> Any:
    def means(at: Fitted) -> Any:
        def at_draw(own: Noise) -> Any:
            run = at.run(own).model
            return row_parts(at, run, own.key), _latent_values(at, run)

        return _over_noise(at, at_draw, noise)

    sites = fitted.run(fitted.program.centre()).model.observations
    shares = {name: row_shares(loss, sites[name]) for name, loss in fitted.losses.items()}
    return *_slopes(fitted, means, directions), shares


def _new_parts(fitted: Fitted, name: str, old: Observation, new: Observation, key: Array, unit: Any) -> Array:
    """The derivative of the whole loss in the weight of each new row, which counts as a typical old one."""
    loss = fitted.losses[name]
    weight = jnp.sum(row_shares(loss, old) * loss.row_weights(old))
    if not isinstance(loss, KSDLoss):
        rows = loss.replace(weight=weight).evaluate(new, key, unit)
        return jnp.where(new.mask, rows.values, 0.0) * new.scale
    shares = row_shares(loss, old).ravel()
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), loss._stein_rows(old), loss._stein_rows(new))
    sums = stein_sums(loss.kernel, both, lambda _: jnp.pad(shares, (0, len(both.points) - len(shares))))
    parts = 2 * sums[len(shares) :] - shares @ sums[: len(shares)]
    return jnp.where(new.mask, weight * parts.reshape(new.shape), 0.0) * new.scale


class LinearResponse:
    """A fit, linearised in the weights of rows. Its *steps* are changes of the parameters with H = 1."""

    def __init__(self, fitted: Fitted, progress_bar: bool = False, needs_scales: bool = False) -> None:
        _check(fitted)
        self._shows_progress = progress_bar
        self.fitted, names = fitted, _free_names(fitted)
        self.has_too_many_scales = len(names) < len(fitted.program.param_shapes)
        parameters, rows = _size(fitted, names), fitted.layout.rows + fitted.layout.size
        count = draws_within(3e7 / (rows * parameters), 64, 2048)
        count = max(count, _FOR_EACH * fitted.program.pieces.noise_size)
        self.noise = self._ample_noise = _matched_noise(fitted, count)
        work = rows + sum(map(np.size, fitted.data))
        is_costly = count * parameters * work > _MOST_UNASKED
        self.holds_scales = self.has_too_many_scales or (is_costly and not needs_scales)
        # So many rows make the loss quadratic. Slopes in the means alone then vary little from draw to draw,
        # and those in the scales need only a pair of draws for each coordinate.
        affordable = _MOST_WORK / (parameters * work)
        fewest = 16 if self.holds_scales else fitted.program.pieces.noise_size // 4 * 8 + 8
        if (fewer := max(fewest, int(affordable) // 16 * 16)) < count:
            self.noise = _matched_noise(fitted, fewer)
        self.steps = self._whitened(self._basis()).astype(self.noise.normal.dtype)
        #: By site, each row's slope along each step; the same of each latent's mean; the rows' shares.
        self.rows, self.means, self.shares = jax.tree.map(
            np.asarray, _row_and_mean_slopes(fitted, self.noise, self.steps)
        )
        _require_finite(self.rows)

    @cached_property
    def with_scales(self) -> "LinearResponse":
        return LinearResponse(self.fitted, self._shows_progress, True) if self.holds_scales else self

    @cached_property
    def sd(self) -> np.ndarray:
        return np.asarray(_latent_sd(self.fitted, self._ample_noise), float)

    @cached_property
    def labels(self) -> list[str]:
        latents = self.fitted.layout.latents.values()
        return [label for latent in latents for label in element_labels(latent.name, latent.shape)]

    def _owners(self) -> np.ndarray:
        """The name of the parameter that each entry of the flat vector belongs to."""
        params = self.fitted.setting.params
        shapes = jax.eval_shape(
            self.fitted.program.unconstrain, {k: params[k] for k in _free_names(self.fitted)}
        )
        return np.array(
            [k for k in sorted(shapes) for leaf in jax.tree.leaves(shapes[k]) for _ in range(leaf.size)]
        )

    def _basis(self) -> np.ndarray:
        """Changes of the parameters that each move the posterior by about one sd."""
        program = self.fitted.program
        if self.has_too_many_scales and type(program.guide) is DefaultGuide and not program.model_params:
            root = gaussian_parts(self.fitted.setting.params)[1]
            return np.diag(root) if root.ndim == 1 else root.T
        metric = np.array(_metric(self.fitted, self._ample_noise), float)
        if not np.isfinite(metric).all():
            raise GVIError(
                "influence needs a posterior with some spread, but the guide's draws coincide in a "
                "direction. Use KL(), or call numpyro.enable_x64() if the sds are tiny against the means."
            )
        own = np.flatnonzero(np.isin(self._owners(), self.fitted.program.model_params))
        if own.size:
            # A model's own parameter moves no draw, so the rows' scores give it a unit.
            ways = np.eye(len(metric), dtype=self.noise.normal.dtype)[own]
            rows = _row_and_mean_slopes(self.fitted, self.noise, ways)[0].values()
            scores = np.hstack([np.asarray(part, float).reshape(len(own), -1) for part in rows])
            metric[np.ix_(own, own)] += scores @ scores.T
        if self.holds_scales:
            responds = ~np.isin(self._owners(), [slot.scale for slot in slots_of(program)])
            metric *= np.outer(responds, responds)
        lengths = np.sqrt(np.where(metric.diagonal() > 0, metric.diagonal(), np.inf))
        sizes, ways = np.linalg.eigh((metric + metric.T) / 2 / np.outer(lengths, lengths))
        moves = sizes > 10 * np.finfo(self.noise.normal.dtype).eps
        return (ways[:, moves] / np.sqrt(sizes[moves])).T / lengths

    def _whitened(self, basis: np.ndarray) -> np.ndarray:
        # A scale's raw parameters are far from linear, so a long way in them is taken in a shorter step.
        curved = np.isin(self._owners(), [slot.scale for slot in slots_of(self.fitted.program) if slot.dense])
        lengths = _STEP / np.maximum(1, np.abs(basis[:, curved]).max(1, initial=0))[:, None]
        changes = np.stack([lengths * basis, -lengths * basis], 1).astype(self.noise.normal.dtype)
        pairs = tqdm(changes, "Differentiating", disable=not self._shows_progress, delay=1, leave=False)
        found = [np.asarray(_gradients(self.fitted, self.noise, pair), float) for pair in pairs]
        ahead, behind = np.stack(found, 1)
        hessian = (ahead - behind) / (2 * lengths) @ basis.T
        if not np.isfinite(hessian).all():
            raise GVIError(
                "influence needs the objective's Hessian, but its gradient overflows near the fit. Rescale "
                "the data, or tighten the priors."
            )
        curvatures, ways = np.linalg.eigh((hessian + hessian.T) / 2)
        if not curvatures[0] > _SINGULAR * abs(curvatures[-1]):
            way = np.abs(ways[:, 0] @ basis) / np.maximum(np.linalg.norm(basis, axis=0), 1e-300)
            names = sorted(set(self._owners()[way > 0.5 * way.max()].tolist()))
            raise GVIError(
                f"The objective's Hessian is singular or not positive along {listed(names)}, so influence is "
                "undefined. Either the fit has not reached a minimum, or those parameters are redundant, as "
                "a flow's are. Fit for longer, or leave the guide out."
            )
        return (ways / np.sqrt(curvatures)).T @ basis

    def new_rows(
        self, name: str, model: BoundModel, data: Data, columns: Columns
    ) -> tuple[np.ndarray, np.ndarray]:
        """The slopes of the rows that ``model`` observes in ``data``, and which of those rows count."""
        _check_new(self.fitted, name, model)
        check_data(model, data, columns)

        def slopes(fitted: Fitted, data: Data, noise: Noise, steps: Array) -> tuple[Array, Array]:
            def runs(at: Fitted, own: Noise) -> tuple[ModelRun, ModelRun]:
                old = at.run(own).model
                values = {latent: old.sites[latent]["value"] for latent in at.layout.latents}
                return old, model.run(data, at.setting.params, own.key, values)

            def parts(at: Fitted) -> Array:
                def at_draw(own: Noise) -> Array:
                    old, new = (run.observations[name] for run in runs(at, own))
                    return _new_parts(at, name, old, new, own.key, unit)

                return _over_noise(at, at_draw, noise)

            site = runs(fitted, fitted.program.centre())[1].observations[name]
            unit = fitted.setting.log_units.get(name, 0.0)
            if name in fitted.objective.rules.offsets:
                unit = fitted.losses[name].evaluate(site, fitted.program.centre().key).row_units
            return _slopes(fitted, parts, steps), jnp.broadcast_to(site.mask, site.shape)

        rows, counted = map(np.asarray, call_compiled(slopes, self.fitted, data, self.noise, self.steps))
        _require_finite({name: rows})
        return rows, counted

    def log_density_slopes(self, rng_key: Array, count: int) -> tuple[dict[str, Array], np.ndarray]:
        """Draws of the latents, and the slope of the guide's log-density at each, along each step."""
        draws, slopes = _density_slopes(self.fitted, count, rng_key, self.steps)
        return draws, np.asarray(slopes)


@sized_jit(1)
def _density_slopes(
    fitted: Fitted, count: int, rng_key: Array, steps: Array
) -> tuple[dict[str, Array], Array]:
    def draw(noise: Noise) -> tuple[dict[str, Array], Array]:
        run = fitted.run(noise).model
        return {name: run.sites[name]["value"] for name in fitted.layout.latents}, fitted.point_of(run)

    draws, points = fitted.over_draws(draw, jax.random.split(rng_key)[0], count)
    return draws, _slopes(fitted, lambda at: at.in_batches(at.pair(rng_key).log_q, points), steps)


def _check(fitted: Fitted) -> None:
    if any(isinstance(term, IPM) for term in fitted.objective.divergence.terms()):
        raise GVIError("influence cannot follow an IPM's critic as it responds. Use MMD(), or refit.")
    size = _size(fitted, _free_names(fitted))
    if size > _MOST_PARAMETERS:
        raise GVIError(
            f"influence needs a Hessian in {size:,} parameters, and can take {_MOST_PARAMETERS}. Look at "
            "observation_weights(), or refit with a weight of 0 on the rows in question."
        )


def _check_new(fitted: Fitted, name: str, model: BoundModel) -> None:
    if name not in model.layout.observed:
        raise GVIError(f"influence needs new values of {name!r}, but these arguments leave it unobserved.")
    old, new = ({k: latent.shape for k, latent in each.layout.latents.items()} for each in (fitted, model))
    for latent, shape in old.items():
        if new.get(latent) != shape:
            raise GVIError(
                f"Latent site {latent!r} has shape {new.get(latent)} for these arguments, but its posterior "
                f"has shape {shape}. A new row's influence is defined only if it brings no latent of its own."
            )
    if extra := [latent for latent in new if latent not in old]:
        raise GVIError(f"These arguments leave {extra} unobserved. Pass new values for every observed site.")


def _require_finite(rows: dict[str, np.ndarray]) -> None:
    for name, slopes in rows.items():
        if not np.isfinite(slopes).all():
            raise GVIError(
                f"The gradient of the loss at {name!r} overflows for some rows, so their influence is too "
                "large to compute. Use less extreme values, or a robust loss."
            )
