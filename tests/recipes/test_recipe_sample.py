"""`gradstep sample`, and evaluation on the average."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from recipe_support import DATA, PIXELS, QUICK, before_step, ctrl_c, pixels, train, write_data

from gradstep.recipes import data, glow, joint_glow
from gradstep.recipes.cli import main
from gradstep.recipes.settings import Request
from gradstep.recipes.trainer import pictures, sampling


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of each recipe, whose data is gone. SAGAN's was interrupted."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch, before_step("sagan", 1, ctrl_c):
        patch.chdir(folder)
        write_data()
        for recipe in QUICK:
            train(recipe, f"--out={recipe}", *["--lr=1"] * ("glow" in recipe))
        os.rename(DATA, "moved.npz")
    return folder


@pytest.fixture(autouse=True)
def among_the_runs(runs, monkeypatch):
    monkeypatch.chdir(runs)


@pytest.mark.parametrize("recipe", ["acgan", "sagan", "glow"])
def test_it_draws_what_the_run_did_and_overwrites_nothing(recipe):
    assert main(["sample", recipe]) == main(["sample", recipe, "--seed=1"]) == 0
    own, same, other = (pixels(f"{recipe}/samples{n}.png") for n in ("", "-1", "-2"))
    assert np.array_equal(own, same)
    assert not np.array_equal(own, other)


def test_classes_and_count():
    rows = sampling.draw(sampling.read(Path("sagan")), Request(classes=("2", "0"), count=70))
    assert [(name, images.shape) for name, images in rows] == [(n, (70, 1, 4, 4)) for n in "20"]


def test_glow_is_sampled_and_evaluated_on_its_average():
    saved, cold = sampling.read(Path("glow")), Request(count=1, temperature=0)
    model = glow.Glow((1, 4, 4), classes=3, depth=1, width=4)
    state = saved.optimizers["flow"]["state"]
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(state[index]["average"])

    def drawn(checkpoint):
        return torch.cat([images for _, images in sampling.draw(checkpoint, cold)])

    assert torch.equal(drawn(saved), glow.sample(model, torch.arange(3), temperature=0))
    assert not torch.equal(drawn(saved), drawn(replace(saved, average=None)))

    _, held_out = data.load_with_held_out(Path("moved.npz"), all_classes=True)
    torch.manual_seed(0)
    found, _ = glow.statistics(model, held_out.pixels, held_out.labels)
    expected = {"step": 4} | {name: value.item() for name, value in found.items()}
    assert json.loads(Path("glow/results.json").read_text()) == pytest.approx(expected)


def test_joint_glow_translates_files_and_folders():
    Path("mine").mkdir()
    for name, image in zip(["one.png", "mine/b.png", "mine/c.bmp"], PIXELS, strict=False):
        Image.fromarray(image).convert("RGB").save(name)
    assert main(["sample", "joint-glow", "one.png", "mine", "--out=new/out.png"]) == 0

    model = joint_glow.JointGlow(*(glow.Glow((1, 4, 4), depth=1, width=4) for _ in "AB"))
    model.load_state_dict(sampling.read(Path("joint-glow")).average)
    a = torch.from_numpy(PIXELS[:3, None])
    rows = [("A", a / 255), ("A to B", joint_glow.translate(model, a))]
    assert Path("new/out.png").read_bytes() == pictures.grid(rows)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nowhere", "nowhere is not the folder of a run"),
        ("private", "no images to draw"),
        ("joint-glow", "gradstep sample RUN IMAGE"),
        ("joint-glow missing.png", "missing.png does not exist"),
        ("glow photo.png", "only a joint-glow run takes images"),
        ("glow --classes cat", "no class 'cat', only 0, 1, 2"),
        ("acgan --temperature=1", "is for flows"),
        ("glow --out=glow/losses.png", "exists already"),
        ("glow --out=picture.jpg", "must end in .png"),
    ],
)
def test_a_bad_request_is_one_line(capsys, arguments, cause):
    assert main(["sample", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
