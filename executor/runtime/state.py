"""Finding a plan's state in a scope. The result is cached there, so most runs look nothing up."""

from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import numpy as np

from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Value
from oarlock.executor.planner.plan import Plan
from oarlock.executor.runtime.scope import Scope, StateTensor
from oarlock.graph.dtypes import FLOAT64
from oarlock.graph.loaded import WeightName
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST
from oarlock.graph.program import Schedule
from oarlock.graph.sizes import same_shape
from oarlock.graph.support.reader_writer_lock import runs_native_code
from oarlock.kernels.compiler import FastPath
from oarlock.kernels.context import Array
from oarlock.kernels.generator import GENERATOR

Result = TypeVar("Result")


class StateLookup:
    """A plan's state in one scope: checked, on its places, and valid until that scope is invalidated."""

    def __init__(
        self,
        tensors: list[StateTensor],
        fixed: list[StateTensor],
        updated: list[StateTensor],
        packable: Container[StateTensor],
    ) -> None:
        """The plan never writes the `fixed` tensors, and writes the `updated` ones in place.

        For a `packable` one, `arrays` has its `StoredArray`, which each segment asks for the form it needs.
        """
        self.tensors, self.updated = tensors, updated
        self.updates_lent_memory = any([each.stored.is_lent for each in updated if each.stored])
        self.arrays: list[Array] = [each.stored if each in packable else each.array for each in tensors]
        self._fixed = [(tensor, tensor.stored) for tensor in fixed if tensor.stored]
        # The key for prepacked weights. It is equal from run to run unless a fixed tensor may have changed.
        self.versions: object = None
        # The scope's version and the generator's epoch when all this was last known to be up to date.
        self.as_of: object = None
        self.epoch = -1
        # The fast path holds these arrays and the weights prepacked from them, so it is kept here.
        self.fast_path: FastPath | None = None
        # What the last runs on the general path had in common, and how many of them there were in a row.
        self.streak: tuple[object, int] = (None, 0)

    def refresh(self, root: Scope) -> None:
        """Takes note of what other plans have updated in place."""
        root.is_version_read = True
        as_of, versions = root.version, [tensor.version for tensor, _ in self._fixed]
        # A signal handler may have set a tensor since the look-up. Its version is not that of our array.
        if any([stored.is_lent or tensor.stored is not stored for tensor, stored in self._fixed]):
            as_of, versions = None, [object()]
        if versions != self.versions:
            self.fast_path, self.versions = None, versions
        self.as_of = as_of

    @runs_native_code
    def update(self, root: Scope, work: Callable[[Any], Result], argument: Any) -> Result:
        """Returns `work(argument)`, which writes the `updated` tensors, so they first get a new version.

        The version from this plan's last step is reused if no run has read it, as in a plain training loop.
        """
        if root.is_version_read or self.as_of is not root.version:
            self._new_version(root)
        try:
            return work(argument)
        finally:
            if root.is_version_read:  # A signal handler has run a program in the middle of the step.
                self._new_version(root)

    def _new_version(self, root: Scope) -> None:
        version = object()
        for tensor in self.updated:
            tensor.version = version
            assert tensor.stored is not None
            tensor.stored.forget_packed()
        if self.as_of is root.version:
            self.as_of = version
        root.version, root.is_version_read = version, False


class StateReader:
    """Makes a plan's `StateLookup`s."""

    def __init__(self, plan: Plan) -> None:
        self._state = state = plan.flow.state
        fixed = plan.fixed
        self._fixed = [name for name, value in state.items() if value in fixed]
        self._updated = [name for segment in plan.segments for name in segment.updates]
        packable = _packable(plan)
        self._packable = [name for name, value in state.items() if value in packable]
        self._draws = RANDOM_STATE in state

    def look_up(self, scope: Scope) -> StateLookup:
        """The caller holds the scope's lock."""
        root, epoch = scope.root, GENERATOR.epoch
        if self._draws and root.random_epoch != epoch:
            scope.seed(self._state[RANDOM_STATE].place)
        lookup: StateLookup = scope.lookups.get(self) or self._new_lookup(scope)
        if lookup.as_of is not root.version:
            lookup.refresh(root)
        lookup.epoch = epoch
        return lookup

    def _new_lookup(self, scope: Scope) -> StateLookup:
        while True:
            version, tensors = scope.root.version, self._tensors(scope)
            if any([tensors[name].place is not value.place for name, value in self._state.items()]):
                scope.lock.call(True, self._move, tensors)
                continue
            fixed, updated = ([tensors[name] for name in names] for names in (self._fixed, self._updated))
            packable = {tensors[name] for name in self._packable}
            scope.remember(self, lookup := StateLookup(list(tensors.values()), fixed, updated, packable))
            if scope.root.version is version:
                return lookup
            # A signal handler may have set an array of another size meanwhile, which kernels would overrun.
            scope.lookups.pop(self, None)

    def _move(self, tensors: Mapping[str, StateTensor]) -> None:
        """State is moved once, and stays where it was moved."""
        for name, value in self._state.items():
            tensors[name].move_to(value.place)

    def _tensors(self, scope: Scope) -> dict[str, StateTensor]:
        if self._draws:
            scope.seed(self._state[RANDOM_STATE].place)
        tensors = {name: held for name in self._state if (held := scope.held(name)) is not None}
        if len(tensors) < len(self._state):
            raise _missing([name for name in self._state if name not in tensors])
        for name, value in self._state.items():
            _check(name, tensors[name].stored, value)
        return tensors


def _packable(plan: Plan) -> set[Value]:
    """The fixed matrices on the host that nothing but segments reads."""
    fixed, others = set(), {*plan.flow.fetches, *plan.flow.writes.values()}
    for step in plan.steps:
        if isinstance(step, Segment) and step.place.is_host:
            fixed.update(step.fixed)
            others.update(step.read_as_sizes, set(step.inputs).difference(step.fixed))
        else:
            others.update(step.inputs if isinstance(step, Segment) else (value for _, value in step.reads()))
    return {value for value in fixed - others if value.meta.rank >= 2}


def _missing(names: list[str]) -> Exception:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    advice = (
        "run a loaded model in the scope that it was loaded into, after the startup program of any optimizer"
        if isinstance(names[0], WeightName)
        else "run the startup program first, in the same scope, as in "
        "exe.run(static.default_startup_program()). Add all layers and call minimize before that, since "
        "running it again gives every weight a new first value"
    )
    return RuntimeError(
        f"the scope has no value for {names[0]!r}{others}: {advice}. A new thread does not inherit a "
        "scope_guard, so pass scope= there"
    )


def _check(name: str, array: Array, value: Value) -> None:
    meta = value.meta
    if array.dtype != meta.dtype or not (array.shape == meta.shape or same_shape(array.shape, meta.shape)):
        raise ValueError(
            f"the scope holds {name!r} as {array.dtype}{list(array.shape)}, but the program needs {meta}; "
            "set a matching array, or run this program's startup program"
        )


def write_rates(scope: Scope, schedules: Mapping[str, Schedule]) -> None:
    """Gives each learning rate its scheduler's value. The caller has the write lock.

    A rate is written in place if it can be, so that look-ups and fast paths stay valid. Nothing is ever
    prepacked from a single number, so it needs no new version.
    """
    for name, scheduler in schedules.items():
        rate, tensor = scheduler._rate_for_run(), scope.tensor_for(name)
        array = tensor.array
        if type(array) is np.ndarray and not array.ndim and array.dtype is FLOAT64 and array.flags.writeable:
            array[()] = rate
        else:
            tensor.hold(np.array(rate, FLOAT64), HOST)
