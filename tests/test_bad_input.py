"""Bad input gets an error before the first step that names the site and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoNormal

from numpyro_gvi import (
    GVI,
    BetaLoss,
    GeneralizedELBO,
    GVIError,
    GVIWarning,
    LogLoss,
    Renyi,
    Simulator,
    Unnormalized,
)
from numpyro_gvi.problem.binding import bind_program
from tests.models import EPILEPSY, KEY, PHONES, Y, fit, normal_mean, poisson_regression, regression

X, CALLS = PHONES


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


def observing(likelihood):
    def model(y):
        numpyro.sample("y", likelihood(numpyro.sample("mu", dist.Normal(0, 1))), obs=y)

    return model


def masked_covariate(x):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(mu * x, 1).mask(np.array([True, False])), obs=jnp.ones(2))


class Unsupported(dist.Distribution):
    def log_prob(self, value):
        return -(value**2)


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (regression, (X, changed(CALLS, [3, 7], np.nan)), {}, "'y' is NaN or infinite in rows 3, 7. Drop"),
        (
            regression,
            (changed(X, (5, 1), np.nan), CALLS),
            {},
            "'y' has a likelihood whose parameters are NaN in row 5",
        ),
        (
            masked_covariate,
            (np.array([1, np.nan]),),
            {},
            "'y' has a likelihood whose parameters are NaN in row 1",
        ),
        (
            poisson_regression,
            (EPILEPSY[0], changed(EPILEPSY[1], 2, -1)),
            {},
            "'y' is outside the support .* row 2",
        ),
        (
            poisson_regression,
            (EPILEPSY[0], changed(EPILEPSY[1], 4, 2.5)),
            {},
            "'y' is outside the support .* row 4",
        ),
        (regression, (X, pd.Series(changed(CALLS, 3, np.nan), range(1950, 1974))), {}, "in row 1953. Drop"),
        (
            normal_mean,
            (pd.Series([0, 0, np.nan, 0], pd.date_range("2024-01-01", periods=4)),),
            {},
            "in row 2024-01-03. Drop",
        ),
        (
            observing(lambda mu: dist.DirichletMultinomial(jnp.exp(mu) * np.ones(2), validate_args=False)),
            (pd.DataFrame([[1, 0], [2, 3]], ["a", "b"]),),
            {"loss": BetaLoss(0.5)},
            "'y' does not sum to its total_count in row b",
        ),
        (regression, (X, CALLS[:, None]), {}, r"'y' observes data of shape \(24, 1\).*ravel"),
        (regression, (X, CALLS[:-1]), {}, r"'y' observes data of shape \(23,\)"),
        (regression, (X,), {}, "no observed site.*'y'"),
        (
            regression,
            (X, CALLS),
            {"loss": {"z": LogLoss()}},
            r"names 'z', but the observed sites are \['y'\]",
        ),
        (
            normal_mean,
            (Y,),
            {"guide": AutoDelta(normal_mean), "divergence": Renyi(0.5)},
            "at 'mu': the guide is a point mass.*AutoNormal",
        ),
        (normal_mean, (Y,), {"guide": lambda y: None}, "'mu' is not in the guide"),
        (normal_mean, (Y,), {"guide": AutoNormal}, "must be a function or a guide object"),
        (normal_mean, (Y,), {"init_params": {"loc": 0.0}}, r"init_params names \['loc'\]"),
        (normal_mean, (Y,), {"max_steps": 0}, "max_steps must be a positive integer"),
        (normal_mean, (Y,), {"key": 0}, "must be a PRNG key"),
        (normal_mean, (Y,), {"loss": BetaLoss}, "not the class"),
        (normal_mean, (Y,), {"loss": LogLoss([1, 2])}, "'y' has rows of shape"),
        (
            observing(lambda mu: dist.Normal(mu, 1).expand([4]).to_event(1)),
            (Y,),
            {"loss": BetaLoss(0.5)},
            "'y'.*to_event",
        ),
        (
            observing(lambda mu: dist.RightCensoredDistribution(dist.Poisson(mu**2), Y > 0)),
            (np.arange(4),),
            {"loss": BetaLoss(0.5)},
            "'y' censors a Poisson",
        ),
        (
            observing(lambda mu: Unnormalized(lambda y, mu: -((y - mu) ** 2), mu)),
            (Y,),
            {},
            "'y' has no normaliser",
        ),
        (observing(lambda mu: Simulator(lambda key, mu: mu, mu)), (Y,), {}, "'y' can only be sampled"),
        (observing(lambda mu: Unsupported()), (Y,), {}, "'y' declares no support"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_bad_input_is_refused(model, args, options, message):
    with pytest.raises(GVIError, match=message):
        fit(model, *args, **options)


def test_a_negative_power_is_refused():
    with pytest.raises(GVIError, match=r"beta .* must be 0 or more"):
        BetaLoss(-0.1)


def test_stock_svi_gets_the_same_checks():
    def guide(y):
        numpyro.sample("mu", dist.Normal(numpyro.param("loc", 0.0), 1.0))

    with pytest.raises(GVIError, match="'y' is NaN or infinite in row 1"):
        SVI(normal_mean, guide, optax.adam(0.1), GeneralizedELBO()).run(
            KEY, 2, changed(Y, 1, np.nan), progress_bar=False
        )


def test_a_models_own_error_reaches_its_author():
    def model(y):
        raise KeyError("column")

    with pytest.raises(KeyError, match="column"):
        GVI(model).init(KEY, Y)


def test_digits_that_float32_drops_are_warned_of():
    with pytest.warns(GVIWarning, match="float32 rounds that away"):
        GVI(normal_mean).init(KEY, Y + 1.7e9)


CODES, NAMES = np.array([1, 2, 3, 3]), list("abcd")


def by_group(pick, mask=True):
    def model(group, y):
        effect = numpyro.sample("effect", dist.Normal(0, 1).expand([3]))
        numpyro.sample("y", dist.Normal(pick(effect, group), 1).mask(mask), obs=y)

    return model


PICKS = {
    "brackets": lambda effect, group: effect[group],
    "take": jnp.take,
    "jit": jax.jit(lambda effect, group: jnp.exp(effect[group])),
    "scan": lambda effect, group: scan(lambda _, code: (None, effect[code]), None, jnp.asarray(group))[1],
    "vmap": lambda effect, group: jax.vmap(lambda code: effect[code])(group),
    "table": lambda effect, group: effect[jnp.array([0, 0, 1])[group]],
    "NumPy": lambda effect, group: effect[np.asarray(group)],
}


@pytest.mark.parametrize(
    "pick", [pytest.param(pick, marks=[pytest.mark.slow] * (place > 2)) for place, pick in enumerate(PICKS)]
)
def test_group_codes_that_start_at_one_are_refused(pick):
    with pytest.raises(GVIError, match="'y' depends on an index past the end of an array in rows c, d"):
        fit(by_group(PICKS[pick]), CODES, pd.Series(Y, NAMES))


def test_an_index_past_the_end_is_refused_under_a_stock_elbo_and_in_a_prior():
    def model(y):
        centres = numpyro.sample("centres", dist.Normal(0, 1).expand([2]))
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(centres[2], 1)), 1), obs=y)

    with pytest.raises(GVIError, match="'mu' depends on an index past the end"):
        fit(model, Y, loss=Trace_ELBO())


@pytest.mark.parametrize(
    "model",
    [
        by_group(PICKS["brackets"], CODES < 3),
        by_group(lambda effect, group: jnp.where(group < 3, effect[group], 0)),
        by_group(lambda effect, group: jnp.exp(effect[group]) * (group < 3)),
        by_group(lambda effect, group: effect.at[group].get(mode="clip")),
        by_group(lambda effect, group: effect.at[group].get(mode="fill", fill_value=0)),
        by_group(lambda effect, group: effect[-group] + jnp.interp(2.0 * group, jnp.arange(3.0), effect)),
    ],
    ids=["masked", "where", "times 0", "clip", "fill", "negative"],
)
def test_an_index_that_is_unused_or_meant_passes(model):
    program, _ = bind_program(model, None, GeneralizedELBO().objective, KEY, (CODES, Y), {})
    assert program.model.template.holes == (0, 1)


@pytest.mark.parametrize("hold", [pd.Series, pd.DataFrame, lambda *parts: pd.Series(*parts).to_xarray()])
def test_the_same_labels_in_two_orders_are_refused(hold):
    def model(x, y):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(slope * np.ravel(x), 1), obs=np.asarray(y))

    with pytest.raises(GVIError, match=r"argument 1 and argument 'y' .* row a of one .* row d of the other"):
        fit(model, hold(Y, NAMES), y=pd.Series(2 * Y, NAMES)[::-1])


@pytest.mark.slow
def test_a_model_that_aligns_its_arguments_may_have_them_in_any_order():
    def model(x, y):
        normal_mean((y.loc[x.index] * x).to_numpy())

    x = pd.Series([1.0, 2, 3, 4], NAMES)
    assert fit(model, x, x[::-1]).params["auto_loc"][0] == pytest.approx(30 / 5, abs=0.02)


def on_numpy(x, y):
    regression(np.ascontiguousarray(x), y)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (
            regression,
            (changed(X, (3, 1), 1e300), CALLS),
            r"hold in row 3: an argument has 1e\+300.*enable_x64",
        ),
        (on_numpy, (changed(X, (3, 1), -1e300), CALLS), "cannot hold in row 3:"),
        (regression, (X, changed(changed(CALLS, [2, 5], 1e39), 7, np.nan)), "cannot hold in rows 2, 5:"),
        (normal_mean, (pd.Series([0.0, 1e39], ["Mon", "Tue"]),), "cannot hold in row Tue:"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_finite_value_that_float32_cannot_hold(model, args, message):
    with pytest.raises(GVIError, match=message):
        fit(model, *args, loss=BetaLoss(0.5))


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_value_beyond_float32_may_be_masked_or_held_in_float64():
    def masked(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1).mask(y < 1e30), obs=y)

    objective, y = GeneralizedELBO().objective, np.array([0.0, 1e39])
    assert bind_program(masked, None, objective, KEY, (y,), {})[0].layout.rows == 2
    with jax.enable_x64():
        assert bind_program(normal_mean, None, objective, KEY, (y,), {})[0].layout.rows == 2


def test_draws_that_no_memory_could_hold_are_refused_at_once():
    def model(x, y=None):
        mean = numpyro.deterministic("mean", numpyro.sample("slope", dist.Normal()) * x)
        numpyro.sample("y", dist.Normal(mean), obs=y)

    x = np.linspace(0, 1, 5000)
    posterior = fit(model, x, 2 * x + np.cos(99 * x))
    for too_many in (
        lambda: posterior.sample(KEY, 10**9),
        lambda: posterior.predict(KEY, np.tile(x, 400), num_samples=10**6),
        lambda: posterior.to_inference_data(KEY, 10**9),
    ):
        with pytest.raises(GVIError, match=r"draws of '(mean|y)' need [\d,]+ GB.*Ask for at most"):
            too_many()
