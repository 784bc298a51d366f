"""Among many rows, a slightly wrong cut between sound rows and outliers moves a scale by many sds."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

from numpyro_gvi import BetaLoss
from numpyro_gvi.robust import screening
from tests.models import fit, regression


def visits(person, y):
    own = sample("tau", dist.HalfNormal(2)) * sample("z", dist.Normal().expand([person.max() + 1]))
    mean = jnp.exp(sample("a", dist.Normal(0, 3)) + own[person])
    sample("y", dist.NegativeBinomial2(mean, sample("shape", dist.Gamma(2, 0.5))), obs=y)


def shifts(posterior, standard, names):
    found, wanted = posterior.summary(names), standard.summary(names)
    return np.abs(found["mean"] - wanted["mean"]) / wanted["sd"]


@pytest.mark.slow
@pytest.mark.parametrize(("share", "seed"), [(0, 0), (0.05, 1)])
def test_overdispersed_counts_keep_their_tail(share, seed):
    random, person = np.random.default_rng(seed), np.arange(18_000) % 6000
    y = random.poisson(np.exp(0.5 + random.normal(size=6000))[person] * random.exponential(size=len(person)))
    is_wrong = random.random(len(y)) < share
    posterior = fit(visits, person, y + 1000 * is_wrong, loss=BetaLoss("auto"))
    assert shifts(posterior, fit(visits, person[~is_wrong], y[~is_wrong]), ["a", "tau", "shape"]).max() < 1
    assert not posterior.notes


def heavy_tailed(rows):
    random = np.random.default_rng(0)
    x = np.c_[np.ones(rows), random.normal(size=rows)]
    return x, x.sum(1) + random.standard_t(3, rows)


def sound_fits(monkeypatch):
    """The last round of each screening."""
    found, iterated = [], screening._iterated
    monkeypatch.setattr(screening, "_iterated", lambda *args: found.append(iterated(*args)) or found[-1])
    return found


@pytest.mark.slow
def test_gross_errors_do_not_move_the_cut_in_a_heavy_tail(monkeypatch):
    (x, y), found = heavy_tailed(44_000), sound_fits(monkeypatch)
    fit(regression, x[:40_000], y[:40_000], loss=BetaLoss("auto"))
    fit(regression, x, y + 1000 * (np.arange(len(y)) >= 40_000), loss=BetaLoss("auto"))
    alone, among_gross = (own.outliers["y"][:40_000] for own in found)
    assert alone.sum() > 300 and np.sum(alone != among_gross) < 0.1 * alone.sum()


@pytest.mark.slow
def test_rounds_without_a_fit_end_where_fits_would(monkeypatch):
    (x, y), found = heavy_tailed(40_000), sound_fits(monkeypatch)
    fit(regression, x, y, loss=BetaLoss("auto"))
    monkeypatch.setattr(screening, "_drifted", lambda found, _: found.weights)
    fit(regression, x, y, loss=BetaLoss("auto"))
    drifted, fitted = (own.outliers["y"] for own in found)
    assert fitted.sum() > 300 and np.sum(drifted != fitted) < 0.05 * fitted.sum()
