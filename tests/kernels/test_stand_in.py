"""Runs tests on the stand-in accelerator, and shows that its checks can fail."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in
import torch
from stand_in.placement import Placement, float64_only_for_float64_weights
from stand_in.selection import QUICK
from torch import nn

import gradstep as gs

TESTS = Path(__file__).parents[1]


def run_on_stand_in(*arguments):
    if not shutil.which("c++"):
        pytest.skip("the stand-in accelerator needs a C++ compiler")
    command = [sys.executable, "-m", "pytest", "--stand-in", "-q", "--tb=short"]
    command += ["-p", "no:cacheprovider", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.on_host
def test_those_that_take_an_accelerator_and_a_part_of_the_others_pass_on_the_stand_in():
    takes_one = re.compile(r"def test\w*\([^)]*\baccelerator\b").search
    files = [file for file in TESTS.rglob("test_*.py") if takes_one(file.read_text())]
    parts = [f"({Path(file).name} and ({words}))" for file, words in QUICK.items()]
    files = {*files, *map(TESTS.joinpath, QUICK)}
    run_on_stand_in(*sorted(files), "-k", " or ".join([stand_in.NAME, *parts]))


@pytest.mark.stand_in
def test_mixed_devices_are_refused(accelerator):
    x = torch.ones(2, device=accelerator)
    assert (x + torch.tensor(1.0))[torch.tensor([1])].tolist() == [2]  # as CUDA allows
    for other in torch.ones(2), torch.ones(2, device=f"{accelerator}:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(x.sum())


@pytest.mark.stand_in
def test_waits_are_seen(accelerator):
    x, host = torch.ones(2, device=accelerator), torch.ones(2)
    with stand_in.waits() as none:
        (x + host.to(accelerator, non_blocking=True)).to("cpu", non_blocking=True)
    with stand_in.waits() as found:
        x.sum().item(), x.cpu(), host.to(accelerator), x[x > 0], torch.accelerator.synchronize()
    kinds = ["_local_scalar_dense", "download", "upload", "index", "synchronize"]
    assert (none, [line.split()[0] for line in found]) == ([], kinds)


@pytest.mark.stand_in
def test_float64_that_gradstep_makes_is_refused(accelerator):
    with Placement(accelerator), float64_only_for_float64_weights():
        narrow, wide = nn.Linear(1, 1), nn.Linear(1, 1).double()
        with pytest.raises(TypeError, match="float64"):
            gs.SGD(narrow, backend="triton").minimize(narrow.weight.sum())
        assert gs.SGD(wide, backend="triton").minimize(wide.weight.sum()).applied
