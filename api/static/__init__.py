"""Building programs and running them."""

from oarlock.device import cpu_places, cuda_places
from oarlock.executor.executor import Executor
from oarlock.executor.planner import plan
from oarlock.executor.scope import Scope, global_scope, scope_guard
from oarlock.graph.builder import (
    default_main_program,
    default_startup_program,
    device_guard,
    name_scope,
    program_guard,
)
from oarlock.graph.program import Block, Operator, Program
from oarlock.graph.variable import Parameter, Variable
from oarlock.metric import accuracy
from oarlock.nn.parameters import create_global_var, create_parameter
from oarlock.static import nn
from oarlock.static.backward import append_backward, gradients
from oarlock.static.dumping import dump
from oarlock.static.programs import CompiledProgram, data

__all__ = [
    "Block",
    "CompiledProgram",
    "Executor",
    "Operator",
    "Parameter",
    "Program",
    "Scope",
    "Variable",
    "accuracy",
    "append_backward",
    "cpu_places",
    "create_global_var",
    "create_parameter",
    "cuda_places",
    "data",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "dump",
    "global_scope",
    "gradients",
    "name_scope",
    "nn",
    "plan",
    "program_guard",
    "scope_guard",
]
