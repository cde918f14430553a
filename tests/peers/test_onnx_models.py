"""Real ONNX models against ONNX Runtime: at several sizes, from one compiled segment, and fine-tuned."""

import math
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.transformers.optimizer import optimize_model

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")

import sentence_search  # noqa: E402
from onnx import numpy_helper  # noqa: E402
from sklearn.datasets import load_sample_image  # noqa: E402

import downloads  # noqa: E402
import oarlock  # noqa: E402
from oarlock import static  # noqa: E402

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
# Its other three, bvlc_alexnet, vgg19 and zfnet512, add no kind of op, and have over 1 GB of weights in all.
CLASSIC = ["densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet"]


def session_for(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def with_logits(model):
    """Also returns what goes into the last softmax or sigmoid, which could hide an error."""
    last = [node for node in model.graph.node if node.op_type in ("Softmax", "Sigmoid")][-1:]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in last)
    return model


def loaded(model, folder):
    onnx.save(model, folder / "model.onnx")
    try:
        return oarlock.onnx.load(folder / "model.onnx")
    finally:
        (folder / "model.onnx").unlink()


def check(model, feeds, place, folder):
    """Returns the last output for the last feed."""
    (program, _, fetches), session = loaded(model, folder), session_for(model)
    plan = static.plan(program, "cpu", fetch_list=fetches)
    assert plan.uncompiled == []
    assert len(plan.steps) == len(plan.segments) == 1
    executor = static.Executor(place)
    for feed in feeds:
        for ours, theirs in zip(executor.run(program, feed, fetches), session.run(None, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3, strict=True)
    return ours


def tokens(batch, length):
    random = np.random.default_rng(length)
    lengths = random.integers(1, length + 1, (batch, 1))
    return {
        "input_ids": random.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype("int64"),
        "token_type_ids": random.integers(0, 2, (batch, length)),
    }


def crops(batch, height, width):
    photograph = load_sample_image("china.jpg").transpose(2, 0, 1).astype("float32") / 127.5 - 1
    return np.stack([photograph[:, 25 * each :, 20 * each :][:, :height, :width] for each in range(batch)])


def test_minilm_matches_at_several_sizes(place, tmp_path):
    feeds = [tokens(*sizes) for sizes in [(1, 16), (3, 37), (1, 1), (2, 128)]]
    check(onnx.load(downloads.minilm()), feeds, place, tmp_path)


def test_minilm_matches_after_the_transformer_optimiser(tmp_path):
    model = optimize_model(onnx.load(downloads.minilm()), "bert", 12, 384, opt_level=0).model
    fused = {node.op_type for node in model.graph.node if node.domain}
    assert fused == {"EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"}
    check(model, [tokens(3, 37), tokens(2, 16)], oarlock.CPUPlace(), tmp_path)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("det", [(1, 320, 480), (2, 96, 64), (1, 32, 32)]),
        ("rec", [(1, 48, 320), (3, 48, 101), (1, 48, 8)]),
        ("cls", [(1, 48, 192), (5, 48, 77), (2, 33, 40)]),
    ],
)
def test_pp_ocr_matches_at_several_sizes(name, sizes, place, tmp_path):
    model = with_logits(onnx.load(downloads.pp_ocr_onnx(name)))
    check(model, [{"x": crops(*each)} for each in sizes], place, tmp_path)


def with_random_weights(model):
    """The package fills each weight with one number, which makes all the channels alike."""
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    added = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[2:4]}
    added |= {node.input[-1] for node in graph.node if node.op_type in ("Conv", "Gemm")}
    for node in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        shape, (name,) = tuple(shapes[node.input[0]]), node.output
        values = random.random(shape, "float32") - np.float32(0.5)
        if len(shape) > 1:
            values *= math.sqrt(18 / math.prod(shape[1:]))
        else:
            values = values / 5 + np.float32(name not in added)
        graph.initializer.append(numpy_helper.from_array(values, name))
        graph.node.remove(node)
    model.ir_version = 4  # From this version on, a weight need not be listed as an input.
    return model


