"""Signs that a point guide found no mode, or that a Laplace guide's Gaussian does not describe it."""

from collections.abc import Iterator
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to

from numpyro_gvi.divergences.schedule import LAST_STEP
from numpyro_gvi.findings import Finding, NoCurvature, NoMode
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.laplace import curvature
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.autoguides import laplace_in
from numpyro_gvi.tracing.wrappers import typical_value

_FITTED = "Or leave the guide out, for a Gaussian that is fitted."
# Beyond this many sds, Newton's step says that the point is no minimum.
_OFF_THE_MODE = 0.5
# An energy that rises so many times as fast as the Gaussian's makes that three times too wide.
_TOO_STEEP = 9
# A spread is collapsing if it can shrink by a factor of e, with its elements, while the loss takes back under
# this share of what their prior gains, and the whole objective falls by so much.
_TAKEN_BACK, _FALL = 0.1, 0.5


@sized_jit(1)
def _collapsing(fitted: Fitted, pairs: tuple[tuple[str, str], ...]) -> Array:
    """For each latent and parent of its spread, whether the objective falls as that spread shrinks."""
    layout, strength = fitted.layout, fitted.objective.divergence.strength(LAST_STEP)
    there = fitted.run(fitted.program.centre()).model
    centre = layout.unpack(fitted.point_of(there))

    def collapses(name: str, parent: str) -> Array:
        prior = there.sites[name]["fn"]
        middle = biject_to(prior.support).inv(typical_value(prior))

        def at(shift: Array) -> tuple[Array, Array, Array]:
            gathered = middle + (centre[name] - middle) * jnp.exp(-jnp.abs(shift))
            run = fitted.model_at(layout.pack(centre | {parent: centre[parent] + shift, name: gathered}))
            # AutoDelta's mode is in the latents' own space.
            jacobian = 0.0 if laplace_in(fitted.program.guide) else run.log_jacobian(parent).sum()
            loss = fitted.loss(run, fixed_key()) / strength
            return run.log_prior(name), loss, loss - fitted.log_prior(run) + jacobian

        gain, lost, rise = (own[1:] - own[0] for own in jax.lax.map(at, jnp.array([0.0, -1.0, 1.0])))
        # A spread that has underflowed gives NaN.
        return jnp.any(~((gain <= 0) | (jnp.abs(lost) > _TAKEN_BACK * gain) | (rise > -_FALL)))

    return jnp.stack([collapses(*pair) for pair in pairs])


def _of_spreads(fitted: Fitted, points: set[str]) -> Iterator[Finding]:
    latents = fitted.layout.latents
    pairs = tuple(
        (k, parent) for k in sorted(points) for parent in sorted(latents[k].spread_parents & points - {k})
    )
    for name, parent in compress(pairs, np.asarray(_collapsing(fitted, pairs))) if pairs else ():
        yield NoMode(
            f"The joint density has no mode: it rises without end as {name!r} gathers at its centre and the "
            f"spread that {parent!r} sets shrinks. Leave the guide out, or use the non-centred form."
        )


def _of_curvature(result: Result) -> Iterator[Finding]:
    problem, labels = result.problem, result.fitted.labels
    program, setting = problem.stepper.program.whole(problem.data), problem.stepper.setting(result.state)
    found = curvature(program, problem.objective, problem.data, setting)
    if not found.is_positive:
        yield NoCurvature(
            f"The Hessian is singular or not positive along {labels[found.flattest]}, so the draws are all "
            f"one point. If covariates are nearly collinear, centre them or use float64. {_FITTED}"
        )
    elif np.max(found.rises) > _TOO_STEEP:
        yield NoCurvature(
            f"The objective rises {np.max(found.rises):.0f} times as fast along "
            f"{labels[np.argmax(found.rises)]} as its Hessian says, as where a loss has kinks, so the "
            f"Gaussian is too wide. Use AutoDelta for the point alone. {_FITTED}"
        )
    elif found.distance > _OFF_THE_MODE:
        yield NoMode(f"The point is {found.distance:.2g} sds from the mode. Go on for longer. {_FITTED}")


def mode_findings(result: Result) -> list[Finding]:
    request, program = result.problem.request, result.problem.stepper.program
    if not request.until_settled or not program.pieces.points:
        return []
    found = [] if request.stock_loss else list(_of_spreads(result.fitted, program.pieces.points))
    return found if found or laplace_in(program.guide) is None else list(_of_curvature(result))
