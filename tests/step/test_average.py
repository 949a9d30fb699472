import copy
import itertools
import math
import sys

import pytest
import torch
from support import HALVES, assert_identical, loss_of, mlp, snapshot, through_disk, vector
from torch import nn

import gradstep as gs


def average_of(opt, w):
    with opt.averaged():
        return w.item()


def test_it_moves_once_for_each_update(backend):
    w = vector(0.0)
    opt = gs.SGD([w], lr=1, average=0.5, backend=backend)
    w.data.fill_(8)  # an initialisation on data
    assert average_of(opt, w) == 8
    for micro_batches in 3, 1:
        for _ in range(micro_batches):
            opt.backward(4 * w.sum())
        opt.step()
    assert (w.item(), average_of(opt, w)) == (0, 3)


def test_it_starts_at_the_first_applied_update():
    w = vector(0.0)
    opt = gs.SGD([w], lr=0, average=0.5)
    opt.minimize(w.sum() * torch.inf)
    w.data.fill_(8)
    opt.minimize(w.sum())
    assert average_of(opt, w) == 8


def test_a_parameter_without_a_gradient_moves_only_its_average(backend):
    a, b = vector(0.0), vector(8.0, dtype=torch.bfloat16)
    opt = gs.SGD([a, b], lr=8, momentum=0.5, weight_decay=0.0, average=0.5, backend=backend)
    opt.minimize(a.sum() + b.sum())
    state = copy.deepcopy(opt.state[b])
    opt.minimize(a.sum())
    assert_identical(opt.state[b], state | {"average": torch.tensor([2.0])})
    assert b.item() == 0


def test_frozen_parameters_cost_no_memory():
    w, frozen = vector(0.0), vector(1.0, dtype=torch.bfloat16).requires_grad_(False)
    quantised = torch.nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    opt = gs.SGD([w, frozen, quantised], average=0.5)
    opt.minimize((w * frozen).sum())
    assert len(opt.state) == 1


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_the_swap_is_undone_bit_for_bit_after_an_exception(dtype):
    model, x = mlp(dtype, norm=True), torch.randn(5, 4)
    opt = gs.AdamW(model, lr=0.1, average=0.9, loss_scale=None)
    opt.minimize(loss_of(model, x))
    before, weight = snapshot(model, opt), model[0].weight
    with pytest.raises(KeyError), opt.averaged():
        assert torch.equal(weight, opt.state[weight]["average"].to(dtype))
        assert not torch.equal(weight, before[0]["0.weight"])
        assert torch.equal(model[1].running_mean, before[0]["1.running_mean"])
        raise KeyError
    assert_identical(snapshot(model, opt), before)


def test_nothing_trains_or_saves_inside():
    w = vector(0.0)
    opt, other, apart = gs.SGD([w], lr=1, average=0.5), gs.SGD([w]), gs.SGD([vector(0.0)])
    opt.minimize(w.sum())
    saved = copy.deepcopy(opt.state_dict())
    with opt.averaged():
        for action in (
            opt.step,
            opt.state_dict,
            lambda: opt.minimize(w.sum()),
            lambda: other.minimize(w.sum()),
            lambda: opt.load_state_dict(saved),
            lambda: copy.deepcopy(opt),
        ):
            with pytest.raises(RuntimeError, match=r"inside averaged\(\)"):
                action()
        assert apart.apply({"0": torch.ones(1)}).applied
    assert_identical(opt.state_dict(), saved)


def test_without_an_average_there_is_nothing_to_swap():
    with pytest.raises(RuntimeError, match="average="):
        gs.SGD(mlp()).averaged()


def test_a_network_with_batch_norm_scores_as_well_as_its_live_weights():
    load_digits = pytest.importorskip("sklearn.datasets").load_digits
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )
    opt = gs.AdamW(model, lr=0.03, average=0.99)
    for batch in torch.randint(1500, (300, 32)):
        opt.minimize(nn.functional.cross_entropy(model(images[batch]), labels[batch]))
    with opt.averaged():
        assert (model.eval()(images[1500:]).argmax(1) == labels[1500:]).float().mean() > 0.93


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = vector(0.0)
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, gain=1.0):
        self.level, self.calls = self.level + 8, self.calls + 1
        self.cache += 1
        return gain * self.w.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_floating_buffers_are_averaged_once_for_each_update(dtype, backend):
    model = Counting().to(dtype)
    opt = gs.SGD(model, average=0.5, backend=backend)
    for gain in 1, 1, torch.nan, 1:
        opt.minimize(model(gain))
    with opt.averaged():
        assert (model.level, model.calls, model.cache) == (((8 + 16) / 2 + 32) / 2, 4, 4)
        assert model.mask.tolist() == [0, -torch.inf]
        model()
    assert (model.level, model.calls) == (32, 4)


def test_the_buffers_average_resumes_or_else_starts_from_the_live_ones():
    model = Counting()
    opt = gs.SGD(model, average=0.5)
    for _ in range(2):
        opt.minimize(model())
    saved = through_disk(opt.state_dict())
    earlier = copy.deepcopy(saved)
    earlier["param_groups"][0]["gradstep"]["average"] = 0.5
    for state, level in (saved, 12), (earlier, 16):
        (resumed := gs.SGD(model)).load_state_dict(state)
        with resumed.averaged():
            assert model.level == level


