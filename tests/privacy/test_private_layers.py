"""Each kind of layer and each use of a weight, against a loop over examples."""

import itertools
import math
import random
from functools import partial

import numpy as np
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
    norm,
    private_sum,
    slow_path,
)
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradstep as gs
from gradstep.privacy.per_example import clipping, node_replay
from gradstep.privacy.per_example.convolution_kernel import correlate


def squares(model, x):
    return (model(x).flatten(1).float().sin() - 0.3).square().sum(1)


def stack(*layers):
    model = nn.Sequential(*(x for layer in layers for x in (layer, nn.Tanh())))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def linear(a=5, b=5, **options):
    return nn.Linear(a, b, **options)


def frozen_norm(channels):
    norm = nn.BatchNorm1d(channels).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return norm


def attend(m, x):
    return m.attention(m.first(x), x, x, need_weights=False)[0]


def use_parts(m, x):
    first, second = m.w[1].chunk(2, 1)
    h = F.linear(x @ m.w[0], m.w.transpose(1, 2)[-1]).tanh()
    return torch.cat([h @ first, h @ second], 2) @ m.w.unbind()[0] + m.w[2, 3]


def read_rows(m, x):
    a, b = x.argmax(2) % 4, x.argmin(2) % 3
    first = m.t.index_select(0, a.flatten()).view(len(x), 2, 3, 5)[:, :, 0]
    return x * (m.t[a, b - 3] + m.t[a].sum(2) + first + m.t[:, 0][a])


def add_relative_bias(m, x):
    distances = torch.arange(5)[:, None] - torch.arange(5)
    bias = m.t[distances.flatten() + 4].view(5, 5, 2).permute(2, 0, 1).contiguous()[None]
    causal = torch.where(distances >= 0, bias + 1, -3)
    return x + causal + torch.where(x > 0, 0, bias.flatten(1).view(1, 2, 5, 5))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, gain, x, w):
        context.gain = gain
        context.save_for_backward(x, w)
        return gain * x @ w

    @staticmethod
    def backward(context, g):
        x, w = context.saved_tensors
        g = g * context.gain
        return None, g @ w.T, x.flatten(0, 1).T @ g.flatten(0, 1)


