"""`inference.Config`, the predictor and its handles."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock
from oarlock import inference, static
from oarlock.executor.runtime.segment_step import SegmentStep
from support.paddle_writers import write_pdmodel

X = np.random.default_rng(0).standard_normal((4, 3), "float32")
WEIGHT = np.arange(6, dtype="float32").reshape(3, 2)


def save_own(prefix, weight=WEIGHT):
    with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
        x, w = static.data("x", [None, 3]), static.create_parameter([3, 2], "float32", "w")
        static.set_program_state(static.default_main_program(), {"w": weight})
        static.save_inference_model(prefix, [x], [x @ w], static.Executor())


def save_paddles(path, weight=WEIGHT):
    ops = [("matmul_v2", {"X": "x", "Y": "w"}, {"Out": "y"}, {})]
    write_pdmodel(path, {"x": ("float32", [-1, 3])}, {"w": weight}, ops, ["y"])


def predictor_of(*paths):
    return inference.create_predictor(inference.Config(*paths))


def assert_multiplies(predictor, weight=WEIGHT, x=X):
    (result,) = predictor.run([x])
    np.testing.assert_allclose(result.numpy(), x.astype("float64") @ weight, rtol=1e-5, atol=1e-5)


def test_a_config_gives_the_executor_its_precision(tmp_path):
    save_own(tmp_path / "net")
    config = inference.Config(tmp_path / "net")
    config.enable_mkldnn_bfloat16()
    predictor = inference.create_predictor(inference.Config(config)).clone()
    assert predictor._executor.precision == "bfloat16"
    np.testing.assert_allclose(predictor.run([X])[0].numpy(), X @ WEIGHT, atol=0.1)
    config.enable_use_gpu(100, 0, inference.PrecisionType.Half)
    assert config._precision() == "float16"


@pytest.mark.parametrize("count", [None, 0, 1, 5])
def test_a_config_gives_the_executor_its_thread_count(tmp_path, monkeypatch, count):
    save_own(tmp_path / "net")
    config, process_count = inference.Config(tmp_path / "net"), oarlock.get_num_threads()
    if count is not None:
        config.set_cpu_math_library_num_threads(count)
    counts, bind = [], SegmentStep._bind
    monkeypatch.setattr(SegmentStep, "_bind", lambda *given: counts.append(given[2]) or bind(*given))
    assert_multiplies(inference.create_predictor(inference.Config(config)).clone())
    assert counts == [count or process_count]
    assert (config.cpu_math_library_num_threads(), oarlock.get_num_threads()) == (count or 1, process_count)


@pytest.mark.parametrize("save", [save_own, lambda prefix: save_paddles(prefix.with_suffix(".pdmodel"))])
def test_every_way_to_name_a_model(tmp_path, save):
    prefix = tmp_path / "net"
    save(prefix)
    for paths in (
        (f"{prefix}.pdmodel", f"{prefix}.pdiparams"),
        (f"{prefix}.json", f"{prefix}.pdiparams"),
        (tmp_path, "net"),
        (tmp_path,),
        (prefix,),
    ):
        assert_multiplies(predictor_of(*paths))
    assert not static.global_scope().local_var_names()


def test_parameters_may_lie_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    save_paddles(tmp_path / "a" / "net.pdmodel")
    os.rename("a/net.pdmodel", "a/__model__")
    os.rename("a/net.pdiparams", "params")
    config = inference.Config()
    config.set_prog_file("a/__model__")
    config.set_params_file("params")
    assert_multiplies(inference.create_predictor(inference.Config(config)))
    with pytest.raises(FileNotFoundError, match="absent"):
        predictor_of("a/__model__", "absent")


def test_handles_copy_and_stay_valid(tmp_path):
    save_own(tmp_path / "net")
    predictor = predictor_of(tmp_path)
    assert predictor.get_input_names() == ["x"]
    source, result = (
        predictor.get_input_handle("x"),
        predictor.get_output_handle(*predictor.get_output_names()),
    )
    assert (source.shape(), source.type()) == ([-1, 3], inference.DataType.FLOAT32)
    for rows in (4, 1, 1, 1, 1):
        x = X[:rows].copy()
        source.reshape(x.shape)
        source.copy_from_cpu(x)
        x[:] = 0
        predictor.run()
        result.copy_to_cpu()[:] = 0
        assert result.shape() == [rows, 2]
        np.testing.assert_allclose(result.copy_to_cpu(), X[:rows] @ WEIGHT, rtol=1e-5)
    source.share_external_data(x)
    x[:] = 1
    predictor.run()
    assert result.copy_to_cpu().tolist() == [[6, 9]]


def test_sequences_go_in_and_out(tmp_path):
    x = static.data("x", [None, 3], lod_level=1)
    static.save_inference_model(tmp_path / "net", [x], [x * 2, static.nn.sequence_pool(x, "sum")], None)
    predictor = predictor_of(tmp_path)
    predictor.get_input_handle("x").set_lod([[0, 1, 4]])
    predictor.get_input_handle("x").copy_from_cpu(X)
    predictor.run()
    doubled, sums = map(predictor.get_output_handle, predictor.get_output_names())
    assert (doubled.lod(), sums.lod()) == ([[0, 1, 4]], [])
    np.testing.assert_allclose(sums.copy_to_cpu(), [X[0], X[1:].sum(0)], rtol=1e-5)


def test_a_pool_serves_threads_beside_another_model(tmp_path):
    save_own(tmp_path / "one")
    save_own(tmp_path / "other", -WEIGHT)
    pool, other = (
        inference.PredictorPool(inference.Config(tmp_path, "one"), 3),
        predictor_of(tmp_path, "other"),
    )

    def serve(number):
        for step in range(30):
            assert_multiplies(pool.retrieve(number), x=X[: 1 + number] + step)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(serve, range(3)))
    assert_multiplies(other, -WEIGHT)
    with pytest.raises(IndexError, match="pool of 3"):
        pool.retrieve(3)


def test_a_clone_has_its_own_copy_of_state_that_runs_write(tmp_path):
    x, total = static.data("x", [1]), static.create_global_var([1], 0, "float32", persistable=True)
    oarlock.assign(total + x, total)
    static.Executor().run(static.default_startup_program())
    static.save_inference_model(tmp_path / "net", [x], [total * 1], None)
    first = predictor_of(tmp_path)
    first.run([[1]])
    second = first.clone()
    assert [each.run([[n]])[0].numpy().item() for each, n in ((second, 10), (first, 2))] == [11, 3]


def test_a_failed_run_leaves_no_earlier_answer(tmp_path):
    save_own(tmp_path / "net")
    predictor = predictor_of(tmp_path)
    source, result = (
        predictor.get_input_handle("x"),
        predictor.get_output_handle(*predictor.get_output_names()),
    )
    for fail, error, message in (
        (predictor.run, RuntimeError, "'x' holds nothing yet; call copy_from_cpu"),
        (lambda: predictor.run([X.astype("float64")]), ValueError, "dtype float64"),
        (lambda: predictor.run(X), ValueError, "an array for each"),
    ):
        assert_multiplies(predictor)
        with pytest.raises(error, match=message):
            fail()
        with pytest.raises(RuntimeError, match="holds nothing yet"):
            result.copy_to_cpu()
    with pytest.raises(ValueError, match=r"shape \[3, 4\]"):
        source.copy_from_cpu(X.T)
    with pytest.raises(RuntimeError, match="is an output"):
        result.copy_from_cpu(X)
    with pytest.raises(ValueError, match=r"no input 'image'.*\['x'\]"):
        predictor.get_input_handle("image")


def test_hints_are_taken_and_the_rest_is_refused():
    config = inference.Config()
    config.enable_use_gpu(100, 1)
    assert (config.use_gpu(), config.gpu_device_id()) == (True, 1)
    config.disable_gpu()
    config.enable_mkldnn()
    config.switch_ir_optim(False)
    assert (config.use_gpu(), config.onednn_enabled(), config.ir_optim()) == (False, True, False)
    with pytest.raises(NotImplementedError, match="Int8"):
        config.enable_use_gpu(100, 0, inference.PrecisionType.Int8)
    with pytest.raises(AttributeError, match=r"enable_tensorrt_engine; .*onnx\.export"):
        config.enable_tensorrt_engine()
    with pytest.raises(AttributeError, match="a quantized ONNX file"):
        config.enable_mkldnn_int8()
    with pytest.raises(ValueError, match="names no model"):
        inference.create_predictor(config)
