"""A .pdparams or .pdopt file, or anything else that `paddle.save` pickled."""

import math
import reprlib
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.paddle_files.pickled_arrays import checked_shape
from oarlock.paddle_files.pickles import read_pickle

# Protocols 2 and 3 cannot hold 4 GiB of bytes, so Paddle writes an array of over 1 GiB in flat slices.
_SLICED = "UnpackBigParamInfor@@"


def read_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        saved = read_pickle(file)
    if isinstance(saved, dict) and _SLICED in saved:
        _join_slices(saved, saved.pop(_SLICED))
    return saved


def _join_slices(saved: dict[Any, Any], sliced: Any) -> None:
    if not isinstance(sliced, dict):
        raise ValueError(f"its {_SLICED} is not a dict")
    # By identity, since a slice that is used twice would let a small file fill the memory.
    unused = {id(each) for each in saved.values() if isinstance(each, np.ndarray) and each.ndim == 1}
    for name, entry in sliced.items():
        damaged = ValueError(f"the slices of {reprlib.repr(name)} are missing or do not make up its shape")
        if not (isinstance(entry, dict) and isinstance(entry.get("slices"), list)):
            raise damaged
        shape, slices = checked_shape(entry.get("OriginShape")), []
        for key in entry["slices"]:
            if not isinstance(key, str) or id(saved.get(key)) not in unused:
                raise damaged
            slices.append(saved.pop(key))
            unused.remove(id(slices[-1]))
        if len({each.dtype for each in slices}) != 1 or sum(map(len, slices)) != math.prod(shape):
            raise damaged
        saved[name] = np.concatenate(slices).reshape(shape)
