"""SelectedRows, as a run returns it with `return_numpy=False`."""

from typing import Any

import numpy as np

from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.kernels.context import HostArray
from oarlock.kernels.tensor import Tensor


class SelectedRows:
    """Some rows of a tensor. Rows may repeat, and then add up. `numpy.array(x)` gives the dense tensor.

    In the result of a test such as `isfinite`, the other rows are `absent`, and any repeat can overrule that.
    """

    def __init__(self, rows: Tensor, values: Tensor, height: int, absent: bool = False) -> None:
        self._rows, self._values, self._height, self._absent = rows, values, height, absent

    def rows(self) -> list[int]:
        return [int(row) for row in self._rows.numpy()]

    def height(self) -> int:
        return self._height

    def get_tensor(self) -> Tensor:
        """The values, with a row for each of `rows()`."""
        return self._values

    def numpy(self) -> HostArray:
        values = self._values.numpy()
        dense = np.full(
            (self._height, *values.shape[1:]),
            self._absent,
            FLOAT32 if values.dtype in HALVES else values.dtype,
        )
        # Booleans add up by "or".
        combine: np.ufunc = np.logical_and if self._absent else np.add
        with np.errstate(all="ignore"):
            combine.at(dense, self._rows.numpy(), values.astype(dense.dtype, copy=False))
            return dense.astype(values.dtype, copy=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("SelectedRows is read by making the dense tensor, which is a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"SelectedRows(height {self._height}, values {self._values!r})"
