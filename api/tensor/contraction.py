"""einsum and tensordot: contractions over labelled axes, carried out as matmuls."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from oarlock.arguments import Tensor, as_integer, as_integers, as_variable
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import BOOL, FLOATS
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.tensor.arranging import diagonal
from oarlock.tensor.elementwise import maximum, minimum, unified, widened
from oarlock.tensor.manipulation import expand, transpose, unsqueeze
from oarlock.tensor.reductions import sum
from oarlock.tensor.sized import arange

__all__ = ["einsum", "tensordot"]

# The size that is assumed for an unknown axis when the order of the contractions is chosen.
TYPICAL_SIZE = 64


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Variable
    labels: list[str]

    def size(self, label: str) -> Any:
        return size_of(self.tensor, self.labels.index(label))

    def arranged(self, labels: Sequence[str]) -> Variable:
        """The axes in the order of `labels`, with one of size 1 for each label that the term lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        tensor = self.tensor if order == sorted(order) else transpose(self.tensor, order)
        return unsqueeze(tensor, missing) if missing else tensor


def unflattened(x: Variable, sizes: Sequence[Any]) -> Variable:
    """`reshape`, except that a size of 0 never stands for the input's."""
    return apply("reshape_like", x, full(sizes, False, BOOL))


def sum_of_products(x: Variable, y: Variable, axes: Sequence[int]) -> Variable:
    """`(x * y).sum(axes)` in the operands' dtype, with 16-bit floats rounded only once."""
    x, y = unified(x, y)
    products = widened(x) * y if x.dtype in FLOATS else x * y
    return cast_to(sum(products, axes) if axes else products, x.dtype)


def _without_repeats(term: _Term) -> _Term:
    """Takes the diagonal of the axes that share a label."""
    tensor, labels = term
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        first, second, *_ = (axis for axis, each in enumerate(labels) if each == label)
        if -1 in (tensor.shape[first], tensor.shape[second]):
            square = [size_of(tensor, first if axis == second else axis) for axis in range(tensor.ndim)]
            rule = f"the axes of one operand that are labelled {label} need the same size"
            tensor = apply("require_shape", tensor, shape=square, rule=rule)
        tensor = diagonal(tensor, 0, first, second)
        labels = [*(each for axis, each in enumerate(labels) if axis not in (first, second)), label]
    return _Term(tensor, labels)


