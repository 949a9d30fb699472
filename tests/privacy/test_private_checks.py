"""An example's loss is what it would be alone, and the forward pass writes no data."""

import copy
import math
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from private_support import (
    FORMS,
    Net,
    Recorder,
    assert_near,
    check_against_loop,
    clipped_sum,
    example_gradients,
    norm,
    private_sum,
)
from support import assert_identical, mlp
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradstep as gs
from gradstep.privacy.checks import checker

DATA = 2 * torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
TOKENS = DATA.view(8, 5, 4)

either_form = pytest.mark.parametrize("form", FORMS)
pytestmark = pytest.mark.filterwarnings("ignore:.*no fast path")


def squares(model, x):
    return (model(x).float() - 1).square().sum(1)


def step(model, losses_of, data=DATA, form="minimize", opt=None, **options):
    opt = opt or Recorder(model, len(data), clip=1)
    return opt.sum_of(partial(losses_of, model), data, form, **options)


def assert_refused(model, losses_of, *arguments, match="examples mix", **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=match):
        step(model, losses_of, *arguments, **options)
    assert_identical(model.state_dict(), before)


@pytest.fixture
def known_draws(monkeypatch):
    """A context in which the generators run as they then do in every lot."""
    context = partial(checker.drawing_apart, [], 2**40)
    monkeypatch.setattr(checker, "drawing_apart", lambda tensors, seed: context())
    return context


# Mixing outside autograd


def mixup(x, share, partners):
    return share * x + (1 - share) * x[partners]


def with_experts(model, x):
    expert = (x[:, 0] > 0).long()
    place_in_queue = F.one_hot(expert, 2).cumsum(0).gather(1, expert[:, None])
    return squares(model, x * (place_in_queue <= 12))


def with_negatives(model, x):
    return F.cross_entropy(model(x) @ x[:, :2].T, torch.arange(len(x)), reduction="none")


UNSOUND = {
    "mixup": lambda m, x: squares(m, mixup(x, torch.rand(len(x), 1), torch.randperm(len(x)))),
    "mixup by NumPy": lambda m, x: squares(
        m, mixup(x, np.random.beta(0.2, 0.2), np.random.permutation(len(x)))
    ),
    "mixup by sorting": lambda m, x: squares(m, mixup(x, 0.5, torch.rand(len(x)).argsort())),
    "mixup now and then": lambda m, x: squares(m, x + x.flip(0) * (random.random() < 0.05)),
    "standardising": lambda m, x: squares(m, (x - x.mean(0)) / (x.std(0) + 1e-3)),
    "advantages": lambda m, x: m(x)[:, 0] * (x[:, 0] - x[:, 0].mean()),
    "a detached statistic": lambda m, x: squares(m, x) / (1 + m(x).detach().abs().mean()),
    "in-batch negatives": with_negatives,
    "a capacity limit": with_experts,
    "dividing by the size": lambda m, x: squares(m, x) / len(x),
}


@either_form
@pytest.mark.parametrize("setting", ["plain", "bf16", "a head of zeros"])
@pytest.mark.parametrize("name", UNSOUND)
def test_mixing_outside_autograd_is_refused(name, setting, form):
    """Case 41."""
    model = mlp()
    if setting == "a head of zeros":  # at which all losses are equal
        nn.init.zeros_(model[2].weight)
    opt = Recorder(model, 40, clip=1)
    if (name, setting) == ("a detached statistic", "a head of zeros"):
        step(model, UNSOUND[name], DATA, form, opt)  # as yet, the statistic is a constant
        nn.init.normal_(model[2].weight)
    with torch.autocast("cpu", enabled=setting == "bf16"):
        if (name, setting) == ("a detached statistic", "bf16"):
            model[2].weight.data *= 10  # or it would be no more than rounding
        assert_refused(model, UNSOUND[name], DATA, form, opt, match="padding.*statistic.*mixup")


