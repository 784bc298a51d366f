"""The plots show the fit's own numbers, whatever the names and the number of rows."""

import io

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

from numpyro_gvi import GVI, BetaLoss, GVIError
from tests.diagnostics.cases import DIRTY, ROWS, location
from tests.models import KEY, fit

LABELS = [f"$_{{<b>{row} is a row with a very long label indeed$" for row in range(ROWS)]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def robust():
    return fit(location, pd.Series(DIRTY, LABELS), loss=BetaLoss(0.5))


def assert_labels_fit(ax):
    ax.figure.canvas.draw()
    page, drawn = ax.figure.bbox_inches.padded(0.02), ax.figure.get_tightbbox()
    assert page.contains(*drawn.min) and page.contains(*drawn.max)


def test_the_objective_is_drawn_on_the_given_axes(robust):
    ax = plt.subplots()[1]
    assert robust.plot_objective(ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), robust.losses)


def test_the_discounted_rows_stand_out(robust):
    ax, weights = robust.plot_weights(), robust.observation_weights()["y"]
    kept, low = ax.lines[1:]
    np.testing.assert_array_equal(np.concatenate([kept.get_ydata(), low.get_ydata()]), weights)
    assert ax.get_title() == "6 of 60 rows discounted" and ax.texts[0].get_text().startswith(r"\$_{<b>59")
    assert_labels_fit(ax)


@pytest.mark.parametrize("size", [(7, 3.2), (3, 2.5)])
def test_labels_of_neighbouring_rows_do_not_overlap(robust, size):
    ax = robust.plot_weights(plt.subplots(figsize=size)[1])
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in ax.texts if text.get_text()]
    assert len(boxes) == 6 and [box.count_overlaps(boxes) for box in boxes] == [1] * 6


def test_influence_is_drawn_by_row(robust):
    influence = robust.influence()
    ax = influence.plot()
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), influence.standardized["mu"])
    assert_labels_fit(ax)
    np.testing.assert_array_equal(influence.plot(x=-DIRTY).lines[1].get_xdata(), -DIRTY[::-1])
    with pytest.raises(GVIError, match="var_names has 'nu'"):
        influence.plot(var_names=["nu"])
    with pytest.raises(GVIError, match="each of 60 rows"):
        influence.plot(x=[1, 2])
    for html in (influence._repr_html_(), robust._repr_html_()):
        assert "&lt;b&gt;" in html and "{<b>" not in html


@pytest.mark.slow
def test_long_names_and_many_rows():
    name = "_the $effect$ of a treatment on <i>something</i> with a long name"

    def model(y):
        numpyro.sample(f"{name}!", dist.Normal(numpyro.sample(name, dist.Normal()), 1), obs=y)

    y = np.random.default_rng(0).standard_t(3, 10**5)
    sweep = GVI(model).sweep(KEY, y, losses=[BetaLoss(0.3), BetaLoss(0.5)], progress_bar=False)
    posterior = sweep[1]
    influence = posterior.influence().plot()
    assert influence.get_legend().get_texts()[0].get_text().startswith(r"_the \$effect")
    for ax in (posterior.plot_objective(), posterior.plot_weights(), influence, *sweep.plot()):
        assert_labels_fit(ax)
        ax.figure.savefig(pdf := io.BytesIO(), format="pdf")
        assert pdf.tell() < 300_000
