"""Reading an ONNX file, whose large weights are detached from its message."""

import contextlib
import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import oarlock
from oarlock.importing.problems import ModelError
from oarlock.onnx import file_map
from oarlock.onnx.reading import read_model
from support.onnx_models import model_of

LINEAR = "g (float[N, 100] x) => (float[N, 100] y) { y = MatMul (x, w) }"
WEIGHTS = np.random.default_rng(0).normal(size=(100, 100)).astype("float32")


def loaded_weights(path):
    return np.array(oarlock.onnx.load(path)[0].global_block().var("w").get_value())


def test_a_model_in_memory_is_loaded_and_left_unchanged():
    model = model_of(LINEAR, w=WEIGHTS)
    serialized = model.SerializeToString()
    for source in (model, serialized, bytearray(serialized)):
        np.testing.assert_array_equal(loaded_weights(source), WEIGHTS)
    assert model.SerializeToString() == serialized
    with pytest.raises(ModelError, match="cut short"):
        oarlock.onnx.load(serialized[:-100])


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


@pytest.mark.parametrize("external", [False, True])
def test_loading_holds_one_copy_of_the_weights_beside_the_parsers(tmp_path, external):
    onnx.save(model_of(LINEAR, w=WEIGHTS), path := tmp_path / "first.onnx")
    oarlock.onnx.load(path)  # So that the imports are done.
    tables = {f"table{number}": np.tile(WEIGHTS, (20, 1)) for number in range(10)}
    text = (
        f"g (int64[N] ids) => (float[N, 100] y) {{ all = Sum ({', '.join(tables)})  y = Gather (all, ids) }}"
    )
    onnx.save(model_of(text, **tables), path := tmp_path / "model.onnx", save_as_external_data=external)
    tracemalloc.start()  # It does not see the parser's own copy.
    try:
        oarlock.onnx.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1.3 * sum(each.nbytes for each in tables.values())
    finally:
        tracemalloc.stop()


@pytest.fixture
def whole_reads(monkeypatch, tmp_path):
    """The files that were read whole. Even small ones get a map, in a cache of the test's own."""
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(file_map, "_LEAST_FILE_BYTES", 1)
    paths, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: paths.append(path) or read_bytes(path))
    return paths


def model_with_fields_all_around():
    others = {"first": WEIGHTS[0], "w": WEIGHTS, "ids": np.arange(5000), "half": WEIGHTS.astype("float16")}
    model = model_of(LINEAR, **others)
    model.doc_string, model.graph.doc_string = "before the graph", "after the initializers"
    model.graph.initializer[1].doc_string = "after the data"
    model.metadata_props.add(key="after", value="the graph")
    return model


def assert_read_as_onnx_does(path):
    found = read_model(path)
    assert found.detached and found.serialized == found.proto.SerializeToString()
    for position, raw in found.detached.items():
        found.proto.graph.initializer[position].raw_data = raw.tobytes()
    with path.open("rb") as file:
        assert found.proto == onnx.load_from_string(file.read())


def test_a_second_load_reads_the_weights_straight_into_arrays(tmp_path, whole_reads):
    onnx.save(model := model_with_fields_all_around(), path := tmp_path / "model.onnx")
    for _ in range(2):
        assert_read_as_onnx_does(path)
    # The map also serves a file that differs only in its large weights.
    model.graph.initializer[1].raw_data = (-WEIGHTS).tobytes()
    onnx.save(model, path)
    np.testing.assert_array_equal(loaded_weights(path), -WEIGHTS, strict=True)
    assert whole_reads == [path]
    (entry,) = (tmp_path / "cache").glob("*.map")
    assert entry.stat().st_size < 1000


def test_a_map_does_not_serve_another_file_of_the_same_size(tmp_path, whole_reads):
    onnx.save(model := model_with_fields_all_around(), path := tmp_path / "model.onnx")
    size, _ = path.stat().st_size, read_model(path)
    # Everything moves by one byte.
    model.doc_string += "!"
    model.metadata_props[0].value = "thegraph"
    onnx.save(model, path)
    assert path.stat().st_size == size
    for _ in range(2):
        assert_read_as_onnx_does(path)
    assert whole_reads == [path, path]


def test_damage_outside_the_weights_is_found_whether_or_not_there_is_a_map(tmp_path, whole_reads):
    content = model_of(LINEAR, w=WEIGHTS).SerializeToString()
    start = content.index(WEIGHTS.tobytes())
    for position in (*range(start), *range(start + WEIGHTS.nbytes, len(content))):
        (path := tmp_path / "model.onnx").write_bytes(content)
        read_model(path)
        damaged = bytearray(content)
        damaged[position] ^= 0x81
        path.write_bytes(damaged)
        assert file_map.read_by_map(path) is None
        with contextlib.suppress(ModelError):
            read_model(path)


def test_a_file_whose_fields_are_in_another_order_gets_no_map(tmp_path, whole_reads):
    model = model_of(LINEAR, w=WEIGHTS)
    opsets = onnx.ModelProto(opset_import=model.opset_import).SerializeToString()
    model.ClearField("opset_import")
    (path := tmp_path / "model.onnx").write_bytes(opsets + model.SerializeToString())
    for _ in range(2):
        np.testing.assert_array_equal(loaded_weights(path), WEIGHTS, strict=True)
    assert whole_reads == [path, path]
