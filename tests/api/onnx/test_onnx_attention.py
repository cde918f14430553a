"""ONNX's `Attention` with open sizes. The standard's node tests cover its options."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import oarlock
from oarlock import static


@pytest.mark.skipif(
    onnx.defs.onnx_opset_version() <= 24, reason="the evaluator of onnx 1.19 gives NaN for these masks"
)
@pytest.mark.parametrize("mask_dtype", ["bool", "float32"])
def test_grouped_attention_with_a_cache_is_one_op(tmp_path, place, mask_dtype):
    shapes = {"q": ["b", 6, "s", 8], "k": ["b", 2, "s", 8], "v": ["b", 2, "s", 8], "mask": ["s", "t"]}
    shapes |= {"past_k": ["b", 2, "p", 8], "past_v": ["b", 2, "p", 8]}
    dtypes = dict.fromkeys(shapes, np.dtype("float32")) | {"mask": np.dtype(mask_dtype)}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtypes[name]), shape)
        for name, shape in shapes.items()
    ]
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in ("y", "keys", "values")]
    node = helper.make_node("Attention", list(shapes), [each.name for each in outputs], is_causal=1)
    graph = helper.make_graph([node], "attention", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)])
    onnx.save(model, tmp_path / "model.onnx")
    program, _, fetches = oarlock.onnx.load(tmp_path / "model.onnx")
    (fused,) = (each for each in static.plan(program, place, fetches).flow.nodes if each.type == "attention")
    assert fused.inputs["Key"][0].meta.shape[1:3] == (2, 1)

    generator, executor = np.random.default_rng(0), static.Executor(place)
    for sizes in ({"s": 40, "p": 0, "t": 40}, {"s": 1, "p": 40, "t": 41}, {"s": 3, "p": 5, "t": 6}):
        feed = {
            name: generator.standard_normal([{"b": 2, **sizes}.get(each, each) for each in shape], "float32")
            for name, shape in shapes.items()
        }
        feed["mask"][1:2] = -np.inf
        feed["mask"] = feed["mask"] > -1 if mask_dtype == "bool" else feed["mask"]
        expected = ReferenceEvaluator(model).run(None, feed)
        for value, wanted in zip(executor.run(program, feed, fetches), expected, strict=True):
            np.testing.assert_allclose(value, wanted, atol=1e-5)


def test_fine_tuning_stores_no_scores(tmp_path):
    inputs = [helper.make_tensor_value_info(name, 1, ["b", 2, "s", 8]) for name in "qkv"]
    node = helper.make_node("Attention", list("qkv"), ["y"], is_causal=1)
    graph = helper.make_graph([node], "attention", inputs, [helper.make_tensor_value_info("y", 1, None)])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)]), tmp_path / "model.onnx")
    program, names, (result,) = oarlock.onnx.load(tmp_path / "model.onnx")
    sources = [program.global_block().var(name) for name in names]
    for each in sources:
        each.stop_gradient = False
    with static.program_guard(program):
        gradients = static.gradients([result.square()], sources)
    assert "softmax" not in [each.type for each in static.plan(program, "cpu", gradients).flow.nodes]
    feed = dict(
        zip(names, np.random.default_rng(0).standard_normal((3, 1, 2, 40, 8), "float32"), strict=True)
    )
    runs = (
        static.Executor("cpu", mode=mode).run(program, feed, gradients) for mode in ("compiled", "reference")
    )
    np.testing.assert_allclose(*runs, atol=2e-5)