@pytest.mark.parametrize("network", CLASSIC)
def test_classic_image_networks_match_with_random_weights(network, place, tmp_path):
    model = with_logits(with_random_weights(onnx.load(LIGHT / f"light_{network}.onnx")))
    (name,) = {each.name for each in model.graph.input} - {each.name for each in model.graph.initializer}
    logits = check(model, [{name: crops(1, 224, 224)}], place, tmp_path)
    assert 0.05 < logits.std() < 1000, "the comparison says little about values of this scale"


def test_the_classifier_is_fine_tuned(place, tmp_path):
    model = onnx.load(downloads.pp_ocr_onnx("cls"))
    images, labels = crops(4, 48, 64), np.array([0, 1, 1, 0])
    program, _, (chances,) = loaded(model, tmp_path)
    with static.program_guard(program, startup := static.Program()):
        loss = oarlock.nn.functional.nll_loss(chances.log(), static.data("labels", [None], "int64"))
        _, gradients = oarlock.optimizer.Adam(2e-4).minimize(loss)
    # The first filter's gradient has come through every layer.
    first = next(node for node in model.graph.node if node.op_type == "Conv").input[1]
    (gradient,) = (gradient for weight, gradient in gradients if weight.name == first)
    executor = static.Executor(place)
    executor.run(startup)
    steps = [executor.run(program, {"x": images, "labels": labels}, [loss, gradient]) for _ in range(12)]
    assert steps[-1][0] < steps[0][0] / 2

    stored = next(node for node in model.graph.node if node.output[0] == first).attribute[0].t
    filter, slope = numpy_helper.to_array(stored).copy(), steps[0][1]

    def their_loss(distance):
        stored.CopyFrom(numpy_helper.from_array(filter + distance * slope / np.linalg.norm(slope)))
        return -np.log(session_for(model).run(None, {"x": images})[0][range(4), labels]).mean()

    assert (their_loss(2e-4) - their_loss(-2e-4)) / 4e-4 == pytest.approx(np.linalg.norm(slope), rel=0.03)


def test_sentence_search_ranks_by_meaning(place, tmp_path, monkeypatch):
    encoder, sentences = sentence_search.Encoder(place), sentence_search.SENTENCES
    ranked = sentence_search.rank(encoder, sentence_search.QUERY, sentences)
    assert {sentence for _, sentence in ranked[:2]} == {sentences[1], sentences[4]}
    assert sentence_search.rank(encoder, "baking bread", sentences)[0][1] == sentences[0]

    # Neither the batches nor their padding change a score, and a line of any length is taken.
    (file := tmp_path / "lines.txt").write_text("\n\n".join([*sentences, "far too long " * 300]))
    monkeypatch.setattr(sentence_search, "BATCH_SIZE", 3)
    again = sentence_search.rank(encoder, sentence_search.QUERY, sentence_search.read_sentences(file))
    scores = {sentence: score for score, sentence in again}
    assert len(scores) == len(sentences) + 1
    assert [scores[sentence] for _, sentence in ranked] == pytest.approx([s for s, _ in ranked], abs=1e-4)


def test_quantized_kokoro_speaks_as_long_and_with_the_same_spectrum():
    """Roundings flip in its quantized layers and move the durations, so samples cannot be compared."""
    path = downloads.kokoro()
    feed = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("float32"),
        "speed": np.ones(1, "float32"),
    }
    program, _, fetches = oarlock.onnx.load(path)
    ours = static.Executor("cpu").run(program, feed, fetches)[0][0]
    theirs = onnxruntime.InferenceSession(path).run(None, feed)[0][0]

    def decibels_by_band(sound):
        power = np.abs(np.fft.rfft(sound)) ** 2
        return 10 * np.log10([band.mean() / len(sound) for band in np.array_split(power, 12)])

    assert len(ours) == pytest.approx(len(theirs), rel=0.1)
    np.testing.assert_allclose(decibels_by_band(ours), decibels_by_band(theirs), atol=4)
