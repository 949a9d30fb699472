"""The fine-tuning example, on a tiny model that is built here."""

import runpy
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from gradstep.privacy import accounting

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "finetune.py")
WORDS = ["one", "two", "three", "vier", "fünf"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    sizes = dict(vocab_size=5, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    config = GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")

    def run(content, *options):
        (tmp_path / "text").write_bytes(content)
        arguments = [tmp_path / "text", "--model", tmp_path / "model", *options]
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_bf16_follows_fp32_where_torch_falls_behind(run, tmp_path):
    text = " ".join(WORDS * 400).encode("utf-8-sig")
    lines = run(text, "--compare", "--lr", 3e-4, "--steps", 40, "--out", tmp_path / "out")
    ours, full, theirs = ([*map(float, line.split()[2:])] for line in lines.splitlines()[-3:])
    gain = full[0] - full[-1]
    assert abs(ours[-1] - full[-1]) < 0.05 * gain
    assert theirs[-1] - full[-1] > 0.3 * gain
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_an_adapter_learns_privately_within_its_budget(run, tmp_path, monkeypatch):
    # The search for the noise takes seconds, and has its own tests. This noise fits.
    monkeypatch.setattr(accounting, "noise_for_budget", lambda *_: 3.0)
    text = " ".join(WORDS * 1100).encode()
    options = "--epsilon", 2, "--lr", 0.02, "--steps", 4, "--out", tmp_path / "out"
    spent, _, losses = run(text, *options).splitlines()
    assert spent.startswith(f"epsilon {accounting.epsilon_for_noise(3.0, 1e-5, 4, 32 / 69):.2f} ")
    first, *_, last = map(float, losses.split()[2:])
    assert last < 0.93 * first
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("content", "message"), [(b"one two", "2 tokens"), ("fünf".encode("utf-16"), "as UTF-8")]
)
def test_unfit_text_is_refused(run, capsys, content, message):
    with pytest.raises(SystemExit):
        run(content)
    assert message in capsys.readouterr().err
