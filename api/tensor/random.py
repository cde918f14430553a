"""Random tensors. Each run draws new values, and `oarlock.seed` makes the sequence repeat."""

from typing import Any, SupportsIndex

from oarlock.arguments import Shape, Size, Tensor, as_integer, as_number, as_shape, as_size, as_variable
from oarlock.framework import dtype_or_default
from oarlock.graph import builder
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOAT64, FLOATS, INT64, INTEGERS, UINT64, as_dtype, exact_number
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.random import next_key
from oarlock.graph.program import Variable
from oarlock.tensor.manipulation import unsqueeze
from oarlock.tensor.reductions import argmax, sum
from oarlock.tensor.searching import argsort, topk

__all__ = [
    "bernoulli",
    "multinomial",
    "normal",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "standard_normal",
    "uniform",
]

# One fraction has 53 bits, which is enough to choose evenly among this many integers.
_MOST_CHOICES = 2**32


def _draw(op_type: str, shape: Shape, dtype: Any, seed: SupportsIndex = 0, **numbers: float) -> Variable:
    attributes = {name: float(as_number(number, name)) for name, number in numbers.items()}
    sizes, dtype = as_shape(shape), dtype_or_default(dtype)
    return builder.apply(op_type, next_key(as_integer(seed, "seed")), shape=sizes, dtype=dtype, **attributes)


def uniform(
    shape: Shape,
    dtype: Any = None,
    min: float = 0.0,
    max: float = 1.0,
    seed: SupportsIndex = 0,
    name: str | None = None,
) -> Variable:
    """A seed other than 0 gives the same values in every run."""
    if as_number(min, "min") > as_number(max, "max"):
        raise ValueError(f"a uniform draw needs its lower bound first, but the bounds are {min} and {max}")
    return _draw("uniform", shape, dtype, seed, low=min, high=max)


def rand(shape: Shape, dtype: Any = None, name: str | None = None) -> Variable:
    return uniform(shape, dtype)


def gaussian(shape: Shape, mean: float, std: float, dtype: Any) -> Variable:
    if as_number(std, "std") < 0:
        raise ValueError(f"std cannot be negative, but it is {std}")
    return _draw("gaussian", shape, dtype, mean=mean, std=std)


def randn(shape: Shape, dtype: Any = None, name: str | None = None) -> Variable:
    return gaussian(shape, 0.0, 1.0, dtype)


def normal(
    mean: float | Variable = 0.0,
    std: float | Variable = 1.0,
    shape: Shape | None = None,
    name: str | None = None,
) -> Variable:
    """If `mean` or `std` is a tensor, there is one draw for each of its elements."""
    if isinstance(mean, Variable) or isinstance(std, Variable):
        if shape is not None:
            raise ValueError("normal takes its shape from a tensor mean or std; leave shape out")
        both = builder.elementwise("add", mean, std)
        return randn(builder.shape_of(both), both.dtype) * std + mean
    if shape is None:
        raise ValueError("normal needs a shape when mean and std are both numbers")
    return gaussian(shape, mean, std, None)


standard_normal = randn


def rand_like(input: Tensor, name: str | None = None, *, dtype: Any = None) -> Variable:
    input = as_variable(input)
    return rand(builder.shape_of(input), input.dtype if dtype is None else dtype)


def randn_like(x: Tensor, dtype: Any = None, name: str | None = None) -> Variable:
    x = as_variable(x)
    return randn(builder.shape_of(x), x.dtype if dtype is None else dtype)


def _integers(low: SupportsIndex, high: SupportsIndex | None, shape: Shape, dtype: Any) -> Variable:
    low, high = (
        (0, as_integer(low, "low")) if high is None else (as_integer(low, "low"), as_integer(high, "high"))
    )
    if low >= high:
        raise ValueError(
            f"there is no integer to draw: low must be below high, but they are {low} and {high}"
        )
    for end in (low, high - 1):
        exact_number(end, dtype if dtype in INTEGERS else INT64)
    wide = UINT64 if dtype == UINT64 else INT64
    if (span := high - low) <= _MOST_CHOICES:
        return ((rand(shape, FLOAT64) * span).astype(wide) + low).astype(dtype)
    # First a block of integers, of which the last may be short, and then one integer in it.
    whole_blocks, rest = divmod(span, _MOST_CHOICES)
    block = (rand(shape, FLOAT64) * (span / _MOST_CHOICES)).astype(wide)
    within = rand(shape, FLOAT64) * choose(block == whole_blocks, rest, _MOST_CHOICES)
    return (block * _MOST_CHOICES + within.astype(wide) + low).astype(dtype)


