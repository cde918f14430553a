"""The steps of a run, apart from segments. A step reads and writes the arrays of the run's `Frame`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.profiler.events import Kind, Recording
from oarlock.executor.profiler.work import OpWork, Work
from oarlock.executor.reference_call import ReferenceCall
from oarlock.executor.runtime.side_effects import called_once, is_replayed
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.layouts import as_logical, as_memory
from oarlock.kernels.pool import POOL

_NOT_RECORDED = nullcontext()


class Frame:
    """All that belongs to one run. `arrays` has each live value under its number, and None for the others.

    A weight that only segments read is there as its `StoredArray`, since it may be held only in packed form.
    """

    __slots__ = ("arrays", "recording", "versions")

    def __init__(self, arrays: list[Array], versions: object) -> None:
        """`versions` is the key under which the weights that are prepacked from this state are kept."""
        self.arrays, self.versions, self.recording = arrays, versions, Recording.active

    def event(
        self,
        name: str,
        kind: Kind,
        device: DeviceContext | None = None,
        instance: str = "",
        source: str = "",
        work: Work | None = None,
    ) -> AbstractContextManager[None]:
        """Times the `with` block if the profiler is on."""
        if self.recording is None:
            return _NOT_RECORDED
        return self.recording.event(name, kind, device, instance, source, work)

    def run(self, steps: Sequence["Step"]) -> None:
        for step in steps:
            step.run(self)
            for number in step.dead:
                self.arrays[number] = None


class Step(ABC):
    # The numbers of the values that no later step reads.
    dead: Sequence[int] = ()

    @abstractmethod
    def run(self, frame: Frame) -> None: ...


class GroupStep(Step):
    """Transforms that the profiler shows under one name, since no op of theirs runs next to them."""

    def __init__(self, name: str, steps: Sequence[Step]) -> None:
        self._name, self._steps = name, steps

    def run(self, frame: Frame) -> None:
        with frame.event(self._name, "op"):
            frame.run(self._steps)


class CopyStep(Step):
    """Copies a value between the host and a device. The context tells the profiler."""

    def __init__(self, node: Node, numbers: Mapping[Value, int]) -> None:
        context = POOL.get(node.place)
        self._node = node
        self._copy = context.to_host if node.attributes["to_host"] else context.to_device
        self._source, self._target = numbers[node.inputs["X"][0]], numbers[node.outputs[0]]

    def run(self, frame: Frame) -> None:
        arrays, meta = frame.arrays, self._node.outputs[0].meta
        try:
            arrays[self._target] = as_logical(self._copy(as_memory(arrays[self._source], meta)), meta)
        except MemoryError as error:
            raise self._node.explain(error) from None


class KernelStep(Step):
    """Runs one op on its reference kernel, in Paddle's three phases: prepare data, infer shapes, compute."""

    def __init__(
        self,
        node: Node,
        numbers: Mapping[Value, int],
        blocks: Mapping[str, Callable[..., Any]],
        check: Callable[[list[Array]], None] | None = None,
    ) -> None:
        """`blocks` run the blocks that the op owns, and `check` looks for NaN and infinity."""
        self._call = ReferenceCall(
            node, numbers, called_once(node) if is_replayed(node) else node.kernel, blocks
        )
        self._check, self._has_blocks = check, bool(blocks)
        self._origin = (node.outputs[0].variable if node.outputs else "", str(node.source))
        # The transforms of its inputs, and those of its results.
        self.before: list[Step] = []
        self.after: list[Step] = []

    def run(self, frame: Frame) -> None:
        call, node, arrays, event = self._call, self._call.node, frame.arrays, frame.event
        with event(node.type, "op", None, *self._origin):
            with event("prepare_data", "phase"):
                frame.run(self.before)
                inputs, metas = call.gather(arrays)
            with event("infer_shape", "phase"):
                outputs, attributes = call.infer(metas)
            # The time of an op with blocks is that of the ops inside them.
            if self._has_blocks or frame.recording is None:
                computing = event("compute", "phase")
            else:
                computing = event(
                    "compute", "compute", call.context, work=OpWork(node, metas, outputs, attributes)
                )
            with computing:
                call.compute(arrays, inputs, metas, outputs, attributes, frame.versions)
            if self._check:
                with event("check_nan_inf", "phase"):
                    self._check(arrays)
            if self.after:
                with event("cast_results", "phase"):
                    frame.run(self.after)


class TransformStep(KernelStep):
    """A change of layout or dtype, which the profiler shows as one event."""

    def run(self, frame: Frame) -> None:
        call = self._call
        inputs, metas = call.gather(frame.arrays)
        outputs, attributes = call.infer(metas)
        work = None if frame.recording is None else OpWork(call.node, metas, outputs, attributes)
        with frame.event(call.node.type, "op", call.context, work=work):
            call.compute(frame.arrays, inputs, metas, outputs, attributes)
            if self._check:
                self._check(frame.arrays)
