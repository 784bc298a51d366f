"""A robust loss does no harm to unbalanced, weighted or otherwise ordinary data."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import integrate, optimize, special, stats

from examples.benchmarks.clean_data import FURTHEST, LOSSES, NARROWEST, compare
from numpyro_gvi import GVI, BetaLoss, GammaLoss, GVIError, LogLoss, findings
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.fitting.gaussian_fit import from_its_mode
from numpyro_gvi.path import solve
from numpyro_gvi.problem.binding import bind
from numpyro_gvi.robust.rescue import from_the_plain_fit
from numpyro_gvi.robust.surprise import Surprises, chances, surprises_at
from tests.models import KEY, fit, normal_mean, quiet_fit, regression

slow = pytest.mark.slow
GROUP = np.repeat(np.arange(6), [40, 40, 40, 3, 2, 1])
VALUES = 10.0 * (GROUP + 1) + 0.5 * np.random.default_rng(0).normal(size=len(GROUP))


def means(group, y):
    mu = sample("mu", dist.Normal(0, 100).expand([6]))
    sample("y", dist.Normal(mu[group], sample("sigma", dist.HalfNormal(5))), obs=y)


def contrasts(group, y):
    """The smallest group is the baseline, so no coordinate is its own."""
    mu = sample("baseline", dist.Normal(0, 100)) + jnp.append(sample("b", dist.Normal(0, 100).expand([5])), 0)
    numpyro.deterministic("mu", mu)
    sample("y", dist.Normal(mu[group], sample("sigma", dist.HalfNormal(5))), obs=y)


def hierarchy(group, y):
    centre, tau = sample("centre", dist.Normal(0, 100)), sample("tau", dist.HalfNormal(50))
    mu = sample("mu", dist.Normal(centre, tau).expand([6]))
    sample("y", dist.Normal(mu[group], sample("sigma", dist.HalfNormal(5))), obs=y)


def assert_near_their_rows(posterior, y, counted):
    draws, counts = posterior.sample(KEY, 4000)["mu"], np.bincount(GROUP, counted)
    errors = 0.5 / np.sqrt(counts)
    assert posterior.status == "converged" and not posterior.notes
    np.testing.assert_array_less(np.abs(draws.mean(0) - np.bincount(GROUP, y * counted) / counts), 2 * errors)
    np.testing.assert_allclose(draws.std(0), errors, rtol=0.45)


@pytest.mark.parametrize("model", [means, *(pytest.param(own, marks=slow) for own in (contrasts, hierarchy))])
def test_small_groups_keep_their_say_and_are_listed(model):
    posterior = fit(model, GROUP, VALUES, loss=BetaLoss(0.5))
    assert_near_their_rows(posterior, VALUES, np.ones(len(GROUP)))
    assert posterior.observation_weights()["y"][120:].min() > 0.5
    unchecked = posterior.provenance.get("rows", "").partition("Unchecked rows of y")[2].partition(".")[0]
    assert unchecked.endswith("123, 124, 125") and " 0," not in unchecked


@slow
@pytest.mark.parametrize("family", [partial(dist.StudentT, 4.0), dist.Laplace], ids=["StudentT", "Laplace"])
def test_so_do_groups_of_one_row_under_heavy_tails(family):
    group = np.r_[np.repeat([0, 1], 25), 2, 3, 4, 5]

    def model(width, y):
        mu = sample("mu", dist.Normal(0, width).expand([6]))
        sample("y", family(mu[group], sample("sigma", dist.LogNormal(0, 0.5))), obs=y)

    for seed, width in enumerate(np.array([30.0, 30.0, 1e4, 1e4])):
        random = np.random.default_rng(seed)
        y = random.normal(0, 30, 6)[group] + random.normal(size=len(group))
        draws = fit(model, np.array(width), y, loss=BetaLoss(0.5)).sample(KEY, 4000)["mu"]
        np.testing.assert_allclose(np.median(draws, 0)[2:], y[-4:], atol=0.5)


def test_two_rows_can_outvote_a_third():
    y = VALUES + 500 * (np.arange(126) == 0) + 15 * (np.arange(126) == 120)
    posterior = fit(means, GROUP, y, loss=BetaLoss(0.5))
    assert_near_their_rows(posterior, y, 1.0 * (y == VALUES))
    assert np.flatnonzero(posterior.observation_weights()["y"] < 0.1).tolist() == [0, 120]


@slow
def test_a_weight_of_the_users_leaves_the_loss_as_it_is_and_names_the_lost_rows():
    with pytest.warns(findings.VaguePrior, match="ignores rows? .*125 of 'y', though no other rows"):
        fit(means, GROUP, VALUES, loss=BetaLoss(0.5, weight=2.0))


@slow
def test_small_groups_keep_their_say_among_hundreds():
    group = np.r_[np.repeat(np.arange(300), 12), 300 + np.arange(20)]
    random = np.random.default_rng(0)
    y = random.normal(0, 30, 320)[group] + random.normal(size=len(group))

    def model(group, y):
        mu = sample("mu", dist.Normal(0, 100).expand([320]))
        sample("y", dist.Normal(mu[group], sample("sigma", dist.HalfNormal(5))), obs=y)

    draws = fit(model, group, y, loss=GammaLoss(0.25)).sample(KEY, 500)["mu"]
    np.testing.assert_allclose(draws.mean(0)[300:], y[-20:], atol=0.3)


ERRORS = np.r_[np.full(10, 0.01), np.ones(190)]


def known_errors(errors, y):
    sample("y", dist.Normal(sample("mu", dist.Normal(0, 10)), errors), obs=y)


@pytest.mark.parametrize("loss", [BetaLoss(0.5), pytest.param(GammaLoss(0.5), marks=slow)], ids=str)
def test_each_row_is_weighed_in_its_own_unit(loss):
    y = 1 + ERRORS * np.random.default_rng(0).normal(size=200)
    summary = fit(known_errors, ERRORS, y, loss=loss).summary()

    def density(mu):
        # In its own unit, either loss of a Normal row is this, whatever the row's scale.
        return np.exp(np.sqrt(1.5) / 0.5 * np.sum(np.exp(-0.25 * ((y - mu) / ERRORS) ** 2) - 0.8))

    mass, first, second = (
        integrate.quad(lambda m, k=k: (m - 1) ** k * density(m), 0.98, 1.02)[0] for k in range(3)
    )
    sd = np.sqrt(second / mass - (first / mass) ** 2)
    assert sd > 1 / np.sqrt(np.sum(ERRORS**-2))
    assert summary.loc["mu", "mean"] == pytest.approx(1 + first / mass, abs=0.1 * sd)
    assert summary.loc["mu", "sd"] == pytest.approx(sd, rel=0.05)


@slow
def test_intervals_cover_where_rows_differ_in_scale():
    covered = []
    for seed in range(100):
        y = 1 + ERRORS * np.random.default_rng(seed).normal(size=200)
        row = fit(known_errors, ERRORS, y, loss=BetaLoss(0.5)).summary().loc["mu"]
        covered.append(abs(row["mean"] - 1) < stats.norm.ppf(0.95) * row["sd"])
    assert np.mean(covered) >= 0.85


@slow
def test_minibatches_weigh_rows_as_all_rows_do():
    errors = np.tile(ERRORS, 10)
    y = 1 + errors * np.random.default_rng(0).normal(size=2000)

    def model(errors, y):
        mu = sample("mu", dist.Normal(0, 10))
        with numpyro.plate("rows", 2000, subsample_size=200) as rows:
            sample("y", dist.Normal(mu, errors[rows]), obs=y[rows])

    whole, batched = (fit(own, errors, y, loss=BetaLoss(0.5)).summary() for own in (known_errors, model))
    assert batched.loc["mu", "sd"] == pytest.approx(whole.loc["mu", "sd"], rel=0.1)


def counts(x, exposure, y, law=dist.Poisson):
    b = sample("b", dist.Normal(0, 5).expand([2]))
    sample("y", law(exposure * jnp.exp(b[0] + b[1] * x)), obs=y)


def exposed():
    random = np.random.default_rng(0)
    x, exposure = random.normal(size=100), random.uniform(1, 5, 100) * ~np.isin(np.arange(100), [3, 4, 50])
    return x, exposure, random.poisson(exposure * np.exp(1 + 0.5 * x))


@pytest.mark.parametrize("loss", [LogLoss(), pytest.param(BetaLoss(0.5), marks=slow)], ids=str)
def test_rows_with_no_exposure_change_nothing(loss):
    data = exposed()
    whole, part = fit(counts, *data, loss=loss), fit(counts, *(own[data[1] > 0] for own in data), loss=loss)
    assert not whole.notes
    np.testing.assert_allclose(whole.summary()[["mean", "sd"]], part.summary()[["mean", "sd"]], rtol=0.02)


@slow
def test_a_failure_at_the_first_step_names_its_rows_and_not_the_step_size():
    with pytest.warns(findings.NotFinite, match="step 1, .* rows 3, 4, 50 of 'y'") as caught:
        fit(counts, *exposed(), law=lambda mean: dist.NegativeBinomial2(mean, 5.0))
    assert "step size" not in str(caught[0].message)


@slow
def test_a_failure_at_the_first_step_names_the_support_or_the_prior():
    def support(y):
        sample("y", dist.Uniform(0, sample("most", dist.Uniform(1, 2))), obs=y)

    def prior(y):
        sample("y", dist.Normal(sample("mu", dist.Normal(0, jnp.sqrt(-y.sum()))), 1), obs=y)

    for model, cause in (
        (support, "row 2 of 'y', whose support depends on 'most'"),
        (prior, "prior of 'mu'"),
    ):
        with pytest.warns(findings.NotFinite, match=f"step 1, .*{cause}") as caught:
            fit(model, np.array([0.5, 0.7, 3.0]))
        assert "step size" not in str(caught[0].message)


def test_frequency_weights_count_as_the_rows_written_out():
    y, times = np.r_[-2.0, -1, 0, 1, 2, 20 + 5 * np.arange(7)], np.r_[50, 220, 360, 220, 50, np.ones(7)]

    def model(y, times):
        mu, sigma = sample("mu", dist.Normal(0, 10)), sample("sigma", dist.HalfNormal(10))
        with numpyro.handlers.scale(scale=times):
            sample("y", dist.Normal(mu, sigma), obs=y)

    def beta_loss(sigma):
        rows = np.repeat(y, times.astype(int))
        return np.sum((2 * np.pi * sigma**2) ** -0.25 / 1.5**1.5 - 2 * stats.norm.pdf(rows, 0, sigma) ** 0.5)

    posterior = fit(model, y, times, loss=BetaLoss(0.5))
    assert posterior.status == "converged" and not posterior.notes
    wanted = optimize.minimize_scalar(beta_loss, bounds=(0.7, 3)).x
    assert posterior.summary().loc["sigma", "mean"] == pytest.approx(wanted, abs=0.01)
    assert posterior.summary().loc["mu", "sd"] == pytest.approx(1.22 / np.sqrt(900), rel=0.1)


@slow
def test_a_mixture_keeps_its_three_clusters():
    random = np.random.default_rng(0)
    y = random.choice([-50, 0, 50], 300, p=[0.6, 0.3, 0.1]) + random.normal(size=300)

    def model(y):
        shares, loc = (
            sample("shares", dist.Dirichlet(jnp.ones(3))),
            sample("loc", dist.Normal(0, 50).expand([3])),
        )
        law = dist.Normal(loc, sample("scale", dist.HalfNormal(10).expand([3])))
        sample("y", dist.MixtureSameFamily(dist.Categorical(shares), law), obs=y)

    posterior = fit(model, y, loss=BetaLoss(0.3))
    draws = posterior.sample(KEY, 500)
    assert posterior.status == "converged"
    np.testing.assert_allclose(np.sort(draws["loc"].mean(0)), [-50, 0, 50], atol=0.6)
    np.testing.assert_allclose(draws["scale"].mean(0), 1, atol=0.3)


@slow
def test_a_fit_whose_start_failed_goes_on_from_the_plain_one():
    y = 50 + np.random.default_rng(0).normal(size=(40,))
    x, far = np.ones((40, 1)), {"auto_loc": np.zeros(2), "auto_scale_tril": 1e-3 * np.eye(2)}
    good = fit(regression, x, y, loss=GammaLoss(0.5))
    failed = good._source.result.adding(findings.MostRowsDiscounted())
    asked = failed.problem.changed(init_state=None, start=None)
    rescued = from_the_plain_fit(failed, asked, solve)
    assert rescued.verdict.status == "converged"
    np.testing.assert_allclose(rescued.own.setting.params["auto_loc"], good.params["auto_loc"], atol=0.02)
    # A start that the user chose is theirs to change.
    assert from_the_plain_fit(failed, asked.changed(init_params=far), solve) is failed


def lagged(y):
    sample("y", dist.Normal(sample("a", dist.Normal()) * y[:-3], 1), obs=y[3:])


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (normal_mean, [np.zeros(0)], "no rows: the model's argument 1 is empty"),
        (regression, [np.zeros((0, 2)), []], "no rows"),
        (means, [np.zeros(0, int), np.zeros(0)], "no rows"),
        (lagged, [np.ones(3)], "Site 'y' has no rows. The data are empty, or too short"),
    ],
)
@pytest.mark.parametrize("loss", [LogLoss(), BetaLoss(0.5)], ids=str)
def test_too_few_rows_are_refused(model, data, message, loss):
    with pytest.raises(GVIError, match=message):
        quiet_fit(model, *data, loss=loss)


@slow
@pytest.mark.parametrize("family", ["Normal, known errors", "Binomial"])
def test_a_slice_of_the_study(family):
    losses = {name: LOSSES[name] for name in ("β = 0.25", "β = 0.5")}
    records = [record for index in range(4) for record in compare(family, index, losses)]
    harmed = [own for own in records if own["shift"] > FURTHEST or own["width"] < NARROWEST or own["notes"]]
    # At the study's rate, one of eight is chance, and two are not.
    assert len(harmed) <= 1, harmed


@slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("errors", [0, 1])
def test_small_groups_keep_their_rows_under_a_skewed_likelihood(seed, errors):
    """A Gumbel's density overflows on one side, so no draw from a wide prior shows where its rows are."""

    def model(width, y):
        mu = sample("mu", dist.Normal(0, width).expand([6]))
        sample("y", dist.Gumbel(mu[GROUP], sample("sigma", dist.LogNormal())), obs=y)

    random = np.random.default_rng(seed)
    truth, width = 50 * random.normal(size=6), np.float32([60, 200, 2000][seed % 3])
    y = random.gumbel(truth[GROUP])
    likeliest = np.log(np.bincount(GROUP)) - [special.logsumexp(-y[k == GROUP]) for k in range(6)]
    y[[0, 1, 50]] += errors * np.array([30, -25, 40])
    draws = fit(model, width, y, loss=GammaLoss("auto" if seed % 2 else 0.5)).sample(KEY, 1000)["mu"]
    assert np.all(draws.std(0) < 3) and np.all(np.abs(draws.mean(0) - likeliest) < 2 * draws.std(0))


