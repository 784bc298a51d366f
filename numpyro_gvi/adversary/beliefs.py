"""The top-level priors and their wide twins, coordinate by coordinate in unconstrained space."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.foundation.steering import ON_HOST
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.model_run import ModelRun, to_support
from numpyro_gvi.tracing.precise import precise
from numpyro_gvi.tracing.top_level import top_level
from numpyro_gvi.tracing.wide_prior import DOUBT, WIDENING, Extent, twin_of, written_law

_NODES = 64
# In sds of the fit, which correlations can make far narrower than the prior that holds it.
_NEARLY_FLAT = 1e3


class Twins(NamedTuple):
    """Cauchy's law on the line, its fold on a half-line, and the uniform law between bounds."""

    is_line: np.ndarray
    is_half: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    def only(self, places: np.ndarray) -> "Twins":
        return Twins(*(part[places] for part in self))

    def at(self, points: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Minus each coordinate's log-density, with its slope and its curvature."""
        z = (np.asarray(points, float) - self.centre) / self.scale
        square = 1 + z**2
        cauchy = np.log(np.pi * square), 2 * z / square, 2 * (1 - z**2) / square**2
        # The others are powers of a hyperbolic secant.
        power = np.where(self.is_half, 1.0, 2.0)
        log_cosh, tanh = np.logaddexp(z / power, -z / power), np.tanh(z / power)
        others = power * log_cosh + self.is_half * np.log(np.pi / 2), tanh, (1 - tanh**2) / power
        value, slope, curvature = np.where(self.is_line, cauchy, others)
        return value + np.log(self.scale), slope / self.scale, curvature / self.scale**2


def _run(model: BoundModel, inputs: Any, point: Array) -> ModelRun:
    values = model.layout.unpack(point)
    data, params = inputs
    return model.run(data, params, jnp.asarray(fixed_key()), unconstrained=values, sum_discrete=False)


def _written(run: ModelRun, layout: Layout, names: tuple[str, ...], point: Array) -> Array:
    """Minus each coordinate's log-prior. Those of a joint law have equal shares of it."""
    found = layout.unpack(jnp.zeros_like(point))
    for name in names:
        site, own = run.sites[name], run.unconstrained(name)
        law, value = written_law(site["fn"]), site["value"]
        density, jacobian = (
            precise(law).log_prob(value),
            to_support({"name": name, "fn": law}).log_abs_det_jacobian(own, value),
        )
        found[name] -= (density + jacobian).sum() / own.size if law.event_shape else density + jacobian
    return layout.pack(found)


@sized_jit(0, 1, passes=0)
def _surveyed(model: BoundModel, names: tuple[str, ...], inputs: Any, points: Array) -> Any:
    """`_written` at each point, and the twins' centres and scales."""

    def at(point: Array) -> tuple[Array, Array, Array]:
        layout, run = model.layout, _run(model, inputs, point)
        centres, scales = layout.unpack(jnp.zeros_like(point)), layout.unpack(jnp.ones_like(point))
        for name in names:
            if top_level(model)[name] in (Extent.LINE, Extent.HALF_LINE):
                centre, scale = twin_of(written_law(run.sites[name]["fn"]))
                centres[name], scales[name] = centres[name] + centre, scales[name] * scale
        return _written(run, layout, names, point), layout.pack(centres), layout.pack(scales)

    return jax.vmap(staged(at))(points)


@sized_jit(0, 1, passes=0)
def _expanded(
    model: BoundModel, names: tuple[str, ...], inputs: Any, kept: Array, points: Array, ways: Array
) -> Any:
    def value(point: Array) -> Array:
        return jnp.where(kept, _written(_run(model, inputs, point), model.layout, names, point), 0).sum()

    slopes = jax.value_and_grad(staged(value))
    (values, gradients), (_, products) = jax.jvp(jax.vmap(slopes), (points,), (ways,))
    return values, gradients, products


class Beliefs:
    """The priors of these sites. Nothing is compiled until a prior itself is read."""

    def __init__(self, energy: Energy, names: list[str], mean: np.ndarray, sd: np.ndarray) -> None:
        self.names, self._mean, self._sd, self._dtype = names, mean, sd, energy.dtype
        layout, extents = energy.layout, top_level(energy.model)
        self._fixed = energy.model, tuple(names), (energy.inputs.data, energy.inputs.params)
        self.places = {name: layout.indices([name]) for name in names}
        self._is_line, self._is_half = (
            np.isin(np.arange(layout.size), layout.indices(k for k in names if extents[k] is extent))
            for extent in (Extent.LINE, Extent.HALF_LINE)
        )
        #: For each coordinate, the first of those that can only be let go together with it.
        self.units = np.arange(layout.size)
        for name, own in self.places.items():
            self.units[own] = own if layout.latents[name].is_elementwise else own[0]

    def flags(self, names: list[str]) -> np.ndarray:
        return np.isin(np.arange(len(self.units)), [place for name in names for place in self.places[name]])

    @cached_property
    def guessed_twins(self) -> Twins:
        """As if each prior were where the fit is, which is nearly so for one that holds it."""
        centre = self._is_line * self._mean + self._is_half * (self._mean + np.log(WIDENING))
        return Twins(
            self._is_line, self._is_half, centre, np.where(self._is_line, _NEARLY_FLAT * self._sd, 1.0)
        )

    @cached_property
    def twins(self) -> Twins:
        _, centre, scale = _surveyed(*self._fixed, np.tile(self._mean, (_NODES, 1)).astype(self._dtype))
        return Twins(self._is_line, self._is_half, np.asarray(centre, float)[0], np.asarray(scale, float)[0])

    def expansion(self, kept: np.ndarray, points: Any, ways: Any) -> tuple[np.ndarray, ...]:
        """Minus the ``kept`` coordinates' log-prior, its gradient, and its Hessian times the ``ways``."""
        return ON_HOST.fetch(_expanded(*self._fixed, kept, points, ways))

    def log_ratios(self, name: str, values: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Of the twin to the prior, at each row of the site's values. A joint law has one for all."""
        own, points = self.places[name], np.tile(others.astype(self._dtype), (len(values), 1))
        points[:, own] = values
        written = ON_HOST.in_blocks(
            lambda block: np.asarray(_surveyed(*self._fixed, block)[0])[:, own], points, _NODES
        )
        each = np.nan_to_num(written, nan=np.inf, posinf=np.inf) - self.twins.only(own).at(values)[0]
        return each if self.units[own[-1]] == own[-1] else each.sum(1, keepdims=True) + np.zeros(len(own))

    def doubt(self, points: np.ndarray) -> np.ndarray:
        """For each coordinate, the chance under `TolerantKL` that its prior is wrong, given these draws."""
        found = np.zeros(points.shape[1])
        for name, own in self.places.items():
            ratios = self.log_ratios(name, points[:, own], np.median(points, 0))
            found[own] = scipy.special.expit(ratios + scipy.special.logit(DOUBT)).mean(0)
        return found

    def evidence(self, name: str, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Each of the site's log Bayes factors for the twin, if that has led to this Normal law.

        It is minus the log of the mean ratio of prior to twin (Savage and Dickey).
        """
        own, steps = self.places[name], np.linspace(-1, 1, 2 * _NODES)[:, None]
        twins, centre, width = self.twins.only(own), mean[own], sd[own]
        # A prior may be far narrower than this law, so it gets nodes of its own.
        bulk = twins.centre - twins.is_half * np.log(WIDENING) + twins.scale * np.sinh(5 * steps) / WIDENING
        nodes = np.sort(np.vstack([centre + 8 * width * steps, bulk]), 0)
        log_mass = (
            np.log(np.gradient(nodes, axis=0) + 1e-300)
            - ((nodes - centre) / width) ** 2 / 2
            - np.log(width * np.sqrt(2 * np.pi))
        )
        return -np.logaddexp.reduce(log_mass - self.log_ratios(name, nodes, mean), 0)