class KeptAside(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.x = x
        return x @ w

    @staticmethod
    def backward(context, g):
        return None, (context.x[..., None] * g[:, None]).sum(0)


class SavedFlipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(x.flip(0))
        return x @ w

    @staticmethod
    def backward(context, g):
        return None, context.saved_tensors[0].flip(0).T @ g


FAST = {
    "linear": (lambda: stack(linear(5, 7), linear(7, 2, bias=False)), (5,)),
    "linear on many tokens": (lambda: stack(linear(), linear()), (4, 40, 5)),
    "linear on few tokens": (lambda: stack(linear(60, 50), linear(50, 70)), (3, 60)),
    "time first": (
        lambda: Net(
            lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=stack(linear(), nn.LayerNorm(5))
        ),
        (6, 5),
    ),
    "conv1d": (lambda: stack(nn.Conv1d(2, 4, 3, 2, 1), nn.Conv1d(4, 2, 3, padding="same")), (2, 9)),
    "conv3d": (lambda: stack(nn.Conv3d(2, 3, 2, padding=1, padding_mode="reflect")), (2, 3, 4, 3)),
    "grouped, dilated": (
        lambda: stack(nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2)),
        (4, 7, 6),
    ),
    "depthwise": (lambda: stack(nn.Conv2d(4, 8, 3, groups=4)), (4, 6, 6)),
    "many channels": (
        lambda: stack(nn.Conv2d(32, 4, 3, groups=2), nn.Conv2d(4, 16, 1), nn.Conv2d(16, 2, 3)),
        (32, 16, 16),
    ),
    "few pixels": (
        lambda: stack(
            nn.Conv2d(16, 40, 3, (2, 1), (1, 3), (1, 2)), nn.Conv2d(40, 40, 3, padding=1)
        ),
        (16, 5, 1),
    ),
    "more pixels": (lambda: stack(nn.Conv2d(64, 64, (3, 5), (1, 2), (1, 5), (1, 2))), (64, 4, 3)),
    "long strides": (lambda: stack(nn.Conv2d(8, 32, (3, 2), (4, 5), (1, 2), (1, 2))), (8, 12, 11)),
    "channels last": (
        lambda: stack(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 3, 3)).to(
            memory_format=torch.channels_last
        ),
        (3, 9, 8),
    ),
    "transposed": (
        lambda: stack(
            nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.ConvTranspose2d(6, 16, 2, dilation=2)
        ),
        (4, 3, 4),
    ),
    "transposed, few pixels": (lambda: stack(nn.ConvTranspose1d(40, 30, 4, 2, 1)), (40, 3)),
    "frames": (
        lambda: Net(
            lambda m, x: m.a(x.flatten(0, 1)).unflatten(0, (-1, 3)),
            a=stack(nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4)),
        ),
        (3, 2, 4, 4),
    ),
    "layer and RMS norm": (
        lambda: stack(nn.LayerNorm((3, 5)), linear(), nn.RMSNorm(5), nn.LayerNorm(5, bias=False)),
        (3, 5),
    ),
    "group and instance norm": (
        lambda: stack(nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True)),
        (4, 7),
    ),
    "frozen batch norm": (lambda: stack(nn.Conv1d(2, 4, 3), frozen_norm(4)), (2, 6)),
    "in-place": (lambda: nn.Sequential(linear(), nn.ReLU(inplace=True), linear()), (3, 5)),
    "residual in place": (lambda: Net(lambda m, x: m.a(h := m.a(x)).add_(h), a=linear()), (3, 5)),
    "reused": (lambda: stack(*[linear()] * 3), (5,)),
    "reused functionally": (
        lambda: Net(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.t()), a=linear(5, 3)),
        (2, 5),
    ),
    "bare": (
        lambda: Net(
            lambda m, x: (x * m.s - m.p[:, :6]) @ m.w,
            s=torch.randn(()),
            p=torch.randn(1, 9, 5),
            w=torch.randn(5, 2),
        ),
        (6, 5),
    ),
    "class token": (
        lambda: Net(
            lambda m, x: m.a(torch.cat([m.c.expand(len(x), 1, 5), m.c.repeat(len(x), 1, 1), x], 1)),
            c=torch.randn(1, 1, 5),
            a=linear(),
        ),
        (2, 5),
    ),
    "weight and spectral norm": (
        lambda: stack(weight_norm(linear(6, 6)), spectral_norm(linear(6, 6))).eval(),
        (6,),
    ),
    "attention": (
        lambda: Net(
            attend, first=linear(6, 6), attention=nn.MultiheadAttention(6, 2, batch_first=True)
        ),
        (6, 6),
    ),
    "encoder": (lambda: nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), (4, 6)),
    "GRU": (
        lambda: Net(
            lambda m, x: m.a(x)[0], a=nn.GRU(5, 4, 2, batch_first=True, bidirectional=True)
        ),
        (3, 5),
    ),
    "checkpointed": (
        lambda: Net(
            lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=stack(linear(), linear())
        ),
        (5,),
    ),
    "LSTM": (
        lambda: Net(lambda m, x: m.b(m.a(x)[0]), a=nn.LSTM(5, 4, batch_first=True), b=linear(4, 2)),
        (3, 5),
    ),
    "einsum": (
        lambda: Net(
            lambda m, x: torch.einsum("bij,ijk->bik", torch.einsum("bti,oi->bto", x, m.v), m.w),
            v=torch.randn(4, 5),
            w=torch.randn(3, 4, 2),
        ),
        (3, 5),
    ),
    "weight on the left": (lambda: Net(lambda m, x: m.a((m.a.weight @ x.T).T), a=linear()), (5,)),
    "parts of a weight": (lambda: Net(use_parts, w=torch.randn(3, 5, 5) / 3), (2, 5)),
    "parts that overlap": (
        lambda: Net(lambda m, x: (x @ m.w[:5]).tanh() @ m.w[-5:, ::2], w=torch.randn(7, 5) / 3),
        (5,),
    ),
    "rows of a table": (lambda: Net(read_rows, t=torch.randn(4, 3, 5)), (2, 5)),
    "a relative bias": (lambda: Net(add_relative_bias, t=torch.randn(9, 2)), (2, 5, 5)),
}
# These have no function of their own, but their nodes give every example's gradient in one call.
BROADCAST = {
    "PReLU": (lambda: nn.Sequential(linear(), nn.PReLU(), linear()), (5,)),
    "a quotient and a power": (
        lambda: Net(
            lambda m, x: (x / m.a).sigmoid() ** m.b, a=1 + torch.rand(5), b=torch.rand(3, 1)
        ),
        (3, 5),
    ),
}
SLOW = {
    "bilinear": (
        lambda: Net(lambda m, x: m.b(m.a(x), x), a=linear(), b=nn.Bilinear(5, 5, 2)),
        (5,),
    ),
    "a custom function": (
        lambda: Net(lambda m, x: Product.apply(0.5, m.a(x), m.w), a=linear(), w=torch.randn(5, 6)),
        (3, 5),
    ),
    "one that keeps its input on the side": (
        lambda: Net(lambda m, x: KeptAside.apply(x, m.w), w=torch.randn(5, 2)),
        (5,),
    ),
    "one that saves its input in another order": (
        lambda: Net(lambda m, x: SavedFlipped.apply(x, m.w), w=torch.randn(5, 2)),
        (5,),
    ),
}
LAYERS = FAST | BROADCAST | SLOW


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, shape = LAYERS[name]
    check = partial(check_against_loop, make(), squares, torch.randn(6, *shape), tolerance=1e-4)
    check = partial(check, slow=name in SLOW)
    check()
    check(per_tensor=True, with_checks=name in ("linear", "weight and spectral norm"))


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("name", [x for x in LAYERS if x != "checkpointed" and "side" not in x])
def test_an_example_that_is_not_finite_counts_as_zero(name, fault):
    make, shape = LAYERS[name]
    x = torch.randn(6, *shape)
    x[2] = fault
    original, options = x.clone(), dict(slow=name not in FAST, with_checks=math.isnan(fault))
    check_against_loop(make(), squares, x, tolerance=1e-4, **options)
    torch.testing.assert_close(x, original, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["reused", "frames", "a relative bias", "attention", *SLOW])
