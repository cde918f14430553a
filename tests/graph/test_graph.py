"""Building programs, and the tensor functions that are more than one op."""

import subprocess
import sys

import numpy as np
import pytest

import oarlock
from oarlock import static

BLOCK = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7.5
ROWS = np.array([1, 0, 1])


def test_importing_loads_no_compiler():
    script = "import sys, oarlock; print([name for name in ('llvmlite', 'cupy') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_opening_lines_of_a_script():
    oarlock.enable_static()
    assert not oarlock.in_dynamic_mode()
    assert oarlock.set_device("cpu") == oarlock.CPUPlace()
    assert oarlock.get_device() == "cpu"
    assert static.cpu_places(2) == [oarlock.CPUPlace()] * 2
    assert bool(static.cuda_places()) == oarlock.is_compiled_with_cuda()
    with pytest.raises(ValueError, match="no device gpu:99"):
        oarlock.set_device("gpu:99")
    with pytest.raises(NotImplementedError, match="is for dynamic-graph mode"):
        oarlock.disable_static()


def test_default_dtype():
    oarlock.set_default_dtype("float64")
    try:
        made = [
            static.data("x", [1]),
            oarlock.ones([1]),
            oarlock.to_tensor(1.0),
            oarlock.nn.Linear(1, 1).bias,
        ]
    finally:
        oarlock.set_default_dtype(oarlock.float32)
    assert {each.dtype for each in made} == {oarlock.float64}


def test_shapes_are_inferred_with_unknown_sizes():
    x = static.data("x", [None, np.int64(3), 4])
    assert (x @ oarlock.ones([4, 5])).shape == [-1, 3, 5]
    assert x.reshape([0, -1]).shape == [-1, 12]
    assert x.sum(0).shape == [3, 4]
    assert oarlock.zeros([oarlock.shape(x)[1], 2]).shape == [3, 2]
    known, unknown = static.data("known", [10, 10, 20]), static.data("unknown", [10, 10, -1])
    assert oarlock.concat([unknown, known], -1).shape == [10, 10, -1]


def test_a_mistake_names_the_op_the_inputs_and_the_line():
    x, y = static.data("x", [None, 3]), static.data("y", [4, 5])
    with pytest.raises(ValueError, match=r"(?s)matmul.*3 columns.*4 rows.*X = x.*test_graph.py.*x @ y"):
        x @ y
    assert static.default_main_program().global_block().ops == []


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: static.data("x", [1]), ValueError, "already has a variable"),
        (lambda x: static.data("y", [-2]), ValueError, "None or -1"),
        (lambda x: static.data("y", [1.5]), TypeError, "integer"),
        (lambda x: static.data("y", [1], "complex64"), TypeError, "not supported"),
        (lambda x: static.data("y", [1], lod_level=-1), ValueError, "lod_level"),
        (lambda x: x.reshape(-1, 4), TypeError, "one list"),
        (lambda x: x.reshape([5, 5]), ValueError, "do not fit"),
        (lambda x: x.sum(3), ValueError, "out of range"),
        (lambda x: x.sum([0, -3]), ValueError, "only once"),
        (lambda x: x[:0].max(), ValueError, "no max of nothing"),
        (lambda x: x.flatten(2, 1), ValueError, "start_axis <= stop_axis"),
        (lambda x: x.clip(2, 1), ValueError, "min <= max"),
        (lambda x: x.t(), ValueError, "use transpose"),
        (lambda x: x.slice([0, 1], [0], [1]), ValueError, "for each axis"),
        (lambda x: x.reshap([24]), AttributeError, "did you mean 'reshape'"),
        (lambda x: bool(x > 0), TypeError, "no value"),
        (lambda x: oarlock.sum([1, 2]), TypeError, "to_tensor"),
        (lambda x: oarlock.add_n([x, x[0]]), ValueError, "same shape"),
        (lambda x: oarlock.full([1], 300, "uint8"), ValueError, "does not fit"),
        (lambda x: oarlock.assign(x[0], x), ValueError, "shapes differ"),
        (lambda x: static.nn.cond(x.sum() > 0, lambda: x, lambda: [x]), ValueError, "same arrangement"),
    ],
)
def test_bad_arguments(build, error, message):
    x = static.data("x", [2, 3, 4])
    with pytest.raises(error, match=message):
        build(x)


def test_a_variable_of_another_program_is_refused():
    x = static.data("x", [2])
    with static.program_guard(static.Program()), pytest.raises(ValueError, match="another program"):
        x + 1


def test_a_program_prints_its_variables_and_ops():
    oarlock.optimizer.SGD().minimize(static.nn.fc(static.data("x", [None, 3]), 2).mean())
    text = str(static.default_main_program())
    for part in ("data x: float32", "parameter fc_0.w_0: float32[3, 2]", "matmul(x, fc_0.w_0", "# optimize"):
        assert part in text


def test_a_clone_is_independent_and_takes_the_original_variables(executor):
    x = static.data("x", [2])
    doubled = x * 2
    clone = static.default_main_program().clone()
    with static.program_guard(clone):
        shifted = doubled + 1
    assert not static.default_main_program().global_block().has_var(shifted.name)
    results = executor.run(static.CompiledProgram(clone), {"x": np.float32([1, 2])}, [doubled, shifted.name])
    np.testing.assert_array_equal(results, [[2, 4], [3, 5]])


