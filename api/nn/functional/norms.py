"""Normalization, as functions. A 16-bit input is computed in float32."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import SupportsIndex

from oarlock.arguments import Axes, Tensor, as_integer, as_integers, as_number, as_variable, refuse
from oarlock.graph import builder
from oarlock.graph.builder import append_op, apply, cast_to, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOAT64, FLOATS
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.norms import statistics_dtype
from oarlock.graph.program import Variable
from oarlock.graph.sizes import floor_divide, normalize_axis, same_shape, same_size
from oarlock.nn.functional.formats import channel_axis
from oarlock.tensor.arranging import pad_axes

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "normalize",
    "rms_norm",
]


def _as_floats(x: Tensor) -> Variable:
    x = as_variable(x)
    require_dtype(x.meta, FLOATS)
    return x


def _widened(x: Variable) -> Variable:
    return cast_to(x, statistics_dtype(x.dtype))


def _as_wide_as(x: Variable, *parameters: Tensor | None) -> Variable:
    """`x` in float64 if a parameter is, so that only the result is rounded to the input's dtype."""
    return (
        cast_to(x, FLOAT64) if any(getattr(each, "dtype", x.dtype) == FLOAT64 for each in parameters) else x
    )


def _parameter(given: Tensor | None, what: str, x: Variable) -> Variable | None:
    return None if given is None else cast_to(as_variable(given, what), statistics_dtype(x.dtype))


def _mean(x: Variable, axes: Sequence[int]) -> Variable:
    return apply("mean", x, axes=tuple(axes), keepdim=True)


def _with_last_sizes(x: Variable, normalized_shape: Axes) -> tuple[Variable, tuple[int, ...]]:
    sizes = as_integers(normalized_shape, "each size in normalized_shape")
    if not sizes or not same_shape(x.meta.shape[-len(sizes) :], sizes):
        raise ValueError(f"normalized_shape is {list(sizes)}, which must be the last sizes of {x!r}")
    if -1 in x.shape[-len(sizes) :]:
        shape = (*(size_of(x, axis) for axis in range(x.ndim - len(sizes))), *sizes)
        x = apply("require_shape", x, shape=shape, rule="the input must end with normalized_shape")
    return x, sizes


def _per_element(given: Tensor | None, what: str, x: Variable, sizes: tuple[int, ...]) -> Variable | None:
    """A weight or a bias in the normalized shape. Paddle keeps them flat."""
    parameter = _parameter(given, what, x)
    if parameter is None or parameter.meta.shape == sizes:
        return parameter
    if not same_shape(parameter.meta.shape, (math.prod(sizes),) if parameter.ndim == 1 else sizes):
        raise ValueError(f"{what} must have an element for each of {list(sizes)}, but it is {parameter!r}")
    return apply("reshape", parameter, shape=sizes)


def layer_norm(
    x: Tensor,
    normalized_shape: Axes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-05,
    name: str | None = None,
) -> Variable:
    """Gives mean 0 and variance 1 along the last axes. `weight` and `bias` have their shape, or are flat."""
    given = _as_floats(x)
    x, sizes = _with_last_sizes(_as_wide_as(given, weight, bias), normalized_shape)
    inputs = [x, _per_element(weight, "weight", x, sizes), _per_element(bias, "bias", x, sizes)]
    attributes = {"axis": x.ndim - len(sizes), "epsilon": float(as_number(epsilon, "epsilon"))}
    return cast_to(append_op("layer_norm", inputs, attributes).outputs[0], given.dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: Axes,
    weight: Tensor | None = None,
    eps: float = 1e-05,
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """Divides by the root mean square along the last axes. As in Paddle, it also returns 1 over that."""
    x, sizes = _with_last_sizes(_as_floats(input), normalized_shape)
    wide, axes = _widened(x), tuple(range(x.ndim - len(sizes), x.ndim))
    factor = apply("rsqrt", _mean(apply("square", wide), axes) + as_number(eps, "eps"))
    scale, y = _per_element(weight, "weight", _as_wide_as(x, weight), sizes), wide * factor
    return cast_to(y if scale is None else y * scale, x.dtype), apply("squeeze", factor, axes=axes)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Variable = 0.9,
    epsilon: float = 1e-05,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    name: str | None = None,
) -> Variable:
    """In training it uses the batch's statistics, and moves the running ones `1 - momentum` towards them.

    The running variance is the biased one. `use_global_stats` overrides both `training` and a test clone.
    """
    given = _as_floats(x)
    x = _as_wide_as(given, weight, bias, running_mean, running_var)
    momentum = momentum if isinstance(momentum, Variable) else as_number(momentum, "momentum")
    is_test = not training if use_global_stats is None else bool(use_global_stats)
    if is_test and (running_mean is None or running_var is None):
        raise ValueError("outside training, batch_norm needs running_mean and running_var")
    inputs = [x, _parameter(weight, "weight", x), _parameter(bias, "bias", x)]
    if is_test or use_global_stats is None:
        inputs += [_parameter(running_mean, "running_mean", x), _parameter(running_var, "running_var", x)]
    attributes = {
        "axis": channel_axis(x, data_format),
        "epsilon": float(as_number(epsilon, "epsilon")),
        "is_test": is_test,
    }
    y, *statistics = append_op("batch_norm", inputs, attributes).outputs
    with builder.building(role="optimize"):
        for running, latest in zip((running_mean, running_var), statistics, strict=True):
            if not is_test and isinstance(running, Variable):
                # An empty batch has no statistics to learn from.
                average = choose(x.size > 0, running * momentum + latest * (1 - momentum), running)
                append_op("assign", [cast_to(average, running.dtype)], {}, outputs=[running])
    return cast_to(y, given.dtype)


