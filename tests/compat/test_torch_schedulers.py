import pytest
import torch
from neighbour_models import assert_close, by_grad, by_minimize, loss_of, make_model, train, weights
from torch.optim import lr_scheduler as lr

import gradstep as gs

# torch warns if it believes that the scheduler stepped first, or that `step` was replaced.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SCHEDULERS = {
    "step": lambda o: lr.StepLR(o, 2, 0.5),
    "warmup from zero": lambda o: lr.LambdaLR(o, lambda n: min(1, n / 4)),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=10),  # these two move momentum too
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.8)], [3]),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
}


def scheduled(package, rule, name, way, rate=0.05, resume_at=None):
    model = make_model()

    def build():
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
        options = {"momentum": 0.9} if rule == "SGD" else {}
        optimizer = getattr(package, rule)(groups, lr=rate, **options)
        return optimizer, SCHEDULERS[name](optimizer)

    optimizer, scheduler = build()
    for step in range(8):
        if step == resume_at:
            saved = optimizer.state_dict(), scheduler.state_dict()
            optimizer, scheduler = build()
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
        way(optimizer, loss_of(model, step))
        scheduler.step(*[1.0] * (name == "plateau"))
    return weights(model), [float(group["lr"]) for group in optimizer.param_groups]


@pytest.mark.parametrize("way", [by_grad, by_minimize])
@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_drives_us_as_it_drives_torch(name, rule, way):
    assert_close(scheduled(gs, rule, name, way), scheduled(torch.optim, rule, name, by_grad))


@pytest.mark.parametrize("resume_at", [None, 4])
@pytest.mark.parametrize("name", ["step", "one cycle", "plateau"])
def test_a_tensor_rate_is_followed_as_it_changes_in_place(name, resume_at):
    ours = scheduled(gs, "AdamW", name, by_minimize, torch.tensor(0.05), resume_at)
    assert_close(ours, scheduled(torch.optim, "AdamW", name, by_grad, torch.tensor(0.05)))


def test_a_scheduler_advances_over_a_skipped_step():
    model = make_model()
    optimizer = gs.AdamW(model, lr=0.1)
    scheduler = lr.ExponentialLR(optimizer, 0.5)
    assert not optimizer.minimize(loss_of(model, 0) * torch.nan).applied
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.05


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_is_refused_beside_a_callable_rate(name):
    model = make_model()
    optimizer = gs.AdamW(model, lr=lambda n: 0.05)
    scheduler = SCHEDULERS[name](optimizer)
    if name == "plateau":  # leaves no mark until it first lowers the rate
        for _ in range(3):
            scheduler.step(1.0)
    with pytest.raises(RuntimeError, match="scheduler"):
        train(model, optimizer, [0], by_minimize)
    assert optimizer.updates == 0


def test_a_true_step_at_rate_zero_with_zero_gradients_counts():
    def run(package):
        model = make_model()
        optimizer = package.AdamW(model.parameters(), lr=0.05)
        scheduler = SCHEDULERS["warmup from zero"](optimizer)
        for step in range(4):
            by_grad(optimizer, loss_of(model, step) * (step > 0))
            scheduler.step()
        return weights(model)

    assert_close(run(gs), run(torch.optim))
