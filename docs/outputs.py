"""Run a page's code, and write what it prints and draws under each block: python docs/outputs.py [PAGE...]

A ``python`` block runs, and a ``py`` block is a sketch. A block's output is the ``text`` block right after
it. A picture right after either is the block's figure.
"""

import contextlib
import io
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

from numpyro_gvi.findings import Finding

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = re.compile(
    r"^```python\n(?P<code>(?s:.*?))^```\n(?P<output>\n```text\n(?P<shown>(?s:.*?))^```\n)?"
    r"(?=\n!\[.*\]\((?P<picture>.*)\)|)",
    re.MULTILINE,
)


class Ran(NamedTuple):
    example: re.Match
    printed: str
    figure: object


def pages() -> list[Path]:
    found = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("docs/[!_t]*/*.md")))
    return [page for page in found if EXAMPLE.search(page.read_text())]


def run(page: Path) -> Iterator[Ran]:
    """The blocks share their variables, and write their files to a temporary folder."""
    variables = {"__name__": "page"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warnings.catch_warnings():
        # A page shows its notes by printing them.
        warnings.filterwarnings("ignore", category=Finding)
        for example in EXAMPLE.finditer(page.read_text()):
            plt.close("all")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(example["code"], page, "exec"), variables)
            lines = [line.rstrip() for line in printed.getvalue().splitlines()]
            yield Ran(example, "\n".join(lines).strip("\n"), plt.gcf() if plt.get_fignums() else None)


def rewrite(page: Path) -> None:
    text, parts, done = page.read_text(), [], 0
    for example, printed, figure in run(page):
        parts.append(text[done : example.start("output") if example["output"] else example.end()])
        parts.append(f"\n```text\n{printed}\n```\n" * bool(printed))
        done = example.end()
        if example["picture"] and figure is not None:
            figure.savefig(page.parent / example["picture"], dpi=90, bbox_inches="tight")
    page.write_text("".join(parts) + text[done:])


if __name__ == "__main__":
    plt.switch_backend("Agg")
    for page in [Path(name).resolve() for name in sys.argv[1:]] or pages():
        rewrite(page)
        print(page.relative_to(ROOT))
