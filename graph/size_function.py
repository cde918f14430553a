"""Evaluating many symbolic sizes quickly, since a server binds new ones for almost every request."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oarlock.graph.sizes import Size, SizeValues, Symbol, SymbolicSize
from oarlock.graph.support.locks import cached_property


class SizeFunction:
    """Yields the value of each size in turn, some twenty times as fast as `SizeValues` does.

    The sizes are compiled to one Python function. Its integers cannot overflow, so a slice that ends at the
    largest int64 needs no care, and it can call the function of any derived symbol.
    """

    def __init__(self, sizes: Sequence[Size]) -> None:
        self._sizes = sizes

    def __call__(self, values: SizeValues) -> Iterator[int]:
        return self._compiled(values.given)

    def __reduce__(self) -> tuple[Any, ...]:
        return SizeFunction, (self._sizes,)

    @cached_property
    def _compiled(self) -> Callable[[dict[Symbol, int]], Iterator[int]]:
        # The source holds only integers and generated names. Any other object is passed in `objects`.
        objects: list[object] = []
        names: dict[Symbol, str] = {}
        lines = ["def evaluate(given):", "yield from ()"]

        def text(item: object) -> str:
            if isinstance(item, SymbolicSize):
                terms = item.terms.items()
                return "+".join(
                    "*".join([*map(names.__getitem__, factors), f"{count:d}"]) for factors, count in terms
                )
            if type(item) is int:
                return str(item)
            objects.append(item)
            return f"objects[{len(objects) - 1}]"

        def undefined(items: Sequence[object]) -> list[Symbol]:
            terms = (factors for each in items if isinstance(each, SymbolicSize) for factors in each.terms)
            return [symbol for factors in terms for symbol in factors if symbol not in names]

        for size in self._sizes:
            # Derived symbols nest as deep as the program is long, hence a stack and no recursion.
            pending = undefined([size])
            while pending:
                if missing := undefined((symbol := pending[-1]).arguments):
                    pending += missing
                elif pending.pop() not in names:
                    if symbol.function is None:
                        value = f"given[{text(symbol)}]"
                    else:
                        value = f"{text(symbol.function)}({','.join(map(text, symbol.arguments))})"
                    names[symbol] = f"symbol{len(names)}"
                    lines.append(f"{names[symbol]} = {value}")
            lines.append(f"yield {text(size)}")
        namespace: dict[str, Any] = {"objects": objects}
        exec("\n ".join(lines), namespace)
        return namespace.pop("evaluate")  # type: ignore[no-any-return]
