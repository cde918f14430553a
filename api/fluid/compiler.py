"""Compiled programs, under fluid's module path, and the requests to save memory that came before them."""

from oarlock.graph.program import Program
from oarlock.static.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy

__all__ = ["BuildStrategy", "CompiledProgram", "ExecutionStrategy", "memory_optimize", "release_memory"]


def memory_optimize(
    input_program: Program,
    skip_opt_set: object = None,
    print_log: bool = False,
    level: int = 0,
    skip_grads: bool = True,
) -> None:
    """A hint, as in Paddle since 1.6: buffers always share an arena, and any variable can be fetched."""


def release_memory(input_program: Program, skip_opt_set: object = None) -> None:
    """A hint, like `memory_optimize`."""
