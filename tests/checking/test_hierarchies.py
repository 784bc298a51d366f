"""`fit` and `refine` on the eight schools, against quadrature over the scale."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from scipy import stats

from numpyro_gvi import GVI, GVIError, Posterior, Renyi
from numpyro_gvi.result.checked import Chains
from tests.models import KEY, SCHOOL_EFFECTS, SCHOOL_ERRORS, eight_schools

LEVELS = [0.05, 0.5, 0.95]


def exact_quantiles():
    tau = np.exp(np.linspace(-9, 5, 4000))
    laws = [stats.multivariate_normal(cov=25 + np.diag(SCHOOL_ERRORS**2 + each**2)) for each in tau]
    mass = tau * stats.halfcauchy(scale=5).pdf(tau) * [law.pdf(SCHOOL_EFFECTS) for law in laws]
    return np.interp(LEVELS, np.cumsum(mass) / mass.sum(), tau)


def exact_loo():
    def log_evidence(rows):
        tau = np.exp(np.linspace(-9, 5, 300))
        laws = [stats.multivariate_normal(cov=25 + np.diag(SCHOOL_ERRORS[rows] ** 2 + t**2)) for t in tau]
        return np.log(
            tau * stats.halfcauchy(scale=5).pdf(tau) @ [law.pdf(SCHOOL_EFFECTS[rows]) for law in laws]
        )

    return sum(log_evidence(np.arange(8)) - log_evidence(np.arange(8) != row) for row in range(8))


def assert_right(draws, share):
    found, wanted = np.quantile(draws, LEVELS), exact_quantiles()
    np.testing.assert_allclose(found, wanted, atol=share * (wanted[2] - wanted[0]))


@pytest.fixture(scope="module")
def centred():
    gvi = GVI(eight_schools)
    return gvi, gvi.fit(KEY, progress_bar=False)


@pytest.fixture(scope="module")
def refined(centred):
    return centred[1].refine(KEY, progress_bar=False)


def test_the_centred_form_is_right_and_has_no_note(centred):
    posterior = centred[1]
    assert_right(posterior.sample(KEY, 20_000)["tau"], 0.1)
    assert posterior.notes == [] and "from the exact optimum" in str(posterior)
    assert posterior.check(KEY).status == "passed"


def test_without_refining_the_nested_guide_is_right_too():
    posterior = GVI(eight_schools).fit(KEY, True, progress_bar=False, refine=False)
    assert_right(posterior.sample(KEY, 20_000)["tau"], 0.1)
    assert (
        posterior.notes == []
        and "is nested" in posterior.provenance["draws"]
        and "passed its check" in str(posterior)
    )


@pytest.mark.slow
def test_so_is_the_other():
    posterior = GVI(eight_schools).fit(KEY, False, progress_bar=False)
    assert_right(posterior.sample(KEY, 20_000)["tau"], 0.1)
    assert posterior.notes == []


def test_the_parameters_keep_their_names_and_serve_predictive(centred):
    gvi, posterior = centred
    assert posterior.params["auto_scale_tril"].shape == (10, 10)
    np.testing.assert_allclose(
        posterior.params["auto_loc"][0], posterior.summary().loc["mu", "mean"], atol=0.5
    )
    assert_right(Predictive(gvi.guide, params=posterior.params, num_samples=20_000)(KEY)["tau"], 0.1)
    found = gvi.guide.quantiles(posterior.params, LEVELS)
    np.testing.assert_allclose(found["tau"], exact_quantiles(), atol=1.2)
    assert found["theta"].shape == (3, 8) and gvi.guide.median(posterior.params)["tau"] == found["tau"][1]
    # The state is the Gaussian's, and the same guide takes its parameters too.
    gaussian = gvi.get_params(posterior.state)
    assert gvi.guide.median(gaussian)["tau"] == pytest.approx(np.exp(gaussian["auto_loc"][1]))


def test_refined_draws_are_right(refined):
    assert (
        refined.status == "converged" and refined.notes == [] and "32 chains" in refined.provenance["draws"]
    )
    assert_right(refined.sample(KEY, 20_000)["tau"], 0.08)
    table = refined.summary()
    assert table["r_hat"].max() < 1.04 and table["ess"].min() > 500


@pytest.mark.parametrize("length", [10, 19, 25, 100])
def test_fewer_draws_come_from_the_whole_chain(length):
    steps = np.tile(np.arange(length), (2, 1))
    chains = Chains("", steps[..., None], {"diverging": steps == length - 3}, []).thinned(20)
    kept = chains.points[0, :, 0]
    gaps = np.diff(kept, append=length)
    assert len(kept) == 10 and kept[0] == 0 and np.ptp(gaps) <= 1
    # A divergence goes to the last draw that was kept before it.
    assert kept[chains.statistics["diverging"][0]].tolist() == [kept[kept <= length - 3].max()]


def test_a_refined_posterior_does_what_any_does(refined, centred):
    assert refined.predict(KEY, num_samples=5)["y"].shape == (5, 8)
    np.testing.assert_array_equal(refined.observation_weights()["y"], 1)
    data = refined.to_inference_data(KEY, 320)
    assert data["posterior"]["theta"].shape == (32, 10, 8) == data["log_likelihood"]["y"].shape
    assert data["sample_stats"]["diverging"].shape == (32, 10)
    loo = refined.loo(KEY)
    assert float(loo.elpd if hasattr(loo, "elpd") else loo.iloc[0]) == pytest.approx(exact_loo(), abs=0.3)
    assert_right(Predictive(centred[0].guide, params=refined.params, num_samples=9000)(KEY)["tau"], 0.08)
    assert refined.adversary(KEY).sentences[0].startswith("No prior") and {"prior", "adversary"} <= set(data)


def test_both_survive_a_file(centred, refined, tmp_path):
    for posterior in (centred[1], refined):
        posterior.save(tmp_path / "fit")
        loaded = Posterior.load(tmp_path / "fit", eight_schools)
        jax.tree.map(np.testing.assert_array_equal, loaded.params, posterior.params)
        np.testing.assert_allclose(loaded.sample(KEY, 5)["tau"], posterior.sample(KEY, 5)["tau"], rtol=1e-5)
        assert str(loaded) == str(posterior) and loaded.predict(KEY, num_samples=2)["y"].shape == (2, 8)


@pytest.mark.slow
def test_the_reports_take_the_nested_guide(centred):
    posterior = centred[1]
    assert posterior.adversary(KEY).gap.value < 0.15 and posterior.influence().effects.shape == (8, 10)
    assert posterior.to_inference_data(KEY, 10)["check"].attrs["check_status"] == "passed"


@pytest.mark.slow
def test_exact_samples_the_funnel_in_the_guides_coordinates():
    exact = GVI(eight_schools).exact(KEY, progress_bar=False)
    assert exact.status == "converged"
    assert_right(exact.sample(KEY, 4000)["tau"], 0.08)


@pytest.mark.slow
def test_renyi_gets_the_nested_guide_and_is_not_checked():
    posterior = GVI(eight_schools, divergence=Renyi(0.5)).fit(KEY, progress_bar=False)
    assert (
        "is nested" in posterior.provenance["draws"]
        and "not checked" in str(posterior)
        and posterior.notes == []
    )
    # The data say little, so the answer is near that of KL. The Gaussian's is a third as wide.
    assert_right(posterior.sample(KEY, 20_000)["tau"], 0.3)
    with pytest.raises(GVIError, match=r"refine\(\) is refused: under Renyi"):
        posterior.refine(KEY)


@pytest.mark.slow
@pytest.mark.parametrize("centred", [True, False])
def test_a_walk_that_can_fit_every_row_does_not_sink(centred):
    random, steps = np.random.default_rng(0), np.arange(1, 121)
    y = np.cumsum(random.normal(0, 0.3, 120)) + random.normal(0, 0.5, 120)

    def model(y):
        drift, sigma = (numpyro.sample(name, dist.HalfNormal(1)) for name in ("drift", "sigma"))
        law = dist.GaussianRandomWalk(drift, 120) if centred else dist.Normal(0, 1).expand([120])
        walk = numpyro.sample("walk", law)
        numpyro.sample("y", dist.Normal(walk if centred else drift * walk.cumsum(), sigma), obs=y)

    posterior = GVI(model).fit(KEY, y, progress_bar=False)
    variances, axes = np.linalg.eigh(np.minimum.outer(steps, steps))
    grid = np.linspace(0.01, 1.2, 400)
    spread = np.sqrt(grid[:, None, None] ** 2 * variances + grid[:, None] ** 2)
    log_mass = stats.norm.logpdf(y @ axes, 0, spread).sum(-1) - (grid[:, None] ** 2 + grid**2) / 2
    for name, other in (("drift", 1), ("sigma", 0)):
        mass = np.exp(log_mass - log_mass.max()).sum(other)
        wanted = np.interp(LEVELS, np.cumsum(mass) / mass.sum(), grid)
        found = np.quantile(posterior.sample(KEY, 4000)[name], LEVELS)
        np.testing.assert_allclose(found, wanted, atol=0.1 * (wanted[2] - wanted[0]))
    assert posterior.notes == []
