"""AutoDelta and AutoLaplaceApproximation under a robust loss: the robust MAP, and its Gaussian."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoGuideList, AutoLaplaceApproximation, AutoNormal
from scipy import optimize, stats

from numpyro_gvi import GVI, KL, BetaLoss, GeneralizedELBO, GVIError, LogLoss, Posterior, findings
from tests import zoo
from tests.models import KEY, PHONES, Y, fit, normal_mean, regression

slow = pytest.mark.slow
X, CALLS = PHONES


def energy(point, weight, jacobian, share, strength=1.0):
    """The phones' objective at b and log sigma, by SciPy. The log-loss has this ``share`` of each row."""
    b, sigma = point[:2], np.exp(point[2])
    integral = (2 * np.pi * sigma**2) ** -0.25 / 1.5**0.5
    log_density = stats.norm.logpdf(CALLS, X @ b, sigma)
    loss = np.sum((1 - share) * weight * (integral / 1.5 - 2 * np.exp(log_density / 2)) - share * log_density)
    log_prior = (
        stats.norm.logpdf(b, 0, 100).sum() + stats.halfnorm.logpdf(sigma, scale=50) + jacobian * point[2]
    )
    return loss / strength - log_prior


def plain_share(posterior):
    return np.asarray(posterior._live.result.problem.objective.rules.trusted.get("y", 0.0), float)


def mode_and_covariance(*options):
    """From the least-squares line of the years before the fault."""
    start = np.append(np.linalg.lstsq(X[:13], CALLS[:13])[0], 0)
    mode = optimize.minimize(
        energy, start, options, "Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12, "maxiter": 9999}
    ).x
    steps = np.diag([1e-3, 1e-5, 1e-3])

    def second(a, b):
        return sum(i * j * energy(mode + i * a + j * b, *options) for i in (1, -1) for j in (1, -1)) / (
            4 * a.sum() * b.sum()
        )

    return mode, np.linalg.inv([[second(a, b) for a in steps] for b in steps])


def test_a_laplace_guide_gives_the_conjugate_posterior_of_a_weighted_loss():
    posterior = fit(normal_mean, Y + 1, guide=AutoLaplaceApproximation(normal_mean), loss=LogLoss(2.0))
    np.testing.assert_allclose(posterior.summary().loc["mu", ["mean", "sd"]], [8.4 / 9, 1 / 3], rtol=0.02)


@slow
@pytest.mark.parametrize("strength", [1.0, 0.5])
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.GuideMisfit")
def test_a_laplace_guide_has_the_robust_objectives_curvature(strength, tmp_path):
    guide = AutoLaplaceApproximation(regression)
    posterior = fit(regression, X, CALLS, guide=guide, loss=BetaLoss(0.5), divergence=strength * KL())
    mode, covariance = mode_and_covariance(
        posterior.loss_weights["y"], True, plain_share(posterior), strength
    )
    sd = np.sqrt(covariance.diagonal())
    assert posterior.status == "converged" and posterior.observation_weights()["y"][16] < 1e-3
    np.testing.assert_allclose((posterior.params["auto_loc"] - mode) / sd, 0, atol=0.02)
    np.testing.assert_allclose(posterior.summary("b")["sd"], sd[:2], rtol=0.03)
    if strength != 1:
        np.testing.assert_allclose(
            guide.get_posterior(posterior.params).covariance_matrix, covariance, rtol=0.03
        )
        posterior.save(tmp_path / "fit.gvi")
        loaded = Posterior.load(tmp_path / "fit.gvi", regression, AutoLaplaceApproximation(regression))
        draws = Predictive(posterior.guide, params=posterior.params, num_samples=20_000)(KEY, X)
        for each in (draws, loaded.sample(KEY, 20_000)):
            np.testing.assert_allclose(each["b"].std(0), sd[:2], rtol=0.03)
        assert "adversary" in posterior.to_inference_data(KEY, 10)
        with pytest.raises(GVIError, match="spread was fitted"):
            posterior.influence()


@slow
@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_auto_delta_finds_the_robust_map_in_any_units(unit):
    posterior = fit(
        regression, X, CALLS / unit, unit=1 / unit, guide=AutoDelta(regression), loss=BetaLoss(0.5)
    )
    mode, covariance = mode_and_covariance(
        posterior.loss_weights["y"] * unit**0.5, False, plain_share(posterior)
    )
    found = np.append(
        unit * posterior.params["b_auto_loc"], np.log(unit * posterior.params["sigma_auto_loc"])
    )
    np.testing.assert_allclose((found - mode) / np.sqrt(covariance.diagonal()), 0, atol=0.02)
    # The automatic weight is one over the power integral at the point.
    assert posterior.loss_weights["y"] == pytest.approx(
        (2 * np.pi * np.exp(2 * found[2]) / unit**2) ** 0.25 * 1.5**0.5, rel=1e-3
    )
    assert posterior.to_inference_data(KEY, 2)["log_likelihood"]["y"].shape == (1, 2, 24)
    for report in (posterior.adversary, posterior.loo):
        with pytest.raises(GVIError, match=r"the guide is a point at \['b', 'sigma'\]"):
            report(KEY)


