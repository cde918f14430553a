"""The layers of a network, other than those for images and sequences."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from oarlock.arguments import Size, Tensor, as_integer, as_variable
from oarlock.fluid import input as plain
from oarlock.fluid.layers.activation import activated, with_old_act
from oarlock.fluid.layers.conventions import ids_of
from oarlock.graph.builder import apply
from oarlock.graph.ops.random import next_key
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.parameters import Attribute
from oarlock.optimizer.settings import choice, non_negative
from oarlock.static import nn

__all__ = [
    "batch_norm",
    "dropout",
    "embedding",
    "fc",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "one_hot",
    "prelu",
    "softmax",
]

batch_norm = with_old_act(nn.batch_norm)
group_norm = with_old_act(nn.group_norm)
layer_norm = with_old_act(nn.layer_norm)


def fc(
    input: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Attribute | Sequence[Attribute] = None,
    bias_attr: Attribute = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    return activated(nn.fc(input, size, num_flatten_dims, param_attr, bias_attr, None, name), act)


def embedding(
    input: Tensor,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: SupportsIndex | None = None,
    param_attr: Attribute = None,
    dtype: Any = "float32",
) -> Variable:
    """Each id's row replaces the last axis, which has size 1."""
    ids = ids_of(input, "embedding")
    return nn.embedding(ids, size, is_sparse, is_distributed, padding_idx, param_attr, dtype)


def one_hot(input: Tensor, depth: Size, allow_out_of_range: bool = False) -> Variable:
    """Each id's row replaces the last axis, which has size 1."""
    return plain.one_hot(ids_of(input, "one_hot"), depth, allow_out_of_range)


def dropout(
    x: Tensor,
    dropout_prob: float,
    is_test: bool | None = False,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Variable:
    """By default training leaves the kept elements as they are, and a test multiplies all by their share.

    A `seed` other than 0 drops the same elements in every run.
    """
    modes = {"downgrade_in_infer": "downscale_in_infer", "upscale_in_train": "upscale_in_train"}
    mode = modes[choice(dropout_implementation, "dropout_implementation", *modes)]
    x, p = as_variable(x), non_negative(dropout_prob, "dropout_prob")
    if is_test or not seed or not 0 < p < 1:
        return functional.dropout(x, p, training=not is_test, mode=mode)
    scale, test_scale = (1 / (1 - p), 1.0) if mode == "upscale_in_train" else (1.0, 1 - p)
    key, axes = next_key(as_integer(seed, "seed")), tuple(range(x.ndim))
    return apply("dropout", x, key, p=p, axes=axes, scale=scale, test_scale=test_scale, is_test=False)


def instance_norm(
    input: Variable,
    epsilon: float = 1e-05,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    name: str | None = None,
) -> Variable:
    """It has a weight and a bias unless they are turned off."""
    weight, bias = (True if attr is None else attr for attr in (param_attr, bias_attr))
    return nn.instance_norm(input, epsilon, weight, bias, name)


def prelu(x: Variable, mode: str, param_attr: Attribute = None, name: str | None = None) -> Variable:
    return nn.prelu(x, mode, param_attr, name=name)


def softmax(input: Tensor, use_cudnn: bool = False, name: str | None = None, axis: int = -1) -> Variable:
    return functional.softmax(input, axis)
