"""Plans kept on disk with their lowered segments, so that a new process need only bind them."""

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from oarlock.executor.planner.pipeline import plan_block
from oarlock.executor.planner.plan import Plan
from oarlock.graph.blocks import BlockOp
from oarlock.graph.definition import find_definition, is_built_in
from oarlock.graph.files import pickling
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import Place
from oarlock.graph.program import Block, Operator, Variable
from oarlock.graph.support.collector import collector_paused
from oarlock.kernels import disk_cache
from oarlock.kernels.context import HostArray
from oarlock.kernels.registry import EXTENDED


@collector_paused()
def cached_plan(
    block: Block,
    place: Place,
    feeds: Mapping[str, TensorMeta],
    fetches: Sequence[Variable],
    fetch_place: Place | None,
    compiled: bool,
) -> Plan:
    """What `plan_block` returns, or has returned to an earlier process."""
    make = functools.partial(plan_block, block, place, feeds, fetches, fetch_place, compiled)
    operators, derived = block.ops, block.program.derived
    if not (compiled and len(operators) >= disk_cache.FEWEST_OPS and _is_cacheable(operators)):
        return make()
    request = (place, feeds, [each.name for each in fetches], fetch_place)
    key = pickling.fingerprint((request, _key_of(block, feeds)))
    if key is None or (entry := disk_cache.entry_for(disk_cache.PLANS, key)) is None:
        return make()
    attributes = (each for operator in operators for each in operator.attributes.values())
    literals = [each for each in attributes if type(each) is np.ndarray]
    if (content := disk_cache.read(entry)) is not None:
        stored: Plan = pickling.from_bytes(content, literals)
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
        segments[-1].when_lowered = functools.partial(_store, entry, plan, literals)
    return plan


def _is_cacheable(operators: Sequence[Operator]) -> bool:
    """A plan is not cached if it has a user's code, or owned blocks or side effects.

    The code could change unnoticed, and blocks and call sites are objects of one particular program.
    A user's kernel for one of our ops matters even if the program lacks that op, since planning adds some.
    """
    return not any(is_built_in(find_definition(name)) for name in list(EXTENDED)) and all(
        is_built_in(each) and not each.has_side_effects and not isinstance(each, BlockOp)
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
            dict(each.attributes),
            (*each.source, each.role, each.device, each.name_scope),
        )
        for each in block.ops
    ]
    return variables, operators


def _store(entry: Path, plan: Plan, literals: list[HostArray]) -> None:
    if (content := pickling.to_bytes(plan, literals)) is not None:
        disk_cache.write(disk_cache.PLANS, entry, content)
