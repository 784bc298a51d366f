"""A Gaussian process in its marginal form: one multivariate Normal, with some wrong values."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_gvi import GVI, BetaLoss, GammaLoss, Posterior
from numpyro_gvi.tracing.in_turn import in_turn

KEY = jax.random.key(0)


def covariance(x, size, length, noise):
    return size**2 * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2) + noise**2 * jnp.eye(len(x))


def process(x, y=None):
    size, length, noise = (numpyro.sample(name, dist.LogNormal(0, 1)) for name in ("size", "length", "noise"))
    numpyro.sample("y", dist.MultivariateNormal(0, covariance(x, size, length, noise)), obs=y)


def readings(seed, rows=80):
    """The inputs, the values, and which of those are wrong."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, rows)
    x = np.sort(x) if seed % 2 else x
    y = rng.multivariate_normal(np.zeros(rows), np.asarray(covariance(x, 1.0, 1.0, 0.2), float))
    wrong = rng.permutation(rows) < rows // 16
    return x, y + wrong * rng.uniform(6, 10, rows), wrong


def test_the_rows_multiply_to_the_joint_density():
    x, y, _ = readings(0, 12)
    given = numpyro.handlers.substitute(in_turn(process, ("y",)), {"size": 1.0, "length": 2.0, "noise": 0.5})
    rows = numpyro.handlers.trace(given).get_trace(x, y)["y"]["fn"].log_prob(y)
    matrix = np.asarray(covariance(x, 1.0, 2.0, 0.5), float)
    firsts = [stats.multivariate_normal(cov=matrix[:n, :n]).logpdf(y[:n]) for n in range(1, 13)]
    np.testing.assert_allclose(np.cumsum(rows), firsts, rtol=1e-4)


CASES = [(BetaLoss, 0), (BetaLoss, 1), (BetaLoss, 2), (GammaLoss, 3), (GammaLoss, 4)]


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "seed"), CASES)
def test_wrong_values_do_no_more_harm_than_missing_ones(loss, seed, tmp_path):
    x, y, wrong = readings(seed)
    fit = GVI(process, loss=loss("auto")).fit(KEY, x, y, progress_bar=False)
    without = GVI(process).fit(KEY, x[~wrong], y[~wrong], progress_bar=False).summary()
    found = fit.summary()
    assert fit.status == "converged" and not fit.notes
    np.testing.assert_array_equal(fit.observation_weights()["y"] < 0.01, wrong)
    assert np.max(np.abs(found["mean"] - without["mean"]) / without["sd"]) < 1
    np.testing.assert_allclose(found["sd"], without["sd"], rtol=0.4)

    # Replicates come from the joint law, so they owe nothing to the wrong values.
    fit.save(tmp_path / "fit.gvi")
    for posterior in (fit, Posterior.load(tmp_path / "fit.gvi", process)):
        draws = posterior.predict(KEY, x, y)["y"]
        assert np.abs(draws.mean(0)).max() < 0.2
