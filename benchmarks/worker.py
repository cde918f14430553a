"""One engine in a process of its own, so that engines share no allocator, thread pool or library."""

import multiprocessing
import os
import signal
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from engines import ENGINES
from timing import time_steps, timed, use_cold_caches
from workloads import WORKLOADS

# The later losses of a training workload show that the engines' updates agree too.
CHECKED_STEPS = 4
CHECKED_VALUES = 1 << 18


@dataclass(frozen=True)
class Start:
    """How an engine's first steps on a workload went."""

    set_up: float
    first_step: float
    shape: tuple[int, ...]
    values: np.ndarray  # A row for each checked step.
    bytes_moved: int  # The feeds read once and the result written once.


class Session:
    """The side that lives in the engine's process."""

    def load(self, engine_name: str, place: str, cache_folder: str) -> str:
        use_cold_caches(cache_folder)
        is_peer = place == "emulated_gpu" and engine_name != "oarlock"
        self.engine, self.on_gpu = ENGINES[engine_name].load("cpu" if is_peer else place), place != "cpu"
        self.reports_memory = hasattr(self.engine, "peak_device_bytes") and self.engine.on_gpu
        return self.engine.version

    def start(self, workload_name: str, arguments: tuple) -> Start:
        workload = WORKLOADS[workload_name]
        case = workload.build(np.random.default_rng(0), *arguments)
        self.case = case = replace(case, precision=workload.precision)
        self.feeds = [self.engine.feed(array) for array in case.feeds]
        set_up, self.step = timed(self.engine.prepare, case)
        checked = [self.engine.feed(array) for array in case.checked_feeds or ()] or self.feeds
        first_step, result = timed(self.step, *checked)
        results = [self.engine.to_numpy(result)]
        later_steps = CHECKED_STEPS - 1 if case.kind == "train" else 1
        results += [self.engine.to_numpy(self.step(*checked)) for _ in range(later_steps)]
        first = results[0]
        # Evenly spread, and from the first value to the last, where a vector loop has its remainder.
        positions = np.linspace(0, first.size - 1, min(first.size, CHECKED_VALUES)).astype(np.intp)
        values = np.stack([result.reshape(-1)[positions] for result in results])
        bytes_moved = first.nbytes + sum(array.nbytes for array in case.feeds)
        if self.reports_memory:
            self.engine.free_cached_memory()  # Other processes share the GPU.
        return Start(set_up, first_step, first.shape, values, bytes_moved)

    def time_new_shape(self) -> float:
        return timed(self.step, *(self.engine.feed(array[1:]) for array in self.case.feeds))[0]

    def time_round(self, seconds: float) -> list[float]:
        # Untimed at first: this engine's threads wake and its data returns to the caches, while the
        # threads of the engine before it stop spinning.
        untimed = time_steps(self.step, self.feeds, seconds / 4)
        # None of that shows in a long step on a GPU.
        return untimed if self.on_gpu and untimed[0] > seconds else time_steps(self.step, self.feeds, seconds)

    def peak_device_bytes(self) -> int:
        """Over the timed steps, or 0 if it is not known."""
        return self.engine.peak_device_bytes() if self.reports_memory else 0

    def profile(self) -> str:
        return self.engine.profile(self.step, self.feeds)


SESSION = Session()


def call_on_session(method, *arguments):
    return method(SESSION, *arguments)


class Worker:
    """The side that lives in the main process. The engine starts loading at once, in the background."""

    def __init__(self, engine_name: str, place: str, cache_folder: str) -> None:
        self.process = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        self.process_id = self.process.submit(os.getpid)
        self.version = self.call(Session.load, engine_name, place, cache_folder)

    def call(self, method, *arguments) -> Future:
        return self.process.submit(call_on_session, method, *arguments)

    def kill(self) -> None:
        os.kill(self.process_id.result(), signal.SIGKILL)

    def close(self) -> None:
        self.process.shutdown()
