"""The reference for private gradients: a loop over examples, in float64."""

import copy
import warnings
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradstep as gs
from gradstep.kernels.element import upcast
from gradstep.privacy.per_example import recurrent
from gradstep.privacy.per_example.clipping import Bound, Clipper
from gradstep.privacy.per_example.graph import Graph

SEED = 2**64 + 1  # the least that protects


def example_gradients(model, losses_of, *batch):
    """For each example, the gradient of each trainable tensor, from a forward pass of its own."""
    model = copy.deepcopy(model).double()
    batch = [x.double() if x.is_floating_point() else x for x in batch]
    weights = [p for p in model.parameters() if p.requires_grad]
    for i in range(len(batch[0])):
        loss = losses_of(model, *(x[i : i + 1] for x in batch)).sum()
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        yield [gradient.to_dense() for gradient in gradients]


def norm(tensors):
    return torch.cat([x.flatten() for x in tensors]).norm()


def clipped_sum(examples, clip, per_tensor=False):
    clipped = [
        [g * (clip / norm([g] if per_tensor else example)).clamp(max=1) for g in example]
        for example in examples
        if norm(example).isfinite()
    ]
    return [sum(gradients) for gradients in zip(*clipped, strict=True)]


class Engine:
    """Clips losses with no lot and no check, and remembers their graphs as an optimizer does."""

    def __init__(self, model, clip, per_tensor=False, scale=1.0):
        self.model, self.bound, self.clipper = model, Bound(clip, per_tensor, scale), Clipper()
        recurrent.unfuse(model, owner=self)

    def sum_of(self, losses):
        weights = [p for p in self.model.parameters() if p.requires_grad]
        graph = Graph(upcast(losses) * self.bound.scale, weights)
        batch_layout = self.clipper.survey(graph, [self.model])
        totals = {i: upcast(torch.zeros(p.shape, dtype=p.dtype)) for i, p in enumerate(weights)}
        clipped = self.clipper.clip(graph, batch_layout, self.bound, retain_graph=False)
        clipped.add_to(totals)
        self.slow = clipped.slow
        return [total.double() for total in totals.values()]


class Recorder(gs.Optimizer):
    """Leaves the weights alone, and keeps a step's sum. Each lot holds all the examples."""

    def rule(w, g, last, *, lr):
        return w, g

    def __init__(self, model, examples, clip, per_tensor=False, **options):
        privacy = gs.Privacy(examples, examples, clip, noise=0, per_tensor=per_tensor)
        super().__init__(model, {"lr": 0}, privacy=privacy, **options)

    def sum_of(self, function, dataset, form="minimize", **options):
        for lot in self.privacy.loader(dataset, **options):
            FORMS[form](self, function, lot)
        weights = [p for p in self.param_groups[0]["params"] if p.requires_grad]
        return [self.state[p]["last"].double() * len(dataset) for p in weights]


def loop_over(opt, function, lot):
    for batch in lot:
        opt.backward(function(batch))
    opt.step()


FORMS = {"minimize": lambda opt, function, lot: opt.minimize(function, lot=lot), "loop": loop_over}


def private_sum(model, losses_of, *batch, clip=0.5, per_tensor=False, **options):
    """Of one step through the public interface."""
    opt = Recorder(model, len(batch[0]), clip, per_tensor, **options)
    return opt.sum_of(lambda parts: losses_of(model, *parts), TensorDataset(*batch))


def assert_near(found, expected, tolerance=1e-5):
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        allowed = tolerance * (b.norm() + 1e-2 * norm(expected))
        assert (a.cpu() - b.cpu()).norm() <= allowed.cpu(), f"tensor {i}"


@contextmanager
def slow_path(expected):
    """Checks that the general path warns once, or that it is not taken."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum("no fast path" in str(each.message) for each in caught) == expected


def check_against_loop(
    model, losses_of, *batch, slow=False, per_tensor=False, tolerance=1e-5, with_checks=True
):
    """With a bound that clips about half. Later batches go by what the first one's probe found."""
    examples = list(example_gradients(model, losses_of, *batch))
    clip = torch.stack([norm(example) for example in examples]).nanmedian().item()
    clip /= len(examples[0]) ** 0.5 if per_tensor else 1
    if with_checks:
        with slow_path(slow):
            found = private_sum(model, losses_of, *batch, clip=clip, per_tensor=per_tensor)
        assert_near(found, clipped_sum(examples, clip, per_tensor), tolerance)
    engine, size = Engine(model, clip, per_tensor), len(examples)
    for part in slice(size), slice(1, size), slice(size - 2, size), slice(1):
        found = engine.sum_of(losses_of(model, *(x[part] for x in batch)))
        if expected := clipped_sum(examples[part], clip, per_tensor):
            assert_near(found, expected, tolerance)
        else:
            assert norm(found) == 0
        assert slow or len(examples[part]) == 1 or not engine.slow


class Net(nn.Module):
    def __init__(self, function=None, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *x):
        return self.function(self, *x)
