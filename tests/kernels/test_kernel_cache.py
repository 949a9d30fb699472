"""The kernels' cache on disk: raced for, damaged, or with nowhere to be written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradstep as gs

# The same rule, before and after an edit to a function that it calls.
PRELUDE = """
import torch, gradstep as gs

def step(gain, **options):
    def direction(g):
        return gain * g

    class Custom(gs.Optimizer):
        def rule(w, g, *, lr):
            return w - lr * direction(g)

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    opt, x = Custom(model, {"lr": 1}, backend="numba", **options), torch.ones(1, 1)
    opt.minimize(lambda x=x: model(x)[0], lot=opt.privacy and next(opt.privacy.lots(x, 1)))
    return -round(model.weight.item())
"""
RACE = """
import multiprocessing, os, pathlib, numba

def race(*gains):
    context = multiprocessing.get_context("fork")
    with context.Pool(len(gains), context.Barrier(len(gains)).wait) as pool:
        print(*pool.map(step, gains, chunksize=1))
    return {path: path.stat().st_mtime_ns for path in cache.rglob("*.nb?")}

cache = pathlib.Path(os.environ["NUMBA_CACHE_DIR"])
filled = race(2, 3, 2)
print("reused", race(3, 2) == filled)
# As a power cut may leave them: an empty index, and code that is cut short.
for pattern, length in ("*total*.nbi", 0), ("*address*.nbc", 100):
    [path] = cache.rglob(pattern)
    path.write_bytes(path.read_bytes()[:length])
race(2)
print("mended", all(path.stat().st_size > 100 for path in filled))
"""
READ_ONLY = """
import os, sys
assert gs.__file__.startswith(sys.argv[1]) and not os.access(gs.__path__[0], os.W_OK)
print(step(2, privacy=gs.Privacy(1, lot_size=1, clip=1, noise=1e-3)))
"""


def output_of(command, environment):
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_processes_fill_it_at_once_and_each_gets_its_own_rule(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    lines = output_of([sys.executable, "-c", PRELUDE + RACE], environment)
    assert lines == ["2 3 2", "3 2", "reused True", "2", "mended True"]


def test_training_needs_no_folder_that_it_can_write_to(tmp_path):
    command = [sys.executable, "-c", PRELUDE + READ_ONLY, str(tmp_path)]
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root writes anywhere, and there is no setpriv to give that up")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all", *command]
    source = Path(gs.__file__).parent
    shutil.copytree(source, tmp_path / "gradstep", ignore=shutil.ignore_patterns("__pycache__"))
    paths = {tmp_path, *tmp_path.rglob("*")}
    for path in paths:
        path.chmod(0o555)
    environment = {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    assert output_of(command, environment) == ["2"]
    assert {tmp_path, *tmp_path.rglob("*")} == paths
