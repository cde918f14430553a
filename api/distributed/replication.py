"""The ops that keep all ranks' state the same between steps, so that any rank's checkpoint is the job's."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from oarlock.distributed.environment import get_rank
from oarlock.graph import builder
from oarlock.graph.builder import append_op
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.layer_paths import TOP_LEVEL
from oarlock.graph.ops.collectives import Label
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Block, Parameter, Program, Variable
from oarlock.tensor.creation import assign

Devices = Mapping[str, str | None]

NAME_SCOPE = "data_parallel"
NESTING = TOP_LEVEL.in_name_scope(NAME_SCOPE)
# How far apart the ranks' random counters are during a step. The counter is below 2**62.
_RANK_STRIDE = 2**44
_comparisons = itertools.count()


def _on_each_device(variables: Iterable[Variable], devices: Devices) -> Iterator[list[Variable]]:
    """So that a table that lives on the host is not sent through the device."""
    groups: dict[str | None, list[Variable]] = {}
    for each in variables:
        groups.setdefault(devices[each.name], []).append(each)
    for device, members in groups.items():
        with builder.building(device=device):
            yield members


def _label(variables: Iterable[Variable]) -> Label:
    return tuple(each.name for each in variables)


def broadcast_first_values(startup: Program, main: Block, devices: Devices) -> None:
    """Makes the startup program give every rank the parameters, buffers and random state of rank 0."""
    variables = [
        each
        for each in startup.global_block().vars.values()
        if isinstance(each, Parameter) or each.is_buffer
        if each.op is not None and each.op.name_scope != NAME_SCOPE
    ]
    if main.has_var(RANDOM_STATE):
        variables.append(main.var(RANDOM_STATE))
    with builder.program_guard(startup), builder.building(nesting=NESTING):
        for members in _on_each_device(variables, devices):
            received = append_op("broadcast", [members], {"source": 0, "label": _label(members)}).outputs
            # A compiled kernel's output is aligned to a cache line, which speeds up every later step.
            for value, variable in zip(received, members, strict=True):
                assign(value, variable)


def _first_ranks(counter: Variable) -> Variable:
    return append_op("broadcast", [[counter]], {"source": 0, "label": (RANDOM_STATE,)}).outputs[0]


def share_random_state(block: Block) -> None:
    if (counter := block.find(RANDOM_STATE)) is not None:
        assign(_first_ranks(counter), counter)


def separate_draws(block: Block, communicates: bool = True) -> None:
    """Makes the ranks draw different numbers in the ops so far, all from rank 0's counter.

    Unless it `communicates`, each starts from its own counter, which `share_random_state` makes the same.
    """
    ops = block.ops
    writes = [position for position, op in enumerate(ops) if RANDOM_STATE in op.output_arg_names]
    # An earlier optimizer has seen to the draws before it.
    start = max((each + 1 for each in writes if ops[each].name_scope == NAME_SCOPE), default=0)
    if not writes or writes[-1] < start:
        return
    counter, offset = block.var(RANDOM_STATE), get_rank() * _RANK_STRIDE
    assign((_first_ranks(counter) if communicates else counter) + offset, counter)
    block.set_ops([*ops[:start], *block.ops[len(ops) :], *ops[start:]])
    # In branches and loops, each rank makes a number of draws of its own.
    may_differ = communicates and any(ops[each].blocks for each in writes)
    assign(_first_ranks(counter) if may_differ else counter - offset, counter)


def running_statistics(block: Block) -> list[Variable]:
    """The parameters that a step moves with no optimizer, such as batch norm's, and has yet to average."""
    return [
        each
        for each in block.all_parameters()
        if not each.trainable and each.dtype in FLOATS and each.op and each.op.name_scope != NAME_SCOPE
    ]


def weights_read(block: Block) -> list[Variable]:
    """The parameters that the ops so far read and do not write, frozen ones too."""
    read = {name for op in block.ops for name in op.input_arg_names}
    return [each for each in block.all_parameters() if each.op is None and each.name in read]


def compare_weights(weights: Iterable[Variable], devices: Devices, rate: Variable | None = None) -> None:
    for members in _on_each_device(weights, devices):
        append_op("compare_weights", [members, rate], {"label": _label(members), "key": next(_comparisons)})
        rate = None


def compare_optimizer(
    block: Block, state: Iterable[Variable], devices: Devices, rate: Variable | None
) -> None:
    """Adds the optimizer's state to the comparison of the weights, which then needs no extra collective."""
    groups: dict[str | None, list[Variable]] = {}
    for each in state:
        groups.setdefault(devices[each.name], []).append(each)
    ops = block.ops
    for position, op in reversed([*enumerate(ops)]):
        if op.type != "compare_weights":
            continue
        tensors, its_rate = [*op.inputs["X"], *groups.pop(op.device, ())], op.inputs.get("LearningRate")
        inputs, rate = ([tensors, its_rate[0]], rate) if its_rate else ([tensors, rate], None)
        with builder.building(block=block, role=op.role), builder.marked_as(op):
            ops[position] = append_op(op.type, inputs, {**op.attributes, "label": _label(tensors)})
    block.set_ops(ops)


def compare_variable_rate(rate: Variable) -> None:
    """The program may compute such a rate as late as just before the updates, so it has an op of its own."""
    with builder.building(role="optimize", nesting=NESTING, device="cpu"):
        append_op("compare_weights", [[], rate], {"label": (), "key": next(_comparisons)})
