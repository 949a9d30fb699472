"""The report, and event files as TensorBoard reads them."""

import math
import pickle

import pytest
import torch
from support import linear_loss, mlp, random_gradients, vector
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import gradstep as gs


def test_the_report_describes_unscaled_gradients_and_stays(backend):
    model = nn.ParameterDict({"big": torch.zeros(40_000).half(), "idle": vector(0.0)})
    opt = gs.SGD(model, clip_norm=1, loss_scale=8, backend=backend)
    (g,) = random_gradients([model["big"]])
    report = opt.minimize(linear_loss([model["big"]], [g]))
    opt.minimize(model["big"].sum() * math.inf)
    tensor, g = report.tensors["big"], g.double().abs()
    assert list(report.tensors) == ["big"]
    expected = [x.item() for x in (g.norm(), g.mean(), g.max())]
    assert [tensor.norm, tensor.mean_abs, tensor.max_abs] == pytest.approx(expected)
    values = report.applied, report.updates, report.skips, report.grad_norm, report.loss_scale
    assert values == (True, 1, 0, tensor.norm, 8)
    assert list(map(type, (*values, tensor.norm))) == [bool, int, int, float, float, float]


def read(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


def test_event_files(tmp_path):
    model = nn.ModuleDict({"norm": nn.Linear(50, 3), "plain": nn.LayerNorm(3)})
    summaries = gs.TensorBoard(tmp_path, every=2)
    opt = gs.SGD(model, lr=lambda n: n / 8, loss_scale=16, clip_norm=1, summaries=summaries)
    gradients = random_gradients(model.parameters())
    for factor in 1, math.nan, 1, 1, 1, 1:
        opt.minimize(factor * linear_loss(model.parameters(), gradients))

    events = read(tmp_path)
    scalars = {
        tag.removeprefix("gradstep/"): {event.step: event.value for event in events.Scalars(tag)}
        for tag in events.Tags()["scalars"]
    }
    weight, bias = gradients[0].abs(), gradients[1].abs()
    steady = {
        "grad_norm": opt.report.grad_norm,
        "loss_scale": 16,
        "skips": 1,
        "mean_abs/norm.weight": weight.mean().item(),
        "mean_abs/norm.bias": bias.mean().item(),
    }
    assert scalars.pop("lr") == {2: 1 / 8, 4: 3 / 8}
    assert scalars == {tag: pytest.approx({2: x, 4: x}) for tag, x in steady.items()}
    assert events.Tags()["histograms"] == ["gradstep/abs/norm.weight", "gradstep/abs/norm.bias"]
    histogram = events.Histograms("gradstep/abs/norm.weight")[1].histogram_value
    assert (histogram.min, histogram.max, histogram.num) == (weight.min(), weight.max(), 150)
    assert histogram.sum == pytest.approx(weight.sum().item())
    assert histogram.bucket == weight.histc(64, 0, weight.max()).tolist()


def test_players_that_share_a_writer_keep_their_tags_apart(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        summaries = gs.TensorBoard(writer, every=1, name="gan", normalisation=True)
        for size in 1, 2:
            model = mlp(norm=True)
            gs.SGD(model, summaries=summaries).apply({"1.bias": torch.full((8,), 1.0 * size)})
    events = read(tmp_path)
    assert [events.Scalars(f"{name}/mean_abs/1.bias")[0].value for name in ("gan", "gan_2")] == [
        1,
        2,
    ]


@pytest.mark.parametrize("given", [str, SummaryWriter])
def test_a_pickled_optimizer_writes_on_under_its_tags(tmp_path, given):
    w = vector(0.0)
    opt = gs.SGD([w], summaries=gs.TensorBoard(given(tmp_path), every=1))
    opt.minimize(w.sum())
    w, opt = pickle.loads(pickle.dumps((w, opt)))
    opt.minimize(w.sum())
    events = EventAccumulator(str(tmp_path)).Reload()
    assert sorted(each.step for each in events.Scalars("gradstep/grad_norm")) == [1, 2]
