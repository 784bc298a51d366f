"""The manual's code runs, and what the manual shows is what the code and the tutorials hold."""

import inspect
import json
import re
from difflib import SequenceMatcher

import jupytext
import pytest

import numpyro_gvi
from docs.outputs import ROOT, pages, run
from numpyro_gvi import contrib, findings

NUMBER = re.compile(r"-?\d[\d,]*\.?\d*(?:e[-+]?\d+)?")
TUTORIALS = sorted(ROOT.glob("examples/tutorials/*.py"))
PUBLIC = {name: getattr(module, name) for module in (numpyro_gvi, contrib) for name in module.__all__}
del PUBLIC["findings"]


def agree(shown, printed):
    """Another processor rounds otherwise, which moves last digits, a count of steps or a borderline row."""
    words = [NUMBER.sub(" # ", text).split() for text in (shown, printed)]
    numbers = [[float(own.replace(",", "")) for own in NUMBER.findall(text)] for text in (shown, printed)]
    near = [any(old == pytest.approx(new, rel=0.1, abs=0.05) for new in numbers[1]) for old in numbers[0]]
    alike = SequenceMatcher(None, *words, autojunk=False).ratio()
    return alike >= 0.85 and sum(near) >= 0.7 * len(near)


def test_an_outdated_output_is_told_from_rounding():
    assert agree("mu 1.50 sd 0.21", "mu 1.52 sd 0.2")
    assert not agree("mu 1.50 sd 0.21", "mu 2.5 sd 0.4") and not agree("converged 3", "stalled 3")
    assert not agree("", "an output that the page lacks")


@pytest.mark.slow
@pytest.mark.parametrize("page", pages(), ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_gives_the_outputs_and_pictures_shown(page):
    for example, printed, figure in run(page):
        assert agree(example["shown"] or "", printed), f"{printed}\n\nRun python docs/outputs.py {page}"
        assert figure is None or example["picture"]


def test_links_lead_to_files():
    written = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/[!_t]*/*.md")]
    for page in written:
        for target in re.findall(
            r"\]\(([^)#:]+)(?:#[^)]*)?\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            assert (page.parent / target).exists(), (page, target)


def test_every_note_is_listed():
    codes = {
        name
        for name, own in vars(findings).items()
        if inspect.isclass(own) and issubclass(own, findings.Finding)
    }
    text = (ROOT / "docs/reference/notes.md").read_text()
    rows = dict(re.findall(r"^\| `([A-Z]\w+)`(\*?) \|", text, re.MULTILINE))
    assert codes - set(rows) == {"Finding", "Unsettled", "Stalled", "Unreliable"}
    assert all(getattr(findings, code).is_remark == bool(star) for code, star in rows.items())


def test_every_public_name_has_a_page_and_an_example():
    listed = re.findall(r"^   (\w+)$", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)
    assert [name for name, own in PUBLIC.items() if ">>>" not in own.__doc__] == []


def test_the_version_is_one():
    version = numpyro_gvi.__version__
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


@pytest.mark.parametrize("source", TUTORIALS, ids=lambda source: source.stem)
def test_each_notebook_is_its_source_with_outputs(source):
    path = source.with_suffix(".ipynb")
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["id"] != "quick"]
    assert ["".join(cell["source"]) for cell in cells] == [
        cell.source for cell in jupytext.read(source).cells
    ]
    kinds = {kind for cell in cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert "image/png" in kinds and path.stat().st_size < 300_000
