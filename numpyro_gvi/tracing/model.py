"""A model bound to the shapes of its arguments."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers

from numpyro_gvi.errors import GVIError, attempt
from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.foundation.isolation import HANDLERS, current_call
from numpyro_gvi.foundation.jaxprs import equations, widest, with_own_constants, work
from numpyro_gvi.foundation.keys import fixed_key, stream
from numpyro_gvi.foundation.solvers import is_solver
from numpyro_gvi.foundation.staging import while_tracing
from numpyro_gvi.tracing.alignment import check_alignment
from numpyro_gvi.tracing.arguments import Data, Template, as_array, is_foreign, readings
from numpyro_gvi.tracing.closures import refresh_closures
from numpyro_gvi.tracing.enumeration import drawn_jointly, summed_out
from numpyro_gvi.tracing.fingerprint import Keyed, fingerprint, fingerprint_of
from numpyro_gvi.tracing.flags import MisreadFlags, has_doubtful_flags, with_marked_flags
from numpyro_gvi.tracing.frozen import Frozen
from numpyro_gvi.tracing.integers import detectors_for
from numpyro_gvi.tracing.layout import Layout, analyse, check_shapes
from numpyro_gvi.tracing.model_run import ModelRun, at_typical_values, from_unconstrained
from numpyro_gvi.tracing.plates import Sites, Subsampled, UseRows
from numpyro_gvi.tracing.private import building_with
from numpyro_gvi.tracing.row_mixtures import drawn_by_row, find_mixtures, mixed
from numpyro_gvi.tracing.unusable import blamed
from numpyro_gvi.tracing.wrappers import innermost

# JAX's errors run to many lines.
_LONGEST_CAUSE = 150

#: A regression takes about so many operations for each row.
WORK_OF_A_ROW = 30


def execute(fn: Callable[..., Any], call: tuple[Any, Any], rng_key: Array, *inner: Any) -> Sites:
    """Trace a model or guide under the given handlers, the last of them innermost."""
    with HANDLERS, ExitStack() as stack:
        stack.enter_context(building_with(with_marked_flags))
        sites = stack.enter_context(handlers.trace())
        for handler in (handlers.seed(rng_seed=jnp.asarray(rng_key)), *inner):
            stack.enter_context(handler)
        fn(*call[0], **call[1])
    for site in sites.values():
        if site["type"] in ("sample", "deterministic") and is_foreign(site["value"]):
            site["value"] = as_array(site["value"])
    return sites


def everything_computed(sites: Sites) -> tuple[list[Any], tuple[Any, ...]]:
    """The arrays and the names that tell one trace from another."""
    arrays: list[Any] = []
    names: list[Any] = []
    for name, site in sites.items():
        names.append((name, site["type"], site.get("is_observed"), tuple(site.get("cond_indep_stack", ()))))
        arrays.append([leaf for leaf in jax.tree.leaves(site["value"]) if hasattr(leaf, "__array__")])
        if site["type"] == "param":
            names.append(type(site["kwargs"].get("constraint")))
            arrays.append(jax.tree.leaves(site["kwargs"].get("constraint")))
        if site["type"] == "sample":
            fn = site["fn"]
            names.append((type(fn), type(innermost(fn)), fn.event_shape))
            arrays.append([site["scale"], jnp.asarray(site["value"])])
            try:
                extra = (site["intermediates"],) if site["intermediates"] else ()
                arrays.append(fn.log_prob(jnp.asarray(site["value"]), *extra))
            except NotImplementedError:
                with suppress(NotImplementedError):
                    arrays.append(fn.sample(fixed_key()))
    return jax.tree.map(jnp.asarray, arrays), tuple(names)


class BoundModel(Keyed):
    """A model, with all of its arguments but the traced arrays.

    Parameters
    ----------
    plates
        Batch sizes that override the model's own.
    """

    def __init__(
        self, fn: Callable[..., Any], template: Template, data: Data, plates: tuple[Subsampled, ...] = ()
    ) -> None:
        self.fn, self.template, self.plates = fn, template, plates
        self.data_shapes = jax.eval_shape(lambda data: data, data)
        traced, names = self._traced()
        self.key, self._verified_in = (id(fn), fingerprint_of(traced), names), current_call()
        #: Whether it declares parameters or mutable state of its own.
        self.has_variables = any(name[1] in ("param", "mutable") for name in names if isinstance(name, tuple))
        #: The checks of integers that apply to it. Most models need none, and compile none.
        self.detectors = detectors_for(traced)
        self.traced = with_own_constants(traced) if self.detectors else None
        self.has_solver = any(map(is_solver, equations(traced)))
        self.has_doubtful_flags = has_doubtful_flags(traced)
        #: The size of the largest array that it makes, such as a kernel matrix, if that outgrows its data.
        self.widest = widest(traced)
        self.work = work(traced)

    def __deepcopy__(self, memo: Any) -> "BoundModel":
        """It never changes, and a jaxpr cannot be copied. A Laplace guide holds one."""
        return self

    def _executed(
        self,
        data: Data,
        params: dict[str, Any],
        rng_key: Array,
        values: dict[str, Array],
        unconstrained: dict[str, Array],
        rows: dict[str, Any],
        others: Callable[[dict[str, Any]], Array | None] | None = at_typical_values,
    ) -> Sites:
        """Run the Python function."""
        constrain = from_unconstrained(unconstrained)

        def latent_value(site: dict[str, Any]) -> Array | None:
            if site["name"] in unconstrained:
                return constrain(site)
            return None if others is None or site["name"] in values else others(site)

        rows = {plate.name: jnp.arange(plate.batch_size) for plate in self.plates} | rows
        # A mutable site's dictionary is updated in place, so each run gets containers of its own.
        given = handlers.substitute(data=jax.tree.map(lambda leaf: leaf, params) | values)
        inner = given, handlers.substitute(substitute_fn=latent_value), UseRows(rows)
        return execute(self.fn, self.template.fill(data), rng_key, *inner)

    def _at_values(self, data: Data, rng_key: Array, values: dict[str, Array]) -> Sites:
        return self._executed(data, {}, rng_key, values, {}, {})

    def _traced(self) -> tuple[Any, tuple[Any, ...]]:
        """A jaxpr of all that it computes, and the names of its sites."""
        names = []

        def computation(data: Data, rng_key: Array) -> list[Any]:
            sites = self._at_values(data, rng_key, {})
            check_shapes(ModelRun(sites))
            arrays, found = everything_computed(sites)
            names.append(found)
            return arrays

        return jax.make_jaxpr(computation)(self.data_shapes, fixed_key()), names[0]

    def verify(self) -> None:
        """Refuse to run a function that no longer computes what was bound. Once serves a public call."""
        if self._verified_in == current_call() or not isinstance(self.key[1], bytes):
            return
        refresh_closures(self.fn)
        found = attempt(self._traced)
        if isinstance(found, Exception) or (fingerprint_of(found[0]), found[1]) != self.key[1:]:
            raise GVIError(
                "The model computes something else than when it was fitted: a global or an attribute that it "
                "reads has changed. Put the old value back, or fit again. To vary a value, make it an "
                "argument."
            )
        self._verified_in = current_call()

    @cached_property
    def layout(self) -> Layout:
        def lay_out(data: Data, key: Array) -> Layout:
            def run_with(values: dict[str, Array]) -> ModelRun:
                return ModelRun(self._at_values(data, key, values))

            layout = analyse(run_with)
            return replace(layout, mixtures=find_mixtures(run_with, layout))

        def find() -> Layout:
            self.verify()
            return while_tracing(lay_out, self.data_shapes, fixed_key())

        return remembered(("layout", self.key), find)

    @property
    def cost(self) -> int:
        """Of one run, in rows and coordinates, or in as many as would take as long."""
        return max(self.layout.rows + self.layout.size, int(self.work / WORK_OF_A_ROW))

    @cached_property
    def frozen(self) -> Frozen | None:
        """None where the sites depend on more than the data and the continuous latents, or hold functions."""

        def freeze() -> Frozen | None:
            self.verify()
            found = attempt(lambda: Frozen(self._at_values, self.data_shapes, self.layout))
            return None if isinstance(found, Exception) else found

        is_plain = not (self.has_variables or self.layout.discrete or self.layout.plates)
        return (
            remembered(("frozen", self.key), freeze) if is_plain and isinstance(self.key[1], bytes) else None
        )

    def run(
        self,
        data: Data,
        params: dict[str, Any],
        rng_key: Array,
        values: dict[str, Array] | None = None,
        *,
        unconstrained: dict[str, Array] | None = None,
        rows: dict[str, Any] | None = None,
        others: Callable[[dict[str, Any]], Array | None] | None = at_typical_values,
        sum_discrete: bool = True,
    ) -> ModelRun:
        """Run the model. Latents without a value get it from ``others``, or else from their priors."""
        values, unconstrained, rows, sites = values or {}, unconstrained or {}, rows or {}, None
        whole = {plate.name: plate.size for plate in self.plates}
        if self.frozen is not None and all(len(own) == whole.get(name) for name, own in rows.items()):
            sites = self.frozen.sites(data, rng_key, values, unconstrained, others)
        if sites is None:
            self.verify()
            sites = self._executed(data, params, rng_key, values, unconstrained, rows, others)
        run = ModelRun(sites, unconstrained)
        if sum_discrete and self.layout.joins_rows:
            marginal = summed_out(self.fn, self.template.fill(data), params, rng_key, run)
            run.summed = {marginal.name: marginal}
        elif sum_discrete and self.layout.mixtures:
            run_with = partial(
                self.run, data, params, rng_key, rows=rows | run.values("plate"), sum_discrete=False
            )
            mixtures = {name: mixed(run_with, run, name, own) for name, own in self.layout.mixtures.items()}
            run.summed = run.observed_sites | mixtures
        return run

    def discrete_given(self, data: Data, known: dict[str, Any], rng_key: Array) -> dict[str, Array]:
        """A draw of the discrete latents, given the data and the ``known`` parameters and latents."""
        run_with = partial(self.run, data, known, rng_key, others=None, sum_discrete=False)
        run = run_with({})
        drawn: dict[str, Array] = {}
        if self.layout.joins_rows:
            return drawn_jointly(self.fn, self.template.fill(data), known, stream(rng_key, 70), run)
        for place, (name, own) in enumerate(self.layout.mixtures.items(), 71):
            drawn |= drawn_by_row(mixed(run_with, run, name, own), run, own, stream(rng_key, place))
        return drawn

    def completed(self, data: Data, params: dict[str, Any], rng_key: Array, run: ModelRun) -> ModelRun:
        """The run with its discrete latents drawn given the data."""
        if self.layout.hidden_states:
            return run
        known = params | {name: run.sites[name]["value"] for name in self.layout.latents}
        drawn = self.discrete_given(data, known, rng_key)
        return replace(
            run, sites=self.run(data, known, rng_key, drawn, others=None, sum_discrete=False).sites
        )

    def with_batches(self, plates: tuple[Subsampled, ...]) -> "BoundModel":
        """The model with these batch sizes too."""
        self.verify()
        merged = {plate.name: plate for plate in (*self.plates, *plates)}
        return BoundModel(self.fn, self.template, self.data_shapes, tuple(merged.values()))

    def with_batches_of(self, rows: int) -> "BoundModel":
        """With up to so many rows in each subsampled plate; itself if its arguments hold only a minibatch."""
        if plates := tuple(own._replace(batch_size=min(own.size, rows)) for own in self.layout.plates):
            self.verify()
            with suppress(TypeError, ValueError):
                return self.with_batches(plates)
        return self

    @cached_property
    def whole(self) -> "BoundModel":
        """The model over all rows, if its arguments hold them."""
        return self.with_batches_of(max((plate.size for plate in self.layout.plates), default=0))


def _computation(
    model: Callable[..., Any], guide: Callable[..., Any] | None, template: Template
) -> Hashable | None:
    def of_guide(rng_key: Array) -> list[Any]:
        return [] if guide is None else everything_computed(execute(guide, template.fill(()), rng_key))[0]

    found = attempt(lambda: (BoundModel(model, template, ()).key, fingerprint(of_guide, fixed_key())))
    return None if isinstance(found, Exception) else found


def first_reading(
    build: Callable[[BoundModel, Data], Any],
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    guide: Callable[..., Any] | None = None,
) -> Any:
    """``build(bound model, data)`` and the data, for the best reading of the arguments that works.

    ``guide`` is a hand-written one, which reads the arguments in its own way.
    """
    if not callable(model):
        raise GVIError(f"The model must be a function, not a {type(model).__name__}.")
    computes = partial(_computation, model, guide)
    check_alignment(args, kwargs, computes)
    ours, failures = None, {}
    for template, data, form in readings(args, kwargs, computes):
        built = attempt(lambda: build(BoundModel(model, template, data), data))  # noqa: B023
        if not isinstance(built, Exception):
            return built, data
        if isinstance(built, MisreadFlags):
            raise built
        # With concrete arrays, which come last, the model fails with the error that its author knows.
        ours, failures[form] = built if isinstance(built, GVIError) else ours, built
    del failures[None]
    if ours is not None:
        raise ours
    error = failures["as it came"] if "by column" in failures else [*failures.values()][-1]
    if (cause := blamed(failures.get("by column", error), args, kwargs)) is not None:
        raise cause from error
    if type(failures.get("by column", error)) is type(error):
        raise error
    causes = "; ".join(f"{form}, with {repr(error)[:_LONGEST_CAUSE]}" for form, error in failures.items())
    raise GVIError(
        f"The model fails on its data frame: {causes}. JAX cannot compute with a frame's column, so take "
        'each one as in d["x"].to_numpy().'
    ) from failures["by column"]


def bind_model(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[BoundModel, Data]:
    return first_reading(lambda bound, _: bound, fn, args, kwargs)
