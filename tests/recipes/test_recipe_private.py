"""`gradstep train private`: that it learns, what it spends, and what it keeps to itself."""

import functools
import itertools
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from recipe_support import before_step, contents, ctrl_c, listing, saved, scalars
from test_recipe_data import idx
from tqdm import tqdm

import gradstep as gs
from gradstep.privacy import accounting
from gradstep.recipes import data, private
from gradstep.recipes.cli import main
from gradstep.recipes.settings import PrivateSettings
from gradstep.recipes.trainer import pictures
from gradstep.recipes.trainer.private_plan import make_plan

SEED = 271828182845904523536028747135266249775
RESULTS = ["accuracy.png", "checkpoint.pt", "results.json", "settings.json"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def after_each_step(monkeypatch):
    def call(function):
        real_step = private.train_step

        def watched_step(model, optimizer, lot):
            real_step(model, optimizer, lot)
            function(model)

        monkeypatch.setattr(private, "train_step", watched_step)

    return call


def train(*options):
    """With much noise, for which accounting is quick."""
    return main(["train", "private", "--steps=2", "--noise=20", "--lot-size=30", *options])


def write_pair(prefix, pixels, labels):
    for name, array in {"images-idx3": pixels, "labels-idx1": labels}.items():
        Path(f"{prefix}-{name}-ubyte").write_bytes(idx(np.asarray(array, np.uint8)))


def test_the_defaults_learn_from_a_few_hundred_images(capsys, monkeypatch, as_shipped):
    # A coarser grid still bounds epsilon, and is ten times as quick. Its results are not kept.
    monkeypatch.setattr(accounting, "_GRID", 1e-3)
    monkeypatch.setattr(accounting, "_epsilon", functools.cache(accounting._epsilon.__wrapped__))
    digits = data.load(None)
    write_pair("train", digits.pixels[:400, 0], digits.labels[:400])
    assert main(["train", "private", "--data=.", "--out=run", f"--seed={SEED}"]) == 0
    output, bar = capsys.readouterr()
    accuracy, epsilon = re.search(r"accuracy (\S+)%, epsilon (\S+),", output).groups()
    assert float(accuracy) > 40
    assert 2.99 < float(epsilon) <= 3
    assert "80 held-out images, which are not protected" in output
    assert "epsilon<=" in bar and "loss" not in output + bar
    assert listing("run") == RESULTS


def test_the_defaults_for_60000_images_are_the_papers():
    plan = make_plan(PrivateSettings(noise=2.15), 60_000)
    assert (plan.lot_size, plan.steps, plan.clip, plan.delta) == (2048, 1160, 0.1, 1e-5)
    assert plan.lr == pytest.approx(4, rel=0.05)
    assert make_plan(PrivateSettings(noise=1), 2_000_000).delta == 1e-7
    assert sum(p.numel() for p in private.make_model((1, 28, 28), 10).parameters()) == 26_010


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 40), (3, 256, 256)])
def test_the_model_takes_any_shape(shape):
    assert private.make_model(shape, 7)(torch.rand(2, *shape)).shape == (2, 7)


def test_the_bar_never_shows_less_than_was_spent(monkeypatch, capsys, after_each_step):
    drawn, shown, curves = [], [], []
    monkeypatch.setattr(tqdm, "display", lambda bar, **k: drawn.append(str(bar)))
    monkeypatch.setattr(pictures, "accuracy", lambda curve, _: curves.append(curve) or b"")
    after_each_step(lambda _: shown.append(float(re.search(r"epsilon<=([\d.]+)", drawn[-1])[1])))
    assert train("--steps=8", "--delta=1e-6") == 0
    spent = [gs.privacy.epsilon_for_noise(20, 1e-6, n, 30 / 1438) for n in range(9)]
    assert all(bound >= epsilon for bound, epsilon in zip(shown, spent[1:], strict=True))
    assert shown[0] < shown[-1] < spent[-1] * 1.001
    assert list(curves[0]) == [spent[n] for n in (0, 1, 2, 4, 8)]


def test_only_a_seed_repeats_a_run_and_all_its_bits_count(after_each_step):
    weights = []
    after_each_step(lambda model: weights.append(model[1].weight.detach().clone()))
    for options in [f"--seed={SEED}"], [f"--seed={SEED}"], [f"--seed={SEED + 2**64}"], [], []:
        assert train("--steps=1", *options) == 0
    assert listing("runs/private-1") == RESULTS
    assert torch.equal(weights[0], weights[1])
    assert len({weight.numpy().tobytes() for weight in weights}) == 4


