"""The instruction sets that code is generated for."""

import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import llvmlite.binding as llvm

_FOR_32_REGISTERS = ((6, 4), (8, 3), (8, 2), (8, 1))


class Target(NamedTuple):
    """`tiles` are a product's sums, rows by vectors: as many as leave registers for the operands."""

    name: str
    cpu: str
    features: str
    vector_bytes: int
    tiles: tuple[tuple[int, int], ...]


@functools.cache
def _runnable() -> dict[str, Target]:
    """What this machine can run, best first."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = platform.machine().lower()
    targets = []
    if machine in ("x86_64", "amd64"):
        features = llvm.get_host_cpu_features()
        if all(features.get(f"avx512{part}") for part in ("f", "vl", "bw", "dq")):
            targets.append(Target("avx512", "x86-64-v4", "", 64, _FOR_32_REGISTERS))
        if features.get("avx2") and features.get("fma"):
            targets.append(Target("avx2", "x86-64-v3", "", 32, ((6, 2), (4, 3), (8, 1))))
        if targets:
            targets[0] = targets[0]._replace(cpu=llvm.get_host_cpu_name(), features=features.flatten())
    elif machine in ("aarch64", "arm64"):
        targets.append(Target("neon", "generic", "+neon", 16, _FOR_32_REGISTERS))
    targets.append(Target("baseline", "generic", "", 16, ((4, 2),)))
    return {target.name: target for target in targets}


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