def randint(
    low: SupportsIndex = 0,
    high: SupportsIndex | None = None,
    shape: Shape = [1],  # noqa: B006
    dtype: Any = None,
    name: str | None = None,
) -> Variable:
    """Integers in [low, high), or in [0, low) if there is no `high`."""
    if (dtype := INT64 if dtype is None else as_dtype(dtype)) not in INTEGERS:
        raise TypeError(f"randint needs an integer dtype, but got {dtype}; cast its result instead")
    return _integers(low, high, shape, dtype)


def randint_like(
    x: Tensor,
    low: SupportsIndex = 0,
    high: SupportsIndex | None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Variable:
    x = as_variable(x)
    return _integers(low, high, builder.shape_of(x), x.dtype if dtype is None else as_dtype(dtype))


def randperm(n: Size, dtype: Any = "int64", name: str | None = None) -> Variable:
    count, dtype = as_size(n, "n"), as_dtype(dtype)
    if isinstance(count, int) and count > 0:
        exact_number(count - 1, dtype)
    return argsort(rand([count], FLOAT64)).astype(dtype)


def bernoulli(x: Tensor, p: float | None = None, name: str | None = None) -> Variable:
    """1 with the probability that each element of `x` holds, or with `p` throughout, and otherwise 0."""
    x, rule = as_variable(x), "bernoulli needs probabilities between 0 and 1"
    if p is not None:
        if not 0 <= (p := as_number(p, "p")) <= 1:
            raise ValueError(f"{rule}, but p is {p}")
        return (rand_like(x, dtype=FLOAT64) < p).astype(x.dtype)
    require_dtype(x.meta, FLOATS, "the input of bernoulli")
    chances = builder.apply("require_elements", x, (x >= 0) & (x <= 1), rule=rule)
    return (rand_like(x, dtype=FLOAT64) < chances).astype(x.dtype)


def multinomial(
    x: Tensor, num_samples: SupportsIndex = 1, replacement: bool = False, name: str | None = None
) -> Variable:
    """Positions along the last axis, each drawn with a probability in proportion to its weight.

    Without replacement the positions race: each has an exponential waiting time whose rate is its weight, and
    the first ones win. So they do for a single draw, since that race fuses into one kernel.
    """
    x, count = as_variable(x), as_integer(num_samples, "num_samples")
    require_dtype(x.meta, FLOATS, "the input of multinomial")
    if x.ndim not in (1, 2) or count < 1:
        raise ValueError(
            f"multinomial needs one axis or two, and num_samples >= 1, but got {x!r} and {count}"
        )
    needed = 1 if replacement else count
    if 0 <= x.shape[-1] < needed:
        raise ValueError(f"multinomial cannot draw {needed} different positions from the rows of {x!r}")
    weights = x.astype(FLOAT64)
    rule = "multinomial needs weights that are finite and not negative"
    weights = builder.apply("require_elements", weights, (weights >= 0) & weights.isfinite(), rule=rule)
    # Scaled to at most 1, weights can be divided by any waiting time.
    largest = builder.apply("finite_max", weights, axes=(x.ndim - 1,), keepdim=True)
    rule = f"multinomial needs rows with at least {needed} of their weights above 0"
    has_enough = largest > 0 if needed == 1 else sum(weights > 0, -1, keepdim=True) >= needed
    weights = weights / builder.apply("require_elements", largest, has_enough, rule=rule)
    if needed > 1:
        return topk(weights / -rand_like(weights).log(), count)[1]
    *rows, classes = (builder.size_of(x, axis) for axis in range(x.ndim))
    if count > 1:
        return positions_at_fractions(weights, rand([*rows, count], FLOAT64))
    return argmax(unsqueeze(weights, -2) / -rand([*rows, count, classes], FLOAT64).log(), -1)


def positions_at_fractions(weights: Variable, fractions: Variable) -> Variable:
    """Lays each row's weights end to end, and finds which of them covers each fraction of the total.

    A fraction is below 1, so it never falls on a weight of 0.
    """
    ends = builder.apply("cumsum", weights, axis=-1, exclusive=False, reverse=False)
    total = builder.apply("finite_max", ends, axes=(ends.ndim - 1,), keepdim=True)
    return builder.apply("searchsorted", ends[..., :-1], fractions * total, right=True)
