"""The time of a request on a GPU, by how often its length has been seen, beside eager PyTorch.

The model is an encoder of MiniLM's size with random weights. NumPy arrays go in and come out.
"""

import statistics
import time

import numpy as np
import torch

import oarlock
from oarlock import nn, static

WIDTH, HEADS, HIDDEN, LAYERS = 384, 12, 1536, 6
ROUNDS = 6


def with_oarlock():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, dropout=0.0, activation="gelu")
    output = nn.TransformerEncoder(layer, LAYERS)(static.data("x", [1, None, WIDTH]))
    executor = static.Executor(oarlock.CUDAPlace(0))
    executor.run(static.default_startup_program())
    return lambda x: executor.run(feed={"x": x}, fetch_list=[output])[0]


def with_torch():
    layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.0, "gelu", batch_first=True)
    model = torch.nn.TransformerEncoder(layer, LAYERS).cuda().eval()
    return torch.inference_mode()(lambda x: model(torch.from_numpy(x).cuda()).cpu().numpy())


def milliseconds(serve, request):
    start = time.perf_counter()
    serve(request)
    return (time.perf_counter() - start) * 1000


def main():
    random = np.random.default_rng(0)
    lengths = random.permutation(np.arange(8, 129))[:61]
    first, *requests = (random.standard_normal((1, length, WIDTH), "float32") for length in lengths)
    print("Median milliseconds of 60 lengths, at their first request, their second, and so on:")
    for name, build in [("Oarlock", with_oarlock), ("PyTorch", with_torch)]:
        serve = build()
        serve(first)
        rounds = [statistics.median(milliseconds(serve, each) for each in requests) for _ in range(ROUNDS)]
        print(name, *(f"{each:.2f}" for each in rounds))


if __name__ == "__main__":
    main()
