"""The check, on guides that are known to be wrong, and on posteriors that nothing can reach."""

import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from scipy import stats

from numpyro_gvi import GVI, BetaLoss, GVIWarning, Posterior, Renyi, findings
from numpyro_gvi.checking.improper import improper_posterior
from numpyro_gvi.checking.rivals import rival_minimum
from tests.models import KEY, Y, fit, normal_mean, quiet_fit

MEAN, SD = 0.04, 0.2**0.5


def own_guide(y):
    numpyro.sample("mu", dist.Normal(numpyro.param("loc", 0.0), numpyro.param("scale", 1.0)))


def held_at(model, loc, scale, y=Y):
    gvi = GVI(model, own_guide, optax.sgd(0.0))
    result = gvi.run(KEY, 1, y, init_params={"loc": loc, "scale": scale}, progress_bar=False)
    with pytest.warns(findings.MaxSteps):
        return gvi.posterior(result, y)


def codes(posterior):
    return [note.code for note in posterior.notes if note.code != "MaxSteps"]


@pytest.mark.parametrize(
    ("shift", "width", "words"),
    [
        (0, 0.7, "only .*% as wide"),
        (0, 0.05, "only .*% as wide"),
        (0, 1.5, "times as wide"),
        (0.4, 1, "sd too high"),
        (-6, 1, "sd too low"),
    ],
)
def test_a_wrong_guide_fails_by_the_right_amount(shift, width, words):
    posterior = held_at(normal_mean, MEAN + shift * SD, width * SD)
    assert "not checked" in str(posterior)
    with pytest.warns(findings.GuideMisfit):
        check = posterior.check(KEY)
    assert check.status == "failed" and codes(posterior) == ["GuideMisfit"]
    assert check.table().loc["mu", "shift"] == pytest.approx(shift, rel=0.15, abs=0.15)
    assert check.table().loc["mu", "width"] == pytest.approx(width, rel=0.15)
    assert re.search(f"of mu is .*{words}.*refine", posterior.notes[-1])


@pytest.mark.parametrize(("shift", "width"), [(0, 1), (0.1, 0.92)])
def test_a_right_guide_passes(shift, width):
    posterior = held_at(normal_mean, MEAN + shift * SD, width * SD)
    assert posterior.check(KEY).status == "passed" and codes(posterior) == []


def test_the_check_goes_into_the_export_and_the_file(tmp_path):
    posterior = held_at(normal_mean, MEAN, SD / 2)
    with pytest.warns(findings.GuideMisfit):
        check = posterior.check(KEY)
    posterior.save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", normal_mean, own_guide)
    assert loaded.check(KEY).table().equals(check.table()) and codes(loaded) == ["GuideMisfit"]
    group = loaded.to_inference_data(KEY, 5)["check"]
    assert group.attrs["check_status"] == "failed" and group["width"].sel(element="mu") == check.width[0]


def squared(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 3)) ** 2, 1), obs=y)


def test_a_guide_in_one_mode_of_two_fails():
    posterior = held_at(squared, 3.0, 1 / 12, Y + 9)
    with pytest.warns(findings.RivalMinimum):
        assert posterior.check(KEY).status == "failed" and codes(posterior) == ["RivalMinimum"]
    assert "there mu is -3" in posterior.notes[-1]
    assert codes(quiet_fit(squared, Y + 9)) == ["RivalMinimum"]


def test_the_log_loss_finds_the_right_one_of_many_minima():
    def wave(t, y):
        rate = numpyro.sample("rate", dist.LogNormal(0, 1))
        numpyro.sample("y", dist.Normal(jnp.sin(rate * t), 0.3), obs=y)

    t = np.linspace(0, 10, 60)
    posterior = fit(wave, t, np.random.default_rng(0).normal(np.sin(4 * t), 0.3))
    assert posterior.summary().loc["rate", "mean"] == pytest.approx(4, abs=0.03) and posterior.notes == []


def test_an_objective_with_no_such_optimum_is_not_checked():
    posterior = fit(normal_mean, Y, divergence=Renyi(0.5))
    assert "not checked: under Renyi" in str(posterior) and posterior.notes == []


@pytest.mark.parametrize(
    "prior", [dist.VonMises(0.0, 0.01), pytest.param(dist.Uniform(-np.pi, np.pi), marks=pytest.mark.slow)]
)
def test_an_angle_keeps_its_mass_on_both_sides_of_the_cut(prior):
    def model(y):
        numpyro.sample("y", dist.VonMises(numpyro.sample("angle", prior), 4.0), obs=y)

    y = np.array([3.0, -3.0, 2.7, -2.9, 3.1, -3.1])
    posterior, resultant = fit(model, y), 4 * np.exp(1j * y).sum()
    draws = np.asarray(posterior.sample(KEY, 20_000)["angle"])
    exact = stats.vonmises(abs(resultant), np.angle(resultant) % (2 * np.pi))
    np.testing.assert_allclose(
        np.quantile(draws % (2 * np.pi), [0.05, 0.5, 0.95]), exact.ppf([0.05, 0.5, 0.95]), atol=0.03
    )
    assert posterior.notes == []


