"""Programs and places, under fluid's module path."""

from oarlock.device import cpu_places, cuda_places, is_compiled_with_cuda
from oarlock.framework import in_dynamic_mode as in_dygraph_mode
from oarlock.graph.builder import (
    default_main_program,
    default_startup_program,
    device_guard,
    name_scope,
    program_guard,
)
from oarlock.graph.program import Block, Operator, Parameter, Program, Variable

__all__ = [
    "Block",
    "Operator",
    "Parameter",
    "Program",
    "Variable",
    "cpu_places",
    "cuda_places",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "in_dygraph_mode",
    "is_compiled_with_cuda",
    "name_scope",
    "program_guard",
]
