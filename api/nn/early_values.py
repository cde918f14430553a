"""Computing a variable outside a run of its own program: in the startup program, or while building."""

from collections.abc import Iterable

from oarlock.arguments import Array
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import Scope
from oarlock.graph import builder
from oarlock.graph.ops.random import RANDOM_STATE, next_key
from oarlock.graph.places import HOST
from oarlock.graph.program import Operator, Program, Variable


def ops_behind(variable: Variable, reason: str) -> list[Operator]:
    """In running order, the ops that compute `variable` from constants and state.

    If it needs more than those, the error begins with `reason`.
    """
    needed, ops = set() if variable.persistable else {variable.name}, []
    for op in reversed(variable.block.ops):
        if not needed:
            break
        if needed.intersection(op.output_arg_names):
            ops.append(op)
            needed.difference_update(op.output_arg_names)
            needed.update(each.name for each in op.input_variables if not each.persistable)
    if needed or any(op.blocks for op in ops):
        cause = repr(min(needed)) if needed else "control flow"
        raise ValueError(f"{reason}, so {variable!r} cannot depend on {cause}")
    return ops[::-1]


def recompute(variable: Variable, ops: Iterable[Operator]) -> Variable:
    """Appends `ops` again, to the program that is being built."""
    clones: dict[str, Variable] = {}
    for op in ops:
        if RANDOM_STATE in op.input_arg_names:
            clones[op.outputs[0].name] = next_key()
            continue
        inputs = {slot: [clones.get(each.name, each) for each in op.inputs[slot]] for slot in op.inputs}
        attributes = builder.given_attributes(op.definition, inputs, op.attributes)
        outputs = builder.append_op(op.type, op.definition.arguments(inputs), attributes).outputs
        clones.update(zip(op.output_arg_names, outputs, strict=True))
    return variable if variable.persistable else clones[variable.name]


def evaluate(variable: Variable, ops: Iterable[Operator], scope: Scope) -> Array:
    """Runs `ops` at once, on the state in `scope`."""
    program = Program()
    with builder.program_guard(program, Program()):
        result = builder.apply("assign", recompute(variable, ops))
    array: Array = Executor(HOST, "reference").run(program, fetch_list=[result], scope=scope)[0]
    return array


def constant_value(variable: Variable) -> Array | None:
    """The value, if it is certain to be the same in every run."""
    # Inside a loop, a later op may write a variable that looks constant so far.
    if variable.persistable or builder.current_block().parent is not None:
        return None
    try:
        ops = ops_behind(variable, "it is read while building")
    except ValueError:
        return None
    # Random ops count as reading state.
    reads_state = any(each.persistable for op in ops for each in op.input_variables)
    if reads_state or any(op.definition.has_side_effects for op in ops):
        return None
    return evaluate(variable, ops, Scope())
