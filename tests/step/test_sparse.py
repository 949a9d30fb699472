"""Sparse gradients stay sparse on every way to a step."""

import copy
import math

import pytest
import torch
from sparse_support import RULES, TOKENS, Allocations, by_torch, loss_of, table
from support import HALVES, assert_identical, precise, snapshot, through_disk
from torch import nn
from torch.testing import assert_close

import gradstep as gs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


def by_grad(opt, model, tokens):
    loss_of(model, tokens).backward()
    opt.step()
    opt.zero_grad()


def by_minimize(opt, model, tokens):
    opt.minimize(loss_of(model, tokens))


def accumulate(opt, model, tokens):
    for part in tokens[:1], tokens[1:2], tokens[2:]:
        opt.backward(loss_of(model, part), weight=len(part))


def in_parts(opt, model, tokens):
    accumulate(opt, model, tokens)
    opt.step()


def after_a_look(opt, model, tokens):
    accumulate(opt, model, tokens[:3])
    assert model.weight.grad.is_sparse
    opt.backward(loss_of(model, tokens[3:]), weight=1)
    assert model.weight.grad.is_sparse
    opt.step()


def by_apply(opt, model, tokens):
    accumulate(opt, model, tokens)
    opt.apply(opt.gradients())


WAYS = [by_grad, by_minimize, in_parts, after_a_look, by_apply]


def sparse(indices, values, shape=(9, 3)):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("name", RULES)
def test_steps_and_the_clip_equal_torchs(name, kind, backend):
    model = table(kind=kind)
    opt = gs.optimizer(name, model, lr=0.1, clip_norm=1.0, backend=backend)
    for tokens in TOKENS:
        by_minimize(opt, model, tokens)
    assert_close(model.weight.detach(), by_torch(name, table(kind=kind), clip_norm=1.0))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", RULES)
def test_every_way_equals_torch_and_allocates_only_for_its_rows(name, way):
    model = table(5000)
    opt = gs.optimizer(name, model, lr=0.1, loss_scale=None if way is by_grad else 8)
    way(opt, model, TOKENS[0])
    with Allocations() as allocations:
        for tokens in TOKENS[1:]:
            way(opt, model, tokens)
    assert 0 < allocations.largest < 1000
    assert_close(model.weight.detach(), by_torch(name, table(5000)))


def test_a_stored_zero_decays_the_moments_and_an_absent_row_keeps_them(backend):
    opt = gs.SparseAdam(table(), betas=(0.5, 0.5), backend=backend)
    opt.apply({"weight": sparse([[0, 1]], torch.full((2, 3), 2.0))})
    opt.apply({"weight": sparse([[1, 1]], torch.tensor([[3.0] * 3, [-3.0] * 3]))})
    assert opt.state_dict()["state"][0]["exp_avg"][:3, 0].tolist() == [1, 0.5, 0]


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize("dtype", HALVES)
def test_half_tables_step_on_masters(dtype, way):
    model = table().to(dtype)
    expected = by_torch("SparseAdam", copy.deepcopy(model).float())
    opt = gs.SparseAdam(model, lr=0.1, loss_scale=8)
    for tokens in TOKENS:
        way(opt, model, tokens)
    assert_close(precise(opt, model.weight), expected, rtol=0, atol=2e-3)
    assert_identical(model.weight.detach(), precise(opt, model.weight).to(dtype))


@pytest.mark.parametrize("calls", [1, 2])
def test_repeated_rows_of_a_half_table_add_up_in_float32(calls, backend):
    model = table().bfloat16()
    nn.init.zeros_(model.weight)
    opt = gs.SGD(model, lr=1, backend=backend)
    for _ in range(calls):
        opt.backward(model(torch.zeros(1001, dtype=torch.int64)).sum(), weight=1)
    opt.step()
    assert precise(opt, model.weight)[:2, 0].tolist() == [-1001, 0]


@pytest.mark.parametrize("bad", [math.nan, math.inf, 3e38])
def test_a_sum_of_rows_that_is_not_finite_is_skipped(bad, backend):
    opt = gs.Adagrad(model := table(), clip_norm=1, backend=backend)
    by_minimize(opt, model, TOKENS[0])
    before = copy.deepcopy((model.weight, opt.state_dict()["state"]))
    assert not opt.apply({"weight": sparse([[2, 5, 2]], torch.full((3, 3), bad))}).applied
    assert_identical((model.weight, opt.state_dict()["state"]), before)


def test_an_empty_gradient_counts_a_step_and_moves_nothing(backend):
    opt = gs.SparseAdam(model := table(), lr=0.1, backend=backend)
    by_minimize(opt, model, TOKENS[0])
    before = model.weight.detach().clone()
    report = opt.minimize(model(torch.zeros(0, dtype=torch.int64)).sum())
    assert (report.applied, report.grad_norm, opt.state[model.weight]["step"]) == (True, 0, 2)
    assert_identical(model.weight.detach(), before)