def test_the_seed_leaves_no_trace(capsys):
    assert train("--out=seeded", f"--seed={SEED}") == 0
    state, output = torch.get_rng_state(), capsys.readouterr()
    assert str(SEED) not in output.out + output.err
    for content in contents("seeded").values():
        assert str(SEED).encode() not in content and SEED.to_bytes(16, "little") not in content
    assert str(SEED) not in repr(PrivateSettings(seed=SEED))
    assert train("--out=other", f"--seed={2**64}") == 0
    assert Path("seeded/settings.json").read_text() == Path("other/settings.json").read_text()
    assert "seed" not in json.loads(Path("seeded/settings.json").read_text())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("typo", ["--seed={}x", "--seed=-{}", "--sed={}", "--s={}", "--sed {}"])
def test_a_mistyped_seed_is_not_quoted(capsys, typo):
    with pytest.raises(SystemExit):
        train(*typo.format(SEED).split())
    (line,) = capsys.readouterr().err.splitlines()
    assert str(SEED) not in line


@pytest.mark.parametrize("seed", [0, 42, 2**64 - 1])
def test_a_seed_that_could_be_guessed_is_refused_and_not_quoted(capsys, seed):
    with pytest.raises(SystemExit):
        train(f"--seed={seed}")
    (line,) = capsys.readouterr().err.splitlines()
    assert 'python -c "import secrets; print(secrets.randbits(128))"' in line
    assert str(seed) not in line
    assert listing(".") == []
    with pytest.raises(ValueError, match=r"at least 2\^64"):
        PrivateSettings(seed=seed)


@pytest.mark.filterwarnings("error:.*no fast path")
@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_options_reach_the_training(monkeypatch, name, dtype):
    seen, real = [], private.make_optimizer
    monkeypatch.setattr(private, "make_optimizer", lambda *a, **k: seen.extend(a) or real(*a, **k))
    assert train(f"--precision={name}", "--clip=0.5", "--lr=0.25", "--out=run") == 0
    model, privacy, lr = seen
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert (privacy.noise, privacy.lot_size, privacy.clip, lr) == (20, 30, 0.5, 0.25)
    settings = json.loads(Path("run/settings.json").read_text())
    assert (settings["examples"], settings["delta"], settings["lr"]) == (1438, 1e-5, 0.25)
    assert listing("run") == RESULTS


def test_ctrl_c_reports_what_was_spent(capsys, after_each_step):
    after_each_step(lambda _: ctrl_c())
    assert train("--steps=100", "--out=cut") == 130
    epsilon = float(re.search(r"%, epsilon (\S+),", capsys.readouterr().out)[1])
    assert 1 <= epsilon / gs.privacy.epsilon_for_noise(20, 1e-5, 1, 30 / 1438) < 1.001
    assert listing("cut") == RESULTS


def lots_in_the_ledger(folder):
    (group,) = saved(folder)["optimizers"]["classifier"]["param_groups"]
    return json.loads(group["gradstep"]["privacy"])["lots"]


def test_nothing_is_told_of_weights_that_the_saved_ledger_does_not_cover(monkeypatch, capsys):
    evaluations = itertools.count()
    monkeypatch.setattr(private, "accuracy", lambda *_: next(evaluations) / 100)
    options = "--steps=16", "--summaries=1", "--out=run"  # it stops at 0, 1, 4, 9 and 16
    with monkeypatch.context() as later:
        full_disk = mock.Mock(side_effect=OSError("disk full"))
        with before_step("private", 6, lambda: later.setattr(os, "fsync", full_disk)):
            assert train(*options) == 1
    assert lots_in_the_ledger("run") == saved()["history"]["step"] == 4
    assert set(re.findall(r"accuracy.(\d)", "".join(capsys.readouterr()))) == {"0", "1", "2"}
    steps = {tag: list(values) for tag, values in scalars("run").items()}
    assert steps == {"held_out/accuracy": [0, 1, 4], "held_out/epsilon": [0, 1, 4]}
    assert listing("run") == ["checkpoint.pt", "settings.json", "summaries"]

    assert train(*options) == 0  # with no seed, on fresh lots and noise
    assert lots_in_the_ledger("run") == 16
    spent = json.loads(Path("run/results.json").read_text())["epsilon"]
    assert spent == gs.privacy.epsilon_for_noise(20, 1e-5, 16, 30 / 1438)


