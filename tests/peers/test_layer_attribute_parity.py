"""The members of Paddle's layers that models read, replace or inherit."""

import inspect

import numpy as np
import pytest

import oarlock
from oarlock.scripts import resnet
from support.parity import paddle

SETTINGS = {
    "Conv2D": ((4, 6, 3, 2, 1), "_in_channels _out_channels _kernel_size _stride _padding _dilation _groups"),
    "Conv1DTranspose": ((4, 6, 3), "_kernel_size output_padding _data_format _param_attr _bias_attr"),
    "Embedding": ((5, 4, -1), "_num_embeddings _embedding_dim _padding_idx _sparse _weight_attr"),
    "BatchNorm2D": ((4, 0.5), "_num_features _momentum _epsilon _data_format _use_global_stats _name"),
    "BatchNorm": ((4, "relu"), "_act _momentum _data_layout _use_global_stats _param_attr"),
    "LayerNorm": ((4,), "_normalized_shape _epsilon _weight_attr _bias_attr"),
    "GroupNorm": ((2, 4), "_num_groups _num_channels"),
    "AdaptiveAvgPool1D": ((2,), "output_size"),
    "AdaptiveAvgPool2D": ((2,), "_output_size _data_format _name"),
    "MaxPool1D": ((3, 2), "kernel_size stride padding return_mask"),
    "AvgPool2D": ((3, 2), "ksize stride padding ceil_mode exclusive divisor data_format"),
    "Upsample": ((None, 2), "size scale_factor mode align_corners"),
    "Flatten": ((), "start_axis stop_axis"),
}


@pytest.fixture(autouse=True)
def dynamic_paddle():
    with paddle.base.dygraph.guard():
        yield


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_have_paddles_names_and_values(name):
    arguments, settings = SETTINGS[name]
    ours, theirs = (getattr(each.nn, name)(*arguments) for each in (oarlock, paddle))
    for setting in settings.split():
        assert getattr(ours, setting) == getattr(theirs, setting), setting


@pytest.mark.parametrize(
    ("block", "options"), [("BasicBlock", {}), ("BottleneckBlock", {"groups": 2, "width": 8})]
)
def test_resnet_has_paddles_members_and_results(block, options):
    ours, theirs = (
        each.ResNet(getattr(each, block), 18, num_classes=3, **options)
        for each in (resnet, inspect.getmodule(paddle.vision.models.ResNet))
    )
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.set_state_dict({name: each.numpy() for name, each in theirs.state_dict().items()})
    ours.eval(), theirs.eval()
    images = np.random.default_rng(0).normal(size=(1, 3, 33, 33)).astype("float32")
    scores = ours(oarlock.to_tensor(images))
    (result,) = oarlock.static.Executor(mode="reference").run(fetch_list=[scores])
    np.testing.assert_allclose(result, theirs(paddle.to_tensor(images)).numpy(), rtol=1e-3, atol=1e-3)
