"""A whole group that is wrong: the option, its reports, and groups as the unit of the data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.special import softmax

from numpyro_gvi import GVI, Batches, BetaLoss, CRPSLoss, GVIError, LogLoss, Posterior, findings
from numpyro_gvi.robust.wild_groups import suspects_among
from numpyro_gvi.tracing.contamination import WILD_SHARE, Contaminated
from tests.models import KEY, fit

GROUPS, EACH, NOISE, LEVELS = 12, 8, 0.5, [0.05, 0.5, 0.95]
CLINIC, NAMES = np.repeat(np.arange(GROUPS), EACH), np.array(list("ABCDEFGHIJKL"))
EFFECTS = 5 + np.random.default_rng(0).permutation(stats.norm.ppf((np.arange(GROUPS) + 0.5) / GROUPS))
CLEAN = EFFECTS[CLINIC] + NOISE * np.random.default_rng(1).normal(size=len(CLINIC))


def clinics(clinic, y=None, centred=True, size=GROUPS):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 50)), numpyro.sample("tau", dist.HalfNormal(20))
    with numpyro.plate("clinic", size):
        if centred:
            effect = numpyro.sample("effect", dist.Normal(mu, tau))
        else:
            effect = mu + tau * numpyro.sample("z", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(effect[clinic], NOISE), obs=y)


def shifted(*shifts):
    return CLEAN + np.pad(shifts, (2, GROUPS - 2 - len(shifts)))[CLINIC]


def tolerant_fit(*args, model=clinics, loss=None, names="clinic", **kwargs):
    return GVI(model, loss=loss, outlying_groups=names).fit(KEY, *args, progress_bar=False, **kwargs)


def by_quadrature(y, share):
    """The quantiles of mu and tau, and each group's chance of being sound. A wild law is Johnson's SU."""
    means, error = y.reshape(GROUPS, EACH).mean(1), NOISE / np.sqrt(EACH)
    mu, tau = np.meshgrid(5 + np.sinh(np.linspace(-4, 4, 301)), np.geomspace(0.1, 80, 300))
    sound = (1 - share) * stats.norm.pdf(means, mu[..., None], np.hypot(tau, error)[..., None])
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    wild = stats.johnsonsu(0, 1 / 5, mu[..., None], tau[..., None])
    whole = sound + share * sum(
        w * wild.pdf(means + error * x) for x, w in zip(nodes, softmax(np.log(weights)), strict=True)
    )
    cells = np.gradient(mu, axis=1) * np.gradient(tau, axis=0)
    prior = stats.norm.pdf(mu, 0, 50) * stats.norm.pdf(tau, 0, 20) * cells
    mass = softmax(np.log(whole + 1e-300).sum(-1) + np.log(prior))
    margins = (mass.sum(0), mu[0]), (mass.sum(1), tau[:, 0])
    quantiles = [np.interp(LEVELS, np.cumsum(own) - own / 2, grid) for own, grid in margins]
    return np.array(quantiles), np.tensordot(mass, sound / (whole + 1e-300), 2)


def assert_near(posterior, wanted, limit=0.25):
    """As the check judges a guide: by the median, in sds, and by the width of the 90% interval."""
    draws = posterior.sample(KEY, 20_000)
    found = np.quantile([draws["mu"], draws["tau"]], LEVELS, 1).T
    width = wanted[:, 2] - wanted[:, 0]
    np.testing.assert_allclose((found[:, 1] - wanted[:, 1]) / width * 3.29, 0, atol=limit)
    np.testing.assert_allclose(found[:, 2] - found[:, 0], width, rtol=limit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "params"), [(dist.Normal, (3.0, 2.0)), (dist.LogNormal, (1.0, 0.1)), (dist.Gamma, (9.0, 2.0))]
)
def test_the_contaminated_prior_is_a_density_that_its_draws_follow(family, params):
    with jax.enable_x64():
        base = family(*params)
        law, transform = Contaminated(base), dist.biject_to(base.support)
        point = law.loc + law.scale * np.sinh(np.linspace(-7, 7, 20001))
        density = np.exp(
            law.log_prob(transform(point)) + transform.log_abs_det_jacobian(point, transform(point))
        )
        draws = np.asarray(transform.inv(law.sample(KEY, (200_000,))))
    mass = integrate.cumulative_trapezoid(density, point, initial=0)
    beyond = WILD_SHARE * stats.norm.sf(7 / 5)
    assert mass[-1] == pytest.approx(1 - 2 * beyond, abs=1e-5)
    for at in (5000, 9000, 15000):
        wanted = beyond + mass[at]
        assert np.mean(draws < point[at]) == pytest.approx(
            wanted, abs=4 * np.sqrt(wanted * (1 - wanted) / 2e5)
        )


@pytest.mark.slow
def test_a_wild_vector_has_a_density_that_its_draws_follow():
    root = np.array([[2.0, 0], [1, 0.5]])
    law = Contaminated(dist.MultivariateNormal(jnp.ones(2), scale_tril=root), np.array(True))
    radius = np.sinh(np.linspace(0, 6, 4001))
    ring = (
        2
        * np.pi
        * radius
        * np.exp(law.log_prob(1 + radius[:, None] * (root @ [0.6, 0.8])))
        * np.linalg.det(root)
    )
    inside = np.linalg.norm(np.linalg.solve(root, law.sample(KEY, (20_000,)).T - 1), axis=0) < radius[-1]
    assert inside.mean() == pytest.approx(integrate.trapezoid(ring, radius), abs=0.015)


@pytest.mark.parametrize("size", [5, 8, 20, 100])
def test_normal_effects_seldom_get_a_note(size):
    effects = np.random.default_rng(size).normal(size=(2000, 1, size, 1))
    assert np.mean([suspects_among(own).certain.any() for own in effects]) < 0.005


@pytest.fixture(scope="module")
def tolerant():
    return tolerant_fit(CLINIC, pd.Series(shifted(20), NAMES[CLINIC]))


def test_a_wild_group_moves_neither_the_spread_nor_the_mean(tolerant):
    wanted, sound = by_quadrature(shifted(20), WILD_SHARE)
    assert tolerant.status == "converged" and not tolerant.notes
    assert_near(tolerant, wanted)
    others = np.delete(CLEAN.reshape(GROUPS, EACH).mean(1), 2)
    assert wanted[0, 1] == pytest.approx(others.mean(), abs=0.05) and wanted[1, 1] < 1.15 * others.std(ddof=1)
    weights = tolerant.group_weights()["clinic"]
    np.testing.assert_allclose(weights[NAMES], sound, atol=0.02)
    assert "Discounted groups of clinic (1 of 12, with their weights): C (0.00)." in repr(tolerant)
    exported = tolerant.to_inference_data(KEY, groups="group_weights")["group_weights"]["clinic_weight"]
    assert exported.sel(clinic="C") == weights["C"]


def test_a_new_group_is_a_sound_one_and_a_file_keeps_the_option(tolerant, tmp_path):
    tolerant.save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", clinics)
    pd.testing.assert_series_equal(loaded.group_weights()["clinic"], tolerant.group_weights()["clinic"])
    new = loaded.afresh("clinic").predict(KEY, np.array([0]), size=1, num_samples=20_000)["y"]
    table = tolerant.summary()
    variance = table.loc["mu", "sd"] ** 2 + (table.loc["tau", ["mean", "sd"]] ** 2).sum() + NOISE**2
    assert new.std() == pytest.approx(np.sqrt(variance), rel=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.Unreliable")
@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("shifts", [(), (20,), (-1000,), (30, 30), (40, -25, 60)])
def test_either_form_and_groups_that_hide_each_other(centred, shifts):
    posterior = tolerant_fit(CLINIC, shifted(*shifts), centred=centred, names={"clinic": NAMES})
    assert_near(posterior, by_quadrature(shifted(*shifts), WILD_SHARE)[0])
    # A sound group's z has a long tail, towards a smaller spread under which it would be wild.
    assert posterior.notes == [] or (posterior.status == "unreliable" and not centred and len(shifts) > 1)
    weights = posterior.group_weights()["clinic"]
    assert list(weights.index[weights < 0.5]) == list(NAMES[2 : 2 + len(shifts)])


@pytest.mark.slow
def test_refining_keeps_the_prior_and_the_weights(tolerant):
    refined, (wanted, sound) = (
        tolerant.refine(KEY, progress_bar=False),
        by_quadrature(shifted(20), WILD_SHARE),
    )
    assert_near(refined, wanted, 0.15)
    np.testing.assert_allclose(refined.group_weights()["clinic"], sound, atol=0.02)


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_without_the_option_a_note_names_the_group_and_the_option(centred):
    with pytest.warns(findings.OutlyingGroup):
        posterior = fit(clinics, CLINIC, pd.Series(shifted(20), NAMES[CLINIC]), centred=centred)
    (note,) = posterior.notes
    assert (
        note.code == "OutlyingGroup" and "group C of 'clinic'" in note and "outlying_groups='clinic'" in note
    )
    assert not fit(clinics, CLINIC, pd.Series(CLEAN, NAMES[CLINIC]), centred=centred).notes
    with pytest.raises(GVIError, match="outlying_groups"):
        posterior.group_weights()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.OutlyingGroup")
def test_a_group_whose_rows_are_all_discounted_is_named():
    def tight(clinic, y):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 50)), numpyro.sample("tau", dist.HalfNormal(1))
        with numpyro.plate("clinic", GROUPS):
            effect = numpyro.sample("effect", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(effect[clinic], NOISE), obs=y)

    (note,) = fit(tight, CLINIC, shifted(50), loss=BetaLoss(0.5)).notes
    assert "Every row of group 2 of 'clinic' is discounted" in note and "outlying_groups" in note


@pytest.mark.slow
def test_hundreds_of_groups_of_counts_in_no_plate():
    def rates(group, y):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(2))
        u = numpyro.sample("u", dist.Normal(mu, tau).expand([400]).to_event(1))
        numpyro.sample("y", dist.Poisson(jnp.exp(u[group])), obs=y)

    random, group = np.random.default_rng(0), np.repeat(np.arange(400), 5)
    u = 2 + 0.3 * random.normal(size=400) + 4 * (np.arange(400) < 20)
    posterior = tolerant_fit(group, random.poisson(np.exp(u[group])), model=rates, names="u")
    np.testing.assert_array_equal(np.flatnonzero(posterior.group_weights()["u"] < 0.5), np.arange(20))
    found = posterior.summary(["mu", "tau"])["mean"]
    np.testing.assert_allclose(found, [u[20:].mean(), u[20:].std()], atol=0.025)


@pytest.mark.slow
def test_a_large_coefficient_is_no_outlying_group():
    def ridge(x, y):
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        with numpyro.plate("features", 10):
            b = numpyro.sample("b", dist.Normal(0, tau))
        numpyro.sample("y", dist.Normal(x @ b, 1), obs=y)

    x = np.random.default_rng(0).normal(size=(100, 11))
    assert not fit(ridge, x[:, :10], 20 * x[:, 0] + x[:, 10]).notes


@pytest.mark.slow
def test_varying_slopes_with_dirty_rows_too():
    def growth(clinic, x, y):
        centre = numpyro.sample("centre", dist.Normal(0, 10).expand([2]).to_event(1))
        spread = numpyro.sample("spread", dist.HalfNormal(5).expand([2]).to_event(1))
        root = spread[:, None] * numpyro.sample("root", dist.LKJCholesky(2, 2))
        with numpyro.plate("clinic", 20):
            own = numpyro.sample("own", dist.MultivariateNormal(centre, scale_tril=root))
        numpyro.sample("y", dist.Normal(own[clinic, 0] + own[clinic, 1] * x, NOISE), obs=y)

    random, clinic = np.random.default_rng(0), np.repeat(np.arange(20), 15)
    own, x = random.normal(size=(20, 2)), random.normal(size=300)
    own[4, 1] = 25
    y = (
        own[clinic, 0]
        + own[clinic, 1] * x
        + NOISE * random.normal(size=300)
        + 30 * (np.arange(300) % 23 == 0)
    )
    posterior = tolerant_fit(clinic, x, y, model=growth, loss=BetaLoss(0.3))
    assert np.flatnonzero(posterior.group_weights()["clinic"] < 0.5).tolist() == [4]
    found, others = posterior.summary(), np.delete(own[:, 1], 4)
    assert found.loc["spread[1]", "5%"] < others.std(ddof=1) < found.loc["spread[1]", "95%"] < 2
    assert found.loc["centre[1]", "mean"] == pytest.approx(others.mean(), abs=0.15)


def shares(y):
    with numpyro.plate("clinic", len(y)):
        numpyro.sample("y", dist.Categorical(numpyro.sample("p", dist.Dirichlet(jnp.ones(3)))), obs=y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tolerant_fit(CLINIC, CLEAN, names="ward"), r"names \['ward'\].*'clinic'"),
        (
            lambda: tolerant_fit(CLINIC, CLEAN, names="mu"),
            "prior of 'mu'. It needs an unmasked prior for each",
        ),
        (lambda: tolerant_fit(np.arange(3), model=shares), "cannot widen the Dirichlet prior of 'p'"),
        (lambda: tolerant_fit(CLINIC, CLEAN, names=CLINIC), "takes the names of plates"),
        (lambda: tolerant_fit(CLINIC, CLEAN, names={"clinic": "AB"}), "1 labels, but it has 12 groups"),
        (lambda: tolerant_fit(Batches([(CLINIC, CLEAN)], 96)), "Batches"),
        (lambda: fit(clinics, CLINIC, CLEAN, calibrate_by="clinic"), 'needs a loss with weight="calibrated"'),
    ],
)
def test_refusals(call, message):
    with pytest.raises(GVIError, match=message):
        call()


def known_spread(clinic, y):
    mu = numpyro.sample("mu", dist.Normal(0, 50))
    with numpyro.plate("clinic", GROUPS):
        effect = numpyro.sample("effect", dist.Normal(mu, 1))
    numpyro.sample("y", dist.Normal(effect[clinic], NOISE), obs=y)


def pooled(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 50)), 1), obs=y)


def held_out(between, within):
    """Each clinic's joint log density given the others, where all rows are jointly Normal."""
    covariance = 50**2 + between**2 * (CLINIC[:, None] == CLINIC) + within**2 * np.eye(len(CLINIC))

    def log_density(rows):
        return stats.multivariate_normal.logpdf(CLEAN[rows], cov=covariance[np.ix_(rows, rows)])

    return np.array([log_density(CLINIC >= 0) - log_density(group != CLINIC) for group in range(GROUPS)])


