"""The ops that average gradients over the ranks.

A plan runs each op as late as it can, and side effects in the program's order. So the `all_reduce_start` ops
cut the backward pass into a segment for each bucket, and all the waits come just before the updates.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.distributed.ordering import earliest_positions, hoist
from oarlock.graph import builder
from oarlock.graph.builder import append_op, apply
from oarlock.graph.dtypes import FLOAT32, HALVES, DType
from oarlock.graph.program import Variable
from oarlock.tensor.creation import assign

# A smaller tensor is copied into one message with others. A larger one is sent from where it was computed.
_LEAST_SENT_ALONE = 128 * 1024


class Entry(NamedTuple):
    """A gradient or a statistic. Its sum over the ranks is divided by `divisor`, and goes to `target`."""

    name: str
    value: Variable
    shape: tuple[int, ...]
    device: str | None
    divisor: int
    target: Variable | None

    @property
    def sent_dtype(self) -> DType:
        """At least float32, since a 16-bit sum could overflow, and would round once for each rank."""
        return FLOAT32 if self.value.dtype in HALVES else self.value.dtype

    @property
    def sent_bytes(self) -> int:
        return math.prod(self.shape) * self.sent_dtype.itemsize


class Limits(NamedTuple):
    """In bytes. A bucket is closed once it has reached its limit."""

    usual: float
    last: float


@dataclass
class _Bucket:
    entries: list[Entry] = field(default_factory=list)
    size: int = 0

    def messages(self) -> list[list[Entry]]:
        # To `reshape`, a size of 0 means another thing, so an empty tensor is not packed.
        small = [each for each in self.entries if 0 < each.sent_bytes < _LEAST_SENT_ALONE]
        large = ([each] for each in self.entries if not 0 < each.sent_bytes < _LEAST_SENT_ALONE)
        return [*large, *([small] if small else [])]


def _buckets(entries: Sequence[Entry], limits: Limits) -> list[_Bucket]:
    """Groups `entries`, which are in running order.

    Buckets are filled from the end, since no computation is left to overlap the last one's transfer.
    """
    buckets: list[_Bucket] = []
    filling: dict[tuple[DType, str | None], _Bucket] = {}
    for entry in reversed(entries):
        if (bucket := filling.get(kind := (entry.sent_dtype, entry.device))) is None:
            buckets.append(bucket := filling.setdefault(kind, _Bucket()))
        bucket.entries.insert(0, entry)
        bucket.size += entry.sent_bytes
        if bucket.size >= (min(limits) if bucket is buckets[0] else limits.usual):
            del filling[kind]
    return buckets[::-1]


def _packed(entries: Sequence[Entry]) -> Variable:
    values = [
        each.value.astype(each.sent_dtype) if each.value.dtype in HALVES else each.value for each in entries
    ]
    if len(values) == 1:
        return values[0]
    flat = [
        apply("reshape", value, shape=(math.prod(each.shape),))
        for value, each in zip(values, entries, strict=True)
    ]
    return apply("concat", flat, axis=0)


def _unpacked(message: Variable, entries: Sequence[Entry]) -> list[Variable]:
    """The entries as views of the message, which the updates read without a copy."""
    if len(entries) == 1:
        return [message]
    bounds = itertools.pairwise(itertools.accumulate((math.prod(each.shape) for each in entries), initial=0))
    return [
        apply("reshape", message[start:end], shape=entry.shape)
        for entry, (start, end) in zip(entries, bounds, strict=True)
    ]


def _named(variable: Variable, stem: str) -> Variable:
    """Names a result after `stem`, since a printed plan identifies an op by its results."""
    block = variable.block
    block.rename(variable, block.program.fresh_name(stem) if block.has_var(stem) else stem)
    return variable


def _finished(entry: Entry, total: Variable) -> Variable:
    mean = total if entry.divisor == 1 else total / entry.divisor
    if mean.dtype != entry.value.dtype:
        mean = mean.astype(entry.value.dtype)
    return mean if entry.target is None else assign(mean, entry.target)


def append_averages(
    entries: Sequence[Entry], limits: Limits, before_waiting: Callable[[], None]
) -> dict[str, Variable]:
    """The averages, by the entries' names. `before_waiting` appends ops for when all starts are done."""
    block = builder.current_block()
    # Gradients get their names after the whole backward pass.
    naming = {op for each in entries if (op := each.value.op) is not None and op.type == "assign"}
    positions = earliest_positions(block, naming)
    dense = [each for each in entries if not each.value.meta.is_sparse]
    dense.sort(key=lambda each: positions.get(each.value.op, 0) if each.value.op else 0)

    first, buckets, started = len(block.ops), _buckets(dense, limits), []
    for number, bucket in enumerate(buckets, 1):
        messages = bucket.messages()
        names = (", ".join(f"{each.name}{list(each.shape)}" for each in message) for message in messages)
        label = (f"bucket {number} of {len(buckets)}", *names)
        with builder.building(device=bucket.entries[0].device):
            sent = [*map(_packed, messages)]
            ticket = _named(apply("all_reduce_start", sent, label=label), f"bucket_{number}")
        started.append((messages, label, sent, ticket))
    hoist(block, {*naming, *block.ops[first:]})

    gathered = []
    for entry in (each for each in entries if each.value.meta.is_sparse):
        with builder.building(device=entry.device):
            # Divided first, since the gather may add up repeated rows, which could overflow 16 bits.
            share = entry.value if entry.divisor == 1 else entry.value / entry.divisor
            (mean,) = append_op("all_gather_rows", [[share]], {"label": (entry.name,)}).outputs
            gathered.append((entry._replace(divisor=1), mean))
    before_waiting()
    totals: list[tuple[Entry, Variable]] = []
    for messages, label, sent, ticket in started:
        with builder.building(device=messages[0][0].device):
            received = append_op("all_reduce_wait", [sent, ticket], {"label": label}).outputs
            for message, members in zip(received, messages, strict=True):
                _named(message, f"{members[0].name if len(members) == 1 else 'packed'}@SUM")
                totals += zip(members, _unpacked(message, members), strict=True)
    averages = {}
    for entry, total in (*totals, *gathered):
        with builder.building(device=entry.device):
            averages[entry.name] = _finished(entry, total)
    return averages
