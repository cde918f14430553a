"""Dictionaries with a bound. A hit stays a plain look-up, so the oldest entry goes, not the least used."""

import threading
from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")

_lock = threading.RLock()


def remember(cache: dict[Key, Entry], key: Key, entry: Entry, bound: int) -> Entry:
    with _lock:
        cache[key] = entry
        if len(cache) > bound:
            # Another thread may be clearing it.
            cache.pop(next(iter(list(cache)[:1]), key), None)
    return entry
