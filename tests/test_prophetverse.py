"""The manual's engine for Prophetverse. Its blocks are marked ``py``, as few environments can run them."""

import pandas as pd
import pytest

from docs.outputs import ROOT, run
from tests.test_docs import agree


@pytest.mark.slow
def test_spikes_move_the_stock_engines_forecast_and_not_ours(tmp_path):
    pytest.importorskip("prophetverse")
    page = tmp_path / "page.md"
    page.write_text((ROOT / "docs/how-to/prophetverse.md").read_text().replace("```py\n", "```python\n"))
    _, table, months = ran = list(run(page))

    rows = [line.split() for line in table.printed.splitlines()[1:]]
    error, width = ({(row[0], row[1]): float(row[column]) for row in rows} for column in (2, 3))
    for score in (error, width):
        by_nuts = score["stock", "clean"]
        assert [score["GVI", "clean"], score["GVI", "spiked"]] == pytest.approx([by_nuts] * 2, rel=0.15)
        assert score["stock", "spiked"] > 2 * by_nuts
    assert months.printed.split() == [*map(str, pd.period_range("1949-01", "1959-12", freq="M")[7::10])]
    for example, printed, _ in ran:
        assert agree(example["shown"] or "", printed), printed
