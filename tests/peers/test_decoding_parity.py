"""CTC, beam search and tensor arrays under Paddle and under Oarlock."""

import importlib

import numpy as np
import pytest

from oarlock import static
from support.parity import assert_same

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(7, 4, 5)).astype("float32")
STATE, TABLE, WEIGHT = (RANDOM.normal(size=shape).astype("float32") for shape in [(3, 4), (6, 4), (4, 6)])


@pytest.fixture
def executor():
    """The other tests cross these functions with places and modes."""
    return static.Executor(mode="reference")


@pytest.mark.parametrize("options", [{}, {"reduction": "none", "blank": 4, "norm_by_times": True}])
def test_ctc_loss(executor, options):
    def script(p, tensor):
        x, labels = tensor(LOGITS), tensor([[1, 2, 2], [3, 3, 3], [2, 1, 0], [1, 1, 1]], "int32")
        loss = p.nn.functional.ctc_loss(x, labels, tensor([7, 5, 4, 4]), tensor([3, 3, 2, 3]), **options)
        return [loss, *p.static.gradients(loss, x)]

    assert_same(executor, script, atol=1e-5)


@pytest.mark.parametrize(("end", "time_major"), [(1, False), (4, True)])
def test_beam_search(executor, end, time_major):
    def script(p, tensor):
        table, weight, decoder = tensor(TABLE), tensor(WEIGHT), p.nn.BeamSearchDecoder
        context = decoder.tile_beam_merge_with_batch(tensor(STATE[::-1]), 3)

        def cell(x, state, context):
            new = p.tanh(x + state * context)
            return new, new

        search = decoder(
            cell, 0, end, 3, lambda ids: p.nn.functional.embedding(ids, table), lambda h: h @ weight
        )
        ids, states, lengths = p.nn.dynamic_decode(
            search, tensor(STATE), 5, time_major, is_test=True, return_length=True, context=context
        )
        return [ids, lengths, *states]

    assert_same(executor, script, atol=1e-5)


@pytest.mark.parametrize("impute_finished", [False, True])
def test_a_decoder_of_the_users(executor, impute_finished):
    def script(p, tensor):
        ends = tensor([0, 3, 1])

        class Doubling(importlib.import_module(f"{p.__name__}.nn.decode").Decoder):
            def initialize(self, inits):
                return inits + 1, inits, ends < 0

            def step(self, time, inputs, states):
                return states + inputs, states * 2, inputs - 1, ends == time

        return list(p.nn.dynamic_decode(Doubling(), tensor(STATE), None, False, impute_finished, False, True))

    assert_same(executor, script)


def test_gather_tree(executor):
    ids, parents = RANDOM.integers(9, size=(5, 2, 3)), RANDOM.integers(3, size=(5, 2, 3))
    assert_same(executor, lambda p, tensor: [p.nn.functional.gather_tree(tensor(ids), tensor(parents))])


@pytest.mark.parametrize("use_stack", [False, True])
def test_an_array_that_a_loop_fills(executor, use_stack):
    def script(p, tensor):
        arrays, first = p.tensor, p.zeros([1], "int64")
        array = arrays.array_write(tensor(STATE), first)

        def body(i):
            arrays.array_write(p.sin(arrays.array_read(array, i)), i + 1, array)
            return [i + 1]

        p.static.nn.while_loop(lambda i: i < 3, body, [first])
        return [*arrays.manipulation.tensor_array_to_tensor(array, 1, use_stack), arrays.array_length(array)]

    assert_same(executor, script)
