"""Plans and imported models come back from the disk as they went, and only for the very same request."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import oarlock
from oarlock import ops, static
from oarlock.executor.planner import cache as plan_cache
from oarlock.graph.builder import apply
from oarlock.graph.files import pickling
from oarlock.graph.sizes import unknown_size
from oarlock.kernels import disk_cache, registry
from oarlock.kernels.cpu.codegen.target import using_target
from oarlock.onnx import specializations
from support.onnx_models import FUNCTIONS, NESTED, SIZES, model_of
from support.random_graph_checks import check_graph
from support.random_graphs import random_graph

X = np.float32([[1, -2, 3], [0, 1, 0.5]])


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(disk_cache, "FEWEST_OPS", 1)
    monkeypatch.setattr(plan_cache, "EXTENDED", extended := set())
    monkeypatch.setattr(registry, "EXTENDED", extended)
    return tmp_path / "cache"


def calls_of(monkeypatch, module, name):
    real, calls = getattr(module, name), []
    monkeypatch.setattr(module, name, lambda *given, **named: calls.append(given) or real(*given, **named))
    return calls


@pytest.fixture
def planned(monkeypatch):
    return calls_of(monkeypatch, plan_cache, "plan_block")


def run_anew(build, feed=X, shape=(None, 3), place="cpu", **options):
    with static.program_guard(program := static.Program()), oarlock.utils.unique_name.guard():
        result = build(static.data("x", shape, feed.dtype))
    return static.Executor(place).run(program, {"x": feed}, [result], **options)[0]


@pytest.mark.rotated
@pytest.mark.parametrize("seed", range(40))
def test_a_stored_plan_agrees_with_reference_mode_on_all_sizes(place, planned, seed):
    for reverse in (False, True):
        planned.clear()
        graph = random_graph(seed)
        graph.feeds = graph.feeds[::-1] if reverse else graph.feeds
        check_graph(graph, static.Executor(place))
    assert not [block for block, *_, compiled in planned if compiled and block.program is graph.program]


def test_a_stored_plan_names_the_layers_of_its_own_program(planned):
    class Lookup(oarlock.nn.Layer):
        def forward(self, x):
            return oarlock.gather(x, x.astype("int64")[0])

    for name in ("first", "second", "first"):
        with pytest.raises(IndexError, match=f"in layer {name}\n"):
            run_anew(oarlock.nn.Sequential((name, Lookup())))
    assert len(planned) == 2


def test_an_ops_precision_is_a_part_of_the_key(planned):
    for dtype in ("float16", "bfloat16", "float16"):
        with oarlock.amp.auto_cast(dtype=dtype):
            result = run_anew(lambda x: x @ np.eye(3, dtype="float32"), X / 3, place="simulated")
        np.testing.assert_array_equal(result, (X / 3).astype(getattr(oarlock, dtype)).astype("float32"))
    assert len(planned) == 2


def test_each_difference_has_a_plan_of_its_own(planned):
    def run(op="add", factor=2.0, last=3.0, axis=0, swap=False, device=None, scope="a", fetch=0, **options):
        def build(x):
            with static.name_scope(scope), static.device_guard(device):
                operands = [x * factor, oarlock.assign(np.float32([*[1] * 4000, 2, last]))[-3:]]
                y = getattr(oarlock, op)(*(operands[::-1] if swap else operands))
                return [oarlock.cumsum(y, axis), y][fetch]

        feed = options.get("feed", X)
        operands = [feed * factor, np.float32([1, 2, last])]
        y = getattr(np, op)(*(operands[::-1] if swap else operands))
        np.testing.assert_allclose(np.array(run_anew(build, **options)), [y.cumsum(axis), y][fetch], 1e-6)

    changes = [
        {},
        {"op": "subtract"},
        {"op": "subtract", "swap": True},
        {"factor": 2.5},
        {"factor": 0.0},
        {"factor": -0.0},
        {"last": 4.0},
        {"axis": 1},
        {"device": "cpu"},
        {"scope": "b"},
        {"fetch": 1},
        {"feed": X.astype("float64")},
        {"shape": (2, 3)},
        {"place": "simulated"},
        {"return_numpy": False},
    ]
    for change in changes * 2:
        run(**change)
    assert len(planned) == len(changes)


def test_each_precision_has_a_plan_of_its_own(planned):
    for precision, expected in [("float32", 2**-9 + 2**-12), ("bfloat16", 0), ("float16", 2**-9)] * 2:
        with static.program_guard(program := static.Program()), oarlock.utils.unique_name.guard():
            y = static.data("x", [1, 1]) @ oarlock.ones([1, 1])
        executor = static.Executor("simulated", precision=precision)
        assert executor.run(program, {"x": np.float32([[1 + 2**-9 + 2**-12]])}, [y])[0] == 1 + expected
    assert len(planned) == 3


def test_two_unknown_sizes_are_not_taken_for_one():
    first, second = unknown_size("n"), unknown_size("n")
    assert pickling.fingerprint((first, first)) == pickling.fingerprint((second, second))
    assert pickling.fingerprint((first, first)) != pickling.fingerprint((first, second))


def test_a_changed_program_is_planned_again(planned):
    y = oarlock.scale(static.data("x", [None, 3]), 2.0)
    for factor in (2.0, 3.0, 2.0):
        y.op._set_attr("scale", factor)
        np.testing.assert_array_equal(static.Executor("cpu").run(None, {"x": X}, [y])[0], X * factor)
    assert len(planned) == 2


def test_an_error_from_a_stored_plan_names_the_op_and_the_line(planned):
    def build(ids):
        return oarlock.gather(oarlock.assign(X), ids)

    messages = []
    for _ in range(2):
        with pytest.raises(IndexError, match=r"(?s)gather.*7.*return oarlock.gather") as caught:
            run_anew(build, np.int64([7]), [None])
        messages.append(str(caught.value))
    assert len(planned) == 1 and messages[0] == messages[1]


def test_a_stored_plan_trains_and_is_profiled_alike(planned):
    losses = []
    for _ in range(2):
        main, startup, scope = static.Program(), static.Program(), static.Scope()
        with static.program_guard(main, startup), oarlock.utils.unique_name.guard():
            loss = static.nn.fc(static.data("x", [None, 3]), 4).square().mean()
            oarlock.optimizer.Adam(0.1).minimize(loss)
        oarlock.seed(1)
        (executor := static.Executor("cpu")).run(startup, scope=scope)
        with oarlock.profiler.Profiler():
            losses.append([executor.run(main, {"x": X}, [loss], scope=scope)[0]])
        losses[-1] += [executor.run(main, {"x": X[:rows]}, [loss], scope=scope)[0] for rows in (2, 2, 1, 2)]
    assert len(planned) == 2 and losses[0] == losses[1] and losses[0][-1] < losses[0][0]


def test_a_users_code_is_never_stored(cache, monkeypatch):
    members = {"name": "stored_never", "__module__": "builtins", "formula": lambda self, x: x * 2}
    monkeypatch.setitem(registry._kernels, "neg", dict(registry.kernels_of("neg")))
    ops.define_op(type("Twice", (ops.ElementwiseOp,), members))
    ops.register_kernel("stored_never")(lambda context, out, x: x * 2)
    np.testing.assert_array_equal(run_anew(lambda x: ops.apply("stored_never", x)), X * 2)
    run_anew(lambda x: static.Print(x) + 1)
    run_anew(lambda x: static.nn.cond(x.sum() > 0, lambda: static.Print(x), lambda: x))
    ops.register_kernel("neg", "cpu", ["float16"])(lambda context, out, x: -x)
    run_anew(lambda x: x + 1)
    assert not list(cache.glob("*.plan"))


@pytest.mark.parametrize("grows", [False, True], ids=["native", "driven by the host"])
def test_a_plan_with_blocks_is_stored_and_found_by_what_is_inside_them(planned, grows):
    def build(x, factor):
        x.stop_gradient = False

        def body(i, y):
            y = static.nn.cond(
                i > 0, lambda: y @ oarlock.assign(np.eye(3, dtype="float32") * factor), lambda: y
            )
            return i + 1, oarlock.concat([y, y]) if grows else y + y

        total = static.nn.while_loop(lambda i, _: i < 3, body, [0, x])[1].sum()
        return static.gradients(total, x)[0] * x

    for factor in (2, 2, 3, 2):
        np.testing.assert_array_equal(run_anew(lambda x, factor=factor: build(x, factor)), X * 8 * factor**2)
    assert len(planned) == 2


def test_a_stored_plan_that_assumes_whole_windows_can_still_cut_one_short(planned):
    def build(x):
        first = [0, oarlock.zeros([])]
        return static.nn.while_loop(lambda i, _: i < 8, lambda i, y: (i + 4, y + x[i : i + 4].sum()), first)[
            1
        ]

    for length in (8, 6, 8):
        assert run_anew(build, np.ones((length, 3), "float32")) == 3 * length
    assert len(planned) == 1


def test_literals_stay_out_of_the_entry_and_others_cannot_read_it(cache):
    literal = np.random.default_rng(0).random((3, 20_000), "float32")
    for _ in range(2):
        np.testing.assert_allclose(run_anew(lambda x: x @ oarlock.assign(literal)), X @ literal, atol=1e-5)
    (entry,) = cache.glob("*.plan")
    assert entry.stat().st_size < 20_000
    assert os.name != "posix" or entry.stat().st_mode & 0o077 == 0


def test_a_damaged_plan_is_made_again(cache, planned):
    for _ in range(3):
        np.testing.assert_array_equal(run_anew(lambda x: x + 1), X + 1)
        (entry,) = cache.glob("*.plan")
        if len(planned) == 1:
            entry.write_bytes(entry.read_bytes()[:-9])
    assert len(planned) == 2


def wide(seed):
    """With its weights in another order than their use, two of which start alike."""
    first, second, third = np.random.default_rng(seed).normal(size=(3, 30, 30)).astype("float32")
    third[:10] = second[:10]
    text = """g (float[N, 30] x) => (float[N, 30] y) {
        p = MatMul (x, c)  q = MatMul (p, b)  r = MatMul (q, a)  y = Add (r, small) }"""
    model = model_of(text, a=first, unused=second * 1, c=third, b=second, small=first[0])
    return model, lambda x: x.astype("float64") @ third @ second @ first + first[0]


@pytest.fixture
def imported(monkeypatch):
    return calls_of(monkeypatch, specializations, "import_model")


def load_and_run(path, *feeds, scope=None, **options):
    with static.scope_guard(scope or static.Scope()):
        program, names, fetches = oarlock.onnx.load(path, **options)
        return program, static.Executor("cpu").run(program, dict(zip(names, feeds, strict=True)), fetches)


@pytest.mark.parametrize(
    ("text", "feeds"),
    [(NESTED, [X, np.array(2)]), (FUNCTIONS, [X]), (SIZES, [np.ones((2, 5, 8), "float32")])],
    ids=["nested", "functions", "sizes"],
)
def test_a_stored_model_is_the_same_program(tmp_path, imported, text, feeds):
    onnx.save(model_of(text), path := tmp_path / "model.onnx")
    (first, expected), (second, results) = (load_and_run(path, *feeds) for _ in range(2))
    assert len(imported) == 1 and first is not second and str(first) == str(second)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_the_ops_in_blocks_count_towards_storing_a_model(tmp_path, imported, monkeypatch):
    onnx.save(model_of(NESTED), path := tmp_path / "model.onnx")
    monkeypatch.setattr(disk_cache, "FEWEST_OPS", 10**6)
    monkeypatch.setattr(disk_cache, "FEWEST_OPS", len(oarlock.onnx.load(path)[0].global_block().ops) + 1)
    for _ in range(2):
        oarlock.onnx.load(path)
    assert len(imported) == 2


@pytest.mark.parametrize("external", [False, True])
def test_weights_come_from_the_file_as_it_is_now(tmp_path, cache, imported, external):
    x, path = np.ones((2, 30), "float32"), tmp_path / "model.onnx"
    for seed in (0, 0, 1, 1, 0):
        model, expected = wide(seed)
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=external, location="data", size_threshold=0)
        np.testing.assert_allclose(load_and_run(path, x)[1][0], expected(x), atol=1e-2)
    assert len(imported) == (5 if external else 2)
    assert all(entry.stat().st_size < 3 * 3600 for entry in cache.glob("*.model"))


def test_other_large_weights_share_an_entry_and_are_read_from_the_file(tmp_path, imported):
    x, path = np.ones((2, 70), "float32"), tmp_path / "model.onnx"
    text = "g (float[N, 70] x) => (float[N, 70] y) { p = MatMul (x, b)  y = MatMul (p, a) }"
    for seed in range(3):
        a, b = np.random.default_rng(seed).normal(size=(2, 70, 70)).astype("float32") * [[[seed]], [[1]]]
        onnx.save(model_of(text, a=np.float32(a), b=np.float32(b)), path)
        np.testing.assert_allclose(load_and_run(path, x)[1][0], x @ b @ a, atol=1e-3)
    assert len(imported) == 1


def test_a_program_that_depends_on_a_large_weight_is_not_stored(tmp_path, cache):
    text = """g (float[1, 1, 2, 2] x) => (float[] y) {
        scales = Slice (table, start, end)  y = Resize (x, , scales) }"""
    for scale in (2, 3):
        table = np.float32([1, 1, *[scale] * 5000])
        model = model_of(text, table=table, start=np.int64([0]), end=np.int64([4]))
        onnx.save(model, path := tmp_path / "model.onnx")
        assert load_and_run(path, np.ones((1, 1, 2, 2), "f"))[1][0].shape == (1, 1, 2 * scale, 2 * scale)
    assert not list(cache.glob("*.model"))


def test_a_stored_model_keeps_clear_of_the_scopes_names_and_follows_its_options(tmp_path, imported):
    (model, expected), x = wide(0), np.ones((2, 30), "float32")
    onnx.save(model, path := tmp_path / "model.onnx")
    for _ in range(2):
        (scope := static.Scope()).var("a").get_tensor().set(X, "cpu")
        for options in ({}, {"scope": scope.new_scope()}, {"shapes": {"x": [2, 30]}}):
            program, (y,) = load_and_run(path, x, **options)
            np.testing.assert_allclose(y, expected(x), atol=1e-2)
            assert program.global_block().var("x").shape[0] == (2 if "shapes" in options else -1)
        np.testing.assert_array_equal(np.array(scope.find_var("a").get_tensor()), X)
    assert len(imported) == 2


def test_integer_weights_stay_in_the_file_too(tmp_path, cache, imported):
    table = np.random.default_rng(0).integers(-99, 99, (500, 100), "int8")
    model = model_of("g (int64[N] ids) => (int8[N, 100] y) { y = Gather (table, ids) }", table=table)
    onnx.save(model, path := tmp_path / "model.onnx")
    for _ in range(2):
        np.testing.assert_array_equal(load_and_run(path, np.int64([499, 3]))[1][0], table[[499, 3]])
    assert len(imported) == 1 and sum(entry.stat().st_size for entry in cache.glob("*.model")) < 10_000


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("where", ["graph", "branch", "function"])
def test_the_tensors_of_nodes_come_from_the_file_as_it_is_now(tmp_path, imported, where, external):
    constant = onnx.helper.make_node("Constant", [], ["t"], value=onnx.numpy_helper.from_array(X))
    text = {
        "graph": "g (bool c) => (float[100] y) { t = Identity (c)  y = Abs (t) }",
        "branch": """g (bool c) => (float[100] y) { y = If (c) <
            then_branch = a () => (float[100] t) { t = Identity (c) },
            else_branch = b () => (float[100] t) { t = Identity (c) }> }""",
        "function": "g (bool c) => (float[100] y) { y = own.f (c) }",
    }[where]
    for start in (0, 0, 1, 0):
        values, model = np.arange(start, start + 100, dtype="float32"), model_of(text)
        (tensor := constant.attribute[0].t).CopyFrom(onnx.numpy_helper.from_array(values))
        if external:
            values.tofile(tmp_path / "data")
            onnx.external_data_helper.set_external_data(tensor, "data")
            tensor.ClearField("raw_data")
        if where == "function":
            model.functions.append(onnx.helper.make_function("own", "f", ["c"], ["t"], [constant], []))
            model.opset_import.add(domain="own", version=1)
        else:
            for graph in [each.g for each in model.graph.node[0].attribute] or [model.graph]:
                graph.node[0].CopyFrom(constant)
        (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        np.testing.assert_array_equal(load_and_run(path, np.array(True))[1][0], values, strict=True)
    assert len(imported) == (4 if external else 2)


def test_a_stored_model_can_be_trained(tmp_path, imported):
    onnx.save(wide(0)[0], path := tmp_path / "model.onnx")
    losses = []
    for _ in range(2):
        with static.scope_guard(static.Scope()), oarlock.utils.unique_name.guard():
            program, _, (y,) = oarlock.onnx.load(path)
            with static.program_guard(program, startup := static.Program()):
                oarlock.optimizer.Adam(0.01).minimize(loss := y.square().mean())
            (executor := static.Executor("cpu")).run(startup)
            losses.append([executor.run(program, {"x": np.ones((2, 30), "f")}, [loss])[0] for _ in range(3)])
    assert len(imported) == 1 and losses[0] == losses[1] and losses[0][2] < losses[0][0]


SERVING = """
import sys, numpy as np, oarlock
from oarlock.executor.planner import cache as plan_cache
if sys.argv[2] == "warm":
    plan_cache.plan_block = lambda *_: sys.exit("it was planned again")
