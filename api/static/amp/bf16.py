"""Paddle's older names for mixed precision in bfloat16."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.graph import builder
from oarlock.graph.dtypes import BFLOAT16
from oarlock.graph.program import Program
from oarlock.static.amp.decorator import OptimizerWithMixedPrecision, decorate_by_level
from oarlock.static.amp.fp16_lists import AutoMixedPrecisionLists, Names
from oarlock.static.amp.fp16_utils import BF16_SCOPE, cast_model_to_fp16, cast_parameters_to_fp16

__all__ = [
    "AutoMixedPrecisionListsBF16",
    "bf16_guard",
    "cast_model_to_bf16",
    "cast_parameters_to_bf16",
    "convert_float_to_uint16",
    "decorate_bf16",
    "rewrite_program_bf16",
]


class AutoMixedPrecisionListsBF16(AutoMixedPrecisionLists):
    def __init__(
        self,
        custom_bf16_list: Names = None,
        custom_fp32_list: Names = None,
        custom_fp32_varnames: Names = None,
    ) -> None:
        super().__init__(custom_bf16_list, custom_fp32_list, custom_fp32_varnames, BFLOAT16)
        self.bf16_list, self.fp32_list = self.white_list, self.black_list
        self.fp32_varnames = self.black_varnames


def bf16_guard() -> AbstractContextManager[None]:
    """With `use_bf16_guard`, only ops that are made inside this `with` block are 16-bit."""
    return builder.name_scope(BF16_SCOPE)


def decorate_bf16(
    optimizer: Any,
    amp_lists: AutoMixedPrecisionLists | None = None,
    use_pure_bf16: bool = False,
    use_bf16_guard: bool | None = None,
) -> OptimizerWithMixedPrecision:
    """`use_pure_bf16` means level O2, by default only inside `bf16_guard`."""
    level, uses_guards = "O2" if use_pure_bf16 else "O1", use_bf16_guard is None or use_bf16_guard
    return decorate_by_level(optimizer, amp_lists, level, BFLOAT16, use_amp_guard=uses_guards)


def rewrite_program_bf16(main_prog: Program, amp_lists: AutoMixedPrecisionLists | None = None) -> None:
    """Marks the forward ops at level O1."""
    cast_model_to_fp16(main_prog, amp_lists, False, BFLOAT16, "O1")


def cast_model_to_bf16(
    program: Program,
    startup_prog: Program | None = None,
    amp_lists: AutoMixedPrecisionLists | None = None,
    use_bf16_guard: bool = True,
) -> set[str]:
    """Marks the forward ops at level O2."""
    return cast_model_to_fp16(program, amp_lists, use_bf16_guard, BFLOAT16)


def cast_parameters_to_bf16(
    place: object, program: Program, scope: object = None, to_bf16_var_names: object = None
) -> None:
    """Changes nothing, like `cast_parameters_to_fp16`."""
    cast_parameters_to_fp16(place, program, scope, to_bf16_var_names, BFLOAT16)


def convert_float_to_uint16(in_list: Any) -> Array:
    """The upper half of each float32, which is its bfloat16 rounded towards zero."""
    return np.asarray(np.asarray(in_list, np.float32).view(np.uint32) >> 16, np.uint16)
