"""Programs and plans as bytes, for the disk cache.

This is no format, and has no version: only the source code that wrote the bytes may read them. Whatever
holds code from elsewhere, such as a custom op, is refused, since that could change unnoticed.
"""

import contextlib
import hashlib
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np

from oarlock.graph import dtypes
from oarlock.graph.definition import OpDefinition, find_definition, is_built_in
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import Symbol, SymbolicSize, derive, from_terms

_KNOWN_PACKAGES = ("oarlock", "builtins", "collections", "numpy")


def fingerprint(whole: object) -> bytes | None:
    """Bytes that are the same in every process for the same value, or None if it is refused."""
    return _written(whole, _Fingerprinter)


def to_bytes(whole: object, shared: Sequence[object] = ()) -> bytes | None:
    """None if it is refused. The `shared` objects are left out, and `from_bytes` is given them again."""
    return _written(whole, lambda file: _Pickler(file, shared))


def from_bytes(content: bytes, shared: Sequence[object] = ()) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return shared.__getitem__ if found is _left_out else found

    return Unpickler(io.BytesIO(content)).load()


def _written(whole: object, pickler: Callable[[io.BytesIO], pickle.Pickler]) -> bytes | None:
    # A RuntimeError comes of nesting that is too deep, or of a change that another thread makes meanwhile.
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError):
        pickler(file := io.BytesIO()).dump(whole)
        return file.getvalue()
    return None


def _left_out(*_: object) -> None:
    """Stands in the bytes for what they only describe."""


def _dtype(number: int) -> dtypes.DType:
    return dtypes.ALL[number]


def _read_only(attributes: dict[str, Any]) -> Mapping[str, Any]:
    return MappingProxyType(attributes)


def _symbol(name: str, function: Callable[..., int] | None, arguments: tuple[Any, ...]) -> Symbol | None:
    derived = None if function is None else derive(function, *arguments)
    return derived.symbol if isinstance(derived, SymbolicSize) else Symbol(name)


_meta_fields = attrgetter(*TensorMeta.__slots__)
# What is one object wherever it occurs, or holds a hash or a serial number, is made again in its usual way.
_REDUCERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    Symbol: lambda symbol: (_symbol, (symbol.name, symbol.function, symbol.arguments)),
    SymbolicSize: lambda size: (from_terms, (size.terms,)),
    MappingProxyType: lambda attributes: (_read_only, (dict(attributes),)),
    **{type(dtype): lambda each: (_dtype, (dtypes.ALL.index(each),)) for dtype in dtypes.ALL},
    # Only for speed: a frozen dataclass's own way takes four times as long.
    TensorMeta: lambda meta: (TensorMeta, _meta_fields(meta)),
}


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object] = ()) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._numbers = {id(each): number for number, each in enumerate(shared)}

    def reducer_override(self, item: Any) -> Any:
        if (number := self._numbers.get(id(item))) is not None:
            return _left_out, (number,)
        if (reducer := _REDUCERS.get(type(item))) is not None:
            return reducer(item)
        if isinstance(item, OpDefinition) and is_built_in(item):
            return find_definition, (item.name,)
        is_code = isinstance(item, type | FunctionType)
        if isinstance(item, OpDefinition) or (is_code and not _is_known(item.__module__)):
            raise pickle.PicklingError("it holds code from elsewhere")
        return NotImplemented


class _Fingerprinter(_Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Otherwise the bytes would tell whether two equal strings are one object. Only for symbols does
        # that matter, so they get numbers.
        self.fast = True

    def reducer_override(self, item: Any) -> Any:
        if type(item) is np.ndarray:
            digest = hashlib.sha256(item.ravel().view(np.uint8).data).digest()
            return _left_out, (item.dtype, item.shape, digest)
        reduced = super().reducer_override(item)
        if type(item) is Symbol:
            self._numbers.setdefault(id(item), len(self._numbers))
        return reduced


def _is_known(module: str) -> bool:
    return module.partition(".")[0] in _KNOWN_PACKAGES