@pytest.mark.parametrize("indices", [[[0, 9]], [[0, -1]], [[0, 1], [0, 3]]])
@pytest.mark.parametrize("name", ["SparseAdam", "Adam"])
def test_an_index_out_of_bounds_raises_and_changes_nothing(name, indices, backend):
    opt = gs.optimizer(name, model := table(), backend=backend)
    before = snapshot(model, opt)
    with pytest.raises(IndexError, match=r"weight.*out of bounds"):
        opt.apply({"weight": sparse(indices, torch.ones(2, *[3] * (2 - len(indices))))})
    assert_identical(snapshot(model, opt), before)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_gradient_may_store_single_elements(layout, is_transposed, backend):
    weight = nn.Parameter(torch.zeros(3, 4).T if is_transposed else torch.zeros(4, 3))
    opt = gs.SparseAdam([("w", weight)], lr=1, backend=backend)
    first, second = torch.eye(4, 3), torch.eye(4, 3).flip(0)
    opt.apply({"w": first.to_sparse(layout=layout)})
    opt.apply({"w": second.to_sparse(layout=layout)})
    assert_close(weight.detach() * (1 - second), -first)


@pytest.mark.parametrize("order", ["sparse dense", "dense sparse", "sparse sparse dense sparse"])
def test_a_table_may_get_dense_gradients_too(order):
    model, dense = table(), table()
    dense.sparse = False
    for each in model, dense:
        opt = gs.Adagrad(each, lr=0.1)
        for tokens in TOKENS:
            for weight, kind in enumerate(order.split(), 1):
                is_dense = kind == "dense" and tokens is not TOKENS[1]
                opt.backward(each.weight.sin().sum() if is_dense else loss_of(each, tokens), weight)
            opt.step()
    assert_close(model.weight, dense.weight)


def test_the_average_moves_in_absent_rows_too(backend):
    opt = gs.SparseAdam(model := table(), lr=0.1, average=0.5, backend=backend)
    expected = model.weight.detach().clone()
    for tokens in TOKENS:
        by_minimize(opt, model, tokens)
        expected = (expected + model.weight.detach()) / 2
    assert_close(model.weight.detach(), by_torch("SparseAdam", table()))
    assert_close(opt.averaged_model(model).weight, expected)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_checkpoint_between_backward_and_step_resumes_exactly(calls):
    models = table(), table(seed=1)
    first, second = (gs.SparseAdam(x, lr=0.1, clip_norm=0.1, loss_scale=4) for x in models)
    by_minimize(first, models[0], TOKENS[0])
    for tokens in TOKENS[1 : 1 + calls]:
        first.backward(loss_of(models[0], tokens), weight=3)
    models[1].load_state_dict(models[0].state_dict())
    second.load_state_dict(through_disk(first.state_dict()))
    first.step()
    second.step()
    assert_identical(snapshot(models[1], second), snapshot(models[0], first))


def test_an_edit_of_the_sparse_grad_counts_and_zero_grad_drops_it():
    opt = gs.SparseAdam(model := table(), lr=0.1, loss_scale=8)
    for tokens in TOKENS:
        opt.backward(loss_of(model, [3, 5]), weight=2)
        model.zero_grad(set_to_none=False)
        opt.backward(-loss_of(model, tokens), weight=4)
        model.weight.grad.neg_()
        opt.step()
    assert_close(model.weight.detach(), by_torch("SparseAdam", table()))


def test_players_keep_their_own_sparse_gradients():
    model, plain = table(), table()
    ours = [gs.SparseAdam(model, lr=0.1) for _ in range(2)]
    theirs = [torch.optim.SparseAdam(plain.parameters(), lr=0.1) for _ in range(2)]
    for batches in TOKENS[:2], TOKENS[2:]:
        gs.minimize({opt: loss_of(model, x) for opt, x in zip(ours, batches, strict=True)})
        found = [torch.autograd.grad(loss_of(plain, x), plain.weight)[0] for x in batches]
        for opt, plain.weight.grad in zip(theirs, found, strict=True):
            opt.step()
    assert_close(model.weight, plain.weight)


def test_tables_may_take_turns():
    models = nn.ModuleList([table(), table()])
    opt = gs.SparseAdam(models, lr=0.1)
    for tokens in TOKENS:
        for model in models:
            by_minimize(opt, model, tokens)
    assert_close([x.weight.detach() for x in models], [by_torch("SparseAdam", table())] * 2)


def test_a_rule_that_moves_every_row_gives_dense_gradients():
    opt = gs.AdamW(model := table())
    opt.backward(model(torch.tensor([1, 1])).sum())
    assert opt.gradients()["weight"][:3, 0].tolist() == [0, 2, 0]


def test_towers_keep_them_sparse():
    towers = gs.Towers(model := table(), ["cpu", "cpu"])
    opt = gs.SparseAdam(model, lr=0.1, replicas=towers)
    for tokens in TOKENS:
        opt.minimize(list(map(loss_of, towers.models, (tokens[:1], tokens[1:]))), weight=[1, 3])
    assert_close(model.weight.detach(), by_torch("SparseAdam", table()))
