"""Stream an answer from SmolLM2, a Llama-like chat model built from our layers, with its KV cache as state.

The first run downloads the model (270 MB) from Hugging Face, which keeps it in its cache.
"""

import argparse
import itertools
import json
import math
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file

import oarlock
from oarlock import nn, static
from oarlock.nn import functional

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model's chat template, for one question.
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
QUESTION = "Why does a rowing boat need oarlocks?"


class Matrix(nn.Layer):
    """A weight that is stored in `dtype`. A matmul or a look-up widens only what it reads, as it reads it."""

    def __init__(self, rows, columns, dtype):
        super().__init__()
        self.weight = self.create_parameter([rows, columns], dtype=dtype)

    def widened(self):
        return self.weight if self.weight.dtype == oarlock.float32 else self.weight.astype("float32")

    def forward(self, x):
        return x @ self.widened()


class RMSNorm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.weight, self.epsilon = self.create_parameter([config.hidden_size]), config.rms_norm_eps

    def forward(self, x):
        return functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)[0]


class SelfAttention(nn.Layer):
    """Writes the new tokens' keys and values into its caches, and attends to all that those hold so far."""

    def __init__(self, config, capacity):
        super().__init__()
        width, self.size = config.hidden_size, config.hidden_size // config.num_attention_heads
        shape = [capacity, config.num_key_value_heads, self.size]
        self.q_proj, self.o_proj = (Matrix(width, width, config.stored_as) for _ in range(2))
        self.k_proj, self.v_proj = (Matrix(width, math.prod(shape[1:]), config.stored_as) for _ in range(2))
        self.keys, self.values = (
            static.create_global_var(shape, 0, "float32", persistable=True) for _ in range(2)
        )

    def forward(self, x, span):
        query, key, value = (
            layer(x).unflatten(1, [-1, self.size]) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        self.keys[span.start : span.end] = span.rotated(key)
        self.values[span.start : span.end] = value
        seen = self.keys[: span.end], self.values[: span.end]
        mixed = functional.scaled_dot_product_attention(span.rotated(query), *seen, span.is_visible)
        return self.o_proj(mixed.flatten(1))


class Span:
    """What all layers need to know of the new tokens' positions, which are from `start` up to `end`."""

    def __init__(self, config, start, end):
        self.start, self.end = start, end
        positions, size = oarlock.arange(start, end), config.hidden_size // config.num_attention_heads
        self.is_visible = oarlock.arange(end) <= positions[:, None]
        frequencies = np.float32(config.rope_theta) ** -(np.arange(0, size, 2, "float32") / size)
        angles = positions.astype("float32")[:, None, None] * oarlock.to_tensor(frequencies)
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotated(self, heads):
        """The rotary position embedding, which pairs the two halves of each head."""
        first, second = heads.chunk(2, -1)
        return oarlock.concat(
            [first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1
        )


class FeedForward(nn.Layer):
    def __init__(self, config):
        super().__init__()
        sizes = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = (Matrix(*sizes, config.stored_as) for _ in range(2))
        self.down_proj = Matrix(*sizes[::-1], config.stored_as)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config, capacity):
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), SelfAttention(config, capacity)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), FeedForward(config)

    def forward(self, x, span):
        x = x + self.self_attn(self.input_layernorm(x), span)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    """Scores every token as the one that follows `ids`, which themselves follow `start` earlier tokens."""

    def __init__(self, config, capacity):
        super().__init__()
        self.config, self.embed_tokens = (
            config,
            Matrix(config.vocab_size, config.hidden_size, config.stored_as),
        )
        self.layers = nn.LayerList([Block(config, capacity) for _ in range(config.num_hidden_layers)])
        self.norm = RMSNorm(config)

    def forward(self, ids, start):
        x = functional.embedding(ids, self.embed_tokens.weight).astype("float32")
        span = Span(self.config, start, start + oarlock.shape(ids)[0])
        for layer in self.layers:
            x = layer(x, span)
        return oarlock.matmul(self.norm(x[-1]), self.embed_tokens.widened(), transpose_y=True)


def choose_token(logits, temperature, top_k):
    if temperature == 0:
        return logits.argmax()
    best, tokens = logits.topk(min(top_k, logits.shape[0]))
    return tokens[oarlock.multinomial(functional.softmax((best - best[0]) / temperature))][0]


