"""The default optimiser alone, on the exact KL between two Gaussians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_gvi.problem.binding import bind_program
from numpyro_gvi.problem.default_optimiser import DefaultOptimiser, decaying_rate
from tests.models import KEY, NEWCOMB, regression


@jax.jit
def path_to(centre, root, loc, tril):
    program, _ = PROGRAM
    optimiser = DefaultOptimiser(program)

    def kl(raw, params):
        offset, relative = (
            jnp.linalg.solve(root, x) for x in (params["auto_loc"] - centre, params["auto_scale_tril"])
        )
        return (offset @ offset + jnp.sum(relative**2)) / 2 - jnp.linalg.slogdet(relative)[1], None

    def step(state, count):
        noise = program.noise(jax.random.fold_in(KEY, count), 8, paired=True)
        state = optimiser.update(state, kl, noise, decaying_rate(count))[1]
        return state, program.constrain(optimiser.get_params(state))

    first = optimiser.init(program.unconstrain({"auto_loc": loc, "auto_scale_tril": tril}))
    return jax.lax.scan(step, first, jnp.arange(1500))[1]


PROGRAM = bind_program(regression, None, None, KEY, NEWCOMB, {})


@pytest.mark.parametrize("units", [(1.0, 1.0), (1e-4, 1e3)])
@pytest.mark.parametrize("distance", [1, 1000])
def test_it_finds_a_correlated_gaussian_in_any_units_and_from_afar(units, distance):
    root = np.array(units)[:, None] * np.array([[1, 0], [0.99, 0.14]])
    centre = root @ np.array([distance, -distance])
    path = path_to(centre, root, np.zeros(2), 0.1 * np.diag(units))
    loc, tril = (path[name][-200:].mean(0) for name in ("auto_loc", "auto_scale_tril"))
    np.testing.assert_allclose(np.linalg.solve(root, loc - centre), 0, atol=0.02)
    np.testing.assert_allclose(np.linalg.solve(root, tril), np.eye(2), atol=0.02)
