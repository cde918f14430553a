"""The ops that are one call of a function of Oarlock's, with the few adapters that some of them need."""

from typing import Any, Literal, TypeAlias

from oarlock import linalg, tensor
from oarlock.graph.builder import cast_to
from oarlock.graph.program import Variable
from oarlock.importing.paddle.delegation import delegate
from oarlock.importing.paddle.table import DTypeName, Ints
from oarlock.nn import functional
from oarlock.tensor.random import gaussian

Off: TypeAlias = Literal[False]
IndexName: TypeAlias = Literal["int32", "int64"]
Reduction: TypeAlias = Literal["none", "sum", "mean"]


def _only_axis(axis: Ints) -> int | None:
    """Some ops list their one axis, and list none if they flatten."""
    if len(axis) > 1:
        raise NotImplementedError("more than one axis")
    return axis[0] if axis else None


# Elementwise ops.
for _name in ("lgamma", "gammaln", "digamma", "is_empty"):
    delegate(_name, getattr(tensor, _name))
for _name in ("copysign", "kron", "equal_all"):
    delegate(_name, getattr(tensor, _name), "x y")
for _name in ("isclose", "allclose"):
    delegate(_name, getattr(tensor, _name), "x y rtol:number atol:number", equal_nan=bool)
for _name in ("bitwise_left_shift", "bitwise_right_shift"):
    delegate(_name, getattr(tensor, _name), "x y", is_arithmetic=bool)
# There are no complex numbers, so each number is its own conjugate.
delegate("conj", tensor.positive)
delegate("stanh", tensor.stanh, scale_a=float, scale_b=float)
delegate("logit", tensor.logit, eps=float)
delegate("lerp", tensor.lerp, "x y weight")

# Matmuls and norms.
for _name in ("addmm", "baddbmm"):
    delegate(_name, getattr(tensor, _name), "input x y", beta=float, alpha=float)
delegate("mv", tensor.mv, "x vec")
delegate("cross", tensor.cross, "x y", axis=int)
delegate("matrix_power", linalg.matrix_power, n=int)
delegate("multi_dot", linalg.multi_dot, "x:list")
delegate("dist", tensor.dist, "x y", p=float)
delegate("mean_all", tensor.mean)


# Scans, sorts and searches.
def _logcumsumexp(x: Variable, axis: int = -1, flatten: bool = False) -> Variable:
    return tensor.logcumsumexp(x, None if flatten else axis)


def _cumprod(x: Variable, dim: int) -> Variable:
    return cast_to(tensor.cumprod(x, dim), x.dtype)


def _median(x: Variable, axis: Ints = (), **options: Any) -> Any:
    return tensor.median(x, _only_axis(axis), **options)


def _unique(x: Variable, axis: Ints = (), dtype: str = "int64", **_: bool) -> Any:
    """The op has every output, whichever were asked for. Those that nothing reads are never computed."""
    return tensor.unique(x, True, True, True, _only_axis(axis), dtype)


def _unique_consecutive(x: Variable, axis: Ints = (), dtype: str = "int64", **_: bool) -> Any:
    return tensor.unique_consecutive(x, True, True, _only_axis(axis), dtype)


_UNIQUE = {"return_inverse": bool, "return_counts": bool, "axis": Ints, "dtype": IndexName}
for _name in ("cummax", "cummin"):
    delegate(_name, getattr(tensor, _name), axis=int, dtype=IndexName)
delegate("cumprod", _cumprod, dim=int, exclusive=Off, reverse=Off)
delegate("logcumsumexp", _logcumsumexp, axis=int, flatten=bool, exclusive=Off, reverse=Off)
delegate("median", _median, axis=Ints, keepdim=bool, mode=Literal["avg", "min"])
delegate("kthvalue", tensor.kthvalue, k=int, axis=int, keepdim=bool)
delegate("mode", tensor.mode, axis=int, keepdim=bool)
delegate("searchsorted", tensor.searchsorted, "sorted_sequence values", out_int32=bool, right=bool)
delegate("bincount", tensor.bincount, "x weights minlength:size")
delegate("histogram", tensor.histogram, "input weight", bins=int, min=float, max=float, density=bool)
delegate("unique", _unique, return_index=bool, is_sorted=Literal[True], **_UNIQUE)
delegate("unique_consecutive", _unique_consecutive, **_UNIQUE)


