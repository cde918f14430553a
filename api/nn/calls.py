"""Finds the attribute path of a layer that is called, and marks the ops of that call with it."""

import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from oarlock.graph import builder
from oarlock.graph.layer_paths import LayerPath, Nesting
from oarlock.graph.program import Program


class Callee(Protocol):
    """What is needed here of a `Layer`."""

    def full_name(self) -> str: ...

    @property
    def _sub_layers(self) -> Mapping[str, Any]: ...


class _Owners(dict[int, tuple[weakref.ref[Callee], str]]):
    """The layers that have one layer as an attribute, by their ids, each with that attribute's name."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Nothing owns a copy of a layer until it is assigned.
        return _Owners, ()


class _Call(NamedTuple):
    layer: Callee
    nesting: Nesting
    # Whether it is called by a layer but is no attribute of any, like a slice of a `Sequential`.
    is_loose: bool


# The calls that have not returned, from the outermost.
_calls: ContextVar[tuple[_Call, ...]] = ContextVar("layer calls", default=())


def note_owner(layer: Callee, owner: Callee, name: str) -> None:
    """Records that `layer` is that attribute of `owner`. Of two names in one owner, the first counts."""
    if _name_in(owner, layer) is None:
        vars(layer).setdefault("_owned_by", _Owners())[id(owner)] = weakref.ref(owner), name


def _name_in(owner: Callee, layer: Callee) -> str | None:
    """Deleting or replacing an attribute leaves its record behind, so each is checked when it is read."""
    _, name = vars(layer).get("_owned_by", {}).get(id(owner), (None, None))
    return name if name is not None and vars(owner).get(name) is layer else None


def _owners_of(layer: Callee) -> list[tuple[Callee, str]]:
    records = [(reference(), name) for reference, name in list(vars(layer).get("_owned_by", {}).values())]
    return [(owner, name) for owner, name in records if owner is not None and vars(owner).get(name) is layer]


def _paths_to(layer: Callee) -> dict[int, tuple[Callee, LayerPath]]:
    """The layer and all that own it at any depth, nearest first, each with the attributes that lead to it."""
    found: list[tuple[Callee, LayerPath]] = [(layer, ())]
    by_id = {id(layer): found[0]}
    for inner, path in found:
        for owner, name in _owners_of(inner):
            if id(owner) not in by_id:
                found.append(by_id.setdefault(id(owner), (owner, (name, *path))))
    return by_id


def _nesting_of(layer: Callee, calls: tuple[_Call, ...]) -> Nesting:
    here = builder.current_nesting()
    if calls and not calls[-1].is_loose and (name := _name_in(calls[-1].layer, layer)) is not None:
        return here.in_layer(name)
    paths = _paths_to(layer)
    # A shared layer has several paths. The one through the innermost caller says most about this use.
    for call in sorted(reversed(calls), key=lambda each: each.is_loose):
        if id(call.layer) in paths:
            outer = here if call is calls[-1] else call.nesting._replace(name_scope=here.name_scope)
            return outer.in_layer(*paths[id(call.layer)][1])
    # If a layer refers back to its owner, there may be none without an owner.
    root, path = next((each for each in paths.values() if not _owners_of(each[0])), (layer, ()))
    is_model = not calls and not here.layer and bool(path or root._sub_layers)
    if is_model and _is_only_model(builder.default_main_program(), root.full_name()):
        return here._replace(model_position=len(here.path)).in_layer(*path)
    return here.in_layer(root.full_name(), *path)


def _is_only_model(program: Program, name: str) -> bool:
    """Notes that the program calls this model, which is a layer that has sublayers and no owner.

    The paths in a program's only model are those of its `state_dict`. Those of two models could be the same,
    so when a second is called, the paths of the first get its name in front.
    """
    if len(program.models) == 1 and name not in program.models:
        (first,) = program.models
        named = functools.cache(lambda nesting: nesting.with_model_named(first))
        for op in (op for block in program.blocks for op in block.ops):
            op.nesting = named(op.nesting)
        program.changed()
    program.models.add(name)
    return len(program.models) == 1


def inside(name: str) -> AbstractContextManager[None]:
    """Like `calling`, for a function such as `fc`, whose parameters are named after `name`."""
    return builder.building(nesting=builder.current_nesting().in_layer(str(name)))


@contextmanager
def calling(layer: Callee) -> Iterator[None]:
    """Ops made inside the `with` block belong to the layer."""
    calls = _calls.get()
    nesting = _nesting_of(layer, calls)
    is_loose = bool(calls) and _name_in(calls[-1].layer, layer) is None and not _owners_of(layer)
    token = _calls.set((*calls, _Call(layer, nesting, is_loose)))
    try:
        with builder.building(nesting=nesting):
            yield
    finally:
        _calls.reset(token)
