"""Seconds from a fresh process, after the imports, to a posterior that agrees with a long NUTS run.

The error is the worst, over the unconstrained coordinates, of a mean's error in sds and an sd's relative
error. A rival's budget doubles until the error is below `TARGET`, and only the budget that wins is charged.

Usage: python examples/benchmarks/accuracy.py     (PyMC takes part if it is installed)
"""

import importlib.util
import json
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jobs import KEY, row, seconds, table
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.infer.util import log_density

from numpyro_gvi import GVI

TARGET, ROWS, GROUPS, DOUBLINGS = 0.15, 2000, 20, 7
SIZES = {"regression": 11, "logistic": 10, "hierarchy": 2 + GROUPS + 1}
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 10)) + RANDOM.normal(size=(ROWS, 1))
GROUP, MEAN = np.arange(ROWS) % GROUPS, X @ RANDOM.normal(0, 0.5, 10)
Y = {
    "regression": MEAN + RANDOM.normal(size=ROWS),
    "logistic": 1.0 * (RANDOM.logistic(MEAN) > 0),
    "hierarchy": RANDOM.normal(1, 2, GROUPS)[GROUP] + RANDOM.normal(size=ROWS),
}


def model(problem):
    """All latents are Normal, and their names sort in the order of the flat vector."""
    top = numpyro.sample("a", dist.Normal(0, 3).expand([3 if problem == "hierarchy" else SIZES[problem]]))
    if problem == "hierarchy":
        law = dist.Normal(
            numpyro.sample("b", dist.Normal(top[0], jnp.exp(top[1])).expand([GROUPS]))[GROUP], jnp.exp(top[2])
        )
    else:
        law = (
            dist.Bernoulli(logits=X @ top)
            if problem == "logistic"
            else dist.Normal(X @ top[:10], jnp.exp(top[10]))
        )
    numpyro.sample("y", law, obs=Y[problem])


def moments(draws):
    flat = np.hstack([np.asarray(draws[name]) for name in ("a", "b") if name in draws])
    return flat.mean(0), flat.std(0)


def by_gvi(problem, _):
    params = jax.device_get(GVI(model).fit(KEY, problem, progress_bar=False).params)
    return params["auto_loc"], np.linalg.norm(params["auto_scale_tril"], axis=1)


def by_svi(problem, budget):
    steps = 1000 * budget
    svi = SVI(
        model,
        AutoMultivariateNormal(model),
        optax.adam(optax.cosine_decay_schedule(0.05, steps)),
        Trace_ELBO(4),
    )
    params = jax.device_get(svi.run(KEY, steps, problem, progress_bar=False).params)
    return params["auto_loc"], np.linalg.norm(params["auto_scale_tril"], axis=1)


def by_nuts(problem, budget):
    mcmc = MCMC(NUTS(model), num_warmup=min(200 * budget, 1000), num_samples=200 * budget, progress_bar=False)
    mcmc.run(KEY, problem)
    return moments(mcmc.get_samples())


def by_blackjax(problem, budget):
    import blackjax

    def density(point):
        sites = {"a": point[:3], "b": point[3:]} if problem == "hierarchy" else {"a": point}
        return log_density(model, (problem,), {}, sites)[0]

    steps = 1000 * budget
    # It starts at unit covariance, so Adam must forget its first, huge gradients.
    adam = optax.adam(optax.cosine_decay_schedule(0.02, steps), b2=0.99)
    method = blackjax.fullrank_vi(density, adam, 4, stl_estimator=False)

    @jax.jit
    def run(key):
        keys, state = jax.random.split(key, steps), method.init(jnp.zeros(SIZES[problem]))
        return method.sample(
            key, jax.lax.scan(lambda state, key: method.step(key, state), state, keys)[0], 20_000
        )

    return moments({"a": run(KEY)})


def by_pymc(problem, budget):
    import pymc as pm

    with pm.Model():
        top = pm.Normal("a", 0, 3, shape=3 if problem == "hierarchy" else SIZES[problem])
        if problem == "hierarchy":
            effects = pm.Normal("b", top[0], pm.math.exp(top[1]), shape=GROUPS)
            pm.Normal("y", effects[GROUP], pm.math.exp(top[2]), observed=Y[problem])
        elif problem == "logistic":
            # With pm.Bernoulli, ADVI's first gradients are NaN.
            pm.Potential("y", -pm.math.log1pexp((1 - 2 * Y[problem]) * (X @ top)))
        else:
            pm.Normal("y", X @ top[:10], pm.math.exp(top[10]), observed=Y[problem])
        fitted = pm.fit(1000 * budget, "fullrank_advi", random_seed=0, progressbar=False)
    return fitted.mean.eval(), fitted.std.eval()


RIVALS = {"GVI": by_gvi, "NumPyro SVI": by_svi, "NumPyro NUTS": by_nuts, "BlackJAX VI": by_blackjax}
RIVALS |= {"PyMC ADVI": by_pymc} if importlib.util.find_spec("pymc") else {}


def race(rival, problem, mean, sd):
    """The first call pays for what a fresh process compiles. A later one adds only its extra steps."""
    if rival in ("PyMC ADVI", "BlackJAX VI"):
        importlib.import_module(rival.split()[0].lower())
    found = []

    def timed(budget):
        return seconds(lambda: found.append(RIVALS[rival](problem, budget)))

    def error():
        return np.max(np.abs([(found[-1][0] - mean) / sd, found[-1][1] / sd - 1]))

    cold, extra, warm = timed(1), 0, None
    for doubling in range(1, DOUBLINGS * (rival != "GVI") + 1):
        if error() < TARGET:
            break
        warm = warm or timed(1)
        extra = max(timed(2**doubling) - warm, 0)
    return f"{'' if error() < TARGET else 'not in '}{cold + extra:.1f} ({error():.2f})"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(race(*sys.argv[1:3], *np.array(json.loads(sys.argv[3]))))
    else:
        table("Seconds (error)", *RIVALS)
        for problem in SIZES:
            truth = json.dumps(np.array(by_nuts(problem, 100)).tolist())
            run = partial(subprocess.run, capture_output=True, check=True, text=True)
            row(
                problem,
                *(run([sys.executable, __file__, rival, problem, truth]).stdout.strip() for rival in RIVALS),
            )
