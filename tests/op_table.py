"""One row for each public op: its call, sample inputs, dtypes, a NumPy reference and bad inputs.

`build` turns some of a row's cases into one program. Nothing here needs pytest or an executor.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

import oarlock
from oarlock.graph.builder import apply
from oarlock.graph.ops.random import next_key
from oarlock.nn import functional

BOOL = ("bool",)
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
FLOATS = ("float32", "float64", "float16", "bfloat16")
NUMBERS = FLOATS + INTEGERS
ALL = NUMBERS + BOOL


class Case:
    """The arguments of one call. An input is the shape of a sample, or an array to feed as it is."""

    def __init__(self, *inputs, **attributes):
        self.inputs, self.attributes = inputs, attributes

    def __repr__(self):
        inputs = (
            each if isinstance(each, tuple) else f"{each.dtype}{list(each.shape)}" for each in self.inputs
        )
        attributes = (f"{name}={value}" for name, value in self.attributes.items())
        return f"{type(self).__name__}({', '.join([*map(str, inputs), *attributes])})"


class KnownCase(Case):
    """A case that makes sense only with sizes that are known when the program is built."""


class Bad(NamedTuple):
    case: Case
    error: type[Exception]
    message: str
    dtype: str = "float32"


def same(dtype):
    return dtype


def floating(dtype):
    return dtype if dtype in FLOATS else "float32"


def always(result):
    return lambda dtype: result


@dataclass(eq=False)
class Row:
    """`reference` takes what `call` takes, with floats widened to float64 and integers as they are.

    The first dtype gets every case, and the others get the first two.
    """

    name: str
    call: Callable
    reference: Callable
    cases: Sequence[Case]
    dtypes: Sequence[str] = ALL
    result: Callable[[str], str] = same
    # The range of the samples, or a range for each input.
    domain: tuple | list = (-3, 3)
    # How many times the op is differentiated.
    order: int = 1
    # Given a dtype, cases that hold its special values.
    specials: Callable[[str], Sequence[Case]] = lambda dtype: ()
    signed_zeros: bool = True
    # The result must equal the reference's, rounded to the result's dtype.
    exact: bool = False
    # The result's shape depends on the values fed.
    fed_shape: bool = False
    bad: Sequence[Bad] = field(default_factory=list)

    def cases_for(self, dtype):
        return list(self.cases if dtype == self.dtypes[0] else self.cases[:2])

    def samples(self, case, dtype):
        """The case's inputs. They depend only on the row, the case and the dtype."""
        generator = np.random.default_rng(zlib.crc32(f"{self.name} {case}".encode()))
        domains = self.domain if isinstance(self.domain, list) else itertools.repeat(self.domain)
        return [
            sample(generator, each, dtype, *domain) if isinstance(each, tuple) else each
            for each, domain in zip(case.inputs, domains, strict=False)
        ]

    def expected(self, case, inputs):
        """The reference's results, as a list."""
        wide = [each.astype(np.float64) if each.dtype.name in FLOATS else each for each in inputs]
        with np.errstate(all="ignore"):
            return [np.asarray(each) for each in as_list(self.reference(*wide, **case.attributes))]


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def sample(generator, shape, dtype, low, high):
    """Floats are spread evenly, so that none tie, and are the same numbers in float32 and float64."""
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.5)
    if dtype in INTEGERS:
        lowest = max(math.ceil(3 * low), np.iinfo(dtype).min)
        return np.asarray(generator.integers(lowest, 3 * high, shape, endpoint=True)).astype(dtype)
    count = math.prod(shape)
    fractions = (generator.permutation(count) + generator.uniform(0.2, 0.8, count)) / max(count, 1)
    return (low + (high - low) * fractions).astype(np.float32).astype(dtype).reshape(shape)


@dataclass
class Built:
    """`results` has a list of variables for each case, and `inputs` a list of arrays."""

    program: object
    feed: dict
    inputs: list
    results: list

    @property
    def fetches(self):
        return [variable for variables in self.results for variable in variables]


def build(row, cases, dtype, *, unknown_sizes=False, order=0):
    """One program for all of `cases`. With an `order`, its results are gradients of `objective`."""
    built = Built(oarlock.static.Program(), {}, [], [])

    def declare(array, known):
        name = f"input_{len(built.feed)}"
        built.feed[name] = array
        return oarlock.static.data(
            name, list(array.shape) if known else [None] * array.ndim, array.dtype.name
        )

    with oarlock.static.program_guard(built.program, oarlock.static.Program()):
        for case in cases:
            known = not unknown_sizes or isinstance(case, KnownCase)
            arrays = row.samples(case, dtype)
            inputs = [declare(array, known) for array in arrays]
            sources = [inputs[index] for index in sampled(case)]
            for source in sources:
                source.stop_gradient = False
            results = as_list(row.call(*inputs, **case.attributes))
            shapes = [each.shape for each in row.expected(case, arrays)] if order else []
            for level in range(order):
                factors = [
                    declare(each.astype(result.dtype), known)
                    for each, result in zip(weights(shapes, level), results, strict=True)
                ]
                loss = objective(results, factors, squared=order == 2 and level == 0)
                found = oarlock.static.gradients([loss], sources)
                results = [
                    oarlock.zeros_like(source) if gradient is None else gradient
                    for gradient, source in zip(found, sources, strict=True)
                ]
                shapes = [arrays[index].shape for index in sampled(case)]
            built.inputs.append(arrays)
            built.results.append(results)
    return built


