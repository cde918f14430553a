"""Recording what runs do, as a tree of timed events for each thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from oarlock.executor.profiler.work import Work
from oarlock.graph.places import HOST
from oarlock.graph.support.collector import collector_paused
from oarlock.graph.support.locks import new_lock
from oarlock.kernels.context import CopyCounts, DeviceContext, DeviceTimer

# "compute" is the work of an op's kernel, and a "phase" is any other part of an op.
Kind: TypeAlias = Literal["op", "phase", "compute", "fused", "copy"]


@dataclass(eq=False)
class Event:
    """`start` and `end` are on the host's clock. `instance` tells ops of one type apart.

    An event has `work` if it is a kernel's. `run` is the same for a thread's events of one run.
    """

    name: str
    kind: Kind
    instance: str = ""
    source: str = ""
    work: Work | None = None
    run: int = 0
    start: float = 0
    end: float = 0
    timer: DeviceTimer | None = None
    children: list["Event"] = field(default_factory=list)

    @property
    def host_seconds(self) -> float:
        return self.end - self.start

    @property
    def device_seconds(self) -> float:
        """May wait for the device."""
        return self.timer.seconds() if self.timer else sum(child.device_seconds for child in self.children)

    @property
    def own_seconds(self) -> float:
        """On the device's clock if it has been timed there, and without the events beneath it."""
        if self.timer:
            return max(self.timer.seconds() - sum(child.device_seconds for child in self.children), 0)
        return max(self.host_seconds - sum(child.host_seconds for child in self.children), 0)

    def walk(self) -> Iterator["Event"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Recording:
    """Takes events from all threads while it is `active`, which at most one is."""

    active: ClassVar["Recording | None"] = None
    _switch = new_lock()

    def __init__(self, times_devices: bool) -> None:
        self._times_devices = times_devices
        self._local = threading.local()
        # The finished top-level events of each thread, in the order in which the threads first appeared.
        self.threads: list[list[Event]] = []

    def start(self) -> None:
        with Recording._switch:
            if Recording.active is not None:
                raise RuntimeError("the profiler is already running; stop it before starting it again")
            Recording.active = self
            CopyCounts.set_observer(self._copy)

    def stop(self) -> None:
        with Recording._switch:
            Recording.active = None
            CopyCounts.set_observer(None)

    def clear(self) -> None:
        for events in self.threads:
            events.clear()

    def begin_run(self) -> None:
        self._local.run = getattr(self._local, "run", 0) + 1

    @contextmanager
    def event(
        self,
        name: str,
        kind: Kind,
        device: DeviceContext | None = None,
        instance: str = "",
        source: str = "",
        work: Work | None = None,
    ) -> Iterator[None]:
        """Times the `with` block, on `device`'s clock too, beneath the event that this thread has open."""
        if not hasattr(self._local, "open"):
            self._local.open = [[]]
            self.threads.append(self._local.open[0])
        event, open_lists = (
            Event(name, kind, instance, source, work, getattr(self._local, "run", 0)),
            self._local.open,
        )
        # A full collection takes milliseconds, which would be blamed on the kernel that it interrupts.
        with nullcontext() if work is None else collector_paused():
            open_lists.append(event.children)
            event.timer = device.device_timer() if device and self._times_devices else None
            event.start = time.perf_counter()
            try:
                yield
            finally:
                event.end = time.perf_counter()
                if event.timer:
                    event.timer.stop()
                open_lists.pop()
                open_lists[-1].append(event)

    def _copy(self, context: DeviceContext, to_host: bool) -> AbstractContextManager[Any]:
        source, target = (context.place, HOST) if to_host else (HOST, context.place)
        return self.event(f"Memcpy:{source}->{target}", "copy", context)
