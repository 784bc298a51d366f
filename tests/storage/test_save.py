"""A saved posterior samples and predicts without its data, and a bad file is refused with the cause."""

import io
import json
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from numpyro_gvi import (
    GVI,
    RBF,
    ABCLoss,
    BetaLoss,
    Censored,
    CRPSLoss,
    GammaLoss,
    GVIError,
    KSDLoss,
    MMDLoss,
    Posterior,
    Taper,
    findings,
)
from numpyro_gvi.foundation.archive import read_archive, write_archive
from numpyro_gvi.result.choices import Calibration, PowerCurve
from numpyro_gvi.storage.likeness import check_likeness, likeness_of
from numpyro_gvi.storage.loss_record import SavedChoices, choices_of
from tests import zoo
from tests.models import KEY, PHONES, Y, fit, normal_mean, quiet_fit, regression
from tests.release.test_programs import line
from tests.storage import version_3

X, CALLS = PHONES
VERSION_1 = Path(__file__).with_name("version_1.gvi")


@pytest.fixture(scope="module")
def phones():
    return fit(regression, X, CALLS, loss=BetaLoss(0.5))


@pytest.fixture(scope="module")
def file(phones, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "phones.gvi"
    phones.save(path)
    return path


def reloaded(posterior, tmp_path, model, guide=None):
    posterior.save(tmp_path / "fit.gvi")
    return Posterior.load(tmp_path / "fit.gvi", model, guide)


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), found, wanted)


def test_a_loaded_posterior_gives_the_same_numbers(phones, file):
    loaded = Posterior.load(file, regression)
    assert str(loaded) == str(phones) and loaded.estimators == phones.estimators
    assert loaded.provenance == phones.provenance
    pd.testing.assert_frame_equal(loaded.summary(), phones.summary())
    np.testing.assert_array_equal(loaded.losses, phones.losses)
    for part in (
        lambda one: one.params,
        lambda one: one.loss_weights,
        lambda one: one.observation_weights(),
        lambda one: one.observation_weights(X[-9:], CALLS[-9:]),
        lambda one: one.sample(KEY, 4000),
        lambda one: one.predict(KEY, X[:3], num_samples=10),
    ):
        assert_same(part(loaded), part(phones))
    assert loaded.to_inference_data(KEY, 4000)["posterior"]["b"].shape == (1, 4000, 2)
    with pytest.raises(GVIError, match="holds no training data"):
        loaded.adversary(KEY)


def test_a_loaded_posterior_knows_its_loss_and_its_guide(phones, file):
    loaded = Posterior.load(file, regression)
    assert type(loaded.loss) is BetaLoss and vars(loaded.loss.replace()) == vars(BetaLoss(0.5))
    assert loaded.power_curve is None and loaded.calibration is None
    sigma = Predictive(loaded.guide, params=loaded.params, num_samples=4000)(KEY, X)["sigma"]
    assert sigma.mean() == pytest.approx(phones.summary().loc["sigma", "mean"], rel=0.02)
    with pytest.raises(GVIError, match=r"loss was BetaLoss\(beta=0.5.*given BetaLoss\(beta=0.4"):
        Posterior.load(file, regression, loss=BetaLoss(0.4))


