"""Where packing puts each element of a matrix, and the way back."""

from typing import NamedTuple

from oarlock.graph.dtypes import DType
from oarlock.kernels.context import HostArray


class PanelLayout(NamedTuple):
    """The CPU's `PackedLayout`.

    Each block of `block_depth` rows is a run of panels, and each panel is [rows, panel_width] in row-major
    order. The last block may be short, and the last panel of each block is padded.
    """

    dtype: DType
    depth: int
    columns: int
    is_column_major: bool  # Of the matrix before it is packed.
    block_depth: int
    panel_width: int

    @property
    def element_count(self) -> int:
        return self.depth * self.columns

    def unpack(self, packed: HostArray, into: HostArray) -> None:
        depth, columns, width = self.depth, self.columns, self.panel_width
        matrix = into.reshape(columns, depth).T if self.is_column_major else into.reshape(depth, columns)
        whole, rest = divmod(columns, width)
        padded = (whole + bool(rest)) * width
        for start in range(0, depth, self.block_depth):
            rows = matrix[start : start + self.block_depth]
            panels = packed[start * padded : (start + len(rows)) * padded].reshape(-1, len(rows), width)
            # Splitting one axis in two always gives a view.
            rows[:, : columns - rest].reshape(len(rows), whole, width)[...] = panels[:whole].swapaxes(0, 1)
            rows[:, columns - rest :] = panels[-1, :, :rest]
