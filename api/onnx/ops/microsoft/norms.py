"""Norms that have taken in the sum or the look-ups before them. All sums are in at least float32."""

from collections.abc import Callable
from typing import Literal

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import INT32
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.nn import functional
from oarlock.onnx.ops.layers import StashType, layer_norm, rms_norm
from oarlock.onnx.ops.quantization import dequantize
from oarlock.onnx.reading import dtype_of
from oarlock.onnx.table import imports

_EPSILON = 1e-12


def _summed(x: Variable, *terms: Variable | None) -> Variable:
    return sum((widened(term) for term in terms if term is not None), widened(x))


def _inverse_rms(x: Variable, axis: int, epsilon: float) -> Variable:
    axes = range(normalize_axis(axis, x.ndim), x.ndim)
    return tensor.rsqrt(tensor.mean(tensor.square(widened(x)), axes, keepdim=True) + epsilon)


@imports("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Variable, scale: Variable, *, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> list[Variable]:
    """An RMS norm. ONNX Runtime puts it in the standard's domain."""
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [y, cast_to(_inverse_rms(x, axis, epsilon), dtype_of(stash_type))]


@imports("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Variable,
    skip: Variable,
    gamma: Variable,
    beta: Variable | None = None,
    bias: Variable | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Variable]:
    total = _summed(x, bias, skip)
    y, *statistics = layer_norm(total, gamma, beta, epsilon=epsilon)
    return [cast_to(y, x.dtype), *statistics, cast_to(total, x.dtype)]


@imports("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Variable, skip: Variable, gamma: Variable, bias: Variable | None = None, *, epsilon: float = _EPSILON
) -> list[Variable]:
    total = _summed(x, bias, skip)
    y, factor = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return [cast_to(y, x.dtype), tensor.zeros_like(factor), factor, cast_to(total, x.dtype)]


def _embedded(
    ids: Variable,
    positions: Variable | None,
    segments: Variable | None,
    look_up: Callable[[Variable, int], Variable],
) -> Variable:
    """The sum of the embeddings. `look_up` takes ids and the number of a table, in the arguments' order."""
    if ids.ndim != 2:
        raise ValueError(f"input_ids must be [batch, length], but it is {ids!r}")
    positions = tensor.arange(size_of(ids, 1)) if positions is None else positions
    return _summed(look_up(ids, 0), look_up(positions, 1), None if segments is None else look_up(segments, 2))


def _lengths(ids: Variable, mask: Variable | None) -> Variable:
    if mask is None:
        return tensor.zeros([size_of(ids, 0)], INT32)
    return cast_to(tensor.sum(mask == 1, 1), INT32)


def _present(x: Variable | None, name: str) -> Variable:
    if x is None:
        raise ValueError(f"its input {name!r} is missing")
    return x


@imports("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    input_ids: Variable,
    segment_ids: Variable | None = None,
    word_embedding: Variable | None = None,
    position_embedding: Variable | None = None,
    segment_embedding: Variable | None = None,
    gamma: Variable | None = None,
    beta: Variable | None = None,
    mask: Variable | None = None,
    position_ids: Variable | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Variable]:
    """A `mask_index_type` of 0 says only that nothing reads the second output."""
    tables = word_embedding, position_embedding, segment_embedding

    def look_up(ids: Variable, table: int) -> Variable:
        return functional.embedding(ids, _present(tables[table], "embedding"))

    total, gamma = _embedded(input_ids, position_ids, segment_ids, look_up), _present(gamma, "gamma")
    y = layer_norm(total, gamma, beta, epsilon=epsilon)[0]
    return [cast_to(y, gamma.dtype), _lengths(input_ids, mask), cast_to(total, gamma.dtype)]


@imports("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    input_ids: Variable, *inputs: Variable | None, epsilon: float = _EPSILON
) -> list[Variable]:
    """After the ids come three tables, gamma and beta, then the mask, five scales and five zero points."""
    if len(inputs) != 17:
        raise ValueError(f"it takes 18 inputs, but has {len(inputs) + 1}")
    segment_ids, weights, mask, scales, zeros = inputs[0], inputs[1:6], inputs[6], inputs[7:12], inputs[12:]

    def floats(number: int, ids: Variable | None = None) -> Variable:
        steps = _present(weights[number], "weights")
        steps = steps if ids is None else apply("gather", steps, ids, axis=0)
        return dequantize(steps, _present(scales[number], "scale"), zeros[number])

    total = _embedded(input_ids, None, segment_ids, lambda ids, table: floats(table, ids))
    return [layer_norm(total, floats(3), floats(4), epsilon=epsilon)[0], _lengths(input_ids, mask)]


@imports("com.microsoft.GroupNorm")
def group_norm(
    x: Variable,
    gamma: Variable,
    beta: Variable,
    *,
    activation: bool,
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> Variable:
    """The activation is SiLU."""
    wide = widened(tensor.moveaxis(x, -1, 1) if channels_last else x)
    y = functional.group_norm(wide, groups, epsilon, cast_to(gamma, wide.dtype), cast_to(beta, wide.dtype))
    y = cast_to(functional.silu(y) if activation else y, x.dtype)
    return tensor.moveaxis(y, 1, -1) if channels_last else y


@imports("com.microsoft.SkipGroupNorm")
def skip_group_norm(
    x: Variable,
    gamma: Variable,
    beta: Variable,
    skip: Variable,
    bias: Variable | None = None,
    *,
    activation: bool,
    groups: int,
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
) -> list[Variable]:
    total = _summed(x, bias, skip[:, None, None] if skip.ndim == 2 else skip)
    y = group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon)
    return [cast_to(each, x.dtype) for each in (y, total)]
