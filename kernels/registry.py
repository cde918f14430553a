"""Which kernels exist, by op, backend, layout and dtype."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from oarlock.graph.definition import find_definition
from oarlock.graph.dtypes import ARITHMETIC, DType, as_dtype
from oarlock.graph.layouts import ANY_LAYOUT, as_layout
from oarlock.graph.meta import KernelKey
from oarlock.graph.places import CPUPlace, CUDAPlace, SimulatedPlace

# Called as kernel(context, out, *inputs, **attributes), where `out` is the output's inferred TensorMeta
# (a list if there are several). It returns arrays of the context, and never writes to an input.
Kernel: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Kernel)

BUILT_IN_BACKENDS = (CPUPlace.backend, CUDAPlace.backend, SimulatedPlace.backend)

_backend_names = list(BUILT_IN_BACKENDS)
_kernels: dict[str, dict[KernelKey, Kernel]] = {}
# The (op, layout, dtypes, kernel) of each kernel that was registered for all back ends.
_portable: list[tuple[str, str, list[DType], Kernel]] = []
# The ops that a user has registered a kernel for.
EXTENDED: set[str] = set()


def register_kernel(
    op_type: str,
    backends: Iterable[str] | str | None = None,
    dtypes: Iterable[Any] = ARITHMETIC,
    layout: str | Sequence[int] = ANY_LAYOUT,
) -> Callable[[Function], Function]:
    """Decorator that makes a function the op's kernel for each backend and dtype.

    With no `backends` the kernel is portable: it serves all of them, including any that registers later.
    `layout` is a name, or the order in memory of the axes of the kernel's inputs and outputs.
    """
    find_definition(op_type)
    names = (
        [backends] if isinstance(backends, str) else list(_backend_names if backends is None else backends)
    )
    if unknown := set(names).difference(_backend_names):
        raise ValueError(f"there is no backend {min(unknown)!r}; use {', '.join(map(repr, _backend_names))}")
    served, named = list(map(as_dtype, dtypes)), as_layout(layout)
    keys = [KernelKey(backend, named, dtype) for dtype in served for backend in names]

    def register(kernel: Function) -> Function:
        registered = _kernels.setdefault(op_type, {})
        if taken := next((key for key in keys if key in registered), None):
            raise ValueError(f"op {op_type} already has a kernel for {taken}")
        registered.update(dict.fromkeys(keys, kernel))
        if backends is None:
            _portable.append((op_type, named, served, kernel))
        EXTENDED.add(op_type)
        return kernel

    return register


def add_portable_kernels(backend: str) -> None:
    """Gives a new back end every portable kernel, and lets `register_kernel` name it."""
    if backend not in _backend_names:
        _backend_names.append(backend)
        for op_type, layout, dtypes, kernel in _portable:
            _kernels[op_type].update((KernelKey(backend, layout, dtype), kernel) for dtype in dtypes)


def kernels_of(op_type: str) -> dict[KernelKey, Kernel]:
    return _kernels.get(op_type, {})


def find_kernel(op_type: str, key: KernelKey) -> KernelKey | None:
    """Finds a kernel with the key's backend and dtype: in its layout, else in "any", else in another."""
    registered = kernels_of(op_type)
    for candidate in (key, key._replace(layout=ANY_LAYOUT)):
        if candidate in registered:
            return candidate
    others = (each for each in registered if each._replace(layout=key.layout) == key)
    return next(others, None)
