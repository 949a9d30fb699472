"""Epsilon is true for what ran, or the library raises."""

import copy
import gc
import io
import math
import pickle
from functools import partial

import dp_accounting as dp
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from support import assert_identical, mlp, snapshot, through_disk
from torch import nn
from torch.utils.data import TensorDataset

import gradstep as gs
from gradstep.privacy import gaussian
from gradstep.privacy.randomness import Stream
from gradstep.rules import CLASSES

DELTA = 1e-5
DATA = torch.linspace(-9, 9, 160).sin().view(40, 4)


def losses_of(model, x):
    return model(x.to(model[0].weight.dtype)).float().square().sum(1)


def setup(dtype=torch.float32, rule=gs.SGD, options=(), **settings):
    torch.manual_seed(0)
    privacy = gs.Privacy(**dict(examples=40, lot_size=10, clip=1, noise=2) | settings)
    model = mlp(dtype)
    return model, rule(model, privacy=privacy, **dict(options)), privacy


def train(model, opt, privacy, steps):
    for lot in privacy.lots(DATA, steps, batch_size=4):
        for x in lot:
            opt.backward(losses_of(model, x))
        opt.step()


def true_epsilon(*releases):
    accountant = dp.pld.PLDAccountant()
    for rate, noise, steps in releases:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    return pytest.approx(accountant.get_epsilon(DELTA), rel=2e-3)


# Noise and lots


def test_the_gradient_is_the_clipped_sum_and_noise_over_the_lot_size():
    model = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.Linear(300, 300).requires_grad_(True)])
    frozen = model[1].bias.requires_grad_(False).clone()
    for weight in model[0].weight, model[1].weight:
        nn.init.zeros_(weight)
    privacy = gs.Privacy(examples=100, lot_size=4, clip=3, noise=1e-4)
    report = gs.SGD(model, lr=1, privacy=privacy).minimize(model[0](torch.tensor([[1.0], [9.0]])))
    assert model[0].weight.item() == pytest.approx(-(1 + 3) / 4, abs=1e-3)
    assert model[1].weight.std().item() == pytest.approx(1e-4 * 3 / 4, rel=0.02)  # though unused
    assert report.tensors["1.weight"].norm == pytest.approx(model[1].weight.norm().item())
    assert torch.equal(model[1].bias, frozen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_noise_is_gaussian_and_independent(dtype):
    noise = torch.zeros(2**20, dtype=dtype)
    Stream(1, "noise", 1).add_noise(noise, 2)
    noise = noise.double() / 2
    assert scipy.stats.kstest(noise, "norm").pvalue > 0.01
    assert 40 < (noise.abs() > 4).sum() < 95  # 66 are expected
    for lag in 1, 2**15, 2**16:  # neighbours, the halves of a pair, and blocks
        for power in 1, 2:
            assert (
                torch.corrcoef(torch.stack([noise, noise.roll(lag)]) ** power)[0, 1].abs() < 0.005
            )


def test_the_series_agree_with_the_maths_library_far_into_the_tail():
    radii = torch.randint(2**63 - 1, (10_000,)) >> torch.randint(64, (10_000,))
    angles, values = torch.randint(-(2**31), 2**31, (10_000,)).int(), torch.zeros(20_000)
    gaussian.add_noise(values.numpy(), radii.numpy(), angles.numpy(), 1)
    uniform = ((radii >> 33).double() + ((radii & 0x7FFFFFFF).double() + 0.5) / 2**31) / 2**31
    radius, angle = (-2 * uniform.log()).sqrt(), angles.double() * math.pi / 2**32
    expected = torch.cat([radius * angle.sin(), radius * angle.cos() * (2 * (angles & 1) - 1)])
    torch.testing.assert_close(values.double(), expected, rtol=0, atol=3e-6)
    assert values.abs().max() > 9


def test_each_example_is_drawn_independently_at_the_rate():
    privacy = gs.Privacy(examples=40, lot_size=10, clip=1, noise=1, seed=1)
    drawn = torch.zeros(2000, 40)
    for row, lot in zip(drawn, privacy.lots(TensorDataset(torch.arange(40)), 2000, 3), strict=True):
        for (indices,) in lot:
            assert len(indices) <= 3
            row[indices] += 1
    assert drawn.max() == 1 and (drawn.mean(0) - 0.25).abs().max() < 0.04
    assert drawn.sum(1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.15)


def test_empty_lots_of_dicts_move_the_weights_and_are_charged():
    model, opt, privacy = setup(examples=10, lot_size=0.1, seed=3)
    batches = 0
    for lot in privacy.lots([{"x": x} for x in DATA[:10]], steps=50):
        before = model[0].weight.clone()
        for batch in lot:
            opt.backward(losses_of(model, batch["x"]))
            batches += 1
        opt.step()
        assert (model[0].weight != before).all()
    assert 0 < batches < 25 and privacy.epsilon(DELTA) == true_epsilon((0.01, 2, 50))


def test_only_a_seed_makes_runs_repeat():
    def weights(seed):
        model, *rest = setup(seed=seed, lot_size=40)
        state = torch.get_rng_state()
        train(model, *rest, steps=1)
        assert torch.equal(state, torch.get_rng_state())
        return model[0].weight

    assert torch.equal(weights(7), weights(7))
    assert not torch.equal(weights(None), weights(None))
    assert not torch.equal(weights(7), weights(7 + 2**64))


@pytest.mark.parametrize("rule", [rule for rule in CLASSES if rule is not gs.GlowAdam2])
def test_every_rule_resumes_bit_for_bit_in_half_precision_with_an_average(rule):
    build = partial(setup, torch.float16, rule, dict(average=0.9), seed=1)
    model, opt, privacy = build()
    train(model, opt, privacy, steps=2)
    weights, state = through_disk(snapshot(model, opt))
    train(model, opt, privacy, steps=4)
    resumed = build()
    resumed[0].load_state_dict(weights)
    resumed[1].load_state_dict(state)
    train(*resumed, steps=4)
    assert_identical(snapshot(*resumed[:2]), snapshot(model, opt))
    assert (resumed[1].report.updates, resumed[1].report.skips) == (4, 0)


# Accounting


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "low", "high"),
    [
        (0.0025, 1.3, 6000, 0.6, 0.7242),
        (0.04, 1.5, 2250, 6.75, 6.79),
        (2048 / 60_000, 2.15, 1160, 2.37, 2.39),
    ],
)
def test_published_figures(rate, noise, steps, low, high):
    assert low < gs.privacy.epsilon_for_noise(noise, DELTA, steps, rate) < high


