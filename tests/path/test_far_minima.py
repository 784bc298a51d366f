"""A fit does not stay where only a prior holds a latent, if the data hold it elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro.infer.autoguide import AutoMultivariateNormal
from scipy import optimize, special

from numpyro_gvi import GVI, Batches, BetaLoss, findings
from tests.models import KEY

NOISE = np.random.default_rng(0).normal(size=(5, 300))


def observe(mean, y):
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfCauchy(1))), obs=y)


def linear(x, y):
    observe(x @ numpyro.sample("b", dist.Cauchy(0, 2.5).expand([x.shape[1]])), y)


def decay(seconds, y):
    top, rate = numpyro.sample("top", dist.Normal(0, 10)), numpyro.sample("rate", dist.Exponential())
    observe(top * jnp.exp(-rate * seconds) + numpyro.sample("floor", dist.Normal(0, 10)), y)


def growth(years, y):
    middle, width = (
        numpyro.sample("middle", dist.Normal(0, 1000)),
        numpyro.sample("width", dist.HalfCauchy(5)),
    )
    observe(numpyro.sample("top", dist.HalfCauchy(10)) * jax.nn.sigmoid((years - middle) / width), y)


def agrees(posterior, names, least_squares):
    found = posterior.summary().loc[names]
    assert not posterior.notes
    np.testing.assert_allclose((found["mean"] - least_squares) / found["sd"], 0, atol=0.6)


@pytest.mark.parametrize("offset", [0, 30], ids=["centred", "nearly the intercept"])
def test_a_tiny_covariate_gets_its_vast_coefficient_under_a_cauchy_prior(offset):
    x = np.column_stack([np.ones(300), NOISE[0], 1e-4 * (offset + NOISE[1])])
    y = x @ [1, 2, 1e4] + NOISE[2]
    agrees(GVI(linear).fit(KEY, x, y), ["b[0]", "b[1]", "b[2]"], np.linalg.lstsq(x, y)[0])


@pytest.mark.parametrize(
    "how", ["plain", *(pytest.param(own, marks=pytest.mark.slow) for own in ("robust", "own guide"))]
)
def test_a_rate_is_found_whose_curve_has_died_away_all_over_its_prior(how):
    def curve(seconds, top, rate, floor):
        return top * np.exp(-rate * seconds) + floor

    seconds, is_wrong = np.linspace(1e4, 1e6, 300), (np.arange(300) % 20 == 7) & (how == "robust")
    y = curve(seconds, -5, 5e-6, 1) + 0.3 * NOISE[0] + 40 * is_wrong
    options = {"robust": {"loss": BetaLoss("auto")}, "own guide": {"guide": AutoMultivariateNormal(decay)}}
    best = optimize.curve_fit(curve, seconds[~is_wrong], y[~is_wrong], [-5, 5e-6, 1])[0]
    agrees(GVI(decay, **options.get(how, {})).fit(KEY, seconds, y), ["top", "rate", "floor"], best)


@pytest.mark.slow
def test_a_midpoint_is_found_in_a_narrow_part_of_its_prior():
    def curve(years, middle, width, top):
        return top * special.expit((years - middle) / width)

    years = np.linspace(1950, 2020, 300)
    y = curve(years, 1990, 5, 50) + NOISE[0]
    best = optimize.curve_fit(curve, years, y, [1990, 5, 50])[0]
    agrees(GVI(growth).fit(KEY, years, y), ["middle", "width", "top"], best)


def test_groups_do_not_stand_in_for_an_intercept_with_a_heavy_tailed_prior():
    def model(y):
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        effects = tau * numpyro.sample("effects", dist.Normal().expand([400]))
        observe(numpyro.sample("mean", dist.StudentT(3, 0, 10)) + effects, y)

    random = np.random.default_rng(0)
    y = 3e5 + 5e4 * random.normal(size=400) + 2e4 * random.normal(size=(5, 400))
    agrees(GVI(model).fit(KEY, y), ["mean"], y.mean())


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, BetaLoss("auto")], ids=["plain", "robust"])
def test_a_far_minimum_of_like_mass_gets_a_note(loss):
    x = 1e-4 * (NOISE[0] / NOISE[0].std())[:, None]
    rest = NOISE[1] - x @ np.linalg.lstsq(x, NOISE[1])[0]
    slopes = np.sinh(np.linspace(-12, 12, 4001))

    def mass_afar(slope):
        squares = np.sum((rest[:, None] + x * (slope - slopes)) ** 2, 0)
        mass = special.softmax(-150 * np.log(squares) - np.log(6.25 + slopes**2) + np.log1p(slopes**2) / 2)
        return mass[slopes > 300].sum()

    slope = optimize.brentq(lambda slope: mass_afar(slope) - 0.5, 1e3, 1e4)
    with pytest.warns(findings.RivalMinimum, match=r"b\[0\]"):
        GVI(linear, loss=loss).fit(KEY, x, rest + slope * x[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("is_dirty", [False, True])
def test_a_narrow_peak_is_found_anywhere_under_a_vague_prior(is_dirty):
    def spectrum(lengths, y):
        centre, width = (
            numpyro.sample("centre", dist.Normal(0, 1000)),
            numpyro.sample("width", dist.HalfNormal(10)),
        )
        observe(
            numpyro.sample("top", dist.HalfNormal(10)) * jnp.exp(-(((lengths - centre) / width) ** 2) / 2), y
        )

    def curve(lengths, centre, width, top):
        return top * np.exp(-(((lengths - centre) / width) ** 2) / 2)

    lengths, is_wrong = np.linspace(400, 700, 300), is_dirty & (np.arange(300) % 30 == 17)
    gvi = GVI(spectrum, loss=BetaLoss("auto")) if is_dirty else GVI(spectrum)
    for truth in ([589, 4, 3], [486, 6, 2], [656, 5, 8]):
        y = curve(lengths, *truth) + 0.3 * NOISE[0] + 30 * is_wrong
        best = optimize.curve_fit(curve, lengths[~is_wrong], y[~is_wrong], truth)[0]
        agrees(gvi.fit(KEY, lengths, y), ["centre", "width", "top"], best)


def test_a_step_is_found_far_out_in_a_heavy_tailed_prior():
    def model(years, y):
        low, rise = (numpyro.sample(name, dist.Normal(0, 20)) for name in ("low", "rise"))
        observe(low + rise * jax.nn.sigmoid(years - numpyro.sample("middle", dist.Cauchy(0, 100))), y)

    def curve(years, low, rise, middle):
        return low + rise * special.expit(years - middle)

    years = np.linspace(1950, 2020, 300)
    y = curve(years, 10, 5, 1985) + NOISE[0]
    best = optimize.curve_fit(curve, years, y, [10, 5, 1985])[0]
    agrees(GVI(model).fit(KEY, years, y), ["low", "rise", "middle"], best)


@pytest.mark.parametrize(
    "how",
    ["plate", *(pytest.param(own, marks=pytest.mark.slow) for own in ("own guide", "stream", "papers"))],
)
def test_a_vast_coefficient_is_found_from_minibatches_and_without_screening(how):
    def subsampled(x, y):
        b = numpyro.sample("b", dist.Cauchy(0, 2.5).expand([2]))
        sigma = numpyro.sample("sigma", dist.HalfCauchy(1))
        with numpyro.plate("rows", len(y), subsample_size=100) as rows:
            numpyro.sample("y", dist.Normal(jnp.asarray(x)[rows] @ b, sigma), obs=jnp.asarray(y)[rows])

    x = np.column_stack([np.ones(300), 1e-4 * NOISE[1]])
    y = x @ [1, 1e4] + NOISE[2]
    gvi, args = {
        "plate": (GVI(subsampled), (x, y)),
        "own guide": (GVI(subsampled, AutoMultivariateNormal(subsampled)), (x, y)),
        "stream": (GVI(linear), (Batches(list(zip(np.split(x, 3), np.split(y, 3), strict=True)), 300),)),
        "papers": (GVI(linear, loss=BetaLoss(0.05, weight=1.0)), (x, y)),
    }[how]
    agrees(gvi.fit(KEY, *args), ["b[0]", "b[1]"], np.linalg.lstsq(x, y)[0])


@pytest.mark.parametrize("rate", [2e-3, *(pytest.param(own, marks=pytest.mark.slow) for own in (1e-4, 3e3))])
def test_a_solver_without_a_limit_finds_a_rate_in_another_unit(rate):
    def model(times, y):
        top, rate = numpyro.sample("top", dist.Normal(100, 50)), numpyro.sample("rate", dist.LogNormal())
        observe(odeint(lambda state, _, rate: -rate * state, top, times, rate, rtol=1e-5, atol=1e-5), y)

    def curve(times, top, rate):
        return top * np.exp(-rate * times)

    times = np.linspace(0, 3 / rate, 60)
    y = curve(times, 100, rate) + NOISE[0, :60]
    agrees(
        GVI(model).fit(KEY, times, y), ["top", "rate"], optimize.curve_fit(curve, times, y, [100, rate])[0]
    )
