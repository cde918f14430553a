"""Reading an ONNX file, whose large weights are detached from its message."""

import os
import threading
import tracemalloc

import numpy as np
import onnx
import pytest

import oarlock
from oarlock.importing.problems import ModelError
from oarlock.onnx.reading import read_model
from support.onnx_models import model_of

LINEAR = "g (float[N, 100] x) => (float[N, 100] y) { y = MatMul (x, w) }"
WEIGHTS = np.random.default_rng(0).normal(size=(100, 100)).astype("float32")


def loaded_weights(path):
    return np.array(oarlock.onnx.load(path)[0].global_block().var("w").get_value())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32"])
def test_only_large_floats_are_detached(tmp_path, dtype):
    model = model_of(LINEAR, small=WEIGHTS[0], w=(weights := WEIGHTS.astype(dtype)))
    onnx.save(model, path := tmp_path / "model.onnx")
    found = read_model(path)
    assert {position: raw.tobytes() for position, raw in found.detached.items()} == (
        {} if dtype == "int32" else {1: weights.tobytes()}
    )
    for position, raw in found.detached.items():
        assert not found.proto.graph.initializer[position].HasField("raw_data")
        found.proto.graph.initializer[position].raw_data = raw.tobytes()
    assert found.proto == model


def test_a_graph_in_two_parts_is_one(tmp_path):
    later = onnx.ModelProto(graph={"initializer": [onnx.numpy_helper.from_array(-WEIGHTS, "w")]})
    content = model_of(LINEAR, unused=WEIGHTS).SerializeToString() + later.SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(content)
    np.testing.assert_array_equal(loaded_weights(path), -WEIGHTS, strict=True)


def test_a_detached_weight_of_the_wrong_size_is_refused(tmp_path):
    (model := model_of(LINEAR, w=WEIGHTS)).graph.initializer[0].raw_data += b"!"
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="needs 40,000 bytes, but it has 40,001"):
        oarlock.onnx.load(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_model_can_come_through_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "model.onnx")
    content = model_of(LINEAR, w=WEIGHTS).SerializeToString()
    threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    np.testing.assert_array_equal(loaded_weights(path), WEIGHTS, strict=True)


def test_loading_drops_the_files_bytes_before_it_copies_the_weights(tmp_path):
    onnx.save(model_of(LINEAR, w=WEIGHTS), path := tmp_path / "first.onnx")
    oarlock.onnx.load(path)  # So that the imports are done.
    tables = {f"table{number}": np.tile(WEIGHTS, (20, 1)) for number in range(10)}
    text = (
        f"g (int64[N] ids) => (float[N, 100] y) {{ all = Sum ({', '.join(tables)})  y = Gather (all, ids) }}"
    )
    onnx.save(model_of(text, **tables), path := tmp_path / "model.onnx")
    tracemalloc.start()  # It does not see the parser's own copy.
    try:
        oarlock.onnx.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1.3 * path.stat().st_size
    finally:
        tracemalloc.stop()