# Movement.
def _repeat_interleave(
    x: Variable, counts: Variable | None = None, repeats: int = 0, axis: int = 0, output_size: int = -1
) -> Variable:
    total = None if output_size < 0 else output_size
    return tensor.repeat_interleave(x, repeats if counts is None else counts, axis, output_size=total)


def _put_along_axis(**arguments: Any) -> Variable:
    """Paddle broadcasts with ops of their own, before this one."""
    return tensor.put_along_axis(**arguments, broadcast=False)


def _broadcast_tensors(input: list[Variable]) -> list[Any]:
    return [tensor.broadcast_tensors(input)]


for _name in ("trace", "diagonal"):
    delegate(_name, getattr(tensor, _name), offset=int, axis1=int, axis2=int)
delegate("diag", tensor.diag, offset=int, padding_value=float)
delegate("diag_embed", tensor.diag_embed, "input", offset=int, dim1=int, dim2=int)
delegate("broadcast_tensors", _broadcast_tensors, "input:list")
delegate("crop", tensor.crop, "x shape:sizes offsets:sizes")
delegate("multiplex", tensor.multiplex, "inputs:list index")
for _name in ("repeat_interleave", "repeat_interleave_with_tensor_index"):
    delegate(_name, _repeat_interleave, "x counts", repeats=int, axis=int, output_size=int)
delegate("put_along_axis", _put_along_axis, "arr indices values", axis=int, reduce=str, include_self=bool)
delegate("scatter", tensor.scatter, "x index updates", overwrite=bool)
delegate("scatter_nd_add", tensor.scatter_nd_add, "x index updates")
delegate("index_add", tensor.index_add, "x index value", axis=int)
delegate("index_put", tensor.index_put, "x indices:list value", accumulate=bool)
delegate(
    "shard_index", tensor.shard_index, "input", index_num=int, nshards=int, shard_id=int, ignore_value=int
)


# Creation and random draws.
def _eye(rows: Any, columns: Any = -1, dtype: str | None = None) -> Variable:
    """Paddle 3 passes the sizes as floats, and -1 columns make a square."""
    rows, columns = (
        each.astype("int64") if isinstance(each, Variable) else int(each) for each in (rows, columns)
    )
    return tensor.eye(rows, None if isinstance(columns, int) and columns == -1 else columns, dtype)


def _gaussian(shape: Any, mean: float = 0.0, std: float = 1.0, dtype: str | None = None) -> Variable:
    return gaussian(shape, mean, std, dtype)


Unseeded: TypeAlias = Literal[0]
delegate("eye", _eye, "rows:number columns:number", dtype=DTypeName)
delegate("linspace", tensor.linspace, "start:number stop:number num:size", dtype=DTypeName)
delegate("logspace", tensor.logspace, "start:number stop:number num:size base:number", dtype=DTypeName)
delegate("empty", tensor.empty, "shape:sizes", dtype=DTypeName)
delegate(
    "uniform",
    tensor.uniform,
    "shape:sizes min:number max:number",
    dtype=DTypeName,
    seed=int,
    # These overwrite a diagonal of the draws, unless its length is 0.
    diag_num=Literal[0],
    diag_step=Literal[0],
    diag_val=Literal[1],
)
delegate("gaussian", _gaussian, "shape:sizes", mean=float, std=float, dtype=DTypeName, seed=Unseeded)
delegate("randint", tensor.randint, "shape:sizes", low=int, high=int, dtype=DTypeName, seed=Unseeded)
delegate("randperm", tensor.randperm, "", n=int, dtype=DTypeName, seed=Unseeded)
delegate("bernoulli", tensor.bernoulli)
delegate("multinomial", tensor.multinomial, "x num_samples:size", replacement=bool)
delegate("gumbel_softmax", functional.gumbel_softmax, temperature=float, hard=bool, axis=int)


