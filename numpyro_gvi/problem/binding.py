"""A request, bound to the model's arguments."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer.autoguide import AutoNormal

from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.tolerant_kl import is_tolerant, model_under
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.guides.default import DefaultGuide, for_model, outgrows_the_gaussian
from numpyro_gvi.losses.density_power import WIDEST_LONE_EVENT, DensityPowerLoss
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.batches import Batches, Stream
from numpyro_gvi.problem.request import Request
from numpyro_gvi.problem.scaling import scaled_model, takes_any_length, with_stream
from numpyro_gvi.problem.stepper import Stepper
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.autoguides import hand_written, set_up
from numpyro_gvi.tracing.closures import refresh_closures
from numpyro_gvi.tracing.contamination import outlying_names, sound, tolerant
from numpyro_gvi.tracing.data_checks import check_data, check_integers
from numpyro_gvi.tracing.headers import Headers, headers_of
from numpyro_gvi.tracing.in_turn import in_turn
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model import BoundModel, first_reading
from numpyro_gvi.tracing.program import Program
from numpyro_gvi.tracing.row_names import Columns, row_labels

# Above this many latent coordinates, or rows times coordinates, a step's cost is in the particles.
_SMALL_MODEL, _SMALL_PRODUCT = 1000, 10**6
#: A subsampled model with more rows and coordinates than this is spared the many passes over all its rows.
MOST_ROWS_UNASKED = 10**6
# Minibatches give only the Gaussian. Where that will not do, the right answer is worth about half an hour.
_MOST_ROWS_FOR_CHAINS = 3 * 10**7


@dataclass(frozen=True)
class Problem:
    """A request with its compiled step and its data, which are fixed from here on."""

    request: Request
    stepper: Stepper
    #: The model's array arguments; with a `stream`, its first batch.
    data: Data
    stream: Stream | None
    #: The user's pandas and xarray columns, which label the rows.
    columns: list[tuple[np.ndarray, np.ndarray]]
    headers: Headers
    #: Whether the data came as `Batches`, whose rows have no order that a report could go by.
    is_unordered: bool

    @property
    def is_whole(self) -> bool:
        """Whether every step sees all the rows."""
        return self.stream is None and not self.stepper.layout.plates

    @property
    def objective(self) -> Objective:
        return self.request.objective

    def changed(self, **changes: Any) -> Self:
        """The same program and data, for a request with other numbers or another start."""
        return replace(self, request=self.request.changed(**changes))


def bind(
    request: Request, args: tuple[Any, ...], kwargs: dict[str, Any], *, streams: bool = False
) -> Problem:
    """Trace the model and the guide, check the data, and choose the estimators."""
    model, guide, objective, stream = request.model, request.guide, request.objective, None
    kwargs = kwargs | request.static_kwargs
    if streams and args and isinstance(args[0], Batches):
        stream = Stream(args[0])
        model = scaled_model(model, guide, objective, stream, args[1:], kwargs)
        args, kwargs = with_stream(stream, args[1:], kwargs)
    if any(isinstance(value, Batches) for value in (*args, *kwargs.values())):
        raise GVIError("Batches can be only the first of the model's arguments, and only in fit.")
    own = None if request.stock_loss else objective
    bound = partial(
        bind_program, guide=guide, objective=own, rng_key=request.rng_key, args=args, kwargs=kwargs
    )
    program, data = bound(model)
    if own is not None and (lone := _lone_vectors(own, program.layout)):
        program, data = bound(tolerant(in_turn(sound(model), lone), outlying_names(model)))
    if is_tolerant(objective.divergence):
        program, data = bound(model_under(objective.divergence, program.model))
    # KL takes the default guide of any model, and a fit by curvature never needs its estimator.
    is_plain = (
        streams and guide is None and isinstance(objective.divergence, KL) and not program.layout.plates
    )
    if own is not None:
        own.check_losses(program.model) if is_plain else own.plan(program)
    if stream is not None:
        stream.attach(data)
    elif streams and own is not None and guide is None and request.optim is None and not is_plain:
        program = remembered(("groups", program), partial(_over_all_groups, program, data))
        own.plan(program)
    headers = headers_of(args, kwargs) + (stream.headers if stream else [])
    columns = row_labels(args, kwargs)
    return Problem(request, _stepper(request, program), data, stream, columns, headers, stream is not None)


def _stepper(request: Request, program: Program) -> Stepper:
    layout = program.layout
    is_small = layout.size <= _SMALL_MODEL and layout.size * layout.rows <= _SMALL_PRODUCT
    particles = request.particles or (8 if is_small else 2)
    return Stepper(program, request.elbo, request.optim, particles, request.forward_mode)


def with_all_rows(problem: Problem) -> Problem | None:
    """The problem without its minibatches, if it has any and is small enough."""
    model = problem.stepper.program.model
    most = _MOST_ROWS_FOR_CHAINS if outgrows_the_gaussian(model.layout) else MOST_ROWS_UNASKED
    if problem.stream or model.whole is model or model.whole.cost > most:
        return None
    return replace(problem, stepper=_stepper(problem.request, problem.stepper.program.whole(problem.data)))


def with_all_batches(problem: Problem, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Problem | None:
    """The problem with its `Batches` joined, if they are few enough and the model can take them so."""
    request, stream = problem.request, problem.stream
    assert stream is not None
    if problem.stepper.program.model.cost * stream.steps_in_a_pass > _MOST_ROWS_FOR_CHAINS:
        return None
    if (joined := stream.joined()) is None:
        return None
    call = (*joined[0], *args[1:]), joined[1] | kwargs
    batch = with_stream(stream, args[1:], kwargs | request.static_kwargs)
    if not takes_any_length(request.model, stream, batch, (call[0], call[1] | request.static_kwargs)):
        return None
    return replace(bind(request, *call, streams=True), headers=problem.headers, is_unordered=True)


def _lone_vectors(objective: Objective, layout: Layout) -> tuple[str, ...]:
    """The sites that are one long vector, of which their loss could discount only all or nothing."""
    return tuple(
        name
        for name, loss in objective.losses(layout).items()
        if isinstance(loss, DensityPowerLoss)
        and not (site := layout.observed[name]).shape
        and math.prod(site.event_shape) > WIDEST_LONE_EVENT
    )


def bind_program(
    model: Callable[..., Any],
    guide: Callable[..., Any] | None,
    objective: Objective | None,
    rng_key: Array,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    blind: bool = False,
) -> tuple[Program, Data]:
    """Bind the arguments and check the data.

    ``objective`` is None under a stock ELBO. ``blind`` says that the data are stand-ins.
    """
    for role, fn in (("model", model), ("guide", guide or model)):
        if not callable(fn) or isinstance(fn, type):
            raise GVIError(f"The {role} must be a function or a guide object, but it is {fn!r}.")

    refresh_closures(model, guide)

    def with_guide(bound: BoundModel, guide: Callable[..., Any], data: Data) -> Program:
        plain = objective is None or all(
            isinstance(loss, LogLoss) for loss in objective.losses(bound.layout).values()
        )
        set_up(guide, bound.template.fill(data), rng_key, ignore_data=blind or not plain)
        return Program(bound, guide, data)

    def build(bound: BoundModel, data: Data) -> Program:
        bound.whole.frozen  # noqa: B018  (now, while the function computes what it was bound to)
        if objective is not None:
            objective.check_sites(bound.layout)
            _check_once(bound, data, row_labels(args, kwargs), objective.integrated_sites(bound.layout))
        elif not blind:
            check_integers(bound, data, row_labels(args, kwargs))
        if guide is not None:
            return with_guide(bound, guide, data)
        known = remembered(("default", bound.key), lambda: with_guide(bound, _default_guide(bound), data))
        return for_model(known, bound)

    return first_reading(build, model, args, kwargs, hand_written(guide))


def _over_all_groups(program: Program, data: Data) -> Program:
    """The program with the whole of each subsampled plate that holds latents, if the arguments allow.

    A group's own parameters learn only while it is in the batch, and each needs as many visits as a fit takes
    steps. So minibatches of groups save no work, and only add noise.
    """
    layout = program.layout
    holding = (own for own in layout.plates if any(own.name in layout.axes[name] for name in layout.latents))
    whole = tuple(plate._replace(batch_size=plate.size) for plate in holding)
    if not whole or program.model.whole is program.model:
        return program
    return Program(program.model.with_batches(whole), program.guide, data)


def _check_once(model: BoundModel, data: Data, columns: Columns, integrated: tuple[str, ...]) -> None:
    """`check_data`, unless the same JAX arrays passed last time. Those cannot have changed."""
    is_fixed = all(isinstance(array, jax.Array) for array in data) and not is_traced(data)
    if not is_fixed or model.template.signature is None:
        return check_data(model, data, columns, integrated)
    passed: list[Any] = remembered(("passed", model.key, integrated), list)
    if not passed or any(own() is not array for own, array in zip(passed, data, strict=True)):
        check_data(model, data, columns, integrated)
        passed[:] = map(weakref.ref, data)


def _default_guide(model: BoundModel) -> Callable[..., Any]:
    if not any(latent.subsampled for latent in model.layout.latents.values()):
        return DefaultGuide(model)
    # Local latents in a minibatch need parameters for each row, which AutoNormal knows how to subsample.
    hidden = list(model.layout.discrete)
    return AutoNormal(handlers.block(handlers.seed(model.fn, 0), hide=hidden) if hidden else model.fn)
