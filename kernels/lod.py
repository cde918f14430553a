"""A LoD on the host: for each level, the offsets at which its sequences begin, and then their end."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.kernels.context import HostArray

Offsets: TypeAlias = tuple[HostArray, ...]


def _shown(level: HostArray) -> str:
    return np.array2string(level, separator=", ", threshold=12)


def _integer_levels(levels: Any, what: str) -> list[HostArray]:
    problem = f"{what} must be a list with a list of integers for each level, as in [[...]]"
    try:
        arrays = [np.array(level) for level in levels]
    except (TypeError, ValueError):
        raise TypeError(f"{problem}, but got {levels!r}") from None
    for array in arrays:
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"{problem}, but one level is {_shown(array)}")
    return [array.astype(np.int64) for array in arrays]


def checked_offsets(lod: Any) -> Offsets:
    """A copy of `lod`, checked for everything but the number of rows that it covers."""
    levels = _integer_levels(lod, "a LoD")
    for index, level in enumerate(levels):
        if not level.size or level[0] != 0 or (level[1:] < level[:-1]).any():
            raise ValueError(
                f"a LoD's offsets must start at 0 and never decrease, but level {index} is {_shown(level)}"
            )
        if index and levels[index - 1][-1] != level.size - 1:
            raise ValueError(
                f"level {index - 1} of the LoD covers {levels[index - 1][-1]} sequences, but level {index} "
                f"has {level.size - 1}"
            )
    return tuple(levels)


def offsets_of_lengths(lengths: Any) -> Offsets:
    levels = _integer_levels(lengths, "the sequence lengths")
    for index, level in enumerate(levels):
        if (level < 0).any():
            raise ValueError(f"a sequence's length cannot be negative, but level {index} is {_shown(level)}")
    return checked_offsets([np.concatenate(([0], np.cumsum(level))) for level in levels])


def covers(offsets: Offsets, shape: Sequence[int]) -> bool:
    return not offsets or (len(shape) > 0 and int(offsets[-1][-1]) == shape[0])


def require_cover(offsets: Offsets, shape: Sequence[int], what: str) -> None:
    if not covers(offsets, shape):
        raise ValueError(
            f"the sequences of {what} have {offsets[-1][-1]} rows in all, but its shape is {list(shape)}"
        )


def level_part(offsets: HostArray, part: str) -> HostArray:
    """One level in the form that `part` names: a field of `graph.kinds.Level`."""
    if part == "starts":
        return offsets[:-1]
    lengths = offsets[1:] - offsets[:-1]
    if part == "owners":
        return np.repeat(np.arange(lengths.size, dtype=np.int64), lengths)
    return lengths if part == "lengths" else np.asarray(lengths.max(initial=0))
