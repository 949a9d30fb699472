"""The recipes on a parameter server."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from recipe_support import DATA, before_step, command, saved, train, write_data

import gradstep as gs
from gradstep.recipes import data, glow
from gradstep.recipes.trainer import parameter_server


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()


@pytest.fixture(scope="module")
def started():
    """Lists the processes of the Ray that the first command starts, and that all then share."""
    before, local_ray, modules, users = set(children()), gs.local_ray, [], []

    @contextmanager
    def shared_ray(**options):
        if not modules:
            options |= dict(num_cpus=2, num_gpus=1, object_store_memory=2**27)
            modules.append(until_the_end.enter_context(local_ray(**options)))
        users.append(options)
        try:
            yield modules[0]
        finally:
            users.pop()

    with mock.patch.object(gs, "local_ray", shared_ray), ExitStack() as until_the_end:
        yield lambda: set(children()) - before
        processes = set(children()) - before
    assert not users  # each command let go of its Ray
    assert not psutil.wait_procs(processes, timeout=60)[1]


def children():
    return psutil.Process().children(recursive=True)


def counts():
    runs = (state["param_groups"][0]["gradstep"] for state in saved()["optimizers"].values())
    return [run["updates"] + run["skips"] for run in runs]


def test_a_killed_worker_is_replaced_and_the_run_resumes_on_a_cluster(started):
    def close_the_terminal_and_kill_the_other_worker():
        (worker,) = (p for p in started() if p.name().startswith("ray::_work"))
        for process in started():
            process.send_signal(signal.SIGHUP)
        worker.kill()

    with before_step("sagan", 2, close_the_terminal_and_kill_the_other_worker):
        assert train("sagan", "--workers=2", "--steps=5") == 0
    assert counts() == [5, 5] and saved()["history"]["step"] == 5

    with gs.local_ray() as ray:
        address = ray.get_runtime_context().gcs_address
        options = "--workers=3", "--aggregate=2", "--steps=9", f"--address={address}"
        subprocess.run([sys.executable, "-m", "gradstep", *command("sagan", *options)], check=True)
        assert not ray.util.list_named_actors(all_namespaces=True)
    assert min(counts()) >= 9 and len(saved()["history"]["curves"]["D"]) == 9


def test_an_update_of_several_batches_counts_as_one_step(started):
    assert train("joint-glow", "--workers=1", "--aggregate=3", "--optimizer=adam2") == 0
    assert counts() == [4, 4] and saved()["history"]["step"] == 4


def test_three_workers_share_one_gpu(started, tmp_path):
    """Ray's GPU is only a number here, so the workers note what they were given, and stay."""

    def work(rank, *arguments):
        (tmp_path / f"worker {rank} on {sys.modules['ray'].get_gpu_ids()[0]}").touch()
        time.sleep(600)

    task = SimpleNamespace(model=None, optimizers=None, group=None, device=torch.device("cuda"))
    with mock.patch.object(parameter_server, "_work", work), parameter_server.launch(3) as group:
        group.launch_workers(task, 0)
        deadline = time.monotonic() + 120
        while len(found := sorted(tmp_path.glob("worker*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
    assert [path.name for path in found] == ["worker 1 on 0", "worker 2 on 0"]


def test_actnorm_starts_from_all_workers_batches(started):
    with mock.patch.object(glow, "initialise", side_effect=KeyboardInterrupt) as initialise:
        assert train("glow", "--workers=2") == 130
    images, _ = data.load_with_held_out(Path(DATA))
    joined = torch.cat([images.batch_indices(rank, 8, seed=0) for rank in range(2)])
    assert torch.equal(initialise.call_args.args[1], images.pixels[joined])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("acgan", "--aggregate=2"), "--aggregate needs --workers"),
        (("private", "--workers=2"), "cannot use --workers"),
        (("acgan", "--workers=2", "--aggregate=2", "--asynchronous"), "not allowed with"),
    ],
)
def test_refusals(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        train(*arguments)
    assert cause in capsys.readouterr().err
