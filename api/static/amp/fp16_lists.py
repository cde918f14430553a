"""The lists that say which ops compute in 16 bits, and how they decide for one op."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from oarlock.graph.dtypes import FLOAT16, FLOAT32, HALVES, DType, as_dtype
from oarlock.graph.errors import suggest
from oarlock.graph.precision import WantedPrecision
from oarlock.graph.program import Operator
from oarlock.static.amp import op_names

__all__ = ["AutoMixedPrecisionLists", "CustomOpLists"]

Names: TypeAlias = Iterable[str] | None
LEVELS = ("O0", "OD", "O1", "O2")


def as_level(level: Any) -> str:
    if not isinstance(level, str) or level.upper() not in LEVELS:
        raise ValueError(f"level must be 'O0', 'OD', 'O1' or 'O2', but it is {level!r}")
    return level.upper()


def as_half(dtype: Any) -> DType:
    try:
        if (found := as_dtype(dtype.lower() if isinstance(dtype, str) else dtype)) in HALVES:
            return found
    except (TypeError, ValueError):
        pass
    raise ValueError(f"dtype must be 'float16' or 'bfloat16', but it is {dtype!r}")


def as_names(names: Names, what: str) -> set[str]:
    listed = [names] if isinstance(names, str) else list(names or ())
    if not all(isinstance(each, str) for each in listed):
        raise TypeError(f"{what} must hold names, but it is {names!r}")
    return set(listed)


def default_white_list(dtype: DType) -> frozenset[str]:
    return op_names.WHITE_FOR_FLOAT16 if dtype == FLOAT16 else op_names.WHITE


class AutoMixedPrecisionLists:
    """Ops on the white list are 16-bit. Those on the black list, or that use a black variable, are float32.

    The lists take Paddle's op names and ours, and may be edited until `minimize` is called.
    """

    def __init__(
        self,
        custom_white_list: Names = None,
        custom_black_list: Names = None,
        custom_black_varnames: Names = None,
        dtype: Any = "float16",
    ) -> None:
        half = as_half(dtype)
        white = as_names(custom_white_list, "custom_white_list")
        black = as_names(custom_black_list, "custom_black_list")
        if both := sorted(white & black):
            raise ValueError(f"{both[0]!r} is on the white list and on the black list; keep it on one")
        known = op_names.known_names() if white or black else set()
        for name in sorted((white | black) - known):
            message = f"Oarlock has no op named {name!r}, so listing it changes nothing{suggest(name, known)}"
            warnings.warn(message, stacklevel=2)
        self.amp_dtype = half.name
        self.white_list = set(default_white_list(half) - black) | white
        self.black_list = set(op_names.BLACK - white) | black
        self.black_varnames = as_names(custom_black_varnames, "custom_black_varnames")
        self._custom_white_list, self._custom_black_list = white, black


CustomOpLists = AutoMixedPrecisionLists


class Policy:
    """Called with an op of the forward pass, it says what precision that op asks for."""

    def __init__(self, lists: AutoMixedPrecisionLists | None, level: str, dtype: DType) -> None:
        if not isinstance(lists, AutoMixedPrecisionLists | None):
            raise TypeError(f"amp_lists must be an AutoMixedPrecisionLists, not {type(lists).__name__}")
        self._lists = AutoMixedPrecisionLists(dtype=dtype) if lists is None or level == "OD" else lists
        self.level, self.dtype = level, dtype

    def __call__(self, op: Operator) -> WantedPrecision | None:
        if self.level == "O0" or op.blocks or not any(each.dtype == FLOAT32 for each in op.outputs):
            return None
        lists, names = self._lists, op_names.names_of(op.type)
        used = (*op.input_arg_names, *op.output_arg_names)
        if variable := next((name for name in used if name in (lists.black_varnames or ())), None):
            return WantedPrecision(FLOAT32, f"{variable} is a black variable")
        # Several of Paddle's names may stand for one op, so what the user listed outranks the defaults.
        white, black = names.intersection(lists.white_list), names.intersection(lists.black_list)
        own_white = (white - op_names.WHITE_FOR_FLOAT16) | (white & lists._custom_white_list)
        own_black = (black - op_names.BLACK) | (black & lists._custom_black_list)
        if self.level == "O2":
            black &= op_names.BLACK_AT_O2
        if own_black or (black and not own_white):
            return WantedPrecision(FLOAT32, f"{min(own_black or black)} is on the black list")
        if white:
            name = op.type if op.type in (own_white or white) else min(own_white or white)
            return WantedPrecision(self.dtype, f"{name} is on the white list")
        return WantedPrecision(self.dtype, "the level is O2") if self.level == "O2" else None
