"""Passing a process's import aliases on to the children that `multiprocessing` starts."""

import multiprocessing.forkserver
import multiprocessing.spawn
from collections.abc import Callable
from typing import Any


class _CalledWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, ()


def call_in_children(function: Callable[[], None]) -> None:
    """Spawned children call the function, as they unpickle their preparation data before the script.

    An environment variable would also reach unrelated programs that the script runs.
    """
    preparation_data = multiprocessing.spawn.get_preparation_data

    def with_call(name: str) -> dict[str, Any]:
        return {**preparation_data(name), function.__module__: _CalledWhenUnpickled(function)}

    multiprocessing.spawn.get_preparation_data = with_call
    # The fork server itself gets no such data, so it must not import the script as it does by default.
    multiprocessing.forkserver.set_forkserver_preload([])
