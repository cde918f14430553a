"""The text generation sample with a tiny random model, against NumPy in float64 with no cache."""

import itertools
from types import SimpleNamespace

import generate_text
import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.executor.compiler.specialization import Specialization
from oarlock.kernels.cpu.codegen.target import using_target

CONFIG = SimpleNamespace(
    hidden_size=48,
    intermediate_size=40,
    num_attention_heads=6,
    num_key_value_heads=2,
    num_hidden_layers=2,
    vocab_size=50,
    rms_norm_eps=1e-5,
    rope_theta=100,
    eos_token_id=-1,
)
PROMPT, CAPACITY = [3, 1, 4, 1, 5, 9, 2], 24


def random_weights():
    layer = {"input_layernorm": (48,), "post_attention_layernorm": (48,), "mlp.down_proj": (48, 40)}
    layer |= {f"self_attn.{name}_proj": (48 if name in "qo" else 16, 48) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (40, 48) for name in ("gate", "up")}
    shapes = {f"layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (50, 48), "norm": (48,)}
    generator = np.random.default_rng(0)
    return {
        f"model.{name}.weight": (generator.normal(size=shape) / len(shape) ** 2).astype("bfloat16")
        for name, shape in shapes.items()
    }


WEIGHTS = random_weights()


def numpy_logits(ids):
    def weight(name):
        return WEIGHTS[f"model.{name}.weight"].astype("float64")

    def normalized(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weight(name)

    def rotated(heads):
        turns = np.exp(1j * np.arange(len(ids))[:, None, None] * 100 ** -(np.arange(4) / 4))
        pairs = (heads[..., :4] + 1j * heads[..., 4:]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weight("embed_tokens")[ids]
    for layer in ("layers.0", "layers.1"):
        given = normalized(x, f"{layer}.input_layernorm")
        query, key, value = (
            (given @ weight(f"{layer}.self_attn.{name}_proj").T).reshape(len(ids), -1, 8) for name in "qkv"
        )
        scores = np.einsum("qhd,khd->hqk", rotated(query), rotated(key).repeat(3, 1)) / np.sqrt(8)
        shares = np.exp(scores) * np.tri(len(ids))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), value.repeat(3, 1))
        x = x + mixed.reshape(len(ids), 48) @ weight(f"{layer}.self_attn.o_proj").T
        given = normalized(x, f"{layer}.post_attention_layernorm")
        gate, up = (given @ weight(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    return weight("embed_tokens") @ normalized(x[-1], "norm")


def test_logits_follow_the_cache(place):
    generator, ids = generate_text.Generator(place, CONFIG, WEIGHTS, CAPACITY), list(range(CAPACITY))
    # The last step goes back, as a second question would.
    for start, end in ((0, 7), (7, 8), (8, 9), (9, 12), (12, CAPACITY), (0, 1)):
        logits = generator.step(ids[start:end], start, generator.logits)
        np.testing.assert_allclose(logits, numpy_logits(ids[:end]), atol=2e-4)


def test_greedy_tokens_fill_the_cache_or_stop_at_the_last_token(place):
    generator, ids = generate_text.Generator(place, CONFIG, WEIGHTS, CAPACITY), list(PROMPT)
    while len(ids) <= CAPACITY:
        ids.append(numpy_logits(ids).argmax())
    answer = ids[len(PROMPT) :]
    assert list(generator.generate(PROMPT)) == answer
    generator.last_token = answer[5]
    assert list(generator.generate(PROMPT)) == answer[: answer.index(answer[5])]
    with pytest.raises(ValueError, match="the prompt has 25 tokens, but must have 1 to 24"):
        next(generator.generate([1] * 25))


def test_sampling_draws_from_the_likeliest_tokens(place):
    oarlock.seed(0)
    generator = generate_text.Generator(place, CONFIG, WEIGHTS, CAPACITY, temperature=2, top_k=3)
    drawn = np.bincount([next(generator.generate(PROMPT)) for _ in range(400)], minlength=50)
    logits = numpy_logits(PROMPT)
    chances = np.exp(logits / 2) * (logits >= np.sort(logits)[-3])
    assert not drawn[chances == 0].any()
    np.testing.assert_allclose(drawn / 400, chances / chances.sum(), atol=0.08)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_token_is_one_segment_that_serves_every_length(monkeypatch, temperature):
    generator = generate_text.Generator("cpu", CONFIG, WEIGHTS, CAPACITY, temperature)
    plan = static.plan(generator.program, "cpu", [generator.token])
    assert (len(plan.steps), plan.uncompiled, plan.flow.rewrites["attention"]) == (1, [], 2)
    assert "windows written in place: 4 put_slice" in str(plan)
    tokens = generator.generate(PROMPT)
    list(itertools.islice(tokens, 2))
    monkeypatch.setattr(Specialization, "__init__", lambda *_: pytest.fail("a new specialization"))
    assert len(list(tokens)) == CAPACITY - len(PROMPT) - 1


def test_a_16_bit_precision_halves_the_bytes_and_stays_near_float64():
    generator = generate_text.Generator("simulated", CONFIG, WEIGHTS, CAPACITY, precision="bfloat16")
    generator.step(PROMPT[:-1], 0, generator.logits)
    error = np.abs(generator.step(PROMPT[-1:], len(PROMPT) - 1, generator.logits) - numpy_logits(PROMPT))
    assert 1e-4 < error.max() < 0.2
    assert generator.weight_bytes == sum(each.size * (4 // each.ndim) for each in WEIGHTS.values())


def test_bfloat16_weights_lose_nothing_on_a_processor_that_multiplies_in_float32():
    with using_target("baseline"):
        generator = generate_text.Generator("cpu", CONFIG, WEIGHTS, CAPACITY, precision="bfloat16")
        logits = generator.step(PROMPT, 0, generator.logits)
    np.testing.assert_allclose(logits, numpy_logits(PROMPT), atol=2e-4)
