"""Train a sequence-to-sequence model with attention to rewrite dates, and decode with a beam search."""

import argparse
import datetime

import numpy as np
from tqdm import trange

import oarlock
from oarlock import nn, static

# The first three stand for padding, the start of an answer and its end.
ALPHABET = "_^$ ,-./0123456789abcdefghijklmnopqrstuvwxyz"
PADDING, START, END = range(3)
FORMATS = ["%B %d, %Y", "%d %b %Y", "%d.%m.%Y", "%m/%d/%Y", "%Y %b %d"]
WIDTH = 64
BATCH_SIZE = 32
BEAMS = 4
STEPS = 250


def encode(texts):
    longest = max(map(len, texts))
    return np.array([[ALPHABET.index(each) for each in text.ljust(longest, "_")] for text in texts], "int64")


def make_dates(generator, count):
    """Random days, each in one of the formats and as in 1999-12-31."""
    days = [
        datetime.date(1950, 1, 1) + datetime.timedelta(int(n)) for n in generator.integers(36525, size=count)
    ]
    return [day.strftime(generator.choice(FORMATS)).lower() for day in days], [str(day) for day in days]


class AttendingCell(nn.Layer):
    """One step of the decoder, which then looks at the encoded characters that matter to it."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(WIDTH, WIDTH)

    def forward(self, inputs, state, memory, is_padding):
        state, _ = self.cell(inputs, state)
        scores = oarlock.where(is_padding, -1e9, (memory * state[:, None]).sum(-1))
        seen = (memory * nn.functional.softmax(scores)[..., None]).sum(1)
        return oarlock.concat([state, seen], -1), state


class Translator(nn.Layer):
    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(len(ALPHABET), WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH // 2, direction="bidirectional")
        self.decoder = nn.RNN(AttendingCell())
        self.scores = nn.Linear(2 * WIDTH, len(ALPHABET))

    def read(self, source):
        """The decoder's first state, and what its cell looks at."""
        is_padding = source == PADDING
        memory, last = self.encoder(self.characters(source), sequence_length=(~is_padding).sum(1))
        return oarlock.concat([last[0], last[1]], -1), {"memory": memory, "is_padding": is_padding}

    def loss(self, source, target):
        state, context = self.read(source)
        outputs, _ = self.decoder(self.characters(target[:, :-1]), state, **context)
        return nn.functional.cross_entropy(self.scores(outputs), target[:, 1:])

    def search(self, source):
        """[batch, time, beams] of characters, with the likeliest beam first."""
        state, context = self.read(source)
        search = nn.BeamSearchDecoder(self.decoder.cell, START, END, BEAMS, self.characters, self.scores)
        context = {name: search.tile_beam_merge_with_batch(each, BEAMS) for name, each in context.items()}
        return nn.dynamic_decode(search, state, max_step_num=15, **context)[0]


def train(place, steps=STEPS, seed=0):
    """Returns 200 new dates, each as (given, right answer, the model's answer)."""
    oarlock.seed(seed)
    startup, training, searching = static.Program(), static.Program(), static.Program()
    with static.program_guard(training, startup), oarlock.utils.unique_name.guard():
        model = Translator()
        loss = model.loss(*(static.data(name, [None, None], "int64") for name in ("source", "target")))
        schedule = oarlock.optimizer.lr.OneCycleLR(0.02, steps)
        oarlock.optimizer.Adam(schedule, grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)
    with static.program_guard(searching, startup):
        beams = model.search(static.data("source", [None, None], "int64"))

    executor, generator = static.Executor(place), np.random.default_rng(seed)
    executor.run(startup)
    progress = trange(steps, desc="Training", unit="step")
    for _ in progress:
        given, wanted = make_dates(generator, BATCH_SIZE)
        feed = {"source": encode(given), "target": encode([f"^{each}$" for each in wanted])}
        (value,) = executor.run(training, feed, [loss])
        schedule.step()
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)

    given, wanted = make_dates(generator, 200)
    (found,) = executor.run(searching, {"source": encode(given)}, [beams])
    answers = ["".join(ALPHABET[each] for each in row).partition("$")[0] for row in found[:, :, 0]]
    return list(zip(given, wanted, answers, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--place", choices=["cpu", "gpu", "simulated"], default="cpu")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    results = train(**vars(parser.parse_args()))
    for given, _, answer in results[:8]:
        print(f"{given:>20}  ->  {answer}")
    right = sum(wanted == answer for _, wanted, answer in results)
    print(f"Right: {right} of {len(results)} new dates")
