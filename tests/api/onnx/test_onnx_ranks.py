"""Models whose ranks depend on the sizes or the data of a feed."""

import numpy as np
import onnx
import pytest

import oarlock
from oarlock import static
from oarlock.onnx import specializations
from support.onnx_models import model_of

SQUEEZE_LAST = """
    shape = Shape <start = -1> (x)
    one = Constant <value = int64[1] {1}> ()
    is_one = Equal (shape, one)
    s = If (is_one) <
        then_branch = yes () => (a) { last = Constant <value = int64[1] {-1}> () a = Squeeze (x, last) },
        else_branch = no () => (b) { b = Identity (x) }>
"""


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


@pytest.fixture(params=["compiled", "reference"])
def load(request, tmp_path):
    def load(text, **weights):
        onnx.save(model_of(text, **weights), tmp_path / "model.onnx")
        program, names, fetches = oarlock.onnx.load(tmp_path / "model.onnx")
        executor = static.Executor("cpu", request.param)

        def run(*arrays):
            return executor.run(program, dict(zip(names, arrays, strict=True)), fetches)

        run.program = program
        return run

    return load


def same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def test_squeeze_follows_the_sizes_and_imports_once_for_each_choice(load, monkeypatch):
    run = load("g (float[N, 1, M] x) => (y) { s = Squeeze (x) y = Neg (s) }")
    imports, original = [], specializations.import_model
    monkeypatch.setattr(specializations, "import_model", lambda *given: imports.append(1) or original(*given))
    for shape in [(2, 1, 3), (1, 1, 3), (1, 1, 1), (4, 1, 1), (0, 1, 2), (1, 1, 5), (1, 1, 1), (5, 1, 2)]:
        same(run(ramp(*shape))[0], -ramp(*shape).squeeze())
    assert len(imports) == 3


def test_a_result_that_reads_only_the_rank_is_right(load):
    run = load(f"g (float[N, M] x) => (y) {{ {SQUEEZE_LAST} sizes = Shape (s) y = Shape (sizes) }}")
    assert [run(ramp(2, size))[0].item() for size in (1, 3, 1)] == [1, 2, 1]


def test_specializations_share_their_weights(load):
    run = load(f"g (float[N, M] x) => (y) {{ {SQUEEZE_LAST} y = Mul (s, w) }}", w=ramp(3))
    same(run(ramp(3, 3))[0], ramp(3, 3) * ramp(3))
    run.program.all_parameters()[0].set_value(ramp(3) + 1)
    same(run(ramp(3, 3))[0], ramp(3, 3) * (ramp(3) + 1))
    same(run(ramp(3, 1))[0], ramp(3) * (ramp(3) + 1))


def test_a_guess_that_later_nodes_refuse_is_reversed_at_load(load):
    run = load(f"g (float[N, M] x) => (y) {{ {SQUEEZE_LAST} y = Transpose <perm = [1, 0]> (s) }}")
    same(run(ramp(2, 3))[0], ramp(2, 3).T)
    with pytest.raises(ValueError, match="axis 1 is out of range"):
        run(ramp(2, 1))


def test_a_guess_inside_a_branch(load):
    run = load(f"""g (float[N, M] x, bool c) => (y) {{ y = If (c) <
        then_branch = first () => (t) {{ {SQUEEZE_LAST} t = Transpose <perm = [1, 0]> (s) }},
        else_branch = second () => (n) {{ n = Neg (x) }}> }}""")
    same(run(ramp(2, 1), False)[0], -ramp(2, 1))
    same(run(ramp(2, 3), True)[0], ramp(2, 3).T)
    with pytest.raises(ValueError, match="axis 1 is out of range"):
        run(ramp(2, 1), True)


def test_a_rank_that_depends_on_data(load):
    run = load("g (float[3] x) => (y) { found = NonZero (x) y = Squeeze (found) }")
    for values in ([1, 0, 1], [0, 1, 0], [0, 0, 0], [0, 0, 1]):
        same(run(np.float32(values))[0], np.flatnonzero(values).squeeze())


def test_a_changed_program_refuses_other_ranks(load):
    run = load("g (float[N, 2] x) => (y) { y = Squeeze (x) }")
    with static.program_guard(run.program):
        oarlock.exp(run.program.global_block().var("y"))
    with pytest.raises(ValueError, match="do not hold for this feed; load the model with shapes="):
        run(ramp(1, 2))


def test_resize_by_scales_of_an_open_length(load):
    run = load('g (float[1, N] x, float[K] scales) => (y) { y = Resize (x, "", scales) }')
    same(run(ramp(1, 2), np.float32([1, 3]))[0], ramp(1, 2).repeat(3, 1))
    with pytest.raises(ValueError, match="it needs 2 numbers in scales"):
        run(ramp(1, 2), np.float32([1, 3, 1]))


def test_another_import_takes_large_weights_that_were_set_and_packed(load):
    run = load("g (float[N, 64] x) => (y) { p = MatMul (x, w) y = Squeeze (p) }", w=ramp(64, 128))
    run.program.all_parameters()[0].set_value(weights := ramp(64, 128) % 7)
    for rows in (8, 8, 8, 8, 1, 8):
        same(run(ramp(rows, 64))[0], (ramp(rows, 64) @ weights).squeeze())


def test_another_import_finds_external_data_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("g (float[N, 3] x) => (y) { p = Mul (x, w) y = Squeeze (p) }", w=ramp(3))
    onnx.save(model, "model.onnx", save_as_external_data=True, size_threshold=0)
    program, _, fetches = oarlock.onnx.load("model.onnx")
    monkeypatch.chdir(tmp_path.parent)
    same(static.Executor("cpu", "reference").run(program, {"x": ramp(1, 3)}, fetches)[0], ramp(3) ** 2)
