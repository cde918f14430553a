"""Evaluating one node on its reference kernel. Runs do this, and so does the planner for literals."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.executor.dataflow import Node, Value
from oarlock.graph.definition import as_list
from oarlock.graph.errors import RULE_ERRORS, origin_of
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import same_shape
from oarlock.kernels.arena import MOST_BYTES
from oarlock.kernels.context import Array
from oarlock.kernels.layouts import as_logical, as_memory
from oarlock.kernels.pool import POOL
from oarlock.kernels.registry import Kernel


def _refuse_too_large(outputs: list[TensorMeta]) -> None:
    """NumPy raises other errors once bytes overflow 64 bits, and may fill all memory on its way there."""
    for meta in outputs:
        if isinstance(size := meta.size, int) and (taken := size * meta.dtype.itemsize) > MOST_BYTES:
            raise MemoryError(f"out of memory: its result, {meta}, takes {taken:,} bytes")


class ReferenceCall:
    """It reads and writes a list of arrays, in which `numbers` give each value's position."""

    def __init__(
        self,
        node: Node,
        numbers: Mapping[Value, int],
        kernel: Kernel,
        blocks: Mapping[str, Callable[..., Any]],
    ) -> None:
        """`blocks` run the blocks that the op owns."""
        self.node, self._numbers, self._kernel, self._blocks = node, numbers, kernel, blocks
        self.context = POOL.get(node.place)
        self._reads = [(slot, value, numbers[value], value.place.is_host) for slot, value in node.reads()]
        self._last_inferred: tuple[object, tuple[list[TensorMeta], dict[str, Any]]] = (None, ([], {}))

    def run(self, arrays: list[Array]) -> None:
        inputs, metas = self.gather(arrays)
        self.compute(arrays, inputs, metas, *self.infer(metas))

    def infer(self, metas: dict[Value, TensorMeta]) -> tuple[list[TensorMeta], dict[str, Any]]:
        """The outputs' metas and the attributes. Most runs have the shapes of the run before them."""
        last_metas, inferred = self._last_inferred
        if metas != last_metas:
            self._last_inferred = metas, (inferred := self.node.infer(metas))
        return inferred

    def gather(self, arrays: list[Array]) -> tuple[dict[str, list[Any]], dict[Value, TensorMeta]]:
        inputs: dict[str, list[Any]] = {}
        metas: dict[Value, TensorMeta] = {}
        for slot, value, number, is_on_host in self._reads:
            array = arrays[number]
            meta = TensorMeta(array.shape, array.dtype)
            if is_on_host and (meta.can_hold_sizes or (slot.attribute and meta.dtype.kind in "iu")):
                meta = TensorMeta(array.shape, array.dtype, tuple(array.ravel().tolist()))
            metas[value] = meta
            if slot.use == "metadata":
                array = meta
            elif slot.use == "scalar" and is_on_host and array.size == 1:
                array = array.reshape(())[()]
            elif is_on_host and not self._blocks:
                # It may be the caller's feed, or have other readers, so a kernel that writes to it must fail.
                array = array.view()
                array.flags.writeable = False
            inputs.setdefault(slot.name, []).append(array)
        return inputs, metas

    def compute(
        self,
        arrays: list[Array],
        inputs: dict[str, list[Any]],
        metas: dict[Value, TensorMeta],
        outputs: list[TensorMeta],
        attributes: dict[str, Any],
        versions: object = None,
    ) -> None:
        """Each block is first given `versions`, the key of the weights that it prepacks."""
        node, definition = self.node, self.node.definition
        blocks = {name: functools.partial(run, versions) for name, run in self._blocks.items()}
        if self._blocks:  # A loop leaves its counters on the host.
            outputs = [
                replace(meta, place=each.place) for meta, each in zip(outputs, node.outputs, strict=True)
            ]
        try:
            if not self._blocks:
                _refuse_too_large(outputs)
            # NaN and infinity are results like any other.
            with np.errstate(all="ignore"):
                computed = self._kernel(
                    self.context,
                    definition.as_argument(outputs),
                    *definition.arguments(inputs),
                    **{**attributes, **blocks},
                )
            results = as_list(computed) if outputs else []
            if len(results) != len(outputs):
                raise ValueError(f"the kernel returned {len(results)} arrays for {len(outputs)} outputs")
            taken = {id(each) for given in inputs.values() for each in given}
            for value, meta, result in zip(node.outputs, outputs, results, strict=True):
                arrays[self._numbers[value]] = owned = self._owned(result, meta, taken)
                taken.add(id(owned))
        except RULE_ERRORS as error:
            if self._blocks:  # The op inside the block has explained itself.
                raise
            raise node.explain(self._with_signature(error, attributes), metas) from error
        except Exception as error:
            if not self._blocks:
                error.add_note(f"in the kernel of op {node.type}, which was added at {origin_of(node)}")
            raise

    def _with_signature(self, error: Exception, attributes: Mapping[str, Any]) -> Exception:
        """Says how a kernel is called, if the error is that of the call itself."""
        trace = error.__traceback__
        if not isinstance(error, TypeError) or trace is None or trace.tb_next is not None:
            return error
        slots = [slot.name for slot in self.node.definition.inputs if not slot.attribute]
        arguments = ", ".join(["context", "out", *slots, *(f"{name}=..." for name in attributes)])
        return TypeError(f"{error}; it is called as kernel({arguments})")

    def _owned(self, result: Any, meta: TensorMeta, taken: set[int]) -> Array:
        """The result, checked against the shape rule, and sharing memory with nothing."""
        context = self.context if meta.place is None else POOL.get(meta.place)
        array = context.adopt(np.asarray(result) if isinstance(result, np.generic) else result)
        if array is None:
            raise TypeError(
                f"the kernel must return arrays on {self.context.place}, not {type(result).__name__}; "
                "make them with context.xp, context.allocate or context.to_device"
            )
        if array.dtype != meta.dtype or not same_shape(array.shape, meta.shape):
            raise ValueError(
                f"the kernel returned {TensorMeta(array.shape, array.dtype)}, but infer_meta gave {meta}"
            )
        memory = as_memory(array, meta)
        if id(array) in taken or array.base is not None or not memory.flags.c_contiguous:
            return as_logical(memory.copy(order="C"), meta)
        return array
