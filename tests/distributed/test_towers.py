import copy
import math
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
import torch
from replica_support import TWO_REPLICA_RUNS, Recorded, gan
from support import assert_identical, assert_same_weights, loss_of, mlp, snapshot, through_disk
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradstep as gs

COUNTS = [1, 7, 3]


@pytest.fixture(
    params=[
        ["cpu"] * 3,
        pytest.param(["cuda", "cuda", "cpu"], marks=pytest.mark.gpu, id="cuda"),
    ]
)
def devices(request):
    return request.param


def build(model, devices=("cpu",) * 3, kind=gs.AdamW, **options):
    twin = copy.deepcopy(model).to(devices[0])
    towers = gs.Towers(model, devices)
    return towers, kind(model, replicas=towers, **options), twin, kind(twin, **options)


def losses_of(models, x):
    parts = zip(models, x.split(COUNTS), strict=True)
    return [loss_of(model, part.to(next(model.parameters()).device)) for model, part in parts]


def test_towers_equal_one_model_on_the_joined_batch(devices):
    model = mlp()
    towers, opt, twin, alone = build(model, devices, clip_norm=0.5, average=0.9, loss_scale=8)
    models = towers.models
    for x in torch.randn(3, 2, 11, 4):
        opt.backward(losses_of(models, x[0]), weight=COUNTS)
        report = opt.minimize(lambda x=x: losses_of(models, x[1]), weight=COUNTS)
        expected = alone.minimize(loss_of(twin, x.to(devices[0])))
        assert report.grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)
    assert models[0] is model and set(opt.state) == set(model.parameters())
    assert_same_weights(model, twin)
    for tower in models[1:]:
        assert_same_weights(tower, model, rtol=0, atol=0, check_device=False)
    with opt.averaged(), alone.averaged():
        torch.testing.assert_close(models[2](x), twin(x.to(devices[0])), check_device=False)


@pytest.mark.parametrize("run", TWO_REPLICA_RUNS, ids=lambda run: run["class"])
def test_recorded_runs_of_glow(run, backend):
    model = Recorded()
    towers = gs.Towers(model, [model.w.device] * 2)
    opt = gs.optimizer(run["class"], model, **run["arguments"], replicas=towers, backend=backend)
    model.assert_follows(run, opt, lambda g: [towers.models[i](g[i]) for i in range(2)])


def test_squares_are_of_each_towers_own_mean():
    model, gradients = Recorded(), torch.randn(2, 2, 7)
    towers = gs.Towers(model, ["cpu"] * 2)
    opt = gs.GlowAdam2(model, betas=(0, 0.5), loss_scale=16, replicas=towers)
    for batch in gradients.tolist():
        opt.backward([tower(g) for tower, g in zip(towers.models, batch, strict=True)], [1, 3])
    with pytest.raises(RuntimeError, match="between backward and step"):
        opt.state_dict()
    opt.step()
    expected = 0.5 * torch.tensor([0.25, 0.75]) @ gradients.mean(0).square()
    torch.testing.assert_close(opt.state[model.w]["exp_avg_sq"], expected)


def test_copies_follow_writes_modes_and_freezing():
    model = nn.Sequential(mlp(), nn.Dropout())
    model[0][0].requires_grad_(False)
    towers, opt, twin, alone = build(model)
    models, other = towers.models, mlp().state_dict()
    for change in (
        lambda m: m.eval(),
        lambda m: m[0].load_state_dict(other),
        lambda m: [p.data.clamp_(-0.1, 0.1) for p in m.parameters()],
        lambda m: m.requires_grad_(True),
        lambda m: m[0][0].weight.register_hook(lambda g: g * torch.arange(4)),
        lambda m: setattr(m.train()[1], "p", 0.0),
        lambda m: m.register_buffer("cache", torch.ones(3)),
        lambda m: m[0][2].requires_grad_(False),
    ):
        change(model), change(twin)
        x = torch.randn(11, 4)
        opt.minimize(losses_of(models, x), weight=COUNTS)
        alone.minimize(loss_of(twin, x))
        assert_same_weights(model, twin)
    model[0].load_state_dict(other)
    assert_identical(towers.models[1][0].state_dict(), other)


