"""Gross errors in rows that each have an effect of their own, which could take them in."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_gvi import GVI, BetaLoss, GammaLoss
from numpyro_gvi.robust import defend, rules


def effects(count, centred):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(2))
    if centred:
        return numpyro.sample("effect", dist.Normal(mu, tau).expand([count]))
    return mu + tau * numpyro.sample("z", dist.Normal().expand([count]))


def counts(size, y, centred):
    numpyro.sample("y", dist.Poisson(size * jnp.exp(effects(len(y), centred))), obs=y)


def studies(size, y, centred):
    numpyro.sample("y", dist.Normal(effects(len(y), centred), 0.3 * size), obs=y)


def summary(model, *data, **objective):
    posterior = GVI(model, **objective).fit(jax.random.key(0), *data, progress_bar=False)
    assert not posterior.notes
    return posterior.summary(["mu", "tau"]), posterior.loss


@pytest.mark.slow
@pytest.mark.parametrize("rows", [60, 500])
@pytest.mark.parametrize(("centred", "loss"), [(True, BetaLoss("auto")), (False, GammaLoss("auto"))], ids=str)
@pytest.mark.parametrize("model", [counts, studies])
def test_they_do_no_more_harm_than_missing_rows(model, centred, loss, rows):
    wrong = rows // 20
    for seed in range(3):
        random = np.random.default_rng(seed)
        size, effect = np.exp(0.4 * random.normal(size=rows)), 2 + 0.6 * random.normal(size=rows)
        y = random.poisson(size * np.exp(effect)) if model is counts else random.normal(effect, 0.3 * size)
        y[:wrong] += 5 * np.ptp(y)
        found, chosen = summary(model, size, y, centred, loss=loss)
        sound = summary(model, size[wrong:], y[wrong:], centred, loss=chosen)[0]
        assert np.all(np.abs(found["mean"] - [2, 0.6]) < 3 * found["sd"])
        assert np.all(np.abs(found["mean"] - sound["mean"]) < sound["sd"])
        np.testing.assert_allclose(found["sd"], sound["sd"], rtol=0.25)


def test_a_row_left_out_has_no_weight_though_the_last_test_cleared_it(monkeypatch):
    kept = []

    def after_clearing(objective, found, *rest):
        found.outliers["y"][0] = False
        kept.append(rules.rules_for(objective, found, *rest))
        return kept[-1]

    monkeypatch.setattr(defend, "rules_for", after_clearing)
    y = np.r_[30.0, np.random.default_rng(0).normal(2, 0.7, 39)]
    summary(studies, np.ones(40), y, True, loss=BetaLoss(0.5))
    np.testing.assert_array_equal(kept[0]["ordinary"]["y"], np.arange(40) > 0)


def horseshoe(x, y):
    local = numpyro.sample("local", dist.HalfCauchy(1).expand([x.shape[1]]))
    b = numpyro.sample("z", dist.Normal().expand([x.shape[1]])) * local
    b *= numpyro.sample("tau", dist.HalfCauchy(0.1))
    numpyro.sample("y", dist.Normal(x @ b, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_latents_that_multiply_do_not_excuse_gross_errors(seed):
    random = np.random.default_rng(seed)
    x, noise, is_wrong = random.normal(size=(100, 40)), random.normal(size=100), np.arange(100) < 14
    y = x[:, :3] @ [3, -2, 1.5] + noise + 40 * is_wrong
    gvi = GVI(horseshoe, loss=BetaLoss("auto"))
    posterior = gvi.fit(jax.random.key(0), x, y, progress_bar=False)
    np.testing.assert_array_equal(posterior.observation_weights()["y"] < 0.01, is_wrong)
    assert posterior.summary(["sigma"])["mean"].item() == pytest.approx(noise[~is_wrong].std(), rel=0.2)
