"""Scopes: where parameters and other state live between runs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet, ref

import numpy as np

from oarlock.executor.runtime.reservations import Reservation, Reservations
from oarlock.executor.runtime.stored_array import StoredArray
from oarlock.graph.initialization import awaited, now
from oarlock.graph.loaded import LoadedModel, WeightName
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST, Place
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.graph.support.reader_writer_lock import ReaderWriterLock
from oarlock.kernels.context import Array
from oarlock.kernels.generator import GENERATOR
from oarlock.kernels.pool import POOL
from oarlock.kernels.tensor import Tensor, as_given, was_given

Result = TypeVar("Result")


class StateTensor(Tensor):
    """A tensor in a scope. Its inherited methods lock the scope. The others need its write lock held."""

    # When the user last set or loaded it, on the clock of `graph.initialization`.
    given_at = -1
    # A token that each write replaces. Equal versions mean equal contents, unless its array `is_lent`.
    version: object = None
    # None until it has a value.
    stored: StoredArray | None = None

    def __init__(self, scope: "Scope", name: str) -> None:
        self.place = HOST
        # The reference is weak, so that a dropped scope frees its arrays without the cycle collector.
        self.scope, self._name = ref(scope), name

    @property
    def array(self) -> Array:
        """Asking for it keeps a packed weight in its plain form too. `_read` and `numpy` do not."""
        return self.stored and self.stored.pinned()

    def _read(self) -> Array:
        """The array or a temporary copy of it, which is valid while the caller holds the scope's lock."""
        return self.stored and self.stored.read()

    def _described(self) -> StoredArray | None:
        return self.stored

    def hold(self, array: Array, place: Place) -> None:
        """Takes over a row-major array that nobody else will write."""
        self._store(StoredArray(array), place, object())

    def _store(self, stored: StoredArray | None, place: Place, version: object) -> None:
        # Look-ups are dropped beforehand too, so that Ctrl-C cannot leave one with the old array.
        self._invalidate()
        self.stored, self.place, self.version = stored, place, version
        self._invalidate()

    def give(self, array: Array, place: Place) -> None:
        """Like `hold`, for a value that comes from the user and not from a run."""
        self.hold(as_given(array), place)
        self.given_at = now()

    def move_to(self, place: Place) -> None:
        if place is not self.place:
            moved = self.numpy() if place.is_host else POOL.get(place).to_device(self.numpy())
            self.hold(as_given(moved) if was_given(self.array) else moved, place)

    def share(self, other: "StateTensor") -> None:
        """Takes another scope's array, which nobody may update, and with it the weights prepacked from it."""
        self._store(other.stored, other.place, other.version)

    def _invalidate(self) -> None:
        if (scope := self.scope()) is not None:
            scope.invalidate()

    def reading(self) -> AbstractContextManager[None]:
        return nullcontext() if (scope := self.scope()) is None else scope.lock.reading()

    def _replace(self, array: Array, place: Place) -> None:
        if (scope := self.scope()) is None:
            self.give(array, place)
        else:
            scope.write([self._name], self.give, array, place)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy has an array of its own, and belongs to no scope."""
        with self.reading(), POOL.get(self.place).activate():
            array = None if self.stored is None else self.stored.read().copy()
            return Tensor, (array, self.place), {"offsets": self.offsets}

    def __dlpack__(self, **options: Any) -> Any:
        if self.stored and not self.stored.is_lent and (scope := self.scope()) is not None:
            scope.lock.call(True, self._lend)
        return super().__dlpack__(**options)

    def _lend(self) -> None:
        assert self.stored is not None
        self.stored.is_lent = True
        self.stored.forget_packed()
        self._invalidate()


class ScopeVariable:
    """A named slot of a scope."""

    def __init__(self, tensor: StateTensor) -> None:
        self.tensor = tensor

    def get_tensor(self) -> Tensor:
        return self.tensor


class Scope:
    """State by name. A child scope sees its parent's; new state goes to the root, as in Paddle.

    A root and its descendants share one reader-writer lock and one version. Reading state needs the lock
    as a reader, and writing it goes through `write`. Separate roots have nothing in common.

    Each loaded model's weights are kept apart (`graph/loaded.py`). `var`, `find_var` and `erase` are for
    users, and take a plain string for such a weight too. The other methods go by a variable's own `name`, so
    that no program reaches another's weights by chance.
    """

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.variables: dict[str, ScopeVariable] = {}
        self._weights: WeakKeyDictionary[LoadedModel, dict[str, ScopeVariable]] = WeakKeyDictionary()
        # How many loads have had a weight of each name. Counting dropped ones too keeps suffixes from
        # depending on when the garbage collector runs.
        self.load_counts: Counter[str] = Counter()
        self.lock: ReaderWriterLock = parent.lock if parent else ReaderWriterLock()
        self.reservations: Reservations = parent.reservations if parent else Reservations()
        # In the root: a token that every write replaces, which is quicker to check than each tensor's.
        self.version = object()
        # Whether a run has read the tensors' versions since the last update in place.
        self.is_version_read = False
        # What runs have looked up here, by their requests. An entry goes with its request.
        self.lookups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        # In the root: the scopes whose `lookups` are not empty.
        self._with_lookups: WeakSet[Scope] = WeakSet()
        # The generator's epoch when the root last took a random key.
        self.random_epoch = -1
        # In the root: an epoch, and a key that was drawn in it and has yet to be taken.
        self._next_key: tuple[int, int] | None = None

    @property
    def root(self) -> "Scope":
        return self if self.parent is None else self.parent.root

    def var(self, name: str) -> ScopeVariable:
        """This scope's variable of that name, which is created if need be."""
        # A layer's weight may be set before its startup program runs. Its name must not mean a loaded weight.
        return self._own(name if name in awaited else self._meant(name))

    def find_var(self, name: str) -> ScopeVariable | None:
        return self.find(self._meant(name))

    def new_scope(self) -> "Scope":
        return Scope(self)

    def local_var_names(self) -> list[str]:
        return [*self.variables, *self._weight_names()]

    def erase(self, names: list[str]) -> None:
        self.lock.call(True, self._erase, names)

    def _erase(self, names: list[str]) -> None:
        self.invalidate()
        for name in names:
            slots, key = self._slots(self._meant(name))
            slots.pop(key, None)
            self.load_counts.pop(name, None)

    def write(self, names: Collection[str], work: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `work(*arguments)`, which has the write lock and may write the named state."""
        outcome: Result | Reservation = self.lock.call(
            True, self._write_unless_reserved, names, work, arguments
        )
        if not isinstance(outcome, Reservation):
            return outcome

        if self.lock.is_wanted_by_this_thread:
            raise RuntimeError(
                "a signal handler or a kernel cannot write state that another thread's run with a py_func is "
                "about to write, since that run must wait for the one that is under way here; write it later"
            )

        def retry(_: Reservation) -> Result:
            self.reservations.wait_for(outcome)
            return self.write(names, work, *arguments)

        # This waits without the lock, which the run that holds the reservation needs in order to finish.
        return self.reservations.call(self.tensors(names), retry)

    def write_whole(self, names: Collection[str], work: Callable[[], None]) -> None:
        """Like `write`, for several tensors: Ctrl-C waits until all are written."""
        self.write(names, uninterrupted()(work))

    def _write_unless_reserved(
        self, names: Collection[str], work: Callable[..., Result], arguments: tuple[Any, ...]
    ) -> Result | Reservation:
        if self.reservations:
            if (reservation := self.reservations.conflict(tensors := self.tensors(names))) is not None:
                return reservation
            for tensor in filter(self.reservations.is_reading, tensors):
                with (context := POOL.get(tensor.place)).activate():
                    tensor.hold(context.aligned(tensor._read().copy()), tensor.place)
        return work(*arguments)

    def remember(self, request: object, lookup: object) -> None:
        """Keeps an entry in `lookups` until the next `invalidate`."""
        self.root._with_lookups.add(self)
        self.lookups[request] = lookup

    def invalidate(self) -> None:
        """Drops the cached look-ups, after a tensor gets a new array. They would keep the old one alive."""
        root = self.root
        root.version = object()
        if root._with_lookups:
            for scope in root._with_lookups:
                scope.lookups.clear()
            root._with_lookups.clear()

    def find(self, name: str) -> ScopeVariable | None:
        """The slot of the variable whose `name` this is, here or in an ancestor."""
        slots, key = self._slots(name)
        found = slots.get(key)
        return self.parent.find(name) if found is None and self.parent is not None else found

    def held(self, name: str) -> StateTensor | None:
        """That slot's tensor, if it has a value."""
        found = self.find(name)
        return None if found is None or found.tensor.stored is None else found.tensor

    def tensors(self, names: Iterable[str]) -> list[StateTensor]:
        """Those of the named variables that have a slot."""
        return [found.tensor for found in map(self.find, names) if found is not None]

    def tensor_for(self, name: str) -> StateTensor:
        """The tensor that a write to the variable goes to."""
        return (self.find(name) or self.root._own(name)).tensor

    def _own(self, name: str) -> ScopeVariable:
        slots, key = self._slots(name)
        return slots.get(key) or self.lock.call(True, self._create, name)

    def _create(self, name: str) -> ScopeVariable:
        if self.parent is not None:
            self.invalidate()  # Runs may have looked the name up in an ancestor, whose slot this one hides.
        if isinstance(name, WeightName) and (model := name.model()) is not None:
            self._weights.setdefault(model, {})
        slots, key = self._slots(name)
        return slots.setdefault(key, ScopeVariable(StateTensor(self, name)))

    def _slots(self, name: str) -> tuple[dict[str, ScopeVariable], str]:
        """The table of this scope in which the variable belongs, and its key there."""
        if not isinstance(name, WeightName):
            return self.variables, name
        model = name.model()
        return {} if model is None else self._weights.get(model, {}), name.key

    def _weight_names(self) -> Iterator[WeightName]:
        for reference in self._weights.keyrefs():
            if (model := reference()) is not None:
                yield from (WeightName(key, ref(model), key) for key in list(self._weights[model]))

    def _meant(self, name: str) -> str:
        """A plain string means ordinary state if there is some of that name, and else a loaded weight."""
        if isinstance(name, WeightName) or self.find(name) is not None:
            return name
        for reference in self._weights.keyrefs():
            if (model := reference()) is not None and name in self._weights[model]:
                return WeightName(name, ref(model), name)
        return name if self.parent is None else self.parent._meant(name)

    @property
    def is_seeded(self) -> bool:
        """Whether it has taken a random key since the last `seed` or fork."""
        return self.root.random_epoch == GENERATOR.epoch and self.root.held(RANDOM_STATE) is not None

    def seed(self, place: Place = HOST) -> None:
        """Takes a key unless it `is_seeded`. The key is made on `place`, which saves a copy."""

        def take_key() -> None:
            if not self.is_seeded:
                epoch, key = self._peek_at_key()
                with (context := POOL.get(place)).activate():
                    counter = context.xp.full((), key, np.int64)
                self.root.tensor_for(RANDOM_STATE).hold(counter, place)
                self.root.random_epoch, self.root._next_key = epoch, None

        if not self.is_seeded:
            self.lock.call(True, take_key)

    def _peek_at_key(self) -> tuple[int, int]:
        """The generator's epoch, and the key that `seed` will take in it. The caller has the write lock."""
        root, epoch = self.root, GENERATOR.epoch
        if root._next_key is None or root._next_key[0] != epoch:
            root._next_key = epoch, GENERATOR.next_key()
        return root._next_key

    def random_counter(self) -> int:
        """The counter that the next random op hashes.

        A new key is not stored in the random state, where a run that is in a `py_func` would overwrite it.
        """
        with self.lock.reading():
            if self.is_seeded:
                return int(self.root.tensor_for(RANDOM_STATE).numpy())
            return self.lock.call(True, self._peek_at_key)[1]

    def set_random_counter(self, counter: int) -> None:
        """It holds until the next call of `oarlock.seed`. The caller has the write lock."""
        root = self.root
        root.tensor_for(RANDOM_STATE).hold(np.array(counter, np.int64), HOST)
        root.random_epoch = GENERATOR.epoch


_global = Scope()
_current: ContextVar[Scope] = ContextVar("scope", default=_global)


def global_scope() -> Scope:
    return _current.get()


@contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Makes `scope` this thread's `global_scope()` inside the `with` block."""
    if not isinstance(scope, Scope):
        raise TypeError(f"scope_guard takes a Scope, but got {type(scope).__name__}")
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)
