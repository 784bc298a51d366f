"""A posterior that was read from a file, with the user's model and guide."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import GVIError, attempt
from numpyro_gvi.findings import Note
from numpyro_gvi.foundation.archive import Leaves, PathLike, read_archive
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.default import STAGE, DefaultGuide, as_users_see_it
from numpyro_gvi.objective import GeneralizedELBO, Objective, Setting
from numpyro_gvi.problem.binding import bind_program
from numpyro_gvi.reporting.arrangement import arranged
from numpyro_gvi.reporting.of_chains import chains_table
from numpyro_gvi.reporting.tables import rows_of_sites, summary_table, table_of_draws
from numpyro_gvi.reporting.text import Page
from numpyro_gvi.result.checked import Chains, Check
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.serving import Trained
from numpyro_gvi.result.site_draws import draw_sites
from numpyro_gvi.storage.likeness import check_likeness
from numpyro_gvi.storage.loss_record import SavedChoices
from numpyro_gvi.storage.outline import bind_outline, derived, families, filled, in_structure, probe
from numpyro_gvi.storage.snapshot import guide_kind
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.autoguides import autoguides_in
from numpyro_gvi.tracing.contamination import sound, tolerant
from numpyro_gvi.tracing.headers import Call, Headers, aligned, headers_of
from numpyro_gvi.tracing.in_turn import in_turn
from numpyro_gvi.tracing.model import BoundModel, bind_model
from numpyro_gvi.tracing.program import Params, Program
from numpyro_gvi.tracing.wide_prior import doubting

_WRONG = "This is not the model and guide that were fitted:"


class Restored:
    """What `reporting.live.Live` offers, as far as that needs no training data."""

    has_data = False

    def __init__(self, path: PathLike, model: Callable[..., Any], guide: Any, loss: Any) -> None:
        saved = self.content = read_archive(path, "posterior")
        try:
            self.status, self.estimators, self.losses = saved["status"], saved["estimators"], saved["losses"]
            codes = saved.get("codes", [None] * len(saved["notes"]))
            self.state, self.notes = saved["state"], list(map(Note.of, saved["notes"], codes))
            self.description, self.axes = saved["description"], saved["record"]["axes"]
            self.choices = SavedChoices(saved, loss)
            self.check = Check(
                **saved.get("check", {"status": "not checked", "method": "the file has no check"})
            )
            self._check(saved["record"], model, guide)
        except KeyError as error:
            raise GVIError(f"The file is damaged: it has no entry {error}.") from error

    @property
    def loss(self) -> Any:
        return self.choices.loss

    @property
    def objective(self) -> Objective:
        return GeneralizedELBO(self.loss).objective

    def with_data(self) -> NoReturn:
        raise GVIError(
            "A file holds no training data, which this needs. Fit again with init_state=posterior.state, "
            "which begins where the saved fit ended."
        )

    @property
    def params(self) -> dict[str, Any]:
        values = self.content.get("params", {}) | self.values
        return {name: value for name, value in values.items() if name not in self._record["mutable"]}

    @property
    def loss_weights(self) -> dict[str, Any]:
        return {name: np.array(weight)[()] for name, weight in self.content["loss_weights"].items()}

    @cached_property
    def summary(self) -> Any:
        import pandas as pd

        table = pd.DataFrame(**self.content["summary"])
        if not self._derived:
            return table
        if self._fitted is None:
            own = table_of_draws(self._draws, self._derived, self._held)
        elif count := self.content["chains"]:
            points = np.array(np.split(np.asarray(self.values[STAGE]["draws"]), count))
            own = chains_table(self._fitted, Chains("", points, {}, []))
        else:
            own = summary_table(self._fitted)
        return pd.concat([table, rows_of_sites(own, self._derived)])

    @property
    def _derived(self) -> list[str]:
        """The deterministic sites that `sample` gives. Before version 3, a file held their numbers."""
        sites = self._record["sites"] if "chains" in self.content else ()
        return [name for name in sites if name not in self._record["latents"]]

    @cached_property
    def _draws(self) -> dict[str, np.ndarray]:
        held = self._record["draws"]
        if not self._derived:
            return held
        found = derived(self._model, self._record["derived_on"], self.values, held, self._derived)
        return held | jax.device_get(found)

    def observation_weights(self) -> dict[str, np.ndarray]:
        if self.content["observation_weights"] is None:
            self.with_data()
        return {name: weights.copy() for name, weights in self.content["observation_weights"].items()}

    @property
    def group_weights(self) -> dict[str, Any]:
        return self.content.get("group_weights", {})

    def page(self) -> Page:
        table = arranged(self.summary, self.content.get("labels", {}))
        return Page(self.content["heading"], table, self.content["paragraphs"])

    def _check(self, record: dict[str, Any], model: Callable[..., Any], guide: Any) -> None:
        guide = None if isinstance(guide, DefaultGuide) else guide
        if not callable(model):
            raise GVIError(f"The model must be a function, not a {type(model).__name__}.")
        saved, given = record["guide"], guide_kind(guide)
        # A function may have been renamed, but an autoguide's class says what its parameters mean.
        if saved != given and (None in (saved, given) or any(autoguides_in(guide))):
            raise GVIError(
                f"{_WRONG} the fit had {'no guide' if saved is None else f'the guide {saved}'}, and load was "
                f"given {given or 'none'}."
            )
        model = in_turn(model, tuple(record.get("read_in_turn", ())))
        model = tolerant(model, tuple(record.get("outlying_groups", ())))
        if names := record.get("doubted_priors"):
            model = doubting(model, tuple(names))
        self._record, self._model, self._guide = record, model, guide
        self.values: Params = record["values"]
        self._fitted: Fitted | None = None
        if record["outline"] is not None:
            self._restore(*self._on_ones())
        if "likeness" in record:
            check_likeness(record["likeness"], model, self.values, _WRONG)

    def _on_ones(self) -> tuple[Program, Data]:
        outline = self._record["outline"]
        found = attempt(lambda: bind_outline(self._model, self._guide, outline, self.values, self._vet))
        if isinstance(found, GVIError):
            raise found
        if isinstance(found, Exception):
            raise GVIError(
                f"{_WRONG} it fails on arguments like those of the fit, with {found!r}."
            ) from found
        return found

    def _vet(self, program: Program) -> None:
        self._check_sites(program.model, all_latents=True)
        for name in program.param_shapes.keys() & self.params.keys():
            in_structure(self.params[name], program.param_shapes[name], name)

    def _restore(self, program: Program, data: Data) -> None:
        self._conform(program)
        # Only the files that have no `likeness` have this.
        for name, found in probe(program, data, self.values).items() if "probe" in self._record else ():
            saved = self._record["probe"].get(name, np.nan)
            if np.isfinite([found, saved]).all() and not np.isclose(found, saved, 1e-3, 1e-3):
                raise GVIError(f"{_WRONG} the distribution at {name!r} has other parameters.")
        if self._record["draws"] is None:
            setting = Setting(self.values, {}, {}, 0)
            self._fitted = Fitted(program.whole(data), GeneralizedELBO().objective, data, setting)

    def _conform(self, program: Program) -> None:
        """Give the saved values the structures and dtypes that this model and guide use."""
        wanted = program.param_shapes | program.mutable_shapes
        if set(wanted) != set(self.values):
            raise GVIError(f"{_WRONG} its parameters are {list(wanted)}, not {list(self.values)}.")
        self.values = jax.device_put({k: in_structure(v, wanted[k], k) for k, v in self.values.items()})

    def _check_sites(self, model: BoundModel, all_latents: bool = False) -> None:
        found, saved = families(model), self._record["families"]
        # For a prediction, new units may have sites of their own.
        for name in (*saved, *found) if all_latents else self._record["latents"]:
            if name not in saved or name not in found:
                raise GVIError(f"{_WRONG} its sites are {list(found)}, not {list(saved)}.")
        for name in saved:
            if found.get(name, saved[name]) != saved[name]:
                raise GVIError(f"{_WRONG} {name!r} is a {found[name]}, not a {saved[name]}.")

    def sample(self, rng_key: Array, count: int) -> dict[str, Array]:
        if self._fitted is not None:
            return draw_sites(self._fitted, rng_key, count, False, tuple(self._record["sites"]))
        if count > self._held:
            raise GVIError(
                f"This posterior depends on the model's arguments, so its file holds {self._held:,} draws in "
                "their place. Ask for no more than that."
            )
        chosen = np.asarray(jax.random.permutation(rng_key, self._held)[:count])
        return {name: jnp.asarray(values[chosen]) for name, values in self._draws.items()}

    @property
    def _held(self) -> int:
        return min(map(len, self._record["draws"].values()), default=0)

    def _held_draw(self, *args: Any, **kwargs: Any) -> None:
        """A guide that picks one of the file's draws."""
        chosen = jax.random.randint(numpyro.prng_key(), (), 0, self._held)
        for name in self._record["latents"]:
            value = jnp.asarray(self._record["draws"][name])[chosen]
            numpyro.sample(name, dist.Delta(value, event_dim=value.ndim))

    @cached_property
    def _headers(self) -> Headers:
        if "headers" in self.content:
            return self.content["headers"]
        # Before version 3, only the outline of a frame that reached the model as one has its names.
        outline = self._record["outline"] or self._record.get("likeness", {}).get("outline")
        return headers_of(*filled(outline, np.ones)) if outline else []

    def trained(self, args: Any, kwargs: dict[str, Any]) -> tuple[Trained, Call]:
        missing = [name for name in self._record["omitted_kwargs"] if name not in kwargs]
        if missing:
            raise GVIError(f"GVI was given {missing}, which a file does not hold. Pass them to predict.")
        args, kwargs = aligned(self._model, self._headers, args, kwargs | self._record["static_kwargs"])
        self._check_sites(bind_model(self._model, args, kwargs)[0])
        if any(isinstance(leaf, Leaves) for leaf in jax.tree.leaves(self.values)):
            self._conform(
                bind_program(self._model, self._guide, None, fixed_key(), args, kwargs, blind=True)[0]
            )
        if self._fitted is None:
            return Trained(sound(self._model), self.guide, self.values, None), (args, kwargs)
        program = self._fitted.program
        own = program.model.template, self._fitted.data
        return Trained(sound(self._model), program.guide, self.values, own), (args, kwargs)

    @property
    def guide(self) -> Any:
        if self._fitted is not None:
            guide = as_users_see_it(self._fitted.program)
        else:
            is_own = (
                self._guide is not None and not any(autoguides_in(self._guide)) and STAGE not in self.values
            )
            guide = self._guide if is_own else self._held_draw
        return guide
