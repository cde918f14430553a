"""Find the sentences that are closest in meaning to a query, with an ONNX model of MiniLM.

The first run downloads the model (90 MB) from Hugging Face, which keeps it in its cache.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation
from tqdm import tqdm

import oarlock
from oarlock import nn, static

MODEL = "Xenova/all-MiniLM-L6-v2"
# Longer sentences are cut, as the model's authors do.
MOST_TOKENS, BATCH_SIZE = 256, 32
QUERY = "How do I stop my boat from drifting away?"
SENTENCES = [
    "Let the dough rise overnight in a cool place.",
    "Drop the anchor and pay out plenty of line.",
    "The compiler fuses neighbouring loops into one.",
    "Tomatoes want six hours of sun and regular watering.",
    "Tie the dinghy to the jetty with a round turn and two half hitches.",
    "The night train to Vienna leaves from platform nine.",
    "A violin has four strings, tuned in fifths.",
    "Interest rates rose again, and mortgages became dearer.",
]


class Encoder:
    """Turns sentences into unit vectors. One compiled program serves every batch size and length."""

    def __init__(self, place):
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.truncation, tokenizer.padding = Truncation(MOST_TOKENS), Padding()
        self.tokenizer = tokenizer.compile()
        self.executor = static.Executor(place)
        self.program, _, (tokens,) = oarlock.onnx.load(hf_hub_download(MODEL, "onnx/model.onnx"))
        # An imported model is an ordinary program, so our own ops can follow it.
        with static.program_guard(self.program):
            mask = self.program.global_block().var("attention_mask").astype("float32").unsqueeze(-1)
            self.vectors = nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1), axis=1)

    def encode(self, sentences):
        batch = self.tokenizer.encode_batch(sentences)
        feed = {
            "input_ids": np.array([each.ids for each in batch], "int64"),
            "attention_mask": np.array([each.attention_mask for each in batch], "int64"),
            "token_type_ids": np.array([each.type_ids for each in batch], "int64"),
        }
        return self.executor.run(self.program, feed, fetch_list=[self.vectors])[0]


def rank(encoder, query, sentences):
    """(cosine similarity, sentence) for each sentence, the closest first."""
    (wanted,), scores = encoder.encode([query]), []
    # Sentences of like length need little padding.
    by_length = sorted(sentences, key=len)
    with tqdm(desc="Encoding", total=len(sentences), unit="sentence", leave=False, delay=1) as progress:
        for start in range(0, len(sentences), BATCH_SIZE):
            vectors = encoder.encode(by_length[start : start + BATCH_SIZE])
            scores += (vectors @ wanted).tolist()
            progress.update(len(vectors))
    return sorted(zip(scores, by_length, strict=True), reverse=True)


def read_sentences(path):
    return [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Rank sentences by how close in meaning they are to a query."
    )
    parser.add_argument("query", nargs="?", default=QUERY, help="what to look for (default: %(default)s)")
    parser.add_argument("--file", help="UTF-8 text with one sentence a line (default: eight built in)")
    parser.add_argument("--top", type=int, default=5, help="how many to show (default: %(default)s)")
    parser.add_argument("--place", choices=["cpu", "gpu"], default="cpu")
    arguments = parser.parse_args()
    try:
        sentences = read_sentences(arguments.file) if arguments.file else SENTENCES
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read the sentences: {error}")
    if not sentences or arguments.top < 1:
        parser.error("the file needs at least one sentence, and --top must be at least 1")
    print(arguments.query)
    for score, sentence in rank(Encoder(arguments.place), arguments.query, sentences)[: arguments.top]:
        print(f"{score:6.2f}  {sentence}")
