"""`compact=True`: state in 8 bits."""

import copy
from pathlib import Path

import pytest
import torch
from support import CLASSES, HALVES, assert_identical, snapshot, through_disk
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradstep as gs

FIXTURE = Path(__file__).parents[1] / "data" / "checkpoint-format-2.pt"
SETTINGS = {"SGD": dict(momentum=0.9), "RMSprop": dict(momentum=0.9), "Adam": dict(amsgrad=True)}


def layers(dtype=torch.float32):
    """Rows of whole blocks, a last block that is not full, and a bias that stays wide."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 17), nn.Linear(17, 259, bias=False)).to(dtype)


def train(model, opt, steps, first=0):
    for step in range(first, first + steps):
        random = torch.Generator("cpu").manual_seed(step)
        noise = (torch.randn(p.shape, generator=random, device="cpu") for p in model.parameters())
        named = zip(model.named_parameters(), noise, strict=True)
        assert opt.apply({name: (x + 0.3).to(p) for (name, p), x in named}).applied


def flat(model):
    return torch.cat([p.detach().double().flatten() for p in model.parameters()])


def masters(model, opt):
    """As a wide optimizer reads them from this one's checkpoint."""
    model = copy.deepcopy(model)
    (wide := gs.SGD(model)).load_state_dict(opt.state_dict())
    wide.apply({name: torch.zeros_like(p) for name, p in model.named_parameters()})
    return [wide.state[p]["master"] for p in model.parameters()]


def state_bytes(opt):
    return sum(x.nbytes for entry in opt.state.values() for x in entry.values())


@pytest.mark.parametrize(("kind", "most"), [(gs.AdamW, 7.1), (gs.Muon, 6.1)])
def test_bytes_for_each_parameter(kind, most):
    model = nn.Sequential(nn.Linear(96, 288, bias=False)).bfloat16()
    train(model, opt := kind(model, compact=True), 1)
    assert 2 + 2 + state_bytes(opt) / model[0].weight.numel() < most


@pytest.mark.parametrize("size", [1, 1e-4, 1e-8])
@pytest.mark.parametrize(("spread", "most"), [(1, 0.02), (100, 0.04)])
@pytest.mark.parametrize("drift", [0, 0.3, 3])
def test_it_follows_the_wide_path(size, spread, most, drift):
    sizes, direction = size * spread ** -torch.rand(8192), drift * torch.randn(8192)
    wide, compact = (nn.Parameter(torch.zeros(8192)) for _ in range(2))
    optimizers = [gs.AdamW([wide], eps=1e-12), gs.AdamW([compact], eps=1e-12, compact=True)]
    for noise in torch.randn(300, 8192):
        for opt in optimizers:
            opt.apply({"0": sizes * (direction + noise)})
    assert 0 < (compact - wide).norm() / wide.norm() < most


def test_a_second_moment_decays_by_less_than_a_code_in_a_step():
    w, sizes = nn.Parameter(torch.zeros(4096)), 100 ** -torch.rand(4096)
    opt = gs.RMSprop([w], alpha=0.999, compact=True)
    opt.apply({"0": sizes * 1000**0.5})
    sizes[1::2] = 0
    for _ in range(1000):
        opt.apply({"0": sizes})
    (wide := gs.RMSprop([w])).load_state_dict(opt.state_dict())
    assert opt.state[w]["square_avg"].dtype is torch.uint8
    torch.manual_seed(0)
    found = wide.state[w]["square_avg"] / (100 ** -torch.rand(4096)) ** 2
    means = [found[::2].mean().item(), found[1::2].mean().item()]
    assert means == pytest.approx([1, 0.999**1000], rel=0.04)  # which is one code


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_rule_stays_near_its_wide_self(kind):
    found = []
    for compact in False, True:
        model = layers()
        model[0].bias = None
        start, settings = flat(model), SETTINGS.get(kind.__name__, {})
        train(model, kind(model, compact=compact, **settings), 8)
        found.append(flat(model) - start)
    # A sign turns with the least rounding.
    assert (found[1] - found[0]).norm() / found[0].norm() < (0.06 if kind is gs.Lion else 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES, torch.float64], ids=str)
