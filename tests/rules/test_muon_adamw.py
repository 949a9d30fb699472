"""Which parameters `MuonAdamW` gives to which rule, and what it does with them."""

import copy

import pytest
import torch
from reference_rules import orthogonalized
from rules.routed_models import MODELS, convolutions, holder, llama, mixtral, nanogpt, perceptron
from support import (
    assert_identical,
    assert_same_weights,
    loss_of,
    snapshot,
    take_bf16_out_of_torchs_muon,
    through_disk,
)
from torch import nn

import gradstep as gs


def given_to_muon(model, opt, stacked=(False, True)):
    groups = [g for g in opt.param_groups if g["rule"] == "Muon" and g["stacked"] in stacked]
    chosen = {p for group in groups for p in group["params"]}
    return {name for name, p in model.named_parameters() if p in chosen}


def hidden(model, others):
    return {name for name, p in gs.select(model, exclude=others).named.items() if p.ndim > 1}


@pytest.mark.parametrize("build", MODELS)
def test_routes_with_no_help(build):
    model, others = build()
    opt, expected = gs.MuonAdamW(model), hidden(model, others)
    assert given_to_muon(model, opt) == expected
    assert given_to_muon(model, opt, [True]) == {name for name in expected if "experts" in name}
    assert sum(len(group["params"]) for group in opt.param_groups) == len([*model.parameters()])


FORMS = {
    "parameters": lambda model: model.parameters(),
    "a list": lambda model: list(model.parameters()),
    "named": lambda model: model.named_parameters(),
    "a group each": lambda model: [{"params": p} for p in model.parameters()],
    "children": lambda model: [{"params": x.parameters()} for x in model.children()],
    "selections": lambda model: [{"params": gs.select(model, x)} for x in model.children()],
    "by decay": lambda model: [
        {"params": (p for p in model.parameters() if p.ndim > 1)},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0},
    ],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [llama, convolutions])
def test_the_form_of_the_parameters_changes_no_route(build, form):
    model, others = build()
    assert given_to_muon(model, gs.MuonAdamW(FORMS[form](model))) == hidden(model, others)


def test_a_group_that_joins_later_is_routed_as_part_of_its_model():
    model, others = convolutions()
    opt = gs.MuonAdamW(model.top, adamw="^2")
    opt.add_param_group({"params": model.features.parameters(), "lr": 0.5})
    assert given_to_muon(model, opt) == hidden(model, others)
    assert [group["lr"] for group in opt.param_groups] == [1e-3, 1e-3, 0.5, 0.5]


def test_each_player_has_its_own_output_layer():
    gan = holder(gen=perceptron(2, 4, 4, 3), disc=perceptron(3, 4, 2))
    for params in gan.gen, gs.select(gan, "gen"), list(gan.gen.parameters()):
        assert given_to_muon(gan, gs.MuonAdamW(params)) == {"gen.0.weight", "gen.2.weight"}
    assert given_to_muon(gan, gs.MuonAdamW(gs.select(gan, "gen.2"))) == {"gen.2.weight"}


def test_patterns_overrule():
    model = perceptron(4, 4, 4, 4)
    opt = gs.MuonAdamW(model, muon=["4", "2"], adamw=model[2])
    assert given_to_muon(model, opt) == {"0.weight", "4.weight"}
    with pytest.raises(ValueError, match="'haed' matches nothing"):
        gs.MuonAdamW(model, adamw="haed")


def test_patterns_reach_several_models_and_loose_tensors():
    a, b = holder(first=perceptron(4, 4, 4)), holder(second=perceptron(4, 4, 4))
    loose = [(name, torch.ones(4, 4, requires_grad=True)) for name in ("u", "v", "pos_embed")]
    opt = gs.MuonAdamW([a, b, *loose], muon="first", adamw=["second", "u"])
    assert opt.param_groups[0]["param_names"] == ["first.0.weight", "first.2.weight", "v"]


def test_a_group_that_names_another_rule_is_left_whole():
    model = perceptron(4, 4, 4, 4)
    groups = [
        {"params": model[:3], "rule": "MuonAdamW"},
        {"params": model[4].parameters(), "rule": "SGD", "lr": 0.5},
    ]
    opt = gs.MuonAdamW(groups)
    assert [(group["rule"], len(group["params"])) for group in opt.param_groups] == [
        ("Muon", 2),
        ("AdamW", 2),
        ("SGD", 2),
    ]


