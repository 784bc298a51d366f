"""The guide that a fit uses when it is given none."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import ndtri
from numpyro import handlers
from numpyro.distributions import constraints

from numpyro_gvi.foundation.compiling import exact_products, remembered
from numpyro_gvi.foundation.gaussians import Gaussian, gaussian_of
from numpyro_gvi.foundation.isolation import HANDLERS
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.nested import NestedTransform, bend_count, head_law, push
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model import BoundModel, execute
from numpyro_gvi.tracing.model_run import ModelRun, from_unconstrained, sum_to
from numpyro_gvi.tracing.pieces import PACKS_LATENTS
from numpyro_gvi.tracing.program import Params, Program

#: The most coordinates for which the guide is full-rank.
FULL_RANK_LIMIT = 200
_INITIAL_SCALE = 0.1
STAGE, BENDS = "auto_stage", "auto_bends"
# The quantiles of a stage that is not Gaussian come from so many draws.
_DRAWS = 4000

Stage = dict[str, Any]


class DefaultGuide:
    """A Gaussian in unconstrained space: full-rank up to `FULL_RANK_LIMIT` coordinates, diagonal above.

    Its parameters are those of ``AutoMultivariateNormal`` or ``AutoDiagonalNormal``. Unlike those, it needs
    no search to set itself up, and follows a support that depends on other latents.
    """

    prefix = "auto"

    def __init__(self, model: BoundModel) -> None:
        self.model, self.layout = model.fn, model.layout

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        unconstrained: dict[str, Array] = {}
        values = {}
        for drawn in self._draws() if self.layout.size else ():
            unconstrained |= drawn
            found = self._constrained(unconstrained, (args, kwargs))
            for name in drawn:
                (value, log_jacobian), event_dim = found[name], self.layout.latents[name].event_dim
                log_density = -sum_to(log_jacobian, jnp.ndim(value) - event_dim)
                point = dist.Delta(value, log_density, event_dim, validate_args=False)
                values[name] = numpyro.sample(name, point)
        return values

    def _draws(self) -> Iterator[dict[str, Array]]:
        """The unconstrained values that each of its sites gives."""
        size = self.layout.size
        loc = numpyro.param("auto_loc", np.zeros(size))
        if size <= FULL_RANK_LIMIT:
            start, constraint = _INITIAL_SCALE * np.eye(size), constraints.scaled_unit_lower_cholesky
            tril = numpyro.param("auto_scale_tril", start, constraint=constraint)
            law = dist.MultivariateNormal(loc, scale_tril=tril, validate_args=False)
        else:
            scale = numpyro.param(
                "auto_scale", np.full(size, _INITIAL_SCALE), constraint=constraints.softplus_positive
            )
            law = dist.Normal(loc, scale, validate_args=False).to_event(1)
        yield self.layout.unpack(_packed(law))

    def _constrained(self, unconstrained: dict[str, Array], call: Any) -> dict[str, tuple[Array, Array]]:
        found, run = {}, None
        for name, point in unconstrained.items():
            transform = self.layout.latents[name].transform
            if transform is not None:
                value = transform(point)
                found[name] = value, transform.log_abs_det_jacobian(point, value)
                continue
            if run is None:
                constrain = handlers.substitute(substitute_fn=from_unconstrained(unconstrained))
                # Parameters pass through, as a support may depend on them.
                with handlers.block(hide_fn=lambda site: site["type"] != "param"):
                    run = ModelRun(
                        execute(self.model, call, jnp.asarray(fixed_key()), constrain), unconstrained
                    )
            found[name] = run.sites[name]["value"], run.log_jacobian(name)
        return found


def outgrows_the_gaussian(layout: Layout) -> bool:
    """Whether the first stage is likely to be wrong: it has no funnel, and in many coordinates no ridge."""
    return layout.is_hierarchical or layout.size > FULL_RANK_LIMIT


def _packed(law: dist.Distribution, name: str = "_auto_latent") -> Array:
    return numpyro.sample(name, law, infer={"is_auxiliary": True, PACKS_LATENTS: True})


def gaussian_parts(params: Params) -> tuple[np.ndarray, np.ndarray]:
    """The first stage's mean, and its Cholesky factor or its scales, on the host."""
    root = params["auto_scale_tril" if "auto_scale_tril" in params else "auto_scale"]
    return np.asarray(params["auto_loc"], float), np.asarray(root, float)


def gaussian_in(params: Params) -> Gaussian:
    """The default guide's first stage."""
    return gaussian_of(
        params["auto_loc"], params["auto_scale_tril" if "auto_scale_tril" in params else "auto_scale"]
    )


def pushed(params: Params, noise: Array) -> tuple[Array, Any]:
    """The point of the Gaussian or the nested stage at this noise, and its log-determinant."""
    if STAGE in params:
        return push(params[STAGE], params[BENDS], noise)
    with exact_products():
        return gaussian_in(params).push(noise), 0.0