# Layers and losses.
def _sequence_mask(x: Variable, maxlen: Any = -1, out_dtype: str = "int64") -> Variable:
    return functional.sequence_mask(x, None if isinstance(maxlen, int) and maxlen < 0 else maxlen, out_dtype)


def _huber_loss(input: Variable, label: Variable, delta: float) -> list[Variable]:
    return [functional.smooth_l1_loss(input, label, "none", delta), label - input]


def _bce_loss(input: Variable, label: Variable) -> Variable:
    return functional.binary_cross_entropy(input, label, reduction="none")


def _sigmoid_cross_entropy(x: Variable, label: Variable, factor: Variable | None = None) -> Variable:
    """`factor` is not the function's `pos_weight`: it is the whole coefficient of -log(sigmoid(x))."""
    losses = functional.binary_cross_entropy_with_logits(x, label, reduction="none")
    if factor is None:
        return losses
    return losses - tensor.where(label == -100, 0, (factor - 1) * functional.log_sigmoid(x))


def _cross_entropy(
    input: Variable, label: Variable, use_softmax: bool = True, axis: int = -1, **options: Any
) -> list[Variable]:
    """The probabilities and the losses, which are always computed in the stable way."""
    options.pop("numeric_stable_mode", None)
    if use_softmax:
        # As in `log_softmax`, Paddle clamps each score to at most 64 below the largest.
        input = tensor.maximum(input, tensor.max(input, axis, keepdim=True).detach() - 64)
    if options.get("soft_label"):
        options.pop("ignore_index", None)
    losses = functional.cross_entropy(
        input, label, reduction="none", use_softmax=use_softmax, axis=axis, **options
    )
    return [
        functional.softmax(input, axis) if use_softmax else input,
        tensor.unsqueeze(losses, axis) if losses.ndim < input.ndim else losses,
    ]


def _accuracy(scores: Variable, indices: Variable, label: Variable) -> Variable:
    """An op before this one has found the `indices` of the best scores."""
    return tensor.mean(tensor.any(indices == label.reshape([-1, 1]), 1).astype("float32"))


def _warpctc(log_probs: Variable, labels: Variable, **options: Any) -> Variable:
    return tensor.unsqueeze(functional.ctc_loss(log_probs, labels, reduction="none", **options), 1)


delegate("warpctc", _warpctc, "log_probs labels input_lengths label_lengths", blank=int, norm_by_times=bool)
delegate("gather_tree", functional.gather_tree, "ids parents")
delegate("accuracy", _accuracy, "scores indices label")
delegate(
    "fold", functional.fold, output_sizes=Ints, kernel_sizes=Ints, strides=Ints, paddings=Ints, dilations=Ints
)
delegate("maxout", functional.maxout, groups=int, axis=int)
delegate("bilinear", functional.bilinear, "x1 x2 weight bias")
delegate("sequence_mask", _sequence_mask, "x maxlen:size", out_dtype=DTypeName)
delegate("label_smooth", functional.label_smooth, "label prior_dist", epsilon=float)
delegate("log_loss", functional.log_loss, "input label", epsilon=float)
delegate("huber_loss", _huber_loss, "input label", delta=float)
delegate("bce_loss", _bce_loss, "input label")
delegate("kldiv_loss", functional.kl_div, "input label", reduction=str, log_target=bool)
delegate("nll_loss", functional.nll_loss, "input label weight", ignore_index=int, reduction=Reduction)
delegate(
    "sigmoid_cross_entropy_with_logits",
    _sigmoid_cross_entropy,
    "x label factor",
    normalize=Off,
    ignore_index=Literal[-100],
)
delegate(
    "cross_entropy_with_softmax",
    _cross_entropy,
    "input label",
    soft_label=bool,
    use_softmax=bool,
    numeric_stable_mode=bool,
    ignore_index=int,
    axis=int,
)
