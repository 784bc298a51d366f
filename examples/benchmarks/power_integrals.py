"""The cost of a β-loss step against a log-loss step, for each route to the power integral.

A step is one Adam update of a mean-field Gaussian over a regression with five covariates: a draw,
the linear predictor, the summed loss and its gradient. Steps run in a compiled loop. The two losses
take turns, and each figure is the median process CPU time.

    python examples/benchmarks/power_integrals.py [--rows 1000] [likelihood ...]
"""

import argparse
import platform
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax

from numpyro_gvi import BetaLoss, LogLoss, Loss
from numpyro_gvi.losses.integrals import power_integral_route
from numpyro_gvi.tracing.observations import Observation

COVARIATES = 5
ROUNDS = 9
SECONDS_PER_ROUND = 0.1

Likelihood = Callable[[jax.Array, jax.Array], dist.Distribution]


def spread(predictor: jax.Array) -> jax.Array:
    return predictor[:, None] * jnp.array([1.0, -1.0, 0.5])


def two_normals(predictor: jax.Array, scale: jax.Array) -> dist.Distribution:
    components = dist.Normal(predictor[:, None], scale * jnp.array([1.0, 3.0]))
    return dist.MixtureSameFamily(dist.Categorical(jnp.array([0.8, 0.2])), components)


# Each takes the linear predictor and one positive parameter.
LIKELIHOODS: dict[str, Likelihood] = {
    "Normal": dist.Normal,
    "StudentT": lambda x, s: dist.StudentT(4.0, x, s),
    "Laplace": dist.Laplace,
    "LogNormal": dist.LogNormal,
    "Gamma": lambda x, s: dist.Gamma(3 * s, jnp.exp(x)),
    "Weibull": lambda x, s: dist.Weibull(jnp.exp(x), 3 * s),
    "Beta": lambda x, s: dist.BetaProportion(jax.nn.sigmoid(x), 20 * s),
    "MultivariateNormal": lambda x, s: dist.MultivariateNormal(spread(x), scale_tril=s * jnp.eye(3)),
    "TruncatedNormal": lambda x, s: dist.TruncatedNormal(x, s, low=-1.0),
    "Bernoulli": lambda x, s: dist.Bernoulli(logits=x),
    "Categorical": lambda x, s: dist.Categorical(logits=spread(x)),
    "Binomial(20)": lambda x, s: dist.Binomial(20, logits=x),
    "Poisson": lambda x, s: dist.Poisson(10 * jnp.exp(x)),
    "NegativeBinomial2": lambda x, s: dist.NegativeBinomial2(10 * jnp.exp(x), 3 * s),
    "Binomial(1000)": lambda x, s: dist.Binomial(1000, logits=x),
    "Gompertz": lambda x, s: dist.Gompertz(jnp.exp(x), s),
    "Mixture": two_normals,
    "Multinomial": lambda x, s: dist.Multinomial(20, logits=spread(x)),
}


def fit(likelihood: Likelihood, loss: Loss, x: jax.Array, y: jax.Array, steps: jax.Array) -> Any:
    def objective(params: jax.Array, rng_key: jax.Array) -> jax.Array:
        loc, log_scale = params
        draw = loc + jnp.exp(log_scale) * jax.random.normal(rng_key, loc.shape)
        observation = Observation.of("y", likelihood(x @ draw[1:], jnp.exp(draw[0])), y)
        divergence = jnp.sum((loc**2 + jnp.exp(2 * log_scale)) / 2 - log_scale)
        return observation.total(loss.evaluate(observation, rng_key).values) + divergence

    def step(index: jax.Array, state: Any) -> Any:
        params, moments, _ = state
        value, gradient = jax.value_and_grad(objective)(params, jax.random.fold_in(jax.random.key(0), index))
        updates, moments = optimizer.update(gradient, moments)
        return params + updates, moments, value

    optimizer = optax.adam(1e-3)
    params = jnp.zeros((2, COVARIATES + 1)).at[1].set(-4.0)
    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params), jnp.zeros(())))[2]


def cpu_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.process_time()
    value = function(*arguments)
    if not np.isfinite(value):
        raise FloatingPointError("The benchmark's fit diverged.")
    return time.process_time() - start


def measure(likelihood: Likelihood, rows: int) -> tuple[str, np.ndarray, np.ndarray]:
    """The route, then the seconds for a step and for compiling, with the log-loss and the β-loss."""
    x = jnp.asarray(np.random.default_rng(0).normal(size=(rows, COVARIATES)))
    predictor = x @ jnp.full(COVARIATES, 0.2)
    y = jax.jit(lambda p: likelihood(p, jnp.ones(())).sample(jax.random.key(1)))(predictor)
    run = jax.jit(lambda loss, x, y, steps: fit(likelihood, loss, x, y, steps))
    losses = LogLoss(), BetaLoss(0.5, weight=1.0)
    compiling = [cpu_seconds(run, loss, x, y, 1) for loss in losses]
    steps = [int(SECONDS_PER_ROUND * 20 / cpu_seconds(run, loss, x, y, 20)) + 5 for loss in losses]
    rounds = [
        [cpu_seconds(run, loss, x, y, count) / count for loss, count in zip(losses, steps, strict=True)]
        for _ in range(ROUNDS)
    ]
    return (
        power_integral_route(likelihood(predictor, jnp.ones(())), "y"),
        np.median(rounds, 0),
        np.array(compiling),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("likelihoods", nargs="*", help=f"any of {', '.join(LIKELIHOODS)}")
    options = parser.parse_args()
    if unknown := set(options.likelihoods) - set(LIKELIHOODS):
        parser.error(f"unknown likelihoods: {', '.join(sorted(unknown))}")
    print(f"{options.rows} rows, JAX {jax.__version__}, {jax.default_backend()} ({platform.machine()})\n")
    print("| Likelihood | Route | Log-loss, µs | β-loss, µs | Ratio | Compile, log / β, s |")
    print("|---|---|---|---|---|---|")
    for name in options.likelihoods or LIKELIHOODS:
        route, (plain, robust), compiling = measure(LIKELIHOODS[name], options.rows)
        figures = f"{plain * 1e6:,.0f} | {robust * 1e6:,.0f} | {robust / plain:.2f}"
        print(f"| {name} | {route} | {figures} | {compiling[0]:.1f} / {compiling[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
