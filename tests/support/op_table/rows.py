"""What a row of the op table is: a public call, sample inputs, dtypes, a NumPy reference and bad inputs.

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

BOOL = ("bool",)
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "uint64", "uint32", "uint16")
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

    def __post_init__(self):
        # uint16 takes the paths of uint8 and int16, so only casts, which have a path for each pair, get it.
        if "uint64" in self.dtypes and not self.name.startswith("cast"):
            self.dtypes = [each for each in self.dtypes if each != "uint16"]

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
        return oarlock.static.data(name, list(array.shape) if known else [None] * array.ndim, array.dtype)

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
    """The row's forward program, and that of its highest gradient, which holds the lower ones."""
    yield build(row, row.cases, row.dtypes[0], unknown_sizes=True)
    if row.order:
        yield build(row, gradient_cases(row), "float32", unknown_sizes=True, order=row.order)


def special_values(dtype, extremes=True):
    """No subnormal numbers, since a device may flush them."""
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 59, limits.max - 1, limits.max]
        values += [limits.max // 2 + 1] if limits.min == 0 else []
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
