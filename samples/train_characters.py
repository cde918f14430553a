"""Train a small transformer on the characters of a text, and let it write on inside a `while_loop`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import oarlock
from oarlock import nn, static

CONTEXT = 48
WIDTH = 96
BATCH_SIZE = 16
STEPS = 1500
# Python's own reference manual, as `help()` shows it.
DEFAULT_TEXT = "\n".join(topics.values())


class Writer(nn.Layer):
    """Scores every character as the one that follows each position."""

    def __init__(self, characters):
        super().__init__()
        self.characters = nn.Embedding(characters, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", normalize_before=True)
        self.blocks = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH))
        self.scores = nn.Linear(WIDTH, characters)

    def forward(self, ids):
        places = oarlock.arange(oarlock.shape(ids)[1])
        is_earlier = places[None, :] <= places[:, None]
        return self.scores(self.blocks(self.characters(ids) + self.positions(places), is_earlier))


def build_training(model, steps, precision="float32", level="O1"):
    window = static.data("window", [None, None], "int64")
    loss = nn.functional.cross_entropy(model(window[:, :-1]), window[:, 1:])
    schedule = oarlock.optimizer.lr.OneCycleLR(0.006, steps)
    optimizer = oarlock.optimizer.AdamW(schedule, grad_clip=nn.ClipGradByGlobalNorm(1.0))
    if precision != "float32":
        optimizer = static.amp.decorate(optimizer, level=level, dtype=precision)
    optimizer.minimize(loss)
    return loss, schedule


def build_writing(model, temperature=0.7):
    """The fed prompt, continued to the fed length. One run makes all the characters."""
    prompt, length = static.data("prompt", [1, None], "int64"), static.data("length", [], "int64")

    def write_one(written, recent):
        chances = nn.functional.softmax(model(recent)[:, -1] / temperature)
        chosen = oarlock.multinomial(chances)
        return oarlock.concat([written, chosen], 1), oarlock.concat([recent[:, 1 - CONTEXT :], chosen], 1)

    return static.nn.while_loop(
        lambda written, _: oarlock.shape(written)[1] < length, write_one, [prompt, prompt[:, -CONTEXT:]]
    )[0]


def train(place, text=DEFAULT_TEXT, steps=STEPS, length=400, seed=0, precision="float32", level="O1"):
    """Returns the loss on the last twentieth of the text, which is held out, and what the model writes."""
    alphabet, ids = np.unique(list(text), return_inverse=True)
    learned, held_out = (
        np.lib.stride_tricks.sliding_window_view(part.astype("int64"), CONTEXT + 1)
        for part in np.split(ids, [len(ids) - max(len(ids) // 20, CONTEXT + 1)])
    )
    oarlock.seed(seed)
    startup, training, writing = static.Program(), static.Program(), static.Program()
    with static.program_guard(training, startup), oarlock.utils.unique_name.guard():
        model = Writer(len(alphabet))
        loss, schedule = build_training(model, steps, precision, level)
    with static.program_guard(writing, startup):
        written = build_writing(model.eval())

    executor, generator = static.Executor(place), np.random.default_rng(seed)
    executor.run(startup)
    progress = trange(steps, desc="Training", unit="step")
    for _ in progress:
        windows = learned[generator.integers(len(learned), size=BATCH_SIZE)]
        (value,) = executor.run(training, {"window": windows}, [loss])
        schedule.step()
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)

    (value,) = executor.run(training.clone(for_test=True), {"window": held_out[::CONTEXT][:256]}, [loss])
    (result,) = executor.run(writing, {"prompt": learned[:1, :16], "length": length}, [written])
    return value.item(), "".join(alphabet[result[0]])


def read_text(path):
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8 text: {error}") from None
    if len(text) < 4 * CONTEXT:
        raise argparse.ArgumentTypeError(f"{path} has {len(text)} characters, and {4 * CONTEXT} are needed")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=read_text, help="a text file (default: Python's manual)")
    parser.add_argument("--place", choices=["cpu", "gpu", "simulated"], default="cpu")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--length", type=int, default=400, help="how many characters to write")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--level", choices=["O1", "O2"], default="O1", help="of mixed precision")
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    held_out_loss, sample = train(**given)
    print(f"Loss on held-out text: {held_out_loss:.2f} nats a character\n\n{sample}")
