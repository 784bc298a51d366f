"""A model and a guide, bound together to the shapes of their arguments."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.foundation.keys import fixed_key, stream, streams
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.foundation.staging import while_tracing
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.fingerprint import (
    Keyed,
    call_compiled,
    digest,
    fingerprint,
)
from numpyro_gvi.tracing.guide_run import Drive, GuideRun
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model import BoundModel, everything_computed, execute
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.pieces import GuideLayout, analyse_guide
from numpyro_gvi.tracing.plates import (
    Sites,
    Subsampled,
    UseRows,
    draw_rows,
    draw_simple_rows,
    subsampled_plates,
)
from numpyro_gvi.tracing.triangles import quicker

Params = dict[str, Any]


class Noise(NamedTuple):
    """The randomness of a step. `normal` and `key` have an axis of particles, or are one particle's."""

    normal: Array
    key: Array
    #: The minibatch of each subsampled plate, which the particles share.
    rows: dict[str, Array]


#: ``in_axes`` for a ``vmap`` over particles.
PARTICLE_AXES: Any = Noise(0, 0, None)  # type: ignore[arg-type]


class Particle(NamedTuple):
    """The guide, and the model at the guide's draw."""

    guide: GuideRun
    model: ModelRun

    @property
    def mutable(self) -> Params:
        return self.guide.values("mutable") | self.model.values("mutable")


class _Variables(NamedTuple):
    shapes: Params
    mutable_shapes: Params
    #: None if some constraint is computed from arrays, and so is known only by running the model.
    transforms: dict[str, Transform] | None
    plates: tuple[Subsampled, ...]
    model_params: tuple[str, ...]