FUNCTIONS = {
    "index": (lambda x: x[1, ::-1, None, 1:], BLOCK[1, ::-1, None, 1:]),
    "index array": (lambda x: x[0, :, [3, 1]], BLOCK[0, :, [3, 1]]),
    "flatten": (lambda x: x.flatten(0, 1), BLOCK.reshape(6, 4)),
    "squeeze": (lambda x: x[:, :1].unsqueeze([0, -1]).squeeze([2, 3]), BLOCK[None, :, 0, :, None]),
    "squeeze all": (lambda x: x[:, :1, :1].squeeze(), BLOCK[:, 0, 0]),
    "t": (lambda x: x[0].t(), BLOCK[0].T),
    "slice": (lambda x: oarlock.slice(x, [1, 2], [1, -3], [99, oarlock.shape(x)[1]]), BLOCK[:, 1:, -3:3]),
    "slice by tensor": (lambda x: x.slice([0, 2], oarlock.to_tensor([1, 2]), [2, 3]), BLOCK[1:, :, 2:3]),
    "expand_as": (lambda x: x[0, 0].expand_as(x), np.broadcast_to(BLOCK[0, 0], BLOCK.shape)),
    "reshape by tensor": (lambda x: x.reshape([oarlock.shape(x)[0] * 3, np.int32(4)]), BLOCK.reshape(6, 4)),
    "gather": (lambda x: x.gather(ROWS[:, None], 1), BLOCK[:, ROWS]),
    "index_add": (
        lambda x: x.index_add(np.array([0, 0]), 0, x, 2),
        np.stack([BLOCK[0] + 2 * BLOCK.sum(0), BLOCK[1]]),
    ),
    "stack": (lambda x: oarlock.stack([x, -x], -2), np.stack([BLOCK, -BLOCK], -2)),
    "bmm": (lambda x: x.bmm(x.transpose([0, 2, 1])), BLOCK @ BLOCK.transpose(0, 2, 1)),
    "numel": (lambda x: x.numel(), np.int64(24)),
    "sum": (lambda x: x.sum(np.array([-1, 0]), keepdim=True), BLOCK.sum((0, 2), keepdims=True)),
    "sum as": (lambda x: x.sum(dtype="int32"), BLOCK.astype(np.int32).sum(dtype=np.int32)),
    "argmax": (lambda x: x.argmax(keepdim=True), BLOCK.argmax(keepdims=True)),
    "argmin": (lambda x: x.abs().argmin(-1, dtype="int32"), np.abs(BLOCK).argmin(-1).astype(np.int32)),
    "clip": (lambda x: x.clip(-1, x.mean()), BLOCK.clip(-1, BLOCK.mean())),
    "round": (lambda x: (x / 7).round(1), (BLOCK / 7).round(1)),
    "round tens": (lambda x: x.round(-1), BLOCK.round(-1)),
    "scale": (lambda x: x.scale(x.max(), 1, False, "relu"), np.maximum((BLOCK + 1) * BLOCK.max(), 0)),
    "add_n": (lambda x: oarlock.add_n([x, x, x]), BLOCK * 3),
    "full_like": (lambda x: x.full_like(2**53 + 1, "int64"), np.full(BLOCK.shape, 2**53 + 1)),
    "to_tensor": (lambda x: oarlock.to_tensor([x.min(), 2.0]), np.float32([BLOCK.min(), 2])),
    "0-d does not widen": (lambda x: x * oarlock.to_tensor(2.0, "float64"), BLOCK * 2),
    "integer root": (lambda x: oarlock.to_tensor([4, 9]) ** 0.5, np.float32([2, 3])),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(executor, name):
    build, expected = FUNCTIONS[name]
    (result,) = executor.run(feed={"x": BLOCK}, fetch_list=[build(static.data("x", [None, 3, 4]))])
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, rtol=1e-6, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


def test_only_a_persistable_global_variable_outlives_a_run(executor):
    counters = [static.create_global_var([1], 10, "int64", persistable) for persistable in (True, False)]
    for counter in counters:
        oarlock.assign(counter + 1, counter)
    executor.run(static.default_startup_program())
    executor.run(fetch_list=counters)
    np.testing.assert_array_equal(executor.run(fetch_list=counters), [[12], [11]])


@pytest.mark.parametrize(("value", "scaled", "sign"), [(3.0, 6.0, 1), (-3.0, -9.0, -1)])
def test_cond_returns_its_branches_arrangement(executor, value, scaled, sign):
    x = static.data("x", [])
    result = static.nn.cond(
        x > 0, lambda: {"scaled": x * 2, "rest": (1, None)}, lambda: {"rest": (-1, None), "scaled": x * 3}
    )
    assert result["rest"][1] is None
    fetched = executor.run(
        feed={"x": np.array(value, np.float32)}, fetch_list=[result["scaled"], result["rest"][0]]
    )
    assert fetched == [scaled, sign]


def test_random_tensors_advance_and_repeat_with_the_seed(executor):
    draws = [oarlock.uniform([4000], min=2, max=4), oarlock.normal(oarlock.full([4000], 5), 0.5)]
    oarlock.seed(7)
    first, second = executor.run(fetch_list=draws), executor.run(fetch_list=draws)
    oarlock.seed(7)
    np.testing.assert_array_equal(executor.run(fetch_list=draws), first)
    assert not np.array_equal(first, second)
    np.testing.assert_allclose(np.mean(first, 1), [3, 5], atol=0.05)
    np.testing.assert_allclose(np.std(first, 1), [3**-0.5, 0.5], atol=0.05)
