"""A plan uses the names that a model file gives to its sizes."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from oarlock import static
from oarlock.graph.sizes import broadcast_size, unknown_size
from oarlock.nn.functional import max_pool2d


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


def test_a_dump_defines_the_short_names_in_its_shapes(tmp_path):
    x = static.data("x", [1, 1, None, 4])
    plan = static.plan(static.default_main_program(), "cpu", [max_pool2d(max_pool2d(x, 2), 2)])
    for name in ("plan.json", "plan.dot"):
        static.dump(plan, tmp_path / name)
    sizes = json.loads((tmp_path / "plan.json").read_text())["sizes"]
    assert sizes == {"n1": "(x.2-2)//2+1", "n2": "(n1-2)//2+1"}
    assert "n2 = (n1-2)//2+1" in (tmp_path / "plan.dot").read_text()


def test_a_size_that_is_broadcast_with_a_nameless_one_is_nameless():
    batch, first, second = unknown_size("batch"), unknown_size(), unknown_size()
    size = broadcast_size(broadcast_size(batch, first), second)
    assert str(size) == "?" and size not in (first, second)


def test_sizes_of_one_name_keep_it_when_they_are_broadcast():
    assert str(broadcast_size(unknown_size("batch"), unknown_size("batch"))) == "batch"
    assert str(broadcast_size(unknown_size("rows"), unknown_size("batch"))) == "broadcast(rows,batch)"
