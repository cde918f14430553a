"""What Paddle 2 scripts do around a program: strategies, flags, and reading and writing state."""

import functools

import numpy as np
import pytest

import oarlock
from oarlock import flags, static
from oarlock.executor.runtime.nan_flag import NAN_FLAG
from oarlock.executor.runtime.runner import Runner

BAD = {"x": np.float32([-1])}


@pytest.fixture(autouse=True)
def default_flags(monkeypatch):
    monkeypatch.setattr(flags, "_values", dict(flags._values))
    yield
    monkeypatch.undo()
    NAN_FLAG.set(None)


def test_a_compiled_program_follows_its_program(executor):
    program, x = static.default_main_program(), static.data("x", [1])
    build, execution = static.BuildStrategy(), static.ExecutionStrategy()
    build.enable_inplace, build.reduce_strategy = False, static.BuildStrategy.ReduceStrategy.Reduce
    execution.num_threads = 4
    compiled = static.CompiledProgram(program, build).with_data_parallel("x", build, execution)
    assert isinstance(compiled, static.CompiledProgram)
    assert (build.enable_inplace, static.BuildStrategy().enable_inplace) == (False, True)
    y = x * 2
    assert executor.run(compiled, BAD, [y]) == [-2]
    oarlock.assign(y + 5, y)
    assert executor.run(compiled, BAD, [y]) == executor.run(compiled.clone(), BAD, [y]) == [3]


