"""Reading a plan's state from a scope, and writing it back."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from oarlock.executor.dataflow import Value
from oarlock.executor.runtime.scope import Scope
from oarlock.graph.dtypes import FLOAT64
from oarlock.graph.loaded import WeightName
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST
from oarlock.graph.program import Schedule
from oarlock.graph.sizes import same_shape
from oarlock.kernels.context import Array
from oarlock.kernels.cpu.runtime.memory import on_cache_line
from oarlock.kernels.generator import GENERATOR
from oarlock.kernels.pool import POOL
from oarlock.kernels.tensor import Tensor
from oarlock.kernels.turns import Claim
from oarlock.kernels.versions import CHANGES

Given = TypeVar("Given")
Result = TypeVar("Result")

_RATE = ((), FLOAT64, HOST)


class Snapshot:
    """A plan's state in one scope. It holds until a tensor of any scope is given another array."""

    def __init__(
        self, tensors: list[Tensor], fixed: list[Tensor], updated: list[Tensor], claim: Claim
    ) -> None:
        self.claim, self._tensors = claim, tensors
        self._places = [tensor.place for tensor in tensors]
        self._fixed, self._as_of = fixed, CHANGES.last_update
        # Before the arrays: a write between the two then only makes one preparation too many.
        self._versions = [tensor.version for tensor in fixed]
        self._is_unversioned = any(tensor.is_lent for tensor in fixed)
        self._fixed_arrays = [tensor.array for tensor in fixed]
        self.arrays: list[Array] = [tensor.array for tensor in tensors]
        self.updated, self._taken_at = updated, CHANGES.last_rebinding
        self.watched = [tensor for tensor in updated if tensor.is_watched]

    def versions(self) -> object:
        """Equal from run to run as long as no fixed value can have changed."""
        if self._as_of != (latest := CHANGES.last_update):
            versions = [tensor.version for tensor in self._fixed]
            # The version of a tensor that has been set meanwhile says nothing of the array that is held here.
            if any(
                each.array is not held for each, held in zip(self._fixed, self._fixed_arrays, strict=True)
            ):
                self._is_unversioned = True
            self._versions, self._as_of = versions, latest
        return object() if self._is_unversioned else self._versions

    def keep_apart(self, keys: Collection[Hashable]) -> None:
        """Gives the scope copies of that state, so that updates in place leave these arrays as they are."""
        for tensor, array in zip(self._tensors, self.arrays, strict=True):
            if tensor.state_key in keys and tensor.array is array and array is not None:
                with POOL.get(tensor.place).activate():
                    twin = array.copy()
                    tensor.hold(on_cache_line(twin) if tensor.place.is_host else twin, tensor.place)

    def put_back_updated(self) -> None:
        """Gives the scope back the arrays that are about to be updated, if a reader has moved them."""
        updated = set(self.updated)
        for tensor, array, place in zip(self._tensors, self.arrays, self._places, strict=True):
            if tensor in updated and tensor.array is not array:
                tensor.hold(array, place)

    def updating(self, work: Callable[[Given], Result], given: Given) -> Result:
        """`work(given)`, which updates the state in place. That is marked however it ends."""
        try:
            result = work(given)
            self.mark_updated()
        except BaseException:  # Unlike `finally`, this covers an interrupt in the marking itself.
            self.mark_updated()
            raise
        return result

    def mark_updated(self) -> None:
        # Another thread may have begun to watch any of them while the run was under way.
        if tensors := self.watched if CHANGES.last_rebinding == self._taken_at else self.updated:
            number = CHANGES.next_number()
            for tensor in tensors:
                tensor.version = number
            CHANGES.last_update = number


