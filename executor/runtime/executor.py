"""The executor: finds or makes the `Request` for a call of `run`, and runs it."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oarlock.executor.planner.cache import cached_plan
from oarlock.executor.planner.names import fed_variable, fetched_variables, require_program
from oarlock.executor.planner.passes.precision import as_precision
from oarlock.executor.planner.pipeline import is_compiled, plan_block
from oarlock.executor.planner.plan import Plan
from oarlock.executor.runtime.defaults import run_loaded
from oarlock.executor.runtime.feeds import FeedChecker, as_dictionary, unwrapped
from oarlock.executor.runtime.fetches import as_dense_arrays, as_tensors, refuse_lod_fetches
from oarlock.executor.runtime.nan_flag import NAN_FLAG
from oarlock.executor.runtime.request import Request
from oarlock.executor.runtime.scope import Scope, global_scope
from oarlock.executor.runtime.startup import record_run, without_needless_initializers
from oarlock.graph.builder import default_main_program
from oarlock.graph.dtypes import DType
from oarlock.graph.hooks import HOOK
from oarlock.graph.places import HOST, Place, as_place
from oarlock.graph.program import Program
from oarlock.graph.support.caches import remember
from oarlock.kernels.pool import POOL

_MOST_REQUESTS = 32
_default_place: Place = HOST


def default_place() -> Place:
    return _default_place


def set_default_place(place: Place | str) -> None:
    global _default_place
    _default_place = as_place(place)


@dataclass(frozen=True, eq=False)
class _Options:
    """Executors with equal options have the very same object, which is quicker to look up than its fields."""

    place: Place
    compiled: bool
    precision: DType
    strict: bool
    check_nan_inf: bool
    threads: int | None


_shared_options = functools.cache(_Options)


class Executor:
    """Runs programs on one place. Threads may share it.

    In "compiled" mode ops are fused into native code; in "reference" mode each runs on its own,
    on an array-module kernel. `strict` refuses a plan with a CPU fallback, or with a copy that is neither
    a feed nor a fetch. `check_nan_inf` runs op by op, and stops at the first output that is not finite.

    With a `precision` of "bfloat16" or "float16", float32 matmuls, convolutions and attention round their
    operands to that dtype and sum in float32, if the place has the hardware. No variable changes its dtype.

    `num_threads` replaces the process's thread count (`set_num_threads`) in this executor's compiled runs.
    """

    # The API layer fills these hooks with methods that say that Paddle's file data sets are out of scope.
    train_from_dataset = infer_from_dataset = HOOK

    def __init__(
        self,
        place: Place | str | None = None,
        mode: str = "compiled",
        *,
        precision: Any = "float32",
        strict: bool = False,
        check_nan_inf: bool = False,
        num_threads: int | None = None,
    ) -> None:
        self._threads = None if num_threads is None else operator.index(num_threads)
        if self._threads is not None and self._threads < 1:
            raise ValueError(f"num_threads must be at least 1, or None, but it is {num_threads}")
        self.place = default_place() if place is None else as_place(place)
        self._precision = as_precision(precision)
        self.mode, self.precision = mode, self._precision.name
        self._compiled, self._strict, self._check_nan_inf = is_compiled(mode), strict, check_nan_inf
        self._context = POOL.get(self.place)
        NAN_FLAG.enrol(self)

    def _follow_nan_flag(self, is_on: bool) -> None:
        checks = self._check_nan_inf or is_on
        # One value, so that a run in another thread sees all of a change or none.
        self._options = _shared_options(
            self.place,
            self._compiled and not checks,
            self._precision,
            bool(self._strict),
            bool(checks),
            self._threads,
        )

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        fetch_list: Any = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,
        use_prune: bool = False,
        return_merged: bool = True,
    ) -> list[Any]:
        """Runs what the fetches and the state updates need, and returns one new array for each fetch.

        The two names and `use_program_cache` change nothing: plans are always cached.
        """
        if type(program) is not Program:
            program = default_main_program() if program is None else require_program(program)
        if type(feed) is not dict:
            feed = as_dictionary(feed)
        if scope is None:
            scope = global_scope()
        elif not isinstance(scope, Scope):
            raise TypeError(f"scope must be a Scope, but it is {type(scope).__name__}")
        if use_prune or not return_merged:
            raise NotImplementedError(
                "use_prune is not supported; to skip training, run clone(for_test=True)"
                if use_prune
                else "return_merged=False is not supported; there is one place, so one result for each fetch"
            )
        if program.defaults is not None:
            run = functools.partial(self._run_on_place, scope=scope, return_numpy=return_numpy)
            return run_loaded(run, program, feed, fetch_list)
        return self._run_on_place(program, feed, fetch_list, scope, return_numpy)

    def _run_on_place(
        self, program: Program, feed: dict[Any, Any], fetch_list: Any, scope: Scope, return_numpy: bool
    ) -> list[Any]:
        needed = without_needless_initializers(program, scope) if program.initializations else program
        if self.place is HOST:
            results = self._run(needed, feed, fetch_list, scope, return_numpy)
        else:
            with self._context.activate():
                results = self._run(needed, feed, fetch_list, scope, return_numpy)
        if program.initializations:
            record_run(program, scope)
        return results

    def _run(
        self, program: Program, feed: dict[Any, Any], fetch_list: Any, scope: Scope, return_numpy: bool
    ) -> list[Any]:
        on_device: tuple[Any, ...] = ()
        for value in feed.values():
            if type(value) is not np.ndarray:
                feed, on_device = unwrapped(feed, self._context)
                break
        fetches = tuple(fetch_list) if type(fetch_list) is list else fetch_list
        key = (self._options, tuple(feed), on_device, fetches, return_numpy)
        try:
            request: Request | None = program.derived.get(key)
        except TypeError:  # Nested lists cannot be part of a key.
            flat = fetched_variables(program.global_block(), fetch_list)
            return self._run(program, feed, flat, scope, return_numpy)
        if request is None:
            # If another thread changes the program meanwhile, it discards this cache, new entry included.
            request = remember(program.derived, key, _new_request(program, *key), _MOST_REQUESTS)
        results = request.run(feed, scope)
        if not return_numpy:
            return as_tensors(request.flow, results, self._context.unsettled())
        return as_dense_arrays(request.flow, results) if request.flow.fetched_parts else results

    def _watching(
        self,
        program: Program,
        feed: Mapping[str, Any],
        on_device: Sequence[str],
        fetch_list: Any,
        watched: Collection[str],
    ) -> Request:
        """For `static.compare`: a request that also fetches the `watched` variables, and is not cached."""
        planner = functools.partial(plan_block, watched=watched)
        return _new_request(program, self._options, tuple(feed), on_device, fetch_list, False, planner)

    @property
    def description(self) -> str:
        """How it runs programs, as in "compiled mode on cpu" or "compiled mode on gpu:0 in bfloat16"."""
        precision = "" if self.precision == "float32" else f" in {self.precision}"
        return f"{'compiled' if self._options.compiled else 'reference'} mode on {self.place}{precision}"

    def close(self) -> None:
        """Does nothing: plans belong to their programs, and memory to the place's context."""


def _new_request(
    program: Program,
    options: _Options,
    feed_keys: Sequence[Any],
    keys_on_device: Sequence[Any],
    fetch_list: Any,
    return_numpy: bool,
    planner: Callable[..., Plan] = cached_plan,
) -> Request:
    block = program.global_block()
    fed = [fed_variable(block, key) for key in feed_keys]
    on_device = {fed_variable(block, key).name for key in keys_on_device}
    metas = {
        each.name: replace(each.meta, place=options.place if each.name in on_device else HOST) for each in fed
    }
    if len(metas) < len(fed):
        raise ValueError("a variable is fed twice, once by name and once as itself; keep one")
    fetched = fetched_variables(block, fetch_list)
    if return_numpy:
        refuse_lod_fetches(fetched)
    fetch_place = HOST if return_numpy else None
    plan = planner(
        block, options.place, metas, fetched, fetch_place, options.compiled, precision=options.precision
    )
    if options.strict:
        plan.require_strict()
    return Request(
        plan,
        FeedChecker(fed, on_device, plan.flow),
        program.schedules,
        options.check_nan_inf,
        options.threads,
    )
