"""Running a loaded model on a feed that contradicts what its import built in, such as axes or a rank."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from oarlock.executor.planner.names import fed_name, fetched_variables
from oarlock.executor.runtime.containers import run_with_containers
from oarlock.graph.program import Program

# Runs a program on a feed, for a list of fetches.
Run: TypeAlias = Callable[[Program, dict[Any, Any], Any], list[Any]]


def run_loaded(run: Run, program: Program, feed: dict[Any, Any], fetch_list: Any) -> list[Any]:
    """Runs the program, or another import of its model that suits the feed."""
    assert program.defaults is not None
    run = functools.partial(run_with_containers, run)
    if (specialize := program.defaults.specialize) is None:
        return run(*(with_fed_defaults(program, feed, fetch_list) or (program, feed, fetch_list)))
    values = _fed_defaults(program, feed)

    def attempt(other: Program | None) -> list[Any]:
        if other is None:
            return run(program, feed, fetch_list)
        return run(other, *_by_file_names(program, feed, fetch_list, values))

    results: list[Any] = specialize(
        values, tuple(getattr(each, "shape", None) for each in feed.values()), attempt
    )
    return results


def _fed_defaults(program: Program, feed: Mapping[Any, Any]) -> dict[str, Any]:
    assert program.defaults is not None
    shapes, given = program.defaults.shapes, ((fed_name(key), value) for key, value in feed.items())
    return {name: each for name, each in given if name in shapes and shapes[name] != np.shape(each)}


def with_fed_defaults(
    program: Program, feed: Mapping[Any, Any], fetch_list: Any
) -> tuple[Program, dict[str, Any], list[str]] | None:
    """The model as imported for the fed values, with the rest of the feed and the fetches for that program.

    None if `program` can take this feed itself.
    """
    assert program.defaults is not None
    import_with = program.defaults.import_with
    if not (values := _fed_defaults(program, feed)):
        return None
    if import_with is None:
        raise ValueError(
            f"cannot feed {min(values)!r}: its default is built into the program, which has been changed "
            "since it was loaded. Give the value in constants= when you load the model"
        )
    rest, fetches = _by_file_names(program, feed, fetch_list, values)
    return import_with(values), rest, fetches


def _by_file_names(
    program: Program, feed: Mapping[Any, Any], fetch_list: Any, values: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The feed without `values`, and the fetches. Only the file's names mean the same in another import."""
    in_file = {own: name for name, own in reversed(program.file_names.items())}
    fetched = [each.name for each in fetched_variables(program.global_block(), fetch_list)]
    if generated := [name for name in fetched if name not in in_file]:
        when = f"{min(values)!r} is fed" if values else "the feed needs other ranks"
        raise ValueError(f"cannot fetch {generated[0]!r}, which the model's file does not name, while {when}")
    given = {fed_name(key): value for key, value in feed.items()}
    rest = {in_file.get(name, name): each for name, each in given.items() if name not in values}
    return rest, [in_file[name] for name in fetched]
