import shutil

import pytest
import torch
from neighbour_models import (
    assert_close,
    batch,
    by_grad,
    by_minimize,
    loss_of,
    make_model,
    train,
    weights,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import gradstep as gs


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def torch_run(steps, rate=lambda n: 0.05):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate(step)
        train(model, optimizer, [step])
    return weights(model)


def by_backward(optimizer, loss):
    optimizer.backward(loss)
    optimizer.step()


def by_apply(optimizer, loss):
    optimizer.backward(loss)
    optimizer.apply(optimizer.gradients())


class Autocast(nn.Module):
    """float32 goes in and comes out, so from outside a compiled one shows no half precision."""

    def __init__(self, dtype, recomputes):
        super().__init__()
        self.inner, self.dtype, self.recomputes = make_model(), dtype, recomputes

    def forward(self, x):
        # A region that recomputes saves no half-precision tensor either.
        return checkpoint(self.run, x, use_reentrant=False) if self.recomputes else self.run(x)

    def run(self, x):
        with torch.autocast("cpu", self.dtype):
            return self.inner(x).float()


@pytest.mark.parametrize("way", [by_grad, by_minimize])
def test_a_compiled_model_trains_as_with_torch_and_compiles_once(way):
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.compile(make_model(), backend=counter)
    optimizer = gs.AdamW(model, lr=0.05)
    train(model, optimizer, range(4), way)
    assert_close(weights(model), torch_run(4))
    assert counter.frame_count == 1
    assert list(optimizer.report.tensors) == ["0.weight", "0.bias", "2.weight", "2.bias"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("recomputes", [False, True])
def test_fp16_inside_a_compiled_region_turns_the_scale_on(recomputes, dtype):
    model = torch.compile(Autocast(dtype, recomputes), backend="aot_eager")
    optimizer = gs.SGD(model, lr=0.05)
    for step in range(2):
        report = optimizer.minimize(model(batch(step)[0]).mean() * 1e-9)
        assert report.loss_scale == (2**16 if dtype is torch.float16 else 1)
        assert report.grad_norm > 0  # in fp16 and unscaled, it would round to zero


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_shows_its_fp16_too():
    model, reference = Autocast(torch.float16, True), Autocast(torch.float16, False)
    optimizer, theirs = gs.SGD(model, lr=0.1), torch.optim.SGD(reference.parameters(), lr=0.1)
    for step in range(4):
        if step == 2:  # the second compilation comes from the cache, by another route
            torch.compiler.reset()
        x = batch(step)[0]
        assert optimizer.minimize(torch.compile(model)(x).mean() / 4).loss_scale == 2**16
        by_grad(theirs, reference(x).mean() / 4)
    torch.testing.assert_close(weights(model), weights(reference), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("way", [by_grad, by_minimize, by_backward, by_apply])
def test_a_compiled_train_step_stays_right_and_does_not_compile_again(way):
    model, rate = make_model(), gs.schedules.cosine(0.05, 12)
    optimizer = gs.AdamW(model, lr=rate)

    @torch.compile(backend="aot_eager")
    def train_step(x, y):
        way(optimizer, nn.functional.mse_loss(model(x), y))

    train_step(*batch(0))
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(1, 12):
            train_step(*batch(step))
    assert optimizer.updates == 12
    assert_close(weights(model), torch_run(12, rate))


def test_a_compiled_optimizer_step_follows_the_rate_and_skips():
    model, rate = make_model(), gs.schedules.cosine(0.05, 4)
    optimizer = gs.AdamW(model)
    compiled = torch.compile(optimizer.step, backend="aot_eager")
    for step in range(4):
        optimizer.param_groups[0]["lr"] = rate(step)
        for factor in 1, torch.nan:
            (loss_of(model, step) * factor).backward()
            compiled()
            optimizer.zero_grad()
    assert (optimizer.updates, optimizer.report.skips) == (4, 4)
    assert_close(weights(model), torch_run(4, rate))


def test_two_players_share_one_compiled_forward_pass():
    model = torch.compile(make_model(), backend="aot_eager")
    players = [gs.AdamW(gs.select(model, name), lr=0.05) for name in ("0", "2")]
    for step in range(3):
        gs.minimize(dict.fromkeys(players, loss_of(model, step)))
    assert_close(weights(model), torch_run(3))
