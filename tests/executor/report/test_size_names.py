"""A plan uses the names that a model file gives to its sizes."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from oarlock import static


def load(folder, first, second):
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("a", first), ("b", second))
    ]
    output = helper.make_tensor_value_info("c", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("Concat", ["a", "b"], ["c"], axis=0)], "g", inputs, [output])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx")
    return static.load_inference_model(str(folder / "model.onnx"), static.Executor("cpu"))


def test_sizes_have_the_files_names(tmp_path):
    program, _, fetches = load(tmp_path, ["batch", "width"], ["batch", "width"])
    plan = static.plan(program, "cpu", fetches)
    assert "fetch  c: float32[2*batch, width]" in str(plan)
    assert str(plan.peak_bytes) == "16*batch*width"
    assert "[batch, width]" in str(program)


def test_sizes_with_one_name_may_still_differ_in_a_run(tmp_path):
    program, _, fetches = load(tmp_path, ["n", 2], ["n", 2])
    feed = {"a": np.ones((1, 2), "float32"), "b": np.ones((3, 2), "float32")}
    assert static.Executor("cpu").run(program, feed, fetches)[0].shape == (4, 2)


@pytest.mark.parametrize(
    "names", [("?", "n + 1"), ("p2o.Dimension.0", ""), ("any", "any"), ("None", "7"), ("a\nb", "n" * 100)]
)
def test_a_placeholder_or_a_formula_is_not_used_as_a_name(tmp_path, names):
    program, _, fetches = load(tmp_path, names, names)
    assert "feed   a: float32[a.0, a.1]" in str(static.plan(program, "cpu", fetches))


def test_the_names_survive_saving(tmp_path):
    program, feeds, fetches = load(tmp_path, ["batch", "width"], [None, "width"])
    executor, path = static.Executor("cpu"), str(tmp_path / "saved")
    feeds = [program.global_block().var(name) for name in feeds]
    static.save_inference_model(path, feeds, fetches, executor, program=program)
    program, _, fetches = static.load_inference_model(path, executor)
    assert "a: float32[batch, width]\n  feed   b: float32[b.0, width]" in str(
        static.plan(program, "cpu", fetches)
    )
