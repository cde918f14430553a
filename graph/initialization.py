"""What a startup program remembers, so that it does not overwrite weights that were set before it ran."""

import itertools
import weakref

_moments = itertools.count()


def now() -> int:
    """A number that is larger at each call, for telling which of two events came first."""
    return next(_moments)


class Initialization:
    """The record of one variable's initializer."""

    def __init__(self) -> None:
        # A value that was set before this moment was meant for an earlier variable of the same name.
        self.declared_at = now()
        # The tensors, at most one in each scope, for which the startup program has run.
        self.has_run_for: weakref.WeakSet[object] = weakref.WeakSet()
