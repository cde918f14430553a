"""Writes one of the benchmarks' ONNX files: `python export_models.py NAME PATH`.

`downloads.exported` runs this once for each file, in a process of its own, and keeps the result.
"""

import sys

import numpy as np
import onnx
import torch
from onnx import helper

import downloads

OPSET = 17


class Function(torch.nn.Module):
    """`function(model, *inputs)` as a module, since the exporter takes and returns only tensors."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def export(module, inputs, outputs, path):
    """`inputs` gives each name an example and the names of its dynamic axes."""
    with torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(example for example, _ in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()},
            opset_version=OPSET,
            dynamo=False,
        )


def smollm2(path):
    """One graph for the prompt and for later tokens, with the KV cache fed and fetched, as Optimum writes."""
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)

    def decode(model, ids, mask, positions, *past):
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = model(ids, mask, positions, cache, use_cache=True).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    config, tokens = model.config, {0: "batch", 1: "tokens"}
    names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    inputs = {
        "input_ids": (torch.ones(2, 3, dtype=torch.int64), tokens),
        "attention_mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "all_tokens"}),
        "position_ids": (torch.arange(5, 8).repeat(2, 1), tokens),
    }
    for name in names:
        past = torch.zeros(2, config.num_key_value_heads, 5, config.head_dim)
        inputs[f"past_key_values.{name}"] = past, {0: "batch", 2: "past_tokens"}
    export(Function(model, decode), inputs, ["logits", *(f"present.{name}" for name in names)], path)


def vit(path):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: "batch"})}
    export(Function(model, lambda model, images: model(images).logits), inputs, ["logits"], path)


def bilstm(path):
    """Two bidirectional layers of 256, with random weights."""
    torch.manual_seed(0)
    model = torch.nn.LSTM(256, 256, num_layers=2, batch_first=True, bidirectional=True)
    inputs = {"x": (torch.zeros(1, 5, 256), {0: "batch", 1: "tokens"})}
    export(Function(model, lambda model, x: model(x)[0]), inputs, ["y"], path)


def minilm_in_if(path):
    """Both branches are the whole model, and read the outer graph's weights, as in a merged decoder."""
    model = onnx.load(downloads.minilm())
    graph = model.graph

    def branch(prefix):
        copy = helper.make_graph(graph.node, prefix, [], graph.output)
        renamed = {name: f"{prefix}/{name}" for node in graph.node for name in node.output}
        for node in copy.node:
            node.name = f"{prefix}/{node.name}"
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        for output in copy.output:
            output.name = renamed[output.name]
        return copy

    outputs = [each.name for each in graph.output]
    node = helper.make_node("If", ["choice"], outputs, then_branch=branch("then"), else_branch=branch("else"))
    del graph.node[:], graph.value_info[:]
    graph.node.append(node)
    graph.input.append(helper.make_tensor_value_info("choice", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, path)


def minilm_optimised(path):
    """After ONNX Runtime's transformer optimiser, which writes that runtime's own fused ops."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(downloads.minilm()), "bert", num_heads=12, hidden_size=384).save_model_to_file(path)


def distilbert(path):
    from transformers import AutoModel

    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    ids, tokens = torch.ones(2, 5, dtype=torch.int64), {0: "batch", 1: "tokens"}
    inputs = {"input_ids": (ids, tokens), "attention_mask": (torch.tril(ids, 3), tokens)}
    export(Function(model, lambda model, *both: model(*both)[0]), inputs, ["last_hidden_state"], path)


def resnet50(path):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: "batch"})}
    export(Function(model, lambda model, images: model(images).logits), inputs, ["logits"], path)


def whisper_encoder(path):
    from transformers import AutoModel

    model = AutoModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.zeros(2, 80, 3000), {0: "batch"})}
    export(Function(model, lambda model, sound: model(sound)[0]), inputs, ["last_hidden_state"], path)


def distilbert_dynamic(path):
    """With the quantizer's defaults: int8 weights, and uint8 activations whose range is found in each run."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(downloads.exported("distilbert"), path)


def resnet50_qdq(path):
    """uint8 activations and int8 weights with a scale for each channel, which suit the peers best on x86.

    It is calibrated on the noise that the benchmark feeds it.
    """
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static

    images = iter(np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32))

    class Noise(CalibrationDataReader):
        def get_next(self):
            return next(({"pixel_values": image} for image in images), None)

    quant_pre_process(downloads.exported("resnet50"), path, skip_symbolic_shape=True)
    quantize_static(onnx.load(path), path, Noise(), per_channel=True, activation_type=QuantType.QUInt8)


def smollm2_4bit(path):
    """Symmetric blocks of 32 weights. At accuracy level 4 the file allows 8-bit activations."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(downloads.exported("smollm2"))
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


if __name__ == "__main__":
    name, path = sys.argv[1:]
    globals()[name](path)
