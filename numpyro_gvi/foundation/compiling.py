"""The one owner of compiled programs, and of what was learned by tracing them.

On a small model nearly all of a first fit is the compiler's time. On a CPU, turning its optimisations down
makes it two to four times as fast, so a program gets only as much as its work repays.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any, NamedTuple, TypeVar

import jax

from numpyro_gvi.foundation.batched_solves import with_small_solves
from numpyro_gvi.foundation.pytree import is_tracing
from numpyro_gvi.foundation.sharding import replication

T = TypeVar("T")

#: A fit with all its reports keeps about 40 entries. Thousands of programs exhaust a process's memory maps.
MOST_KEPT = 400
# Up to so many rows and coordinates, XLA's own choices cost more in compiling than they gain in running.
_SMALL = 100_000
# Up to so many rows and coordinates over all its passes, a program runs sooner than it could be optimised.
_LITTLE_WORK = 3e6
# Most reports pass over the model once for each of a few thousand draws.
_USUAL_PASSES = 4096
#: A loss other than the log-loss may sum or integrate for each row, at the cost of about so many passes.
COSTLY_LOSS = 64
# Not every JAX has all of these options.
_FOR_SMALL_PROGRAMS = {
    # The older emitters compile in half the time.
    "xla_cpu_use_fusion_emitters": False,
    # Parts would queue for XLA's threads behind those of a program in the background.
    "xla_cpu_parallel_codegen_split_count": 1,
    # Threads cost small arrays more than they save.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}

_kept: OrderedDict[Hashable, Any] = OrderedDict()
_keeping = threading.RLock()


def remembered(key: tuple[Hashable, ...], make: Callable[[], T]) -> T:
    """``make()``, or its result for an equal key, whose first item names the purpose."""
    with _keeping:
        if key in _kept:
            _kept.move_to_end(key)
            return _kept[key]
    value = make()
    with _keeping:
        value = _kept.setdefault(key, value)
        if len(_kept) > MOST_KEPT:
            _kept.popitem(last=False)
    return value


def recalled(key: tuple[Hashable, ...]) -> Any:
    return remembered(key, lambda: None) if key in _kept else None


def forget_all() -> None:
    _kept.clear()


def _known(options: dict[str, Any]) -> dict[str, Any]:
    """Those of the options that this XLA takes."""
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        alone = [_known({name: value}) for name, value in options.items()] if len(options) > 1 else []
        return {name: value for own in alone for name, value in own.items()}
    return options


def compiler_options(level: int | None) -> dict[str, Any] | None:
    """For a small program at this level of optimisation. None leaves all to XLA."""
    if level is None or jax.default_backend() != "cpu":
        return None
    known = remembered(("options",), partial(_known, _FOR_SMALL_PROGRAMS))
    return {"xla_backend_optimization_level": level} | known


def exact_products() -> AbstractContextManager[Any]:
    """An accelerator multiplies matrices with fewer digits unless it is told not to.

    A CPU is not told, as JAX would then trace each of its own functions again.
    """
    return nullcontext() if jax.default_backend() == "cpu" else jax.default_matmul_precision("highest")


def options_for_one_run(layout: Any) -> dict[str, Any] | None:
    """For a program that passes over the rows once."""
    return compiler_options(0 if layout.rows + layout.size <= _SMALL else None)


class _Entry(NamedTuple):
    jitted: Any
    #: Its compilations in the background.
    pending: list[Future[Any]]
    is_sharded: bool


class _Sized:
    """A function under ``jit``, with the compiler's options that suit its first argument's ``layout``."""

    def __init__(
        self, fn: Callable[..., Any], static_argnums: tuple[int, ...], passes: Callable[..., float]
    ) -> None:
        self._fn, self._static_argnums, self._passes = fn, static_argnums, passes
        update_wrapper(self, fn)

    def _entry(self, args: tuple[Any, ...]) -> _Entry:
        layout, (leaves, structure) = args[0].layout, jax.tree.flatten(args)
        # Inside a caller's trace, only the caller may choose options.
        inside = is_tracing(leaves)
        results, level = None if inside else replication(leaves), None
        cost = layout.rows * getattr(args[0], "row_cost", 1) + layout.size
        if not inside and results is None and cost <= _SMALL:
            work = self._passes(*args) * (layout.rows + layout.size)
            # The second level halves the time of a network's step.
            level = 2 if math.isinf(work) else int(work > _LITTLE_WORK)

        def entry() -> _Entry:
            # JAX keeps a program as long as its function lives, so each entry has a function of its own.
            own = update_wrapper(partial(self._fn), self._fn)
            jitted = jax.jit(
                with_small_solves(own, self._static_argnums),
                static_argnums=self._static_argnums,
                compiler_options=None if inside else compiler_options(level),
                out_shardings=results,
            )
            return _Entry(jitted, [], results is not None)

        statics = tuple(args[place] for place in self._static_argnums)
        return remembered((self._fn, inside, level, results, statics, structure), entry)

    def _ready(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        jitted, pending, is_sharded = self._entry(args)
        if pending:
            wait(pending)
            pending.clear()
        # Many runs in flight can each hold a thread that another's devices are waiting for.
        return (lambda *args: jax.block_until_ready(jitted(*args))) if is_sharded else jitted

    def __call__(self, *args: Any) -> Any:
        return self._ready(args)(*args)

    def for_a_loop(self) -> Callable[..., Any]:
        """The function, for many calls with arguments of one kind. It looks its program up only once."""
        found: list[Callable[..., Any]] = []

        def call(*args: Any) -> Any:
            if not found:
                found.append(self._ready(args))
            return found[0](*args)

        return call

    def prepare(self, *args: Any) -> Any:
        """Compile in the background for a later call, whose shapes are returned. Shapes may stand for arrays.

        Tracing stays in this thread, as NumPyro's handlers are global. The call itself raises any failure.
        """
        jitted, pending, _ = self._entry(args)
        worker = ThreadPoolExecutor(1)
        pending.append(worker.submit(jitted.lower(*args).compile))
        worker.shutdown(wait=False)
        return jitted.eval_shape(*args)


def sized_jit(
    *static_argnums: int, repeated: bool = False, passes: float | Callable[..., float] = _USUAL_PASSES
) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function whose first argument has a ``layout``.

    ``passes`` is about how often it evaluates the model, or a function of the arguments that says so.
    ``repeated`` marks an inner loop, which does so without end.
    """
    count = passes if callable(passes) else lambda *_: math.inf if repeated else passes
    return lambda fn: _Sized(fn, static_argnums, count)
