import copy
import io
import threading

import pytest
import torch
from support import HALVES, assert_identical, loss_of, mlp, snapshot, through_disk
from torch import nn

import gradstep as gs


def train(model, opt, steps=3):
    for _ in range(steps):
        opt.minimize(loss_of(model, torch.randn(6, 4)))


def average_of(model, opt):
    with opt.averaged():
        return copy.deepcopy(model.state_dict())


def pair(dtype=torch.float32, **options):
    model = mlp(dtype, norm=True)
    return model, gs.AdamW(model, lr=0.1, average=0.75, loss_scale=None, **options)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_it_is_frozen_and_follows_every_update(dtype, backend):
    model, opt = pair(dtype, backend=backend)
    twin = opt.averaged_model(model)
    assert_identical(twin.state_dict(), model.state_dict())
    for _ in range(3):
        train(model, opt, 1)
        assert_identical(twin.state_dict(), average_of(model, opt))
    assert not torch.equal(twin[0].weight, model[0].weight)
    assert model.training and not any(layer.training for layer in twin.modules())
    assert not any(p.requires_grad for p in twin.parameters())


def test_reading_it_changes_no_bit_of_the_run():
    def run(reads):
        torch.manual_seed(0)
        model, opt = pair()
        twin = opt.averaged_model(model) if reads else None
        for _ in range(4):
            train(model, opt, 1)
            reads and twin(torch.ones(2, 4))
        return snapshot(model, opt)

    assert_identical(run(True), run(False))


def test_float32_weights_take_no_copy():
    model, opt = pair()
    model[3].requires_grad_(False)
    twin = opt.averaged_model(model)
    train(model, opt)
    assert twin[0].weight.data_ptr() == opt.state[model[0].weight]["average"].data_ptr()
    assert twin[3].weight.data_ptr() == model[3].weight.data_ptr()


def test_a_teacher_runs_between_the_students_forward_and_backward_passes():
    model, opt = pair()
    teacher = opt.averaged_model(model)
    for x in torch.randn(3, 6, 4):
        assert opt.minimize((model(x) - teacher(x.flip(0))).square().mean()).applied


def test_a_mask_reaches_it():
    model, opt = pair()
    twin = opt.averaged_model(model)
    model[0].weight.data[0] = 0
    for _ in range(3):
        train(model, opt, 1)
        model[0].weight.data[0] = 0
        assert not twin[0].weight[0].any()


def test_it_follows_loads_and_moves():
    model, opt = pair()
    twin = opt.averaged_model(model)
    donor, donor_opt = pair()
    train(donor, donor_opt)
    twin(torch.ones(1, 4))
    model.load_state_dict(donor.state_dict())
    assert_identical(twin.state_dict(), donor.state_dict())
    opt.load_state_dict(through_disk(donor_opt.state_dict()))
    assert_identical(twin.state_dict(), average_of(donor, donor_opt))
    for dtype in torch.float64, torch.bfloat16, torch.float32:
        model.to(dtype)
        assert twin(torch.ones(1, 4, dtype=dtype)).dtype is dtype
        train(model, opt, 1)
        assert_identical(twin.state_dict(), average_of(model, opt))


def test_it_keeps_a_dtype_of_its_own():
    model, opt = pair()
    twin = opt.averaged_model(model).half()
    train(model, opt)
    assert torch.equal(twin[0].weight, opt.state[model[0].weight]["average"].half())


def test_a_part_of_the_model_with_tied_and_normalised_weights():
    part = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4), nn.Linear(4, 4))
    part[2].weight = part[1].weight
    model = nn.Sequential(part, nn.Linear(4, 2))
    opt = gs.SGD(model, lr=0.1, average=0.5)
    train(model, opt)
    twin = opt.averaged_model(part)
    train(model, opt)
    assert twin[2].weight is twin[1].weight
    with opt.averaged():
        assert torch.equal(twin(torch.eye(4)), part.eval()(torch.eye(4)))


