"""Appending nodes to the ONNX graph that is being written."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, overload

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INT32, INT64, UINT32, UINT64, DType
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import Shape

try:
    import onnx as onnx
except ImportError as error:
    raise ImportError("ONNX models need the onnx package; install Oarlock with its `onnx` extra") from error

# The standard allows more, but ONNX Runtime has these in no wider type.
_FLOAT32_ONLY = "Acos Acosh Asin Asinh Atan Atanh Conv ConvTranspose Cosh Erf Sinh".split()  # noqa: SIM905
# ONNX Runtime lacks these ops for uint64, so they take int64. The first kind gives the same bits in either.
_WRAPPING = ("Add", "Sub", "Mul", "Neg", "CumSum", "ReduceSum", "ScatterElements", "Equal", "Pad", "Trilu")
_ORDERING = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin")
_LOWEST_INT64 = -(2**63)
# Constants of up to this many elements are shared, and are cast as the model is written.
_MOST_FOLDED = 64


def _operator(
    op_type: str, dtype: DType | None = None, reflected: bool = False
) -> Callable[..., "OnnxTensor"]:
    def method(self: "OnnxTensor", other: Any) -> "OnnxTensor":
        return node(op_type, *((other, self) if reflected else (self, other)), dtype=dtype)

    return method


@dataclass(frozen=True, eq=False)
class OnnxTensor:
    """A tensor of the ONNX graph, with Python's operators.

    Only one that corresponds to a variable of the program has a `meta`, and so a known shape.
    """

    name: str
    dtype: DType
    meta: TensorMeta | None = None
    # The elements, if it is a small constant.
    array: Array | None = None
    # For a 16-bit value that was computed in a wider dtype, the wide result. Casts start from that.
    unrounded: "OnnxTensor | None" = None

    @property
    def shape(self) -> Shape:
        assert self.meta is not None
        return self.meta.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> "Integer":
        size = self.shape[axis]
        return size if isinstance(size, int) else element(shape_of(self), axis % self.rank)

    @property
    def sizes(self) -> list["Integer"]:
        return [self.size(axis) for axis in range(self.rank)]

    def like(self, meta: TensorMeta | None) -> "OnnxTensor":
        return replace(self, meta=meta)

    def astype(self, dtype: DType) -> "OnnxTensor":
        """ONNX's cast: integers wrap, and a float that does not fit an integer gives anything."""
        if dtype == self.dtype:
            return self
        if self.unrounded is not None:
            return self.unrounded.astype(dtype).like(self.meta)
        if self.array is not None:
            with np.errstate(all="ignore"):
                return constant(self.array.astype(dtype)).like(self.meta)
        return node("Cast", self, dtype=dtype, to=element_type(dtype)).like(self.meta)

    def widened(self) -> "OnnxTensor":
        """The value in a dtype that runtimes compute in. They only store and move narrower ones."""
        if self.dtype == UINT32:
            return self.astype(INT64)
        is_narrow = self.dtype.kind in "iu" and self.dtype.itemsize < 4
        return self.astype(FLOAT32 if self.dtype in HALVES else INT32 if is_narrow else self.dtype)

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    # It rounds towards zero, so it is for integers that are not negative.
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    __lt__, __le__ = _operator("Less", BOOL), _operator("LessOrEqual", BOOL)
    __gt__, __ge__ = _operator("Greater", BOOL), _operator("GreaterOrEqual", BOOL)
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    equals = _operator("Equal", BOOL)

    def __neg__(self) -> "OnnxTensor":
        return node("Neg", self)

    def __abs__(self) -> "OnnxTensor":
        return node("Abs", self)

    def __invert__(self) -> "OnnxTensor":
        return node("Not", self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name} has no value while the model is being written")


# A size, an index or a bound: a number if it is known, and otherwise a 0-d int64 tensor.
Integer: TypeAlias = int | OnnxTensor


@dataclass
class Writer:
    """The state of one export. Constants go into the outermost graph, which subgraphs can read."""

    opset: int
    names: set[str]
    arrays: dict[str, Array] = field(default_factory=dict)
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    # What cannot be exported, and why, each with the lines that need it.
    problems: dict[str, dict[str, None]] = field(default_factory=dict)
    # New values are named after this, which is the variable that they help to compute.
    stem: str = "value"
    # New nodes are named after this, which is the layer of the op that they stand for.
    scope: str = ""
    constants: dict[Any, OnnxTensor] = field(default_factory=dict)
    # The outputs of the nodes in this graph and the enclosing ones, by op and inputs, so that equal nodes are
    # written once.
    made: ChainMap[Any, list[str]] = field(default_factory=ChainMap)
    # The vector that each extracted element came from, so that joining all its elements reuses it.
    vectors: dict[str, OnnxTensor] = field(default_factory=dict)
    counts: dict[str, Iterator[int]] = field(default_factory=dict)

    def fresh_name(self, wanted: str) -> str:
        name, counts = wanted, self.counts.setdefault(wanted, itertools.count(1))
        while name in self.names:
            name = f"{wanted}_{next(counts)}"
        self.names.add(name)
        return name

    def refuse(self, problem: str, where: object) -> None:
        self.problems.setdefault(problem, {})[str(where)] = None


