"""The instruction sets that code is generated for."""

import ctypes
import functools
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, unique
from typing import NamedTuple

from oarlock.graph.dtypes import BFLOAT16, INT8, INT16, UINT8, DType
from oarlock.graph.support.locks import FORK_LOCK

CACHE_LINE = 64
# The entry of Linux's auxiliary vector that lists the features of an ARM processor, and two of its bits.
_AT_HWCAP, _HWCAP_ATOMICS, _HWCAP_ASIMDDP = 16, 1 << 8, 1 << 20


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
    # Whether one load takes a row's factors for several steps, and each multiply-add picks its lane.
    by_lane: bool = False


_FOR_16_REGISTERS = (TileShape(6, 2, short_rows=4), TileShape(4, 3, 1.2), TileShape(8, 1, 1.2))
# With eight rows of several vectors, LLVM loads their factors so early that it runs out of registers.
_FOR_32_REGISTERS = (
    TileShape(6, 4, short_rows=4),
    TileShape(6, 3, 1.03),
    TileShape(6, 2, 1.06),
    TileShape(8, 1, 1.2),
)
# Each row has a register of factors, and two more registers take the right operand. NEON's processors have up
# to four pipes of four cycles each, which a tile of fewer than 16 sums cannot fill.
_FOR_NEON = (
    TileShape(6, 4, short_rows=4, by_lane=True),
    TileShape(6, 3, 1.03, by_lane=True),
    TileShape(8, 2, 1.06, by_lane=True),
    TileShape(8, 1, 1.5, by_lane=True),
)
# Where a step takes several instructions, what passes between them needs registers too. By vector size.
_WITH_SPARE_REGISTERS = {
    16: (TileShape(4, 3, short_rows=2), TileShape(6, 2, 1.05), TileShape(8, 1, 1.5)),
    32: (TileShape(4, 2, short_rows=2), TileShape(8, 1, 1.2)),
    64: (TileShape(4, 4, short_rows=2), *_FOR_32_REGISTERS[1:]),
}
# On these CPUs a 64-byte vector takes as long as its two halves, and half vectors need less padding.
_SPLITTING_CPUS, _OF_HALVES = ("znver4",), TileShape(6, 3, 1.12, has_half_vectors=True)


@unique
class DotProduct(Enum):
    """An instruction that multiplies several narrow elements in each lane, and sums them in 32 bits.

    Its value lists the dtypes of the left and the right operands that a matmul can then take.
    """

    PMADDWD = ((INT16, INT8), (INT16, UINT8))
    # It saturates, so the weights must be made safe for it first.
    PMADDUBSW = ((UINT8, INT8),)
    VPDPBUSD = ((UINT8, INT8), (INT8, UINT8))
    SDOT = ((INT8, INT8), (UINT8, UINT8))
    # Two of these make a step, each for one element of the pairs.
    SMLAL = ((INT16, UINT8), (INT16, INT8))
    VDPBF16PS = ((BFLOAT16, BFLOAT16),)


class Target(NamedTuple):
    name: str
    cpu: str
    features: str
    vector_bytes: int
    tiles: tuple[TileShape, ...]
    dot_products: tuple[DotProduct, ...] = ()
    # Whether portable code stands in for those instructions.
    is_portable: bool = False
    # Whether its loads and stores can leave out some lanes.
    has_masks: bool = True

    @property
    def converts_float16(self) -> bool:
        """Whether it has instructions that convert between float16 and float32."""
        return "+neon" in self.features or (self.cpu != "generic" and "-f16c" not in self.features)

    def dot_product(self, left: DType, right: DType) -> DotProduct | None:
        return next((each for each in self.dot_products if (left, right) in each.value), None)

    def tiles_for(self, left: DType, right: DType) -> tuple[TileShape, ...]:
        is_separate = self.dot_product(left, right) in (*_WITHOUT_VNNI, DotProduct.SMLAL)
        return _WITH_SPARE_REGISTERS[self.vector_bytes] if is_separate else self.tiles


