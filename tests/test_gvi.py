"""GVI stands in for SVI."""

import gc
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import SVI, Predictive, RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from numpyro.optim import Adam
from scipy import stats

from numpyro_gvi import GVI, KL, BetaLoss, GammaLoss, GeneralizedELBO, GVIError, LogLoss, Renyi
from tests.models import KEY, PHONES, STACKLOSS, Y, fit, normal_mean, regression


def guide(y):
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("mu", dist.Normal(numpyro.param("loc", 0.0), scale))


@contextmanager
def compilations():
    """The names of the programs that are lowered, whether or not a cache on disk then has them."""
    names = []

    def record(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def test_a_conjugate_regression_on_raw_covariates(precision):
    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 10).expand([4]))
        numpyro.sample("y", dist.Normal(x @ b, 3), obs=y)

    x, y = STACKLOSS
    covariance = np.linalg.inv(x.T @ x / 9 + np.eye(4) / 100)
    sd, found = np.sqrt(covariance.diagonal()), fit(model, x, y)
    assert found.params["auto_loc"].dtype == precision
    np.testing.assert_array_less(np.abs(found.summary()["mean"] - covariance @ x.T @ y / 9), 0.05 * sd)
    np.testing.assert_allclose(found.summary()["sd"], sd, rtol=0.03)


def test_a_conjugate_rate_with_a_hand_written_gamma_guide():
    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=y)

    def gamma_guide(y):
        shape, rate = (
            numpyro.param(name, 1.0, constraint=dist.constraints.positive) for name in ("shape", "inverse")
        )
        numpyro.sample("rate", dist.Gamma(shape, rate))

    posterior, wanted = fit(model, [3, 5, 2, 4, 6], guide=gamma_guide), stats.gamma(22, scale=1 / 6)
    assert posterior.estimators["rate"] == "KL: closed form"
    assert posterior.summary().loc["rate", "mean"] == pytest.approx(wanted.mean(), abs=0.05 * wanted.std())
    assert posterior.summary().loc["rate", "sd"] == pytest.approx(wanted.std(), rel=0.03)


@pytest.mark.parametrize(
    "elbo", [Trace_ELBO(), TraceMeanField_ELBO(3), RenyiELBO(0.5, 4)], ids=lambda elbo: type(elbo).__name__
)
def test_a_stock_elbo_gives_svis_numbers(elbo):
    wanted = SVI(normal_mean, guide, Adam(0.05), elbo).run(KEY, 100, Y, progress_bar=False)
    gvi = GVI(normal_mean, guide, Adam(0.05), elbo)
    found = gvi.run(KEY, 100, Y)
    np.testing.assert_allclose(found.losses, wanted.losses, rtol=1e-6)
    np.testing.assert_allclose(found.params["loc"], wanted.params["loc"], rtol=1e-5)
    assert gvi.posterior(found, Y).estimators["mu"] == type(elbo).__name__


@pytest.mark.filterwarnings("ignore:mutable state is currently ignored")
def test_a_stock_elbo_may_drop_its_mutable_state():
    def model(y):
        numpyro.primitives.mutable("seen", {"count": 0.0})
        normal_mean(y)

    found, wanted = (cls(model, guide, Adam(0.05), Trace_ELBO(2)).run(KEY, 5, Y) for cls in (GVI, SVI))
    np.testing.assert_allclose(found.losses, wanted.losses, rtol=1e-5)


def test_a_stock_elbo_with_a_point_guide_can_be_fitted():
    posterior = fit(normal_mean, Y + 2, guide=AutoDelta(normal_mean), loss=Trace_ELBO())
    assert posterior.params["mu_auto_loc"] == pytest.approx(1.64, abs=1e-2)


def test_a_divergence_converts_the_plain_elbos_and_no_other():
    assert repr(GVI(normal_mean, loss=Trace_ELBO(), divergence=Renyi(0.5)).loss) == repr(
        GeneralizedELBO(None, Renyi(0.5))
    )
    with pytest.raises(GVIError, match="RenyiELBO has a divergence of its own"):
        GVI(normal_mean, loss=RenyiELBO(), divergence=KL())


