"""A loaded model's weights and names are its own, in every format."""

import gc
import pickle
import weakref

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import oarlock
from oarlock import static
from oarlock.nn.initializer import Constant
from oarlock.utils import unique_name
from support.paddle_writers import write_pdmodel

X = np.float32([[1, 2]])
# `X` through the saved weights, and through those of `build_layer`.
LOADED, BUILT = [[7, 7]], [[15, 15]]


def onnx_file(path, nodes, inputs, outputs, initializers=(), opset=18, **options):
    """`inputs` are examples by name, or (dtype, shape) pairs."""

    def declared(name, given):
        dtype, shape = given if isinstance(given, tuple) else (given.dtype, given.shape)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    pairs = initializers.items() if isinstance(initializers, dict) else initializers
    graph = helper.make_graph(
        [
            helper.make_node(op, given.split(), made.split(), **dict(*rest))
            for op, given, made, *rest in nodes
        ],
        "graph",
        [declared(*each) for each in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in pairs],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], **options), path)
    return path


def build_layer(x=None, weight=5.0, bias=0.0):
    x = static.data("x", [None, 2]) if x is None else x
    return static.nn.fc(x, 2, weight_attr=Constant(weight), bias_attr=Constant(bias))


@pytest.fixture(params=["oarlock", "onnx", "pdmodel"])
def path(request, tmp_path):
    """A model whose weights have the names that the first `fc` is given."""
    weights = {"fc_0.w_0": np.full((2, 2), 2, "float32"), "fc_0.b_0": np.ones(2, "float32")}
    if request.param == "onnx":
        nodes = [("MatMul", "x fc_0.w_0", "product"), ("Add", "product fc_0.b_0", "y")]
        return onnx_file(tmp_path / "m.onnx", nodes, {"x": ("float32", [None, 2])}, ["y"], weights)
    if request.param == "pdmodel":
        ops = [
            ("matmul_v2", {"X": "x", "Y": "fc_0.w_0"}, {"Out": "matmul_1.tmp_0"}, {}),
            ("elementwise_add", {"X": "matmul_1.tmp_0", "Y": "fc_0.b_0"}, {"Out": "y"}, {"axis": 1}),
        ]
        return write_pdmodel(tmp_path / "m.pdmodel", {"x": ("float32", [-1, 2])}, weights, ops, ["y"])
    with (
        static.program_guard(static.Program(), static.Program()),
        static.scope_guard(static.Scope()),
        unique_name.guard(),
    ):
        y = build_layer(x := static.data("x", [None, 2]), 2.0, 1.0)
        static.Executor().run(static.default_startup_program())
        static.save_inference_model(tmp_path / "m", [x], [y], None)
    return tmp_path / "m.oarlock"


def result(executor, loaded, **options):
    return executor.run(loaded[0], {"x": X}, loaded[2], **options)[0]


def weight_of(loaded):
    return loaded[0].global_block().var("fc_0.w_0")


@pytest.mark.parametrize("order", ["build load start", "load build start", "build start load"])
def test_built_and_loaded_weights_of_one_name_stay_apart(executor, path, order):
    for step in order.split():
        if step == "build":
            built = build_layer()
            oarlock.optimizer.SGD(1.0).minimize(built.sum())
        elif step == "load":
            loaded = static.load_inference_model(path)
        else:
            executor.run(static.default_startup_program())
    own = static.default_main_program().all_parameters()[0]
    assert own.name == "fc_0.w_0"
    assert_array_equal(executor.run(feed={"x": X}, fetch_list=[built])[0], BUILT)
    for _ in range(4):
        executor.run(feed={"x": X})
        assert_array_equal(result(executor, loaded), LOADED)
    find = static.global_scope().find_var
    assert_array_equal(find(weight_of(loaded).name).get_tensor(), np.full((2, 2), 2))
    assert_array_equal(find(own.name).get_tensor(), [[0, 0], [-5, -5]])
    assert_array_equal(executor.run(loaded[0], {"x": X}, ["fc_0.w_0"])[0], np.full((2, 2), 2))


