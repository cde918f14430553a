"""Compiled mode on other systems, Pythons and llvmlites: it works, or says what is missing."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest

from oarlock import ops, static
from oarlock.graph.dtypes import FLOAT32, FLOAT64, INT64
from oarlock.kernels.cpu.codegen import jit
from oarlock.kernels.cpu.codegen.builder import Function, Module
from oarlock.kernels.cpu.codegen.object_files import undefined_symbols
from oarlock.kernels.cpu.codegen.target import current_target

WINDOWS = "x86_64-pc-windows-msvc-elf"


def symbols_for(module, triple):
    current_target()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(jit=True)
    except RuntimeError:
        pytest.skip(f"this LLVM cannot generate code for {triple}")
    parsed = llvm.parse_assembly(str(module))
    parsed.triple = triple
    return undefined_symbols(machine.emit_object(parsed))


def calling(name):
    function = Function(module := Module(), "kernel", 1)
    function.finish(function.call(name, function.parameters, INT64))
    return module


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", WINDOWS, "x86_64-apple-darwin"])
def test_undefined_symbols_include_those_that_the_code_generator_adds(triple):
    function = Function(module := calling("elsewhere"), "remainder_of", 2)
    first, second = (each.view(FLOAT64).astype(FLOAT32) for each in function.parameters)
    function.finish(function.call("kernel", [(first % second).astype(INT64)], INT64))
    assert symbols_for(module, triple) - {"_fltused"} == {"elsewhere", "fmodf"}


@ops.define_op
class Misspelt(ops.ElementwiseOp):
    name = "misspelt"

    def formula(self, x):
        return ops.formula.call("hyperbolic_sine", x)


@ops.register_kernel("misspelt")
def misspelt(context, out, x):
    return context.xp.sinh(x)


def test_a_formula_that_calls_a_missing_function_is_an_error_each_time():
    x, executor = static.data("x", [2]), static.Executor("cpu")
    broken, sound = ops.apply("misspelt", x), x.sinh()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="calls hyperbolic_sinef, which no library"):
            executor.run(feed={"x": [0, 1]}, fetch_list=[broken, sound])
    (value,) = executor.run(feed={"x": [0, 1]}, fetch_list=[sound])
    np.testing.assert_allclose(value, np.sinh([0, 1]), rtol=1e-6)


CACHED = """
import sys
import llvmlite.binding as llvm
from oarlock.kernels.cpu.codegen import jit
from oarlock.kernels.cpu.codegen.builder import Function, Module
from oarlock.kernels.cpu.codegen.target import current_target

def write():
    print("compiled")
    function = Function(module := Module(), "kernel", 0)
    function.call("only_here", [])
    function.finish()
    return module

if sys.argv[1:]:
    llvm.add_symbol("only_here", 4096)
jit.compile_once("calls only_here", current_target(), write)
"""


def test_cached_code_that_calls_a_missing_function_is_an_error(tmp_path):
    environment = os.environ | {"OARLOCK_CACHE_DIR": str(tmp_path)}
    with_it, without_it = (
        subprocess.run(
            [sys.executable, "-c", CACHED, *flags], env=environment, capture_output=True, text=True
        )
        for flags in (["defined"], [])
    )
    assert (with_it.returncode, with_it.stdout) == (0, "compiled\n")
    assert (without_it.returncode, without_it.stdout) == (1, "")
    assert "calls only_here, which no library" in without_it.stderr


def test_a_function_that_the_code_lacks_has_no_address():
    code = jit.compile_once("calls llabs", current_target(), lambda: calling("llabs"))
    with pytest.raises(RuntimeError, match="no function called other"):
        code.address("other")


OTHER_LLVMLITE = """
import os, signal, threading
import llvmlite.binding as llvm

class RenamedLock:
    def __init__(self):
        self.mutex = threading.RLock()
    def __enter__(self):
        self.mutex.acquire()
    def __exit__(self, *_):
        self.mutex.release()

llvm.ffi.lib._lock = RenamedLock()
from oarlock import static
x = static.data("x", [1])
assert static.Executor().run(feed={"x": [3]}, fetch_list=[x * 2]) == [6]
if hasattr(os, "fork"):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(static.Executor().run(feed={"x": [4]}, fetch_list=[x.sqrt()]) != [2])
    assert os.waitpid(child, 0)[1] == 0
"""


def test_compiled_mode_needs_none_of_llvmlites_private_names():
    environment = os.environ | {"OARLOCK_CACHE_DIR": ""}
    subprocess.run([sys.executable, "-c", OTHER_LLVMLITE], env=environment, check=True)


def test_a_free_threaded_python_is_refused_at_import():
    script = "import sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1; import oarlock.graph"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ImportError: Oarlock does not support free-threaded builds" in errors