_WITHOUT_VNNI = (DotProduct.PMADDUBSW, DotProduct.PMADDWD)
_AVX512 = Target("avx512", "x86-64-v4", "", 64, _FOR_32_REGISTERS, _WITHOUT_VNNI)
_AVX2 = Target("avx2", "x86-64-v3", "", 32, _FOR_16_REGISTERS, _WITHOUT_VNNI)
_NEON = Target("neon", "generic", "+neon", 16, _FOR_NEON, (DotProduct.SMLAL,), has_masks=False)
_BASELINE = Target("baseline", "generic", "", 16, (TileShape(4, 2),), has_masks=False)
# Every processor with the dot product also has the atomic instructions of LSE, which need no loop.
_NEON_DOT = _NEON._replace(name="neon_dot", features="+neon,+dotprod,+lse", dot_products=(DotProduct.SDOT,))
# The targets with dot products. Any machine can run the tiles and the packing of each, as "portable_NAME".
WITH_DOT_PRODUCTS = (
    _AVX512,
    _AVX512._replace(
        name="avx512_bf16",
        features="+avx512vnni,+avx512bf16",
        tiles=(*_FOR_32_REGISTERS, _OF_HALVES),
        dot_products=(DotProduct.VPDPBUSD, DotProduct.VDPBF16PS),
    ),
    _AVX2,
    _AVX2._replace(name="avx_vnni", features="+avxvnni", dot_products=(DotProduct.VPDPBUSD,)),
    _NEON,
    _NEON_DOT,
)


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
            targets.append(_AVX512._replace(tiles=tiles))
        if features.get("avx2") and features.get("fma"):
            targets.append(_AVX2)
        if targets:
            found = _x86_dot_products(targets[0].vector_bytes, features)
            targets[0] = targets[0]._replace(cpu=cpu, features=features.flatten(), dot_products=found)
    elif machine in ("aarch64", "arm64"):
        targets.append(_NEON_DOT._replace(name="neon") if _has_arm_dot_product() else _NEON)
    targets.append(_BASELINE)
    return targets


def _x86_dot_products(vector_bytes: int, features: Mapping[str, bool]) -> tuple[DotProduct, ...]:
    has_vnni = features.get("avx512vnni" if vector_bytes == 64 else "avxvnni")
    found = (DotProduct.VPDPBUSD,) if has_vnni else _WITHOUT_VNNI
    return (*found, DotProduct.VDPBF16PS) if vector_bytes == 64 and features.get("avx512bf16") else found


def _has_arm_dot_product() -> bool:
    if platform.system() == "Darwin":  # Every Mac with an ARM processor has it.
        return True
    if sys.platform != "linux":
        return False
    # Unlike /proc/cpuinfo, this is right under an emulator too.
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return all(getauxval(_AT_HWCAP) & bit for bit in (_HWCAP_ATOMICS, _HWCAP_ASIMDDP))


@functools.cache
def _portable() -> dict[str, Target]:
    host = next(iter(_runnable().values()))
    return {
        (name := f"portable_{each.name}"): each._replace(
            name=name, cpu=host.cpu, features=host.features, is_portable=True
        )
        for each in WITH_DOT_PRODUCTS
    }


def runnable_targets() -> list[str]:
    return list(_runnable())


_chosen: ContextVar[str | Target | None] = ContextVar("CPU target", default=None)


def current_target() -> Target:
    """The best one, unless `using_target` or the variable OARLOCK_CPU_TARGET names another."""
    name = _chosen.get() or os.environ.get("OARLOCK_CPU_TARGET") or runnable_targets()[0]
    if isinstance(name, Target):
        return name
    if (target := _runnable().get(name) or _portable().get(name)) is None:
        raise ValueError(f"this machine cannot run the CPU target {name!r}; it can run {runnable_targets()}")
    return target


@contextmanager
def using_target(target: str | Target) -> Iterator[None]:
    """Code that is written inside the `with` block, as for a program's first run, is for that target."""
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)
