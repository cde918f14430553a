"""The text generation sample, against `transformers` with the same downloaded weights."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")

import generate_text as sample

import downloads

TOKENS = 32
# It runs in a process of its own, since it needs another version of `tokenizers`.
WITH_TRANSFORMERS = """
import json, sys, torch, transformers
torch.set_num_threads(1)
name, question, count = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
chat = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
prompt = inputs["input_ids"][0].tolist()
answer = model.generate(**inputs, max_new_tokens=int(count), do_sample=False)[0, len(prompt):].tolist()
print(json.dumps([prompt, answer, tokenizer.decode(answer)]))
"""


def test_greedy_tokens_equal_those_of_transformers(capsys, monkeypatch):
    # Without -P, transformers would take this checkout's `kernels` folder for the package of that name.
    command = [sys.executable, "-P", "-c", WITH_TRANSFORMERS, sample.MODEL, sample.QUESTION, str(TOKENS)]
    printed = subprocess.check_output(command, env=downloads.environment_with_transformers())
    prompt, answer, text = json.loads(printed.splitlines()[-1])
    generate, seen = sample.Generator.generate, []

    def recorded(generator, ids):
        seen.extend(ids)
        for token in generate(generator, ids):
            seen.append(token)
            yield token

    monkeypatch.setattr(sample.Generator, "generate", recorded)
    sample.main(["--tokens", str(TOKENS)])
    assert seen == prompt + answer
    assert capsys.readouterr().out == text + "\n"


def test_a_prompt_that_is_too_long_is_refused(capsys):
    with pytest.raises(SystemExit):
        sample.main(["row " * 8000])
    assert "the model takes only 8192 in all" in capsys.readouterr().err
