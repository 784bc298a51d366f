"""Which priors are top-level, and their wide twins."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

from numpyro_gvi.adversary.beliefs import Beliefs
from numpyro_gvi.adversary.released import Released
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.objective import GeneralizedELBO
from numpyro_gvi.tracing.model import bind_model
from numpyro_gvi.tracing.top_level import top_level
from numpyro_gvi.tracing.wide_prior import Doubted
from tests.models import KEY

X = np.random.default_rng(0).normal(size=(8, 5))


def standard(name, size):
    return numpyro.sample(name, dist.Normal(0, 1).expand([size]))


def test_priors_that_pool_are_told_from_beliefs():
    def model():
        b, tau = standard("b", 5), numpyro.sample("tau", dist.HalfNormal(1))
        log_drift, sigma = (
            numpyro.sample("log_drift", dist.Normal(0, 1)),
            numpyro.sample("sigma", dist.Exponential(1)),
        )
        pooled = numpyro.sample("centred", dist.Normal(0, tau).expand([8])) + tau * standard("z", 8)
        pooled += jnp.exp(log_drift) * jnp.cumsum(standard("steps", 8))
        with numpyro.handlers.reparam(config={"other": LocScaleReparam(0)}):
            pooled += numpyro.sample("other", dist.Normal(0, tau).expand([8]))
        pooled += scan(lambda last, _: (numpyro.sample("state", dist.Normal(last, 1)),) * 2, 0.0, None, 8)[1]
        conjugate = numpyro.sample("conjugate", dist.Normal(0, sigma).expand([5]))
        flat = numpyro.sample("flat", dist.ImproperUniform(constraints.real, (), ()))
        numpyro.deterministic("reported", b * sigma)
        numpyro.sample("y", dist.Normal(X @ conjugate + flat + pooled, sigma), obs=X[:, 0])
        # The scale multiplies these coefficients only after a link.
        numpyro.sample("n", dist.Poisson(jnp.exp(X @ b) * sigma), obs=np.ones(8, int))

    assert list(top_level(bind_model(model, (), {})[0])) == ["b", "tau", "log_drift", "sigma", "conjugate"]


def test_a_prior_may_be_built_before_the_model_runs():
    priors = {"z": dist.Normal(0, jnp.ones(8)), "b": dist.Normal(0, jnp.full(5, 2.0))}

    def model():
        z, b = (numpyro.sample(name, prior) for name, prior in priors.items())
        tau = numpyro.param("tau", 1.0) * numpyro.sample("spread", dist.HalfNormal(1))
        numpyro.sample("y", dist.Normal(tau * (z + X @ b), 1), obs=X[:, 0])

    assert list(top_level(bind_model(model, (), {})[0])) == ["b", "spread"]


LAWS = {
    "Normal": (lambda k: dist.Normal(3 * k, 2 * k), stats.norm(3, 2), stats.cauchy(3, 60)),
    "Cauchy": (lambda k: dist.Cauchy(0, 2 * k), stats.cauchy(0, 2), stats.cauchy(0, 60)),
    "HalfNormal": (lambda k: dist.HalfNormal(2 * k), stats.halfnorm(0, 2), stats.halfcauchy(0, 60)),
    "Gamma": (lambda k: dist.Gamma(4, 2 / k), stats.gamma(4, 0, 0.5), stats.halfcauchy(0, 90)),
    "LogNormal": (lambda k: dist.LogNormal(np.log(k), 1), stats.lognorm(1), stats.halfcauchy(0, 30 * np.e)),
    "half t": (
        lambda k: dist.FoldedDistribution(dist.StudentT(1, 0, 2 * k)),
        stats.halfcauchy(0, 2),
        stats.halfcauchy(0, 60),
    ),
    "interval": (
        lambda k: dist.TruncatedNormal(k, k, low=0.0, high=50 * k),
        stats.truncnorm(-1, 49, 1, 1),
        stats.uniform(0, 50),
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_the_mixture_its_slope_and_its_units(name, precision):
    (make, law, twin), values = LAWS[name], np.array([0.3, 2.0, 9.0, 40.0])

    def wanted(x):
        return np.log(0.99 * law.pdf(x) + 0.01 * twin.pdf(x))

    for unit in (1.0, 1e3):
        density = jax.jit(jax.vmap(jax.value_and_grad(lambda x, k=unit: Doubted(make(k)).log_prob(k * x))))
        found, slopes = density(values)
        np.testing.assert_allclose(found + np.log(unit), wanted(values), atol=1e-4)
        np.testing.assert_allclose(slopes, (wanted(values + 1e-6) - wanted(values - 1e-6)) / 2e-6, 1e-3, 1e-5)


def test_a_half_line_may_point_down_and_draws_have_the_twins_share():
    law = Doubted(dist.TruncatedNormal(5.0, 1.0, high=5.0))
    assert law.log_prob(-95.0) == pytest.approx(np.log(0.01 * stats.halfcauchy(0, 30).pdf(100)), abs=1e-4)
    draws, wanted = np.asarray(law.sample(KEY, (200_000,))), 0.01 * stats.halfcauchy(0, 30).sf(10)
    assert draws.max() < 5 and np.mean(draws < -5) == pytest.approx(wanted, abs=4 * np.sqrt(wanted / 200_000))


def test_a_released_energy_is_that_of_the_model_with_the_twins(precision):
    def model(b_prior, sigma_prior, share_prior):
        b = (
            jnp.stack([numpyro.sample("a", dist.Normal(1, 2)), numpyro.sample("b", b_prior)])
            if b_prior
            else None
        )
        b = numpyro.sample("a", dist.Normal(1, 2).expand([2])) if b is None else b
        sigma, share = numpyro.sample("sigma", sigma_prior), numpyro.sample("share", share_prior)
        numpyro.sample("y", dist.Normal(X[:, :2] @ b * share, sigma), obs=X[:, 2])

    def energy_of(*priors):
        bound, data = bind_model(lambda: model(*priors), (), {})
        return Energy.of(bound, GeneralizedELBO().objective, data, {})

    plain = energy_of(None, dist.HalfNormal(2), dist.Beta(3, 2))
    wanted = energy_of(dist.Cauchy(1, 60), dist.HalfCauchy(60), dist.Uniform(0, 1))
    beliefs = Beliefs(plain, ["a", "sigma", "share"], np.zeros(4), np.ones(4))
    released = Released(plain, beliefs, beliefs.twins, np.array([False, True, True, True]))
    points = np.array([[0.5, 70.0, 4.5, -1.0], [2.0, -3.0, 0.2, 2.0]])
    np.testing.assert_allclose(released.values(points), wanted.values(points), 1e-5)
    np.testing.assert_allclose(released.gradients(points), wanted.gradients(points), 1e-4, 1e-6)
    for point in points:
        products = (own.expansion(point, np.eye(4)).products for own in (released, wanted))
        np.testing.assert_allclose(*products, 1e-4, 1e-6)
