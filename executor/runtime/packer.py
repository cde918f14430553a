"""Packing whole weights on the host, one at a time, so that each can give up its plain array at once."""

import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from oarlock.executor.compiler.routine import Routine
from oarlock.executor.compiler.specialization import Packing
from oarlock.executor.dataflow import Value
from oarlock.executor.runtime.stored_array import Layouts, StoredArray
from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import Pack
from oarlock.graph.places import HOST
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.compiler import Binder, Executable, OffersUnpacking, SegmentInput
from oarlock.kernels.context import Array
from oarlock.kernels.pool import POOL

_NO_SIZES = SizeValues({})
_Key: TypeAlias = tuple[Layouts, DType]


class Packer:
    """The compiled `packings` of one specialization. Weights of one layout share code and binding."""

    def __init__(self, packings: Sequence[Packing], numbers: Mapping[Value, int]) -> None:
        self._weights: list[tuple[int, Layouts, Routine]] = []
        self._binders: dict[_Key, Binder] = {}
        for value, moves, routine in packings:
            compiler = POOL.get(HOST).compiler
            assert isinstance(compiler, OffersUnpacking)
            layouts = tuple(
                compiler.packed_layout(each) if isinstance(each, Pack) else each for each in moves
            )
            if (key := (layouts, value.meta.dtype)) not in self._binders:
                inputs = [SegmentInput(True, False)]
                self._binders[key] = compiler.compile(routine.kernels, inputs, routine.memory)
            self._weights.append((numbers[value], layouts, routine))

    def packed(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        """`arrays` are a frame's. A weight that its scope already holds in the layout is not packed again."""
        results = []
        bound: dict[_Key, Executable] = {}
        for number, layouts, routine in self._weights:
            weight, pack = arrays[number], functools.partial(self._pack, layouts, threads, bound)
            try:
                results.append(weight.packed(layouts, pack) if type(weight) is StoredArray else pack(weight))
            except MemoryError as error:
                raise routine.out_of_memory(_NO_SIZES, error) from None
        return results

    def _pack(self, layouts: Layouts, threads: int, bound: dict[_Key, Executable], array: Array) -> Array:
        if (key := (layouts, array.dtype)) not in bound:
            bound[key] = self._binders[key](_NO_SIZES, threads)
        return bound[key].run([array])[0]