def test_towers_on_one_device_share_the_weights_even_after_they_move():
    model, x = mlp(), torch.randn(3, 4)
    other = gs.Towers(model, ["cpu"] * 2).models[1]
    for move in (
        lambda: None,
        lambda: setattr(model[0].weight, "data", torch.randn(8, 4)),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(8, 4))),
        lambda: setattr(other[0].weight, "data", torch.randn(8, 4)),
    ):
        move()
        assert torch.equal(other(x), model(x))
        assert other[0].weight.data_ptr() == model[0].weight.data_ptr()


class Transfers(TorchDispatchMode):
    """Writes down each tensor that goes to another device, and each product of matrices."""

    def __enter__(self):
        super().__enter__()
        self.events = []
        return self.events

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.split(".")[0]
        if name in ("copy_", "_foreach_copy_"):
            pairs = [args[:2]] if name == "copy_" else zip(*args[:2], strict=True)
            self.events += ["copy" for a, b in pairs if a.device.index and a.device != b.device]
        self.events += ["product"] * (name == "addmm")
        return function(*args, **(kwargs or {}))


@pytest.mark.stand_in
@pytest.mark.parametrize("reads_models", [False, True])
def test_weights_travel_once_a_step_and_before_the_first_tower_runs(accelerator, reads_models):
    model, x = mlp(norm=True), torch.randn(3, 4)
    towers = gs.Towers(model, [f"{accelerator}:0", f"{accelerator}:1"])
    opt, models = gs.SGD(model, 0.1, replicas=towers), towers.models
    parts = [x.to(device) for device in towers.devices]
    for _ in range(2):
        with Transfers() as events:
            opt.minimize(list(map(loss_of, towers.models if reads_models else models, parts)))
    assert events == ["copy"] * len(model.state_dict()) + ["product"] * 4


@pytest.mark.stand_in
def test_a_copy_on_another_device_never_shows_old_weights(accelerator):
    model, x = mlp(), torch.randn(3, 4)
    towers = gs.Towers(model, [f"{accelerator}:0", f"{accelerator}:1"])
    opt, (_, other) = gs.SGD(model, 0.1, replicas=towers), towers.models
    here, there = (x.to(device) for device in towers.devices)

    def clamp(bound):
        model[0].weight.data.clamp_(-bound, bound)

    def assert_alike(a, b):
        assert torch.equal(a.cpu(), b.cpu())

    for check in (
        lambda: assert_alike(other[0].weight * 2, model[0].weight * 2),  # with no call
        lambda: assert_alike(copy.deepcopy(other)[2].weight, model[2].weight),
        lambda: (clamp(0.4), assert_alike(model(here), other(there))),
        lambda: (model(here), clamp(0.3), assert_alike(model(here), other(there))),
        lambda: (other(there), model(here), clamp(0.2), assert_alike(other(there), model(here))),
        lambda: (
            model(here),
            model[0].weight.detach().neg_(),
            assert_alike(other(there), model(here)),
        ),
    ):
        opt.minimize([loss_of(model, here), loss_of(other, there)])
        check()
    assert {type(p) for p in other.parameters()} == {nn.Parameter}
    old = loss_of(other, there)
    opt.minimize([loss_of(model, here), None])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        opt.minimize([None, old])


@pytest.mark.stand_in
def test_the_towers_spread_and_all_mean_need_no_float64(accelerator):
    model, gradients = nn.Linear(7, 1, bias=False), torch.randn(2, 7)
    towers = gs.Towers(model, [f"{accelerator}:0", f"{accelerator}:1"])
    with stand_in.without_float64():
        opt = gs.GlowAdam2(model, betas=(0, 0.5), replicas=towers)
        parts = zip(towers.models, gradients, towers.devices, strict=True)
        opt.minimize([tower(g.to(device)) for tower, g, device in parts])
        mean = gs.all_mean(gradients.to(accelerator), weight=3)
    expected = 0.5 * gradients.square().mean(0, keepdim=True)
    torch.testing.assert_close(opt.state[model.weight]["exp_avg_sq"].cpu(), expected)
    assert mean.device.type == accelerator and torch.equal(mean.cpu(), gradients)


