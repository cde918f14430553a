"""The trace that `SessionOptions.enable_profiling` asks for."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from oarlock.executor.profiler.chrome_trace import chrome_trace
from oarlock.executor.profiler.events import Event, Recording
from oarlock.graph.support.locks import new_lock

_RUN = "model_run"
# A process has one recording at a time, so the runs of sessions that are profiled wait for each other.
_RECORDING_LOCK = new_lock()


class Trace:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._runs_by_thread: dict[int, list[Event]] = {}

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        with _RECORDING_LOCK:
            (recording := Recording(times_devices=True)).start()
            try:
                with recording.event(_RUN, "op"):
                    yield
            finally:
                recording.stop()
            # Other threads may have run other programs meanwhile.
            runs = (event for events in recording.threads for event in events if event.name == _RUN)
            self._runs_by_thread.setdefault(threading.get_ident(), []).extend(runs)

    def write(self) -> str:
        """Writes a list of Chrome's trace events, and returns the file's path."""
        with _RECORDING_LOCK:
            events = chrome_trace(list(self._runs_by_thread.values()))["traceEvents"]
        Path(self._path).write_text(json.dumps(events), encoding="utf-8")
        return self._path
