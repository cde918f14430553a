"""Noticing that ranks hold different weights, optimizer state or rates, without reading all at every step.

A step updates a weight in place, so one that is in another array has been set or loaded.
"""

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph.dtypes import UINT8
from oarlock.graph.support.caches import remember
from oarlock.kernels.collectives.membership import current_job
from oarlock.kernels.collectives.transport import gather_objects
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.tensor import owner_of, was_given

_MOST_PROGRAMS = 64
# For each use of the op: the arrays of its last run, and the positions of those that were new then.
_last_seen: dict[int, tuple[list["weakref.ref[Any]"], set[int]]] = {}


def _newly_set(weights: Sequence[Array], key: int) -> set[int]:
    """The positions of the weights that were set or loaded since the last run.

    One that is in a new array in every run does not count, since that is a plan which cannot update in place.
    """
    owners = [*map(owner_of, weights)]  # On the host a kernel gets a new view each time.
    if key not in _last_seen:
        remember(_last_seen, key, ([*map(weakref.ref, owners)], set()), _MOST_PROGRAMS)
        return set(range(len(weights)))
    references, were_new = _last_seen[key]
    new = {position for position, each in enumerate(owners) if references[position]() is not each}
    if new or were_new:
        _last_seen[key] = ([*map(weakref.ref, owners)], new)
    return {each for each in new if each not in were_new or was_given(weights[each])}


def _checksum(context: DeviceContext, weight: Array) -> int:
    on_host = weight if context.place.is_host else context.to_host(weight)
    return zlib.crc32(on_host.reshape(-1).view(UINT8).data)


def compare_weights(
    context: DeviceContext, weights: Sequence[Array], names: Sequence[str], key: int, rate: float
) -> None:
    context.raise_pending()
    own, job = _newly_set(weights, key), current_job()
    # The rate and whether any weight was set travel as the header's count. The rate is a float32, as hosts
    # may differ in a scheduler's last bits.
    summary = 2 * np.float32(rate).view(np.uint32).item() + bool(own)
    collective = job.start("\n".join(["compare_weights", *names]), lambda _: [], summary)
    job.finish(collective)
    if any(each % 2 for each in collective.counts):
        _compare_checksums(context, weights, names, key, own)
    bits = [each // 2 for each in collective.counts]
    if len(set(bits)) > 1:
        rates = np.array(bits, np.uint32).view(np.float32)
        rank = next(rank for rank, each in enumerate(bits) if each != bits[0])
        raise ValueError(
            f"rank 0 has the learning rate {rates[0]!s} and rank {rank} has {rates[rank]!s}, so they would "
            "train different models; step the scheduler or call set_lr alike on every rank, and give "
            "ReduceOnPlateau a metric that they share, such as one from fleet.util.all_reduce"
        )


def _compare_checksums(
    context: DeviceContext, weights: Sequence[Array], names: Sequence[str], key: int, own: set[int]
) -> None:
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
                "different models; load or set the same state on every rank, or then call "
                "distributed.broadcast_state(program) on all of them"
            )
