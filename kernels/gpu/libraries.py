"""Calling NVIDIA's libraries through ctypes. CuPy's own cuBLAS calls refuse capture, and it has no cuDNN."""

import ctypes
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

# One letter for each argument: int, long long, size_t, pointer.
_TYPES = {"i": ctypes.c_int, "l": ctypes.c_longlong, "z": ctypes.c_size_t, "p": ctypes.c_void_p}
LARGEST_INT = 2**31 - 1


class Unsupported(RuntimeError):
    """The library cannot do this call, so a generated kernel must."""


def require_ints(*numbers: int) -> None:
    """The libraries take sizes as C ints, and ctypes would silently keep the low bits of a larger one."""
    if max(numbers) > LARGEST_INT:
        raise Unsupported


class Library:
    """`library("name", ...)` calls a function that `signatures` lists, and raises unless it succeeds."""

    def __init__(
        self,
        name: str,
        signatures: Mapping[str, str],
        describe: str,
        out_of_memory: Container[int],
        unsupported: Container[int] = (),
    ) -> None:
        self.name, self.signatures, self.describe = name, signatures, describe
        self._out_of_memory, self._unsupported = out_of_memory, unsupported

    @functools.cached_property
    def _loaded(self) -> ctypes.CDLL:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

        try:
            library = ctypes.CDLL(load_nvidia_dynamic_lib(self.name).abs_path)
        except DynamicLibNotFoundError:
            raise RuntimeError(
                f"this program needs the {self.name} library, which was not found; install Oarlock with "
                "the extra for your CUDA version, [cuda12] or [cuda13]"
            ) from None
        for name, letters in self.signatures.items():
            getattr(library, name).argtypes = [_TYPES[letter] for letter in letters]
        getattr(library, self.describe).restype = ctypes.c_char_p
        return library

    def status(self, name: str, *arguments: Any) -> int:
        function: Callable[..., int] = getattr(self._loaded, name)
        return function(*arguments)

    def __call__(self, name: str, *arguments: Any) -> None:
        if status := self.status(name, *arguments):
            failure = Unsupported if status in self._unsupported else RuntimeError
            kind = MemoryError if status in self._out_of_memory else failure
            raise kind(f"{name} failed: {getattr(self._loaded, self.describe)(status).decode()}")

    def create(self, name: str) -> ctypes.c_void_p:
        """Calls a function that makes a handle or a descriptor."""
        handle = ctypes.c_void_p()
        self(name, ctypes.byref(handle))
        return handle


def one_and_zero(is_double: bool) -> tuple[Any, Any]:
    """The alpha and beta of `result = alpha * product + beta * result`."""
    number = ctypes.c_double if is_double else ctypes.c_float
    return ctypes.byref(number(1)), ctypes.byref(number(0))
