"""Rules that call plain torch on whole tensors, written as a user would write them."""

import copy
import pickle

import pytest
import torch
from reference_rules import Reference
from rules.test_custom_rules import optimizer_of
from support import assert_identical, precise, random_gradients, snapshot, through_disk
from torch import nn

import gradstep as gs
from gradstep import ops


def lars(w, g, buffer, *, lr):
    w_norm, g_norm = ops.norm(w), ops.norm(g)
    buffer = 0.9 * buffer + ops.where(g_norm > 0, w_norm / (g_norm + 0.1 * w_norm), 1) * g
    return w - lr * buffer, buffer


@ops.on_tensors()
def trust_ratio(g, w, *, decay):
    ratios = [b.norm() / (a.norm() + decay * b.norm()) for a, b in zip(g, w, strict=True)]
    return torch.stack(ratios).view(-1, *[1] * (g.ndim - 1))


def lars_on_tensors(w, g, buffer, *, lr):
    buffer = 0.9 * buffer + trust_ratio(g, w, decay=0.1) * g
    return w - lr * buffer, buffer


class LARS(Reference):
    DEFAULTS = dict(lr=0.1)

    def update(self, w, g, s, lr):
        s["b"] = 0.9 * s.get("b", 0) + w.norm() / (g.norm() + 0.1 * w.norm()) * g
        w -= lr * s["b"]


@ops.on_tensors(state=lambda shape: {"total": (), "history": (2, *shape)})
def remember(g, *, state, step):
    """The gradient of two steps ago, plus the mean of all sums so far."""
    oldest, last = state["history"].unbind(1)
    state["history"] = torch.stack([last, g], 1)
    state["total"] = state["total"] + g.reshape(len(g), -1).sum(1)
    return oldest + state["total"].view(-1, *[1] * (g.ndim - 1)) / step


def two_calls_in_a_row(w, g, *, lr, step):
    u = remember(g, step=step)
    return w - lr * u / ops.norm(u + 1)


class TwoCalls(Reference):
    DEFAULTS = dict(lr=0.1)

    def update(self, w, g, s, lr):
        (seen := s.setdefault("seen", [])).append(g)
        u = (seen[-3] if len(seen) > 2 else 0 * g) + sum(seen).sum() / len(seen)
        w -= lr * u / (u + 1).norm()


class Remembering(gs.Optimizer):
    rule = two_calls_in_a_row

    def __init__(self, params, **options):
        super().__init__(params, dict(lr=0.1), **options)


def odd_tensors():
    images = [torch.randn(2, 3, 2, 2) for _ in range(3)]
    images[1:] = (x.contiguous(memory_format=torch.channels_last) for x in images[1:])
    shapes = (3, 4), (3, 4), (3, 4), (5,), (), (), (0, 3)
    views = torch.randn(4, 3).T, torch.randn(3, 8)[:, ::2]
    return nn.ParameterList([*map(torch.randn, shapes), *images, *views])


def follow(model, opt, exact, exact_opt, steps, atol=1e-5):
    """Each parameter sits out every fourth step, so the counts within a batch differ."""
    for step in steps:
        for i, (p, q) in enumerate(zip(model, exact, strict=True)):
            g = random_gradients([p])[0] + 1 / 32
            p.grad, q.grad = (None, None) if (i + step) % 4 == 0 else (g.to(p), g.double())
        opt.step()
        exact_opt.step()
        for p, q in zip(model, exact, strict=True):
            torch.testing.assert_close(precise(opt, p).double(), q.detach(), rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("rule", "reference"), [(lars, LARS), (lars_on_tensors, LARS), (two_calls_in_a_row, TwoCalls)]
)
def test_follows_its_equations_on_any_tensors(rule, reference, backend):
    model = odd_tensors()
    exact, opt = copy.deepcopy(model).double(), optimizer_of(rule, model, backend, lr=0.1)
    follow(model, opt, exact, reference(exact.parameters()), range(4))


def test_state_follows_casts_and_memory_formats(backend):
    model = nn.ParameterList(torch.randn(2, 3, 2, 2).half() for _ in range(2))
    exact, opt = copy.deepcopy(model).double(), Remembering(model, backend=backend, loss_scale=None)
    exact_opt = TwoCalls(exact.parameters())
    for step, to in enumerate(
        [{}, {"dtype": torch.double}, {"memory_format": torch.channels_last}]
    ):
        model.to(**to)
        exact.load_state_dict(model.state_dict())
        follow(model, opt, exact, exact_opt, [step + 1, step + 2])
    assert opt.state[model[0]]["history"].dtype is torch.float64


def step(model, opt, seed):
    torch.manual_seed(seed)
    return opt.apply(dict(zip(model.state_dict(), random_gradients(model), strict=True)))


def test_own_state_is_saved_copied_and_spared_by_a_skip(backend):
    opt = Remembering(model := odd_tensors()[:7], average=0.5, backend=backend)
    step(model, opt, 0)
    resumed = Remembering(other := copy.deepcopy(model), average=0.5, backend=backend)
    resumed.load_state_dict(through_disk(opt.state_dict()))
    runs = (model, opt), (other, resumed), pickle.loads(pickle.dumps((model, opt)))
    assert not opt.apply({"0": torch.full((3, 4), torch.nan), "3": torch.ones(5)}).applied
    for run in runs:
        step(*run, 1)
    ends = [(model.state_dict(), opt.state_dict()["state"]) for model, opt in runs]
    assert_identical(ends[1:], ends[:-1])


