"""Clocks, cold caches and the printing of times, for all the benchmarks."""

import compileall
import importlib.util
import os
import time

CACHE_VARIABLES = [
    "OARLOCK_CACHE_DIR",
    "XDG_CACHE_HOME",
    "CUPY_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
]


def use_cold_caches(folder: str) -> None:
    """Point every compiler's disk cache into an empty folder. Call it before anything is compiled."""
    os.environ.update({name: os.path.join(folder, name.lower()) for name in CACHE_VARIABLES})
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)


def compile_bytecode() -> None:
    """Writes Oarlock's .pyc files, as pip did for the peers. PYTHONDONTWRITEBYTECODE may be set."""
    for package in ("oarlock", "oarlock.graph", "oarlock.kernels", "oarlock.executor"):
        compileall.compile_dir(importlib.util.find_spec(package).submodule_search_locations[0], quiet=2)


def timed(function, *arguments, **keywords):
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def time_steps(step, feeds, seconds: float) -> list[float]:
    """The duration of each call, for as many calls as fit into `seconds` and at least one."""
    clock = time.perf_counter
    durations = []
    deadline = clock() + seconds
    while True:
        start = clock()
        step(*feeds)
        end = clock()
        durations.append(end - start)
        if end >= deadline:
            return durations


def format_seconds(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"
