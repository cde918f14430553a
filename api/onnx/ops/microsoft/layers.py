"""GELUs, and matmuls and convolutions that have taken in a neighbouring op."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from oarlock import tensor
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.onnx.ops import layers
from oarlock.onnx.ops.arithmetic import gemm
from oarlock.onnx.ops.images import AutoPad, conv
from oarlock.onnx.table import Floats, Ints, imports

ConvActivation: TypeAlias = Literal[
    "", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish"
]
GemmActivation: TypeAlias = Literal[
    "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Selu", "Softplus", "Softsign",
    "ThresholdedRelu",
]  # fmt: skip

# Each function, and how many numbers it takes after the tensor.
_CONV_ACTIVATIONS: dict[str, tuple[Callable[..., Variable], int]] = {
    "": (lambda x: x, 0),
    "Relu": (functional.relu, 0),
    "Tanh": (functional.tanh, 0),
    "Sigmoid": (functional.sigmoid, 0),
    "LeakyRelu": (functional.leaky_relu, 1),
    "Clip": (tensor.clip, 2),
    "HardSigmoid": (functional.hardsigmoid, 2),
    "HardSwish": (functional.hardswish, 0),
}


def plus(x: Variable, term: Variable | None) -> Variable:
    return x if term is None else x + term


@imports("com.microsoft.Gelu")
def gelu(x: Variable) -> Variable:
    return functional.gelu(x)


@imports("com.microsoft.BiasGelu")
def bias_gelu(x: Variable, bias: Variable) -> Variable:
    return functional.gelu(x + bias)


@imports("com.microsoft.FastGelu")
def fast_gelu(x: Variable, bias: Variable | None = None) -> Variable:
    return functional.gelu(plus(x, bias), "tanh")


@imports("com.microsoft.GemmFastGelu")
def matmul_fast_gelu(x: Variable, weights: Variable, bias: Variable | None = None) -> Variable:
    return fast_gelu(x @ weights, bias)


@imports("com.microsoft.QuickGelu")
def quick_gelu(x: Variable, *, alpha: float = 1.702) -> Variable:
    return layers.swish(x, alpha=alpha)


@imports("com.microsoft.BiasSplitGelu")
def gated_gelu(x: Variable, bias: Variable) -> Variable:
    values, gates = tensor.split(x + bias, 2, -1)
    return values * functional.gelu(gates)


@imports("com.microsoft.BiasAdd")
def bias_add(x: Variable, bias: Variable, skip: Variable) -> Variable:
    return x + bias + skip


@imports("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Variable,
    b: Variable,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Variable:
    """With `transBatchA`, the rows of `a` are on its first axis. A vector is never transposed."""
    a, b = (tensor.moveaxis(x, 0, -2) if moves else x for x, moves in ((a, transBatchA), (b, transBatchB)))
    result = tensor.matmul(a, b, bool(transA) and a.ndim > 1, bool(transB) and b.ndim > 1)
    return result if alpha == 1 else result * alpha


@imports("com.microsoft.FusedGemm")
def fused_gemm(
    a: Variable,
    b: Variable,
    c: Variable | None = None,
    *,
    activation: GemmActivation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Variable:
    """The activation is the standard's op of that name, whose attributes have a prefix here."""
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    attributes = {name: number for name, number in given.items() if number is not None}
    importer = imports.find(activation)
    assert importer is not None
    result = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    activated: Variable = importer(result, attributes=attributes)[0]
    return activated


@imports("com.microsoft.FusedConv")
def fused_conv(
    x: Variable,
    filter: Variable,
    bias: Variable | None = None,
    residual: Variable | None = None,
    *,
    activation: ConvActivation = "",
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    function, count = _CONV_ACTIVATIONS[activation]
    if len(activation_params) != count:
        raise ValueError(f"{activation!r} takes {count} activation_params, not {list(activation_params)}")
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    result = conv(x, filter, bias, auto_pad=auto_pad, group=group, **window)
    return function(plus(result, residual), *activation_params)


@imports("com.microsoft.NhwcConv")
def channels_last_conv(
    x: Variable,
    filter: Variable,
    bias: Variable | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    """The filter has its channels last too."""
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    x, filter = (tensor.moveaxis(each, -1, 1) for each in (x, filter))
    return tensor.moveaxis(conv(x, filter, bias, auto_pad=auto_pad, group=group, **window), 1, -1)
