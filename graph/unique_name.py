"""Generated names: `linear_0`, `linear_1` and so on."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from oarlock.graph.builder import default_main_program
from oarlock.graph.support.locks import new_lock


class UniqueNameGenerator:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.counts: Counter[str] = Counter()
        # For each key: the thread that took the last name, and since which count it has taken them all.
        self._takers: dict[str, tuple[int, int]] = {}

    def __call__(self, key: str) -> str:
        with _lock:
            thread, count = threading.get_ident(), self.counts[key]
            if key not in self._takers or self._takers[key][0] != thread:
                self._takers[key] = (thread, count)
            self.counts[key] = count + 1
            return f"{self._prefix}{key}_{count}"

    def take_back(self, counts: Counter[str]) -> None:
        """Rewinds to earlier `counts`, but not past a name that another thread has taken."""
        with _lock:
            for key, (thread, since) in self._takers.items():
                if thread == threading.get_ident():
                    self.counts[key] = max(counts[key], since)


_lock = new_lock()
_shared = UniqueNameGenerator()
_generator: ContextVar[UniqueNameGenerator] = ContextVar("name generator", default=_shared)


def generate(key: str) -> str:
    """The next name for `key`. In a loaded model's program, the names that its file has are skipped."""
    generator, program = _generator.get(), default_main_program()
    while program.is_from_file(name := generator(key)):
        pass
    return name


def checkpoint() -> Callable[[], None]:
    """Returns a function that frees, for reuse, the names that this thread has generated since."""
    generator = _generator.get()
    with _lock:
        counts = generator.counts.copy()
    return lambda: generator.take_back(counts)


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
