"""Training resumes from Paddle's checkpoints with Paddle's numbers, and its models are served alike.

Run as a script, this writes the files. That needs a process of its own for each of Paddle's two modes.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oarlock
from oarlock import static

X = np.random.default_rng(0).standard_normal((6, 3), "float32")
OPTIMIZERS = {
    "Adam": dict(amsgrad=True),
    **{name: {} for name in ("AdamW", "Adamax", "Lamb", "Momentum", "Adagrad", "Adadelta", "RMSProp")},
}


def network(p):
    def named(name):
        return dict(weight_attr=p.ParamAttr(f"{name}.w"), bias_attr=p.ParamAttr(f"{name}.b"))

    return p.nn.Sequential(
        p.nn.Linear(3, 4, **named("first")), p.nn.ReLU(), p.nn.Linear(4, 2, **named("last"))
    )


def build(p, optimizer):
    loss = p.mean(p.square(network(p)(p.static.data("x", [None, 3]))))
    optimizer.minimize(loss)
    executor = p.static.Executor(p.CPUPlace())
    executor.run(p.static.default_startup_program())
    return lambda: [executor.run(feed={"x": X}, fetch_list=[loss])[0] for _ in range(4)]


def serve(p, folder):
    (model,) = (path for path in folder.glob("served.*") if path.suffix in (".json", ".pdmodel"))
    config = p.inference.Config(str(model), str(folder / "served.pdiparams"))
    config.disable_gpu()
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    predictor = p.inference.create_predictor(config)
    source = predictor.get_input_handle(*predictor.get_input_names())
    source.reshape([6, 3])
    source.copy_from_cpu(X)
    predictor.run()
    result = predictor.get_output_handle(*predictor.get_output_names())
    described = [*predictor.get_input_names(), *predictor.get_output_names(), *result.shape()]
    return result.copy_to_cpu(), str([*described, result.type().name, result.lod()])


def write_files(folder):
    import paddle

    expected, layer = {}, network(paddle)
    with paddle.utils.unique_name.guard():
        optimizer = paddle.optimizer.Adam(
            paddle.optimizer.lr.StepDecay(0.1, 1, 0.5), parameters=layer.parameters()
        )
        for step in range(6):
            if step == 2:
                optimizer._learning_rate.step()
                paddle.save(layer.state_dict(), str(folder / "dynamic.pdparams"))
                paddle.save(optimizer.state_dict(), str(folder / "dynamic.pdopt"))
            (loss := layer(paddle.to_tensor(X)).square().mean()).backward()
            optimizer.step()
            optimizer.clear_grad()
            expected["dynamic"] = [*expected.get("dynamic", [])[-3:], loss.item()]
    paddle.save({"epoch": 3, "half": [paddle.to_tensor([1.5, -2], "bfloat16")]}, str(folder / "nested"), 2)
    paddle.enable_static()
    for index, (name, options) in enumerate([*OPTIMIZERS.items(), ("served", None)]):
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            if options is not None:
                train = build(paddle, getattr(paddle.optimizer, name)(0.05, **options))
                train()
                paddle.static.save(main, str(folder / name), protocol=2 + index % 3)
                expected[name] = train()
                continue
            scores = network(paddle)(x := paddle.static.data("x", [None, 3]))
            (executor := paddle.static.Executor(paddle.CPUPlace())).run(startup)
            paddle.static.save_inference_model(str(folder / name), [x], [scores], executor)
    expected["scores"], expected["described"] = serve(paddle, folder)
    np.savez(folder / "expected.npz", **expected)


@pytest.fixture(scope="module", params=["1", "0"], ids=["pir", "legacy"])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    environment = os.environ | {"FLAGS_enable_pir_api": request.param}
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True)
    return folder, dict(np.load(folder / "expected.npz"))


def test_what_paddle_wrote(written):
    folder, expected = written
    for name, options in [*OPTIMIZERS.items(), ("dynamic", None)]:
        with (
            static.program_guard(main := static.Program(), static.Program()),
            static.scope_guard(static.Scope()),
            oarlock.utils.unique_name.guard(),
        ):
            # The rate that counts is the one in the file.
            if options is None:
                train = build(oarlock, oarlock.optimizer.Adam(oarlock.optimizer.lr.StepDecay(9.0, 1, 0.5)))
            else:
                train = build(oarlock, getattr(oarlock.optimizer, name)(9.0, **options))
            static.load(main, folder / name)
            np.testing.assert_allclose(train(), expected[name], rtol=1e-4, err_msg=name)

    nested = oarlock.load(folder / "nested")
    assert (nested["epoch"], nested["half"][0].tolist()) == (3, [1.5, -2])
    assert nested["half"][0].dtype == oarlock.bfloat16

    scores, described = serve(oarlock, folder)
    np.testing.assert_allclose(scores, expected["scores"], rtol=1e-5, atol=1e-6)
    assert described == expected["described"]

    result = network(oarlock)(static.data("x", [None, 3]))
    static.load(static.default_main_program(), folder / "served")
    (scores,) = static.Executor().run(feed={"x": X}, fetch_list=[result])
    np.testing.assert_allclose(scores, expected["scores"], rtol=1e-5, atol=1e-6)


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
