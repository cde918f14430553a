"""Mixed precision beside Paddle, apart from the rounding, since its CPU build has no float16 matmul."""

import inspect

import numpy as np
import pytest

import oarlock
from oarlock.distributed import fleet
from oarlock.static.amp.decorator import decorate_by_flags, decorate_by_level
from support.parity import paddle


def parameters(function):
    return [(name, each.default) for name, each in inspect.signature(function).parameters.items()]


@pytest.mark.parametrize(
    "path",
    [
        *(
            f"amp.{name}"
            for name in ("auto_cast", "autocast", "decorate", "GradScaler", "is_float16_supported")
        ),
        "static.amp.CustomOpLists",
        *(f"static.amp.bf16.{name}" for name in oarlock.static.amp.bf16.__all__),
    ],
)
def test_signatures(path):
    ours, theirs = oarlock, paddle
    for name in path.split("."):
        ours, theirs = getattr(ours, name), getattr(theirs, name)
    assert parameters(ours) == parameters(theirs)


def test_both_signatures_of_decorate():
    by_flags, by_level = paddle.static.amp.function_overload.Namespace.get_instance().function_map.values()
    assert parameters(decorate_by_flags) == parameters(by_flags)
    assert parameters(decorate_by_level) == [
        *(dict(parameters(by_level)) | {"init_loss_scaling": None}).items()
    ]


def test_default_lists_and_configs():
    assert oarlock.amp.white_list() == paddle.amp.white_list()
    assert oarlock.amp.black_list() == paddle.amp.black_list()
    theirs = paddle.distributed.fleet.DistributedStrategy().amp_configs
    assert fleet.DistributedStrategy().amp_configs == theirs | {
        "decr_ratio": pytest.approx(theirs["decr_ratio"])
    }


@pytest.mark.parametrize("options", [{}, {"use_pure_fp16": False}, {"decr_every_n_nan_or_inf": 3}])
def test_weights_and_scales_over_good_and_bad_steps(executor, options):
    def trained(p, executor):
        main, startup, static = p.static.Program(), p.static.Program(), p.static
        with static.scope_guard(static.Scope()):
            with static.program_guard(main, startup), p.utils.unique_name.guard():
                w = static.create_parameter([3], "float32", default_initializer=p.nn.initializer.Constant(1))
                trainer = static.amp.decorate(p.optimizer.Adam(0.1), incr_every_n_steps=2, **options)
                trainer.minimize(p.mean(w * w * static.data("x", [3], "float32")))
            executor.run(startup)
            fetches = [w, trainer.get_loss_scaling(), trainer.get_scaled_loss()]
            feeds = (np.float32([1, -2, np.inf if each == "1" else 3]) for each in "00100011110001")
            return [executor.run(main, {"x": each}, fetches) for each in feeds]

    with paddle.pir_utils.OldIrGuard():
        theirs = trained(paddle, paddle.static.Executor(paddle.CPUPlace()))
    for ours, expected in zip(trained(oarlock, executor), theirs, strict=True):
        np.testing.assert_allclose(np.hstack(ours), np.hstack(expected), rtol=1e-4)
