"""Restates the planner's sizes in symbols that the user knows: a model file's, or `x.0` for axis 0 of `x`."""

from collections.abc import Iterable
from dataclasses import replace

from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import Size, Symbol, SymbolicSize, broadcast, derive, is_size_name, product


class Symbols:
    """Calling it restates a size. Like the compiler, it assumes that sizes broadcast together are equal."""

    def __init__(self, feeds: Iterable[TensorMeta] = ()) -> None:
        """Sizes of the `feeds` to which a model file gives one name are taken to be equal too."""
        self._meanings: dict[Symbol, Size] = {}
        named: dict[str, Size] = {}
        for size in (size for meta in feeds for size in meta.shape):
            if isinstance(size, SymbolicSize) and is_size_name(name := str(size)):
                self.define(size, named.setdefault(name, size))

    def define(self, size: Size, meaning: Size) -> None:
        """If `size` is a lone unknown with no meaning yet, it stands for `meaning` from now on."""
        if isinstance(size, SymbolicSize) and size.symbol and size.symbol.function is None:
            self._meanings.setdefault(size.symbol, meaning)

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, SymbolicSize):
            return size
        total: Size = 0
        for factors, count in size.terms.items():
            total += product(map(self._meaning, factors)) * count
        return total

    def meta(self, meta: TensorMeta) -> TensorMeta:
        return replace(meta, shape=tuple(map(self, meta.shape)))

    def _meaning(self, symbol: Symbol) -> Size:
        if symbol not in self._meanings:
            if symbol.function is None:
                return SymbolicSize({(symbol,): 1})
            arguments = [self(each) for each in symbol.arguments]
            self._meanings[symbol] = (
                min(arguments, key=str)
                if symbol.function is broadcast
                else derive(symbol.function, *arguments)
            )
        return self._meanings[symbol]

    def bytes_of(self, meta: TensorMeta) -> Size:
        return self(meta.size) * meta.dtype.itemsize
