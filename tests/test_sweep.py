"""A sweep gives each setting's own fit, compiles once, and survives a failure."""

import jax
import numpy as np
import pytest
from numpyro.infer import Trace_ELBO

from numpyro_gvi import GVI, KL, BetaLoss, GibbsLoss, GVIError, GVIWarning, LogLoss, Renyi
from tests.diagnostics.cases import CLEAN, DIRTY, conjugate, estimate, location
from tests.models import KEY, fit

WEIGHTS = [0.5, 1.0, 2.0]


def sweep(y, **options):
    return GVI(location).sweep(KEY, y, progress_bar=False, **options)


@pytest.fixture(scope="module")
def weights():
    return sweep(CLEAN + 1, losses=[LogLoss(weight) for weight in WEIGHTS])


def test_each_setting_gets_its_conjugate_posterior(weights):
    table = weights.table().xs("mu", level="quantity")
    wanted = [conjugate(CLEAN + 1, weight) for weight in WEIGHTS]
    np.testing.assert_allclose(table[["mean", "sd"]], wanted, rtol=0.02)
    np.testing.assert_allclose([estimate(posterior) for posterior in weights], wanted, rtol=0.02)
    assert table["weight"].tolist() == WEIGHTS and not table["sensitive"].any()
    assert "agree on every sign" in str(weights) and "<table" in weights._repr_html_()


def test_new_numbers_compile_nothing(weights, caplog):
    weights.table()
    with jax.log_compiles():
        sweep(DIRTY, losses=[LogLoss(weight) for weight in (0.3, 3, 7.0)]).table()
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0.0)
        assert "Compiling" in caplog.text


def test_a_conclusion_that_depends_on_beta_is_flagged():
    found = sweep(DIRTY, losses=[BetaLoss(beta) for beta in (0, 0.25, 0.5)])
    assert "the sign of mu" in found.sensitive["mu"] and "Depends on the choice" in str(found)
    assert estimate(found[2]) == estimate(fit(location, DIRTY, loss=BetaLoss(0.5)))
    (panel,) = found.plot()
    assert panel.get_xlabel() == "beta" and "depends on the choice" in panel.get_title()
    np.testing.assert_allclose(panel.lines[0].get_xydata(), found.table()[["beta", "mean"]])


def test_a_failure_spoils_no_other_fit(weights):
    losses = [LogLoss(1e38), {"z": LogLoss()}, LogLoss(), GibbsLoss(lambda d, y: d.no_such_field)]
    with pytest.warns(GVIWarning, match="3 of 4 fits failed"):
        found = sweep(CLEAN + 1, losses=losses)
    assert found.statuses == ["diverged", "refused", "converged", "refused"] and found[1] is None
    assert "The loss names 'z'" in found.failures[1] and "Setting 1, refused" in str(found)
    assert estimate(found[2]) == estimate(weights[1]) and not found.sensitive
    assert found.plot()[0].figure.legends[0].get_texts()[-1].get_text() == "failed"


def test_bad_requests_are_refused():
    for options, cause in [
        ({"losses": []}, "losses must be a list"),
        ({"divergences": KL()}, "divergences must be a list"),
        ({"checkpoint": "one.npz"}, "holds one fit"),
        ({"losses": [0.5]}, "A loss is an object"),
    ]:
        with pytest.raises(GVIError, match=cause):
            sweep(CLEAN, **options)
    with pytest.raises(GVIError, match="NaN or infinite"):
        sweep(np.nan * CLEAN, losses=[LogLoss(), LogLoss(2)])


@pytest.mark.slow
def test_every_pairing_is_fitted_with_the_divergence_changing_fastest():
    losses, divergences = [LogLoss(1), LogLoss(3)], [Renyi(0.3), Renyi(0.6), Renyi(0.9)]
    found = sweep(CLEAN, losses=losses, divergences=divergences)
    assert found.table()[["weight", "alpha"]].to_numpy().tolist() == [
        [weight, alpha] for weight in (1, 3) for alpha in (0.3, 0.6, 0.9)
    ]
    assert estimate(found[4]) == estimate(fit(location, CLEAN, loss=losses[1], divergence=divergences[1]))
    assert found.plot()[0].get_xlabel() == "alpha"


@pytest.mark.slow
def test_a_stock_elbo_is_swept_as_the_log_loss():
    found = GVI(location, loss=Trace_ELBO()).sweep(
        KEY, CLEAN, divergences=[1.0 * KL(), 4.0 * KL()], progress_bar=False
    )
    np.testing.assert_allclose(found.table()["sd"], [conjugate(CLEAN, w)[1] for w in (1, 0.25)], rtol=0.03)
