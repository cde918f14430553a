"""`fluid.layers` against NumPy, with fluid's shapes, and what it says to bad input."""

import numpy as np
import pytest

import oarlock
from oarlock import fluid
from oarlock.fluid import layers
from support.fluid_cases import CASES, LENGTHS, ROWS, SEQUENCES, X, build


@pytest.mark.rotated
@pytest.mark.parametrize("name", CASES)
def test_values_shapes_and_dtypes(name, executor):
    call, expected = CASES[name]
    fetches, feed = build(fluid, call)
    executor.run(fluid.default_startup_program())
    results = executor.run(feed=feed, fetch_list=fetches, return_numpy=False)
    for result, wanted in zip(results, expected if isinstance(expected, list) else [expected], strict=True):
        assert result.dtype == (np.float32 if wanted.dtype.kind == "f" else wanted.dtype)
        np.testing.assert_allclose(np.array(result, wanted.dtype), wanted, 1e-4, 1e-5, strict=True)


def test_data_describes_a_sample_unless_told_otherwise():
    assert layers.data("a", [3, 2]).shape == [-1, 3, 2]
    assert layers.data("b", [3, -1]).shape == [3, -1]
    assert layers.data("c", [3], append_batch_size=False).shape == [3]
    assert fluid.data("d", [3]).shape == [3]
    assert not layers.data("e", [1], stop_gradient=False).stop_gradient
    assert layers.data("f", [1], dtype="int64").dtype == fluid.core.VarDesc.VarType.INT64


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize(
    ("implementation", "kept", "tested"), [("downgrade_in_infer", 1, 0.75), ("upscale_in_train", 4 / 3, 1)]
)
def test_dropout(executor, implementation, kept, tested, seed):
    dropped = layers.dropout(fluid.data("x", [4000]), 0.25, seed=seed, dropout_implementation=implementation)
    run = {"feed": {"x": np.ones(4000, "float32")}, "fetch_list": [dropped]}
    (first,), (second,) = executor.run(**run), executor.run(**run)
    np.testing.assert_allclose(np.unique(first), [0, kept], 1e-6)
    assert 0.2 < (first == 0).mean() < 0.3
    assert np.array_equal(first, second) == bool(seed)
    np.testing.assert_array_equal(executor.run(fluid.default_main_program().clone(True), **run)[0], tested)


def test_random_tensors_follow_the_batch(executor):
    x = layers.data("x", [1])
    flat = layers.uniform_random_batch_size_like(x, [-1, 1000])
    bell = layers.gaussian_random_batch_size_like(x, [1000, -1], 0, 1, mean=5.0, std=2.0)
    flat, bell = executor.run(feed={"x": np.ones((6, 1), "float32")}, fetch_list=[flat, bell])
    assert (flat.shape, bell.shape) == ((6, 1000), (1000, 6))
    np.testing.assert_allclose([flat.min(), flat.max(), bell.mean(), bell.std()], [-1, 1, 5, 2], atol=0.15)


def test_random_tensors_have_fluids_ranges(executor):
    flat, bell = executor.run(
        fetch_list=[layers.uniform_random([6000]), layers.gaussian_random([6000], 5, 2)]
    )
    np.testing.assert_allclose([flat.min(), flat.max(), bell.mean(), bell.std()], [-1, 1, 5, 2], atol=0.15)


def test_layers_write_to_given_variables(executor):
    x, total = fluid.data("x", [None, 4]), layers.create_global_var([1], 1, "float32", persistable=True)
    copy, flag = layers.create_tensor("float32"), layers.fill_constant([1], "bool", False)
    layers.assign(x, copy)
    layers.sums([total, layers.reduce_sum(copy)], out=total)
    layers.less_than(total, layers.increment(total, in_place=False), cond=flag)
    executor.run(fluid.default_startup_program())
    for _ in range(2):
        results = executor.run(feed={"x": X.astype("float32")}, fetch_list=[copy, total, flag])
    for result, expected in zip(results, [X, [1 + 2 * X.sum()], [True]], strict=True):
        np.testing.assert_allclose(result, expected, 1e-5)


