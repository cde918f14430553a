"""Branches and loops of a model whose errors must wait until a run reaches them.

Our ops check shapes and indices as they are built, and other runtimes only as they run. So a sound model may
have a branch that cannot be built for its input sizes, such as one that reads row 5 of 2, and never take it.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from oarlock.graph.builder import apply
from oarlock.graph.ops.control_flow import append_cond, require_condition
from oarlock.graph.program import Variable
from oarlock.importing.problems import ModelError

Branch: TypeAlias = Callable[[], Sequence[Variable]]


def can_wait(error: ModelError) -> bool:
    """Whether the error may be deferred to run time, because an op refused its operands' sizes or values.

    Wrong types, and our own limits, fail the load.
    """
    return isinstance(error.__cause__, ValueError | IndexError)


def failing_if(is_reached: Variable, error: ModelError, results: Sequence[Variable]) -> list[Variable]:
    """The results, in a run where `is_reached` is false. Any other run fails with the error's message."""
    require_condition(is_reached.meta)
    is_avoided = ~is_reached.reshape([])
    rule = f"a branch or loop body that fails ({error}) must not run"
    checked = apply("require_elements", is_avoided, is_avoided, rule=rule)
    # The branch makes the results depend on the check, even those that have no elements.
    return list(append_cond(checked, lambda: results, lambda: results))


def append_branches(condition: Variable, if_true: Branch, if_false: Branch) -> list[Variable]:
    """`append_cond`, except that one of the branches may be impossible to build."""
    started: list[Branch] = []

    def traced(branch: Branch) -> Sequence[Variable]:
        started.append(branch)
        return branch()

    try:
        return list(append_cond(condition, lambda: traced(if_true), lambda: traced(if_false)))
    except ModelError as error:
        if not can_wait(error):
            raise
        if started[-1] is if_true:
            return failing_if(condition, error, if_false())
        return failing_if(~condition, error, if_true())
