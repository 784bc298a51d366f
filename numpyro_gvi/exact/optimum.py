"""`exact_posterior`: from a `GVI` to draws of its objective's minimum over all distributions."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from numpyro_gvi import path
from numpyro_gvi.adversary.floor import Floor, failed_assumptions, find_floor
from numpyro_gvi.adversary.pool import can_sample_prior
from numpyro_gvi.checking.stages import CHECK_FINDINGS
from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.pair.requirements import require_unscaled
from numpyro_gvi.divergences.schedule import frozen_at
from numpyro_gvi.divergences.tolerant_kl import is_tolerant
from numpyro_gvi.errors import GVIError, Refusal
from numpyro_gvi.exact.closed_forms import by_smc
from numpyro_gvi.exact.nuts import MOST_LEAPFROGS, run_chain
from numpyro_gvi.exact.sampled import ExactPosterior
from numpyro_gvi.exact.target import Target, TrialDraws
from numpyro_gvi.findings import BorrowedFromFit, Finding, PointMass, RoughGeometry, UnboundedLoss
from numpyro_gvi.foundation.keys import fixed_key, host_key, host_random
from numpyro_gvi.foundation.pytree import count, is_traced
from numpyro_gvi.problem.request import Request
from numpyro_gvi.result.checked import Chains
from numpyro_gvi.result.finished import Ending, Result
from numpyro_gvi.result.fitted import Fitted

# R-hat needs starts that are wider than the posterior.
_START_WIDTH = 1.5


def exact_posterior(
    request: Request, args: Any, kwargs: Any, method: str, num_chains: int, num_samples: int, num_warmup: int
) -> ExactPosterior:
    """`GVI.exact`."""
    (weight, term), rng_key = _divergence_of(request), request.rng_key
    with_nuts = _uses_nuts(method, term)
    if count(num_chains, "num_chains") < 2 or count(num_samples, "num_samples") < 10:
        raise GVIError("Chains are checked against each other: give at least 2 chains of 10 draws.")
    count(num_warmup, "num_warmup")
    if is_traced((rng_key, args, kwargs)):
        raise GVIError("exact checks its chains in Python, so it cannot run under jit or vmap.")
    anchor, own, notes = _fits(
        request.changed(checks=with_nuts, refines=False), weight, term.is_kl, args, kwargs
    )
    target = Target.of(anchor.own, own.own)
    first, *randoms = host_random(rng_key).spawn(num_chains + 1)
    trials = TrialDraws.of(target, host_key(first))
    if trials.noisy:
        raise GVIError(
            f"{target.fitted.objective.loss_text} is simulated, and a sampler needs the same loss each time "
            "that it visits a point. Use fit."
        )
    floor = find_floor(target.fitted, np.asarray(target.root, float), trials.points[np.argmin(trials.loss)])
    if not with_nuts:
        _check_for_smc(target.fitted, term, floor)
    with tqdm(
        randoms, "NUTS" if with_nuts else "SMC", unit="chain", disable=not request.progress_bar
    ) as each:
        chains = (
            _by_nuts(target, anchor.fitted.setting.params, weight, each, num_warmup, num_samples)
            if with_nuts
            else by_smc(target, trials, floor, weight, term, each, num_samples)
        )
    if with_nuts and anchor.findings:
        status, said, _ = anchor.verdict
        notes.append(BorrowedFromFit(f"The chains began at a fit that is {status!r}. {' '.join(said)}"))
    if chains.atom is not None:
        where = f"{100 * chains.atom.mass:.4g}% of the mass sits on the loss's minimiser: see `atom`."
        notes.append(PointMass(f"{where} The draws describe only the rest."))
    if not floor.bounded:
        chains.faults.append(
            UnboundedLoss(
                "The loss has no lower bound, so the optimum may not exist. Give each scale a prior that "
                "keeps away from 0."
            )
        )
    result = ExactPosterior(
        target.fitted,
        chains,
        divergence=repr(request.objective.divergence),
        notes=notes,
        assumptions=failed_assumptions(target.fitted, term, floor),
        columns=anchor.problem.columns,
    )
    result._verdict.warn("The exact optimum")
    return result


def _divergence_of(request: Request) -> tuple[float, Divergence]:
    if request.stock_loss:
        raise GVIError(
            f"exact needs a loss and a divergence, but this GVI has {request.stock_loss}. Use LogLoss()."
        )
    divergence = request.objective.divergence
    joint = frozen_at(divergence).joint()
    if joint is not None and joint[1].has_conjugate:
        return joint
    if joint is not None and not joint[1].convex and joint[1].transport is None:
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
    if method == "nuts" and not term.is_kl:
        raise GVIError(f'Under {term!r} the density has a constant that NUTS cannot find. Use method="smc".')
    return method != "smc" and term.is_kl


def _fits(
    request: Request, weight: float, under_kl: bool, args: Any, kwargs: Any
) -> tuple[Result, Result, list[Finding]]:
    """A Gaussian fit under KL, the fit that settles the loss, and what to say of them."""
    plain = request.objective
    if not is_tolerant(plain.divergence):
        plain = plain.replace(divergence=KL() if weight == 1 else weight * KL())
    anchor = path.fit(request.changed(guide=None, optim=None, objective=plain), args, kwargs).without(
        *CHECK_FINDINGS
    )
    fitted = anchor.own
    if not fitted.layout.size:
        raise GVIError("The model has no continuous latent site, so there is nothing to sample.")
    if fitted.layout.plates or anchor.problem.stream:
        raise GVIError("exact needs all the rows, but the arguments hold a minibatch. Pass the whole data.")
    if anchor.ending is Ending.NOT_FINITE:
        raise GVIError(f"The fit that finds the start diverged. {' '.join(anchor.verdict.notes)}")
    notes: list[Finding] = []
    if learned := list(fitted.program.model_params):
        notes.append(BorrowedFromFit(f"The model's parameters {learned} are held at their fitted values."))
    is_settled = not learned and not fitted.objective.automatic_sites(fitted.layout)
    if is_settled or (under_kl and request.guide is None and request.optim is None):
        return anchor, anchor, notes
    try:
        own = path.fit(request.changed(checks=False), args, kwargs)
        if own.ending is not Ending.NOT_FINITE:
            return anchor, own, notes
        reason = "It diverged."
    except GVIError as refusal:
        reason = str(refusal)
    notes.append(BorrowedFromFit(f"The loss is that of a fit under KL, as this GVI's own failed: {reason}"))
    return anchor, anchor, notes


def _check_for_smc(fitted: Fitted, term: Divergence, floor: Floor) -> None:
    if not can_sample_prior(fitted):
        cause = f"is improper at {fitted.improper_sites}" if fitted.improper_sites else "cannot be sampled"
        raise GVIError(
            f"SMC starts from the prior's draws, but the prior {cause}. Give it a proper prior that can be "
            'sampled, or use KL with method="nuts".'
        )
    try:
        jax.eval_shape(lambda fitted: require_unscaled(fitted.pair(fixed_key())), fitted)
    except Refusal as refusal:
        raise GVIError(f"SMC under {term!r} is refused {refusal}") from None
    if term.allows_atoms and not floor.bounded:
        raise GVIError(
            f"The loss has no lower bound, and under {term!r} neither has the objective, so there is no "
            "optimum. Keep the likelihood's scale away from 0, or use KL()."
        )


def _by_nuts(
    target: Target,
    frame: dict[str, Any],
    weight: float,
    randoms: Iterable[np.random.Generator],
    num_warmup: int,
    num_samples: int,
) -> Chains:
    runs = []
    for random in randoms:
        start = (_START_WIDTH * random.standard_normal(target.layout.size)).astype(target.loc.dtype)
        runs.append(
            jax.device_get(run_chain(target, frame, weight, start, host_key(random), num_warmup, num_samples))
        )
    points, statistics = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
    faults: list[Finding] = []
    total = statistics["diverging"].size
    if divergent := statistics["diverging"].sum():
        faults.append(
            RoughGeometry(
                f"{divergent:,} of {total:,} transitions diverged, so the chains may avoid a part of the "
                'posterior. Tighten the priors on its scales, or use method="smc".'
            )
        )
    if (cut_short := np.sum(statistics["n_steps"] >= MOST_LEAPFROGS)) > total / 10:
        faults.append(
            RoughGeometry(f"{cut_short:,} of {total:,} paths were cut short. Reparameterise the model.")
        )
    return Chains("NUTS", points, statistics, faults)
