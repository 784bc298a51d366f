"""`TolerantKL` against quadrature, and through the rest of the package."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_gvi import (
    GVI,
    KL,
    MMD,
    Batches,
    BetaLoss,
    GeneralizedELBO,
    GVIError,
    PerSite,
    Posterior,
    Renyi,
    TolerantKL,
    finite_game,
)
from numpyro_gvi.findings import PriorConflict, PriorInDoubt
from tests.models import KEY, fit, normal_mean, quiet_fit
from tests.priors.hierarchies import assert_right, doubted, floats, one_way, quantiles, weights

slow = pytest.mark.slow


def tolerant_fit(model, *args, **kwargs):
    return fit(model, *args, divergence=TolerantKL(), **kwargs)


def exact(y, mu_sd, tau_scale):
    mu = doubted(stats.norm(0, mu_sd), stats.cauchy(0, 30 * mu_sd))
    return quantiles(y, mu, doubted(stats.halfnorm(0, tau_scale), stats.halfcauchy(0, 30 * tau_scale)))


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize(
    ("seed", "mu_sd", "tau_scale", "words"),
    [(0, 200, 20, "none of mu, tau, sigma."), (1, 10, 200, "mu (1.00)."), (2, 200, 0.1, "tau (1.00).")],
)
def test_a_hierarchy_gets_the_exact_optimum(seed, mu_sd, tau_scale, words, centred):
    y, key = weights(seed), jax.random.key(seed)
    posterior = tolerant_fit(one_way, y, *floats(mu_sd, tau_scale), centred, key=key)
    assert_right(posterior, exact(y, mu_sd, tau_scale), key)
    assert posterior.check(key).status == "passed" and f": {words}" in str(posterior)


def test_it_is_free_of_units():
    def model(y, unit):
        mu = numpyro.sample("mu", dist.Normal(0, unit))
        numpyro.sample("y", dist.Normal(mu, numpyro.sample("sigma", dist.HalfCauchy(unit))), obs=y)

    y = np.random.default_rng(0).normal(80, 2, 60)
    small, large = (tolerant_fit(model, k * y, *floats(k)).summary() / k for k in (1e-3, 1e4))
    np.testing.assert_allclose(small, large, 0.01)
    assert small.loc["mu", "mean"] == pytest.approx(y.mean(), abs=0.05)


def vague(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1)), 10), obs=y)


def test_two_close_modes_get_a_note():
    # By quadrature the twin has 1% of the mass at 25, 65% at 45, and all of it at 80.
    assert tolerant_fit(vague, np.array([10.0])).summary().loc["mu", "mean"] < 1
    with pytest.warns(PriorInDoubt, match="whether to keep the prior of mu"):
        quiet = GVI(vague, divergence=TolerantKL()).fit(KEY, np.array([36.0]), progress_bar=False)
    assert "two modes" in str(quiet)
    assert tolerant_fit(vague, np.array([80.0])).summary().loc["mu", "mean"] == pytest.approx(77.7, abs=0.5)


@pytest.fixture(scope="module")
def recovered():
    return tolerant_fit(one_way, weights(1), *floats(10, 200), True)


def test_its_adversary_judges_the_priors_as_written(recovered):
    report = recovered.adversary(KEY)
    assert report.sentences[0].startswith("mu conflicts") and "follows the data" in report.sentences[0]
    assert report.prior_z["mu"] == pytest.approx(weights(1).mean() / 10, abs=0.1)


def test_it_survives_a_file(recovered, tmp_path):
    recovered.save(tmp_path / "fit.gvi")
    loaded = Posterior.load(tmp_path / "fit.gvi", one_way)
    assert str(loaded) == str(recovered) and "TolerantKL()" in str(loaded)
    np.testing.assert_allclose(loaded.sample(KEY, 5)["mu"], recovered.sample(KEY, 5)["mu"], 1e-6)
    drawn = loaded.predict(KEY, None, *floats(10, 200), True, num_samples=200)["y"]
    assert drawn.mean() == pytest.approx(weights(1).mean(), abs=1)


def test_what_it_cannot_do_is_refused():
    y = weights()
    with pytest.raises(GVIError, match="cannot let go of the prior of 'effects'"):
        fit(one_way, y, 10.0, 10.0, divergence=PerSite({"effects": TolerantKL()}))
    with pytest.raises(GVIError, match="no other divergence can be added"):
        fit(normal_mean, y, divergence=TolerantKL() + MMD())
    with pytest.raises(GVIError, match="stock SVI cannot"):
        loss = GeneralizedELBO(divergence=TolerantKL())
        SVI(normal_mean, AutoNormal(normal_mean), numpyro.optim.Adam(0.1), loss).run(
            KEY, 1, y, progress_bar=False
        )
    with pytest.raises(GVIError, match="needs a model"):
        finite_game(np.zeros(2), np.full(2, 0.5), TolerantKL())


@slow
def test_per_site_doubts_only_the_site_that_it_names():
    def model(y):
        a, b = (numpyro.sample(name, dist.Normal(0, 1)) for name in "ab")
        numpyro.sample("y", dist.Normal(jnp.stack([a, b]), 1), obs=y)

    y = np.array([20.0, 20.0])
    means = quiet_fit(model, y, divergence=PerSite({"a": TolerantKL()})).summary()["mean"]
    np.testing.assert_allclose(means, [20, 10], atol=0.1)
    mixed = quiet_fit(model, y, divergence=PerSite({"b": Renyi(0.5)}, default=TolerantKL())).summary()
    plain = quiet_fit(model, y, divergence=PerSite({"b": Renyi(0.5)})).summary()
    assert mixed.loc["a", "mean"] == pytest.approx(20, abs=0.2)
    assert mixed.loc["b", "mean"] == pytest.approx(plain.loc["b", "mean"], abs=0.1 * plain.loc["b", "sd"])


@slow
@pytest.mark.parametrize("seed", range(3))
def test_with_outliers_and_an_automatic_power(seed):
    clean = weights(seed)
    y = clean + 150 * (np.arange(100) % 20 == 3)
    posterior = tolerant_fit(one_way, y, *floats(10, 200), True, loss=BetaLoss("auto"))
    for name, (low, _, high) in exact(clean, 10, 200).items():
        assert low - 0.2 * (high - low) < posterior.summary().loc[name, "mean"] < high + 0.2 * (high - low)
    assert posterior.power_curve.chosen > 0 and np.sum(posterior.observation_weights()["y"] < 0.01) == 5


@slow
def test_sweep_exact_the_nested_guide_and_outlying_groups():
    y, priors = weights(1), (*floats(10, 200), True)
    wanted = exact(y, 10, 200)
    with pytest.warns(PriorConflict):
        plain, tolerant = GVI(one_way).sweep(
            KEY, y, *priors, divergences=[KL(), TolerantKL()], progress_bar=False
        )
    assert plain.summary().loc["mu", "mean"] < 50
    assert_right(tolerant, wanted, KEY)
    assert_right(
        GVI(one_way, divergence=TolerantKL()).exact(KEY, y, *priors, progress_bar=False), wanted, KEY
    )
    assert_right(tolerant_fit(one_way, y, *priors, refine=False), wanted, KEY)
    assert abs(tolerant.adversary(KEY).gap.value) < 1
    wild = y + 500 * (np.arange(100) < 5)
    gvi = GVI(one_way, divergence=TolerantKL(), outlying_groups="effects")
    posterior = gvi.fit(KEY, wild, *priors, progress_bar=False)
    assert posterior.summary().loc["mu", "mean"] == pytest.approx(y[5:].mean(), abs=2)
    assert np.flatnonzero(posterior.group_weights()["effects"] < 0.5).tolist() == [0]


def raw(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(mu, numpyro.sample("sigma", dist.HalfCauchy(1))), obs=y)


RAW = np.random.default_rng(0).normal(80, 2, 60)


@slow
def test_other_guides_leave_the_excuse_or_say_so():
    assert tolerant_fit(raw, RAW, guide=AutoNormal(raw)).summary().loc["mu", "mean"] == pytest.approx(
        RAW.mean(), abs=0.1
    )

    def by_hand(y):
        scale = numpyro.param("scale", jnp.full(2, 0.1), constraint=dist.constraints.positive)
        numpyro.sample("mu", dist.Normal(numpyro.param("loc", 0.0), scale[0]))
        numpyro.sample("sigma", dist.LogNormal(numpyro.param("log_sigma", 4.4), scale[1]))

    assert "could not get there" in " ".join(
        quiet_fit(raw, RAW, guide=by_hand, divergence=TolerantKL()).notes
    )
    batches = Batches(list(RAW.reshape(3, 20)), 60)
    assert "PriorInDoubt" in [note.code for note in quiet_fit(raw, batches, divergence=TolerantKL()).notes]


@slow
def test_joint_laws_and_a_prior_in_the_noises_units():
    def model(y):
        sigma = numpyro.sample("sigma", dist.HalfCauchy(1))
        pair = numpyro.sample("pair", dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1, 0.5], [0.5, 1]])))
        contrast = numpyro.sample("contrast", dist.ZeroSumNormal(0.5, (3,)))
        level = numpyro.sample("level", dist.Normal(0, sigma))
        numpyro.sample("y", dist.Normal(jnp.hstack([pair, contrast, level]), sigma), obs=y)

    truth = np.array([50, -20, 30, -10, -20, 90.0])
    y = np.random.default_rng(0).normal(truth, 1, (30, 6))
    table = tolerant_fit(model, y).summary()
    np.testing.assert_allclose(table["mean"], [1, *truth], atol=0.6)