def test_with_no_room_to_hold_terms_they_are_made_again(name, monkeypatch):
    monkeypatch.setattr(clipping, "ROOM", 0)
    monkeypatch.setattr(node_replay, "_ROOM", 0)
    make, shape = LAYERS[name]
    x = torch.randn(6, *shape)
    x[2] = math.nan if name in FAST else 1
    check_against_loop(make(), squares, x, slow=name in SLOW, tolerance=1e-4)


def test_a_second_pass_that_differs_cannot_pass_the_bound(monkeypatch):
    monkeypatch.setattr(clipping, "ROOM", 0)
    model, gains = linear(), itertools.count(1)
    y = model(torch.randn(2, 5))
    y.register_hook(lambda gradient: gradient * next(gains))
    found = Engine(model, 0.01).sum_of(y.square().sum(1) * torch.tensor([1, 0]))
    assert norm(found) == pytest.approx(0.01)


@pytest.mark.parametrize("name", ["PReLU", "bilinear", "a custom function", "hooked"])
def test_the_general_path_is_linear_in_the_batch(name):
    class Counting(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not operation.is_view:
                self.elements += result.numel()
            return result

    make, shape = LAYERS.get(name, FAST["linear"])
    engine, work = Engine(model := make(), 1), []
    if name == "hooked":
        model[0].weight.register_hook(torch.sin)
    for size in 40, 40, 10:  # the first is probed
        losses = squares(model, torch.randn(size, *shape))
        with Counting() as counting:
            engine.sum_of(losses)
        work.append(counting.elements)
    assert work[1] <= 4 * work[2]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.threaded
def test_convolutions_of_odd_shapes(seed):
    draw = random.Random(seed)
    rank, groups = draw.randint(1, 3), draw.choice([1, 1, 2, 3])
    kernel, stride, dilation = ([draw.randint(1, 3) for _ in range(rank)] for _ in range(3))
    padding = [draw.randint(0, 2) for _ in range(rank)]
    channels = groups * draw.choice([1, 3, 8]), groups * draw.choice([1, 5, 16, 17, 33])
    kind = getattr(nn, f"Conv{draw.choice(['', 'Transpose'])}{rank}d")
    model = kind(*channels, kernel, stride, padding, dilation=dilation, groups=groups)
    sides = [(k - 1) * d + draw.randint(5, 7) for k, d in zip(kernel, dilation, strict=True)]
    x = torch.randn(4, *sides, channels[0]).movedim(-1, 1)
    dtype = torch.float64 if seed % 5 == 0 else torch.float32  # which unfolds, as a GPU does
    check_against_loop(model.to(dtype), squares, x.to(dtype), tolerance=1e-4, with_checks=False)


@pytest.mark.parametrize(
    "fault",
    [
        dict(taps=np.array([0, 3])),
        dict(taps=np.array([-1, 0])),
        dict(positions=np.arange(2)),
        dict(images=torch.ones(1, 5)),
        dict(rows=torch.ones(2, 1, 3).half()),
    ],
)
def test_the_convolution_kernel_refuses_to_read_outside_its_inputs(fault):
    sound = dict(rows=torch.ones(2, 1, 3), images=torch.arange(10.0).view(2, 5))
    sound |= dict(taps=np.array([0, 2]), positions=np.arange(3))
    assert correlate(**sound).tolist() == [[[3, 9]], [[18, 24]]]
    with pytest.raises(ValueError, match="do not lie within"):
        correlate(**sound | fault)


@pytest.mark.threaded
def test_a_product_large_enough_for_onednn():
    x = torch.randn(6, 24, 1201)
    x[2] = math.nan
    check_against_loop(stack(linear(1201, 499)), squares, x, tolerance=1e-4)


def test_a_finite_loss_whose_gradient_is_not_counts_as_zero():
    x = torch.randn(6, 5)
    x[3] = 0
    check_against_loop(linear(bias=False), lambda m, x: m(x).square().sum(1).sqrt(), x)


def test_a_nan_in_a_product_over_pairs_does_not_erase_the_other_examples():
    def paired(model, x, partners):
        return (model(x) @ partners.T).diagonal()

    x, partners = torch.randn(2, 6, 5)
    partners[1] = math.nan
    divided = Net(lambda m, x: x / m.w, w=torch.rand(5) + 1)
    examples = list(example_gradients(divided, paired, x, partners))
    with slow_path(True):
        assert_near(private_sum(divided, paired, x, partners), clipped_sum(examples, 0.5))
    with pytest.raises(RuntimeError, match="kept apart"):
        private_sum(linear(), paired, x, partners)


def test_a_bad_example_that_cannot_be_kept_apart_raises():
    model, x = nn.Sequential(linear(bias=False), nn.PReLU()), torch.randn(6, 5)
    x[3] = 0
    with pytest.raises(RuntimeError, match="kept apart"):
        private_sum(model, lambda m, x: m(x).square().sum(1).sqrt(), x)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_repeated_tokens_padding_and_ignored_labels(tied, sparse):
    model = nn.Sequential(nn.Embedding(7, 4, padding_idx=0, sparse=sparse), nn.Linear(4, 7))
    if tied:
        model[1].weight = model[0].weight
    tokens, labels = torch.randint(7, (2, 6, 9))
    labels[:, 5:], labels[1] = -100, -100
    losses_of = lambda m, x, y: F.cross_entropy(m(x).mT, y, reduction="none").sum(1)  # noqa: E731
    check_against_loop(model, losses_of, tokens, labels)


@pytest.mark.parametrize("length", [6, 12, 5])
@pytest.mark.parametrize("shape", [(1, -1), (-1,)])
def test_positions_that_all_examples_share(length, shape):
    def forward(m, x):
        return m.out(m.words(x) + m.places(torch.arange(length).view(shape)))

    model = Net(forward, words=nn.Embedding(7, 5), places=nn.Embedding(12, 5), out=linear())
    check_against_loop(model, squares, torch.randint(7, (6, length)))


def test_sparse_features():
    model, x = stack(linear(), linear()), torch.randn(6, 5).relu()
    check_against_loop(model, lambda m, x: squares(m, x.to_sparse()), x)


def test_an_l2_term():
    def losses_of(model, x):
        return squares(model, x) + 0.1 * sum(p.square().sum() for p in model.parameters())

    check_against_loop(stack(linear(6, 6), linear(6, 2)), losses_of, torch.randn(6, 6))


@pytest.mark.parametrize("convolves", [False, True])
def test_a_critic_on_real_and_fake_with_a_gradient_penalty(convolves):
    def losses_of(critic, real, fake):
        between = ((real + fake) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return (critic(fake) - critic(real))[:, 0] + (slope.flatten(1).norm(dim=1) - 1).square()

    first = nn.Conv1d(2, 2, 3, padding=1) if convolves else linear()
    critic = nn.Sequential(first, nn.Softplus(), nn.Flatten(), nn.Linear(10, 1))
    check_against_loop(critic, losses_of, *torch.randn(2, 6, 2, 5), slow=convolves)


def test_dropout():
    model, x = nn.Sequential(linear(), nn.Dropout(0.5), linear()), torch.randn(6, 5)
    losses = squares(model, x)
    weights = list(model.parameters())
    examples = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses]
    assert_near(Engine(model, 0.5).sum_of(losses), clipped_sum(examples, 0.5))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
def test_half_precision(dtype, tolerance, autocast):
    model = stack(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), linear(), nn.LayerNorm(5))
    x = torch.randn(64, 2, 7)  # so many that the report may show the scale
    expected = clipped_sum(example_gradients(model, squares, x), 0.5)
    if not autocast:
        model, x = model.to(dtype), x.to(dtype)
    opt = Recorder(model, 64, 0.5)
    with torch.autocast("cpu", dtype, enabled=autocast), slow_path(False):
        assert_near(opt.sum_of(lambda x: squares(model, x), x), expected, tolerance)
    assert opt.report.loss_scale == (128 if dtype is torch.float16 else 1)


