"""Threads and Ctrl-C: a step is whole, or not there at all."""

import signal
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from support import vector

import gradstep as gs

pytestmark = pytest.mark.threaded


@pytest.mark.parametrize("way", ["minimize", "apply", "step"])
def test_threads_may_share_an_optimizer(way):
    weights = [torch.nn.Parameter(torch.zeros(size)) for size in (3, 200_000)]
    opt = gs.SGD(weights, lr=1, average=0.5)

    def work(thread):
        for _ in range(60):
            if way == "minimize":
                opt.minimize(sum(w.sum() for w in weights))
            elif way == "apply":
                opt.apply({str(i): torch.ones_like(w) for i, w in enumerate(weights)})
            else:
                opt.backward(sum(w.sum() for w in weights), weight=1)
                opt.step()
            thread or opt.state_dict()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    # Two threads' calls of backward may make one step.
    assert opt.updates == 240 or (way == "step" and opt.updates >= 60)
    assert all((w == -opt.updates).all() for w in weights)


@pytest.mark.parametrize(
    ("rule", "backend"), [("Lion", "numba"), ("Lion", "eager"), ("LAMB", "numba")]
)
def test_ctrl_c_never_parts_the_counts_from_the_weights(rule, backend):
    a, b, random = vector(0.0), vector(0.0, 0.0, dtype=torch.float64), Random(0)
    opt = gs.optimizer(rule, [a, b], lr=1, weight_decay=0, backend=backend)
    gradients = {"0": torch.ones_like(a), "1": torch.ones_like(b)}
    opt.apply(gradients)
    earlier = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(400):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                for _ in range(1000):
                    opt.apply(gradients)
            assert torch.is_grad_enabled()
            counts = [opt.updates, *(entry["step"].item() for entry in opt.state.values())]
            assert [round(-a.item()), round(-b[0].item()), *counts] == [opt.updates] * 5
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
        signal.signal(signal.SIGINT, handler)
