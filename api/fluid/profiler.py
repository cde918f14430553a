"""The profiler, under fluid's module path."""

from oarlock.profiler.switches import profiler, reset_profiler, start_profiler, stop_profiler

__all__ = ["profiler", "reset_profiler", "start_profiler", "stop_profiler"]
