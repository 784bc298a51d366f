"""``AutoLaplaceApproximation`` under any loss. NumPyro's own takes the curvature of the plain ELBO."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.util import cholesky_of_inverse
from numpyro.primitives import Messenger

from numpyro_gvi.divergences.schedule import LAST_STEP
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.objective import Objective, Setting
from numpyro_gvi.tracing import private
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.autoguides import laplace_in
from numpyro_gvi.tracing.fingerprint import call_compiled
from numpyro_gvi.tracing.program import Params, Program

# Below so many roundings, a curvature's error is over a percent.
_ROUNDINGS = 100
# In sds: far enough to pass the kinks of a few rows, and near enough for a skewed energy to be quadratic.
_PROBE = 0.5


class WithSpread(Messenger):
    """A Laplace guide that draws from its Gaussian, whose root is one more parameter."""

    def __init__(self, fn: Callable[..., Any], root: Array | None = None) -> None:
        self.prefix, self.root = laplace_in(fn).prefix, root
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == f"_{self.prefix}_latent":
            loc = msg["fn"].v
            start = np.eye(len(loc)) if self.root is None else self.root
            root = numpyro.param(f"{self.prefix}_scale_tril", start, constraint=constraints.lower_cholesky)
            msg["fn"] = dist.MultivariateNormal(loc, scale_tril=root, validate_args=False)


class Curvature(NamedTuple):
    """The Gaussian at the guide's point, and what shows whether it describes the energy there."""

    root: Any
    #: Whether the Hessian is positive by more than rounding, and the coordinate most in its flattest way.
    is_positive: Any
    flattest: Any
    #: The length of Newton's step, in sds.
    distance: Any
    #: Along each of the root's columns, the energy's rise over the Gaussian's.
    rises: Any


def _energy(program: Program, objective: Objective, data: Data, params: Params, units: Any = None) -> Array:
    """The objective at the guide's point, over the divergence's weight: minus the optimum's log-density."""
    units = objective.centre_units(program, data, params) if units is None else units
    noise, setting = program.noise(fixed_key(), 1), Setting(params, {}, units, LAST_STEP)
    value = objective.terms(program, data, setting, noise, fixed_key()).value
    return value / objective.divergence.strength(LAST_STEP)


def curvature(program: Program, objective: Objective, data: Data, setting: Setting) -> Curvature:
    guide = laplace_in(program.guide)
    name = f"{guide.prefix}_loc"

    # An accelerator's default keeps three digits of a product, and the Hessian is inverted.
    @jax.default_matmul_precision("highest")
    def measure(objective: Objective, data: Data, setting: Setting) -> Curvature:
        def energy(point: Array) -> Array:
            return _energy(program, objective, data, setting.params | {name: point}, setting.log_units)

        loc = setting.params[name]
        hessian, (value, slope) = private.hessian_of(guide, energy, loc), jax.value_and_grad(energy)(loc)
        scales = jax.lax.rsqrt(jnp.maximum(jnp.abs(hessian.diagonal()), jnp.finfo(loc.dtype).tiny))
        scaled = scales[:, None] * hessian * scales
        sizes, ways = jnp.linalg.eigh(scaled)
        root = scales[:, None] * cholesky_of_inverse(scaled)
        rises = jax.lax.map(lambda way: energy(loc + way) + energy(loc - way) - 2 * value, _PROBE * root.T)
        is_positive = sizes[0] > _ROUNDINGS * jnp.finfo(loc.dtype).eps * jnp.abs(sizes[-1])
        return Curvature(
            root,
            is_positive,
            jnp.argmax(jnp.abs(ways[:, 0])),
            jnp.linalg.norm(slope @ root),
            rises / _PROBE**2,
        )

    inputs = objective, data, setting
    return jax.device_get(call_compiled(measure, *inputs))


def widened(program: Program, objective: Objective, data: Data, setting: Setting) -> tuple[Program, Setting]:
    """For a Laplace guide, its Gaussian if it has one. Any other is left as it is."""
    if laplace_in(program.guide) is None or is_traced((objective, data, setting)):
        return program, setting
    found = curvature(program, objective, data, setting)
    if not found.is_positive:
        return program, setting
    guide = WithSpread(program.guide, found.root)
    params = setting.params | {f"{guide.prefix}_scale_tril": jax.device_put(found.root)}
    return Program(program.model, guide, data), setting._replace(params=params)


def lend_objective(program: Program, objective: Objective, data: Data) -> None:
    """Make a Laplace guide's own ``sample_posterior`` and ``quantiles`` follow this objective."""
    guide = laplace_in(program.guide)
    if guide is None:
        return
    # Values of a caller's trace would outlive it, so they do not replace what an earlier call left.
    if not (is_traced((objective, data)) and getattr(private.loss_of(guide), "func", None) is _energy):
        private.set_loss(guide, partial(_energy, program.whole(data), objective, data))