def test_back_ends_agree_and_skips_and_resumes_are_exact(dtype, backend):
    def build(backend):
        model = layers(dtype)
        return model, gs.AdamW(model, average=0.5, clip_norm=1e9, compact=True, backend=backend)

    (model, opt), (resumed, resumed_opt) = build(backend), build(backend)
    train(model, opt, 2)
    weights, before = snapshot(model, opt)
    assert not opt.apply({"1.weight": torch.full_like(model[1].weight, torch.nan)}).applied
    assert_identical((model.state_dict(), opt.state_dict()["state"]), (weights, before["state"]))
    resumed_opt.load_state_dict(through_disk(opt.state_dict()))
    resumed.load_state_dict(weights)
    train(model, opt, 1, first=2)
    train(resumed, resumed_opt, 1, first=2)
    assert_identical(snapshot(model, opt), snapshot(resumed, resumed_opt))
    other, other_opt = build("eager")
    train(other, other_opt, 3)
    assert (flat(model) - flat(other)).norm() < 1e-3 * (flat(model) - flat(layers(dtype))).norm()
    for ours, theirs in zip(opt.state.values(), other_opt.state.values(), strict=True):
        torch.testing.assert_close(ours["exp_avg_sq"], theirs["exp_avg_sq"], rtol=0, atol=1)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_updates_too_small_for_the_weight_add_up(dtype):
    w, tick = nn.Parameter(torch.ones(4096, dtype=dtype)), torch.finfo(dtype).eps / 32
    opt = gs.SGD([w], lr=tick, compact=True)
    for _ in range(96):
        opt.apply({"0": -torch.ones_like(w)})
    assert opt.state[w]["master"].dtype is torch.int8 and (w == 1 + 96 * tick).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_writes_from_outside_are_honoured(dtype):
    model = layers(dtype)
    train(model, opt := gs.AdamW(model, compact=True), 2)
    written = torch.tensor([0, -0.0, 1, -2, 1e-7, 60000, 0.3]).repeat(629).view(259, 17).to(dtype)
    model[1].weight.data.copy_(written)
    opt.param_groups[0]["lr"] = 0
    train(model, opt, 1)
    assert torch.equal(model[1].weight, written)


@pytest.mark.parametrize("compact", [(True, True), (True, False), (False, True)], ids=str)
def test_players_share_one_master(compact):
    w = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    players = [gs.SGD([w], lr=2**-11, compact=each) for each in compact]
    for opt in players * 8:
        opt.apply({"0": -torch.ones_like(w)})
    first, second = (opt.state[w]["master"] for opt in players)
    assert first is second and (first.dtype is torch.int8) == all(compact)
    assert (w == 1 + 2**-7).all()


@pytest.mark.parametrize("saved_by", [False, True], ids=["wide", "compact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_checkpoint_loads_into_the_other_kind(dtype, saved_by):
    model, other = layers(dtype), layers(dtype)
    train(model, opt := gs.AdamW(model, lr=0.01, compact=saved_by), 5)
    (other_opt := gs.AdamW(other, compact=not saved_by)).load_state_dict(
        through_disk(opt.state_dict())
    )
    assert other_opt.state[other[1].weight]["exp_avg"].is_floating_point() == saved_by
    other.load_state_dict(model.state_dict())
    start = flat(model)
    train(model, opt, 5, first=5)
    train(other, other_opt, 5, first=5)
    assert (flat(other) - flat(model)).norm() < 0.02 * (flat(model) - start).norm()


def test_masters_survive_both_conversions():
    model = layers(torch.bfloat16)
    train(model, opt := gs.SGD(model), 3)
    (compact := gs.SGD(copy.deepcopy(model), compact=True)).load_state_dict(opt.state_dict())
    exact = [opt.state[p]["master"] for p in model.parameters()]
    torch.testing.assert_close(masters(model, compact), exact, rtol=2**-15, atol=0)


def test_the_second_format_opens():
    saved, model = torch.load(FIXTURE, weights_only=True), layers(torch.bfloat16)
    opt = gs.AdamW(model, compact=True)
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["optimizer"])
    assert_identical([*opt.state.values()], [*saved["optimizer"]["state"].values()])
    assert opt.apply(saved["gradients"]).applied
    torch.testing.assert_close(dict(model.state_dict()), dict(saved["next"]), rtol=0, atol=1e-6)


def test_state_follows_its_weight_to_another_layout_and_dtype():
    found = []
    for moves in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(20, 30, 3)).to(memory_format=torch.channels_last)
        start, opt = flat(model), gs.AdamW(model, compact=True)
        train(model, opt, 3)
        saved = through_disk(opt.state_dict())
        if moves:
            model.double().to(memory_format=torch.contiguous_format)
        train(model, opt, 3, first=3)
        opt.load_state_dict(saved)
        train(model, opt, 3, first=6)
        found.append(flat(model) - start)
    assert (found[1] - found[0]).norm() < 0.02 * found[0].norm()


