"""Importers for the ops that mean what one of Oarlock's functions means, made from a line of a table."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, Literal

from oarlock.graph.program import Variable
from oarlock.importing.paddle.operands import number, sizes
from oarlock.importing.paddle.table import imports


def _tensor(given: Any, what: str) -> Variable:
    if not isinstance(given, Variable):
        raise ValueError(f"{what} must be a tensor")
    return given


def _tensors(given: Any, what: str) -> list[Variable]:
    if not isinstance(given, list):
        raise ValueError(f"{what} must be a list of tensors")
    return given


def _size(given: Any, what: str) -> Any:
    if len(listed := sizes(given, what)) != 1:
        raise ValueError(f"{what} must be one number, not {len(listed)}")
    return listed[0]


_KINDS = {"": _tensor, "list": _tensors, "number": number, "size": _size, "sizes": sizes}


def delegate(op: str, function: Callable[..., Any], operands: str = "x", /, **attributes: Any) -> None:
    """Imports `op` as a call of `function`, whose defaults stand for whatever a file leaves out.

    `operands` names the function's parameter for each of the op's inputs. One that is not a plain tensor has
    its kind after a colon, as in "shape:sizes". `attributes` gives the annotation of each that is honoured.
    One that may have only a single value is not passed on, since the function need not know of it.
    """
    inputs = [each.partition(":")[::2] for each in operands.split()]
    passed = {name for name, annotation in attributes.items() if not _is_fixed(annotation)}

    def importer(*given: Any, **settings: Any) -> Any:
        pairs = zip(inputs, given, strict=False)
        return function(
            **{name: _KINDS[kind](each, name) for (name, kind), each in pairs if each is not None},
            **{name: each for name, each in settings.items() if name in passed},
        )

    parameter = inspect.Parameter
    importer.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter(name, parameter.POSITIONAL_ONLY, default=None) for name, _ in inputs]
        + [
            parameter(name, parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in attributes.items()
        ]
    )
    imports(op)(importer)


def _is_fixed(annotation: Any) -> bool:
    return typing.get_origin(annotation) is Literal and len(typing.get_args(annotation)) == 1
