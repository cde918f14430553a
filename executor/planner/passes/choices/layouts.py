"""Gives every value its layout, and chooses that of each node which runs equally well in any.

Such a node is free. It takes the inputs that its op `shares_layout_with`, and gives its results, in one
layout. The choice is exact between row-major and one other order of axes. Several orders are taken in turn.
Channels-last counts as one order at every rank, so it lasts through the reshapes around a 1-D convolution.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.choices.costs import TransformCosts
from oarlock.executor.planner.passes.choices.cut import Hyperedge, choose_sides
from oarlock.graph.blocks import BlockOp
from oarlock.graph.definition import Slot
from oarlock.graph.layouts import (
    ANY_LAYOUT,
    NHWC,
    TO_CHANNELS_LAST,
    AxisOrder,
    axis_order,
    channels_last,
    layout_name,
    layouts_differ,
)
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.views import ReshapingOp, Transpose
from oarlock.kernels.backend import backend_of


def choose_layouts(flow: Dataflow) -> None:
    ranks = _propagate(flow)
    orders = {value.meta.axis_order for value in flow.feeds.values()}
    for node in flow.nodes:
        assert node.key is not None
        orders.update(output.meta.axis_order for output in node.outputs)
        if node.key.layout != ANY_LAYOUT:
            orders.update(axis_order(node.key.layout, value.meta.rank) for _, value in node.reads())
    # The channels-last orders of all ranks are one choice, for which that of an image stands.
    for order in sorted({_at_rank(each, len(TO_CHANNELS_LAST)) or each for each in orders if each}):
        layouts = {
            rank: (layout_name(None, rank), layout_name(own, rank))
            for rank in set(ranks.values())
            if (own := _at_rank(order, rank))
        }
        preferred = {
            node: node.layout == layouts[rank][True]
            for node, rank in ranks.items()
            if node.layout in layouts.get(rank, ())
        }
        for node, side in choose_sides(preferred, _hyperedges(flow, order, preferred)).items():
            if side != preferred[node]:
                node.layout = layouts[ranks[node]][side]
                _lay_out_outputs(node, node.layout)


def _at_rank(order: AxisOrder, rank: int) -> AxisOrder | None:
    """What the choice of an order means for a tensor of that rank. None is row-major."""
    if order == channels_last(len(order)):
        return channels_last(rank)
    return order if len(order) == rank else None


def free_rank(node: Node) -> int:
    """The rank of the tensors that have a free node's layout."""
    if node.definition.broadcasts:
        return node.outputs[0].meta.rank
    return next(value for slot, value in node.reads() if shares_layout(node, slot)).meta.rank


def _shared_inputs(node: Node) -> list[TensorMeta]:
    """The inputs that share the node's layout. It is free if it has any."""
    assert node.key is not None
    if node.key.layout != ANY_LAYOUT:
        return []
    return [value.meta for slot, value in node.reads() if shares_layout(node, slot)]


def shares_layout(node: Node, slot: Slot) -> bool:
    """Whether a free node takes that input in its own layout."""
    return slot.use == "data" and (node.definition.shares_layout_with(slot.name) or _is_free_reshape(node))


def _is_free_reshape(node: Node) -> bool:
    """Whether it changes nothing, or only the spatial axes, which channels-last keeps in their order."""
    if not isinstance(node.definition, ReshapingOp):
        return False
    old, new = node.inputs["X"][0].meta.shape, node.outputs[0].meta.shape
    return old == new or (min(len(old), len(new)) > 2 and old[:2] == new[:2])


def _propagate(flow: Dataflow) -> dict[Node, int]:
    """Lays out all results, with each free node following its inputs. Returns the rank of each free node.

    This puts every transform as late as it can be, which is what breaks ties between equal cuts.
    """
    ranks = {}
    # Views of a tensor that is not row-major with its axes split, as in a channel shuffle, and the layout of
    # that tensor. When the axes are merged again, the result gets that layout back.
    split_layouts: dict[Value, str] = {}
    for node in flow.nodes:
        assert node.key is not None
        layout = node.key.layout
        if shared := _shared_inputs(node):
            rank = ranks[node] = free_rank(node)
            orders = (meta.axis_order for meta in shared if meta.axis_order and meta.rank == rank)
            layout = node.layout = layout_name(next(orders, None), rank)
        if isinstance(node.definition, ReshapingOp | Transpose):
            (x,), (output,) = node.inputs["X"], node.outputs
            if isinstance(node.definition, Transpose):
                if x in split_layouts:
                    split_layouts[output] = split_layouts[x]
            elif not shared and x.meta.axis_order and output.meta.rank > x.meta.rank:
                split_layouts[output] = x.meta.layout
            elif not shared:
                layout = split_layouts.get(x, layout)
        _lay_out_outputs(node, layout)
    return ranks


