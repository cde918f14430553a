"""Fetches intermediate values for `static.compare`.

An ordinary fetch keeps a rewrite from replacing the ops around it. This pass comes after the rewrites, so the
plan computes what it would have computed anyway.
"""

from collections.abc import Collection

from oarlock.executor.dataflow import Dataflow


def watch(flow: Dataflow, variables: Collection[str]) -> None:
    """Each of the variables is written only once. Values that passes have added have a suffix."""
    positions = {value: position for position, value in enumerate(flow.fetches)}
    for node in flow.nodes:
        for value in node.outputs:
            if not value.suffix and value.variable in variables:
                if value not in positions:
                    positions[value] = len(flow.fetches)
                    flow.fetches.append(value)
                flow.watched[value.variable] = positions[value]
