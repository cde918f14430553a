"""The samples do what they promise."""

import train_digits

from oarlock import static


def test_digits_reach_96_percent_on_held_out_images(place, mode):
    assert train_digits.train(place, mode) >= 0.96


def test_every_op_of_the_digits_training_step_is_compiled(place):
    programs = train_digits.build_programs()
    plan = static.plan(programs.main, place, fetch_list=[programs.loss])
    assert plan.uncompiled == []