def test_overlapping_players_and_a_loss_that_spans_towers():
    model, z = gan(), torch.randn(2, 5, 3)
    twin, towers = copy.deepcopy(model), gs.Towers(model, ["cpu"] * 2)
    for models, options in (towers.models, {"replicas": towers}), ([twin, twin], {}):
        g, q = gs.SGD(gs.select(models[0], "gen"), 1, **options), gs.SGD(models[0], 1, **options)
        a, b = (tower.disc(tower.gen(part)) for tower, part in zip(models, z, strict=True))
        losses = {g: [a.mean(), b.mean()], q: [(a * b).mean(), (a - b).square().mean()]}
        if not options:
            losses = {opt: (first + 3 * second) / 4 for opt, (first, second) in losses.items()}
        gs.minimize(losses, weight=[1, 3] if options else 1)
    assert_same_weights(model, twin)


def test_an_idle_tower_adds_nothing_and_an_overflow_in_one_skips():
    model, x = mlp(torch.float16), torch.randn(11, 4)
    towers, opt, twin, alone = build(model, loss_scale=4)
    opt.minimize([None, loss_of(towers.models[1], x), torch.tensor(math.nan)], weight=[1, 1, 0])
    alone.minimize(loss_of(twin, x))
    x[-1] = math.nan
    assert not opt.minimize(losses_of(towers.models, x)).applied
    for tower in towers.models:
        assert_identical(tower.state_dict(), twin.state_dict())


def test_resume_in_mid_step_is_exact():
    x, model, resumed = torch.randn(11, 4), mlp(torch.bfloat16, norm=False), mlp(torch.bfloat16)
    (towers, opt, *_), (others, again, *_) = build(model), build(resumed)
    opt.minimize(losses_of(towers.models, x))
    opt.backward(losses_of(towers.models, x))
    weights, state = through_disk(snapshot(model, opt))
    resumed.load_state_dict(weights)
    again.load_state_dict(state)
    opt.minimize(losses_of(towers.models, -x))
    again.minimize(losses_of(others.models, -x))
    assert_identical(snapshot(resumed, again), snapshot(model, opt))


def test_running_statistics_are_the_first_towers():
    model, x = nn.BatchNorm1d(4, momentum=1), torch.randn(2, 5, 4)
    towers = gs.Towers(model, ["cpu"] * 2)
    gs.SGD(model, replicas=towers).minimize(list(map(loss_of, towers.models, x)))
    torch.testing.assert_close(model.running_mean, x[0].mean(0))
    model.eval()
    assert torch.equal(towers.models[1](x[1]), model(x[1]))


def test_what_would_drop_a_gradient_is_refused():
    model, x = mlp(), torch.randn(11, 4)
    towers, opt, *_ = build(model)
    with pytest.raises(ValueError, match="list of 3 losses, not a single one"):
        opt.minimize(sum(losses_of(towers.models, x)))
    with pytest.raises(ValueError, match="not a list of 2"):
        opt.minimize(losses_of(towers.models, x)[:2])
    with pytest.raises(ValueError, match="one weight or 3"):
        opt.minimize(losses_of(towers.models, x), weight=[1, 2])
    with pytest.raises(ValueError, match="was not in the model"):
        gs.SGD(towers.models[1], replicas=towers)
    with pytest.raises(ValueError, match=r"use gs\.AllReduce"):
        gs.SGD(model, replicas=towers, privacy=gs.Privacy(10, 1, 1, 1))
    loss_of(towers.models[1], x).backward()
    with pytest.raises(RuntimeError, match="Pass the list of losses"):
        opt.step()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale, self.mask = mlp(), torch.ones(2), None
        self.options = {"shifts": [0.0, torch.zeros(2)], "table": np.zeros(2, np.float32)}
        self.config, self.finish = SimpleNamespace(head=SimpleNamespace(gain=1.0)), torch.tanh

    def forward(self, x):
        y = self.net(x) * self.scale * self.config.head.gain * getattr(self, "late", 1)
        y = y + sum(self.options["shifts"]) + torch.from_numpy(self.options["table"])
        return self.finish(y if self.mask is None else y * self.mask)


