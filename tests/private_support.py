"""The reference for private gradients: a loop over examples, in float64."""

import copy
import warnings
from contextlib import contextmanager

import torch

import gradstep as gs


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


class Recorder(gs.Optimizer):
    """Leaves the weights alone, and keeps the step's final gradient."""

    def rule(w, g, gradient, *, lr):
        return w, g

    def __init__(self, model, clip, per_tensor=False, **options):
        privacy = gs.Privacy(1000, 1, clip, noise=0, per_tensor=per_tensor)
        super().__init__(model, {"lr": 0}, privacy=privacy, **options)

    def sum_of(self, losses):
        self.minimize(losses)
        weights = [p for p in self.param_groups[0]["params"] if p.requires_grad]
        return [self.state[p]["gradient"].to(torch.float64, copy=True) for p in weights]


def assert_near(found, expected, tolerance=1e-5):
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert (a - b).norm() <= tolerance * (b.norm() + 1e-2 * norm(expected)), f"tensor {i}"


@contextmanager
def slow_path(expected):
    """Checks that the general path warns once, or that it is not taken."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum("no fast path" in str(each.message) for each in caught) == expected


def check_against_loop(model, losses_of, *batch, slow=False, per_tensor=False, tolerance=1e-5):
    """With a bound that clips about half. Later batches go by what the first one's probe found."""
    examples = list(example_gradients(model, losses_of, *batch))
    clip = torch.stack([norm(example) for example in examples]).nanmedian().item()
    clip /= len(examples[0]) ** 0.5 if per_tensor else 1
    opt, size = Recorder(model, clip, per_tensor), len(examples)
    with slow_path(slow):
        for part in slice(size), slice(1, size), slice(size - 2, size), slice(1):
            found = opt.sum_of(losses_of(model, *(x[part] for x in batch)))
            if expected := clipped_sum(examples[part], clip, per_tensor):
                assert_near(found, expected, tolerance)
            else:
                assert norm(found) == 0
