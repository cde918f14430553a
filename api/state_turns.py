"""Reading and writing the global scope's state between the runs of other threads."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from oarlock.executor.runtime.scope import global_scope
from oarlock.executor.runtime.state import claim_on
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.graph.variable import Variable
from oarlock.kernels.turns import turn


def at_rest(variables: Iterable[Variable]) -> AbstractContextManager[None]:
    """No other thread's run writes the variables inside the `with` block."""
    return turn(claim_on(global_scope(), [each.name for each in variables]))


@contextmanager
def writing(names: Iterable[str]) -> Iterator[None]:
    """No other thread's run uses that state inside the `with` block, and Ctrl-C waits for its end."""
    with turn(claim_on(global_scope(), (), names)), uninterrupted():
        yield