def test_setting_or_loading_a_built_program_leaves_a_loaded_one_alone(executor, path, tmp_path):
    loaded = static.load_inference_model(path)
    built, main = build_layer(), static.default_main_program()
    with pytest.raises(RuntimeError, match="run the startup program first"):
        executor.run(feed={"x": X}, fetch_list=[built])
    static.set_program_state(main, {"fc_0.w_0": np.full((2, 2), 5, "f"), "fc_0.b_0": np.zeros(2, "f")})
    static.save(main, tmp_path / "run")
    static.load(main, tmp_path / "run")
    assert_array_equal(result(executor, loaded), LOADED)
    weight_of(loaded).set_value(np.zeros((2, 2), "float32"))
    assert_array_equal(result(executor, loaded), [[1, 1]])
    assert_array_equal(executor.run(feed={"x": X}, fetch_list=[built])[0], BUILT)


def test_a_built_weight_is_set_by_name_before_its_startup_program_runs(executor, path):
    loaded, built = static.load_inference_model(path), build_layer()
    static.global_scope().var("fc_0.w_0").get_tensor().set(np.eye(2, dtype="float32"))
    executor.run(static.default_startup_program())
    assert_array_equal(executor.run(feed={"x": X}, fetch_list=[built])[0], X)
    assert_array_equal(result(executor, loaded), LOADED)


def test_an_optimizers_state_goes_with_the_model(executor, path):
    program, _, (y,) = static.load_inference_model(path)
    with static.program_guard(program):
        oarlock.optimizer.Adam().minimize(y.sum())
    executor.run(static.default_startup_program())
    executor.run(program, {"x": X})
    assert static.global_scope().find_var("fc_0.w_0_moment1_0") is not None
    del program, y
    gc.collect()
    executor.run(static.default_startup_program())
    assert static.global_scope().local_var_names() == ["learning_rate_0"]


def test_a_loaded_model_takes_no_weights_from_another_scope(executor, path):
    with static.scope_guard(own := static.Scope()):
        loaded = static.load_inference_model(path)
    build_layer()
    executor.run(static.default_startup_program())
    with pytest.raises(RuntimeError, match="the scope that it was loaded into"):
        result(executor, loaded)
    child = own.new_scope()
    child.var("fc_0.b_0").get_tensor().set(np.zeros(2, "float32"))
    assert_array_equal(result(executor, loaded, scope=child), [[6, 6]])
    assert_array_equal(result(executor, loaded, scope=own), LOADED)


def test_a_second_load_answers_to_the_files_names(executor, path):
    first, second = static.load_inference_model(path), static.load_inference_model(path)
    assert (weight_of(first).name, weight_of(second).name) == ("fc_0.w_0", "fc_0.w_0@1")
    static.global_scope().find_var("fc_0.w_0@1").get_tensor().set(np.eye(2, dtype="float32"))
    assert_array_equal(executor.run(second[0], {"x": X}, ["fc_0.w_0"])[0], np.eye(2))
    assert_array_equal(executor.run(second[0], {"x": X, "fc_0.b_0": X[0]}, second[2])[0], [[2, 4]])
    assert_array_equal(result(executor, first), LOADED)
    assert type(pickle.loads(pickle.dumps(weight_of(second).name))) is str


@pytest.mark.parametrize("name", ["run", "run.pdparams"])
def test_a_checkpoint_of_one_load_fits_another(executor, path, tmp_path, name):
    loads = [static.load_inference_model(path) for _ in range(2)]
    optimizers = [oarlock.optimizer.Momentum(0.5) for _ in loads]
    for (program, _, (y,)), optimizer in zip(loads, optimizers, strict=True):
        with static.program_guard(program, startup := static.Program()), unique_name.guard():
            optimizer.minimize(y.sum())
        executor.run(startup)
    result(executor, loads[0])
    static.save(loads[0][0], tmp_path / name)
    static.load(loads[1][0], tmp_path / name)
    for _ in range(2):
        assert_array_equal(*(result(executor, each) for each in loads))
    result(executor, loads[0])
    optimizers[1].set_state_dict(state := optimizers[0].state_dict())
    assert_array_equal(optimizers[1].state_dict()["fc_0.b_0@1_velocity_0"], state["fc_0.b_0_velocity_0"])
    with pytest.warns(UserWarning, match="missing"):
        static.set_program_state(loads[1][0], {"fc_0.w_0": np.eye(2, dtype="float32")})
    assert_array_equal(weight_of(loads[1]).get_value(), np.eye(2))


