"""Normalization, as layers."""

import math
from typing import Any, SupportsIndex

from oarlock.arguments import Axes, Tensor, as_integer, as_integers, as_variable, refuse
from oarlock.framework import dtype_or_default
from oarlock.graph.ops.norms import statistics_dtype
from oarlock.graph.program import Parameter, Variable
from oarlock.nn.functional.formats import is_channels_last
from oarlock.nn.functional.norms import batch_norm, group_norm, instance_norm, layer_norm, local_response_norm
from oarlock.nn.initializer import Constant
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute, ParamAttr, new_parameter
from oarlock.tensor.elementwise import activate

__all__ = [
    "BatchNorm",
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "GroupNorm",
    "InstanceNorm1D",
    "InstanceNorm2D",
    "InstanceNorm3D",
    "LayerNorm",
    "LocalResponseNorm",
]


def scale_and_shift(
    owner: str, size: SupportsIndex, dtype: Any, weight_attr: Attribute, bias_attr: Attribute
) -> tuple[Parameter | None, Parameter | None]:
    """A weight of ones and a bias of zeros. An attribute of False leaves its parameter out."""
    return (
        None if weight_attr is False else new_parameter(owner, size, dtype, weight_attr, False, Constant(1)),
        None if bias_attr is False else new_parameter(owner, size, dtype, bias_attr, True, Constant(0)),
    )


def running_statistics(
    owner: str, size: SupportsIndex, dtype: Any, mean_name: str | None, variance_name: str | None
) -> tuple[Parameter, Parameter]:
    return (
        new_parameter(owner, size, dtype, ParamAttr(mean_name, Constant(0), trainable=False)),
        new_parameter(owner, size, dtype, ParamAttr(variance_name, Constant(1), trainable=False)),
    )


class LayerNorm(Layer):
    """As in Paddle, the weight and the bias are flat."""

    def __init__(
        self,
        normalized_shape: Axes,
        epsilon: float = 1e-05,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: None = None,
        dtype: Any = None,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        name: str | None = None,
    ) -> None:
        refuse("LayerNorm", "parameters live on the executor's place", device=device)
        super().__init__(dtype=dtype_or_default(dtype))
        self._normalized_shape = list(as_integers(normalized_shape, "each size in normalized_shape"))
        self._epsilon = epsilon
        self._weight_attr, self._bias_attr = weight_attr, bias_attr
        self.weight, self.bias = scale_and_shift(
            self.full_name(),
            math.prod(self._normalized_shape),
            self._dtype,
            weight_attr if elementwise_affine else False,
            bias_attr if elementwise_affine and bias else False,
        )

    def forward(self, input: Tensor) -> Variable:
        return layer_norm(input, self._normalized_shape, self.weight, self.bias, self._epsilon)