class StateReader:
    def __init__(
        self,
        state: Mapping[str, Value],
        fixed: Collection[Value],
        updated: Collection[str],
        written: Collection[str],
    ) -> None:
        """What is derived from `fixed` values may be kept. Some `written` are `updated` in place."""
        self._written = list(written)
        self._state = state
        self._names = list(state)
        self._signatures = [(value.meta.shape, value.meta.dtype, value.place) for value in state.values()]
        self._draws = RANDOM_STATE in state
        self._fixed = [position for position, value in enumerate(state.values()) if value in fixed]
        self._updated = [position for position, name in enumerate(state) if name in updated]

    def claim(self, scope: Scope) -> Claim:
        """What a run must wait its turn for. It changes nothing, so it needs no turn itself."""
        known: Snapshot | None = CHANGES.snapshots.get((self, id(scope)))
        return known.claim if known else claim_on(scope, self._names, self._written)

    def read(self, scope: Scope) -> Snapshot:
        return CHANGES.snapshots.get((self, id(scope))) or self._new_snapshot(scope)

    def _new_snapshot(self, scope: Scope) -> Snapshot:
        before, tensors = CHANGES.last_rebinding, self._tensors(scope)
        fixed, updated = ([tensors[position] for position in each] for each in (self._fixed, self._updated))
        if not all(tensor.is_known_to_be_watched for tensor in fixed):
            for tensor in fixed:
                tensor.is_watched = True
            CHANGES.rebound()  # Plans that update them must see that.
            for tensor in fixed:
                tensor.is_known_to_be_watched = True
        snapshot = Snapshot(tensors, fixed, updated, claim_on(scope, self._names, self._written))
        # Since the check, another thread may have set an array of another size, which kernels would overrun,
        # or moved one to another place.
        held = zip(snapshot.arrays, self._signatures, strict=True)
        if not all(
            array.dtype == dtype
            and same_shape(array.shape, shape)
            and isinstance(array, np.ndarray) is place.is_host
            for array, (shape, dtype, place) in held
        ):
            return self._new_snapshot(scope)
        CHANGES.keep((self, id(scope)), snapshot, before)
        return snapshot

    def _tensors(self, scope: Scope) -> list[Tensor]:
        """Checked, and on their places. State is moved once, and stays where it was moved."""
        tensors = [found.tensor for found in map(scope.find, self._names) if found is not None]
        is_seeded = not self._draws or scope.root.random_epoch == GENERATOR.epoch
        if is_seeded and [tensor.signature for tensor in tensors] == self._signatures:
            return tensors
        return self._prepare(scope)

    def _prepare(self, scope: Scope) -> list[Tensor]:
        with scope.lock:
            root = scope.root
            if self._draws and (root.random_epoch != GENERATOR.epoch or RANDOM_STATE not in root.variables):
                root.random_epoch = GENERATOR.epoch
                self._seed(root.tensor_for(RANDOM_STATE))
            tensors = {name: held for name in self._names if (held := scope.held(name)) is not None}
            if missing := [name for name in self._names if name not in tensors]:
                others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
                advice = (
                    "run a loaded model in the scope that it was loaded into, after the startup program of "
                    "any optimizer"
                    if isinstance(missing[0], WeightName)
                    else "run the startup program first, in the same scope, as in "
                    "exe.run(static.default_startup_program()). Add all layers and call minimize before "
                    "that, since running it again gives every weight a new first value"
                )
                raise RuntimeError(
                    f"the scope has no value for {missing[0]!r}{others}: {advice}. A new thread does not "
                    "inherit a scope_guard, so pass scope= there"
                )
            for name, value in self._state.items():
                tensor = tensors[name]
                if tensor.dtype != value.meta.dtype or not same_shape(tensor.shape(), value.meta.shape):
                    raise ValueError(
                        f"the scope holds {name!r} as {tensor.dtype}{tensor.shape()}, but the program needs "
                        f"{value.meta}; set a matching array, or run this program's startup program"
                    )
                tensor.move_to(value.place)
            return list(tensors.values())

    def _seed(self, tensor: Tensor) -> None:
        place, key = self._state[RANDOM_STATE].place, GENERATOR.next_key()
        context = POOL.get(place)
        with context.activate():
            tensor.hold(context.xp.full((), key, np.int64), place)


def claim_on(scope: Scope, read: Iterable[str], written: Iterable[str] = ()) -> Claim:
    changed = frozenset(map(scope.key_of, written))
    return Claim(changed.union(map(scope.key_of, read)), changed)


def write_rates(scope: Scope, schedules: Mapping[str, Schedule]) -> None:
    """Gives each learning rate its scheduler's value. Rates live on the host, so this copies no tensor."""
    for name, scheduler in schedules.items():
        rate, tensor = scheduler._rate_for_run(), scope.tensor_for(name)
        if tensor.array is None or tensor.signature != _RATE or tensor.array.item() != rate:
            tensor.hold(np.array(rate, FLOAT64), HOST)
