"""The work that the CPU's attention leaves out: hidden causal blocks, and the unused end of a cache."""

import ctypes
import mmap
import os

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.cpu.codegen import jit
from oarlock.kernels.cpu.library.attention import backward, forward
from oarlock.nn.functional import scaled_dot_product_attention
from support.attention_checks import normal
from support.concurrency import in_child
from support.op_table.attention import attention
from support.small_programs import start, tensor

SIZE = 32


@pytest.fixture
def multiply_adds(monkeypatch, thread_setting):
    """A counter, to which the kernel adds the size of each matmul that it calls on packed operands."""
    counter, multiply = np.zeros(1, np.int64), forward.multiply_row_block

    def count_and_multiply(tiling, left, panels, result, sizes):
        function, (rows, width, length, _) = panels.function, sizes
        address = function.word(counter.ctypes.data)
        function.store(address, function.load(address) + rows * width * length)
        multiply(tiling, left, panels, result, sizes)

    def compile_uncached(key, target, write):
        return jit.Code(jit.MachineCode(jit.object_code(write(), target), target), 0)

    oarlock.set_num_threads(1)
    for kernel in (forward, backward):
        monkeypatch.setattr(kernel, "multiply_row_block", count_and_multiply)
        monkeypatch.setattr(kernel, "compile_once", compile_uncached)
    return counter


@pytest.mark.parametrize("form", ["is_causal", "boolean", "minus infinity", "lowest float"])
def test_causal_attention_does_about_half_the_multiplications(cpu_target, multiply_adds, form):
    tokens = 1536
    (x,), visible = normal((tokens, 1, SIZE)), np.tri(tokens, dtype=bool)
    fill = -np.inf if form == "minus infinity" else np.finfo("float32").min
    mask = visible if form == "boolean" else np.where(visible, 0, fill).astype("float32")
    inputs = [static.data(name, [None, 1, SIZE]) for name in "qkv"]
    given = static.data("mask", [None, None], mask.dtype)

    def counted(**options):
        result = scaled_dot_product_attention(*inputs, scale=0.25, **options)
        multiply_adds[0] = 0
        (mixed,) = static.Executor("cpu").run(
            feed={**dict.fromkeys("qkv", x), "mask": mask}, fetch_list=[result]
        )
        return mixed[:, 0], multiply_adds[0]

    _, unmasked = counted()
    mixed, causal = counted(is_causal=True) if form == "is_causal" else counted(attn_mask=given)
    assert unmasked >= 2 * tokens * tokens * SIZE
    # Blocks on the diagonal are rounded up to whole vectors and panels.
    assert 0.5 < causal / unmasked < 0.6
    head = np.float64(x[:, 0])
    np.testing.assert_allclose(mixed, attention(head, head, head, None, visible, scale=0.25), atol=2e-5)


@pytest.mark.parametrize("form", ["is_causal", "penalty"])
def test_causal_training_does_about_half_the_multiplications(multiply_adds, form):
    """A penalty of -1e4 hides a key too, where the scores are far smaller."""
    tokens = 1536
    x, mask = static.data("x", [tokens, 1, SIZE]), static.data("mask", [tokens, tokens])
    x.stop_gradient = False
    options = {"is_causal": True} if form == "is_causal" else {"attn_mask": mask}
    gradients = static.gradients([scaled_dot_product_attention(x, x, x, **options).square()], [x])
    feed = {"x": normal(x.shape)[0], "mask": (np.tri(tokens, dtype="float32") - 1) * 1e4}
    static.Executor("cpu").run(feed=feed, fetch_list=gradients)
    assert 0.5 < multiply_adds[0] / (7 * tokens * tokens * SIZE) < 0.6


def forbidden_after(values, capacity):
    """A cache that begins with these rows. Touching any later row crashes."""
    memory = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE + capacity * values[0].nbytes), np.uint8)
    cache = np.ndarray((capacity, *values.shape[1:]), values.dtype, memory, -values.nbytes % mmap.PAGESIZE)
    cache[: len(values)] = values
    unused = cache[len(values) :]
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(unused.ctypes.data), ctypes.c_size_t(unused.nbytes), 0)
        == 0
    )
    return cache


@pytest.mark.skipif(not hasattr(os, "fork"), reason="a stray access must crash only a child")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("new_tokens", [1, 30])
def test_a_decoder_step_touches_its_cache_only_up_to_the_fed_length(new_tokens):
    capacity, executor = 2048, static.Executor("cpu")
    first, query = static.data("first", [], "int64"), static.data("query", [None, 4, SIZE])
    end, caches = first + oarlock.shape(query)[0], []
    for name in ("keys", "values"):
        caches.append(static.create_global_var([capacity, 2, SIZE], 0, "float32", True, name=name))
        caches[-1][first:end] = static.data(f"new_{name}", [None, 2, SIZE])
    is_visible = oarlock.arange(end) <= oarlock.arange(first, end)[:, None]
    result = scaled_dot_product_attention(query, *(each[:end] for each in caches), is_visible, scale=0.25)
    start(executor)

    def step(queries, keys, values):
        feed = {"first": len(keys) - new_tokens, "query": queries}
        for name, rows in (("keys", keys), ("values", values)):
            cache = forbidden_after(rows, capacity)
            cache[feed["first"] : len(rows)], feed[f"new_{name}"] = 0, rows[-new_tokens:]
            tensor(name).hold(cache, oarlock.CPUPlace())
        return executor.run(feed=feed, fetch_list=[result])[0]

    shapes = [[(new_tokens, 4, SIZE), *[(length, 2, SIZE)] * 2] for length in (30, 33, 256, 515)]
    cases = [normal(*each) for each in shapes]
    for (queries, *cached), mixed in zip(
        cases, in_child(lambda: [step(*each) for each in cases]), strict=True
    ):
        visible = np.tri(new_tokens, len(cached[0]), len(cached[0]) - new_tokens, bool)
        heads = [
            np.float64(each).swapaxes(0, 1) for each in (queries, *(each.repeat(2, 1) for each in cached))
        ]
        np.testing.assert_allclose(
            mixed.swapaxes(0, 1), attention(*heads, None, visible, scale=0.25), atol=2e-5
        )
