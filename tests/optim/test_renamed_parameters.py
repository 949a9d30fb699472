"""Whatever a model's own load accepts, its optimizer's state follows."""

import copy
from collections import OrderedDict

import pytest
import torch
from support import assert_identical, loss_of, mlp, through_disk
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import gradstep as gs

X = torch.linspace(-1, 1, 20).view(5, 4)


def pair(*names):
    return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names))


def trained(model, params=None):
    opt = gs.Adam(params or model, lr=0.1)
    opt.minimize(loss_of(model, X))
    return opt


def assert_goes_on_alike(model, opt, twin, resumed, model_first=True):
    weights, state = through_disk((model.state_dict(), opt.state_dict()))
    loads = [lambda: twin.load_state_dict(weights), lambda: resumed.load_state_dict(state)]
    for load in loads if model_first else loads[::-1]:
        load()
    for _ in range(2):
        opt.minimize(loss_of(model, X))
        resumed.minimize(loss_of(twin, X))
    assert_identical(twin(X), model(X))


def wrap(model):
    model[0] = nn.Sequential(OrderedDict(base_layer=model[0]))


CHANGES = {
    "pruned": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
    "parametrized": lambda m: parametrize.register_parametrization(m[0], "weight", nn.Tanh()),
    "wrapped": wrap,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("built_first", [False, True])
def test_a_layer_that_changed_in_mid_run(change, built_first):
    model, twin = mlp(), mlp()
    opt, early = trained(model), gs.Adam(twin)
    change(model)
    change(twin)
    assert_goes_on_alike(model, opt, twin, early if built_first else gs.Adam(twin), False)


def test_pruning_that_was_made_permanent():
    model, twin = mlp(), mlp()
    prune.l1_unstructured(model[0], "weight", 0.5)
    opt = trained(model)
    prune.remove(model[0], "weight")
    assert_goes_on_alike(model, opt, twin, gs.Adam(twin))


@pytest.mark.parametrize("params", [lambda m: m, nn.Module.parameters, lambda m: [*m.parameters()]])
@pytest.mark.parametrize("model_first", [False, True])
def test_groups_in_another_order(params, model_first):
    model, twin = pair("a", "b"), pair("a", "b")
    opt = trained(model, [{"params": params(model.a), "lr": 0.5}, {"params": params(model.b)}])
    resumed = gs.Adam([{"params": params(twin.b)}, {"params": params(twin.a)}])
    assert_goes_on_alike(model, opt, twin, resumed, model_first)


def test_namesakes_in_no_model_are_told_apart_by_their_weights():
    a, b = nn.Linear(4, 4), nn.Linear(4, 4)
    opt = gs.Adam([{"params": a}, {"params": b, "lr": 0.5}])
    opt.minimize(b(a(X)).square().sum())
    c, d = copy.deepcopy((a, b))
    resumed = gs.Adam([{"params": d}, {"params": c}])
    resumed.load_state_dict(through_disk(opt.state_dict()))
    assert_identical(resumed.state[c.weight], opt.state[a.weight])
    assert resumed.param_groups[0]["lr"] == 0.5


class Renamed(nn.Sequential):
    def _load_from_state_dict(self, state, *rest):
        for key in [key for key in state if key.startswith("old.")]:
            state[key.replace("old", "new")] = state.pop(key)
        super()._load_from_state_dict(state, *rest)


def test_a_model_that_renames_keys_as_it_loads():
    model, twin = pair("old", "b"), Renamed(OrderedDict(pair("new", "b").named_children()))
    assert_goes_on_alike(model, trained(model), twin, gs.Adam(twin), model_first=False)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_resumes_as_the_new_one():
    model, twin = mlp(), mlp()
    nn.utils.weight_norm(model[0])
    parametrizations.weight_norm(twin[0])
    assert_goes_on_alike(model, trained(model), twin, gs.Adam(twin))


def test_a_tied_weight_under_its_other_name():
    model, twin = pair("a", "b"), pair("a", "b")
    model.b.weight, twin.b.weight = model.a.weight, twin.a.weight
    opt, resumed = (
        trained(model, gs.select(model, "a.weight")),
        gs.Adam(gs.select(twin, "b.weight")),
    )
    assert_goes_on_alike(model, opt, twin, resumed)


def test_parameters_that_the_user_never_named_go_by_position_as_in_torch():
    model, twin = pair("a", "b"), pair("c", "b")
    opt, resumed = trained(model, model.parameters()), gs.Adam(twin.parameters())
    resumed.load_state_dict(opt.state_dict())
    assert_identical(resumed.state[twin.c.bias], opt.state[model.a.bias])


def test_the_other_players_state_is_refused():
    model = pair("gen", "disc")
    opt = trained(model, gs.select(model, "gen"))
    with pytest.raises(ValueError, match="other parameters"):
        gs.Adam(gs.select(model, "disc")).load_state_dict(opt.state_dict())


@pytest.mark.parametrize("model_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lazy_model(model_first, dtype):
    model, twin = (nn.Sequential(nn.LazyLinear(2, dtype=dtype)) for _ in range(2))
    opt, resumed = gs.Adam(model, average=0.5), gs.Adam(twin)
    resumed.load_state_dict(through_disk(opt.state_dict()))
    opt.minimize(loss_of(model, X))
    twin.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    assert_goes_on_alike(model, opt, twin, resumed, model_first)
    assert_identical(resumed.state_dict(), opt.state_dict())
