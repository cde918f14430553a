"""The samples do what they promise."""

import pytest
import train_characters
import train_dates
import train_digits

from oarlock import static


def test_digits_reach_96_percent_on_held_out_images(place):
    assert train_digits.train(place, "compiled") >= 0.96


def test_digits_reach_96_percent_in_reference_mode():
    assert train_digits.train("cpu", "reference") >= 0.96


def test_every_op_of_the_digits_training_step_is_compiled(place):
    programs = train_digits.build_programs()
    plan = static.plan(programs.main, place, fetch_list=[programs.loss])
    assert plan.uncompiled == []


def test_a_beam_search_rewrites_new_dates(monkeypatch):
    monkeypatch.setattr(train_dates, "FORMATS", ["%d.%m.%Y"])
    assert sum(wanted == answer for _, wanted, answer in train_dates.train("cpu", steps=100)) >= 180


def test_the_transformer_learns_a_text_and_writes_on(place):
    sentence = "the quick brown fox jumps over a lazy dog. "
    loss, written = train_characters.train(place, sentence * 30, steps=60, length=90)
    assert loss < 0.1
    assert written == (sentence * 3)[:90]


@pytest.mark.parametrize(("precision", "level"), [("bfloat16", "O2"), ("float16", "O1")])
def test_the_transformer_learns_in_mixed_precision(precision, level):
    text = "the quick brown fox jumps over a lazy dog. " * 30
    loss, written = train_characters.train("simulated", text, 60, 90, precision=precision, level=level)
    assert loss < 0.1
    assert written == text[:90]


def test_every_op_of_the_transformer_is_compiled(place):
    model = train_characters.Writer(20)
    fetches = [train_characters.build_training(model, 10)[0], train_characters.build_writing(model)]
    assert static.plan(static.default_main_program(), place, fetches).uncompiled == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_transformer_reads_text_as_editors_save_it(tmp_path, encoding):
    (file := tmp_path / "text").write_bytes(("naïve\r\n" * 50).encode(encoding))
    assert train_characters.read_text(file) == "naïve\n" * 50
