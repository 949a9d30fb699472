"""Rows that are packed, put in bags or routed to experts, against a loop over examples."""

import math

import pytest
import torch
import torch.nn.functional as F
from private_support import (
    Engine,
    Net,
    Recorder,
    assert_near,
    check_against_loop,
    clipped_sum,
    example_gradients,
    private_sum,
    slow_path,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from gradstep.privacy.per_example import routing, row_layout


@pytest.mark.parametrize("bad_example", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences(kind, bad_example):
    def losses_of(model, x, lengths):
        packed = pack_padded_sequence(model.first(x), lengths.cpu(), True, enforce_sorted=False)
        return pad_packed_sequence(model.cells(packed)[0])[0].sin().sum((0, 2))

    model = Net(first=nn.Linear(3, 4), cells=kind(4, 3, bidirectional=True))
    x, lengths = torch.randn(6, 4, 3), torch.tensor([2, 4, 1, 3, 3, 1])
    x[3, 1] = math.nan if bad_example else 1
    check_against_loop(model, losses_of, x, lengths, tolerance=1e-4)


@pytest.mark.parametrize("last_offset", [False, True])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_bags(mode, last_offset):
    def losses_of(model, items):
        """Zeros end a bag, and item 3 is the layer's own padding."""
        flat, sizes = items[items > 0], (items > 0).view(-1, 3).sum(1)
        offsets = F.pad(sizes.cumsum(0), (1, 0))[: None if last_offset else -1]
        shares = flat.sqrt().to(model.head.weight) if mode == "weighted" else None
        return model.head(model.bags(flat, offsets, shares).view(len(items), -1))[:, 0].sin()

    settings = dict(mode=mode.replace("weighted", "sum"), include_last_offset=last_offset)
    padding = 3 if last_offset else None
    model = Net(bags=nn.EmbeddingBag(7, 4, padding_idx=padding, **settings), head=nn.Linear(8, 1))
    items = torch.randint(7, (6, 6))
    items[1, :3], items[2, 3:], items[:, -1], items[5, 0] = 0, 3, 0, 1
    check_against_loop(model, losses_of, items, with_checks=not last_offset)


def looped(w, tokens, experts):
    result = torch.zeros_like(tokens)
    for expert in experts.unique():
        (rows,) = torch.where(experts == expert)
        result = result.index_add(0, rows, F.linear(tokens[rows], w[expert]))
    return result


def grouped(w, tokens, experts):
    if w.dtype is torch.float64:
        return looped(w, tokens, experts)
    order, ends = experts.argsort(), experts.bincount(minlength=len(w)).cumsum(0).int()
    sorted_rows = F.grouped_mm(tokens[order], w.mT, offs=ends)
    return torch.empty_like(sorted_rows).index_copy(0, order, sorted_rows)


def with_experts(run):
    def losses_of(model, x):
        tokens = model.first(x).flatten(0, 1)
        shares, experts = model.router(tokens).softmax(1).max(1)
        return (run(model.w, tokens, experts) * shares[:, None]).view(len(x), -1).sin().sum(1)

    model = Net(first=nn.Linear(4, 4), router=nn.Linear(4, 6, False), w=torch.randn(6, 4, 4))
    return model, losses_of


@pytest.mark.parametrize("bad_example", [False, True])
@pytest.mark.parametrize("run", [looped, grouped])
def test_experts(run, bad_example):
    x = 3 * torch.randn(6, 3, 4)
    x[3, 1] = math.nan if bad_example else 1
    check_against_loop(*with_experts(run), x, tolerance=1e-4)


def test_a_routed_graph_that_starts_to_mix_by_less_than_rounding_is_refused(no_random_trials):
    def losses_of(x):
        order = x[:, 0].argsort()
        h = model(x[order]).tanh()[order.argsort()]
        return (h + shares[0] * h.roll(1, 0)).square().sum(1)

    model, shares, x = nn.Linear(4, 2), [0], torch.randn(9, 4)
    opt = Recorder(model, 9, 1)
    with slow_path(False):
        for _ in range(3):
            opt.sum_of(losses_of, x)
    shares[0] = 1e-9
    with pytest.raises(RuntimeError, match="examples mix"), slow_path(False):
        opt.sum_of(losses_of, x)


def test_a_routed_graph_may_start_to_share_a_tensor():
    def losses_of(model, x):
        order = x[:, 0].argsort()
        h = model.a(x[order])[order.argsort()]
        return (h * (model.gain.exp() if shares else model.gain)).sin().sum(1)

    model = Net(a=nn.Linear(4, 2), gain=torch.randn(2))
    engine = Engine(model, 0.5)
    for shares in False, False, True, True, False:  # noqa: B007
        x = torch.randn(5, 4)
        expected = clipped_sum(example_gradients(model, losses_of, x), 0.5)
        assert_near(engine.sum_of(losses_of(model, x)), expected)


def test_a_hook_after_a_product_of_sorted_rows_is_honoured():
    def losses_of(model, x):
        order = x[:, 0].argsort()
        y = x[order] @ model.w
        y.grad_fn.register_hook(lambda gradients, _: (None, 0.9 * gradients[1]))
        return y[order.argsort()].sin().sum(1)

    model, x = Net(w=torch.randn(4, 2)), torch.randn(6, 4)
    expected = clipped_sum(example_gradients(model, losses_of, x), 100)
    with slow_path(True):
        assert_near(private_sum(model, losses_of, x, clip=100), expected)


@pytest.mark.parametrize("is_bag", [False, True])
def test_one_huge_example_does_not_pad_all_the_others(is_bag, monkeypatch):
    monkeypatch.setattr(row_layout, "_MOST_PADDED", 100)
    model, sizes = nn.Embedding(9, 2), torch.tensor([100] + [1] * 11)
    items, offsets = torch.randint(9, (111,)), sizes.cumsum(0) - sizes
    if is_bag:
        sums = F.embedding_bag(items, model.weight, offsets, mode="sum")
    else:
        sums = torch.segment_reduce(model(items), "sum", lengths=sizes)
    losses, engine = sums.sin().sum(1), Engine(model, 0.5)
    examples = [torch.autograd.grad(loss, model.weight, retain_graph=True) for loss in losses]
    assert_near(engine.sum_of(losses), clipped_sum(examples, 0.5))
    assert engine.slow == {0}


@pytest.mark.parametrize(
    "pick",
    [lambda t, y: t.gather(1, y.expand(2, -1)).T, lambda t, y: t[torch.arange(2), y[:, None]]],
)
def test_labels_that_start_out_all_different_may_come_to_share_a_column(pick):
    def losses_of(model, y):
        return pick(model.table.exp(), y).square().sum(1)

    engine = Engine(model := Net(table=torch.randn(2, 2)), 0.01)
    for y in torch.tensor([[0, 1], [0, 0]]):
        expected = clipped_sum(example_gradients(model, losses_of, y), 0.01)
        assert_near(engine.sum_of(losses_of(model, y)), expected)


def test_a_form_of_graph_that_was_once_ragged_is_always_probed(probes, monkeypatch):
    monkeypatch.setattr(routing, "_BY_INDEX", ())  # as for an operation that it does not know
    monkeypatch.setattr(routing, "goes_by_value", lambda *arguments: False)
    engine = Engine(model := nn.Embedding(6, 1), 1)
    for sizes in torch.tensor([[1, 5], [3, 3], [5, 1]]):
        engine.sum_of(torch.segment_reduce(model(torch.arange(6)), "sum", lengths=sizes)[:, 0])
    assert len(probes) == 3


@pytest.mark.filterwarnings("ignore:.*no fast path")
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_computed_temperature_that_only_one_example_reaches(shape):
    def losses_of(model, x, margins):
        return (margins - (model.a(x) * (model.t * 2 + 1)).sum(1)).relu()

    model = Net(a=nn.Linear(4, 4), t=torch.zeros(shape))
    batch = torch.randn(4, 4), torch.tensor([-100.0, 100, -100, -100])
    expected = clipped_sum(example_gradients(model, losses_of, *batch), 0.5)
    assert_near(private_sum(model, losses_of, *batch), expected)
