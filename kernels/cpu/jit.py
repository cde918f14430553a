"""Compiling a module of IR text to machine code in this process."""

import threading
from collections.abc import Callable, Hashable

import llvmlite.binding as llvm

from oarlock.kernels.caches import remember
from oarlock.kernels.cpu.builder import Module
from oarlock.kernels.cpu.target import Target

_MOST_CACHED = 2048


class MachineCode:
    """The code is freed with this object, so whatever holds one of its addresses must hold it too."""

    def __init__(self, module: Module, target: Target) -> None:
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, jit=True
        )
        parsed = llvm.parse_assembly(str(module))
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        # The builder emits finished vector code, so of the optimizer's passes only this one is needed.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._engine = llvm.create_mcjit_compiler(parsed, machine)
        self._engine.finalize_object()
        self.addresses = {
            each.name: self._engine.get_function_address(each.name) for each in module.functions
        }
        self._engine.remove_module(parsed)


compile_lock = threading.RLock()
_cache: dict[Hashable, MachineCode] = {}


def compile_once(key: Hashable, target: Target, write: Callable[[], Module]) -> MachineCode:
    """The code for `key`, which must determine what `write` returns."""
    with compile_lock:
        return _cache.get((key, target)) or remember(
            _cache, (key, target), MachineCode(write(), target), _MOST_CACHED
        )
