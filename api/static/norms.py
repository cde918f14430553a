"""Normalization as functions that make their own parameters."""

import math
from typing import SupportsIndex

from oarlock.arguments import as_integer, as_variable
from oarlock.graph import unique_name
from oarlock.graph.ops.norms import statistics_dtype
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.nn import calls
from oarlock.nn.functional import norms
from oarlock.nn.functional.formats import known_channels
from oarlock.nn.layers.norms import running_statistics, scale_and_shift
from oarlock.nn.parameters import Attribute
from oarlock.tensor.elementwise import activate

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm"]


def batch_norm(
    input: Variable,
    act: str | None = None,
    is_test: bool = False,
    momentum: float | Variable = 0.9,
    epsilon: float = 1e-05,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Variable:
    """`in_place` is a hint about memory, which the planner lays out itself."""
    x = as_variable(input)
    owner = name or unique_name.generate("batch_norm")
    sized = owner, known_channels(x, data_layout), statistics_dtype(x.dtype)
    weight, bias = scale_and_shift(*sized, param_attr, bias_attr)
    mean, variance = running_statistics(*sized, moving_mean_name, moving_variance_name)
    mean.do_model_average = variance.do_model_average = do_model_average_for_mean_and_var
    training = not (is_test or use_global_stats)
    with calls.inside(owner):
        return activate(
            norms.batch_norm(x, mean, variance, weight, bias, training, momentum, epsilon, data_layout), act
        )


def layer_norm(
    input: Variable,
    scale: bool = True,
    shift: bool = True,
    begin_norm_axis: SupportsIndex = 1,
    epsilon: float = 1e-05,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """Normalizes along all axes from `begin_norm_axis` on."""
    x = as_variable(input)
    sizes = x.shape[normalize_axis(as_integer(begin_norm_axis, "begin_norm_axis"), x.ndim) :]
    if -1 in sizes:
        raise ValueError(f"the sizes from axis {begin_norm_axis} on must be known, but the input is {x!r}")
    owner, attributes = (
        name or unique_name.generate("layer_norm"),
        (scale and param_attr, shift and bias_attr),
    )
    weight, bias = scale_and_shift(owner, math.prod(sizes), x.dtype, *attributes)
    with calls.inside(owner):
        return activate(norms.layer_norm(x, sizes, weight, bias, epsilon), act)


def _if_asked(attr: Attribute) -> Attribute:
    return False if attr is None else attr


def group_norm(
    input: Variable,
    groups: SupportsIndex,
    epsilon: float = 1e-05,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    act: str | None = None,
    data_layout: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """As in Paddle, there is a weight or a bias only if it is given an attribute."""
    x, owner = as_variable(input), name or unique_name.generate("group_norm")
    attributes = (_if_asked(param_attr), _if_asked(bias_attr))
    weight, bias = scale_and_shift(owner, known_channels(x, data_layout), x.dtype, *attributes)
    with calls.inside(owner):
        return activate(norms.group_norm(x, groups, epsilon, weight, bias, data_layout), act)


def instance_norm(
    input: Variable,
    epsilon: float = 1e-05,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    name: str | None = None,
) -> Variable:
    """There is a weight or a bias only if it is given an attribute."""
    x, owner = as_variable(input), name or unique_name.generate("instance_norm")
    attributes = (_if_asked(param_attr), _if_asked(bias_attr))
    weight, bias = scale_and_shift(owner, known_channels(x, "NCHW"), statistics_dtype(x.dtype), *attributes)
    with calls.inside(owner):
        return norms.instance_norm(x, weight=weight, bias=bias, eps=epsilon)
