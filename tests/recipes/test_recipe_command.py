"""`gradstep train` as a user meets it: options, errors and what it leaves behind."""

import io
import json
import re
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import recipe_support
import torch
from PIL import Image
from recipe_support import DATA, ctrl_c, listing, pixels

from gradstep.recipes import acgan
from gradstep.recipes.cli import main
from gradstep.recipes.settings import RECIPES
from gradstep.recipes.trainer import pictures

RESULTS = ["checkpoint.pt", "losses.png", "results.json", "samples.png", "settings.json"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    recipe_support.write_data(tmp_path / DATA)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")


def train(*options):
    return recipe_support.train("acgan", "--steps=1", f"--data={Path('..', DATA)}", *options)


def test_default_runs_get_a_folder_each_and_follow_their_seed():
    for options in [], [], ["--seed=1"]:
        assert main(["train", "acgan", "--steps=1", *options]) == 0
    assert listing("runs") == ["acgan-1", "acgan-2", "acgan-3"]
    assert listing("runs/acgan-1") == RESULTS
    first, again, other = (pixels(f"runs/acgan-{n}/samples.png") for n in (1, 2, 3))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    settings = json.loads(Path("runs/acgan-3/settings.json").read_text())
    assert (settings["precision"], settings["seed"]) == ("fp16", 1)


@pytest.mark.parametrize(
    ("precision", "loss_scale", "dtype", "scale"),
    [
        ("fp16", "auto", torch.float16, 65536),
        ("fp16", "128", torch.float16, 128),
        ("fp16", "none", torch.float16, 1),
        ("bf16", "auto", torch.bfloat16, 1),
        ("fp32", "dynamic", torch.float32, 65536),
    ],
)
def test_options_reach_every_player(monkeypatch, capsys, precision, loss_scale, dtype, scale):
    dtypes, real_step = set(), acgan.train_step

    def watched_step(model, *rest):
        dtypes.update(parameter.dtype for parameter in model.parameters())
        return real_step(model, *rest)

    monkeypatch.setattr(acgan, "train_step", watched_step)
    assert train(f"--precision={precision}", f"--loss-scale={loss_scale}") == 0
    assert dtypes == {dtype}
    assert re.findall(r"loss scale (\S+)", capsys.readouterr().out) == [str(scale)] * 3


def test_a_run_that_only_overflows_says_so(capsys):
    assert train("--loss-scale=1e30") == 1
    output, errors = capsys.readouterr()
    assert output.count("most steps overflowed") == 3
    assert "try a lower --loss-scale" in errors


@pytest.mark.parametrize(
    "run", ["glow --lr=1e3", "glow --lr=1e30", "joint-glow --lr=1e4", "private --lr=1e6"]
)
def test_a_run_that_diverges_fails_and_so_does_its_command_again(capsys, run):
    for _ in range(2):
        assert recipe_support.train(*run.split(), f"--data=../{DATA}") == 1
        assert "the run in run failed: it diverged" in capsys.readouterr().err
    assert recipe_support.saved()["history"]["step"] == 4


@pytest.mark.parametrize(
    "option",
    [
        "--precision=fp8",
        *(f"--loss-scale={value}" for value in ["0", "-8", "nan", "inf", "big"]),
        *(f"--steps={value}" for value in ["0", "-1", "1.5", "9" * 30]),
        *(f"--steps={value}" for value in ["1,5", "1.000", "0,001", "1e-3", "1e999999999", "nan"]),
        *(f"--seed={value}" for value in ["-1", 2**32]),
        "--out=",
        "--size=257",
        "--batch-size=1",
        "--save-every=-1",
        "--depth=2",
    ],
)
def test_a_bad_option_is_named_in_one_line(capsys, option):
    with pytest.raises(SystemExit) as stop:
        train(option)
    assert stop.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert option.partition("=")[0] in line
    assert listing(".") == []


def test_missing_data_writes_nothing(capsys):
    assert train("--data=nowhere") == 1
    assert capsys.readouterr().err == "gradstep: error: nowhere does not exist\n"
    assert listing(".") == []


@pytest.mark.parametrize("name", RESULTS[1:])
def test_earlier_results_are_kept(capsys, name):
    Path(name).write_text("earlier")
    assert train("--out=.") == 1
    assert f"already holds {name}" in capsys.readouterr().err
    assert listing(".") == [name]
    assert Path(name).read_text() == "earlier"


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_an_unusable_out_fails_before_training(capsys, out):
    Path("file").touch()
    assert train(f"--out={out}") == 1
    (line,) = capsys.readouterr().err.splitlines()  # so no progress bar either
    assert out in line


def test_a_missing_extra_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert train() == 1
    assert 'scikit-learn: run pip install ".[recipes]"' in capsys.readouterr().err


@pytest.mark.parametrize("device", ["gpu", "meta", "cuda:99"])
def test_an_unusable_device_writes_nothing(capsys, device):
    assert train(f"--device={device}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"--device {device} cannot be used" in line
    assert listing(".") == []


def test_ctrl_c_before_the_first_step_leaves_a_run(monkeypatch):
    real = acgan.make_optimizers
    monkeypatch.setattr(acgan, "make_optimizers", lambda *a, **k: ctrl_c() or real(*a, **k))
    assert train() == 130
    assert listing("run") == RESULTS
    assert recipe_support.saved()["history"]["step"] == 0


def test_summaries_go_on_across_a_resume():
    assert train("--precision=fp32", "--summaries=2", "--steps=3") == 0
    assert train("--precision=fp32", "--summaries=2", "--steps=6") == 0
    events = recipe_support.scalars("run")
    losses = recipe_support.saved()["history"]["curves"]["Q"]
    assert events["train/Q"] == {step: losses[step - 1].item() for step in (2, 4, 6)}
    assert list(events["gradstep_3/grad_norm"]) == [2, 4, 6]


@pytest.mark.parametrize("recipe", ["acgan", "sagan", "glow", "joint-glow"])
def test_data_out_and_steps_are_enough(recipe, as_shipped):
    for number, name in enumerate(["$\\x$ <b>", "chèvre"] * 3):
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 3 + number), (40 * number, 0, 9)).save(f"photos/{name}/{number}.jpg")
    assert main(["train", recipe, "--data=photos", "--out=run", "--steps=1"]) == 0
    assert listing("run") == RESULTS


def test_the_grid_has_a_row_for_each_class_and_wraps_a_long_one():
    shades = torch.arange(2 * pictures.COLUMNS).view(2, -1)
    images = (shades / 255).view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
    for rows in [("", images)], [("", half) for half in images.chunk(2)]:
        tiles = pixels(io.BytesIO(pictures.grid(rows)))[pictures.GAP :, pictures.GAP :, 0]
        height, width = tiles.shape
        assert tiles[:: height // 2, :: width // pictures.COLUMNS].tolist() == shades.tolist()


def test_a_single_step_shows_in_the_plot(as_shipped):
    plot = pixels(io.BytesIO(pictures.losses({"D": [1.0]}))).astype(int)
    away_from_the_legend = plot[:, : plot.shape[1] * 3 // 4]
    assert np.ptp(away_from_the_legend, axis=2).max() > 100  # all but the curves is grey


def test_the_help_gives_every_setting_and_each_recipes_default(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for kind in RECIPES.values():
        assert all(f"--{field.name.replace('_', '-')} " in text for field in fields(kind))
    assert "(default: 8 for glow; 4 for joint-glow)" in text
    assert "40 epochs for private" in text
