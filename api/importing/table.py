"""Importers: small functions that build our ops for one op of another format.

An importer's positional parameters are the node's inputs, as variables, and its keyword-only parameters are
the attributes that it honours. Their annotations say which values it takes, so a whole model can be checked,
and all that is unsupported listed at once, before any op is built.
"""

import inspect
import types
import typing
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from oarlock.graph.support.caches import remember
from oarlock.graph.support.locks import cached_property

_MOST_FORMS = 64
Function = TypeVar("Function", bound=Callable[..., Any])


class Importer:
    """`supplied` are the keyword parameters that come from the reader, and not from the node's attributes."""

    def __init__(self, function: Callable[..., Any], supplied: tuple[str, ...]) -> None:
        self.function, self._supplied = function, supplied
        # The forms of call that have passed `_check`, which takes as long as building a small op.
        self._checked: dict[Hashable, None] = {}

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return self._signature.parameters

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        listed = self.parameters.items()
        return {
            name: each
            for name, each in listed
            if each.kind is each.KEYWORD_ONLY and name not in self._supplied
        }

    @cached_property
    def _tests(self) -> dict[str, Callable[[Any], bool]]:
        return {name: _test_for(each.annotation) for name, each in self.attributes.items()}

    def unsupported(self, attributes: Mapping[str, Any]) -> Iterator[str]:
        """Each attribute, or value of one, that it does not honour."""
        for name, value in attributes.items():
            if name not in self.attributes:
                yield f"attribute {name}"
            elif not self._tests[name](value):
                yield f"attribute {name} = {value!r:.60}"

    def __call__(self, *inputs: Any, attributes: Mapping[str, Any], **supplied: Any) -> list[Any]:
        """The node's outputs. An input that the file leaves out is None."""
        given = {
            name: supplied[name] for name in supplied if name in self._supplied and name in self.parameters
        }
        form = (tuple([each is None for each in (*inputs, *given.values())]), *attributes, *given)
        if form not in self._checked:
            self._check(inputs, attributes, given)
            remember(self._checked, form, None, _MOST_FORMS)
        results = self.function(*inputs, **attributes, **given)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _check(self, inputs: Sequence[Any], attributes: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        try:
            bound = self._signature.bind(*inputs, **attributes, **given)
        except TypeError as error:
            raise ValueError(f"it has the wrong inputs or attributes: {error}") from None
        for name, value in bound.arguments.items():
            if value is None and self.parameters[name].default is not None and name not in self.attributes:
                raise ValueError(f"its input {name!r} is missing")


def _test_for(annotation: Any) -> Callable[[Any], bool]:
    """A function that says whether a value fits the annotation."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return lambda value: isinstance(value, int | float | str | None) and value in arguments
    if origin in (types.UnionType, typing.Union):
        tests = [_test_for(each) for each in arguments]
        return lambda value: any(test(value) for test in tests)
    if origin is tuple:
        test = _test_for(arguments[0])
        return lambda value: isinstance(value, tuple) and all(map(test, value))
    if annotation is bool:
        return lambda value: isinstance(value, int) and value in (0, 1)
    kind = object if annotation is Any else (int, float) if annotation is float else origin or annotation
    return lambda value: isinstance(value, kind)


class Table:
    """Importers by op name, each from some version of the format on."""

    def __init__(self, *supplied: str) -> None:
        self._supplied = supplied
        self._importers: dict[str, dict[int, Importer]] = {}

    def __call__(self, *names: str, since: int = 0, supplies: bool = True) -> Callable[[Function], Function]:
        """A decorator that registers an importer.

        Without `supplies`, all its keywords are attributes, whatever their names.
        """

        def register(function: Function) -> Function:
            for name in names:
                versions = self._importers.setdefault(name, {})
                assert since not in versions, f"{name} already has an importer"
                versions[since] = Importer(function, self._supplied if supplies else ())
            return function

        return register

    def find(self, name: str, version: int = 0) -> Importer | None:
        versions = self._importers.get(name, {})
        return versions.get(max(filter(version.__ge__, versions), default=-1))

    def names(self) -> list[str]:
        return sorted(self._importers)
