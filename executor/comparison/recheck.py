"""Telling an op that is at fault from one that only magnifies rounding.

Two correct runs differ by rounding, and some ops turn that into a large difference: a ReLU's gradient where
its input is nearly 0, an argmax of a near tie, or Adam's step for a gradient that is only noise. So a value
that is beyond its tolerance is computed again, by the CPU's reference kernels, from each side's own inputs.
If both sides have what their inputs call for, the op is not at fault.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.executor.comparison.effects import is_repeatable
from oarlock.executor.comparison.measure import TOLERANCES, distance, distance_of_updates
from oarlock.executor.comparison.side import stored_rows
from oarlock.executor.comparison.subject import Subject, Version
from oarlock.executor.runtime.executor import Executor
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS
from oarlock.graph.errors import RULE_ERRORS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import ElementwiseOp
from oarlock.graph.places import HOST
from oarlock.graph.program import Operator, Program, Variable
from oarlock.kernels.context import HostArray

# What a failed run raises, as opposed to an interrupt or a fault of the comparison itself.
RUN_ERRORS = (*RULE_ERRORS, RuntimeError, ArithmeticError)
# The share of the tolerance by which inputs are moved, to see how much rounding an op magnifies.
_NUDGE = 1 / 32


class Excerpt:
    """The ops that compute a value from the nearest ones that both sides can show."""

    def __init__(self, target: Version, visible: Container[Version]) -> None:
        self._target = target
        found: dict[Version, bool] = {}
        pending = [target]
        while pending:
            if (version := pending.pop()) not in found:
                # A LoD cannot be watched, and known sizes would become unknown if they were fed.
                meta = version.variable.meta
                is_shown = version in visible and meta.is_dense and meta.contents is None
                found[version] = version.op is None or (is_shown and version is not target)
                pending += () if found[version] else version.reads
        self.inputs = [version for version, is_input in found.items() if is_input]
        self._computed = sorted(found.keys() - self.inputs, key=lambda version: version.position)

    @property
    def ops(self) -> list[Operator]:
        return list(dict.fromkeys(each.op for each in self._computed if each.op))

    def given(self, subject: Subject, arrays: Mapping[Version, HostArray]) -> list[Any]:
        """Its inputs on the side that has computed `arrays`."""
        return [
            arrays[each] if each.op else subject.feed.get(each.name, subject.state.get(each.name))
            for each in self.inputs
        ]

    def run(self, given: Iterable[Any]) -> HostArray:
        return self._fetch([self._target], given)[0]

    def reads_of_target(self, given: Iterable[Any]) -> list[HostArray]:
        """The inputs of the last op."""
        return self._fetch(self._target.reads, given)

    def _fetch(self, wanted: Sequence[Version], given: Iterable[Any]) -> list[HostArray]:
        block, variables, feed = Program().global_block(), {}, {}

        def declare(meta: TensorMeta, is_data: bool = False) -> Variable:
            block.add_variable(variable := Variable(block, f"v{len(block.vars)}", meta, is_data=is_data))
            return variable

        for version, value in zip(self.inputs, given, strict=True):
            meta = TensorMeta(value.shape, value.dtype) if version.op else version.variable.meta
            variables[version] = declare(meta, is_data=True)
            feed[variables[version].name] = value
        outputs: dict[Operator, list[Variable]] = {}
        for version in self._computed:
            op = version.op
            assert op is not None
            if op not in outputs:
                inputs = {slot: [variables[each] for each in read] for slot, read in version.inputs.items()}
                outputs[op] = [declare(meta) for meta in op.output_metas]
                block.append(replace(op, block=block, inputs=inputs, outputs=outputs[op], device=None))
            variables[version] = outputs[op][version.output]
        fetch_list = [variables[each] for each in wanted]
        fetched = Executor(HOST, "reference").run(block.program, feed, fetch_list, return_numpy=False)
        return [stored_rows(each) for each in fetched]


def is_rounding(
    version: Version,
    excerpt: Excerpt,
    subject: Subject,
    sides: Iterable[Mapping[Version, HostArray]],
    tolerance: float,
) -> bool:
    """Whether each side's value is right for that side's inputs. False if that cannot be established."""
    if not all(map(is_repeatable, excerpt.ops)):
        return False
    start = subject.start_of(version)
    try:
        return all(
            _follows(arrays[version], start, excerpt, excerpt.given(subject, arrays), tolerance)
            for arrays in sides
        )
    except RUN_ERRORS:
        return False


def _follows(
    result: HostArray, start: HostArray | None, excerpt: Excerpt, given: list[Any], tolerance: float
) -> bool:
    expected = excerpt.run(given)
    if (gap := distance_of_updates(result, expected, start)).error <= tolerance:
        return True
    # If only an update's step is off, moving the weight would say nothing about it.
    if not np.isfinite(gap.error + gap.absolute) or distance(result, expected).error <= tolerance:
        return False
    # A sum whose terms cancel has an error that is large beside the result, in any order of adding. It is
    # right if a slight change of the terms would move it as far. Elementwise ops have no order to choose,
    # but they may have read a 16-bit value before it was rounded.
    is_elementwise = all(isinstance(op.definition, ElementwiseOp) for op in excerpt.ops)
    if is_elementwise and tolerance <= TOLERANCES[FLOAT32]:
        return False
    generator = np.random.default_rng(0)
    for _ in range(3):  # One change could cancel too, if the result has few elements.
        moved = excerpt.run([_nudged(each, tolerance * _NUDGE, generator) for each in given])
        if gap.absolute <= distance(moved, expected).absolute < np.inf:
            return True
    return False


def _nudged(value: Any, share: float, generator: "np.random.Generator") -> Any:
    if not isinstance(value, np.ndarray) or value.dtype not in FLOATS:
        return value
    with np.errstate(all="ignore"):
        return np.asarray(value.astype(FLOAT64) * generator.normal(1, share, value.shape), value.dtype)
