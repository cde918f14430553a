"""Dropout. In a program made by `clone(for_test=True)`, each acts as if `training` were false."""

from collections.abc import Iterable

from oarlock.arguments import Axes, Tensor, as_integers, as_number, as_variable, refuse
from oarlock.graph.builder import apply, full, shape_of
from oarlock.graph.ops.random import next_key
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.nn.functional.formats import as_batch, is_channels_last

__all__ = ["alpha_dropout", "dropout", "dropout2d", "dropout3d"]

# What SELU gives for a very negative input.
_SATURATION = -1.7580993408473766


def _as_probability(p: float) -> float:
    probability = float(as_number(p, "p"))
    if not 0 <= probability <= 1:
        raise ValueError(f"p is a probability, so it must be from 0 to 1, but it is {p}")
    return probability


def _drop(
    x: Variable, key: Variable | None, p: float, axes: Iterable[int], scale: float, test_scale: float
) -> Variable:
    return apply(
        "dropout", x, key, p=p, axes=tuple(axes), scale=scale, test_scale=test_scale, is_test=key is None
    )


def dropout(
    x: Tensor,
    p: float = 0.5,
    axis: Axes | None = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    name: str | None = None,
) -> Variable:
    """Zeroes each element with probability `p`. Given an `axis`, it zeroes whole slices across the others.

    "upscale_in_train" divides the rest by `1 - p`; "downscale_in_infer" multiplies by that when not training.
    """
    refuse("dropout", "use the result", inplace=inplace)
    x, p = as_variable(x), _as_probability(p)
    if mode not in ("upscale_in_train", "downscale_in_infer"):
        raise ValueError(f"mode must be 'upscale_in_train' or 'downscale_in_infer', but it is {mode!r}")
    listed = range(x.ndim) if axis is None else as_integers(axis, "axis")
    axes = sorted({normalize_axis(each, x.ndim) for each in listed})
    scales = (1.0, 1 - p) if mode == "downscale_in_infer" else (1 / (1 - p) if p < 1 else 0.0, 1.0)
    if p == 0:
        return x
    return _drop(x, next_key() if training else None, p, axes, *scales)


def _drop_channels(x: Tensor, p: float, training: bool, data_format: str, dimensions: int) -> Variable:
    channels = -1 if is_channels_last(data_format, dimensions) else 1
    return dropout(as_batch(x, dimensions), p, (0, channels), training)


def dropout2d(
    x: Tensor, p: float = 0.5, training: bool = True, data_format: str = "NCHW", name: str | None = None
) -> Variable:
    """Zeroes whole channels of each image."""
    return _drop_channels(x, p, training, data_format, 2)


def dropout3d(
    x: Tensor, p: float = 0.5, training: bool = True, data_format: str = "NCDHW", name: str | None = None
) -> Variable:
    """Zeroes whole channels of each volume."""
    return _drop_channels(x, p, training, data_format, 3)


def alpha_dropout(x: Tensor, p: float = 0.5, training: bool = True, name: str | None = None) -> Variable:
    """Dropout for SELU networks: an input of mean 0 and variance 1 keeps both."""
    x, p = as_variable(x), _as_probability(p)
    if not training or p == 0:
        return x
    scale = ((1 - p) * (1 + p * _SATURATION**2)) ** -0.5 if p < 1 else 0.0
    dropped, key, axes = scale * _SATURATION * (1 - p), next_key(), range(x.ndim)
    # The second dropout makes the same choices as the first, and in a test it cancels `dropped`.
    shift = _drop(full(shape_of(x), 1, x.dtype), key, p, axes, -scale * _SATURATION, -dropped) + dropped
    return _drop(x, key, p, axes, scale, 1.0) + shift
