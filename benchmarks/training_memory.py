"""The memory that training steps plan, with and without checkpoints, and what recomputing costs in time."""

import argparse
import statistics
import time

import numpy as np

import oarlock
from oarlock import nn, static
from oarlock.distributed import fleet

MEBIBYTE = 2**20


def bert(batch, length, layers=12, width=768, words=30522, checkpoints=False):
    """BERT-base with a classifier on the first token, dropout, AdamW and clipping by the global norm."""
    ids, labels = static.data("ids", [batch, length], "int64"), static.data("labels", [batch], "int64")
    padding = (ids < 0).astype("float32").reshape([batch, 1, 1, length]) * -1e4
    x = nn.Embedding(words, width)(ids) + static.create_parameter([length, width], "float32")
    outputs = [nn.Dropout(0.1)(nn.LayerNorm(width)(x))]
    for _ in range(layers):
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.1, "gelu", act_dropout=0)
        outputs.append(layer(outputs[-1], padding))
    pooled = oarlock.tanh(nn.Linear(width, width)(outputs[-1][:, 0]))
    loss = nn.functional.cross_entropy(nn.Linear(width, 2)(pooled), labels)
    fleet.init(is_collective=True)
    strategy = fleet.DistributedStrategy()
    strategy.recompute, strategy.recompute_configs = checkpoints, {"checkpoints": outputs}
    optimizer = oarlock.optimizer.AdamW(1e-5, grad_clip=nn.ClipGradByGlobalNorm(1.0))
    fleet.distributed_optimizer(optimizer, strategy).minimize(loss)
    return loss


def attention_layers(batch, length, width=256, heads=4):
    x = static.data("x", [batch, length, width])
    for _ in range(2):
        x = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.1)(x)
    loss = x.square().mean()
    oarlock.optimizer.AdamW(1e-4).minimize(loss)
    return loss


def built(model, *sizes, **options):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        return main, startup, model(*sizes, **options)


def print_planned(title, model, *sizes, **options):
    main, _, loss = built(model, *sizes, **options)
    (memory,) = static.plan(main, "cpu", [loss]).memory.values()
    print(f"{title:54} {memory.peak / MEBIBYTE:7,.0f} MiB, of which state {memory.state / MEBIBYTE:,.0f}")


def step_timer(batch, length, **options):
    main, startup, loss = built(bert, batch, length, **options)
    executor, scope, generator = static.Executor(), static.Scope(), np.random.default_rng(0)
    feed = {
        "ids": generator.integers(1000, size=(batch, length)),
        "labels": generator.integers(2, size=batch),
    }
    executor.run(startup, scope=scope)

    def seconds():
        start = time.process_time()
        executor.run(main, feed, [loss], scope=scope)
        return time.process_time() - start

    seconds()
    return seconds


def print_times(batch, length, layers, repeats):
    timers = [step_timer(batch, length, layers=layers, checkpoints=each) for each in (False, True)]
    rounds = [[timer() for timer in timers] for _ in range(repeats)]
    kept, recomputed = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{layers} layers of BERT-base at {batch} x {length}: {kept:.2f} CPU-seconds a step, and "
        f"{recomputed:.2f} with checkpoints ({recomputed / kept:.2f} times)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--timed", type=int, nargs=3, default=(2, 512, 12), metavar=("BATCH", "LENGTH", "LAYERS")
    )
    parser.add_argument("--repeats", type=int, default=5, help="0 only plans")
    arguments = parser.parse_args()
    print_planned("two attention layers of width 256 at 2 x 2,048", attention_layers, 2, 2048)
    print_planned("BERT-base at 32 x 512", bert, 32, 512)
    print_planned("BERT-base at 32 x 512, with a checkpoint at each layer", bert, 32, 512, checkpoints=True)
    if arguments.repeats:
        print_times(*arguments.timed, arguments.repeats)