_current: ContextVar[Writer] = ContextVar("model being exported")


def writer() -> Writer:
    return _current.get()


@contextmanager
def writing(target: Writer) -> Iterator[None]:
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)


def require_opset(version: int) -> None:
    if writer().opset < version:
        raise NotImplementedError(f"it needs opset_version={version} or later")


def element_type(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def stored(name: str, array: Array) -> OnnxTensor:
    name = writer().fresh_name(name)
    writer().arrays[name] = array
    return OnnxTensor(name, array.dtype, TensorMeta(array.shape, array.dtype))


def constant(values: Any, dtype: DType | None = None) -> OnnxTensor:
    with np.errstate(over="ignore"):
        array = np.asarray(values, dtype)
    if array.size > _MOST_FOLDED:
        return stored("constant", array)
    key, known = (array.dtype, array.shape, array.tobytes()), writer().constants
    if key not in known:
        known[key] = replace(stored("constant", array), array=array)
    return known[key]


def as_value(given: Any, dtype: DType = INT64) -> OnnxTensor:
    """A number takes `dtype`, and a list of integers, known or not, becomes an int64 vector."""
    if isinstance(given, OnnxTensor):
        return given
    return _vector(list(given)) if isinstance(given, list | tuple | range) else constant(given, dtype)


def _vector(entries: list[Integer]) -> OnnxTensor:
    if are_known(entries):
        return constant(entries, INT64)
    if isinstance(entries[0], OnnxTensor) and (whole := writer().vectors.get(entries[0].name)) is not None:
        names = [each.name if isinstance(each, OnnxTensor) else None for each in entries]
        if whole.shape == (len(names),) and names == [element(whole, at).name for at in range(len(names))]:
            return whole
    parts = (node("Unsqueeze", each, [0]) if isinstance(each, OnnxTensor) else [each] for each in entries)
    return node("Concat", *parts, axis=0)


def are_known(entries: Iterable[Any]) -> bool:
    return not any(isinstance(each, OnnxTensor) for each in entries)


def element(vector: OnnxTensor, index: int) -> OnnxTensor:
    found = node("Gather", vector, as_value(index), axis=0)
    writer().vectors[found.name] = vector
    return found


def shape_of(x: OnnxTensor) -> OnnxTensor:
    if x.meta is None:
        return node("Shape", x, dtype=INT64)
    if all(isinstance(size, int) for size in x.shape):
        return as_value(x.shape)
    return node("Shape", x, dtype=INT64).like(TensorMeta((x.rank,), INT64))


def node(op_type: str, *inputs: Any, dtype: DType | None = None, **attributes: Any) -> OnnxTensor:
    """Appends a node with one output.

    By default that, like any number among the inputs, has the first tensor's dtype.
    """
    first = next((each.dtype for each in inputs if isinstance(each, OnnxTensor)), INT64)
    if first == FLOAT64 and op_type in _FLOAT32_ONLY:
        raise NotImplementedError(f"ONNX Runtime has no {op_type} in float64; compute it in float32")
    values = [None if each is None else as_value(each, first) for each in inputs]
    while values[-1] is None:  # ONNX Runtime crashes on some optional inputs that are listed as absent.
        values.pop()
    if first == UINT64 and op_type in (*_WRAPPING, *_ORDERING):
        convert = in_signed_order if op_type in _ORDERING else lambda each: each.astype(INT64)
        operands = (convert(each) if each is not None and each.dtype == UINT64 else each for each in values)
        result = node(op_type, *operands, dtype=dtype, **attributes)
        if dtype is not None:
            return result
        return (result + _LOWEST_INT64 if op_type in _ORDERING else result).astype(UINT64)
    return append_node(op_type, values, [first if dtype is None else dtype], **attributes)[0]


def in_signed_order(x: OnnxTensor) -> OnnxTensor:
    """A uint64 tensor less 2**63, which is an int64 tensor whose elements are in the same order."""
    return (x.astype(INT64) + _LOWEST_INT64).like(x.meta and replace(x.meta, dtype=INT64))


def append_node(
    op_type: str, inputs: Sequence[OnnxTensor | None], dtypes: Sequence[DType], **attributes: Any
) -> list[OnnxTensor]:
    """A node with an output for each of `dtypes`."""
    target, read = writer(), tuple("" if each is None else each.name for each in inputs)
    owns_graphs = any(isinstance(each, onnx.GraphProto) for each in attributes.values())
    key = object() if owns_graphs else (op_type, read, repr(attributes))
    if key not in target.made:
        target.made[key] = names = [target.fresh_name(f"{target.stem}/{op_type}") for _ in dtypes]
        name = target.fresh_name(f"{target.scope}/{op_type}")
        target.nodes.append(onnx.helper.make_node(op_type, read, names, name, **attributes))
    return list(map(OnnxTensor, target.made[key], dtypes))


@overload
def where(condition: OnnxTensor, if_true: Any, if_false: Any) -> OnnxTensor: ...
@overload
def where(condition: OnnxTensor | bool, if_true: Integer, if_false: Integer) -> Integer: ...
def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Any of the three may be known, so that one formula serves sizes of both kinds."""
    if not isinstance(condition, OnnxTensor):
        return if_true if condition else if_false
    dtype = next((each.dtype for each in (if_true, if_false) if isinstance(each, OnnxTensor)), INT64)
    first, second = (as_value(each, dtype).widened() for each in (if_true, if_false))
    if dtype == UINT64:
        first, second = first.astype(INT64), second.astype(INT64)
    if dtype == BOOL:
        return (condition & first) | (~condition & second)
    return node("Where", condition, first, second, dtype=first.dtype).astype(dtype)


@overload
def larger(first: OnnxTensor, second: Any) -> OnnxTensor: ...
@overload
def larger(first: Integer, second: Integer) -> Integer: ...
def larger(first: Any, second: Any) -> Any:
    return max(first, second) if are_known((first, second)) else node("Max", first, second)


@overload
def smaller(first: OnnxTensor, second: Any) -> OnnxTensor: ...
@overload
def smaller(first: Integer, second: Integer) -> Integer: ...
def smaller(first: Any, second: Any) -> Any:
    return min(first, second) if are_known((first, second)) else node("Min", first, second)


def product(sizes: Iterable[Integer]) -> Integer:
    factors = [size for size in sizes if isinstance(size, OnnxTensor) or size != 1]
    return functools.reduce(lambda left, right: left * right, factors) if factors else 1


def isnan(x: OnnxTensor) -> OnnxTensor:
    return node("IsNaN", x, dtype=BOOL) if x.dtype in FLOATS else filled(shape_of(x), False, BOOL)


def filled(shape: Any, number: Any, dtype: DType) -> OnnxTensor:
    return expanded(as_value(number, dtype), shape)


def expanded(x: OnnxTensor, shape: Any) -> OnnxTensor:
    """`x` broadcast to `shape`, avoiding an `Expand` from 1 to 0, which ONNX Runtime drops as a no-op."""
    sizes = as_value(shape)
    if sizes.array is None or 0 not in sizes.array:
        return node("Expand", x.widened(), sizes).astype(x.dtype)
    # Broadcasting against nothing keeps the sizes that only `x` knows.
    return where(constant(np.zeros(sizes.array, BOOL)), x, x)


def reshaped(x: OnnxTensor, shape: Any) -> OnnxTensor:
    """`x` in `shape`, where 0 is a literal size and does not copy the input's."""
    return node("Reshape", x, shape, allowzero=1)


def unsqueezed(x: OnnxTensor, axes: Sequence[int]) -> OnnxTensor:
    """`x` with new axes of size 1, at the positions `axes` of the result."""
    return node("Unsqueeze", x, axes) if axes else x


def checked(x: OnnxTensor, valid: OnnxTensor) -> OnnxTensor:
    """`x`, unless an element of `valid` is false. Then the run fails, at an index that is out of range."""
    failures = node("ReduceSum", (~valid).astype(INT64), keepdims=0)
    return node("Gather", unsqueezed(x, [0]), failures, axis=0).like(x.meta)


def checked_sizes(x: OnnxTensor, conditions: Iterable[OnnxTensor | bool]) -> OnnxTensor:
    """`checked`, for conditions on sizes. A shape rule has already refused any that is known to be false."""
    open_ones = [each for each in conditions if isinstance(each, OnnxTensor)]
    return checked(x, functools.reduce(OnnxTensor.__and__, open_ones)) if open_ones else x


def ranged(start: Integer, end: Integer, step: Integer) -> OnnxTensor:
    """A `Range` that ONNX Runtime cannot misread.

    It rewrites a `Gather` by a plain `Range` into a `Slice`, which counts negative bounds from the end.
    """
    if isinstance(start, int) and isinstance(step, int) and start >= 0 and step > 0:
        return node("Range", start, larger(end, 0), step)
    return -node("Range", -start, -end, -step)


def counted(size: Integer, trailing: int = 0) -> OnnxTensor:
    """0, 1, 2, ... short of `size`, followed by `trailing` axes of size 1."""
    return unsqueezed(node("Range", 0, size, 1), range(1, trailing + 1))
