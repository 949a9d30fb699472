"""What is particular to the Triton back end. The `backend` fixture takes it through the rest."""

import copy
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import (
    RULES,
    assert_identical,
    linear_loss,
    loss_of,
    mlp,
    random_gradients,
    through_disk,
)
from torch import nn

import gradstep as gs
from gradstep.kernels import measurement
from gradstep.kernels.cuda import kernels as triton_kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WITHOUT_INTERPRETER = os.environ | {"TRITON_INTERPRET": "0"}
gpu = pytest.mark.gpu


@pytest.mark.on_host
def test_every_stage_of_every_rule_compiles_with_wide_accesses_and_few_registers():
    command = [sys.executable, Path(__file__).with_name("compile_for_gpus.py")]
    result = subprocess.run(command, env=WITHOUT_INTERPRETER, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f" {name} torch." in result.stdout for name in RULES)


@pytest.mark.on_host
def test_cpu_tensors_need_the_interpreter():
    program = "import torch, gradstep as gs; gs.SGD(torch.nn.Linear(1, 1), backend='triton')"
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=WITHOUT_INTERPRETER, capture_output=True, text=True)
    assert "RuntimeError: backend='triton' cannot run on cpu: set TRITON_INTERPRET" in result.stderr


def test_launches_do_not_grow_with_the_tensors(monkeypatch):
    launches, kind = [], type(triton_kernels.update)
    run = kind.run
    monkeypatch.setattr(kind, "run", lambda *args, **kw: launches.append(1) or run(*args, **kw))
    for count in 1, 20:
        weights = [nn.Parameter(torch.zeros(3, device=DEVICE)) for _ in range(count)]
        groups = [{"params": w, "lr": i} for i, w in enumerate(weights)]
        launches.clear()
        gs.SGD(groups, backend="triton").minimize(sum(w.sum() for w in weights))
        assert len(launches) == 3
        assert weights[-1].tolist() == [1 - count] * 3


def test_a_step_does_not_read_its_own_outcome(monkeypatch):
    read, read_norm = [], measurement.Measurement.read_norm
    monkeypatch.setattr(
        measurement.Measurement, "read_norm", lambda self: read.append(self) or read_norm(self)
    )
    model, x = mlp(torch.float16).to(DEVICE), torch.randn(3, 4, device=DEVICE)
    opt = gs.AdamW(model, lr=lambda n: 0.1, clip_norm=1, average=0.9, backend="triton")
    for _ in range(3):
        assert opt.minimize(loss_of(model, x))._measurement not in read
    assert len(set(read)) == 2


def test_unread_skips_count_as_on_the_cpu():
    def run(device, backend):
        torch.manual_seed(0)
        model = mlp(torch.float16).to(device)
        scale = gs.DynamicScale(64, growth_interval=2)
        opt = gs.SGD(model, lambda n: 2.0**-n, 0.5, average=0.5, loss_scale=scale, backend=backend)
        reports = []
        for factor in math.inf, 1, 1, math.nan, math.nan, 1, 1, math.inf:
            gradients = [g.to(device) * factor for g in random_gradients(model.parameters())]
            reports.append(opt.minimize(linear_loss(model.parameters(), gradients)))
        outcomes = [(r.applied, r.updates, r.skips, r.loss_scale) for r in reports]
        return outcomes, through_disk((model.state_dict(), opt.state_dict()), "cpu")

    assert_identical(run(DEVICE, "triton"), run("cpu", "numba"))


def test_players_that_share_a_weight_average_each_update_once():
    w = nn.Parameter(torch.zeros(1, device=DEVICE))
    first, second = (gs.SGD([w], lr=1, average=0.5, backend="triton") for _ in range(2))
    for _ in range(3):
        first.minimize(-w.sum())
        second.minimize(-w.sum())
    assert [opt.state[w]["average"].item() for opt in (first, second)] == [3.375, 4.375]


def test_endless_skips_raise_by_the_next_step():
    w = nn.Parameter(torch.zeros(1, device=DEVICE))
    opt = gs.SGD([("w", w)], max_skips=2, backend="triton")
    for _ in range(2):
        opt.minimize(w.sum() * math.nan)
    with pytest.raises(RuntimeError, match="not finite: w"):
        opt.minimize(w.sum())