def test_only_the_noised_weights_depend_on_the_training_images(capsys):
    write_pair("t10k", np.ones((2, 3, 3)), [0, 1])
    for out, shade, label in ("first", 0, 1), ("second", 255, 9):
        write_pair("train", np.full((30, 3, 3), shade), [0, label] * 15)
        assert train("--data=.", f"--out={out}") == 0
    first, second = saved("first"), saved("second")
    for public in "settings", "shape", "classes", "average":
        assert first[public] == second[public]
    assert first["history"]["curves"] == {}


def test_a_resume_knows_its_training_images_by_a_digest_outside_the_run(capsys):
    def resume(shade, out="run"):
        write_pair("train", np.full((30, 3, 3), shade), [0, 1] * 15)
        return train("--data=.", f"--out={out}")

    write_pair("t10k", np.ones((2, 3, 3)), [0, 1])
    with before_step("private", 0, ctrl_c):
        assert resume(0) == 130
    before = contents("run")
    assert resume(9) == 1
    assert "was trained on other images" in capsys.readouterr().err
    assert contents("run") == before
    state = Path(os.environ["XDG_STATE_HOME"], "gradstep")
    assert state.stat().st_mode & 0o777 == 0o700
    assert not any(d.read_bytes() in file for d in state.iterdir() for file in before.values())

    shutil.copytree("run", "copy")
    assert resume(0) == 0
    assert "began elsewhere" not in capsys.readouterr().out
    assert resume(0, "copy") == 0
    assert "began elsewhere" in capsys.readouterr().out


def test_a_run_needs_no_home(monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    assert train() == 0
    assert "by path and count" in capsys.readouterr().out


def test_a_private_run_cannot_be_extended(capsys):
    assert train("--out=run") == 0
    assert train("--out=run", "--steps=3") == 1
    assert "has --steps 2, not 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("private --noise=1 --epsilon=1", "not allowed with"),
        ("private --noise=0", "--noise"),
        ("private --loss-scale=8", "does not take --loss-scale"),
        ("acgan --epsilon=1", "does not take --epsilon"),
        ("joint-glow --data-b=.", "--data-b needs --data"),
        ("glow --weight-y=1", "--weight-y needs --conditional"),
    ],
)
def test_a_bad_option_is_named_in_one_line(capsys, command, named):
    with pytest.raises(SystemExit):
        main(["train", *command.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


def test_a_lot_larger_than_the_data_writes_nothing(capsys):
    assert train("--lot-size=1439") == 1
    assert "more than the 1,438 training images" in capsys.readouterr().err
    assert listing(".") == []


def test_a_missing_accountant_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    assert train() == 1
    assert "dp-accounting: run pip install" in capsys.readouterr().err


@pytest.mark.parametrize("prefixes", [("train", "t10k"), ("emnist-a-train", "emnist-a-test")])
def test_the_test_pair_is_held_out_and_alone_names_the_classes(monkeypatch, prefixes):
    write_pair(prefixes[0], np.zeros((4, 3, 3)), [3, 5, 4, 9])
    write_pair(prefixes[1], np.ones((2, 3, 3)), [5, 3])
    images, held_out = data.load_with_held_out(Path())
    assert images.names == held_out.names == ["3", "5"]
    assert (images.labels.tolist(), held_out.labels.tolist()) == ([0, 1, -1, -1], [1, 0])
    judged = []
    monkeypatch.setattr(private, "accuracy", lambda _, pixels, labels: judged.append(pixels) or 0)
    assert train("--data=.", "--lot-size=4") == 0
    assert torch.cat(judged).unique().tolist() == [1]


def test_without_a_test_pair_a_fixed_fifth_is_held_out():
    write_pair("train", np.arange(100).reshape(100, 1, 1), np.arange(100) // 50)
    (images, held_out), (_, again) = (data.load_with_held_out(Path()) for _ in range(2))
    assert torch.equal(held_out.pixels, again.pixels)
    assert (len(held_out.labels), held_out.names) == (20, ["0", "1"])
    assert sorted(torch.cat([images.pixels, held_out.pixels]).flatten()) == list(range(100))


def test_data_that_cannot_be_held_out_is_refused():
    write_pair("train", np.zeros((4, 3, 3)), [0, 1, 0, 1])
    with pytest.raises(ValueError, match="too few"):
        data.load_with_held_out(Path())
    write_pair("t10k", np.zeros((2, 3, 4)), [0, 1])
    with pytest.raises(ValueError, match=r"t10k.* 1x3x4, and the training set 1x3x3"):
        data.load_with_held_out(Path())