def test_printing_shows_what_went_where():
    _, muon, adamw = str(gs.MuonAdamW(nanogpt()[0])).split("Parameter Group")
    assert "rule: Muon" in muon and "h.0.qkv.weight" in muon and "wte" not in muon
    assert "rule: AdamW" in adamw and "wte.weight" in adamw


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (lambda: nn.LazyLinear(3), "run the model once"),
        (lambda: nn.ReLU(), "empty"),
        (lambda: [{"params": perceptron(2, 2, 2), "momentum": 1}], "momentum"),
        (lambda: [{"lr": 1}], "'params'"),
        (lambda: [{"params": nn.Linear(2, 2), "clip_norm": 1}], "whole optimizer"),
    ],
)
def test_what_cannot_be_routed_is_refused(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.MuonAdamW(params())


def test_muon_alone_refuses_a_vector_and_says_what_to_use():
    with pytest.raises(ValueError, match=r"bias has shape \(2,\).*MuonAdamW"):
        gs.Muon(nn.Linear(2, 2))


def test_each_expert_is_orthogonalized_alone():
    model = mixtral()[0].double()
    opt = gs.MuonAdamW(model, lr=1, weight_decay=0, backend="eager")
    name, w = next((n, p) for n, p in model.named_parameters() if p.ndim == 3)
    before, g = w.detach().clone(), torch.randn_like(w)
    g[1] *= 1e-6
    g[2] = 0  # which no token has reached
    opt.apply({name: g})
    expected = torch.stack([orthogonalized(x, 1e-30) for x in g]) * 0.2 * max(g.shape) ** 0.5
    torch.testing.assert_close(before - w, expected)


def test_equals_torchs_two_optimizers_under_a_scheduler(monkeypatch):
    """OneCycleLR moves AdamW's first beta, and leaves Muon's momentum."""
    take_bf16_out_of_torchs_muon(monkeypatch)
    ours = perceptron(4, 6, 5, 3).double()
    theirs, matrices = copy.deepcopy(ours), ["0.weight", "2.weight"]
    opts = [
        gs.MuonAdamW(ours, weight_decay=0.2),
        torch.optim.AdamW(gs.select(theirs, exclude=matrices), weight_decay=0.2),
        torch.optim.Muon(
            gs.select(theirs, matrices), weight_decay=0.2, adjust_lr_fn="match_rms_adamw"
        ),
    ]
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=8, cycle_momentum=i < 2)
        for i, opt in enumerate(opts)
    ]
    for x in torch.randn(7, 16, 4):
        for model in ours, theirs:
            model.zero_grad()
            loss_of(model, x).backward()
        for part in *opts, *schedulers:
            part.step()
    assert_same_weights(ours, theirs, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("clip_norm", "size"), [(1e-9, 1), (None, 1e-12), (None, 1e-24)])
def test_a_strong_clip_or_a_tiny_loss_does_not_shrink_muons_update(clip_norm, size):
    plain, g = perceptron(4, 6, 3), torch.randn(6, 4)
    model = copy.deepcopy(plain)
    gs.MuonAdamW(plain, lr=0.1).apply({"0.weight": g})
    gs.MuonAdamW(model, lr=0.1, clip_norm=clip_norm).apply({"0.weight": g * size})
    assert_same_weights(model, plain)


def test_a_language_model_learns_and_resumes_exactly():
    tokens = torch.randint(12, (4, 6))

    def start(form=lambda model: model):
        model = mixtral()[0]
        return model, gs.MuonAdamW(form(model), lr=lambda n: 0.03 / (1 + n / 9), clip_norm=1)

    def train(model, opt):
        losses = []
        for _ in range(5):
            opt.minimize(loss := model(tokens, labels=tokens).loss)
            losses.append(loss.item())
        return losses

    run, resumed = start(), start(lambda model: list(model.parameters()))
    first = train(*run)[0]
    for part, state in zip(resumed, through_disk(snapshot(*run)), strict=True):
        part.load_state_dict(state)
    copied = copy.deepcopy(run)
    assert train(*run) == train(*resumed) == (losses := train(*copied))
    assert losses[-1] < 0.8 * first
    assert_identical(snapshot(*run), snapshot(*resumed))
