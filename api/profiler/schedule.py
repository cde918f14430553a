"""Which of a loop's steps a `Profiler` records."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

from oarlock.arguments import as_integers
from oarlock.optimizer.settings import count

__all__ = ["ProfilerState", "make_scheduler"]


class ProfilerState(enum.Enum):
    CLOSED = 0
    # Recording needs no warming up, so this is as good as closed.
    READY = 1
    RECORD = 2
    # The last step of a trace.
    RECORD_AND_RETURN = 3


Scheduler: TypeAlias = Callable[[int], ProfilerState]


def make_scheduler(
    *, closed: int, ready: int, record: int, repeat: int = 0, skip_first: int = 0
) -> Scheduler:
    """After `skip_first` steps, `repeat` rounds of the three phases, or with 0 rounds without end."""
    idle, skipped = count(closed, "closed", 0), count(skip_first, "skip_first", 0)
    unrecorded, rounds = idle + count(ready, "ready", 0), count(repeat, "repeat", 0)
    period = unrecorded + count(record, "record")

    def state_at(step: int) -> ProfilerState:
        finished, position = divmod(step - skipped, period)
        if finished < 0 or 0 < rounds <= finished or position < idle:
            return ProfilerState.CLOSED
        if position < unrecorded:
            return ProfilerState.READY
        return ProfilerState.RECORD if position < period - 1 else ProfilerState.RECORD_AND_RETURN

    return state_at


def as_scheduler(scheduler: Scheduler | Sequence[int] | None) -> Scheduler:
    if scheduler is None:
        return lambda step: ProfilerState.RECORD
    if callable(scheduler):
        return scheduler
    bounds = as_integers(scheduler, "each of the scheduler's two steps")
    if len(bounds) != 2 or bounds[1] <= max(bounds[0], 0):
        raise ValueError(f"scheduler must be a function, or (start, end) with start < end, not {scheduler!r}")
    start = max(bounds[0], 0)
    return make_scheduler(closed=start, ready=0, record=bounds[1] - start, repeat=1)
