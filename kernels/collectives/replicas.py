"""Noticing that ranks hold different weights, without reading them at every step.

A step updates a weight where it lies, so one that is in another array has been set or loaded.
"""

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph.dtypes import UINT8
from oarlock.kernels.caches import remember
from oarlock.kernels.collectives.membership import current_job
from oarlock.kernels.collectives.transport import gather_objects
from oarlock.kernels.context import Array, DeviceContext

_MOST_PROGRAMS = 64
# For each use of the op: the arrays of its last run, and the positions of those that were new then.
_last_seen: dict[int, tuple[list["weakref.ref[Any]"], set[int]]] = {}


def _newly_set(weights: Sequence[Array], key: int) -> set[int]:
    """A weight that is in a new array at every run is the work of a plan that cannot update in place."""
    # On the host a kernel gets a new view each time.
    owners = [
        each.base if isinstance(each, np.ndarray) and each.base is not None else each for each in weights
    ]
    if key not in _last_seen:
        remember(_last_seen, key, ([*map(weakref.ref, owners)], set()), _MOST_PROGRAMS)
        return set(range(len(weights)))
    references, were_new = _last_seen[key]
    new = {position for position, each in enumerate(owners) if references[position]() is not each}
    if new or were_new:
        _last_seen[key] = ([*map(weakref.ref, owners)], new)
    return new - were_new


def _checksum(context: DeviceContext, weight: Array) -> int:
    on_host = weight if context.place.is_host else context.to_host(weight)
    return zlib.crc32(on_host.reshape(-1).view(UINT8).data)


def compare_weights(context: DeviceContext, weights: Sequence[Array], names: Sequence[str], key: int) -> None:
    context.raise_pending()
    own, job = _newly_set(weights, key), current_job()
    collective = job.start("\n".join(["compare_weights", *names]), lambda _: [], len(own))
    job.finish(collective)
    if not any(collective.counts):
        return
    positions = sorted(set().union(*gather_objects(own, "the weights that were set")))
    first, *others = gather_objects([_checksum(context, weights[each]) for each in positions], "checksums")
    for rank, checksums in enumerate(others, 1):
        if differing := [
            names[each] for each, a, b in zip(positions, first, checksums, strict=True) if a != b
        ]:
            del _last_seen[key]
            more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
            raise ValueError(
                f"ranks 0 and {rank} hold different values for {differing[0]!r}{more}, so they would train "
                "different models; load or set the same weights on every rank, or then call "
                "distributed.broadcast_state(program) on all of them"
            )
