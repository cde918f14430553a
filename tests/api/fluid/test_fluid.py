"""Training, saving and measuring through `fluid`."""

import math
import re
import struct

import numpy as np
import pytest

from oarlock import fluid, inference, static
from oarlock.fluid import initializer, layers, optimizer
from oarlock.importing.problems import UnsupportedModelError
from support import ROOT

START, SLOPE = np.array([1.0, -2.0]), np.array([3.0, -4.0])
PAGE = (ROOT / "docs" / "fluid.md").read_text(encoding="utf-8")


def linear_loss(name="w"):
    """Its gradient is SLOPE."""
    weight = layers.create_parameter(
        [2], "float32", name, None, False, initializer.NumpyArrayInitializer(START)
    )
    return weight, layers.reduce_sum(weight * layers.assign(SLOPE.astype("float32")))


def started(place=None):
    executor = fluid.Executor(place or fluid.CPUPlace(), mode="reference")
    executor.run(fluid.default_startup_program())
    return executor


DECAYED = SLOPE + 0.5 * START
LAMB_DIRECTION = np.sign(DECAYED) + 0.01 * START


@pytest.mark.parametrize(
    ("kind", "settings", "step"),
    [
        ("SGD", {}, 0.1 * DECAYED),
        ("Momentum", {"momentum": 0.5, "use_nesterov": True}, 0.15 * DECAYED),
        ("Adagrad", {"initial_accumulator_value": 9.0}, 0.1 * DECAYED / np.sqrt(DECAYED**2 + 9)),
        ("Adam", {"epsilon": 1.0}, 0.1 * DECAYED / (abs(DECAYED) + 1)),
        ("Adamax", {}, 0.1 * np.sign(DECAYED)),
        ("Adadelta", {"epsilon": 0.01, "rho": 0.5}, DECAYED * np.sqrt(0.01 / (DECAYED**2 / 2 + 0.01))),
        ("RMSProp", {"rho": 0.75}, 0.2 * np.sign(DECAYED)),
        ("Lamb", {}, 0.1 * np.linalg.norm(START) * LAMB_DIRECTION / np.linalg.norm(LAMB_DIRECTION)),
    ],
)
def test_first_step_of_each_optimizer(kind, settings, step):
    (weight, loss), (other, other_loss) = linear_loss(), linear_loss("other")
    decay = fluid.regularizer.L2Decay(regularization_coeff=0.5)
    assert getattr(optimizer, kind) is getattr(optimizer, f"{kind}Optimizer")
    chosen = getattr(optimizer, kind)(learning_rate=0.1, regularization=decay, **settings)
    chosen.minimize(loss + other_loss, parameter_list=["w"])
    (value,) = started().run(fetch_list=[loss])
    assert value[0] == START @ SLOPE
    np.testing.assert_allclose(START - np.array(weight.get_value()), step, 1e-4)
    np.testing.assert_array_equal(np.array(other.get_value()), START)


@pytest.mark.parametrize(("own", "step"), [(None, SLOPE / 50**0.5), (0.5, SLOPE.clip(-0.5, 0.5))])
def test_a_clip_that_is_set_pools_norms_and_yields_to_the_optimizers(own, step):
    weights, losses = zip(*map(linear_loss, "abc"), strict=True)
    for name in "ab":
        fluid.clip.set_gradient_clip(fluid.clip.GradientClipByGlobalNorm(1.0), [name])
    optimizer.SGD(1.0, grad_clip=own and fluid.clip.GradientClipByValue(own)).minimize(layers.sums(losses))
    started().run()
    steps = [START - np.array(each.get_value()) for each in weights]
    np.testing.assert_allclose(steps, [step, step, step if own else SLOPE], 1e-5)
    with pytest.raises(RuntimeError, match="before minimize"):
        fluid.clip.set_gradient_clip(fluid.clip.GradientClipByNorm(1.0))


def switched_warm_up():
    with fluid.default_main_program()._lr_schedule_guard():
        rate = layers.create_global_var([1], 0, "float32", persistable=True)
        step = layers.learning_rate_scheduler._decay_step_counter()
        with layers.Switch() as switch:
            with switch.case(step < 2):
                layers.assign(step / 2, rate)
            with switch.default():
                layers.assign(layers.inverse_time_decay(1.0, 1, 1.0), rate)
    return rate


