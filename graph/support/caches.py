"""Bounded caches. They evict the oldest entry and not the least used, so a hit is a plain look-up."""

from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


def remember(cache: dict[Key, Entry], key: Key, entry: Entry, bound: int) -> Entry:
    cache[key] = entry
    if len(cache) > bound:
        # Other threads may be changing it, so this works on a copy of the keys.
        for oldest in list(cache)[:-bound]:
            cache.pop(oldest, None)
    return entry
