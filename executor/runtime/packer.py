"""Packing whole weights on the host, one at a time, so that each can give up its plain array at once."""

import functools
from collections.abc import Mapping, Sequence

from oarlock.executor.compiler.routine import Routine
from oarlock.executor.compiler.specialization import Packing
from oarlock.executor.dataflow import Value
from oarlock.executor.runtime.stored_array import StoredArray
from oarlock.graph.places import HOST
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.compiler import Binder, OffersUnpacking, PackedLayout, SegmentInput
from oarlock.kernels.context import Array
from oarlock.kernels.pool import POOL

_NO_SIZES = SizeValues({})


class Packer:
    """The compiled `packings` of one specialization. Weights of one layout share their code."""

    def __init__(self, packings: Sequence[Packing], numbers: Mapping[Value, int]) -> None:
        self._weights: list[tuple[int, PackedLayout, Routine]] = []
        self._binders: dict[PackedLayout, Binder] = {}
        for value, call, routine in packings:
            compiler = POOL.get(HOST).compiler
            assert isinstance(compiler, OffersUnpacking)
            if (layout := compiler.packed_layout(call)) not in self._binders:
                inputs = [SegmentInput(True, False)]
                self._binders[layout] = compiler.compile(routine.kernels, inputs, routine.memory)
            self._weights.append((numbers[value], layout, routine))

    def packed(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        """`arrays` are a frame's. A weight that its scope already holds in the layout is not packed again."""
        results = []
        for number, layout, routine in self._weights:
            weight, pack = arrays[number], functools.partial(self._pack, layout, threads)
            try:
                results.append(weight.packed(layout, pack) if type(weight) is StoredArray else pack(weight))
            except MemoryError as error:
                raise routine.out_of_memory(_NO_SIZES, error) from None
        return results

    def _pack(self, layout: PackedLayout, threads: int, array: Array) -> Array:
        return self._binders[layout](_NO_SIZES, threads).run([array])[0]