def sampled(case):
    """The positions of the inputs that gradients are taken for."""
    return [index for index, each in enumerate(case.inputs) if isinstance(each, tuple)]


def weights(shapes, level):
    generator = np.random.default_rng(level)
    return [sample(generator, shape, "float64", -1, 1) for shape in shapes]


def objective(results, factors, squared):
    """A weighted sum, of variables or of arrays. Squaring gives even a linear op a second derivative."""
    terms = [
        ((result * result if squared else result) * factor).sum()
        for result, factor in zip(results, factors, strict=True)
    ]
    return sum(terms[1:], terms[0])


def gradient_cases(row):
    """Those small enough for finite differences."""
    return [
        case
        for case in row.cases
        if sampled(case) and sum(math.prod(case.inputs[index]) for index in sampled(case)) <= 250
    ]


def programs(row):
    """The row's forward program in each dtype, then its gradient programs."""
    forward = [build(row, row.cases_for(dtype), dtype, unknown_sizes=True) for dtype in row.dtypes]
    return forward + [
        build(row, gradient_cases(row), "float32", unknown_sizes=True, order=order)
        for order in range(1, row.order + 1)
    ]


def special_values(dtype, extremes=True):
    """No subnormal numbers, since a device may flush them."""
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 59, limits.max - 1, limits.max]
        return np.array(sorted({value for value in values if value >= limits.min}), dtype)
    limits = ml_dtypes.finfo(dtype)
    values = [
        0,
        0.5,
        1,
        1.5,
        2,
        2.5,
        math.inf,
        *([float(limits.tiny), float(limits.max)] if extremes else []),
    ]
    return np.array([math.nan, *values, *(-float(value) for value in values)]).astype(dtype)


def each_special(dtype):
    return [Case(special_values(dtype))]


def special_pairs(dtype, extremes=True):
    values = special_values(dtype, extremes)
    return [Case(np.repeat(values, len(values)), np.tile(values, len(values)))]


def special_rows(dtype):
    """Rows of ones, with one special value early and another in the vector loop's tail; then as columns."""
    first, second = special_pairs(dtype, extremes=False)[0].inputs
    rows = np.ones((len(first), 19), dtype)
    rows[:, 2], rows[:, 18] = first, second
    return [Case(rows, axis=-1), Case(rows.T.copy(), axis=0)]


def only(dtypes, specials):
    return lambda dtype: specials(dtype) if dtype in dtypes else ()


def integers(*values, dtype="int64"):
    return np.array(values, dtype)


def scalar(value, dtype="int64"):
    return np.array(value, dtype)


def mask(*shape):
    return np.asarray(np.random.default_rng(len(shape)).random(shape) < 0.5)


ROWS: list[Row] = []


def row(*arguments, **options):
    ROWS.append(Row(*arguments, **options))


# Elementwise ops. They share their loops, so a few of them get the long lists of shapes.

LENGTHS = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 129)
UNARY = [Case((67,)), Case(()), Case((0,))]
BINARY = [Case((67,), (67,)), Case((3, 1), (5,)), Case((), ())]
EVERY_LENGTH = [Case((length,)) for length in LENGTHS]
BROADCASTS = [
    Case((4, 4), (4,)),
    Case((4, 4), (4, 1)),
    Case((4, 3), (1, 3)),
    Case((1, 3), (4, 3)),
    Case((5, 17), ()),
    Case((2, 1, 33), (3, 1)),
    Case((2, 3, 1, 5), (3, 4, 1)),
    Case((0, 3), (1, 3)),
    Case((2, 0), (2, 1)),
    Case((301, 515), (515,)),
]
NO_BROADCAST = Bad(Case((2, 3), (4, 3)), ValueError, "cannot be broadcast")
POSITIVE = (0.1, 4)


def unary(name, reference, *, module=oarlock, cases=UNARY, **options):
    options = {"dtypes": NUMBERS, "specials": each_special} | options
    row(name, getattr(module, name), reference, cases, **options)


def function(name, reference, **options):
    """An op that computes integers in float32."""
    options = {"dtypes": (*FLOATS, "int32"), "result": floating, "order": 2} | options
    unary(name, lambda x: reference(x.astype(np.float64)), specials=only(FLOATS, each_special), **options)


def binary(name, reference, *, cases=BINARY, **options):
    options = {"dtypes": NUMBERS, "specials": special_pairs, "bad": [NO_BROADCAST]} | options
    row(name, getattr(oarlock, name), reference, cases, **options)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


