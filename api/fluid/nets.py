"""Small stacks of layers."""

from collections.abc import Sequence
from typing import Any

from oarlock.fluid import layers
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional.formats import Extent, Padding
from oarlock.nn.parameters import Attribute

__all__ = ["glu", "img_conv_group", "sequence_conv_pool", "simple_img_conv_pool"]


def simple_img_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: Extent,
    pool_size: Extent,
    pool_stride: Extent,
    pool_padding: Padding = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: Extent = 1,
    conv_padding: Padding = 0,
    conv_dilation: Extent = 1,
    conv_groups: int = 1,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Variable:
    sliding = (conv_stride, conv_padding, conv_dilation, conv_groups)
    features = layers.conv2d(input, num_filters, filter_size, *sliding, param_attr, bias_attr, use_cudnn, act)
    return layers.pool2d(features, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def img_conv_group(
    input: Variable,
    conv_num_filter: Sequence[int],
    pool_size: Extent,
    conv_padding: Any = 1,
    conv_filter_size: Any = 3,
    conv_act: str | None = None,
    param_attr: Attribute | Sequence[Attribute] = None,
    conv_with_batchnorm: bool | Sequence[bool] = False,
    conv_batchnorm_drop_rate: float | Sequence[float] = 0.0,
    pool_stride: Extent = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Variable:
    """Convolutions, then one pooling. A list has an entry for each convolution. Dropout follows a norm."""
    if not isinstance(conv_num_filter, list | tuple):
        raise TypeError(f"conv_num_filter must list each convolution's filters, but is {conv_num_filter!r}")

    def for_each(setting: Any) -> Sequence[Any]:
        if not isinstance(setting, list | tuple):
            return [setting] * len(conv_num_filter)
        if len(setting) != len(conv_num_filter):
            raise ValueError(f"{setting!r} must have one entry for each of {conv_num_filter!r}")
        return setting

    settings = (conv_filter_size, conv_padding, param_attr, conv_with_batchnorm, conv_batchnorm_drop_rate)
    features = input
    for count, size, padding, attr, has_norm, rate in zip(
        conv_num_filter, *map(for_each, settings), strict=True
    ):
        act = None if has_norm else conv_act
        features = layers.conv2d(features, count, size, 1, padding, 1, None, attr, None, use_cudnn, act)
        if has_norm:
            features = layers.dropout(layers.batch_norm(features, conv_act), rate)
    return layers.pool2d(features, pool_size, pool_type, pool_stride)


def sequence_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int,
    param_attr: Attribute = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: Attribute = None,
) -> Variable:
    features = layers.sequence_conv(
        input, num_filters, filter_size, bias_attr=bias_attr, param_attr=param_attr, act=act
    )
    return layers.sequence_pool(features, pool_type)


def glu(input: Variable, dim: int = -1) -> Variable:
    return functional.glu(input, dim)
