"""Scopes: where parameters and other state live between runs."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary, ref

import numpy as np

from oarlock.graph.initialization import awaited
from oarlock.graph.loaded import LoadedModel, WeightName, state_key
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST
from oarlock.graph.support.locks import new_lock
from oarlock.kernels.generator import GENERATOR
from oarlock.kernels.tensor import Tensor
from oarlock.kernels.versions import CHANGES, Changes


class ScopeVariable:
    """A named slot of a scope."""

    def __init__(self, key: Hashable) -> None:
        self.tensor = Tensor()
        self.tensor.state_key = key

    def get_tensor(self) -> Tensor:
        return self.tensor


class Scope:
    """State by name. A child scope sees its parent's; new state goes to the root, as in Paddle.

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
        # Held while state is moved between places or seeded.
        self.lock: threading.RLock = new_lock() if parent is None else parent.lock
        self.random_epoch = -1

    @property
    def root(self) -> "Scope":
        return self if self.parent is None else self.parent.root

    def var(self, name: str) -> ScopeVariable:
        """This scope's variable of that name, which is created if need be."""
        # A layer's weight may be set this way before its startup program runs. That is no loaded weight.
        return self._own(name if name in awaited else self._meant(name))

    def find_var(self, name: str) -> ScopeVariable | None:
        return self.find(self._meant(name))

    def new_scope(self) -> "Scope":
        return Scope(self)

    def local_var_names(self) -> list[str]:
        return [*self.variables, *self._weight_names()]

    def erase(self, names: list[str]) -> None:
        for name in names:
            slots, key = self._slots(self._meant(name))
            slots.pop(key, None)
            self.load_counts.pop(name, None)
        CHANGES.rebound()

    def find(self, name: str) -> ScopeVariable | None:
        """The slot of the variable whose `name` this is, here or in an ancestor."""
        slots, key = self._slots(name)
        found = slots.get(key)
        return self.parent.find(name) if found is None and self.parent is not None else found

    def held(self, name: str) -> Tensor | None:
        """That slot's tensor, if it has a value."""
        found = self.find(name)
        return None if found is None or found.tensor.array is None else found.tensor

    def tensor_for(self, name: str) -> Tensor:
        """The tensor that a write to the variable goes to."""
        return (self.find(name) or self.root._own(name)).tensor

    def key_of(self, name: str) -> Hashable:
        """What runs take turns for. It is the same before and after the state is first written."""
        found = self.find(name)
        return (id(self.root), state_key(name)) if found is None else found.tensor.state_key

    def put(self, name: str, variable: ScopeVariable) -> ScopeVariable:
        """Makes `variable` this scope's slot of that name, unless it has one. Returns the slot."""
        if isinstance(name, WeightName) and (model := name.model()) is not None:
            self._weights.setdefault(model, {})
        slots, key = self._slots(name)
        variable = slots.setdefault(key, variable)
        CHANGES.rebound()  # Runs may have looked the name up in a parent, whose slot this one hides.
        return variable

    def _own(self, name: str) -> ScopeVariable:
        slots, key = self._slots(name)
        return slots.get(key) or self.put(name, ScopeVariable((id(self), state_key(name))))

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

    def __del__(self, changes: Changes = CHANGES) -> None:
        changes.rebound()

    def random_counter(self) -> int:
        """What the next random op will count on from. A scope that has yet to take its key takes it now."""
        with self.lock:
            root = self.root
            if root.random_epoch != GENERATOR.epoch or RANDOM_STATE not in root.variables:
                self.set_random_counter(GENERATOR.next_key())
            return int(root.variables[RANDOM_STATE].tensor.copy_to_host())

    def set_random_counter(self, counter: int) -> None:
        """It holds until the next call of `seed`."""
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