class WideBytes(TorchDispatchMode):
    """The most that were alive at once, in float32 tensors that were made inside."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = not any(each.alias_info for each in function._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and result.dtype is torch.float32:
            storage = result.untyped_storage()
            self.storages[torch.multiprocessing.reductions.StorageWeakRef(storage)] = (
                storage.nbytes()
            )
            self.storages = {ref: size for ref, size in self.storages.items() if not ref.expired()}
            self.peak = max(self.peak, sum(self.storages.values()))
        return result


def test_no_wide_copy_of_the_model_exists_in_a_step_a_save_or_a_load():
    model = nn.Sequential(*(nn.Linear(64, 128, bias=False) for _ in range(80))).bfloat16()
    train(model, wide := gs.AdamW(model), 1)
    wide, gradients = (
        wide.state_dict(),
        {n: torch.ones_like(p) for n, p in model.named_parameters()},
    )
    model = copy.deepcopy(model)
    with WideBytes() as seen:
        opt = gs.AdamW(model, compact=True)
        opt.apply(gradients)
        opt.load_state_dict(through_disk(opt.state_dict()))
        opt.load_state_dict(wide)
        opt.apply(gradients)
    assert 0 < seen.peak < 4 * len(flat(model)) / 4


def test_a_users_rule_says_what_its_state_holds():
    def annotated(w, g, m: gs.ops.Signed, v: gs.ops.Square, *, lr):
        m, v = 0.9 * m + 0.1 * g, 0.9 * v + 0.1 * g * g
        return w - lr * m / gs.ops.sqrt(v), m, v

    def bare(w, g, m, *, lr):
        return w - lr * m, g

    kinds = [type("Own", (gs.Optimizer,), {"rule": rule}) for rule in (annotated, bare)]
    train(model := layers(), opt := kinds[0](model, dict(lr=0.1), compact=True), 2)
    entry = opt.state[model[0].weight]
    assert (entry["m"].dtype, entry["v"].dtype) == (torch.int8, torch.uint8)
    with pytest.raises(ValueError, match=r"annotate m .*gs.ops.Signed"):
        kinds[1](model, dict(lr=0.1), compact=True)


def test_a_table_with_sparse_gradients_keeps_its_moments_wide():
    table = nn.Embedding(512, 16, sparse=True).bfloat16()
    opt, before = gs.SparseAdam(table, lr=0.1, compact=True), table.weight.clone()
    for row in 3, 5:
        opt.minimize(table(torch.tensor([row])).float().sum())
    assert opt.state[table.weight]["master"].dtype is torch.int8
    assert (table.weight != before).any(1).nonzero().flatten().tolist() == [3, 5]


def test_momentum_does_not_stick_beside_a_steady_neighbour():
    w, gradient = nn.Parameter(torch.zeros(4096)), torch.rand(4096) + 0.5
    opt = gs.Lion([w], lr=1, compact=True)
    for step in range(800):
        gradient[1::2] *= -0.1 if step == 200 else 1
        before = w.detach().clone()
        opt.apply({"0": gradient})
    assert torch.equal(before - w, gradient.sign())


@pytest.mark.parametrize("edit", [torch.Tensor.float, lambda x: torch.zeros(x.shape)])
def test_codes_that_were_taken_for_values_raise(edit):
    train(model := layers(), opt := gs.AdamW(model, compact=True), 1)
    entry = opt.state[model[0].weight]
    entry["exp_avg_sq"] = edit(entry["exp_avg_sq"])
    with pytest.raises(RuntimeError, match=r"exp_avg_sq of 0\.weight was replaced"):
        train(model, opt, 1)
    del opt.state[model[0].weight]
    train(model, opt, 1)


def test_torch_does_not_take_the_codes_for_moments():
    w = nn.Parameter(torch.ones(64, 64))
    ours, theirs = gs.AdamW([w], compact=True), torch.optim.AdamW([w])
    ours.minimize(w.sum())
    theirs.load_state_dict(ours.state_dict())
    w.sum().backward()
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()
