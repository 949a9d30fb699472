import statistics
from random import Random

import pytest
import torch
from support import assert_identical, through_disk, vector

import gradstep as gs


def build(**options):
    w = vector(0.0)
    return w, gs.SGD([w], lr=1, **{"skip_spikes": 4} | options)


def feed(w, opt, norms):
    return [opt.minimize(norm * w.sum()).applied for norm in norms]


def norms(count, seed=0):
    random = Random(seed)
    return [random.choice([1] * 30 + [3, 50]) * random.randint(8, 16) / 8 for _ in range(count)]


@pytest.mark.parametrize("options", [{}, dict(loss_scale=64, clip_norm=0.1)], ids=str)
def test_it_skips_what_the_definition_says(options):
    given, expected = norms(400), []
    for i, norm in enumerate(given):
        recent = given[max(0, i - 128) : i]
        expected.append(i < 64 or norm <= statistics.mean(recent) + 4 * statistics.stdev(recent))
    assert feed(*build(**options), given) == expected
    assert 3 < expected.count(False) < 20


def test_the_report_tells_a_spike_from_a_nan_and_the_scale_stays(backend):
    w, opt = build(loss_scale=gs.DynamicScale(4), backend=backend)
    assert all(feed(w, opt, [0.1] * 64))
    before = w.item()
    spike, nan = (opt.minimize(norm * w.sum()) for norm in (9, torch.nan))
    assert (spike.applied, spike.spike, spike.grad_norm, spike.skips) == (False, True, 9, 1)
    assert (nan.applied, nan.spike, nan.loss_scale, nan.skips) == (False, False, 4, 2)
    assert w.item() == before and opt.updates == 64


def test_a_lasting_rise_becomes_the_new_level():
    w, opt = build()
    assert feed(w, opt, [1] * 128 + [100] * 20)[128:] == [False] * 8 + [True] * 12


def test_it_resumes_exactly():
    (w, opt), (resumed, resumed_opt) = build(), build(skip_spikes=None)
    feed(w, opt, norms(150))
    resumed.data.copy_(w)
    resumed_opt.load_state_dict(through_disk(opt.state_dict()))
    later = feed(w, opt, norms(60, seed=1))
    assert feed(resumed, resumed_opt, norms(60, seed=1)) == later and not all(later)
    assert_identical((w, opt.state_dict()), (resumed, resumed_opt.state_dict()))


@pytest.mark.parametrize("bad", [0, -1, True, "6"])
def test_it_takes_a_positive_number(bad):
    with pytest.raises((TypeError, ValueError), match="skip_spikes"):
        build(skip_spikes=bad)
