"""The small model, the data and the comparisons that the tests in this folder share."""

import torch
import torch.nn.functional as F
from torch import nn


def make_model(dtype=torch.float32, seed=0):
    """Over two ranks, 5 rows split unevenly, and 1 row leaves a rank with nothing."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(8, 4, generator=generator)
    return x, x.sum(1, keepdim=True).sin()


def loss_of(model, step, rows=slice(None)):
    x, y = batch(step)
    output = model(x[rows].to(next(model.parameters()).dtype))
    return F.mse_loss(output.float(), y[rows].float())


def by_grad(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def by_minimize(optimizer, loss):
    optimizer.minimize(loss)


def train(model, optimizer, steps, way=by_grad, rows=slice(None)):
    for step in steps:
        way(optimizer, loss_of(model, step, rows))


def whole(tensor):
    """A copy, gathered if it is sharded."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).clone()


def weights(model):
    return [whole(parameter) for parameter in model.parameters()]


def snapshot(model, optimizer):
    """All that decides how a run goes on."""
    saved = optimizer.state_dict()
    state = {i: {k: whole(v) for k, v in entry.items()} for i, entry in saved["state"].items()}
    # torch.distributed.checkpoint may turn the tuple `betas` into a list.
    groups = [group | {"betas": list(group.get("betas", ()))} for group in saved["param_groups"]]
    return [weights(model), state], groups


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_run(actual, expected):
    """Of two snapshots."""
    assert_equal(actual[0], expected[0])
    assert actual[1] == expected[1], f"{actual[1]} != {expected[1]}"
