"""Making a side effect happen once, although the gradient of its branch or loop runs its op again.

The first time that a run reaches a call site in some iteration of the loops around it, the results are
recorded. The gradient's loops count their iterations alike, so its copy of the op finds them.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from oarlock.executor.dataflow import Node
from oarlock.executor.planner.plan import Plan
from oarlock.graph.definition import as_list
from oarlock.kernels.context import Array

# The results of this run's calls, and the number of the current iteration of each loop, outermost first.
_record: ContextVar[tuple[dict[Any, list[Array]], tuple[int, ...]]] = ContextVar("recorded calls")


def is_replayed(node: Node) -> bool:
    return node.call_site is not None and node.call_site.is_replayed and node.definition.has_side_effects


def has_replayed_calls(plan: Plan) -> bool:
    return any(
        is_replayed(node) or any(map(has_replayed_calls, node.blocks.values())) for node in plan.flow.nodes
    )


@contextmanager
def _using(results: dict[Any, list[Array]], iterations: tuple[int, ...]) -> Iterator[None]:
    token = _record.set((results, iterations))
    try:
        yield
    finally:
        _record.reset(token)


def recording_calls() -> AbstractContextManager[None]:
    """Starts an empty record, for the whole of one run."""
    return _using({}, ())


def in_iteration(number: int) -> AbstractContextManager[None]:
    results, iterations = _record.get()
    return _using(results, (*iterations, number))


def called_once(node: Node) -> Callable[..., list[Array]]:
    """The node's kernel, which gives copies of the recorded results if there are any."""

    def kernel(*arguments: Any, **attributes: Any) -> list[Array]:
        results, iterations = _record.get()
        if (key := (node.call_site, node.type, iterations)) not in results:
            computed = node.kernel(*arguments, **attributes)
            # Copies, since a kernel may return an array that it goes on using.
            results[key] = [each.copy() for each in as_list(computed)] if node.outputs else []
        return [each.copy() for each in results[key]]

    return kernel
