"""Layers for LoD tensors. They act on the innermost sequences, and are gathers by the LoD's parts."""

from typing import Any

from oarlock import tensor
from oarlock.arguments import as_integer, as_variable, refuse
from oarlock.fluid.layers.activation import activated
from oarlock.graph import unique_name
from oarlock.graph.builder import apply, size_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.kinds import Level
from oarlock.graph.program import Variable
from oarlock.lod import to_dense
from oarlock.nn import calls
from oarlock.nn.functional import sequence_mask
from oarlock.nn.parameters import Attribute, new_parameter
from oarlock.optimizer.settings import count
from oarlock.static.sequences import sequence_first_step, sequence_last_step, sequence_pool

__all__ = [
    "sequence_conv",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_first_step",
    "sequence_last_step",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_reverse",
    "sequence_softmax",
]


def _level(x: Variable) -> Level:
    return Level(*(apply("lod_part", x, part=part) for part in Level._fields))


def _spans(x: Variable) -> tuple[Variable, Variable, Variable]:
    """For each row: its number, and where its sequence starts and ends."""
    level = _level(x)
    starts, ends = (
        tensor.gather(each, level.owners) for each in (level.starts, level.starts + level.lengths)
    )
    return apply("positions", level.owners, axis=0), starts, ends


def _exactly(sizes: list[Any], x: Variable, rule: str) -> Variable:
    return apply("require_shape", x, shape=tuple(sizes), rule=rule)


def sequence_conv(
    input: Variable,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: Attribute = None,
    param_attr: Attribute = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """A linear layer on a window that starts `padding_start` rows from each. Outside a sequence are zeros."""
    refuse("sequence_conv", filter_stride=filter_stride != 1, padding=not padding)
    x, width = as_variable(input), count(filter_size, "filter_size")
    if x.ndim != 2 or x.shape[1] < 0:
        raise ValueError(f"sequence_conv takes rows of a known number of features, but got {x!r}")
    first = -(width // 2) if padding_start is None else as_integer(padding_start, "padding_start")
    owner = name or unique_name.generate("sequence_conv")
    with calls.inside(owner):
        rows, starts, ends = (tensor.unsqueeze(each, 1) for each in _spans(x))
        window_rows = rows + tensor.arange(first, first + width, dtype=INT64)
        inside = tensor.where((window_rows >= starts) & (window_rows < ends), window_rows, -1)
        windows = tensor.flatten(apply("take_rows", to_dense(x), inside), 1)
        result = windows @ new_parameter(owner, [width * x.shape[1], num_filters], x.dtype, param_attr)
        if bias_attr is not False:
            result = result + new_parameter(owner, [num_filters], x.dtype, bias_attr, is_bias=True)
        return apply("lod_like", activated(result, act), x)


def sequence_expand_as(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """Repeats each row of `x` as often as its sequence of `y` has rows."""
    level, rows = _level(y), to_dense(x)
    sizes = [size_of(level.lengths, 0), *(size_of(rows, axis) for axis in range(1, rows.ndim))]
    checked = _exactly(sizes, rows, "x needs one row for each sequence of y")
    return apply("lod_like", tensor.gather(checked, level.owners), y)


def sequence_expand(x: Variable, y: Variable, ref_level: int = -1, name: str | None = None) -> Variable:
    """As `sequence_expand_as`."""
    if as_variable(x).lod_level or ref_level not in (-1, as_variable(y).lod_level - 1):
        raise NotImplementedError("sequence_expand supports only an x without LoD, and the last level of y")
    return sequence_expand_as(x, y)


def sequence_softmax(input: Variable, use_cudnn: bool = False, name: str | None = None) -> Variable:
    """Over the rows of each sequence."""
    powers = tensor.exp(input - sequence_expand_as(sequence_pool(input, "max").detach(), input))
    return powers / sequence_expand_as(sequence_pool(powers, "sum"), input)


def sequence_reverse(x: Variable, name: str | None = None) -> Variable:
    rows, starts, ends = _spans(x)
    return apply("lod_like", tensor.gather(to_dense(x), starts + ends - 1 - rows), x)


def sequence_pad(
    x: Variable, pad_value: Variable, maxlen: int | None = None, name: str | None = None
) -> tuple[Variable, Variable]:
    """[sequences, `maxlen` or the greatest length, ...], and the lengths."""
    level = _level(x)
    lengths, width = level.lengths, level.longest if maxlen is None else count(maxlen, "maxlen")
    if isinstance(width, int):
        lengths = apply("in_range", lengths, limit=width + 1, what="the lengths that sequence_pad pads")
    steps = tensor.arange(width, dtype=INT64)
    is_inside = steps < tensor.unsqueeze(lengths, 1)
    rows = apply(
        "take_rows", to_dense(x), tensor.where(is_inside, tensor.unsqueeze(level.starts, 1) + steps, -1)
    )
    mask = tensor.unsqueeze(is_inside, [-1] * (x.ndim - 1)) if x.ndim > 1 else is_inside
    return tensor.where(mask, rows, as_variable(pad_value, "pad_value").astype(x.dtype)), lengths
