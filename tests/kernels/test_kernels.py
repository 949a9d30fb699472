"""The kernels' handling of memory, threads and compilation."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from numba.core import event
from support import HALVES, assert_identical, loss_of, mlp, precise
from torch import nn

import gradstep as gs

pytestmark = pytest.mark.threaded


@pytest.mark.parametrize("dtype", HALVES)
def test_conversions_agree_with_torch_for_every_half_number_and_tie(dtype, backend):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype)
    numbers = numbers[numbers.isfinite()].double().unique()
    ties = ((numbers[1:] + numbers[:-1]) / 2).float()
    targets = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    if backend == "triton" and "TRITON_INTERPRET" in os.environ:  # which is slow
        numbers, targets = numbers[::7].clone(), targets[::7].clone()
    w, v = nn.Parameter(torch.zeros_like(targets, dtype=dtype)), nn.Parameter(numbers.to(dtype))
    opt = gs.SGD([w, v], lr=1, backend=backend)
    opt.apply({"0": -targets, "1": torch.zeros_like(v)})
    assert_identical([w.data, precise(opt, v)], [targets.to(dtype), numbers.float()])


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES, torch.float64])
def test_nothing_beside_a_tensor_is_read_or_written(dtype, backend):
    chunk = 8192 if backend == "triton" else 16_384
    sizes = [1, 15, 16, 17, 33, chunk - 1, chunk, chunk + 1]
    weights, gradients = (torch.full((8, 16_400), torch.nan, dtype=dtype) for _ in range(2))
    parameters = [nn.Parameter(weights[i, 3 : 3 + n].fill_(1)) for i, n in enumerate(sizes)]
    for i, parameter in enumerate(parameters):
        parameter.grad = gradients[i, 5 : 5 + len(parameter)].fill_(2)
    weights.nan_to_num_(7)
    opt = gs.SGD(parameters, lr=1, backend=backend)
    opt.step()
    assert opt.report.grad_norm == pytest.approx(2 * sum(sizes) ** 0.5)
    assert all((parameter == -1).all() for parameter in parameters)
    assert (weights == 7).sum() == weights.numel() - sum(sizes)


def run(seed):
    generator = torch.Generator().manual_seed(seed)
    weights = [nn.Parameter(torch.zeros(n)) for n in (300_001, 7, 70_000)]
    opt = gs.AdamW(weights, clip_norm=1)
    for _ in range(5):
        for w in weights:
            w.grad = torch.randn(w.shape, generator=generator)
        opt.step()
    return weights, opt.report.grad_norm


@pytest.mark.on_host
def test_the_number_of_threads_changes_no_bit():
    results, usual = [], torch.get_num_threads()
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            results.append(run(0))
    finally:
        torch.set_num_threads(usual)
    assert_identical(*results)


@pytest.mark.on_host
def test_two_optimizers_can_step_in_two_threads():
    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(run, [1, 2])), [run(1), run(2)])


@pytest.mark.parametrize(("name", "key"), [("AdamW", "weight_decay"), ("SGD", "momentum")])
@pytest.mark.on_host
def test_neither_values_nor_shapes_compile_anything(name, key):
    small, x = mlp(), torch.randn(3, 4)
    gs.optimizer(name, small, average=0.9).minimize(loss_of(small, x))
    model = nn.Sequential(*(nn.Linear(4 + i, 5 + i) for i in range(50)))
    with event.install_recorder("numba:compiler_lock") as recorder:
        opt = gs.optimizer(name, model, average=0.5, clip_norm=1, **{key: 0})
        opt.minimize(loss_of(model, x))
        opt.param_groups[0][key] = 0.1
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10)
        for _ in range(9):
            opt.minimize(loss_of(model, x))
            scheduler.step()
    assert opt.report.updates == 10 and not recorder.buffer


PROGRAM = """
import sys, torch, gradstep as gs
class Custom(gs.Optimizer):
    def rule(w, g, *, lr):
        return w - {gain} * lr * g
w = torch.nn.Parameter(torch.zeros(1))
Custom([w], dict(lr=1)).minimize(w.sum())
print(w.item(), "torch._dynamo" in sys.modules, "triton" in sys.modules)
"""


@pytest.mark.on_host
def test_kernels_are_kept_on_disk_and_need_no_c_compiler(tmp_path):
    def kernels_after(gain):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PATH": "", "CC": "false"}
        command = [sys.executable, "-c", PROGRAM.format(gain=gain)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.stdout == f"-{gain}.0 False False\n", result.stderr
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    first, edited = kernels_after(2), kernels_after(3)
    assert first
    assert (
        first.items() < edited.items() and len(edited) == len(first) + 1
    )  # only the rule's is new


FALLING_BACK = """
import torch, gradstep as gs
for dtype in torch.float16, torch.float32:
    w = torch.nn.Parameter(torch.ones(20, dtype=dtype))
    opt = gs.SGD([w], lr=0.25, loss_scale=1)
    for _ in range(2):  # the second sum has a kernel of its own
        opt.backward(w.sum() / 2, weight=1)
        opt.minimize(w.sum() / 2, weight=1)
    print(w.unique().item(), end=" ")
print(opt.backend)
"""


@pytest.mark.on_host
@pytest.mark.parametrize(
    ("setting", "for_float32"),
    [({"NUMBA_CPU_NAME": "generic"}, "numba"), ({"NUMBA_DISABLE_JIT": "1"}, "eager")],
)
def test_what_numba_cannot_compile_runs_eagerly(setting, for_float32, tmp_path):
    environment = os.environ | setting | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FALLING_BACK]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == f"0.75 0.75 {for_float32}\n", result.stderr
