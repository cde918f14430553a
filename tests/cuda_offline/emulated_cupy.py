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


class Stream(contextlib.nullcontext):
    by_pointer = {}  # noqa: RUF012

    def __init__(self, non_blocking=False):
        super().__init__()
        self.ptr, self.captured = len(Stream.by_pointer) + 1, None
        Stream.by_pointer[self.ptr] = self

    def issue(self, work):
        work() if self.captured is None else self.captured.append(work)

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        recorded, self.captured = self.captured, None
        return SimpleNamespace(launch=lambda stream: [stream.issue(work) for work in recorded])

    def synchronize(self):
        assert self.captured is None

    def record(self, event=None):
        event = event or Event()
        event.time = time.perf_counter()
        return event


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
