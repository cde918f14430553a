"""Ops that call into Python."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from oarlock.arguments import Tensor, as_integer, as_variable
from oarlock.graph import builder
from oarlock.graph.program import Variable

__all__ = ["Print", "py_func"]

Several: TypeAlias = Variable | Sequence[Variable] | None


def Print(
    input: Tensor,
    first_n: int = -1,
    message: str | None = None,
    summarize: int = 20,
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
    print_tensor_layout: bool = True,
    print_tensor_lod: bool = True,
    print_phase: str = "both",
) -> Variable:
    """`input`, printed in each run or the `first_n`. A gradient is printed as it passes the result."""
    x, phase, first_n = as_variable(input), str(print_phase).lower(), as_integer(first_n, "first_n")
    if phase not in ("forward", "backward", "both"):
        raise ValueError(f"print_phase must be 'forward', 'backward' or 'both', but it is {print_phase!r}")
    shown = {
        "name": print_tensor_name,
        "message": message,
        "place": True,
        "shape": print_tensor_shape,
        "dtype": print_tensor_type,
    }
    return builder.apply(
        "print",
        x,
        x,
        label=x.name,
        message=str(message or ""),
        fields=tuple(name for name, wanted in shown.items() if wanted),
        summarize=as_integer(summarize, "summarize"),
        turns=defaultdict(itertools.count) if first_n > 0 else None,
        first_n=first_n,
        forward=phase != "backward",
        backward=phase != "forward",
    )


def _variables(given: Several, what: str) -> list[Variable]:
    listed = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, Variable) for each in listed):
        raise TypeError(f"py_func's {what} must be a variable, a list of them or None, but it is {given!r}")
    return listed  # type: ignore[return-value]


def py_func(
    func: Callable[..., Any],
    x: Several,
    out: Several,
    backward_func: Callable[..., Any] | None = None,
    skip_vars_in_backward_input: Several = None,
) -> Several:
    """Writes `func(*x)` to `out`, which declares the results' shapes and dtypes, and returns `out`.

    `backward_func(*x, *out, *gradients of out)` returns a gradient, or None, for each of `x`.
    """
    if not callable(func) or not (backward_func is None or callable(backward_func)):
        raise TypeError(f"py_func takes functions, but got {func!r} and {backward_func!r}")
    inputs, outputs = _variables(x, "x"), _variables(out, "out")
    names = [each.name for each in (*inputs, *outputs)]
    skipped = {each.name for each in _variables(skip_vars_in_backward_input, "skip_vars_in_backward_input")}
    if strangers := skipped.difference(names):
        raise ValueError(f"only x and out can be skipped in backward_func's input, not {min(strangers)!r}")
    attributes = {
        "function": func,
        "results": tuple((each.dtype, tuple(each.shape)) for each in outputs),
        "backward": backward_func,
        "skipped": tuple(position for position, name in enumerate(names) if name in skipped),
    }
    # The host is where the function runs by nature, which a plan should not report as a fallback.
    with builder.building(device="cpu"):
        written = builder.append_op("py_func", [inputs], attributes, outputs).outputs
    for output in written:
        output.stop_gradient = backward_func is None
    return out
