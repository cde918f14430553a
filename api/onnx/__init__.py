"""Reading and writing ONNX models. The `onnx` package is imported on first use."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from oarlock.arguments import Array
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import Scope, global_scope
from oarlock.graph.program import Program, Variable
from oarlock.graph.support.collector import collector_paused
from oarlock.importing.loading import ReadModel

if TYPE_CHECKING:
    from onnx import ModelProto

    from oarlock.onnx.reading import ModelFile
    from oarlock.onnx.specializations import Reimporter

__all__ = ["export", "load"]


def load(
    path: "str | os.PathLike[str] | bytes | ModelProto",
    executor: Executor | None = None,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    constants: Mapping[str, Array] | None = None,
) -> list[Any]:
    """[program, feed names, fetch variables], with the weights in the global scope.

    `path` may also be the model itself, as bytes or a `ModelProto`. `shapes` replaces the shapes that the
    model declares for inputs. `constants` fixes the values of inputs, which are then no longer fed.
    """
    from oarlock.onnx.reading import read_model

    return load_into(global_scope(), read_model(path), dict(shapes or {}), dict(constants or {}))


@collector_paused()
def load_into(
    scope: Scope,
    file: "ModelFile",
    shapes: Mapping[str, Sequence[int | None]],
    constants: Mapping[str, Array],
) -> list[Any]:
    """`load`, for a model that has been read."""
    from oarlock.onnx.cache import cached_import
    from oarlock.onnx.kept_file import KeptFile

    # The importers are slow to import, and a program from the disk cache does not need them.
    def imported() -> tuple[ReadModel, list[Array]]:
        from oarlock.onnx.specializations import import_with_guesses

        read, model = import_with_guesses(file, shapes, constants)
        return read, [array for weight, array in model.weights.items() if weight in model.built_in]

    @functools.cache
    def reimporter() -> "Reimporter":
        from oarlock.onnx.specializations import Reimporter

        return Reimporter(kept, shapes, constants, weight_names, guesses or frozenset())

    read = imported()[0] if constants else cached_import(file, shapes, imported)
    variables = {name: read.program.global_block().vars[name] for name in read.weights}
    loaded = read.into(scope)
    weight_names = {name: variable.name for name, variable in variables.items()}
    if (defaults := read.program.defaults) is not None:
        guesses = defaults.reversed_guesses
        weights = ((array, scope.tensor_for(weight_names[name])) for name, array in read.weights.items())
        kept = KeptFile(file, weights)
        read.program.defaults = defaults._replace(
            import_with=lambda values: reimporter()(values),
            specialize=None if guesses is None else lambda *given: reimporter().specialize(*given),
        )
    return loaded


def export(
    path: str | os.PathLike[str],
    feed_vars: Variable | str | Sequence[Variable | str],
    fetch_vars: Variable | str | Sequence[Variable | str],
    executor: Executor | None = None,
    *,
    program: Program | None = None,
    opset_version: int = 18,
) -> None:
    """Writes a clone for testing, cut down to the feeds and fetches, with the global scope's weights.

    `path` gets the suffix .onnx if it lacks it. All that ONNX cannot express is listed in one
    NotImplementedError, and then nothing is written.
    """
    from oarlock.onnx.exporting.model import export_model

    export_model(path, feed_vars, fetch_vars, program, opset_version)
