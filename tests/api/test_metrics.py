"""`static.auc` and the metric classes, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics as reference

import oarlock
from oarlock import metric, static


def batches(sizes=(40, 25, 33, 40)):
    generator = np.random.default_rng(0)
    for size in sizes:
        chance = generator.random(size).astype("float32")
        chance[:2] = 0, 1
        label = (generator.random((size, 1)) < chance[:, None]).astype("int64")
        yield {"scores": np.stack([1 - chance, chance], 1), "label": label}


def area(feeds, thresholds):
    scores, label = (np.concatenate([feed[name] for feed in feeds]) for name in ("scores", "label"))
    return reference.roc_auc_score(label, np.floor(scores[:, 1] * np.float32(thresholds)))


def inputs():
    return static.data("scores", [None, 2]), static.data("label", [None, 1], "int64")


@pytest.mark.parametrize(("thresholds", "steps"), [(4095, 1), (10, 3), (40, 0)])
def test_auc_over_all_runs_and_over_a_window(executor, thresholds, steps):
    overall, recent, _ = static.auc(*inputs(), num_thresholds=thresholds, slide_steps=steps)
    executor.run(static.default_startup_program())
    feeds = list(batches())
    for count, feed in enumerate(feeds, 1):
        expected = [area(feeds[:count], thresholds), area(feeds[:count][-steps:], thresholds)]
        np.testing.assert_allclose(executor.run(feed=feed, fetch_list=[overall, recent]), expected, 1e-12)


def test_auc_is_compiled_and_stays_on_the_device():
    fetches = list(static.auc(*inputs(), slide_steps=2)[:2])
    assert "not compiled: none" in str(
        static.plan(static.default_main_program(), "gpu", fetches, strict=True)
    )


def test_a_test_clone_shares_the_counts_which_a_script_can_zero():
    overall, _, state = static.auc(*inputs(), num_thresholds=50)
    test_program = static.default_main_program().clone(for_test=True)
    executor, (first, second, third, _) = static.Executor(oarlock.SimulatedPlace(0), "reference"), batches()
    executor.run(static.default_startup_program())
    executor.run(feed=first)
    np.testing.assert_allclose(executor.run(test_program, second, [overall]), area([first, second], 50))
    for number, variable in enumerate(state):
        held = static.global_scope().find_var(f"_generated_var_{number}").get_tensor()
        held.set(np.zeros(variable.shape, "int64"), executor.place)
    np.testing.assert_allclose(executor.run(test_program, third, [overall]), area([third], 50))


def test_auc_at_the_edges(executor):
    overall, _, state = static.auc(static.data("p", [None, 1]), static.data("y", [None], "int64"))
    executor.run(static.default_startup_program())

    def run(chances, labels):
        feed = {"p": np.float32(chances).reshape(-1, 1), "y": np.int64(labels)}
        return executor.run(feed=feed, fetch_list=[overall])

    assert run([], []) == run([0.5, 0.9], [1, -1]) == [0]
    for bad in (1.0001, -1e-9, np.nan):
        with pytest.raises((ValueError, IndexError), match="not from 0 to 1"):
            run([0.1, bad], [0, 0])
    with pytest.raises(ValueError, match="a label for each row"):
        run([0.1, 0.2], [0])
    assert np.array(state[3].get_value()).sum() == 0
    assert run([0.5, 0.1], [0, 0]) == [0.75]


def test_accuracy_in_a_program_and_on_arrays(executor):
    generator = np.random.default_rng(1)
    scores, label = generator.normal(size=(30, 5)).astype("float32"), generator.integers(0, 5, 30)
    accuracy = metric.Accuracy(topk=(1, 3))
    ranks = accuracy.compute(static.data("scores", [None, 5]), static.data("label", [None, 1], "int64"))
    (fetched,) = executor.run(feed={"scores": scores, "label": label[:, None]}, fetch_list=[ranks])
    for each in (fetched, accuracy.compute(scores, label), accuracy.compute(scores, np.eye(5)[label])):
        np.testing.assert_array_equal(
            each, np.float32(np.argsort(-scores)[:, :3] == label[:, None]), strict=True
        )

    def expected(rows):
        return [
            reference.top_k_accuracy_score(label[rows], scores[rows], k=k, labels=range(5)) for k in (1, 3)
        ]

    assert accuracy.update(fetched[:10]) == expected(slice(10))
    accuracy.update(fetched[10:])
    assert accuracy.accumulate() == expected(slice(30))
    assert accuracy.name() == ["acc_top1", "acc_top3"]
    accuracy.reset()
    assert accuracy.accumulate() == [0, 0]


def test_accuracy_ranks_the_first_of_equals_higher_and_never_counts_a_nan():
    scores = np.array([[1, 1, 0], [np.nan, 5, 0], [np.nan, 0, 0]])
    np.testing.assert_array_equal(metric.Accuracy((2,)).compute(scores, [1, 1, 0]), [[0, 1], [0, 1], [0, 0]])


def test_precision_recall_and_auc_add_up_batches():
    precision, recall, auc, feeds = metric.Precision(), metric.Recall(), metric.Auc(), list(batches())
    for feed in feeds:
        auc.update(*auc.compute(feed["scores"], feed["label"]))
        for each in (precision, recall):
            each.update(preds=feed["scores"][:, 1:], labels=feed["label"])
    scores, label = (np.concatenate([feed[name] for feed in feeds]) for name in ("scores", "label"))
    assert precision.accumulate() == reference.precision_score(label, scores[:, 1] >= 0.5)
    assert recall.accumulate() == reference.recall_score(label, scores[:, 1] >= 0.5)
    assert auc.accumulate() == pytest.approx(area(feeds, 4095), 1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: static.auc(*inputs(), curve="PR"), NotImplementedError, "only curve='ROC'"),
        (lambda: static.auc(*inputs(), slide_steps=-1), ValueError, "slide_steps at least 0"),
        (lambda: static.auc(*reversed(inputs())), TypeError, "integer labels"),
        (lambda: static.auc(static.data("p", [4, 3]), inputs()[1]), ValueError, r"\[N, 2\]"),
        (lambda: metric.Accuracy().update(inputs()[0]), TypeError, "fetch it first"),
        (lambda: metric.Accuracy().compute(np.ones((3, 2)), [0, 1]), ValueError, "a label for each row"),
        (lambda: metric.Accuracy((0,)), ValueError, "at least 1"),
        (lambda: metric.Precision().update([0.1, 0.2], [1]), ValueError, "one label"),
        (lambda: metric.Recall().update([1.5], [1]), ValueError, "probabilities"),
        (lambda: metric.Auc().update([[0.5]], [2]), ValueError, "0 or 1"),
        (lambda: metric.Metric(), TypeError, "abstract"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
