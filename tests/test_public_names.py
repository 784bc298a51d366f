"""The public names and their arguments. A release may add to `public_names.txt`, and never take from it."""

import inspect
import re
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

import numpyro_gvi
from numpyro_gvi import contrib

RELEASES = sorted(Path(__file__).with_name("release").rglob("signatures.txt"))
# The protocol between the objective and the built-in losses and divergences.
INTERNAL = {"evaluate", "estimate", "named_estimate", "estimator", "coefficient", "law"}
INTERNAL |= {"log_between", "route_name"}
INTERNAL |= {"over_particles", "log_masses", "is_jittered", "sample_with_score", "profile"}
# What extensions receive: the rest of their members serve the built-in parts.
RECEIVED = {"Observation": {"shape", "log_prob"}}
RECEIVED["Pair"] = {"sample_q", "sample_prior", "log_q", "log_prior", "gaussians", "auxiliary", "point"}
# Only the package builds these.
RESULTS = {"Posterior", "ExactPosterior", "Adversary", "Bound", "Influence", "Sweep", "Predictor"}
RESULTS |= {"Observation", "Pair", "Changepoints", "KSDPosterior", "RunLengths"}


def arguments(fn):
    parameters = (part.replace(annotation=part.empty) for part in inspect.signature(fn).parameters.values())
    text = str(inspect.Signature([part for part in parameters if part.name != "self"]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def offered():
    for module in (numpyro_gvi, contrib):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                yield f"{module.__name__}.{name}"
                codes = (
                    k for k, v in vars(value).items() if inspect.isclass(v) and issubclass(v, value.Finding)
                )
                yield from (f"    {code}" for code in sorted(codes))
                continue
            built_by_users = name not in RESULTS and not (
                inspect.isclass(value) and issubclass(value, Exception)
            )
            yield f"{module.__name__}.{name}{arguments(value) if built_by_users else ''}"
            is_part = inspect.isclass(value) and issubclass(value, numpyro_gvi.Loss | numpyro_gvi.Divergence)
            for member in sorted(vars(value)) if inspect.isclass(value) and not is_part else ():
                found = inspect.getattr_static(value, member)
                offered = member in RECEIVED[name] if name in RECEIVED else member not in INTERNAL
                if member[0] != "_" and (offered or name == "GVI"):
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


def signatures(lines):
    """{qualified name: its parameters, as text}"""
    found, owner = {}, None
    for line in lines:
        name, _, parameters = line.partition("(")
        owner = owner if line[0] == " " else name
        found[f"{owner}.{name.strip()}"] = parameters[:-1].split(", ") if parameters[:-1] else []
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_every_released_call_is_still_offered(release):
    now = signatures(offered())
    for name, released in signatures(release.read_text().splitlines()).items():
        # A new parameter has a default, and moves no positional one.
        assert [part for part in now[name] if part in released] == released, name
        positional = list(takewhile(lambda part: part[0] != "*", released))
        assert now[name][: len(positional)] == positional, name
        assert all("=" in part or part[0] == "*" for part in now[name] if part not in released), name
