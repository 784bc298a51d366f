"""`AutoMixture` against quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.optim import Adam
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import numpyro_gvi as gvi
from numpyro_gvi import GVI, AutoMixture, GeneralizedELBO, GVIError
from tests.models import KEY, fit

GRID = np.linspace(-7, 7, 2801)
LOSS = (GRID**2 - 2) ** 2
PRIORS = {"normal": stats.norm(0.3, 1.5), "student": stats.t(3, 0.3, 1.5)}


def bimodal(prior="normal"):
    law = dist.Normal(0.3, 1.5) if prior == "normal" else dist.StudentT(3.0, 0.3, 1.5)
    numpyro.factor("loss", -((numpyro.sample("theta", law) ** 2 - 2) ** 2))


def objective(log_q, log_prior, loss, order):
    """On a grid, from the logs of its masses. ``order`` is Rényi's, and 2 stands for χ²."""
    q, log_integral = np.exp(log_q), logsumexp(order * log_q + (1 - order) * log_prior)
    if order == 1:
        return q @ (loss + log_q - log_prior)
    return q @ loss + (np.expm1(log_integral) if order == 2 else log_integral / (order - 1))


def bimodal_objective(logits, loc, scale, order, prior="normal"):
    log_q = logsumexp(
        stats.norm.logpdf(GRID[:, None], np.ravel(loc), np.ravel(scale)) + np.asarray(logits), 1
    )
    log_prior = PRIORS[prior].logpdf(GRID) + np.log(GRID[1] - GRID[0])
    return objective(log_q - logsumexp(log_q), log_prior, LOSS, order)


def fitted_objective(posterior, order, prior="normal"):
    params = (posterior.params[f"auto_{name}"] for name in ("logits", "loc", "scale_tril"))
    return bimodal_objective(*params, order, prior)


def gap(posterior):
    optimum = -np.log(np.trapezoid(PRIORS["normal"].pdf(GRID) * np.exp(-LOSS), GRID))
    return fitted_objective(posterior, 1) - optimum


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
    one, four = (fit(bimodal, guide=AutoMixture(bimodal, count)) for count in (1, 4))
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
    ("divergence", "order", "prior"),
    [(gvi.ChiSquared(), 2, "normal"), (gvi.Renyi(0.5), 0.5, "normal"), (gvi.Renyi(0.5), 0.5, "student")],
    ids=str,
)
def test_other_divergences_reach_the_best_mixture(divergence, order, prior):
    def model():
        bimodal(prior)

    posterior = fit(model, guide=AutoMixture(model, 2), divergence=divergence)
    best = minimize(
        lambda p: bimodal_objective(p[:2], p[2:4], np.exp(p[4:]), order, prior), [0, 0, 1, -1, -1, -1]
    )
    assert posterior.status == "converged"
    assert fitted_objective(posterior, order, prior) == pytest.approx(best.fun, abs=0.01)


PRIOR_COVARIANCE = np.array([[4.0, 1.0], [1.0, 2.0]])


def plane():
    point = numpyro.sample("point", dist.MultivariateNormal(np.zeros(2), PRIOR_COVARIANCE))
    numpyro.factor("loss", -(point[0] + jnp.sin(point[1]) * point[0]))


def plane_objective(params, order):
    axis = np.linspace(-7, 7, 141)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    pairs = zip(params["auto_loc"], np.tril(params["auto_scale_tril"]), strict=True)
    each = np.array([stats.multivariate_normal(loc, root @ root.T).logpdf(points) for loc, root in pairs])
    log_q = logsumexp(each + params["auto_logits"][:, None], 0)
    log_prior = stats.multivariate_normal(cov=PRIOR_COVARIANCE).logpdf(points) + np.log(0.01)
    return objective(log_q - logsumexp(log_q), log_prior, points[:, 0] * (1 + np.sin(points[:, 1])), order)


@pytest.mark.parametrize(
    ("divergence", "order"),
    [(gvi.KL(), 1), (gvi.ChiSquared(), 2), pytest.param(gvi.Renyi(0.5), 0.5, marks=pytest.mark.slow)],
    ids=str,
)
def test_values_and_gradients_match_quadrature(divergence, order, precision):
    # The first two components overlap, and the third is many sds from both.
    params = {
        "auto_logits": np.array([0.3, -0.4, 0.0]),
        "auto_loc": np.array([[-1.5, 0.0], [-1.0, 0.5], [3.0, 1.0]]),
        "auto_scale_tril": np.array(
            [[[0.5, 0], [0.3, 0.4]], [[0.4, 0], [-0.2, 0.6]], [[0.2, 0], [0.1, 0.3]]]
        ),
    }
    guide, elbo = AutoMixture(plane, 3), GeneralizedELBO(divergence=divergence)
    numpyro.handlers.seed(guide, 0)()
    estimate = jax.value_and_grad(lambda params, key: elbo.loss(key, params, plane, guide))
    values, gradients = jax.jit(jax.vmap(estimate, (None, 0)))(params, jax.random.split(KEY, 4000))

    def assert_close(estimates, expected):
        error = np.std(estimates) / np.sqrt(len(estimates))
        assert abs(np.mean(estimates) - expected) < 5 * error + 1e-4 * (1 + abs(expected))
        assert error < 0.02 * (1 + abs(expected))

    assert_close(np.asarray(values), plane_objective(params, order))
    for name, value in params.items():
        for index in np.ndindex(value.shape):
            if len(index) < 3 or index[1] >= index[2]:
                step = np.zeros(value.shape)
                step[index] = 1e-5
                up, down = (plane_objective(params | {name: value + way * step}, order) for way in (1, -1))
                assert_close(np.asarray(gradients[name])[:, *index], (up - down) / 2e-5)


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


@pytest.mark.parametrize(
    "divergence",
    [gvi.JensenShannon(), gvi.MMD(), gvi.Wasserstein(1), gvi.Fisher(), gvi.McAllester(10)],
    ids=repr,
)
def test_an_estimate_that_is_blind_to_the_weights_is_refused(two_components, divergence):
    with pytest.raises(GVIError, match=f"{type(divergence).__name__}.*'theta'.*weights of AutoMixture"):
        fit(bimodal, guide=two_components[0], divergence=divergence)


def test_a_stock_elbo_is_refused(two_components):
    svi = SVI(bimodal, two_components[0], Adam(0.01), Trace_ELBO())
    with pytest.raises(GVIError, match="AutoMixture has no gradient"):
        jax.eval_shape(lambda key: svi.update(svi.init(key)), KEY)


@pytest.mark.parametrize("options", [{"num_components": 0}, {"num_components": 2.0}, {"init_scale": 0.0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(GVIError, match=next(iter(options))):
        AutoMixture(bimodal, **options)