def test_no_noise_gives_no_privacy():
    model, opt, privacy = setup(noise=0)
    assert privacy.epsilon(DELTA) == 0
    train(model, opt, privacy, steps=1)
    assert privacy.epsilon(DELTA) == math.inf


def test_tensors_and_players_on_one_lot_are_one_release():
    model, first, privacy = setup(per_tensor=True, noise=4)
    second = gs.SGD(gs.select(model, "0.weight"), privacy=privacy)
    for lot in privacy.lots(DATA, steps=5):
        for opt in first, second:
            for x in lot:
                opt.backward(losses_of(model, x))
            opt.step()
    assert privacy.epsilon(DELTA) == true_epsilon((0.25, 4 / math.sqrt(5), 5))


def test_a_step_with_no_lot_gets_no_credit_for_sampling():
    model, opt, privacy = setup(noise=8)
    train(model, opt, privacy, steps=2)
    opt.step()  # finds nothing, and costs nothing
    opt.minimize(losses_of(model, DATA[:5]))
    assert privacy.epsilon(DELTA) == true_epsilon((0.25, 8, 2), (1, 4, 1))


@pytest.mark.parametrize("epsilon", [0.1, 3, 100])
def test_calibration_never_overspends(epsilon):
    noise = gs.Privacy.for_budget(epsilon, DELTA, 100, examples=1000, lot_size=50, clip=1).noise
    assert 0.98 * epsilon < true_epsilon((0.05, noise, 100)).expected <= epsilon


@pytest.mark.parametrize("per_tensor", [False, True])
def test_a_budget_stops_training_before_anything_moves(per_tensor):
    privacy = gs.Privacy.for_budget(2, DELTA, 6, 40, 10, clip=1, per_tensor=per_tensor)
    model = mlp()
    opt = gs.Adam(model, privacy=privacy)
    train(model, opt, privacy, steps=6)
    before = snapshot(model, opt)
    with pytest.raises(RuntimeError, match="budget"):
        train(model, opt, privacy, steps=7)
    assert_identical(snapshot(model, opt), before)
    assert 1.99 < privacy.epsilon(DELTA) <= 2


