"""The recipes on a parameter server."""

import subprocess
import sys

import psutil
import pytest
from recipe_support import before_step, command, saved, train, write_data

import gradstep as gs


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()


def counts():
    runs = (state["param_groups"][0]["gradstep"] for state in saved()["optimizers"].values())
    return [run["updates"] + run["skips"] for run in runs]


def test_a_killed_worker_is_replaced_and_the_run_resumes_on_a_cluster():
    before, started = psutil.Process().children(recursive=True), []

    def kill_the_other_worker():
        started.extend(p for p in psutil.Process().children(recursive=True) if p not in before)
        (worker,) = (p for p in started if p.name().startswith("ray::_work"))
        worker.kill()

    with before_step("sagan", 2, kill_the_other_worker):
        assert train("sagan", "--workers=2", "--steps=5") == 0
    assert counts() == [5, 5] and saved()["history"]["step"] == 5
    assert not psutil.wait_procs(started, timeout=60)[1]

    with gs.local_ray(num_cpus=2, object_store_memory=2**27) as ray:
        address = ray.get_runtime_context().gcs_address
        options = "--workers=3", "--aggregate=2", "--steps=9", f"--address={address}"
        subprocess.run([sys.executable, "-m", "gradstep", *command("sagan", *options)], check=True)
        assert not ray.util.list_named_actors(all_namespaces=True)
    assert min(counts()) >= 9 and len(saved()["history"]["curves"]["D"]) == 9


def test_an_update_of_several_batches_counts_as_one_step():
    assert train("joint-glow", "--workers=1", "--aggregate=3", "--optimizer=adam2") == 0
    assert counts() == [4, 4] and saved()["history"]["step"] == 4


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