def test_an_export_comes_back_from_its_prefix(executor, path, tmp_path):
    y = (x := static.data("x", [None, 2])) * 3
    oarlock.onnx.export(tmp_path / "m", [x], [y])
    assert_array_equal(result(executor, static.load_inference_model(tmp_path / "m")), X * 3)


@pytest.mark.parametrize("made", ["inside", "beforehand"])
def test_a_new_layer_on_a_loaded_model_has_weights_of_its_own(executor, path, made):
    program, _, (y,) = loaded = static.load_inference_model(path)
    backbone = weight_of(loaded)
    if made == "beforehand":
        build_layer()
        weight, bias = static.default_main_program().all_parameters()
    with static.program_guard(program):
        head = build_layer(y) if made == "inside" else y @ weight + bias
        oarlock.optimizer.SGD(0.5).minimize(head.sum())
    executor.run(static.default_startup_program())
    assert len(program.all_parameters()) == 4
    assert_array_equal(executor.run(program, {"x": X}, [head])[0], [[70, 70]])
    # Each output of the model has a gradient of 10.
    assert_array_equal(backbone.get_value(), [[-3, -3], [-8, -8]])
    assert program.global_block().var(backbone.name) is backbone
    if made == "beforehand":
        with pytest.raises(ValueError, match=r"'fc_0\.w_0' could mean the loaded model's"):
            executor.run(program, {"x": X}, [weight.name])


def test_a_loaded_weight_is_shared_on_request(executor, path):
    loaded = static.load_inference_model(path)
    built = build_layer(x := static.data("x", [None, 2]))
    tied = x @ weight_of(loaded) + x @ weight_of(loaded)
    with static.program_guard(loaded[0]):
        by_name = static.nn.fc(loaded[2][0], 2, weight_attr=oarlock.ParamAttr("fc_0.w_0"), bias_attr=False)
    executor.run(static.default_startup_program())
    assert_array_equal(executor.run(feed={"x": X}, fetch_list=[built, tied]), [BUILT, [[12, 12]]])
    assert_array_equal(executor.run(loaded[0], {"x": X}, [by_name])[0], [[28, 28]])


def test_weights_go_with_the_program_and_its_clones(executor, path):
    loaded = static.load_inference_model(path)
    for _ in range(4):
        result(executor, loaded)
    array = weakref.ref(weight_of(loaded).get_value().array)
    clone, name = loaded[0].clone(), loaded[2][0].name
    del loaded
    gc.collect()
    for _ in range(4):
        assert_array_equal(executor.run(clone, {"x": X}, [name])[0], LOADED)
    del clone
    gc.collect()
    assert array() is None
    assert static.global_scope().local_var_names() == []


def test_dropped_models_are_freed_without_the_collectors_own_timing(tmp_path):
    weight = np.ones((2048, 2048), "float32")
    path = onnx_file(tmp_path / "m.onnx", [("MatMul", "x w", "y")], {"x": weight[:1]}, ["y"], {"w": weight})
    gc.disable()
    try:
        for _ in range(8):
            oarlock.onnx.load(path)
            assert len(static.global_scope().local_var_names()) <= 2
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["conv2d_0.tmp_0", "add_0.tmp_0", "assign_0.tmp_0", "@random_state"])
def test_a_files_name_means_the_files_value(executor, tmp_path, name):
    x = np.full((1, 1, 1, 1), 3, "float32")
    nodes = [("Conv", "x w b", name), ("Identity", name, "same"), ("Neg", "same", "y")]
    initializers = {"w": x - 1, "b": np.float32([100])}
    program, _, fetches = oarlock.onnx.load(
        onnx_file(tmp_path / "m.onnx", nodes, {"x": x}, ["y"], initializers)
    )
    values = executor.run(program, {"x": x}, [name, "same", *fetches])
    assert [each.item() for each in values] == [106, 106, -106]


def test_generated_state_keeps_clear_of_a_files_names(executor, tmp_path):
    nodes = [("Mul", "x w", "learning_rate_0"), ("Neg", "learning_rate_0", "w_moment1_0")]
    path = onnx_file(tmp_path / "m.onnx", nodes, {"x": X}, ["w_moment1_0"], {"w": X})
    program, _, (y,) = oarlock.onnx.load(path)
    with static.program_guard(program):
        oarlock.optimizer.Adam(0.5).minimize(y.sum())
    executor.run(static.default_startup_program())
    assert_array_equal(executor.run(program, {"x": X}, ["learning_rate_0", "w_moment1_0"]), [X * X, -X * X])
    assert_allclose(program.global_block().var("w").get_value(), X + 0.5, rtol=1e-6)


