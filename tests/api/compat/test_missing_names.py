"""Asking for a name that Oarlock lacks says whether Paddle has it."""

import copy
import re
import subprocess
import sys

import pytest

import oarlock
from oarlock import static


def only_in_paddle(name):
    return re.escape(f"Paddle has {name}, but Oarlock does not; docs/paddle.md")


@pytest.mark.parametrize(
    "path",
    [
        "fft",
        "nn.RNNTLoss",
        "nn.functional.rnnt_loss",
        "nn.initializer.lazy_init",
        "static.IpuStrategy",
        "static.nn.nce",
        "optimizer.LBFGS",
        "optimizer.lr.noam_decay",
        "device.Stream",
        "profiler.export_protobuf",
        "utils.cpp_extension",
        "utils.unique_name.generate_with_ignorable_key",
    ],
)
def test_a_paddle_name_that_is_lacking_says_so(path):
    owner, _, name = f"oarlock.{path}".rpartition(".")
    with pytest.raises(AttributeError, match=only_in_paddle(f"paddle.{path}")):
        eval(f"oarlock.{path}")
    with pytest.raises(ImportError, match=only_in_paddle(f"paddle.{path}")):
        exec(f"from {owner} import {name}")
    assert not hasattr(eval(owner), name)


@pytest.mark.parametrize("statement", ["import oarlock.audio", "from oarlock.audio.features import MFCC"])
def test_importing_a_paddle_module_that_is_lacking_says_so(statement):
    with pytest.raises(ModuleNotFoundError, match=only_in_paddle("paddle.audio")):
        exec(statement)


def test_a_method_that_is_lacking_says_so():
    x = static.data("x", [2, 2])
    with pytest.raises(AttributeError, match=only_in_paddle("Tensor.cholesky")):
        x.cholesky()
    with pytest.raises(AttributeError, match="did you mean 'reshape'"):
        x.reshap([4])
    assert not hasattr(x, "cholesky")
    assert copy.copy(x).reshape([4]).shape == [4]


def test_a_name_that_paddle_lacks_too_gets_the_nearest_spelling():
    with pytest.raises(
        AttributeError, match=r"'oarlock.nn' has no attribute 'Lineer' \(did you mean 'Linear'"
    ):
        oarlock.nn.Lineer  # noqa: B018
    with pytest.raises(ImportError, match="did you mean 'L2Decay'"):
        exec("from oarlock.regularizer import L2decay")
    with pytest.raises(ModuleNotFoundError, match=r"No module named 'oarlock\.nothing'"):
        exec("import oarlock.nothing")


def test_importing_oarlock_reads_no_names_and_no_safetensors():
    script = (
        "import sys, oarlock.compat.missing\n"
        "print(oarlock.compat.missing.paddle_names.cache_info().misses, 'safetensors' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "False"]
