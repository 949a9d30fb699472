"""The recipes on two processes. They are started once, and the tests read what they did."""

import contextlib
import io
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from recipe_support import (
    QUICK,
    assert_same_run,
    before_step,
    ctrl_c,
    saved,
    shrink,
    train,
    write_data,
)

from gradstep.recipes import data, glow
from gradstep.recipes.trainer import atomic
from gradstep.recipes.trainer.loop import Trainer


def attempt(*command):
    """A rank's exit status, all that it printed, and the files that it wrote."""
    with (
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
        mock.patch.object(atomic, "replacing", wraps=atomic.replacing) as replacing,
    ):
        try:
            status = train(*command)
        except SystemExit as stop:
            status = stop.code
    return {"status": status, "output": output.getvalue(), "files": replacing.call_count}


def on_each_rank(folder):
    os.chdir(folder)
    shrink(pytest.MonkeyPatch())
    rank, found, real_iterate = dist.get_rank(), {}, Trainer.iterate

    def iterate(run):
        real_iterate(run)
        found[run.task.settings.recipe, "model"] = run.task.model.state_dict()
        found[run.task.settings.recipe, "noise"] = torch.rand(4)

    for recipe in QUICK:
        with mock.patch.object(Trainer, "iterate", iterate):
            found[recipe, "whole"] = attempt(recipe, f"--out={recipe}-whole")
        with before_step(recipe, 1, ctrl_c if rank == 1 else lambda: None):
            found[recipe, "cut"] = attempt(recipe, f"--out={recipe}")
        found[recipe, "resumed"] = attempt(recipe, f"--out={recipe}")

    with (
        mock.patch.object(glow, "initialise", wraps=glow.initialise) as initialise,
        mock.patch("torch.rand_like", lambda x: torch.full_like(x, 0.5)),
    ):
        attempt("glow", "--out=pooled", "--steps=1")
    found["first batch"] = initialise.call_args.args[1]

    found["complete"] = attempt("glow", "--out=glow")
    found["conflict"] = attempt("glow", "--out=glow", "--seed=1")
    found["no data"] = attempt("glow", "--out=none", *["--data=nowhere"] * rank)
    found["other data"] = attempt("glow", "--out=none", *["--size=8"] * rank)
    with contextlib.ExitStack() as later:
        full = mock.patch("os.fsync", side_effect=OSError("disk full"))
        with before_step("glow", 1, lambda: later.enter_context(full)):
            found["full disk"] = attempt("glow", "--out=full", "--save-every=0")
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_data(folder / "tiny.npz")
    return folder


@pytest.fixture(scope="module")
def both(folder):
    return ranks.run(on_each_rank, str(folder))


@pytest.mark.parametrize("recipe", QUICK)
def test_ranks_agree_on_weights_and_buffers_but_draw_their_own_noise(both, folder, recipe):
    for found in both:
        assert found[recipe, "whole"]["status"] == 0, both[0][recipe, "whole"]["output"]
        written = saved(folder / f"{recipe}-whole")["model"]
        torch.testing.assert_close(found[recipe, "model"], written, rtol=0, atol=0)
    assert not torch.equal(both[0][recipe, "noise"], both[1][recipe, "noise"])


@pytest.mark.parametrize("recipe", QUICK)
def test_ctrl_c_on_one_rank_stops_both_and_they_resume_exactly(both, folder, recipe):
    assert [found[recipe, "cut"]["status"] for found in both] == [130, 130]
    assert "Resuming from step 2" in both[0][recipe, "resumed"]["output"]
    assert_same_run(folder / recipe, folder / f"{recipe}-whole")


def test_only_rank_0_prints_and_writes(both):
    attempts = [value for value in both[1].values() if isinstance(value, dict) and "files" in value]
    assert len(attempts) == 20
    assert {(each["output"], each["files"]) for each in attempts} == {("", 0)}
    assert "on 2 processes" in both[0]["glow", "whole"]["output"]


@pytest.mark.parametrize(
    ("case", "status", "said"),
    [
        ("complete", 0, "is complete"),
        ("conflict", 1, "has --seed 0, not 1"),
        ("no data", 1, "on rank 1: nowhere does not exist"),
        ("other data", 1, "on rank 1: --data holds other images than on rank 0"),
        ("full disk", 1, "disk full"),
    ],
)
def test_ranks_end_together(both, case, status, said):
    assert [found[case]["status"] for found in both] == [status, status]
    assert said in both[0][case]["output"]


def test_two_ranks_start_as_one_process_on_their_joined_batch(both, folder, monkeypatch):
    monkeypatch.chdir(folder)
    images, _ = data.load_with_held_out(Path("tiny.npz"))
    joined = torch.cat([found["first batch"] for found in both])
    assert torch.equal(joined, images.pixels[images.batch_indices(0, 16, seed=0)])

    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.5))
    assert train("glow", "--out=alone", "--steps=1", "--batch-size=16") == 0
    alone, pooled = saved("alone"), saved("pooled")
    torch.testing.assert_close(pooled["model"], alone["model"])  # actnorm's initialisation
    torch.testing.assert_close(
        *(r["history"]["curves"] for r in (pooled, alone)), rtol=1e-5, atol=0
    )


def test_ranks_spend_what_one_process_does(both, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert train("private", "--out=private-alone") == 0
    alone, spread = (
        json.loads(Path(f"private-{name}/results.json").read_text()) for name in ("alone", "whole")
    )
    assert spread["epsilon"] == alone["epsilon"] > 0


def test_another_number_of_processes_is_refused(both, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    assert train("glow", "--out=glow", "--steps=5") == 1
    assert (
        "has 2 as its number of processes (torchrun's, or --workers), not 1"
        in capsys.readouterr().err
    )
