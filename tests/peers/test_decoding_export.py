"""CTC, beam search and tensor arrays, exported to ONNX and run by ONNX Runtime."""

import numpy as np
import pytest

onnxruntime = pytest.importorskip("onnxruntime")

import oarlock  # noqa: E402
from oarlock import nn, static  # noqa: E402
from oarlock.tensor import array_length, array_read, array_write  # noqa: E402

RANDOM = np.random.default_rng(0)


def ctc_loss(x):
    labels, durations, lengths = map(oarlock.to_tensor, ([[1, 1], [2, 0]], [3, 2], [2, 1]))
    loss = nn.functional.ctc_loss(oarlock.stack([x, -x], 1), labels, durations, lengths)
    return [loss, *static.gradients(loss, x)]


def beam_search(x):
    table = oarlock.to_tensor(RANDOM.standard_normal((4, 4), "float32"))
    search = nn.BeamSearchDecoder(
        lambda inputs, state: [oarlock.tanh(inputs + state)] * 2,
        start_token=0,
        end_token=1,
        beam_size=2,
        embedding_fn=lambda ids: nn.functional.embedding(ids, table),
    )
    ids, states, lengths = nn.dynamic_decode(search, x, 4, return_length=True)
    return [ids, states.log_probs, lengths]


def array_written_in_a_branch_of_a_loop(x):
    array = array_write(x[0], 0)

    def body(i):
        def append():
            array_write(array_read(array, array_length(array) - 1) * x[i], array_length(array), array)

        static.nn.cond(i % 2 == 0, append)
        return [i + 1]

    static.nn.while_loop(lambda i: i < oarlock.shape(x)[0] - 3, body, [0])
    return [rows := oarlock.stack(array), *static.gradients(rows.sum(), x)]


@pytest.mark.parametrize("model", [ctc_loss, beam_search, array_written_in_a_branch_of_a_loop])
def test_an_export_agrees_with_the_program(model, tmp_path):
    (x := static.data("x", [None, 4])).stop_gradient = False
    fetches = model(x)
    oarlock.onnx.export(tmp_path / "model.onnx", [x], fetches)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (3, 6):
        feed = {"x": RANDOM.standard_normal((rows, 4), "float32")}
        expected = static.Executor(mode="reference").run(feed=feed, fetch_list=fetches)
        for actual, wanted in zip(session.run(None, feed), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)