def test_sequence_layers_keep_the_lod_and_pass_gradients(executor):
    x = layers.data("x", [2], lod_level=1, stop_gradient=False)
    ones = fluid.initializer.Constant(1.0)
    result = layers.sequence_reverse(layers.sequence_conv(x, 1, padding_start=0, param_attr=ones))
    (gradient,) = fluid.gradients(layers.reduce_sum(result), x)
    executor.run(fluid.default_startup_program())
    feed = {"x": fluid.create_lod_tensor(ROWS.astype("float32"), [LENGTHS])}
    result, gradient = executor.run(feed=feed, fetch_list=[result, gradient], return_numpy=False)
    assert result.recursive_sequence_lengths() == [LENGTHS]
    expected = np.concatenate([each.sum(1)[::-1].cumsum() for each in SEQUENCES])
    np.testing.assert_allclose(np.array(result)[:, 0], expected, 1e-5)
    np.testing.assert_array_equal(np.array(gradient)[:, 0], [1, 2, 1, 1, 2, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: layers.sequence_pad(x, layers.zeros([1], "float32"), 2)[0], "lengths that sequence_pad"),
        (
            lambda x: layers.sequence_expand_as(layers.zeros([4, 1], "float32"), x),
            "one row for each sequence",
        ),
    ],
)
def test_sequences_that_do_not_fit(executor, call, message):
    result = call(layers.data("x", [2], lod_level=1))
    feed = {"x": fluid.create_lod_tensor(ROWS.astype("float32"), [LENGTHS])}
    with pytest.raises((ValueError, IndexError), match=message):
        np.array(executor.run(feed=feed, fetch_list=[result], return_numpy=False)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: layers.data("y", [1], "int64"), TypeError, "third argument is append_batch_size"),
        (lambda x: layers.embedding(x.astype("int64"), [5, 2]), ValueError, "use fluid.embedding"),
        (lambda x: layers.elementwise_add(x, x[0], axis=2), ValueError, "does not fit"),
        (lambda x: layers.pool2d(x), ValueError, "needs a pool_size"),
        (lambda x: layers.pool2d(x, 2, "mean"), ValueError, "pool_type must be one of"),
        (lambda x: layers.dropout(x, 0.5, dropout_implementation="up"), ValueError, "dropout_implementation"),
        (lambda x: layers.dropout(x, 1.5, seed=3), ValueError, "from 0 to 1"),
        (lambda x: layers.fc(x, 2, act="rellu"), ValueError, "'rellu' is unknown"),
        (lambda x: layers.conv2d(x, 2, 1, activation="relu"), TypeError, "activation"),
        (lambda x: layers.mul(x, x, 4), ValueError, "cannot divide the axes"),
        (lambda x: layers.expand(x, [2]), ValueError, "a count for each axis"),
        (lambda x: layers.flatten(x, 5), ValueError, "from 0 to 4"),
        (lambda x: layers.sequence_softmax(x), TypeError, "must be a LoD tensor"),
        (lambda x: layers.sequence_conv(x, 2, 3, 2), NotImplementedError, "filter_stride"),
        (lambda x: layers.piecewise_decay([1], [0.1]), ValueError, "need 2 values"),
        (lambda x: fluid.nets.img_conv_group(x, [2, 2], 2, [1]), ValueError, "one entry for each"),
        (lambda x: fluid.initializer.Xavier(seed=1), NotImplementedError, "random_seed"),
        (lambda x: layers.While, AttributeError, "no fluid.layers.While; instead, use layers.while_loop"),
        (lambda x: layers.dynamic_lstm, AttributeError, "paddle.nn.LSTM"),
        (lambda x: layers.reduce_summ, AttributeError, "did you mean 'reduce_sum'"),
        (lambda x: fluid.io.multiprocess_reader, AttributeError, "num_workers"),
        (lambda x: layers.Switch().default(), ValueError, "a case before its default"),
        (lambda x: fluid.optimizer.Ftrl, AttributeError, "use Adagrad"),
        (lambda x: exec("from oarlock.fluid.layers import py_reader"), ImportError, "from_generator"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(layers.data("x", [3, 4, 4]))


def test_no_name_is_both_covered_and_advised_against():
    for module, table in oarlock.fluid.uncovered.INSTEAD.items():
        assert set(" ".join(table).split()).isdisjoint(getattr(fluid, module).__all__)
