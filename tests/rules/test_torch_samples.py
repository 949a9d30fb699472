"""The namesakes, on the inputs with which torch tests its own optimizers."""

import copy
from unittest import mock

import pytest
import torch
from support import assert_same_weights, take_bf16_out_of_torchs_muon, through_disk
from torch import nn
from torch.utils._pytree import tree_map_only

import gradstep as gs

# The import would otherwise forbid all later tests to set a flag of `torch.backends`.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_optimizers import optim_db

every_namesake = pytest.mark.parametrize(
    "info", [info for info in optim_db if hasattr(gs, info.name)], ids=lambda info: info.name
)
# torch refuses these, and here they have a meaning.
ACCEPTED = {
    "invalid param type",  # one tensor, outside a list
    "a param group cannot have duplicate parameters",
    "all optimizer params should be with/without names",
    "all optimizer param groups should be with/without names.",
    "only support 2D parameters",  # Muon's, for a tensor shaped like a convolution
}


@pytest.fixture(autouse=True)
def _muon_without_bf16(monkeypatch):
    take_bf16_out_of_torchs_muon(monkeypatch)


def train(info, pairs, steps):
    """The second parameter, which is shaped like the first, sits out every third step."""
    for step in range(steps):
        gradients = [torch.randn_like(p) for p in pairs[0][0]]
        if info.only_supports_sparse_grads:
            gradients = [g.index_fill(0, torch.tensor(step % 2), 0).to_sparse(1) for g in gradients]
        for model, opt in pairs:
            for i, (p, gradient) in enumerate(zip(model, gradients, strict=True)):
                p.grad = None if i == step % 3 == 1 else gradient.clone()
            opt.step()


@every_namesake
def test_same_training_from_the_start_and_from_torchs_state(info):
    shapes = [(5, 3), (5, 3), (2, 6), *([] if info.name == "Muon" else [(4,), (2, 3, 4)])]
    for sample in info.optim_inputs_func(device="cpu"):
        print(sample.kwargs)  # which pytest shows if the test fails
        theirs = nn.ParameterList(torch.randn(shape, dtype=torch.float64) for shape in shapes)
        ours, kind = copy.deepcopy(theirs), getattr(gs, info.name)
        their_opt = info.optim_cls(theirs.parameters(), **copy.deepcopy(sample.kwargs))
        pairs = [(theirs, their_opt), (ours, kind(ours, **sample.kwargs, backend="eager"))]
        train(info, pairs, 4)
        heir = copy.deepcopy(theirs)
        kept = {
            key: sample.kwargs[key] for key in sample.kwargs.keys() & {"decoupled_weight_decay"}
        }
        pairs.append((heir, kind(heir, **kept, backend="eager")))
        pairs[-1][1].load_state_dict(through_disk(their_opt.state_dict()))
        train(info, pairs, 4)
        for model in ours, heir:  # torch keeps some of its scalars in float32
            assert_same_weights(model, theirs, rtol=0, atol=1e-6)


@every_namesake
def test_what_torch_refuses_is_refused(info):
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        sample = error.optimizer_error_input
        if sample.desc not in ACCEPTED:
            print(sample.desc)
            # A frozen parameter may be anything.
            params = tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, sample.params)
            with pytest.raises((TypeError, ValueError)):
                getattr(gs, info.name)(params, **sample.kwargs)
