"""Nothing is lost: Ctrl-C, a kill, a full disk, a second command."""

import errno
import io
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from recipe_support import (
    LABELS,
    PIXELS,
    QUICK,
    assert_same_run,
    before_step,
    command,
    contents,
    ctrl_c,
    exactly,
    listing,
    saved,
    train,
    write_data,
)

from gradstep.recipes import glow
from gradstep.recipes.cli import main
from gradstep.recipes.settings import Request
from gradstep.recipes.trainer import interrupts, sampling

FORMAT_1 = Path(__file__).with_name("run-format-1.pt")


@pytest.fixture(autouse=True)
def beside_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()


class Killed(BaseException):
    """Like a kill, nothing in the product catches it."""


def kill(*_):
    raise Killed


@pytest.mark.parametrize(
    "run",
    [*QUICK, "sagan --updates=simultaneous --precision=fp16", "joint-glow --precision=bf16"],
)
def test_a_run_cut_by_ctrl_c_ends_as_an_unbroken_one(capsys, run):
    recipe, *options = run.split()
    assert train(recipe, *options, "--out=whole") == 0
    with before_step(recipe, 2, ctrl_c):
        assert train(recipe, *options) == 130
    assert saved()["history"]["step"] == 3
    assert listing("run") == listing("whole")
    assert "the same command resumes" in capsys.readouterr().err

    assert train(recipe, *options) == 0
    assert "Resuming from step 3" in capsys.readouterr().out
    assert_same_run("run", "whole")

    before = contents("run")
    assert train(recipe, *options) == 0
    assert capsys.readouterr().out == "The run in run is complete, at step 4\n"
    assert contents("run") == before