@pytest.mark.parametrize("optim", [Adam(0.05), None], ids=["Adam", "default"])
def test_run_is_a_loop_of_update_and_resumes_on_a_new_object(optim):
    def build():
        return GVI(normal_mean, guide, optim, BetaLoss(0.3), Renyi(0.5))

    gvi = build()
    whole, state, losses = gvi.run(KEY, 70, Y, progress_bar=False), gvi.init(KEY, Y), []
    assert gvi.evaluate(state, Y) == pytest.approx(float(whole.losses[0]), rel=1e-5)
    for _ in range(40):
        state, loss = gvi.update(state, Y)
        losses.append(loss)
    np.testing.assert_allclose(losses, whole.losses[:40], rtol=1e-4)
    resumed = build().run(
        KEY, 30, Y, init_state=gvi.run(KEY, 40, Y, progress_bar=False).state, progress_bar=False
    )
    np.testing.assert_array_equal(resumed.losses, whole.losses[40:])
    assert resumed.params == whole.params


def test_the_methods_work_under_jit_and_vmap():
    def final_mean(key, y, beta):
        return (
            GVI(normal_mean, loss=BetaLoss(beta)).run(key, 300, y, progress_bar=False).params["auto_loc"][0]
        )

    keys, ys, betas = jax.random.split(KEY, 2), np.stack([Y, Y + 1]), np.array([0.1, 0.5])
    each = [final_mean(*case) for case in zip(keys, ys, betas, strict=True)]
    np.testing.assert_allclose(jax.jit(jax.vmap(final_mean))(keys, ys, betas), each, atol=0.02)
    gvi = GVI(normal_mean, guide, Adam(0.1), BetaLoss(0.3))
    _, losses = jax.lax.scan(
        lambda state, _: gvi.stable_update(state, Y), jax.jit(gvi.init)(KEY, Y), length=5
    )
    np.testing.assert_allclose(losses, gvi.run(KEY, 5, Y, progress_bar=False).losses, rtol=1e-5)


def test_new_data_a_new_power_and_a_new_optimiser_compile_nothing():
    x, y = PHONES
    fit(regression, x, y, loss=BetaLoss(0.5), divergence=Renyi(0.5))
    GVI(normal_mean, guide, optax.adam(0.1)).run(KEY, 10, Y, progress_bar=False)
    with compilations() as names:
        fit(regression, x, y + 3, key=jax.random.key(1), loss=BetaLoss(0.4), divergence=Renyi(0.7))
        GVI(normal_mean, guide, optax.adam(0.1)).run(KEY, 2000, Y + 1, progress_bar=False)
    assert names == []


def test_a_new_autoguide_of_a_subsampled_model_compiles_nothing():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        with numpyro.plate("rows", len(y), subsample_size=2) as rows:
            numpyro.sample("y", dist.Normal(mu, 1), obs=jnp.asarray(y)[rows])

    GVI(model, AutoNormal(model), Adam(0.1)).init(KEY, Y)
    with compilations() as names:
        GVI(model, AutoNormal(model), Adam(0.1)).init(KEY, Y)
    assert names == []


def test_update_in_a_python_loop_compiles_once():
    gvi = GVI(normal_mean, guide, Adam(0.123))
    state = gvi.init(KEY, Y)
    with compilations() as names:
        for shift in range(5):
            state, _ = gvi.update(state, Y + shift)
    assert names == ["jit(update)"]


@pytest.mark.parametrize("how", ["closed over", "passed", "passed to NumPy"])
def test_data_that_is_changed_in_place_is_never_stale(how):
    y = np.zeros(4)
    model, args = {
        "closed over": (lambda: normal_mean(y), ()),
        "passed": (normal_mean, (y,)),
        "passed to NumPy": (lambda y: normal_mean(np.asarray(y)), (y,)),
    }[how]
    first = fit(model, *args).params["auto_loc"][0]
    y += 5
    np.testing.assert_allclose([first, fit(model, *args).params["auto_loc"][0]], [0, 4], atol=0.02)


@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.PriorConflict")
def test_a_model_may_call_numpy_and_be_steered_by_its_arguments():
    def model(group, y, family, extra=None, *, width):
        mu = numpyro.sample("mu", getattr(dist, family)(0, width).expand([len(np.unique(group))]))
        numpyro.sample("y", dist.Normal(mu[group], 1 if extra is None else extra), obs=y)

    gvi = GVI(model, width=1)
    for group, wanted in (([0, 0, 1, 1], [2, 14 / 3]), ([0, 1, 1, 1], [1, 4.5])):
        posterior = gvi.fit(KEY, np.array(group), np.array([2, 4, 6, 8]), "Normal", progress_bar=False)
        np.testing.assert_allclose(posterior.summary()["mean"], wanted, atol=0.03)


@pytest.mark.parametrize("loss", [BetaLoss(0.5), GammaLoss(0.5)], ids=str)
def test_one_gross_outlier(loss):
    y = np.array([0.1, -0.2, 0.3, 50])
    assert fit(normal_mean, y, loss=loss).summary().loc["mu", "mean"] == pytest.approx(0.05, abs=0.3)


