"""What is measured, and at which sizes.

A new workload is one entry here and a function in `networks.py`, plus a line in each engine for an op or a
kind of layer that none has used before.
"""

import functools
from dataclasses import replace

import downloads
from cases import (
    Workload,
)
from networks import (
    abs_grad,
    block,
    chain,
    clicks,
    distilbert,
    gate,
    image,
    image_classifier,
    lenet,
    llama,
    lstm,
    mlp,
    mobilenet_v2,
    one_op,
    phonemes,
    resnet18,
    resnet50,
    scheduled_mlp,
    sentences,
    sentences_and_choice,
    sentences_without_types,
    sparse,
    transformer,
    vit,
)

STEPS = {
    "one_op": Workload(one_op, (16,), (13,)),
    "chain_100": Workload(chain, (16,), (13,)),
    "abs_grad": Workload(abs_grad, (2048, 2048), (2039, 2053), (8192, 8192), (8191, 8209)),
    "gate": Workload(gate, (2048, 2048), (2039, 2053), (8192, 8192), (8191, 8209)),
    "mlp_small": Workload(mlp, (64, 64, 128, 10), (61, 67, 131, 11)),
    "mlp_schedule": Workload(scheduled_mlp, (64, 64, 128, 10), (61, 67, 131, 11)),
    "mlp_wide": Workload(mlp, (128, 784, 512, 512, 10), (125, 787, 509, 521, 11)),
    "lenet": Workload(lenet, (64, 28, 16, 32, 128, 10), (61, 31, 17, 29, 131, 11)),
    "block": Workload(block, (8, 64, 128, 4), (7, 61, 135, 5)),
    "sparse": Workload(sparse, (512, 20, 1_000_000, 32), (509, 19, 999_983, 37)),
}
MODELS = {
    "minilm_1x16": Workload(sentences, (1, 16), (1, 13), download=downloads.minilm),
    "minilm_1x128": Workload(sentences, (1, 128), (1, 131), download=downloads.minilm),
    "minilm_8x128": Workload(sentences, (8, 128), (7, 117), download=downloads.minilm),
    # The file has ONNX Runtime's own ops.
    "minilm_optimised": Workload(
        sentences,
        (1, 128),
        (1, 131),
        download=lambda: downloads.exported("minilm_optimised"),
        packages=("oarlock", "onnxruntime"),
    ),
    # The detector's sides must be multiples of 32.
    "ocr_detector": Workload(
        image, (1, 3, 640, 640), (1, 3, 608, 736), download=lambda: downloads.pp_ocr_onnx("det")
    ),
    "ocr_recogniser": Workload(
        image, (1, 3, 48, 320), (1, 3, 48, 411), download=lambda: downloads.pp_ocr_onnx("rec")
    ),
}
INFERENCE = {
    "resnet50": Workload(
        image, (1, 3, 224, 224), (1, 3, 219, 235), download=lambda: downloads.exported("resnet50")
    ),
    "distilbert": Workload(
        sentences_without_types, (1, 128), (1, 131), download=lambda: downloads.exported("distilbert")
    ),
    "vit": Workload(image, (1, 3, 224, 224), (3, 3, 224, 224), download=lambda: downloads.exported("vit")),
    # It always takes 30 seconds of sound.
    "whisper_encoder": Workload(
        image, (1, 80, 3000), (1, 80, 3000), download=lambda: downloads.exported("whisper_encoder")
    ),
    "piper": Workload(phonemes, (1, 100), (1, 113), download=downloads.piper),
}
CONTROL_FLOW = {
    "bilstm": Workload(image, (1, 128, 256), (1, 131, 256), download=lambda: downloads.exported("bilstm")),
    "minilm_in_if": Workload(
        sentences_and_choice, (1, 1), (1, 3), download=lambda: downloads.exported("minilm_in_if")
    ),
}
QUANTIZED = {
    "distilbert_int8": Workload(
        sentences_without_types,
        (1, 128),
        (1, 131),
        download=lambda: downloads.exported("distilbert_dynamic"),
        norm_tolerance=0.12,
    ),
    "resnet50_int8": Workload(
        image,
        (1, 3, 224, 224),
        (1, 3, 219, 235),
        download=lambda: downloads.exported("resnet50_qdq"),
        norm_tolerance=0.05,
    ),
}
# PyTorch is the peer of these rows.
trained = functools.partial(Workload, packages=("oarlock", "torch"))
TRAINING = {
    "resnet": trained(
        functools.partial(image_classifier, features=resnet18),
        (32, 32, 10),
        (31, 35, 11),
        gpu_sizes=(256, 32, 10),
        tiny_sizes=(4, 16, 10),
        norm_tolerance=0.02,
    ),
    "mobilenet": trained(
        functools.partial(image_classifier, features=mobilenet_v2),
        (16, 128, 1000),
        (15, 131, 997),
        gpu_sizes=(128, 128, 1000),
        tiny_sizes=(4, 64, 1000),
        norm_tolerance=0.02,
    ),
    "encoder": trained(
        transformer,
        (16, 128, 256, 4, 30_522),
        (15, 131, 255, 5, 30_517),
        gpu_sizes=(32, 128, 768, 12, 30_522),
        tiny_sizes=(8, 32, 32, 2, 50),
        norm_tolerance=0.002,
    ),
    "decoder": trained(
        functools.partial(transformer, is_causal=True),
        (2, 1024, 256, 4, 8000),
        (2, 1021, 255, 5, 7993),
        gpu_sizes=(4, 1024, 768, 12, 32_000),
        tiny_sizes=(2, 72, 32, 2, 48),
    ),
    "lstm": trained(
        lstm,
        (32, 35, 256, 10_000),
        (31, 37, 251, 10_007),
        gpu_sizes=(128, 35, 1024, 10_000),
        tiny_sizes=(2, 5, 16, 48),
    ),
    "clicks": trained(
        clicks,
        (2048, 26, 100_000, 16, 400),
        (2039, 27, 99_991, 13, 397),
        gpu_sizes=(16_384, 26, 1_000_000, 16, 400),
        tiny_sizes=(8, 3, 50, 8, 16),
    ),
}


