"""Generated names: `linear_0`, `linear_1` and so on."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class UniqueNameGenerator:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    def __call__(self, key: str) -> str:
        return f"{self._prefix}{key}_{next(self._counters[key])}"


_shared = UniqueNameGenerator()
_generator: ContextVar[UniqueNameGenerator] = ContextVar("name generator", default=_shared)


def generate(key: str) -> str:
    return _generator.get()(key)


def switch(new_generator: UniqueNameGenerator | None = None) -> UniqueNameGenerator:
    """Starts counting afresh, or from `new_generator`, in this thread. Returns the generator it replaces."""
    previous = _generator.get()
    _generator.set(new_generator or UniqueNameGenerator())
    return previous


@contextmanager
def guard(new_generator: UniqueNameGenerator | str | None = None) -> Iterator[None]:
    """Counts afresh inside the `with` block. A string becomes the prefix of every name."""
    previous = switch(UniqueNameGenerator(new_generator) if isinstance(new_generator, str) else new_generator)
    try:
        yield
    finally:
        switch(previous)
