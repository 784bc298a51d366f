"""Where the default guide's second stage begins: at the nesting about the Gaussian that was fitted."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.per_site import PerSite
from numpyro_gvi.divergences.schedule import frozen_at
from numpyro_gvi.energy.nest import Nest
from numpyro_gvi.energy.nesting import nesting_of, with_small_core
from numpyro_gvi.errors import GVIError
from numpyro_gvi.fitting.initial_state import assembled
from numpyro_gvi.foundation.gaussians import cholesky_of_root
from numpyro_gvi.guides.default import BENDS, STAGE, gaussian_parts, staged_program
from numpyro_gvi.guides.nested import Nesting, bend_count
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.stepper import Stepper, tracker_of, with_tracker
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_terms import kl_weight
from numpyro_gvi.tracing.program import Params

# A draw costs a factorisation, and the bends need little precision.
_PARTICLES = 4
# The start is near the end, and thousands of bends would jitter at the usual first rate.
_FIRST_RATE = 1.5


def head_of(fitted: Fitted) -> tuple[list[str], Divergence] | None:
    """Where all but a few top-level sites are under ``λ KL``: those sites, and the divergence so written."""
    (outer, split, _), *more = frozen_at(fitted.objective.divergence, int(fitted.setting.step)).summands()
    if more or not isinstance(split, PerSite):
        return None
    latents = fitted.layout.latents
    own = {name: split.divergences.get(name, split.default) for name in latents}
    joints = {name: divergence.joint() for name, divergence in own.items()}
    weights = {name: joint[0] for name, joint in joints.items() if joint and joint[1].is_kl}
    head = [name for name in latents if name not in weights]
    if len(set(weights.values())) != 1 or not head or any(latents[name].parents for name in head):
        return None
    weight = max(weights.values())
    return head, outer * PerSite({name: own[name] for name in head}, weight * KL())


def _with_head(nest: Nest, names: list[str], params: Params) -> Nesting:
    """With these sites first among the scales. Those start where the first stage's ``params`` have them."""
    (loc, first_root), layout = gaussian_parts(params), nest.energy.layout
    (scales, rest), head = nest.surrogate.pattern[:2], layout.indices(names)
    nest = nest._replace(surrogate=(surrogate := nest.surrogate.moved(loc[scales] - nest.surrogate.scales)))
    order, is_kept = np.append(head, np.setdiff1d(scales, head)), ~np.isin(rest, head)
    nesting, locals_ = nesting_of(nest), sum(surrogate.pattern.counts)
    if not is_kept[:locals_].all():
        raise GVIError("A head is no part of the groups.")
    # From the new scales' offsets to those of the old, and to the head's in the units of the rest.
    to_scales, to_rest = 1.0 * (scales[:, None] == order), (rest[:, None] == order) / surrogate.unit[:, None]
    pulls = np.stack([term.hessian.tocsr() @ to_rest for term in surrogate.terms])[:, is_kept]
    own, links, border, core, slope = nesting["terms"]
    in_core, origin = is_kept[locals_:], (rest[:, None] == order).T @ surrogate.origin
    moves = [(one.given.mean - other.given.mean)[order] / 2 for one, other in nest.along_scales()]
    root = np.vstack([*moves, surrogate.whitened(1.0 * (order[:, None] == np.arange(layout.size))).T]).T
    # The nest is KL's, which other divergences widen.
    sd = first_root if first_root.ndim == 1 else np.linalg.norm(first_root, axis=1)
    root[: len(head)] *= np.maximum(1, sd[head] / np.linalg.norm(root[: len(head)], axis=1))[:, None]
    ranks = np.argsort(np.append(head, np.setdiff1d(np.arange(layout.size), head)))
    is_moving = nesting["powers"].size > 0
    return nesting | {
        "head": {name: layout.indices([name]) for name in names},
        "places": np.argsort(ranks[np.append(order, rest[is_kept])]),
        "scale_loc": loc[order],
        "scale_root": cholesky_of_root(root, np),
        "centre": surrogate.origin[is_kept],
        "unit": surrogate.unit[is_kept],
        "terms": [
            own,
            links,
            border[..., in_core],
            core[:, in_core][..., in_core],
            slope[:, is_kept] + pulls @ (loc[order] - origin),
        ],
        "pulls": pulls + nesting["pulls"][:, is_kept] @ to_scales,
        "powers": nesting["powers"] @ to_scales if is_moving else nesting["powers"],
        "stretches": nesting["stretches"][:, is_kept] @ to_scales if is_moving else np.zeros(0),
        "tilt": nesting["tilt"][is_kept] @ to_scales,
        "reach": nesting["reach"] @ to_scales,
    }


def nested_problem(result: Result, nest: Nest) -> Problem:
    """The same objective over the nested guide. It raises `GVIError` if the divergence refuses that."""
    problem, old, fitted = result.problem, result.problem.stepper, result.own
    weight, objective, nest = kl_weight(fitted), fitted.objective, with_small_core(nest)
    if head := head_of(fitted):
        nesting, objective = (
            _with_head(nest, head[0], fitted.setting.params),
            objective.replace(divergence=head[1]),
        )
    else:
        nesting = nesting_of(nest)
    if weight is not None and not objective.divergence.is_kl:
        # The nested guide has no law for each site, but KL at each site is the joint KL.
        objective = objective.replace(divergence=weight * KL())
    program, nesting = staged_program(old.program.model, problem.data, nesting, bool(weight or head))
    stepper = Stepper(program, old.elbo, None, problem.request.particles or min(old.particles, _PARTICLES))
    values = fitted.setting.params | {
        STAGE: nesting,
        BENDS: np.zeros(bend_count(nesting), jnp.result_type(float)),
    }
    params, mutable = (
        {name: values[name] for name in own} for own in (program.param_shapes, program.mutable_shapes)
    )
    # The two stages are compared, so they share the units of the rows.
    problem = problem.changed(objective=objective)
    state = assembled(
        stepper, problem.objective, problem.data, params, mutable, {}, None, result.state.rng_key
    )
    state = with_tracker(state, **tracker_of(result.state)._asdict())
    return replace(problem, stepper=stepper).changed(
        init_state=state, checkpoint=None, first_rate=_FIRST_RATE, rough=True
    )
