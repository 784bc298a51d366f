"""Notes have codes, and warnings have their categories."""

import pickle
import warnings

import pytest

from numpyro_gvi import GVIWarning, Posterior, findings
from numpyro_gvi.findings import judge
from tests.models import Y, fit, normal_mean


def test_the_gravest_finding_sets_the_status():
    found = [
        findings.RivalMinimum("a"),
        findings.MaxSteps("b"),
        findings.TiedValues("c"),
        findings.NotFinite("d"),
    ]
    statuses = [judge(found[:count]).status for count in range(5)]
    assert statuses == ["converged", "converged", "max_steps", "stalled", "diverged"]
    assert judge(found[::-1]).status == "diverged" and judge(found).notes == list("abcd")


def test_a_filter_on_a_mild_code_hides_no_grave_one():
    with pytest.warns(findings.TiedValues, match="'stalled'. b c"):
        warnings.simplefilter("ignore", findings.MaxSteps)
        judge([findings.MaxSteps("b"), findings.TiedValues("c")]).warn()


def test_a_code_names_a_filter_and_survives_a_file(tmp_path):
    with warnings.catch_warnings(action="error", category=GVIWarning):
        warnings.simplefilter("ignore", findings.MaxSteps)
        posterior = fit(normal_mean, Y, max_steps=10)
    posterior.save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", normal_mean)
    for notes in (posterior.notes, loaded.notes, pickle.loads(pickle.dumps(posterior.notes))):
        assert [note.code for note in notes] == ["MaxSteps"] and notes[0].startswith("It reached max_steps")


def test_every_doubt_warns_in_its_own_class():
    found = [
        findings.RivalMinimum("a"),
        findings.PointMass("b"),
        findings.MaxSteps("c"),
        findings.Plateau("d"),
    ]
    for count, kinds in (
        (2, [findings.RivalMinimum]),
        (4, [findings.MaxSteps, findings.RivalMinimum, findings.Plateau]),
    ):
        with pytest.warns(GVIWarning) as heard:
            judge(found[:count]).warn()
        assert [each.category for each in heard] == kinds
