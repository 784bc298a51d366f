"""What ArviZ's power-scaling sensitivity reads from the export."""

import arviz as az
import numpy as np
import pytest
from scipy import stats

from numpyro_gvi import KL, LogLoss, Renyi
from tests.models import KEY, eight_schools, fit, normal_mean

Y = np.array([1.0, 2.0, 1.5, 0.5])
GROUPS = ["posterior", "log_prior", "log_likelihood"]


def sensitivity(data, part, names=None):
    if hasattr(az, "psense"):
        return float(az.psense(data, group=part, group_var_names=names)["mu"])
    return float(az.psens(data, component=part, component_var_names=names)["mu"])


def test_the_loss_over_the_divergences_weight_stands_for_the_likelihood():
    # Both objectives have the posterior of four rows of variance 4.
    data = fit(normal_mean, Y, loss=LogLoss(0.5), divergence=2 * KL()).to_inference_data(
        KEY, 2000, groups=GROUPS
    )
    mu = data["posterior"]["mu"].values
    loss = stats.norm.logpdf(Y, mu[..., None]).sum(-1) / 4
    np.testing.assert_allclose(data["log_prior"]["mu"], stats.norm.logpdf(mu), 1e-5)
    np.testing.assert_allclose(data["log_likelihood"]["minus_loss"], loss, 1e-5)
    wanted = fit(normal_mean, Y).to_inference_data(KEY, 2000, groups=GROUPS)
    assert list(wanted["log_likelihood"]) == ["y"] and sensitivity(wanted, "likelihood") > 0
    wanted["posterior"]["mu"].values = mu
    wanted["log_prior"]["mu"].values = stats.norm.logpdf(mu)
    wanted["log_likelihood"]["y"].values = stats.norm.logpdf(Y, mu[..., None], 2)
    assert sensitivity(data, "prior") == pytest.approx(sensitivity(wanted, "prior"), rel=0.01)
    assert sensitivity(data, "likelihood", "minus_loss") == pytest.approx(
        sensitivity(wanted, "likelihood"), rel=0.01
    )
    # The model's own likelihood did not make these draws.
    with pytest.raises((KeyError, ValueError)):
        sensitivity(data, "likelihood")


@pytest.mark.slow
def test_only_top_level_priors_are_scaled_and_only_under_kl():
    assert list(fit(eight_schools, False).to_inference_data(KEY, 10, groups="log_prior")["log_prior"]) == [
        "mu",
        "tau",
    ]
    data = fit(normal_mean, Y, divergence=Renyi(0.5)).to_inference_data(KEY, 10)
    assert "log_prior" not in data and "minus_loss" not in data["log_likelihood"]
