"""Resolves the feeds and fetches that a caller names to the variables of a program."""

from collections.abc import Iterator
from typing import Any

from oarlock.graph.errors import origin_of, suggest
from oarlock.graph.known_sizes import decides_shapes
from oarlock.graph.program import Block, Operator, Program, Variable


def require_program(program: Any) -> Program:
    if not isinstance(program, Program):
        raise TypeError(f"the first argument must be a Program, but it is {type(program).__name__}")
    return program


def _own_variable(block: Block, variable: Variable, verb: str) -> Variable:
    if (found := block.counterpart(variable)) is not None:
        return found
    if variable.block.program is block.program:
        raise ValueError(
            f"cannot {verb} {variable.name!r}: it was made inside a branch or a loop; return it from there"
        )
    origin = f" (its op was added at {origin_of(variable.op)})" if variable.op else ""
    raise ValueError(
        f"cannot {verb} {variable.name!r}: it belongs to another program{origin}. Run the program that it "
        "was made in, or a clone taken after it was made; a clone for testing has no gradients"
    )


def fed_name(key: Any) -> Any:
    return key.name if isinstance(key, Variable) else key


def fed_variable(block: Block, name: Any) -> Variable:
    variable = _named_feed(block, name)
    if variable.meta.is_sparse:
        raise NotImplementedError(
            f"cannot feed {variable!r}; feed the ids and values that it is computed from"
        )
    if decides_shapes(variable):
        raise ValueError(
            f"cannot feed {variable!r}: the program's shapes were worked out from its value while it was "
            "built. Declare it with static.data, so that they stay open"
        )
    return variable


def _named_feed(block: Block, name: Any) -> Variable:
    if (text := fed_name(name)) in block.program.built_in_names:
        raise ValueError(
            f"cannot feed {text!r}: the import has built it into the ops that read it. Feed the model's "
            "inputs, or what those ops compute"
        )
    if isinstance(name, Variable):
        return _own_variable(block, name, "feed")
    if not isinstance(name, str):
        raise TypeError(f"a feed's key must be a variable's name, but it is {name!r}")
    if (variable := block.named(name)) is None:
        inputs = [each.name for each in block.vars.values() if each.is_data]
        advice = (
            f"Feed its inputs: {', '.join(map(repr, inputs))}"
            if inputs
            else "It has no inputs: is it the right program?"
        )
        raise ValueError(
            f"cannot feed {name!r}: the program has no such variable{suggest(name, inputs)}. {advice}"
        )
    return variable


def fetched_variables(block: Block, fetch_list: Any) -> list[Variable]:
    return [] if fetch_list is None else list(_fetched(block, fetch_list))


def _fetched(block: Block, entry: Any) -> Iterator[Variable]:
    if isinstance(entry, Variable):
        yield _own_variable(block, entry, "fetch")
    elif isinstance(entry, str):
        if (variable := block.named(entry)) is None:
            raise ValueError(
                f"cannot fetch {entry!r}: the program has no such variable{suggest(entry, block.vars)}. "
                "Pass the variable itself, or print the program to see its names"
            )
        yield variable
    elif isinstance(entry, list | tuple):
        # What `minimize` returned may be listed, as in Paddle. Its ops run anyway, and it gives no result.
        if not (isinstance(entry, tuple) and len(entry) == 2 and _are_operators(entry[0])):
            for each in entry:
                yield from _fetched(block, each)
    elif not isinstance(entry, Operator):
        hint = "; gradients() gives None for what the target does not depend on" if entry is None else ""
        raise TypeError(
            f"fetch_list takes variables or their names, but it holds {type(entry).__name__}{hint}"
        )


def _are_operators(entry: Any) -> bool:
    return isinstance(entry, list) and bool(entry) and all(isinstance(each, Operator) for each in entry)


def fits(variable: Variable, shape: tuple[int, ...]) -> bool:
    pairs = zip(variable.shape, shape, strict=False)
    return len(shape) == variable.ndim and all(wanted in (-1, size) for wanted, size in pairs)


def check_feed_shape(variable: Variable, shape: tuple[int, ...]) -> None:
    if not fits(variable, shape):
        shown = [None if size < 0 else size for size in variable.shape]
        raise ValueError(
            f"feed {variable.name!r} has shape {list(shape)}, but the variable's shape is {shown}; reshape "
            "the array, or declare a size that varies as None"
        )