def test_two_initializers_of_one_name_are_refused(tmp_path):
    path = onnx_file(tmp_path / "m.onnx", [("Add", "x w", "y")], {"x": X}, ["y"], [("w", X), ("w", X * 2)])
    with pytest.raises(ValueError, match="2 initializers named 'w'"):
        oarlock.onnx.load(path)


def test_an_exponent_that_is_a_weight_stays_live(executor, tmp_path):
    x = np.float32([1, 2, 3])
    nodes = [("Pow", "x p", "a"), ("ReduceMean", "a", "b"), ("Reciprocal", "p", "q"), ("Pow", "b q", "y")]
    path = onnx_file(tmp_path / "m.onnx", nodes, {"x": x}, ["y"], {"p": np.float32([3])})
    program, _, (y,) = oarlock.onnx.load(path)
    (p,) = program.all_parameters()
    with static.program_guard(program):
        (slope,) = static.gradients(y, p)

    def mean(p):
        return np.mean(x.astype("float64") ** p) ** (1 / p)

    assert_allclose(
        executor.run(program, {"x": x}, [slope])[0], (mean(3.0001) - mean(2.9999)) / 2e-4, rtol=1e-4
    )
    p.set_value(np.float32([1]))
    assert_allclose(executor.run(program, {"x": x}, [y])[0], 2, rtol=1e-6)
    assert_allclose(executor.run(program, {"x": x, "p": np.float32([2])}, [y])[0], mean(2), rtol=1e-6)


def test_a_bound_that_is_a_weight_stays_live(executor, tmp_path):
    path = onnx_file(tmp_path / "m.onnx", [("Clip", "x low", "y")], {"x": X}, ["y"], {"low": np.float32([0])})
    loaded = oarlock.onnx.load(path)
    loaded[0].all_parameters()[0].set_value(np.float32([1.5]))
    assert_array_equal(result(executor, loaded), [[1.5, 2]])


def test_a_weight_that_decides_a_shape_is_a_constant_in_every_use(executor, tmp_path):
    nodes = [("Upsample", "x scales", "large"), ("ReduceSum", "scales", "total"), ("Mul", "large total", "y")]
    scales = {"scales": np.float32([1, 2])}
    loaded = oarlock.onnx.load(onnx_file(tmp_path / "m.onnx", nodes, {"x": X}, ["y"], scales, opset=9))
    assert loaded[0].all_parameters() == static.global_scope().local_var_names() == []
    assert_array_equal(result(executor, loaded), [[3, 3, 6, 6]])
    with pytest.raises(ValueError, match="cannot feed 'scales': the import has built it into"):
        executor.run(loaded[0], {"x": X, "scales": np.float32([1, 3])}, loaded[2])


def test_a_built_in_constant_cannot_be_fed_after_a_save_either(executor, tmp_path):
    nodes = [("Pow", "x e", "a"), ("Mul", "a e", "y")]
    program, _, fetches = oarlock.onnx.load(
        onnx_file(tmp_path / "m.onnx", nodes, {"x": X}, ["y"], {"e": np.float32(2)})
    )
    static.save_inference_model(
        tmp_path / "saved", [program.global_block().var("x")], fetches, None, program=program
    )
    program, _, fetches = static.load_inference_model(tmp_path / "saved")
    with pytest.raises(ValueError, match="cannot feed 'e'"):
        executor.run(program, {"x": X, "e": 3.0}, fetches)


