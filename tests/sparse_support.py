"""A table with sparse gradients, and what its steps allocate."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

RULES = ["SGD", "Adagrad", "SparseAdam"]
# Rows repeat, come back after a pause, and stay away.
TOKENS = [[1, 4, 1, 8], [4, 0, 4, 4], [2, 2, 7, 8], [1, 0, 8, 8]]


def table(rows=9, width=3, kind=nn.Embedding, seed=0):
    torch.manual_seed(seed)
    return kind(rows, width, sparse=True)


def loss_of(model, tokens):
    """A mean over the tokens. The rows of token 8 get a stored zero."""
    tokens = torch.tensor(tokens)
    rows = model(tokens[:, None]).flatten(1).float()
    return ((rows - 2).square().sum(1) * (tokens != 8)).mean()


def by_torch(name, model, batches=TOKENS, clip_norm=None):
    """Trains `model` with torch's optimizer, and returns its weight."""
    opt = getattr(torch.optim, name)(model.parameters(), lr=0.1)
    for tokens in batches:
        loss_of(model, tokens).backward()
        model.weight.grad = gradient = model.weight.grad.coalesce()
        if clip_norm is not None:
            gradient.values().mul_(min(1, clip_norm / gradient.values().norm()))
        opt.step()
        opt.zero_grad()
    return model.weight.detach()


class Allocations(TorchDispatchMode):
    """Finds the largest memory, in bytes, that an operation returns and was not given."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = set(_memories((args, kwargs)))
        result = function(*args, **kwargs or {})
        self.largest = max([self.largest, *(size for _, size in set(_memories(result)) - given)])
        return result


def _memories(values):
    for x in tree_leaves(values):
        if isinstance(x, torch.Tensor) and not x.is_meta:
            storage = (x._values() if x.is_sparse else x).untyped_storage()
            yield storage.data_ptr(), storage.nbytes()
