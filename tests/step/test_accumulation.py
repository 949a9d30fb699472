"""`backward`, and the other ways in which gradients reach a step."""

import copy
import math
import weakref

import pytest
import torch
from support import assert_identical, assert_same_weights, loss_of, mlp, precise, vector
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradstep as gs


@pytest.mark.parametrize("sizes", [(1, 3, 7), (4, 1)])
def test_micro_batches_equal_the_full_batch(sizes, backend):
    model, x = mlp(), torch.randn(sum(sizes), 4)
    whole = copy.deepcopy(model)
    opt = gs.SGD(model, lr=1, loss_scale=64, backend=backend)
    for part in x.split(sizes):
        opt.backward(loss_of(model, part), weight=len(part))
    opt.step()
    loss_of(whole, x).backward()
    torch.optim.SGD(whole.parameters(), lr=1).step()
    assert_same_weights(model, whole)


def test_half_gradients_add_up_in_fp32(backend):
    w = vector(0.0, dtype=torch.bfloat16)
    opt = gs.SGD([w], lr=1, backend=backend)
    for factor in 256, 1, 1, 1:
        opt.backward(factor * w.sum())
    opt.step()
    assert precise(opt, w).item() == -259 / 4
    opt.minimize(w.sum())  # and a half gradient is read as such again
    assert precise(opt, w).item() == -259 / 4 - 1


def test_weights_and_uncounted_terms():
    a, b = vector(0.0), vector(0.0)
    opt = gs.SGD([a, b], lr=1)
    opt.backward(8 * a.sum(), weight=torch.tensor(3), count=False)
    opt.backward(a.sum() * math.nan, weight=0)
    opt.backward(4 * a.sum(), weight=3)
    opt.backward(4 * b.sum())
    opt.step()
    assert (a.item(), b.item()) == (-9, -1)


def test_parameters_that_get_the_same_gradient_tensor_accumulate_apart(backend):
    a, b, x = vector(0.0, 0.0), vector(0.0, 0.0), torch.tensor([1.0, 2.0])
    opt = gs.SGD([a, b], lr=1, backend=backend)
    for _ in range(2):
        opt.minimize((a + b) @ x)
    opt.backward((a + b) @ x)
    opt.backward(a @ x)
    opt.step()
    assert (a.tolist(), b.tolist()) == ([-3, -6], [-2.5, -5])


def test_a_step_without_a_gradient_does_nothing_and_chooses_no_way():
    w = vector(1.0)
    opt = gs.AdamW([w], average=0.5)
    opt.step()
    assert not opt.minimize(w.sum() * math.nan, weight=0).applied
    assert (w.item(), opt.report.updates, opt.report.skips, len(opt.state)) == (1, 0, 0, 0)


def test_a_single_backward_is_not_copied_and_is_cleared():
    w, addresses = vector(1.0, 2.0, dtype=torch.bfloat16), []
    w.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    opt = gs.AdamW([w], clip_norm=1)
    opt.backward(w.square().sum())
    assert [w.grad.data_ptr()] == addresses
    gradient = weakref.ref(w.grad)
    opt.step()
    assert gradient() is None is w.grad
    opt.step()
    assert opt.report.updates == 1


