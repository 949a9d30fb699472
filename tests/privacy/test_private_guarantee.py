"""Epsilon is true for what ran, or the library raises."""

import copy
import io
import math
import pickle
from functools import partial

import dp_accounting as dp
import pytest
import scipy.stats
import torch
from private_support import FORMS, SEED
from support import CLASSES, assert_identical, mlp, snapshot, through_disk
from torch import nn
from torch.utils.data import TensorDataset

import gradstep as gs
from gradstep.privacy import gaussian
from gradstep.privacy.randomness import Stream, box_muller

DELTA = 1e-5
DATA = torch.linspace(-9, 9, 160).sin().view(40, 4)


def losses_of(model, x):
    return model(x.to(model[0].weight.dtype)).float().square().sum(1)


def setup(dtype=torch.float32, rule=gs.SGD, options=(), **settings):
    torch.manual_seed(0)
    privacy = gs.Privacy(**dict(examples=40, lot_size=10, clip=1, noise=2) | settings)
    model = mlp(dtype)
    params = gs.select(model, "weight") if rule is gs.Muon else model
    return model, rule(params, privacy=privacy, **dict(options)), privacy


def train(model, opt, privacy, steps):
    for lot in privacy.lots(DATA, steps, batch_size=4):
        opt.minimize(partial(losses_of, model), lot=lot)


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
    privacy, x = gs.Privacy(5, lot_size=4, clip=3, noise=1e-4, seed=0), torch.tensor([[9.0]] * 5)
    x[0] = 1
    opt, lot = gs.SGD(model, lr=1, privacy=privacy), next(privacy.lots(x, steps=1))
    (drawn,) = lot
    report = opt.minimize(model[0], lot=lot)
    assert model[0].weight.item() == pytest.approx(-float(drawn.clamp(max=3).sum()) / 4, abs=1e-3)
    assert model[1].weight.std().item() == pytest.approx(1e-4 * 3 / 4, rel=0.02)  # though unused
    assert report.tensors["1.weight"].norm == pytest.approx(model[1].weight.norm().item())
    assert torch.equal(model[1].bias, frozen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.threaded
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
    on_a_device = box_muller(torch.cat([radii.view(torch.int32), angles])[None])[0]
    torch.testing.assert_close(on_a_device.double(), expected, rtol=0, atol=3e-6)


@pytest.mark.threaded
def test_the_number_of_threads_changes_no_bit_of_the_noise():
    def draw():
        stream, parts = Stream(1, "noise", 1), [torch.zeros(5 * 2**16 + 6), torch.zeros(10)]
        for part in parts:
            stream.add_noise(part, 1)
        return torch.cat(parts)

    threads, shared = torch.get_num_threads(), draw()
    torch.set_num_threads(1)
    alone = draw()
    torch.set_num_threads(threads)
    assert shared.equal(alone) and shared.all() and not shared[-10:].equal(shared[:10])


@pytest.mark.threaded
def test_an_error_on_a_thread_leaves_no_sum_without_noise(monkeypatch):
    monkeypatch.setattr(gaussian, "add_noise", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Stream(1, "noise", 1).add_noise(torch.zeros(2**18), 1)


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
    model, opt, privacy = setup(examples=10, lot_size=0.1, seed=SEED)
    batches = 0
    for lot in privacy.lots([{"x": x} for x in DATA[:10]], steps=50):
        before = model[0].weight.clone()
        for batch in lot:
            opt.backward(losses_of(model, batch["x"]))
            batches += 1
        opt.step()
        assert (model[0].weight != before).all()
    assert 0 < batches < 50 and privacy.epsilon(DELTA) == true_epsilon((0.01, 2, 50))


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


def test_clip_and_noise_can_change_in_mid_run_and_on_one_lot():
    model, opt, privacy = setup(noise=4, seed=SEED)
    train(model, opt, privacy, steps=2)
    privacy.clip, privacy.noise = 1e-3, 3
    for lot in privacy.lots(DATA, steps=3):
        norm = opt.minimize(partial(losses_of, model), lot=lot).grad_norm
        privacy.noise = 4
        opt.minimize(partial(losses_of, model), lot=lot)
    assert norm == pytest.approx(3e-3 * math.sqrt(58) / 10, rel=0.4)
    assert privacy.epsilon(DELTA) == true_epsilon((0.25, 4, 2), (0.25, 3 * 4 / 5, 1))
    resumed = setup(noise=4, seed=SEED)
    resumed[1].load_state_dict(opt.state_dict())
    assert (resumed[2].clip, resumed[2].noise) == (1e-3, 4)


def test_a_clip_that_changes_between_backward_and_step_raises():
    model, opt, privacy = setup(lot_size=40)
    for x in next(privacy.lots(DATA, 1)):
        opt.backward(losses_of(model, x))
    privacy.clip = 0.1
    with pytest.raises(RuntimeError, match="clip was changed"):
        opt.step()


def test_a_noise_schedule_is_charged_a_little_more_than_exactly():
    model, opt, privacy = setup()
    noises = torch.linspace(9, 8, 40).tolist()
    for privacy.noise, lot in zip(noises, privacy.lots(DATA, 40), strict=True):  # noqa: B020
        opt.minimize(partial(losses_of, model), lot=lot)
    exact = true_epsilon(*((0.25, noise, 1) for noise in noises)).expected
    assert exact <= privacy.epsilon(DELTA) < 1.03 * exact


def test_a_seed_that_can_be_guessed_claims_no_privacy():
    """Case 45."""
    model, opt, privacy = setup(seed=2**64 - 1)
    train(model, opt, privacy, steps=1)
    resumed = setup()
    resumed[1].load_state_dict(opt.state_dict())
    assert privacy.epsilon(DELTA) == resumed[2].epsilon(DELTA) == math.inf
    with pytest.raises(ValueError, match=r"secrets\.randbits"):
        gs.Privacy.for_budget(3, DELTA, 10, 40, 10, clip=1, seed=42)


def test_a_second_privacy_on_the_same_parameters_is_charged_on_top():
    """Case 46."""
    model, opt, privacy = setup(seed=SEED)
    train(model, opt, privacy, steps=3)
    opt = gs.SGD(model, privacy=(privacy := gs.Privacy(40, 10, 1, noise=2, seed=SEED)))
    with pytest.raises(RuntimeError, match="same noise"):
        train(model, opt, privacy, steps=2)
    opt = gs.SGD(model, privacy=(privacy := gs.Privacy(40, 10, 1, noise=3)))
    train(model, opt, privacy, steps=2)
    assert privacy.epsilon(DELTA) == true_epsilon((0.25, 2, 3), (0.25, 3, 2))


@pytest.mark.parametrize("seed", [None, SEED])
def test_a_resume_on_the_same_parameters_is_charged_once(seed):
    model, opt, privacy = setup(seed=seed)
    train(model, opt, privacy, steps=3)
    saved = opt.state_dict()
    opt = gs.SGD(model, privacy=(privacy := gs.Privacy(40, 10, 1, noise=2, seed=seed)))
    opt.load_state_dict(saved)
    train(model, opt, privacy, steps=5)
    assert privacy.epsilon(DELTA) == true_epsilon((0.25, 2, 5))


def test_another_run_of_equal_length_is_charged_on_top_and_a_common_past_once():
    """Case 46."""
    first, second, fork = setup(), setup(), setup()
    train(*first, steps=2), train(*second, steps=2)
    fork[1].load_state_dict(first[1].state_dict())
    train(*first, steps=3), train(*fork, steps=3)
    for other, steps in (fork, 4), (second, 6), (second, 6):
        first[1].load_state_dict(other[1].state_dict())
        assert first[2].epsilon(DELTA) == true_epsilon((0.25, 2, steps))


def test_a_ledger_with_no_names_of_runs_loads():
    model, opt, privacy = setup()
    saved = opt.state_dict()
    ledger = '{"releases": [[0.25, 2.0, 3]], "lots": 3, "draws": 3}'
    saved["param_groups"][0]["gradstep"]["privacy"] = ledger
    opt.load_state_dict(saved)
    train(model, opt, privacy, steps=5)
    opt.load_state_dict(saved)
    assert privacy.epsilon(DELTA) == true_epsilon((0.25, 2, 5))


@pytest.mark.parametrize(("epsilon", "lot_size"), [(0.1, 50), (3, 50), (100, 1000)])
def test_calibration_never_overspends(epsilon, lot_size):
    noise = gs.Privacy.for_budget(epsilon, DELTA, 100, 1000, lot_size, clip=1).noise
    assert 0.98 * epsilon < true_epsilon((lot_size / 1000, noise, 100)).expected <= epsilon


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
    model, opt, privacy = setup(seed=SEED, lot_size=40, noise=9)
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
    seed = 987654321987654321987654321
    model, opt, privacy = setup(seed=seed)
    for x in next(privacy.lots(DATA, 1)):
        opt.backward(losses_of(model, x))
    torch.save(opt.state_dict(), file := io.BytesIO())
    assert opt.state_dict()["state"] == {}
    with pytest.raises(RuntimeError, match="between backward and step"):
        pickle.dumps(opt)
    for saved in file.getvalue(), pickle.dumps(privacy), repr(privacy).encode():
        assert str(seed).encode() not in saved and seed.to_bytes(12, "little") not in saved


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
    opt.minimize(partial(losses_of, model), lot=first)
    next(lots)
    with pytest.raises(RuntimeError, match="closed"):
        list(first)
    with pytest.raises(RuntimeError, match="closed"):
        opt.minimize(partial(losses_of, model), lot=first)


def test_a_private_step_needs_a_lot():
    """Case 48."""
    model, opt, privacy = setup()
    for steps in 0, 1:
        train(model, opt, privacy, steps)
        for call in opt.step, lambda: opt.minimize(losses_of(model, DATA)):
            with pytest.raises(RuntimeError, match="needs a lot"):
                call()
    assert opt.updates == 1


@pytest.mark.parametrize("bad_lot", [0, 1, 3])
@pytest.mark.parametrize("skips_early", [False, True])
@pytest.mark.parametrize("one_loop", [False, True])
def test_a_lot_that_closes_with_no_release_raises(bad_lot, skips_early, one_loop):
    """Case 43."""
    model, opt, privacy = setup()
    lots = privacy.lots(DATA, steps=4)
    if skips_early and not (one_loop or bad_lot):  # which is a look at a lot before training
        bad_lot = 2
    with pytest.raises(RuntimeError, match="passed over with no step"):
        for number in range(5):
            lot = next(lots if one_loop else privacy.lots(DATA, steps=5))
            for x in () if skips_early and number == bad_lot else lot:
                opt.backward(losses_of(model, x))
            opt.zero_grad() if number == bad_lot else opt.step()
    assert opt.updates == bad_lot


def test_lots_in_each_epoch_raise_and_a_finished_run_resumes_quietly():
    """Case 47."""
    model, opt, privacy = setup()
    train(model, opt, privacy, steps=2)
    with pytest.raises(RuntimeError, match=r"privacy\.loader"):
        privacy.lots(DATA, steps=2)
    for run in setup(), (model, opt, privacy):
        run[1].load_state_dict(opt.state_dict())
        train(*run, steps=2)
        assert run[1].updates == 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_the_same_lots_in_epochs(form, workers):
    (model, opt, privacy), unbroken = (setup(lot_size=12, seed=SEED) for _ in range(2))
    loader = privacy.loader(DATA, batch_size=4, num_workers=workers)
    assert len(loader) == 4
    for epoch in 1, 2:
        for lot in loader:
            FORMS[form](opt, partial(losses_of, model), lot)
        assert opt.updates == 4 * epoch
    train(*unbroken, steps=8)
    assert_identical(snapshot(model, opt), snapshot(*unbroken[:2]))


def test_workers_load_the_batches_and_unread_ones_reach_no_other_lot():
    def lots(workers, collate):
        return gs.Privacy(40, 10, 1, 1, seed=1).loader(range(40), 3, collate, workers)

    def in_worker(examples):
        return examples, torch.utils.data.get_worker_info() is not None

    expected = [(next(iter(lot)), True) for lot in lots(0, list)]
    assert [next(iter(lot)) for lot in lots(2, in_worker)] == expected


def test_an_empty_lot_cannot_be_passed_over():
    model, opt, privacy = setup(lot_size=0.5, seed=1)
    with pytest.raises(RuntimeError, match="passed over with no step"):
        for lot in privacy.lots(DATA, steps=50):
            if list(lot):
                opt.minimize(partial(losses_of, model), lot=lot)


def test_a_state_saved_between_two_releases_is_not_charged_twice():
    model, opt, privacy = setup(lot_size=40)
    for lot in privacy.lots(DATA, steps=3):
        opt.minimize(partial(losses_of, model), lot=lot)
        saved = opt.state_dict()
        opt.minimize(partial(losses_of, model), lot=lot)
    opt.load_state_dict(saved)
    assert privacy.epsilon(DELTA) == true_epsilon((1, 2 / math.sqrt(2), 3))


class Spread(gs.Optimizer):
    def rule(w, g, seen, *, lr, spread):
        return w - lr * g, spread


REFUSED = {
    "weight or count": lambda m, opt, p: opt.backward(losses_of(m, DATA), weight=40),
    "no weight": lambda m, opt, p: opt.backward(losses_of(m, DATA), count=False),
    "one loss per example": lambda m, opt, p: opt.backward(losses_of(m, DATA).mean()),
    "reaches none": lambda m, opt, p: opt.backward(losses_of(mlp(), DATA)),
    "no gradients": lambda m, opt, p: opt.gradients(),
    "no apply": lambda m, opt, p: opt.apply({}),
    "dynamic": lambda m, opt, p: gs.SGD(m, privacy=p, loss_scale=gs.DynamicScale()),
    "GlowAdam2": lambda m, opt, p: gs.GlowAdam2(m, privacy=p),
    "Spread reads spread": lambda m, opt, p: Spread(m, {"lr": 1}, privacy=p),  # case 49
    "for private training": lambda m, opt, p: gs.SGD(mlp()).minimize(m, lot=[]),
    "takes a function": lambda m, opt, p: opt.minimize(losses_of(m, DATA), lot=[]),
    "noise must be": lambda m, opt, p: setattr(p, "noise", -1),
    "has 39 examples": lambda m, opt, p: p.lots(DATA[1:], 1),
    "lot_size": lambda m, opt, p: gs.Privacy(10, 11, 1, 1),
    "delta": lambda m, opt, p: p.epsilon(0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    model, opt, privacy = setup()
    next(privacy.lots(DATA, 1))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        REFUSED[message](model, opt, privacy)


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
    if isinstance(other, gs.Optimizer) and other.privacy:
        other.minimize(lambda x: losses_of(model, x), lot=next(other.privacy.lots(DATA[:9], 1)))
    else:
        other.step()


@pytest.mark.parametrize("loss_scale", ["auto", 4])
def test_the_reported_scale_does_not_show_an_empty_lot(loss_scale):
    model, privacy = nn.Linear(1, 1), gs.Privacy(10, 0.7, clip=1, noise=1, seed=3)
    opt, scales = gs.SGD(model, privacy=privacy, loss_scale=loss_scale), []
    for lot in privacy.lots(torch.randn(10, 1), steps=6):
        for x in lot:
            with torch.autocast("cpu", torch.float16):
                opt.backward(model(x)[:, 0].float())
        opt.step()
        scales.append((bool(list(lot)), opt.report.loss_scale))
    assert not scales[0][0] and set(scales) == {(False, scales[0][1]), (True, scales[0][1])}


def test_a_seeded_run_cannot_go_back_on_the_same_parameters():
    model, opt, privacy = setup(seed=SEED)
    train(model, opt, privacy, steps=1)
    saved = opt.state_dict()
    train(model, opt, privacy, steps=3)
    opt = gs.SGD(model, privacy=(privacy := gs.Privacy(40, 10, 1, noise=2, seed=SEED)))
    opt.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="same noise"):
        train(model, opt, privacy, steps=2)
