"""docs/architecture.md names only what exists, and names in the package do not collide."""

import ast
import re
import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = [path for path in (ROOT / "numpyro_gvi").rglob("*.py") if path.stem != "__init__"]


def definitions(path, kinds=(ast.FunctionDef, ast.ClassDef)):
    return [node.name for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def test_each_function_that_the_page_names_is_in_its_file():
    named = re.findall(r"`([\w/]+\.py): (\w+)`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(named) > 10
    assert [
        (file, name) for file, name in named if name not in definitions(ROOT / "numpyro_gvi" / file)
    ] == []


def test_no_two_modules_or_classes_share_a_name():
    classes = (name.lstrip("_") for path in MODULES for name in definitions(path, ast.ClassDef))
    for names in (classes, (path.stem for path in MODULES)):
        assert [name for name, times in Counter(names).items() if times > 1] == []


def test_ci_tries_each_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tried = dict(line.split("==") for line in (ROOT / ".ci" / "versions-oldest.txt").read_text().split())
    for line in project["dependencies"] + project["optional-dependencies"]["plot"]:
        name, bound = line.split(",")[0].split(">=")
        assert tried[name] in (bound, f"{bound}.0"), name
