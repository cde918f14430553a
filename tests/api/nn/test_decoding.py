"""Beam search against a search written on Python lists."""

import numpy as np
import pytest

import oarlock
from oarlock import nn, static

RANDOM = np.random.default_rng(3)
TABLE, WEIGHT, STATES = (RANDOM.normal(size=shape) for shape in [(5, 4), (4, 5), (3, 4)])
START, END, BEAMS, STEPS = 0, 2, 3, 6


def searched(state, weight, steps):
    """Each beam as (score, ids, state), from the best."""
    beams = [(0, [START], state)]
    for _ in range(steps):
        longer = []
        for score, ids, old in beams:
            new = np.tanh(TABLE[ids[-1]] + old)
            added = new @ weight - np.log(np.exp(new @ weight).sum())
            choices = [(END, 0)] if ids[-1] == END else enumerate(added)
            longer += [(score + more, [*ids, token], new) for token, more in choices]
        beams = sorted(longer, key=lambda beam: -beam[0])[:BEAMS]
    return beams


def test_ids_lengths_scores_and_their_gradient(executor):
    states, weight = static.data("states", [None, 4], "float64"), static.data("weight", [4, 5], "float64")
    weight.stop_gradient = False

    def cell(x, state):
        return (oarlock.tanh(x + state),) * 2

    def embed(ids):
        return nn.functional.embedding(ids, TABLE)

    search = nn.BeamSearchDecoder(cell, START, END, BEAMS, embed, lambda outputs: outputs @ weight)
    ids, last, lengths = nn.dynamic_decode(search, states, STEPS - 1, return_length=True)
    fetches = [ids, lengths, last.log_probs, *static.gradients(last.log_probs, weight)]
    ids, lengths, scores, slope = executor.run(feed={"states": STATES, "weight": WEIGHT}, fetch_list=fetches)

    def field(number, weight=WEIGHT):
        return np.array([[beam[number] for beam in searched(each, weight, STEPS)] for each in STATES])

    expected = field(1)[..., 1:]
    assert 0 < (expected[..., -1] == END).sum() < expected[..., -1].size
    np.testing.assert_array_equal(ids, expected.transpose(0, 2, 1))
    np.testing.assert_array_equal(lengths, np.minimum((expected != END).sum(2) + 1, STEPS))
    np.testing.assert_allclose(scores, field(0))
    along = np.cos(np.arange(20).reshape(4, 5))
    change = (field(0, WEIGHT + 1e-6 * along) - field(0, WEIGHT - 1e-6 * along)).sum() / 2e-6
    assert (slope * along).sum() == pytest.approx(change, rel=1e-5)


@pytest.mark.parametrize("parent", [-1, 2])
def test_gather_tree_refuses_a_parent_that_is_no_beam(executor, parent):
    parents = static.data("parents", [2, 1, 2], "int64")
    sequences = nn.functional.gather_tree(np.ones((2, 1, 2), "int64"), parents)
    with pytest.raises((IndexError, ValueError), match=str(parent)):
        executor.run(feed={"parents": np.array([[[0, 0]], [[1, parent]]])}, fetch_list=[sequences])
