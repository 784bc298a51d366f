"""A model that makes large arrays is evaluated at a few points at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_gvi.energy import programs
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.objective import GeneralizedELBO
from numpyro_gvi.tracing.model import bind_model
from tests.models import regression

X = np.linspace(-1, 1, 20, dtype=np.float32)


def smoother(x):
    b = numpyro.sample("b", dist.Normal(0, 1).expand([6]))
    numpyro.sample("y", dist.Normal(jnp.mean(b.sum() * x[:, None] * (1 + x), 1), 1), obs=x)


def test_large_data_do_not_make_a_model_wide():
    assert bind_model(regression, (np.ones((20, 5)), X), {})[0].widest == 0


def test_fewer_points_at_a_time_give_the_same_slopes_and_curvature(monkeypatch):
    monkeypatch.setattr(programs, "_MOST_AT_ONCE", 2 * len(X) ** 2)
    model, data = bind_model(smoother, (X,), {})
    energy = Energy.of(model, GeneralizedELBO().objective, data, {})
    points, hessian = np.random.default_rng(0).normal(size=(32, 6)), np.eye(6) + X @ X
    np.testing.assert_allclose(energy.gradients(points), points @ hessian - X @ X, atol=1e-4)
    found = energy.expansion(points[0], np.eye(6))
    np.testing.assert_allclose(found.products, hessian, rtol=1e-5)
    np.testing.assert_allclose(found.gradient, points[0] @ hessian - X @ X, atol=1e-4)
    traced = str(
        jax.make_jaxpr(lambda own: Energy.of(model, energy.objective, data, {}).gradients(own))(points)
    )
    assert "[2,20,20]" in traced and f"[{energy.lanes},20,20]" not in traced