@pytest.mark.parametrize("apply", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_stay_near_one(apply):
    layers = [apply(nn.Linear(16, 16)) for _ in range(6)]
    model = nn.Sequential(*itertools.chain(*((layer, nn.LeakyReLU(0.2)) for layer in layers)))
    opt = gs.Adam(model, lr=0.01, average=0.99)
    for x in torch.randn(300, 16, 16):
        opt.minimize((model(x) - x.roll(1, 1).sin()).square().mean())
    twin = opt.averaged_model(model)
    with opt.averaged():
        for each in model.eval(), twin:
            each(x)
            norms = [torch.linalg.matrix_norm(layer.weight, 2).item() for layer in each[::2]]
            assert norms == pytest.approx([1] * 6, abs=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_update_bn_changes_only_the_average(dtype):
    model, x = mlp(dtype, norm=True), torch.randn(5, 4)
    opt = gs.AdamW(model, lr=0.1, average=0.9)
    opt.minimize(loss_of(model, x))
    live, twin = copy.deepcopy(model.state_dict()), opt.averaged_model(model)
    with opt.averaged():
        torch.optim.swa_utils.update_bn([(x + 3).to(dtype)], model)
        renewed = model[1].running_mean.clone()
    assert_identical(model.state_dict(), live)
    assert torch.equal(twin[1].running_mean, renewed)
    assert not torch.equal(renewed, live["1.running_mean"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_state_dict_from_inside_keeps_that_average(dtype):
    model, x = mlp(dtype, norm=True), torch.randn(5, 4)
    opt = gs.AdamW(model, lr=0.1, average=0.5)
    opt.minimize(loss_of(model, x))
    with opt.averaged():
        best, expected = model.state_dict(), copy.deepcopy(model.state_dict())
    for _ in range(2):
        opt.minimize(loss_of(model, x))
    assert_identical(best, expected)


def test_a_float32_model_takes_the_memory_of_its_average():
    w = vector(0.0)
    opt = gs.SGD([w], lr=1, average=0.5)
    opt.minimize(w.sum())
    live, average = w.data_ptr(), opt.state[w]["average"].data_ptr()
    with torch.inference_mode(), opt.averaged():
        assert w.data_ptr() == average
    assert (w.data_ptr(), opt.state[w]["average"].data_ptr()) == (live, average)


def test_a_cast_inside_ends_with_the_block():
    model = mlp(norm=True)
    opt = gs.AdamW(model, average=0.5)
    opt.minimize(loss_of(model, torch.randn(5, 4)))
    before = snapshot(model, opt)
    with opt.averaged():
        assert model.half()[0].weight.dtype is torch.float16
    assert_identical(snapshot(model, opt), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_masks_and_clamps_after_a_step_reach_it(dtype, backend):
    w = vector(0.0, 1.0, dtype=dtype)
    opt = gs.SGD([w], lr=1, average=0.5, backend=backend)
    for _ in range(3):
        opt.minimize(-w.sum())
        w.data.mul_(torch.tensor([0, 1])).clamp_(max=1)
    with opt.averaged():
        assert w.tolist() == [0, 1]


def test_it_takes_in_its_own_update_before_another_players():
    w = vector(0.0)
    opt, other = gs.SGD([w], lr=8, average=0.5), gs.SGD([w], lr=100)
    opt.minimize(w.sum())
    other.minimize(w.sum())
    assert average_of(opt, w) == -4


def test_ctrl_c_at_any_line_leaves_the_live_weights():
    model, x = mlp(norm=True), torch.randn(5, 4)
    opt = gs.AdamW(model, lr=0.1, average=0.5)
    opt.minimize(loss_of(model, x))
    before = snapshot(model, opt)

    def trace(frame, event, argument):
        if "gradstep" in frame.f_globals["__name__"]:
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return trace

    stop = 0
    while stop := stop + 1:
        lines = itertools.count(1)
        try:
            sys.settrace(trace)
            with opt.averaged():
                pass
            break
        except KeyboardInterrupt:
            assert_identical(snapshot(model, opt), before)
        finally:
            sys.settrace(None)
    assert stop > 50 and opt.minimize(loss_of(model, x)).applied


def test_a_buffer_that_was_replaced_during_inference_is_swapped_too():
    model = nn.Linear(1, 1)
    model.register_buffer("table", torch.zeros(2))
    opt = gs.SGD(model, average=0.5)
    with torch.inference_mode():
        model.table = torch.ones(3)
    opt.minimize(model.weight.sum())
    with opt.averaged():
        model.table += 1
    assert model.table.tolist() == [1, 1, 1]


def write_inside(opt, model, old):
    with opt.averaged():
        model.load_state_dict(old)


def load_into_twin(opt, model, old):
    opt.averaged_model(model).load_state_dict(old)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("after_torch", [False, True])
@pytest.mark.parametrize("give", [write_inside, load_into_twin])
def test_an_old_average_can_be_given_before_there_is_one(give, after_torch, dtype):
    model = nn.Sequential(nn.BatchNorm1d(1)).to(dtype)
    opt, layer = gs.Adam(model, lr=0, average=0.75), model[0]
    if after_torch:
        theirs = torch.optim.Adam(model.parameters(), lr=0)
        layer.weight.sum().backward()
        theirs.step(), theirs.zero_grad()
        opt.load_state_dict(theirs.state_dict())
    five = torch.tensor([5.0])
    give(opt, model, model.state_dict() | {"0.weight": five, "0.running_var": five})
    resumed = gs.Adam(model, lr=0, average=0.75)
    resumed.load_state_dict(through_disk(opt.state_dict()))
    layer.bias.data.fill_(2)  # one that was left as it was still starts at the first update
    assert not resumed.minimize(layer.weight.sum() * math.nan).applied
    resumed.minimize(layer.weight.sum())
    assert (layer.weight.item(), layer.running_var.item()) == (1, 1)
    assert "average_is_given" not in resumed.state[layer.weight]
    with resumed.averaged():
        assert (layer.weight.item(), layer.running_var.item(), layer.bias.item()) == (4, 4, 2)
