"""Reading and writing ONNX models. The `onnx` package is imported on first use."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.arguments import Array
from oarlock.executor.executor import Executor
from oarlock.executor.scope import global_scope

__all__ = ["load"]


def load(
    path: str | os.PathLike[str],
    executor: Executor | None = None,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    constants: Mapping[str, Array] | None = None,
) -> list[Any]:
    """[program, feed names, fetch variables], with the weights in the global scope.

    `shapes` replaces the shapes that the model declares for inputs. `constants` fixes the values of inputs,
    which are then no longer fed.
    """
    from oarlock.onnx.graphs import import_model
    from oarlock.onnx.reading import read_model

    return import_model(read_model(path), global_scope(), shapes or {}, constants or {})
