"""Scopes: where parameters and other state live between runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from oarlock.graph.locks import new_lock
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST
from oarlock.kernels.generator import GENERATOR
from oarlock.kernels.tensor import Tensor
from oarlock.kernels.versions import CHANGES, Changes


class ScopeVariable:
    """A named slot of a scope."""

    def __init__(self) -> None:
        self.tensor = Tensor()
        self.tensor.is_state = True

    def get_tensor(self) -> Tensor:
        return self.tensor


class Scope:
    """State by name. A child scope sees its parent's; new state goes to the root, as in Paddle."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.variables: dict[str, ScopeVariable] = {}
        # Held while state is moved between places or seeded.
        self.lock: threading.RLock = new_lock() if parent is None else parent.lock
        self.random_epoch = -1

    @property
    def root(self) -> "Scope":
        return self if self.parent is None else self.parent.root

    def var(self, name: str) -> ScopeVariable:
        """This scope's variable of that name, which is created if need be."""
        if name not in self.variables:
            self.variables.setdefault(name, ScopeVariable())
            CHANGES.rebound()  # It may hide one of the parent's.
        return self.variables[name]

    def find_var(self, name: str) -> ScopeVariable | None:
        found = self.variables.get(name)
        return self.parent.find_var(name) if found is None and self.parent is not None else found

    def new_scope(self) -> "Scope":
        return Scope(self)

    def local_var_names(self) -> list[str]:
        return list(self.variables)

    def erase(self, names: list[str]) -> None:
        for name in names:
            self.variables.pop(name, None)
        CHANGES.rebound()

    def __del__(self, changes: Changes = CHANGES) -> None:
        changes.rebound()

    def random_counter(self) -> int:
        """What the next random op will count on from. A scope that has yet to take its key takes it now."""
        with self.lock:
            root = self.root
            if root.random_epoch != GENERATOR.epoch or RANDOM_STATE not in root.variables:
                self.set_random_counter(GENERATOR.next_key())
            return int(root.variables[RANDOM_STATE].tensor.numpy())

    def set_random_counter(self, counter: int) -> None:
        """It holds until the next call of `seed`."""
        root = self.root
        root.var(RANDOM_STATE).tensor.hold(np.array(counter, np.int64), HOST)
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
