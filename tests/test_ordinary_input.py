"""Codes, text and settings as users have them give the right answer, or a refusal that names the cause."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
from numpyro.infer import Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from numpyro_gvi import GVI, Batches, BetaLoss, GVIError
from tests.models import KEY, fit, normal_mean

CODES, Y = np.array([0, 1, 2, 0, 1, 2]), np.array([1.0, 2, 3, 1.2, 2.2, 3.2])
MISSING = np.array([0, 1, 2, 0, -1, 2])
PICKS = {
    "brackets": lambda effect, group: effect[group],
    "take": jnp.take,
    "NumPy": lambda effect, group: effect[np.asarray(group)],
    "scan": lambda effect, group: jax.lax.map(lambda code: effect[code], jnp.asarray(group)),
    "one_hot": lambda effect, group: jax.nn.one_hot(group, 3) @ effect,
}


def grouped(pick=PICKS["brackets"], mask=True):
    def model(group, y=None):
        effect = numpyro.sample("effect", dist.Normal(0, 10).expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(pick(effect, group), 1).mask(mask), obs=y)

    return model


def started(model, *args):
    return GVI(model, AutoNormal(model), numpyro.optim.Adam(0.1)).init(KEY, *args)


@pytest.mark.parametrize("pick", PICKS)
def test_a_missing_category_is_refused_unless_its_row_is_masked(pick):
    with pytest.raises(GVIError, match=r"'y' depends on an index below 0 in row 4.*code -1"):
        started(grouped(PICKS[pick]), MISSING, Y)
    started(grouped(PICKS[pick], MISSING >= 0), MISSING, Y)


def test_a_missing_category_is_refused_in_a_closure_and_in_a_prediction():
    with pytest.raises(GVIError, match="index below 0 in row 4"):
        started(lambda y: grouped()(MISSING, y), Y)
    with pytest.raises(GVIError, match="index below 0 in row 0"):
        fit(grouped(), CODES, Y).predict(KEY, np.array([-1, 0]))


@pytest.mark.parametrize(
    ("pick", "codes"),
    [
        (lambda effect, group: effect[group + 1], CODES - 1),
        (lambda effect, group: effect[group % 3], MISSING),
        (lambda effect, group: effect[jnp.where(group < 0, 0, group)], MISSING),
        (lambda effect, group: effect[group - 1], CODES),
        (lambda effect, group: jax.nn.one_hot(group - 1, 2) @ effect[1:], CODES),
        (lambda effect, group: effect[jnp.tril_indices(3)[0]], CODES),
    ],
    ids=["shifted", "remainder", "replaced", "cycle", "baseline", "triangle"],
)
def test_an_index_that_is_meant_passes(pick, codes):
    started(grouped(pick), codes, Y)


def totals(group, x, y):
    rate = numpyro.sample("rate", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(jax.ops.segment_sum(rate * x, group, 3), 1), obs=y)


def test_codes_that_would_be_dropped_are_refused():
    for codes in (CODES + 1, MISSING):
        with pytest.raises(GVIError, match=r"'y' depends on a code that .* drops"):
            started(totals, codes, Y, Y[:3])
    with pytest.raises(GVIError, match=r"drops as out of range, in rows 2, 5"):
        started(grouped(PICKS["one_hot"]), CODES + 1, Y)
    started(totals, MISSING, Y * (MISSING >= 0), Y[:3])


@pytest.mark.parametrize(("codes", "cause"), [(CODES + 1, "past the end"), (MISSING, "below 0")])
def test_a_later_batch_is_checked_too(codes, cause):
    with pytest.raises(GVIError, match=f"A later batch.*{cause}"):
        fit(grouped(), Batches([(CODES, Y)] * 40 + [(codes, Y)], 41 * 6))


@pytest.mark.parametrize(
    "hold", [lambda codes: codes.astype(object), lambda codes: pd.Series(codes, dtype=object)]
)
def test_codes_of_object_dtype_are_codes(hold):
    model = grouped()
    pd.testing.assert_frame_equal(fit(model, hold(CODES), Y).summary(), fit(model, CODES, Y).summary())


NAMES = np.array(["a", "b", "c"])[CODES]
WITH_TEXT = [1.0, "n/a", 3, 1.2, 2.2, 3.2]


@pytest.mark.parametrize(
    ("group", "y", "message"),
    [
        (CODES, WITH_TEXT, "argument 2 holds text, such as 'n/a' in row 1.*to_numeric"),
        (CODES, pd.Series(WITH_TEXT, list("uvwxyz")), "argument 2 holds text, such as 'n/a' in row v"),
        (CODES, pd.Series(WITH_TEXT).astype(str), "argument 2 holds text, such as 'n/a'"),
        (CODES, [1.0, None, 3, 1.2, 2.2, 3.2], "'y' is NaN or infinite in row 1"),
        (NAMES, Y, "argument 1 holds text, such as 'a'.*factorize"),
        (list(NAMES), Y, "argument 1 holds text"),
        (pd.Series(NAMES, dtype="category"), Y, "argument 1 holds text"),
    ],
)
def test_text_and_none_are_named(group, y, message):
    with pytest.raises(GVIError, match=message):
        fit(grouped(), group, y)


def test_text_in_a_frame_is_blamed_only_for_what_it_can_cause():
    frame = pd.DataFrame({"name": NAMES, "code": CODES, "y": Y})
    with pytest.raises(GVIError, match="column 'name' of argument 1 holds text"):
        fit(lambda d: grouped()(d["name"], d["y"]), frame)
    with pytest.raises(KeyError, match="cod"):
        fit(lambda d: grouped()(d["cod"], d["y"]), frame)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_a_sparse_matrix_is_named(kind):
    with pytest.raises(GVIError, match=r"argument 1 is a SciPy sparse matrix.*toarray"):
        fit(grouped(lambda effect, x: x @ effect), kind(np.eye(3)[CODES]), Y)


def test_fits_in_two_threads_are_those_of_one():
    def mean(size):
        loss = Trace_ELBO() if size % 3 == 0 else None
        return fit(lambda y: normal_mean(y), np.ones(size), loss=loss).summary().loc["mu", "mean"]

    sizes = np.arange(11, 15)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(mean, sizes)), sizes / (sizes + 1), atol=0.02)


def regression(x, y=None):
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(0, 5)) * x, sigma).mask(x != 2), obs=y)


@pytest.mark.parametrize("guide", [None, AutoNormal])
def test_a_gvi_that_has_fitted_can_be_pickled(guide):
    gvi, x = GVI(regression, guide and guide(regression)), np.arange(6.0)
    posterior = (
        gvi.run(KEY, 50, x, Y, progress_bar=False) if guide else gvi.fit(KEY, x, Y, progress_bar=False)
    )
    twin = pickle.loads(pickle.dumps(gvi))
    for found, wanted in (
        [each.get_params(posterior.state) for each in (twin, gvi)],
        [Predictive(each.guide, params=posterior.params, num_samples=3)(KEY, x) for each in (twin, gvi)],
        [each.run(KEY, 5, x, Y, progress_bar=False).params for each in (twin, gvi)],
    ):
        jax.tree.map(np.testing.assert_array_equal, found, wanted)


@pytest.mark.parametrize("switch", [jax.disable_jit, jax.debug_nans, jax.debug_infs])
def test_debugging_switches_change_nothing(switch):
    def reports():
        x = np.arange(30.0)
        posterior = fit(regression, x, x + np.sin(x) / 2, loss=BetaLoss(0.2))
        return str(posterior), str(posterior.observation_weights()), str(posterior.tail_probabilities(x, x))

    with switch(True):
        found = reports()
    assert found == reports()


def test_a_model_may_choose_between_keys():
    def model(group, y):
        key = jnp.where(y[0] > 0, KEY, jax.random.key(1))
        grouped()(jax.random.permutation(key, group), jax.random.permutation(key, y))

    assert fit(model, CODES, Y).summary()["mean"].tolist() == pytest.approx([1.1, 2.1, 3.1], abs=0.05)
