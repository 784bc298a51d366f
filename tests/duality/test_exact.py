"""`exact` against quadrature and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax
from scipy.stats import norm

import numpyro_gvi as gvi
from numpyro_gvi import GVI, BetaLoss, GVIError, GVIWarning
from numpyro_gvi.exact.target import TrialDraws
from tests import models

X = np.linspace(1, 3, 12)
Y = np.array([1.3, 1.0, 1.9, 1.4, 2.3, 1.6, 2.4, 2.0, 2.9, 2.6, 9.0, 3.1])
BETA = 0.5


def exact(model, *args, loss=None, divergence=None, key=models.KEY, **options):
    options = {"num_chains": 8, "num_samples": 500, "progress_bar": False} | options
    return GVI(model, loss=loss, divergence=divergence).exact(key, *args, **options)


def line(design, y):
    b = numpyro.sample("b", dist.Normal(0, 2).expand([design.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(design @ b, 0.5), obs=y)


def design_of(size):
    return np.column_stack([X, np.ones(len(X))])[:, :size]


def on_a_grid(size, weight, chi_squared, plain_share=0.0):
    """The points of a grid, and the optimum's mass at each, for `line` under the β-loss."""
    axis = np.linspace(-10, 10, 501)
    points = np.stack(np.meshgrid(*[axis] * size), -1).reshape(-1, size)
    prior = softmax(norm.logpdf(points, 0, 2).sum(1))
    # The likelihood's scale is fixed, so its power integral is a constant.
    log_density = norm.logpdf(Y, points @ design_of(size).T, 0.5)
    bounded = weight * np.exp(BETA * log_density) / BETA
    loss = -np.sum((1 - plain_share) * bounded + plain_share * log_density, 1)
    if not chi_squared:
        return points, softmax(np.log(prior) - loss)
    level = brentq(lambda c: prior @ np.maximum(c - loss, 0) / 2 - 1, loss.min(), 1e4)
    return points, prior * np.maximum(level - loss, 0) / 2


def assert_mean(by_chain, expected):
    """Within five standard errors, taken from the spread of the eight independent chains."""
    means = np.mean(by_chain, 1)
    floor = np.std(by_chain, (0, 1)) / np.sqrt(np.prod(by_chain.shape[:2]))
    error = np.maximum(means.std(0, ddof=1) / np.sqrt(len(means)), floor)
    assert np.all(np.abs(means.mean(0) - expected) < 5 * error)
    assert np.all(error < 4 * floor)


def check_against_quadrature(size, divergence, loss_weight, **options):
    result = exact(
        line, design_of(size), Y, loss=BetaLoss(BETA, loss_weight), divergence=divergence, **options
    )
    # An automatic weight gives some log-loss to the rows that few others can check.
    share = np.asarray(result._fitted.objective.rules.trusted.get("y", 0.0))
    points, masses = on_a_grid(size, result.loss_weights["y"], isinstance(divergence, gvi.ChiSquared), share)
    draws, mean = result._chains.points.astype(float), masses @ points
    assert result.status == "converged" and result.atom is None
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, masses @ (points - mean) ** 2)
    assert_mean(np.prod(draws - mean, -1), masses @ np.prod(points - mean, -1))
    return result


