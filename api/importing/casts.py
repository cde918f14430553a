"""The cast of ONNX's and Paddle's runtimes."""

import numpy as np

from oarlock import tensor
from oarlock.graph.builder import cast_to
from oarlock.graph.dtypes import FLOATS, INT32, INT64, INTEGERS, UINT64, DType, promote
from oarlock.graph.program import Variable


def wrapping_cast(x: Variable, dtype: DType) -> Variable:
    """Differs from our cast, which saturates, only for a float that does not fit an integer type.

    The runtimes leave that to the processor, and this is what x86-64 does. NaN, and a float beyond int32 or
    int64, becomes the type's lowest value. A narrower type takes the low bits of the int32, and uint32 those
    of the int64. For uint64, on which processors differ, a negative number wraps and a large one saturates.
    """
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x if x.dtype == dtype else x.astype(dtype)
    if dtype == UINT64:
        return tensor.where(x < 0, x.astype(INT64).astype(UINT64), x.astype(UINT64))
    wide = promote(dtype, INT32)
    lowest = np.iinfo(wide).min
    return cast_to(tensor.where(x < -float(lowest), x.astype(wide), lowest), dtype)
