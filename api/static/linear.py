"""The linear layer and the learned leaky ReLU, as functions."""

import functools
import math
import operator
from collections.abc import Sequence

from oarlock.arguments import as_integer, as_sequence, as_variable
from oarlock.graph import unique_name
from oarlock.graph.builder import apply
from oarlock.graph.program import Variable
from oarlock.nn import calls, functional
from oarlock.nn.functional.activations import channel_axis
from oarlock.nn.initializer import Constant
from oarlock.nn.parameters import Attribute, new_parameter
from oarlock.tensor import flatten, where
from oarlock.tensor.elementwise import activate

__all__ = ["fc", "prelu"]


def _project(x: Variable, size: int, kept: int, owner: str, attr: Attribute) -> Variable:
    kept = x.ndim - 1 if kept == -1 else kept
    if not 0 < kept < x.ndim:
        raise ValueError(f"fc needs 0 < num_flatten_dims < the input's rank, but got {kept} for {x!r}")
    if -1 in x.shape[kept:]:
        raise ValueError(
            f"fc sizes its weight by the axes from {kept} on, so they must be known, but got {x!r}"
        )
    weight = new_parameter(owner, [math.prod(x.shape[kept:]), size], x.dtype, attr)
    return (x if kept == x.ndim - 1 else apply("flatten", x, start=kept, end=x.ndim)) @ weight


def fc(
    x: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    weight_attr: Attribute | Sequence[Attribute] = None,
    bias_attr: Attribute = None,
    activation: str | None = None,
    name: str | None = None,
) -> Variable:
    """A linear layer on all axes after the first `num_flatten_dims`. Each of several inputs has a weight."""
    inputs = [as_variable(each) for each in (x if isinstance(x, list | tuple) else [x])]
    attrs = as_sequence(weight_attr)
    if not inputs or len(attrs) not in (1, len(inputs)):
        raise ValueError(
            f"fc needs inputs, and a weight_attr for all or for each, but got {len(inputs)} and {len(attrs)}"
        )
    owner, kept = name or unique_name.generate("fc"), as_integer(num_flatten_dims, "num_flatten_dims")
    pairs = zip(inputs, attrs * len(inputs), strict=False)
    with calls.inside(owner):
        result: Variable = functools.reduce(
            operator.add, (_project(each, size, kept, owner, attr) for each, attr in pairs)
        )
        if bias_attr is not False:
            result = result + new_parameter(owner, [size], result.dtype, bias_attr, is_bias=True)
        return activate(result, activation)


def prelu(
    x: Variable, mode: str, param_attr: Attribute = None, data_format: str = "NCHW", name: str | None = None
) -> Variable:
    """Learns the slope below 0: one for "all", or one for each "channel" or each "element" of a sample."""
    x = as_variable(x)
    if mode == "channel":
        channels = x.shape[channel_axis(x, data_format)]
        shape = [1, channels, 1, 1] if data_format[1] == "C" else [1, 1, 1, channels]
    elif mode in ("all", "element"):
        shape = [1] if mode == "all" else [1, *x.shape[1:]]
    else:
        raise ValueError(f"mode must be 'all', 'channel' or 'element', not {mode!r}")
    owner = name or unique_name.generate("prelu")
    slopes = new_parameter(owner, shape, x.dtype, param_attr, default_initializer=Constant(0.25))
    with calls.inside(owner):
        return (
            where(x > 0, x, x * slopes)
            if mode == "element"
            else functional.prelu(x, flatten(slopes), data_format)
        )
