"""Every guide gets the right divergence, or is refused by name."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO, autoguide

from examples.figures.guide_table import GUIDES, model, prior, table
from numpyro_gvi import GVI, KL, GVIError, Renyi
from tests.models import KEY, fit

slow = pytest.mark.slow
NO_DENSITY = {
    "AutoDelta": "at 'loc': the guide is a point mass",
    "AutoLaplaceApproximation": "at 'loc': the guide is a point mass",
    "AutoDAIS": "AutoDAIS has no density",
}
QUICK = ["hand-written"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else slow) for name in GUIDES if name not in NO_DENSITY],
)
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.MaxSteps")
def test_kl_and_renyi_against_numpyros_own_log_ratios(name):
    gvi = GVI(model, GUIDES[name](), divergence=Renyi(0.7) + 2 * KL())
    posterior = gvi.posterior(gvi.run(KEY, 1000, progress_bar=False))

    # Against the prior alone, one particle of the negative ELBO is log q - log prior at a draw.
    def log_ratio(key):
        return Trace_ELBO().loss(key, posterior.params, prior, gvi.guide)

    log_ratios = np.asarray(jax.jit(jax.vmap(log_ratio))(jax.random.split(KEY, 50_000)), float)
    terms = np.exp(-0.3 * log_ratios)
    wanted = -np.log(terms.mean()) / 0.3 + 2 * log_ratios.mean()
    error = np.std(2 * log_ratios - terms / terms.mean() / 0.3) / np.sqrt(len(terms))
    shares = posterior.shares().query("term == 'divergence'")
    assert shares["value"].sum() == pytest.approx(wanted, abs=4 * (error + shares["se"].sum()))
    if name in QUICK:
        assert np.isfinite(posterior.adversary(KEY).drag["scale"]).all()


@pytest.mark.parametrize("name", NO_DENSITY)
def test_a_guide_with_no_density_is_refused(name):
    with pytest.raises(GVIError, match=NO_DENSITY[name]):
        GVI(model, GUIDES[name](), divergence=Renyi(0.5)).init(KEY)


@slow
def test_the_other_annealed_guides_are_refused():
    def local(theta):
        with numpyro.plate("rows", 4, subsample_size=2) as rows:
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("z", dist.Normal(theta, 1)), 1), obs=jnp.arange(4.0)[rows]
            )

    def top():
        return numpyro.sample("theta", dist.Normal(0, 1))

    def whole():
        local(top())

    for fitted, guide in (
        (whole, autoguide.AutoSemiDAIS(whole, local, autoguide.AutoNormal(top))),
        (model, autoguide.AutoSurrogateLikelihoodDAIS(model, model)),
    ):
        with pytest.raises(GVIError, match=f"{type(guide).__name__} has no density"):
            GVI(fitted, guide).init(KEY)


def chain():
    a = numpyro.sample("a", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(a, 1)), 1), obs=3.0)


def test_a_guide_may_draw_in_the_other_order():
    def positive(name):
        return numpyro.param(name, 1.0, constraint=dist.constraints.positive)

    def guide():
        b = numpyro.sample("b", dist.Normal(numpyro.param("b_mean", 0.0), positive("b_sd")))
        numpyro.sample("a", dist.Normal(numpyro.param("share", 0.0) * b, positive("a_sd")))

    params = fit(chain, guide=guide).params
    found = [params[name] for name in ("b_mean", "b_sd", "share", "a_sd")]
    np.testing.assert_allclose(found, [2, (2 / 3) ** 0.5, 0.5, 0.5**0.5], rtol=0.03)


@pytest.mark.parametrize(
    ("law", "message"),
    [
        (lambda: dist.Normal(jnp.ones(2), 1), "draws 'scale' on the whole real line"),
        (lambda: dist.LogNormal(jnp.zeros(3), 1), r"'scale' has shape \(2,\) in the model and \(3,\)"),
        (
            lambda: dist.MixtureSameFamily(
                dist.Categorical(jnp.ones(3) / 3), dist.LogNormal(jnp.zeros((2, 3)), 1)
            ),
            "at 'scale' has no pathwise gradient",
        ),
    ],
    ids=["support", "shape", "gradient"],
)
def test_a_guide_that_does_not_suit_a_site_is_refused(law, message):
    def guide():
        numpyro.sample("loc", dist.Normal(jnp.zeros(2), 1))
        numpyro.sample("scale", law())

    with pytest.raises(GVIError, match=message):
        GVI(model, guide).init(KEY)


@slow
def test_the_table_in_the_docs_is_the_one_that_the_code_gives():
    assert table() in (Path(__file__).parents[1] / "docs/reference/divergences.md").read_text()


def test_a_batched_guide_over_two_sites_keeps_each_in_its_place():
    def model(y):
        with numpyro.plate("groups", 3):
            a, b = numpyro.sample("a", dist.Normal(0, 1)), numpyro.sample("b", dist.Normal(5, 0.5))
            numpyro.sample("y", dist.Normal(a + b, 1), obs=y)

    y = np.array([4.0, 5, 8])
    summary = fit(model, y, guide=autoguide.AutoBatchedMultivariateNormal(model, batch_ndim=1)).summary()
    np.testing.assert_allclose(summary["mean"], np.r_[(y - 5) / 2.25, 5 + (y - 5) / 9], atol=0.03)


def test_a_batched_guide_over_one_site_is_known_for_a_gaussian():
    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 1).expand([3, 2]))
        numpyro.sample("y", dist.Normal(mu, 1), obs=jnp.ones((3, 2)))

    posterior = fit(model, guide=autoguide.AutoBatchedMultivariateNormal(model, batch_ndim=1))
    assert posterior.estimators["mu"] == "KL: closed form"
