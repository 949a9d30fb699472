"""The host waits for a device no more often than docs/gpu.md says."""

import pytest
import stand_in
import torch
from support import RULES, loss_of, mlp
from torch import nn

import gradstep as gs

pytestmark = pytest.mark.stand_in


def waits_of(step):
    """In a warm step. To wait for the end of the step before it does not count."""
    step()
    step()
    with stand_in.history() as calls:
        step()
    own = {call.detail for call in calls if call.what == "record"}
    waits = [call for call in calls if call.what.startswith("wait")]
    earlier = [call for call in waits if "Event" in call.what and call.detail not in own]
    return [f"{call.what} at {call.place}" for call in waits if call not in earlier]


def training(accelerator, rule="AdamW", dtype=torch.float32, backend="triton", **options):
    model, x = mlp(dtype, norm=True).to(accelerator), torch.randn(3, 4, device=accelerator)
    weights = [model[0].weight, model[3].weight] if rule == "Muon" else model
    return model, gs.optimizer(rule, weights, backend=backend, **options), lambda: loss_of(model, x)


@pytest.mark.parametrize("rule", ["SGD", "NAdam", "Muon", "LAMB", "Adafactor", "SOAP"])
def test_only_rules_with_tensor_state_wait(rule, accelerator):
    settings = RULES[rule] | ({"precondition_frequency": 9} if rule == "SOAP" else {})
    _, opt, loss = training(accelerator, rule, **settings)
    found = waits_of(lambda: opt.minimize(loss()))
    assert len(found) == (rule in ("Adafactor", "SOAP")), found


@pytest.mark.parametrize(
    "options",
    [
        dict(dtype=torch.float16, clip_norm=1, loss_scale=gs.DynamicScale(8), skip_spikes=6),
        dict(dtype=torch.bfloat16, compact=True, lr=lambda step: 0.1 / (1 + step)),
        dict(rule="ScheduleFreeAdamW"),
        dict(average=0.9),
    ],
    ids=lambda options: ",".join(options),
)
def test_no_option_waits(options, accelerator):
    _, opt, loss = training(accelerator, **options)
    assert waits_of(lambda: opt.minimize(loss())) == []


def accumulate(model, opt, loss):
    opt.backward(loss(), weight=1)
    opt.backward(loss(), weight=3)
    opt.step()


def as_in_torch(model, opt, loss):
    opt.zero_grad()
    loss().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()


def edit_grad(model, opt, loss):
    opt.backward(loss())
    model[0].weight.grad.mul_(2)
    opt.step()


def go_on_after_using_grad(model, opt, loss):
    opt.backward(loss())
    model[0].weight.grad.mul_(2)
    opt.minimize(loss())


def read_the_report(model, opt, loss):
    assert opt.minimize(loss()).applied


@pytest.mark.parametrize(
    ("loop", "count"),
    [
        (accumulate, 0),
        (as_in_torch, 0),
        (edit_grad, 0),
        (go_on_after_using_grad, 1),
        (read_the_report, 1),
    ],
)
def test_loops(loop, count, accelerator):
    parts = training(accelerator, "SGD")
    assert len(found := waits_of(lambda: loop(*parts))) == count, found


def test_a_model_on_two_devices_does_not_wait(accelerator):
    weights = [nn.Parameter(torch.ones(2, device=f"{accelerator}:{i}")) for i in range(2)]
    opt = gs.SGD(weights, lr=1, clip_norm=1, backend="triton")
    assert waits_of(lambda: opt.minimize(weights[0].sum() + weights[1].to(accelerator).sum())) == []
    assert [w.tolist() for w in weights] == [[-0.5, -0.5]] * 2


@pytest.mark.parametrize("rule", ["AdamW", "Muon", "Adafactor"])
def test_the_eager_back_end_waits_once_for_all_tensors(rule, accelerator):
    _, opt, loss = training(accelerator, rule, backend="eager", clip_norm=1, average=0.9)
    assert len(found := waits_of(lambda: opt.minimize(loss()))) == 1, found


def test_gradients_are_kept_for_the_stream_that_reads_them(accelerator):
    w, side = nn.Parameter(torch.zeros(3, device=accelerator)), torch.Stream(accelerator)
    opt, w.grad = gs.SGD([w], backend="triton"), torch.ones_like(w)
    address = w.grad.data_ptr()
    with side, stand_in.history() as calls:
        opt.step()
    assert ("record_stream", side.stream_id, address) in [call[:3] for call in calls]
    assert {call.stream for call in calls if call.what == "record"} == {side.stream_id}