def test_a_penalty_a_retained_graph_and_a_checkpoint_match_autograd():
    model, x = mlp(), torch.randn(6, 4, requires_grad=True)
    opt = gs.SGD(model, loss_scale=1024)
    y = checkpoint(model, x, use_reentrant=False)
    opt.backward(y.square().mean(), retain_graph=True)
    opt.backward((opt.input_grad(y, x).norm(dim=1) - 1).square().mean(), count=False)

    y = model(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    loss = y.square().mean() + (slope.norm(dim=1) - 1).square().mean()
    expected = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(list(opt.gradients().values()), list(expected))


def test_gradients_can_be_edited_and_applied(backend):
    model = nn.ParameterDict({"w": vector(0.0, dtype=torch.float16), "unused": vector(0.0)})
    opt = gs.SGD(model, lr=1, loss_scale=128, backend=backend)
    opt.backward(model["w"].sum(), weight=3)
    opt.gradients()["w"].zero_()
    gradients = opt.gradients()
    assert_identical(gradients, {"w": torch.ones(1)})
    report = opt.apply({"w": gradients["w"] * 2})
    assert (model["w"].item(), report.grad_norm, opt.gradients()) == (-2, 2, {})


def test_an_overflow_that_passes_through_apply_lowers_the_scale():
    w = vector(0.0, dtype=torch.float16)
    opt, scales = gs.SGD([w]), []
    for _ in range(3):
        opt.backward(w.sum())
        scales.append(opt.apply(opt.gradients()).loss_scale)
    assert scales == [2**16, 2**15, 2**15]


def test_zero_grad_lets_kept_gradients_go():
    w = vector(0.0)
    opt = gs.SGD([w], lr=1)
    opt.backward(5 * w.sum())
    opt.zero_grad()
    opt.minimize(lambda: w.sum())
    opt.minimize([w.sum()])
    assert w.item() == -2


def test_a_loss_scale_that_would_go_unused_is_refused():
    w = vector(0.0)
    w.sum().backward()
    with pytest.raises(RuntimeError, match="loss_scale would go unused"):
        gs.SGD([w], loss_scale=128).step()
    assert w.item() == 0


def test_a_buffer_that_autograd_writes_again_is_counted_right():
    w, buffer = vector(0.0), torch.zeros(1)
    w.register_hook(lambda gradient: buffer.copy_(gradient))
    opt = gs.SGD([w], lr=1)
    for factor in 1, 3:
        opt.backward(factor * w.sum())
    opt.step()
    assert w.item() == -2


class Graphed(torch.autograd.Function):
    """As under a CUDA graph, each pass works in the memory of the last one's gradient."""

    @staticmethod
    def forward(context, w, factor, static):
        context.factor, context.static = factor, static.fill_(-100)
        return factor * w.sum()

    @staticmethod
    def backward(context, given):
        return context.static.copy_(given * context.factor).detach(), None, None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_the_next_pass_overwrites_is_owned_at_once(dtype, backend):
    w, static = vector(0.0, dtype=dtype), torch.zeros(1, dtype=dtype)
    opt = gs.SGD([w], lr=1, backend=backend)
    for _ in range(3):
        for factor in 11, 1:
            opt.backward(Graphed.apply(w, factor, static), weight=1)
        Graphed.apply(w, 0, static)
        opt.step()
    assert w.item() == -18


def test_a_later_player_does_not_overwrite_an_earlier_one_s_gradient():
    a, b, static = vector(0.0), vector(0.0), torch.zeros(1)
    first, second = gs.SGD([a], lr=1), gs.SGD([b], lr=1)
    first.backward(4 * a.sum())
    gs.minimize({first: Graphed.apply(a, 2, static), second: lambda: Graphed.apply(b, 5, static)})
    assert (a.item(), b.item()) == (-3, -5)


def test_a_hook_that_hands_on_its_own_buffer_is_counted_right():
    w, buffer = vector(0.0), torch.zeros(1)
    w.register_hook(lambda gradient: buffer.copy_(gradient).detach())
    opt = gs.SGD([w], lr=1)
    for factor in 1, 3:
        opt.backward(factor * w.sum(), weight=1)
    opt.step()
    assert w.item() == -2


def test_a_custom_function_s_fresh_gradient_is_not_copied():
    class Fresh(torch.autograd.Function):
        forward = staticmethod(lambda context, w: w.sum())

        @staticmethod
        def backward(context, given):
            addresses.append((gradient := given.repeat(1)).data_ptr())
            return gradient

    w, addresses = vector(0.0), []
    opt = gs.SGD([w])
    opt.backward(Fresh.apply(w))
    assert [w.grad.data_ptr()] == addresses


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_summing_kernel_gives_the_bits_of_torch_s_operations(dtype):
    """It takes over at the second step, so a resumed run would differ otherwise."""
    model = nn.ModuleList([nn.Linear(40, 30), nn.Linear(40, 30)]).to(dtype)
    opt, x = gs.SGD(model, lr=0), torch.randn(11, 40, dtype=dtype)
    model[1].weight.data = model[1].weight.data.T.contiguous().T
    sums = []
    for used in [[0, 0, 0]] * 3 + [[0, 1, 0]] * 3 + [[1, 1, 1]] * 3:
        for i, part in zip(used, x.split([1, 3, 7]), strict=True):
            opt.backward(model[i](part).square().mean(), weight=len(part))
        sums.append(opt.gradients())
        assert opt.step() is None and opt.report.applied
    for first in 0, 3, 6:
        assert_identical(sums[first], sums[first + 2])
    opt.backward(model[1](x).sum() * math.nan, weight=1)
    assert not opt.minimize(model[1](x).sum(), weight=1).applied
    opt.backward(model[1](x).sum(), weight=1)
    assert opt.minimize(model[1](x).sum(), weight=1).applied
