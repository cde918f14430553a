"""Which kernels exist, by op, backend, layout and dtype."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from oarlock.graph.definition import find_definition
from oarlock.graph.dtypes import ARITHMETIC, as_dtype
from oarlock.graph.meta import ANY_LAYOUT, KernelKey
from oarlock.kernels.backends import BACKENDS

# Called as kernel(context, out, *inputs, **attributes), where `out` is the output's inferred TensorMeta
# (a list if there are several). It returns arrays of the context, and never writes to an input.
Kernel: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Kernel)

_kernels: dict[str, dict[KernelKey, Kernel]] = {}
# The ops that a user has registered a kernel for.
EXTENDED: set[str] = set()


def register_kernel(
    op_type: str,
    backends: Iterable[str] | str = tuple(BACKENDS),
    dtypes: Iterable[Any] = ARITHMETIC,
    layout: str = ANY_LAYOUT,
) -> Callable[[Function], Function]:
    """Decorator that makes a function the op's kernel for each backend and dtype."""
    find_definition(op_type)
    names = [backends] if isinstance(backends, str) else list(backends)
    if unknown := set(names).difference(BACKENDS):
        raise ValueError(f"there is no backend {min(unknown)!r}; use {', '.join(map(repr, BACKENDS))}")
    keys = [KernelKey(backend, layout, dtype) for dtype in map(as_dtype, dtypes) for backend in names]

    def register(kernel: Function) -> Function:
        registered = _kernels.setdefault(op_type, {})
        if taken := next((key for key in keys if key in registered), None):
            raise ValueError(f"op {op_type} already has a kernel for {taken}")
        registered.update(dict.fromkeys(keys, kernel))
        EXTENDED.add(op_type)
        return kernel

    return register


def kernels_of(op_type: str) -> dict[KernelKey, Kernel]:
    return _kernels.get(op_type, {})


def find_kernel(op_type: str, key: KernelKey) -> KernelKey | None:
    """A kernel's key for this backend and dtype: in its layout, else in any, else in the one there is."""
    registered = kernels_of(op_type)
    for candidate in (key, key._replace(layout=ANY_LAYOUT)):
        if candidate in registered:
            return candidate
    others = (each for each in registered if each._replace(layout=key.layout) == key)
    return next(others, None)