@slow
@pytest.mark.parametrize("loss", [BetaLoss("auto"), GammaLoss("auto")])
def test_a_small_sample_keeps_its_tails(loss):
    """Among 20 rows with five coefficients, some 15 often lie very near a plane."""

    def model(x, y):
        b = sample("b", dist.Normal(0, 10).expand([5]))
        sample("y", dist.Normal(x @ b, sample("sigma", dist.LogNormal())), obs=y)

    for seed in range(20):
        random = np.random.default_rng(seed)
        x = np.c_[np.ones(22), random.normal(size=(22, 4))]
        y = x.sum(1) + random.normal(size=22) + 12 * (np.arange(22) < 2)
        by_least_squares = np.sqrt(np.linalg.lstsq(x[2:], y[2:])[1][0] / 15)
        sigma = np.median(quiet_fit(model, x, y, loss=loss).sample(KEY, 1000)["sigma"])
        assert sigma == pytest.approx(by_least_squares, rel=0.3), seed


@pytest.mark.parametrize("seed", range(3))
def test_a_small_samples_surprises_have_students_tails(seed):
    def model(x, y):
        b = sample("b", dist.ImproperUniform(dist.constraints.real, (), (5,)))
        sample("y", dist.Normal(x @ b, jnp.exp(sample("log_sigma", dist.Normal(0, 100)))), obs=y)

    random = np.random.default_rng(seed)
    x, y, is_in = random.normal(size=(20, 5)), random.normal(size=20), np.arange(20) > 0
    b, (squares,) = np.linalg.lstsq(x[1:], y[1:])[:2]
    widening = 1 + x[0] @ np.linalg.solve(x[1:].T @ x[1:], x[0])
    y[0] = x[0] @ b + 3.5 * np.sqrt(widening * squares / 14)
    problem = bind(GVI(model, loss=BetaLoss(0.5))._request(KEY), (x, y), {})
    energy = Energy.of(problem.stepper.program.model, problem.objective, problem.data, {})
    sound = from_its_mode(energy.log_loss({"y": 1.0 * is_in}), np.zeros(6), np.eye(6) / 4)
    exact = 7 * np.log1p(3.5**2 / 14) + np.log(widening) / 2
    assert Surprises(energy, ["y"], sound).predictive["y"][0] == pytest.approx(exact, abs=0.5)


