"""Adding gradient ops to a program."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from oarlock.arguments import as_sequence, refuse
from oarlock.graph import builder
from oarlock.graph.autodiff import differentiate
from oarlock.graph.blocks import names_behind
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.program import Block, Operator, Parameter, Program, Variable
from oarlock.graph.recomputing import mark_between
from oarlock.tensor import assign

Variables: TypeAlias = Iterable[Variable | str]


def listed(variables: Variables) -> list[Variable | str]:
    """A lone variable or name is a list of one, not of its rows or letters."""
    return [variables] if isinstance(variables, Variable | str) else list(variables)


def _find(variables: Variables, block: Block, what: str) -> list[Variable]:
    """`block`'s own variables for some that are given as variables or by name."""
    found = []
    for each in listed(variables):
        if not isinstance(each, Variable | str):
            raise TypeError(f"{what} must hold variables or their names, not {type(each).__name__}")
        found.append(block.var(each) if isinstance(each, str) else builder.resolve(each, block))
    return found


def _named(gradient: Variable, source: Variable) -> Variable:
    """The gradient as `<source>@GRAD`. Later ones of the same source are `<source>@GRAD@1` and so on."""
    block = builder.current_block()
    names = (f"{source.name}@GRAD{f'@{count}' if count else ''}" for count in itertools.count())
    free = (name for name in names if block.find(name) is None and not block.program.is_from_file(name))
    named = Variable(block, next(free), gradient.meta)
    block.add_variable(named)
    nesting = gradient.op.nesting if gradient.op else builder.current_nesting()
    with builder.building(role="backward", nesting=nesting):
        return assign(gradient, named)


def block_of(target: object) -> Block:
    """Where the gradient ops of `target` go: its own program, under whichever guard."""
    if not isinstance(target, Variable):
        raise TypeError(f"only a variable can be differentiated, not {type(target).__name__}")
    return target.block if target.block.parent is None else builder.current_block()


def _refuse_paths_outside(block: Block, targets: Sequence[Variable], sources: Sequence[Variable]) -> None:
    """In a branch or a loop only its own ops are walked, which would give part of such a gradient."""
    if block.parent is None:
        return
    before: list[Operator] = []
    outer: Block | None = block.parent
    while outer is not None:
        before, outer = [*outer.ops, *before], outer.parent
    wanted = {each.name for each in sources if not each.stop_gradient}
    for name in sorted(names_behind(block.ops, targets)):
        read = block.find(name)
        assert read is not None
        # Without the ops that write the sources, the walk ends at those.
        path = [op for op in before if name in op.output_arg_names or wanted.isdisjoint(op.output_arg_names)]
        if hidden := sorted(wanted & names_behind(path, [read]) - {name}):
            raise NotImplementedError(
                f"inside a branch or a loop, a gradient cannot follow {name!r} back to {hidden[0]!r}, "
                "since it was computed outside; compute it inside, or take the gradient outside"
            )


def gradients(
    targets: Variable | Sequence[Variable],
    inputs: Variable | Sequence[Variable],
    target_gradients: Variable | Sequence[Variable | None] | None = None,
    no_grad_set: Variables | None = None,
) -> list[Variable | None]:
    """For each input, the gradient of the sum of the targets' elements, or None if no gradient reaches it."""
    targets = as_sequence(targets)
    seeds = [None] * len(targets) if target_gradients is None else as_sequence(target_gradients)
    if not targets or len(seeds) != len(targets):
        raise ValueError(
            f"gradients needs one or more targets, and as many target_gradients if any, but got "
            f"{len(targets)} and {len(seeds)}"
        )
    block = block_of(targets[0])
    with builder.building(block=block):
        sources = _find(inputs, block, "inputs")
        blocked = {
            each.name for each in _find(() if no_grad_set is None else no_grad_set, block, "no_grad_set")
        }
        seeds = [None if seed is None else _find([seed], block, "target_gradients")[0] for seed in seeds]
        own_targets = _find(targets, block, "targets")
        _refuse_paths_outside(block, own_targets, sources)
        found = differentiate(own_targets, sources, seeds, blocked)
        return [
            None if gradient is None else _named(gradient, source)
            for gradient, source in zip(found, sources, strict=True)
        ]


def set_checkpoints(loss: Variable, checkpoints: Variables) -> None:
    """Makes the gradients that are appended from here on recompute what lies between the checkpoints."""
    block = block_of(loss)
    mark_between(block, _find(checkpoints, block, "checkpoints"))


def append_backward(
    loss: Variable,
    parameter_list: Variables | None = None,
    no_grad_set: Variables | None = None,
    callbacks: None = None,
    checkpoints: Variables | None = None,
) -> list[tuple[Variable, Variable]]:
    """(parameter, gradient) for each trainable parameter that the loss depends on.

    Data whose `stop_gradient` is off gets a gradient too, to fetch as `<name>@GRAD`. With
    `checkpoints`, the values before the last one are not kept, but computed again from the checkpoints.
    """
    refuse("append_backward", callbacks=callbacks)
    block = block_of(loss)
    if loss.dtype not in FLOATS:
        raise TypeError(f"the loss must be a float tensor, but it is {loss!r}")
    given = block.program.all_parameters() if parameter_list is None else listed(parameter_list)
    # A layer's parameter may have been frozen after this program took its own copy of it.
    wanted = [each for each in given if not getattr(each, "stop_gradient", False)]
    parameters = {each.name: each for each in _find(wanted, block, "the parameter list")}
    fed = [each for each in block.vars.values() if each.is_data and each.name not in parameters]
    if checkpoints is not None:
        set_checkpoints(loss, checkpoints)
    found = gradients(loss, [*parameters.values(), *fed], no_grad_set=no_grad_set)
    pairs = zip(parameters.values(), found, strict=False)
    return [(parameter, gradient) for parameter, gradient in pairs if gradient is not None]


def as_pair(pair: Any) -> tuple[Variable, Variable] | None:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not (is_pair and isinstance(pair[0], Variable) and isinstance(pair[1], Variable | None)):
        raise TypeError(f"params_grads must hold (parameter, gradient) pairs, but one entry is {pair!r}")
    parameter, gradient = pair
    is_frozen = isinstance(parameter, Parameter) and not parameter.trainable
    return None if gradient is None or is_frozen else (parameter, gradient)


def program_of(loss: Variable) -> Program:
    if block_of(loss).parent is not None:
        raise NotImplementedError("a branch cannot update parameters; return the loss and minimize that")
    return loss.block.program


def chosen_parameters(parameter_list: Variables | None, parameters: Variables | None) -> Variables | None:
    """For a wrapper's `minimize`, which takes its parameters under either of Paddle's names."""
    if parameter_list is not None and parameters is not None:
        raise TypeError("minimize takes parameter_list or parameters, not both")
    return parameters if parameter_list is None else parameter_list


def minimized(
    optimizer: Any,
    loss: Variable,
    startup_program: Program | None,
    parameters: Variables | None,
    no_grad_set: Variables | None,
) -> tuple[list[Operator], list[tuple[Variable, Variable]]]:
    """The two halves of `minimize`, for an optimizer or a wrapper of one."""
    pairs = optimizer.backward(loss, startup_program, parameters, no_grad_set)
    if not pairs:
        raise ValueError(
            f"the loss {loss!r} depends on no trainable parameter; check stop_gradient, "
            "parameters and no_grad_set"
        )
    return optimizer.apply_optimize(loss, startup_program, pairs), pairs
