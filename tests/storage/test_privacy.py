"""No row's value or label can be read from a file."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

from numpyro_gvi import BetaLoss, GVIError, Posterior, findings
from numpyro_gvi.foundation.archive import Leaves, read_archive
from numpyro_gvi.problem.binding import bind_program
from numpyro_gvi.reporting.live import Live
from numpyro_gvi.storage.likeness import likeness_of
from numpyro_gvi.storage.outline import filled, outline_of
from numpyro_gvi.tracing.data_checks import rows_text
from tests.models import KEY, fit

READINGS = np.round(5000 + 100 * np.random.default_rng(0).normal(size=20), 2)
NAMES = [f"patient {letter}" for letter in "abcdefghijklmnopqrst"]


def level(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(5000 + 100 * mu, 100), obs=jnp.asarray(y))
    return mu


def numbers_in(value):
    if isinstance(value, dict | list | tuple | Leaves):
        items = value.items() if isinstance(value, dict) else getattr(value, "arrays", value)
        return np.concatenate([np.zeros(0), *map(numbers_in, items)])
    return np.ravel(value) if isinstance(value, int | float | np.ndarray) else np.zeros(0)


def assert_private(path, kind="posterior"):
    assert b"patient" not in path.read_bytes()
    assert not np.isclose(numbers_in(read_archive(path, kind))[:, None], READINGS, 0, 0.004).any()


def outlined(model, *args):
    return outline_of(*bind_program(model, None, None, KEY, args, {}))


CONTAINERS = {
    "tuple": (lambda y, names: tuple(y), lambda held: held),
    "labels": (lambda y, names: (y, names), lambda held: held[0]),
    "by label": (lambda y, names: dict(zip(names, y, strict=True)), lambda held: list(held.values())),
    "arrays by label": (
        lambda y, names: {"y": dict(zip(names, y[:, None], strict=True))},
        lambda held: jnp.concatenate(list(held["y"].values())),
    ),
    "records": (
        lambda y, names: [{"y": jnp.asarray(own), "who": name} for own, name in zip(y, names, strict=True)],
        lambda held: [row["y"] for row in held],
    ),
    "pairs": (lambda y, names: list(zip(names, y, strict=True)), lambda held: [row[1] for row in held]),
    "counts": (lambda y, names: tuple(int(own) % 2 or 0.5 for own in y), lambda held: held),
}


@pytest.mark.parametrize(("hold", "read"), CONTAINERS.values(), ids=CONTAINERS)
def test_the_outline_is_the_same_for_other_rows(hold, read):
    def model(held):
        level(read(held))

    outline = outlined(model, hold(READINGS, NAMES))
    assert outline == outlined(model, hold(READINGS + 1, [name.upper() for name in NAMES]))
    assert len(read(filled(outline, np.ones)[0][0])) == 20


def test_settings_are_kept():
    def network(widths, scale):
        for place, width in enumerate(widths):
            numpyro.sample(f"w{place}", dist.Normal(0, scale).expand([width]).to_event(1))

    def model(y, options, family):
        network(**options)
        level(y)

    options = {"widths": (3, 4), "scale": 2.5}
    assert filled(outlined(model, READINGS, options, "normal"), np.ones)[0][1:] == (options, "normal")


def test_a_tuple_and_a_list_of_names_are_not_saved(tmp_path):
    def model(y, names):
        for name in names[:2]:
            numpyro.sample(name[-1], dist.Normal(0, 1), obs=0.0)
        level(y)

    call, path = (tuple(READINGS.tolist()), NAMES), tmp_path / "fit"
    posterior = fit(model, *call, checkpoint=tmp_path / "progress")
    posterior.save(path)
    assert_private(path)
    assert_private(tmp_path / "progress", "checkpoint")
    assert len(read_archive(tmp_path / "progress", "checkpoint")["identity"]["data set"]) == 4
    found = Posterior.load(path, model).predict(KEY, *call, num_samples=4000)["y"]
    assert found.mean() == pytest.approx(5000 + (READINGS - 5000).sum() / 21, abs=3)


def closed_over(y):
    def model(x):
        mu = level(y)
        numpyro.sample("z", dist.Normal(mu * x, 1), obs=jnp.asarray(y) / 1000)
        numpyro.deterministic("copy", y + 0 * mu)

    return model


def test_the_likeness_cannot_tell_which_row_had_which_value():
    first, second = (
        likeness_of(model, outlined(model, READINGS), {})
        for model in map(closed_over, (READINGS, READINGS[::-1]))
    )
    assert first == second and all(trial["sites"] == ["mu", "y", "z"] for trial in first["sums"])


def test_data_that_a_model_closes_over_are_not_saved(tmp_path):
    posterior, path = fit(closed_over(READINGS), np.ones(20)), tmp_path / "fit"
    posterior.save(path)
    assert_private(path)
    pd.testing.assert_frame_equal(Posterior.load(path, closed_over(READINGS)).summary(), posterior.summary())
    with pytest.raises(GVIError, match="reads other data"):
        Posterior.load(path, closed_over(READINGS + 20))


def test_held_draws_have_no_deterministic_site(tmp_path):
    def model(y, group):
        effect = numpyro.sample("effect", dist.Normal(0, 1).expand([len(np.unique(group))]))
        numpyro.deterministic("first", y[0] + 0 * effect[0])
        mean = numpyro.deterministic("mean", 5000 + 100 * effect)
        numpyro.sample("y", dist.Normal(mean[group], 100), obs=y)

    posterior, path = fit(model, READINGS, np.arange(20) % 3), tmp_path / "fit"
    posterior.save(path)
    assert_private(path)
    loaded = Posterior.load(path, model)
    draws = loaded.sample(KEY, 5)
    assert set(draws) == {"effect", "mean"}
    np.testing.assert_allclose(draws["mean"], 5000 + 100 * draws["effect"], rtol=1e-6)
    np.testing.assert_allclose(loaded.summary("mean")["mean"], posterior.summary("mean")["mean"], atol=2)


@pytest.mark.slow
def test_a_refined_posterior_finds_its_deterministic_sites_again(tmp_path):
    refined = fit(closed_over(READINGS), np.ones(20)).refine(KEY, progress_bar=False)
    refined.save(tmp_path / "fit")
    assert_private(tmp_path / "fit")
    pd.testing.assert_frame_equal(
        Posterior.load(tmp_path / "fit", closed_over(READINGS)).summary(), refined.summary()
    )


def test_the_words_of_a_file_name_no_row(tmp_path):
    y, path = pd.Series(READINGS + 3000 * (np.arange(20) == 3), NAMES), tmp_path / "fit"
    posterior, index = fit(level, y, loss=BetaLoss(0.5)), np.array(NAMES)
    assert "0.1): patient d." in str(posterior)
    notes = (
        findings.DecisiveRows(f"It rests on {rows_text(np.ones(20, bool), index)} of 'y'."),
        findings.NotFinite(f"That is so in {rows_text(np.eye(20, 2, dtype=bool), index)} of 'y'."),
        findings.OutlyingGroup("The effect of group patient c of 'rows' lies 9 sds away."),
        findings.TiedValues(f"9 of the 20 rows of 'y' equal {READINGS[0]:g}."),
    )
    Posterior(Live(posterior._live.result.adding(*notes))).save(path)
    assert_private(path)
    loaded = Posterior.load(path, level)
    assert "0.1): 3." in str(loaded) and f"{READINGS[0]:g}" not in str(loaded)
    assert loaded.notes[0] == "It rests on rows (not saved) of 'y'."
    assert [note.code for note in loaded.notes] == [type(note).__name__ for note in notes]
