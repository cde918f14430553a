"""Compiled programs, under fluid's module path."""

from oarlock.static.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy

__all__ = ["BuildStrategy", "CompiledProgram", "ExecutionStrategy"]