program, _, fetches = oarlock.onnx.load(sys.argv[1])
feed = {"x": np.zeros((2, 1), "float32"), "z": np.ones((1, 3), "float32")}
assert oarlock.static.Executor("cpu").run(program, feed, fetches)[0].tolist() == [[120] * 3] * 2
assert ("oarlock.onnx.graphs" in sys.modules) == (sys.argv[2] == "cold")
assert "networkx" not in sys.modules
"""


def test_a_new_process_neither_builds_ops_nor_plans(tmp_path):
    chain = " ".join(f"v{number + 1} = Add (v{number}, z)" for number in range(120))
    text = f"g (float[A, B] x, float[C, D] z) => (float[E, F] v120) {{ v0 = Identity (x) {chain} }}"
    onnx.save(model_of(text), path := tmp_path / "model.onnx")
    for seed, state in enumerate(["cold", "warm", "warm"]):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        subprocess.run([sys.executable, "-c", SERVING, path, state], env=environment, check=True)


def test_processors_with_other_dot_products_have_plans_of_their_own(planned):
    rows = np.arange(16, dtype="uint8").reshape(4, 4) * 17
    for name in ("portable_avx2", "portable_neon_dot", "portable_avx512"):
        with using_target(name):
            found = run_anew(lambda x: apply("integer_matmul", x, x, None, None), rows, (None, 4))
        np.testing.assert_array_equal(found, rows.astype("int32") @ rows)
    assert len(planned) == 2
