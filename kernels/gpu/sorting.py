"""The launches of `Argsort` and `SearchSorted`. `sorting.cuh` has the kernels and describes the method."""

import math

from oarlock.graph.ir.calls import Argsort, SearchSorted
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.gpu.arithmetic import C_TYPES
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.generated_call import Stage, Stages, header, kernel_source
from oarlock.kernels.gpu.loop_nest import power_of_two

# These are the same as in the CUDA code.
_THREADS, _ITEMS = 256, 9
_TILE = _THREADS * _ITEMS
# Runs of up to this length are sorted again as tiles, which leaves far fewer of them than a merge of pairs.
_LONGEST_RUN_SORTED_AGAIN = _TILE // 4
# A longer row has positions that need 64 bits.
LONGEST_NARROW_ROW = 2**32 - 1
_SIZES = ("row_count", "length", "span", "run", "next_length", "start")


def argsort_stages(context: GPUContext, call: Argsort, size: SizeValues) -> Stages:
    (rows, length), start = size.of(call.rows.shape), size(call.start)
    wanted = start + size(call.result.shape[1])
    is_wide = call.rows.dtype.itemsize == 8 or length > LONGEST_NARROW_ROW
    bits, entry_bytes = ("u64", 16) if is_wide else ("unsigned", 8)
    body = [
        f"typedef sorting::Entry<{bits}>* Entries;",
        f"const sorting::Pass<{C_TYPES[call.rows.dtype]}, {bits}> pass = {{",
        "    rows, Entries(scratch + source), Entries(scratch + target), result,",
        f"    {', '.join(_SIZES)}, descending != 0, is_first != 0}};",
        "sorting::sort(pass, merges);",
    ]
    parameters = ["source", "target", *_SIZES, "descending", "is_first", "merges"]
    code = header("sorting.cuh") + kernel_source(call, _THREADS, parameters, body)
    stages: list[Stage] = []
    # Launches write to two lists in the scratch memory in turn. The first list is at least as long.
    source = target = scratch_bytes = run = 0
    while True:
        if merges := run > _LONGEST_RUN_SORTED_AGAIN:
            span = 2 * run
        else:
            span = _ITEMS * power_of_two(-(-length // _ITEMS), _THREADS)
        run, spans = min(span, wanted), rows * -(-length // span)
        blocks = spans * -(-run // _TILE) if merges else -(-spans // (_TILE // span))
        next_length = length // span * run + min(length % span, run)
        sizes = (rows, length, span, run, next_length, start)
        flags = map(int, (call.descending, not stages, merges))
        stages.append(Stage(code, (blocks,), (_THREADS,), (source, target, *sizes, *flags)))
        if length <= span:
            return Stages(stages, scratch_bytes)
        end = target + rows * next_length * entry_bytes
        scratch_bytes, length = max(scratch_bytes, end), next_length
        source, target = target, 0 if target else end


def search_stages(context: GPUContext, call: SearchSorted, size: SizeValues) -> Stages:
    shape = size.of(call.values.shape)
    body = ["sorting::search(sequences, values, result, length, count, total, right);"]
    code = header("sorting.cuh") + kernel_source(call, _THREADS, ["length", "count", "total", "right"], body)
    numbers = (size(call.sequences.shape[1]), shape[1], total := math.prod(shape), int(call.right))
    return Stages([Stage(code, (-(-total // _THREADS),), (_THREADS,), numbers)])
