"""The public names and their arguments. A release may add to `public_names.txt`, and never take from it."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpyro_gvi
from numpyro_gvi import contrib

# The protocol between the objective and the built-in losses and divergences.
INTERNAL = {"evaluate", "estimate", "named_estimate", "estimator", "coefficient", "law"}
INTERNAL |= {"over_particles", "log_masses", "is_jittered", "sample_with_score", "profile"}
# Only the package builds these.
RESULTS = {"Posterior", "ExactPosterior", "Adversary", "Bound", "Influence", "Sweep"}
RESULTS |= {"Changepoints", "KSDPosterior", "RunLengths"}


def arguments(fn):
    parameters = (part.replace(annotation=part.empty) for part in inspect.signature(fn).parameters.values())
    text = str(inspect.Signature([part for part in parameters if part.name != "self"]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def offered():
    for module in (numpyro_gvi, contrib):
        for name in module.__all__:
            value = getattr(module, name)
            built_by_users = name not in RESULTS and not (
                inspect.isclass(value) and issubclass(value, Exception)
            )
            yield f"{module.__name__}.{name}{arguments(value) if built_by_users else ''}"
            is_part = inspect.isclass(value) and issubclass(value, numpyro_gvi.Loss | numpyro_gvi.Divergence)
            for member in sorted(vars(value)) if inspect.isclass(value) and not is_part else ():
                found = inspect.getattr_static(value, member)
                if member[0] != "_" and (member not in INTERNAL or name == "GVI"):
                    if inspect.isfunction(found) or isinstance(found, staticmethod):
                        yield f"    {member}{arguments(found)}"
                    elif isinstance(found, property):
                        yield f"    {member}"


def test_the_public_names_are_those_on_record():
    assert list(offered()) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_importing_the_package_loads_no_heavy_library():
    script = "import sys, numpyro; old = set(sys.modules); import numpyro_gvi; print(*set(sys.modules)-old)"
    added = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "numpyro_gvi" in added
    assert not added & {
        "arviz",
        "blackjax",
        "matplotlib",
        "pandas",
        "scipy.optimize",
        "scipy.stats",
        "xarray",
    }
