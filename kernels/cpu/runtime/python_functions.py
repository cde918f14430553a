"""Compiled functions that Python calls as it does its own built-in ones, with no ctypes in between."""

import ctypes
from typing import Any

import numpy as np

from oarlock.kernels.cpu.codegen.arguments import Words
from oarlock.kernels.cpu.codegen.builder import Function, Register
from oarlock.kernels.cpu.codegen.jit import Code
from oarlock.kernels.cpu.runtime.python_objects import ARRAY_DATA, item

_ONE_ARGUMENT = 8
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Builtin:
    """Wraps a compiled `function(kept, argument)`. That returns a new reference, or 0 to raise."""

    def __init__(self, code: Code, function: str) -> None:
        self._code, self._name = code, ctypes.create_string_buffer(function.encode())
        self._definition = (ctypes.c_int64 * 4)(
            ctypes.addressof(self._name), code.address(function), _ONE_ARGUMENT, 0
        )
        # Python reads the definition as it frees a function, which may be after it has cleared every module.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def bound_to(self, objects: list[object], words: list[int], owner: object = None) -> Any:
        """A function of one argument, whose `bound_words` are the objects' addresses and then `words`."""
        kept = [np.array([*map(id, objects), *words], np.int64), objects, owner]
        return _new_function(self._definition, kept, None)


def bound_words(function: Function) -> Words:
    kept: Register = function.parameters[0]
    return Words(function.load(item(kept, 0) + ARRAY_DATA))