class StagedGuide(DefaultGuide):
    """The default guide at whichever stage its parameters hold.

    ``auto_stage`` is the nesting of `guides.nested`, or ``{"draws": ...}`` from `Posterior.refine`. Without
    it, this is the Gaussian.
    """

    def __init__(self, model: BoundModel, like: Stage | None = None, pathwise: bool = False) -> None:
        super().__init__(model)
        self.pathwise = pathwise
        # Only shapes are kept, so that new data of the same structure compile nothing.
        self.shapes = jax.eval_shape(lambda stage: stage, like)

    def _draws(self) -> Iterator[dict[str, Array]]:
        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.shapes)
        recorded = numpyro.primitives.mutable(STAGE, blank)
        if not recorded:
            yield from super()._draws()
            return
        stage = jax.tree.map(jnp.asarray, recorded)
        if self.shapes is None:
            # Predictive copies each site's value for each draw.
            recorded.clear()
        if "draws" in stage:
            yield self.layout.unpack(_packed(_Stored(stage["draws"])))
            return
        bends, head = numpyro.param(BENDS, jnp.zeros(bend_count(stage))), None
        first = [name for name in self.layout.latents if name in stage.get("head", ())]
        if first:
            loc, tril = head_law(stage, bends)
            head = _packed(dist.MultivariateNormal(loc, scale_tril=tril, validate_args=False), "_auto_head")
            yield self.layout.unpack(head, first)
        others = [name for name in self.layout.latents if name not in first]
        noise = dist.Normal(jnp.zeros(len(self.layout.indices(others))), 1.0, validate_args=False).to_event(1)
        transform = NestedTransform(stage, bends, self.pathwise, head)
        yield self.layout.unpack(
            _packed(dist.TransformedDistribution(noise, transform, validate_args=False)), others
        )

    def quantiles(self, params: Params, quantiles: Any, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """Each latent's quantiles, on the first axis, as an autoguide gives them.

        They are taken in unconstrained space. Pass the model's arguments too if a support depends on them.
        """
        levels = jnp.asarray(quantiles, float)
        if STAGE in params:

            def draw(key: Array) -> Array:
                with (
                    HANDLERS,
                    handlers.block(),
                    handlers.substitute(data=params),
                    handlers.seed(rng_seed=key),
                ):
                    return self.layout.pack({k: v for own in self._draws() for k, v in own.items()})

            draws = jax.vmap(draw)(jax.random.split(fixed_key(), _DRAWS))
            points = jnp.quantile(draws, levels.ravel(), 0, method="nearest")
        else:
            gaussian = gaussian_in(params)
            points = gaussian.loc + gaussian.sd * ndtri(levels.ravel())[:, None]

        def constrained(point: Array) -> dict[str, Array]:
            with HANDLERS, handlers.block(), handlers.substitute(data=params):
                found = self._constrained(self.layout.unpack(point), (args, kwargs))
            return {name: value for name, (value, _) in found.items()}

        return jax.tree.map(
            lambda leaf: leaf.reshape(levels.shape + leaf.shape[1:]), jax.vmap(constrained)(points)
        )

    def median(self, params: Params, *args: Any, **kwargs: Any) -> dict[str, Array]:
        return self.quantiles(params, 0.5, *args, **kwargs)


class _Stored(dist.Distribution):
    """One of some points, each equally likely."""

    support, pytree_data_fields = constraints.real_vector, ("points",)

    def __init__(self, points: Array) -> None:
        self.points = points
        super().__init__((), points.shape[1:], validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.points[jax.random.randint(key, sample_shape, 0, len(self.points))]

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return jnp.full(jnp.shape(value)[:-1], -np.log(len(self.points)))


def staged_program(
    model: BoundModel, data: Data, stage: Stage, pathwise: bool = False
) -> tuple[Program, Stage]:
    """The program of a later stage, and that stage in JAX's dtypes."""
    stage = jax.device_put(
        jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)), stage)
    )
    leaves, structure = jax.tree.flatten(stage)
    key = "staged", model.key, structure, tuple(map(np.shape, leaves)), pathwise
    known = remembered(key, lambda: Program(model, StagedGuide(model, stage, pathwise), data))
    return for_model(known, model), stage


def for_model(known: Program, model: BoundModel) -> Program:
    """A remembered program, with this equal model's function. The earlier one's globals may have changed."""
    if known.model.fn is model.fn or not isinstance(known.guide, DefaultGuide):
        return known
    program = copy.copy(known)
    vars(program).pop("_whole", None)
    program.model, program.guide = model, copy.copy(known.guide)
    program.guide.model = model.fn
    return program


def as_users_see_it(program: Program) -> Callable[..., Any]:
    """The guide for ``Predictive``, which takes the parameters of any of its fits."""
    return StagedGuide(program.model) if isinstance(program.guide, DefaultGuide) else program.guide
