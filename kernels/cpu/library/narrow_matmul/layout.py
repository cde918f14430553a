"""Where packing puts each element of a narrow matrix, and the way back. Importing this does not load LLVM."""

from typing import NamedTuple

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import PackNarrow
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.context import HostArray

# The columns of a panel.
PANEL = 16


def field_shifts(bits: int) -> list[int]:
    """Where each of a word's integers lies, in order of depth.

    Four that follow each other have the same place in its four bytes, as a dot product of bytes needs them.
    """
    return [8 * byte + within for within in range(0, 8, bits) for byte in range(4)]


class NarrowLayout(NamedTuple):
    """The `PackedLayout` of a `PackNarrow`: panels of [steps, PANEL] in row-major order.

    A step has an element for each column, or with `fields` a 32-bit word of that column's next integers.
    What lies past the last row or column repeats it.
    """

    dtype: DType
    shape: tuple[int, ...]
    is_column_major: bool  # Of the matrix before it is packed.
    fields: tuple[int, int] | None

    @staticmethod
    def of(call: PackNarrow) -> "NarrowLayout":
        matrix = call.matrix
        return NarrowLayout(
            matrix.dtype, SizeValues({}).of(matrix.shape), not matrix.is_contiguous, call.fields
        )

    @property
    def element_count(self) -> int:
        return self.shape[0] * self.shape[1]

    def _extent(self, axis: int) -> int:
        return self.shape[axis] * (8 // self.fields[1] if self.fields and self.fields[0] == axis else 1)

    @property
    def panels(self) -> int:
        return -(-self._extent(1) // PANEL)

    @property
    def steps(self) -> int:
        return -(-self._extent(0) * self.fields[1] // 32) if self.fields else self.shape[0]

    @property
    def packed_size(self) -> int:
        return self.panels * self.steps * PANEL * (4 if self.fields else 1)

    def unpack(self, packed: HostArray, into: HostArray) -> None:
        matrix = into.reshape(self.shape[::-1]).T if self.is_column_major else into.reshape(self.shape)
        panels = (packed.view(np.uint32) if self.fields else packed).reshape(self.panels, self.steps, PANEL)
        elements = panels.swapaxes(0, 1).reshape(self.steps, -1)
        if self.fields:
            axis, bits = self.fields
            fields = [(elements >> shift).astype(np.uint8) & (2**bits - 1) for shift in field_shifts(bits)]
            numbers = np.stack(fields, 1).reshape(-1, elements.shape[1]).swapaxes(0, axis)
            parts = [numbers[each :: 8 // bits] << each * bits for each in range(8 // bits)]
            elements = np.bitwise_or.reduce(parts).swapaxes(0, axis)
        matrix[...] = elements[: self.shape[0], : self.shape[1]]
