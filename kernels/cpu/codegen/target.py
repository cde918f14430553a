"""The instruction sets that code is generated for."""

import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from oarlock.graph.support.locks import FORK_LOCK

CACHE_LINE = 64


class TileShape(NamedTuple):
    """A matmul's register tile, in rows by vectors of accumulators. It leaves registers for the operands.

    `cost` is its time per accumulator, relative to the target's first shape. The last rows of a matmul go
    `short_rows` at a time, if that is given: it wastes less, but is one more kernel to compile.
    """

    rows: int
    vectors: int
    cost: float = 1.0
    short_rows: int | None = None
    has_half_vectors: bool = False


_FOR_16_REGISTERS = (TileShape(6, 2, short_rows=4), TileShape(4, 3, 1.2), TileShape(8, 1, 1.2))
# With eight rows of several vectors, LLVM loads their factors so early that it runs out of registers.
_FOR_32_REGISTERS = (
    TileShape(6, 4, short_rows=4),
    TileShape(6, 3, 1.03),
    TileShape(6, 2, 1.06),
    TileShape(8, 1, 1.2),
)
# On these CPUs a 64-byte vector takes as long as its two halves, and half vectors need less padding.
_SPLITTING_CPUS, _OF_HALVES = ("znver4",), TileShape(6, 3, 1.12, has_half_vectors=True)


class Target(NamedTuple):
    name: str
    cpu: str
    features: str
    vector_bytes: int
    tiles: tuple[TileShape, ...]


@functools.cache
def _runnable() -> dict[str, Target]:
    """What this machine can run, best first."""
    with FORK_LOCK:  # A child must not find llvmlite's lock held.
        return {target.name: target for target in _detect_targets()}


def _detect_targets() -> list[Target]:
    import llvmlite.binding as llvm  # Planning imports this module, and must not load LLVM.

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = platform.machine().lower()
    targets = []
    if machine in ("x86_64", "amd64"):
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
        if all(features.get(f"avx512{part}") for part in ("f", "vl", "bw", "dq")):
            tiles = (*_FOR_32_REGISTERS, _OF_HALVES) if cpu in _SPLITTING_CPUS else _FOR_32_REGISTERS
            targets.append(Target("avx512", "x86-64-v4", "", 64, tiles))
        if features.get("avx2") and features.get("fma"):
            targets.append(Target("avx2", "x86-64-v3", "", 32, _FOR_16_REGISTERS))
        if targets:
            targets[0] = targets[0]._replace(cpu=cpu, features=features.flatten())
    elif machine in ("aarch64", "arm64"):
        targets.append(Target("neon", "generic", "+neon", 16, _FOR_32_REGISTERS))
    targets.append(Target("baseline", "generic", "", 16, (TileShape(4, 2),)))
    return targets


def runnable_targets() -> list[str]:
    return list(_runnable())


_chosen: ContextVar[str | None] = ContextVar("CPU target", default=None)


def current_target() -> Target:
    """The best one, unless `using_target` or the variable OARLOCK_CPU_TARGET names another."""
    name = _chosen.get() or os.environ.get("OARLOCK_CPU_TARGET") or runnable_targets()[0]
    if name not in _runnable():
        raise ValueError(f"this machine cannot run the CPU target {name!r}; it can run {runnable_targets()}")
    return _runnable()[name]


@contextmanager
def using_target(name: str) -> Iterator[None]:
    """Programs that first run inside the `with` block are compiled for the named target."""
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)
