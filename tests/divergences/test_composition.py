"""Weights, sums, schedules, `PerSite`, `Aggregate`, and a user's own divergence."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import SVI
from scipy import optimize, stats

from numpyro_gvi import (
    GVI,
    IPM,
    KL,
    MMD,
    Aggregate,
    Divergence,
    FDivergence,
    GeneralizedELBO,
    GVIError,
    McAllester,
    PerSite,
    PowerDivergence,
    Renyi,
    Wasserstein,
)
from tests import zoo
from tests.divergences.evaluating import Evaluator, isotropic, one_site
from tests.models import KEY, Y, fit, normal_mean, quiet_fit


def variance(posterior):
    return float(posterior.params["auto_scale_tril"][0, 0]) ** 2


def test_a_weight_tempers_the_prior():
    assert variance(fit(normal_mean, Y, divergence=np.float64(0.1) * KL())) == pytest.approx(1 / 41, rel=0.02)


def test_sums_add():
    pair, params = Evaluator(*one_site(dist.Normal(0.0, 1.0))), isotropic(1, 0.5)
    parts = [pair.value(part, params, KEY) for part in (KL(), MMD())]
    assert pair.value(sum([KL() * 2, MMD() / 4]), params, KEY) == pytest.approx(2 * parts[0] + parts[1] / 4)
    assert pair.routes(KL() + MMD())["theta"] == "KL: closed form + MMD: closed form, in unconstrained space"


def test_a_fit_waits_for_its_schedule_and_ends_at_the_last_weight():
    posterior = fit(normal_mean, Y, divergence=optax.linear_schedule(0.0, 1.0, 3000) * KL())
    assert len(posterior.losses) > 3000 and variance(posterior) == pytest.approx(0.2, rel=0.02)


def test_alpha_may_follow_a_schedule_that_ends_at_kl():
    posterior = quiet_fit(normal_mean, Y + 5, divergence=Renyi(optax.linear_schedule(0.2, 1.0, 500)))
    assert variance(posterior) == pytest.approx(0.2, rel=0.02)


def test_stock_svi_refuses_what_needs_state():
    def guide(*_):
        numpyro.sample("mu", dist.Normal(numpyro.param("loc", 0.0), 1.0))

    for divergence in (optax.linear_schedule(0.0, 1.0, 10) * KL(), IPM()):
        with pytest.raises(GVIError, match="Use GVI"):
            SVI(normal_mean, guide, optax.adam(0.1), GeneralizedELBO(None, divergence)).run(
                KEY, 2, Y, progress_bar=False
            )


def two_sites(means):
    for name, mean in zip("ab", means, strict=True):
        numpyro.sample(f"{name}_mean", dist.Normal(numpyro.sample(name, dist.Normal(0, 1)), 0.2), obs=mean)


def test_each_site_gets_its_own_divergence():
    posterior = fit(two_sites, np.full(2, 20.0), divergence=PerSite({"b": Renyi(0.5)}))
    np.testing.assert_allclose(posterior.summary()["sd"], [0.1961, 1.717], rtol=0.03)
    shares = posterior.shares()
    assert shares["estimator"].to_dict()["b"] == "Renyi: closed form"
    assert shares.loc["a", "value"] == pytest.approx((19.2308**2 + 1 / 26 - 1 + np.log(26)) / 2, rel=1e-3)


@pytest.mark.slow
def test_kl_by_site_is_the_joint_kl_under_a_correlated_guide():
    joint = fit(zoo.centred)
    by_site = fit(zoo.centred, divergence=PerSite({"theta": KL(), "tau": KL()}))
    np.testing.assert_allclose(by_site.summary()["sd"], joint.summary()["sd"], rtol=0.05)
    assert by_site.shares().loc["theta", "estimator"] == "KL: closed form, given draws of its parents"
    assert list(joint.shares().index) == ["y", "mu", "tau", "theta", "(nested stage)"]


def test_per_site_makes_renyi_unbiased_on_subsampled_latents():
    posterior = fit(zoo.local_and_global, divergence=PerSite({"z": Renyi(0.999)}))
    assert posterior.summary().loc["mu", "mean"] == pytest.approx(zoo.Y.sum() / (12 + 2 / 9), abs=0.03)


@pytest.mark.parametrize("batch", [None, 60])
def test_aggregate_compares_the_average_posterior_with_one_rows_prior(batch):
    means = np.linspace(-1, 3, 200)

    def model():
        with numpyro.plate("rows", 200, subsample_size=batch):
            numpyro.sample("z", dist.Normal(0, 1))
        numpyro.factor("data", 0.0)

    def guide():
        with numpyro.plate("rows", 200, subsample_size=batch) as rows:
            numpyro.sample("z", dist.Normal(jnp.asarray(means)[rows] + numpyro.param("shift", 0.0), 0.5))

    def mean_kernel(gaps, variance):
        return np.mean(stats.norm.pdf(gaps, scale=np.sqrt(1 + variance))) * np.sqrt(2 * np.pi)

    wanted = mean_kernel(means[:, None] - means, 0.5) - 2 * mean_kernel(means, 1.25) + mean_kernel(0, 2)
    (value, slope), (error, _) = Evaluator(model, guide).repeated(
        Aggregate(MMD()), {"shift": 0.0}, 512, False
    )
    # Distinct rows leave out each row's pair with itself, which is one part in 200.
    assert (
        value == pytest.approx(wanted, abs=4 * float(error) + (1 / 200 if batch else 0))
        and slope["shift"] > 0
    )


class MeanGap(Divergence):
    def between(self, pair):
        return jnp.sum((pair.sample_q(50).mean(0) - pair.sample_prior(50).mean(0)) ** 2)


def test_aggregate_refuses_a_users_divergence_that_asks_for_a_density():
    class LogRatio(Divergence):
        def between(self, pair):
            return jax.vmap(pair.log_q)(pair.sample_q(4)).mean()

    def model():
        with numpyro.plate("rows", 4):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(0, 1)), 1), obs=Y)

    with pytest.raises(GVIError, match=r"'z'.*no density"):
        GVI(model, divergence=Aggregate(LogRatio())).init(KEY)


@pytest.mark.parametrize(
    "divergence",
    [
        MMD(),
        pytest.param(MeanGap(), marks=pytest.mark.slow),
        pytest.param(IPM(), marks=pytest.mark.slow),
        pytest.param(Wasserstein(2, squared=True), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_aggregate_pulls_the_average_posterior_onto_the_prior(divergence):
    y = np.random.default_rng(0).normal(3, 1, 100).astype(np.float32)

    def model():
        with numpyro.plate("rows", 100, subsample_size=50) as rows:
            z = numpyro.sample("z", dist.Normal(0, 1))
            numpyro.sample("y", dist.Normal(z + numpyro.param("decoder", 0.0), 0.5), obs=jnp.asarray(y)[rows])

    def guide():
        with numpyro.plate("rows", 100, subsample_size=50) as rows:
            numpyro.sample("z", dist.Normal(jnp.asarray(y)[rows] - numpyro.param("encoder", 1.0), 0.2))

    result = GVI(model, guide, divergence=200 * Aggregate(divergence)).run(KEY, 1500, progress_bar=False)
    assert result.params["encoder"] == pytest.approx(y.mean(), abs=0.15)


class MomentGap(Divergence):
    """The squared gaps between the means and between the variances."""

    def between(self, pair):
        q, prior = pair.gaussians()
        return 10 * jnp.sum((q.loc - prior.loc) ** 2 + (q.sd**2 - prior.sd**2) ** 2)


def test_a_users_divergence_gets_fit_and_arviz_data():
    posterior = fit(normal_mean, Y, divergence=MomentGap())
    wanted = optimize.minimize_scalar(lambda variance: 2 * variance + 10 * (variance - 1) ** 2).x
    assert variance(posterior) == pytest.approx(wanted, rel=0.02)
    data = posterior.to_inference_data(KEY, 10)
    assert data.attrs["divergence"] == "MomentGap()" and data.adversary.attrs["gap_status"] == "unavailable"


def test_a_users_critic_is_trained_and_kept_lipschitz():
    class Linear:
        def init(self, key, x):
            return 5 * jax.random.normal(key, x.shape)

        def apply(self, params, x):
            return params @ x

    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1).expand([2])), 1), obs=y)

    def guide(y):
        numpyro.sample("mu", dist.Normal(numpyro.param("loc", jnp.zeros(2)), 1.0))

    # A linear critic measures the distance between the means, which shrinks the mean by one unit.
    posterior = fit(model, np.array([3.0, 4.0]), guide=guide, divergence=IPM(Linear()))
    np.testing.assert_allclose(posterior.params["loc"], [2.4, 3.2], atol=0.05)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Renyi(0), "alpha must be above 0"),
        (lambda: -1 * KL(), "weight must be above 0"),
        (lambda: KL() + 1, "such as KL"),
        (lambda: PowerDivergence(1), "p must be above 1"),
        (lambda: Wasserstein(3), "1 or 2"),
        (lambda: MMD(space="log"), "unconstrained"),
        (lambda: McAllester(10, 2), "below 1"),
        (lambda: Aggregate(KL()), "no density"),
        (lambda: PerSite({"a": KL}), "not the class"),
        (lambda: FDivergence(lambda t: t**2), r"f\(1\) = 0"),
        (lambda: FDivergence(jnp.log), "convex"),
        (lambda: FDivergence(lambda t: 1 / t - 1), "ReverseKL"),
        (lambda: FDivergence(lambda t: t * np.log(t)), "jax.numpy"),
    ],
)
def test_a_meaningless_choice_is_refused(build, message):
    with pytest.raises(GVIError, match=message):
        build()


def test_an_infinite_divergence_is_refused_before_the_first_step():
    def model(y):
        numpyro.sample("y", dist.Normal(0, numpyro.sample("sigma", dist.HalfNormal(1))), obs=y)

    with pytest.raises(GVIError, match=r"Renyi\(alpha=2\) is infinite at 'sigma'"):
        GVI(model, divergence=Renyi(2)).init(KEY, Y)