def test_mixup_in_the_collate_function_is_refused():
    def collate(examples):
        return mixup(torch.stack(examples), 0.7, torch.randperm(len(examples)))

    assert_refused(mlp(), squares, collate_fn=collate)


@pytest.mark.parametrize("name", [name for name in UNSOUND if name != "standardising"])
def test_a_scalar_is_right_whatever_the_function_does(name):
    model, generator = mlp(), np.random.default_rng()
    losses_of = UNSOUND[name] if "mixup" not in name else squares
    found = step(model, lambda m, x: losses_of(m, x).mean() + generator.random())
    assert_near(found, clipped_sum(example_gradients(model, losses_of, DATA), 1))


def text_model():
    return Net(words=nn.Embedding(9, 4), head=nn.Linear(4, 9))


def masked_mean(model, tokens):
    mask = (tokens > 0)[..., None]
    return squares(model.head, (model.words(tokens) * mask).sum(1) / mask.sum(1))


PADDED = {
    "a mean over tokens": lambda m, t: squares(m.head, m.words(t).mean(1)),
    "a mean over losses": lambda m, t: F.cross_entropy(
        m.head(m.words(t)).mT, t, reduction="none", ignore_index=0
    ).mean(1),
}
pad = partial(pad_sequence, batch_first=True)


@either_form
@pytest.mark.parametrize("pads_in", ["collate", "the function", "a trim"])
@pytest.mark.parametrize("losses_of", PADDED.values(), ids=PADDED)
def test_one_long_record_raises_in_the_lot_that_holds_it(
    losses_of, pads_in, form, no_random_trials
):
    """Cases 39 and 40."""
    texts, model = list(torch.randint(1, 9, (100, 4))), text_model()
    lots = gs.Privacy(100, lot_size=10, clip=1, noise=1, seed=1).lots(range(100), 9, None, set)
    drawn = [examples for lot in lots for examples in lot]
    texts[min(drawn[8].difference(*drawn[:8]))] = torch.randint(1, 9, (6,))
    data, collate, prepare = {
        "collate": (texts, pad, lambda tokens: tokens),
        "the function": (texts, list, pad),
        "a trim": (pad(texts), None, lambda tokens: tokens[:, : (tokens > 0).sum(1).max()]),
    }[pads_in]
    privacy = gs.Privacy(100, lot_size=10, clip=1, noise=1, seed=1)
    opt = gs.SGD(model, privacy=privacy)
    with pytest.raises(RuntimeError, match="padding"):
        for lot in privacy.lots(data, 99, collate_fn=collate):
            FORMS[form](opt, lambda batch: losses_of(model, prepare(batch)), lot)
    assert opt.updates == 8


@either_form
@pytest.mark.parametrize("sorts", [False, True])
def test_a_masked_mean_trains_in_any_order(form, sorts):
    texts, model = [torch.randint(1, 9, (n % 7 + 1,)) for n in range(20)], text_model()
    collate = lambda examples: pad(sorted(examples, key=len) if sorts else examples)  # noqa: E731
    found = step(model, masked_mean, texts, form, collate_fn=collate, batch_size=9)
    examples = (next(example_gradients(model, masked_mean, text[None])) for text in texts)
    assert_near(found, clipped_sum(examples, 1))


def test_mixing_that_starts_later_is_found_at_random(monkeypatch):
    monkeypatch.setattr(checker, "SHARE_OF_TIME", 0.5)
    model, shares = mlp(), [1.0]
    opt, losses_of = Recorder(model, 40, 1), lambda m, x: squares(m, mixup(x, shares[0], -1))
    for _ in range(3):
        step(model, losses_of, opt=opt)
    shares[0] = 0.5
    with pytest.raises(RuntimeError, match="examples mix"):
        for _ in range(2000):
            step(model, losses_of, opt=opt)
    assert_refused(model, losses_of, opt=opt)  # and at every later try