@pytest.mark.parametrize("scale", [None, 2**-10, 1024])
def test_no_example_passes_the_bound_through_a_second_use(scale):
    model = Net(lambda m, x: m.a(x) + 1000 * (x[:, None] * m.a.weight).sum(2), a=linear())
    x, losses_of = torch.randn(6, 5), lambda m, x: m(x).square().sum(1)
    whole, without = (private_sum(model, losses_of, part, loss_scale=scale) for part in (x, x[1:]))
    assert norm(a - b for a, b in zip(whole, without, strict=True)) == pytest.approx(0.5, rel=1e-5)


def test_rows_that_nearly_cancel_do_not_hide_a_gradient():
    model, x = linear(64, 64, bias=False), torch.randn(2, 1, 64) * 1e4
    x = torch.cat([x, torch.randn(2, 1, 64) - x], 1)
    assert norm(
        Engine(model, 0.5).sum_of(model(x).sum((1, 2)) * torch.tensor([1, 0]))
    ) == pytest.approx(0.5, rel=1e-2)


def test_a_layer_that_wakes_up_later_is_clipped():
    model, x = nn.Sequential(linear(), linear()), torch.randn(6, 5)
    nn.init.zeros_(model[1].weight)
    engine = Engine(model, 0.5)
    for _ in range(2):
        expected = clipped_sum(example_gradients(model, squares, x), 0.5)
        assert_near(engine.sum_of(squares(model, x)), expected)
        nn.init.normal_(model[1].weight)


