"""Feeding a loaded model an input whose default is built into its program, such as a list of axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.executor.planner.names import fed_name, fetched_variables
from oarlock.graph.program import Program


def with_fed_defaults(
    program: Program, feed: Mapping[Any, Any], fetch_list: Any
) -> tuple[Program, dict[str, Any], list[str]] | None:
    """The model as imported for the fed values, with the rest of the feed and the fetches for that program.

    None if `program` can take this feed itself.
    """
    assert program.defaults is not None
    shapes, import_with = program.defaults
    given = {fed_name(key): value for key, value in feed.items()}
    values = {name: each for name, each in given.items() if name in shapes and shapes[name] != np.shape(each)}
    if not values:
        return None
    if import_with is None:
        raise ValueError(
            f"cannot feed {min(values)!r}: its default is built into the program, which has been changed "
            "since it was loaded. Give the value in constants= when you load the model"
        )
    # Only the file's names mean the same in both programs.
    in_file = {own: name for name, own in reversed(program.file_names.items())}
    fetched = [each.name for each in fetched_variables(program.global_block(), fetch_list)]
    if generated := [name for name in fetched if name not in in_file]:
        raise ValueError(
            f"cannot fetch {generated[0]!r}, which the model's file does not name, while "
            f"{min(values)!r} is fed"
        )
    rest = {in_file.get(name, name): each for name, each in given.items() if name not in values}
    return import_with(values), rest, [in_file[name] for name in fetched]