DEFAULTS = {
    "a scalar": ([("Mul", "x d", "y")], np.float32(2), np.float32(3), X * 2, X * 3),
    "an exponent": ([("Pow", "x d", "y")], np.float32(2), np.float32(3), X**2, X**3),
    "an index": ([("Gather", "x d", "y", {"axis": 1})], np.int64([0]), np.int64([1]), [[1]], [[2]]),
    "a shape": ([("Reshape", "x d", "y")], np.int64([1, 2]), np.int64([2, 1]), X, X.T),
    "axes": ([("ReduceSum", "x d", "y")], np.int64([0]), np.int64([1]), X, [[3]]),
    "a condition": ([("Neg", "x", "n"), ("Where", "d x n", "y")], np.bool_(True), np.bool_(False), X, -X),
    "an unused one": ([("Neg", "x", "y")], np.int64(1), np.int64(2), -X, -X),
    "beside an output that is an input": ([("Identity", "x", "y")], np.int64(1), np.int64(2), X, X),
    "part of the repeats": (
        [
            ("Shape", "x", "rows", {"end": 1}),
            ("Concat", "rows d", "counts", {"axis": 0}),
            ("Tile", "x counts", "y"),
        ],
        np.int64([1]),
        np.int64([2]),
        X,
        [[1, 2, 1, 2]],
    ),
    "part of a shape": (
        [
            ("Shape", "x", "rows", {"end": 1}),
            ("Concat", "rows d", "sizes", {"axis": 0}),
            ("ConstantOfShape", "sizes", "y"),
        ],
        np.int64([2]),
        np.int64([3]),
        np.zeros((1, 2)),
        np.zeros((1, 3)),
    ),
}


@pytest.mark.rotated
@pytest.mark.parametrize("ir_version", [3, 8])
@pytest.mark.parametrize("case", DEFAULTS.values(), ids=DEFAULTS)
def test_a_fed_value_replaces_an_inputs_default(executor, tmp_path, case, ir_version):
    nodes, default, fed, *expected = case
    inputs = {"x": ("float32", [None, 2]), "d": default}
    path = onnx_file(tmp_path / "m.onnx", nodes, inputs, ["y"], {"d": default}, ir_version=ir_version)
    program, names, fetches = oarlock.onnx.load(path)
    path.unlink()
    assert names == ["x"]
    for _ in range(4):
        for feed, wanted in zip([{}, {"d": fed}], expected, strict=True):
            (value,) = executor.run(program, {"x": X, **feed}, fetches)
            assert_array_equal(value, np.float32(wanted), strict=True)
    with pytest.raises(ValueError, match="feed 'd' has dtype float16"):
        executor.run(program, {"x": X, "d": fed.astype("float16")}, fetches)


def test_a_model_that_is_imported_again_for_a_default_has_the_current_weights(executor, tmp_path):
    nodes, inputs = [("Mul", "x w", "a"), ("ReduceSum", "a axes", "y")], {"x": X, "axes": np.int64([0])}
    path = onnx_file(tmp_path / "m.onnx", nodes, inputs, ["y"], {"w": X, "axes": inputs["axes"]})
    _, (program, _, (y,)) = oarlock.onnx.load(path), oarlock.onnx.load(path)
    feed = {"x": X, "axes": [1]}
    assert_array_equal(executor.run(program, feed, [y])[0], [[5]])
    program.all_parameters()[0].set_value(X * 10)
    assert_array_equal(executor.run(program.clone(for_test=True), feed, [y])[0], [[50]])
    assert_array_equal(executor.run(program, feed | {"w": X * 0}, [y])[0], [[0]])
    with static.program_guard(program):
        doubled = y * 2
    with pytest.raises(ValueError, match=r"cannot feed 'axes'.*constants="):
        executor.run(program, feed, [doubled])


def test_a_default_of_open_shape_takes_values_of_other_shapes(executor, tmp_path):
    inputs = {"x": X, "w": ("float32", [2, None])}
    path = onnx_file(tmp_path / "m.onnx", [("MatMul", "x w", "y")], inputs, ["y"], {"w": X.T})
    program, _, fetches = oarlock.onnx.load(path)
    for weight in (X.T * 2, np.ones((2, 3), "float32")):
        assert_array_equal(executor.run(program, {"x": X, "w": weight}, fetches)[0], X @ weight)


def test_a_constant_that_has_decided_shapes_cannot_be_fed(executor):
    count, position = oarlock.full([], 3, "int64"), oarlock.full([], 0, "int64")
    ones = oarlock.ones([count + 1])
    fetches = [oarlock.zeros_like(ones), oarlock.arange(4)[position]]
    assert executor.run(feed={position: 2}, fetch_list=fetches)[1] == 2
    with pytest.raises(ValueError, match="the program's shapes were worked out from its value"):
        executor.run(feed={count: 4}, fetch_list=fetches)
