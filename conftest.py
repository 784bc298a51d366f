"""Settings shared by the tests and the doctests."""

from pathlib import Path

import jax
import matplotlib
import pytest
from hypothesis import settings

from numpyro_gvi.foundation.compiling import exact_products

matplotlib.use("Agg")
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """The default tests spend their time compiling. The slow ones run long, and as users compile them."""
    jax.config.update("jax_disable_most_optimizations", config.option.markexpr == "not slow")


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    """Run the test in both float widths."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(autouse=True)
def _as_in_a_public_call():
    """Tests that call the package's inner functions get the same digits on an accelerator."""
    with exact_products():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Thousands of live executables exhaust a process's memory maps."""
    yield
    jax.clear_caches()
