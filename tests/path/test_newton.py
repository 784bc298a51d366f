"""The start's minimisers, on problems with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density

from numpyro_gvi import KL, LogLoss
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.fitting.landscape import Landscape
from numpyro_gvi.fitting.newton import Surface, at_rest, descend, minimise, trusted_basis
from numpyro_gvi.fitting.search import find_start
from numpyro_gvi.foundation.steering import ON_HOST
from numpyro_gvi.objective import GeneralizedELBO, Objective
from numpyro_gvi.problem.binding import bind_program
from numpyro_gvi.tracing.model import bind_model


@pytest.fixture(params=["on the host", "a few trials at a time", "in a trace"])
def as_energy(request):
    def surface(fn):
        traced = Surface.of(lambda point, context: (jnp.atleast_1d(fn(point)), context))
        if request.param == "in a trace":
            return traced
        programs = map(jax.jit, traced[:2])
        block = 1 if "few" in request.param else traced.block
        return Surface(*(lambda *at, own=own: ON_HOST.fetch(own(*at)) for own in programs), ON_HOST, block)

    return surface


def test_a_badly_scaled_quadratic_gives_its_minimum_and_its_covariance(precision, as_energy):
    root, centre = np.array([[1e3, 0], [0.999e-3, 0.045e-3]]), np.array([5e3, 2e-3])
    energy = as_energy(lambda x: jnp.sum((np.linalg.inv(root) @ (x - centre)) ** 2) / 2)
    found = minimise(energy, at_rest(jnp.zeros(2)))
    np.testing.assert_allclose(np.linalg.solve(root, found.point - centre), 0, atol=0.02)
    for basis in (found.basis, trusted_basis(energy, found)):
        np.testing.assert_allclose(basis @ basis.T, root @ root.T, rtol=0.01)
    np.testing.assert_allclose(found.log_volume, np.linalg.slogdet(root)[1], atol=0.01)


def test_rosenbrocks_valley(as_energy):
    energy = as_energy(lambda x: 1e4 * (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2))
    np.testing.assert_allclose(minimise(energy, at_rest(jnp.array([-1.2, 1.0]))).point, 1, atol=1e-3)


def test_it_leaves_a_saddle(as_energy):
    found = minimise(as_energy(lambda x: 50 * (x[0] ** 2 - 1) ** 2 + x[1] ** 2), at_rest(jnp.zeros(2)))
    np.testing.assert_allclose(np.abs(found.point), [1, 0], atol=1e-3)


def test_a_loss_with_kinks_gives_the_median(as_energy):
    y = np.random.default_rng(0).normal(30, 1, 201)
    found = minimise(as_energy(lambda x: jnp.abs(y - x[0])), at_rest(jnp.zeros(1)))
    np.testing.assert_allclose(found.point, np.median(y), atol=0.02)


def test_a_flat_bottom_does_not_pass_for_a_wide_one(as_energy):
    energy = as_energy(lambda x: x[0] ** 4)
    basis = trusted_basis(energy, at_rest(jnp.zeros(1))._replace(basis=jnp.full((1, 1), 64.0)))
    np.testing.assert_allclose(basis, 1)


def test_descent_is_blind_to_scales():
    scales = np.array([1e-3, 1, 1e3])
    point = descend(jax.grad(lambda x: jnp.sum((x / scales - 1) ** 2)), jnp.zeros(3), 150)
    np.testing.assert_allclose(point, scales, rtol=1e-3)


def test_a_curvature_that_overflows_is_taken_from_gradients():
    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        ruled_out = jnp.log(jnp.clip(0 * mu, 1e-37))
        numpyro.factor("y", jnp.logaddexp(ruled_out, -2 * (mu - 1) ** 2))

    bound, data = bind_model(model, (), {})
    if not np.isnan(jax.hessian(lambda mu: log_density(model, (), {}, {"mu": mu})[0])(0.5)):
        pytest.skip("This JAX's second derivative does not overflow here.")
    found = Energy.of(bound, GeneralizedELBO().objective, data, {}).expansion(np.array([0.5]), np.eye(1))
    np.testing.assert_allclose([found.gradient[0], found.products[0, 0]], [-1.5, 5], rtol=1e-4)


DAYS = np.arange(730)
BENDS = np.maximum(DAYS[:, None] / 730 - np.linspace(0, 0.8, 20), 0)
ANGLES = 2 * np.pi * DAYS[:, None] * np.outer([1 / 7, 1 / 365], [1, 2, 3]).ravel()
WAVES = np.hstack([np.sin(ANGLES), np.cos(ANGLES)])


def trend_times_season(y):
    trend = (
        numpyro.sample("level", dist.Normal(0, 5)) + numpyro.sample("slope", dist.Normal(0, 5)) * DAYS / 730
    )
    trend += BENDS @ numpyro.sample("bends", dist.Laplace(0, 0.3).expand([20]))
    season = 1 + WAVES @ numpyro.sample("waves", dist.Normal().expand([12]))
    numpyro.sample("y", dist.Normal(trend * season, numpyro.sample("sigma", dist.HalfNormal(1))), obs=y)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_the_search_passes_a_priors_kinks_and_the_saddle_of_a_product(seed):
    noise = np.random.default_rng(seed).normal(size=730)
    y = 10 * (1 + DAYS / 730 - BENDS[:, 9]) * (1 + 0.1 * WAVES[:, 0] + 0.2 * WAVES[:, 4]) + 0.5 * noise
    objective = Objective(LogLoss(), KL())
    program, data = bind_program(trend_times_season, None, objective, jax.random.key(0), (y,), {})[:2]
    start = find_start(Landscape(program.model, objective, data, {}, 1.0))
    assert np.exp(program.layout.unpack(start.loc)["sigma"]) == pytest.approx(0.5 * noise.std(), rel=0.1)
