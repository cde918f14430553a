"""From a program to a plan. `plan_block` is the whole pipeline, in running order."""

from collections.abc import Collection, Mapping, Sequence

from oarlock.executor.dataflow import Node
from oarlock.executor.planner.passes.blocks import drop_unread_results, loop_places, owned_blocks
from oarlock.executor.planner.passes.decompose import decompose
from oarlock.executor.planner.passes.fold import fold
from oarlock.executor.planner.passes.placement import place_nodes, place_state, select_kernels
from oarlock.executor.planner.passes.precompute import precompute
from oarlock.executor.planner.passes.rewrite.driver import rewrite
from oarlock.executor.planner.passes.schedule import schedule
from oarlock.executor.planner.passes.trace import trace
from oarlock.executor.planner.passes.transforms import insert_transforms
from oarlock.executor.planner.plan import Plan
from oarlock.graph.blocks import BlockOp
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import Place
from oarlock.graph.program import Block
from oarlock.graph.support.collector import collector_paused
from oarlock.graph.variable import Variable

MODES = ("compiled", "reference")


@collector_paused()
def plan_block(
    block: Block,
    place: Place,
    feeds: Mapping[str, TensorMeta],
    fetches: Sequence[Variable],
    fetch_place: Place | None,
    compiled: bool,
    host_fetches: Collection[int] = (),
) -> Plan:
    """Needs no device. `feeds` say where each one lives; with no `fetch_place`, fetches are not moved.

    The result must follow from what `plan_cache` makes its key of.
    """
    flow = trace(block, place, feeds, fetches)
    flow.host_fetches = host_fetches
    decompose(flow, feeds)
    fold(flow)
    if compiled:  # Reference mode stays literal, so that it can judge these two.
        precompute(flow)
        rewrite(flow)
    drop_unread_results(flow)
    place_nodes(flow)
    select_kernels(flow)
    place_state(flow)
    insert_transforms(flow, fetch_place, is_owned=block.parent is not None)
    for node in flow.nodes:
        _plan_owned_blocks(node, place, compiled)
    # Each segment then fuses its own nodes (`segments.segment`), since that depends on what is 1 at bind.
    return Plan(flow, schedule(flow, compiled), compiled)


def _plan_owned_blocks(node: Node, place: Place, compiled: bool) -> None:
    if not isinstance(node.definition, BlockOp):
        return
    on_host: list[int] = []
    if (places := loop_places(node)) is not None:
        # A body on another place than the loop's would copy what it carries at every turn.
        place, on_host = node.place, [number for number, each in enumerate(places[1]) if each.is_host]
    for name, block in owned_blocks(node).items():
        metas = node.definition.argument_metas(block, node.input_metas())
        arguments = {argument.name: meta for argument, meta in zip(block.arguments, metas, strict=True)}
        node.blocks[name] = plan_block(block, place, arguments, block.results, node.place, compiled, on_host)


def is_compiled(mode: str) -> bool:
    if mode not in MODES:
        raise ValueError(f"mode must be 'compiled' or 'reference', but it is {mode!r}")
    return mode == "compiled"
