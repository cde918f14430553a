"""Every C function that generated code calls exists on macOS and on Windows.

The code is compiled for each system, since LLVM adds calls of its own that differ between them.
"""

import ctypes
import platform
import sys
import time

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.cpu.codegen import jit, target
from oarlock.kernels.cpu.codegen.object_files import undefined_symbols
from oarlock.kernels.cpu.runtime import fast_path, workers
from support.cross_compiling import machine_for

UNARY = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor lgamma log log10 log1p log2 sin sinh "
    "sqrt tan tanh"
)
# Each name here is in the export table of Microsoft's ucrtbase.dll and in Apple's libSystem.tbd. Look a new
# one up in both: ucrtbase.dll lacks some of standard C, such as `fabsf`, `hypotf` and `ldexpf`.
IN_BOTH = {
    *(name + suffix for name in f"{UNARY} atan2 copysign fmod pow rint".split() for suffix in ("", "f")),
    *("hypot", "memcpy", "memset"),
}
IN_MACOS = IN_BOTH | {"bzero", "clock_gettime", "sched_yield"}
# Every process has these, from kernel32.dll and ntdll.dll.
IN_WINDOWS = IN_BOTH | {"GetTickCount64", "SwitchToThread", "__chkstk"}
# On Windows llvmlite asks for ELF. It has no wheel for a Mac with an Intel processor, and
# the LLVM in its Linux wheel aborts if it compiles for Windows on ARM.
SYSTEMS = [
    ("darwin", "arm64", "arm64-apple-darwin", IN_MACOS),
    ("win32", "AMD64", "x86_64-pc-windows-msvc-elf", IN_WINDOWS),
]


def calls_of(modules, triple):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_generating_machine", lambda _: machine_for(triple, "generic", ""))
        return {name for each in modules for name in undefined_symbols(jit.object_code(each, None))}


@pytest.fixture
def compiled(monkeypatch):
    """The modules that are compiled during the test, with no cache to stand in for them."""
    workers.runtime()
    modules, object_code = [], jit.object_code
    monkeypatch.setenv("OARLOCK_CACHE_DIR", "")
    monkeypatch.setattr(jit, "_cache", {})
    monkeypatch.setattr(jit, "object_code", lambda *given: modules.append(given[0]) or object_code(*given))
    return modules


def run_each_kind_of_operation():
    """LLVM's own calls follow from an instruction and its types, so it is enough to meet each pair once."""
    feed, results = {}, []

    def fed(dtype):
        feed[dtype] = np.array([3, 4], dtype)
        return static.data(dtype, [None], dtype)

    floats = [fed("float32"), fed("float64")]
    for x in floats:
        results += [getattr(oarlock, name)(x) for name in [*UNARY.split(), "round", "trunc", "abs"]]
        binary = ("atan2", "copysign", "remainder", "floor_divide", "pow", "hypot", "maximum")
        results += [getattr(oarlock, name)(x, x + 1) for name in binary]
        others = ("float16", "bfloat16", "int8", "int64", "uint64")
        results += [x.astype(dtype).astype(x.dtype) for dtype in others]
    for x in (fed("int8"), fed("int64"), fed("uint64")):
        results += [x // (x + 1), x % (x + 1), x**x]
    x = floats[0]
    matrix = x.unsqueeze(0) * x.unsqueeze(1)
    results += [x.sort(), x.cumsum(), oarlock.nn.functional.softmax(matrix @ matrix)]
    static.Executor("cpu").run(feed=feed, fetch_list=results)


def test_kernels(compiled):
    """The baseline target has the fewest instructions, and so the most calls."""
    with target.using_target("baseline"):
        run_each_kind_of_operation()
    modules = list(compiled)
    for *_, triple, exported in SYSTEMS:
        called = calls_of(modules, triple)
        assert {"hypot", "lgammaf", "memcpy"} <= called
        assert called - exported == set(), triple


@pytest.mark.parametrize(("system", "processor", "triple", "exported"), SYSTEMS)
def test_the_launch_loop_and_the_fast_path(monkeypatch, system, processor, triple, exported):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: processor)
        patch.setattr(time, "CLOCK_MONOTONIC", 6, raising=False)
        modules = [workers._write_runtime(), fast_path._write_module()]
    from_python = calls_of(modules, triple) - exported
    assert from_python == {*workers._PYTHON.split(), *fast_path._PYTHON.split()}
    assert all(hasattr(ctypes.pythonapi, name) for name in from_python)


def test_what_is_called_in_python_is_in_its_stable_abi():
    """Every build of CPython exports those. Its own test of that lists them."""
    listed = pytest.importorskip("test.test_stable_abi_ctypes").SYMBOL_NAMES
    assert {*workers._PYTHON.split(), *fast_path._PYTHON.split()} <= set(listed)
