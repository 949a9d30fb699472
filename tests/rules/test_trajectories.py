"""Recorded runs of TensorFlow 1, sugartensor and Glow."""

import json
from pathlib import Path

import pytest
import torch

import gradstep as gs

DATA = json.loads((Path(__file__).parents[1] / "data" / "trajectories.json").read_text())
RUNS = [run for run in DATA["cases"] if run["ranks"] == 1]


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["class"])
def test_run(run, backend):
    w = torch.nn.Parameter(torch.tensor(DATA["w0"]))
    arguments = run["arguments"] | ({"lr": run["lrs"].__getitem__} if "lrs" in run else {})
    opt = gs.optimizer(run["class"], [w], **arguments, backend=backend)
    for gradient, expected in zip(DATA["grads"], run["weights"], strict=True):
        opt.minimize((w * torch.tensor(gradient)).sum())
        torch.testing.assert_close(w.detach(), torch.tensor(expected), rtol=0, atol=1e-6)
    if "average" in run:
        with opt.averaged():
            torch.testing.assert_close(w.detach(), torch.tensor(run["average"]), rtol=0, atol=1e-6)
