"""`gradstep train private` and `gradstep epsilon`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits
from test_recipe_data import idx

import gradstep as gs
from gradstep.cli import main
from gradstep.recipes import data

SEED = "918273645546372819"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_digits(prefix, part, relabel=lambda labels: labels):
    digits = load_digits()
    Path(f"{prefix}-images-idx3-ubyte").write_bytes(
        idx((digits.images[part] * 15).astype(np.uint8))
    )
    Path(f"{prefix}-labels-idx1-ubyte").write_bytes(
        idx(relabel(digits.target[part]).astype(np.uint8))
    )


def test_a_few_hundred_examples_are_learnt_within_the_budget_and_nothing_secret_shows(capsys):
    write_digits("train", slice(400))
    assert main(["train", "private", "--data=.", "--out=run", f"--seed={SEED}"]) == 0
    out, bar = capsys.readouterr()
    accuracy, epsilon = re.search(r"accuracy ([\d.]+)%, epsilon ([\d.]+)", out).groups()
    assert float(accuracy) > 40 and 2.99 < float(epsilon) <= 3
    assert "epsilon<=" in bar and "loss" not in out + bar
    files = {path.name: path.read_bytes() for path in Path("run").iterdir()}
    assert files.keys() == {"accuracy.png", "settings.json"}
    assert "seed" not in json.loads(files["settings.json"])
    assert all(SEED.encode() not in text for text in (*files.values(), (out + bar).encode()))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_one_step_in_half_precision_leaves_a_plot(precision):
    assert main(["train", "private", "--steps=1", "--noise=2", f"--precision={precision}"]) == 0
    assert Path("runs/private-1/accuracy.png").exists()


def test_the_test_set_is_held_out_and_alone_decides_the_classes():
    write_digits("train", slice(50), lambda labels: np.where(labels == 9, 77, labels))
    write_digits("t10k", slice(100, 160))
    images, held_out = data.load_with_held_out(Path())
    assert (len(images.labels), len(held_out.labels)) == (50, 60)
    assert "77" not in images.names and (images.labels == -1).any()


LOTS = ["--examples=60000", "--lot-size=2048", "--steps=1160"]


def test_the_calculator_goes_both_ways_and_rounds_to_the_safe_side(capsys):
    assert main(["epsilon", "--noise=2.15", *LOTS]) == 0
    exact = gs.privacy.epsilon_for_noise(2.15, 1e-5, 1160, 2048 / 60_000)
    assert exact <= float(capsys.readouterr().out.split()[1]) < exact + 1e-3
    assert main(["epsilon", "--epsilon=3", "--rate=0.5", "--steps=4"]) == 0
    noise = float(capsys.readouterr().out.split()[1])
    assert 2.99 < gs.privacy.epsilon_for_noise(noise, 1e-5, 4, 0.5) <= 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["epsilon", *LOTS], "--noise --epsilon is required"),
        (["epsilon", "--noise=1", "--steps=5"], "--rate"),
        (["epsilon", "--noise=1", "--delta=1", *LOTS], "--delta"),
        (["train", "private", "--loss-scale=128"], "does not take --loss-scale"),
        (["train", "private", "--sede", SEED], "unrecognized"),
    ],
)
def test_bad_options_are_one_line(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and SEED not in line
