"""Bad covariates, and outliers that take a fit over."""

import re

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import interpolate, special

from numpyro_gvi import BetaLoss, GammaLoss, findings
from numpyro_gvi.robust.surprise import too_rare
from tests.models import KEY, STARS, design, fit, poisson_regression, regression

slow = pytest.mark.slow


def discounted(posterior):
    return np.flatnonzero(posterior.observation_weights()["y"] < 0.1).tolist()


def printed(posterior):
    return " ".join(str(posterior).split())


def coded(rows, columns, first):
    random = np.random.default_rng(0)
    x, b = random.normal(size=(rows, columns)), np.r_[first, random.normal(size=columns - 1)]
    y = x @ b + 0.5 * random.normal(size=rows)
    x[: rows // 20, 0] = -9999
    return x, y


@pytest.mark.parametrize(
    ("rows", "columns"), [(500, 40), pytest.param(2000, 200, marks=slow), pytest.param(3000, 400, marks=slow)]
)
def test_a_code_for_a_missing_covariate_is_discounted(rows, columns):
    posterior = fit(regression, *coded(rows, columns, 2.0), loss=BetaLoss(0.5))
    assert posterior.sample(KEY, 500)["b"][:, 0].mean() == pytest.approx(2, abs=0.08)
    assert set(range(rows // 20)) <= set(discounted(posterior)) and len(discounted(posterior)) < rows / 18
    assert "Discounted, with unusual covariates: rows 0, 1, 2" in printed(posterior) and not posterior.notes


def test_rows_that_pin_a_coefficient_are_named():
    """No other rows can tell 0.01 from 0, so the coded rows fit, and seem to know it to five digits."""
    with pytest.warns(findings.DecisiveRows, match=r"b\[0\] rests almost wholly on rows 0, 1, 2"):
        fit(regression, *coded(500, 40, 0.01), loss=BetaLoss(0.5))


def logistic(x, y):
    sample("y", dist.Bernoulli(logits=x @ sample("b", dist.Normal(0, 5).expand([3]))), obs=y)


def labelled(seed, wrong):
    random = np.random.default_rng(seed)
    x = design(*random.normal(size=(2, 400)))
    y = 1 * (random.random(400) < special.expit(x @ [0.3, 1.5, -1]))
    x[:wrong, 1], y[:wrong] = 4 + x[:wrong, 1] / 2, 0
    return x, y


def test_mislabelled_rows_of_high_leverage_lose_their_weight():
    x, y = labelled(0, 40)
    posterior = fit(logistic, x, y, loss=BetaLoss(0.25))
    slope = posterior.summary().loc["b[1]"]
    assert slope["mean"] == pytest.approx(1.5, abs=2 * slope["sd"]) and slope["sd"] < 0.3
    assert set(np.flatnonzero((y == 0) & (x @ [0.3, 1.5, -1] > 5))) <= set(discounted(posterior))
    assert "unusual covariates disagree with the others" in printed(posterior)


@slow
@pytest.mark.parametrize("skew", [False, True])
def test_unusual_covariates_that_agree_keep_their_weight(skew):
    guarded = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        x = design(*(random.lognormal if skew else random.normal)(size=(2, 400)))
        y = 1 * (random.random(400) < special.expit(x @ [0.3, 0.5, -0.4]))
        guarded.append("disagree" in printed(fit(logistic, x, y, loss=BetaLoss(0.25))))
    assert sum(guarded) <= 1


@slow
@pytest.mark.parametrize("loss", [BetaLoss(0.3), GammaLoss(0.3)], ids=str)
def test_counts_with_a_wrong_covariate(loss):
    random = np.random.default_rng(0)
    x = design(random.normal(size=300))
    y = random.poisson(np.exp(x @ [0.0, 0.7]))
    x[:15, 1] += 8
    posterior = fit(poisson_regression, x, y, loss=loss)
    slope = posterior.summary().loc["b[1]"]
    assert not posterior.notes
    assert slope["mean"] == pytest.approx(0.7, abs=2.5 * slope["sd"]) and slope["sd"] < 0.1


def line():
    random = np.random.default_rng(0)
    x = random.normal(size=200)
    return x, 1 + 2 * x + 0.5 * random.normal(size=200), random


def rival(label, *data, loss):
    with pytest.warns(findings.Breakdown, match="Outliers may have taken over"):
        note = fit(regression, *data, loss=loss).notes[0]
    assert note.code == "Breakdown"
    return [
        float(number)
        for number in re.search(rf"{re.escape(label)} is (\S+), not (\S+?)[;.]\s", note).groups()
    ]


def test_a_cluster_that_captures_the_line_has_its_rival_named():
    x, y, random = line()
    x[:80], y[:80] = random.normal(5, 0.1, 80), random.normal(-5, 0.1, 80)
    assert rival("b[1]", design(x), y, loss=BetaLoss(0.5)) == pytest.approx([2, -1.05], abs=0.15)


def test_a_larger_power_that_finds_another_answer_is_reported():
    x, y, _ = line()
    y[:80] += 10
    assert rival("b[0]", design(x), y, loss=BetaLoss(0.3)) == pytest.approx([1, 4.6], abs=0.15)
    followed = fit(regression, design(x), y, loss=BetaLoss(0.8))
    assert followed.summary().loc["b[0]", "mean"] == pytest.approx(1, abs=0.15) and not followed.notes


def test_the_stars_at_a_small_power_name_the_other_slope():
    assert rival("b[1]", *STARS, loss=BetaLoss(0.25)) == pytest.approx([2.8, -0.35], abs=0.2)


@slow
def test_the_report_names_the_few_rows_that_decide_an_estimate():
    with pytest.warns(findings.Breakdown):
        assert re.search(
            r"Few rows decide b\[.\].* 10, 19, 29, 33 of y",
            printed(fit(regression, *STARS, loss=BetaLoss(0.25))),
        )


@slow
def test_a_level_of_a_balanced_design_is_not_a_few_rows():
    x = np.column_stack([np.ones(200), np.tile([0.0, 1, 2, 3, 20], 40)])
    y = x @ [1, 0.5] + np.random.default_rng(0).normal(size=200)
    assert "Few rows" not in printed(fit(regression, x, y, loss=BetaLoss(0.25)))


@slow
def test_rows_exactly_on_a_line(precision):
    x = np.arange(20.0)
    with pytest.warns(findings.ExactFit, match="All but row 7 of 'y' fit the model exactly"):
        posterior = fit(regression, design(x), np.where(x == 7, 400, 3 + x / 2), loss=BetaLoss(0.5))
    assert posterior.status == "converged" and discounted(posterior) == [7]
    np.testing.assert_allclose(posterior.summary()["mean"][:2], [3, 0.5], atol=2e-3)


@pytest.mark.slow
def test_a_cluster_of_mildly_surprising_labels_never_flattens_the_slope():
    def model(x, y, counted):
        b = numpyro.sample("b", dist.Normal(0, 5).expand([2]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=b[0] + b[1] * x).mask(counted), obs=y)

    shifts, is_wrong = [], np.arange(100) < 10
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=100)
        y = (rng.random(100) < 1 / (1 + np.exp(-1.5 * x))) * ~is_wrong * 1
        x = np.where(is_wrong, 4 + x / 2, x)
        found = fit(model, x, y, np.ones(100, bool), loss=BetaLoss("auto")).summary().loc["b[1]"]
        clean = fit(model, x, y, ~is_wrong).summary().loc["b[1]"]
        shifts.append(abs(found["mean"] - clean["mean"]) / clean["sd"])
    assert np.median(shifts) < 0.3 and max(shifts) < 2


@slow
@pytest.mark.parametrize("seed", range(3))
def test_gross_errors_elsewhere_do_not_decide_whether_a_mild_cluster_counts(seed):
    random = np.random.default_rng(seed)
    code, group = random.choice([0.0, 1, 9], 6000, p=[0.66, 0.315, 0.025]), random.integers(320, size=6000)
    y = random.normal(random.normal(1, 0.5, 320)[group] - 0.6 * (code == 1), 0.85)

    def model(y):
        effect = sample(
            "effect",
            dist.Normal(sample("mu", dist.Normal(0, 10)), sample("tau", dist.HalfNormal())).expand([320]),
        )
        sample(
            "y",
            dist.Normal(
                effect[group] + sample("b", dist.Normal(0, 10)) * code, sample("sigma", dist.HalfNormal())
            ),
            obs=y,
        )

    clean, dirty = (
        fit(model, own, loss=BetaLoss("auto")).summary(["b"]) for own in (y, y + 30 * (np.arange(6000) < 300))
    )
    assert abs(clean["mean"] - dirty["mean"]).item() < 1.5 * clean["sd"].item()


@slow
@pytest.mark.parametrize("rows", [100, 1000])
def test_many_mild_outliers_do_not_hide_each_other(rows):
    """A tenth of the rows are 4 sds too high, which moves the plain intercept by 0.4."""
    shifts, wrong = [], rows // 10
    for random in map(np.random.default_rng, range(8)):
        x = np.c_[np.ones(rows), random.normal(size=rows)]
        y = x.sum(1) + random.normal(size=rows) + 4 * (np.arange(rows) < wrong)
        found = fit(regression, x, y, loss=BetaLoss("auto")).summary().loc["b[0]", "mean"]
        shifts.append(found - np.linalg.lstsq(x[wrong:], y[wrong:])[0][0])
    assert abs(np.mean(shifts)) < 0.1 and max(shifts) < 0.25


def test_rows_that_are_all_a_little_surprising_are_no_outliers():
    assert not too_rare(np.linspace(0.24, 0.25, 25)).any()


@pytest.mark.parametrize("worse", [1e-40, 1e-5])
def test_gross_errors_do_not_make_a_mild_row_an_outlier(worse):
    chances = np.r_[1e-3, np.linspace(0.02, 1, 499)]
    assert np.flatnonzero(too_rare(np.r_[chances, np.full(20, worse)])).tolist() == list(range(500, 520))
    assert np.flatnonzero(too_rare(np.r_[chances, np.full(20, 1e-3)])).tolist() == [0, *range(500, 520)]


@slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("wrong", "factor"), [(1, 100), (3, 20)])
def test_a_spline_under_a_log_link_does_not_take_in_gross_errors(wrong, factor, seed):
    random = np.random.default_rng(seed)
    x, wind = random.uniform(size=120), random.normal(10, 3.5, 120)
    basis = interpolate.BSpline.design_matrix(x, np.r_[0, 0, 0, np.linspace(0, 1, 10), 1, 1, 1], 3).toarray()
    y = random.gamma(5, np.exp(4 + np.sin(3 * x) - 0.06 * wind) / 5)

    def model(y):
        steps = sample("steps", dist.Normal().expand([12])) * sample("tau", dist.HalfNormal())
        level = sample("a", dist.Normal(3, 3)) + sample("b", dist.Normal()) * wind + basis @ jnp.cumsum(steps)
        shape = sample("shape", dist.LogNormal(1, 1))
        sample("y", dist.Gamma(shape, shape / jnp.exp(level)), obs=y)

    clean, dirty = (
        fit(model, y),
        fit(model, y * np.where(np.arange(120) < wrong, factor, 1), loss=BetaLoss("auto")),
    )
    clean, found = (own.summary(["tau", "b", "shape"]) for own in (clean, dirty))
    assert discounted(dirty) == [*range(wrong)] and np.all(abs(found["mean"] - clean["mean"]) < clean["sd"])


def mistyped(seed, rows, slope, share, size):
    """Errors in a covariate whose slope is too weak to make their rows gross outliers. And the sound rows."""
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    y, is_sound = 1 + slope * x + random.normal(size=rows), np.arange(rows) >= share * rows
    return x + size * random.choice([-1, 1], rows) * ~is_sound, y, is_sound


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 5))])
@pytest.mark.parametrize(("share", "size"), [(0.05, 20), pytest.param(0.15, 60, marks=slow)])
def test_wrong_covariates_do_not_hold_a_weak_slope_at_zero(seed, share, size):
    x, y, is_sound = mistyped(seed, 400, 0.5, share, size)
    posterior = fit(regression, design(x), y, loss=BetaLoss("auto"))
    slopes, sd = posterior.sample(KEY, 2000)["b"][:, 1], 1 / np.sqrt(is_sound.sum())
    assert not posterior.notes and abs(slopes.mean() - np.polyfit(x[is_sound], y[is_sound], 1)[0]) < 1.5 * sd
    assert 0.85 < slopes.std() / sd < 1.4


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_skewed_covariate_keeps_its_rows_though_the_line_is_bent(seed):
    random = np.random.default_rng(seed)
    x = np.exp(random.normal(size=2000))
    assert (
        len(
            discounted(
                fit(regression, design(x), 0.3 * np.log(x) + random.normal(size=2000), loss=BetaLoss("auto"))
            )
        )
        < 5
    )


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_collapsed_minimum_lends_the_start_nothing(seed):
    def shares(x, y):
        mean = 1 / (1 + jnp.exp(-x @ sample("b", dist.Normal(0, 3).expand([5]))))
        size = sample("size", dist.Gamma(1, 0.01))
        sample("y", dist.Beta(mean * size, (1 - mean) * size), obs=y)

    random = np.random.default_rng(seed)
    x = np.c_[np.ones(200), random.normal(size=(200, 4))]
    mean = special.expit(x @ [1.5, 0.3, 0.2, 0, 0.4])
    y, is_wrong = random.beta(60 * mean, 60 * (1 - mean)), random.random(200) < 0.12
    posterior = fit(shares, x, np.where(is_wrong, y / 100, y), loss=BetaLoss("auto"))
    assert discounted(posterior) == np.flatnonzero(is_wrong).tolist()