erf = np.vectorize(math.erf, otypes=[np.float64])

function("exp", np.exp, cases=UNARY + EVERY_LENGTH)
function("expm1", np.expm1)
function("log", np.log, domain=POSITIVE)
function("log1p", np.log1p, domain=POSITIVE)
function("log2", np.log2, domain=POSITIVE)
function("log10", np.log10, domain=POSITIVE)
function("sqrt", np.sqrt, domain=POSITIVE)
function("rsqrt", lambda x: 1 / np.sqrt(x), domain=POSITIVE)
function("reciprocal", np.reciprocal, domain=(0.3, 4))
function("tanh", np.tanh)
function("erf", erf)
function("sin", np.sin)
function("cos", np.cos)
function("tan", np.tan, domain=(-1.2, 1.2))
function("sigmoid", sigmoid, module=functional)
row(
    "gelu",
    functional.gelu,
    lambda x, approximate=False: (
        x
        / 2
        * (
            1
            + (
                np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
                if approximate
                else erf(x / math.sqrt(2))
            )
        )
    ),
    [Case((67,)), Case((3, 5), approximate=True)],
    dtypes=FLOATS,
)
unary("relu", lambda x: np.maximum(x, 0), module=functional, exact=True, signed_zeros=False, order=2)
unary("square", np.square, order=2)
unary("neg", np.negative, exact=True, bad=[Bad(Case((3,)), TypeError, "bool; cast it first", "bool")])
unary("abs", np.abs, exact=True, order=2)
unary("sign", np.sign, exact=True)
unary("floor", np.floor, exact=True)
unary("ceil", np.ceil, exact=True)
unary("round", np.round, exact=True)
for _name in ("isnan", "isinf", "isfinite", "logical_not"):
    unary(_name, getattr(np, _name), dtypes=ALL, result=always("bool"), order=0)
unary(
    "bitwise_not",
    np.invert,
    dtypes=INTEGERS + BOOL,
    order=0,
    bad=[Bad(Case((3,)), TypeError, "cast it first")],
)

binary("add", np.add, cases=BINARY + BROADCASTS, dtypes=ALL)
binary("subtract", np.subtract)
binary("multiply", np.multiply, cases=BINARY + BROADCASTS[:4], dtypes=ALL, order=2)
binary("divide", np.true_divide, result=floating, domain=[(-3, 3), (0.5, 3)], order=2)
binary("floor_divide", np.floor_divide, order=0, specials=lambda dtype: special_pairs(dtype, extremes=False))
binary("remainder", np.remainder, domain=[(-9, 9), (0.5, 3)])
binary("pow", np.power, domain=[(0.3, 3), (0, 2)], specials=only(FLOATS, special_pairs), order=2)
# Which of 0.0 and -0.0 NumPy calls the larger depends on the processor.
binary("maximum", np.maximum, exact=True, signed_zeros=False, order=2)
binary("minimum", np.minimum, exact=True, signed_zeros=False)
for _name, _reference in {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less_than": np.less,
    "less_equal": np.less_equal,
    "greater_than": np.greater,
    "greater_equal": np.greater_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
}.items():
    binary(_name, _reference, dtypes=ALL, result=always("bool"), order=0)
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    binary(
        _name, getattr(np, _name), dtypes=INTEGERS + BOOL, order=0, bad=[NO_BROADCAST._replace(dtype="int32")]
    )


def same_on_arrays(name, call, cases, **options):
    """A row whose call is Python's operators, which NumPy's arrays have too."""
    row(name, call, call, cases, **options)


