"""A session's inputs: what may be fed, and how it becomes what the executor takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.graph.errors import suggest
from oarlock.graph.places import Place
from oarlock.kernels.tensor import Tensor
from oarlock.onnx.graphs import FIRST_IR_WITH_DEFAULTS
from oarlock.onnx.reading import dtype_of, onnx
from oarlock.onnxruntime import errors
from oarlock.onnxruntime.descriptions import NodeArg, described, tensor_type_in
from oarlock.onnxruntime.values import OrtValue


class Inputs:
    def __init__(self, model: onnx.ModelProto) -> None:
        initializers = {each.name for each in model.graph.initializer}
        has_defaults = model.ir_version >= FIRST_IR_WITH_DEFAULTS
        declared = [each for each in model.graph.input if has_defaults or each.name not in initializers]
        self.all = {each.name: described(each) for each in declared}
        self.listed = [each for each in self.all.values() if each.name not in initializers]
        self.overridable = [each for each in self.all.values() if each.name in initializers]
        self._dtypes = {each.name: dtype_of(tensor_type_in(each.type).elem_type) for each in declared}
        self._optional = [each.name for each in self.listed if each.type.startswith("optional")]
        self._names = {each.name for each in self.listed}

    def feed(self, given: Mapping[str, Any], place: Place) -> dict[str, Any]:
        """The usual feed, of an array for each input, is passed on as it is: the executor checks it."""
        if type(given) is dict and given.keys() == self._names:
            for value in given.values():
                if type(value) is not np.ndarray:
                    break
            else:
                return given
        if missing := sorted(self._names.difference(given.keys(), self._optional)):
            raise ValueError(f"the inputs {missing} are missing from the feed, which has {list(given)}")
        feed = dict.fromkeys(self._optional)
        for name, value in given.items():
            if name not in self.all:
                raise errors.InvalidArgument(f"the model has no input {name!r}{suggest(str(name), self.all)}")
            if value is not None:
                feed[name] = self._converted(self.all[name], value, place)
            elif name in self._names and name not in self._optional:
                raise errors.Fail(f"the input {name!r} is None, but is not optional")
        return feed

    def _converted(self, declared: NodeArg, value: Any, place: Place) -> Any:
        if isinstance(value, OrtValue):
            content = value._content
            is_elsewhere = isinstance(content, Tensor) and (place.is_host or content.place is not place)
            return value.numpy() if is_elsewhere else content
        dtype = self._dtypes[declared.name]
        try:
            if "seq(" in declared.type:
                return [each if isinstance(each, np.ndarray) else np.asarray(each, dtype) for each in value]
            return np.asarray(value, dtype if isinstance(value, list | tuple | int | float) else None)
        except (ValueError, TypeError, OverflowError) as error:
            raise errors.InvalidArgument(
                f"the input {declared.name!r} cannot be made a {declared.type}: {error}"
            ) from None

    def check(self, feed: Mapping[str, Any]) -> None:
        """Raises if a tensor does not fit its declaration."""
        for name, value in feed.items():
            dtype = self._dtypes[name]
            if isinstance(value, list) and (other := {each.dtype.name for each in value} - {dtype.name}):
                raise errors.InvalidArgument(f"the input {name!r} takes {dtype}, but is given {min(other)}")
            if isinstance(array := value.array if isinstance(value, Tensor) else value, list | None):
                continue
            sizes = self.all[name]._sizes
            fits = sizes is None or (
                len(sizes) == array.ndim
                and all(
                    size == found
                    for size, found in zip(sizes, array.shape, strict=True)
                    if isinstance(size, int)
                )
            )
            if not fits or array.dtype != dtype:
                raise errors.InvalidArgument(
                    f"the input {name!r} takes {dtype} {'of any shape' if sizes is None else list(sizes)}, "
                    f"but is given {array.dtype} {list(array.shape)}"
                )