def by_group(result):
    return result.loo_i if hasattr(result, "loo_i") else result.elpd_i


@pytest.mark.slow
def test_leaving_out_a_group_integrates_its_effect_out():
    posterior = fit(known_spread, CLINIC, pd.Series(CLEAN, NAMES[CLINIC]))
    found = posterior.loo(KEY, by="clinic", folds=12)
    np.testing.assert_allclose(by_group(found).sel(row=NAMES), held_out(1, NOISE), atol=0.15)
    assert "12 of 12 groups refitted" in found.method
    with pytest.raises(GVIError, match=r"A new group's \['effect'\] are unknown"):
        posterior.loo(KEY, by=NAMES[CLINIC], score=CRPSLoss())
    for by, message in (("ward", "but not of 'ward'"), (NAMES, r"the labels have shape \(12,\)")):
        with pytest.raises(GVIError, match=message):
            posterior.loo(KEY, by=by)


@pytest.mark.slow
def test_leaving_out_groups_that_the_model_does_not_know():
    found = fit(pooled, CLEAN).loo(KEY, by=NAMES[CLINIC], folds=12)
    np.testing.assert_allclose(by_group(found).sel(row=NAMES), held_out(0, 1), atol=0.15)


def test_calibrating_by_group_gives_the_error_of_the_groups_means():
    posterior = fit(pooled, CLEAN, loss=LogLoss("calibrated"), calibrate_by=NAMES[CLINIC])
    wanted = stats.sem(CLEAN.reshape(GROUPS, EACH).mean(1))
    assert posterior.summary().loc["mu", "sd"] == pytest.approx(wanted, rel=0.05)


@pytest.mark.slow
def test_calibrating_by_a_plate_covers_slopes_that_vary_though_the_model_has_one():
    def one_slope(clinic, x, y):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        with numpyro.plate("clinic", 40):
            effect = numpyro.sample("effect", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(effect[clinic] + slope * x, 1), obs=y)

    random, clinic, x = (
        np.random.default_rng(0),
        np.repeat(np.arange(40), 20),
        np.tile(np.linspace(-2, 2, 20), 40),
    )
    y = (random.normal(size=40)[clinic] + (2 + random.normal(size=40)[clinic]) * x) + random.normal(size=800)
    slopes = np.polyfit(x[:20], y.reshape(40, 20).T, 1)[0]
    posterior = fit(one_slope, clinic, x, y, loss=LogLoss("calibrated"), calibrate_by="clinic")
    assert posterior.summary().loc["slope", "sd"] == pytest.approx(stats.sem(slopes), rel=0.1)
