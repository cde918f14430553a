"""`InferenceSession`: a model with a scope and an executor of its own, which raises ONNX Runtime's errors."""

import copy
import os
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.executor.runtime.executor import Executor
from oarlock.graph.errors import suggest
from oarlock.importing.problems import ModelError
from oarlock.kernels.pool import POOL
from oarlock.kernels.tensor import Tensor
from oarlock.onnx.graphs import declared_shape
from oarlock.onnx.programs import Loaded, runnable
from oarlock.onnx.reading import ModelFile, onnx, read_model
from oarlock.onnxruntime import errors
from oarlock.onnxruntime.binding import IOBinding
from oarlock.onnxruntime.descriptions import ModelMetadata, NodeArg, described, metadata_of, with_inferred
from oarlock.onnxruntime.inputs import Inputs
from oarlock.onnxruntime.options import RunOptions, SessionOptions
from oarlock.onnxruntime.profiling import Trace
from oarlock.onnxruntime.providers import Choice, Providers, choose
from oarlock.onnxruntime.values import OrtValue

__all__ = ["InferenceSession"]

_IGNORED_KEYWORDS = frozenset({"disabled_optimizers", "enable_fallback"})


class InferenceSession:
    """Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a session takes a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be Oarlock's SessionOptions, not {type(sess_options)}")
        # ONNX Runtime ignores any keyword, so packages that misspell one work there.
        if unknown := sorted(name for name in kwargs.keys() - _IGNORED_KEYWORDS if kwargs[name]):
            warnings.warn(f"the session ignores the arguments {unknown}", stacklevel=2)
        self._options = options = copy.deepcopy(sess_options) or SessionOptions()
        self._use(choose(providers, provider_options))
        # Packages read this private name of ONNX Runtime's to find the files that lie beside the model.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        file = _read(path_or_bytes)
        shapes = _override_sizes(file.proto.graph, options)
        try:
            self._programs = runnable(file, shapes)
            self._inputs = Inputs(file.proto)
        except ModelError as error:
            raise errors.InvalidGraph(str(error)) from error
        except NotImplementedError as error:
            raise errors.NotImplemented(str(error)) from error
        self._outputs = [self._described(each) for each in file.proto.graph.output]
        self._output_names = [each.name for each in self._outputs]
        self._metadata = metadata_of(file.proto)
        self._trace = Trace(options.profile_file_prefix) if options.enable_profiling else None
        if options.optimized_model_filepath:
            _save_unchanged(path_or_bytes, file, Path(options.optimized_model_filepath))

    def _use(self, choice: Choice) -> None:
        threads = self._options.intra_op_num_threads
        self._executor = Executor(choice.place, num_threads=threads if threads > 0 else None)
        self._provider_options = choice.options

    def _described(self, value: onnx.ValueInfoProto) -> NodeArg:
        output = described(value)
        if not (isinstance(self._programs, Loaded) and output.type.startswith("tensor")):
            return output
        # Some feeds make such a model another program, whose shapes may differ.
        if self._programs.program.defaults is not None:
            return output
        input_sizes = {size for each in self._inputs.listed for size in each.shape}
        return with_inferred(output, self._programs.fetches[value.name].meta.shape, input_sizes)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """A new array for each of the names, or for every output if there are none."""
        return self._run(output_names, input_feed, run_options, True)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The outputs stay on the session's device."""
        place = self._executor.place
        results = self._run(output_names, input_dict_ort_values, run_options, place.is_host)
        POOL.get(place).wait()
        return [
            OrtValue(each if isinstance(each, Tensor | list | None) else Tensor(each)) for each in results
        ]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs the model, and calls `callback(outputs, user_data, error message or "")`."""
        names, feed = copy.copy(output_names), dict(self._inputs.feed(input_feed, self._executor.place))

        def work() -> None:
            try:
                outputs, message = self.run(names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work, name="oarlock-run-async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Every failure is a `RuntimeError`, as in ONNX Runtime, and leaves the bound buffers unchanged."""
        if not iobinding._targets:
            raise RuntimeError("no output is bound; call bind_output first")
        try:
            results = self.run_with_ort_values(list(iobinding._targets), iobinding._inputs, run_options)
        except Exception as error:
            raise RuntimeError(str(error)) from error
        iobinding._deliver(results)

    def _run(
        self,
        names: Sequence[str] | None,
        given: Mapping[str, Any],
        options: RunOptions | None,
        to_numpy: bool,
    ) -> list[Any]:
        feed = self._inputs.feed(given, self._executor.place)
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list, such as [{names!r}], or None")
        if options is not None and options.terminate:
            raise errors.Fail("the run did not start, since RunOptions.terminate is set")
        try:
            if self._trace is None:
                return self._execute(names or self._output_names, feed, to_numpy)
            with self._trace.run():
                return self._execute(names or self._output_names, feed, to_numpy)
        except Exception as error:
            # What the caller gave is looked into only after a failure, which keeps a good run cheap.
            for name in names or ():
                if name not in self._output_names:
                    hint = suggest(str(name), self._output_names)
                    raise errors.InvalidArgument(f"the model has no output {name!r}{hint}") from None
            self._inputs.check(feed)
            raise _translated(error) from error

    def _execute(self, names: Sequence[str], feed: dict[str, Any], to_numpy: bool) -> list[Any]:
        # An input that becomes a constant does not reach the executor's checks.
        if type(self._programs) is not Loaded:
            self._inputs.check(feed)
        return self._programs.run(self._executor, feed, names, to_numpy)

    @property
    def _providers(self) -> list[str]:
        """Packages log this private name of ONNX Runtime's, and `_provider_options`."""
        return self.get_providers()

    @property
    def _input_names(self) -> Collection[str]:
        return self._inputs.all

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs.listed)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._inputs.overridable)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._metadata)

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

    def get_providers(self) -> list[str]:
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        self._use(choose(providers, provider_options))

    def disable_fallback(self) -> None:
        """Changes nothing: a run that fails is never tried again on another provider."""

    enable_fallback = disable_fallback

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.start_ns if self._trace else 0

    def end_profiling(self) -> str:
        """Writes the trace and returns its path, which is empty if the session is not being profiled."""
        trace, self._trace = self._trace, None
        return trace.write() if trace else ""


