"""Safe replacements for the functions that a pickle of arrays names.

Each takes only the arguments that NumPy or Paddle writes. NumPy is handed nothing but a numeric dtype, a
checked shape, and bytes of the length that those two need.
"""

import math
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.dtypes import BFLOAT16, DType

_MOST_AXES = 64


class Allowance:
    """A budget of bytes to allocate, so that a small file cannot fill the memory by reusing its data."""

    def __init__(self, file_size: int) -> None:
        # Protocol 2 has bytes as text, so they are made twice.
        self._left = 2 * file_size

    def spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise ValueError("its arrays would take more memory than a file of its size can account for")


class Unbuilt:
    """An array or a dtype whose state a later BUILD instruction supplies."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make
        self.built: Any = None

    def build(self, state: Any) -> Any:
        self.built = self._make(state)
        return self.built

    def __repr__(self) -> str:
        return "an unfinished array"


@dataclass(frozen=True, repr=False)
class Stub:
    name: str

    def call(self, arguments: tuple[Any, ...], allowance: Allowance) -> Any:
        match self.name, arguments:
            case "numpy.dtype", (str(code), int(), int()):
                return Unbuilt(lambda state: _dtype(code, state))
            case "numpy.multiarray._reconstruct", (Stub("numpy.ndarray"), tuple(), str() | bytes()):
                return Unbuilt(lambda state: _from_state(state, allowance))
            case "numpy.multiarray.scalar", (np.dtype() as dtype, str() | bytes() as data):
                return _array(data, dtype, (), False, allowance)[()]
            case "numpy.numeric._frombuffer", (bytes(data), np.dtype() as dtype, tuple(shape), str(order)):
                return _array(data, dtype, shape, order == "F", allowance)
            case "_codecs.encode", (str(text), str("latin1")):
                allowance.spend(len(text))
                return text.encode("latin1")
            case "builtins.bytes", ():
                return b""
            case "collections.OrderedDict", ():
                return {}
            case "collections.OrderedDict", (list(pairs),) if _are_items(pairs, allowance):  # From Python 2.
                return dict(pairs)
            # These two are how `paddle.save` writes a tensor that is not directly in a state dict.
            case "builtins.tuple", ((str(), np.ndarray() as array),):
                return array
            case "builtins.eval", (str("data"), {"data": np.ndarray() as array}):
                return array
        raise ValueError(f"it calls {self.name} other than to make an array, and no code in a file is run")

    def __repr__(self) -> str:
        return self.name


_ADMITTED = {
    "_codecs": ("encode",),
    "builtins": ("bytes", "eval", "tuple"),
    "collections": ("OrderedDict",),
    "numpy": ("dtype", "ndarray"),
    "numpy.multiarray": ("_reconstruct", "scalar"),
    "numpy.numeric": ("_frombuffer",),
}


def stub(module: object, name: object) -> Stub:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("it is damaged: the name of a class is not a string")
    # Python 2 and NumPy 1 have other names for the same modules.
    known = "builtins" if module == "__builtin__" else re.sub(r"^numpy\._?core\.", "numpy.", module[:100])
    if name not in _ADMITTED.get(known, ()):
        raise ValueError(
            f"it names {f'{module[:100]}.{name[:100]}'!r}, and only arrays of numbers and plain containers "
            "are read from a pickle"
        )
    return Stub(f"{known}.{name}")


def _are_items(pairs: list[Any], allowance: Allowance) -> bool:
    allowance.spend(len(pairs))
    return all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs)


def _dtype(code: str, state: Any) -> DType:
    if not re.fullmatch("b1|[iu][1248]|f[248]|c8|c16", code):
        kind = {"O": "Python objects", "U": "strings", "S": "strings", "V": "records"}.get(code[:1], "others")
        raise ValueError(f"it has an array of dtype {reprlib.repr(code)}; numbers are read, but not {kind}")
    match state:
        case (int(3), str("<" | ">" | "|" | "=") as order, None, None, None, int(-1), int(-1), int(0)):
            return np.dtype(order + code)
    raise ValueError(f"it gives dtype {code!r} fields, flags or sizes that it does not have")


def _from_state(state: Any, allowance: Allowance) -> Array:
    match state:
        case (int(1), tuple(shape), np.dtype() as dtype, int(is_fortran), str() | bytes() as data):
            return _array(data, dtype, shape, bool(is_fortran), allowance)
    raise ValueError("an array's state is not a shape, a dtype and bytes")


def checked_shape(shape: Any) -> tuple[int, ...]:
    is_short = isinstance(shape, tuple | list) and len(shape) <= _MOST_AXES
    if not (is_short and all(type(size) is int and 0 <= size < 2**63 for size in shape)):
        raise ValueError(f"an array's shape is not up to {_MOST_AXES} sizes")
    return tuple(shape)


def _array(data: str | bytes, dtype: DType, shape: Any, is_fortran: bool, allowance: Allowance) -> Array:
    """A new row-major array. Python 2's bytes come as text."""
    if (due := math.prod(checked_shape(shape)) * dtype.itemsize) != len(data):
        raise ValueError(f"an array of {dtype}{list(shape)} needs {due:,} bytes, but has {len(data):,}")
    allowance.spend(due)
    raw = data.encode("latin1") if isinstance(data, str) else data
    # Kernels rely on a boolean's byte being 0 or 1.
    stored = np.frombuffer(raw, np.uint8 if dtype.kind == "b" else dtype)
    array = stored.reshape(shape, order="F" if is_fortran else "C").astype(dtype.newbyteorder("="), order="C")
    # Paddle has no uint16, and writes bfloat16 as that.
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array