def test_offsets_do_not_wrap():
    """One chunk, 2^32 elements into a row whose address is set back by as much."""
    chunk, size = 2**32 // triton_kernels.CHUNK_SIZE.value, 1500
    w = nn.Parameter(torch.zeros(size, device=DEVICE))
    opt, w.grad = gs.SGD([w], lr=1, backend="triton"), torch.ones_like(w)
    opt.step()
    (executor,) = opt._engine.state._layout.table._executors
    row = executor._layout[0]
    row[triton_kernels.FIRST_CHUNK.value] -= chunk
    row[triton_kernels.END_CHUNK.value] -= chunk + 1  # so that no partial sum is read for it
    row[triton_kernels.SIZE.value] += 2**32
    row[triton_kernels.ADDRESSES.value + 1] -= 4 * 2**32
    executor.inputs.gradient_addresses[0] -= 4 * 2**32
    executor.inputs.gradients = [w.grad]
    (update,) = executor.launches(executor.measure()[0])
    update()
    assert (w == -2).all()


@gpu
def test_cuda_tensors_get_triton_and_never_synchronise():
    model, x = mlp(torch.float16, norm=True).cuda(), torch.randn(5, 4).cuda()
    opt = gs.AdamW(model, clip_norm=1, average=0.9, loss_scale=gs.DynamicScale(8))
    opt.minimize(loss_of(model, x))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            opt.minimize(loss_of(model, x))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (opt.backend, opt.report.updates) == ("triton", 4)


@gpu
def test_a_step_on_a_busy_side_stream_reads_gradients_that_were_let_go():
    w, side = nn.Parameter(torch.zeros(2**20, device="cuda")), torch.cuda.Stream()
    opt = gs.SGD([w], lr=1)
    opt.minimize((2 * w).sum())
    opt.backward(w @ torch.ones_like(w))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        opt.step()
    assert not side.query()
    litter = [torch.full_like(w, 99) for _ in range(4)]
    torch.cuda.synchronize()
    assert (w == -3).all() and all((x == 99).all() for x in litter)


def test_a_model_on_several_devices_has_one_norm_and_one_skip(accelerator):
    devices = "cpu", f"{accelerator}:0", f"{accelerator}:{torch.accelerator.device_count() - 1}"
    weights = [nn.Parameter(torch.zeros(1, device=device)) for device in devices]
    opt = gs.SGD(weights, lr=3, clip_norm=1, backend="auto" if DEVICE == "cuda" else "triton")
    for bad in range(3):
        gradients = {str(i): torch.tensor([math.nan if i == bad else 1.0]) for i in range(3)}
        assert not opt.apply(gradients).applied
    assert (
        opt.apply({str(i): torch.tensor([g]) for i, g in enumerate([1.0, 2.0, 2.0])}).grad_norm == 3
    )
    assert [w.item() for w in weights] == pytest.approx([-1, -2, -2])


def test_a_checkpoint_moves_between_cpu_and_gpu(accelerator):
    model = mlp(torch.bfloat16)
    steady, moving = (gs.AdamW(m, average=0.9) for m in (model, copy.deepcopy(model)))
    for device in accelerator, "cpu", accelerator, "cpu":
        gradients = dict(zip(model.state_dict(), random_gradients(model.parameters()), strict=True))
        saved, weights = through_disk(moving.state_dict()), moving.param_groups[0]["params"]
        moved = [nn.Parameter(w.detach().to(device)) for w in weights]
        moving = gs.AdamW(list(zip(gradients, moved, strict=True)), average=0.9)
        moving.load_state_dict(saved)
        steady.apply(gradients)
        moving.apply(gradients)
    torch.testing.assert_close(moving.state_dict()["state"], steady.state_dict()["state"])


@gpu
def test_a_tensor_beyond_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("this needs 20 GiB of GPU memory")
    w = nn.Parameter(torch.zeros(2**31 + 5000, device="cuda"))
    opt, w.grad = gs.SGD([w], lr=1), torch.ones_like(w)
    opt.step()
    assert opt.report.grad_norm == pytest.approx(w.numel() ** 0.5)
    assert [x.item() for x in w.detach().aminmax()] == [-1, -1]
