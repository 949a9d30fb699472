"""The recipes on a parameter server."""

import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from recipe_support import DATA, before_step, command, saved, train, write_data

import gradstep as gs
from gradstep.recipes import data, glow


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
            options |= dict(num_cpus=2, object_store_memory=2**27)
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
