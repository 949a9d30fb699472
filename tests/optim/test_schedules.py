import pytest
import torch
from support import vector

import gradstep as gs
from gradstep import schedules


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.warmup(2, steps=4), {0: 0, 1: 0.5, 4: 2, 9: 2}),
        (schedules.warmup(2, steps=0), {0: 2}),
        (schedules.inverse_time(1, k=0.5), {0: 1, 2: 0.5}),
        (
            schedules.inverse_time(4e-4, k=2e-5, delay=100_000, floor=1e-4),
            {100_000: 4e-4, 150_000: 2e-4, 10**6: 1e-4},
        ),
        (schedules.cosine(3, steps=6, floor=1), {0: 3, 2: 2.5, 3: 2, 6: 1, 12: 1}),
        (schedules.warmup(schedules.cosine(2, steps=4), steps=4), {2: 0.5}),
        (schedules.cosine(2, steps=20, warmup=10), {0: 0, 5: 1, 10: 2, 15: 1, 20: 0, 30: 0}),
        (schedules.average_warmup(0.9), {0: 0.1, 8: 0.5, 1000: 0.9}),
    ],
)
def test_values(schedule, expected):
    assert {n: schedule(n) for n in expected} == pytest.approx(expected)


def test_bad_arguments():
    with pytest.raises(ValueError, match="floor"):
        schedules.cosine(1, steps=5, floor=2)
    with pytest.raises(ValueError, match="warmup"):
        schedules.cosine(1, steps=5, warmup=5)


def test_each_group_follows_its_own_function_and_shows_the_rate():
    a, b = vector(0.0), vector(0.0)
    opt = gs.SGD([{"params": a}, {"params": b, "lr": 10}], lr=[1, 2, 4].__getitem__)
    for _ in range(3):
        opt.minimize((a + b).sum())
    assert (a.item(), b.item(), opt.param_groups[0]["lr"]) == (-7, -30, 4)


def test_the_averages_decay_follows_its_function():
    w = vector(0.0)
    opt = gs.SGD([w], lr=1, average=[0, 0.75].__getitem__)
    for _ in range(2):
        opt.minimize(w.sum())
    assert opt.state[w]["average"].item() == -1.25


def test_a_function_and_a_scheduler_cannot_both_set_the_rate():
    w = vector(0.0)
    opt = gs.SGD([w], lr=lambda n: 1)
    torch.optim.lr_scheduler.StepLR(opt, 5)
    with pytest.raises(RuntimeError, match="scheduler"):
        opt.minimize(w.sum())


def test_a_schedule_outlives_a_copy_of_its_group_and_gives_way_to_a_new_one(backend):
    w = vector(0.0)
    opt = gs.SGD([w], lr=lambda n: 2**n, backend=backend)
    opt.minimize(w.sum())
    opt.param_groups = [dict(group) for group in opt.param_groups]
    opt.minimize(w.sum())
    opt.minimize(w.sum() * torch.nan)
    opt.param_groups[0]["lr"] = lambda n: 100
    opt.minimize(w.sum())
    assert w.item() == -103


@pytest.mark.parametrize(("lr", "rate"), [(lambda n: 4, 1), (4, 4)])
def test_lr_scale_multiplies_a_function_and_is_left_to_a_scheduler_otherwise(lr, rate):
    a, b = vector(0.0), vector(0.0)
    opt = gs.SGD([{"params": a, "lr_scale": 0.25}, {"params": b}], lr=lr)
    for _ in range(2):
        opt.minimize((a + b).sum())
        opt.load_state_dict(opt.state_dict())
    assert (a.item(), b.item(), opt.param_groups[0]["lr"]) == (-2 * rate, -8, rate)


@pytest.mark.parametrize("name", ["lr", "average"])
@pytest.mark.parametrize("given", [False, True])
def test_a_run_does_not_resume_without_its_schedule(name, given):
    w = vector(0.0)
    opt, other = gs.SGD([w], **{name: lambda n: 0.5}), gs.SGD([w], **{name: 0.5} if given else {})
    opt.minimize(w.sum())
    with pytest.raises(ValueError, match=f"schedule for {name}="):
        other.load_state_dict(opt.state_dict())
    assert other.updates == 0