# Mixing that autograd shows

MIXES = {
    "centring": lambda h: (h - h.mean(0)).square().sum(1),
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True)[:, 0],
    "contrast": lambda h: F.cross_entropy(h @ h.T, torch.arange(len(h)), reduction="none"),
    "the mean for all": lambda h: h.square().mean().expand(len(h)),
    "a tiny auxiliary loss": lambda h: h.sum(1) + 1e-7 * h.mean(),
    "a single pair": lambda h: h.sum(1) + (torch.arange(len(h)) == 17) * h[30 % len(h), 0] * 1e-6,
}


@pytest.mark.parametrize("bad_example", [False, True])
@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
def test_examples_that_mix_are_refused(mix, bad_example):
    opt, x = Recorder(model := mlp(), 40, 1), DATA.clone()
    step(model, squares, opt=opt)
    x[0] = math.nan if bad_example else 1
    assert_refused(model, lambda m, x: mix(m(x)), x, opt=opt, match="examples mix|kept apart")


def slightly_mixed(h):
    """By less than rounding, so that only autograd can tell."""
    return MIXES["a tiny auxiliary loss"](h.flatten(1))


ENTRIES = {
    "einsum": lambda m, x: torch.einsum("bti,oi->bto", x, m[0].weight),
    "a weight on the left": lambda m, x: (m[0].weight @ x[:, 0].T).T,
    "LoRA at its start": lambda m, x: x[..., :2] + m[0](x) @ m[2].weight.T,
    "a prompt": lambda m, x: torch.cat([m[0].weight[:2].expand(len(x), 2, 4), x], 1),
    "a class token": lambda m, x: torch.cat([m[0].weight[:1].repeat(len(x), 1, 1), x], 1),
    "positions": lambda m, x: F.embedding(torch.arange(5).expand(len(x), 5), m[0].weight) + x,
    "a table for each feature": lambda m, x: m[0].weight[torch.arange(4), x.argmax(2)[:, :4, None]],
    "a bias alone": lambda m, x: F.linear(x, m[0].weight.detach(), m[0].bias),
    "each example by itself": lambda m, x: torch.stack([m[0](row) for row in x]),
}


@pytest.mark.parametrize("enter", ENTRIES.values(), ids=ENTRIES)
def test_mixing_is_seen_wherever_the_data_first_meets_a_weight(enter):
    nn.init.zeros_((model := mlp())[2].weight)
    assert_refused(model, lambda m, x: slightly_mixed(enter(m, x).tanh()), TOKENS)


@pytest.fixture
def fused_rms_norm():
    """Gives the CPU the single autograd node that RMS norm has on CUDA."""

    def forward(x, shape, weight, eps):
        rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return x * rstd * weight, rstd

    def backward(g, x, shape, rstd, weight, mask):
        y, gy = x * rstd, g * weight
        return rstd * (gy - y * (gy * y).mean(-1, keepdim=True)), (g * y).sum_to_size(shape)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_rms_norm", forward, "CPU")
        library.impl("_fused_rms_norm_backward", backward, "CPU")
        yield lambda x, gain: torch.ops.aten._fused_rms_norm(x, gain.shape, gain, None)[0]


@pytest.mark.parametrize("share", [1, 1e-7])
@pytest.mark.parametrize("fused", [False, True])
def test_mixing_is_seen_behind_a_gain_of_zero(share, fused, fused_rms_norm):
    def losses_of(model, x, share=share):
        h = model.first(x)
        y = (fused_rms_norm if fused else torch.mul)(h - share * h.mean(0), model.gain)
        assert "FusedRmsNorm" in y.grad_fn.name() or not fused
        return (y - 1).square().sum(1)

    model = Net(first=nn.Linear(4, 3), gain=torch.zeros(3))
    assert_refused(model, losses_of)
    check_against_loop(
        model, lambda m, x: squares(lambda x: fused_rms_norm(m.first(x), m.gain), x), DATA
    )