same_on_arrays(
    "operators_with_numbers",
    lambda x: [x + 2, 2 - x, 3 * x, -x, abs(x), x // 2, x % 2, 7 // (x + 1), 7 % (x + 1), 2**x],
    UNARY,
    dtypes=("float32", "float64", "int64", "int32"),
    domain=(0.1, 3),
)
same_on_arrays(
    "operators_with_floats",
    lambda x: [x * 0.1, x / 3, 1.5 / x, 0.25 - x],
    UNARY,
    dtypes=(*FLOATS, "int64"),
    result=floating,
    domain=(0.5, 3),
)
same_on_arrays(
    "comparison_operators",
    lambda x, y: [x < y, x <= y, x > 1, x >= y, x == y, x != 0, ~(x < y) & (x > 0) | (y > 0) ^ (x > y)],
    BINARY,
    dtypes=("float32", "int32"),
    result=always("bool"),
    order=0,
)
same_on_arrays(
    "whole_power",
    lambda x, exponent: x**exponent,
    [Case((67,), exponent=exponent) for exponent in (2, 5, 0, 1, 3, 4)],
    dtypes=NUMBERS,
    specials=lambda dtype: [Case(special_values(dtype), exponent=exponent) for exponent in (2, 5)],
    order=2,
)
same_on_arrays(
    "fractional_power",
    lambda x, exponent: x**exponent,
    [Case((67,), exponent=exponent) for exponent in (0.5, -1.5, -1)],
    dtypes=(*FLOATS, "int32"),
    result=floating,
    domain=(0.5, 3),
    order=2,
)
row(
    "mixed_dtypes",
    lambda x, y: [x + y, y * x, oarlock.maximum(x, y), oarlock.concat([x, y])],
    lambda x, y: [x + y, y * x, np.maximum(x, y), np.concatenate([x, y])],
    [Case((5,), integers(1, -2, 3, 0, 7, dtype="int8")), Case((17,), mask(17))],
    dtypes=(*FLOATS, "int32", "int64"),
)
row(
    "scale",
    oarlock.scale,
    lambda x, scale=1, bias=0, bias_after_scale=True: (
        x * scale + bias if bias_after_scale else (x + bias) * scale
    ),
    [
        Case((67,), scale=3, bias=2),
        Case((3, 5), scale=2, bias=1, bias_after_scale=False),
        Case(()),
        Case((0,)),
    ],
    dtypes=NUMBERS,
    specials=lambda dtype: [Case(special_values(dtype), scale=2, bias=1)],
    order=2,
)
row(
    "clip",
    oarlock.clip,
    lambda x, min=None, max=None: np.clip(x, min, max),
    [Case((67,), min=1, max=2), Case((3, 5), max=1), Case((3, 5), min=-0.5)],
    dtypes=NUMBERS,
    specials=lambda dtype: [Case(special_values(dtype), min=1, max=2)],
    exact=True,
)
row(
    "where",
    oarlock.where,
    np.where,
    [
        Case(mask(67), (67,), (67,)),
        Case(mask(3, 1), (5,), ()),
        Case(mask(4), (4, 1), (2, 1, 1)),
        Case(mask(), (), ()),
        Case(mask(0, 3), (3,), (0, 1)),
    ],
    specials=lambda dtype: [Case(mask(len(each.inputs[0])), *each.inputs) for each in special_pairs(dtype)],
    exact=True,
    order=2,
    bad=[
        Bad(Case((3,), (3,), (3,)), TypeError, "condition must be .*bool"),
        Bad(Case(mask(2), (3,), (3,)), ValueError, "cannot be broadcast"),
    ],
)


def cast(x, dtype):
    """As NumPy, except where it leaves the result open: a float saturates, and NaN becomes 0."""
    if x.dtype != np.float64 or dtype not in INTEGERS:
        return x.astype(np.float64 if dtype in FLOATS else dtype)
    limits = np.iinfo(dtype)
    clipped = (
        0 if math.isnan(each) else int(min(max(each, limits.min), limits.max)) for each in x.ravel().tolist()
    )
    return np.fromiter(clipped, dtype).reshape(x.shape)


for _dtype in ALL:
    row(
        f"cast_to_{_dtype}",
        lambda x, dtype=_dtype: oarlock.cast(x, dtype),
        lambda x, dtype=_dtype: cast(x, dtype),
        UNARY[:1],
        result=always(_dtype),
        domain=(-40, 40),
        specials=each_special,
        exact=True,
        order=int(_dtype == "float64"),
    )


# Reductions.

ONE_AXIS = [
    Case((3, 67), axis=-1),
    Case((5, 17), axis=0, keepdim=True),
    Case((131,)),
    Case((4, 4), axis=0),
    Case((4, 4), axis=1, keepdim=True),
    Case((3, 4, 5), axis=1),
    Case((2, 3, 5)),
    Case((5, 1), axis=1),
    Case((0, 3), axis=1),
    Case(()),
]
SEVERAL_AXES = [Case((3, 4, 5), axis=[0, 2]), Case((2, 3, 2, 5), axis=[-1, 1], keepdim=True)]
OF_NOTHING = [Case((0, 3), axis=0), Case((2, 0), axis=1, keepdim=True), Case((0,))]
LONG = [Case((301, 515), axis=0), Case((301, 515), axis=1), Case((301, 515))]
ROW_LENGTHS = [Case((2, length), axis=1) for length in (3, 8, 15, 16, 33, 64, 65)]
NO_SUCH_AXIS = Bad(Case((2, 3), axis=2), ValueError, "axis 2 is out of range")
NO_ELEMENTS = Bad(Case((0, 3), axis=0), ValueError, "of nothing")


def reduction(name, cases, reference=None, **options):
    def reduce(x, axis=None, keepdim=False):
        axes = tuple(axis) if isinstance(axis, list) else axis
        return (reference or getattr(np, name))(x, axis=axes, keepdims=keepdim)

    options = {"dtypes": NUMBERS, "specials": special_rows, "signed_zeros": False} | options
    row(name, getattr(oarlock, name), reduce, cases, **options)


def mean(x, **options):
    return x.sum(**options) / np.ones_like(x).sum(**options)


reduction(
    "sum",
    ONE_AXIS + SEVERAL_AXES + OF_NOTHING + ROW_LENGTHS + LONG,
    lambda x, **options: x.sum(dtype=np.float64 if x.dtype == np.float64 else np.int64, **options),
    dtypes=ALL,
    result=lambda dtype: dtype if dtype in FLOATS else "int64",
    domain=(-1, 3),
    order=2,
    bad=[NO_SUCH_AXIS, Bad(Case((2, 3), axis=[1, -1]), ValueError, "only once")],
)
reduction(
    "mean",
    ONE_AXIS + SEVERAL_AXES + OF_NOTHING,
    mean,
    dtypes=FLOATS,
    order=2,
    bad=[NO_SUCH_AXIS, Bad(Case((3,)), TypeError, "cast it first", "int32")],
)
reduction("max", ONE_AXIS + SEVERAL_AXES + LONG, domain=(-5, 0), exact=True, order=2, bad=[NO_ELEMENTS])
reduction("min", ONE_AXIS[:6], domain=(1, 5), exact=True, bad=[NO_ELEMENTS])
for _name, _cases in (("argmax", ONE_AXIS + LONG), ("argmin", ONE_AXIS[:6])):
    reduction(_name, _cases, result=always("int64"), order=0, bad=[NO_SUCH_AXIS, NO_ELEMENTS])
row(
    "argmax_as_int32",
    lambda x: oarlock.argmax(x, axis=1, dtype="int32"),
    lambda x: x.argmax(axis=1),
    [Case((3, 67))],
    dtypes=("float32",),
    result=always("int32"),
    order=0,
)
for _name in ("any", "all"):
    _cases = [Case((67, 2), axis=1), Case((2, 67), axis=0), *SEVERAL_AXES, *OF_NOTHING, Case(())]
    reduction(_name, _cases, dtypes=("bool", "float32", "int64"), result=always("bool"), order=0)


# Views, joins and gathers: these only move elements.


def movement(name, call, reference, cases, **options):
    row(name, call, reference, cases, **({"exact": True, "dtypes": ("float32", "int64", "bool")} | options))


def reshape(x, shape):
    return x.reshape([x.shape[axis] if size == 0 and x.size else size for axis, size in enumerate(shape)])


def flatten(x, start_axis=0, stop_axis=-1):
    start, stop = (start_axis % x.ndim, stop_axis % x.ndim + 1) if x.ndim else (0, 0)
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


def expand(x, shape):
    old = [1] * (len(shape) - x.ndim) + list(x.shape)
    return np.broadcast_to(x, [kept if size == -1 else size for kept, size in zip(old, shape, strict=True)])


def as_axes(axis):
    return tuple(axis) if isinstance(axis, list) else axis


movement("assign", oarlock.assign, np.copy, UNARY, dtypes=ALL, specials=each_special)
movement(
    "reshape",
    oarlock.reshape,
    reshape,
    [
        Case((3, 4, 5), shape=[-1, 6]),
        Case((3, 4, 5), shape=[0, -1]),
        Case((), shape=[1, 1]),
        Case((1, 1), shape=[]),
        Case((0, 6), shape=[-1, 2, 3]),
    ],
    order=2,
    bad=[
        Bad(Case((2, 3), shape=[4, 2]), ValueError, "cannot reshape"),
        Bad(Case((2, 3), shape=[-1, 4]), ValueError, "cannot reshape"),
        Bad(Case((2, 3), shape=[-1, -1]), ValueError, "only one size may be -1"),
    ],
)
movement(
    "reshape_to_fed_shape",
    oarlock.reshape,
    reshape,
    [KnownCase((3, 4), integers(2, 6)), KnownCase((3, 4), integers(-1, 2, dtype="int32"))],
    fed_shape=True,
    bad=[Bad(KnownCase((2, 3), integers(4, 2)), ValueError, "cannot reshape")],
)
movement(
    "reshape_of_transposed",
    lambda x, shape: oarlock.reshape(x.T, shape),
    lambda x, shape: x.T.reshape(shape),
    [Case((4, 6), shape=[4, 6]), Case((4, 6), shape=[2, 3, 4]), Case((3, 17), shape=[-1])],
)
movement(
    "flatten",
    oarlock.flatten,
    flatten,
    [Case((2, 3, 5)), Case((2, 3, 4, 5), start_axis=1, stop_axis=2), Case(()), Case((2, 0, 3), start_axis=1)],
)
movement(
    "unsqueeze",
    oarlock.unsqueeze,
    lambda x, axis: np.expand_dims(x, as_axes(axis)),
    [Case((3, 5), axis=1), Case((3, 5), axis=[0, 3]), Case((), axis=-1)],
    bad=[Bad(Case((3,), axis=2), ValueError, "axis 2 is out of range")],
)
movement(
    "squeeze",
    oarlock.squeeze,
    lambda x, axis=None: np.squeeze(x, as_axes(axis)),
    [KnownCase((3, 1, 5), axis=1), KnownCase((1, 3, 1)), KnownCase((1, 3, 1), axis=[-1, 0])],
)
movement(
    "transpose",
    oarlock.transpose,
    lambda x, perm: x.transpose(perm),
    [
        Case((5, 17), perm=[1, 0]),
        Case((3, 3, 3), perm=[1, 2, 0]),
        Case((2, 3, 4, 5), perm=[0, -1, 1, 2]),
        Case((0, 3), perm=[1, 0]),
        Case((), perm=[]),
        Case((301, 515), perm=[1, 0]),
    ],
    dtypes=ALL,
    order=2,
    bad=[Bad(Case((2, 3), perm=[0, 0]), ValueError, "each of the input's 2 axes once")],
)
movement(
    "expand",
    oarlock.expand,
    expand,
    [
        KnownCase((3, 1), shape=[2, -1, 17]),
        Case((1, 5), shape=[3, 5]),
        Case((), shape=[2, 3]),
        Case((1, 3), shape=[0, 3]),
    ],
    order=2,
    bad=[Bad(Case((2, 3), shape=[4, 3]), ValueError, "cannot broadcast")],
)
movement(
    "indexing",
    lambda x, index: x[index],
    lambda x, index: x[index],
    [
        Case((5, 37), index=np.s_[1:4, ::-2]),
        Case((3, 4, 5), index=np.s_[-1, :, 2]),
        Case((67,), index=np.s_[::-1]),
        Case((67,), index=np.s_[3:1000:3]),
        Case((5,), index=np.s_[3:1]),
        Case((5,), index=np.s_[-9:-1]),
        Case((5,), index=2),
        Case((0, 3), index=np.s_[::-1, 1]),
        Case((2, 3, 4), index=np.s_[None, ..., 1:, None]),
        Case((4, 3), index=np.s_[[3, 0, 0, -1]]),
        Case((2, 3, 4), index=np.s_[1, :, [2, 0]]),
        Case((), index=...),
    ],
    dtypes=ALL,
    order=2,
    bad=[
        Bad(Case((3, 2), index=3), IndexError, "index 3 is out of range .* size 3"),
        Bad(Case((3, 2), index=np.s_[:, -3]), IndexError, "index -3 is out of range .* size 2"),
        Bad(Case((3,), index=np.s_[0, 0]), IndexError, "too many"),
        Bad(Case((3,), index=np.s_[::0]), ValueError, "step"),
    ],
)
movement(
    "indexing_with_fed_bounds",
    lambda x, start, end: [x[start:end], x[start]],
    lambda x, start, end: [x[start:end], x[start]],
    [
        Case((7, 3), scalar(2), scalar(-1)),
        Case((7, 3), scalar(-3), scalar(99)),
        Case((7,), scalar(5), scalar(2)),
    ],
    fed_shape=True,
    bad=[Bad(Case((3,), scalar(3), scalar(4)), IndexError, "index 3 is out of range")],
)
movement(
    "concat",
    lambda *parts, axis=0: oarlock.concat(list(parts), axis),
    lambda *parts, axis=0: np.concatenate(parts, axis),
    [
        Case((3, 17), (3, 1), (3, 5), axis=-1),
        Case((2, 5), (3, 5)),
        Case((2, 2, 3), (2, 0, 3), (2, 1, 3), axis=1),
        Case((5,)),
        Case((0, 2), (0, 3), axis=1),
    ],
    dtypes=ALL,
    order=2,
    bad=[
        Bad(Case((2, 3), (2, 4)), ValueError, "may differ only on axis 0"),
        Bad(Case((2, 3), (3,)), ValueError, "same rank"),
        Bad(Case((2, 3), (2, 3), axis=-3), ValueError, "axis -3 is out of range"),
    ],
)
movement(
    "stack",
    lambda *parts, axis=0: oarlock.stack(list(parts), axis),
    lambda *parts, axis=0: np.stack(parts, axis),
    [Case((3, 5), (3, 5), axis=-1), Case((), (), ())],
)
movement(
    "gather",
    oarlock.gather,
    lambda x, index, axis=0: np.take(x, index, axis),
    [
        Case((5, 17), integers(4, 0, 0, -1, 2)),
        Case((3, 7), integers(*range(7), *range(-7, 0), 6, 6, 6, dtype="int32"), axis=1),
        Case((2, 4, 3), integers(1, 1), axis=1),
        Case((5, 3), scalar(3)),
        Case((5, 3), integers()),
        Case((5, 0), integers(1, 2)),
    ],
    dtypes=ALL,
    order=2,
    bad=[
        Bad(Case((5, 3), integers(0, 5)), IndexError, "index 5 is out of range .* size 5"),
        Bad(Case((5, 3), integers(-4), axis=1), IndexError, "index -4 is out of range .* size 3"),
        Bad(Case((5, 3), integers(2**62)), IndexError, f"index {2**62} is out of range"),
        Bad(Case((0, 3), integers(0)), IndexError, "index 0 is out of range .* size 0"),
        Bad(Case((5, 3), (2,)), TypeError, "index must be"),
    ],
)


def index_add(x, index, updates, axis):
    result = x.copy()
    np.add.at(np.moveaxis(result, axis, 0), index, np.moveaxis(updates, axis, 0))
    return result


row(
    "index_add",
    lambda x, index, updates, axis: oarlock.index_add(x, index, axis, updates),
    index_add,
    [
        Case((5, 17), integers(4, 0, 4, -1), (4, 17), axis=0),
        Case((3, 4), integers(*[1] * 19, 3, dtype="int32"), (3, 20), axis=1),
        Case((3, 2), integers(), (0, 2), axis=0),
    ],
    dtypes=(*FLOATS, "int32", "int64"),
    bad=[
        Bad(Case((3, 2), integers(3), (1, 2), axis=0), IndexError, "index 3 is out of range"),
        Bad(Case((3, 2), integers(1), (2, 2), axis=0), ValueError, "updates must have shape"),
    ],
)


# Tensors made from attributes and sizes.

row(
    "shape",
    oarlock.shape,
    lambda x: np.array(x.shape, np.int64),
    [Case((3, 0, 5)), Case(()), Case((7,))],
    dtypes=("float32", "bool"),
    result=always("int64"),
    order=0,
)
row(
    "constants_like",
    lambda x: [oarlock.zeros_like(x), oarlock.ones_like(x), oarlock.full_like(x, 3)],
    lambda x: [np.zeros_like(x), np.ones_like(x), np.full_like(x, 3)],
    [Case((3, 67)), Case(()), Case((0, 2))],
    exact=True,
    order=0,
)
row(
    "full",
    lambda x, shape: [
        oarlock.zeros(shape, x.dtype),
        oarlock.ones(shape, x.dtype),
        oarlock.full(shape, x, x.dtype),
    ],
    lambda x, shape: [np.zeros(shape), np.ones(shape), np.full(shape, x.item())],
    [KnownCase((1,), shape=[3, 17]), Case((), shape=[]), Case((), shape=[0, 2])],
    exact=True,
    order=0,
    bad=[Bad(Case((), shape=[2, -3]), ValueError, "negative")],
)
row(
    "full_of_tensor",
    lambda x, shape: oarlock.full(shape, x, x.dtype),
    lambda x, shape: np.full(shape, x.item()),
    [KnownCase((1,), integers(3, 5)), KnownCase((), integers(0, 2, dtype="int32"))],
    dtypes=FLOATS,
    fed_shape=True,
    bad=[
        Bad(KnownCase((2,), integers(3, 5)), ValueError, "exactly one element"),
        Bad(KnownCase((), integers(3, -5)), ValueError, "negative"),
    ],
)
row(
    "literal",
    lambda x: x + oarlock.assign(np.arange(5).astype(x.dtype)),
    lambda x: x + np.arange(5).astype(x.dtype),
    [Case((3, 5))],
)


def split_mix(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def random_fractions(seed, count, bits=53):
    """The leading bits of SplitMix64's outputs, in Python's own integers."""
    states = (split_mix(seed) + step * 0x9E3779B97F4A7C15 for step in range(1, count + 1))
    return np.array([(split_mix(state % 2**64) >> 64 - bits) / 2**bits for state in states])


def gaussian(x, seed, mean, std):
    first, second = random_fractions(seed, 2 * x.size).reshape(-1, 2).T
    return (np.sqrt(-2 * np.log(1 - first)) * np.cos(math.tau * second) * std + mean).reshape(x.shape)


for _dtype, _bits in (("float32", 24), ("float64", 53)):
    row(
        f"uniform_{_dtype}",
        lambda x, **options: oarlock.uniform(oarlock.shape(x), x.dtype, **options),
        lambda x, seed, min, max, bits=_bits: (
            random_fractions(seed, x.size, bits).reshape(x.shape) * (max - min) + min
        ),
        [Case(shape, seed=7, min=-2.0, max=3.0) for shape in ((3, 67), (0, 2))],
        dtypes=(_dtype,),
        order=0,
    )
row(
    "gaussian",
    # No public call gives this op a seed of its own.
    lambda x, seed, **options: apply(
        "gaussian", next_key(seed), shape=oarlock.shape(x), dtype=x.dtype, **options
    ),
    gaussian,
    [Case(shape, seed=7, mean=1.0, std=0.5) for shape in ((3, 67), (0, 2))],
    dtypes=FLOATS,
    order=0,
)


# The matrix product, which has a test module of its own too.


def matmul(x, y, transpose_x=False, transpose_y=False):
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


row(
    "matmul",
    oarlock.matmul,
    matmul,
    [
        Case((5, 7), (7, 17)),
        Case((2, 3, 4), (2, 5, 4), transpose_y=True),
        Case((4, 4), (4, 4), transpose_x=True),
        Case((4, 3), (5, 4), transpose_x=True, transpose_y=True),
        Case((2, 3, 4), (4, 5)),
        Case((2, 4, 3), (5, 4), transpose_x=True, transpose_y=True),
        Case((2, 1, 3, 4), (3, 4, 2)),
        Case((17,), (17,)),
        Case((4,), (2, 4, 3)),
        Case((2, 3, 4), (4,)),
        Case((3, 0), (0, 2)),
        Case((0, 3), (3, 2)),
    ],
    dtypes=(*FLOATS, "int32", "int64"),
    domain=(-1, 1),
    order=2,
    bad=[
        Bad(Case((2, 3), (4, 5)), ValueError, "3 columns, but the second has 4 rows"),
        Bad(Case((2, 2, 3), (3, 3, 2)), ValueError, "cannot be broadcast"),
        Bad(Case((), (3,)), ValueError, "at least one axis"),
    ],
)
row(
    "linear",
    functional.linear,
    lambda x, weight, bias=0: x @ weight + bias,
    [Case((5, 7), (7, 17), (17,)), Case((2, 3, 4), (4, 5))],
    dtypes=FLOATS,
    domain=(-1, 1),
)


# Softmax, the loss and the metric.


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis=axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def cross_entropy(logits, label, reduction="mean", ignore_index=-100, axis=-1, soft_label=False):
    logarithms = log_softmax(logits, axis)
    if soft_label:
        losses = -(label * logarithms).sum(axis=axis, keepdims=True)
        counted = np.ones_like(losses)
    else:
        column = label if label.ndim == logits.ndim else np.expand_dims(label, axis)
        counted = column != ignore_index
        picked = np.take_along_axis(logarithms, np.where(counted, column, 0), axis)
        losses = np.where(counted, -picked, 0).reshape(label.shape)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


def accuracy(scores, label, k=1):
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return (best == label).any(axis=1).mean()


def labels(classes, *shape, dtype="int64"):
    return np.random.default_rng(classes).integers(0, classes, shape).astype(dtype)


def large_logits(dtype):
    return [*special_rows(dtype), Case(np.array([[1024, 1000, -1024], [-9984, -9984, -9984]]).astype(dtype))]


SOFTMAX = [
    Case((3, 67)),
    Case((5, 17), axis=0),
    Case((4, 4), axis=0),
    Case((2, 3, 5), axis=1),
    Case((10,)),
    Case((3, 1)),
    Case((0, 3)),
    Case((3, 0)),
    Case((301, 515)),
]
for _name, _reference in {
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "log_softmax": log_softmax,
}.items():
    row(
        _name,
        getattr(functional, _name),
        _reference,
        SOFTMAX,
        dtypes=FLOATS,
        specials=large_logits,
        signed_zeros=False,
        order=2,
        bad=[NO_SUCH_AXIS, Bad(Case((3,)), TypeError, "cast it first", "int64")],
    )
row(
    "cross_entropy",
    functional.cross_entropy,
    cross_entropy,
    [
        Case((7, 10), labels(10, 7, 1)),
        Case((3, 67), labels(67, 3, dtype="int32"), reduction="none"),
        Case((4, 4), labels(4, 4, 1), reduction="none"),
        Case((5, 3), integers(0, 1, 2, 1, 0), ignore_index=1),
        Case((2, 3, 5), labels(5, 2, 3), reduction="sum"),
        Case((2, 3, 5), labels(3, 2, 1, 5), axis=1),
        Case((4, 5), np.eye(4, 5, dtype=np.float32) * 0.375 + 0.125, soft_label=True),
        Case((0, 3), labels(3, 0), reduction="sum"),
    ],
    dtypes=FLOATS,
    specials=lambda dtype: [
        Case(
            np.array([[0, -np.inf, 1], [1024, 0, -1024], [0, 1, -np.inf]]).astype(dtype),
            integers(0, 2, 2),
            reduction="none",
        )
    ],
    order=2,
    bad=[
        Bad(Case((2, 3), integers(0, 3)), IndexError, "label 3 is out of range: there are 3 classes"),
        Bad(Case((2, 3), integers(-1, 0)), IndexError, "label -1 is out of range"),
        Bad(Case((2, 3), integers(0, 1, 2)), ValueError, "one label for each row"),
        Bad(Case((2, 3), integers(0, 1), reduction="median"), ValueError, "reduction"),
    ],
)
row(
    "mse_loss",
    functional.mse_loss,
    lambda x, y, reduction="mean": getattr(np, reduction)((x - y) ** 2),
    [Case((5, 17), (5, 17)), Case((4, 1), (4, 1), reduction="sum")],
    dtypes=FLOATS,
)
row(
    "accuracy",
    oarlock.static.accuracy,
    accuracy,
    [
        Case((67, 5), labels(5, 67, 1)),
        Case((33, 17), labels(17, 33, 1, dtype="int32"), k=5),
        Case(np.zeros((3, 4), np.float32), integers(0, 1, 3)[:, None], k=2),
    ],
    dtypes=FLOATS,
    result=always("float32"),
    order=0,
    bad=[
        Bad(Case((2, 3), labels(3, 2, 1), k=4), ValueError, "k must be from 1 to the number of classes"),
        Bad(Case((2, 3), integers(0, 3)[:, None]), IndexError, "label 3 is out of range"),
    ],
)
