"""Plans kept on disk with their lowered segments, so that a new process need only bind them."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from oarlock.executor.planner.pipeline import plan_block
from oarlock.executor.planner.plan import Plan
from oarlock.graph.definition import find_definition, is_built_in
from oarlock.graph.dtypes import FLOAT32, DType
from oarlock.graph.files import pickling
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import HOST, Place
from oarlock.graph.program import Block, Operator, Variable
from oarlock.graph.support.collector import collector_paused
from oarlock.kernels import disk_cache
from oarlock.kernels.backend import backend_of
from oarlock.kernels.registry import EXTENDED


@collector_paused()
def cached_plan(
    block: Block,
    place: Place,
    feeds: Mapping[str, TensorMeta],
    fetches: Sequence[Variable],
    fetch_place: Place | None,
    compiled: bool,
    precision: DType = FLOAT32,
) -> Plan:
    """What `plan_block` returns, or has returned to an earlier process."""
    make = functools.partial(
        plan_block, block, place, feeds, fetches, fetch_place, compiled, precision=precision
    )
    derived, blocks = block.program.derived, list(_with_owned(block))
    operators = [operator for each in blocks for operator in each.ops]
    if not (compiled and len(operators) >= disk_cache.FEWEST_OPS and _is_cacheable(operators)):
        return make()
    request = (place, feeds, [each.name for each in fetches], fetch_place, precision.name)
    # Processors differ in the narrow dtypes that they multiply, and may share a cache folder.
    backends = [backend_of(each).plan_key() for each in (place, HOST)]
    key = pickling.fingerprint((request, backends, _key_of(block, feeds)))
    if key is None or (entry := disk_cache.entry_for(disk_cache.PLANS, key)) is None:
        return make()
    attributes = (each for operator in operators for each in operator.attributes.values())
    # What the plan shares with the program is left out of the entry, and found again by its position here.
    shared: list[object] = [each for each in attributes if type(each) is np.ndarray]
    if blocks[1:]:
        variables = (variable for each in blocks[1:] for variable in each.vars.values())
        shared += [block.program, *blocks, *operators, *variables]
    if (content := disk_cache.read(entry)) is not None:
        stored: Plan = pickling.from_bytes(content, shared)
        # A loaded weight's name was stored as a plain string, which does not say whose weight it is.
        flow = stored.flow
        flow.state, flow.writes = (
            {block.vars[name].name: value for name, value in each.items()}
            for each in (flow.state, flow.writes)
        )
        return stored
    plan = make()
    # If another thread has changed the program, the plan may not be that of the key.
    if (segments := plan.segments) and block.program.derived is derived:
        # The plan is stored once its last segment is lowered, by when all earlier ones have been too.
        segments[-1].when_lowered = functools.partial(_store, entry, plan, shared)
    return plan


def _with_owned(block: Block) -> Iterator[Block]:
    yield block
    for operator in block.ops:
        for owned in operator.blocks.values():
            yield from _with_owned(owned)


def _is_cacheable(operators: Sequence[Operator]) -> bool:
    """A plan is not cached if it has a user's code, or side effects.

    The code could change unnoticed, and call sites are objects of one particular program.
    A user's kernel for one of our ops matters even if the program lacks that op, since planning adds some.
    """
    return not any(is_built_in(find_definition(name)) for name in list(EXTENDED)) and all(
        is_built_in(each) and not each.has_side_effects
        for each in {operator.definition for operator in operators}
    )


def _key_of(block: Block, fed: Collection[str]) -> object:
    """Everything of the block that `trace` reads. It infers the temporaries' shapes, so they are left out."""
    variables = [
        (name, each.meta, each.persistable, each.is_data)
        for name, each in block.vars.items()
        if each.persistable or each.is_data or name in fed
    ]
    operators = [
        (
            each.type,
            {slot: [variable.name for variable in given] for slot, given in each.inputs.items()},
            each.output_arg_names,
            {**each.attributes, **{name: _key_of_owned(owned) for name, owned in each.blocks.items()}},
            (*each.source, each.role, each.device, *each.nesting, *(each.wanted_precision or ())),
        )
        for each in block.ops
    ]
    return variables, operators


def _key_of_owned(block: Block) -> object:
    """The shape rules and the passes on blocks also read the shapes that it was built with."""
    interface = [[each.name for each in side] for side in (block.arguments, block.results)]
    metas = [list(operator.output_metas) for operator in block.ops]
    return _key_of(block, block.vars), interface, block.positions, metas


def _store(entry: Path, plan: Plan, shared: list[object]) -> None:
    if (content := pickling.to_bytes(plan, shared)) is not None:
        disk_cache.write(disk_cache.PLANS, entry, content)
