"""Losses on the distance between a prediction and its target, or between embeddings."""

from oarlock import tensor
from oarlock.arguments import Tensor, as_number, as_variable
from oarlock.graph.builder import cast_to
from oarlock.graph.dtypes import promote
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_shape
from oarlock.nn.functional.activations import relu
from oarlock.nn.functional.linear_maps import pairwise_distance
from oarlock.nn.functional.losses import reduce_losses, with_label

__all__ = [
    "cosine_embedding_loss",
    "hinge_embedding_loss",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
    "smooth_l1_loss",
    "square_error_cost",
    "triplet_margin_loss",
]


def square_error_cost(input: Tensor, label: Tensor) -> Variable:
    return tensor.square(tensor.subtract(input, label))


def mse_loss(input: Tensor, label: Tensor, reduction: str = "mean", name: str | None = None) -> Variable:
    return reduce_losses(square_error_cost(input, label), reduction)


def l1_loss(input: Tensor, label: Tensor, reduction: str = "mean", name: str | None = None) -> Variable:
    return reduce_losses(abs(tensor.subtract(input, label)), reduction)


def smooth_l1_loss(
    input: Tensor,
    label: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    is_huber: bool = True,
    name: str | None = None,
) -> Variable:
    """Half the square of an error up to `delta`, then linear. Without `is_huber`, that over `delta`."""
    if as_number(delta, "delta") <= 0:
        raise ValueError(f"delta must be above 0, but it is {delta}; l1_loss has no quadratic part")
    input, label = with_label(input, label)
    error = input - label
    near = tensor.clip(error, -delta, delta)
    losses = near * (error - near * 0.5)
    return reduce_losses(losses if is_huber else losses / delta, reduction)


def margin_ranking_loss(
    input: Tensor,
    other: Tensor,
    label: Tensor,
    margin: float = 0.0,
    reduction: str = "mean",
    name: str | None = None,
) -> Variable:
    """A label of 1 wants `input` above `other` by `margin`, and -1 wants it below."""
    shortfall = tensor.subtract(other, input) * as_variable(label, "the label") + as_number(margin, "margin")
    return reduce_losses(relu(shortfall), reduction)


def _by_sign(label: Variable, positive: Variable, negative: Variable) -> Variable:
    return tensor.where(label == 1, positive, tensor.where(label == -1, negative, 0))


def hinge_embedding_loss(
    input: Tensor, label: Tensor, margin: float = 1.0, reduction: str = "mean", name: str | None = None
) -> Variable:
    """A label of 1 wants the distance `input` small, and -1 wants it above `margin`."""
    input, label = as_variable(input), as_variable(label, "the label")
    return reduce_losses(_by_sign(label, input, relu(as_number(margin, "margin") - input)), reduction)


def _of_one_shape(*tensors: Tensor) -> list[Variable]:
    variables = [as_variable(each) for each in tensors]
    if not all(same_shape(each.meta.shape, variables[0].meta.shape) for each in variables):
        raise ValueError(f"the embeddings must have one shape, but they are {variables}")
    return variables


def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    label: Tensor,
    margin: float = 0,
    reduction: str = "mean",
    name: str | None = None,
) -> Variable:
    """A label of 1 wants the rows' cosine at 1, and -1 wants it below `margin`."""
    (input1, input2), label = _of_one_shape(input1, input2), as_variable(label, "the label")
    if input1.ndim not in (1, 2) or label.ndim != 1:
        raise ValueError(f"the inputs must be [batch, size] and the label [batch], not {input1!r}, {label!r}")
    first, second = widened(input1), widened(input2)
    lengths = [tensor.sqrt(tensor.sum(each * each, -1) + 1e-11) for each in (first, second)]
    cosine = tensor.sum(first * second, -1) / (lengths[0] * lengths[1])
    losses = _by_sign(label, 1 - cosine, tensor.clip(cosine - as_number(margin, "margin"), 0))
    return cast_to(reduce_losses(losses, reduction), promote(input1.dtype, input2.dtype))


def triplet_margin_loss(
    input: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    epsilon: float = 1e-06,
    swap: bool = False,
    reduction: str = "mean",
    name: str | None = None,
) -> Variable:
    """Wants `negative` further from `input` than `positive` is, by `margin`; with `swap`, from both."""
    if as_number(margin, "margin") < 0:
        raise ValueError(f"margin cannot be negative, but it is {margin}")
    input, positive, negative = _of_one_shape(input, positive, negative)
    near, far = (pairwise_distance(input, each, p, epsilon) for each in (positive, negative))
    if swap:
        far = tensor.minimum(far, pairwise_distance(positive, negative, p, epsilon))
    return reduce_losses(tensor.clip(near - far + margin, 0), reduction)