PAIRS = [
    lambda h, same: (h @ h.T * same).sum(1),
    lambda h, same: ((h[:, None] * h[None]).sum(2) * same).sum(1),
    lambda h, same: (h[None] * same[..., None]).sum((1, 2)),
    lambda h, same: (same @ h).sum(1),
]


@either_form
@pytest.mark.parametrize("pairs", PAIRS)
def test_a_loss_over_pairs_is_watched_until_its_weights_mix(pairs, form, no_random_trials):
    model, shares = mlp(), [0]
    opt = Recorder(model, 40, 1)
    losses_of = lambda m, x: pairs(m(x), torch.eye(len(x)) + shares[0])  # noqa: E731
    for _ in range(3):
        step(model, losses_of, DATA, form, opt)
    shares[0] = 1e-8
    assert_refused(model, losses_of, DATA, form, opt)


@pytest.mark.parametrize("examples", [2, 3, 20, 40, 119, 120, 121])
def test_a_tower_over_a_fixed_table_trains(examples):
    """Case 52."""
    table, model = torch.randn(120, 4), Net(users=mlp(), items=mlp())

    def losses_of(model, x):
        return (model.users(x) @ model.items(table.to(x)).T).logsumexp(1)

    check_against_loop(model, losses_of, torch.randn(examples, 4), tolerance=1e-4)


@either_form
@pytest.mark.parametrize("late", [False, True])
def test_a_nan_that_spoils_one_block_of_pairs_raises(form, late, no_random_trials):
    """Case 53."""

    def losses_of(model, x):
        blocks = zip(model(x[:, :4]).chunk(2), x[:, 4:].chunk(2), strict=True)
        return torch.cat([(h @ partners.T).diagonal() for h, partners in blocks])

    opt, data = Recorder(model := mlp(), 12, 1), torch.randn(12, 6)
    for _ in range(3 * late):
        step(model, losses_of, data, form, opt)
    data[1, 5] = math.nan
    assert_refused(model, losses_of, data, form, opt, match="kept apart")


HOOKS = {
    "on the view": lambda view, y: view.register_hook(lambda g: 0.9 * g),
    "before its node": lambda view, y: view.grad_fn.register_prehook(lambda g: (0.9 * g[0],)),
    "after its node": lambda view, y: view.grad_fn.register_hook(lambda g, _: (0.9 * g[0],)),
    "after the product": lambda view, y: y.grad_fn.register_hook(lambda g, _: (g[0], 0.9 * g[1])),
}


@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_hook_on_a_view_of_a_weight_is_honoured(hook):
    """Case 53."""

    def losses_of(model, x):
        y = x @ (view := model.weight.t())
        hook(view, y)
        return (y + model.bias).square().sum(1)

    model = nn.Linear(4, 2)
    assert_near(step(model, losses_of), clipped_sum(example_gradients(model, losses_of, DATA), 1))


# Writes into the model


def enqueue(model, x):
    model.queue[: len(x)] = x
    return model.net(x)


def enqueue_through_data(model, x):
    model.queue.data = torch.cat([x, model.queue])[:64]
    return model.net(x)


def initialise_once(model, x):
    if not hasattr(model, "is_initialised"):
        model.is_initialised = True
        model.net[0].bias.data.copy_(-model.net[0](x).mean(0))
    return model.net(x)


def count_examples(model, x):
    model.queue = model.queue + len(x)
    return model.net(x)


def with_queue(function):
    model = Net(function, net=mlp())
    model.register_buffer("queue", torch.zeros(64, 4))
    return model


