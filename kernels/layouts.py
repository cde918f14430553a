"""An array always has its logical shape. A channels-last one is a transposed view of row-major memory."""

from oarlock.graph.meta import FROM_CHANNELS_LAST, TO_CHANNELS_LAST, TensorMeta
from oarlock.kernels.context import Array


def as_logical(memory: Array, meta: TensorMeta) -> Array:
    return memory.transpose(FROM_CHANNELS_LAST) if meta.channels_last else memory


def as_memory(array: Array, meta: TensorMeta) -> Array:
    return array.transpose(TO_CHANNELS_LAST) if meta.channels_last else array
