"""The part of a program that an inference model keeps."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from oarlock.graph import builder
from oarlock.graph.errors import origin_of
from oarlock.graph.program import Operator, Program, Variable


class Pruned(NamedTuple):
    """Ops and variables of a clone for testing. `state` is what the ops read from the scope."""

    feeds: list[Variable]
    state: list[Variable]
    ops: list[Operator]
    fetches: list[Variable]
    # Computed variables that are fed. As in a run, what ops write to them is dropped.
    replaced: set[str]


def prune(program: Program, feeds: Sequence[Variable], fetches: Sequence[Variable]) -> Pruned:
    """Keeps what computes the fetches from the feeds, and what updates the state that those ops read."""
    block = _clone_for_test(program, fetches).global_block()
    # A variable that only dropped ops mention is not in the clone.
    feeds = [block.vars.get(each.name, each) for each in feeds]
    if dropped := [each.name for each in fetches if each.name not in block.vars]:
        raise ValueError(f"cannot save {dropped[0]!r} as a result, since an optimizer computes it")
    fed = {each.name for each in feeds}
    replaced = {each.name for each in feeds if not (each.is_data or each.persistable)}
    state = {name for name, each in block.vars.items() if each.persistable} - fed
    updatable = state & _computable(block.ops, fed | state, replaced)
    wanted = {each.name for each in fetches}
    while True:
        ops, read = _needed(block.ops, wanted, replaced)
        # Without these writes a random op, for one, would draw the same numbers in every run.
        if read & updatable <= wanted:
            break
        wanted |= read & updatable
    if missing := sorted(read - fed - state):
        reader = next((op for op in ops if missing[0] in op.input_arg_names), None)
        user = f"op {reader.type} reads it (added at {origin_of(reader)})" if reader else "it is fetched"
        others = f", and so {'is' if len(missing) == 2 else 'are'} {', '.join(map(repr, missing[1:]))}"
        raise ValueError(
            f"fetch_vars need {missing[0]!r}: {user}. It is missing from feed_vars"
            f"{others if missing[1:] else ''}; add what is missing, or fetch something that does not need it"
        )
    return Pruned(
        list(feeds),
        [each for name, each in block.vars.items() if name in read and name in state],
        ops,
        [block.vars[each.name] for each in fetches],
        replaced,
    )


def _clone_for_test(program: Program, fetches: Sequence[Variable]) -> Program:
    if gradients := [each for each in fetches if each.op is not None and each.op.role == "backward"]:
        # A clone for testing keeps only the gradients that a forward op reads.
        program = program.clone()
        with builder.program_guard(program):
            for gradient in gradients:
                builder.apply("assign", gradient)
    return program.clone(for_test=True)


def _computable(ops: Sequence[Operator], given: Collection[str], replaced: set[str]) -> set[str]:
    """The variables whose last value follows from those `given`."""
    known = set(given)
    for op in ops:
        if known.issuperset(op.input_arg_names):
            known.update(op.output_arg_names)
        else:
            known -= set(op.output_arg_names) - replaced
    return known


def _needed(ops: Sequence[Operator], wanted: set[str], replaced: set[str]) -> tuple[list[Operator], set[str]]:
    """The ops that give the last values of `wanted`, and the variables that must have values before them."""
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if written := needed.intersection(op.output_arg_names) - replaced:
            kept.append(op)
            needed -= written
            needed.update(op.input_arg_names)
    return kept[::-1], needed
