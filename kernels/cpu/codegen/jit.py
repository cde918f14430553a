"""Compiling a module of IR text to machine code, and loading that into this process."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from oarlock.graph.support.caches import remember
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.graph.support.locks import FORK_LOCK, hold_over_forks
from oarlock.kernels import disk_cache
from oarlock.kernels.cpu.codegen.builder import Module
from oarlock.kernels.cpu.codegen.object_files import undefined_symbols
from oarlock.kernels.cpu.codegen.target import Target, using_target

_MOST_CACHED = 2048
# Starting the code generator takes as long as compiling 150 lines, so small kernels go in batches. Ctrl-C
# waits for a whole batch, and a kernel's number in it must fit a byte.
_BATCH_LINES = 1200
# Some code reads Python's objects, whose fields lie elsewhere in a build of Python with a longer header.
_OBJECT_HEADER = object.__basicsize__


def _find_llvmlite_lock() -> "threading.RLock | None":
    """The lock that llvmlite takes around each call of LLVM. It is private, so a release may move it.

    Oarlock itself calls LLVM only under `FORK_LOCK`. This lock matters for other users, such as Numba.
    """
    try:
        lock = llvm.ffi.lib._lock._lock
    except AttributeError:
        return None
    return lock if isinstance(lock, type(FORK_LOCK)) else None


if (_llvmlite_lock := _find_llvmlite_lock()) is not None:
    hold_over_forks(_llvmlite_lock)


def _new_machine(target: Target) -> llvm.TargetMachine:
    # A lower level saves about a tenth of LLVM's time, but slows long elementwise kernels by 3%. Turning
    # off the instruction scheduler saves another twentieth, but slows matmuls by 30%.
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


# A target machine is slow only the first time that it generates code, so one is kept for that.
_generating_machine = functools.cache(_new_machine)


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """Turns off loop strength reduction, which takes a third of the compile time and gains nothing here.

    The option is the whole process's, so it is left alone unless the lock can keep it from other users.
    """
    if _llvmlite_lock is None:
        yield
        return
    with _llvmlite_lock:
        llvm.set_option("oarlock", "-disable-lsr=true")
        try:
            yield
        finally:
            llvm.set_option("oarlock", "-disable-lsr=false")


def object_code(module: Module, target: Target) -> bytes:
    machine = _generating_machine(target)
    # A context keeps every constant that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        # The builder emits finished vector code, so of the optimizer's passes only this one is needed.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        with _without_strength_reduction():
            code: bytes = machine.emit_object(parsed)
    return code


# Engines whose code is no longer used. Any thread may drop a `MachineCode`, but freeing its engine calls
# LLVM, so that is left to the next load, which holds `FORK_LOCK`.
_unused_engines: list[llvm.ExecutionEngine] = []


class MachineCode:
    """The code lasts as long as this object, so whatever holds one of its addresses must hold it too."""

    def __init__(self, code: bytes, target: Target) -> None:
        while _unused_engines:
            _unused_engines.pop().close()
        empty = llvm.parse_assembly("")
        self._engine = llvm.create_mcjit_compiler(empty, _new_machine(target._replace(features="")))
        weakref.finalize(self, _unused_engines.append, self._engine).atexit = False
        # An engine must start with a module. Generating code for it would take longer than all the rest.
        self._engine.remove_module(empty)
        # The engine would link a missing function to address 0, and report nothing. Making it has told LLVM
        # to search this process's libraries.
        if missing := sorted(name for name in undefined_symbols(code) if not llvm.address_of_symbol(name)):
            raise RuntimeError(
                f"compiled code calls {', '.join(missing)}, which no library of this process defines. Check "
                "the names in any custom op's formula, or use Executor(place, mode='reference')"
            )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._addresses: dict[str, int] = {}

    def address(self, function: str) -> int:
        if function not in self._addresses:
            with FORK_LOCK:
                if not (address := self._engine.get_function_address(function)):
                    raise RuntimeError(f"compiled code has no function called {function}")
            self._addresses[function] = address
        return self._addresses[function]


class Code(NamedTuple):
    """One module's share of some machine code. Unless it is the first there, its function has a `number`."""

    loaded: MachineCode
    number: int

    def address(self, function: str = "kernel") -> int:
        return self.loaded.address(f"{function}{self.number or ''}")


_cache: dict[Hashable, Code] = {}
_loaded: "weakref.WeakValueDictionary[bytes, MachineCode]" = weakref.WeakValueDictionary()


def compile_once(key: Hashable, target: Target, write: Callable[[], Module]) -> Code:
    """The code for `key`, compiled on a cache miss. The key's `repr` must determine what `write` returns."""
    return _cache.get((key, target)) or compile_together({key: write}, target)[key]


def compile_together(
    writers: Mapping[Hashable, Callable[[], Module]], target: Target
) -> dict[Hashable, Code]:
    """`compile_once` for each. If there are several, each module must have only one function."""
    found = {key: code for key in writers if (code := _cache.get((key, target))) is not None}
    missing = [key for key in reversed(list(writers)) if key not in found]
    # Batches are compiled on this thread alone. Generating code in parallel would have to bypass llvmlite's
    # lock, and a finalizer that ran on the second thread could then hang the process.
    while missing:
        # An exception in the middle of llvmlite could leave its lock held, or an object with two owners.
        with FORK_LOCK, uninterrupted(), using_target(target):
            batch: list[tuple[Hashable, Path | None]] = []
            module = Module()
            while missing and module.length < _BATCH_LINES:
                entry = _entry_for(key := missing.pop(), target)
                if (code := _cache.get((key, target))) is not None:
                    found[key] = code
                elif entry and (content := disk_cache.read(entry)):
                    found[key] = _load(key, target, content)
                else:
                    module.include(writers[key](), str(len(batch) or ""))
                    batch.append((key, entry))
            compiled = object_code(module, target) if batch else b""
            for number, (key, entry) in enumerate(batch):
                found[key] = _load(key, target, content := bytes([number]) + compiled)
                if entry:
                    disk_cache.write(disk_cache.KERNELS, entry, content)
    return found


def _entry_for(key: Hashable, target: Target) -> Path | None:
    description = (key, target, llvmlite.__version__, llvm.get_default_triple(), _OBJECT_HEADER)
    return disk_cache.entry_for(disk_cache.KERNELS, repr(description).encode())


def _load(key: Hashable, target: Target, content: bytes) -> Code:
    """`content` is a function's number, and the object file of its whole batch."""
    number, compiled = content[0], content[1:]
    if (loaded := _loaded.get(compiled)) is None:
        loaded = _loaded[compiled] = MachineCode(compiled, target)
    return remember(_cache, (key, target), Code(loaded, number), _MOST_CACHED)
