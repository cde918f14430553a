"""With its weights put back, an outline is the model that the parser finds in the file."""

import os
import random
import threading
import tracemalloc
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

import oarlock
from oarlock.importing.problems import ModelError
from oarlock.onnx import outline
from support.onnx_models import model_of
from support.onnx_mutations import damage_bytes, sound_models

LINEAR = "g (float[N, 100] x) => (float[N, 100] y) { y = MatMul (x, w) }"
WEIGHTS = np.random.default_rng(0).normal(size=(100, 100)).astype("float32")


def parsed(content, weights=()):
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        return None
    for position, raw in dict(weights).items():
        model.graph.initializer[position].raw_data = raw.tobytes()
    return model.SerializeToString(deterministic=True)


def loaded_weights(path):
    return np.array(oarlock.onnx.load(path)[0].global_block().var("w").get_value())


def test_damage_reads_as_it_does_to_the_parser(tmp_path, monkeypatch):
    monkeypatch.setattr(outline, "LEAST_LIFTED_BYTES", 16)
    sound, path, lifted = sound_models()[0].SerializeToString(), tmp_path / "model.onnx", 0
    for seed in range(1500):
        path.write_bytes(content := bytes(damage_bytes(sound, random.Random(seed))))
        found = outline.read_outline(path)
        assert parsed(*found) == parsed(content), seed
        lifted += bool(found.weights)
    assert lifted > 500


@pytest.mark.parametrize(("filling", "most_steps"), [(b"\0", 100), (b"\x08\x01", 3000)])
def test_endless_small_fields_are_left_to_the_parser(tmp_path, monkeypatch, filling, most_steps):
    monkeypatch.setattr(outline, "_MOST_FIELDS", 1000)
    monkeypatch.setattr(outline, "_decoded", decoded := Mock(wraps=outline._decoded))
    content = model_of(LINEAR, w=WEIGHTS).SerializeToString() + filling * 100_000
    (path := tmp_path / "model.onnx").write_bytes(content)
    assert outline.read_outline(path) == (content, {})
    assert decoded.call_count < most_steps


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32"])
def test_only_floats_are_lifted(tmp_path, dtype):
    model = model_of(LINEAR, small=WEIGHTS[0], w=(weights := WEIGHTS.astype(dtype)))
    onnx.save(model, path := tmp_path / "model.onnx")
    found = outline.read_outline(path)
    assert {position: raw.tobytes() for position, raw in found.weights.items()} == (
        {} if dtype == "int32" else {1: weights.tobytes()}
    )


def test_a_graph_in_two_parts_is_one(tmp_path):
    later = onnx.ModelProto(graph={"initializer": [onnx.numpy_helper.from_array(-WEIGHTS, "w")]})
    content = model_of(LINEAR, unused=WEIGHTS).SerializeToString() + later.SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(content)
    np.testing.assert_array_equal(loaded_weights(path), -WEIGHTS, strict=True)


def test_a_lifted_weight_of_the_wrong_size_is_refused(tmp_path):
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


def test_loading_holds_the_weights_once(tmp_path):
    onnx.save(model_of(LINEAR, w=WEIGHTS), path := tmp_path / "first.onnx")
    oarlock.onnx.load(path)  # So that the imports are done.
    text = "g (int64[N] ids) => (float[N, 100] y) { y = Gather (table, ids) }"
    onnx.save(model_of(text, table=(table := np.tile(WEIGHTS, (200, 1)))), path := tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        oarlock.onnx.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * table.nbytes
    finally:
        tracemalloc.stop()
