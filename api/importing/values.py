"""Constant evaluation during an import, for the axes and modes that other formats pass as tensors."""

import math
from collections.abc import Iterable

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import Scope
from oarlock.graph import builder
from oarlock.graph.places import HOST
from oarlock.graph.program import Operator, Program, Variable
from oarlock.graph.sizes import is_static
from oarlock.importing.model import current_model
from oarlock.importing.problems import NeedsValueError

# Larger results are left to the run, so that a small file cannot ask for much memory.
_MOST_ELEMENTS, _MOST_ELEMENTS_IN_ALL = 1 << 20, 1 << 24
_REARRANGING = ("reshape", "slice", "transpose")


def known(variable: Variable) -> Array | None:
    """The elements, if they follow from constants and known sizes, and not from weights or feeds."""
    model = current_model()
    if variable not in model.evaluated:
        leaves, operators, unknown = _dependencies(variable, with_weights=False)
        model.evaluated[variable] = None if unknown else _evaluate(variable, leaves, operators)
        if not unknown:
            _rely_on(leaves, operators)
        elif variable.meta.has_known_elements:  # The caller may go on to use those.
            _rely_on([variable], [])
    return model.evaluated[variable]


def known_number(variable: Variable) -> int | float | None:
    """The one element of a setting such as an exponent, if it is `known`."""
    if variable.meta.size != 1 or (array := known(variable)) is None:
        return None
    return int(array.item()) if array.dtype.kind in "iub" else float(array.item())


def required(variable: Variable, what: str) -> Array:
    """The elements, which the importer cannot do without. `what` names them, as in "axes".

    A weight that they are computed from becomes a constant of the model.
    """
    if (array := known(variable)) is not None:
        return array
    leaves, operators, unknown = _dependencies(variable, with_weights=True)
    if unknown:
        raise NeedsValueError(what, _feeds_behind(unknown))
    _rely_on(leaves, operators)
    return _evaluate(variable, leaves, operators)


def _rely_on(leaves: Iterable[Variable], operators: Iterable[Operator]) -> None:
    """Records that these values go into the program, so that none of them is fed or set later."""
    built_in, pending = current_model().built_in, list(leaves)
    built_in.update(each for operator in operators for each in operator.outputs)
    while pending:
        if (leaf := pending.pop()) not in built_in:
            built_in.add(leaf)
            # A leaf's elements may be known from the size arithmetic that has made it.
            pending += (
                [each for each in leaf.op.input_variables if each.meta.has_known_elements] if leaf.op else []
            )


def integers(variable: Variable, what: str) -> tuple[int, ...]:
    array = required(variable, what)
    if array.dtype.kind not in "iub":
        raise TypeError(f"{what} must be integers, not {array.dtype}")
    return tuple(map(int, array.flat))


def rearranged_from(variable: Variable) -> tuple[Variable, list[int]] | None:
    """If `variable` only rearranges a tensor of sizes: that tensor, and each element's index in it."""
    source, operators = variable, list[Operator]()
    while source.meta.contents is None:
        operator = source.op
        if operator is None or operator.type not in _REARRANGING or len(operator.input_variables) != 1:
            return None
        operators.append(operator)
        (source,) = operator.input_variables
        if not _is_small(source):
            return None
    positions = np.arange(len(source.meta.contents), dtype=source.dtype).reshape(source.shape)
    return source, _evaluate(variable, {source: positions}, operators[::-1]).reshape(-1).tolist()


def _at_hand(variable: Variable) -> Array | None:
    meta, operator = variable.meta, variable.op
    if meta.contents is not None and is_static(meta.contents):
        return np.array(meta.contents, meta.dtype).reshape(variable.shape)
    if (
        operator is not None
        and operator.type == "fill_constant"
        and not operator.inputs
        and _is_small(variable)
    ):
        return np.full(variable.shape, operator.attr("value"), meta.dtype)
    if operator is not None and not operator.inputs:
        return operator.definition.constant(**operator.attributes)  # type: ignore[no-any-return]
    return current_model().evaluated.get(variable)


def _is_small(variable: Variable) -> bool:
    return is_static(variable.meta.shape) and math.prod(variable.shape) <= _MOST_ELEMENTS


def _dependencies(
    variable: Variable, with_weights: bool
) -> tuple[dict[Variable, Array], list[Operator], list[Variable]]:
    """The constants that `variable` depends on, the ops between in running order, and the unknown inputs."""
    model = current_model()
    leaves: dict[Variable, Array] = {}
    order: dict[Operator, None] = {}
    seen: set[Variable] = set()
    unknown: list[Variable] = []
    pending: list[Variable | Operator] = [variable]
    elements = 0
    # `known` can stop at the first unknown. `required` needs all of them, to name the feeds.
    while pending and (with_weights or not unknown):
        item = pending.pop()
        if isinstance(item, Operator):
            order[item] = None
            continue
        if item in seen:
            continue
        seen.add(item)
        elements += math.prod(item.shape) if _is_small(item) else 0
        if elements > _MOST_ELEMENTS_IN_ALL or (item in model.replaceable and not with_weights):
            unknown.append(item)
            continue
        array = model.weights.get(item) if with_weights and item.persistable else _at_hand(item)
        if array is not None:
            leaves[item] = array
        elif (
            (operator := item.op) is None
            or operator.blocks
            or item.persistable
            or not all(map(_is_small, operator.outputs))
        ):
            unknown.append(item)
        else:
            pending.append(operator)
            for slot, given in operator.inputs.items():
                for each in given:
                    if operator.definition.slot(slot).use != "metadata":
                        pending.append(each)
                    elif not _is_small(each):
                        unknown.append(each)
    return leaves, list(order), unknown


def _feeds_behind(variables: list[Variable]) -> set[str]:
    seen, pending = set(variables), list(variables)
    while pending:
        operator = pending.pop().op
        for each in operator.input_variables if operator else ():
            if each not in seen:
                seen.add(each)
                pending.append(each)
    return {each.name for each in seen if each.is_data}


def _evaluate(variable: Variable, leaves: dict[Variable, Array], operators: list[Operator]) -> Array:
    """Runs copies of the ops as a program of their own."""
    if variable in leaves:
        return leaves[variable]
    with builder.program_guard(program := Program()):
        clones = {each: builder.literal(array) for each, array in leaves.items()}
        for operator in operators:
            definition = operator.definition
            # An input that has no clone is read only for its shape.
            inputs = {
                slot: [
                    clones[each] if each in clones else builder.full(each.shape, 0, each.dtype)
                    for each in given
                ]
                for slot, given in operator.inputs.items()
            }
            attributes = builder.given_attributes(definition, inputs, operator.attributes)
            copy = builder.append_op(operator.type, definition.arguments(inputs), attributes)
            clones.update(zip(operator.outputs, copy.outputs, strict=True))
    array: Array = Executor(HOST, "reference").run(program, {}, [clones[variable]], scope=Scope())[0]
    return array
