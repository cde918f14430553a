"""Recomputing a part of a model in the backward pass, which saves the memory of its activations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from oarlock.arguments import as_integer
from oarlock.graph import builder
from oarlock.graph.recomputing import mark_region
from oarlock.nn.layer import Layer

__all__ = ["recompute", "recompute_sequential"]

# These choose how Paddle's dynamic mode recomputes. A static graph always draws the same numbers again.
_HINTS = ("preserve_rng_state", "use_reentrant", "offload_indices")


def recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`. Its gradient computes the values inside it again, from what it read."""
    if not callable(function):
        raise TypeError(f"recompute takes a layer or a function, not {type(function).__name__}")
    block = builder.current_block()
    earlier = set(block.ops)
    result = function(*args, **{name: value for name, value in kwargs.items() if name not in _HINTS})
    mark_region(block, (op for op in block.ops if op not in earlier))
    return result


def recompute_sequential(
    ctx: Mapping[str, Any], functions: Layer | Iterable[Callable[..., Any]], x: Any, **kwargs: Any
) -> Any:
    """Calls the functions one after another, in `ctx["segments"]` parts. All but the last are recomputed."""
    chain = list(functions.children() if isinstance(functions, Layer) else functions)
    segments = as_integer(ctx.get("segments", 1), "segments")
    if not 1 <= segments <= len(chain):
        raise ValueError(f"segments must be from 1 to the {len(chain)} functions, but it is {segments}")
    size = len(chain) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        x = recompute(_chained, chain[start : start + size], x, **kwargs)
    return _chained(chain[last:], x)


def _chained(functions: Sequence[Callable[..., Any]], x: Any) -> Any:
    for function in functions:
        x = function(x)
    return x
