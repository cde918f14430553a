"""A weight that is only multiplied or convolved is held once, packed, and readers get the original back."""

import copy
import gc
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import oarlock
from oarlock import inference, static
from oarlock.executor.runtime.packer import Packer
from oarlock.graph.builder import apply
from oarlock.kernels.cpu.codegen.target import runnable_targets, using_target
from oarlock.kernels.cpu.library.matmul.layout import PanelLayout
from oarlock.kernels.cpu.runtime.workers import ARENA_HEADER
from support.concurrency import in_child, together
from support.small_programs import tensor
from support.versions import writes_through_dlpack

SIDE, LAYERS = 768, 6
LAYER_BYTES = SIDE * SIDE * 4
# With the padding of the panels, and an arena that the runs may have to make.
HELD_ONCE = 1.15 * LAYERS * LAYER_BYTES + ARENA_HEADER
X = np.random.default_rng(0).integers(-2, 3, (5, 37)).astype("float32")
# Small integers, so that every order of summing gives the same result.
W = np.random.default_rng(1).integers(-9, 10, (37, 53)).astype("float32")


def weight(name, array):
    variable = static.create_parameter(array.shape, array.dtype.name, name)
    static.global_scope().var(name).get_tensor().set(array, "cpu")
    return variable


def counted(monkeypatch, kind, method):
    calls, original = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *given: calls.append(None) or original(*given))
    return calls


@pytest.fixture
def packs(monkeypatch):
    return counted(monkeypatch, Packer, "_pack")


@pytest.fixture
def unpacks(monkeypatch):
    return counted(monkeypatch, PanelLayout, "unpack")


@pytest.fixture
def multiply():
    """Runs `X @ w`. It has been called once, so the scope holds only the packed form of `w`."""
    result, executor = static.data("x", [None, 37]) @ weight("w", W), static.Executor("cpu")
    program, scope = static.default_main_program().clone(), static.global_scope()

    def run(x=X):
        return executor.run(program, {"x": x}, [result.name], scope=scope)[0]

    np.testing.assert_array_equal(run(), X @ W)
    run.result = result
    return run


@pytest.fixture
def array_bytes():
    """A function that gives the bytes in the arrays that were made since the test began and are alive."""

    def measure():
        only_arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([only_arrays]).traces)

    # The first large run of a process allocates the workers' scratch memory.
    with static.program_guard(static.Program()):
        x = static.data("x", [None, SIDE])
        static.Executor("cpu").run(feed={"x": np.eye(SIDE, dtype="float32")}, fetch_list=[x @ x.T])
    tracemalloc.start()
    yield measure
    tracemalloc.stop()


def chain_of_identities():
    """The first layer's result and the last's."""
    x, results = static.data("x", [None, SIDE]), []
    for number in range(LAYERS):
        results.append(x := x @ weight(f"w{number}", np.eye(SIDE, dtype="float32")))
    return results[0], results[-1]


def test_weights_are_held_once_while_they_are_packed_and_afterwards(array_bytes, monkeypatch, packs, unpacks):
    (first, last), executor = chain_of_identities(), static.Executor("cpu")
    held, pack = [], Packer._pack
    monkeypatch.setattr(Packer, "_pack", lambda *given: (pack(*given), held.append(array_bytes()))[0])
    # Two plans take turns, for long enough to get fast paths.
    for rows in (1, 7, 7, 7, 7, 7, 1):
        for fetches in ([last], [first, last]):
            x = np.ones((rows, SIDE), "float32")
            np.testing.assert_array_equal(executor.run(feed={"x": x}, fetch_list=fetches)[-1], x)
    assert (len(packs), len(unpacks)) == (LAYERS, 0)
    assert max(held) < HELD_ONCE + 1.15 * LAYER_BYTES
    assert array_bytes() < HELD_ONCE