def parallel(**options):
    return static.CompiledProgram(static.Program()).with_data_parallel(**options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: setattr(static.BuildStrategy(), "enable_inplce", 1), AttributeError, "'enable_inplace'"),
        (lambda: setattr(static.BuildStrategy(), "num_trainers", 2), NotImplementedError, "mpiexec"),
        (lambda: setattr(static.BuildStrategy(), "debug_graphviz_path", "a"), NotImplementedError, "dump"),
        (
            lambda: setattr(static.ExecutionStrategy(), "num_iteration_per_run", 2),
            NotImplementedError,
            "once",
        ),
        (
            lambda: setattr(
                static.BuildStrategy(),
                "gradient_scale_strategy",
                static.BuildStrategy.GradientScaleStrategy.Customized,
            ),
            NotImplementedError,
            "scale the loss",
        ),
        (lambda: static.CompiledProgram(static.Program(), {}), TypeError, "must be a BuildStrategy"),
        (lambda: parallel(places=static.cpu_places(2)), NotImplementedError, "one place"),
        (lambda: parallel(loss_name="loss"), ValueError, "no variable named 'loss'"),
        (lambda: oarlock.set_flags({"FLAGS_check_nan": 1}), ValueError, "mean 'FLAGS_check_nan_inf'"),
        (lambda: oarlock.set_flags({"FLAGS_check_nan_inf": "maybe"}), ValueError, "true or false"),
        (lambda: oarlock.set_flags({"FLAGS_paddle_num_threads": 2}), NotImplementedError, "set_num_threads"),
        (lambda: static.Executor().run(use_prune=True), NotImplementedError, "for_test=True"),
        (lambda: static.Executor().run(return_merged=False), NotImplementedError, "one place"),
        (lambda: static.ExponentialMovingAverage(1), ValueError, "below 1"),
        (lambda: oarlock.set_flags("FLAGS_check_nan_inf"), TypeError, "takes a dict"),
        (lambda: oarlock.get_flags("FLAGS_other"), ValueError, "no flag"),
        (lambda: static.Program().state_dict("weights"), ValueError, "mode must be"),
        (lambda: static.data("x", [1]).get_value(), ValueError, "not persistable"),
        (lambda: static.create_parameter([1], "float32").get_value(), ValueError, "startup program"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_several_cpu_places_are_refused(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "4")
    with pytest.raises(NotImplementedError, match="CPU_NUM asks for 4"):
        parallel()


def test_the_nan_flag_reaches_an_executor_that_has_run(executor):
    y = oarlock.log(static.data("x", [1]))
    for _ in range(5):  # Enough for the fast path.
        assert np.isnan(executor.run(feed=BAD, fetch_list=[y]))
    oarlock.set_flags({"FLAGS_check_nan_inf": True})
    assert oarlock.get_flags("FLAGS_check_nan_inf") == {"FLAGS_check_nan_inf": True}
    with pytest.raises(FloatingPointError, match="log: its output is not finite"):
        executor.run(feed=BAD, fetch_list=[y])
    checking = static.Executor(check_nan_inf=True)
    oarlock.set_flags({"FLAGS_check_nan_inf": 0})
    assert np.isnan(executor.run(feed=BAD, fetch_list=[y]))
    with pytest.raises(FloatingPointError):
        checking.run(feed=BAD, fetch_list=[y])


def test_the_nan_flag_comes_from_the_environment_unless_it_is_set(monkeypatch):
    y = oarlock.log(static.data("x", [1]))
    monkeypatch.setenv("FLAGS_check_nan_inf", "1")
    with pytest.raises(FloatingPointError):
        static.Executor().run(feed=BAD, fetch_list=[y])
    oarlock.set_flags({"FLAGS_check_nan_inf": False})
    assert np.isnan(static.Executor().run(feed=BAD, fetch_list=[y]))


def test_determinism_is_promised_only_without_a_gpu(monkeypatch):
    wanted = {"FLAGS_cudnn_deterministic": True}
    monkeypatch.setattr(flags.cuda, "device_count", lambda: 1)
    with pytest.raises(NotImplementedError, match="CUDA_VISIBLE_DEVICES"):
        oarlock.set_flags(wanted)
    monkeypatch.setattr(flags.cuda, "device_count", lambda: 0)
    oarlock.set_flags(wanted)
    assert oarlock.get_flags(list(wanted)) == wanted


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_parameters_give_way_to_their_averages(executor, is_scheduled):
    one, opted_out = oarlock.nn.initializer.Constant(1), oarlock.ParamAttr(do_model_average=False)
    weight = static.create_parameter([], "float32", default_initializer=one)
    other = static.create_parameter([], "float32", attr=opted_out, default_initializer=one)
    oarlock.optimizer.SGD(1.0).minimize(weight + other)
    count = static.create_global_var([1], 2, "int64", True) if is_scheduled else None
    averages = static.ExponentialMovingAverage(0.5, count)
    averages.update()
    test = {"program": static.default_main_program().clone(for_test=True), "fetch_list": [weight, other]}
    executor.run(static.default_startup_program())
    with pytest.raises(RuntimeError, match="no averages yet"), averages.apply(executor):
        pass
    for _ in range(4):
        executor.run()
    decay = 3 / 12 if is_scheduled else 0.5
    mean = np.average([0, -1, -2, -3], weights=decay ** np.arange(3, -1, -1))
    for need_restore, after in ((True, -3), (False, mean)):
        with averages.apply(executor, need_restore):
            np.testing.assert_allclose(executor.run(**test), [mean, -3], 1e-6)
        np.testing.assert_allclose(executor.run(**test), [after, -3], 1e-6)
    averages.restore(executor)
    executor.run()
    assert executor.run(**test) == [-4, -4]


def test_tensors_take_the_fast_path_unless_they_need_more(monkeypatch):
    executor, y = static.Executor(oarlock.CPUPlace()), static.data("x", [None]) * 2
    (batch,) = oarlock.io.DataLoader([[np.float32(1)], [np.float32(2)]], batch_size=2)
    run = functools.partial(executor.run, feed=[{"x": batch[0]}], fetch_list=[y])
    for _ in range(5):
        run()
    monkeypatch.setattr(Runner, "new_frame", None)
    np.testing.assert_array_equal(run(), [[2, 4]])
    assert batch[0]._get_dims() == [2]
    batch[0].set_lod([[0, 2]])
    with pytest.raises(ValueError, match="levels of LoD"):
        run()


def test_a_deprecated_function_is_silent_then_warns_then_raises():
    silent, warning, removed = (oarlock.utils.deprecated("new", "2.0", level=n)(abs) for n in range(3))
    assert silent(-1) == 1
    with pytest.warns(FutureWarning, match=r"abs is deprecated since 2\.0; use new"):
        assert warning(-1) == 1
    with pytest.raises(RuntimeError, match="deprecated"):
        removed(-1)


def test_flags_are_set_together_or_not_at_all():
    names = ["FLAGS_eager_delete_tensor_gb", "FLAGS_check_nan_inf"]
    with pytest.raises(ValueError, match="FLAGS_nothing"):
        oarlock.set_flags({names[0]: 2.0, names[1]: True, "FLAGS_nothing": 1})
    assert list(oarlock.get_flags(names).values()) == [0.0, False]
    oarlock.set_flags({names[0]: 2.0, "FLAGS_cudnn_deterministic": False})
    assert list(oarlock.get_flags(names).values()) == [2.0, False]


def test_state_through_programs_variables_and_scopes(executor):
    program = static.default_main_program()
    weight = static.create_parameter([2], "float32", "w")
    oarlock.increment(static.create_global_var([1], 0, "int64", True, name="runs"))
    oarlock.optimizer.Momentum(1.0).minimize(weight.sum())
    executor.run(static.default_startup_program())
    weight.set_value(np.float32([1, 2]))
    state = program.state_dict()
    assert set(program.state_dict("param")) == {"w"}
    assert set(program.state_dict("opt")) == set(state) - {"w", "runs"} == {"learning_rate_0", "w_velocity_0"}
    executor.run()
    np.testing.assert_array_equal(static.global_scope().find_var("w").get_tensor(), [0, 1])
    program.set_state_dict(state, other := static.Scope())
    np.testing.assert_array_equal(weight.get_value(other), [1, 2])
    np.testing.assert_array_equal(weight.get_value(), [0, 1])
    for wrong, aspect in ((np.float32([1]), "shapes"), (np.zeros(2), "dtypes")):
        with pytest.raises(ValueError, match=f"the {aspect} differ"):
            weight.set_value(wrong)


def test_a_test_clone_leaves_out_updates_made_under_the_optimizers_guard(executor):
    program, weight = static.default_main_program(), static.create_global_var([1], 8, "float32", True)
    with program._optimized_guard([weight, None]):
        oarlock.assign(weight / 2, weight)
    for each in (static.default_startup_program(), program.clone(for_test=True), program):
        executor.run(each)
    np.testing.assert_array_equal(weight.get_value(), [4])


def test_walking_a_program():
    x = static.data("x", [2, 4])
    parts = oarlock.split(static.nn.fc(x, 2, bias_attr=False), 2)
    block = static.default_main_program().global_block()
    product = block.ops[0]
    assert (product.idx, product.input_names, product.output_names) == (0, ["X", "Y"], ["Out"])
    assert (product.input("Y"), product.output("Out")) == (["fc_0.w_0"], product.output_arg_names)
    assert sorted(product.attr_names) == ["transpose_x", "transpose_y"]
    assert parts[1].op.output("Out")[-1] == parts[1].name
    assert [each.name for each in block.iter_parameters()] == ["fc_0.w_0"]
    assert [each.name for each in block.program.list_vars() if each.is_parameter] == ["fc_0.w_0"]
    assert block.parent_idx == -1
    assert "matmul(x, fc_0.w_0" in block.program.to_string(throw_on_error=True)
