"""Feeding and fetching a loaded model's sequences, as lists of arrays, and its empty optionals, as None."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from oarlock.executor.planner.names import fed_name, fetched_variables
from oarlock.executor.runtime.feeds import host_feed
from oarlock.graph.loaded import Container
from oarlock.graph.program import Program, Variable


def run_with_containers(
    run: Callable[[Program, dict[Any, Any], Any], list[Any]],
    program: Program,
    feed: dict[Any, Any],
    fetch_list: Any,
) -> list[Any]:
    """`run`, with each container replaced by the variables that hold it."""
    if program.defaults is None or not (containers := program.defaults.containers):
        return run(program, feed, fetch_list)
    block, given = program.global_block(), {fed_name(key): value for key, value in feed.items()}
    for name, container in containers.items():
        variable = block.vars.get(name)
        if variable is not None and variable.is_data and (name in given or container.presence):
            given |= _as_feeds(variable, container, given.get(name))
    fetched = fetched_variables(block, fetch_list)
    names = [_names(each.name, containers) for each in fetched]
    results = iter(run(program, given, [block.vars[name] for listed in names for name in listed]))
    return [
        _from_fetches(containers[each.name], results) if each.name in containers else next(results)
        for each in fetched
    ]


def _names(name: str, containers: Mapping[str, Container]) -> list[str]:
    found = containers.get(name)
    return [name] if found is None else [name, *filter(None, (found.shapes, found.presence))]


def _as_feeds(variable: Variable, container: Container, value: Any) -> dict[str, Any]:
    name, sizes = variable.name, container.sizes
    feeds: dict[str, Any] = {container.presence: np.array(value is not None)} if container.presence else {}
    if value is None and container.presence:
        value = [] if container.shapes else np.zeros([size or 0 for size in sizes], variable.dtype)
    if not container.shapes:
        return feeds | {name: value}
    if not isinstance(value, list | tuple):
        raise TypeError(
            f"feed {name!r} is a sequence, so it must be a list of arrays, not {type(value).__name__}"
        )
    shapes = [np.shape(each) for each in value]
    for shape in shapes:
        if len(shape) != len(sizes) or any(
            size not in (None, found) for size, found in zip(sizes, shape, strict=True)
        ):
            raise ValueError(
                f"the elements of feed {name!r} must have shape {list(sizes)}, but one has {list(shape)}"
            )
    # Python numbers and lists take the variable's dtype, as in any feed.
    flat = (np.ravel(each) if hasattr(each, "dtype") else np.ravel(each).tolist() for each in value)
    values = np.concatenate([np.empty(0, variable.dtype), *(host_feed(variable, each) for each in flat)])
    return feeds | {
        name: values,
        container.shapes: np.array(shapes, np.int64).reshape(len(shapes), len(sizes)),
    }


def _from_fetches(container: Container, results: Iterator[Any]) -> Any:
    """A list's elements are arrays on the host, even in a run that returns tensors."""
    result = next(results)
    if container.shapes:
        values, shapes, result, start = np.asarray(result), np.asarray(next(results)).tolist(), [], 0
        for shape in shapes:
            result.append(values[start : (start := start + math.prod(shape))].reshape(shape))
    return result if not container.presence or np.asarray(next(results)).item() else None
