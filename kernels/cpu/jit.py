"""Compiling a module of IR text to machine code, and loading that into this process."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from oarlock.graph.locks import FORK_LOCK, hold_over_forks
from oarlock.kernels.caches import remember
from oarlock.kernels.cpu import disk_cache
from oarlock.kernels.cpu.builder import Module
from oarlock.kernels.cpu.target import Target
from oarlock.kernels.interrupts import uninterrupted

_MOST_CACHED = 2048
# Some code reads Python's objects, whose fields lie elsewhere in a build of Python with a longer header.
_OBJECT_HEADER = object.__basicsize__


def _new_machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


# Most of a machine's cost is paid when it first generates code.
_generating_machine = functools.cache(_new_machine)


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """That pass takes a third of the code generator's time, and makes the builder's loops no faster.

    The option is the whole process's, so the lock keeps it from other users of llvmlite, such as Numba.
    """
    with llvm.ffi.lib._lock:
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


class MachineCode:
    """The code is freed with this object, so whatever holds one of its addresses must hold it too."""

    def __init__(self, code: bytes, target: Target) -> None:
        empty = llvm.parse_assembly("")
        self._engine = llvm.create_mcjit_compiler(empty, _new_machine(target._replace(features="")))
        # An engine must start with a module. Generating code for it would take longer than all the rest.
        self._engine.remove_module(empty)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._addresses: dict[str, int] = {}

    def address(self, function: str = "kernel") -> int:
        if function not in self._addresses:
            self._addresses[function] = self._engine.get_function_address(function)
        return self._addresses[function]


# Any thread takes llvmlite's own lock when it frees code, as does any other user of that library.
hold_over_forks(llvm.ffi.lib._lock._lock)
_cache: dict[Hashable, MachineCode] = {}


def compile_once(key: Hashable, target: Target, write: Callable[[], Module]) -> MachineCode:
    """The code for `key`. That, and its `repr`, must determine what `write` returns."""
    if (loaded := _cache.get((key, target))) is not None:
        return loaded
    # An exception in the middle of llvmlite could leave its lock held, or an object with two owners.
    with FORK_LOCK, uninterrupted():
        if (loaded := _cache.get((key, target))) is not None:
            return loaded
        entry = disk_cache.entry_for(repr((key, target, llvm.get_default_triple(), _OBJECT_HEADER)))
        if (code := disk_cache.read(entry) if entry else None) is None:
            code = object_code(write(), target)
            if entry:
                disk_cache.write(entry, code)
        return remember(_cache, (key, target), MachineCode(code, target), _MOST_CACHED)
