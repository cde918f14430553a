"""Generated names: `linear_0`, `linear_1` and so on."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class UniqueNameGenerator:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.counts: Counter[str] = Counter()

    def __call__(self, key: str) -> str:
        with _lock:
            self.counts[key] += 1
            return f"{self._prefix}{key}_{self.counts[key] - 1}"


_lock = threading.Lock()
_shared = UniqueNameGenerator()
_generator: ContextVar[UniqueNameGenerator] = ContextVar("name generator", default=_shared)


def generate(key: str) -> str:
    return _generator.get()(key)


def checkpoint() -> Callable[[], None]:
    """A function that makes the names generated from now until its call come up again."""
    generator = _generator.get()
    counts = generator.counts.copy()
    return lambda: setattr(generator, "counts", counts)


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
