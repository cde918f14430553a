"""The verifier finds what a deliberately broken pass does, and names that pass."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Value
from oarlock.executor.planner import pipeline
from oarlock.executor.planner.verifier import VerificationError
from oarlock.graph.dtypes import FLOAT64
from oarlock.graph.places import HOST


def plan_for_a_device():
    """It has a constant, state, a copy in each direction, two side effects and a branch."""
    x, flag = static.data("x", [None, 3], "float32"), static.data("flag", [], "bool")
    weight = static.create_parameter([3], "float32", name="weight")
    y = oarlock.exp(oarlock.tanh(x)) * oarlock.to_tensor(np.float32([1, 2, 3])) + weight
    oarlock.assign(oarlock.abs(weight), weight)
    static.Print(flag, message="first")
    static.Print(flag, message="second")
    return static.plan(
        static.default_main_program(), "simulated", [static.nn.cond(flag, lambda: y, lambda: x)]
    )


def node(flow, op_type):
    return next(each for each in flow.nodes if each.type == op_type)


def output(flow, op_type):
    return node(flow, op_type).outputs[0]


def change(value, **fields):
    value.meta = replace(value.meta, **fields)


def stray(flow):
    return Value("stray", output(flow, "exp").meta)


def break_after(monkeypatch, name, damage):
    """The pass does its work, and then damages its result or, if it returns none, the dataflow."""

    @functools.wraps(real := getattr(pipeline, name))
    def broken(subject, *arguments, **options):
        result = real(subject, *arguments, **options)
        flow = result if name == "trace" else subject
        if "flag" in flow.feeds:  # Not the plan of a branch.
            damage(result if name == "schedule" else flow)
        return result

    monkeypatch.setattr(pipeline, name, broken)


def segment(steps):
    return next(step for step in steps if isinstance(step, Segment) and len(step.nodes) > 1)


def swap_prints(steps):
    first, second = (index for index, step in enumerate(steps) if getattr(step, "type", "") == "print")
    steps[first], steps[second] = steps[second], steps[first]


DAMAGE = [
    ("trace", lambda flow: flow.nodes.reverse(), "not defined before it"),
    ("fold", lambda flow: flow.nodes.remove(node(flow, "tanh")), r"exp \(added at .*\) reads tanh_0.tmp_0"),
    ("fold", lambda flow: flow.nodes.append(node(flow, "exp")), "defines exp_0.tmp_0 a second time"),
    ("fold", lambda flow: flow.fetches.append(stray(flow)), "stray is fetched, but is not defined"),
    ("fold", lambda flow: flow.writes.update(weight=stray(flow)), "stray is written to the scope, but"),
    ("fold", lambda flow: flow.constants.update(dict.fromkeys(flow.constants, np.ones(2))), "holds float64"),
    ("precompute", lambda flow: node(flow, "exp").inputs.update(Z=[output(flow, "tanh")]), "an input Z"),
    ("precompute", lambda flow: node(flow, "exp").inputs.clear(), "0 values for its input X"),
    ("precompute", lambda flow: node(flow, "exp").outputs.append(stray(flow)), "has 2 outputs"),
    ("rewrite", lambda flow: change(output(flow, "exp"), dtype=FLOAT64), r"is float64.*gives float32"),
    ("rewrite", lambda flow: change(flow.state["weight"], shape=(4,)), "the shape rule refuses add"),
    ("rewrite", lambda flow: change(output(flow, "abs"), shape=(4,)), r"is float32\[4\].*gives float32\[3\]"),
    ("decompose", lambda flow: change(flow.feeds["flag"], is_sparse=True), "which is not dense"),
    ("select_kernels", lambda flow: setattr(node(flow, "exp"), "key", None), "exp .* has no kernel"),
    (
        "select_kernels",
        lambda flow: setattr(node(flow, "exp"), "key", node(flow, "exp").key._replace(backend="none")),
        "which is not registered",
    ),
    ("place_state", lambda flow: change(flow.state["weight"], place=None), "weight has no place"),
    ("place_state", lambda flow: setattr(node(flow, "exp"), "place", HOST), "its kernel is for simulated"),
    (
        "insert_transforms",
        lambda flow: node(flow, "tanh").inputs.update(X=[flow.feeds["x"]]),
        "input X of tanh .* counts as cpu .*, but its kernel is simulated float32",
    ),
    ("insert_transforms", lambda flow: flow.writes["weight"].put_on(HOST), "but is written on cpu"),
    ("plan_owned_blocks", lambda flow: node(flow, "cond").blocks.pop("true_block"), "true_block .* no plan"),
    ("schedule", lambda steps: steps.pop(), "is scheduled 0 times"),
    ("schedule", lambda steps: steps.append(steps[-1]), "is scheduled 2 times"),
    ("schedule", lambda steps: steps.reverse(), "is not available"),
    ("schedule", lambda steps: segment(steps).outputs.clear(), "is not available"),
    ("schedule", lambda steps: setattr(segment(steps), "place", HOST), "into a segment on cpu"),
    ("schedule", swap_prints, "both may have effects"),
]


@pytest.mark.parametrize(("name", "damage", "fault"), DAMAGE, ids=[f"{row[0]}-{row[2]}" for row in DAMAGE])
def test_the_pass_that_breaks_the_dataflow_is_named(name, damage, fault, monkeypatch):
    break_after(monkeypatch, name, damage)
    with pytest.raises(VerificationError, match=f"^pass {name} broke the dataflow: .*{fault}"):
        plan_for_a_device()


def test_an_image_in_the_wrong_layout_is_found(monkeypatch):
    static.data("flag", [], "bool")
    result = static.nn.conv2d(static.data("x", [1, 8, 6, 6], "float32"), 8, 3, bias_attr=False)
    break_after(monkeypatch, "insert_transforms", lambda flow: flow.fetches.append(output(flow, "conv2d")))
    with pytest.raises(VerificationError, match="leaves the plan as NHWC"):
        static.plan(static.default_main_program(), "cpu", [result])


def test_the_message_lists_the_earlier_passes(monkeypatch):
    break_after(monkeypatch, "fold", lambda flow: flow.nodes.reverse())
    with pytest.raises(VerificationError, match=r"\(it ran after trace, decompose\)$"):
        plan_for_a_device()


def test_nothing_is_verified_by_default(monkeypatch):
    monkeypatch.delenv("OARLOCK_VERIFY")
    break_after(monkeypatch, "schedule", lambda steps: steps.clear())
    assert plan_for_a_device().steps == []
