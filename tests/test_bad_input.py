"""Bad input gets an error before the first step that names the site and the remedy."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoDelta, AutoNormal

from numpyro_gvi import GVI, BetaLoss, GeneralizedELBO, GVIError, GVIWarning, LogLoss, Simulator, Unnormalized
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
        (regression, (X, CALLS[:, None]), {}, r"'y' observes data of shape \(24, 1\).*ravel"),
        (regression, (X, CALLS[:-1]), {}, r"'y' observes data of shape \(23,\)"),
        (regression, (X,), {}, "no observed site.*'y'"),
        (
            regression,
            (X, CALLS),
            {"loss": {"z": LogLoss()}},
            r"names 'z', but the observed sites are \['y'\]",
        ),
        (normal_mean, (Y,), {"guide": AutoDelta(normal_mean)}, "point mass at 'mu'.*AutoNormal"),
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
            observing(lambda mu: dist.RightCensoredDistribution(dist.Normal(mu, 1), Y > 0)),
            (Y,),
            {"loss": BetaLoss(0.5)},
            "'y'.*Censored",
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