def _normalized_in_groups(
    x: Variable, groups: int | None, weight: Tensor | None, bias: Tensor | None, epsilon: float, axis: int
) -> Variable:
    """Group norm, or instance norm if `groups` is None.

    Only the per-channel means are regrouped, so the input keeps its layout.
    """
    pixels = [other for other in range(1, x.ndim) if other != axis]

    def group_mean(terms: Variable) -> Variable:
        means = _mean(terms, pixels)
        if groups is None:
            return means
        rows = apply("reshape", apply("squeeze", means, axes=pixels), shape=(0, groups, -1))
        return apply("reshape_like", apply("expand", _mean(rows, [2]), shape=builder.shape_of(rows)), means)

    def per_channel(given: Tensor, what: str) -> Variable:
        values = as_variable(given, what)
        if not same_shape(values.meta.shape, x.meta.shape[axis : axis + 1]):
            raise ValueError(f"{what} must have an element for each channel of {x!r}, but it is {values!r}")
        values = cast_to(values, wide.dtype)
        return apply("unsqueeze", values, axes=tuple(range(1, x.ndim - axis)))

    wide = _widened(_as_wide_as(x, weight, bias))
    centred = wide - group_mean(wide)
    factor = apply("rsqrt", group_mean(apply("square", centred)) + as_number(epsilon, "epsilon"))
    y = centred * (factor if weight is None else factor * per_channel(weight, "weight"))
    return cast_to(y if bias is None else y + per_channel(bias, "bias"), x.dtype)


def group_norm(
    x: Tensor,
    num_groups: SupportsIndex,
    epsilon: float = 1e-05,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Gives each group of neighbouring channels, in each sample, mean 0 and variance 1."""
    x, groups = _as_floats(x), as_integer(num_groups, "num_groups")
    axis = channel_axis(x, data_format)
    if groups < 1 or not same_size(floor_divide(x.meta.shape[axis], groups) * groups, x.meta.shape[axis]):
        raise ValueError(f"the {x.shape[axis]} channels of {x!r} do not divide into {groups} groups")
    return _normalized_in_groups(x, groups, weight, bias, epsilon, axis)


def instance_norm(
    x: Tensor,
    running_mean: None = None,
    running_var: None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-05,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Gives each channel of each sample mean 0 and variance 1. It keeps no running statistics."""
    stored = {"running_mean": running_mean, "running_var": running_var}
    refuse("instance_norm", "use batch_norm", **stored, **{"use_input_stats=False": not use_input_stats})
    x = _as_floats(x)
    return _normalized_in_groups(x, None, weight, bias, eps, channel_axis(x, data_format))


def normalize(
    x: Tensor,
    p: float = 2,
    axis: SupportsIndex = 1,
    epsilon: float = 1e-12,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """`x` over its `p`-norm along `axis`, or over `epsilon` if that is larger."""
    x, p = _as_floats(x), as_number(p, "p")
    if not p > 0:
        raise ValueError(f"p must be positive, but it is {p}")
    wide, axes = _widened(x), (normalize_axis(as_integer(axis, "axis"), x.ndim),)
    if p == math.inf:
        norm = apply("max", abs(wide), axes=axes, keepdim=True)
    else:
        powers = apply("square", wide) if p == 2 else abs(wide) ** p
        total = apply("sum", powers, axes=axes, keepdim=True)
        # The root has no slope at 0.
        positive = choose(total == 0, 1, total)
        norm = choose(total == 0, 0, apply("sqrt", positive) if p == 2 else positive ** (1 / p))
    y = cast_to(wide / builder.elementwise("maximum", norm, as_number(epsilon, "epsilon")), x.dtype)
    return y if out is None else append_op("assign", [y], {}, outputs=[out]).outputs[0]


def local_response_norm(
    x: Tensor,
    size: SupportsIndex,
    alpha: float = 0.0001,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """`x / (k + alpha * mean of the squares of `size` neighbouring channels) ** beta`."""
    x, count = _as_floats(x), as_integer(size, "size")
    if count < 1:
        raise ValueError(f"size must be at least 1, but it is {count}")
    wide, axis = _widened(x), channel_axis(x, data_format)
    margins = [(count // 2, (count - 1) // 2) if other == axis else (0, 0) for other in range(x.ndim)]
    squares = pad_axes(apply("square", wide), margins, "constant", 0.0)
    neighbours = (
        apply("slice", squares, axis=axis, start=start, end=start + 1 - count or None, step=1)
        for start in range(count)
    )
    energy = functools.reduce(operator.add, neighbours) * (as_number(alpha, "alpha") / count)
    return cast_to(wide / (energy + as_number(k, "k")) ** as_number(beta, "beta"), x.dtype)
