"""What protects a run's state while it calls a `py_func`.

The function may wait for a run in another thread, so the scope's lock is released for the call. The run's
reservation then holds back only the writers of the state that it will write itself, since one of the two
writes would be lost. Other writers go ahead, and first copy any array that the run is still reading.
"""

import time
from collections.abc import Callable, Collection
from threading import Lock, get_ident
from typing import TypeVar

from oarlock.executor.planner.plan import Plan
from oarlock.graph.support.locks import at_fork
from oarlock.graph.support.reader_writer_lock import PATIENCE
from oarlock.kernels.tensor import Tensor

Result = TypeVar("Result")

# A wait of this length is taken to be a deadlock, in which the `py_func` is waiting for the waiting thread.
_MOST_SECONDS = 60


def calls_python(plan: Plan) -> bool:
    """Whether an op has a function of the user's among its attributes, as `py_func` has."""
    return any(
        any(map(callable, node.attributes.values())) or any(map(calls_python, node.blocks.values()))
        for node in plan.flow.nodes
    )


class Reservation:
    def __init__(self, written: Collection[Tensor]) -> None:
        self.thread, self.written = get_ident(), frozenset(written)
        # What stands for the arrays that the run has read, by their tensors. It is None while it is queued.
        self.read: dict[Tensor, object] | None = None
        # Whether the run has read its state and has yet to come to its writes.
        self.is_computing = False
        # Held for as long as the reservation lasts.
        self.ticket = Lock()

    def begin(self, written: Collection[Tensor], read: Collection[Tensor]) -> None:
        """Called with the scope's lock held, once the run has looked its state up."""
        self.written, self.read = frozenset(written), {tensor: tensor._described() for tensor in read}
        self.is_computing = True


class Reservations(dict[Reservation, None]):
    """A scope's reservations, in order of arrival. The order only keeps writers from starving.

    What keeps writes apart is `conflict`, which every writer asks while it holds the scope's lock.
    """

    def call(self, written: Collection[Tensor], work: Callable[[Reservation], Result]) -> Result:
        """Returns `work(reservation)`, once the earlier reservations of the same state have ended."""
        reservation, earlier = Reservation(written), list(self.copy())
        with reservation.ticket:
            try:
                _owners[reservation], self[reservation] = self, None
                # Others may be waiting for this thread's outer reservation, so a nested one skips the queue.
                if not any(each.thread == reservation.thread for each in earlier):
                    for each in earlier:
                        if each.written & reservation.written:
                            self.wait_for(each)
                return work(reservation)
            finally:
                del self[reservation], _owners[reservation]

    def wait_for(self, reservation: Reservation) -> None:
        deadline = time.monotonic() + _MOST_SECONDS
        while reservation in self:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"a run with a py_func in another thread has not ended for {_MOST_SECONDS} s, and writes "
                    "state that is to be written here too. A py_func cannot wait for such a write, since one "
                    "of the two would be lost; give each thread a scope of its own"
                )
            if reservation.ticket.acquire(timeout=PATIENCE):
                reservation.ticket.release()

    def conflict(self, written: Collection[Tensor]) -> Reservation | None:
        """The reservation of another thread's run that has begun, and that will write any of the tensors."""
        for each in self.copy():
            if each.read is None or each.written.isdisjoint(written):
                continue
            if each.thread != get_ident():
                return each
            if each.is_computing:
                raise RuntimeError(
                    "a py_func cannot write state, or draw from the random state, that its own program "
                    "writes too, since one of the two writes would be lost; return the value and assign it, "
                    "or use another scope"
                )
        return None

    def is_reading(self, tensor: Tensor) -> bool:
        """Whether a run that is computing would see an update of the tensor's array."""
        return (stored := tensor._described()) is not None and any(
            each.is_computing and each.read and each.read.get(tensor) is stored for each in self.copy()
        )


# The queue that each live reservation is in.
_owners: dict[Reservation, Reservations] = {}


def _end_in_child() -> None:
    """The child has only the thread that forked, so no other thread's reservation would ever end."""
    for reservation, owner in list(_owners.items()):
        if reservation.thread != get_ident():
            del owner[reservation], _owners[reservation]


at_fork(after_in_child=_end_in_child)
