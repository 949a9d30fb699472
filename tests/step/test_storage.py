"""Parameters of every layout, and what others do to them between steps."""

import copy
import gc
import io
import weakref

import pytest
import torch
from support import assert_same_weights, loss_of, mlp, precise, vector
from torch import nn
from torch.nn.utils import prune

import gradstep as gs
from gradstep.kernels.table import Table

pytestmark = pytest.mark.threaded

LAYOUTS = {
    "0-d": lambda: torch.randn(()),
    "empty": lambda: torch.randn(0, 3),
    "float64": lambda: torch.randn(5, dtype=torch.float64),
    "transposed": lambda: torch.randn(5, 7).T,
    "channels last": lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "unaligned": lambda: torch.randn(70)[3:],
    "with gaps": lambda: torch.randn(6, 8)[:, ::2],
    "several chunks": lambda: torch.randn(3, 23_457),
}
GRADIENTS = {
    "contiguous": lambda w: torch.randn(w.shape, dtype=w.dtype),
    "transposed": lambda w: torch.randn(w.shape[::-1], dtype=w.dtype).permute(
        list(range(w.dim()))[::-1]
    ),
    "expanded": lambda w: torch.randn((), dtype=w.dtype).expand(w.shape),
    "lazily negated": lambda w: torch._neg_view(torch.randn_like(w)),
    "sparse": lambda w: torch.randn_like(w).relu().to_sparse(),
    "of another dtype": lambda w: torch.randn(w.shape).half(),
}


def test_every_layout_of_weight_with_every_layout_of_gradient(backend):
    ours = [nn.Parameter(make()) for make in LAYOUTS.values()]
    theirs = [nn.Parameter(w.detach().contiguous().clone()) for w in ours]
    places = [(w.data_ptr(), w.stride()) for w in ours]
    opt = gs.AdamW(list(zip(LAYOUTS, ours, strict=True)), lr=0.1, average=0.5, backend=backend)
    their_opt = torch.optim.AdamW(theirs, lr=0.1)
    for make in [*GRADIENTS.values()] * 2:
        gradients = [make(w) for w in ours]
        opt.apply(dict(zip(LAYOUTS, gradients, strict=True)))
        for w, gradient in zip(theirs, gradients, strict=True):
            w.grad = gradient.to_dense().to(w.dtype).resolve_neg().contiguous()
        their_opt.step()
        torch.testing.assert_close(ours, theirs)
    assert [(w.data_ptr(), w.stride()) for w in ours] == places


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_embeddings(name, backend):
    ours, tokens = nn.Embedding(9, 3, sparse=True), torch.tensor([[1, 4, 1], [4, 0, 8]])
    theirs = copy.deepcopy(ours)
    opt = gs.optimizer(name, ours, lr=0.1, backend=backend)
    their_opt = getattr(torch.optim, name)(theirs.parameters(), lr=0.1)
    for parts in 1, 2:
        for part in tokens.chunk(parts):
            opt.backward(ours(part).square().mean())
        opt.step()
        their_opt.zero_grad()
        theirs(tokens).square().mean().backward()
        their_opt.step()
    assert_same_weights(ours, theirs)


def test_a_tied_embedding_counts_once(backend):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    weight = model[1].weight = model[0].weight
    opt = gs.SGD([model[0], model[1]], lr=1, average=0.5, backend=backend)
    loss = model(torch.tensor([1, 2])).square().mean()
    (gradient,) = torch.autograd.grad(loss, weight, retain_graph=True)
    start = weight.detach().clone()
    assert opt.minimize(loss).grad_norm == pytest.approx(gradient.norm().item())
    torch.testing.assert_close(weight, start - gradient)
    with opt.averaged():
        torch.testing.assert_close(weight, start - gradient / 2)


def test_parameters_that_share_memory_get_both_updates(backend):
    memory = torch.zeros(200_000)
    a, b = nn.Parameter(memory), nn.Parameter(memory[1:])
    gs.SGD([a, b], lr=1, backend=backend).minimize(a.sum() + 2 * b.sum())
    assert memory[0] == -1 and (memory[1:] == -3).all()


def test_the_model_keeps_its_own_storage():
    model = nn.GRU(64, 64)
    opt = gs.AdamW(model, average=0.9)
    for _ in range(2):
        opt.minimize(model(torch.randn(3, 2, 64))[0].sum())
    safetensors = pytest.importorskip("safetensors.torch")
    loaded = safetensors.load(safetensors.save(model.state_dict()))
    torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)
    torch.save(model.bias_hh_l0, file := io.BytesIO())
    assert file.tell() < 4000


def restride(parameter):
    parameter.data = parameter.data.T.contiguous().T


