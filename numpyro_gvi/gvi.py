"""`GVI`: SVI's surface, and a fit that needs no choices."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import ELBO, SVI, Trace_ELBO, TraceMeanField_ELBO
from numpyro.infer.svi import SVIRunResult, SVIState
from numpyro.infer.util import transform_fn
from numpyro.optim import SGD

from numpyro_gvi import path
from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.errors import GVIError, warn
from numpyro_gvi.exact.optimum import exact_posterior
from numpyro_gvi.exact.sampled import ExactPosterior
from numpyro_gvi.fitting.initial_state import begin
from numpyro_gvi.fitting.stock import run_stock
from numpyro_gvi.foundation.archive import PathLike
from numpyro_gvi.foundation.compiling import recalled, remembered
from numpyro_gvi.foundation.isolation import HANDLERS, undebugged
from numpyro_gvi.foundation.keys import checked
from numpyro_gvi.foundation.pytree import count
from numpyro_gvi.guides.default import as_users_see_it
from numpyro_gvi.guides.laplace import lend_objective
from numpyro_gvi.objective import GeneralizedELBO, Objective
from numpyro_gvi.posterior import Posterior
from numpyro_gvi.problem import stepper as stepping
from numpyro_gvi.problem.binding import Problem, bind
from numpyro_gvi.problem.default_optimiser import stand_in
from numpyro_gvi.problem.request import MAX_STEPS, Request
from numpyro_gvi.problem.stepper import RESERVED, Stepper, tracker_of
from numpyro_gvi.reporting.live import Live
from numpyro_gvi.result.finished import Ending, Result
from numpyro_gvi.sweep import Sweep, fit_each, pairings, reported
from numpyro_gvi.tracing.arguments import Data, foreign_kinds, readings
from numpyro_gvi.tracing.contamination import tolerant
from numpyro_gvi.tracing.program import Params


@undebugged
class GVI(SVI):
    """Generalized variational inference: minimise ``E_q[loss] + divergence(q, prior)`` over a guide.

    It stands in for ``SVI``, with the same model, guide and methods. `fit` also chooses the start, the step
    size and when to stop.

    Parameters
    ----------
    model, guide, optim
        As in ``SVI``. The default guide is a Gaussian in unconstrained space, full-rank up to 200
        coordinates. The default optimiser is Adam in units of the guide's own spread.
    loss
        A `Loss`, or a dict of them by site, in which ``"prior"`` assigns a factor to the prior. The default
        is `LogLoss`. A stock ELBO gives SVI's numbers.
    divergence
        The default is `KL`.
    num_particles
        Draws from the guide in each step, in mirrored pairs. The default is 8, or 2 for a large model.
    outlying_groups
        A plate of latents, or a latent vector, in which a whole group may be wrong. Such a group then moves
        neither the groups' mean nor their spread. A list names several, and a dict such as
        ``{"clinic": names}`` also labels the groups.
    **static_kwargs
        Passed to the model and the guide at every call.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import BetaLoss
    >>> def model(y):
    ...     mu = numpyro.sample("mu", dist.Normal(0, 10))
    ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
    >>> y = np.array([2.1, 1.8, 2.3, 1.6, 2.2, 50.0])
    >>> posterior = GVI(model, loss=BetaLoss(0.5)).fit(jax.random.key(0), y, progress_bar=False)
    >>> posterior.status, round(float(posterior.summary().loc["mu", "mean"]), 1)
    ('converged', 2.0)
    """

    guide: Any

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any] | None = None,
        optim: Any = None,
        loss: Any = None,
        divergence: Divergence | None = None,
        num_particles: int | None = None,
        *,
        outlying_groups: str | list[str] | dict[str, Any] | None = None,
        **static_kwargs: Any,
    ) -> None:
        names, self._group_labels = _named_groups(outlying_groups)
        model = tolerant(model, names)
        elbo = _as_elbo(loss, divergence, num_particles)
        super().__init__(model, guide, SGD(0.0) if optim is None else optim, elbo, **static_kwargs)
        if optim is None:
            del self.optim
        self._has_guide, self._has_optim = guide is not None, optim is not None
        self._chooses_particles = num_particles is None and not isinstance(loss, ELBO)
        self._identity = object()

    @cached_property
    def optim(self) -> Any:
        """The optimiser. A stand-in for the default is made when it is first read, as it imports Optax."""
        return stand_in()

    def __getstate__(self) -> dict[str, Any]:
        """Without the default optimiser's stand-in, which holds closures and is made again when needed."""
        return {name: value for name, value in vars(self).items() if name != "optim" or self._has_optim}

    @property
    def _is_stock(self) -> bool:
        return not isinstance(self.loss, GeneralizedELBO)

    def _passes_through(self, state: SVIState | None = None) -> bool:
        """Whether SVI itself does the work. A state that `fit` made is ours even under a stock ELBO."""
        if state is not None:
            return (
                self._is_stock and isinstance(state, SVIState) and RESERVED not in (state.mutable_state or {})
            )
        return self._is_stock and self._has_guide and self._has_optim

    @property
    def _objective(self) -> Objective:
        return (GeneralizedELBO() if self._is_stock else self.loss).objective

    def _request(self, rng_key: Array, **options: Any) -> Request:
        return Request(
            self.model,
            self.guide if self._has_guide else None,
            self.optim if self._has_optim else None,
            None if self._chooses_particles else self.loss.num_particles,
            self.loss,
            self._objective,
            self.static_kwargs,
            checked(rng_key),
            group_labels=self._group_labels,
            **options,
        )

    def _fit_request(self, rng_key: Array, progress_bar: bool, kwargs: dict[str, Any]) -> Request:
        """Take the options of `fit` out of ``kwargs``."""
        names = "init_params", "init_state", "checkpoint", "calibrate_by"
        options = {name: kwargs.pop(name, None) for name in names}
        steps = count(kwargs.pop("max_steps", MAX_STEPS), "max_steps")
        return self._request(
            rng_key,
            steps=steps,
            progress_bar=progress_bar,
            refines=bool(kwargs.pop("refine", True)),
            **options,
        )

    def _showing(self, problem: Problem) -> Problem:
        """Set the attributes that SVI's users read."""
        program = problem.stepper.program
        self.guide, self.constrain_fn = as_users_see_it(program), partial(_constrain, program.transforms)
        lend_objective(program, problem.objective, problem.data)
        return problem

    def _bind_for_a_step(
        self, state: SVIState, args: Any, kwargs: Any, forward_mode: bool = False
    ) -> tuple[Stepper, Data]:
        """Bind once for each shape of the arguments, as ``jit`` would."""
        tracker_of(state)
        template, data, _ = next(readings(args, kwargs | self.static_kwargs))
        shapes = template.signature, tuple(map(jax.typeof, data)), foreign_kinds(args, kwargs)
        key = "stepper", self._identity, shapes, forward_mode, self.loss, self.optim
        if known := recalled(key):
            return known, data
        problem = self._showing(bind(self._request(state.rng_key, forward_mode=forward_mode), args, kwargs))
        program = problem.stepper.program
        if (
            template.signature
            and program.model.template.signature == template.signature
            and program.is_reusable
        ):
            remembered(key, lambda: problem.stepper)
        return problem.stepper, problem.data

    def init(self, rng_key: Array, *args: Any, init_params: Params | None = None, **kwargs: Any) -> SVIState:
        """As in ``SVI``. Under a robust loss, a Gaussian autoguide starts at the best minimum found."""
        if self._passes_through():
            return _alone(super().init)(rng_key, *args, init_params=init_params, **kwargs)
        request = self._request(rng_key, until_settled=False, init_params=init_params)
        return begin(self._showing(bind(request, args, kwargs)))[1]

    def update(
        self, svi_state: SVIState, *args: Any, forward_mode_differentiation: bool = False, **kwargs: Any
    ) -> tuple[SVIState, Array]:
        """As in ``SVI``, but compiled once for each shape of the arguments."""
        if self._passes_through(svi_state):
            return _alone(super().update)(
                svi_state, *args, forward_mode_differentiation=forward_mode_differentiation, **kwargs
            )
        stepper, data = self._bind_for_a_step(svi_state, args, kwargs, forward_mode_differentiation)
        return stepping.update(stepper, svi_state, self._objective, data, False)

    def stable_update(
        self, svi_state: SVIState, *args: Any, forward_mode_differentiation: bool = False, **kwargs: Any
    ) -> tuple[SVIState, Array]:
        """`update`, except that a step that is not finite gives NaN and is not taken."""
        if self._passes_through(svi_state):
            return _alone(super().stable_update)(
                svi_state, *args, forward_mode_differentiation=forward_mode_differentiation, **kwargs
            )
        stepper, data = self._bind_for_a_step(svi_state, args, kwargs, forward_mode_differentiation)
        return stepping.update(stepper, svi_state, self._objective, data, True)

    def evaluate(self, svi_state: SVIState, *args: Any, **kwargs: Any) -> Array:
        """The estimate of the objective that the next `update` would return."""
        if self._passes_through(svi_state):
            return _alone(super().evaluate)(svi_state, *args, **kwargs)
        stepper, data = self._bind_for_a_step(svi_state, args, kwargs)
        return stepping.evaluate(stepper, svi_state, self._objective, data)

    def get_params(self, svi_state: SVIState) -> Params:
        """The constrained parameters of the model and the guide, without a divergence's own."""
        if self.constrain_fn is None:
            raise GVIError("This GVI has not seen the model's arguments yet. Call init, run or fit first.")
        return super().get_params(svi_state)

    def run(
        self,
        rng_key: Array,
        num_steps: int,
        *args: Any,
        progress_bar: bool = True,
        stable_update: bool = False,
        forward_mode_differentiation: bool = False,
        init_state: SVIState | None = None,
        init_params: Params | None = None,
        **kwargs: Any,
    ) -> SVIRunResult:
        """As in ``SVI``, as a compiled loop that new data of the same shape reuses.

        A step that is not finite ends the run, unless ``stable_update`` skips it: the result keeps the last
        finite state, the remaining losses are NaN, and a warning names the site.
        """
        steps = count(num_steps, "num_steps")
        if self._passes_through(init_state):
            if init_state is None or self.constrain_fn is None:
                fresh = _alone(super().init)(rng_key, *args, init_params=init_params, **kwargs)
            update = _alone(super().stable_update if stable_update else super().update)
            state, losses = run_stock(
                lambda state: update(
                    state, *args, forward_mode_differentiation=forward_mode_differentiation, **kwargs
                ),
                fresh if init_state is None else init_state,
                steps,
                progress_bar,
            )
            return SVIRunResult(self.get_params(state), state, losses)

        request = self._request(
            rng_key,
            steps=steps,
            until_settled=False,
            init_params=init_params,
            init_state=init_state,
            progress_bar=progress_bar,
            persist=stable_update,
            forward_mode=forward_mode_differentiation,
        )
        result = path.solve(self._showing(bind(request, args, kwargs)))
        if result.ending is Ending.COUNTED:
            result.verdict.warn()
        else:
            warn(result.findings[0])
        return SVIRunResult(self.get_params(result.state), result.state, jax.device_put(result.losses))

    def fit(
        self,
        rng_key: Array,
        *args: Any,
        max_steps: int = MAX_STEPS,
        progress_bar: bool = True,
        init_params: Params | None = None,
        init_state: SVIState | None = None,
        checkpoint: PathLike | None = None,
        calibrate_by: Any = None,
        refine: bool = True,
        **kwargs: Any,
    ) -> Posterior:
        """Find a start, optimise until the posterior has settled, and check the result.

        Each of the result's `Posterior.notes` also warns, as a `GVIWarning` of its own class. Ctrl-C ends the
        fit and returns what it has learned. A loss's ``"auto"`` power and ``"calibrated"`` weight are found
        here, by refits that each may take ``max_steps``.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments. The first may be `Batches`, which then supplies the leading ones.
        max_steps
            The most steps to take.
        init_params
            Values of parameters that override the start.
        init_state
            An earlier `Posterior.state` or result's state, to go on from.
        checkpoint
            A file that is kept up to date. If it exists, the same call goes on from it, to the numbers
            that an unbroken fit would give.
        calibrate_by
            A plate's name, or a label for each row. A ``"calibrated"`` weight then takes those groups for
            independent, and not the rows within them.
        refine
            Whether to go on to draws from the exact optimum where the default guide fails its check. Without
            that, the result is always a guide, and has a note if it is not accurate.
        """
        options = {"init_params": init_params, "init_state": init_state, "checkpoint": checkpoint}
        request = self._fit_request(
            rng_key,
            progress_bar,
            options | {"max_steps": max_steps, "calibrate_by": calibrate_by, "refine": refine},
        )
        result = path.fit(request, args, kwargs)
        self._showing(result.problem)
        result.verdict.warn()
        return Posterior(Live(result))

    def sweep(
        self,
        rng_key: Array,
        *args: Any,
        losses: list[Any] | None = None,
        divergences: list[Divergence] | None = None,
        progress_bar: bool = True,
        **kwargs: Any,
    ) -> Sweep:
        """`fit` under every pairing of a loss and a divergence, to see which conclusions depend on them.

        Settings that differ only in their numbers share one compiled program. One that fails spoils no other.

        Parameters
        ----------
        losses, divergences
            Lists. Each defaults to this object's own.
        *args, **kwargs
            As in `fit`.
        """
        request = self._fit_request(rng_key, progress_bar, kwargs)
        settings = pairings(request, losses, divergences)
        results = fit_each(request, settings, args, kwargs)
        self._showing([result for result in results if isinstance(result, Result)][-1].problem)
        return reported(settings, results)

    def exact(
        self,
        rng_key: Array,
        *args: Any,
        method: str = "auto",
        num_chains: int = 4,
        num_samples: int = 1000,
        num_warmup: int = 500,
        progress_bar: bool = True,
        **kwargs: Any,
    ) -> ExactPosterior:
        """Sample the objective's minimum over all distributions. A result that fails a check warns.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments.
        method
            ``"nuts"``, ``"smc"``, or ``"auto"`` for NUTS under KL and SMC under other divergences. SMC also
            weighs separate modes and gives the objective's value, but needs a proper prior.
        num_chains, num_samples
            The number of NUTS chains or of independent SMC runs, and the draws of each.
        num_warmup
            The steps in which each NUTS chain adapts.
        """
        request = self._fit_request(rng_key, progress_bar, kwargs)
        return exact_posterior(request, args, kwargs, method, num_chains, num_samples, num_warmup)

    def posterior(self, result: SVIRunResult, *args: Any, **kwargs: Any) -> Posterior:
        """The `Posterior` of a result of `run`, given the arguments that the model ran with."""
        if not isinstance(result, SVIRunResult):
            raise GVIError(f"posterior takes the result of run, not a {type(result).__name__}.")
        adopted = path.adopt(self._showing(bind(self._request(result.state.rng_key), args, kwargs)), result)
        adopted.verdict.warn()
        return Posterior(Live(adopted))


