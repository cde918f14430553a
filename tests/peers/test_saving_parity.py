"""Paddle reads what a script saves under Oarlock, and resumes from it with Oarlock's numbers.

This file is that script. It writes under `oarlock script`, and reads under Paddle in each of its two modes.
"""

import importlib.util
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

X = np.random.default_rng(0).standard_normal((6, 3))
OPTIMIZERS = ("SGD", "Momentum", "Adam", "AdamW", "Adamax", "Lamb", "Adagrad", "Adadelta", "RMSProp")
# The optimizer, the dtype, and whether a scheduler sets the rate.
CASES = [
    *((name, "float32", False) for name in OPTIMIZERS),
    ("Adam", "float32", True),
    ("Adam", "float64", False),
]
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def network(paddle):
    def named(name):
        return dict(weight_attr=paddle.ParamAttr(f"{name}.w"), bias_attr=paddle.ParamAttr(f"{name}.b"))

    nn = paddle.nn
    first = nn.Linear(3, 4, **named("first"))
    return nn.Sequential(first, nn.ReLU(), nn.BatchNorm1D(4), nn.Linear(4, 2, **named("last")))


def programs(paddle, rate):
    """Each case's folder, program, executor, layers and optimizer, and a function that takes three steps."""
    static = paddle.static
    for name, dtype, is_scheduled in CASES:
        paddle.set_default_dtype(dtype)
        with (
            static.program_guard(main := static.Program(), startup := static.Program()),
            static.scope_guard(static.Scope()),
            paddle.utils.unique_name.guard(),
        ):
            loss = paddle.mean(
                paddle.square((layers := network(paddle))(static.data("x", [None, 3], dtype)) - 1)
            )
            optimizer = getattr(paddle.optimizer, name)(
                paddle.optimizer.lr.StepDecay(0.05, 9) if is_scheduled else rate
            )
            optimizer.minimize(loss)
            (executor := static.Executor(paddle.CPUPlace())).run(startup)

            def train(executor=executor, main=main, loss=loss, dtype=dtype):
                return [executor.run(main, {"x": X.astype(dtype)}, [loss])[0] for _ in range(3)]

            yield f"{name}-{dtype}-{is_scheduled}", main, executor, layers, optimizer, train
    paddle.set_default_dtype("float32")


def recurrent_programs(paddle):
    """Each case's name, its program, and a function that takes three steps."""
    static, nn = paddle.static, paddle.nn
    paddle.set_default_dtype("float32")
    for name, settings in {"LSTM": (2, "bidirect"), "GRU": (2,), "SimpleRNN": ()}.items():
        with (
            static.program_guard(main := static.Program(), startup := static.Program()),
            static.scope_guard(static.Scope()),
            paddle.utils.unique_name.guard(),
        ):
            outputs, _ = getattr(nn, name)(3, 4, *settings)(static.data("x", [2, 3, 3]))
            paddle.optimizer.Momentum(0.1).minimize(loss := paddle.mean(paddle.square(outputs - 1)))
            (executor := static.Executor(paddle.CPUPlace())).run(startup)

            def train(executor=executor, main=main, loss=loss):
                return [
                    executor.run(main, {"x": np.float32(X).reshape(2, 3, 3)}, [loss])[0] for _ in range(3)
                ]

            yield name, main, train


def mixed_precision(paddle):
    """Paddle builds this in its older mode, but has no CPU kernel to run it with."""
    static = paddle.static
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        one = paddle.nn.initializer.Constant(1.0)
        weight = static.create_parameter([1], "float16", "w", default_initializer=one)
        paddle.optimizer.Adam(1e-5, multi_precision=True).minimize(paddle.mean(weight.astype("float32")))
    (executor := static.Executor(paddle.CPUPlace())).run(startup)
    return main, executor