WRITERS = {
    "a queue": lambda: with_queue(enqueue),
    "a queue through .data": lambda: with_queue(enqueue_through_data),
    "an initialisation": lambda: with_queue(initialise_once),
    "batch norm": lambda: mlp(norm=True),
    "instance norm with statistics": lambda: nn.Sequential(
        *(nn.Unflatten(1, (1, 4)), nn.InstanceNorm1d(1, track_running_stats=True)),
        *(nn.Flatten(), mlp()),
    ),
    "max_norm": lambda: Net(
        lambda m, x: m.a((x[:, 0] * 9).long() % 9), a=nn.Embedding(9, 2, None, 99)
    ),
    "an observer": lambda: nn.Sequential(torch.ao.quantization.MinMaxObserver(), mlp()),
}


@pytest.mark.parametrize("form", [*FORMS, "scalar"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_forward_pass_that_writes_data_is_refused(name, form):
    """Case 44."""
    model = WRITERS[name]()
    if (name, form) == ("batch norm", "scalar"):  # one example needs several values a channel
        model = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.BatchNorm1d(1), nn.Flatten(), mlp())
    losses_of = (lambda m, x: squares(m, x).mean()) if form == "scalar" else squares
    assert_refused(model, losses_of, DATA, form.replace("scalar", "minimize"), match="writes data")
    assert not hasattr(model, "is_initialised")


def test_a_count_of_examples_is_data():
    assert_refused(with_queue(count_examples), squares, match="writes data into queue")


@either_form
def test_a_write_that_starts_later_is_refused_and_taken_back(form, no_random_trials):
    opt = Recorder(model := with_queue(lambda m, x: m.net(x)), 40, 1)
    for _ in range(3):
        step(model, squares, DATA, form, opt)
    model.function = enqueue
    assert_refused(model, squares, DATA, form, opt, match="writes data into queue")


@pytest.mark.parametrize("scalar", [False, True])
def test_a_queue_outside_the_state_dict_shows_in_the_next_loss(scalar):
    def forward(model, x):
        y, model.last = model.net(x + model.last), x.mean(0)
        return y

    model = Net(forward, net=mlp())
    model.last = torch.zeros(4)
    assert_refused(model, lambda m, x: squares(m, x).sum() if scalar else squares(m, x))
    assert not model.last.any()


@either_form
def test_batch_norm_in_front_of_the_private_layer_is_refused(form):
    """Case 50."""
    model = mlp(norm=True)
    assert_refused(model, squares, DATA, form, Recorder(model[3], 40, 1), match="batch norm")


def test_frequencies_of_tokens_are_refused():
    model = nn.Sequential(nn.Embedding(9, 2, scale_grad_by_freq=True), nn.Flatten())
    assert_refused(model, squares, torch.randint(9, (6, 3)))


@either_form
@pytest.mark.parametrize("normalise", [spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_trains_and_does_not_count_the_batches(normalise, form):
    def run(batch_size):
        torch.manual_seed(0)
        model = nn.Sequential(normalise(nn.Linear(4, 8)), nn.Tanh(), nn.Linear(8, 2))
        return step(model, squares, DATA, form, batch_size=batch_size), model

    (whole, model), (in_parts, other) = run(40), run(7)
    assert_near(in_parts, whole)
    assert_identical(other.state_dict(), model.state_dict())


# What must pass, and leave no trace


def negative_samples(x):
    drawn = torch.randint(3, (len(x),))
    while (same := drawn == 1).any():
        drawn[same] = torch.randint(3, (int(same.sum()),))
    return drawn[:, None]


RANDOM = {
    "dropout": lambda x: F.dropout(x, 0.9) + F.alpha_dropout(x, 0.2, True),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "stochastic depth": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.5),
    "noise": lambda x: x + torch.randn_like(x) * torch.rand(len(x), 1) + torch.normal(x, 0.1),
    "a generator": lambda x: x + torch.randn(x.shape, generator=torch.default_generator),
    "distributions": lambda x: (
        torch.distributions.Beta(x.abs() + 1, 2).sample()
        + torch.distributions.Categorical(logits=x).sample()[:, None]
        + F.gumbel_softmax(x)
        + torch.poisson(x.abs())
    ),
    "RReLU": lambda x: F.rrelu(x, training=True),
    "shuffled features": lambda x: x[:, torch.randperm(4)],
    "NumPy": lambda x: x * torch.tensor(np.random.rand(len(x), 1) + np.random.randn(4)).float(),
    "Python": lambda x: torch.stack([row * random.uniform(1, 2) for row in x]),
    "a rejection loop": lambda x: x + negative_samples(x),
}


@either_form
@pytest.mark.parametrize("name", RANDOM)
def test_random_programs_pass_and_get_the_draws_that_they_would_have_got(name, form, known_draws):
    def by_autograd(model, losses_of):
        losses, weights = losses_of(model, DATA), list(model.parameters())
        return clipped_sum([torch.autograd.grad(x, weights, retain_graph=True) for x in losses], 1)

    model, losses_of = mlp(), lambda m, x: squares(m, RANDOM[name](x))
    with known_draws():
        expected = by_autograd(model, losses_of)
    assert_near(step(model, losses_of, DATA, form), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_deep_network_passes_under_autocast_with_dropout_and_checkpoints(dtype):
    blocks = [
        nn.Sequential(nn.Linear(96, 96), nn.LayerNorm(96), nn.ReLU(), nn.Dropout(0.1))
        for _ in range(8)
    ]
    model = nn.Sequential(nn.Linear(4, 96), *blocks, nn.Linear(96, 2))
    losses_of = lambda m, x: squares(partial(checkpoint, m, use_reentrant=False), x)  # noqa: E731
    with torch.autocast("cpu", dtype):
        assert norm(step(model, losses_of)) > 1


def test_a_lazy_layer_and_a_cached_draw_get_real_random_numbers():
    def forward(model, x):
        if not hasattr(model, "projection"):
            model.projection = torch.randn(4, 4)
        return model.lazy(x @ model.projection)

    step(model := Net(forward, lazy=nn.LazyLinear(3)), squares)
    assert len(model.lazy.weight.unique()) == 12 and len(model.projection.unique()) == 16


def test_a_compiled_model_is_checked_and_trains():
    model = mlp()
    compiled = torch.compile(model, backend="eager")
    assert_near(step(compiled, squares), clipped_sum(example_gradients(model, squares, DATA), 1))
    assert_refused(compiled, UNSOUND["standardising"])


@pytest.mark.parametrize("kind", [gs.Adam, torch.optim.Adam])
def test_other_optimizers_do_not_step_on_the_batches_of_a_trial(kind, known_draws):
    def run(private):
        torch.manual_seed(0)
        critic, other, privacy = mlp(), mlp(norm=True), gs.Privacy(40, 40, 1, 1)
        opt, other_opt = gs.SGD(critic, privacy=privacy), kind(other.parameters())
        with known_draws():
            for x in next(privacy.lots(DATA, 1, 20)) if private else DATA.split(20):
                if private:
                    opt.backward(squares(critic, x))
                squares(other, torch.randn(5, 4)).mean().backward()
                other_opt.step()
                other_opt.zero_grad()
        return list(other.parameters()), other_opt.state_dict()["state"]

    assert_identical(run(private=True), run(private=False))


def test_a_loop_that_only_reads_a_lot_gets_each_batch_once():
    privacy = Recorder(mlp(), 40, 1).privacy
    opt = gs.SGD(mlp(), privacy=privacy)
    assert torch.equal(torch.cat(list(next(opt.privacy.lots(DATA, 1, 7)))), DATA)


def test_batches_that_were_read_ahead_cannot_be_checked():
    opt = Recorder(model := mlp(), 40, 1)
    for x in list(next(opt.privacy.lots(DATA, 1, 20))):
        opt.backward(squares(model, x))
    with pytest.raises(RuntimeError, match="before the next is read"):
        opt.step()


def test_several_views_of_an_example_and_one_item_for_each_user():
    def views(model, x):
        return (
            squares(model, (x[:, None] * torch.arange(1, 4)[:, None]).flatten(0, 1))
            .view(-1, 3)
            .mean(1)
        )

    check_against_loop(mlp(), views, DATA)
    model, users = mlp(), list(DATA.split([1, 20, 4, 15]))
    found = step(model, lambda m, rows: squares(m, rows).mean(), users, collate_fn=torch.cat)
    examples = (torch.autograd.grad(squares(model, x).mean(), [*model.parameters()]) for x in users)
    assert_near(found, clipped_sum(examples, 1))


# TF32


class RoundsLikeCudnn(TorchDispatchMode):
    """Keeps ten bits of the operands of a weight's gradient, as long as torch's flags allow it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        allowed = torch.backends.cudnn.allow_tf32
        assert allowed == (torch.backends.cudnn.conv.fp32_precision == "tf32")
        if allowed and operation is torch.ops.aten.convolution_backward.default and args[-1][1]:
            args = *((x.view(torch.int32) & -(2**13)).view(x.dtype) for x in args[:2]), *args[2:]
        return operation(*args, **kwargs or {})


def test_tf32_does_not_break_the_bound():
    model = nn.Sequential(nn.Conv2d(16, 64, 3), nn.InstanceNorm2d(64, eps=1e-12), nn.Flatten())
    x, signs = 100 + 0.01 * torch.randn(3, 16, 4, 4), torch.randn(256)
    losses_of = lambda m, x, counts: m(x) @ signs * counts  # noqa: E731
    with RoundsLikeCudnn():
        found = private_sum(model, losses_of, x, torch.tensor([1.0, 0, 0]), clip=0.5)
    assert norm(found) == pytest.approx(0.5, rel=0.01)
    assert torch.backends.cudnn.allow_tf32


# State and draws that are harder to see


@pytest.mark.parametrize("form", [*FORMS, "scalar"])
def test_a_running_baseline_is_refused_when_examples_run_alone(form):
    baseline = [0.0]

    def losses_of(model, x):
        baseline[0] = 0.9 * baseline[0] + 0.1 * float(x[0, 0])
        losses = model(x)[:, 0] * (x[:, 0] - baseline[0])
        return losses.sum() if form == "scalar" else losses

    form = form.replace("scalar", "minimize")
    assert_refused(mlp(), losses_of, DATA, form, batch_size=1, match="examples before it")


@either_form
@pytest.mark.parametrize("through_data", [False, True])
def test_a_calibrated_maximum_takes_in_no_record(form, through_data, no_random_trials):
    def forward(model, x):
        (model.queue.data if through_data else model.queue).clamp_(min=x.max())
        return model.net(x)

    opt, data = Recorder(model := with_queue(forward), 40, 1), DATA.clone()
    model.queue.fill_(50)
    for _ in range(3):
        step(model, squares, data, form, opt)
    data[5, 0] = 123
    assert_refused(model, squares, data, form, opt, match="writes data into queue")


def test_extra_state_is_part_of_the_model():
    class Remembers(nn.Linear):
        largest = 0.0

        def forward(self, x):
            self.largest = max(self.largest, float(x.max()))
            return super().forward(x)

        def get_extra_state(self):
            return self.largest

    assert_refused(Remembers(4, 2), squares, match="writes data into _extra_state")


def test_a_counter_does_not_show_which_lots_were_empty():
    model = with_queue(lambda m, x: m.net(x + 0 * m.queue.add_(1)[0]))
    opt = gs.SGD(model, privacy=gs.Privacy(40, 1, clip=1, noise=1, seed=1))
    counts = []
    for lot in opt.privacy.lots(DATA, 30):
        opt.minimize(partial(squares, model), lot=lot)
        counts.append(int(model.queue[0, 0]))
    assert counts[-1] - counts[5] == 24


def test_a_little_padding_shows_under_autocast():
    texts = [torch.randint(1, 9, (n,)) for n in [31] * 20 + [32] * 20]
    with torch.autocast("cpu"):
        assert_refused(text_model(), PADDED["a mean over tokens"], texts, collate_fn=pad)


SELDOM = {
    "a mask": lambda x: torch.where(torch.bernoulli(torch.full_like(x, 0.7)) > 0, x, x.mean(0)),
    "one branch of several": lambda x: x + x.flip(0) * (0.1 <= random.random() < 0.5),
    "swap noise": lambda x: x + x.gather(0, torch.rand(x.shape).argsort(0)),
}


@pytest.mark.parametrize("augment", SELDOM.values(), ids=SELDOM)
def test_mixing_behind_a_draw_is_refused(augment):
    assert_refused(mlp(), lambda m, x: squares(m, augment(x)), DATA[:12])


@dataclass
class Text:
    tokens: list


def test_examples_may_be_objects_that_the_collate_function_changes(no_random_trials):
    def collate(examples):
        for example in examples:
            example.tokens.append(1)
        return pad([torch.tensor(example.tokens) for example in examples])

    class Texts(list):
        def __getitem__(self, index):
            return Text([index % 8 + 1] * super().__getitem__(index))

    model = text_model()
    model.words.requires_grad_(False)
    opt, lengths = Recorder(model, 9, 1), Texts([3] * 9)
    for _ in range(3):
        step(model, PADDED["a mean over tokens"], lengths, opt=opt, collate_fn=collate)
    lengths[4] = 9
    assert_refused(model, PADDED["a mean over tokens"], lengths, opt=opt, collate_fn=collate)


def test_a_switch_in_a_decorated_function_is_checked_at_once(no_random_trials):
    @torch.enable_grad()
    def losses(x, centre):
        return squares(model, x - centre * x.mean(0))

    opt = Recorder(model := mlp(), 40, 1)
    for _ in range(3):
        opt.sum_of(partial(losses, centre=False), DATA)
    with pytest.raises(RuntimeError, match="examples mix"):
        opt.sum_of(partial(losses, centre=True), DATA)


def test_a_look_at_one_batch_leaves_the_program_as_it_was():
    opt, w = Recorder(mlp(), 40, 1), nn.Parameter(torch.zeros(3))
    batches = iter(next(opt.privacy.lots(DATA, 1, batch_size=8)))
    next(batches)
    gs.SGD([w], lr=1).minimize(w @ torch.randn(3))
    assert len(w.unique()) == 3
    batches.close()


def test_negative_sampling_by_rejection_trains():
    def unseen(row):
        while (item := random.randrange(6)) == int(9 * row[0].abs()) % 6:
            pass
        return item

    def losses_of(model, x):
        noise = nn.init.trunc_normal_(torch.empty_like(x), a=-1, b=1)
        return squares(model, x + noise + torch.tensor(list(map(unseen, x)))[:, None])

    assert norm(step(mlp(), losses_of, DATA[:8])) > 0


def test_a_scalar_function_may_take_only_one_example():
    model = mlp()
    found = step(model, lambda m, batch: squares(m, batch.view(1, 4)).sum())
    assert_near(found, clipped_sum(example_gradients(model, squares, DATA), 1))


def test_a_lot_whose_function_raised_is_served_again():
    opt, seen = gs.SGD(model := mlp(), privacy=gs.Privacy(40, 10, 1, 1)), []

    def failing(x):
        seen.append(x)
        raise OSError

    opt.minimize(partial(squares, model), lot=next(opt.privacy.lots(DATA, 2)))
    for _ in range(2):
        with pytest.raises(OSError):
            opt.minimize(failing, lot=next(opt.privacy.lots(DATA, 2)))
    assert torch.equal(seen[0], seen[2])
    for lot in opt.privacy.lots(DATA, 2):
        opt.minimize(partial(squares, model), lot=lot)
    assert opt.updates == 2