class Program(Keyed):
    """The static argument of every compiled function. Equal programs compute the same thing."""

    def __init__(self, model: BoundModel, guide: Callable[..., Any], data: Data) -> None:
        self.model, self.guide = model, guide
        variables = while_tracing(self._variables, model.data_shapes, fixed_key())
        # A plate that only the guide subsamples is subsampled in the model too, as under `replay`.
        extra = tuple(plate for plate in variables.plates if plate not in model.layout.plates)
        if extra:
            self.model = model.with_batches(extra)
        self.param_shapes, self.mutable_shapes = variables.shapes, variables.mutable_shapes
        self.transforms, self.model_params = variables.transforms, variables.model_params
        if self.transforms is None:
            self.transforms = jax.jit(lambda data: _transforms(self._first_sites(data, fixed_key(), {})))(
                data
            )
        names = []

        def computation(data: Data, params: Params, key: Array) -> list[Any]:
            sites = self._guide_sites(data, params, key)
            arrays, found = everything_computed(sites)
            names.append(found)
            return arrays

        computed = fingerprint(computation, model.data_shapes, self._all_shapes, fixed_key())
        bounds = digest("", jax.tree.leaves(self.transforms))
        self.key = (self.model.key, type(guide), computed, names[0], bounds)

    @property
    def layout(self) -> Layout:
        return self.model.layout

    @property
    def sums_discrete(self) -> bool:
        """Whether the model has discrete latents that the guide does not draw, as a stock ELBO's may."""
        return bool(self.layout.discrete) and bool(
            set(self.layout.discrete) - {name for piece in self.pieces.pieces for name in piece.sites}
        )

    @property
    def is_reusable(self) -> bool:
        """Whether it closes over no value of a caller's trace."""
        return all(isinstance(part, bytes) for part in (self.model.key[1], self.key[2], self.key[4]))

    @property
    def _all_shapes(self) -> Params:
        return self.param_shapes | self.mutable_shapes

    def _guide_sites(self, data: Data, params: Params, key: Array, *inner: Any, rows: Any = None) -> Sites:
        rows = {plate.name: jnp.arange(plate.batch_size) for plate in self.model.plates} | (rows or {})
        given = handlers.substitute(data=jax.tree.map(lambda leaf: leaf, params))
        return execute(self.guide, self.model.template.fill(data), key, *inner, given, UseRows(rows))

    def _first_sites(self, data: Data, rng_key: Array, given: Params) -> Sites:
        """The sites of model and guide at their initial parameters. The guide's win a shared name."""
        guide = self._guide_sites(data, given, stream(rng_key, 0))
        if not self.model.has_variables:
            return guide
        shared = {name: site["value"] for name, site in guide.items() if site["type"] == "param"}
        rows = {name: site["value"] for name, site in guide.items() if site["type"] == "plate"}
        model = self.model.run(data, shared | given, stream(rng_key, 1), rows=rows, sum_discrete=False)
        return {("model", k): site for k, site in model.sites.items()} | guide  # type: ignore[return-value]

    def _variables(self, data: Data, key: Array) -> _Variables:
        sites = self._first_sites(data, key, {})
        transforms = _transforms(sites)
        own = (site for name, site in sites.items() if isinstance(name, tuple))
        return _Variables(
            jax.eval_shape(lambda: _values(sites, "param")),
            jax.eval_shape(lambda: _values(sites, "mutable")),
            None if is_traced(transforms) else transforms,
            tuple(dict.fromkeys(subsampled_plates(sites))),
            tuple(site["name"] for site in own if site["type"] == "param"),
        )

    def initial_values(self, data: Data, rng_key: Array, given: Params) -> tuple[Params, Params]:
        """The constrained parameters and the mutable state, as their authors start them."""

        # Equal programs may start from different values, so this is compiled by its own fingerprint.
        def values(data: Data, rng_key: Array, given: Params) -> tuple[Params, Params]:
            sites = self._first_sites(data, rng_key, given)
            return _values(sites, "param") | given, _values(sites, "mutable")

        return call_compiled(values, data, rng_key, given, level=0)

    def constrain(self, raw: Params) -> Params:
        assert self.transforms is not None
        return {name: transform(raw[name]) for name, transform in self.transforms.items()}

    def unconstrain(self, params: Params) -> Params:
        assert self.transforms is not None
        return {name: self.transforms[name].inv(value) for name, value in params.items()}

    @cached_property
    def pieces(self) -> GuideLayout:
        def lay_out(data: Data, params: Params, key: Array) -> GuideLayout:
            model = self.model.run(data, params, key, sum_discrete=False)

            def trace_with(values: Params, key: Array = key) -> Sites:
                return self._guide_sites(data, params | values, key)

            return analyse_guide(self.guide, trace_with, model, self.layout)

        shapes = self.model.data_shapes, self._all_shapes, fixed_key()
        return remembered(("pieces", self.key), lambda: while_tracing(lay_out, *shapes))

    def whole(self, data: Data) -> "Program":
        """The program over all rows; itself if its arguments hold only a minibatch."""
        if self.model.whole is not self.model and "_whole" not in vars(self):
            self._whole = Program(self.model.whole, self.guide, data)
        return vars(self).get("_whole", self)

    def noise(self, rng_key: Array, particles: int, *, paired: bool = False, simple: bool = False) -> Noise:
        """Draw a step's randomness.

        ``paired`` particles mirror each other, which cancels the mean's error. ``simple`` makes each
        minibatch a simple random sample, as a statistic of pairs of rows needs.
        """
        drawn = (particles + 1) // 2 if paired else particles
        normal = jax.random.normal(stream(rng_key, 0), (drawn, self.pieces.noise_size))
        if drawn < particles:
            normal = jnp.concatenate([normal, -normal])[:particles]
        draw = draw_simple_rows if simple else draw_rows
        plates = enumerate(self.layout.plates, 2)
        batches = {plate.name: draw(stream(rng_key, index), plate) for index, plate in plates}
        return Noise(normal, streams(stream(rng_key, 1), particles), batches)

    def centre(self, rows: dict[str, Array] | None = None) -> Noise:
        """The noise of the particle at the centre of the guide."""
        return Noise(jnp.zeros(self.pieces.noise_size), fixed_key(), rows or {})

    def run_guide(
        self,
        data: Data,
        params: Params,
        noise: Noise,
        fixed: Params | None = None,
        tilts: dict[str, tuple[Array, Array]] | None = None,
    ) -> GuideRun:
        """Run the guide on one particle's noise, holding the sites in ``fixed`` at given values."""
        drive = Drive({name: noise.normal[part] for name, part in self.pieces.noise.items()}, tilts or {})
        sites = self._guide_sites(data, params | (fixed or {}), stream(noise.key, 0), drive, rows=noise.rows)
        return GuideRun(sites, drive, self.pieces, self.layout)

    def run(
        self, data: Data, params: Params, noise: Noise, *, sum_discrete: bool = True, **options: Any
    ) -> Particle:
        """Run the guide on one particle's noise, and then the model at its draw."""
        guide = self.run_guide(data, params, noise, **options)
        values, unconstrained = guide.latents()
        model = self.model.run(
            data,
            params | guide.values("mutable"),
            stream(noise.key, 1),
            values,
            unconstrained=unconstrained,
            rows=self.rows_of(guide, noise),
            sum_discrete=sum_discrete,
        )
        return Particle(guide, model)

    def rows_of(self, guide: GuideRun, noise: Noise) -> dict[str, Array]:
        """The minibatch that the model must see: the guide's, where the guide chose one."""
        subsampled = {plate.name for plate in self.layout.plates}
        return noise.rows | {name: rows for name, rows in guide.values("plate").items() if name in subsampled}


def _values(sites: Sites, kind: str) -> Params:
    return {site["name"]: site["value"] for site in sites.values() if site["type"] == kind}


def _transforms(sites: Sites) -> dict[str, Transform]:
    params = (site for site in sites.values() if site["type"] == "param")
    return {
        own["name"]: quicker(biject_to(own["kwargs"].get("constraint", constraints.real))) for own in params
    }