def write():
    import paddle

    paddle.seed(0)
    expected = {}
    for folder, main, executor, layers, optimizer, train in programs(paddle, 0.05):
        train()
        paddle.static.save(main, f"{folder}/m")
        paddle.save(main.state_dict(), f"{folder}/program.state")
        paddle.save(layers.state_dict(), f"{folder}/net.pdparams")
        paddle.save({"optimizer": optimizer.state_dict(), "epoch": 3}, f"{folder}/rest.pdstates")
        paddle.fluid.io.save_persistables(executor, f"{folder}/each")
        paddle.fluid.io.save_persistables(executor, folder, filename="all")
        expected[folder] = train()
    for name, main, train in recurrent_programs(paddle):
        train()
        paddle.static.save(main, name)
        expected[name] = train()
    main, executor = mixed_precision(paddle)
    executor.run(main)
    paddle.static.save(main, "mixed")
    np.savez("expected", **expected)
    arrays = {name: np.array([[1, 0, 1]], getattr(paddle, name)) for name in DTYPES}
    paddle.save({name: [each, each[0, :1].reshape(())] for name, each in arrays.items()}, "dtypes.pdtensor")
    with paddle.static.program_guard(main := paddle.static.Program()):
        for name, array in arrays.items():
            main.global_block().create_var(name, array.shape, array.dtype, persistable=True)
        paddle.static.set_program_state(main, arrays)
        paddle.fluid.io.save_persistables(executor, "dtypes")


def read_dynamic(paddle, expected):
    for name, (matrix, scalar) in paddle.load("dtypes.pdtensor").items():
        for tensor, values in (
            (matrix, [[1, 0, 1]]),
            (scalar, 1),
            (paddle.load(f"dtypes/{name}"), [[1, 0, 1]]),
        ):
            assert (tensor.dtype, tensor.astype("float32").tolist()) == (getattr(paddle, name), values)
    for name, dtype, is_scheduled in CASES:
        folder = f"{name}-{dtype}-{is_scheduled}"
        paddle.set_default_dtype(dtype)
        with paddle.utils.unique_name.guard():
            layers, losses = network(paddle), []
            rate = paddle.optimizer.lr.StepDecay(9.0, 9) if is_scheduled else 0.05
            optimizer = getattr(paddle.optimizer, name)(rate, parameters=layers.parameters())
            assert layers.set_state_dict(paddle.load(f"{folder}/net.pdparams")) == ([], [])
            optimizer.set_state_dict(paddle.load(f"{folder}/rest.pdstates")["optimizer"])
            for _ in range(3):
                (loss := (layers(paddle.to_tensor(X, dtype)) - 1).square().mean()).backward()
                optimizer.step()
                optimizer.clear_grad()
                losses.append(loss.item())
        np.testing.assert_allclose(losses, expected[folder], rtol=2e-4, err_msg=folder)


def read():
    import paddle

    expected, static = np.load("expected.npz"), paddle.static
    read_dynamic(paddle, expected)
    paddle.enable_static()
    for name, main, train in recurrent_programs(paddle):
        static.load(main, name)
        np.testing.assert_allclose(train(), expected[name], rtol=2e-4, err_msg=name)

    def set_state(folder, main, _):
        # Paddle warns of each entry that it does not know.
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            static.set_program_state(main, static.load_program_state(f"{folder}/m"))

    loads = [lambda folder, main, executor: static.load(main, f"{folder}/m", executor), set_state]
    if not paddle.framework.in_pir_mode():
        static.load(main := mixed_precision(paddle)[0], "mixed")
        state = {name: np.array(each).item() for name, each in main.state_dict().items()}
        found = state["w"], state["w_fp32_master_0"], state["w_fp32_master_0_moment1_0"]
        np.testing.assert_allclose(found, [1, 1 - 1e-5, 0.1], rtol=2e-7)
        loads += [
            lambda folder, main, _: main.set_state_dict(paddle.load(f"{folder}/program.state")),
            lambda folder, main, executor: static.load(main, f"{folder}/each", executor),
            lambda folder, main, executor: paddle.distributed.io.load_persistables(
                executor, folder, main, "all"
            ),
        ]
    for index, load in enumerate(loads):
        # The rate that counts is the one in the file.
        for folder, main, executor, _, _, train in programs(paddle, 9.0):
            load(folder, main, executor)
            np.testing.assert_allclose(
                train(), expected[folder], rtol=2e-4, err_msg=f"{folder}, load {index}"
            )


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oarlock")
    subprocess.run([sys.executable, "-m", "oarlock", "script", __file__, "write"], cwd=folder, check=True)
    return folder


@pytest.mark.skipif(importlib.util.find_spec("paddle") is None, reason="needs Paddle")
@pytest.mark.parametrize("flag", ["1", "0"], ids=["pir", "legacy"])
def test_paddle_resumes_from_what_a_script_saved(written, flag):
    environment = os.environ | {"FLAGS_enable_pir_api": flag}
    command = [sys.executable, __file__, "read"]
    done = subprocess.run(command, cwd=written, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]]()