@pytest.mark.slow
@pytest.mark.parametrize("divergence", [gvi.KL(), gvi.ChiSquared()], ids=repr)
def test_the_beta_loss_matches_quadrature_in_two_dimensions(divergence):
    check_against_quadrature(2, divergence, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("divergence", [gvi.KL(), gvi.ChiSquared()], ids=repr)
def test_the_beta_loss_matches_quadrature_in_one_dimension(divergence, precision):
    result = check_against_quadrature(1, divergence, "auto" if precision == "float32" else 1.0)
    power_integral = (2 * np.pi * 0.25) ** (-BETA / 2) / np.sqrt(1 + BETA)
    assert result.loss_weights["y"] == pytest.approx(
        1 / power_integral if precision == "float32" else 1, 1e-4
    )
    assert result.sample(models.KEY, 5)["b"].dtype == precision


@pytest.mark.slow
def test_the_result_has_real_chains_and_repeats_with_its_key():
    result, again, other = (
        exact(line, design_of(2), Y, loss=BetaLoss(BETA, 1.0), key=jax.random.key(seed)) for seed in (0, 0, 1)
    )
    data = result.to_inference_data(models.KEY, coords={"term": ["slope", "level"]}, dims={"b": ["term"]})
    draws = np.asarray(data["posterior"]["b"])
    assert draws.shape == (8, 500, 2) and list(data["posterior"]["term"]) == ["slope", "level"]
    assert data["sample_stats"]["diverging"].shape == (8, 500)
    expected = norm.logpdf(Y, draws @ design_of(2).T, 0.5)
    np.testing.assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(result.summary()["mean"], draws.mean((0, 1)), atol=1e-5)
    assert len(np.unique(draws[:, -1, 0])) == 8 and result.value is None
    assert result.summary().equals(again.summary()) and not result.summary().equals(other.summary())
    assert np.isin(result.sample(models.KEY, 20)["b"], draws).all()
    assert "NUTS, 8 chains" in repr(result) and "r_hat" in result._repr_html_()
    with pytest.raises(GVIError, match="hold 4,000 draws"):
        result.sample(models.KEY, 4001)


def test_too_few_draws_are_reported():
    with pytest.warns(GVIWarning, match="R-hat|effective sample size"):
        result = exact(
            line, design_of(2), Y, loss=BetaLoss(BETA, 1.0), num_chains=2, num_samples=12, num_warmup=20
        )
    assert result.status == "unreliable"


def quadratic(root, centre):
    theta = numpyro.sample("theta", dist.Normal(0, 1).expand([len(centre)]).to_event(1))
    numpyro.factor("loss", -jnp.sum(((theta - centre) @ root) ** 2) / 2)


INDEX = np.arange(10)
HESSIAN = 20 * 0.3 ** np.abs(INDEX[:, None] - INDEX)
QUADRATIC = np.linalg.cholesky(HESSIAN), np.cos(INDEX)


def assert_value(result, expected, most):
    assert abs(result.value - expected) < 5 * result.value_se < most


@pytest.mark.slow
# The values of the quadratic loss come from one-dimensional integrals of its Laplace transform.
def test_renyi_reports_its_atom_apart():
    result = exact(quadratic, *QUADRATIC, divergence=5 * gvi.Renyi(0.5), num_samples=250)
    assert abs(result.atom.mass - 0.947630466) < 5 * result.atom.se < 0.005
    np.testing.assert_allclose(result.atom.location["theta"], QUADRATIC[1], atol=1e-3)
    assert_value(result, 21.2073893, 0.2)
    assert result.summary()["sd"].min() > 0.5 and "describe only the rest" in result.notes[0]
    data = result.to_inference_data(models.KEY)
    assert data["atom"]["theta"].shape == (10,) and data.attrs["atom_mass"] == result.atom.mass


def test_chi_squared_has_its_value_and_its_mean_loss_in_ten_dimensions():
    result = exact(quadratic, *QUADRATIC, divergence=5 * gvi.ChiSquared(), num_samples=250)
    assert_value(result, 90.1845254, 3.0)
    assert_mean(result._chains.statistics["loss"], 71.5860378)


@pytest.mark.parametrize("method", ["smc", pytest.param("nuts", marks=pytest.mark.slow)])
def test_a_weighted_kl_gives_the_tempered_posterior(method):
    result = exact(quadratic, *QUADRATIC, divergence=5 * gvi.KL(), method=method, num_samples=250)
    precision = HESSIAN / 5 + np.eye(10)
    mean = np.linalg.solve(precision, HESSIAN @ QUADRATIC[1] / 5)
    assert_mean(result._chains.points, mean)
    assert_mean((result._chains.points - mean) ** 2, np.linalg.inv(precision).diagonal())
    if method == "smc":
        assert_value(result, 2.5 * (np.linalg.slogdet(precision)[1] + mean @ QUADRATIC[1]), 1.0)


def two_wells():
    theta = numpyro.sample("theta", dist.Gamma(4.0, 1.0))
    numpyro.factor("loss", -(((theta - 2) * (theta - 7)) ** 2) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "divergence",
    [
        gvi.KL(),
        gvi.PowerDivergence(3),
        gvi.Renyi(0.5),
        gvi.ReverseKL(),
        gvi.Hellinger(),
        gvi.JensenShannon(),
        gvi.TotalVariation(),
        gvi.McAllester(20),
        gvi.FDivergence(lambda t: (t - 1) ** 2),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.OutsideTheorem")
def test_smc_weighs_separate_modes_of_a_positive_site(divergence):
    grid = np.linspace(0.0005, 30, 60_000)
    prior, loss = softmax(3 * np.log(grid) - grid), ((grid - 2) * (grid - 7)) ** 2 / 2
    game = gvi.finite_game(loss, prior, 2 * divergence)
    result = exact(two_wells, divergence=2 * divergence, method="smc", num_samples=10_000)
    assert_value(result, game.primal, 0.1)
    # Total variation keeps the prior where the loss is below its weight, and moves the rest to the minimum.
    is_bounded = isinstance(divergence, gvi.TotalVariation)
    masses = prior * (loss < 2) if is_bounded else game.q
    assert_mean(np.exp(result._chains.points[..., 0]) > 4.5, masses[grid > 4.5].sum() / masses.sum())
    if is_bounded:
        assert abs(result.atom.mass - (1 - masses.sum())) < 5 * result.atom.se
    assert bool(result.assumptions) == isinstance(divergence, gvi.McAllester)


@pytest.mark.slow
def test_both_samplers_find_the_narrow_well_of_raw_data():
    by_nuts, by_smc = (
        exact(models.regression, *models.PHONES, loss=BetaLoss(0.25), method=method, num_chains=4)
        for method in ("nuts", "smc")
    )
    tables = by_nuts.summary(), by_smc.summary()
    assert np.all(
        abs(tables[0]["mean"] - tables[1]["mean"]) < 5 * np.hypot(*(table["mcse"] for table in tables))
    )
    assert tables[0].loc["b[1]", "5%"] < 1.1 < tables[0].loc["b[1]", "95%"] < 1.5


@pytest.mark.slow
def test_divergent_transitions_are_reported_at_a_wall_and_a_funnel_has_none():
    def walled():
        numpyro.factor("wall", -1e6 * jax.nn.relu(numpyro.sample("theta", dist.Normal()) - 1) ** 2)

    funnel = exact(models.eight_schools, num_chains=4)
    assert not funnel.to_inference_data(models.KEY)["sample_stats"]["diverging"].any()
    with pytest.warns(GVIWarning, match="transitions diverged"):
        result = exact(walled, num_chains=4)
    assert result.to_inference_data(models.KEY)["sample_stats"]["diverging"].any()


def flat_prior():
    theta = numpyro.sample("theta", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(theta, 1), obs=3.0)


def bottomless():
    numpyro.factor("loss", numpyro.sample("theta", dist.Normal(0, 1)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.OutsideTheorem")
def test_an_improper_prior_is_named():
    with pytest.raises(GVIError, match=r"improper at \['theta'\]"):
        exact(flat_prior, divergence=gvi.ChiSquared())
    result = exact(flat_prior)
    assert "improper" in result.assumptions[0]
    assert_mean(result._chains.points, 3.0)


@pytest.mark.slow
def test_a_loss_with_no_lower_bound_is_named():
    with pytest.raises(GVIError, match="no lower bound, and under Renyi"):
        exact(bottomless, divergence=gvi.Renyi(0.5))
    with pytest.warns(GVIWarning, match="no lower bound"):
        result = exact(bottomless, method="smc")
    assert result.assumptions == ["the loss has no lower bound"]
    grid = np.linspace(-10, 10, 2001)
    assert_value(result, -logsumexp(grid, b=softmax(-(grid**2) / 2)), 0.1)


@pytest.mark.slow
def test_a_simulated_loss_is_refused():
    with pytest.raises(GVIError, match="is simulated"):
        exact(models.normal_mean, models.Y, loss=gvi.MMDLoss(gvi.IMQ()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"divergence": gvi.Renyi(2.0)}, "convex in q"),
        ({"divergence": gvi.Wasserstein(1)}, "no known density"),
        ({"divergence": gvi.KL() + gvi.ReverseKL()}, "no known density"),
        ({"divergence": gvi.ChiSquared(), "method": "nuts"}, "NUTS cannot find"),
        ({"loss": Trace_ELBO()}, "Trace_ELBO"),
        ({"method": "gibbs"}, "method must be"),
        ({"num_chains": 1}, "at least 2 chains"),
        ({"num_warmup": 0}, "num_warmup"),
        ({"key": 0}, "PRNG key"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    with pytest.raises(GVIError, match=message):
        exact(models.normal_mean, models.Y, **options)


def far_apart(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1000).expand([40])), 1), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_mass_of_a_well_that_the_particles_enter_late(seed):
    y, weight, grid = np.random.default_rng(0).normal(size=(10, 40)), 2.0, np.linspace(-12, 12, 4001)
    # The objective is a sum over the coordinates. Each has a well in a loss that is otherwise level.
    level = weight * y.size * (1 / BETA + ((2 * np.pi) ** (-BETA / 2) / np.sqrt(1 + BETA) - 1) / (1 + BETA))
    depths = weight * (norm.pdf(y[..., None], grid) ** BETA).sum(0) / BETA
    least = level - np.log1p(np.expm1(depths) @ norm.pdf(grid, 0, 1000) * (grid[1] - grid[0])).sum()
    options = {"method": "smc", "num_chains": 2, "key": jax.random.key(seed)}
    result = exact(far_apart, y, loss=BetaLoss(BETA, weight=weight), **options)
    assert result.notes == []
    assert result.value == pytest.approx(least, abs=1)


def test_less_mass_than_the_fit_covers_is_reported(monkeypatch):
    bound = TrialDraws.least_log_total
    monkeypatch.setattr(TrialDraws, "least_log_total", lambda own, cold: bound(own, cold) + 5 * (cold == 1))
    with pytest.warns(gvi.findings.MissedMass):
        exact(line, design_of(1), Y, method="smc", num_chains=2)
