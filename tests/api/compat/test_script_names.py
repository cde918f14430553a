"""The small names that scripts open with, and those that are out of scope."""

import pkgutil

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.compat import out_of_scope
from oarlock.static.input_spec import InputSpec


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("oarlock.jit", "paddle.jit is for converting .* instead, call the layer on static.data"),
        ("import oarlock.dataset", "paddle.dataset is for downloading .* instead, .* io.Dataset"),
        ("from oarlock.distributed import ps", "paddle.distributed.ps is for parameter-server"),
        ("oarlock.fluid.dygraph", "paddle.fluid.dygraph is for dynamic-graph mode"),
        ("static.data('x', [1]).backward()", "Tensor.backward is for dynamic-graph .*minimize"),
        ("oarlock.optimizer.SGD().step()", "Optimizer.step is for dynamic-graph .*minimize"),
        ("static.Executor().train_from_dataset(dataset=None)", "train_from_dataset is .* io.DataLoader"),
    ],
)
def test_a_name_that_is_out_of_scope_says_what_to_use(source, message):
    with pytest.raises((AttributeError, ImportError, NotImplementedError), match=message):
        exec(source)


def test_nothing_that_oarlock_has_is_listed_as_out_of_scope():
    """`oarlock script` would hide it."""
    for name in out_of_scope.NAMES.keys() - {"disable_static"}:
        with pytest.raises(AttributeError):
            pkgutil.resolve_name(f"oarlock:{name}")


@pytest.mark.parametrize("decorator", [oarlock.no_grad, oarlock.no_grad()])
def test_no_grad_stops_gradients_and_leaves_parameters_trainable(decorator):
    x = static.data("x", [2])
    x.stop_gradient = False
    square = decorator(lambda value: value * value)
    with oarlock.no_grad():
        layer, doubled = oarlock.nn.Linear(2, 2), x * 2
    (gradient,) = static.gradients(x * (square(x) + square(x) + doubled), x)
    values = np.array([1, 3], "float32")
    (result,) = static.Executor(mode="reference").run(feed={"x": values}, fetch_list=[gradient])
    np.testing.assert_array_equal(result, 2 * values**2 + 2 * values)
    assert layer.weight.trainable


def test_run_check_leaves_the_default_program_alone(capsys):
    oarlock.utils.run_check()
    assert capsys.readouterr().out.startswith("Oarlock works on cpu.")
    assert not static.default_main_program().global_block().ops


def test_versions_are_compared_by_number():
    oarlock.utils.require_version("2.10", "3.3.1")
    with pytest.raises(RuntimeError, match=r"3\.10 or later is required"):
        oarlock.utils.require_version("3.10")
    with pytest.raises(RuntimeError, match=r"1\.8 to 2\.6"):
        oarlock.utils.require_version("1.8", "2.6")
    with pytest.raises(ValueError, match="'two'"):
        oarlock.utils.require_version("two")


def test_try_import_gives_the_module_or_the_callers_words():
    assert oarlock.utils.try_import("numpy") is np
    with pytest.raises(ImportError, match="get it"):
        oarlock.utils.try_import("no_such_module", "get it")


def test_an_input_spec_describes_a_feed():
    spec = InputSpec([None, 3], "int64", "ids")
    variable = static.data(spec.name, spec.shape, spec.dtype)
    assert (variable.shape, variable.dtype) == ([-1, 3], "int64")
    assert InputSpec.from_tensor(variable) == spec != InputSpec.from_numpy(np.zeros((2, 3), "int64"), "ids")
    with pytest.raises(ValueError, match=r"\[-2\]"):
        InputSpec([-2])


def test_devices_are_counted_and_waited_for(place):
    assert oarlock.device.cuda.device_count() == len(static.cuda_places())
    oarlock.device.synchronize(place)
    with pytest.raises(RuntimeError, match="GPU"):
        oarlock.device.cuda.synchronize(99)
