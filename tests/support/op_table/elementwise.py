"""Elementwise ops. They share their loops, so a few of them get the long lists of shapes."""

import math

import numpy as np

import oarlock
from oarlock.graph.builder import apply
from oarlock.nn import functional
from support.op_table.rows import (
    ALL,
    BOOL,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Bad,
    Case,
    always,
    each_special,
    floating,
    integers,
    mask,
    only,
    row,
    special_pairs,
    special_values,
)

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


def truncated_quotient(x, y):
    """In Python's integers, which are exact."""
    quotient = np.frompyfunc(
        lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0, 2, 1
    )
    exact = np.asarray(quotient(x.astype(object), y.astype(object)) % 2**64, np.uint64)
    return exact.astype(x.dtype)


row(
    "trunc_divide",
    lambda x, y: apply("trunc_divide", x, y),
    truncated_quotient,
    BINARY,
    dtypes=INTEGERS,
    domain=[(-99, 99), (-4, 4)],
    order=0,
    specials=special_pairs,
    bad=[Bad(Case((2,), (2,)), TypeError, "must be one of")],
)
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
        lambda x, dtype=_dtype: oarlock.cast(x, np.dtype(dtype)),
        lambda x, dtype=_dtype: cast(x, dtype),
        UNARY[:1],
        result=always(_dtype),
        domain=(-40, 40),
        specials=each_special,
        exact=True,
        order=int(_dtype == "float64"),
    )


for _name, _source, _target in (("integers", "float32", "int32"), ("floats", "int32", "float32")):
    row(
        f"bitcast_to_{_name}",
        lambda x: apply("bitcast", x),
        lambda x, source=_source, target=_target: x.astype(source).view(target),
        [Case(np.linspace(-3, 3, 67, dtype="float32").view(_source))],
        dtypes=(_source,),
        result=always(_target),
        exact=True,
        order=0,
    )
