"""`oarlock script` runs a script as `python` does, with Oarlock as `paddle`."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from oarlock.command_line import main

OARLOCK = [sys.executable, "-m", "oarlock", "script"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder. Another `paddle` is installed, which must be neither used nor harmed."""
    (tmp_path / "installed" / "paddle").mkdir(parents=True)
    (tmp_path / "installed" / "paddle" / "__init__.py").write_text("origin = 'installed'")
    (tmp_path / "installed" / "paddle" / "fft.py").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(path, text):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(text if isinstance(text, bytes) else textwrap.dedent(text).encode())


def outcome(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def output_of(text):
    write("train.py", text)
    status, out, errors = outcome(*OARLOCK, "train.py")
    assert (status, errors) == (0, "")
    return out.splitlines()


def as_python_does(*words):
    expected = outcome(sys.executable, *words)
    assert outcome(*OARLOCK, *words) == expected
    return expected


SURROUNDINGS = """
    import atexit, pickle, sys, warnings
    class Point: pass
    print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()))
    warnings.warn("careful")
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point())))))
    sys.exit(7)
"""


def test_a_script_has_pythons_arguments_path_globals_warnings_and_status():
    write("tools/train.py", SURROUNDINGS)
    status, out, errors = as_python_does(
        "tools/train.py", "--", "--help", "--traceback", "--check", "-m", "é"
    )
    assert status == 7
    assert "<class '__main__.Point'>" in out
    assert "UserWarning: careful" in errors


def test_a_module_runs_as_under_python():
    write("tools/train.py", SURROUNDINGS)
    assert as_python_does("-m", "tools.train", "-h")[0] == 7


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("def step():\n    int('x')\ntry:\n    step()\nfinally:\n    open('nothing')\n", 1),
        ("print 'Python 2'\n", 1),
        ("import signal\nprint('begun')\nsignal.raise_signal(signal.SIGINT)\n", -signal.SIGINT),
    ],
    ids=["chained errors", "syntax", "Ctrl-C"],
)
def test_a_failure_is_reported_as_by_python(source, status):
    write("train.py", "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + source)
    assert as_python_does("train.py")[0] == status


@pytest.mark.parametrize(
    "source",
    ["\ufeffprint(ascii('损失'))\r\n".encode(), "# coding: gbk\nprint(ascii('损失'))".encode("gbk")],
    ids=["BOM and CRLF", "coding line"],
)
def test_a_script_is_decoded_as_by_python(source):
    assert output_of(source) == [ascii("损失")]


def test_paddles_modules_are_oarlocks_own():
    write("model.py", "import paddle.nn.functional as F")
    assert output_of("""
        import importlib.util, pickle, sys
        print(importlib.util.find_spec("paddle") is not None, importlib.util.find_spec("paddle.fft"))
        import paddle, paddle.base, paddle.fluid.layers, paddle.static.nn.control_flow, model, oarlock
        import paddle.distributed.fleet.base.role_maker as role_maker
        from paddle.distributed.parallel import ParallelEnv
        from paddle.fluid.data_feeder import DataFeeder
        from paddle.fluid.layers.nn import elementwise_mul, reshape
        from paddle.fluid.layers.tensor import concat
        from paddle.io.dataloader.collate import default_collate_fn
        from paddle.framework import ParamAttr, core, in_dynamic_mode
        from paddle.nn.layer import Conv2D, norm
        from paddle.nn.layer.common import Linear
        from paddle.optimizer.adam import Adam
        from paddle.static import *
        from paddle.static import InputSpec
        from paddle.tensor.manipulation import concat, reshape, tile
        from paddle.version import full_version

        assert paddle is oarlock and paddle.base is oarlock.fluid and model.F is oarlock.nn.functional
        assert role_maker.PaddleCloudRoleMaker is oarlock.distributed.fleet.PaddleCloudRoleMaker
        assert Linear is oarlock.nn.Linear and norm.LayerNorm is oarlock.nn.LayerNorm
        assert paddle.static.nn.control_flow.cond is nn.cond and Executor is oarlock.static.Executor
        assert paddle.nn.functional.loss.cross_entropy is model.F.cross_entropy
        assert pickle.loads(b"cpaddle.nn.layer.loss\\nMSELoss\\n.") is paddle.nn.loss.MSELoss
        aliased = [module for name, module in sys.modules.items() if name.startswith("paddle")]
        assert all(sys.modules[module.__spec__.name] is module for module in aliased)
        print({module.__name__.partition(".")[0] for module in aliased}, paddle.__version__, full_version)
        try:
            import paddle.fft
        except ModuleNotFoundError as error:
            print(error)
    """) == [
        "True None",
        "{'oarlock'} 3.3.1 3.3.1",
        "Paddle has paddle.fft, but Oarlock does not; docs/paddle.md lists what is covered",
    ]


def test_multiprocessing_children_have_the_alias_and_other_programs_do_not():
    assert output_of("""
        import multiprocessing, subprocess, sys
        import paddle

        def report(place):
            return paddle.__name__, isinstance(place, paddle.CPUPlace)

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.apply(report, [paddle.CPUPlace()]), flush=True)
            subprocess.run([sys.executable, "-c", "import paddle; print(paddle.origin)"])
    """) == ["oarlock True"] * 3 + ["installed"]


def test_what_is_out_of_scope_can_be_imported_and_raises_when_used():
    lines = output_of("""
        import paddle, paddle.dataset.mnist, paddle.vision.transforms as T
        from paddle.distributed import fleet
        from paddle.fluid.dygraph import Layer
        from paddle.jit import to_static

        class Net(Layer):
            pass

        assert not isinstance(3, paddle.DataParallel)
        uses = [Net, to_static, paddle.dataset.mnist.train, paddle.vision.datasets.MNIST, fleet.init_server]
        for use in [*uses, paddle.static.nn.sparse_embedding, paddle.disable_static, T.Compose]:
            try:
                use()
            except NotImplementedError as error:
                print(error)
    """)
    assert [line.partition(",")[0] for line in lines] == [
        "paddle.fluid.dygraph.Layer is for dynamic-graph mode",
        "paddle.jit.to_static is for converting dynamic graphs",
        "paddle.dataset.mnist.train is for downloading data sets and weights",
        "paddle.vision.datasets.MNIST is for downloading data sets and weights",
        "paddle.distributed.fleet.init_server is for parameter-server training",
        "paddle.static.nn.sparse_embedding is for parameter-server training",
        "paddle.disable_static is for dynamic-graph mode",
        "Paddle has paddle.vision.transforms",
    ]
    assert all("; instead, " in line for line in lines[:-1])


@pytest.mark.parametrize("options", [[], ["--check"]])
def test_a_missing_script_is_one_line(options, capsys):
    assert main(["script", *options, "nothing.py"]) == 1
    assert capsys.readouterr().err == "oarlock: error: nothing.py: No such file or directory\n"
    with pytest.raises(SystemExit, match="2"):
        main(["script", *options])
    assert "give a script" in capsys.readouterr().err
    assert all("_Alias" not in repr(finder) for finder in sys.meta_path)


# A line's comment is the start of what must be said of it, and nothing must be said of the others.
CHECKED = {
    "train.py": """
        import paddle as pd, numpy as np
        import paddle.fft  # Paddle has paddle.fft
        import paddle.nn.functional as F
        from paddle import fluid, static as S
        from paddle.nn import Linear, RNNTLoss as Loss  # Paddle has paddle.nn.RNNTLoss
        from paddle.linalg import *
        from paddle.fluid.layers import *
        from paddle.jit import to_static  # note: can be imported, but paddle.jit.to_static is for converting
        from tools.common import optimizers
        import tools.old

        open("ran", "w")
        layers = fluid.layers
        x = S.data("x", [None, 3])
        F.rnnt_loss(x)  # Paddle has paddle.nn.functional.rnnt_loss
        layers.While(x)  # Oarlock has no fluid.layers.While; instead, use layers.while_loop
        lod_reset(fc(x, 2, act=None))  # Oarlock has no fluid.layers.lod_reset; instead
        svd(norm(x))  # Paddle has paddle.linalg.svd
        optimizers.LBFGS()  # Paddle has paddle.optimizer.LBFGS
        pd.disable_static()  # paddle.disable_static is for dynamic-graph mode
        pd.dataset.mnist.train()  # paddle.dataset.mnist.train is for downloading
        pd.base.dygraph.guard()  # paddle.fluid.dygraph.guard is for dynamic-graph mode
        pd.distributed.ProcessMesh([0])  # paddle.distributed.ProcessMesh is for auto-parallel
        pd.to_tensor([1.0]).numpy()
        x.reshape([-1]).cholesky()  # Paddle has Tensor.cholesky
        Linear(
            3,
            out_feature=4,  # Oarlock's paddle.nn.Linear takes no argument 'out_feature' (did you mean 'out_f
        )
        S.Executor().run(fetch=[x])  # Oarlock's Executor.run takes no argument 'fetch'
        S.Executor().walk()  # Oarlock's Executor has no method 'walk'
        adam = pd.optimizer.Adam()
        adam.backward(x)
        adam.step()  # Optimizer.step is for dynamic-graph mode
        pd.optimizer.lr.StepDecay(0.1, 2).step()

        def train(executor, loss, F):
            F.anything(np.linalg.svd, [S.upper() for S in "ab"], pd.__version__.split("."))
            executor.train_from_dataset()  # Executor.train_from_dataset is for training from a file
            loss.backward()  # Tensor.backward is for dynamic-graph mode
            return late.Stream  # Paddle has paddle.device.Stream

        try:
            import paddle.device as late
        except ImportError:
            late = None

        class Net(pd.nn.Layer):
            S = None

            @to_static  # paddle.jit.to_static is for converting
            def forward(self):
                return S.nn.sparse_embedding  # paddle.static.nn.sparse_embedding is for parameter-server
    """,
    "tools/common.py": """
        from paddle import optimizer as optimizers
        from . import more
    """,
    "tools/more.py": """
        import paddle, tools.common
        paddle.Model()  # paddle.Model is for dynamic-graph mode
    """,
    "tools/old.py": """
        print "loss"  # Python cannot read this file
    """,
}


def test_check_lists_what_is_lacking_with_its_line_and_runs_nothing(folder):
    expected = []
    for path, text in CHECKED.items():
        write(path, text)
        comments = enumerate((line.partition("  # ")[2] for line in text.split("\n")), 1)
        expected += [f"{path}:{number}: {comment}" for number, comment in comments if comment]
    status, out, errors = outcome(*OARLOCK, "--check", "train.py")
    assert [line[: len(start)] for line, start in zip(out.splitlines(), expected, strict=False)] == expected
    assert (status, errors) == (1, f"oarlock: note: found {len(expected) - 1} problems in 4 files\n")
    assert not (folder / "ran").exists()


def test_check_passes_a_module_that_only_imports_what_is_out_of_scope():
    write("tools/train.py", "\ufeffimport paddle.jit\r\npaddle.enable_static()\r\n".encode())
    status, out, errors = outcome(*OARLOCK, "--check", "-m", "tools.train")
    assert (status, errors) == (0, "oarlock: note: found no problems in 1 file\n")
    assert out.startswith("tools/train.py:1: note: can be imported, but paddle.jit is for")


def test_marks_for_the_conversion_of_dynamic_graphs_change_nothing():
    assert output_of("""
        import paddle
        from paddle.jit import not_to_static

        with paddle.static.amp.fp16_guard():
            print(not_to_static(abs) is paddle.jit.not_to_static()(abs) is abs, paddle.ones([1]).dtype)
    """) == ["True float32"]


def test_paddles_resnet_can_be_subclassed():
    assert output_of("""
        import paddle
        from paddle.vision.models import resnet
        from paddle.vision.models.resnet import BasicBlock, resnet50

        class Trunk(resnet.ResNet):
            def __init__(self):
                super().__init__(BasicBlock, 18, num_classes=0, with_pool=False)

        print(Trunk()(paddle.static.data("x", [None, 3, 64, 64])).shape)
    """) == ["[-1, 512, 2, 2]"]