def in_bfloat16(peer, workloads):
    return {
        f"{name}_bf16": replace(each, precision="bfloat16", packages=("oarlock", peer), norm_tolerance=0.05)
        for name, each in workloads.items()
    }


BFLOAT16 = in_bfloat16("openvino", {name: INFERENCE[name] for name in ("resnet50", "distilbert", "vit")})
BFLOAT16_TRAINING = in_bfloat16("torch", TRAINING)
# These need no download, so they run on a machine with no network.
RANDOM_BFLOAT16 = in_bfloat16(
    "torch",
    {
        "resnet50_random": Workload(
            functools.partial(image_classifier, features=resnet50, trains=False),
            (1, 224, 1000),
            (1, 219, 997),
            gpu_sizes=(64, 224, 1000),
            tiny_sizes=(2, 32, 10),
        ),
        "distilbert_random": Workload(
            distilbert,
            (1, 128, 768, 12, 30_522, 6),
            (1, 131, 768, 12, 30_522, 6),
            gpu_sizes=(64, 128, 768, 12, 30_522, 6),
            tiny_sizes=(2, 8, 32, 2, 50, 2),
        ),
        "vit_random": Workload(
            vit,
            (1, 224, 768, 12, 1000, 12),
            (3, 224, 768, 12, 997, 12),
            gpu_sizes=(64, 224, 768, 12, 1000, 12),
            tiny_sizes=(2, 32, 32, 2, 10, 2),
        ),
    },
)
RANDOM_GENERATION = {
    "smollm2_random": Workload(
        llama,
        (1, 200, 576, 9, 3, 1536, 49_152, 30),
        (3, 197, 576, 9, 3, 1536, 49_152, 30),
        tiny_sizes=(1, 8, 64, 4, 2, 48, 50, 2),
        packages=("oarlock", "torch"),
        norm_tolerance=1e-4,
    )
}
RANDOM_GENERATION |= in_bfloat16("torch", RANDOM_GENERATION)
WORKLOADS = STEPS | MODELS | INFERENCE | CONTROL_FLOW | QUANTIZED | TRAINING | BFLOAT16 | BFLOAT16_TRAINING
WORKLOADS |= RANDOM_BFLOAT16 | RANDOM_GENERATION
