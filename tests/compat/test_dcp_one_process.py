import pytest
import torch
from neighbour_dcp import full_optimizer, load, save
from neighbour_models import (
    assert_close,
    assert_equal,
    assert_same_run,
    by_grad,
    by_minimize,
    loss_of,
    make_model,
    snapshot,
    train,
    weights,
)
from torch.distributed.checkpoint.state_dict import get_state_dict

import gradstep as gs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SCALE = gs.DynamicScale(2.0**18, growth_interval=3)
RUNS = {
    "fp32": (torch.float32, full_optimizer, by_grad),
    "bf16": (torch.bfloat16, full_optimizer, by_grad),
    "fp16 with a scale": (
        torch.float16,
        lambda m: full_optimizer(m, loss_scale=SCALE),
        by_minimize,
    ),
    "fp16, auto": (torch.float16, full_optimizer, by_minimize),
    "stateless": (torch.float32, lambda m: gs.SGD(m, lambda n: 0.1 / (1 + n)), by_minimize),
    "dampened": (torch.float32, lambda m: gs.SGD(m, 0.1, 0.9, dampening=0.5), by_grad),
    "tensor rate": (torch.float32, lambda m: gs.Adam(m, torch.tensor(0.05)), by_grad),
}


def start(name, seed=0):
    dtype, build, way = RUNS[name]
    model = make_model(dtype, seed)
    return model, build(model), way


def unbroken(name):
    model, optimizer, way = start(name)
    train(model, optimizer, range(12), way)
    return snapshot(model, optimizer)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("stop", [0, 7])
@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_equals_an_unbroken_one(name, stop, flatten, tmp_path):
    model, optimizer, way = start(name)
    train(model, optimizer, range(stop), way)
    save(model, optimizer, tmp_path, flatten_optimizer_state_dict=flatten)
    model, optimizer, way = start(name, seed=1)
    load(model, optimizer, tmp_path, flatten_optimizer_state_dict=flatten)
    train(model, optimizer, range(stop, 12), way)
    assert_same_run(snapshot(model, optimizer), unbroken(name))


@pytest.mark.parametrize("name", RUNS)
def test_asking_for_the_state_changes_nothing(name):
    model, optimizer, way = start(name)
    for step in range(12):
        get_state_dict(model, optimizer)
        train(model, optimizer, [step], way)
    assert_same_run(snapshot(model, optimizer), unbroken(name))


def test_the_probe_is_no_update_when_only_the_groups_have_rates():
    model = make_model()
    optimizer = gs.AdamW([{"params": model, "lr": 0.05}], lr=0)
    get_state_dict(model, optimizer)
    assert optimizer.updates == 0


@pytest.mark.parametrize("name", ["fp32", "stateless"])
def test_asking_between_two_micro_batches_drops_neither(name):
    def run(ask):
        model, optimizer, _ = start(name)
        for step in range(3):
            optimizer.backward(loss_of(model, step, slice(4)))
            ask(model, optimizer)
            optimizer.backward(loss_of(model, step, slice(4, 8)))
            optimizer.step()
        return weights(model)

    assert_equal(run(get_state_dict), run(lambda *_: None))


def test_a_state_with_kept_gradients_is_refused_rather_than_cut(tmp_path):
    model, optimizer, _ = start("fp32")
    train(model, optimizer, [0], by_minimize)
    optimizer.backward(loss_of(model, 1))
    save(model, optimizer, tmp_path)
    with pytest.raises(ValueError, match="gradient"):
        load(*start("fp32")[:2], tmp_path)


def test_groups_a_frozen_layer_and_a_scheduler_resume_as_with_torch(tmp_path):
    def run(package):
        def build(seed):
            model = make_model(seed=seed)
            model[0].bias.requires_grad_(False)
            groups = [{"params": model[2].parameters()}, {"params": model[0].parameters()}]
            optimizer = package.AdamW([groups[0] | {"lr": 0.01}, groups[1]], lr=0.05)
            return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        model, optimizer, scheduler = build(0)
        for step in range(6):
            if step == 3:
                save(model, optimizer, tmp_path / package.__name__)
                model, optimizer, scheduler = build(1)
                load(model, optimizer, tmp_path / package.__name__)
            train(model, optimizer, [step])
            scheduler.step()
        return weights(model)

    assert_close(run(gs), run(torch.optim))
