"""Gradients that other streams have made, with streams that only write down what they are told."""

from unittest import mock

import pytest
import torch
from replica_support import GLOO
from support import mlp

import gradstep as gs
from gradstep.distributed.all_reduce import streams
from gradstep.distributed.all_reduce.buckets import Bucket


class Stream:
    current = []

    def __init__(self):
        self.made, self.awaited = [], []  # gradients

    def __enter__(self):
        self.current.append(self)

    def __exit__(self, *error):
        self.current.pop()

    def record_event(self):
        return list(self.made)

    def wait_event(self, event):
        self.awaited += event


@pytest.mark.parametrize("size", [2])
@pytest.mark.parametrize("layer", [0, 2])
def test_a_gradient_of_another_stream_is_awaited_and_kept_until_it_is_packed(size, layer):
    model, caller, side, kept, packed = mlp(), Stream(), Stream(), [], []
    opt = gs.SGD(model, replicas=gs.AllReduce(**GLOO))

    def switch_to(stream):
        def hook(parameter):
            Stream.current[:] = [stream]
            stream.made.append(parameter.grad.clone())

        return hook

    def pack(self, terms, original=Bucket.pack):
        assert Stream.current[-1] is caller
        for gradient in (terms[0][0][row] for row in self.rows):
            if any(torch.equal(gradient, x) for x in side.made):
                assert any(torch.equal(gradient, x) for x in caller.awaited)
                assert any(torch.equal(gradient, x) for x, stream in kept if stream is caller)
                packed.append(gradient)
        return original(self, terms)

    for i in 0, 2:
        for parameter in model[i].parameters():
            parameter.register_post_accumulate_grad_hook(switch_to(side if i == layer else caller))
    with (
        caller,
        mock.patch.object(streams, "current_stream", lambda _: Stream.current[-1]),
        mock.patch.object(torch.Tensor, "record_stream", lambda *pair: kept.append(pair)),
        mock.patch.object(Bucket, "pack", pack),
    ):
        opt.minimize(model(torch.randn(3, 4)).square().sum())
    assert len(packed) == len(kept) == 2
