"""`AutoMixture` against quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoGuideList, AutoNormal
from numpyro.optim import Adam
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import numpyro_gvi as gvi
from numpyro_gvi import GVI, AutoMixture, GeneralizedELBO, GVIError
from numpyro_gvi.findings import RivalMinimum
from numpyro_gvi.objective import Setting
from numpyro_gvi.tracing.model import bind_model
from numpyro_gvi.tracing.program import Program
from tests.models import KEY, fit, normal_mean

GRID = np.linspace(-7, 7, 2801)
LOSS = (GRID**2 - 2) ** 2
PRIORS = {"normal": stats.norm(0.3, 1.5), "student": stats.t(3, 0.3, 1.5)}


def bimodal(prior="normal"):
    law = dist.Normal(0.3, 1.5) if prior == "normal" else dist.StudentT(3.0, 0.3, 1.5)
    numpyro.factor("loss", -((numpyro.sample("theta", law) ** 2 - 2) ** 2))


# Each divergence with its definition on a grid, from the logs of the guide's masses and the prior's.
DIVERGENCES = {
    "kl": (gvi.KL(), lambda q, p: np.exp(q) @ (q - p)),
    "reverse": (gvi.ReverseKL(), lambda q, p: np.exp(p) @ (p - q)),
    "renyi": (gvi.Renyi(0.5), lambda q, p: -2 * logsumexp((q + p) / 2)),
    "chi2": (gvi.ChiSquared(), lambda q, p: np.expm1(logsumexp(2 * q - p))),
    "alpha": (gvi.AlphaDivergence(0.5), lambda q, p: -4 * np.expm1(logsumexp((q + p) / 2))),
}


def objective(log_q, log_prior, loss, name):
    return np.exp(log_q) @ loss + DIVERGENCES[name][1](log_q, log_prior)


def bimodal_objective(logits, loc, scale, name, prior="normal"):
    log_q = logsumexp(
        stats.norm.logpdf(GRID[:, None], np.ravel(loc), np.ravel(scale)) + np.asarray(logits), 1
    )
    log_prior = PRIORS[prior].logpdf(GRID) + np.log(GRID[1] - GRID[0])
    return objective(log_q - logsumexp(log_q), log_prior, LOSS, name)


def fitted_objective(posterior, name, prior="normal"):
    params = (posterior.params[f"auto_{name}"] for name in ("logits", "loc", "scale_tril"))
    return bimodal_objective(*params, name, prior)


def gap(posterior):
    optimum = -np.log(np.trapezoid(PRIORS["normal"].pdf(GRID) * np.exp(-LOSS), GRID))
    return fitted_objective(posterior, "kl") - optimum


@pytest.fixture(scope="module")
def two_components():
    guide = AutoMixture(bimodal, 2)
    return guide, fit(bimodal, guide=guide)


def test_two_components_nearly_close_the_gap(two_components):
    posterior = two_components[1]
    assert posterior.status == "converged" and not posterior.notes
    assert 0 < gap(posterior) < 0.06


@pytest.mark.slow
def test_one_component_leaves_the_gap_and_four_close_it():
    with pytest.warns(RivalMinimum):
        one = fit(bimodal, guide=AutoMixture(bimodal, 1))
    four = fit(bimodal, guide=AutoMixture(bimodal, 4))
    assert gap(one) == pytest.approx(0.58, abs=0.01) and "Another minimum" in one.notes[0]
    assert four.status == "converged" and 0 < gap(four) < 0.01


@pytest.mark.slow
def test_the_adversary_sees_the_gap(two_components):
    report = two_components[1].adversary(KEY)
    assert abs(report.gap.value - gap(two_components[1])) < 5 * report.gap.se < 0.05


def test_every_way_to_draw_follows_the_mixture(two_components):
    (guide, posterior), count = two_components, 4000
    params = jax.device_get(posterior.params)
    law = stats.norm(params["auto_loc"].ravel(), params["auto_scale_tril"].ravel())
    for draws in (
        posterior.sample(KEY, count),
        jax.jit(Predictive(guide, params=params, num_samples=count))(KEY),
        jax.jit(lambda key: guide.sample_posterior(key, params, sample_shape=(count,)))(KEY),
    ):
        found = stats.kstest(draws["theta"], lambda x: law.cdf(x[:, None]) @ softmax(params["auto_logits"]))
        assert found.pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prior"), [("renyi", "normal"), ("renyi", "student"), ("reverse", "normal"), ("chi2", "normal")]
)
def test_other_divergences_reach_a_minimum_over_mixtures(name, prior):
    def model():
        bimodal(prior)

    posterior = fit(model, guide=AutoMixture(model, 2), divergence=DIVERGENCES[name][0])
    logits, loc, scale = (np.ravel(posterior.params[f"auto_{k}"]) for k in ("logits", "loc", "scale_tril"))
    # The objective has several minima, so SciPy starts both from the two wells and from the fit.
    best = min(
        minimize(lambda p: bimodal_objective(p[:2], p[2:4], np.exp(p[4:]), name, prior), start).fun
        for start in ([0, 0, 1, -1, -1, -1], np.concatenate([logits, loc, np.log(scale)], dtype=float))
    )
    assert posterior.status == "converged"
    assert fitted_objective(posterior, name, prior) == pytest.approx(best, abs=0.01)


PRIOR_COVARIANCE = [[4.0, 1.0], [1.0, 2.0]]


def plane():
    point = numpyro.sample("point", dist.MultivariateNormal(np.zeros(2), np.array(PRIOR_COVARIANCE)))
    numpyro.factor("loss", -(point[0] + jnp.sin(point[1]) * point[0]))


def plane_objective(params, name):
    axis = np.linspace(-11, 11, 177)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    pairs = zip(params["auto_loc"], np.tril(params["auto_scale_tril"]), strict=True)
    each = np.array([stats.multivariate_normal(loc, root @ root.T).logpdf(points) for loc, root in pairs])
    log_q = logsumexp(each + params["auto_logits"][:, None], 0)
    log_prior = stats.multivariate_normal(cov=PRIOR_COVARIANCE).logpdf(points) + 2 * np.log(axis[1] - axis[0])
    return objective(log_q - logsumexp(log_q), log_prior, points[:, 0] * (1 + np.sin(points[:, 1])), name)


@pytest.mark.parametrize(
    "name", [name if name == "kl" else pytest.param(name, marks=pytest.mark.slow) for name in DIVERGENCES]
)
def test_values_and_gradients_match_quadrature(name, precision):
    # The first two components overlap, and the third is many sds from both.
    params = {
        "auto_logits": np.array([0.3, -0.4, 0.0]),
        "auto_loc": np.array([[-1.5, 0.0], [-1.0, 0.5], [3.0, 1.0]]),
        "auto_scale_tril": np.array(
            [[[0.5, 0], [0.3, 0.4]], [[0.4, 0], [-0.2, 0.6]], [[0.2, 0], [0.1, 0.3]]]
        ),
    }
    model, data = bind_model(plane, (), {})
    guide, elbo = AutoMixture(plane, 3), GeneralizedELBO(divergence=DIVERGENCES[name][0])
    numpyro.handlers.seed(guide, 0)()
    program = Program(model, guide, data)

    def estimate(params, key):
        # The log of a step's few draws is biased until their proposal is learned, so Rényi gets many.
        setting, noise = Setting(params, None, {}, 0), program.noise(key, 8)
        return elbo.objective.terms(program, data, setting, noise, key, precise=name == "renyi").value

    each = jax.jit(lambda keys: jax.lax.map(lambda key: jax.value_and_grad(estimate)(params, key), keys))
    values, gradients = each(jax.random.split(KEY, 20_000 if name in ("reverse", "alpha") else 2000))

    def assert_close(estimates, expected):
        error = np.std(estimates) / np.sqrt(len(estimates))
        assert abs(np.mean(estimates) - expected) < 5 * error + 1e-4 * (1 + abs(expected))
        assert error < 0.02 * (1 + abs(expected))

    assert_close(np.asarray(values), plane_objective(params, name))
    for label, value in params.items():
        for index in np.ndindex(value.shape):
            if len(index) < 3 or index[1] >= index[2]:
                step = np.zeros(value.shape)
                step[index] = 1e-5
                up, down = (plane_objective(params | {label: value + way * step}, name) for way in (1, -1))
                assert_close(np.asarray(gradients[label])[:, *index], (up - down) / 2e-5)


@pytest.mark.slow
def test_run_learns_the_weights_of_modes_a_hundred_sds_apart():
    def model():
        theta = numpyro.sample("theta", dist.Normal(0, 5))
        numpyro.factor("loss", -(((theta**2 - 25) / 1.0) ** 2) / 2 + jnp.tanh(theta))

    given = {"auto_logits": np.zeros(2), "auto_loc": np.array([[-5.0], [5.0]])}
    result = GVI(model, AutoMixture(model, 2)).run(KEY, 3000, init_params=given, progress_bar=False)
    # The wells mirror each other but for the factor exp(±1).
    assert softmax(result.params["auto_logits"])[1] == pytest.approx(1 / (1 + np.exp(-2)), abs=0.01)


@pytest.mark.slow
def test_it_starts_from_the_distinct_minima_of_a_robust_loss():
    def model(y):
        mu, sigma = numpyro.sample("mu", dist.Normal(0, 50)), numpyro.sample("sigma", dist.LogNormal(0, 0.1))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(mu, sigma), obs=y)

    cluster = stats.norm.ppf(np.linspace(0.05, 0.95, 15))
    y = np.concatenate([cluster - 20, cluster + 20])
    guide = AutoMixture(model, 2)
    inference = GVI(model, guide, loss=gvi.BetaLoss(0.5))
    params = inference.get_params(inference.init(KEY, y))
    np.testing.assert_allclose(np.sort(params["auto_loc"][:, 0]), [-20, 20], atol=0.1)


@pytest.mark.slow
def test_it_shares_a_model_with_another_guide():
    def model():
        bimodal()
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1)), 1), obs=2.0)

    guide = AutoGuideList(model)
    for kind, site in ((AutoMixture, "theta"), (AutoNormal, "mu")):
        guide.append(kind(numpyro.handlers.block(numpyro.handlers.seed(model, 0), expose=[site])))
    posterior = fit(model, guide=guide)
    assert 0 < gap(posterior) < 0.06
    found = posterior.params["mu_auto_loc"], posterior.params["mu_auto_scale"]
    assert found == pytest.approx((1, np.sqrt(0.5)), abs=0.02)


class MeanShift(gvi.Divergence):
    def between(self, pair):
        return jnp.sum((pair.sample_q(8).mean(0) - pair.sample_prior(8).mean(0)) ** 2)


@pytest.mark.parametrize(
    "divergence",
    [
        gvi.JensenShannon(),
        gvi.TotalVariation(),
        gvi.FDivergence(lambda t: (t - 1) ** 2),
        gvi.MMD(),
        gvi.Wasserstein(1),
        gvi.Wasserstein(2, squared=True),
        gvi.IPM(),
        gvi.Fisher(),
        gvi.McAllester(10),
        MeanShift(),
    ],
    ids=lambda divergence: type(divergence).__name__,
)
def test_an_estimate_that_is_blind_to_the_weights_is_refused(two_components, divergence):
    with pytest.raises(GVIError, match=f"{type(divergence).__name__}.*'theta'.*weights of AutoMixture"):
        fit(bimodal, guide=two_components[0], divergence=divergence)


@pytest.mark.parametrize("divergence", [gvi.ChiSquared(), gvi.Renyi(2.0)], ids=repr)
def test_an_order_that_sampling_cannot_check_is_refused(divergence):
    def model():
        bimodal("student")

    with pytest.raises(GVIError, match=f"{type(divergence).__name__}.*'theta'.*can be infinite"):
        fit(model, guide=AutoMixture(model), divergence=divergence)


def test_a_stock_elbo_is_refused(two_components):
    svi = SVI(bimodal, two_components[0], Adam(0.01), Trace_ELBO())
    with pytest.raises(GVIError, match="AutoMixture has no gradient"):
        jax.eval_shape(lambda key: svi.update(svi.init(key)), KEY)


@pytest.mark.parametrize("options", [{"num_components": 0}, {"num_components": 2.0}, {"init_scale": 0.0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(GVIError, match=next(iter(options))):
        AutoMixture(bimodal, **options)


def test_what_is_of_first_order_about_one_mode_is_refused():
    y, guide = np.linspace(-1, 1, 20), AutoMixture(normal_mean)
    with pytest.raises(GVIError, match="AutoMixture's weights"):
        fit(normal_mean, y, guide=guide).influence()
    with pytest.raises(GVIError, match="AutoMixture's weights"):
        fit(normal_mean, y, guide=guide, loss=gvi.LogLoss("calibrated"))
