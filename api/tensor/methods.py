"""Making tensor functions methods of a variable."""

from collections.abc import Callable, Mapping
from typing import Any

from oarlock.graph.hooks import extend
from oarlock.graph.program import Variable

# What Paddle calls a first argument that is one tensor.
_TENSORS = ("x", "input", "arr", "condition", "sorted_sequence", "tensor")
# `shape` is a property, and the rest take a list of tensors, or an array.
_NOT_METHODS = (
    "broadcast_tensors",
    "add_n",
    "array_write",
    "assign",
    "concat",
    "shape",
    "stack",
    "hstack",
    "vstack",
    "dstack",
    "column_stack",
)


def add_methods(functions: Mapping[str, Callable[..., Any]]) -> None:
    methods = {
        name: function
        for name, function in functions.items()
        if name not in _NOT_METHODS and function.__code__.co_varnames[0] in _TENSORS
    }
    extend(Variable, methods=methods)
