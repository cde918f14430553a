"""A startup program's first run in a scope leaves alone the state that the user has set before it.

Later runs give everything a new first value, which is how a model is reset.
"""

from oarlock.executor.planner.passes.trace import has_side_effects
from oarlock.executor.runtime.scope import Scope
from oarlock.graph.initialization import awaited
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Operator, Program
from oarlock.graph.sizes import same_shape


def without_needless_initializers(startup: Program, scope: Scope) -> Program:
    """The program itself, or a copy without the initializers of the state that has been set."""
    kept = {name for name in startup.initializations if is_kept(startup, name, scope)}
    if not kept:
        return startup
    block = startup.clone().global_block()
    ops = [op for op in block.ops if kept.isdisjoint(op.output_arg_names) or _is_received(op)]
    needed = {name for op in ops for name in op.output_arg_names if block.vars[name].persistable}
    needed.discard(RANDOM_STATE)
    for op in reversed(ops):
        if has_side_effects(op) or not needed.isdisjoint(op.output_arg_names):
            needed.update(op.input_arg_names)
    # If all random initializers are skipped, the random state is kept too, since it may have been loaded.
    if RANDOM_STATE not in needed:
        ops = [op for op in ops if RANDOM_STATE not in op.output_arg_names]
    block.set_ops(ops)
    return block.program


def record_run(startup: Program, scope: Scope) -> None:
    for name, initialization in startup.initializations.items():
        if awaited.get(name) is initialization:
            awaited.pop(name, None)
        initialization.end_builds()
        if (tensor := scope.held(name)) is not None:
            initialization.has_run_for.add(tensor)


def is_kept(startup: Program, name: str, scope: Scope) -> bool:
    """Whether the scope has a value from the user that the program's next run must leave."""
    tensor, initialization = scope.held(name), startup.initializations.get(name)
    if tensor is None or initialization is None:
        return False
    if tensor.given_at < initialization.declared_at or tensor in initialization.has_run_for:
        return False
    meta = startup.global_block().vars[name].meta
    if tensor.dtype != meta.dtype or not same_shape(tensor.shape(), meta.shape):
        raise ValueError(
            f"{name!r} was set to {tensor.dtype}{tensor.shape()}, but the program needs {meta}; set a "
            "matching array, or erase it from the scope to have it initialized"
        )
    return True


def _is_received(write: Operator) -> bool:
    """Whether it writes what a collective gives, as when every rank takes the first rank's weights."""
    return any(each.op is not None and has_side_effects(each.op) for each in write.input_variables)
