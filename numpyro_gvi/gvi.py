"""`GVI`: SVI's surface, and a fit that needs no choices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import ELBO, SVI, Trace_ELBO, TraceMeanField_ELBO
from numpyro.infer.autoguide import AutoLaplaceApproximation
from numpyro.infer.svi import SVIRunResult, SVIState

from numpyro_gvi.archive import Leaves, PathLike
from numpyro_gvi.compiling import sized_jit
from numpyro_gvi.diagnostics.ending import GO_ON, status_of
from numpyro_gvi.diagnostics.health import Finding, rival_minimum
from numpyro_gvi.diagnostics.tuning import Choices, pilot_objective, tune
from numpyro_gvi.divergences.base import Divergence
from numpyro_gvi.errors import GVIError, warn
from numpyro_gvi.exact.result import ExactPosterior
from numpyro_gvi.exact.solve import exact_posterior
from numpyro_gvi.fitting import start
from numpyro_gvi.fitting import stepper as stepping
from numpyro_gvi.fitting.batches import Batches, Stream
from numpyro_gvi.fitting.binding import bind
from numpyro_gvi.fitting.checkpoint import Checkpoint, restored_state
from numpyro_gvi.fitting.converge import Outcome, converge
from numpyro_gvi.fitting.default_optimiser import stand_in
from numpyro_gvi.fitting.failure import failure_note
from numpyro_gvi.fitting.initial_state import initial_state
from numpyro_gvi.fitting.loop import INTERRUPTED, run_steps, traced_run
from numpyro_gvi.fitting.refit import Fit
from numpyro_gvi.fitting.settled import has_settled
from numpyro_gvi.fitting.stepper import RESERVED, Stepper, Tracker
from numpyro_gvi.fitting.stock import run_stock
from numpyro_gvi.fitting.streaming import scaled_model, with_stream
from numpyro_gvi.keys import checked
from numpyro_gvi.objective import GeneralizedELBO, Objective
from numpyro_gvi.posterior import Posterior
from numpyro_gvi.pytree import count, is_traced
from numpyro_gvi.sharding import on_device
from numpyro_gvi.sweep import Sweep, run_sweep
from numpyro_gvi.tracing.arguments import Data, readings, row_labels
from numpyro_gvi.tracing.autoguides import autoguides_in
from numpyro_gvi.tracing.fingerprint import Recent
from numpyro_gvi.tracing.program import Params, Program

# Above this many latent coordinates, or rows times coordinates, a step's cost is in the particles.
_SMALL_MODEL, _SMALL_PRODUCT = 1000, 10**6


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
        **static_kwargs: Any,
    ) -> None:
        elbo = _as_elbo(loss, divergence, num_particles)
        super().__init__(model, guide, stand_in() if optim is None else optim, elbo, **static_kwargs)
        self._has_guide, self._has_optim = guide is not None, optim is not None
        self._chooses_particles = num_particles is None and not isinstance(loss, ELBO)
        self._steppers: Recent[Stepper] = Recent(16)

    @property
    def _is_stock(self) -> bool:
        return not isinstance(self.loss, GeneralizedELBO)

    @property
    def _given_guide(self) -> Any:
        """None stands for the default, which `guide` holds only once a model is bound."""
        return self.guide if self._has_guide else None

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

    def _bind(
        self,
        rng_key: Array,
        args: Any,
        kwargs: Any,
        forward_mode: bool = False,
        pilot: bool = False,
        model: Callable[..., Any] | None = None,
    ) -> tuple[Stepper, Data]:
        objective = None if self._is_stock else self._objective
        if pilot and objective is not None:
            objective = pilot_objective(objective)
        if any(isinstance(value, Batches) for value in (*args, *kwargs.values())):
            raise GVIError("Batches can be only the first of the model's arguments, and only in fit.")
        program, data = bind(
            model or self.model, self._given_guide, objective, rng_key, args, kwargs | self.static_kwargs
        )
        if objective is not None:
            objective.plan(program)
        self.guide, self.constrain_fn = program.guide, partial(_constrain, program)
        particles, layout = self.loss.num_particles, program.layout
        if self._chooses_particles:
            particles = (
                8 if layout.size <= _SMALL_MODEL and layout.size * layout.rows <= _SMALL_PRODUCT else 2
            )
        return Stepper(
            program, self.loss, self.optim if self._has_optim else None, particles, forward_mode
        ), data

    def _bind_for_a_step(
        self, state: SVIState, args: Any, kwargs: Any, forward_mode: bool = False
    ) -> tuple[Stepper, Data]:
        """`_bind`, remembered by the shapes of the arguments, as ``jit`` would."""
        _check_state(state)
        template, data = next(readings(args, kwargs | self.static_kwargs))
        if template.signature is None:
            return self._bind(state.rng_key, args, kwargs, forward_mode)
        key = template.signature, tuple(map(jax.typeof, data)), forward_mode, self.loss, self.optim
        known = self._steppers.find(key)
        if known is not None:
            return known, data
        stepper, data = self._bind(state.rng_key, args, kwargs, forward_mode)
        if stepper.program.model.template.signature == template.signature and stepper.program.is_reusable:
            self._steppers.get(key, lambda: stepper)
        return stepper, data

    def init(self, rng_key: Array, *args: Any, init_params: Params | None = None, **kwargs: Any) -> SVIState:
        """As in ``SVI``. Under a robust loss, a Gaussian autoguide starts at the best minimum found."""
        if self._passes_through():
            return super().init(rng_key, *args, init_params=init_params, **kwargs)
        stepper, data = self._bind(checked(rng_key), args, kwargs)
        return self._first_state(stepper, data, rng_key, init_params)

    def _first_state(self, stepper: Stepper, data: Data, rng_key: Array, given: Params | None) -> SVIState:
        objective = self._objective
        search = objective.redescends(stepper.program.layout) or not (self._has_guide and self._has_optim)
        return initial_state(stepper, objective, data, rng_key, given, search=search)[0]

    def update(
        self, svi_state: SVIState, *args: Any, forward_mode_differentiation: bool = False, **kwargs: Any
    ) -> tuple[SVIState, Array]:
        """As in ``SVI``, but compiled once for each shape of the arguments."""
        if self._passes_through(svi_state):
            return super().update(
                svi_state, *args, forward_mode_differentiation=forward_mode_differentiation, **kwargs
            )
        stepper, data = self._bind_for_a_step(svi_state, args, kwargs, forward_mode_differentiation)
        return stepping.update(stepper, svi_state, self._objective, data, False)

    def stable_update(
        self, svi_state: SVIState, *args: Any, forward_mode_differentiation: bool = False, **kwargs: Any
    ) -> tuple[SVIState, Array]:
        """`update`, except that a step that is not finite gives NaN and is not taken."""
        if self._passes_through(svi_state):
            return super().stable_update(
                svi_state, *args, forward_mode_differentiation=forward_mode_differentiation, **kwargs
            )
        stepper, data = self._bind_for_a_step(svi_state, args, kwargs, forward_mode_differentiation)
        return stepping.update(stepper, svi_state, self._objective, data, True)

    def evaluate(self, svi_state: SVIState, *args: Any, **kwargs: Any) -> Array:
        """The estimate of the objective that the next `update` would return."""
        if self._passes_through(svi_state):
            return super().evaluate(svi_state, *args, **kwargs)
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
                fresh = super().init(rng_key, *args, init_params=init_params, **kwargs)
            update = super().stable_update if stable_update else super().update
            state, losses = run_stock(
                lambda state: update(
                    state, *args, forward_mode_differentiation=forward_mode_differentiation, **kwargs
                ),
                fresh if init_state is None else init_state,
                steps,
                progress_bar,
            )
            return SVIRunResult(self.get_params(state), state, losses)

        objective = self._objective
        stepper, data = self._bind(checked(rng_key), args, kwargs, forward_mode_differentiation)
        if init_state is None:
            state = self._first_state(stepper, data, rng_key, init_params)
        else:
            state = _resumed(init_state, stepper, objective, data)
        if is_traced((state, data, objective)):
            state, losses = traced_run(stepper, state, objective, data, steps, stable_update)
            return SVIRunResult(self.get_params(state), state, losses)
        state, history, ending = run_steps(
            stepper, state, objective, data, steps, progress_bar, stable_update
        )
        if ending == "interrupted":
            warn(INTERRUPTED)
        elif ending == "diverged":
            warn(failure_note(stepper, state, objective, data))
        elif objective.redescends(stepper.program.layout) or objective.divergence.needs_checks():
            fit = Fit(stepper, objective, data, Outcome(state, history, "max_steps"))
            _warn_of(self._posterior(fit, "max_steps", [], args, kwargs))
        return SVIRunResult(self.get_params(state), state, jax.device_put(history))

    def fit(
        self,
        rng_key: Array,
        *args: Any,
        max_steps: int = 50_000,
        progress_bar: bool = True,
        init_params: Params | None = None,
        init_state: SVIState | None = None,
        checkpoint: PathLike | None = None,
        **kwargs: Any,
    ) -> Posterior:
        """Find a start, optimise until the posterior has settled, and check the result.

        A fit whose status is not ``"converged"`` warns, and its `Posterior.notes` say why. Ctrl-C ends the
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
        """
        steps, objective = count(max_steps, "max_steps"), self._objective
        if is_traced((rng_key, args, kwargs, objective)):
            raise GVIError(
                "fit decides in Python when to stop, so it cannot run under jit or vmap. Use run there."
            )
        stream, model, guide = None, None, self._given_guide
        if args and isinstance(args[0], Batches):
            stream = Stream(args[0])
            model = scaled_model(self.model, guide, objective, stream, args[1:], kwargs | self.static_kwargs)
            args, kwargs = with_stream(stream, args[1:], kwargs)
        stepper, data = self._bind(checked(rng_key), args, kwargs, pilot=True, model=model)
        self._refuse_laplace()
        if stream is not None:
            stream.attach(data)
        data, found, objective = on_device(data), None, pilot_objective(objective, stepper.layout)
        if init_state is None:
            state, found = initial_state(stepper, objective, data, rng_key, init_params, search=True)
        else:
            state = _resumed(init_state, stepper, objective, data)
        file = (
            None if checkpoint is None else Checkpoint(checkpoint, stepper, state, objective, data, rng_key)
        )
        outcome = converge(stepper, state, objective, stream or data, steps, progress_bar, file)
        fit, choices, notes = tune(
            self._objective, Fit(stepper, objective, data, outcome, steps, progress_bar)
        )
        status, ending = status_of(fit, stream)
        notes += ending
        method = (
            ""
            if found is None
            else f", from a start by {start.method(stepper.program.model, objective, found)}"
        )
        posterior = self._posterior(fit, status, notes, args, kwargs, method, choices, stream is not None)
        if rival := rival_minimum(fit.fitted, found):
            posterior.notes.append(rival.text)
        _warn_of(posterior, always=status != "converged")
        return posterior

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
        return run_sweep(self, losses, divergences, progress_bar, (checked(rng_key), *args), kwargs)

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
        return exact_posterior(
            self,
            rng_key,
            args,
            kwargs,
            method=method,
            num_chains=num_chains,
            num_samples=num_samples,
            num_warmup=num_warmup,
            progress_bar=progress_bar,
        )

    def posterior(self, result: SVIRunResult, *args: Any, **kwargs: Any) -> Posterior:
        """The `Posterior` of a result of `run`, given the arguments that the model ran with."""
        if not isinstance(result, SVIRunResult):
            raise GVIError(f"posterior takes the result of run, not a {type(result).__name__}.")
        self._refuse_laplace()
        state, objective, losses = result.state, self._objective, np.asarray(result.losses)
        stepper, data = self._bind(state.rng_key, args, kwargs)
        if self._passes_through(state):
            tracker = Tracker(np.asarray(len(losses)), {}, {}, np.zeros(0))
            state = state._replace(mutable_state=(state.mutable_state or {}) | {RESERVED: tracker})
        status, notes = "converged", []
        if np.isnan(losses[-1]) and not np.isfinite(losses[np.argmax(np.isnan(losses)) :]).any():
            status, notes = "diverged", [Finding(failure_note(stepper, _check_state(state), objective, data))]
        elif not has_settled(stepper, _check_state(state), objective, data, losses[np.isfinite(losses)]):
            text = "The run ended before it had settled, or its step size is too large for it to settle."
            status, notes = "max_steps", [Finding(f"{text} {GO_ON}", stalls=False)]
        fit = Fit(stepper, objective, on_device(data), Outcome(state, losses, status))
        posterior = self._posterior(fit, status, notes, args, kwargs)
        _warn_of(posterior)
        return posterior

    def _posterior(
        self,
        fit: Fit,
        status: str,
        notes: list[Finding],
        args: Any,
        kwargs: Any,
        method: str = "",
        choices: Choices | None = None,
        streamed: bool = False,
    ) -> Posterior:
        program, stock = fit.stepper.program, type(self.loss).__name__ if self._is_stock else None
        sites = (*program.layout.observed, *program.layout.latents)
        return Posterior(
            fit,
            status,
            estimators=dict.fromkeys(sites, stock) if stock else fit.objective.plan(program).estimators,
            found=notes,
            columns=row_labels(args, kwargs | self.static_kwargs),
            static_kwargs=self.static_kwargs,
            method=method,
            stock_loss=stock,
            choices=choices,
            guide=self._given_guide,
            streamed=streamed,
        )

    def _refuse_laplace(self) -> None:
        if any(isinstance(part, AutoLaplaceApproximation) for part in autoguides_in(self.guide)):
            raise GVIError(
                "AutoLaplaceApproximation is a point while it is fitted, so its draws would have no spread. "
                "Use its own sample_posterior after run, or AutoMultivariateNormal."
            )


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


@sized_jit(0)
def _constrain(program: Program, raw: Params) -> Params:
    return program.constrain(raw)


def _check_state(state: Any) -> SVIState:
    if not isinstance(state, SVIState) or RESERVED not in (state.mutable_state or {}):
        raise GVIError(
            "This needs a state that GVI made, as from init or result.state, but got a "
            f"{type(state).__name__}. To go on from a stock SVI's result, pass init_params=result.params."
        )
    return state


def _resumed(state: Any, stepper: Stepper, objective: Objective, data: Data) -> SVIState:
    return (
        restored_state(state, stepper, objective, data) if isinstance(state, Leaves) else _check_state(state)
    )


def _warn_of(posterior: Posterior, always: bool = False) -> None:
    if always or posterior.status in ("stalled", "diverged"):
        warn(f"The fit's status is {posterior.status!r}. {' '.join(posterior.notes)}")
