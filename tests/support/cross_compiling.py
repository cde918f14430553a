"""Generates code for a target that this machine may be unable to run, just as the JIT there would."""

import functools
import re

import llvmlite.binding as llvm
import pytest

from oarlock.kernels.cpu.codegen import jit
from oarlock.kernels.cpu.codegen.target import using_target


@functools.cache
def machine_for(triple, cpu, features):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


def assembly(write, target):
    """The assembly of the module that `write` returns, with the JIT's own passes and options."""
    triple = "aarch64-linux-gnu" if "neon" in target.name else "x86_64-linux-gnu"
    machine = machine_for(triple, target.cpu, target.features)
    with using_target(target), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_generating_machine", lambda _: machine)
        patch.setattr(machine, "emit_object", machine.emit_assembly)
        return jit.object_code(write(), target)


def basic_blocks(text):
    """The instructions of each run that has no label or branch inside it."""
    blocks = re.split(r"\n\.LBB\w+:|\n\s(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*", text)
    return [re.findall(r"(?m)^\t([a-z].*)", block) for block in blocks]
