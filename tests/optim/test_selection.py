import pytest
import torch
from torch import nn

import gradstep as gs


@pytest.fixture
def model():
    def block():
        return nn.ModuleDict({"fc": nn.Linear(2, 2)})

    model = nn.ModuleDict({"gen": block(), "generic": nn.Linear(2, 2), "disc": block()})
    model.disc["gen"] = nn.Linear(2, 2, bias=False)
    model.disc.gen.weight = model.generic.weight
    return model


@pytest.mark.parametrize(
    ("patterns", "exclude", "names"),
    [
        (["gen"], (), "gen.fc.weight gen.fc.bias"),
        (["gen", "gen.*"], "*.bias", "gen.fc.weight"),
        (["gen*"], ["bias"], "gen.fc.weight generic.weight"),
        (["fc.bias"], (), "gen.fc.bias disc.fc.bias"),
        (["disc"], "disc.fc", "disc.gen.weight"),
        (["generic", "disc.gen"], (), "generic.weight generic.bias"),
        (["generic"], "disc", "generic.bias"),
        (["gen"], ["norm", nn.LayerNorm], "gen.fc.weight gen.fc.bias"),
        ([], "weight", "gen.fc.bias generic.bias disc.fc.bias"),
    ],
)
def test_patterns(model, patterns, exclude, names):
    opt = gs.SGD(gs.select(model, *patterns, exclude=exclude))
    assert opt.param_groups[0]["param_names"] == names.split()


@pytest.mark.parametrize(
    ("patterns", "exclude", "message"),
    [
        (["ge"], (), "'ge' matches nothing.*gen, generic, disc"),
        (["gen"], nn.Linear(1, 1), "no part of the model"),
        (["gen"], "gen", "empty"),
    ],
)
def test_refusals(model, patterns, exclude, message):
    with pytest.raises(ValueError, match=message):
        gs.select(model, *patterns, exclude=exclude)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_can_be_selected_from():
    model = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    report = gs.SGD(gs.select(model, "0")).minimize(model(torch.randn(3, 2)).sum())
    assert list(report.tensors) == ["0.weight", "0.bias"]


def test_groups_take_every_form(model):
    extra = nn.Parameter(torch.zeros(1))
    groups = [
        {"params": gs.select(model, "gen")},
        {"params": model.generic, "lr": 0},
        {"params": model.disc.fc.named_parameters()},
        {"params": [extra]},
    ]
    report = gs.SGD(groups, lr=1).minimize(sum(p.sum() for p in (*model.parameters(), extra)))
    names = "gen.fc.weight gen.fc.bias weight bias weight#2 bias#2 6"
    assert (list(report.tensors), extra.item()) == (names.split(), -1)


def residual_net():
    block = nn.ModuleDict({"conv1": nn.Conv2d(1, 1, 1, bias=False), "bn1": nn.BatchNorm2d(1)})
    net = nn.ModuleDict({"bn1": nn.BatchNorm2d(1), "layer": block})
    net.bias = nn.Parameter(torch.zeros(1))
    return net


@pytest.mark.parametrize("pattern", ["bn*", "b?1.weight", "bias"])
def test_a_pattern_that_matches_at_the_root_and_further_in_is_refused(pattern):
    with pytest.raises(ValueError, match="further in"):
        gs.select(residual_net(), pattern)
    with pytest.raises(ValueError, match="further in"):
        gs.select(residual_net(), exclude=pattern)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("bn1", "bn1.weight bn1.bias"),
        ("^bn*", "bn1.weight bn1.bias"),
        ("**.bias", "bias bn1.bias layer.bn1.bias"),
        (nn.BatchNorm2d, "bn1.weight bn1.bias layer.bn1.weight layer.bn1.bias"),
        ((nn.Conv2d, nn.Linear), "layer.conv1.weight"),
        (lambda name, p: p.ndim > 1 or name == "bias", "bias layer.conv1.weight"),
    ],
)
def test_a_pattern_and_its_exclusion_split_the_model(pattern, names):
    net = residual_net()
    assert list(gs.select(net, pattern).named) == names.split()
    rest = [name for name, _ in net.named_parameters() if name not in names.split()]
    assert list(gs.select(net, exclude=pattern).named) == rest


def test_a_module_is_a_pattern():
    net = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1)))
    assert list(gs.select(net, exclude=net[1]).named) == ["0.weight", "0.bias"]


@pytest.mark.filterwarnings("error")
def test_an_exclusion_may_match_nothing_but_a_likely_slip_is_pointed_out():
    assert len(gs.select(nn.Linear(1, 1, bias=False), exclude="bias")) == 1
    with pytest.warns(UserWarning, match="'bn' matches nothing.*'bn1'"):
        gs.select(residual_net(), exclude="bn")