@pytest.mark.parametrize("kind", [gs.Muon, gs.SOAP, gs.Adafactor])
def test_the_callers_modes_do_not_reach_the_function(kind):
    plain = nn.ParameterList([torch.randn(4, 4)])
    model = copy.deepcopy(plain)
    plain_opt, opt = kind(plain), kind(model)
    device = model[0].device.type
    for seed, mode in enumerate([torch.inference_mode(), torch.autocast(device), torch.no_grad()]):
        step(plain, plain_opt, seed)
        with mode:
            step(model, opt, seed)
    assert_identical(snapshot(model, opt), snapshot(plain, plain_opt))


def test_a_function_that_raises_on_its_first_batch_changes_nothing(backend):
    fails = False

    @ops.on_tensors()
    def fragile(x):
        if fails:
            raise ArithmeticError("no convergence")
        return x

    def rule(w, g, m, *, lr, step):
        return w - lr * fragile(remember(m + g, step=step)), m + g

    model = nn.ParameterList([torch.randn(2, 2), torch.randn(9, 9)])
    opt = optimizer_of(rule, model, backend)
    step(model, opt, 0)
    before, fails = snapshot(model, opt), True
    with pytest.raises(ArithmeticError, match="no convergence"):
        step(model, opt, 1)
    assert_identical(snapshot(model, opt), before)
    fails = False
    assert step(model, opt, 1).updates == 2


BAD_RESULTS = {
    "nothing": lambda x, state: None,
    "a number": lambda x, state: 1.0,
    "too few dimensions": lambda x, state: x.sum((1, 2)),
    "another shape": lambda x, state: x.mT,
    "state of another shape": lambda x, state: state.update(kept=x[:, :, 0]) or x,
    "state without its stack": lambda x, state: state.update(kept=x[0]) or x,
    "state that is a number": lambda x, state: state.update(kept=1.0) or x,
    "state under a wrong name": lambda x, state: state.update(kpet=x + 1) or x,
    "state that was written into": lambda x, state: state["kept"].add_(x),
}


@pytest.mark.parametrize("fault", BAD_RESULTS)
def test_a_faulty_function_is_named_and_moves_no_weight(fault):
    @ops.on_tensors(state=lambda shape: {"kept": shape})
    def faulty(x, *, state):
        return BAD_RESULTS[fault](x, state)

    model = nn.ParameterList(torch.randn(2, 3) for _ in range(2))
    opt = optimizer_of(lambda w, g, *, lr: w - lr * faulty(g), model, "eager")
    before = snapshot(model, opt)
    with pytest.raises((TypeError, ValueError), match="faulty"):
        step(model, opt, 0)
    assert_identical(snapshot(model, opt), before)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda g, w: g.mT, lambda g, w: g.T),
        (lambda g, w: g[:, :1], lambda g, w: g[:1].expand(3, 3)),
        (lambda g, w: w, lambda g, w: w),
        (lambda g, w: g.double() + w, lambda g, w: g + w),
        (lambda g, w: g > 0, lambda g, w: (g > 0).float()),
    ],
    ids=["transposed", "a row", "another argument", "wider", "a mask"],
)
@pytest.mark.parametrize("second", [{}, {"1": torch.ones(3, 3)}], ids=["one", "both"])
def test_a_result_may_be_a_view_or_of_another_dtype(function, expected, second):
    model, call = nn.ParameterList(torch.randn(2, 3, 3).unbind()), ops.on_tensors()(function)
    w, g = model[0].detach().clone(), torch.randn(3, 3)
    optimizer_of(lambda w, g, *, lr: w - lr * call(g, w), model, "eager").apply({"0": g} | second)
    torch.testing.assert_close(model[0].detach(), w - expected(g, w))


def test_state_may_keep_any_argument():
    @ops.on_tensors(state=lambda shape: {"g": shape, "w": shape})
    def keep(g, w, *, state):
        state.update(g=g, w=w)
        return 2 * g

    w = nn.Parameter(torch.ones(3))
    opt = optimizer_of(lambda w, g, *, lr: w - lr * keep(g, w), [w], "eager")
    opt.minimize(3 * w.sum())
    assert [x.tolist() for x in (w, opt.state[w]["g"], opt.state[w]["w"])] == [
        [value] * 3 for value in (-5, 3, 1)
    ]


def test_state_may_take_the_old_value_of_other_state():
    @ops.on_tensors(state=lambda shape: {"last": shape, "before": shape})
    def shift(g, *, state):
        state.update(last=g + 0, before=state["last"])
        return g

    w = nn.Parameter(torch.ones(1))
    opt = optimizer_of(lambda w, g, *, lr: w - lr * shift(g), [w], "eager")
    for size in 1, 2:
        opt.minimize(size * w.sum())
    assert (opt.state[w]["last"].item(), opt.state[w]["before"].item()) == (2, 1)


def keeping(name):
    return ops.on_tensors(state=lambda shape: {name: shape})(lambda x, *, state: x)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda w, g, *, lr: w - trust_ratio(g, w=w, decay=1), "by position"),
        (lambda w, g, m, *, lr: (w - keeping("m")(g), m + g), "'m'"),
        (lambda w, g, *, lr: w - keeping("average")(g), "'average'"),
        (lambda w, g, *, lr: w - keeping("x")(g) - keeping("x")(w), "'x'"),
    ],
    ids=["a tensor by keyword", "the rule's state", "our state", "another call's state"],
)
def test_a_faulty_call_is_refused_at_construction(rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer_of(rule, nn.Linear(2, 2))