def _read(source: str | bytes | os.PathLike[str]) -> ModelFile:
    if not isinstance(source, bytes) and Path(source).suffix == ".ort":
        raise errors.NotImplemented(
            "Oarlock does not read the .ort format; give the .onnx file it was made from"
        )
    try:
        file = read_model(source)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise errors.NoSuchFile(f"cannot load {error.filename}: there is no such file") from None
    except (ModelError, IsADirectoryError) as error:
        raise errors.InvalidProtobuf(str(error)) from None
    if not file.proto.HasField("graph"):
        raise errors.InvalidArgument(f"cannot load {file.title}: it has no graph")
    return file


def _override_sizes(graph: onnx.GraphProto, options: SessionOptions) -> dict[str, tuple[int | None, ...]]:
    """Writes the free dimension overrides into the inputs, and returns the shapes that they have changed."""
    shapes = {}
    for value in graph.input:
        for axis in value.type.tensor_type.shape.dim:
            by_denotation = options._sizes_by_denotation.get(axis.denotation.lower())
            if (size := options._sizes_by_name.get(axis.dim_param, by_denotation)) is None:
                continue
            if size < 0 or (axis.HasField("dim_value") and 0 <= axis.dim_value != size):
                raise errors.InvalidArgument(
                    f"a size of the input {value.name!r} cannot be overridden with {size}"
                )
            axis.dim_value = size
            shapes[value.name] = declared_shape(value) or ()
    return shapes


def _save_unchanged(source: str | bytes | os.PathLike[str], file: ModelFile, path: Path) -> None:
    """Packages load this file in their next run. Our optimized form is machine code, in the disk cache."""
    is_external = any(
        each.data_location == onnx.TensorProto.EXTERNAL for each in file.proto.graph.initializer
    )
    if path.suffix == ".ort" or is_external:
        raise errors.NotImplemented(
            "optimized_model_filepath is not supported with the .ort format or external data; unset it"
        )
    warnings.warn(f"optimized_model_filepath: Oarlock writes the model to {path} unchanged", stacklevel=3)
    if isinstance(source, bytes):
        path.write_bytes(source)
    elif not (path.exists() and path.samefile(source)):
        path.write_bytes(Path(source).read_bytes())


def _translated(error: Exception) -> Exception:
    kinds: dict[type[Exception], type[Exception]] = {
        IndexError: errors.InvalidArgument,
        NotImplementedError: errors.NotImplemented,
        MemoryError: errors.RuntimeException,
    }
    return next((theirs for ours, theirs in kinds.items() if isinstance(error, ours)), errors.Fail)(
        str(error)
    )