def test_sigterm_saves_too_and_only_a_later_signal_does_not_wait(monkeypatch):
    handler, clock = signal.getsignal(signal.SIGINT), iter([0, 0.01, 10, 12])
    monkeypatch.setattr(interrupts, "time", mock.Mock(monotonic=clock.__next__))
    with before_step("glow", 0, lambda: (signal.raise_signal(signal.SIGTERM), ctrl_c())):
        assert train("glow") == 130
    with before_step("glow", 2, lambda: (ctrl_c(), ctrl_c())):
        assert train("glow") == 130
    assert saved()["history"]["step"] == 1
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_that_also_ends_the_reader_of_the_output_saves(monkeypatch, number):
    reader, writer = os.pipe()
    before = signal.signal(number, signal.SIG_DFL)
    with open(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        with before_step("glow", 1, lambda: (os.close(reader), signal.raise_signal(number))):
            status = train("glow")
    signal.signal(number, before)
    assert (status, saved()["history"]["step"]) == (130, 2)


def test_under_nohup_a_closed_terminal_does_not_stop_the_run():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with before_step("glow", 1, lambda: signal.raise_signal(signal.SIGHUP)):
        status = train("glow")
    signal.signal(signal.SIGHUP, before)
    assert status == 0


def test_sigkill_in_mid_save():
    script = """
import os, signal, sys
from gradstep.recipes.cli import main
from gradstep.recipes.trainer import pictures
from gradstep.recipes.trainer.checkpoint import Checkpoint

def die(descriptor):
    os.ftruncate(descriptor, 1000)
    os.kill(os.getpid(), signal.SIGKILL)

def save(checkpoint, path, save=Checkpoint.save):
    if checkpoint.history.step == 2:
        os.fsync = die
    save(checkpoint, path)

Checkpoint.save = save
pictures.losses = lambda curves: b""
main(sys.argv[1:])
"""
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    arguments = [sys.executable, "-c", script, *command("glow", "--save-every=0")]
    killed = subprocess.run(arguments, env=os.environ | threads, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert saved()["history"]["step"] == 1
    assert train("glow") == train("glow", "--out=whole") == 0
    assert_same_run("run", "whole")


# A run writes its checkpoint and settings, and at the end checkpoint, two pictures and results.
@pytest.mark.parametrize("files", range(6))
def test_a_kill_between_any_two_files(files):
    remaining, replace = iter(range(files)), os.replace

    def replace_or_die(*paths):
        return kill() if next(remaining, None) is None else replace(*paths)

    with mock.patch("os.replace", replace_or_die), pytest.raises(Killed):
        train("glow")
    assert train("glow") == train("glow", "--out=whole") == 0
    assert_same_run("run", "whole")


def test_more_steps_go_on_without_initialising_again(monkeypatch):
    assert train("glow", "--out=whole") == train("glow", "--steps=2") == 0
    monkeypatch.setattr(glow, "initialise", kill)
    os.rename("tiny.npz", "moved.npz")
    assert train("glow", "--data=moved.npz", "--save-every=0") == 0
    assert_same_run("run", "whole")
    assert json.loads(Path("run/settings.json").read_text())["steps"] == 4


def test_conflicting_settings_are_refused(capsys):
    np.savez("other.npz", images=PIXELS[::-1], labels=LABELS)
    assert train("glow") == 0
    before = contents("run")
    for run, cause in {
        "sagan": "has the recipe glow, not sagan",
        "glow --seed=1": "has --seed 0, not 1",
        "glow --precision=bf16": "has --precision fp32, not bf16",
        "glow --size=8": "has --size unset, not 8",
        "glow --data=other.npz": "was trained on other images",
        "glow --steps=3": "is at step 4, past --steps 3",
    }.items():
        capsys.readouterr()
        assert train(*run.split()) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
        assert contents("run") == before


def test_a_folder_in_use_is_refused(capsys):
    statuses = []
    with before_step("glow", 1, lambda: statuses.append(train("glow"))):
        assert train("glow") == 0
    assert statuses == [1]
    assert "another process is training in run" in capsys.readouterr().err


def test_without_out_only_an_unfinished_run_of_the_same_command_is_resumed():
    without_out = [word for word in command("glow") if word != "--out=run"]
    with before_step("glow", 0, ctrl_c):
        assert main(without_out) == main([*without_out, "--seed=1"]) == 130
    assert main(without_out) == main(without_out) == 0
    steps = {name: saved(f"runs/{name}")["history"]["step"] for name in listing("runs")}
    assert steps == {"glow-1": 4, "glow-2": 1, "glow-3": 4}
    assert_same_run("runs/glow-1", "runs/glow-3")


def test_a_full_disk_leaves_the_last_good_checkpoint(capsys):
    assert train("glow", "--steps=2") == 0
    before, limits = contents("run"), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["checkpoint.pt"]) // 2, limits[1]))

    try:
        with before_step("glow", 3, fill_the_disk):
            status = train("glow")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "checkpoint.pt could not be written" in error
    assert os.strerror(errno.EFBIG) in error
    assert contents("run") | {"settings.json": b""} == before | {"settings.json": b""}


def serialised(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def with_a_zeroed_weight():
    whole, weights = FORMAT_1.read_bytes(), torch.load(FORMAT_1, weights_only=True)["model"]
    weight = max(weights.values(), key=torch.count_nonzero).numpy().tobytes()
    return whole.replace(weight, bytes(len(weight)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "is damaged"),
        (with_a_zeroed_weight, "fails its checksum"),
        (lambda: b"some text", "is damaged"),
        (lambda: FORMAT_1.read_bytes()[:5000], "is damaged"),
        (lambda: serialised({"model": {}}), "not the checkpoint of a gradstep run"),
        (lambda: serialised({"format_version": 1}), "is damaged"),
        (lambda: serialised({"format_version": 2}), "has format 2"),
        (lambda: serialised({"format_version": 1, "model": Path()}), "more than tensors"),
    ],
)
def test_an_unusable_checkpoint_is_named_and_kept(capsys, content, cause):
    Path("run").mkdir()
    Path("run/checkpoint.pt").write_bytes(content := content())
    assert train("glow") == main(["sample", "run"]) == 1
    for line in capsys.readouterr().err.splitlines():
        assert "checkpoint.pt" in line and cause in line
    assert contents("run") == {"checkpoint.pt": content}


def test_format_1_still_resumes_and_samples():
    """The file is what `train("glow", "--steps=2")` wrote. Every later release must open it."""
    Path("run").mkdir()
    Path("run/checkpoint.pt").write_bytes(FORMAT_1.read_bytes())
    old = saved()
    rows = sampling.draw(sampling.read(Path("run")), Request(count=2))
    assert [(name, images.shape) for name, images in rows] == [(n, (2, 1, 4, 4)) for n in "012"]

    assert train("glow") == 0
    new = saved()
    assert (old["format_version"], new.keys()) == (1, old.keys())
    losses = new["history"]["curves"]["loss"]
    assert len(losses) == 4
    assert exactly(losses[:2]) == exactly(old["history"]["curves"]["loss"])
    torch.testing.assert_close(new["model"], old["model"], atol=1e-3, rtol=0)
