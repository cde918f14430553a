"""The profiler that follows a loop step by step, and records the steps that its scheduler chooses."""

import enum
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Self, TypeAlias

from oarlock.arguments import as_number, refuse
from oarlock.device import is_compiled_with_cuda
from oarlock.executor.profiler.tables import Profile
from oarlock.profiler.events import RecordEvent
from oarlock.profiler.schedule import ProfilerState, Scheduler, as_scheduler

__all__ = ["Profiler", "ProfilerTarget", "SortedKeys", "export_chrome_tracing"]

Handler: TypeAlias = Callable[["Profiler"], object]


class ProfilerTarget(enum.Enum):
    CPU = 0
    GPU = 1


class SortedKeys(enum.Enum):
    """A clock, and a column of the table."""

    CPUTotal = ("CPU", "total")
    CPUAvg = ("CPU", "ave")
    CPUMax = ("CPU", "max")
    CPUMin = ("CPU", "min")
    GPUTotal = ("GPU", "total")
    GPUAvg = ("GPU", "ave")
    GPUMax = ("GPU", "max")
    GPUMin = ("GPU", "min")


def export_chrome_tracing(dir_name: str | os.PathLike[str], worker_name: str | None = None) -> Handler:
    """An `on_trace_ready` that writes each trace to a new file in that folder."""
    folder = Path(dir_name)

    def write(profiler: "Profiler") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        worker = worker_name or f"pid_{os.getpid()}"
        profiler.export(folder / f"{worker}_time_{datetime.now():%Y_%m_%d_%H_%M_%S_%f}.paddle_trace.json")

    return write


class _Pace:
    """Steps, their samples and their time."""

    def __init__(self) -> None:
        self.steps, self.samples, self.seconds = 0, 0.0, 0.0

    def add(self, samples: float, seconds: float) -> None:
        self.steps += 1
        self.samples += samples
        self.seconds += seconds

    def describe(self, unit: str) -> str:
        if not self.steps or not self.seconds:
            return ""
        done, unit = (self.samples, unit) if self.samples else (self.steps, "steps")
        return f" batch_cost: {self.seconds / self.steps:.5f} s ips: {done / self.seconds:.3f} {unit}/s"