def _lay_out_outputs(node: Node, layout: str) -> None:
    if any(output.meta.rank > 1 for output in node.outputs):
        arguments = node.definition.arguments(node.input_metas())
        inferred = node.definition.infer_layout(layout, *arguments, **node.attributes)
        for output in node.outputs:
            order = axis_order(inferred, output.meta.rank)
            if _is_free_reshape(node) and (x := node.inputs["X"][0].meta).shape != output.meta.shape:
                is_last = axis_order(layout, x.rank) == channels_last(x.rank)
                order = channels_last(output.meta.rank) if is_last else None
            if order != output.meta.axis_order:
                output.meta = replace(output.meta, axis_order=order)


def _hyperedges(flow: Dataflow, order: AxisOrder, free: Mapping[Node, bool]) -> Iterator[Hyperedge[Node]]:
    """What must agree for a value not to be reordered. True is the side of `order`, and False row-major."""
    costs = TransformCosts(flow)
    producers = {output: node for node in free for output in node.outputs}
    # For each value: its producer, and the readers that share one transform.
    ends: dict[Value, list[Node | bool]] = {}

    def side_of(value: Value, given: AxisOrder | None) -> bool | None:
        """None for an order that is not part of this choice."""
        return {_at_rank(order, value.meta.rank): True, None: False}.get(given)

    def ends_of(value: Value) -> list[Node | bool]:
        if value not in ends:
            source = producers.get(value, side_of(value, value.meta.axis_order))
            ends[value] = [] if source is None else [source]
        return ends[value]

    def matters(value: Value) -> bool:
        own = _at_rank(order, value.meta.rank)
        return own is not None and not value.meta.lies_alike(own, None)

    for node in flow.nodes:
        for slot, value in node.reads():
            if slot.use != "data" or not matters(value):
                continue
            if node.layout is not None:
                # An operand of a lower rank is broadcast as it lies.
                if node in free and shares_layout(node, slot) and value.meta.rank == free_rank(node):
                    ends_of(value).append(node)
            elif (required := _required_layout(node, slot, value, order)) is None:
                # No transform is inserted, but the node itself reorders what it does not find in its order.
                if (side := side_of(value, _favoured_order(node, value))) is not None and value in producers:
                    yield Hyperedge([producers[value], side], functools.partial(costs, value))
            elif (
                required != ANY_LAYOUT
                and (side := side_of(value, axis_order(required, value.meta.rank))) is not None
            ):
                ends_of(value).append(side)
    for value in filter(matters, (*flow.fetches, *flow.writes.values())):
        ends_of(value).append(False)
    for value, each in ends.items():
        yield Hyperedge(each, functools.partial(costs, value))


def _required_layout(node: Node, slot: Slot, value: Value, order: AxisOrder) -> str | None:
    """The layout that an input is copied to for the kernel.

    It is "any" if the kernel reads that input well in every layout, and None if it only accepts them all.
    """
    assert node.key is not None
    if (layout := node.key.layout) == ANY_LAYOUT:
        return None
    rank = value.meta.rank
    other = replace(value.meta, axis_order=None if axis_order(layout, rank) else _at_rank(order, rank))
    counts_as = node.definition.get_kernel_type_for_var(slot.name, other, node.key)
    if not layouts_differ(counts_as.layout, layout, rank):
        return None if isinstance(node.definition, BlockOp) else ANY_LAYOUT
    is_in_place = layout == NHWC and rank == 4 and backend_of(node.place).reads_in_place(value.meta.shape[1])
    return ANY_LAYOUT if is_in_place else layout


def _favoured_order(node: Node, value: Value) -> AxisOrder | None:
    """The order in which a node that accepts any layout reads an input without reordering it.

    Most work in row-major order. A view or a block passes on the layout that was propagated to it.
    """
    is_split = isinstance(node.definition, ReshapingOp) and node.outputs[0].meta.rank > value.meta.rank
    return value.meta.axis_order if is_split or isinstance(node.definition, Transpose | BlockOp) else None
