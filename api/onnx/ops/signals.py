"""Fourier transforms, as matmuls with the DFT matrix. A complex number is a last axis of two reals."""

import math
from typing import Any

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import FLOAT64
from oarlock.graph.indexing import smaller
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.importing.shapes import only_entry
from oarlock.importing.values import integers
from oarlock.nn.functional.resampling import as_real, column, numbers
from oarlock.onnx.reading import TensorProto, dtype_of
from oarlock.onnx.table import imports
from oarlock.tensor.elementwise import widened

# A matrix has the square of this many elements.
_LONGEST = 8192


def _transformed(x: Variable, length: Any, inverse: bool, onesided: bool) -> Variable:
    """The DFT along the last axis but one, which is cut or padded with zeros to fit `length`."""
    (parts,) = integers(tensor.shape(x)[-1], "a last axis whose size is")
    if parts not in (1, 2) or (isinstance(length, int) and length < 1):
        raise ValueError(f"it needs a last axis of size 1 or 2 and a positive length, but has {x.meta}")
    if isinstance(length, int) and length > _LONGEST:
        raise NotImplementedError(f"a length above {_LONGEST}")
    half, is_to_real = length // 2 + 1, inverse and onesided
    reads = smaller(size_of(x, -2), half if is_to_real else length)
    sources, targets = column(numbers(reads)), numbers(half if onesided and not inverse else length)
    angles = (
        (sources * targets % length).astype(FLOAT64) * (math.tau if inverse else -math.tau) / as_real(length)
    )
    cos, sin = apply("cos", angles), apply("sin", angles)
    rows = [[cos], [-sin]] if is_to_real else [[cos, sin], [-sin, cos]]
    matrix = tensor.stack([tensor.stack(row, -1) for row in rows[:parts]], 1)
    if is_to_real:
        # A frequency stands for its mirror image too, unless it is its own.
        matrix = matrix * tensor.unsqueeze(1 + (2 * sources % length != 0).astype(FLOAT64), [2, 3])
    signal = tensor.flatten(widened(x)[..., :reads, :], -2)
    matrix = cast_to(matrix / as_real(length) if inverse else matrix, signal.dtype)
    result = signal @ tensor.flatten(tensor.flatten(matrix, 2), 0, 1)
    return cast_to(tensor.unflatten(result, -1, [size_of(targets, 0), len(rows[0])]), x.dtype)


@imports("DFT")
def dft_by_attribute(
    x: Variable,
    length: Variable | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Variable:
    if (axis := normalize_axis(axis, x.ndim)) == x.ndim - 1:
        raise ValueError("the last axis holds real and imaginary parts, and cannot be transformed")
    usual = 2 * (size_of(x, axis) - 1) if inverse and onesided else size_of(x, axis)
    count = usual if length is None else only_entry(length, "a length")
    return tensor.moveaxis(_transformed(tensor.moveaxis(x, axis, -2), count, inverse, onesided), -2, axis)


@imports("DFT", since=20)
def dft(
    x: Variable,
    length: Variable | None = None,
    axis: Variable | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Variable:
    (chosen,) = (-2,) if axis is None else integers(axis, "an axis")
    return dft_by_attribute(x, length, axis=chosen, inverse=inverse, onesided=onesided)


@imports("STFT")
def stft(
    signal: Variable,
    step: Variable,
    window: Variable | None = None,
    length: Variable | None = None,
    *,
    onesided: bool = True,
) -> Variable:
    # PyTorch leaves out the last axis of a real signal, and ONNX Runtime accepts that.
    signal = signal.unsqueeze(-1) if signal.ndim == 2 else signal
    if signal.ndim != 3:
        raise ValueError(f"the signal must be [batch, length, 1 or 2], but it is {signal.meta}")
    hop, usual = only_entry(step, "a step"), size_of(signal, 1) if window is None else size_of(window, 0)
    count = usual if length is None else only_entry(length, "a length")
    starts = tensor.arange(0, size_of(signal, 1) - count + 1, hop)
    frames = apply("gather", signal, column(starts) + numbers(count), axis=1)
    return _transformed(frames if window is None else frames * column(window), count, False, onesided)


@imports("MelWeightMatrix")
def mel_weight_matrix(
    bands: Variable,
    length: Variable,
    rate: Variable,
    lowest: Variable,
    highest: Variable,
    *,
    output_datatype: int = TensorProto.FLOAT,
) -> Variable:
    """A triangle for each band. Their corners are evenly spaced in mels, and rounded down to whole bins."""
    count, size = only_entry(bands, "a number of bands") + 2, only_entry(length, "a length")
    low, high = (apply("log1p", each.astype(FLOAT64) / 700) for each in (lowest, highest))
    hertz = 700 * apply("expm1", numbers(count, FLOAT64) * (high - low) / as_real(count) + low)
    corners = apply("floor", as_real(size + 1) * hertz / rate.astype(FLOAT64))
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = column(numbers(size // 2 + 1, FLOAT64))
    width = tensor.maximum(tensor.where(bins < peak, peak - left, right - peak), full((), 1, FLOAT64))
    return tensor.maximum(1 - abs(bins - peak) / width, 0).astype(dtype_of(output_datatype))