def flat(name):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), ()))


def redundant(y):
    numpyro.sample("y", dist.Normal(flat("a") + flat("b"), numpyro.sample("c", dist.HalfNormal(1))), obs=y)


def separated(y):
    numpyro.sample("y", dist.Bernoulli(logits=flat("a") * (y - 0.05)), obs=y > 0.05)


def unused(y):
    flat("a")
    normal_mean(y)


def product(y):
    a, b = (numpyro.sample(name, dist.Normal(0, 10)) for name in "ab")
    numpyro.sample("y", dist.Normal(a * b, 0.1), obs=y + 5)


@pytest.mark.parametrize(
    "model", [redundant, *(pytest.param(each, marks=pytest.mark.slow) for each in (separated, unused))]
)
def test_an_improper_posterior_is_named(model):
    with pytest.warns(GVIWarning) as heard:
        posterior = fit(model, Y)
    assert re.search("improper: the prior of a[ ,]", str(heard[0].message))
    assert posterior.status in ("stalled", "diverged") and "passed" not in str(posterior)


@pytest.mark.slow
@pytest.mark.parametrize("is_proper", [True, False])
def test_flat_priors_on_hundreds_of_coordinates_are_improper_only_if_nothing_holds_one(is_proper):
    def model(held):
        walk = numpyro.sample("walk", dist.ImproperUniform(dist.constraints.real, (), (400,)))
        numpyro.sample("steps", dist.Normal(held * (walk[1:] - walk[:-1]), 3), obs=np.zeros(399))
        numpyro.sample("first", dist.Normal(walk[0], 3), obs=0.0)

    result = quiet_fit(model, np.append(np.ones(398), float(is_proper)))._live.result
    assert bool(list(improper_posterior(result))) != is_proper


@pytest.mark.slow
def test_a_product_that_is_not_identified_is_named():
    posterior = quiet_fit(product, Y)
    assert posterior.check(KEY).status == "failed" and "RivalMinimum" in codes(posterior)


@pytest.mark.slow
def test_a_plateau_is_told_and_refine_stays_in_the_basin():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 3)), 1), obs=y)

    y = Y[:2]
    # This is the automatic weight. Given as a number, it leaves the two rows without the log-loss's help.
    loss = BetaLoss(0.7, weight=(2 * np.pi) ** 0.35 * np.sqrt(1.7))
    with pytest.warns(GVIWarning, match="also has mass"):
        refined = quiet_fit(model, y, loss=loss).refine(KEY, progress_bar=False)
    assert codes(refined) == ["Plateau"]
    grid = np.linspace(-9, 9, 9001)
    powers = stats.norm.pdf(y, grid[:, None]) ** 0.7
    loss = -refined.loss_weights["y"] * powers.sum(1) / 0.7
    # Above its typical level, the loss is stretched so that it rises as a logarithm does.
    level = np.median(np.interp(refined.sample(KEY, 4000)["mu"], grid, loss))
    depth = -level / 1.7
    share = np.clip((loss - level) / depth, 0, 1)
    mass = stats.norm.pdf(grid, 0, 3) * np.exp(depth * share - loss) * (1 - share) ** depth
    sd = np.sqrt(np.cov(grid, aweights=mass))
    assert refined.summary().loc["mu", "sd"] == pytest.approx(sd, rel=0.06)


@pytest.mark.parametrize(("period", "wraps"), [(360, False), (24, True)])
def test_only_what_the_model_treats_as_periodic_wraps(period, wraps):
    y = period * np.array([0.02, -0.01, 0.01])

    def law(place):
        if wraps:
            return dist.VonMises(place * 2 * np.pi / period, 4.0), y * 2 * np.pi / period
        return dist.Normal(place, period / 12), y

    def model():
        likelihood, values = law(numpyro.sample("place", dist.Uniform(0, period)))
        numpyro.sample("y", likelihood, obs=values)

    grid = np.linspace(0, period, 2001)
    likelihood, values = law(grid[:, None])
    density, draws = (
        np.exp(likelihood.log_prob(values).sum(1)),
        np.asarray(fit(model).sample(KEY, 20_000)["place"]),
    )
    for share in (0.03, 0.08, 0.5, 0.95):
        assert np.mean(draws < share * period) == pytest.approx(
            density[grid < share * period].sum() / density.sum(), abs=0.05
        )
    assert (draws > 0.9 * period).any() == wraps


def test_a_point_on_the_fits_own_slope_is_no_rival():
    result = fit(normal_mean, Y)._source.result
    start = result.problem.request.start
    stalled = start._replace(minima=np.array([[0.04], [5.0]]), scores=np.zeros(2))
    assert not list(rival_minimum(replace(result, problem=result.problem.changed(start=stalled))))
