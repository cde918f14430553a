"""Where packing puts each element of a matrix, and the way back."""

from typing import NamedTuple

from oarlock.graph.dtypes import DType
from oarlock.kernels.context import HostArray


class PanelLayout(NamedTuple):
    """The CPU's `PackedLayout`.

    Each block of `block_depth` rows is a run of panels, and each panel is [steps, panel_width, step_depth] in
    row-major order. The last block may be short, and the last panel of each block is padded.
    """

    dtype: DType
    depth: int
    columns: int
    is_column_major: bool  # Of the matrix before it is packed.
    block_depth: int
    panel_width: int
    step_depth: int = 1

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
            block, steps = packed[start * padded : (start + len(rows)) * padded], len(rows) // self.step_depth
            panels = block.reshape(-1, steps, width, self.step_depth).transpose(1, 3, 0, 2)
            # Splitting one axis in two always gives a view.
            rows = rows.reshape(steps, self.step_depth, columns)
            rows[..., : columns - rest].reshape(*rows.shape[:2], whole, width)[...] = panels[:, :, :whole]
            rows[..., columns - rest :] = panels[:, :, -1, :rest]
