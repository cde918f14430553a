"""`ctc_loss` against a sum over every alignment."""

import itertools

import numpy as np
import pytest

from oarlock import nn, static

# A plain label, a repeat that just fits, one that does not, an empty label, and no time at all.
LABELS = np.array([[1, 2, 1], [2, 2, -7], [1, 1, 99], [5, 5, 5], [0, 0, 0]], "int32")
DURATIONS, LENGTHS = np.array([4, 3, 2, 3, 0]), np.array([3, 2, 2, 0, 0])
LOGITS = np.random.default_rng(0).normal(size=(4, 5, 3))
FEED = {"logits": LOGITS, "labels": LABELS, "durations": DURATIONS, "lengths": LENGTHS}


def enumerated(logits, label):
    """The loss of one sequence and its gradient."""
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    total, visits, steps = 0, np.zeros_like(logits), np.arange(len(logits))
    for path in itertools.product(range(3), repeat=len(logits)):
        if [symbol for symbol, _ in itertools.groupby(path) if symbol] == list(label):
            total += (chance := chances[steps, list(path)].prod())
            visits[steps, list(path)] += chance
    return (-np.log(total), chances - visits / total) if total else (0, 0)


def build(**options):
    logits = static.data("logits", [None, None, 3], "float64")
    logits.stop_gradient = False
    integers = [static.data(name, [None] * FEED[name].ndim, FEED[name].dtype) for name in list(FEED)[1:]]
    loss = nn.CTCLoss(**options)(logits, *integers)
    return [loss, *static.gradients(loss, logits)]


def test_losses_and_gradients_whatever_the_padding_holds(executor):
    padded, losses, slopes = LOGITS.copy(), np.zeros(5), np.zeros_like(LOGITS)
    for row, (duration, length) in enumerate(zip(DURATIONS, LENGTHS, strict=True)):
        padded[duration:, row] = np.nan
        losses[row], slopes[:duration, row] = enumerated(LOGITS[:duration, row], LABELS[row, :length])
    fetches = build(reduction="none")
    found = executor.run(feed=FEED | {"logits": padded}, fetch_list=fetches)
    np.testing.assert_allclose(found[0], losses, atol=1e-12)
    np.testing.assert_allclose(found[1], slopes, atol=1e-12)

    for name, bad, message in [
        ("durations", DURATIONS + 1, "an input length must be"),
        ("lengths", LENGTHS - 1, "a label length must be"),
        ("labels", LABELS + 1, "a label must be one of the classes"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            executor.run(feed=FEED | {name: bad}, fetch_list=fetches)


@pytest.mark.parametrize(("zero_infinity", "expected"), [(False, np.inf), (True, 0)])
def test_a_label_with_a_class_that_cannot_happen(zero_infinity, expected):
    logits = np.where(np.arange(3) == 1, -np.inf, LOGITS)
    fetches = build(reduction="none", zero_infinity=zero_infinity)
    losses, slopes = static.Executor(mode="reference").run(feed=FEED | {"logits": logits}, fetch_list=fetches)
    assert losses[0] == expected and not slopes[:, 0].any()
    np.testing.assert_allclose(slopes[:3, 1], enumerated(logits[:3, 1], [2, 2])[1], atol=1e-12)


def test_the_mean_of_labels_that_are_all_empty():
    feed = FEED | {"labels": LABELS[:, :0], "lengths": LENGTHS * 0}
    loss, _ = static.Executor(mode="reference").run(feed=feed, fetch_list=build())
    assert loss == pytest.approx(
        np.mean([enumerated(LOGITS[:n, row], [])[0] for row, n in enumerate(DURATIONS)])
    )


def test_a_training_step_is_one_native_call():
    plan = static.plan(static.default_main_program(), "cpu", build())
    assert plan.uncompiled == [] and len(plan.steps) == 1