def test_copies_follow_attributes_of_every_kind_and_hooks():
    model = Scaled()
    towers, opt, twin, alone = build(model, kind=gs.SGD, lr=0.1)
    models = towers.models
    for change in (
        lambda m: setattr(m, "scale", torch.tensor([2.0, 0.5])),
        lambda m: m.scale.mul_(1.5),
        lambda m: m.scale.data.sub_(1),
        lambda m: m.options["shifts"].append(0.5),
        lambda m: m.options["shifts"][1].add_(0.25),
        lambda m: m.options["table"].fill(-0.5),
        lambda m: m.options.update(shifts=(0.1,)),
        lambda m: setattr(m.config.head, "gain", 0.5),
        lambda m: setattr(m, "mask", torch.tensor([1.0, 0])),
        lambda m: setattr(m, "mask", None),
        lambda m: setattr(m, "finish", torch.sin),
        lambda m: setattr(m, "late", m.net[2].bias.exp()),
        lambda m: delattr(m, "late"),
        lambda m: setattr(m, "lock", threading.Lock()),
        lambda m: m.net[0].register_forward_hook(lambda *call: call[2] * 2),
        lambda m: m.net[2].register_forward_pre_hook(lambda _, inputs: (-inputs[0],)),
    ):
        change(model), change(twin)
        x = torch.randn(11, 4)
        opt.minimize(losses_of(models, x), weight=COUNTS)
        alone.minimize(loss_of(twin, x))
        assert_same_weights(model, twin)
    model.scale = torch.full((2,), 3.0)
    with torch.inference_mode():
        assert torch.equal(models[1](x), model(x))
    assert opt.minimize(losses_of(models, x)).applied
    model.net[1] = nn.ReLU()
    with pytest.raises(RuntimeError, match="a layer of net was added, removed or replaced"):
        losses_of(models, x)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.length, self.ramp, self.gain = None, 0, None, None

    def forward(self, x):
        if self.length < len(x):
            self.length, self.ramp = len(x), torch.arange(len(x))
        self.total = x + self.ramp + (0 if self.total is None else self.total)
        return self.total * (1 if self.gain is None else self.gain)


def test_what_a_pass_stores_or_a_tower_is_given_stays_with_that_tower():
    model, x = Remembering(), torch.randn(2, 3)
    towers, twins = gs.Towers(model, ["cpu"] * 2), [Remembering(), Remembering()]
    for step in range(4):
        for models in towers.models, twins:
            if step == 1:
                models[0].gain, models[1].gain = torch.tensor(2), torch.tensor(3)
        if step == 2:
            model.total = twins[0].total = twins[1].total = None
        for tower, twin, part in zip(towers.models, twins, x, strict=True):
            assert torch.equal(tower(part), twin(part))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x[0]), twins[0](x[0]))


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("order", [(0, 1, 0, 1), (0, 0, 1, 1), (1, 0, 1, 0), (1, 1, 0, 0)])
def test_under_spectral_norm_all_towers_take_the_same_power_iterations(norm, order):
    model, twin, other = (nn.Sequential(norm(nn.Linear(16, 16))) for _ in range(3))
    twin.load_state_dict(model.state_dict())
    towers = gs.Towers(model, ["cpu"] * 2)
    models, opt, alone = towers.models, gs.SGD(model, 1, replicas=towers), gs.SGD(twin, 1)
    for step, x in enumerate(torch.randn(3, 5, 16)):
        if step == 2:
            model.load_state_dict(other.state_dict()), twin.load_state_dict(other.state_dict())
        outputs, expected = [[], []], [twin(x), twin(x)]
        for tower in order:
            outputs[tower].append(models[tower](x))
        torch.testing.assert_close(outputs, [expected] * 2)
        opt.minimize([(a * b).mean() for a, b in outputs])
        alone.minimize((expected[0] * expected[1]).mean())
    model.eval()
    assert torch.equal(models[1](x), model(x))


@pytest.mark.parametrize("when", ["after forward", "after backward"])
def test_a_parameter_that_is_frozen_in_mid_step_stays(when):
    towers, opt, twin, _ = build(model := mlp())
    losses = losses_of(towers.models, torch.randn(11, 4))
    model[0].requires_grad_(when != "after forward")
    opt.backward(losses)
    model[0].requires_grad_(when != "after backward")
    opt.step()
    assert_identical(model[0].state_dict(), twin[0].state_dict())
    assert not torch.equal(model[2].weight, twin[2].weight)
