"""Every kind of model gets the objective that NumPyro would give it, or is refused by name."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_gvi import GVI, KL, MMD, BetaLoss, GeneralizedELBO, GVIError, Hellinger, LogLoss, PerSite, Renyi
from tests import zoo
from tests.models import KEY, fit

slow = pytest.mark.slow


def cases(quick, others):
    return [*quick, *(pytest.param(model, marks=slow) for model in others)]


def mean_and_error(elbo, gvi, params, count=4000):
    values = jax.jit(jax.vmap(lambda key: elbo.loss(key, params, gvi.model, gvi.guide)))(
        jax.random.split(KEY, count)
    )
    return float(values.mean()), float(values.std() / np.sqrt(count))


@pytest.mark.parametrize(
    "model",
    cases(
        [zoo.centred, zoo.random_walk, zoo.simplex, zoo.dependent_support, zoo.tempered,
        zoo.with_parameter_and_factor,
         zoo.improper, zoo.local_and_global, zoo.random_flax],
        [zoo.non_centred, zoo.reparameterised, zoo.learned_centring, zoo.transform_reparameterised,
        zoo.positive_walk,
         zoo.cholesky, zoo.ordered, zoo.subsampled_rows],
    ),
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.GuideMisfit")
def test_the_plain_objective_is_numpyros_elbo(model):
    gvi = GVI(model)
    posterior = gvi.fit(KEY, progress_bar=False, refine=False)
    assert posterior.status == "converged"
    wanted, error = mean_and_error(Trace_ELBO(), gvi, posterior.params)
    shares = posterior.shares()
    assert shares["value"].sum() == pytest.approx(wanted, abs=4 * (error + shares["se"].sum()) + 1e-4)


@slow
@pytest.mark.parametrize(
    "model",
    cases(
        [zoo.random_walk, zoo.simplex, zoo.imputed],
        [zoo.centred, zoo.reparameterised, zoo.learned_centring, zoo.positive_walk, zoo.cholesky, zoo.ordered,
         zoo.dependent_support, zoo.with_parameter_and_factor, zoo.subsampled_rows, zoo.summed_mixture,
         zoo.random_flax],
    ),
)  # fmt: skip
def test_renyi_is_what_plain_importance_sampling_finds(model):
    """In these few coordinates, draws from a guide that was fitted under Rényi do cover the integrand."""
    posterior = fit(model, divergence=Renyi(0.8))
    assert posterior.status == "converged"
    fitted = posterior._fitted

    def log_ratio(noise):
        run = fitted.run(noise)
        log_q = run.guide.log_density(("_auto_latent",))
        return fitted.log_prior(run.model) - log_q

    terms = np.exp(0.2 * np.asarray(jax.jit(lambda: fitted.over_draws(log_ratio, KEY, 50_000))(), float))
    wanted, error = -np.log(terms.mean()) / 0.2, terms.std() / terms.mean() / np.sqrt(len(terms)) / 0.2
    shares = posterior.shares().query("term == 'divergence'")
    assert shares["value"].sum() == pytest.approx(wanted, abs=4 * (error + shares["se"].sum()))


def conjugate(y, prior_precision=1 / 9, weight=1.0):
    precision = prior_precision + weight * len(y)
    return weight * y.sum() / precision, precision**-0.5


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        (zoo.masked, conjugate(zoo.Y[zoo.SEEN])),
        (zoo.imputed, conjugate(zoo.Y[zoo.SEEN])),
        (zoo.tempered, conjugate(zoo.Y, 0.5 / 9, 2.0)),
        (zoo.subsampled_rows, conjugate(zoo.Y)),
    ],
)
def test_masks_scales_and_minibatches_give_the_conjugate_posterior(model, wanted):
    found = fit(model).summary().loc["mu"]
    assert found["mean"] == pytest.approx(wanted[0], abs=0.05 * wanted[1])
    assert found["sd"] == pytest.approx(wanted[1], rel=0.03)


def test_masked_rows_have_no_weight_under_a_robust_loss():
    def dropped():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 3)), 1), obs=zoo.Y[zoo.SEEN])

    masked, plain = (fit(model, loss=BetaLoss(0.5)) for model in (zoo.masked, dropped))
    np.testing.assert_allclose(masked.summary(), plain.summary(), atol=1e-3)
    np.testing.assert_array_equal(np.isnan(masked.observation_weights()["y"]), ~zoo.SEEN)


def test_an_amortised_guide_finds_each_rows_posterior():
    posterior = fit(zoo.local_latents, guide=zoo.amortised_guide)
    np.testing.assert_allclose(
        [posterior.params["slope"], posterior.params["sd"]], [0.5, 0.5**0.5], rtol=0.03
    )
    assert posterior.sample(KEY, 3)["z"].shape == (3, 12)


def test_renyi_over_subsampled_rows_is_unbiased():
    gvi, params = GVI(zoo.local_latents, zoo.amortised_guide), {"slope": 0.5, "sd": 0.6}
    found, error = mean_and_error(GeneralizedELBO(LogLoss(), Renyi(0.5)), gvi, params)
    mean, blend = 0.5 * zoo.Y, 0.5 + 0.5 * 0.36
    loss = -stats.norm.logpdf(zoo.Y, mean) + 0.36 / 2
    assert found == pytest.approx(np.sum(loss + mean**2 / (4 * blend) + np.log(blend / 0.6)), abs=4 * error)


def test_discrete_latents_are_summed_out():
    summed, written = fit(zoo.summed_mixture), fit(zoo.written_mixture)
    np.testing.assert_allclose(summed.summary(), written.summary(), atol=1e-3)
    assert "summed out" in summed.estimators["y"]


@slow
@pytest.mark.parametrize("model", [zoo.flax_with_state, zoo.equinox_with_state])
def test_a_modules_running_statistics_are_updated(model):
    gvi = GVI(model, loss=BetaLoss(0.1))
    state = gvi.run(KEY, 300, progress_bar=False).state
    own = jax.tree.leaves({name: value for name, value in state.mutable_state.items() if name != "_gvi"})
    assert any(np.shape(leaf) == (2,) and np.allclose(leaf, zoo.PAIRS.mean(0) + 5, atol=1e-2) for leaf in own)


def test_a_factor_can_belong_to_the_prior():
    def model():
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.factor("penalty", -50 * mu**2)
        numpyro.sample("y", dist.Normal(mu, 1), obs=zoo.Y)

    as_loss = fit(model, divergence=0.1 * KL()).summary().loc["mu", "mean"]
    as_prior = fit(model, loss={"penalty": "prior"}, divergence=0.1 * KL()).summary().loc["mu", "mean"]
    np.testing.assert_allclose([as_loss, as_prior], zoo.Y.sum() / np.array([112, 22]), atol=2e-3)


@pytest.mark.parametrize(
    ("model", "loss", "divergence", "message"),
    [
        (zoo.improper, None, Renyi(0.5), "at 'mu': the prior is improper"),
        (zoo.tempered, None, Renyi(0.5), "at 'mu': these sites are not scaled"),
        (zoo.local_latents, None, Hellinger(), "at 'z': the site is subsampled"),
        (zoo.local_latents, None, MMD(), "at 'z': the site is subsampled"),
        (zoo.local_and_global, None, Renyi(0.5), "at 'mu', 'z'.*PerSite"),
        (zoo.random_walk, None, Renyi(2), "at 'step_sd', 'level': above 1"),
        (zoo.shared_switch, BetaLoss(0.5), None, "'shifted'.*MixtureSameFamily"),
        (zoo.centred, None, PerSite({"thetas": KL()}), r"\['thetas'\].*\['mu', 'tau', 'theta'\]"),
        (zoo.with_parameter_and_factor, {"penalty": BetaLoss(0.5)}, None, "'penalty' is a factor"),
        (zoo.with_parameter_and_factor, {"penalty": "prior"}, Renyi(0.5), "penalty.*Only KL"),
    ],
)
def test_what_is_undefined_is_refused_by_name(model, loss, divergence, message):
    with pytest.raises(GVIError, match=message):
        fit(model, loss=loss, divergence=divergence)


def test_an_autoguide_that_would_freeze_a_support_is_refused():
    with pytest.raises(GVIError, match="support of 'mu' depends on"):
        fit(zoo.dependent_support, guide=AutoNormal(zoo.dependent_support))


@pytest.mark.slow
def test_a_target_without_data_is_fitted_as_its_refusal_says():
    def funnel(has_factor):
        spread = numpyro.sample("spread", dist.LogNormal(0, 1))
        numpyro.sample("x", dist.Normal(0, spread).expand([5]))
        if has_factor:
            numpyro.factor("target", 0.0)

    with pytest.raises(GVIError, match=r'add numpyro.factor\("target", 0.0\)'):
        fit(funnel, False)
    ends = fit(funnel, True).summary().loc["spread", ["5%", "95%"]]
    np.testing.assert_allclose(np.log(ends), [-1.645, 1.645], atol=0.25)
