"""The convolutional sample does what it promises. The photograph's is in peers/test_resnet.py."""

import pytest
import train_digits_convolution

from oarlock import static


def test_digits_reach_98_percent_on_held_out_images(place):
    assert train_digits_convolution.train(place) >= 0.98


def test_every_op_of_the_training_step_is_compiled(place):
    programs = train_digits_convolution.build_programs()
    assert static.plan(programs.main, place, fetch_list=[programs.loss]).uncompiled == []


@pytest.mark.parametrize(("precision", "level"), [("bfloat16", "O1"), ("float16", "O2")])
def test_digits_reach_98_percent_in_mixed_precision(precision, level):
    """The simulated place rounds the operands on any processor."""
    assert train_digits_convolution.train("simulated", precision=precision, level=level) >= 0.98
