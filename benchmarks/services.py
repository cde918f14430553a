"""Rows that serve a series of requests, each time in a new process, since a repeat would not be the same job.

`python services.py ROW ENGINE` serves one row once and prints its figures, which suits a profiler. The
process imports no engine but that one, so its peak memory is the engine's own.
"""

import argparse
import functools
import json
import re
from collections.abc import Callable, Generator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

import downloads
from engines import ENGINES
from networks import image, sentences, sentences_without_types
from timing import format_seconds, timed
from workloads import QUANTIZED

CHECKED_VALUES = 256
# Any ordinary tokens would do.
PROMPT = [504, 1463, 282, 4110, 274, 4621, 281, 2833, 4267, 28, 837, 260, 808, 9949, 592, 2837]

# Yields each request's feeds, in the order of the file's inputs, and is sent all of its outputs.
Requests = Generator[list[np.ndarray], list[np.ndarray], None]


@dataclass(frozen=True)
class Service:
    download: Callable[[], Path]
    requests: Callable[[int], Requests]  # Takes the number of requests.
    count: int
    untimed: int = 0  # This many requests come first, and are left out of the time.
    norm_tolerance: float | None = None  # As in a `Workload`.
    # Whether the file has 4-bit weights, and lets an engine quantize the activations that they multiply.
    allows_8_bit_activations: bool = False


@dataclass(frozen=True)
class Served:
    load: float
    durations: list[float]
    values: list[list[float]]  # Some of each request's first output.
    peak_bytes: int


def new_lengths(count, lengths, make_case):
    generator = np.random.default_rng(0)
    for length in generator.permutation(lengths)[:count]:
        yield make_case(generator, length).feeds


def sentences_of_new_lengths(count):
    return new_lengths(count, range(8, 129), lambda generator, length: sentences(generator, "", 1, length))


def lines_of_new_widths(count):
    return new_lengths(count, range(96, 641), lambda generator, width: image(generator, "", 1, 3, 48, width))


def photographs(count):
    return new_lengths(count, [224] * count, lambda generator, side: image(generator, "", 1, 3, side, side))


def paragraphs(count):
    return new_lengths(
        count, [128] * count, lambda random, size: sentences_without_types(random, "", 1, size)
    )


def tokens(count, choose, layers=30, key_heads=3, head_size=64):
    """The prompt, and then each `choose(logits, position)`, with the KV cache of the request before."""
    ids, seen = np.array([PROMPT]), 0
    cache = [np.zeros((1, key_heads, 0, head_size), np.float32) for _ in range(2 * layers)]
    for _ in range(count):
        positions = np.arange(seen, seen + ids.size)[None]
        seen += ids.size
        logits, *cache = yield [ids, np.ones((1, seen), np.int64), positions, *cache]
        ids = choose(logits, seen)


def greedy_tokens(count):
    return tokens(count, lambda logits, _: logits[:, -1:].argmax(-1))


def given_tokens(count):
    """The prompt over and over. Engines that round activations would soon choose different tokens."""
    return tokens(count, lambda _, position: np.array([[PROMPT[position % len(PROMPT)]]]))


def smollm2():
    return downloads.exported("smollm2")


def smollm2_4bit(count):
    download = functools.partial(downloads.exported, "smollm2_4bit")
    return Service(download, given_tokens, count, norm_tolerance=0.08, allows_8_bit_activations=True)


def serving(name, requests):
    """A few requests to the model of a quantized workload."""
    workload = QUANTIZED[name]
    return Service(workload.download, requests, 5, norm_tolerance=workload.norm_tolerance)


NEW_SHAPES = {
    "minilm_lengths": Service(downloads.minilm, sentences_of_new_lengths, 61, untimed=1),
    "ocr_widths": Service(lambda: downloads.pp_ocr_onnx("rec"), lines_of_new_widths, 61, untimed=1),
}
GENERATION = {"smollm2_tokens": Service(smollm2, greedy_tokens, 200)}
QUANTIZED_GENERATION = {"smollm2_4bit": smollm2_4bit(200)}
MEMORY = {
    "vit_memory": Service(lambda: downloads.exported("vit"), photographs, 5),
    "smollm2_memory": Service(smollm2, greedy_tokens, 50),
    "distilbert_int8_memory": serving("distilbert_int8", paragraphs),
    "resnet50_int8_memory": serving("resnet50_int8", photographs),
    "smollm2_4bit_memory": smollm2_4bit(50),
}
SERVICES = NEW_SHAPES | GENERATION | QUANTIZED_GENERATION | MEMORY


def peak_resident_bytes() -> int:
    """Not `ru_maxrss`, which a new process inherits from its parent."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def serve(name: str, engine_name: str, count: int | None) -> Served:
    service = SERVICES[name]
    path = str(service.download())
    engine = ENGINES[engine_name].load("cpu", default_allocator=name in MEMORY)
    if service.allows_8_bit_activations and hasattr(engine, "allow_8_bit_activations"):
        engine.allow_8_bit_activations()
    load, run = timed(engine.load_model, path)
    requests, outputs, durations, values = service.requests(count or service.count), None, [], []
    for _ in range(count or service.count):
        duration, outputs = timed(run, *requests.send(outputs))
        durations.append(duration)
        positions = np.linspace(0, outputs[0].size - 1, CHECKED_VALUES).astype(np.intp)
        values.append(outputs[0].reshape(-1)[positions].tolist())
    return Served(load, durations, values, peak_resident_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=SERVICES)
    parser.add_argument("engine", choices=[name for name, each in ENGINES.items() if each.runs_models])
    parser.add_argument("--requests", type=int, help="stop after this many")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all that was measured, not print")
    arguments = parser.parse_args()
    served = serve(arguments.row, arguments.engine, arguments.requests)
    if arguments.json:
        arguments.json.write_text(json.dumps(asdict(served)))
        return
    first, *later = served.durations
    times = {"load": served.load, "first request": first}
    times |= {"later ones, mean": np.mean(later), "median": np.median(later)} if later else {}
    figures = [f"{label} {format_seconds(seconds)}" for label, seconds in times.items()]
    print("; ".join([*figures, f"peak {served.peak_bytes / 2**20:.0f} MiB"]))


if __name__ == "__main__":
    main()
