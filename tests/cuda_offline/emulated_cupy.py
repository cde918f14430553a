"""The part of CuPy that the GPU context uses, over the simulated device's arrays.

Work runs at once, except under capture, where it is recorded with its arguments frozen as a graph's are.
"""

import contextlib
import ctypes
import time
from types import SimpleNamespace

import numpy as np

from cuda_offline.emulated_kernels import RawModule
from oarlock.kernels.simulated.arrays import ArrayModule, SimulatedArray


class Event:
    done = True

    def synchronize(self):
        pass


class Graph:
    """Runs its nodes in the order least like the one they came in, so that a missing dependency shows."""

    def __init__(self):
        self.nodes = []

    def launch(self, stream):
        done = set()
        while len(done) < len(self.nodes):
            number = max(n for n, (_, after) in enumerate(self.nodes) if n not in done and after <= done)
            stream.issue(self.nodes[number][0])
            done.add(number)


class Stream(contextlib.nullcontext):
    by_pointer = {}  # noqa: RUF012

    def __init__(self, non_blocking=False):
        super().__init__()
        self.ptr, self.graph, self.after = len(Stream.by_pointer) + 1, None, frozenset()
        Stream.by_pointer[self.ptr] = self

    def issue(self, work):
        if self.graph is None:
            work()
        else:
            self.graph.nodes.append((work, self.after))
            self.after |= {len(self.graph.nodes) - 1}

    def begin_capture(self):
        self.graph = Graph()

    def end_capture(self):
        graph = self.graph
        assert len(self.after) == len(graph.nodes), "a branch was not joined"
        for stream in Stream.by_pointer.values():
            stream.graph, stream.after = None, frozenset()
        return graph

    def synchronize(self):
        assert self.graph is None

    def record(self, event=None):
        event = event or Event()
        event.time, event.graph, event.after = time.perf_counter(), self.graph, self.after
        return event

    def wait_event(self, event):
        self.graph, self.after = event.graph, self.after | event.after


def copy_async(to, source, size, kind, stream):
    Stream.by_pointer[stream].issue(lambda: ctypes.memmove(to, source, size))


def set_async(to, byte, size, stream):
    Stream.by_pointer[stream].issue(lambda: ctypes.memset(to, byte, size))


class EmulatedCuPy(ArrayModule):
    RawModule = RawModule

    def __init__(self, place):
        super().__init__(place)

        class Arrays(type):
            def __instancecheck__(cls, value):
                return isinstance(value, SimulatedArray) and value.place is place

            def __call__(cls, shape, dtype):
                # Poisoned, so that an element that is never written shows.
                memory = np.empty(shape, dtype)
                ctypes.memset(memory.ctypes.data, 0xFF, memory.nbytes)
                return SimulatedArray(memory, place)

        self.ndarray = Arrays("ndarray", (), {})
        self.cuda = SimpleNamespace(
            Device=contextlib.nullcontext,
            Event=Event,
            Stream=Stream,
            alloc_pinned_memory=bytearray,
            get_current_stream=lambda: SimpleNamespace(ptr=0),
            get_elapsed_time=lambda start, end: 1000 * (end.time - start.time),
            runtime=SimpleNamespace(
                getDevice=lambda: 0,
                setDevice=lambda device: None,
                memcpyAsync=copy_async,
                memsetAsync=set_async,
                memcpyHostToDevice=1,
                memcpyDeviceToHost=2,
            ),
        )

    def get_default_memory_pool(self):
        return None


def pointer(array):
    return SimpleNamespace(ptr=array._memory.ctypes.data, device_id=0)