def test_reading_and_saving_leave_the_weights_held_once(array_bytes, tmp_path):
    (_, last), executor = chain_of_identities(), static.Executor("cpu")
    executor.run(feed={"x": np.ones((2, SIDE), "float32")}, fetch_list=[last])
    program = static.default_main_program()
    static.save(program, str(tmp_path / "model"))
    for each in program.all_parameters():
        np.testing.assert_array_equal(np.array(tensor(each.name)), np.eye(SIDE))
    saved = static.load_program_state(str(tmp_path / "model"))
    assert len(saved) == LAYERS and all(np.array_equal(each, np.eye(SIDE)) for each in saved.values())
    del saved
    gc.collect()
    assert array_bytes() < HELD_ONCE


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(2, 2), (1, 70), (70, 1), (64, 128), (37, 53), (1100, 19), (515, 200)])
def test_unpacking_gives_every_bit_back(cpu_target, shape, is_transposed, dtype, packs, unpacks):
    # Any bits at all, so there are NaNs with payloads and subnormal numbers among them.
    bits = np.random.default_rng(0).bytes(shape[0] * shape[1] * np.dtype(dtype).itemsize)
    stored = np.frombuffer(bits, dtype).reshape(shape[::-1] if is_transposed else shape)
    x = static.data("x", [None, shape[0]], dtype)
    result = oarlock.matmul(x, weight("w", stored), transpose_y=is_transposed)
    static.Executor("cpu").run(feed={"x": np.zeros((9, shape[0]), dtype)}, fetch_list=[result])
    read = np.array(tensor("w"))
    assert read.shape == stored.shape and read.tobytes() == bits
    assert len(unpacks) == len(packs) >= (1 not in shape)


# The op, the filter's shape and the options, for an image of as many channels as the filter reads.
CONVOLUTIONS = {
    "plain": ("conv2d", (512, 128, 3, 3), {}),
    "pointwise": ("conv2d", (768, 768, 1, 1), {}),
    "grouped": ("conv2d", (512, 96, 3, 4), {"groups": 4}),
    "depthwise": ("conv2d", (4096, 1, 11, 11), {"groups": 4096}),
    "transposed": ("conv2d_transpose", (128, 512, 3, 3), {}),
    "transposed with a stride": ("conv2d_transpose", (128, 512, 3, 3), {"stride": 2}),
    "transposed in groups": ("conv2d_transpose", (512, 128, 3, 3), {"groups": 2}),
}


def convolved(kind, filters):
    """The sum of the convolutions with each filter, and a feed of small integers."""
    name, shape, options = CONVOLUTIONS[kind]
    channels = shape[1] * options.get("groups", 1) if name == "conv2d" else shape[0]
    image = np.random.default_rng(2).integers(-2, 3, (1, channels, *shape[2:])).astype("float32")
    x, convolve = static.data("x", image.shape), getattr(oarlock.nn.functional, name)
    weights = (weight(f"w{number}", each) for number, each in enumerate(filters))
    return sum(convolve(x, each, **options) for each in weights), {"x": image}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_filters_are_held_once(kind, array_bytes, packs):
    filter = np.random.default_rng(1).integers(-9, 10, CONVOLUTIONS[kind][1]).astype("float32")
    (result, feed), executor = convolved(kind, [filter] * LAYERS), static.Executor("cpu")
    plain = array_bytes()
    found = [executor.run(feed=feed, fetch_list=[result] * count)[0] for count in (1, 2)]
    np.testing.assert_array_equal(np.array(tensor("w0")), filter, strict=True)
    # The panels are padded, and the arenas are new. One of those has room for one filter.
    assert array_bytes() - plain < 0.5 * LAYERS * filter.nbytes + ARENA_HEADER
    assert len(packs) == LAYERS
    (expected,) = static.Executor("cpu", mode="reference").run(feed=feed, fetch_list=[result])
    np.testing.assert_array_equal(found, [expected] * 2)


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_unpacking_a_filter_gives_every_bit_back(kind, packs):
    shape = CONVOLUTIONS[kind][1]
    bits = np.random.default_rng(0).bytes(4 * np.prod(shape))
    result, feed = convolved(kind, [np.frombuffer(bits, "float32").reshape(shape)])
    static.Executor("cpu").run(feed=feed, fetch_list=[result])
    assert len(packs) == 1 and np.array(tensor("w0")).tobytes() == bits


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize(
    "view",
    [
        lambda w: w.transpose([1, 0, 2]),
        lambda w: w.transpose([2, 0, 1]).reshape([6, 4, 4]).transpose([1, 0, 2]),
        lambda w: w[::-1, :, ::-1].transpose([1, 0, 2]),
        lambda w: w[:, :, :3].transpose([1, 0, 2]),
        lambda w: w[:, ::2].transpose([1, 0, 2]),
    ],
    ids=["permuted", "permuted twice", "reversed", "a part", "every other"],
)
def test_any_view_of_a_weight_is_multiplied_and_the_weight_read_back(view, dtype):
    array = np.arange(96, dtype=dtype).reshape(4, 4, 6)
    expected = view(array).reshape(8, -1)
    x, matrix = np.eye(8, dtype=dtype), view(weight("w", array)).reshape([8, -1])
    # The second result reads the reordered copy that the first one packs.
    results = [static.data("x", [None, 8], dtype) @ matrix, (matrix * 2)[:1] + static.data("y", [1], dtype)]
    for count in (1, 2):
        found = static.Executor("cpu").run(feed={"x": x, "y": np.zeros(1, dtype)}, fetch_list=results[:count])
        for each, wanted in zip(found, (expected, expected[:1] * 2), strict=False):
            np.testing.assert_array_equal(each, wanted)
        np.testing.assert_array_equal(np.array(tensor("w")), array, strict=True)