def test_rows_that_the_data_reorders_are_followed():
    def forward(m, x):
        order = x[:, 0].argsort()
        return m.a(x[order])[order.argsort()]

    model, x = Net(forward, a=linear()), torch.randn(6, 5)
    engine = Engine(model, 0.5)
    for batch in x[x[:, 0].argsort()], x:
        expected = clipped_sum(example_gradients(model, squares, batch), 0.5)
        assert_near(engine.sum_of(squares(model, batch)), expected)


def segments(lengths):
    return torch.block_diag(*(torch.ones(1, n) for n in lengths))


def owners(lengths):
    return segments(lengths).argmax(0)


def add_in_a_loop(y, lengths):
    sums = torch.zeros(len(lengths))
    for value, owner in zip(y, owners(lengths).tolist(), strict=True):
        sums[owner] += value
    return sums


def ends(lengths):
    return itertools.pairwise([0, *itertools.accumulate(lengths)])


def write_to_a_view(y, lengths):
    padded = torch.zeros(4 * 9, 2)
    padded[(torch.arange(9) < torch.tensor(lengths)[:, None]).flatten(), :1] = y[:, None]
    return padded.view(4, 9, 2).sum((1, 2))


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(context, y, lengths):
        context.owners = owners(lengths)
        return segments(lengths) @ y

    @staticmethod
    def backward(context, gradient):
        return gradient[context.owners], None