SCHEDULES = {
    "constant": (lambda: 0.25, lambda n: 0.25),
    "exponential": (lambda: layers.exponential_decay(0.1, 2, 0.5, True), lambda n: 0.1 * 0.5 ** (n // 2)),
    "natural": (lambda: layers.natural_exp_decay(0.1, 2, 0.5), lambda n: 0.1 * math.exp(-n / 4)),
    "inverse": (lambda: layers.inverse_time_decay(0.1, 2, 0.5), lambda n: 0.1 / (1 + n / 4)),
    "polynomial": (
        lambda: layers.polynomial_decay(1.0, 4, 0.5, 2.0),
        lambda n: max(1 - n / 4, 0) ** 2 / 2 + 0.5,
    ),
    "cycle": (
        lambda: layers.polynomial_decay(1.0, 3, 0.0, cycle=True),
        lambda n: 1 - n / (3 if n <= 3 else 6),
    ),
    "piecewise": (lambda: layers.piecewise_decay([1, 3], [3.0, 2.0, 1.0]), [3, 2, 2, 1, 1, 1].__getitem__),
    "noam": (lambda: layers.noam_decay(64, 4), lambda n: min((n + 1) ** -0.5, (n + 1) / 8) / 8),
    "cosine": (lambda: layers.cosine_decay(2.0, 2, 4), lambda n: math.cos(n // 2 * math.pi / 4) + 1),
    "by hand": (switched_warm_up, lambda n: n / 2 if n < 2 else 1 / (1 + n)),
    "warm-up": (
        lambda: layers.linear_lr_warmup(layers.inverse_time_decay(1.0, 1, 1.0), 2, 0.0, 1.0),
        lambda n: n / 2 if n < 2 else 1 / (1 + n),
    ),
}


@pytest.mark.rotated
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_counts_training_runs_only(name, executor):
    (weight, loss), (schedule, rate_at) = linear_loss(), SCHEDULES[name]
    sgd = optimizer.SGD(schedule())
    test_program = fluid.default_main_program().clone(for_test=True)
    sgd.minimize(loss)
    executor.run(fluid.default_startup_program())
    for step in range(6):
        (rate,) = executor.run(fetch_list=[sgd._global_learning_rate()])
        np.testing.assert_allclose(rate, np.float32([rate_at(step)]), 1e-6, strict=True)
        executor.run(test_program, fetch_list=[loss])
    np.testing.assert_allclose(weight.get_value(), START - sum(map(rate_at, range(6))) * SLOPE, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("make", "mean", "deviation", "reach"),
    [
        (lambda: initializer.Uniform(1.0, 3.0), 2, 3**-0.5, 1),
        (lambda: initializer.Normal(loc=1.0, scale=2.0), 1, 2, None),
        (lambda: initializer.TruncatedNormal(loc=5.0, scale=0.1), 5, 0.08796, 0.2),
        (lambda: initializer.Xavier(), 0, (2 / 300) ** 0.5, (6 / 300) ** 0.5),
        (lambda: initializer.Xavier(uniform=False, fan_in=2, fan_out=6), 0, 0.5, None),
        (lambda: initializer.MSRA(), 0, 0.1, (6 / 200) ** 0.5),
        (lambda: initializer.MSRA(False, 8), 0, 0.5, None),
    ],
)
def test_initializers(make, mean, deviation, reach):
    weight = layers.create_parameter([200, 100], "float32", attr=fluid.ParamAttr(initializer=make()))
    started()
    values = np.array(weight.get_value()) - mean
    np.testing.assert_allclose([values.mean(), values.std()], [0, deviation], atol=deviation / 20)
    assert abs(values).max() > 3 * deviation if reach is None else 0.99 < abs(values).max() / reach < 1.001


def small_network():
    images, label = layers.data("images", [1, 6, 6]), layers.data("label", [1], dtype="int64")
    hidden = fluid.nets.simple_img_conv_pool(images, 2, 3, 2, 2, act="relu")
    hidden = fluid.nets.img_conv_group(hidden, [3], 2, conv_with_batchnorm=True, conv_batchnorm_drop_rate=0.3)
    chances = layers.fc(hidden, 2, act="softmax")
    loss = layers.mean(layers.cross_entropy(chances, label))
    optimizer.Adam(layers.piecewise_decay([2], [0.1, 0.01])).minimize(loss)
    pixels = np.random.default_rng(0).normal(size=(4, 36))
    return (
        chances,
        loss,
        fluid.DataFeeder([images, label], fluid.CPUPlace()).feed(zip(pixels, [0, 1, 1, 0], strict=True)),
    )


@pytest.mark.parametrize("filename", [None, "all"])
def test_persistables_resume_exactly(tmp_path, filename):
    _, loss, feed = small_network()
    executor = started()
    executor.run(feed=feed)
    fluid.io.save_persistables(executor, tmp_path, filename=filename)
    expected = [executor.run(feed=feed, fetch_list=[loss]) for _ in range(3)]
    with fluid.scope_guard(fluid.Scope()):
        fluid.io.load_persistables(executor, str(tmp_path), fluid.default_main_program(), filename)
        np.testing.assert_array_equal(
            [executor.run(feed=feed, fetch_list=[loss]) for _ in range(3)], expected
        )


def test_parameters_have_a_file_each_and_load_whole_or_not_at_all(tmp_path):
    small_network()
    executor, program = started(), fluid.default_main_program()
    fluid.io.save_params(executor, tmp_path)
    saved = {name: np.array(value) for name, value in program.state_dict("param").items()}
    assert {path.name for path in tmp_path.iterdir()} == set(saved) > {"batch_norm_0.w_2", "fc_0.w_0"}
    (tmp_path / "fc_0.w_0").unlink()
    started()
    fresh = {name: np.array(value) for name, value in program.state_dict("param").items()}
    with pytest.raises(FileNotFoundError, match=r"fc_0\.w_0"):
        fluid.io.load_params(executor, tmp_path)
    np.testing.assert_array_equal(program.state_dict()["conv2d_0.w_0"], fresh["conv2d_0.w_0"])
    fluid.io.load_vars(executor, tmp_path, predicate=lambda variable: (tmp_path / variable.name).exists())
    np.testing.assert_array_equal(program.state_dict()["conv2d_0.w_0"], saved["conv2d_0.w_0"])
    np.testing.assert_array_equal(program.state_dict()["fc_0.w_0"], fresh["fc_0.w_0"])


def paddles_record(*values):
    """A float32 vector, as Paddle writes it."""
    return struct.pack(f"<IQIi4B{len(values)}f", 0, 0, 0, 4, 8, 5, 16, len(values), *values)


def test_paddles_own_files_are_read(tmp_path):
    weight, loss = linear_loss()
    optimizer.SGD(0.1).minimize(loss)
    executor = started()
    (tmp_path / "w").write_bytes(paddles_record(5, 6))
    (tmp_path / "all").write_bytes(paddles_record(0.5) + paddles_record(7, 8))
    fluid.io.load_params(executor, tmp_path)
    np.testing.assert_array_equal(weight.get_value(), [5, 6])
    fluid.io.load_persistables(executor, tmp_path, filename="all")
    executor.run()
    np.testing.assert_array_equal(weight.get_value(), [7, 8] - SLOPE / 2)
    (tmp_path / "w").write_bytes(paddles_record(1, 2, 3))
    with pytest.raises(ValueError, match=r"float32\[3\]"):
        fluid.io.load_params(executor, tmp_path)


@pytest.mark.parametrize("is_paddles", [False, True])
def test_a_folder_of_variables_is_a_checkpoint(tmp_path, is_paddles):
    weight, loss = linear_loss()
    optimizer.SGD(0.1).minimize(loss)
    executor, program = started(), fluid.default_main_program()
    weight.set_value(np.float32([5, 6]))
    fluid.io.save_persistables(executor, tmp_path)
    (tmp_path / "notes.txt").write_text("no tensor")
    if is_paddles:
        (tmp_path / "w").write_bytes(paddles_record(5, 6))
        (tmp_path / "learning_rate_0").write_bytes(paddles_record(0.1))
    state = fluid.load_program_state(f"{tmp_path}/")
    assert sorted(state) == ["learning_rate_0", "w"]
    for load in (lambda: fluid.load(program, tmp_path), lambda: fluid.set_program_state(program, state)):
        started()
        load()
        np.testing.assert_array_equal(weight.get_value(), [5, 6])
    fluid.io.save_persistables(executor, tmp_path, filename="all")
    if is_paddles:
        (tmp_path / "all").write_bytes(paddles_record(0.5) + paddles_record(7, 8))
    with pytest.raises(ValueError, match="not the file of one variable"):
        fluid.load(program, tmp_path)


def test_paddles_model_with_fc_is_read(tmp_path):
    pytest.importorskip("google.protobuf")
    from support.paddle_writers import write_pdmodel

    weight, x = np.float32([[1, 2], [3, 4]]), np.float32([[1, -1]])

    def load(scale_y):
        attributes = {"x_num_col_dims": 1, "scale_x": 1.0, "scale_y": [scale_y], "scale_out": 1.0}
        ops = [("mul", {"X": "x", "Y": "w"}, {"Out": "y"}, attributes)]
        write_pdmodel(tmp_path / "__model__", {"x": ("float32", (-1, 2))}, {"w": weight}, ops, ["y"])
        return fluid.io.load_inference_model(tmp_path, fluid.Executor(), None, "__model__.pdiparams")

    model, _, fetches = load(1.0)
    np.testing.assert_array_equal(started().run(model, {"x": x}, fetches), [x @ weight])
    (tmp_path / "__model__.pdiparams").rename(tmp_path / "w")
    predictor = inference.create_predictor(inference.Config(tmp_path))
    np.testing.assert_array_equal(predictor.run([x])[0], x @ weight)
    with pytest.raises(UnsupportedModelError, match="scale_y"):
        load(2.0)


@pytest.mark.parametrize("layer", [layers.conv2d, layers.conv2d_transpose])
def test_a_convolution_of_one_channel_has_paddles_name(layer):
    layer(layers.data("x", [1, 4, 4]), 1, filter_size=2, use_cudnn=False)
    assert fluid.default_main_program().all_parameters()[0].name == f"{layer.__name__}_0.w_0"


def test_single_words_may_be_fed_as_sequences(executor):
    doubled = layers.data("word", [1], dtype="int64") * 2
    for _ in range(5):
        words = fluid.create_lod_tensor([[3], [4]], [[1, 1]], fluid.CPUPlace())
        np.testing.assert_array_equal(executor.run(feed={"word": words}, fetch_list=[doubled]), [[[6], [8]]])
    for lengths, message in (([2], "has 1 levels of LoD"), ([1], "feed 'word'")):
        words.set_recursive_sequence_lengths([lengths])
        with pytest.raises(ValueError, match=message):
            executor.run(feed={"word": words}, fetch_list=[doubled])


def test_the_oldest_idioms():
    fluid.require_version("1.6.0")
    total = layers.reduce_sum(x := layers.data("x", [1]))
    fluid.memory_optimize(fluid.default_main_program(), skip_opt_set=[total.name])
    reader, executor = fluid.io.PyReader([x], capacity=4), started()
    reader.decorate_sample_generator(lambda: zip(range(5)), 2, places=fluid.cpu_places(1))
    sums = [executor.run(feed=each, fetch_list=[total], return_merged=True)[0] for each in reader()]
    assert sums == [1, 5]


def test_a_variables_name_cannot_lead_out_of_the_folder(tmp_path):
    linear_loss("../w")
    with pytest.raises(ValueError, match="outside"):
        fluid.io.save_params(started(), tmp_path / "inner")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("names", [(None, None), ("model", "params")])
def test_inference_models(tmp_path, names):
    chances, _, feed = small_network()
    executor, program = started(), fluid.default_main_program()
    executor.run(feed=feed)
    expected = executor.run(program.clone(for_test=True), feed, [chances])
    assert fluid.io.save_inference_model(tmp_path, ["images"], [chances], executor, None, *names) == [
        chances.name
    ]
    with fluid.scope_guard(fluid.core.Scope()):
        model, (fed,), fetches = fluid.io.load_inference_model(tmp_path, executor, *names)
        np.testing.assert_array_equal(executor.run(model, {fed: feed["images"]}, fetches), expected)
    assert static.load_inference_model(tmp_path)[1] == ["images"]
    with pytest.raises(FileNotFoundError, match="__model__"):
        fluid.io.load_inference_model(tmp_path / "other", executor)


def test_parallel_executors_share_a_scope():
    weight, loss = linear_loss()
    test_program, scope = fluid.default_main_program().clone(for_test=True), fluid.Scope()
    optimizer.SGD(1.0).minimize(loss)
    fluid.Executor().run(fluid.default_startup_program(), scope=scope)
    trainer = fluid.ParallelExecutor(use_cuda=False, loss_name=loss.name, scope=scope)
    tester = fluid.ParallelExecutor(False, main_program=test_program, share_vars_from=trainer)
    trainer.run([loss.name])
    np.testing.assert_array_equal(tester.run([weight.name])[0], START - SLOPE)


def test_metrics():
    accuracy, both = fluid.metrics.Accuracy(), fluid.metrics.CompositeMetric()
    accuracy.update(value=np.float32([0.5]), weight=np.array([6]))
    accuracy.update(1.0, 2)
    assert accuracy.eval() == [0.625]
    accuracy.reset()
    with pytest.raises(ValueError, match="no mean yet"):
        accuracy.eval()
    for each in (fluid.metrics.Precision(), fluid.metrics.Recall(), fluid.metrics.Auc("auc")):
        both.add_metric(each)
    both.update(np.array([[0.9], [0.8], [0.3], [0.2]]), np.array([[1], [0], [1], [1]]))
    assert both.eval() == [1 / 2, 1 / 3, 1 / 3]
    both.reset()
    assert both.eval() == [0, 0, 0]


def test_the_manual_lists_every_layer():
    listed = PAGE[PAGE.index("| Layers |") :].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", listed)) == sorted(layers.__all__)