def test_a_shape_or_a_dtype_needs_no_unpacking(multiply, unpacks):
    held = tensor("w")
    assert (held.shape(), held.dtype, repr(held)) == ([37, 53], "float32", "Tensor(float32[37, 53] on cpu)")
    assert not unpacks


@pytest.mark.parametrize(
    "read",
    [
        lambda: copy.copy(tensor("w")),
        lambda: pickle.loads(pickle.dumps(tensor("w"))),
        lambda: np.from_dlpack(tensor("w")),
        lambda: static.default_main_program().state_dict()["w"],
        lambda: static.Executor("cpu").run(fetch_list=["w"])[0],
    ],
    ids=["copy", "pickle", "DLPack", "state_dict", "fetch"],
)
def test_every_way_of_reading(multiply, read):
    np.testing.assert_array_equal(np.array(read()), W)
    np.testing.assert_array_equal(multiply(), X @ W)


def test_another_place_or_mode_takes_turns_with_it(multiply, executor):
    for _ in range(2):
        np.testing.assert_array_equal(executor.run(feed={"x": X}, fetch_list=[multiply.result])[0], X @ W)
        np.testing.assert_array_equal(multiply(), X @ W)


def test_a_new_value_replaces_the_packed_one(multiply):
    tensor("w").set((W + 1).tolist())
    np.testing.assert_array_equal(multiply(), X @ (W + 1))
    np.testing.assert_array_equal(np.array(tensor("w")), W + 1, strict=True)


@writes_through_dlpack
def test_writes_through_dlpack_are_seen(multiply):
    lent = np.from_dlpack(tensor("w"))
    for added in (1, 2):
        lent += 1
        np.testing.assert_array_equal(multiply(), X @ (W + added))


def test_training_takes_turns_with_it_and_unpacks_once(multiply, unpacks):
    oarlock.optimizer.SGD(learning_rate=1.0).minimize(multiply.result.sum())
    executor = static.Executor("cpu")
    executor.run(static.default_startup_program())
    for steps in range(3, 16, 3):
        for _ in range(3):
            executor.run(feed={"x": X})
        np.testing.assert_array_equal(multiply(), X @ (W - steps * X.sum(0)[:, None]))
    assert len(unpacks) == 1


def test_a_tied_embedding_is_packed_once_and_never_unpacked(packs, unpacks):
    table, ids = weight("w", W), static.data("ids", [None], "int64")
    rows = oarlock.nn.functional.embedding(ids, table)
    logits, executor = oarlock.matmul(rows, table, transpose_y=True), static.Executor("cpu")
    for chosen, fetches in [([3, 1, 4], [logits]), ([5], [logits]), ([9, 2], [logits, rows])] * 2:
        result = executor.run(feed={"ids": np.array(chosen)}, fetch_list=fetches)[0]
        np.testing.assert_array_equal(result, W[chosen] @ W.T)
    assert (len(packs), len(unpacks)) == (1, 0)


def test_other_prepacking_reads_a_weight_that_is_packed(multiply):
    w = static.default_main_program().global_block().var("w")
    y = static.data("y", [None, 37])
    results = [y @ each for each in (w * 2, w[:, 3:20])]
    executor = static.Executor("cpu")
    doubled, part = executor.run(feed={"y": X}, fetch_list=results)
    np.testing.assert_array_equal(doubled, X @ W * 2)
    np.testing.assert_array_equal(part, X @ W[:, 3:20])