@pytest.mark.parametrize(
    "family", [dist.Cauchy, *(pytest.param(partial(dist.StudentT, df), marks=slow) for df in (0.5, 2.0))]
)
def test_a_heavy_tail_has_no_more_outliers_than_chance_allows(family):
    def model(y):
        sample("y", family(sample("mu", dist.Normal(0, 10)), sample("sigma", dist.LogNormal())), obs=y)

    y = np.asarray(family(0.0, 1.0).sample(KEY, (20_000,)))
    problem = bind(GVI(model, loss=BetaLoss(0.5))._request(KEY), (y,), {})
    energy = Energy.of(problem.stepper.program.model, problem.objective, problem.data, {})
    found = chances(energy, "y", surprises_at(energy, ["y"], np.zeros((1, 2)))["y"][0])
    # With an exponential tail's chances, a Cauchy has 14 times too many at this level.
    assert 0.2 < np.mean(found < 1e-3) / 1e-3 < 3


@slow
@pytest.mark.parametrize(("index", "loss"), [(4, "β = 0.5"), (7, "β = 0.25")])
def test_a_small_group_of_vectors_has_no_rival_at_its_prior(index, loss):
    (record,) = compare("MultivariateNormal", index, {loss: LOSSES[loss]})
    assert not record["notes"] and record["shift"] < FURTHEST and record["width"] > NARROWEST
