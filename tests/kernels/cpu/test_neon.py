"""The code for ARM, judged by its assembly, which any machine can generate. `make test-arm` runs it."""

import itertools
import os
import platform
import re

import numpy as np
import pytest

from oarlock.graph.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8
from oarlock.kernels.cpu.codegen import jit
from oarlock.kernels.cpu.codegen.builder import Function, Module
from oarlock.kernels.cpu.codegen.target import _NEON, _NEON_DOT, current_target
from oarlock.kernels.cpu.library.matmul.steps import step_for
from oarlock.kernels.cpu.library.matmul.tiles import UNROLLED, Tile, write_tiles
from oarlock.kernels.cpu.runtime import workers
from support.cross_compiling import assembly, basic_blocks


def name_of(argument):
    return getattr(argument, "name", None) or f"{argument.rows}x{argument.vectors}"


def count(pattern, instructions):
    return sum(bool(re.match(pattern, each)) for each in instructions)


def unrolled_loops(target, step, rows, vectors, by_lane, multiply_add):
    """The loops over whole groups of steps, the shortest first."""
    tile = Tile(rows, vectors, 16 // step.accumulator.itemsize, step, by_lane)
    blocks = basic_blocks(assembly(lambda: write_tiles(tile), target))
    loops = [each for each in blocks if count(multiply_add, each) >= UNROLLED * rows * vectors]
    assert not any(count(r"\w+\s[qds]\d+,.*\[sp", each) for each in loops), "a vector is spilled"
    return sorted(loops, key=len)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [*itertools.product((FLOAT32, INT8), _NEON.tiles), (FLOAT64, _NEON.tiles[0]), (UINT8, _NEON.tiles[0])],
    ids=name_of,
)
def test_a_tile_loads_whole_vectors_and_multiplies_by_their_lanes(dtype, shape):
    step = step_for(_NEON_DOT, dtype, dtype, dtype if dtype.kind == "f" else INT32)
    multiply_add = r"(fmla|[su]dot)\s"
    adjacent, apart = unrolled_loops(_NEON_DOT, step, shape.rows, shape.vectors, shape.by_lane, multiply_add)
    sums, lanes = shape.rows * shape.vectors, 16 // step.accumulator.itemsize
    assert count(multiply_add + r".*\[\d\]$", adjacent) == count(multiply_add, apart) == UNROLLED * sums
    # The right operand comes two vectors at a time. Seven instructions step, read the table and prefetch.
    loads = UNROLLED * shape.rows // lanes + UNROLLED * shape.vectors // 2
    assert len(adjacent) <= UNROLLED * sums + loads + (7 if lanes == 4 else 9)


@pytest.mark.parametrize("shape", _NEON.tiles_for(INT16, INT8), ids=name_of)
def test_without_the_dot_product_a_step_is_two_multiply_adds(shape):
    step = step_for(_NEON, INT16, INT8, INT32)
    (loop,) = unrolled_loops(_NEON, step, shape.rows, shape.vectors, shape.by_lane, "smlal")
    assert count(r"smlal\s.*\[\d\]$", loop) == 2 * UNROLLED * shape.rows * shape.vectors


def masked_copy(dtype, lanes, mask_of, stride=1):
    function = Function(module := Module(), "kernel", 3)
    source, target, given = function.parameters
    offsets = 0 if stride == 1 else function.lane_numbers(lanes) * stride * dtype.itemsize
    mask = mask_of(function, given)
    function.store(target + offsets, function.load(source + offsets, dtype, lanes, mask), mask)
    function.finish()
    return module


def branches(write):
    return len(re.findall(r"\s(?:b\.\w+|[ct]bn?z)\s", assembly(write, _NEON)))


@pytest.mark.parametrize(("dtype", "lanes"), [(FLOAT32, 16), (FLOAT64, 8), (UINT8, 32)], ids=str)
def test_an_edge_has_a_branch_for_each_bit_of_its_length_and_not_for_each_lane(dtype, lanes):
    def write():
        return masked_copy(dtype, lanes, lambda function, length: function.first_lanes(length, lanes))

    # The load and the store each test every bit, and LLVM may copy a test into both arms of the one before.
    assert branches(write) <= 4 * np.log2(lanes) + 2


@pytest.mark.parametrize("stride", [1, 3])
def test_other_masks_and_edges_of_a_known_length_have_no_branches(stride):
    for mask_of in (
        lambda function, bits: (bits >> function.lane_numbers(8) & 1).equals(1),
        lambda function, _: function.first_lanes(7, 8),
    ):
        assert branches(lambda mask_of=mask_of: masked_copy(FLOAT32, 8, mask_of, stride)) == 0


# Each of these both acquires and releases. Without LSE, that takes a pair of instructions in a loop.
@pytest.mark.parametrize(
    ("target", "atomics"),
    [(_NEON_DOT, {"ldar", "casal", "swpal", "ldaddal"}), (_NEON, {"ldar", "ldaxr", "stlxr"})],
    ids=["lse", "exclusive"],
)
def test_the_workers_acquire_and_release(monkeypatch, target, atomics):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    text = assembly(workers._write_runtime, target)
    found = re.findall(r"\t(lda\w+|ldxr|stl\w+|stxr|cas\w*|swp\w*|stadd\w*)\t", text)
    assert set(found) == atomics


def test_a_worker_reads_its_task_and_fetches_its_code_only_after_it_has_won_it(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    work = assembly(workers._write_runtime, _NEON_DOT).partition("\nwork:")[2]
    mailbox, after = re.search(r"(?s)\tcasal\t\w+, \w+, \[(\w+)\](.*?)\tblr?\t", work).groups()
    assert "\tisb" in after
    loads = re.findall(rf"\tld([rp])\t.*\[{mailbox}, #(\d+)\]", after)
    read = {int(offset) + each for kind, offset in loads for each in ((0, 8) if kind == "p" else (0,))}
    assert read >= {workers._LAUNCH, workers._BASES, workers._NUMBER, workers._SCRATCH}


@pytest.mark.arm(on_each=True)
@pytest.mark.skipif("QEMU_CPU" not in os.environ, reason="only `make test-arm` emulates a processor")
def test_the_emulated_processor_is_recognized_and_its_own_llvm_generates_the_same_code():
    from arm_sample import emulated_object_code

    target = current_target()
    expected = {"neoverse-n1": _NEON_DOT, "cortex-a72": _NEON}[os.environ["QEMU_CPU"]]
    assert target == expected._replace(name="neon")
    step = step_for(target, FLOAT32, FLOAT32, FLOAT32)
    module = write_tiles(Tile(2, 1, 4, step, by_lane=True))
    assert emulated_object_code(module, target) == jit.object_code(module, target)
