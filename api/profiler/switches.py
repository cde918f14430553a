"""The profiler that is switched on and off by hand."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oarlock.executor.profiler.tables import Profile, check_sorted_key

__all__ = ["Profile", "profiler", "reset_profiler", "start_profiler", "stop_profiler"]

_running: Profile | None = None


def start_profiler(state: str = "All", tracer_option: str = "OpDetail") -> Profile:
    """Records every run in every thread until `stop_profiler`.

    `state` chooses the clock: the host's ("CPU"), the device's ("GPU") or both ("All"). "Default" for
    `tracer_option` hides each op's phases, and "AllOpDetail" gives each op of the program rows of its own.
    """
    global _running
    profile = Profile(state, tracer_option)
    profile.recording.start()
    _running = profile
    return profile


def reset_profiler() -> None:
    """Forgets what has been recorded so far, such as the warm-up steps."""
    if _running is not None:
        _running.recording.clear()


def stop_profiler(
    sorted_key: str | None = None, profile_path: str | os.PathLike[str] | None = None
) -> Profile:
    """Prints the tables, Paddle's sorted by "calls", "total", "max", "min" or "ave", and writes any trace."""
    global _running
    check_sorted_key(sorted_key)
    if _running is None:
        raise RuntimeError("the profiler is not running; call start_profiler first")
    profile, _running = _running, None
    profile.recording.stop()
    print(profile.table(sorted_key), profile.breakdown(), sep="\n\n")
    if profile_path is not None:
        Path(profile_path).write_text(json.dumps(profile.chrome_trace()), encoding="utf-8")
    return profile


@contextmanager
def profiler(
    state: str = "All",
    sorted_key: str | None = None,
    profile_path: str | os.PathLike[str] | None = None,
    tracer_option: str = "OpDetail",
) -> Iterator[Profile]:
    """Profiles the `with` block. It reports even if the block raises."""
    check_sorted_key(sorted_key)
    if profile_path is not None and not Path(profile_path).parent.is_dir():
        raise FileNotFoundError(f"cannot write the trace to {profile_path}: its folder does not exist")
    profile = start_profiler(state, tracer_option)
    try:
        yield profile
    finally:
        stop_profiler(sorted_key, profile_path)
