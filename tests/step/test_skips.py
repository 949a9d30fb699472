"""Steps whose gradients are not finite, and running statistics."""

import copy
import gc
import math

import pytest
import torch
from support import assert_identical, loss_of, mlp, snapshot, vector
from torch import nn

import gradstep as gs


def test_skipped_steps_leave_no_trace(backend):
    model, batches = mlp(torch.bfloat16), torch.randn(6, 5, 4)
    clean = copy.deepcopy(model)
    options = dict(lr=lambda n: 0.1 / (1 + n), average=gs.schedules.average_warmup(0.9))
    opt, clean_opt = (gs.AdamW(m, **options, backend=backend) for m in (model, clean))
    for i, x in enumerate(batches):
        report = opt.minimize(loss_of(model, x) * (math.inf if i in (0, 2) else 1))
        if i not in (0, 2):
            clean_opt.minimize(loss_of(clean, x))
        assert_identical(model.state_dict(), clean.state_dict())
        assert_identical(opt.state_dict()["state"], clean_opt.state_dict()["state"])
        assert opt.param_groups[0]["lr"] == clean_opt.param_groups[0]["lr"]
    assert (report.updates, report.skips) == (4, 2)


@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", [0, 16_383, 16_384, 20_010])
def test_one_bad_element_anywhere_skips(fault, place, backend):
    w = nn.Parameter(torch.zeros(20_011))
    w.grad = torch.ones_like(w)
    w.grad[place] = fault
    opt = gs.SGD([w], backend=backend)
    opt.step()
    assert not opt.report.applied and not w.any()
    assert not math.isfinite(opt.report.tensors["0"].max_abs)


@pytest.mark.filterwarnings("ignore:20 of the last")
def test_endless_skips_stop_at_the_floor_and_name_the_tensors():
    model = nn.ParameterDict({"fine": vector(1.0), "broken": vector(1.0)})
    opt = gs.SGD(model, loss_scale=gs.DynamicScale(floor=0.5))
    with pytest.raises(RuntimeError, match=r"100 steps in a row.*not finite: broken\."):
        for _ in range(200):
            opt.minimize(model["fine"].sum() + model["broken"].sum() * math.nan)
    assert (opt.report.skips, opt.report.loss_scale) == (100, 0.5)


def test_only_skips_in_a_row_count_towards_the_limit():
    w = vector(0.0)
    opt = gs.SGD([w], max_skips=2)
    for factor in math.nan, 1, math.nan, 1, math.nan:
        opt.minimize(w.sum() * factor)
    with pytest.raises(RuntimeError, match="2 steps in a row"):
        opt.minimize(w.sum() * math.nan)


def poisoned():
    x = torch.randn(5, 4)
    x[1, 2] = math.inf
    return x


def statistics(model):
    return copy.deepcopy([model[1].running_mean, model[1].running_var])


@pytest.mark.parametrize("good_steps", [0, 2])
def test_an_overflow_leaves_running_statistics_finite(good_steps):
    model = mlp(norm=True)
    opt = gs.SGD(model)
    for _ in range(good_steps):
        opt.minimize(loss_of(model, torch.randn(5, 4)))
    before = statistics(model)
    assert not opt.minimize(loss_of(model, poisoned())).applied
    assert_identical(statistics(model), before)
    assert model.eval()(torch.randn(5, 4)).isfinite().all()


@pytest.mark.parametrize("ending", ["step", "zero_grad"])
def test_statistics_are_restored_also_when_no_gradient_is_applied(ending):
    model = mlp(norm=True)
    opt, before = gs.SGD(model), statistics(model)
    opt.backward(loss_of(model, poisoned()), weight=0)
    getattr(opt, ending)()
    assert_identical(statistics(model), before)


def test_a_variance_that_overflows_alone_is_restored_with_its_mean():
    model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 1)).half()
    opt, before = gs.SGD(model, loss_scale=1), statistics(model)
    assert opt.minimize(loss_of(model, 5000 * torch.randn(50, 4))).applied
    assert_identical(statistics(model), before)


def test_statistics_go_back_to_those_that_were_loaded_or_moved():
    model, trained = mlp(norm=True), mlp(norm=True)
    trained(torch.randn(5, 4))
    opt = gs.SGD(model)
    opt.minimize(loss_of(model, torch.randn(5, 4)))
    model.load_state_dict(trained.state_dict())
    model.double()
    opt.apply({"0.bias": torch.zeros(8)})
    for buffer in model.buffers():
        buffer.data = buffer.data.clone()
    opt.minimize(loss_of(model, poisoned()))
    assert_identical(statistics(model), statistics(trained.double()))


def test_players_share_the_last_finite_statistics():
    model = mlp(norm=True)
    first, second = gs.SGD(model), gs.SGD(model)
    for opt in first, second:
        opt.minimize(loss_of(model, torch.randn(5, 4)))
    before = statistics(model)
    first.minimize(loss_of(model, poisoned()))
    assert_identical(statistics(model), before)


def test_a_dropped_optimizer_leaves_no_hook():
    model = mlp(norm=True)
    gs.SGD(model).minimize(loss_of(model, torch.randn(5, 4)))
    gc.collect()
    assert not model[1]._load_state_dict_post_hooks


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True, track_running_stats=True)]
)
def test_held_statistics_stay_while_the_batch_still_normalises(layer):
    model, x = nn.Sequential(layer), torch.randn(5, 4, 3) + 2
    opt = gs.SGD(model)
    expected, before = copy.deepcopy(model)(x), snapshot(model, opt)
    with pytest.raises(KeyError), gs.hold_statistics(model):
        y = model(x)
        raise KeyError
    assert_identical((y, snapshot(model, opt)), (expected, before))
    model(x)
    assert layer.running_mean.all()
    assert opt.minimize(y.square().sum()).applied


@pytest.mark.parametrize("loss_scale", [None, 8, gs.DynamicScale()])
def test_frequent_skips_get_one_warning_that_names_the_tensors(loss_scale):
    good, bad = vector(0.0), vector(0.0)
    opt = gs.SGD([("good", good), ("bad", bad)], loss_scale=loss_scale)
    with pytest.warns(UserWarning, match="20 of the last .* not finite: bad") as caught:
        for i in range(200):
            opt.minimize(good.sum() + bad.sum() * (math.nan if i % 50 else 1))
    assert ([each.filename for each in caught], opt.updates) == ([__file__], 4)


@pytest.mark.filterwarnings("error")
def test_a_scale_that_is_finding_its_level_skips_quietly():
    w = vector(0.0, dtype=torch.float16)
    opt = gs.SGD([w], lr=0, loss_scale=gs.DynamicScale(2.0**48, growth_interval=1))
    for _ in range(101):
        opt.minimize(w.float().sum())
    assert opt.report.skips == 67
