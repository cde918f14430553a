"""Declaring a program's inputs."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from oarlock.arguments import as_integer, as_sequence
from oarlock.framework import dtype_or_default
from oarlock.graph import builder
from oarlock.graph.program import Variable


def data(name: str, shape: Sequence[SupportsIndex | None], dtype: Any = None, lod_level: int = 0) -> Variable:
    """A variable that each run is fed. A size of None or -1 may differ from run to run.

    With a `lod_level` it is fed sequences, and its first size, which counts their rows, always may.
    Declaring the same input again gives the same variable.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"static.data takes a name first, as in data('x', [None, 8]), but got {name!r}")
    sizes = [
        -1 if size is None else as_integer(size, f"each size of {name!r}") for size in as_sequence(shape)
    ]
    if any(size < -1 for size in sizes):
        raise ValueError(f"a size must be 0 or more, or None or -1 if unknown, but {name!r} has {sizes}")
    levels = as_integer(lod_level, "lod_level")
    if levels < 0 or (levels and not sizes):
        raise ValueError(
            f"lod_level must be 0 or more, and a LoD needs rows, but {name!r} has {levels} and shape {sizes}"
        )
    if levels:
        sizes[0] = -1
    dtype, earlier = dtype_or_default(dtype), builder.default_main_program().global_block().vars.get(name)
    wanted = (True, sizes, dtype, levels)
    if (
        earlier is not None
        and (earlier.is_data, list(earlier.shape), earlier.dtype, earlier.lod_level) == wanted
    ):
        return earlier
    return builder.declare_data(name, [None if size == -1 else size for size in sizes], dtype, levels)
