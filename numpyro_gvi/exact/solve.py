"""`exact_posterior`: from a `GVI` to draws of its objective's minimum over all distributions."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from numpyro_gvi.divergences.base import Divergence
from numpyro_gvi.divergences.kl import KL, McAllester
from numpyro_gvi.divergences.renyi import Renyi
from numpyro_gvi.divergences.requirements import require_unscaled
from numpyro_gvi.duality.conjugates import LAST_STEP, Conjugate, conjugate_of, is_kl, joint_term
from numpyro_gvi.duality.floor import Floor, find_floor
from numpyro_gvi.duality.pool import Quadratic, can_sample_prior
from numpyro_gvi.errors import GVIError, GVIWarning, warn
from numpyro_gvi.exact.closed_forms import allows_atom, by_smc
from numpyro_gvi.exact.nuts import MOST_LEAPFROGS, run_chain
from numpyro_gvi.exact.result import Chains, ExactPosterior
from numpyro_gvi.exact.target import Probes, Target
from numpyro_gvi.fitting.fitted import Fitted
from numpyro_gvi.keys import checked, fixed_key
from numpyro_gvi.objective import GeneralizedELBO
from numpyro_gvi.posterior import Posterior
from numpyro_gvi.pytree import count, is_traced


def exact_posterior(
    gvi: Any,
    rng_key: Array,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    method: str,
    num_chains: int,
    num_samples: int,
    num_warmup: int,
    progress_bar: bool,
) -> ExactPosterior:
    """`GVI.exact`."""
    weight, term, conjugate = _divergence_of(gvi)
    with_nuts = _uses_nuts(method, term)
    if count(num_chains, "num_chains") < 2 or count(num_samples, "num_samples") < 10:
        raise GVIError("Chains are checked against each other: give at least 2 chains of 10 draws.")
    count(num_warmup, "num_warmup")
    if is_traced((checked(rng_key), args, kwargs)):
        raise GVIError("exact checks its chains in Python, so it cannot run under jit or vmap.")
    anchor, own, notes = _fits(gvi, weight, is_kl(term, LAST_STEP), rng_key, args, kwargs, progress_bar)
    target = Target.of(anchor._fitted, own._fitted)
    first, *randoms = np.random.default_rng(np.asarray(jax.random.key_data(rng_key))).spawn(num_chains + 1)
    probes = Probes.of(target, _key(first))
    if probes.noisy:
        raise GVIError(
            f"{target.fitted.objective.loss_text} is simulated, and a sampler needs the same loss each time "
            "that it visits a point. Use fit."
        )
    floor = _floor(target, probes)
    if not with_nuts:
        _check_for_smc(target.fitted, term, floor)
    with tqdm(randoms, "NUTS" if with_nuts else "SMC", unit="chain", disable=not progress_bar) as each:
        chains = (
            _by_nuts(target, weight, each, num_warmup, num_samples)
            if with_nuts
            else by_smc(target, probes, floor, weight, term, conjugate, each, num_samples)
        )
    if with_nuts and anchor.notes:
        notes.append(f"The chains began at a fit that is {anchor.status!r}. {' '.join(anchor.notes)}")
    if chains.atom is not None:
        notes.append(
            f"{100 * chains.atom.mass:.4g}% of the mass sits on the loss's minimiser: see `atom`. The draws "
            "describe only the rest."
        )
    if not floor.bounded:
        chains.faults.append("The loss has no lower bound, so the optimum may not exist.")
    result = ExactPosterior(
        target.fitted,
        chains,
        divergence=repr(gvi.loss.objective.divergence),
        notes=notes,
        assumptions=_assumptions(target.fitted, term, floor),
        loss_weights=own.loss_weights,
        columns=anchor._columns,
    )
    if result.status != "converged":
        warn(f"The exact optimum's status is {result.status!r}. {' '.join(result.notes)}")
    return result


def _key(random: np.random.Generator) -> Any:
    return random.integers(2**32, size=2, dtype=np.uint32)


def _divergence_of(gvi: Any) -> tuple[float, Divergence, Conjugate]:
    if not isinstance(gvi.loss, GeneralizedELBO):
        raise GVIError(
            f"exact needs a loss and a divergence, but this GVI has {type(gvi.loss).__name__}. Use LogLoss()."
        )
    divergence = gvi.loss.objective.divergence
    joint = joint_term(divergence, LAST_STEP)
    conjugate = None if joint is None else conjugate_of(joint[1], LAST_STEP)
    if joint is not None and conjugate is not None:
        return *joint, conjugate
    if joint is not None and isinstance(joint[1], Renyi):
        raise GVIError(
            f"The optimum's closed form needs a divergence that is convex in q, and {divergence!r} is not. "
            "Use an order below 1, or PowerDivergence."
        )
    raise GVIError(
        f"Under {divergence!r} the optimum has no known density against the prior. Use one of KL, Renyi "
        "below 1, McAllester or an f-divergence for all latents together, or finite_game on a grid."
    )


def _uses_nuts(method: str, term: Divergence) -> bool:
    if method not in ("auto", "nuts", "smc"):
        raise GVIError(f'method must be "auto", "nuts" or "smc", not {method!r}.')
    if method == "nuts" and not is_kl(term, LAST_STEP):
        raise GVIError(f'Under {term!r} the density has a constant that NUTS cannot find. Use method="smc".')
    return method != "smc" and is_kl(term, LAST_STEP)


def _fits(
    gvi: Any, weight: float, under_kl: bool, rng_key: Array, args: Any, kwargs: Any, progress_bar: bool
) -> tuple[Posterior, Posterior, list[str]]:
    """A Gaussian fit under KL, the fit that settles the loss, and what to say of them."""

    def fit(gvi: Any) -> Posterior:
        # A guide's troubles are not the optimum's, and those that bear on it go into the notes.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", GVIWarning)
            return gvi.fit(rng_key, *args, progress_bar=progress_bar, **kwargs)

    plain = copy.copy(gvi)
    plain._has_guide = plain._has_optim = False
    plain.loss = copy.copy(gvi.loss)
    plain.loss.objective = gvi.loss.objective.replace(divergence=KL() if weight == 1 else weight * KL())
    anchor = fit(plain)
    fitted = anchor._fitted
    if not fitted.layout.size:
        raise GVIError("The model has no continuous latent site, so there is nothing to sample.")
    if fitted.layout.plates:
        raise GVIError("exact needs all the rows, but the arguments hold a minibatch. Pass the whole data.")
    if anchor.status == "diverged":
        raise GVIError(f"The fit that finds the start diverged. {' '.join(anchor.notes)}")
    learned = list(fitted.program.model_params)
    notes = [f"The model's parameters {learned} are held at their fitted values."] if learned else []
    is_settled = not learned and not fitted.objective.automatic_sites(fitted.layout)
    if is_settled or (under_kl and not gvi._has_guide and not gvi._has_optim):
        return anchor, anchor, notes
    try:
        own = fit(gvi)
        reason = None if own.status != "diverged" else "It diverged."
    except GVIError as refusal:
        reason = str(refusal)
    if reason is None:
        return anchor, own, notes
    return anchor, anchor, [*notes, f"The loss is that of a fit under KL, as this GVI's own failed: {reason}"]


def _floor(target: Target, probes: Probes) -> Floor:
    level = np.zeros(target.layout.size)
    frame = Quadratic(np.asarray(target.loc, float), np.asarray(target.root, float), level, level, level)
    return find_floor(target.fitted, frame, probes.points[np.argmin(probes.loss)])


def _assumptions(fitted: Fitted, term: Divergence, floor: Floor) -> list[str]:
    improper = fitted.improper_sites
    failed = {
        f"{term!r} is not convex in q": isinstance(term, McAllester),
        f"the prior is improper, or has an unknown normaliser, at {improper}": improper,
        "the loss has no lower bound": not floor.bounded,
    }
    return [assumption for assumption, fails in failed.items() if fails]


def _check_for_smc(fitted: Fitted, term: Divergence, floor: Floor) -> None:
    if not can_sample_prior(fitted):
        cause = f"is improper at {fitted.improper_sites}" if fitted.improper_sites else "cannot be sampled"
        raise GVIError(
            f"SMC starts from the prior's draws, but the prior {cause}. Give it a proper prior that can be "
            'sampled, or use KL with method="nuts".'
        )
    try:
        jax.eval_shape(lambda fitted: require_unscaled(fitted.pair(jnp.asarray(fixed_key()))), fitted)
    except GVIError as refusal:
        raise GVIError(f"SMC under {term!r} is refused {refusal}") from None
    if allows_atom(term) and not floor.bounded:
        raise GVIError(
            f"The loss has no lower bound, and under {term!r} neither has the objective, so there is no "
            "optimum. Keep the likelihood's scale away from 0, or use KL()."
        )


def _by_nuts(
    target: Target, weight: float, randoms: Iterable[np.random.Generator], num_warmup: int, num_samples: int
) -> Chains:
    runs = []
    for random in randoms:
        # R-hat needs starts that are wider than the posterior.
        start = (1.5 * random.standard_normal(target.layout.size)).astype(target.loc.dtype)
        runs.append(jax.device_get(run_chain(target, weight, start, _key(random), num_warmup, num_samples)))
    points, statistics = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
    faults, total = [], statistics["diverging"].size
    if divergent := statistics["diverging"].sum():
        faults.append(
            f"{divergent:,} of {total:,} transitions diverged, so the chains may avoid a part of the "
            'posterior. Write a hierarchy in its non-centred form, or use method="smc".'
        )
    if (cut_short := np.sum(statistics["n_steps"] >= MOST_LEAPFROGS)) > total / 10:
        faults.append(f"{cut_short:,} of {total:,} paths were cut short. Reparameterise the model.")
    return Chains("NUTS", points, statistics, faults)