@pytest.mark.parametrize(
    "loss",
    [
        GammaLoss(0.3, [1, 2]),
        {"y": MMDLoss(RBF(2.0)), "f": "prior"},
        KSDLoss(taper=Taper()),
        CRPSLoss(),
        ABCLoss(0.5),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_each_loss_survives_a_file(loss, phones, tmp_path):
    result = phones._live.result.adding(
        power_curve=PowerCurve(0.5, Y, Y, Y), calibration=Calibration({"y": 2.0}, {})
    )
    write_archive(tmp_path / "loss", "posterior", choices_of(result, loss) | {"description": {"loss": ""}})
    found = SavedChoices(read_archive(tmp_path / "loss", "posterior"), None)
    assert jax.tree.structure(found.loss) == jax.tree.structure(loss) and repr(found.loss) == repr(loss)
    np.testing.assert_equal(jax.tree.leaves(found.loss), jax.tree.leaves(loss))
    np.testing.assert_equal((found.power_curve, found.calibration), (result.power_curve, result.calibration))


def test_a_loss_that_the_file_lacks_is_given_to_load():
    path = VERSION_1.parents[1] / "release" / "posterior.gvi"
    with pytest.raises(GVIError, match=r"only as text: BetaLoss.*Pass that to Posterior.load"):
        Posterior.load(path, line).observation_weights(np.zeros(2), np.ones(2))
    weights = Posterior.load(path, line, loss=BetaLoss(0.5)).observation_weights(
        np.zeros(2), np.array([1, 9.0])
    )
    assert weights["y"][0] > 0.9 and weights["y"][1] < 0.01


def test_the_file_holds_no_data(file):
    for array in (X, CALLS):
        for dtype in (np.float32, np.float64):
            assert array.astype(dtype).tobytes() not in file.read_bytes()


def test_a_new_process_samples_and_predicts(phones, file):
    script = (
        "import sys; from numpyro_gvi import Posterior; from tests.models import *\n"
        "loaded = Posterior.load(sys.argv[1], regression)\n"
        "print(loaded.sample(KEY, 4000)['sigma'].mean(), loaded.predict(KEY, PHONES[0][:3], "
        "num_samples=10)['y'].mean())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, file], cwd=Path(__file__).parents[2])
    wanted = phones.sample(KEY, 4000)["sigma"].mean(), phones.predict(KEY, X[:3], num_samples=10)["y"].mean()
    np.testing.assert_allclose(np.array(printed.split(), float), wanted, rtol=1e-4)


def test_a_fit_goes_on_from_a_loaded_state(phones, file):
    found, wanted = (
        fit(regression, X, CALLS, loss=BetaLoss(0.5), init_state=one.state)
        for one in (Posterior.load(file, regression), phones)
    )
    np.testing.assert_array_equal(found.losses, wanted.losses)
    with pytest.raises(GVIError, match="init_state was saved from another model"):
        fit(normal_mean, Y, init_state=Posterior.load(file, regression).state)


def test_the_first_version_of_the_format_opens(precision):
    """The file is a fit of `normal_mean` to `Y`. It is never to be written again."""
    loaded = Posterior.load(VERSION_1, normal_mean)
    assert loaded.status == "converged" and loaded.observation_weights()["y"].shape == (4,)
    np.testing.assert_allclose(loaded.summary().loc["mu", ["mean", "sd"]], [0.04, 0.2**0.5], atol=0.01)
    np.testing.assert_allclose(loaded.sample(KEY, 4000)["mu"].std(), 0.2**0.5, rtol=0.05)
    np.testing.assert_allclose(loaded.predict(KEY, Y, num_samples=4000)["y"].std(), 1.2**0.5, rtol=0.04)
    assert fit(normal_mean, Y, init_state=loaded.state).params["auto_loc"][0] == pytest.approx(0.04, abs=0.01)


def test_the_second_version_of_the_format_opens():
    """The file is ten steps of `normal_mean` on `Y`."""
    loaded = Posterior.load(VERSION_1.with_name("version_2.gvi"), normal_mean)
    assert loaded.status == "max_steps" and [note.code for note in loaded.notes] == ["MaxSteps"]
    assert loaded.predict(KEY, Y, num_samples=3)["y"].shape == (3, 4)


def test_the_densities_in_a_file_of_version_2_still_refuse_another_model():
    with pytest.raises(GVIError, match="at 'y' has other parameters"):
        Posterior.load(
            VERSION_1.parents[1] / "release/b2f4726/refined.gvi", lambda x, y: line(abs(x), y, 5.0)
        )


def test_a_file_of_version_2_opens_though_its_censored_rows_had_no_far_tails():
    """Release 0.2.0 wrote it, from a fit of this model."""

    def model(t, shape=3.0):
        rate = 20 * numpyro.sample("a", dist.LogNormal(0, 3))
        numpyro.sample("y", Censored(dist.Gamma(shape, rate), high=2.0), obs=t)

    path = VERSION_1.with_name("version_2_censored.gvi")
    assert Posterior.load(path, model).status == "converged"
    with pytest.raises(GVIError, match="at 'y' has other parameters"):
        Posterior.load(path, partial(model, shape=4.0))


def test_the_third_version_of_the_format_opens(precision):
    loaded = Posterior.load(version_3.PATH, version_3.model)
    assert loaded.status == "converged" and list(loaded.summary().index) == ["b[0]", "b[1]", "total"]
    x, y = version_3.X.to_numpy(), version_3.Y
    mean = np.linalg.solve(x.T @ x + np.eye(2) / 25, x.T @ y)
    np.testing.assert_allclose(loaded.summary()["mean"], [*mean, mean.sum()], atol=0.03)
    new = pd.DataFrame({"dose": [0.0], "age": [2.0]})
    assert loaded.predict(KEY, new, num_samples=4000)["y"].mean() == pytest.approx(2 * mean[0], abs=0.1)
    with pytest.raises(GVIError, match="has other parameters"):
        Posterior.load(version_3.PATH, lambda x, y: version_3.model(abs(x), y))


def test_a_frame_in_a_file_of_version_2_still_predicts(tmp_path):
    """Such a file has no headers, and has names only if the model took the frame as one."""
    old, new = version_3.X, version_3.X[["dose", "age"]]
    for model, given in ((version_3.model, old), (lambda x, y=None: version_3.model(x.to_numpy(), y), new)):
        posterior = fit(model, old, version_3.Y)
        posterior.save(tmp_path / "fit")
        content = read_archive(tmp_path / "fit", "posterior")
        write_archive(tmp_path / "fit", "posterior", {k: v for k, v in content.items() if k != "headers"})
        found = Posterior.load(tmp_path / "fit", model).predict(KEY, given, num_samples=2)
        assert_same(found, posterior.predict(KEY, old, num_samples=2))


def test_a_new_autoguide_will_do_but_not_another(tmp_path):
    posterior = fit(normal_mean, Y, guide=AutoNormal(normal_mean))
    loaded = reloaded(posterior, tmp_path, normal_mean, AutoNormal(normal_mean))
    assert_same(loaded.sample(KEY, 4), posterior.sample(KEY, 4))
    for guide, given in ((None, "none"), (AutoMultivariateNormal(normal_mean), "AutoMultivariateNormal")):
        with pytest.raises(GVIError, match=f"had the guide AutoNormal, and load was given {given}"):
            Posterior.load(tmp_path / "fit.gvi", normal_mean, guide)


def grouped(table):
    group = np.asarray(table["group"])
    mu = numpyro.sample("mu", dist.Normal(0, 1).expand([len(np.unique(group))]))
    numpyro.sample("y", dist.Normal(mu[group], 1), obs=np.asarray(table["y"]))


@pytest.mark.parametrize("held", [dict, pd.DataFrame])
def test_latents_that_depend_on_the_data_are_kept_as_draws(held, tmp_path):
    table = held({"group": np.array([0, 0, 1, 1]), "y": np.array([2.0, 4, 6, 8])})
    loaded = reloaded(quiet_fit(grouped, table), tmp_path, grouped)
    np.testing.assert_allclose(loaded.sample(KEY, 4000)["mu"].mean(0), [2, 14 / 3], atol=0.04)
    predicted = loaded.predict(KEY, table, num_samples=4000)["y"]
    np.testing.assert_allclose([predicted[:, 3].mean(), predicted[:, 3].var()], [14 / 3, 4 / 3], atol=0.1)
    with pytest.raises(GVIError, match="holds 10,000 draws"):
        loaded.sample(KEY, 10**5)
    with pytest.raises(GVIError, match="not the model"):
        Posterior.load(tmp_path / "fit.gvi", lambda table: numpyro.sample("z", dist.Normal())).predict(
            KEY, table
        )


def test_deterministic_sites_and_keywords_that_need_the_data_are_left_out(tmp_path):
    def model(y, offset, width):
        mu = numpyro.sample("mu", dist.Normal(0, width))
        numpyro.deterministic("twice", 2 * mu)
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", mu + offset), 1), obs=y)

    posterior = GVI(model, offset=Y, width=2).fit(KEY, Y, progress_bar=False)
    loaded = reloaded(posterior, tmp_path, model)
    assert set(loaded.sample(KEY, 4)) == set(loaded.summary().index) == {"mu", "twice"}
    with pytest.raises(GVIError, match=r"\['offset'\].*Pass them to predict"):
        loaded.predict(KEY, None)
    assert_same(
        loaded.predict(KEY, None, offset=Y, num_samples=4), posterior.predict(KEY, None, num_samples=4)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [zoo.reparameterised, zoo.random_walk, zoo.dependent_support, zoo.imputed, zoo.local_and_global,
     zoo.flax_with_state, zoo.equinox_with_state],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::numpyro_gvi.GVIWarning")
def test_every_kind_of_model_comes_back(model, tmp_path):
    posterior = fit(model, max_steps=256)
    loaded = reloaded(posterior, tmp_path, model)
    assert_same(loaded.sample(KEY, 4), posterior.sample(KEY, 4))
    assert jax.tree.structure(loaded.params) == jax.tree.structure(posterior.params)


def changed_regression(family=dist.Normal, link=lambda mean: mean, extra=0):
    def model(x, y=None, unit=1.0):
        b = numpyro.sample("b", dist.Normal(0, 100).expand([2 + extra]).to_event(1))
        sigma = numpyro.sample("sigma", dist.HalfNormal(50))
        numpyro.sample("y", family(link(x @ b[:2]), sigma), obs=y)

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (normal_mean, "fails on arguments like those of the fit"),
        (lambda x, y: normal_mean(y), "its sites are"),
        (changed_regression(family=dist.Laplace), "'y' is a Laplace, not a Normal"),
        (changed_regression(link=jax.numpy.exp), "distributions has other parameters"),
        (changed_regression(extra=1), "another model.*shapes differ"),
    ],
)
def test_the_wrong_model_is_refused(file, model, message):
    with pytest.raises(GVIError, match=message):
        Posterior.load(file, model)


def with_mean(mean, read=lambda x: x):
    def model(x, y=None):
        a, b = (numpyro.sample(name, dist.Normal(0, 10)) for name in "ab")
        numpyro.sample("y", dist.Normal(mean(a, b, read(x)), 1), obs=y)

    return model


@pytest.mark.parametrize(
    ("x", "read"),
    [
        (Y, lambda x: x),
        pytest.param(np.arange(4), lambda x: x, marks=pytest.mark.slow),
        pytest.param(pd.Series(Y), lambda x: x.to_numpy() / (1 + x.std()), marks=pytest.mark.slow),
        pytest.param(pd.DataFrame({"x": Y, "name": list("abcd")}), lambda d: d["x"], marks=pytest.mark.slow),
    ],
    ids=["floats", "integers", "Series", "frame"],
)
def test_another_function_of_the_same_arguments_is_refused(x, read, tmp_path):
    posterior = fit(with_mean(lambda a, b, x: a + b * x, read), x, Y)
    same = reloaded(posterior, tmp_path, with_mean(lambda a, b, x: x * b + a, read))
    assert_same(same.predict(KEY, x, num_samples=2), posterior.predict(KEY, x, num_samples=2))
    for mean in (lambda a, b, x: a + b * x**2, lambda a, b, x: b + a * x, lambda a, b, x: a + b * abs(x - 1)):
        with pytest.raises(GVIError, match="distributions has other parameters"):
            Posterior.load(tmp_path / "fit.gvi", with_mean(mean, read))


@pytest.mark.slow
def test_a_model_that_cannot_be_compared_warns_once_it_is_edited(tmp_path):
    def model(held):
        normal_mean(held.y)

    def edited(held):
        normal_mean(2 * held.y)

    assert reloaded(fit(model, SimpleNamespace(y=Y)), tmp_path, model).status == "converged"
    with pytest.warns(findings.UncheckedModel):
        Posterior.load(tmp_path / "fit.gvi", edited)


@pytest.mark.slow
def test_a_model_that_float32_rounds_badly_loads_in_float64(tmp_path):
    def model(x, y):
        length = numpyro.sample("length", dist.LogNormal(0, 0.2))
        kernel = jax.numpy.exp(-((x[:, None] - x) ** 2) / length**2) + 1e-5 * np.eye(len(x))
        numpyro.sample("y", dist.MultivariateNormal(0 * x, kernel), obs=y)

    x = np.arange(20.0)
    fit(model, x, np.sin(x**2)).save(tmp_path / "fit.gvi")
    with jax.enable_x64():
        assert Posterior.load(tmp_path / "fit.gvi", model).sample(KEY, 1)["length"].dtype == np.float64


def test_a_correlation_matrix_is_compared_in_float64():
    saved = likeness_of(zoo.cholesky, ["tuple", [["tuple", []], ["dict", {}]]], {})
    with jax.enable_x64():
        check_likeness(saved | {"source": "edited"}, zoo.cholesky, {}, "")


def rewritten(file, changes, compression=zipfile.ZIP_STORED):
    result = io.BytesIO()
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(result, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name, bytes)(old.read(name)))
    return result.getvalue()


def with_index(**changes):
    return lambda file: rewritten(file, {"index.json": lambda text: json.dumps(json.loads(text) | changes)})


def header(**fields):
    def replace(_):
        result = io.BytesIO()
        np.lib.format.write_array_header_1_0(result, {"fortran_order": False} | fields)
        return result.getvalue() + bytes(8)

    return lambda file: rewritten(file, {"0.npy": replace})


def flipped(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    return content


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: b"", "truncated"),
        (lambda file: file.read_bytes()[:-100], "truncated"),
        (flipped, "damaged"),
        (with_index(version=4), "version 4.*Upgrade"),
        (with_index(format="other"), "did not write it"),
        (with_index(kind="checkpoint"), "holds a checkpoint"),
        (header(descr="<f4", shape=(10**13,)), "larger than the file"),
        (header(descr="|O", shape=(1,)), "pickle"),
        (
            lambda file: rewritten(file, {"0.npy": lambda _: bytes(10**7)}, zipfile.ZIP_DEFLATED),
            "claims to hold",
        ),
        (
            lambda file: rewritten(
                file, {"index.json": lambda text: text.replace(b"[24, 2]", b"[24000000000, 2]")}
            ),
            "too large",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(file, tmp_path, damage, message):
    (tmp_path / "bad.gvi").write_bytes(damage(file))
    with pytest.raises(GVIError, match=message):
        Posterior.load(tmp_path / "bad.gvi", regression)


def test_a_write_that_fails_leaves_the_old_file(phones, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    path = tmp_path / "fit.gvi"
    path.write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match=r"No space left.*fit\.gvi"):
        phones.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
