"""What the ranks of `healthy` must have found."""

import functools

import numpy as np

from oarlock import static
from oarlock.kernels.cpu.runtime.threads import usable_cores
from support.ranks import cases, healthy
from support.ranks.launching import findings

COLLECTIVES = {"all_gather_rows", "all_reduce_start", "all_reduce_wait", "broadcast", "compare_weights"}


def check_all(folder, *hosts):
    """`hosts` says how many ranks each has."""
    by_part = findings(folder, ranks := sum(hosts))
    for name in cases.CASES:
        cases.assert_as_on_the_whole_batch(name, by_part[name])
    check_against_numpy(*by_part["sgd_float64"][-1])
    for results in (*by_part["collectives"], *by_part["collectives on a device"]):
        healthy.assert_collectives(results, ranks)
    check_between_steps(by_part["between steps"], hosts)
    check_reports(by_part["reports"], folder)
    check_overlap(by_part["overlap"])
    for early, updating in by_part["merged steps"]:
        assert COLLECTIVES.isdisjoint(early) and COLLECTIVES - updating == {"all_gather_rows"}
    check_later_weights(by_part["later weights"])
    for after_set, after_load, after_rate in (*by_part["differences"], *by_part["differences on a device"]):
        assert all("different values for 'fc_0.b_0'" in each for each in (after_set, after_load))
        assert "rank 0 has the learning rate 0.25 and rank 1 has 0.5" in after_rate
    for errors in (*by_part["optimizer differences"], *by_part["optimizer differences on a device"]):
        of_table, of_weight, of_stored_rate, of_fed_rate = errors
        assert "different values for 'embedding_0.w_0_moment1" in of_table
        assert "different values for 'fc_0.w_0_moment1" in of_weight
        assert "rank 0 has the learning rate 0.25 and rank 1 has 0.5" in of_stored_rate
        assert "rank 0 has the learning rate 0.25 and rank 1 has 0.75" in of_fed_rate
    check_short_messages(*zip(*by_part["short messages"], strict=True), hosts)
    for before, after in by_part["branch"]:
        np.testing.assert_equal((before, after), by_part["branch"][0])
        assert all((before[name] != after[name]).any() for name in before if "learning_rate" not in name)
    check_resuming(by_part["unbroken"], by_part["all"], by_part["first"])


def check_short_messages(collectives, between_steps, trained, later_weights, hosts):
    for results in collectives:
        healthy.assert_collectives(results, len(collectives))
    check_between_steps(between_steps, hosts)
    cases.assert_as_on_the_whole_batch("sparse_lazy_adam_uneven", trained)
    check_later_weights(later_weights)


def check_against_numpy(before, after):
    weight, bias = before["fc_0.w_0"], before["fc_0.b_0"]
    for batch in map(cases.batch, range(cases.STEPS)):
        slope = 2 * (batch["x"] @ weight + bias - batch["y"]) / cases.BATCH
        weight, bias = weight - 0.1 * batch["x"].T @ slope, bias - 0.1 * slope.sum(0)
    np.testing.assert_allclose(after["fc_0.w_0"], weight, rtol=0, atol=1e-14)
    np.testing.assert_allclose(after["fc_0.b_0"], bias, rtol=0, atol=1e-14)


def check_between_steps(found, hosts):
    ranks, seats = len(found), [(local_rank, count) for count in hosts for local_rank in range(count)]
    assert sorted(sample for each in found for sample in each.pop("samples")) == [*range(12)]
    for rank, (each, (local_rank, count)) in enumerate(zip(found, seats, strict=True)):
        assert each == {
            "is synchronised": False,
            "as Paddle says": (str(rank), str(ranks)),
            "places": [local_rank],
            "objects": ["x" * other for other in range(ranks)],
            "sent": [{"from": 1}],
            "largest": [ranks - 1, 0],
            "arrived": ranks,
            "numbers": (rank, ranks, local_rank),
            "threads": max(1, usable_cores() // count),
        }


def check_reports(found, folder):
    report = found[0]
    steps = [each if isinstance(each, str) else "segment" for each in report["steps"]]
    assert steps == [
        *["segment", "all_reduce_start"] * 2,
        *["segment", "all_gather_rows"],
        "compare_weights",
        *["all_reduce_wait"] * 2,
        "segment",
    ]
    assert "matmul" in report["steps"][2] and "matmul" not in report["steps"][-1]
    assert len(report["in place"]) == 7
    assert set(report["copied"]) == {"x", "y", "ids"}
    for name in set(steps) - {"segment"}:
        assert name in report["text"] and name in report["dump"] and name in report["profile"]
    first_start, first_wait = map(report["profile"].index, ["all_reduce_start", "all_reduce_wait"])
    assert "matmul" in " ".join(report["profile"][:first_start]) and first_start < first_wait
    assert report["gradient"].any()
    np.testing.assert_array_equal(report["gradient"], found[-1]["gradient"])
    assert COLLECTIVES.isdisjoint(report["test ops"])
    model, _, _ = static.load_inference_model(folder / "model")
    assert COLLECTIVES.isdisjoint(op.type for op in model.global_block().ops)
    assert "fc_0.w_0" in static.load_program_state(folder / "persistables")


def check_overlap(found):
    for arrived, op_types in found:
        assert arrived == [True, True]
        last_call = len(op_types) - op_types[::-1].index("py_func")
        assert op_types[:last_call].count("all_reduce_start") >= 3
        assert "all_reduce_wait" not in op_types[:last_call]


def check_later_weights(found):
    for errors, weights in found:
        assert [each[1:] for each in errors] == [(1, 1), (2, 2)]
        assert all("ranks 0 and 1 hold different values for 'fc_0.b_0'" in each[0] for each in errors)
        np.testing.assert_equal(weights, found[0][1])


def check_resuming(unbroken, *resumed):
    masks = [mask.tobytes() for own, _ in unbroken for mask in own]
    assert len(set(masks)) == len(masks)
    mean = functools.reduce(lambda old, step: 0.9 * old + 0.1 * cases.batch(step)["x"].mean(0), range(4), 0)
    np.testing.assert_allclose(unbroken[0][1]["mean"], mean, atol=1e-6)
    for rank, (own, state) in enumerate(unbroken):
        np.testing.assert_equal(state, unbroken[0][1])
        for each in resumed:
            np.testing.assert_equal(each[rank], (own[2:], state))