class Generator:
    """One compiled program reads a prompt of any length, and then makes one token in each run."""

    def __init__(self, place, config, weights, capacity, temperature=0.0, top_k=50, precision="float32"):
        """`weights` are named and laid out as in `transformers`. The caches hold `capacity` tokens.

        The matrices are stored in `precision`, and multiplied in it if the place has the hardware.
        """
        self.capacity, self.last_token = capacity, config.eos_token_id
        self.program, startup, self.scope = static.Program(), static.Program(), static.Scope()
        with static.program_guard(self.program, startup), oarlock.utils.unique_name.guard():
            model = Llama(SimpleNamespace(**vars(config), stored_as=precision), capacity)
            self.logits = model(static.data("ids", [None], "int64"), static.data("start", [], "int64"))
            self.token = choose_token(self.logits, temperature, top_k)
        self.executor = static.Executor(place, precision=precision)
        with static.scope_guard(self.scope):
            for name, parameter in model.named_parameters():
                values = weights[f"model.{name}"]
                # PyTorch keeps a linear layer's weight transposed.
                parameter.set_value(
                    (values.T if "_proj" in name else values).astype(parameter.dtype, order="C")
                )
            self.executor.run(startup)
        self.weight_bytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in model.parameters())

    def step(self, ids, start, fetch):
        feed = {"ids": np.array(ids, "int64"), "start": np.array(start, "int64")}
        return self.executor.run(self.program, feed, [fetch], scope=self.scope)[0]

    def generate(self, prompt):
        """Yields tokens until the model ends its answer, or the caches are full."""
        if not 0 < len(prompt) <= self.capacity:
            raise ValueError(f"the prompt has {len(prompt)} tokens, but must have 1 to {self.capacity}")
        ids, start = prompt, 0
        while start + len(ids) <= self.capacity:
            if (token := self.step(ids, start, self.token).item()) == self.last_token:
                return
            yield token
            ids, start = [token], start + len(ids)


def download(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, name)


def load_config():
    return SimpleNamespace(**json.loads(Path(download("config.json")).read_bytes()))


def load_tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(download("tokenizer.json")).compile()


def load_weights():
    """They are bfloat16, which NumPy knows once Oarlock is imported."""
    return load_file(download("model.safetensors"))


def seconds_to_read(size):
    """The least time in which NumPy's matrix-vector product reads that many bytes, on all cores."""
    matrix, vector, times = np.ones((size // 2**14, 2**12), "float32"), np.ones(2**12, "float32"), []
    for _ in range(20):
        begun = time.perf_counter()
        matrix @ vector
        times.append(time.perf_counter() - begun)
    return min(times)


def report_speed(times, size):
    """A token reads every weight once, so the memory's speed limits the rate."""
    rate, limit = 1 / np.median(np.diff(times)), 1 / seconds_to_read(size)
    print(
        f"{rate:.1f} tokens a second. The host can read {size / 1e6:.0f} MB of weights {limit:.1f} times "
        f"a second, so that is {rate / limit:.0%} of its limit.",
        file=sys.stderr,
    )


def main(command_line=None):
    parser = argparse.ArgumentParser(description="Answer a question with SmolLM2-135M-Instruct.")
    parser.add_argument("question", nargs="?", default=QUESTION, help="(default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0, help="(default: 0, the likeliest token)")
    parser.add_argument("--top-k", type=int, default=50, help="sample among so many (default: %(default)s)")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument("--speed", action="store_true", help="compare the rate with the memory's limit")
    parser.add_argument("--place", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the weights, and of the matmuls where the place has the hardware (default: %(default)s)",
    )
    arguments = parser.parse_args(command_line)
    if min(arguments.tokens, arguments.top_k) < 1 or not (
        arguments.temperature == 0 or 1e-6 <= arguments.temperature <= 1e6
    ):
        parser.error("--tokens and --top-k must be at least 1, and --temperature 0 or from 1e-6 to 1e6")
    config, tokenizer = load_config(), load_tokenizer()
    prompt = tokenizer.encode(TEMPLATE.format(arguments.question)).ids
    if (needed := len(prompt) + arguments.tokens) > config.max_position_embeddings:
        parser.error(
            f"the prompt has {len(prompt)} tokens and the answer up to {arguments.tokens}, but the model "
            f"takes only {config.max_position_embeddings} in all; shorten the question or lower --tokens"
        )
    if arguments.seed is not None:
        oarlock.seed(arguments.seed)
    print("Loading and compiling...", file=sys.stderr)
    # A power of two lets most questions share one compiled program in the disk cache.
    capacity = max(1024, 1 << (needed - 1).bit_length())
    choices = arguments.temperature, arguments.top_k, arguments.precision
    generator = Generator(arguments.place, config, load_weights(), capacity, *choices)
    stream, times = tokenizer.decode_stream(), []
    for token in itertools.islice(generator.generate(prompt), arguments.tokens):
        print(stream.step(token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if arguments.speed and len(times) > 1:
        report_speed(times, generator.weight_bytes)


if __name__ == "__main__":
    main()
