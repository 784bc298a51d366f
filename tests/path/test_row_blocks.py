"""A tall model's reports are the same in blocks of rows as they would be at once."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_gvi import BetaLoss
from numpyro_gvi.problem.row_blocks import BLOCK_ROWS, plate_to_cut
from numpyro_gvi.reporting.groups import DRAWN, drawn_groups
from tests.models import KEY, quiet_fit

ROWS = 8 * BLOCK_ROWS + 7
RANDOM = np.random.default_rng(0)
X, WEIGHTS = RANDOM.normal(size=ROWS), RANDOM.uniform(0.5, 2, ROWS)
Y, SEEN = RANDOM.normal(2 * X), RANDOM.random(ROWS) < 0.9


def model(x, y, seen):
    slope = numpyro.sample("slope", dist.Normal(0, 3))
    numpyro.sample("outside", dist.Normal(slope, 1), obs=0.5)
    with numpyro.plate("rows", len(x), subsample_size=256) as rows, numpyro.handlers.mask(mask=seen[rows]):
        numpyro.deterministic("widest", (slope * x[rows]).max())
        numpyro.sample("y", dist.Normal(slope * x[rows], 1), obs=y[rows])


@pytest.fixture(scope="module")
def posterior():
    return quiet_fit(model, X, Y, SEEN, loss={"y": BetaLoss(0.5, WEIGHTS)}, max_steps=256)


def row_losses(slope):
    integral = (2 * np.pi) ** -0.25 / 1.5**0.5
    return SEEN * WEIGHTS * (2 - 2 * stats.norm.pdf(Y, slope * X) ** 0.5 + (integral - 1) / 1.5)


def test_the_loss_and_its_gradient(posterior):
    fitted = posterior._fitted
    assert plate_to_cut(fitted.program.model).name == "rows"

    def wanted(slope):
        return row_losses(slope).sum() - stats.norm.logpdf(0.5, slope)

    found = jax.jit(jax.value_and_grad(lambda point, fitted: fitted.loss(fitted.model_at(point), KEY)))
    value, gradient = found(np.ones(1), fitted)
    assert value == pytest.approx(wanted(1), rel=1e-5)
    assert gradient[0] == pytest.approx((wanted(1.001) - wanted(0.999)) / 0.002, rel=1e-4)


def test_the_exports_rows(posterior):
    drawn = jax.tree.map(lambda leaf: leaf[0, 0], drawn_groups(posterior._fitted, KEY, 1, DRAWN))
    slope = float(drawn["posterior"]["slope"])
    np.testing.assert_allclose(drawn["pointwise_loss"]["y"], row_losses(slope), atol=1e-5)
    np.testing.assert_allclose(
        drawn["log_likelihood"]["y"], SEEN * stats.norm.logpdf(Y, slope * X), atol=1e-4
    )
    assert drawn["posterior"]["widest"] == pytest.approx((slope * X).max())
    noise = drawn["posterior_predictive"]["y"] - slope * X
    assert stats.kstest(noise, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(noise[:BLOCK_ROWS], noise[BLOCK_ROWS : 2 * BLOCK_ROWS])[0, 1]) < 0.04


def test_the_weights(posterior):
    slope = posterior.summary().loc["slope", "mean"]
    wanted = np.where(SEEN, 1.5**0.5 * np.exp(-((Y - slope * X) ** 2) / 4), np.nan)
    np.testing.assert_allclose(posterior.observation_weights()["y"], wanted, atol=2e-3)
