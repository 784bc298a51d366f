"""Do calibrated intervals cover, and what does the automatic β cost?

    python examples/benchmarks/calibration.py results/

Models are simulated, clean and with 10% outliers. Each cell is saved as it ends and is not run again.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, init_to_median
from numpyro.infer.autoguide import AutoMultivariateNormal
from scipy.special import expit
from scipy.stats import norm

from numpyro_gvi import GVI, BetaLoss, GVIError

ROWS, OUTLIERS, GROUPS = 100, 10, 10
GROUP = np.arange(ROWS) % GROUPS
COEFFICIENTS = {
    "linear": [1.0, 2.0, -1.0],
    "logistic": [0.3, 1.5, -1.0],
    "poisson": [1.5, 0.5, -0.3],
    "random intercept": [1.0, 2.0, -1.0],
    "bad covariates": [1.0, 2.0, -1.0],
}
BATCH = 25
KEY, Z = jax.random.key(0), norm.ppf(0.95)


def model(kind, x, y, counted=True, heavy=False):
    """``heavy`` gives the usual robust alternative: Student's t, label noise or the negative binomial."""
    b = numpyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    mean = x @ b
    if kind in ("linear", "random intercept", "bad covariates"):
        sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    if kind == "random intercept":
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        mean += numpyro.sample("u", dist.Normal(0, tau).expand([GROUPS]).to_event(1))[GROUP]
    if kind == "logistic" and heavy:
        flips = numpyro.sample("flips", dist.Beta(1, 9)) / 2
        law = dist.Bernoulli(flips + (1 - 2 * flips) * jax.nn.sigmoid(mean))
    elif kind == "logistic":
        law = dist.Bernoulli(logits=mean)
    elif kind == "poisson" and heavy:
        law = dist.NegativeBinomial2(jnp.exp(mean), numpyro.sample("shape", dist.Gamma(2, 0.1)))
    elif kind == "poisson":
        law = dist.Poisson(jnp.exp(mean))
    elif heavy:
        law = dist.StudentT(numpyro.sample("df", dist.Gamma(2, 0.1)), mean, sigma)
    else:
        law = dist.Normal(mean, sigma)
    with numpyro.plate("rows", ROWS):
        numpyro.sample("y", law.mask(counted), obs=y)


def simulate(kind, dirty, replicates):
    """Covariates, responses, which rows are clean, and the true values, with the scales as logs."""
    rng = np.random.default_rng([list(COEFFICIENTS).index(kind), dirty])
    x = np.concatenate([np.ones((replicates, ROWS, 1)), rng.normal(size=(replicates, ROWS, 2))], -1)
    bad = dirty & (rng.random((replicates, ROWS)).argsort(1) < OUTLIERS)
    mean, truth = x @ COEFFICIENTS[kind], [np.tile(COEFFICIENTS[kind], (replicates, 1))]
    if kind == "logistic":
        y = np.where(bad, 0, rng.random(mean.shape) < expit(mean))
        x[..., 1] = np.where(bad, 4 + x[..., 1] / 2, x[..., 1])
    elif kind == "poisson":
        y = rng.poisson(np.exp(mean)) + bad * np.ceil(8 * np.exp(mean / 2)).astype(int)
    else:
        truth.append(np.zeros((replicates, 1)))
        if kind == "random intercept":
            effects = rng.normal(size=(replicates, GROUPS))
            mean, truth = mean + effects[:, GROUP], [*truth, np.zeros((replicates, 1)), effects]
        y = mean + rng.normal(size=mean.shape) + 8 * bad * (kind != "bad covariates")
        x[..., 1] = np.where(bad & (kind == "bad covariates"), -9999, x[..., 1])
    y = y.astype(np.float32 if y.dtype.kind == "f" else np.int32)
    return x.astype(np.float32), y, ~bad, np.hstack(truth)


def in_batches(fn, *inputs):
    starts = range(0, len(jax.tree.leaves(inputs)[0]), BATCH)
    parts = [jax.device_get(fn(*jax.tree.map(lambda a, i=i: a[i : i + BATCH], inputs))) for i in starts]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def moments(params):
    return jnp.stack([params["auto_loc"], jnp.linalg.norm(params["auto_scale_tril"], axis=1)])


