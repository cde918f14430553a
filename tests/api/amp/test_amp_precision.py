"""Which ops compute in 16 bits. The simulated place rounds a matmul's operands on any processor."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import amp, fluid, nn, static
from oarlock.optimizer import SGD

HALVES = ["float16", "bfloat16"]
F = nn.functional
X, W, V, G = np.random.default_rng(0).normal(size=(4, 8, 8)).astype("float32")


def rounded(array, dtype):
    return array.astype(getattr(oarlock, dtype)).astype("float32")


def weight(values, name):
    return static.create_parameter(values.shape, "float32", name, None, False, nn.initializer.Assign(values))


def run(fetches, program=None, place="simulated", mode="compiled", feed=None, **options):
    executor = static.Executor(place, mode, **options)
    executor.run(static.default_startup_program())
    return executor.run(program, feed or {"x": X}, fetches)


def decorated(*arguments, **options):
    return static.amp.decorate(SGD(0.0), *arguments, **{"init_loss_scaling": 4.0, **options})


def marks(op_type, program=None):
    ops = (op for block in (program or static.default_main_program()).blocks for op in block.ops)
    chosen = (op for op in ops if op.type == op_type and op.role == "forward")
    return [op.wanted_precision and op.wanted_precision.dtype.name for op in chosen]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("is_auto_cast", [False, True])
def test_a_matmul_and_its_gradient_round_their_operands_and_sum_in_float32(mode, dtype, is_auto_cast):
    with amp.auto_cast(dtype=dtype) if is_auto_cast else contextlib.nullcontext():
        y = static.data("x", [None, 8]) @ weight(W, "w")
    optimizer = SGD(0.5) if is_auto_cast else static.amp.decorate(SGD(0.5), dtype=dtype, init_loss_scaling=4)
    optimizer.minimize((y * G).sum())
    result, gradient, updated = run([y, "w@GRAD", "w"], mode=mode)
    expected = rounded(X, dtype).T @ rounded(G, dtype)
    assert_allclose(result, rounded(X, dtype) @ rounded(W, dtype), atol=1e-5, strict=True)
    assert_allclose(gradient, expected, atol=1e-5, strict=True)
    assert_allclose(updated, W - expected / 2, atol=1e-5, strict=True)


@pytest.mark.cuda_offline
@pytest.mark.parametrize("dtype", HALVES)
def test_o2_stores_what_the_backward_pass_reads_in_16_bits(executor, dtype):
    y = (static.data("x", [None, 8]) + weight(W, "w")).tanh()
    loss = (y * G).sum()
    decorated(level="O2", dtype=dtype).minimize(loss)
    executor.run(static.default_startup_program())
    value, gradient = executor.run(feed={"x": X}, fetch_list=[loss, "w@GRAD"])
    stored = rounded(np.tanh(X + W), dtype)
    assert_allclose(value, (stored * G).sum(), atol=1e-5)
    assert_allclose(gradient, G * (1 - stored * stored), atol=1e-6)


@pytest.mark.parametrize("largest", [lambda x: x.max(-1), lambda x: F.max_pool2d(x[None, None], (1, 8))])
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_maximum_still_finds_its_element_at_o2(executor, largest, is_computed):
    w = weight(W, "w")
    decorated(level="O2", dtype="bfloat16").minimize(largest(w * 3 if is_computed else w).square().sum())
    executor.run(static.default_startup_program())
    (gradient,) = executor.run(fetch_list=["w@GRAD"])
    assert_array_equal(gradient != 0, W.max(-1, keepdims=True) == W)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["sigmoid", "softmax"])
def test_o2_does_not_round_the_probabilities_of_a_loss(dtype, kind):
    logits = np.float32([[9, -9, 1, -12], [-10, 7.5, 8, 0.5]])
    w, exact = weight(logits, "w"), logits.astype("float64")
    if kind == "sigmoid":
        loss = F.binary_cross_entropy(F.sigmoid(w), oarlock.zeros_like(w), reduction="sum")
        expected = 1 / (1 + np.exp(-exact))
    else:
        loss = -F.softmax(w).log().sum()
        expected = 4 * np.exp(exact) / np.exp(exact).sum(-1, keepdims=True) - 1
    static.data("x", [None, 8])
    _, [(_, gradient)] = decorated(level="O2", dtype=dtype, init_loss_scaling=1).minimize(loss)
    assert_allclose(run([gradient])[0], expected, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_o2_needs_less_memory(target):
    def peak(level):
        with static.program_guard(program := static.Program(), static.Program()):
            y = static.data("x", [4096, 64])
            for _ in range(12):
                y = nn.BatchNorm1D(64)(y).tanh()
            decorated(level=level, dtype="bfloat16", init_loss_scaling=1).minimize(y.mean())
        return static.plan(program, target).peak_bytes

    assert peak("O2") < 0.75 * peak("O0")


def test_the_plan_gives_the_reason_for_each_cast():
    y = (static.data("x", [None, 8]) @ weight(W, "w")).tanh() @ weight(V, "v")
    lists = static.amp.CustomOpLists(custom_black_varnames=["v"])
    decorated(lists, "O2").minimize(y.mean())
    text = str(static.plan(static.default_main_program(), "simulated"))
    assert "for matmul.Y: matmul is on the white list" in text
    assert "for tanh.Out: the backward pass reads it, and the level is O2" in text
    assert "v is a black variable" in text


@pytest.mark.parametrize(
    ("lists", "level", "expected"),
    [
        ({}, "O0", [None, None, None, None]),
        ({}, "O1", ["float16", None, "float32", "float32"]),
        ({}, "o2", ["float16", "float16", "float16", "float16"]),
        ({"custom_black_list": ["matmul_v2"]}, "O1", ["float32", None, "float32", "float32"]),
        ({"custom_black_list": ["matmul_v2"]}, "OD", ["float16", None, "float32", "float32"]),
        (
            {"custom_black_list": {"softmax", "elementwise_add"}},
            "O2",
            ["float16", *["float32"] * 2, "float16"],
        ),
        ({"custom_white_list": ["add", "reduce_mean"]}, "O1", ["float16", "float16", "float32", "float16"]),
        ({"custom_black_varnames": ["w"]}, "O1", ["float32", None, "float32", "float32"]),
    ],
)
def test_the_lists_and_the_level_decide(lists, level, expected):
    loss = F.softmax(static.data("x", [None, 8]) @ weight(W, "w") + 1).mean()
    decorated(static.amp.AutoMixedPrecisionLists(**lists), level).minimize(loss)
    assert [marks(each)[0] for each in ("matmul", "add", "softmax", "mean")] == expected


def test_a_list_can_be_edited_and_warns_of_an_unknown_name():
    with pytest.warns(UserWarning, match="no op named 'sofmax'.*softmax"):
        lists = static.amp.CustomOpLists(["sofmax"])
    optimizer = decorated(lists)
    lists.black_list.add("mul")
    optimizer.minimize((static.data("x", [None, 8]) @ weight(W, "w")).sum())
    assert marks("matmul") == ["float32"]


@pytest.mark.parametrize(
    ("wrap", "guard", "expected"),
    [
        (lambda each: static.amp.decorate(each, use_pure_fp16=True), "fp16", ["float32", "float16"]),
        (lambda each: static.amp.decorate(each, level="O2"), "fp16", ["float16"] * 2),
        (
            lambda each: static.amp.decorate(each, None, "O2", use_amp_guard=True),
            "fp16",
            ["float32", "float16"],
        ),
        (lambda each: static.amp.decorate(each, use_fp16_guard=True), "fp16", ["float16"] * 2),
        (lambda each: fluid.contrib.mixed_precision.decorate(each), "fp16", ["float16"] * 2),
        (lambda each: static.amp.bf16.decorate_bf16(each), "bf16", ["bfloat16"] * 2),
        (lambda each: static.amp.bf16.decorate_bf16(each, None, True), "bf16", ["float32", "bfloat16"]),
    ],
)
def test_guards_count_only_at_o2(wrap, guard, expected):
    y = static.data("x", [None, 8]) @ weight(W, "w")
    with static.amp.fp16_guard() if guard == "fp16" else static.amp.bf16.bf16_guard():
        y = nn.Linear(8, 8)(y)
    wrap(SGD()).minimize(y.sum())
    assert marks("matmul") == expected


def test_auto_cast_nests_and_outranks_the_decorator_and_the_executor():
    x, w = static.data("x", [None, 8]), weight(W, "w")
    with amp.auto_cast(dtype="bfloat16"):
        assert (amp.is_autocast_enabled(), amp.get_autocast_dtype()) == (True, "bfloat16")
        outer = x @ w
        with amp.auto_cast(enable=False):
            assert not amp.is_autocast_enabled()
            inner = x @ w
    plain = x @ w
    found = run([outer, inner, plain], precision="float16")
    for result, dtype in zip(found, ["bfloat16", "float32", "float16"], strict=True):
        assert_allclose(result, rounded(X, dtype) @ rounded(W, dtype), atol=1e-5)
    decorated().minimize((outer + inner + plain).sum())
    assert marks("matmul") == ["bfloat16", "float32", "float16"]


def test_auto_cast_leaves_initializers_updates_and_earlier_ops_alone():
    earlier = static.data("x", [None, 8]) @ weight(W, "w")
    with amp.auto_cast(level="O2"):
        oarlock.optimizer.Adam().minimize((earlier + static.create_parameter([8], "float32")).sum())
    ops = (*static.default_startup_program().block(0).ops, *static.default_main_program().block(0).ops)
    assert not any(op.wanted_precision for op in ops if op.type in ("matmul", "uniform", "adam"))


@pytest.mark.parametrize("dtype", HALVES)
def test_matmuls_that_leave_a_loop_keep_their_precision(dtype):
    x = static.data("x", [2, 4, 8])
    oarlock.seed(0)
    optimizer = decorated(dtype=dtype)
    _, pairs = optimizer.minimize(nn.SimpleRNN(8, 8)(x)[0].square().sum())
    plan = static.plan(static.default_main_program(), "simulated")
    assert "matmul over all iterations" in str(plan)
    matmuls = [node for node in plan.flow.nodes if node.type == "matmul"]
    assert {node.precision.name for node in matmuls} == {dtype}
    feed, gradients = {"x": X.reshape(2, 4, 8)}, [each for _, each in pairs]
    compiled = run(gradients, feed=feed)
    reference = static.Executor("simulated", "reference").run(feed=feed, fetch_list=gradients)
    for ours, expected in zip(compiled, reference, strict=True):
        assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("black", [[], ["v"]])
def test_fused_attention_takes_the_precision_of_its_matmuls(black):
    x, w, v = static.data("x", [1, 8, 8]), weight(W[None], "w"), weight(V[None], "v")
    y = F.softmax(x @ w) @ v
    program = static.default_main_program()
    static.amp.cast_model_to_fp16(program, static.amp.CustomOpLists([], [], black), False, level="O1")
    nodes = static.plan(program, "simulated", [y]).flow.nodes
    found = [(node.type, str(node.precision)) for node in nodes if node.type in ("matmul", "attention")]
    assert found == ([("matmul", "float16"), ("matmul", "None")] if black else [("attention", "float16")])


@pytest.mark.parametrize(
    ("level", "asks", "dtype"), [("O1", False, "float32"), ("O1", True, "float16"), ("O2", False, "float16")]
)
def test_clones_for_testing(level, asks, dtype):
    y = static.data("x", [None, 8]) @ weight(W, "w")
    loss, before = y.sum(), static.default_main_program().clone(for_test=True)
    (optimizer := decorated(level=level)).minimize(loss)
    after = static.default_main_program().clone(for_test=True)
    run([y], before)
    optimizer.amp_init(oarlock.CPUPlace(), test_program=before, use_fp16_test=asks)
    assert [op.type for op in after.block(0).ops] == [op.type for op in before.block(0).ops]
    assert_allclose(run([y], before)[0], rounded(X, dtype) @ rounded(W, dtype), atol=1e-5)
    assert_allclose(run([y], after)[0], rounded(X, "float16") @ rounded(W, "float16"), atol=1e-5)


def test_a_saved_model_keeps_its_precision_and_an_exported_one_is_float32(tmp_path):
    x = static.data("x", [None, 8])
    y = x @ weight(W, "w")
    decorated(dtype="bfloat16").minimize(y.sum())
    (expected,) = run([y])
    executor = static.Executor("simulated")
    static.save_inference_model(str(tmp_path / "model"), [x], [y], executor)
    oarlock.onnx.export(tmp_path / "exported.onnx", [x], [y])
    for name, result in [("model", expected), ("exported.onnx", X @ W)]:
        with static.scope_guard(static.Scope()):
            program, feeds, fetches = static.load_inference_model(str(tmp_path / name), executor)
            assert_allclose(executor.run(program, {feeds[0]: X}, fetches)[0], result, atol=1e-5)
    assert np.abs(expected - X @ W).max() > 1e-3


def test_the_support_of_a_place_is_what_its_plans_do():
    with amp.auto_cast(dtype="bfloat16"):
        y = static.data("x", [64, 8]) @ weight(W, "w")
    nodes = static.plan(static.default_main_program(), "cpu", [y]).flow.nodes
    assert amp.is_bfloat16_supported("cpu") == any(node.precision for node in nodes)
    assert amp.is_bfloat16_supported("simulated") and amp.is_float16_supported("gpu")


def test_decorating_models_keeps_their_weights_in_float32():
    model, optimizer = nn.Linear(2, 2), SGD()
    assert amp.decorate(model, optimizer, "O2") == (model, optimizer)
    assert amp.decorate([model], level="O2", dtype="bfloat16") == [model]
    assert model.weight.dtype == "float32"


def test_bits_of_bfloat16():
    assert static.amp.bf16.convert_float_to_uint16([[1.0, -2.015]]).tolist() == [[0x3F80, 0xC000]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: decorated(level="O3"), ValueError, "level must be"),
        (lambda: decorated(dtype="float32"), ValueError, "dtype must be 'float16' or 'bfloat16'"),
        (lambda: decorated(["matmul"]), TypeError, "amp_lists must be"),
        (lambda: decorated(init_loss_scaling=0), ValueError, "init_loss_scaling must be above 0"),
        (lambda: decorated(incr_ratio=1), ValueError, "incr_ratio must be above 1"),
        (lambda: decorated(decr_ratio=1), ValueError, "decr_ratio must be above 0 and below 1"),
        (lambda: decorated(incr_every_n_steps=0), ValueError, "incr_every_n_steps must be at least 1"),
        (lambda: static.amp.decorate(SGD), TypeError, "optimizer must be"),
        (lambda: static.amp.decorate(decorated()), ValueError, "decorate it once"),
        (lambda: decorated().get_loss_scaling(), RuntimeError, "call minimize first"),
        (lambda: decorated().amp_init("cpu"), RuntimeError, "call minimize first"),
        (lambda: static.amp.CustomOpLists(["exp"], ["exp"]), ValueError, "'exp' is on the white list and"),
        (lambda: amp.auto_cast(custom_white_list=[1]), TypeError, "must hold names"),
        (lambda: amp.decorate(SGD()), TypeError, "models must be"),
        (lambda: amp.decorate(nn.ReLU(), save_dtype="float16"), NotImplementedError, "save_dtype"),
        (lambda: amp.GradScaler().step(SGD()), NotImplementedError, "dynamic-graph"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
