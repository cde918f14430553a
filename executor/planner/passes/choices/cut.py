"""Puts each free node on one of two sides, such as NHWC and NCHW, at the least cost.

A value is transformed once, however many of its readers are on the other side from its producer. So it is a
hyperedge, and the best choice is a minimum cut of a hypergraph. Each connected region is cut on its own.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)
# Each path takes a search of its region, so their number is bounded to keep planning linear.
_MOST_PATHS = 16


class Hyperedge(NamedTuple, Generic[Item]):
    """It is cut unless all its ends are on one side. An end is a free item, or a side: True or False.

    `weight` gives the cost of cutting it, which is not negative. It is called only where the cost matters.
    """

    ends: Sequence[Item | bool]
    weight: Callable[[], int]


def choose_sides(preferred: Mapping[Item, bool], edges: Iterable[Hyperedge[Item]]) -> dict[Item, bool]:
    """The sides that cut the least weight. If the `preferred` ones do, they are the answer."""
    sides = dict(preferred)
    # An edge that has both sides among its ends is cut whatever is chosen.
    open_edges = [edge for edge in edges if len(set(edge.ends)) > 1 and not {True, False} <= set(edge.ends)]
    for items, region in _regions(open_edges):
        if not (cut := [edge for edge in region if _is_cut(edge, preferred)]):
            continue
        touched = {end for edge in region for end in edge.ends if isinstance(end, bool)}
        if len(touched) < 2:
            sides.update(dict.fromkeys(items, True in touched))
        elif sum(edge.weight() for edge in cut) > _lower_bound(region):
            sides.update(_minimum_cut({item: preferred[item] for item in items}, region))
    return sides


def _is_cut(edge: Hyperedge[Item], sides: Mapping[Item, bool]) -> bool:
    return len({end if isinstance(end, bool) else sides[end] for end in edge.ends}) > 1


def _touching(edges: Sequence[Hyperedge[Item]]) -> dict[Item | bool, list[int]]:
    """The positions of each end's edges."""
    touching: dict[Item | bool, list[int]] = {}
    for number, edge in enumerate(edges):
        for end in edge.ends:
            touching.setdefault(end, []).append(number)
    return touching


def _regions(edges: Sequence[Hyperedge[Item]]) -> Iterator[tuple[list[Item], list[Hyperedge[Item]]]]:
    """The items and edges of each connected part. The two sides connect nothing."""
    touching = {end: each for end, each in _touching(edges).items() if not isinstance(end, bool)}
    while touching:
        first, pending = touching.popitem()
        items, region = [first], {}
        while pending:
            if (number := pending.pop()) not in region:
                region[number] = edges[number]
                for end in edges[number].ends:
                    if not isinstance(end, bool) and end in touching:
                        items.append(end)
                        pending += touching.pop(end)
        yield items, list(region.values())


def _lower_bound(edges: Sequence[Hyperedge[Item]]) -> int:
    """A weight that every choice cuts: that of a few paths between the sides, which share out the weights.

    It proves the preferred sides best in most models, which then need not import networkx.
    """
    spare, total = [edge.weight() for edge in edges], 0
    touching = _touching(edges)
    for _ in range(_MOST_PATHS):
        # The edges that a breadth-first search has reached, each with the one before it.
        before: dict[int, int | None] = {number: None for number in touching[True] if spare[number]}
        queue = list(before)
        seen: set[Item | bool] = {True}
        for last in queue:
            if False in edges[last].ends:
                break
            for end in edges[last].ends:
                if end not in seen:
                    seen.add(end)
                    reached = {each: last for each in touching[end] if spare[each] and each not in before}
                    before |= reached
                    queue += reached
        else:
            break
        path = [last]
        while (previous := before[path[-1]]) is not None:
            path.append(previous)
        total += (share := min(spare[number] for number in path))
        for number in path:
            spare[number] -= share
    return total


def _minimum_cut(preferred: Mapping[Item, bool], edges: Sequence[Hyperedge[Item]]) -> dict[Item, bool]:
    import networkx  # It is slow to import, and most models have no region that needs it.

    # An arc without a capacity cannot be cut. All paths between the ends of a hyperedge share one arc.
    network = networkx.DiGraph()
    for number, edge in enumerate(edges):
        inlet, outlet = (number, "inlet"), (number, "outlet")
        network.add_edge(inlet, outlet, capacity=edge.weight())
        for end in edge.ends:
            network.add_edges_from([(end, inlet), (outlet, end)])
    # Algorithms that augment along paths take quadratic time on a long chain with many side branches.
    residual = networkx.flow.preflow_push(network, True, False)
    unsaturated = networkx.DiGraph()
    unsaturated.add_nodes_from(network)
    unsaturated.add_edges_from(
        (start, end) for start, end, arc in residual.edges(data=True) if arc["flow"] < arc["capacity"]
    )
    # A set is the True side of a minimum cut if it lacks False, holds True, and no unsaturated arc leaves it.
    # Take the smallest such set with every item that prefers True and can have it.
    excluded = networkx.ancestors(unsaturated, False)
    unsaturated.add_edges_from(
        (True, item) for item, side in preferred.items() if side and item not in excluded
    )
    included = networkx.descendants(unsaturated, True)
    return {item: item in included for item in preferred}