def test_predictor_clones_share_the_packed_form(multiply, tmp_path, packs, unpacks):
    x = static.default_main_program().global_block().var("x")
    static.save_inference_model(str(tmp_path / "model"), [x], [multiply.result], static.Executor("cpu"))
    unpacks.clear()
    first = inference.create_predictor(inference.Config(str(tmp_path / "model")))
    early = first.clone()
    first.run([X])
    for predictor in (early, first.clone(), first):
        np.testing.assert_array_equal(predictor.run([X])[0].numpy(), X @ W)
    assert (len(packs), len(unpacks)) == (1, 0)


def test_threads_pack_read_and_pin_at_once(multiply):
    held, scope, program = tensor("w"), static.global_scope(), static.default_main_program()
    reference = static.Executor("cpu", mode="reference")
    for added in range(30):
        held.set(W + added)

        def use(number):
            if number == 0:
                return X @ np.array(held)
            if number == 1:
                return reference.run(program, {"x": X}, [multiply.result], scope=scope)[0]
            return multiply()

        for result in together(4, use):
            np.testing.assert_array_equal(result, X @ (W + added))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
@writes_through_dlpack
def test_a_forked_child_has_its_own_copy(multiply):
    def in_the_child():
        before = multiply(), np.array(tensor("w"))
        np.from_dlpack(tensor("w"))[...] = 0
        return *before, multiply()

    for result, expected in zip(in_child(in_the_child), (X @ W, W, 0), strict=True):
        np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(multiply(), X @ W)
    np.testing.assert_array_equal(np.array(tensor("w")), W)


def test_a_failed_packing_loses_no_weight(monkeypatch):
    result = static.data("x", [None, 37]) @ weight("w", W) @ weight("v", W.T)
    executor, pack, calls = static.Executor("cpu"), Packer._pack, []

    def second_fails(*given):
        calls.append(None)
        if len(calls) == 2:
            raise MemoryError
        return pack(*given)

    monkeypatch.setattr(Packer, "_pack", second_fails)
    with pytest.raises(MemoryError, match="out of memory"):
        executor.run(feed={"x": X}, fetch_list=[result])
    np.testing.assert_array_equal(np.array(tensor("w")), W)
    np.testing.assert_array_equal(np.array(tensor("v")), W.T)
    np.testing.assert_array_equal(executor.run(feed={"x": X}, fetch_list=[result])[0], X @ W @ W.T)


def test_both_branches_share_one_packed_form(packs, unpacks):
    x, w, choice = static.data("x", [None, 37]), weight("w", W), static.data("choice", [1], "bool")
    result, executor = static.nn.cond(choice, lambda: x @ w, lambda: -(x @ w)), static.Executor("cpu")
    for sign in (1, -1, 1):
        (found,) = executor.run(feed={"x": X, "choice": np.array([sign > 0])}, fetch_list=[result])
        np.testing.assert_array_equal(found, sign * X @ W)
    assert (len(packs), len(unpacks)) == (1, 0)
    np.testing.assert_array_equal(np.array(tensor("w")), W)
    assert len(unpacks) == 1


@pytest.mark.parametrize("target", [runnable_targets()[0], "baseline", "portable_avx_vnni"])
def test_8_bit_weights_are_held_once_and_their_columns_totalled_once(target, array_bytes, packs, unpacks):
    matrix = np.random.default_rng(0).integers(-128, 128, (1024, 1024)).astype("int8")
    x, zero = static.data("x", [None, 1024], "uint8"), static.data("zero", [], "uint8")
    stored = static.create_global_var(matrix.shape, 0, "int8", persistable=True, name="w")
    result, executor = apply("integer_matmul", x, stored, zero, None), static.Executor("cpu")
    rows = np.full((8, 1024), 200, "uint8")
    expected = [(rows.astype("int32") - each) @ matrix.astype("int32") for each in range(3)]
    before = array_bytes()
    static.global_scope().var("w").get_tensor().set(matrix.copy(), "cpu")
    with using_target(target):
        for each in range(3):
            (found,) = executor.run(feed={"x": rows, "zero": np.array(each, "uint8")}, fetch_list=[result])
            np.testing.assert_array_equal(found, expected[each])
    # A kernel that read the plain weight in every run would keep it beside the packed one.
    assert array_bytes() - before < 1.5 * matrix.nbytes + ARENA_HEADER
    assert (len(packs), len(unpacks)) == (1, 0)