def test_training_mode_leaves_the_models_statistics_alone():
    model, opt = pair()
    twin = opt.averaged_model(model).train()
    for _ in range(2):
        before = snapshot(model, opt)
        twin(torch.randn(5, 4))
        assert_identical(snapshot(model, opt), before)
        train(model, opt, 1)


def test_it_is_exported_and_a_copy_stands_still():
    model, opt = pair()
    twin = opt.averaged_model(model)
    train(model, opt)
    best, expected = copy.deepcopy(twin), average_of(model, opt)
    safetensors = pytest.importorskip("safetensors.torch")
    saved = safetensors.load(safetensors.save(twin.state_dict()))
    torch.save(twin, file := io.BytesIO())
    train(model, opt)
    assert_identical(best.state_dict(), expected)
    assert_identical(saved, dict(expected))
    assert b"Average" not in file.getvalue()


def test_it_outlives_its_optimizer():
    model, opt = pair()
    twin = opt.averaged_model(model)
    train(model, opt)
    expected = average_of(*copy.deepcopy((model, opt)))
    del opt
    assert_identical(twin.state_dict(), expected)


def test_a_compiled_twin_follows_too():
    model, opt = pair()
    twin, x = (
        torch.compile(opt.averaged_model(model), backend="eager", fullgraph=True),
        torch.randn(3, 4),
    )
    for _ in range(3):
        train(model, opt, 1)
        found = twin(x)
        with opt.averaged():
            assert torch.equal(found, model.eval()(x))
        model.train()


def test_what_has_no_average_is_refused():
    model, opt = pair()
    with pytest.raises(ValueError, match="trains no parameter"):
        opt.averaged_model(mlp())
    with pytest.raises(RuntimeError, match="average="):
        gs.SGD(model).averaged_model(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", ["AdamW", "ScheduleFreeAdamW"])
def test_a_checkpoint_gives_the_average_without_an_optimizer(rule, dtype):
    model = mlp(dtype, norm=True)
    opt = gs.optimizer(rule, model, lr=0.1, average=0.75 if rule == "AdamW" else None)
    train(model, opt)
    saved, fresh = through_disk(snapshot(model, opt)), mlp(dtype, norm=True)
    fresh.load_state_dict(saved[0])
    assert_identical(gs.load_average(fresh, saved[1]).state_dict(), average_of(model, opt))
    assert not torch.equal(fresh[0].weight, model[0].weight)
    with pytest.raises(ValueError, match=r"'1.weight'.*no such tensor"):
        gs.load_average(mlp(), saved[1])
    with pytest.raises(ValueError, match="holds no average"):
        gs.load_average(fresh, gs.SGD(model).state_dict())


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)], ids=str)
def test_loading_a_saved_teacher_leaves_the_student_alone(order):
    def build():
        model, opt = pair()
        return model, opt.averaged_model(model), opt

    run, resumed = build(), build()
    train(run[0], run[2])
    saved = through_disk([part.state_dict() for part in run])
    for i in order:
        resumed[i].load_state_dict(saved[i])
    assert_identical([part.state_dict() for part in resumed], saved)


def test_a_buffer_that_is_not_saved_follows_a_move():
    model, opt = pair()
    model.register_buffer("table", torch.ones(2), persistent=False)
    twin = opt.averaged_model(model)
    model.double()
    assert twin.table.dtype is torch.float64 and twin.table is not model.table


def test_another_thread_may_read_it_during_the_steps():
    w, done = nn.ParameterList([torch.zeros(300_000)]), threading.Event()
    opt = gs.SGD(w, lr=1, average=0.5)
    twin = opt.averaged_model(w)

    def read():
        while not done.wait(1e-5):
            twin[0], opt.state

    (reader := threading.Thread(target=read)).start()
    try:
        for step in range(1, 101):
            opt.apply({"0": -torch.ones_like(w[0])})
            assert twin[0].aminmax() == pytest.approx((step - 1 + 0.5**step,) * 2)
    finally:
        done.set()
        reader.join()