def _named_groups(given: Any) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """The names in ``outlying_groups``, and the labels of those that have them."""
    names = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | dict) or not all(isinstance(name, str) for name in names):
        raise GVIError(f'outlying_groups takes the names of plates, as in "clinic", not {given!r}.')
    labels = given if isinstance(given, dict) else {}
    return tuple(names), {name: np.asarray(own) for name, own in labels.items() if own is not None}


def _as_elbo(loss: Any, divergence: Divergence | None, num_particles: int | None) -> ELBO:
    if not isinstance(loss, ELBO):
        return GeneralizedELBO(loss, divergence, 8 if num_particles is None else num_particles)
    if num_particles not in (None, loss.num_particles):
        raise GVIError(f"Give num_particles to {type(loss).__name__} itself, and not to GVI as well.")
    if divergence is None:
        return loss
    if type(loss) not in (Trace_ELBO, TraceMeanField_ELBO) or getattr(loss, "multi_sample_guide", False):
        raise GVIError(
            f"{type(loss).__name__} has a divergence of its own, which {divergence!r} cannot replace. Pass "
            "loss=LogLoss(), or leave the divergence out."
        )
    return GeneralizedELBO(None, divergence, loss.num_particles, loss.vectorize_particles)


def _alone(method: Callable[..., Any]) -> Callable[..., Any]:
    """One of SVI's own methods, which runs the model under NumPyro's handlers."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with HANDLERS:
            return method(*args, **kwargs)

    return call


_transformed = jax.jit(partial(transform_fn, invert=False))


def _constrain(transforms: Any, raw: Params) -> Params:
    """A plain function of plain objects, so that a `GVI` can be pickled."""
    return _transformed(transforms, raw)