def test_loading_never_lowers_what_was_spent_or_repeats_noise():
    model, opt, privacy = setup(seed=1, lot_size=40, noise=9)
    train(model, opt, privacy, steps=1)
    weights, state = snapshot(model, opt)
    train(model, opt, privacy, steps=2)
    second = model[0].weight.clone()
    model.load_state_dict(weights)
    opt.load_state_dict(state)
    train(model, opt, privacy, steps=3)
    assert (model[0].weight != second).all()
    assert privacy.epsilon(DELTA) == true_epsilon((1, 9, 3))

    other = setup(lot_size=40, noise=9)
    train(*other, steps=1)
    other[1].load_state_dict(opt.state_dict())
    assert other[2].epsilon(DELTA) == true_epsilon((1, 9, 4))


def test_the_ledger_survives_distributed_checkpoint_and_is_never_dropped():
    from torch.distributed.checkpoint.state_dict import (
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )

    model, opt, privacy = setup(rule=gs.Adam)
    train(model, opt, privacy, steps=3)
    resumed = setup(rule=gs.Adam)
    set_optimizer_state_dict(*resumed[:2], get_optimizer_state_dict(model, opt))
    assert resumed[2].epsilon(DELTA) == privacy.epsilon(DELTA) > 0
    with pytest.raises(ValueError, match="ledger would be lost"):
        gs.Adam(mlp()).load_state_dict(opt.state_dict())
    damaged = opt.state_dict()
    damaged["param_groups"][0]["gradstep"]["privacy"] = "{}"
    with pytest.raises(ValueError, match="ledger is damaged"):
        opt.load_state_dict(damaged)


def test_a_copy_spends_from_the_same_books():
    model, opt, privacy = setup()
    train(*copy.deepcopy((model, opt, privacy)), steps=2)
    assert privacy.epsilon(DELTA) == true_epsilon((0.25, 2, 2))


def test_neither_the_seed_nor_a_sum_without_noise_is_saved():
    seed = 987654321987654321
    model, opt, privacy = setup(seed=seed)
    opt.backward(losses_of(model, DATA))
    torch.save(opt.state_dict(), file := io.BytesIO())
    assert opt.state_dict()["state"] == {}
    with pytest.raises(RuntimeError, match="between backward and step"):
        pickle.dumps(opt)
    for saved in file.getvalue(), pickle.dumps(privacy), repr(privacy).encode():
        assert str(seed).encode() not in saved and seed.to_bytes(8, "little") not in saved


# Refusals


def half_a_lot(model, opt, batches):
    opt.backward(losses_of(model, batches[0]))


def real_and_fake_apart(model, opt, batches):
    for x in batches * 2:
        opt.backward(losses_of(model, x))


def plain_backward(model, opt, batches):
    losses_of(model, torch.cat(batches)).mean().backward()


def both_ways(model, opt, batches):
    plain_backward(model, opt, batches)
    opt.backward(losses_of(model, torch.cat(batches)))


@pytest.mark.parametrize("mistake", [half_a_lot, real_and_fake_apart, plain_backward, both_ways])
def test_a_step_that_does_not_match_its_lot_raises(mistake):
    model, opt, privacy = setup(lot_size=40)
    lots = privacy.lots(DATA, steps=2, batch_size=20)
    mistake(model, opt, list(next(lots)))
    before = snapshot(model, opt)
    with pytest.raises(RuntimeError, match=r"lot has 40 examples|did not pass through clipping"):
        opt.step()
    assert_identical(snapshot(model, opt), before)
    model.zero_grad()
    train(model, opt, privacy, steps=2)
    assert privacy.epsilon(DELTA) == true_epsilon((1, 2, 1))


def test_a_lot_must_be_read_and_stepped_before_the_next():
    model, opt, privacy = setup(lot_size=40)
    lots = privacy.lots(DATA, steps=3)
    first = next(lots)
    with pytest.raises(RuntimeError, match="batches were read"):
        opt.minimize(losses_of(model, DATA))
    opt.backward(losses_of(model, *first))
    next(lots)
    with pytest.raises(RuntimeError, match="another lot"):
        opt.step()
    with pytest.raises(RuntimeError, match="closed"):
        list(first)


