"""Private steps on an accelerator, and the memory that a large model's would take there."""

import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import stand_in
import torch
import torch.nn.functional as F
from private_support import Net, Recorder, assert_near, clipped_sum, example_gradients, slow_path
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradstep.privacy import randomness
from gradstep.privacy.per_example.batch_layout import BatchLayout
from gradstep.privacy.per_example.clipping import Bound, Clipper
from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.privacy.per_example.row_layout import Layout
from gradstep.privacy.randomness import Stream

PIECE = 2**16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_device_makes_the_same_noise_as_the_host(accelerator, dtype, monkeypatch):
    monkeypatch.setattr(randomness, "_UPLOAD", 2 * PIECE)
    host = torch.ones(3 * PIECE + 18, dtype=dtype)
    device = host.to(accelerator)
    for values in host, device:
        Stream(1, "noise", 1).add_noise(values, 2)
    torch.testing.assert_close(device.cpu(), host, rtol=0, atol=2e-3)
    assert (device.cpu() - host).std() < 1e-5


@pytest.mark.stand_in
def test_noise_is_uploaded_without_waiting_and_only_two_blocks_ahead(accelerator, monkeypatch):
    monkeypatch.setattr(randomness, "_UPLOAD", PIECE)
    for blocks, expected in (2, 0), (5, 3):
        values = torch.zeros(blocks * PIECE, device=accelerator)
        with stand_in.waits() as waits, stand_in.without_float64():
            Stream(None, "noise", 1).add_noise(values, 1)
        assert len(waits) == expected and all("Event.synchronize" in wait for wait in waits)


def last_states(m, x):
    """Only the cell's state of the last step counts, and not its output."""
    outputs, (_, cell) = m.lstm(x)
    return torch.cat([m.norm(m.gru(outputs[:, :-1])[0]).sum(1), cell[0]], 1)


def text(m, x):
    tokens = x.argmax(2)
    return m.act(F.linear(m.words(tokens) + m.bags(tokens)[:, None], m.words.weight)).flatten(1)


MODELS = {
    "cells": lambda: Net(
        last_states,
        lstm=nn.LSTM(4, 3, batch_first=True),
        gru=nn.GRU(3, 3, batch_first=True),
        norm=nn.RMSNorm(3, eps=1e-6),
    ),
    "tables": lambda: Net(
        text, words=nn.Embedding(4, 3), bags=nn.EmbeddingBag(4, 3), act=nn.PReLU()
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_fused_nodes_and_tables_keep_their_fast_paths_with_no_float64(accelerator, name):
    def losses_of(model, x):
        return model(x).sin().sum(1)

    model, x = MODELS[name](), torch.randn(3, 2, 4)
    expected = clipped_sum(example_gradients(model, losses_of, x), 0.5)
    as_on_mps = stand_in.without_float64() if accelerator == stand_in.NAME else nullcontext()
    opt = Recorder(model.to(accelerator), len(x), 0.5)
    with slow_path(False), as_on_mps:
        for lot in opt.privacy.loader(x.to(accelerator)):
            opt.minimize(partial(losses_of, model), lot=lot)
    found = [len(x) * opt.state[p]["last"].cpu() for p in model.parameters()]
    assert_near(found, expected, 1e-4)


class Memory(TorchDispatchMode):
    """Counts the bytes of meta tensors, and makes up answers where their values are asked for."""

    def __init__(self):
        super().__init__()
        self.held, self.peak, self._seen = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense" and args[0].is_meta:
            return True  # that all is finite
        if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        if name == "nonzero":
            return torch.zeros(0, 1, dtype=torch.long)
        if name == "_unique2":  # no token repeats
            return args[0].flatten(), args[0], args[0]
        result = operation(*args, **kwargs)
        for x in result if isinstance(result, tuple | list) else [result]:
            is_new = isinstance(x, torch.Tensor) and not operation.is_view and name[-1] != "_"
            if is_new and (storage := x.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change):
        self.held += change
        self.peak = max(self.peak, self.held)


class Block(nn.Module):
    """Llama 3.2 1B's weights. A gate stands in for attention, which has none of its own."""

    def __init__(self):
        super().__init__()
        sizes = dict(q=2048, k=512, v=512, out=2048, gate=8192, up=8192)
        self.layers = nn.ModuleDict({k: nn.Linear(2048, n, False) for k, n in sizes.items()})
        self.down = nn.Linear(8192, 2048, False)
        self.gains = nn.ParameterList(torch.ones(2048) for _ in range(2))

    def forward(self, x):
        q, k, v, out, gate, up = self.layers.values()
        h = x * self.gains[0]
        x = x + out(q(h) * (k(h) * v(h)).repeat(1, 1, 4))
        h = x * self.gains[1]
        return x + self.down(F.silu(gate(h)) * up(h))


def test_clipping_a_llama_of_a_billion_weights_takes_under_10_gb():
    """At a batch of 16 and 1024 tokens, beyond what the forward pass has left in memory."""
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(128_256, 2048), *(Block() for _ in range(16)))
        weights, tokens = list(model.bfloat16().parameters()), torch.zeros(16, 1024).long()
        totals = {i: torch.zeros(weight.shape) for i, weight in enumerate(weights)}
    assert sum(map(torch.numel, weights)) > 1.2e9
    graph = Graph(F.linear(model(tokens), weights[0]).sin().sum((1, 2)), weights)
    rows = {i: graph.shape(Edge(i, 0))[0] for i in range(len(graph.nodes))}
    layout = BatchLayout(16, layouts={i: Layout(0, 1, n // 16) for i, n in rows.items()})
    with Memory() as memory:
        clipped = Clipper().clip(graph, layout, Bound(1, False, 1), retain_graph=False)
        clipped.add_to(totals)
    assert not clipped.slow
    assert 4e9 < memory.peak < 10e9  # the logits' gradient alone takes 4.2 GB