@slow
@pytest.mark.parametrize("guide", [AutoDelta, AutoLaplaceApproximation])
def test_under_the_log_loss_a_run_is_svis(guide):
    def run(method, loss, start=None):
        own = guide(regression)
        result = method(regression, own, optax.adam(0.01), loss).run(
            KEY, 20, X, CALLS, init_params=start, progress_bar=False
        )
        return result.params, result.losses

    start = (
        {"b_auto_loc": np.ones(2), "sigma_auto_loc": 30.0} if guide is AutoDelta else {"auto_loc": np.ones(3)}
    )
    np.testing.assert_allclose(run(GVI, None, start)[1], run(SVI, Trace_ELBO(), start)[1], rtol=1e-4)


@slow
def test_the_code_after_run_gets_the_robust_gaussian():
    guide, y = AutoLaplaceApproximation(normal_mean), np.append(Y, [50, 60])
    params = (
        GVI(normal_mean, guide, optax.adam(0.01), BetaLoss(0.5, 1.0))
        .run(KEY, 500, y, progress_bar=False)
        .params
    )
    gap = y - float(params["auto_loc"][0])
    precision = 1 + np.sum(stats.norm.pdf(gap) ** 0.5 * (1 - gap**2 / 2))
    assert guide.get_posterior(params).variance[0] == pytest.approx(1 / precision, rel=1e-3)
    with pytest.raises(GVIError, match="Use GVI in place of SVI"):
        SVI(normal_mean, guide, optax.adam(0.01), GeneralizedELBO()).run(KEY, 1, y, progress_bar=False)


@slow
def test_a_point_beside_a_gaussian_and_with_ones_own_optimiser():
    def model(y):
        mu, shift = (numpyro.sample(name, dist.Normal(0, 1)) for name in ("mu", "shift"))
        numpyro.sample("y", dist.Normal(mu + shift, 1), obs=y)

    guide = AutoGuideList(model)
    for kind, name in ((AutoNormal, "mu"), (AutoDelta, "shift")):
        guide.append(kind(handlers.block(handlers.seed(model, 0), expose=[name])))
    found = fit(model, Y + 2, guide=guide, optim=optax.adam(0.01)).summary()
    np.testing.assert_allclose(found[["mean", "sd"]], [[8.2 / 9, 0.2**0.5], [8.2 / 9, 0]], atol=0.02)


def observing(likelihood):
    return lambda y: numpyro.sample("y", likelihood(numpyro.sample("mu", dist.Normal(0, 10))), obs=y)


@slow
@pytest.mark.parametrize(
    ("model", "args", "guide", "finding"),
    [
        (zoo.centred, (), AutoDelta, findings.NoMode),
        (zoo.centred, (), AutoLaplaceApproximation, findings.NoMode),
        (observing(dist.Laplace), (zoo.Y,), AutoLaplaceApproximation, findings.NoCurvature),
        (regression, (X[:, [0, 1, 1]], CALLS), AutoLaplaceApproximation, findings.NoCurvature),
    ],
    ids=["funnel", "funnel, Laplace", "kinks", "collinear"],
)
def test_a_point_that_is_no_answer_says_so(model, args, guide, finding):
    with pytest.warns(finding):
        assert fit(model, *args, guide=guide(model)).status == "stalled"


@slow
def test_a_hierarchy_whose_data_hold_its_groups_apart_has_a_mode():
    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("theta", dist.Normal(0, tau).expand([12])), 0.1), obs=y
        )

    posterior = fit(model, zoo.Y, guide=AutoDelta(model))
    assert posterior.params["tau_auto_loc"] == pytest.approx(np.sqrt(np.mean(zoo.Y**2)), rel=0.03)


@slow
@pytest.mark.parametrize("guide", [AutoDelta, AutoLaplaceApproximation])
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.GuideMisfit")
def test_a_mean_at_the_centre_of_a_prior_whose_spread_the_data_hold_has_a_mode(guide):
    def model(y):
        sigma = numpyro.sample("sigma", dist.HalfNormal(5))
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, sigma)), sigma), obs=y)

    assert fit(model, Y - Y.mean(), guide=guide(model)).status == "converged"


def test_a_guide_that_only_looks_like_a_point_is_refused():
    def guide(y):
        numpyro.sample("mu", dist.Delta(dist.Normal(numpyro.param("loc", 0.0)).sample(numpyro.prng_key())))

    with pytest.raises(GVIError, match="computes 'mu' from other draws"):
        fit(normal_mean, Y, guide=guide)