def test_stock_svi_with_the_generalized_elbo_agrees_with_gvi():
    y, objective = np.array([0.1, -0.2, 0.3, 50]), (BetaLoss(0.5), Renyi(0.5))
    optim = optax.adam(optax.cosine_decay_schedule(0.05, 3000))
    found = (
        SVI(normal_mean, guide, optim, GeneralizedELBO(*objective, 8))
        .run(KEY, 3000, y, progress_bar=False)
        .params
    )
    wanted = fit(normal_mean, y, loss=objective[0], divergence=objective[1]).summary().loc["mu"]
    np.testing.assert_allclose([found["loc"], found["scale"]], wanted[["mean", "sd"]], atol=0.03)


@pytest.mark.parametrize(
    ("how", "particles"), [(False, 4), (lambda fn, keys: jax.vmap(fn)(keys), 4), (jax.pmap, 1)]
)
def test_particles_may_be_mapped_in_other_ways(how, particles):
    def value(how):
        elbo = GeneralizedELBO(BetaLoss(0.5), None, particles, how)
        return float(jax.jit(lambda: elbo.loss(KEY, {"loc": 0.3, "scale": 0.5}, normal_mean, guide, Y))())

    assert value(how) == pytest.approx(value(True), rel=1e-6)


@pytest.mark.slow
def test_two_hundred_fits_compile_once_and_keep_no_arrays():
    fit(normal_mean, Y)
    gc.collect()
    before, shifts = len(jax.live_arrays()), np.linspace(-2, 2, 200)
    with compilations() as names:
        means = [np.asarray(fit(normal_mean, Y + shift).params["auto_loc"]).item() for shift in shifts]
    gc.collect()
    assert names == [] and len(jax.live_arrays()) < before + 50
    np.testing.assert_allclose(means, 0.04 + 0.8 * shifts, atol=0.005)


def test_kl_between_log_normals_is_exact_and_named():
    def model():
        numpyro.sample("y", dist.Normal(0, numpyro.sample("scale", dist.LogNormal(0, 1))), obs=Y)

    # The Gaussian is at the very limit of the check here, so a fit may go on to its second stage.
    gvi = GVI(model)
    posterior = gvi.posterior(gvi.run(KEY, 500, progress_bar=False))
    mean, sd = float(posterior.params["auto_loc"][0]), float(posterior.params["auto_scale_tril"][0, 0])
    assert posterior.estimators["scale"] == "KL: closed form"
    assert posterior.shares().loc["scale", "value"] == pytest.approx(
        (mean**2 + sd**2 - 1) / 2 - np.log(sd), rel=1e-5
    )


def test_the_code_after_run_stays_as_it_is():
    auto = AutoNormal(normal_mean)
    result = GVI(normal_mean, auto, Adam(0.01), BetaLoss(0.5)).run(KEY, 10, Y + 3, progress_bar=False)
    assert auto.median(result.params)["mu"] == pytest.approx(2.2, abs=0.5)
    assert Predictive(auto, params=result.params, num_samples=3)(KEY, Y)["mu"].shape == (3,)
    given = GVI(normal_mean, auto, Adam(0.0), BetaLoss(0.5))
    assert given.get_params(given.init(KEY, Y + 3, init_params={"mu_auto_loc": -7}))["mu_auto_loc"] == -7


def test_a_loss_for_each_site_and_a_weight_for_each_row():
    def model(clean, dirty):
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        numpyro.sample("clean", dist.Normal(mu, 1), obs=clean)
        numpyro.sample("dirty", dist.Normal(mu, 1), obs=dirty)

    weights = [2, 0, 1, 0.5]
    loss = {"clean": LogLoss(weights), "dirty": BetaLoss(1e-6, weight=np.array([1, 0]))}
    posterior = fit(model, Y + 1, np.array([2.0, 1000.0]), loss=loss)
    np.testing.assert_allclose(
        posterior.summary().loc["mu", ["mean", "sd"]], [(weights @ (Y + 1) + 2) / 5.5, 5.5**-0.5], atol=0.01
    )
    np.testing.assert_array_equal(posterior.loss_weights["clean"], weights)


def test_the_automatic_weight_is_one_over_the_power_integral():
    weight = fit(normal_mean, Y, loss=BetaLoss(0.5)).loss_weights["y"]
    assert weight == pytest.approx((2 * jnp.pi) ** 0.25 * 1.5**0.5, rel=1e-5)