def fitted(gvi, *data):
    """The mean and the 90% interval, the power, and whether there was a note. NaN if the fit was refused."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            posterior = gvi.fit(KEY, *data, progress_bar=False)
    except GVIError:
        return np.nan, np.nan, True
    draws = posterior.sample(KEY, 4000)
    names = [name for name in ("b", "sigma", "tau", "u") if name in draws]
    values = np.column_stack([np.log(draws[k]) if k in ("sigma", "tau") else draws[k] for k in names])
    found = np.vstack([values.mean(0), np.quantile(values, [0.05, 0.95], 0)])
    return found, getattr(posterior.loss, "beta", 0.0), bool(posterior.notes)


def ours(kind, x, y, clean):
    own, results = partial(model, kind), {}
    for name, loss, rows in (
        ("Bayes on the clean rows", None, clean),
        ("β auto, calibrated", BetaLoss("auto", weight="calibrated"), np.ones_like(clean)),
        ("β auto", BetaLoss("auto"), np.ones_like(clean)),
    ):
        gvi = GVI(own, loss=loss)
        found, powers, noted = zip(
            *(fitted(gvi, *data) for data in zip(x, y, rows, strict=True)), strict=True
        )
        results[name] = np.stack(np.broadcast_arrays(*found))
    return results | {"powers": np.array(powers), "noted": np.array(noted)}


def stock_svi(kind, x, y):
    guide = AutoMultivariateNormal(partial(model, kind), init_loc_fn=init_to_median)
    svi = SVI(guide.model, guide, optax.adam(optax.cosine_decay_schedule(0.05, 2000)), Trace_ELBO())
    state = svi.init(KEY, x[0], y[0])

    @jax.jit
    @jax.vmap
    def run(x, y, key):
        last = jax.lax.scan(
            lambda state, _: svi.update(state, x, y), state._replace(rng_key=key), length=2000
        )
        return moments(svi.get_params(last[0]))

    return partial(in_batches, run)


def heavy_nuts(kind):
    @jax.jit
    def run(x, y, key):
        kernel = NUTS(partial(model, kind, heavy=True), init_strategy=init_to_median)
        mcmc = MCMC(kernel, num_warmup=300, num_samples=500, progress_bar=False)
        mcmc.run(key, x, y)
        b = mcmc.get_samples()["b"]
        return jnp.concatenate([b.mean(0)[None], jnp.quantile(b, jnp.array([0.05, 0.95]), 0)])

    return lambda *inputs: np.stack([run(*one) for one in zip(*inputs, strict=True)])


def run_model(kind, paths, options):
    svi = nuts = None
    for dirty, path in paths.items():
        if path.exists():
            continue
        began = time.process_time()
        x, y, clean, truth = simulate(kind, dirty, options.replicates)
        if svi is None:
            svi, nuts = stock_svi(kind, x, y), heavy_nuts(kind)
        keys = jax.random.split(KEY, len(x))
        results = ours(kind, x, y, clean)
        results["stock SVI"] = svi(x, y, keys)
        results["heavy tails, NUTS"] = nuts(*(part[: options.nuts] for part in (x, y, keys)))
        np.savez(path, truth=truth, **results)
        print(f"{path.stem}: {time.process_time() - began:.0f} s of CPU", flush=True)


def row(found, truth):
    """Coverage in percent, and the coefficients' error and width. A refusal counts as a miss."""
    truth, mean = truth[: len(found), : found.shape[-1]], found[:, 0]
    low, high = (
        (mean - Z * found[:, 1], mean + Z * found[:, 1]) if found.shape[1] == 2 else found.swapaxes(0, 1)[1:]
    )
    covered = 100.0 * ((low < truth) & (truth < high))
    columns = {
        "intercept": [0],
        "slope 1": [1],
        "slope 2": [2],
        "sigma": [3],
        "tau": [4],
        "u": slice(5, None),
    }
    shown = list(columns)[: truth.shape[1]]
    return {name: covered[:, columns[name]].mean().round(1) for name in shown} | {
        "RMSE": np.sqrt(np.nanmean((mean - truth)[:, :3] ** 2)).round(4),
        "width": np.nanmean((high - low)[:, :3]).round(3),
        # Near 1 if the width is right, whatever the bias.
        "scatter/sd": np.mean(np.nanstd(mean, 0)[:3] / np.nanmean(high - low, 0)[:3] * 2 * Z).round(2),
        "refused": np.isnan(mean).any(1).sum(),
        "replicates": len(found),
    }


