"""How far the posterior mean would scatter over new data.

J is the loss's Hessian, P the prior's, and K the sum over rows of their gradients' outer products. All three
are means under the guide, and come from gradients alone, so a loss may have kinks. Taking K under the guide,
and not at its centre, makes up for the residuals of a fit being smaller than the errors.

Where groups are the independent units, K sums over the groups' gradients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.schedule import LAST_STEP
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, stream
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.levels import Members, Units
from numpyro_gvi.result.row_terms import row_parts, row_shares
from numpyro_gvi.result.slopes import DENSE_CURVATURE
from numpyro_gvi.tracing.data_checks import listed

# float32 gradients cannot resolve a direction below this share of the largest.
_SINGULAR = 1e-7


class Probes(NamedTuple):
    """Draws from the guide, and at each a direction v that has the guide's covariance."""

    points: Any
    directions: Any
    #: The gradient of minus the log-prior.
    prior: Any
    #: By site: the loss's gradient, and the sum over rows of ``g (g · v)``, g being the row's gradient.
    loss: dict[str, Any]
    scatter: dict[str, Any]
    #: By site: the number of rows that count, or of groups.
    rows: dict[str, Any]


# An accelerator's default keeps three digits of a product, and the sandwich inverts what these give.
@sized_jit(1)
@jax.default_matmul_precision("highest")
def probe(fitted: Fitted, count: int, members: Members | None = None) -> Probes:
    """Take ``count`` draws, an even number. It runs under ``jit`` and ``vmap``."""

    def pooled(name: str, values: Array) -> Array:
        """For each row, the sum over its group. A row of none stands alone."""
        if members is None or name not in members:
            return values
        own = members[name]
        sums = jnp.zeros(own.size, values.dtype).at[own].add(jnp.where(own < 0, 0.0, values))
        return jnp.where(own < 0, values, sums[own])

    noise = fitted.noise(jnp.asarray(fixed_key()), count, paired=True)
    if 0 < noise.normal.shape[1] <= count // 4:
        # Noise of exactly unit covariance gives draws of exactly the guide's.
        root = jnp.linalg.cholesky(noise.normal.T @ noise.normal / count)
        noise = noise._replace(normal=jax.scipy.linalg.solve_triangular(root, noise.normal.T, lower=True).T)
    points = fitted.in_batches(
        lambda own: fitted.point_of(fitted.run(noise._replace(normal=own[0], key=own[1])).model), noise[:2]
    )
    # The next pair's offset is independent of this pair, and all offsets have the draws' own covariance.
    offsets = jnp.roll((points - points.mean(0)).reshape(2, count // 2, -1), 1, 1)
    directions = jnp.concatenate([offsets[0], -offsets[1]])

    def at_draw(inputs: tuple[Array, Array, Array]) -> Any:
        point, direction, key = inputs
        prior = jax.grad(lambda point: -fitted.log_prior(fitted.model_at(point)))(point)
        loss, scatter = {}, {}
        for name in fitted.losses:

            def parts(point: Array, key: Array = key, name: str = name) -> Array:
                return row_parts(fitted, fitted.model_at(point), key)[name]

            # With simulations of its own for each factor, their noise does not count as the rows' scatter.
            along = jax.jvp(lambda point: parts(point, stream(key, 1)), (point,), (direction,))[1]
            along = pooled(name, along)
            pulled = jax.vmap(jax.vjp(parts, point)[1])(jnp.stack([jnp.ones_like(along), along]))[0]
            loss[name], scatter[name] = pulled
        return prior, loss, scatter

    prior, loss, scatter = fitted.in_batches(at_draw, (points, directions, noise.key))
    sites = fitted.model_at(points[0]).observations
    shares = {name: row_shares(each, sites[name]) for name, each in fitted.losses.items()}
    rows = {name: 1 / jnp.sum(own * pooled(name, own)) for name, own in shares.items()}
    return Probes(points, directions, prior, loss, scatter, rows)


def probe_count(fitted: Fitted) -> int:
    size = fitted.layout.size
    affordable = int(np.clip(2 ** int(np.log2(1 + 4e6 / (fitted.layout.rows + size))), 128, 2048))
    return max(affordable, 8 * size) if size <= DENSE_CURVATURE else min(affordable, 256)


@dataclass(frozen=True)
class Sandwich:
    """One fit's probes, in float64. ``strength`` is the divergence's weight."""

    probes: Probes
    strength: float
    labels: list[str]
    #: The coordinates that each serve one independent group alone.
    local: Any = ()

    @classmethod
    def of(cls, fitted: Fitted, probes: Probes | None = None, units: Units | None = None) -> "Sandwich":
        probes = probe(fitted, probe_count(fitted), units and units.members) if probes is None else probes
        probes = jax.tree.map(lambda leaf: np.asarray(leaf, float), probes)
        for name in probes.loss:
            if not (np.isfinite(probes.loss[name]).all() and np.isfinite(probes.scatter[name]).all()):
                raise GVIError(
                    f"The gradient of the loss at {name!r} overflows at some of the posterior's draws, so "
                    "its scatter over the rows is unknown. Rescale the data, or tighten the priors."
                )
        local = fitted.layout.indices(units.local if units else ())
        return cls(probes, float(fitted.objective.divergence.strength(LAST_STEP)), fitted.labels, local)

    @property
    def mean(self) -> np.ndarray:
        return self.probes.points.mean(0)

    @property
    def sd(self) -> np.ndarray:
        return self.probes.points.std(0)

    def _centred_scatter(self, name: str) -> np.ndarray:
        """``K v``, without the pull that all rows share, which is the prior's doing."""
        pull = self.probes.loss[name].mean(0)
        return (
            self.probes.scatter[name] - np.outer(self.probes.directions @ pull, pull) / self.probes.rows[name]
        )

    def _shared(self, moves: np.ndarray) -> np.ndarray:
        """The moves of the shared coordinates, which the local ones only follow.

        One group shows no scatter of its own latents, so they would dilute what the others say of the weight.
        """
        if not len(self.local):
            return moves
        shared, offsets = np.delete(np.arange(moves.shape[1]), self.local), self.probes.points - self.mean
        moves, sd = moves.copy(), self.sd[shared]
        # Beyond this size the draws are too few for a regression, and the default guide has no correlations.
        moves[:, self.local] = 0
        if moves.shape[1] <= DENSE_CURVATURE:
            slopes = np.linalg.lstsq(offsets[:, shared] / sd, offsets[:, self.local], rcond=None)[0]
            moves[:, self.local] = moves[:, shared] / sd @ slopes
        return moves

    def curvature(self, name: str) -> float:
        """``tr(ΣJ)``, Σ being the guide's covariance: the number of coordinates that the site determines."""
        offsets = self._shared(self.probes.points - self.mean)
        return float(np.sum(offsets * self.probes.loss[name]) / len(offsets) / self.strength)

    def scatter(self, name: str) -> float:
        """``tr(ΣK)``. It equals `curvature` for the log-loss of a true model."""
        directions = self._shared(self.probes.directions)
        return float(np.sum(directions * self._centred_scatter(name)) / len(directions) / self.strength**2)

    @cached_property
    def covariance(self) -> np.ndarray:
        """``A⁻¹ (K + P) A⁻¹``, with ``A = J + P``: that of the mean's error, for latents from the prior."""
        probes, sd = self.probes, np.maximum(self.sd, 1e-300)
        # In the guide's own whitened coordinates the matrices are well conditioned, whatever the units.
        _, spreads, axes = np.linalg.svd((probes.points - self.mean) / sd, full_matrices=False)
        if not spreads[-1] > _SINGULAR * spreads[0]:
            raise self._singular(axes[-1])
        root = sd[:, None] * axes.T * spreads / np.sqrt(len(probes.points))

        def matrix(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
            found = np.linalg.lstsq(np.linalg.solve(root, inputs.T).T, outputs @ root, rcond=None)[0]
            return (found + found.T) / 2

        offsets = probes.points - self.mean
        prior = matrix(offsets, probes.prior - probes.prior.mean(0))
        pulls = np.sum(list(probes.loss.values()), 0) / self.strength
        curvatures, ways = np.linalg.eigh(matrix(offsets, pulls - pulls.mean(0)) + prior)
        if not curvatures[0] > _SINGULAR * abs(curvatures[-1]):
            raise self._singular(root @ ways[:, 0] / sd)
        scatter = np.sum([self._centred_scatter(name) for name in probes.loss], 0) / self.strength**2
        bread = root @ (ways / curvatures) @ ways.T
        variances, ways = np.linalg.eigh(matrix(probes.directions, scatter) + prior)
        # A hierarchy's prior is not convex, so the sum may dip below 0 by its sampling error.
        meat = (ways * np.maximum(variances, 0.01 * np.abs(variances))) @ ways.T
        return bread @ meat @ bread.T

    def _singular(self, way: np.ndarray) -> GVIError:
        names = [self.labels[index] for index in np.flatnonzero(np.abs(way) > 0.3 * np.abs(way).max())]
        return GVIError(
            f"The Hessian of the loss and the prior is singular along {listed(names)}: neither determines "
            "that direction. Drop a redundant covariate, or give those latents a tighter prior."
        )
