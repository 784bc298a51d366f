"""A fit to batches from an iterable is the fit to all the rows."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal
from scipy.special import softmax

from numpyro_gvi import GVI, Batches, BetaLoss, GVIError, GVIWarning, LogLoss
from tests.models import KEY, fit, normal_mean, quiet_fit

SIZE = 500
DATA = np.random.default_rng(0).normal(1, 1, SIZE)


class Loader:
    """Shuffles at each pass, reuses its buffer, and ends on a short batch."""

    def __init__(self, rows, item=lambda batch: batch):
        self.rows, self.item, self.random = rows, item, np.random.default_rng(0)

    def __iter__(self):
        order, buffer = self.random.permutation(len(self.rows)), np.empty(64)
        for part in np.split(order, range(64, len(order), 64)):
            buffer[: len(part)] = self.rows[part]
            yield self.item(buffer[: len(part)])


def plated(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    with numpyro.plate("rows", SIZE, subsample_size=len(y)):
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def scaled(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    with numpyro.handlers.scale(scale=SIZE / len(y)):
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def with_factors(y):
    mu = numpyro.sample("mu", dist.Normal(0, 2**0.5))
    numpyro.factor("rest of the prior", -(mu**2) / 4)
    numpyro.factor("likelihood", dist.Normal(mu, 1).log_prob(y).sum())


@pytest.mark.parametrize(
    ("model", "item"),
    [
        (normal_mean, lambda y: y),
        (plated, lambda y: [y]),
        (scaled, lambda y: {"y": y}),
        (with_factors, lambda y: (y,)),
    ],
)
def test_each_row_counts_once_however_the_model_is_written(model, item):
    posterior, sd = fit(model, Batches(Loader(DATA, item), SIZE)), (SIZE + 1) ** -0.5
    assert posterior.status == "converged"
    assert posterior.params["auto_loc"][0] == pytest.approx(DATA.sum() / (SIZE + 1), abs=0.05 * sd)
    assert posterior.params["auto_scale_tril"][0, 0] == pytest.approx(sd, rel=0.03)


@pytest.mark.slow
def test_a_robust_fit_to_a_memory_map(tmp_path):
    dirty = np.where(np.arange(SIZE) % 10 == 0, 50, DATA)
    np.save(tmp_path / "y.npy", dirty)
    posterior = fit(normal_mean, Batches(Loader(np.load(tmp_path / "y.npy", "r")), SIZE), loss=BetaLoss(0.5))
    wanted = fit(normal_mean, dirty, loss=BetaLoss(0.5)).summary()
    np.testing.assert_allclose(posterior.summary(), wanted, atol=0.05 * wanted.loc["mu", "sd"])
    assert list(posterior.observation_weights(np.array([1, 50]))["y"] < 0.1) == [False, True]
    for report in (posterior.observation_weights, lambda: posterior.adversary(KEY)):
        with pytest.raises(GVIError, match="needs all the rows"):
            report()


def test_an_iterator_that_runs_out_is_not_called_converged():
    with pytest.warns(GVIWarning, match="batches ran out"):
        posterior = fit(normal_mean, Batches(iter(Loader(DATA)), SIZE))
    assert (posterior.status, len(posterior.losses)) == ("max_steps", SIZE // 64)


def test_a_fit_that_has_not_seen_every_row_is_not_called_converged():
    with pytest.warns(GVIWarning, match="max_steps"):
        fit(normal_mean, Batches([np.zeros(64)] * 4000, 64 * 4000), max_steps=3000)


def test_a_missing_value_in_a_later_batch_is_named():
    batches = [DATA[:64], np.where(np.arange(64) == 5, np.nan, DATA[:64])]
    with pytest.warns(GVIWarning, match="batch of step 2.*'y' is NaN or infinite in row 5"):
        assert fit(normal_mean, Batches(batches, 128)).status == "diverged"


def local(y):
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(0, 1)), 1), obs=y)


@pytest.mark.parametrize(
    ("model", "batches", "options", "message"),
    [
        (normal_mean, Batches([], 5), {}, "gave no batch"),
        (normal_mean, Batches(Loader(DATA), 5000), {}, "ended after 500 rows, but size is 5,000"),
        (normal_mean, Batches([(DATA, DATA[1:])], SIZE), {}, "equally many rows"),
        (normal_mean, Batches([DATA[:64], DATA[:64, None]], 128), {}, "Batch 1 differs"),
        (normal_mean, Batches(Loader(DATA), SIZE), {"loss": LogLoss("calibrated")}, "on a sample"),
        (normal_mean, Batches(Loader(DATA), SIZE), {"loss": LogLoss(np.ones(64))}, "weight for each row"),
        (lambda y: normal_mean(np.asarray(y)), Batches(Loader(DATA), SIZE), {}, "with NumPy"),
        (plated, Batches(Loader(DATA), 501), {}, "takes 64 of 500 rows"),
        (local, Batches(Loader(DATA), SIZE), {}, "'z' has a value for each row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_batches_are_refused(model, batches, options, message):
    with pytest.raises(GVIError, match=message):
        fit(model, batches, **options)


def test_only_fit_takes_batches():
    with pytest.raises(GVIError, match="only in fit"):
        GVI(normal_mean).run(KEY, 10, Batches([DATA], SIZE))


def hierarchy(groups, scale=lambda rows: 1.0):
    def model(group, y=None):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("tau", dist.HalfNormal(5))
        effect = numpyro.sample("effect", dist.Normal(0, 1).expand([groups]))
        with numpyro.handlers.scale(scale=scale(len(group))):
            numpyro.sample("y", dist.Normal(mu + tau * effect[group], 1), obs=y)

    return model


def grouped_rows(groups, size=5000):
    random = np.random.default_rng(0)
    group = random.permutation(np.arange(size) % groups)
    return group, random.normal(random.normal(3, 1, groups)[group])


class Drawn:
    """Five batches of new rows at each pass."""

    def __init__(self, columns, count=5000, replace=False):
        self.columns, self.draw = columns, partial(np.random.default_rng(0).choice, 5000, count, replace)

    def __iter__(self):
        return ([column[rows] for column in self.columns] for rows in np.split(self.draw(), 5))


@pytest.mark.parametrize(
    ("groups", "scale"),
    [(25, lambda rows: 1.0), pytest.param(250, lambda rows: 5000 / rows, marks=pytest.mark.slow)],
)
def test_a_hierarchy_has_the_widths_that_all_its_rows_give(groups, scale):
    group, y = grouped_rows(groups)
    posterior = fit(hierarchy(groups, scale), Batches(Drawn((group, y)), len(y)))
    # By quadrature over tau, with the centre and the effects integrated out.
    means, tau = np.bincount(group, y) * groups / len(y), np.linspace(0.3, 3, 2000)
    variance = tau**2 + groups / len(y)
    log_mass = -(groups - 1) / 2 * np.log(variance) - groups * means.var() / 2 / variance - tau**2 / 50
    mass = softmax(log_mass)
    expected = [(mass @ variance / groups) ** 0.5, (mass @ tau**2 - (mass @ tau) ** 2) ** 0.5]
    assert posterior.summary().loc[["mu", "tau"], "sd"].tolist() == pytest.approx(expected, rel=0.15)
    assert posterior.notes == []
    with pytest.raises(GVIError, match="read them as Batches"):
        posterior.observation_weights()


@pytest.mark.parametrize(
    ("loader", "scale"),
    [
        (partial(Drawn, replace=True), lambda rows: 1.0),
        (partial(Drawn, count=4500), lambda rows: 1.0),
        (lambda columns: iter(Drawn(columns)), lambda rows: 1.0),
        (Drawn, lambda rows: 5.0),
    ],
    ids=["with replacement", "rows dropped", "one pass", "a fixed scale"],
)
def test_a_hierarchy_whose_batches_cannot_be_joined_is_refused(loader, scale):
    with pytest.raises(GVIError, match=r"'effect'.*as arrays.*AutoNormal"):
        fit(hierarchy(25, scale), Batches(loader(grouped_rows(25)), 5000))


@pytest.mark.slow
def test_a_hierarchy_too_large_to_join_is_refused_at_once_and_predicts_with_a_guide():
    model, (group, y) = hierarchy(25), grouped_rows(25)
    with pytest.raises(GVIError, match="AutoNormal"):
        fit(model, Batches(Drawn((group, y)), 10**9))
    # Its predictions are right long before tau has crawled along its ridge.
    own = quiet_fit(model, Batches(Drawn((group, y), replace=True), 5000), guide=AutoNormal(model))
    predicted = own.predict(KEY, group, num_samples=200)["y"].mean(0)
    assert np.std(predicted - y) == pytest.approx(1, abs=0.05)