def _summed(term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    total = cast_to(sum(term.tensor, axes), term.tensor.dtype)
    return _Term(total, [label for label in term.labels if label in needed])


def _stretched(term: _Term, other: _Term, labels: Collection[str]) -> _Term:
    """`term`, broadcast against `other` along `labels`. A matmul broadcasts only its batch axes."""

    def common_size(label: str) -> Any:
        own, theirs = (each.tensor.meta.shape[each.labels.index(label)] for each in (term, other))
        if own == theirs or theirs == 1 or (isinstance(own, int) and own != 1):
            return -1
        if own == 1 or isinstance(theirs, int):
            return other.size(label)
        # Either may turn out to be 1, and the other may be 0.
        sizes = term.size(label), other.size(label)
        return maximum(*sizes) * minimum(minimum(*sizes), 1)

    sizes = [common_size(label) if label in labels else -1 for label in term.labels]
    is_unchanged = all(isinstance(size, int) and size == -1 for size in sizes)
    return term if is_unchanged else _Term(expand(term.tensor, sizes), term.labels)


def _matrices(term: _Term, batch: list[str], rows: list[str], columns: list[str]) -> Variable:
    tensor = term.arranged([*batch, *rows, *columns])
    for start, group in enumerate((rows, columns), len(batch)):
        if len(group) != 1:
            tensor = apply("flatten", tensor, start=start, end=start + len(group))
    return tensor


def _product(left: _Term, right: _Term, needed: Collection[str]) -> _Term:
    """Contracts two terms over the shared labels that are not `needed`."""
    batch = [label for label in left.labels if label in right.labels and label in needed]
    depth = [label for label in left.labels if label in right.labels and label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels = [*batch, *rows, *columns]
    if not depth or not (rows or columns):
        first, second = (each.arranged([*labels, *depth]) for each in (left, right))
        return _Term(sum_of_products(first, second, range(len(labels), len(labels) + len(depth))), labels)
    first = _matrices(_stretched(left, right, depth), batch, rows, depth)
    result = first @ _matrices(_stretched(right, left, depth), batch, depth, columns)
    if len(rows) != 1 or len(columns) != 1:
        leading = (size_of(result, axis) for axis in range(len(batch)))
        result = unflattened(result, [*leading, *map(left.size, rows), *map(right.size, columns)])
    return _Term(result, labels)


def _label_sizes(terms: Sequence[_Term], problem: str) -> dict[str, int]:
    """Each label's size, or a typical one. Raises where sizes are known not to broadcast."""
    sizes: dict[str, set[int]] = {}
    for tensor, labels in terms:
        for label, size in zip(labels, tensor.shape, strict=True):
            own = {each for other, each in zip(labels, tensor.shape, strict=True) if other == label} - {-1}
            sizes.setdefault(label, set()).add(size)
            if len(clash := own if len(own) > 1 else sizes[label] - {1, -1}) > 1:
                shapes = " and ".join(str(term.tensor.shape) for term in terms)
                raise ValueError(
                    f"{problem}: {label} has sizes {min(clash)} and {max(clash)} in shapes {shapes}"
                )
    return {
        label: TYPICAL_SIZE if max(seen) <= 1 and -1 in seen else max(seen) for label, seen in sizes.items()
    }


def _contract(terms: list[_Term], output: Sequence[str], problem: str) -> Variable:
    """Multiplies two terms at a time, always the two that shrink the most."""
    sizes = _label_sizes(terms, problem)

    def needed_without(*numbers: int) -> set[str]:
        others = (term.labels for number, term in enumerate(terms) if number not in numbers)
        return {*output, *itertools.chain(*others)}

    def growth(pair: tuple[int, ...]) -> tuple[bool, int]:
        first, second = (set(terms[number].labels) for number in pair)
        groups = (first | second) & needed_without(*pair), first, second
        after, *before = (math.prod(sizes[label] for label in group) for group in groups)
        return first.isdisjoint(second), after - before[0] - before[1]

    terms = [_summed(_without_repeats(term), needed_without(number)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=growth)
        terms[first] = _product(terms[first], terms[second], needed_without(first, second))
        del terms[second]
    return _on_diagonals(terms[0], output)


def _on_diagonals(term: _Term, output: Sequence[str]) -> Variable:
    """The axes in the order of `output`. Where that repeats a label, zeros lie off the diagonal."""
    axes = [label if output.index(label) == axis else f"{label} {axis}" for axis, label in enumerate(output)]
    result = term.arranged(axes)
    for label, repeat in zip(output, axes, strict=True):
        if label != repeat:
            counter = arange(term.size(label))
            first, second = (_Term(counter, [each]).arranged(axes) for each in (label, repeat))
            result = choose(first == second, result, False)
    return result.clone()


def _labels(subscript: str, ellipsis: Sequence[str]) -> list[str]:
    before, dots, after = subscript.partition("...")
    return [*before, *(ellipsis if dots else ()), *after]


def _ellipsis(count: int) -> list[str]:
    """Labels that line up from the right, as broadcasting does."""
    return [f"axis {axis} of ..." for axis in range(-count, 0)]


def einsum(equation: str, *operands: Tensor) -> Variable:
    """Sums products over the labels that the output lacks. An axis of size 1 is broadcast.

    Without "->", the output is the ellipsis and then the labels that occur once, in alphabetical order.
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum takes an equation such as 'ij,jk->ik' first, not {type(equation).__name__}")
    # Paddle takes these for one label and NumPy for two, so either answer would surprise someone.
    if both := [each for each in equation if each.islower() and each.upper() in equation]:
        raise ValueError(
            f"cannot compute einsum {equation!r}: labels {both[0]} and {both[0].upper()} differ only in "
            "case; rename one"
        )
    return case_sensitive_einsum(equation, operands, str.lower)


def case_sensitive_einsum(
    equation: str, operands: Sequence[Tensor], order: Callable[[str], str] | None = None
) -> Variable:
    """NumPy's `einsum`. Without "->", the labels are sorted by `order`, or else with capitals first."""
    problem = f"cannot compute einsum {equation!r}"
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = inputs.split(",")
    for subscript in (*subscripts, result):
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", subscript):
            raise ValueError(f"{problem}: {subscript!r} may hold only letters and one ellipsis (...)")
    if len(subscripts) != len(operands):
        raise ValueError(f"{problem}: it describes {len(subscripts)} operands, but got {len(operands)}")
    tensors = unified(*(as_variable(each, "each operand of einsum") for each in operands))
    terms, widest = [], 0
    for subscript, tensor in zip(subscripts, tensors, strict=True):
        spare = tensor.ndim - len(subscript.replace("...", ""))
        if spare < 0 or (spare and "..." not in subscript):
            raise ValueError(f"{problem}: {subscript!r} does not label the {tensor.ndim} axes of {tensor!r}")
        terms.append(_Term(tensor, _labels(subscript, _ellipsis(spare))))
        widest = max(widest, spare)
    if not arrow:
        once = [each for each in inputs if each.isalpha() and inputs.count(each) == 1]
        result = "..." + "".join(sorted(once, key=order))
    if unknown := [each for each in result if each.isalpha() and each not in inputs]:
        raise ValueError(f"{problem}: the output's label {unknown[0]} is on no operand")
    return _contract(terms, _labels(result, _ellipsis(widest)), problem)


def _paired_axes(axes: Any, x: Variable, y: Variable) -> tuple[list[int], list[int]]:
    if not isinstance(axes, list | tuple):
        count = as_integer(axes, "axes, unless it is a list,")
        if not 0 <= count <= min(x.ndim, y.ndim):
            raise ValueError(f"tensordot cannot sum over {count} axes of {x!r} and {y!r}")
        return list(range(x.ndim - count, x.ndim)), list(range(count))
    lists = axes if any(isinstance(each, list | tuple) for each in axes) else [axes]
    if len(lists) > 2:
        raise ValueError(f"tensordot takes one list of axes for each of its two operands, but got {axes}")
    first, second = (as_integers(each, "an axis") for each in (lists[0], lists[-1]))
    for_x = [normalize_axis(axis, x.ndim) for axis in (*first, *second[len(first) :])]
    for_y = [normalize_axis(axis, y.ndim) for axis in (*second, *first[len(second) :])]
    if len(set(for_x)) < len(for_x) or len(set(for_y)) < len(for_y):
        raise ValueError(f"tensordot can sum over an axis only once, but the axes are {for_x} and {for_y}")
    return for_x, for_y


def tensordot(x: Tensor, y: Tensor, axes: Any = 2, name: str | None = None) -> Variable:
    """Sums products over the last `axes` axes of `x` and the first of `y`, or over listed axes.

    As in Paddle, one flat list serves both operands, and of two lists the longer completes the shorter.
    """
    x, y = unified(as_variable(x), as_variable(y))
    for_x, for_y = _paired_axes(axes, x, y)
    shared = [f"the pair of axes ({first}, {second})" for first, second in zip(for_x, for_y, strict=True)]
    terms = [
        _Term(
            tensor,
            [shared[own.index(axis)] if axis in own else f"{tag}{axis}" for axis in range(tensor.ndim)],
        )
        for tag, tensor, own in (("x", x, for_x), ("y", y, for_y))
    ]
    output = [label for term in terms for label in term.labels if label not in shared]
    return _contract(terms, output, "cannot compute tensordot")
