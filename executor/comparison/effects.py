"""Muting side effects, since a comparison runs a program several times."""

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from oarlock.executor.planner.passes.trace import has_side_effects
from oarlock.graph.ops.collectives import Collective
from oarlock.graph.ops.effects import PyFunc
from oarlock.graph.program import Operator


class CallLog:
    """What each `py_func` has returned or raised. Its nth call in any run gets that of the first run."""

    def __init__(self) -> None:
        self._results: defaultdict[object, list[Any]] = defaultdict(list)
        self._calls: Counter[object] = Counter()

    def rewind(self) -> None:
        """Starts a run."""
        self._calls.clear()

    def muted(self, op: Operator) -> Mapping[str, Any]:
        """The op's attributes, changed so that it prints nothing and repeats no call."""
        if not has_side_effects(op):
            return op.attributes
        if isinstance(op.definition, Collective):
            raise NotImplementedError(
                f"cannot compare a program with the collective {op.type} (added at {op.source}), since the "
                "ranks might run it different numbers of times; compare one that is built for one process"
            )
        attributes = dict(op.definition.without_effects(op.attributes) or op.attributes)
        if isinstance(op.definition, PyFunc):
            attributes["function"] = functools.partial(self._call, op.call_site, attributes["function"])
        for name, block in op.blocks.items():
            ops = [replace(each, attributes=self.muted(each)) for each in block.ops]
            attributes[name] = block.edited(block.arguments, ops, block.results)
        return attributes

    def _call(self, site: object, function: Callable[..., Any], *arrays: Any) -> Any:
        results, number = self._results[site], self._calls[site]
        if number == len(results):
            try:
                results.append(copy.deepcopy(function(*arrays)))
            except Exception as error:
                results.append(error)
        self._calls[site] += 1
        if isinstance(result := results[number], Exception):
            raise result
        return result


def is_repeatable(op: Operator) -> bool:
    """Whether a muted op can run apart from its step. A `py_func` would get the result of another call."""
    definition = op.definition
    if definition.has_side_effects and definition.without_effects(op.attributes) is None:
        return False
    return all(is_repeatable(each) for block in op.blocks.values() for each in block.ops)
