"""Predicting, without running a script, the error that Oarlock would give for one attribute or call."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oarlock.compat.missing import paddle_names
from oarlock.compat.out_of_scope import METHODS, refusal
from oarlock.fluid.uncovered import INSTEAD
from oarlock.graph.errors import suggest
from oarlock.graph.program import Program, Variable
from oarlock.nn import Layer
from oarlock.scripts.stubs import Stub


class Known(NamedTuple):
    """One of Oarlock's objects, under the path by which the script reached it."""

    path: str
    value: Any


class Instance(NamedTuple):
    """Some object of one of Oarlock's classes."""

    kind: type


class LackingError(Exception):
    pass


# These methods are recognized by name alone. `step` is not, since other libraries have one too.
_TELLING_METHODS = {method.partition(".")[2]: method for method in METHODS if not method.endswith(".step")}


def in_paddles_words(error: Exception) -> str:
    return re.sub(r"module 'oarlock\b", "module 'paddle", str(error))


def member(owner: Known, name: str) -> Known | None:
    """The attribute, or None if that cannot be known because the owner is neither a module nor a class."""
    if not inspect.ismodule(owner.value) and not inspect.isclass(owner.value):
        return None
    try:
        return Known(f"{owner.path}.{name}", getattr(owner.value, name))
    except AttributeError as error:
        raise LackingError(in_paddles_words(error)) from None


def method(owner: Instance, name: str) -> Known | None:
    kind = owner.kind
    for base in kind.__mro__:
        if message := refusal(f"{'Tensor' if base is Variable else base.__name__}.{name}"):
            raise LackingError(message)
    if kind is Variable:
        variable = Variable(Program().global_block(), "x", None)  # type: ignore[arg-type]
        try:
            return None if hasattr(Variable, name) else Known(f"Tensor.{name}", getattr(variable, name))
        except AttributeError as error:
            raise LackingError(str(error)) from None
    if hasattr(kind, name):
        return Known(f"{kind.__name__}.{name}", getattr(kind, name))
    if issubclass(kind, Layer) or hasattr(kind, "__getattr__") or name in _names_in_methods(kind):
        return None
    raise LackingError(f"Oarlock's {kind.__name__} has no method {name!r}{suggest(name, dir(kind))}")


def _names_in_methods(kind: type) -> set[str]:
    """The names that the class's methods use, which include the attributes that only instances have."""
    functions = inspect.getmembers(kind, inspect.isfunction)
    return {name for _, function in functions for name in function.__code__.co_names}


def refused_method(name: str, has_arguments: bool) -> str | None:
    """The message for a call on an object of unknown class. An optimizer's `backward(loss)` is static."""
    if name not in _TELLING_METHODS or (name == "backward" and has_arguments):
        return None
    return refusal(_TELLING_METHODS[name])


def _signature(function: Known) -> inspect.Signature | None:
    try:
        return None if isinstance(function.value, Stub) else inspect.signature(function.value)
    except (TypeError, ValueError):
        return None


def unknown_keywords(function: Known, keywords: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each keyword that the function does not take, with its message."""
    signature = _signature(function)
    if signature is None or any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        return
    for keyword in keywords:
        if keyword not in signature.parameters:
            nearest = suggest(keyword, signature.parameters)
            yield keyword, f"Oarlock's {function.path} takes no argument {keyword!r}{nearest}"


def result_of(function: Known) -> Instance | None:
    signature = _signature(function)
    kind = function.value if isinstance(function.value, type) else signature and signature.return_annotation
    if isinstance(kind, type) and kind.__module__.startswith("oarlock.") and not inspect.isabstract(kind):
        return Instance(kind)
    return None


def everything_in(module: Known) -> Iterator[tuple[str, Known]]:
    ours = getattr(module.value, "__all__", [])
    theirs = paddle_names().get(module.path.replace("paddle", "oarlock", 1))
    old = " ".join(INSTEAD.get(module.value.__name__.removeprefix("oarlock.fluid."), ())).split()
    for name in {*ours, *old, *(theirs.listed if theirs else ())}:
        path = f"{module.path}.{name}"
        try:
            yield name, Known(path, getattr(module.value, name))
        except AttributeError as error:
            yield name, Known(path, Stub(path, str(error)))
