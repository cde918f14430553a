"""Restates the planner's sizes in symbols that the user knows: a model file's, or `x.0` for axis 0 of `x`."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import replace

from oarlock.executor.report.wording import format_bytes
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import (
    EXAMPLE_SIZE,
    LARGEST_EXAMPLE,
    Size,
    Symbol,
    SymbolicSize,
    Terms,
    broadcast,
    derive,
    from_terms,
    is_size_name,
    product,
)

_SHORT_NAME = re.compile(r"\bn[0-9]+\b")


class Symbols:
    """Calling it restates a size. Like the compiler, it assumes that sizes broadcast together are equal.

    A size that is not a polynomial of others, such as the height after a strided convolution, gets a short
    name: `n1`, `n2` and so on. Written out, such sizes nest as deep as the model.
    """

    def __init__(self, feeds: Iterable[TensorMeta] = ()) -> None:
        """Sizes of the `feeds` to which a model file gives one name are taken to be equal too."""
        self._meanings: dict[Symbol, Size] = {}
        self._examples: dict[Symbol, int] = {}
        self._definitions: dict[str, str] = {}
        named: dict[str, Size] = {}
        sizes = [size for meta in feeds for size in meta.shape]
        for size in sizes:
            if isinstance(size, SymbolicSize) and is_size_name(name := str(size)):
                self.define(size, named.setdefault(name, size))
        self._taken = {str(size).partition(".")[0] for size in sizes}
        self._serials = itertools.count(1)

    def define(self, size: Size, meaning: Size) -> None:
        """If `size` is a lone unknown with no meaning yet, it stands for `meaning` from now on."""
        if isinstance(size, SymbolicSize) and size.symbol and size.symbol.function is None:
            self._meanings.setdefault(size.symbol, meaning)

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, SymbolicSize):
            return size
        offset = size.terms.get((), 0)
        if offset and isinstance(rest := size - offset, SymbolicSize) and rest.symbol:
            return self._meaning(rest.symbol, offset) + offset
        return total([product(map(self._meaning, factors)) * count for factors, count in size.terms.items()])

    def meta(self, meta: TensorMeta) -> TensorMeta:
        return replace(meta, shape=tuple(map(self, meta.shape)))

    def bytes_of(self, meta: TensorMeta) -> Size:
        return product(map(self, meta.shape)) * meta.dtype.itemsize

    def example(self, size: Size) -> int:
        """A restated size's value if every open size is `EXAMPLE_SIZE`."""
        if not isinstance(size, SymbolicSize):
            return size
        value = sum(
            count * math.prod(self._examples.get(each, EXAMPLE_SIZE) for each in factors)
            for factors, count in size.terms.items()
        )
        return max(-LARGEST_EXAMPLE, min(value, LARGEST_EXAMPLE))

    def format_bytes(self, size: Size, most_terms: int | None = 3) -> str:
        """A restated size, with only the largest terms of a long formula."""
        if isinstance(size, int) or most_terms is None or len(size.terms) <= most_terms:
            return format_bytes(size)
        terms = sorted(size.terms.items(), key=lambda term: -abs(self.example(SymbolicSize(dict([term])))))
        largest = from_terms(dict(terms[:most_terms]))
        return f"{format_bytes(largest)} + ..."

    def definitions(self, text: str) -> dict[str, str]:
        """What the short names in the text stand for, and those in their definitions, from the first made."""
        pending, found = _SHORT_NAME.findall(text), set()
        while pending:
            if (name := pending.pop()) in self._definitions and name not in found:
                found.add(name)
                pending += _SHORT_NAME.findall(self._definitions[name])
        return {name: meaning for name, meaning in self._definitions.items() if name in found}

    def _meaning(self, symbol: Symbol, offset: int = 0) -> Size:
        if symbol not in self._meanings:
            if symbol.function is None:
                return SymbolicSize({(symbol,): 1})
            arguments = [self(each) for each in symbol.arguments]
            if symbol.function is broadcast:
                meaning = min(arguments, key=str)
            elif symbol.function is int:  # A sum that had too many terms may have few once it is restated.
                meaning = arguments[0]
            else:
                meaning = self._shortened(derive(symbol.function, *arguments), offset)
            self._meanings[symbol] = meaning
        return self._meanings[symbol]

    def _shortened(self, size: Size, offset: int) -> Size:
        """The name is for `size + offset`, the tensor's axis, so that a product of axes is one term."""
        if not isinstance(size, SymbolicSize):
            return size
        derived = size.symbol
        assert derived is not None
        assert derived.function is not None
        if derived not in self._meanings:
            name = next(each for serial in self._serials if (each := f"n{serial}") not in self._taken)
            short = Symbol(name, int, (size + offset,))
            self._definitions[name] = _formula(derived) + (f"{offset:+}" if offset else "")
            with contextlib.suppress(ArithmeticError, ValueError):  # The model may not accept such sizes.
                self._examples[short] = derived.function(*map(self.example, derived.arguments)) + offset
            self._meanings[short] = SymbolicSize({(short,): 1})
            self._meanings[derived] = self._meanings[short] - offset
        return self._meanings[derived]


def total(sizes: Iterable[Size]) -> Size:
    """The sum with all its terms. `+` would hide a long one behind a new symbol."""
    terms: Terms = {}
    for size in sizes:
        for factors, count in size.terms.items() if isinstance(size, SymbolicSize) else [((), size)]:
            terms[factors] = terms.get(factors, 0) + count
    return from_terms(terms)


def _formula(derived: Symbol) -> str:
    """In Python's notation, where it has one."""
    function = derived.name.partition("(")[0]
    if function == "quotient":
        operands = (str(each) for each in derived.arguments)
        return "//".join(each if re.fullmatch(r"[\w.]+", each) else f"({each})" for each in operands)
    if function == "whole_steps":
        return f"len(range({', '.join(map(str, derived.arguments))}))"
    if function == "length":
        size, start, end, step = ("" if each is None else str(each) for each in derived.arguments)
        return f"len(range({size})[{start}:{end}{f':{step}' * (step != '1')}])"
    return f"{function}({', '.join(map(str, derived.arguments))})"
