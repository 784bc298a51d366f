"""Compiled programs have one bounded owner, and the user's own are left alone."""

import gc
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_gvi import GVI
from numpyro_gvi.foundation import compiling
from tests.models import KEY, fit, normal_mean


class Static:
    layout = SimpleNamespace(rows=1, size=1)


def test_the_oldest_program_is_freed(monkeypatch):
    compiling.forget_all()
    monkeypatch.setattr(compiling, "MOST_KEPT", 3)
    traces = []
    double = compiling.sized_jit(0)(lambda static, x: traces.append(1) or 2 * x)
    statics, alive = [Static() for _ in range(8)], []
    for static in statics:
        assert double(static, 1.0) == double(static, 1.0) == 2
        gc.collect()
        alive.append(len(jax.devices()[0].client.live_executables()))
    assert len(traces) == 8 and alive[0] < alive[2] == alive[-1]


def test_a_stale_array_costs_the_user_no_compiled_code():
    traces, y = [], np.zeros(4)
    own = jax.jit(lambda x: traces.append(1) or x)

    def model():
        normal_mean(y)

    for _ in range(2):
        own(fit(model).params["auto_loc"])
        y += 5
    assert len(traces) == 1


def test_an_option_that_xla_lacks_is_left_out():
    known = {"xla_backend_optimization_level": 0}
    assert compiling._known(known | {"xla_no_such_option": True}) == known


def test_an_accelerator_is_asked_for_all_the_digits_of_a_product(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with compiling.exact_products():
        assert "HIGHEST" in str(jax.make_jaxpr(jnp.matmul)(np.eye(2), np.eye(2)))


@pytest.mark.slow
def test_what_is_compiled_in_the_background_is_what_the_fit_then_calls(precision):
    def schools(y):
        spread = numpyro.sample("spread", dist.HalfCauchy(5))
        effects = numpyro.sample("effects", dist.Normal(0, spread).expand([len(y)]))
        numpyro.sample("y", dist.Normal(effects, 12), obs=y)

    compiled = []

    def record(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            compiled.append((fun_name, threading.current_thread() is threading.main_thread()))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        fit(schools, np.array([28.0, 8, -3, 7, -1, 1, 18, 12, 4, -9]))
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    for program in ("evaluate", "expand"):
        assert [in_front for name, in_front in compiled if program in name] == [False]


def test_a_remembered_program_does_not_run_an_earlier_equal_model():
    def model_with(numbers):
        def model(y):
            numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 3)), numbers["sd"]), obs=y)

        return model

    changed, y = {"sd": 0.7}, np.zeros(3)
    GVI(model_with(changed)).init(KEY, y)
    changed["sd"] = 70.0
    sd = GVI(model_with({"sd": 0.7})).fit(KEY, y, progress_bar=False).summary().loc["mu", "sd"]
    assert sd == pytest.approx((3 / 0.49 + 1 / 9) ** -0.5, rel=0.05)


@pytest.mark.parametrize("rows", [40_000, 200_000])
def test_sums_over_a_short_axis_of_many_rows_are_right(rows):
    """jaxlib 0.10.2 gets these wrong, so the package does not install with it."""
    random = np.random.default_rng(0)
    weights, terms = random.random((3, rows), np.float32), random.normal(size=(2, 3, rows)).astype(np.float32)
    averages = jax.jit(lambda weights, terms, totals: jnp.sum(weights * terms, 1) / totals)
    found = averages(weights, terms, weights.sum(0))
    np.testing.assert_allclose(found, np.sum(weights * terms, 1) / weights.sum(0), atol=1e-5)
