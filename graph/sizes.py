"""Sizes that are known only at run time.

A size is an int or a polynomial over symbols, so `n * 64 * 128 // 8192` is provably `n`. What is not
polynomial (a rounded division, a clamped slice) becomes a derived symbol: a function of other sizes.

Shape rules ask `same_size`, `at_least` and `broadcast_size`. Where the answer depends on a symbol they
assume the usual case, and under `recording_guards` they record it as a guard. Guards are checked
at bind, when a compiled segment is given actual sizes.
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph.support.locks import new_lock

_serials = itertools.count()
_MOST_TERMS = 16
_MOST_FACTORS = 32
_LARGE_FACTOR = 1 << 16
# What each open size counts as where sizes must be ranked.
EXAMPLE_SIZE = 128
# Sizes that are squared in turn would otherwise grow without end.
LARGEST_EXAMPLE = 2**128


class Symbol:
    """An unknown. Either it is given a value at bind, or `function(*arguments)` derives one."""

    def __init__(
        self, name: str, function: Callable[..., int] | None = None, arguments: tuple[Any, ...] = ()
    ) -> None:
        self.name = name
        self.function = function
        self.arguments = arguments
        self.serial = next(_serials)

    def __lt__(self, other: "Symbol") -> bool:
        return self.serial < other.serial


Terms: TypeAlias = dict[tuple[Symbol, ...], int]


class SymbolicSize:
    """A sum of products of symbols. `==` is true only if the two are equal whatever the symbols are."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if this size is a single symbol."""
        (factors, coefficient), *others = self.terms.items()
        return factors[0] if not others and coefficient == 1 and len(factors) == 1 else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolicSize) and self.terms == other.terms

    def __add__(self, other: "Size") -> "Size":
        return self if other == 0 else self._plus(other)

    # Strides and windows combine the same few sizes over and over.
    @functools.lru_cache(4096)  # noqa: B019
    def _plus(self, other: "Size") -> "Size":
        total = _collect([*self.terms.items(), *_terms(other).items()])
        # A running sum of many unknowns, as in a long concat, would otherwise take quadratic time.
        return total if len(_terms(total)) <= _MOST_TERMS else derive(int, total)

    def __mul__(self, other: "Size") -> "Size":
        return self if other == 1 else self._times(other)

    @functools.lru_cache(4096)  # noqa: B019
    def _times(self, other: "Size") -> "Size":
        # Sums that are multiplied again and again would otherwise grow exponentially.
        longest = max(map(len, self.terms)) + max(map(len, _terms(other)))
        if len(self.terms) * len(_terms(other)) > _MOST_TERMS**2 or longest > _MOST_FACTORS:
            return derive(operator.mul, self, other)
        return _collect(
            (tuple(sorted(left + right)), first * second)
            for left, first in self.terms.items()
            for right, second in _terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __repr__(self) -> str:
        products = (
            "*".join([str(count)] * (count != 1 or not factors) + [factor.name for factor in factors])
            for factors, count in sorted(self.terms.items(), key=lambda term: not term[0])
        )
        return "+".join(products).replace("+-", "-")


Size: TypeAlias = int | SymbolicSize
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, SymbolicSize) else {(): size}


def _collect(terms: Iterable[tuple[tuple[Symbol, ...], int]]) -> Size:
    total: Terms = {}
    for factors, coefficient in terms:
        total[factors] = total.get(factors, 0) + coefficient
    total = {factors: coefficient for factors, coefficient in total.items() if coefficient}
    return SymbolicSize(total) if any(total) else total.get((), 0)


def from_terms(terms: Terms) -> Size:
    """The size with these terms, whatever the order of their factors."""
    return _collect((tuple(sorted(factors)), count) for factors, count in terms.items())


def is_size_name(name: str) -> bool:
    """Whether a file's name for a size reads well in a formula, unlike `?` and `p2o.DynamicDimension.0`."""
    return name.isidentifier() and name != "None" and len(name) <= 32


def unknown_size(name: str = "?") -> SymbolicSize:
    return SymbolicSize({(Symbol(name),): 1})


_derived: "weakref.WeakValueDictionary[tuple[Any, ...], Symbol]" = weakref.WeakValueDictionary()
_deriving = new_lock()


