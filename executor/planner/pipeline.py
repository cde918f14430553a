"""From a program to a plan. `plan_block` is the whole pipeline, in running order."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.activations import narrow_activations
from oarlock.executor.planner.passes.blocks import drop_unread_results, loop_places, owned_blocks
from oarlock.executor.planner.passes.choices.dtypes import choose_dtypes
from oarlock.executor.planner.passes.choices.layouts import choose_layouts
from oarlock.executor.planner.passes.compiled_blocks import compile_blocks
from oarlock.executor.planner.passes.counting import count_nonzeros
from oarlock.executor.planner.passes.decompose import decompose
from oarlock.executor.planner.passes.fold import fold
from oarlock.executor.planner.passes.loops.driver import simplify_loops
from oarlock.executor.planner.passes.placement import place_nodes, place_state, select_kernels
from oarlock.executor.planner.passes.positions import read_positions_on_device
from oarlock.executor.planner.passes.precision import choose_precisions
from oarlock.executor.planner.passes.precompute import precompute
from oarlock.executor.planner.passes.quantized import keep_quantized
from oarlock.executor.planner.passes.recompute import recompute
from oarlock.executor.planner.passes.rewrite.driver import rewrite
from oarlock.executor.planner.passes.schedule import schedule
from oarlock.executor.planner.passes.speculation import assume_whole_windows
from oarlock.executor.planner.passes.tabulation import tabulate
from oarlock.executor.planner.passes.trace import trace
from oarlock.executor.planner.passes.transforms import insert_transforms
from oarlock.executor.planner.passes.watching import watch
from oarlock.executor.planner.plan import Plan
from oarlock.executor.planner.verifier import PassRunner
from oarlock.graph.blocks import BlockOp
from oarlock.graph.dtypes import FLOAT32, DType
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import Place
from oarlock.graph.program import Block, Variable
from oarlock.graph.support.collector import collector_paused
from oarlock.kernels.backend import backend_of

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
    fixed_feeds: Collection[str] = (),
    speculates: bool = False,
    watched: Collection[str] = (),
    precision: DType = FLOAT32,
) -> Plan:
    """Plans a block without touching a device.

    Each of `feeds` says where that feed lives. Fetches are brought to `fetch_place`, or with None stay where
    they are computed, except that those numbered in `host_fetches` always go to the host. A plan that
    `speculates` is valid only while its guards hold, and only as a block that is compiled into a segment.
    The `watched` variables are fetched too, if they are still computed after the rewrites.

    The result may depend only on what `cache.cached_plan` puts into its key.
    """
    flow = trace(block, place, feeds, fetches)
    flow.host_fetches, flow.fixed_feeds = host_fetches, {flow.feeds[name] for name in fixed_feeds}
    flow.precision = precision
    run = PassRunner(flow)
    run(decompose, feeds)
    run(fold)
    run(keep_quantized)
    run(tabulate)
    if compiled:  # Reference mode runs the ops as they were written, so that it can check these passes.
        run(simplify_loops)
        run(precompute)
        if speculates:
            run(assume_whole_windows)
        if backend_of(place).replays_runs:
            run(read_positions_on_device)
        run(rewrite)
        run(count_nonzeros)
    run(drop_unread_results)
    if watched:
        run(watch, watched)
    run(place_nodes)
    is_mixed = any(node.wanted_precision for node in flow.nodes)
    if precision != FLOAT32 or is_mixed:
        run(choose_precisions)
    run(select_kernels)
    run(place_state)
    run(choose_dtypes)
    run(choose_layouts)
    run(insert_transforms, fetch_place, is_owned=block.parent is not None)
    if is_mixed:
        run(narrow_activations)
    if any(node.nesting.recomputed for node in flow.nodes):
        run(recompute)
    run(plan_owned_blocks, compiled, speculates)
    if compiled:
        again = functools.partial(
            _plans_of_blocks, flow, unwritten=flow.unwritten(), compiled=True, speculates=True
        )
        run(compile_blocks, None if speculates else again)
    # Fusion comes later, when a segment first runs, since it depends on which sizes turn out to be 1.
    return Plan(flow, run(schedule, compiled), compiled)


def plan_owned_blocks(flow: Dataflow, compiled: bool, speculates: bool) -> None:
    """Gives each branch and loop body a plan of its own."""
    unwritten = flow.unwritten()
    for node in flow.nodes:
        if isinstance(node.definition, BlockOp):
            node.blocks = _plans_of_blocks(flow, node, unwritten, compiled, speculates)


def _plans_of_blocks(
    flow: Dataflow, node: Node, unwritten: Collection[Value], compiled: bool, speculates: bool
) -> dict[str, Plan]:
    assert isinstance(node.definition, BlockOp)
    place, on_host, plans = flow.place, [], {}
    if (places := loop_places(node)) is not None:
        # A body on another place than the loop's would copy the carried values in every iteration.
        place, on_host = node.place, [number for number, each in enumerate(places[1]) if each.is_host]
    passed = node.definition.argument_metas(node.input_metas(), node.attributes)
    for name, block in owned_blocks(node).items():
        feeds = {each.name: meta for each, meta in zip(block.arguments, block.taken(passed), strict=True)}
        captured = zip(reversed(block.arguments), reversed(node.captured_by(name)), strict=False)
        fixed = [argument.name for argument, value in captured if value in unwritten]
        plans[name] = plan_block(
            block,
            place,
            feeds,
            block.results,
            node.place,
            compiled,
            on_host,
            fixed,
            speculates,
            precision=flow.precision,
        )
    return plans


def plan_for_host_driver(segment: Segment) -> Plan:
    """A segment's nodes as a block in which the host drives the branches and loops.

    Its arguments are the segment's inputs, and it yields the outputs and then the new values of the updates.
    """
    flow = Dataflow(segment.place, {str(number): value for number, value in enumerate(segment.inputs)})
    flow.nodes = [
        replace(
            node, blocks=node.exact_blocks or node.blocks, uncompiled_reason="its sizes depend on the path"
        )
        if node.blocks
        else node
        for node in segment.nodes
    ]
    flow.fetches = [*segment.outputs, *(new for _, new in segment.updates.values())]
    flow.fixed_feeds = set(segment.fixed)
    return Plan(flow, schedule(flow, compiled=True), compiled=True)


def is_compiled(mode: str) -> bool:
    if mode not in MODES:
        raise ValueError(f"mode must be 'compiled' or 'reference', but it is {mode!r}")
    return mode == "compiled"
