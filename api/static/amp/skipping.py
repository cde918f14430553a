"""Makes a step's writes to state depend on a flag. The choice is data, so the host never waits for it."""

from collections.abc import Sequence
from dataclasses import replace

from oarlock.graph import builder
from oarlock.graph.builder import apply
from oarlock.graph.ops.optimizers import Update
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Block, Operator, Parameter, Variable
from oarlock.tensor.creation import assign


def skip_if(skips: Variable, first: int, holds_statistics: bool = True) -> None:
    """Where `skips` is true, state keeps its value from before the step.

    That covers what the current block's ops write from number `first` on. It covers the running statistics
    if it `holds_statistics`, whichever op writes them, and otherwise never.
    """
    block = builder.current_block()
    ops, statistics = block.ops, running_statistics(block)
    exempt = {RANDOM_STATE, *(() if holds_statistics else statistics)}
    saved: dict[Variable, tuple[Variable, Operator]] = {}
    edited: list[Operator] = []
    for position, op in enumerate(ops):
        written = [each for each in op.outputs if each.persistable and each.name not in exempt]
        with builder.marked_as(op), builder.building(role="optimize", wanted_precision=None):
            if position < first:
                written = [each for each in written if each.name in statistics]
            elif _moves_only_listed_rows(op):
                # Choosing between two whole tables would cost far more than the update does.
                edited.append(emptying := builder.append_op("drop_rows", [*op.inputs["Grad"], skips], {}))
                op.inputs = replace(op, inputs={**op.inputs, "Grad": emptying.outputs}).inputs
                written = [each for each in written if not each.ndim]
            for variable in (each for each in written if each not in saved):
                edited.append(copy := builder.append_op("assign", [variable], {}))
                saved[variable] = copy.outputs[0], copy
        edited.append(op)
    block.set_ops(edited)
    for variable, (old, copy) in saved.items():
        with builder.marked_as(copy), builder.building(role="optimize"):
            assign(apply("where", skips, old, variable), variable)


def running_statistics(block: Block) -> set[str]:
    """The state that a forward pass may move by itself: untrained parameters, and batch norm's inputs."""
    parameters: Sequence[Parameter] = block.program.all_parameters()
    norms = (op for each in block.program.blocks for op in each.ops if op.type == "batch_norm")
    read = {name for op in norms for slot in ("Mean", "Variance") for name in op.input(slot)}
    return read | {each.name for each in parameters if not each.trainable}


def _moves_only_listed_rows(op: Operator) -> bool:
    definition = op.definition
    return (
        isinstance(definition, Update)
        and op.inputs["Grad"][0].is_selected_rows()
        and definition.moves_only_listed_rows(op.attributes)
    )
