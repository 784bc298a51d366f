"""From a user's model, guide and arguments to a program."""

from collections.abc import Callable
from typing import Any

from jax import Array
from numpyro import handlers
from numpyro.infer.autoguide import AutoNormal

from numpyro_gvi.errors import GVIError
from numpyro_gvi.guides.default import DefaultGuide
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data, Template
from numpyro_gvi.tracing.autoguides import set_up
from numpyro_gvi.tracing.closures import refresh_closures
from numpyro_gvi.tracing.data_checks import check_data
from numpyro_gvi.tracing.fingerprint import Recent
from numpyro_gvi.tracing.model import BoundModel, first_reading
from numpyro_gvi.tracing.program import Program

_DEFAULT_PROGRAMS: Recent[Program] = Recent()


def bind(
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

    def build(template: Template, data: Data) -> Program:
        bound = BoundModel(model, template, data)
        if objective is not None:
            objective.check_sites(bound.layout)
            check_data(bound, data)
        if guide is not None:
            return with_guide(bound, guide, data)
        return _DEFAULT_PROGRAMS.get(bound.key, lambda: with_guide(bound, _default_guide(bound), data))

    return first_reading(build, args, kwargs)


def _default_guide(model: BoundModel) -> Callable[..., Any]:
    if not any(latent.subsampled for latent in model.layout.latents.values()):
        return DefaultGuide(model)
    # Local latents in a minibatch need parameters for each row, which AutoNormal knows how to subsample.
    hidden = list(model.layout.discrete)
    return AutoNormal(handlers.block(handlers.seed(model.fn, 0), hide=hidden) if hidden else model.fn)