@pytest.mark.parametrize(
    "pool",
    [
        lambda y, lengths: segments(lengths) @ y,
        lambda y, lengths: (segments(lengths) * y).sum(1),
        lambda y, lengths: (segments(lengths) * y[None]).sum(1),
        lambda y, lengths: torch.stack([part.sum() for part in y[None].split(lengths, 1)]),
        lambda y, lengths: torch.segment_reduce(y, "sum", lengths=torch.tensor(lengths)),
        lambda y, lengths: (y[:, None] * segments(lengths).T).sum(0),
        lambda y, lengths: (y.repeat(4, 1) * segments(lengths)).sum(1),
        lambda y, lengths: Scatter.apply(y, lengths),
        add_in_a_loop,
        write_to_a_view,
        lambda y, lengths: torch.cat([y.repeat(2, 1)[:, a:b].sum(1)[:1] for a, b in ends(lengths)]),
        lambda y, lengths: torch.stack([y.narrow(-1, a, b - a).sum() for a, b in ends(lengths)]),
    ],
)
def test_packed_examples_that_start_out_equally_long_are_followed(pool):
    model, x = linear(5, 1), torch.randn(12, 5)
    engine, weights = Engine(model, 0.1), list(model.parameters())
    for lengths in [3, 3, 3, 3], [9, 1, 1, 1]:
        losses = pool(F.linear(x, *weights)[:, 0].tanh(), lengths)
        examples = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses]
        assert_near(engine.sum_of(losses), clipped_sum(examples, 0.1))


def test_learned_weights_of_bags_that_start_out_equally_long_are_followed():
    model = Net(None, a=linear(5, 1), bags=nn.EmbeddingBag(12, 1, mode="sum"))
    engine, weights, x = Engine(model, 0.1), list(model.parameters()), torch.randn(12, 5)
    for offsets in [0, 3, 6, 9], [0, 9, 10, 11]:
        bags = torch.arange(12), model.bags.weight, torch.tensor(offsets)
        shares = F.linear(x, model.a.weight, model.a.bias)[:, 0]
        losses = F.embedding_bag(*bags, mode="sum", per_sample_weights=shares)[:, 0]
        examples = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses]
        assert_near(engine.sum_of(losses), clipped_sum(examples, 0.1))


def test_as_many_words_in_other_sentences_are_followed():
    def forward(m, x):
        words_first = x.flatten(0, 1).transpose(0, 1).contiguous()
        return m.a(words_first).sum(0).view(len(x), -1)

    model = Net(forward, a=linear())
    engine = Engine(model, 0.5)
    for sentences, words in (2, 3), (3, 2):
        x = torch.randn(4, sentences, words, 5)
        expected = clipped_sum(example_gradients(model, squares, x), 0.5)
        assert_near(engine.sum_of(squares(model, x)), expected)


def test_time_first_batches_that_start_out_one_step_long_are_followed():
    model = Net(lambda m, x: m.a(x.transpose(0, 1).contiguous()).transpose(0, 1), a=linear())
    engine = Engine(model, 0.5)
    for steps in 1, 4:
        x = torch.randn(4, steps, 3, 5)
        expected = clipped_sum(example_gradients(model, squares, x), 0.5)
        assert_near(engine.sum_of(squares(model, x)), expected)


def test_an_infinite_bound_is_no_fault():
    def losses_of(model, x):
        return torch.minimum(model(x) + 5, torch.full_like(x, math.inf)).square().sum(1)

    check_against_loop(linear(), losses_of, torch.randn(6, 5))


def test_a_complex_filter():
    def forward(m, x):
        return torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(m.w))

    check_against_loop(Net(forward, w=torch.randn(5, 2)), squares, torch.randn(6, 8), slow=True)


def test_common_models_are_probed_once(probes):
    for name, (make, shape) in (FAST | BROADCAST).items():
        model, _ = make(), probes.clear()
        engine = Engine(model, 1)
        for size in 7, 7, 4:
            engine.sum_of(squares(model, torch.randn(size, *shape)))
        assert len(probes) == 1, name


def test_a_hook_on_a_parameter_sees_each_examples_whole_gradient():
    model, x = stack(*[linear()] * 2), torch.randn(6, 5)
    examples = [[w.sin(), b * 0] for w, b in example_gradients(model, squares, x)]
    model[0].weight.register_hook(torch.sin), model[0].bias.register_hook(torch.zeros_like)
    with slow_path(True):
        assert_near(private_sum(model, squares, x), clipped_sum(examples, 0.5))


def test_a_new_layer_kind_is_one_function(monkeypatch):
    monkeypatch.setitem(gs.privacy.per_example.site.KINDS, "PreluKernelBackward0", None)

    @gs.privacy.layer_kind("PreluKernelBackward0")
    def prelu(site):
        if site.index == 1 and site.is_broadcast:
            below_zero = site.node._saved_self.clamp(max=0)
            return lambda gradient: site.summed(gradient * below_zero)

    x = torch.randn(6, 5)
    x[1] = math.nan  # which would send the general path through the whole graph
    check_against_loop(nn.Sequential(linear(), nn.PReLU(5)), squares, x)