def report(path):
    results = dict(np.load(path))
    truth, powers, noted = (results.pop(k) for k in ("truth", "powers", "noted"))
    table = pd.DataFrame([row(found, truth) for found in results.values()], list(results))
    print(f"\n{path.stem}\n{table.to_string(na_rep='')}")
    shared = results["β auto"][: len(results["heavy tails, NUTS"])]
    print("RMSE of β auto on the replicates of NUTS:", row(shared, truth)["RMSE"])
    print("β chosen:", pd.Series(powers).value_counts().sort_index().to_dict(), "With a note:", noted.sum())


def grouped(group, x, y):
    b = numpyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    sigma, tau = numpyro.sample("sigma", dist.HalfNormal(5)), numpyro.sample("tau", dist.HalfNormal(2))
    with numpyro.plate("groups", 20):
        u = numpyro.sample("u", dist.Normal(0, tau))
    numpyro.sample("y", dist.Normal(x @ b + u[group], sigma), obs=y)


def groups_cell(dirty, option, replicates):
    """Twenty groups of five rows, of which two are 8 sds too high if ``dirty``."""
    gvi, group, found = GVI(grouped, outlying_groups=option), np.arange(ROWS) % 20, []
    for replicate in range(replicates):
        rng = np.random.default_rng([replicate, dirty])
        x = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 2))])
        y = x @ COEFFICIENTS["linear"] + rng.normal(size=20)[group] + rng.normal(size=ROWS)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            posterior = gvi.fit(KEY, group, x, y + 8 * dirty * (group < 2), progress_bar=False)
        table = posterior.summary(["b", "sigma", "tau"])[["mean", "5%", "95%"]]
        found.append((table.to_numpy().T, " ".join(note.code for note in posterior.notes)))
    return dict(zip(("found", "codes"), map(np.array, zip(*found, strict=True)), strict=True))


def outlying_groups(options):
    truth = np.tile([*COEFFICIENTS["linear"], 1, 1], (options.groups, 1))
    for dirty, name in ((True, "outliers"), (False, "clean")):
        cells = {}
        # The fit without the option is only for comparison, on the first replicates.
        for option, replicates in (
            ("groups", options.groups // (1 if dirty else 2)),
            (None, options.groups // 6),
        ):
            path = options.folder / f"outlying groups, {name}, option {option}.npz"
            if not path.exists():
                np.savez(path, **groups_cell(dirty, option, replicates))
            cells["outlying_groups" if option else "without it"] = dict(np.load(path))
        shared = len(cells["without it"]["found"])
        cells["outlying_groups, on those"] = {k: v[:shared] for k, v in cells["outlying_groups"].items()}
        rows = [
            row(cell["found"], truth)
            | {"RMSE of tau": np.sqrt(np.mean((cell["found"][:, 0, 4] - 1) ** 2)).round(3)}
            | {
                code: (100 * np.mean(np.char.find(cell["codes"], code) >= 0)).round(1)
                for code in ("OutlyingGroup", "GroupInDoubt", "GuideMisfit")
            }
            for cell in cells.values()
        ]
        print(f"\noutlying groups, {name}\n{pd.DataFrame(rows, list(cells)).to_string()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the cells are saved")
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--nuts", type=int, default=40, help="replicates under NUTS")
    parser.add_argument("--groups", type=int, default=300, help="replicates with outlying groups")
    kinds = [*COEFFICIENTS, "outlying groups"]
    parser.add_argument("--models", nargs="+", default=kinds, choices=kinds)
    options = parser.parse_args()
    if options.replicates % BATCH:
        parser.error(f"--replicates must be a multiple of {BATCH}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for kind in options.models:
        if kind == "outlying groups":
            outlying_groups(options)
            continue
        names = {False: f"{kind}, clean.npz", True: f"{kind}, outliers.npz"}
        # With no bad covariate, that model is the linear one.
        paths = {k: options.folder / name for k, name in names.items() if k or kind != "bad covariates"}
        run_model(kind, paths, options)
        for path in paths.values():
            report(path)


if __name__ == "__main__":
    main()