class Profiler:
    """Call `step` after each step of a loop, between `start` and `stop` or in a `with` block.

    Each finished trace goes to `on_trace_ready`, by default into ./profiler_log, and is `profiler_result`
    until the next. With `timer_only` nothing is recorded, so steps run at full speed, and are only timed.
    A trace always has shapes and FLOPs, whatever `record_shapes` and `with_flops` say.
    """

    def __init__(
        self,
        *,
        targets: Iterable[ProfilerTarget] | None = None,
        scheduler: Scheduler | Sequence[int] | None = None,
        on_trace_ready: Handler | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        timer_only: bool = False,
        emit_nvtx: bool = False,
        custom_device_types: Sequence[str] = (),
        with_flops: bool = False,
    ) -> None:
        refuse("Profiler", "static.plan shows memory", profile_memory=profile_memory)
        refuse("Profiler", emit_nvtx=emit_nvtx)
        refuse("Profiler", custom_device_types=custom_device_types or None)
        usable = ProfilerTarget if not targets and is_compiled_with_cuda() else [ProfilerTarget.CPU]
        self.targets = set(targets or usable)
        if not self.targets <= set(ProfilerTarget):
            raise TypeError(f"targets must list ProfilerTarget.CPU or ProfilerTarget.GPU, not {targets!r}")
        if not (on_trace_ready is None or callable(on_trace_ready)):
            raise TypeError(f"on_trace_ready must be a function of the profiler, not {on_trace_ready!r}")
        self.scheduler, self.timer_only = as_scheduler(scheduler), timer_only
        self.on_trace_ready = on_trace_ready or export_chrome_tracing("profiler_log")
        self.step_num, self.current_state = 0, ProfilerState.CLOSED
        self.profiler_result: Profile | None = None
        self._profile: Profile | None = None
        self._span = RecordEvent("ProfileStep")
        self._whole, self._recent = _Pace(), _Pace()
        self._step_began: float | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._step_began is not None:
            raise RuntimeError("the profiler is already running; stop it before starting it again")
        self._whole, self._recent = _Pace(), _Pace()
        self._begin_step()

    def step(self, num_samples: int | None = None) -> None:
        if self._step_began is None:
            raise RuntimeError("the profiler is not running; call start first")
        seconds, samples = time.perf_counter() - self._step_began, as_number(num_samples or 0, "num_samples")
        for pace in (self._whole, self._recent):
            pace.add(samples, seconds)
        self._span.end()
        if self.current_state is ProfilerState.RECORD_AND_RETURN:
            self._finish_trace()
        self.step_num += 1
        self._begin_step()

    def stop(self) -> None:
        """Finishes any trace under way. With `timer_only` it prints the pace of all steps."""
        was_running, self._step_began = self._step_began is not None, None
        self._span.end()
        self._finish_trace()
        if was_running and self.timer_only and self._whole.steps:
            print(f"{self._whole.steps} steps:{self._whole.describe('samples')}")

    def _begin_step(self) -> None:
        state = ProfilerState.CLOSED if self.timer_only else self.scheduler(self.step_num)
        if not isinstance(state, ProfilerState):
            raise TypeError(f"the scheduler must return a ProfilerState, but it returned {state!r}")
        if state in (ProfilerState.CLOSED, ProfilerState.READY):
            self._finish_trace()
        else:
            if self._profile is None:
                profile = Profile("All" if ProfilerTarget.GPU in self.targets else "CPU", "OpDetail")
                profile.recording.start()
                self._profile = profile
            self._span.instance = f"step {self.step_num}"
            self._span.begin()
        self.current_state, self._step_began = state, time.perf_counter()

    def _finish_trace(self) -> None:
        if self._profile is not None:
            self._profile.recording.stop()
            self.profiler_result, self._profile = self._profile, None
            self.on_trace_ready(self)

    def step_info(self, unit: str | None = None) -> str:
        """The mean time of the steps since the last call, and their samples or steps a second."""
        recent, self._recent = self._recent, _Pace()
        return recent.describe(unit or "samples")

    def export(self, path: str | os.PathLike[str] = "", format: str = "json") -> None:
        """Writes the last finished trace for Perfetto or chrome://tracing."""
        if format != "json":
            raise NotImplementedError(f"a trace can only be exported as 'json', not as {format!r}")
        if self.profiler_result is None:
            raise RuntimeError(
                "no trace has finished; call stop first, and check that the scheduler chose a step"
            )
        Path(path).write_text(json.dumps(self.profiler_result.chrome_trace()), encoding="utf-8")

    def summary(
        self,
        sorted_by: SortedKeys = SortedKeys.CPUTotal,
        op_detail: bool = True,
        thread_sep: bool = False,
        time_unit: str = "ms",
        views: None = None,
    ) -> None:
        """Prints the tables of the last finished trace, if there is one. Threads are always kept apart."""
        refuse("Profiler.summary", "every table is printed", views=views)
        if time_unit != "ms":
            raise NotImplementedError(f"Profiler.summary gives times in 'ms' only, not in {time_unit!r}")
        if not isinstance(sorted_by, SortedKeys):
            raise TypeError(f"sorted_by must be one of profiler.SortedKeys, but it is {sorted_by!r}")
        if self.profiler_result is not None:
            clock, column = sorted_by.value
            state = "CPU" if ProfilerTarget.GPU not in self.targets else "GPU" if clock == "GPU" else "All"
            shown = Profile(state, "OpDetail" if op_detail else "Default")
            shown.recording = self.profiler_result.recording
            print(shown.table(column), shown.breakdown(), sep="\n\n")