@pytest.mark.parametrize(
    "losses",
    [
        lambda model: losses_of(model, DATA).mean()[None],
        lambda model: torch.cat([losses_of(model, DATA), losses_of(model, -DATA)]),
        lambda model: model(DATA).flatten(),
    ],
)
def test_with_no_lot_the_losses_must_number_the_models_rows(losses):
    model, opt, _ = setup()
    with pytest.raises(RuntimeError, match="given 40 rows"):
        opt.minimize(losses(model))


MIXES = {
    "centring": lambda h: (h - h.mean(0)).square().sum(1),
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True)[:, 0],
    "contrast": lambda h: F.cross_entropy(h @ h.T, torch.arange(len(h)), reduction="none"),
    "the mean for all": lambda h: h.square().mean().expand(len(h)),
    "a single pair": lambda h: h.sum(1) + F.one_hot(torch.tensor(17), len(h)) * h[30, 0] * 1e-6,
}


@pytest.mark.parametrize("bad_example", [False, True])
@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
def test_examples_that_mix_are_refused(mix, bad_example):
    model, opt, _ = setup()
    opt.minimize(losses_of(model, DATA))
    x = DATA.clone()
    x[0] = math.nan if bad_example else 1
    with pytest.raises(RuntimeError, match="examples mix"):
        opt.backward(mix(model(x)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: torch.einsum("bi,oi->bo", x, model[0].weight),
        lambda model, x: (model[0].weight @ x.T).T,
        lambda model, x: x[:, :2] + model[0](x) @ model[2].weight.T,  # as LoRA starts
    ],
)
def test_mixing_is_seen_behind_any_product(forward):
    model, opt, _ = setup()
    nn.init.zeros_(model[2].weight)
    with pytest.raises(RuntimeError, match="examples mix"):
        opt.backward(MIXES["centring"](forward(model, DATA)))


TOKENS = DATA.view(8, 5, 4)
ENTRIES = {
    "a prompt": lambda m: torch.cat([m[0].weight[:2].expand(8, 2, 4), TOKENS], 1),
    "a class token": lambda m: torch.cat([m[0].weight[:1].repeat(8, 1, 1), TOKENS], 1),
    "positions from a buffer": lambda m: F.embedding(m.ids.expand(8, 5), m[0].weight) + TOKENS,
    "a table for each feature": lambda m: m[0].weight[
        torch.arange(4), TOKENS.argmax(2)[:, :4, None]
    ],
    "a bias alone": lambda m: F.linear(
        TOKENS.clone().requires_grad_(), m[0].weight.detach(), m[0].bias
    ),
}


@pytest.mark.parametrize("enter", ENTRIES.values(), ids=ENTRIES)
def test_mixing_is_seen_wherever_the_data_first_meets_a_weight(enter):
    model, opt, _ = setup()
    model.register_buffer("ids", torch.arange(5))
    with pytest.raises(RuntimeError, match="examples mix"):
        opt.backward(MIXES["contrast"](enter(model).tanh().mean(1)))


def test_mixing_is_seen_behind_a_head_of_zeros():
    model, opt, _ = setup()
    nn.init.zeros_(model[2].weight)
    with pytest.raises(RuntimeError, match="examples mix"):
        opt.backward(model[2]((h := model[0](DATA)) - h.mean(0)).sum(1))
    assert not model[2].weight.any()


@pytest.mark.parametrize(
    "pairs",
    [
        lambda h, same: (h @ h.T * same).sum(1),
        lambda h, same: ((h[:, None] * h[None]).sum(2) * same).sum(1),
        lambda h, same: (h[None] * same[..., None]).sum((1, 2)),
    ],
)
def test_a_loss_over_pairs_is_watched_while_no_labels_agree(pairs):
    model, opt, _ = setup()
    opt.minimize(pairs(model(DATA), torch.eye(40)))
    labels = torch.arange(40) // 2
    with pytest.raises(RuntimeError, match="examples mix"):
        opt.backward(pairs(model(DATA), labels[:, None] == labels))


def test_a_matrix_that_starts_as_the_identity_is_watched():
    model, opt, _ = setup()
    opt.minimize((torch.eye(40) @ model(DATA)).sum(1))
    with pytest.raises(RuntimeError, match="examples mix"):
        opt.backward(((torch.eye(40) + 0.1) @ model(DATA)).sum(1))