def derive(function: Callable[..., int], *arguments: Any) -> Size:
    """`function(*arguments)` if no argument is symbolic, otherwise a symbol that is evaluated at bind."""
    if is_static(arguments):
        return function(*arguments)
    symbol = _derived.get((function, arguments))
    if symbol is None:
        listed = ",".join(map(str, arguments))
        name = f"{function.__name__.lstrip('_')}({listed if len(listed) < 40 else '...'})"
        if function is broadcast:
            name = _broadcast_name(*map(str, arguments))
        with _deriving:  # Threads that plan one program must agree on the symbol.
            symbol = _derived.setdefault((function, arguments), Symbol(name, function, arguments))
    return SymbolicSize({(symbol,): 1})


def _quotient(dividend: int, divisor: int) -> int:
    return dividend // divisor if divisor else 0


def floor_divide(dividend: Size, divisor: Size) -> Size:
    """Rounds down, and gives 0 for a zero divisor as the `floor_divide` op does."""
    if isinstance(divisor, int) and divisor and not any(c % divisor for c in _terms(dividend).values()):
        return _collect((factors, count // divisor) for factors, count in _terms(dividend).items())
    return derive(_quotient, dividend, divisor)


def is_multiple(size: Size, divisor: int) -> bool:
    """Whether it is a multiple of `divisor` whatever its symbols are."""
    return not any(count % divisor for count in _terms(size).values())


def _truncated_quotient(dividend: int, divisor: int) -> int:
    magnitude = _quotient(abs(dividend), abs(divisor))
    return magnitude if (dividend < 0) == (divisor < 0) else -magnitude


def trunc_divide(dividend: Size, divisor: Size) -> Size:
    """Rounds towards 0. Where that is the same as rounding down, the result is that of `floor_divide`."""
    floored = floor_divide(dividend, divisor)
    if guards_are_recorded():
        is_same = at_least(dividend, 0) and at_least(divisor, 0)
    else:
        is_same = is_never_negative(dividend) and is_never_negative(divisor)
    if is_same or floored * divisor == dividend:
        return floored
    return derive(_truncated_quotient, dividend, divisor)


def remainder(dividend: Size, divisor: Size) -> Size:
    """Has the sign of the divisor, and is 0 for a zero divisor, as the `remainder` op does."""
    rest = dividend - floor_divide(dividend, divisor) * divisor
    return rest * derive(min, divisor * divisor, 1)


def exact_divide(dividend: Size, divisor: Size) -> Size:
    """Like `floor_divide`, but cancels symbols too. The caller makes sure that the divisor is not zero."""
    (cancelled, scale), *others = _terms(divisor).items()
    quotient = []
    for factors, count in _terms(dividend).items():
        if others or count % scale or any(factors.count(each) < cancelled.count(each) for each in cancelled):
            return floor_divide(dividend, divisor)
        remaining = list(factors)
        for factor in cancelled:
            remaining.remove(factor)
        quotient.append((tuple(remaining), count // scale))
    return _collect(quotient)


def without_common_terms(first: Size, second: Size) -> tuple[Size, Size]:
    """The two sides of an equation, with the terms that both have taken away."""
    common = _collect(_terms(first).items() & _terms(second).items())
    return first - common, second - common


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def free_symbols(size: Size) -> set[Symbol]:
    """The symbols that the size follows from, and that follow from no others."""
    found: set[Symbol] = set()
    for symbol in {symbol for factors in _terms(size) for symbol in factors}:
        found.update(
            [symbol] if symbol.function is None else (),
            *(free_symbols(each) for each in symbol.arguments if isinstance(each, SymbolicSize)),
        )
    return found


def degree(size: Size) -> int:
    """The most symbols that are multiplied together in any term."""
    return max(map(len, _terms(size)))


def is_static(sizes: Iterable[Any]) -> bool:
    return SymbolicSize not in map(type, sizes)


def may_be_negative(size: Size) -> bool:
    """Whether it has a negative coefficient. If not, it cannot be negative unless one of its symbols is."""
    return any(count < 0 for count in _terms(size).values())


def is_never_negative(size: Size) -> bool:
    """Whether a size follows from tensors' sizes in a way that cannot give a negative number.

    A derived symbol may have any sign, and so may a product with a large factor once it overflows.
    """
    if isinstance(size, int):
        return size >= 0
    return all(
        0 < count < _LARGE_FACTOR and all(symbol.function in (None, broadcast) for symbol in symbols)
        for symbols, count in size.terms.items()
    )


def format_shape(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


class SizeValues:
    """What the symbols stand for in one bind. Calling it evaluates a size."""

    def __init__(self, given: dict[Symbol, int]) -> None:
        self.given, self._known = given, dict(given)
        self._totals: dict[SymbolicSize, int] = {}

    def __call__(self, size: Size) -> int:
        if not isinstance(size, SymbolicSize):
            return size
        if size not in self._totals:
            self._totals[size] = self._evaluate(size)
        return self._totals[size]

    def _evaluate(self, size: SymbolicSize) -> int:
        # Derived symbols nest as deep as the program is long, hence a stack and no recursion.
        pending = self._missing([size])
        while pending:
            symbol = pending[-1]
            if missing := self._missing(symbol.arguments):
                pending += missing
                continue
            self._known[pending.pop()] = self._derived(symbol)
        return sum(
            count * math.prod([self._known[factor] for factor in factors])
            for factors, count in size.terms.items()
        )

    def _derived(self, symbol: Symbol) -> int:
        assert symbol.function is not None, f"size {symbol.name} was never given a value"
        return symbol.function(*map(self, symbol.arguments))

    def of(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self, sizes))

    def _missing(self, sizes: Sequence[Any]) -> list[Symbol]:
        return [
            factor
            for size in sizes
            if isinstance(size, SymbolicSize)
            for factors in size.terms
            for factor in factors
            if factor not in self._known
        ]


class ExampleSizes(SizeValues):
    """Evaluates sizes where they must be compared before a bind. Each open size counts as `EXAMPLE_SIZE`."""

    def __init__(self) -> None:
        super().__init__({})

    def _derived(self, symbol: Symbol) -> int:
        if symbol.function is None:
            return EXAMPLE_SIZE
        try:
            return max(-LARGEST_EXAMPLE, min(super()._derived(symbol), LARGEST_EXAMPLE))
        except (ArithmeticError, ValueError):  # The model may not accept such sizes.
            return EXAMPLE_SIZE


class Guard(NamedTuple):
    """An assumption: `left == right`, or `left >= right` if not `exact`."""

    left: Size
    right: Size
    exact: bool

    def holds(self, values: SizeValues) -> bool:
        left, right = values(self.left), values(self.right)
        return left == right if self.exact else left >= right


_guards: ContextVar[dict[Guard, None] | None] = ContextVar("guards", default=None)


@contextmanager
def recording_guards() -> Iterator[dict[Guard, None]]:
    """Collects, in order and once each, what shape rules assume inside the `with` block."""
    guards: dict[Guard, None] = {}
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


def guards_are_recorded() -> bool:
    return _guards.get() is not None


def _assume(guard: Guard) -> bool:
    if (guards := _guards.get()) is not None and guard in guards:
        return True
    difference = guard.left - guard.right
    if not isinstance(difference, SymbolicSize):
        return difference == 0 if guard.exact else difference >= 0
    if guards is not None:
        guards[guard] = None
    return True


def same_size(first: Size, second: Size) -> bool:
    """False only if the two are known to differ."""
    return first == second or _assume(Guard(first, second, exact=True))


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same_size, first, second))


def at_least(size: Size, minimum: Size) -> bool:
    """False only if `size` is known to be less."""
    if type(size) is type(minimum) is int:
        return size >= minimum
    return _assume(Guard(size, minimum, exact=False))


def broadcast(first: int, second: int) -> int:
    return second if first == 1 else first


def _broadcast_name(first: str, second: str) -> str:
    """A formula is given only where a reader could learn something from it."""
    if first == second and is_size_name(first):
        return first
    return "?" if "?" in first + second or len(first + second) > 38 else f"broadcast({first},{second})"


def broadcast_size(first: Size, second: Size) -> Size | None:
    """The size of two broadcast together, or None if they cannot be."""
    if first == second or second == 1:
        return first
    if first == 1:
        return second
    if is_static((first, second)):
        return None
    if (guards := _guards.get()) is not None:
        guards[Guard(first, second, exact=True)] = None
        return second if isinstance(second, int) else first
    # No guard will be checked, so nothing may be assumed: either symbol may turn out to be 1.
    if isinstance(first, int) or isinstance(second, int):
        return first if isinstance(first, int) else second
    for wide, narrow in ((first, second), (second, first)):
        if wide.symbol and wide.symbol.function is broadcast and narrow in wide.symbol.arguments:
            return wide
    return derive(broadcast, *sorted((first, second), key=lambda size: sorted(size.terms.items())))


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(distinct := set(map(tuple, shapes)) - {()}) <= 1:
        return distinct.pop() if distinct else ()
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            merged = broadcast_size(result[axis], size)
            if merged is None:
                raise ValueError(
                    f"shapes {' and '.join(map(format_shape, shapes))} cannot be broadcast: counted from "
                    f"the right, sizes must be equal or 1, but {result[axis]} meets {size}"
                )
            result[axis] = merged
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range: a tensor of rank {rank} has [{-rank}, {rank})")
    return axis % rank
