"""Activations, norms and losses."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import append_op, apply, cast_to, shape_of, size_of
from oarlock.graph.dtypes import FLOAT32, FLOAT64, promote
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.norms import statistics_dtype
from oarlock.graph.program import Parameter, Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.importing.casts import wrapping_cast
from oarlock.importing.model import current_model
from oarlock.importing.values import known, known_number
from oarlock.nn import functional
from oarlock.nn.functional.activations import SELU_ALPHA, SELU_SCALE
from oarlock.onnx.ops.arithmetic import unary
from oarlock.onnx.reading import dtype_of
from oarlock.onnx.table import Ints, imports
from oarlock.tensor.statistics import vector_norm

Reduction: TypeAlias = Literal["none", "sum", "mean"]
# The float types. Statistics are computed in at least float32 whichever is named.
StashType: TypeAlias = Literal[1, 10, 11, 16]
# Each neighbour is an op of its own.
_MOST_NEIGHBOURS = 1024
_NO_LABEL = -(2**31)
_RATIO_RULE = "the ratio must be at least 0 and less than 1"

imports("Relu")(unary(functional.relu))
imports("Sigmoid")(unary(functional.sigmoid))
imports("Softsign")(unary(functional.softsign))
imports("HardSwish")(unary(functional.hardswish))
imports("Mish")(unary(functional.mish))


@imports("Softplus")
def softplus(x: Variable) -> Variable:
    return apply("softplus", x)


@imports("LeakyRelu")
def leaky_relu(x: Variable, *, alpha: float = 0.01) -> Variable:
    return functional.leaky_relu(x, alpha)


@imports("PRelu")
def prelu(x: Variable, slope: Variable) -> Variable:
    return tensor.where(x < 0, x * slope, x)


@imports("ThresholdedRelu")
def thresholded_relu(x: Variable, *, alpha: float = 1.0) -> Variable:
    return tensor.where(x > alpha, x, 0)


@imports("Elu")
def elu(x: Variable, *, alpha: float = 1.0) -> Variable:
    return functional.elu(x, alpha)


@imports("Selu")
def selu(x: Variable, *, alpha: float = SELU_ALPHA, gamma: float = SELU_SCALE) -> Variable:
    return functional.elu(x, alpha) * gamma


@imports("Celu")
def celu(x: Variable, *, alpha: float = 1.0) -> Variable:
    return cast_to(functional.celu(widened(x), alpha), x.dtype)


@imports("HardSigmoid")
def hard_sigmoid(x: Variable, *, alpha: float = 0.2, beta: float = 0.5) -> Variable:
    return functional.hardsigmoid(x, alpha, beta)


@imports("Swish")
def swish(x: Variable, *, alpha: float = 1.0) -> Variable:
    return functional.silu(x) if alpha == 1 else x * functional.sigmoid(x * alpha)


@imports("Gelu")
def gelu(x: Variable, *, approximate: Literal["none", "tanh"] = "none") -> Variable:
    return functional.gelu(x, approximate)


@imports("Shrink")
def shrink(x: Variable, *, bias: float = 0.0, lambd: float = 0.5) -> Variable:
    return wrapping_cast(tensor.where(x < -lambd, x + bias, tensor.where(x > lambd, x - bias, 0)), x.dtype)


def _hardmax(x: Variable, axis: int) -> Variable:
    """A one-hot mask of the first maximum. Unlike `argmax`, it accepts an axis of size 0."""
    options: dict[str, Any] = {"axes": (axis,), "keepdim": True, "allow_empty": True}
    positions, is_peak = apply("positions", x, axis=axis), (x == apply("max", x, **options)) | tensor.isnan(x)
    first = apply("min", tensor.where(is_peak, positions, size_of(x, axis)), **options)
    return (positions == first).astype(x.dtype)


def _log_softmax(x: Variable, axis: int) -> Variable:
    """`log_softmax` that stays accurate for a probability close to 1.

    Our op sums in float64, which is enough for narrower floats. float64 needs `expm1` and `log1p`.
    """
    if x.dtype != FLOAT64 or not x.shape[axis]:
        return functional.log_softmax(x, axis)
    shifted = x - tensor.max(x, axis, keepdim=True).detach()
    terms = tensor.where(shifted == 0, tensor.expm1(shifted), tensor.exp(shifted))
    other_peaks = tensor.sum(shifted == 0, axis, keepdim=True) - 1
    return shifted - tensor.log1p(tensor.sum(terms, axis, keepdim=True) + other_peaks)


def _normalizes(name: str, function: Callable[[Variable, int], Variable]) -> None:
    @imports(name, since=13)
    def along_one_axis(x: Variable, *, axis: int = -1) -> Variable:
        return function(x, normalize_axis(axis, x.ndim))

    @imports(name)
    def along_all_from(x: Variable, *, axis: int = 1) -> Variable:
        if (axis := normalize_axis(axis, x.ndim)) == x.ndim - 1:
            return function(x, axis)
        return apply("reshape_like", function(tensor.flatten(x, axis), axis), x)


_normalizes("Softmax", functional.softmax)
_normalizes("LogSoftmax", _log_softmax)
_normalizes("Hardmax", _hardmax)


@imports("Dropout")
def dropout_for_inference(x: Variable, *, ratio: float = 0.5, opset: int) -> list[Variable]:
    """Before opset 12 a model cannot ask for training."""
    return [x, tensor.ones_like(x, "bool" if opset >= 10 else x.dtype)]


def _dropout_by_tensors(x: Variable, ratio: Variable, training: Variable, seed: int | None) -> list[Variable]:
    p = tensor.where(training.reshape([]), widened(ratio.reshape([])), 0)
    p = apply("require_elements", p, (p >= 0) & (p < 1), rule=_RATIO_RULE)
    key = current_model().random_key(seed)
    kept = apply("uniform", key, shape=shape_of(x), dtype=p.dtype, low=0.0, high=1.0) >= p
    return [cast_to(tensor.where(kept, widened(x) / (1 - p), 0), x.dtype), kept]


@imports("Dropout", since=12)
def dropout(
    x: Variable, ratio: Variable | None = None, training: Variable | None = None, *, seed: int | None = None
) -> list[Variable]:
    if training is None or known_number(training) == 0:
        return [x, tensor.ones_like(x, "bool")]
    p = 0.5 if ratio is None else known_number(ratio)
    if p is None or known(training) is None:
        return _dropout_by_tensors(
            x, tensor.full([], 0.5, FLOAT32) if ratio is None else ratio, training, seed
        )
    if not 0 <= p < 1:
        raise ValueError(f"{_RATIO_RULE}, but it is {p}")
    key, axes = current_model().random_key(seed), tuple(range(x.ndim))
    y, kept = (
        apply("dropout", each, key, p=p, axes=axes, scale=1 / (1 - p), test_scale=1.0, is_test=False)
        for each in (x, tensor.ones_like(x))
    )
    return [y, kept != 0]


@imports("BatchNormalization")
def batch_norm(
    x: Variable,
    scale: Variable,
    bias: Variable,
    mean: Variable,
    variance: Variable,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: bool = False,
    opset: int,
    outputs: int,
) -> list[Variable]:
    """Before opset 14, a node asks for training by having more outputs."""
    for statistic in (mean, variance):
        if isinstance(statistic, Parameter):
            statistic.trainable = False
    is_test = not training_mode if opset >= 14 else outputs == 1
    others = [cast_to(each, statistics_dtype(x.dtype)) for each in (scale, bias, mean, variance)]
    attributes = {"axis": 1, "epsilon": float(epsilon), "is_test": is_test}
    y, *latest = append_op("batch_norm", [x[:, None] if x.ndim == 1 else x, *others], attributes).outputs
    y = y[:, 0] if x.ndim == 1 else y
    if is_test:
        return [y]
    pairs = zip((mean, variance), latest, strict=True)
    return [y, *(cast_to(widened(old) * momentum + new * (1 - momentum), old.dtype) for old, new in pairs)]


def _stashed(x: Variable, stash_type: int) -> Variable:
    return cast_to(x, promote(statistics_dtype(x.dtype), dtype_of(stash_type)))


@imports("LayerNormalization")
def layer_norm(
    x: Variable,
    scale: Variable,
    bias: Variable | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> list[Variable]:
    axis, wide = normalize_axis(axis, x.ndim), _stashed(x, stash_type)
    given = [cast_to(each, wide.dtype) for each in (scale, bias) if each is not None]
    # The op takes weights of exactly the normalized shape, while these need only broadcast.
    fits = all(each.meta.shape == x.meta.shape[axis:] for each in given)
    attributes = {"axis": axis, "epsilon": float(epsilon)}
    y, mean, variance = append_op("layer_norm", [wide, *given] if fits else [wide], attributes).outputs
    if not fits:
        y = y * scale if bias is None else y * scale + bias
    statistics = (mean, tensor.rsqrt(variance + epsilon))
    return [cast_to(y, x.dtype), *(cast_to(each, dtype_of(stash_type)) for each in statistics)]


@imports("RMSNormalization")
def rms_norm(
    x: Variable, scale: Variable, *, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> Variable:
    wide, axes = _stashed(x, stash_type), range(normalize_axis(axis, x.ndim), x.ndim)
    factor = tensor.rsqrt(tensor.mean(tensor.square(wide), axes, keepdim=True) + epsilon)
    return cast_to(wide * factor * cast_to(scale, wide.dtype), scale.dtype)


@imports("InstanceNormalization")
def instance_norm(x: Variable, scale: Variable, bias: Variable, *, epsilon: float = 1e-5) -> Variable:
    return functional.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


@imports("GroupNormalization")
def group_norm(
    x: Variable,
    scale: Variable,
    bias: Variable,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
    opset: int,
) -> Variable:
    if opset < 21:  # There was a weight for each group, and not for each channel.
        members = size_of(x, 1) // num_groups
        scale, bias = (tensor.flatten(tensor.expand(each[:, None], [-1, members])) for each in (scale, bias))
    y = functional.group_norm(_stashed(x, stash_type), num_groups, epsilon, scale, bias)
    return cast_to(y, x.dtype)


@imports("MeanVarianceNormalization")
def standardize(x: Variable, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Variable:
    centred = widened(x) - tensor.mean(widened(x), axes, keepdim=True)
    deviation = tensor.sqrt(tensor.mean(tensor.square(centred), axes, keepdim=True))
    return cast_to(centred / (deviation + epsilon), x.dtype)


@imports("LpNormalization")
def lp_norm(x: Variable, *, axis: int = -1, p: Literal[1, 2] = 2) -> Variable:
    norm = vector_norm(widened(x), p, normalize_axis(axis, x.ndim), keepdim=True)
    return cast_to(widened(x) / tensor.where(norm == 0, 1, norm), x.dtype)


@imports("LRN")
def local_response_norm(
    x: Variable, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Variable:
    if size > _MOST_NEIGHBOURS:
        raise NotImplementedError(f"a size above {_MOST_NEIGHBOURS}")
    if size % 2:
        return functional.local_response_norm(x, size, alpha, beta, bias)
    # An even window has its extra channel after the centre, where ours has it before.
    return tensor.flip(functional.local_response_norm(tensor.flip(x, 1), size, alpha, beta, bias), 1)


def _likelihood_loss(
    logarithms: Variable, labels: Variable, weights: Variable | None, ignore_index: int, reduction: Reduction
) -> Variable:
    """The negative log-likelihood. Its mean divides by the labels' total weight, and is NaN if that is 0."""
    if reduction != "mean":
        return functional.nll_loss(logarithms, labels, weights, ignore_index, reduction)
    total, weight = (
        functional.nll_loss(each, labels, weights, ignore_index, "sum")
        for each in (logarithms, tensor.full_like(logarithms, -1))
    )
    return total / weight


@imports("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Variable,
    labels: Variable,
    weights: Variable | None = None,
    *,
    ignore_index: int = _NO_LABEL,
    reduction: Reduction = "mean",
) -> Variable:
    return cast_to(_likelihood_loss(widened(x), labels, weights, ignore_index, reduction), x.dtype)


@imports("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Variable,
    labels: Variable,
    weights: Variable | None = None,
    *,
    ignore_index: int = _NO_LABEL,
    reduction: Reduction = "mean",
) -> list[Variable]:
    logarithms = _log_softmax(widened(scores), 1)
    loss = _likelihood_loss(logarithms, labels, weights, ignore_index, reduction)
    return [cast_to(each, scores.dtype) for each in (loss, logarithms)]
