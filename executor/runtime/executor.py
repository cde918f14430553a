"""The executor: checks a request, finds or makes its plan, and runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.executor.planner.cache import cached_plan
from oarlock.executor.planner.pipeline import is_compiled
from oarlock.executor.planner.requests import fed_variable, fetched_variables, require_program
from oarlock.executor.profiler.events import Recording
from oarlock.executor.runtime.defaults import with_fed_defaults
from oarlock.executor.runtime.direct import DirectRun
from oarlock.executor.runtime.kinds import FedSequences, PartsRunner, as_tensors
from oarlock.executor.runtime.nan_flag import NAN_FLAG
from oarlock.executor.runtime.requests import (
    check_feed,
    fed_offsets,
    host_feed,
    refuse_lod_fetches,
    with_state_copied,
)
from oarlock.executor.runtime.runner import Runner
from oarlock.executor.runtime.scope import Scope, global_scope
from oarlock.executor.runtime.startup import record_run, without_needless_initializers
from oarlock.executor.runtime.state import write_rates
from oarlock.graph.builder import default_main_program
from oarlock.graph.places import HOST, Place, as_place
from oarlock.graph.program import Program, Schedule
from oarlock.graph.support.caches import remember
from oarlock.graph.variable import Variable
from oarlock.kernels.context import Array
from oarlock.kernels.lod import require_cover
from oarlock.kernels.pool import POOL
from oarlock.kernels.tensor import Tensor
from oarlock.kernels.versions import CHANGES

_MOST_PLANS = 32
_MOST_SHAPES = 256
_SHORTCUTS = CHANGES.snapshots
# The key in `Program.derived` of the function that knows the request which last got a shortcut.
_RECOGNISER = "recogniser"
_default_place: Place = HOST


def default_place() -> Place:
    return _default_place


def set_default_place(place: Place | str) -> None:
    global _default_place
    _default_place = as_place(place)


class _Feed:
    """One fed variable, and the shapes that have passed its check."""

    __slots__ = ("dtype", "shapes", "variable")

    def __init__(self, variable: Variable) -> None:
        self.variable, self.dtype = variable, variable.dtype
        self.shapes: dict[tuple[int, ...], None] = {}

    def checked(self, value: Any, on_device: Array | None = None) -> Array | FedSequences:
        """`on_device` is the value's array, if that is on the executor's device."""
        offsets = fed_offsets(self.variable, value)
        if on_device is None:
            array = host_feed(self.variable, value)
        else:
            check_feed(self.variable, on_device)
            array = on_device if on_device.flags.c_contiguous else on_device.copy(order="C")
        if offsets:
            # Its shape is not remembered, so that no later feed of that shape skips these checks.
            require_cover(offsets, array.shape, f"feed {self.variable.name!r}")
            return FedSequences(array, offsets)
        remember(self.shapes, array.shape, None, _MOST_SHAPES)
        return array


class _Scheduled:
    """Stands in for the runner of a program that has schedules, so that other programs pay nothing."""

    def __init__(self, runner: Runner, schedules: Mapping[str, Schedule]) -> None:
        self.plan, self._runner, self._schedules = runner.plan, runner, schedules

    def run(self, arrays: list[Array], scope: Scope) -> list[Array]:
        write_rates(scope, self._schedules)
        return self._runner.run(arrays, scope)


class Executor:
    """Runs programs on one place. Threads may share it.

    In "compiled" mode ops are fused into native code; in "reference" mode each runs on its own,
    on an array-module kernel. `strict` refuses a plan with a CPU fallback, or with a copy that is neither
    a feed nor a fetch. `check_nan_inf` runs op by op, and stops at the first output that is not finite.
    """

    def __init__(
        self,
        place: Place | str | None = None,
        mode: str = "compiled",
        *,
        strict: bool = False,
        check_nan_inf: bool = False,
    ) -> None:
        self.place = default_place() if place is None else as_place(place)
        self.mode = mode
        self._compiled, self._strict, self._check_nan_inf = is_compiled(mode), strict, check_nan_inf
        self._context = POOL.get(self.place)
        NAN_FLAG.enrol(self)

    def _follow_nan_flag(self, is_on: bool) -> None:
        checks = self._check_nan_inf or is_on
        # One value, so that a run in another thread sees all of a change or none.
        self._options = (self.place, self._compiled and not checks, self._strict, checks)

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
        if scope is None:
            scope = global_scope()
        # A small step takes less time than checking and looking up its arguments here would.
        request = [feed, fetch_list, scope, self._options, return_numpy, use_prune, return_merged]
        recognise = program.derived.get(_RECOGNISER)
        known = None if recognise is None else _SHORTCUTS.get(recognise(request))
        if known is not None and Recording.active is None:
            try:
                if (results := known.latest(feed)) is not None:
                    return results  # type: ignore[no-any-return]
            except MemoryError:
                pass  # The general way says which op asked for it.

        if type(feed) is not dict:
            feed = _as_feed(feed)
        if not isinstance(scope, Scope):
            raise TypeError(f"scope must be a Scope, but it is {type(scope).__name__}")
        if use_prune or not return_merged:
            raise NotImplementedError(
                "use_prune is not supported; to skip training, run clone(for_test=True)"
                if use_prune
                else "return_merged=False is not supported; there is one place, so one result for each fetch"
            )
        for value in feed.values():
            if type(value) is Tensor and value.is_state:
                feed = with_state_copied(feed)
                break
        if program.defaults is not None and (other := with_fed_defaults(program, feed, fetch_list)):
            return self.run(*other, scope=scope, return_numpy=return_numpy)
        if not program.initializations:
            return self._run(program, feed, fetch_list, scope, return_numpy, request)
        needed = without_needless_initializers(program, scope)
        results = self._run(needed, feed, fetch_list, scope, return_numpy, request)
        record_run(program, scope)
        return results

    def _run(
        self,
        program: Program,
        feed: dict[str, Any],
        fetch_list: Any,
        scope: Scope,
        return_numpy: bool,
        request: list[Any],
    ) -> list[Any]:
        if self.place is not HOST:
            with self._context.activate():
                return self._run_on_device(program, feed, fetch_list, scope, return_numpy)

        derived, options = program.derived, request[3]
        runner, feeds, direct = self._prepared(program, feed, (), fetch_list, return_numpy)
        if (known := _SHORTCUTS.get((direct, id(scope)))) is not None and Recording.active is None:
            try:
                if (results := known.latest(feed)) is not None:
                    return results  # type: ignore[no-any-return]
                if (bare := _bare_arrays(feed)) and (results := known.latest(bare)) is not None:
                    return results  # type: ignore[no-any-return]
            except MemoryError:
                pass
        arrays = []
        for each, array in zip(feeds, feed.values()):  # noqa: B905 (the keyword costs as much as the loop)
            is_ready = type(array) is np.ndarray and array.dtype is each.dtype and array.shape in each.shapes
            if not (is_ready and (flags := array.flags).c_contiguous and flags.aligned):
                array = each.checked(array)
            arrays.append(array)
        results = runner.run(arrays.copy(), scope)
        # Making a shortcut takes a compile, which a program that runs only once or twice would not repay.
        if direct and (known is not None or direct.is_worth_it()):
            direct.learn(arrays, scope)
            # If a flag has changed meanwhile, this is the plan of another request.
            if known is None and self._options is options and (recognise := direct.recogniser(request)):
                derived[_RECOGNISER] = recognise
        return results if return_numpy else as_tensors(runner.plan.flow, results)

    def _run_on_device(
        self, program: Program, feed: Mapping[str, Any], fetch_list: Any, scope: Scope, return_numpy: bool
    ) -> list[Any]:
        adopt = self._context.adopt
        adopted: list[Any] = [
            adopt(value.array if type(value) is Tensor else value) for value in feed.values()
        ]
        on_device = tuple([array is not None for array in adopted])
        runner, feeds, _ = self._prepared(program, feed, on_device, fetch_list, return_numpy)
        arrays = []
        for each, array, value in zip(feeds, adopted, feed.values(), strict=True):
            is_ready = array is not None and array.dtype is each.dtype and array.shape in each.shapes
            is_special = type(value) is Tensor and value.offsets
            if is_special or not (is_ready and array.flags.c_contiguous):
                array = each.checked(value, array)
            arrays.append(array)
        results = runner.run(arrays, scope)
        return results if return_numpy else as_tensors(runner.plan.flow, results, self._context.unsettled())

    def _prepared(
        self,
        program: Program,
        feed: Mapping[str, Any],
        on_device: tuple[bool, ...],
        fetch_list: Any,
        return_numpy: bool,
    ) -> tuple[Runner | _Scheduled, list[_Feed], DirectRun | None]:
        derived = program.derived
        fetches = tuple(fetch_list) if type(fetch_list) is list else fetch_list
        key = (self._options, return_numpy, tuple(feed), on_device, fetches)
        try:
            return derived[key]  # type: ignore[no-any-return]
        except KeyError:
            pass
        except TypeError:  # Nested lists cannot be a key.
            flat = fetched_variables(program.global_block(), fetch_list)
            return self._prepared(program, feed, on_device, flat, return_numpy)
        block, (_, compiled, _, checks) = program.global_block(), key[0]
        variables = [fed_variable(block, name) for name in feed]
        metas = {
            variable.name: replace(
                variable.meta, place=self.place if on_device and on_device[index] else HOST
            )
            for index, variable in enumerate(variables)
        }
        if len(metas) < len(variables):
            raise ValueError("a variable is fed twice, once by name and once as itself; keep one")
        fetched = fetched_variables(block, fetch_list)
        if return_numpy:
            refuse_lod_fetches(fetched)
        plan = cached_plan(block, self.place, metas, fetched, HOST if return_numpy else None, compiled)
        if self._strict:
            plan.require_no_detours()
        if all(each.meta.is_dense for each in (*variables, *fetched)):
            runner = Runner(plan, checks)
        else:
            runner = PartsRunner(plan, checks, return_numpy)
        scheduled = _Scheduled(runner, program.schedules) if program.schedules else runner
        direct = DirectRun.of(runner) if return_numpy and type(scheduled) is Runner else None
        prepared = (scheduled, [_Feed(each) for each in variables], direct)
        remember(derived, key, prepared, _MOST_PLANS)
        return prepared

    def close(self) -> None:
        """Does nothing: plans belong to their programs, and memory to the place's context."""


def _bare_arrays(feed: dict[str, Any]) -> dict[str, Any] | None:
    """The feed with arrays in place of a loader's tensors, which a shortcut does not take, if it has any."""
    bare = None
    for name, value in feed.items():
        if type(value) is Tensor and not value.offsets:
            bare = bare or feed.copy()
            bare[name] = value.array
    return bare


def _as_feed(feed: Any) -> dict[str, Any]:
    # A loader gives a feed for each of its places. `dict` is tested first, as `Mapping` is slow.
    if isinstance(feed, (list, tuple)) and len(feed) == 1 and isinstance(feed[0], (dict, Mapping)):
        return dict(feed[0])
    if feed is not None and not isinstance(feed, Mapping):
        raise TypeError(f"feed must be a dict from names to arrays, but it is {type(feed).__name__}")
    return dict(feed or {})