CHANGES = {
    "new storage": lambda model, opt: setattr(model[0].weight, "data", model[0].weight.data * 2),
    "new strides": lambda model, opt: restride(model[0].weight),
    "shared memory": lambda model, opt: model.share_memory(),
    "pruning": lambda model, opt: prune.l1_unstructured(model[0], "weight", 0.5),
    "state cleared": lambda model, opt: opt.state.clear(),
    "state replaced": lambda model, opt: opt.state[model[0].bias].update(exp_avg=torch.ones(8)),
    "state moved": lambda model, opt: restride(opt.state[model[0].weight]["exp_avg"]),
    "step reset": lambda model, opt: opt.state[model[0].bias]["step"].zero_(),
    "parameter dropped": lambda model, opt: opt.param_groups[0]["params"].pop(0),
    "group replaced": lambda model, opt: setattr(
        opt, "param_groups", [opt.param_groups[0] | {"lr": 0.5}]
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_followed_as_torch_does(change, backend):
    ours, x = mlp(), torch.randn(5, 4)
    theirs = copy.deepcopy(ours)
    pairs = (
        (ours, gs.AdamW(ours, backend=backend)),
        (theirs, torch.optim.AdamW(theirs.parameters())),
    )
    for model, opt in pairs:
        for step in range(4):
            if step == 2:
                change(model, opt)
            model.zero_grad()
            loss_of(model, x).backward()
            opt.step()
    assert_same_weights(ours, theirs)


def test_state_follows_a_change_of_dtype(backend):
    model = nn.ParameterList([vector(0.0)])
    opt = gs.SGD(model, lr=1, momentum=0.5, loss_scale=None, backend=backend)
    for dtype in torch.float32, torch.float16, torch.bfloat16, torch.float64:
        opt.minimize(model.to(dtype)[0].sum())
    assert precise(opt, model[0]).item() == -(1 + 1.5 + 1.75 + 1.875)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, state: setattr(w, "data", w.data[:2]), "shape"),
        (lambda w, state: state["exp_avg"].resize_(2), "exp_avg has shape"),
        (lambda w, state: w.untyped_storage().resize_(0), "no storage"),
        (lambda w, state: state["exp_avg"].untyped_storage().resize_(8), "with storage"),
        (lambda w, state: w.grad.untyped_storage().resize_(0), "freed"),
        (lambda w, state: w.grad.untyped_storage().resize_(400), "freed"),
        (lambda w, state: setattr(w.grad, "data", torch.ones(2)), "gradient of 0 has shape"),
    ],
)
def test_memory_that_no_longer_fits_is_refused(change, message, backend):
    w = nn.Parameter(torch.ones(100))
    opt, w.grad = gs.AdamW([w], backend=backend), torch.ones(200)[100:]
    opt.step()
    opt.step()
    change(w, opt.state[w])
    with pytest.raises((RuntimeError, ValueError), match=message):
        opt.step()
    assert opt.state[w]["step"] == 2


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: setattr(model[2], "bias", nn.Parameter(torch.zeros(2))),
        lambda model: model.__setitem__(2, nn.Linear(8, 2)),
        lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
    ],
)
def test_a_replaced_parameter_raises(replace):
    model, x = mlp(), torch.randn(5, 4)
    opt = gs.SGD(model)
    opt.minimize(loss_of(model, x))
    replace(model)
    with pytest.raises(RuntimeError, match="was replaced"):
        opt.minimize(loss_of(model, x))


def test_a_step_count_that_was_moved_goes_on_counting():
    w = vector(0.0)
    opt = gs.Adam([w])
    for _ in range(3):
        opt.minimize(w.sum())
        opt.state[w]["step"].data = opt.state[w]["step"].data.clone()
    assert opt.state[w]["step"] == 3


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_lazy_and_sparse_parameters_that_get_no_gradient_are_passed_over():
    model = nn.ModuleList([nn.LazyLinear(2), nn.LazyLinear(2)])
    model.table = nn.Parameter(torch.eye(2).to_sparse_csr(), requires_grad=False)
    opt = gs.AdamW(model, average=0.5)
    for i, layer in enumerate(model):
        report = opt.minimize(layer(torch.ones(3)).sum())
        assert list(report.tensors) == [f"{i}.weight", f"{i}.bias"]


@pytest.mark.parametrize("interrupted", ["measure", "update"])
def test_an_interrupt_neither_loses_a_gradient_nor_applies_it_twice(interrupted, monkeypatch):
    w, run = vector(0.0), getattr(Table, interrupted)

    def interrupt(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    opt = gs.SGD([w], lr=1, momentum=0.5)
    opt.minimize(w.sum())
    opt.backward(w.sum())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Table, interrupted, interrupt)
        opt.step()
    opt.step()
    assert (w.item(), opt.updates, opt.state[w]["step"]) == (-2.5, 2, 2)


def test_a_dropped_optimizer_frees_its_state_at_once():
    model = mlp(torch.bfloat16, norm=True)
    opt = gs.AdamW(model, average=0.9)
    opt.minimize(loss_of(model, torch.randn(5, 4)))
    master = weakref.ref(opt.state[model[0].weight]["master"])
    gc.disable()
    try:
        del opt
        assert master() is None
    finally:
        gc.enable()
