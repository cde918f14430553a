"""What is compared: a private copy of a block, with its feed and a snapshot of its state.

The copy has the same ops, so it is planned as the original is. Each write has a name of its own there, so
that it can be found in any plan, and side effects are muted, so that it can be run many times.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oarlock.executor.comparison.effects import CallLog
from oarlock.executor.planner.passes.trace import trace
from oarlock.executor.runtime.scope import Scope
from oarlock.graph.dtypes import FLOAT64, INT64
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST
from oarlock.graph.program import Block, Operator, Program, Variable
from oarlock.kernels.context import HostArray
from oarlock.kernels.tensor import Tensor

# What a size that depends on data counts as, when memory is estimated.
_ASSUMED_SIZE = 128


@dataclass(eq=False)
class Version:
    """What a variable holds after one write, or, with no `op`, as it is fed or found in the scope."""

    # The copy's variable. Only the last write has the name that the user knows, which is `name`.
    variable: Variable
    name: str
    op: Operator | None = None
    inputs: Mapping[str, Sequence["Version"]] = field(default_factory=dict)
    # Which of the op's outputs it is, and which write of the variable, from 1.
    output: int = 0
    write: int = 0
    # Its place in the program's order.
    position: int = -1

    @property
    def reads(self) -> list["Version"]:
        return [each for versions in self.inputs.values() for each in versions]


def ancestors(versions: Iterable[Version]) -> set[Version]:
    """These, and all that they are computed from."""
    found, pending = set(), list(versions)
    while pending:
        if (version := pending.pop()) not in found:
            found.add(version)
            pending += version.reads
    return found


def snapshot(program: Program, scope: Scope) -> dict[str, HostArray]:
    """Copies of the state that the program's next run would start from. Taking them changes nothing."""
    names = [name for name, variable in program.global_block().vars.items() if variable.persistable]
    with scope.lock.reading():
        state = {name: held.numpy() for name in names if (held := scope.held(name)) is not None}
        # A scope that has yet to take its key would take it from the generator that all scopes share.
        if RANDOM_STATE in names and not scope.is_seeded:
            state[RANDOM_STATE] = np.array(0, INT64)
    return state | {name: np.array(rate(), FLOAT64) for name, rate in program.schedules.items()}


class Subject:
    def __init__(
        self,
        block: Block,
        feed: Mapping[str, Any],
        fetches: Sequence[Variable] | None,
        state: Mapping[str, HostArray],
    ) -> None:
        """Without `fetches`, it takes each result that no op reads and that the feed suffices for."""
        self.program, self.feed, self.state, self.calls = Program(), dict(feed), state, CallLog()
        # Every write, in the program's order, and how many each variable has.
        self.versions: list[Version] = []
        self.write_counts = Counter(name for op in block.ops for name in op.output_arg_names)
        self._current: dict[str, Version] = {}
        self._copy(block)
        chosen = self._unread() if fetches is None else [self._read(each.name) for each in fetches]
        self.fetches = list(dict.fromkeys(chosen))
        # The new values of state.
        self.updates = [each for each in self.versions if each.variable.persistable]

    def _read(self, name: str) -> Version:
        if name not in self._current:
            variable = self.program.global_block().vars[name]
            self._current[name] = Version(variable, variable.name)
        return self._current[name]

    def _copy(self, block: Block) -> None:
        own, counts = self.program.global_block(), Counter[str]()
        for variable in block.vars.values():
            own.adopt(variable)
        for argument in block.arguments:
            own.vars[argument.name].is_data = True
        for op in block.ops:
            inputs = {slot: [self._read(each.name) for each in given] for slot, given in op.inputs.items()}
            made = []
            for output, (name, meta) in enumerate(zip(op.output_arg_names, op.output_metas, strict=True)):
                counts[name] += 1
                variable = own.vars[name]
                # A fed temporary replaces all that the program would compute for it.
                is_replaced = name in self.feed and not (variable.is_data or variable.persistable)
                if is_replaced or counts[name] < self.write_counts[name]:
                    own.add_variable(variable := Variable(own, own.free_name(f"{name}#{counts[name]}"), meta))
                made.append(Version(variable, name, op, inputs, output, counts[name], len(self.versions)))
                self.versions.append(made[-1])
                if not is_replaced:
                    self._current[name] = made[-1]
            read = {slot: [each.variable for each in given] for slot, given in inputs.items()}
            written, attributes = [each.variable for each in made], self.calls.muted(op)
            own.append(replace(op, block=own, inputs=read, outputs=written, attributes=attributes))

    def _unread(self) -> list[Version]:
        used: set[Operator | None] = set()
        lacking: set[Version] = set()
        for version in self.versions:
            assert version.op is not None
            if any(each in lacking or self._is_missing(each) for each in version.reads):
                lacking.add(version)
                continue
            slots = (slot.name for slot in version.op.definition.inputs if slot.use != "metadata")
            used.update(each.op for slot in slots for each in version.inputs.get(slot, ()))
        last = (each for each in self.versions if self._current.get(each.name) is each)
        unread = [each for each in last if each.op not in used and not each.variable.persistable]
        found = [each for each in unread if each not in lacking]
        # If the feed suffices for nothing, the run says what is missing.
        return found or [each for each in self.versions if each in lacking][-1:]

    def _is_missing(self, version: Version) -> bool:
        return version.op is None and version.name not in self.feed and not version.variable.persistable

    def start_of(self, version: Version) -> HostArray | None:
        """For state that an optimizer writes, its value before the step."""
        is_update = version.op is not None and version.op.role == "optimize" and version.variable.persistable
        return self.state.get(version.name) if is_update else None

    def estimated_bytes(self) -> dict[str, int]:
        """The size of each write for this feed, by its name in the copy."""
        block = self.program.global_block()
        metas = {
            name: replace(block.vars[name].meta, shape=_shape(each), place=HOST)
            for name, each in self.feed.items()
        }
        flow = trace(block, HOST, metas, [each.variable for each in self.fetches])
        return {
            value.variable: value.meta.dtype.itemsize
            * math.prod(size if isinstance(size, int) else _ASSUMED_SIZE for size in value.meta.shape)
            for node in flow.nodes
            for value in node.outputs
        }

    def fed(self, feed: Mapping[str, Any]) -> "Subject":
        """The same copy, and so the same plans, with another feed."""
        other = copy.copy(self)
        other.feed = dict(feed)
        return other


def _shape(fed: Any) -> tuple[int, ...]:
    return tuple(fed.shape() if isinstance(fed, Tensor) else np.shape(fed))
