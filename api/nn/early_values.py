"""Computing a variable outside a run of its own program: in the startup program, or while building."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import Scope
from oarlock.executor.runtime.startup import is_kept
from oarlock.graph import builder
from oarlock.graph.ops.random import RANDOM_STATE, next_key
from oarlock.graph.places import HOST
from oarlock.graph.program import Block, Operator, Program, Variable

# For each block, by the name of state: how many ops the block had when that state was last given a value.
_set_at: WeakKeyDictionary[Block, dict[str, int]] = WeakKeyDictionary()
# For each program that ops are recomputed in: the name of the key that stands for a random op's own.
_keys: WeakKeyDictionary[Program, WeakKeyDictionary[Operator, str]] = WeakKeyDictionary()


def awaits(variable: Variable, startup: Program, scope: Scope) -> bool:
    """Whether `startup` has yet to give the variable its first value in `scope`."""
    initialization = startup.initializations.get(variable.name)
    if initialization is None or is_kept(startup, variable.name, scope):
        return False
    return scope.held(variable.name) not in initialization.has_run_for


def note_new_value(state: Variable) -> None:
    _set_at.setdefault(state.block, {})[state.name] = len(state.block.ops)


def _digest_of(steps: Iterable[tuple[object, Mapping[str, object]]]) -> bytes:
    """Identifies the computation of a first value. Each step is a label and its settings."""
    digest = hashlib.sha256()
    for label, settings in steps:
        digest.update(repr((label, settings)).encode())
        # The text of an array is rounded, and leaves elements out.
        for each in settings.values():
            if isinstance(each, np.ndarray):
                digest.update(each.tobytes())
    return digest.digest()


def change_to(value: Variable, ops: Sequence[Operator]) -> bytes:
    """The digest of setting state to `value`. Temporaries are numbered, since their names vary by program."""
    numbers = {name: number for number, name in enumerate(name for op in ops for name in op.output_arg_names)}

    def label(each: Variable) -> int | str:
        return each.name if each.persistable else numbers[each.name]

    steps = [((op.type, [*map(label, op.input_variables)]), dict(op.attributes)) for op in ops]
    return _digest_of([*steps, (label(value), {})])


def is_repeat(state: Variable, value: Variable, ops: Sequence[Operator], startup: Program) -> bool:
    """Whether an earlier build of the model has set `state` to the same value, from the same sources."""
    if (initialization := startup.initializations.get(state.name)) is None:
        return False
    for source in (value, *(each for op in ops for each in op.input_variables)):
        record = startup.initializations.get(source.name)
        if record and record is not initialization and not record.is_repeating(source.identity):
            return False
    return initialization.skips(state.identity, change_to(value, ops))


def state_behind(variable: Variable, ops: Sequence[Operator]) -> dict[str, Variable]:
    """The state that `variable` comes from. None of it may have been set since `ops` were appended."""
    found = {variable.name: variable} if variable.persistable else {}
    set_at = _set_at.get(variable.block, {})
    for op in ops:
        for each in op.input_variables:
            if op in variable.block.ops[: set_at.get(each.name, 0)]:
                raise ValueError(
                    f"{variable!r} was computed from {each.name!r} before that was given another value, and "
                    "the earlier one is gone; compute it again, or keep a copy with numpy.array(get_value())"
                )
            if each.persistable and each.name != RANDOM_STATE:
                found[each.name] = each
    return found


def _key_for(op: Operator) -> Variable:
    """One key for each op, so that all that is computed from one random tensor sees the same numbers."""
    block = builder.current_block()
    names = _keys.setdefault(block.program, WeakKeyDictionary())
    if op not in names:
        names[op] = next_key().name
    return block.var(names[op])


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
            clones[op.outputs[0].name] = _key_for(op)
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
