"""The recommender sample does what it promises."""

import train_recommender

from oarlock import static


def test_it_ranks_held_out_clicks_far_better_than_chance(place):
    assert train_recommender.train(place, rows=5000, steps=150) > 0.85


def test_its_step_is_one_compiled_segment_that_holds_no_second_table(place):
    programs = train_recommender.build_programs()
    shapes = {"ids": (train_recommender.BATCH_SIZE, 2), "clicked": (train_recommender.BATCH_SIZE,)}
    plan = static.plan(programs.main, place, [programs.loss], shapes, strict=True)
    assert (plan.uncompiled, len(plan.segments)) == ([], 1)
    table_bytes = train_recommender.ROWS * train_recommender.WIDTH * 4
    # The table and its two moments.
    assert 3 * table_bytes < plan.peak_bytes < 3.1 * table_bytes