def test_an_empty_lot_cannot_be_passed_over():
    model, opt, privacy = setup(lot_size=0.5, seed=1)
    with pytest.raises(RuntimeError, match="empty lot"):
        for lot in privacy.lots(DATA, steps=50):
            for x in lot:
                opt.minimize(losses_of(model, x))


def test_a_state_saved_between_two_releases_is_not_charged_twice():
    model, opt, privacy = setup(lot_size=40)
    for (x,) in privacy.lots(DATA, steps=3):
        opt.minimize(losses_of(model, x))
        saved = opt.state_dict()
        opt.minimize(losses_of(model, x))
    opt.load_state_dict(saved)
    assert privacy.epsilon(DELTA) == true_epsilon((1, 2 / math.sqrt(2), 3))


def test_mixing_that_starts_later_is_refused():
    model, opt, _ = setup()

    def losses(share, dim):
        h = model(DATA)
        return (h - share * h.mean(dim, keepdim=True).expand_as(h)).square().sum(1)

    for share, dim in (0.5, 1), (0.0, 0):
        opt.minimize(losses(torch.tensor(share), dim))
    with pytest.raises(RuntimeError, match="examples mix"):
        opt.backward(losses(torch.tensor(0.5), 0))


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(2).requires_grad_(False).eval(),
        nn.InstanceNorm1d(2, track_running_stats=True),
        nn.Embedding(2, 2, max_norm=1),
        nn.Embedding(2, 2, scale_grad_by_freq=True),
    ],
)
def test_layers_that_learn_from_the_batch_are_refused(layer):
    model = nn.ModuleDict({"other": layer, "head": nn.Linear(2, 2)})
    with pytest.raises(ValueError, match="other"):
        gs.SGD(gs.select(model, "head"), privacy=gs.Privacy(10, 1, 1, 1))


REFUSED = {
    "weight or count": lambda m, opt, p: opt.backward(losses_of(m, DATA), weight=40),
    "no weight": lambda m, opt, p: opt.backward(losses_of(m, DATA), count=False),
    "one loss per example": lambda m, opt, p: opt.backward(losses_of(m, DATA).mean()),
    "reaches none": lambda m, opt, p: opt.backward(losses_of(mlp(), DATA)),
    "no gradients": lambda m, opt, p: opt.gradients(),
    "no apply": lambda m, opt, p: opt.apply({}),
    "dynamic": lambda m, opt, p: gs.SGD(m, privacy=p, loss_scale=gs.DynamicScale()),
    "GlowAdam2": lambda m, opt, p: gs.GlowAdam2(m, privacy=p),
    "pass a module": lambda m, opt, p: gs.SGD(m.parameters(), privacy=p),
    "has 39 examples": lambda m, opt, p: p.lots(DATA[1:], 1),
    "lot_size": lambda m, opt, p: gs.Privacy(10, 11, 1, 1),
    "delta": lambda m, opt, p: p.epsilon(0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        REFUSED[message](*setup())


@pytest.mark.parametrize(
    "make",
    [
        gs.SGD,
        lambda m: torch.optim.SGD(m.parameters()),
        lambda m: gs.SGD(m, privacy=gs.Privacy(9, 1, 1, 1)),
    ],
)
def test_no_other_optimizer_steps_a_private_parameter(make):
    model, opt, _ = setup()
    other = make(model[2])
    with pytest.raises(RuntimeError, match=r"2\.weight is trained privately"):
        other.step()
    del opt
    gc.collect()
    other.step()
    assert not model._forward_hooks and not model[0]._forward_pre_hooks


@pytest.mark.parametrize("loss_scale", ["auto", 4])
def test_the_reported_scale_does_not_show_an_empty_lot(loss_scale):
    model, privacy = nn.Linear(1, 1), gs.Privacy(10, 0.7, clip=1, noise=1, seed=3)
    opt, scales = gs.SGD(model, privacy=privacy, loss_scale=loss_scale), []
    for lot in privacy.lots(torch.randn(10, 1), steps=6):
        for x in lot:
            with torch.autocast("cpu", torch.float16):
                opt.backward(model(x)[:, 0].float())
        opt.step()
        scales.append((lot._size > 0, opt.report.loss_scale))
    assert not scales[0][0] and set(scales) == {(False, scales[0][1]), (True, scales[0][1])}