class GroupNorm(Layer):
    def __init__(
        self,
        num_groups: SupportsIndex,
        num_channels: SupportsIndex,
        epsilon: float = 1e-05,
        *,
        affine: bool = True,
        device: None = None,
        dtype: Any = None,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        refuse("GroupNorm", "parameters live on the executor's place", device=device)
        groups, channels = as_integer(num_groups, "num_groups"), as_integer(num_channels, "num_channels")
        if groups < 1 or channels % groups:
            raise ValueError(f"{channels} channels do not divide into {groups} groups")
        is_channels_last(data_format)
        super().__init__(dtype=dtype_or_default(dtype))
        self._num_groups, self._num_channels = groups, channels
        self._epsilon, self._data_format = epsilon, data_format
        attributes = (weight_attr, bias_attr) if affine else (False, False)
        self._weight_attr, self._bias_attr = weight_attr, bias_attr
        self.weight, self.bias = scale_and_shift(self.full_name(), channels, self._dtype, *attributes)

    def forward(self, input: Tensor) -> Variable:
        return group_norm(input, self._num_groups, self._epsilon, self.weight, self.bias, self._data_format)


class BatchNorm(Layer):
    """Paddle's older layer, for inputs of any rank. `trainable_statistics` uses the batch's in tests too."""

    def __init__(
        self,
        num_channels: SupportsIndex,
        act: str | None = None,
        is_test: bool = False,
        momentum: float = 0.9,
        epsilon: float = 1e-05,
        param_attr: Attribute = None,
        bias_attr: Attribute = None,
        dtype: Any = "float32",
        data_layout: str = "NCHW",
        in_place: bool = False,
        moving_mean_name: str | None = None,
        moving_variance_name: str | None = None,
        do_model_average_for_mean_and_var: bool = True,
        use_global_stats: bool = False,
        trainable_statistics: bool = False,
    ) -> None:
        is_channels_last(data_layout)
        super().__init__(dtype=statistics_dtype(dtype_or_default(dtype)))
        sized = (self.full_name(), num_channels, self._dtype)
        self._param_attr, self._bias_attr = param_attr, bias_attr
        self.weight, self.bias = scale_and_shift(*sized, param_attr, bias_attr)
        self._mean, self._variance = running_statistics(*sized, moving_mean_name, moving_variance_name)
        self._mean.do_model_average = self._variance.do_model_average = do_model_average_for_mean_and_var
        self._momentum, self._epsilon, self._data_layout, self._act = momentum, epsilon, data_layout, act
        self._use_global_stats, self._trainable_statistics = use_global_stats, trainable_statistics
        self.training = not is_test

    def forward(self, input: Tensor) -> Variable:
        state = (self._mean, self._variance, self.weight, self.bias)
        stored = True if self._use_global_stats else False if self._trainable_statistics else None
        options = (self._momentum, self._epsilon, self._data_layout, stored)
        return activate(batch_norm(input, *state, self.training, *options), self._act)


class _BatchNorm(Layer):
    """`_mean` and `_variance` are the running statistics: parameters that no optimizer trains."""

    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: SupportsIndex,
        momentum: float = 0.9,
        epsilon: float = 1e-05,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCHW",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        is_channels_last(data_format)
        super().__init__(f"batch_norm{self._ranks[-1] - 2}d", statistics_dtype(dtype_or_default(None)))
        sized = (self.full_name(), num_features, self._dtype)
        self._weight_attr, self._bias_attr = weight_attr, bias_attr
        self.weight, self.bias = scale_and_shift(*sized, weight_attr, bias_attr)
        names = (None, None) if name is None else (f"{name}_mean", f"{name}_variance")
        self._mean, self._variance = running_statistics(*sized, *names)
        self._num_features = num_features
        self._momentum, self._epsilon, self._data_format = momentum, epsilon, data_format
        self._use_global_stats = use_global_stats

    def forward(self, input: Tensor) -> Variable:
        x = _with_rank(self, input, self._ranks)
        state = (self._mean, self._variance, self.weight, self.bias)
        return batch_norm(
            x, *state, self.training, self._momentum, self._epsilon, self._data_format, self._use_global_stats
        )


def _with_rank(layer: Layer, input: Tensor, ranks: tuple[int, ...]) -> Variable:
    x = as_variable(input)
    if x.ndim not in ranks:
        listed = " or ".join(map(str, ranks))
        raise ValueError(f"the input of {type(layer).__name__} must have {listed} axes, but it is {x!r}")
    return x


class BatchNorm1D(_BatchNorm):
    _ranks = (2, 3)

    def __init__(
        self,
        num_features: SupportsIndex,
        momentum: float = 0.9,
        epsilon: float = 1e-05,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCL",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        attributes = (weight_attr, bias_attr)
        super().__init__(num_features, momentum, epsilon, *attributes, data_format, use_global_stats, name)


class BatchNorm2D(_BatchNorm):
    _ranks = (4,)


class BatchNorm3D(_BatchNorm):
    _ranks = (5,)

    def __init__(
        self,
        num_features: SupportsIndex,
        momentum: float = 0.9,
        epsilon: float = 1e-05,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCDHW",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        attributes = (weight_attr, bias_attr)
        super().__init__(num_features, momentum, epsilon, *attributes, data_format, use_global_stats, name)


class _InstanceNorm(Layer):
    """As in Paddle, the weight is named `scale`, and there are no running statistics for `momentum`."""

    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: SupportsIndex,
        epsilon: float = 1e-05,
        momentum: float = 0.9,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        is_channels_last(data_format)
        super().__init__(f"instance_norm{self._ranks[-1] - 2}d", dtype_or_default(None))
        sized = (self.full_name(), num_features, self._dtype)
        self._weight_attr, self._bias_attr = weight_attr, bias_attr
        self.scale, self.bias = scale_and_shift(*sized, weight_attr, bias_attr)
        self._num_features, self._momentum = num_features, momentum
        self._epsilon, self._data_format = epsilon, data_format

    def forward(self, input: Tensor) -> Variable:
        x = _with_rank(self, input, self._ranks)
        return instance_norm(
            x, weight=self.scale, bias=self.bias, eps=self._epsilon, data_format=self._data_format
        )


class InstanceNorm1D(_InstanceNorm):
    _ranks = (2, 3)

    def __init__(
        self,
        num_features: SupportsIndex,
        epsilon: float = 1e-05,
        momentum: float = 0.9,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCL",
        name: str | None = None,
    ) -> None:
        super().__init__(num_features, epsilon, momentum, weight_attr, bias_attr, data_format)


class InstanceNorm2D(_InstanceNorm):
    _ranks = (4,)


class InstanceNorm3D(_InstanceNorm):
    _ranks = (5,)

    def __init__(
        self,
        num_features: SupportsIndex,
        epsilon: float = 1e-05,
        momentum: float = 0.9,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCDHW",
        name: str | None = None,
    ) -> None:
        super().__init__(num_features, epsilon, momentum, weight_attr, bias_attr, data_format)


class LocalResponseNorm(Layer):
    def __init__(
        self,
        size: SupportsIndex,
        alpha: float = 0.0001,
        beta: float = 0.75,
        k: float = 1.0,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.size, self.alpha, self.beta = size, alpha, beta
        self.k, self.data_format = k, data_format

    def forward(self, input: Tensor) -> Variable:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k, self.data_format)
