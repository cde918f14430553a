"""`static.amp` under fluid's name."""

from oarlock.static.amp import bf16, decorator, fp16_lists, fp16_utils
from oarlock.static.amp.decorator import decorate_by_flags as decorate
from oarlock.static.amp.fp16_lists import AutoMixedPrecisionLists, CustomOpLists
from oarlock.static.amp.fp16_utils import cast_model_to_fp16, cast_parameters_to_fp16, fp16_guard

__all__ = [
    "AutoMixedPrecisionLists",
    "CustomOpLists",
    "bf16",
    "cast_model_to_fp16",
    "cast_parameters_to_fp16",
    "decorate",
    "decorator",
    "fp16_guard",
    "fp16_lists",
    "fp16_utils",
]
