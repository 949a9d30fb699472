"""Long runs, and runs beside other threads and processes."""

import gc
import math
import multiprocessing
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest
import torch
from support import assert_identical, loss_of, mlp, snapshot, vector
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.data import DataLoader, Dataset

import gradstep as gs


def private_losses(model, x):
    return model(x).float().square().mean(1)


def memory_growth(steps):
    """In bytes of the process and in Python's blocks, once every path has run a few times."""
    weight = vector(1.0, 2.0, dtype=torch.float16)
    rate, scale = gs.schedules.cosine(1e-3, steps), gs.DynamicScale(64, growth_interval=60)
    opt = gs.AdamW([weight], lr=rate, clip_norm=1, average=0.99, loss_scale=scale)

    def memory_after(count):
        for step in range(count):
            if step % 100 == 0:
                opt.backward(weight.sum(dtype=torch.float32) * math.inf)
                opt.load_state_dict(opt.state_dict())
                with opt.averaged():
                    assert weight.isfinite().all()
            assert opt.minimize(weight.mean(dtype=torch.float32)).applied == (step % 100 > 0)
        gc.collect()
        sys._clear_type_cache()  # which holds up to 4,096 names of attributes
        return torch.tensor([psutil.Process().memory_info().rss, sys.getallocatedblocks()])

    before = memory_after(1000)
    return (memory_after(steps) - before).tolist()


@pytest.fixture(scope="module", autouse=True)
def long_run(request):
    """In this process, a leak could hide in the memory that earlier tests have freed.

    The other process starts early, and runs beside the rest of this file.
    """
    is_wanted = any("memory_stays_flat" in item.name for item in request.session.items)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield is_wanted and pool.submit(memory_growth, 100_000)


def test_private_steps_leave_no_objects_behind():
    model, x = mlp(), torch.randn(40, 4)
    privacy = gs.Privacy(len(x), lot_size=4, clip=1, noise=1, seed=0)
    opt = gs.SGD(model, privacy=privacy)

    def objects_after(steps):
        for lot in privacy.lots(x, steps):
            for batch in lot:
                opt.backward(private_losses(model, batch))
            opt.step()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(300)
    assert objects_after(700) - before < 100


def test_a_dropped_private_optimizer_frees_its_state_and_hooks():
    model = nn.ModuleDict({"rnn": nn.LSTM(4, 4, batch_first=True), "head": mlp()})

    def hooks():
        on_layers = (len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
        return sum(on_layers), len(_global_optimizer_pre_hooks)

    def losses(x):
        return private_losses(model["head"], model["rnn"](x)[0][:, -1])

    gc.collect()
    before, privacy = hooks(), gs.Privacy(3, lot_size=3, clip=1, noise=1)
    opt = gs.Adam(model, average=0.9, privacy=privacy)
    lot = next(privacy.lots(x := torch.randn(3, 2, 4), steps=1))
    report = opt.minimize(losses, lot=lot)
    opt.backward(losses(x))
    held = [weakref.ref(tensor) for entry in opt.state.values() for tensor in entry.values()]
    assert all(now > earlier for now, earlier in zip(hooks(), before, strict=True))
    gc.disable()  # a GPU's memory should not wait for the collector
    try:
        del opt
        assert [tensor() for tensor in held] == [None] * len(held)
        assert hooks() == before
    finally:
        gc.enable()
    # What the caller may keep still works, and the model is free for ordinary training.
    assert report.applied
    assert gs.SGD(model).minimize(losses(x).mean()).applied


class Inputs(Dataset):
    """Makes each input with an optimizer of its own, as one makes adversarial examples."""

    def __init__(self, model):
        self.model = model  # spawning pickles its hooks, and moves its weights to shared memory

    def __len__(self):
        return 8

    def __getitem__(self, index):
        x = nn.Parameter(torch.full((300, 300), float(index)))
        gs.AdamW([x], lr=0.1).minimize(x.square().sum())
        return x.detach()[0]


@pytest.mark.threaded
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_training_beside_data_loader_workers(start):
    def train(**workers):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 400), nn.BatchNorm1d(400))
        opt = gs.AdamW(model, clip_norm=1)
        opt.minimize(loss_of(model, torch.randn(4, 300)))  # large enough to start torch's threads
        for x in DataLoader(Inputs(model), batch_size=4, **workers):
            opt.minimize(loss_of(model, x))
        return snapshot(model, opt)

    assert_identical(train(num_workers=1, multiprocessing_context=start, timeout=120), train())


def test_two_threads_can_compile_and_step_privately_at_once():
    class Fresh(gs.Optimizer):
        def rule(w, g, total, *, lr):
            return w - lr * (total + g), total + g

    def train(model, x, meet=lambda: None):
        opt = Fresh(model, {"lr": 0.01}, privacy=gs.Privacy(len(x), len(x), 1, noise=1, seed=0))
        for lot in opt.privacy.lots(x, steps=20):
            meet()  # so that both threads are in their trials, and their steps, at once
            opt.minimize(lambda batch: private_losses(model, batch), lot=lot)
        return model.state_dict()

    def jobs():
        torch.manual_seed(0)
        return [(mlp(), torch.randn(rows, 4)) for rows in (3, 5)]

    barrier, stance = threading.Barrier(2, timeout=60), torch._dynamo.eval_frame._stance
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(train, *job, barrier.wait) for job in jobs()]
    assert torch._dynamo.eval_frame._stance == stance
    assert_identical([future.result() for future in futures], [train(*job) for job in jobs()])


def test_memory_stays_flat_over_100_000_steps(long_run):
    resident, blocks = long_run.result()
    assert resident < 3e6  # the least that malloc gives is 32 bytes, and the heap settles by 1 MB
    assert blocks < 500  # one for every other load
