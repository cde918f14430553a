"""Activations, lookups and normalization."""

from typing import Literal, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import apply
from oarlock.graph.program import Parameter, Variable
from oarlock.importing.paddle.operands import Number, Sizes, number, sizes
from oarlock.importing.paddle.ops.arithmetic import unary
from oarlock.importing.paddle.table import DTypeName, imports
from oarlock.nn import functional

Format: TypeAlias = Literal["NCHW", "NHWC", "AnyLayout", "NC", "NCL", "NLC", "NCDHW", "NDHWC"]

for _name in ("relu", "sigmoid", "silu", "softsign"):
    unary(_name, getattr(functional, _name))
unary("logsigmoid", functional.log_sigmoid)
unary("tanh_shrink", functional.tanhshrink)


def _format(data_format: Format) -> str:
    return "NCHW" if data_format == "AnyLayout" else data_format


@imports("relu6")
def relu6(x: Variable, *, threshold: float = 6.0) -> Variable:
    return functional.relu6(x) if threshold == 6 else functional.hardtanh(x, 0.0, threshold)


@imports("swish")
def swish(x: Variable, *, beta: float = 1.0) -> Variable:
    return functional.silu(x) if beta == 1 else x * functional.sigmoid(x * beta)


@imports("hardswish")
def hardswish(x: Variable, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0) -> Variable:
    if (threshold, scale, offset) == (6, 6, 3):
        return functional.hardswish(x)
    return x * functional.hardtanh(x + offset, 0.0, threshold) / scale


@imports("hardsigmoid")
def hardsigmoid(x: Variable, *, slope: float = 0.2, offset: float = 0.5) -> Variable:
    return functional.hardsigmoid(x, slope, offset)


@imports("hardtanh")
def hardtanh(x: Variable, *, t_min: float = 0.0, t_max: float = 24.0) -> Variable:
    return functional.hardtanh(x, t_min, t_max)


@imports("hardshrink")
def hardshrink(x: Variable, *, threshold: float = 0.5) -> Variable:
    return functional.hardshrink(x, threshold)


@imports("softshrink")
def softshrink(x: Variable, *, threshold: float = 0.5) -> Variable:
    return functional.softshrink(x, threshold)


@imports("thresholded_relu")
def thresholded_relu(x: Variable, *, threshold: float = 1.0, value: float = 0.0) -> Variable:
    return functional.thresholded_relu(x, threshold, value)


@imports("leaky_relu")
def leaky_relu(x: Variable, *, negative_slope: float = 0.02) -> Variable:
    return functional.leaky_relu(x, negative_slope)


@imports("elu")
def elu(x: Variable, *, alpha: float = 1.0) -> Variable:
    return functional.elu(x, alpha)


@imports("celu")
def celu(x: Variable, *, alpha: float = 1.0) -> Variable:
    return functional.celu(x, alpha)


@imports("selu")
def selu(x: Variable, *, scale: float, alpha: float) -> Variable:
    return functional.selu(x, scale, alpha)


@imports("gelu")
def gelu(x: Variable, *, approximate: bool = False) -> Variable:
    return functional.gelu(x, bool(approximate))


@imports("softplus")
def softplus(x: Variable, *, beta: float = 1.0, threshold: float = 20.0) -> Variable:
    return functional.softplus(x, beta, threshold)


@imports("mish")
def mish(x: Variable, *, threshold: float = 20.0) -> Variable:
    return functional.mish(x) if threshold == 20 else x * tensor.tanh(functional.softplus(x, 1, threshold))


@imports("prelu")
def prelu(
    x: Variable, slopes: Variable, *, mode: Literal["all", "channel", "element"], data_format: Format = "NCHW"
) -> Variable:
    if mode == "element":
        return apply("where", x > 0, x, x * slopes)
    return functional.prelu(x, tensor.flatten(slopes), _format(data_format))


@imports("softmax")
def softmax(x: Variable, *, axis: int = -1) -> Variable:
    return functional.softmax(x, axis)


@imports("log_softmax")
def log_softmax(x: Variable, *, axis: int = -1) -> Variable:
    """Paddle clamps each score to at most 64 below the largest."""
    result = functional.log_softmax(x, axis)
    if not x.ndim:
        return result
    largest = apply("max", result, axes=(axis % x.ndim,), keepdim=True, allow_empty=True)
    return tensor.maximum(result, largest - 64)


@imports("dropout")
def dropout(
    x: Variable,
    seed_tensor: Variable | None = None,
    probability: Number | None = None,
    *,
    is_test: Literal[True],
    p: float = 0.5,
    mode: Literal["upscale_in_train", "downgrade_in_infer"] = "downgrade_in_infer",
    seed: int = 0,
    fix_seed: bool = False,
) -> Variable:
    """Nothing is drawn in inference, so no seed matters."""
    if mode == "upscale_in_train":
        return x
    rate = p if probability is None else number(probability, "the probability")
    return tensor.scale(x, 1 - rate)


@imports("embedding")
def embedding(ids: Variable, table: Variable, *, padding_idx: int = -1, sparse: bool = False) -> Variable:
    return functional.embedding(ids, table, None if padding_idx == -1 else padding_idx, sparse=bool(sparse))


@imports("lookup_table")
def lookup_table(ids: Variable, table: Variable, *, padding_idx: int = -1, sparse: bool = False) -> Variable:
    """The ids have a last axis of size 1."""
    return embedding(
        apply("squeeze", ids, axes=(ids.ndim - 1,)), table, padding_idx=padding_idx, sparse=sparse
    )


@imports("one_hot")
def one_hot(
    ids: Variable, depth: Sizes, *, dtype: DTypeName = "float32", allow_out_of_range: Literal[False] = False
) -> Variable:
    (classes,) = sizes(depth, "the depth")
    return functional.one_hot(ids, classes).astype(dtype)


@imports("batch_norm", "batch_norm_", "sync_batch_norm_")
def batch_norm(
    x: Variable,
    mean: Variable,
    variance: Variable,
    scale: Variable | None = None,
    bias: Variable | None = None,
    *,
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: Format = "NCHW",
) -> Variable:
    """The statistics stay as they are, even in fine-tuning, so `momentum` has nothing to move."""
    if not (use_global_stats or (is_test and not trainable_statistics)):
        raise NotImplementedError("the batch's own statistics, as in training")
    for statistic in (mean, variance):
        if isinstance(statistic, Parameter):
            statistic.trainable = False
    return functional.batch_norm(
        x, mean, variance, scale, bias, epsilon=epsilon, data_format=_format(data_format)
    )


@imports("layer_norm")
def layer_norm(
    x: Variable,
    scale: Variable | None = None,
    bias: Variable | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Variable:
    shape = x.shape[begin_norm_axis:]
    if -1 not in shape:
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    # The parameters are flat, and their length gives the product of the normalized sizes.
    if (given := bias if scale is None else scale) is None:
        raise NotImplementedError("no parameters, and sizes known only at run time")
    rows = functional.layer_norm(tensor.flatten(x, begin_norm_axis), given.shape, scale, bias, epsilon)
    return tensor.view_as(rows, x)


@imports("group_norm")
def group_norm(
    x: Variable,
    scale: Variable | None = None,
    bias: Variable | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: Format = "NCHW",
) -> Variable:
    return functional.group_norm(x, groups, epsilon, scale, bias, _format(data_format))


@imports("instance_norm")
def instance_norm(
    x: Variable, scale: Variable | None = None, bias: Variable | None = None, *, epsilon: float = 1e-5
) -> Variable:
    return functional.instance_norm(x, weight=scale, bias=bias, eps=epsilon)
