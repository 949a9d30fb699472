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
        (["gen"], "norm", "'norm' matches nothing"),
        (["gen"], "gen", "empty"),
    ],
)
def test_refusals(model, patterns, exclude, message):
    with pytest.raises(ValueError, match=message):
        gs.select(model, *patterns, exclude=exclude)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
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
