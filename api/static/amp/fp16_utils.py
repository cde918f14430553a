"""Marking the ops of a finished program with the precision that they ask for."""

from contextlib import AbstractContextManager
from typing import Any

from oarlock.arguments import require_instance
from oarlock.graph import builder
from oarlock.graph.dtypes import FLOAT32
from oarlock.graph.precision import WantedPrecision
from oarlock.graph.program import Program
from oarlock.static.amp.fp16_lists import AutoMixedPrecisionLists, Policy, as_half, as_level

__all__ = ["cast_model_to_fp16", "cast_parameters_to_fp16", "fp16_guard"]

# As in Paddle, a guard is a name scope.
FP16_SCOPE, BF16_SCOPE = "__use_fp16__", "__use_bf16__"
_UNGUARDED = WantedPrecision(FLOAT32, "it is outside fp16_guard and bf16_guard")


def fp16_guard() -> AbstractContextManager[None]:
    """At level O2 with guards switched on, only ops that are made inside this `with` block are 16-bit."""
    return builder.name_scope(FP16_SCOPE)


def mark(program: Program, policy: Policy, uses_guards: bool) -> None:
    """An op that has a mark, as from `amp.auto_cast`, keeps it."""
    for op in (op for block in program.blocks for op in block.ops):
        if op.role == "forward" and op.wanted_precision is None and (wanted := policy(op)):
            is_guarded = not {FP16_SCOPE, BF16_SCOPE}.isdisjoint(op.name_scope.split("/"))
            op.wanted_precision = _UNGUARDED if uses_guards and not is_guarded else wanted
    program.changed()


def cast_model_to_fp16(
    program: Program,
    amp_lists: AutoMixedPrecisionLists | None = None,
    use_fp16_guard: bool = True,
    dest_type: Any = "float16",
    level: str = "O2",
    use_promote: bool = False,
) -> set[str]:
    """Marks the forward ops. It returns the names of the parameters to cast, of which there are none."""
    require_instance(program, Program, "program")
    mark(program, Policy(amp_lists, as_level(level), as_half(dest_type)), use_fp16_guard)
    return set()


def cast_parameters_to_fp16(
    place: object,
    program: Program,
    scope: object = None,
    to_fp16_var_names: object = None,
    dest_type: Any = "float16",
    rewrite_master_weight: bool = False,
    master_weights: object = None,
) -> None:
    """Changes nothing: the scope holds the float32 master weights, and each plan casts what it reads."""
    require_instance(program, Program, "program")
    as_half(dest_type)
