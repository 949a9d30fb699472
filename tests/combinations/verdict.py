"""Holds what a run showed against what the mathematics expects."""

from itertools import chain

import pytest
import torch
from float64_run import expect
from scenario import STEPS
from support import HALVES, ROUNDING, assert_identical


def check_with_resume(scenario, train):
    """`train(resume)` returns what `check` takes. A resume must change no bit of it."""
    resumed = train(True)
    check(scenario, resumed)
    assert_identical(resumed, train(False))


def check(scenario, results):
    """`results` has what `Run.train` returned in each process."""
    print(scenario)  # which pytest shows if the test fails
    seen, shares = zip(*results, strict=True)
    assert_identical(seen[1:], seen[:-1])
    lots = [sorted(chain(*parts)) for parts in zip(*shares, strict=True)]
    assert all(len(set(lot)) == len(lot) for lot in lots), "an example was drawn twice"
    seen, expected = seen[0], expect(scenario, lots)
    for step, pair in enumerate(zip(seen["steps"], expected["steps"], strict=True)):
        _check_step(scenario, *pair, f"step {step}")
    weights, exact = seen["steps"][-1]["weights"], expected["steps"][-1]["weights"]
    for player, averages in zip(seen["players"], expected["averages"], strict=True):
        _check_masters(scenario, player["state"], weights, exact)
        _check_averages(scenario, player, averages, weights)


def _check_step(scenario, seen, expected, where):
    for report, wanted in zip(seen["reports"], expected["reports"], strict=True):
        for key, value in wanted.items():
            assert report[key] == pytest.approx(value, rel=1e-5), f"{where}: {report} != {wanted}"
    for name, weight in seen["weights"].items():
        _assert_close(scenario, weight, expected["weights"][name], f"{where}: {name}")


def _check_masters(scenario, state, weights, exact):
    for name, entry in state.items():
        if scenario.dtypes[name] in HALVES:
            # A master that no longer rounds to its weight has given way to a write from outside.
            master, weight = entry["master"], weights[name]
            master = torch.where(master.to(weight.dtype) == weight, master, weight)
            _assert_close(scenario, master, exact[name], f"the master of {name}")


def _check_averages(scenario, player, averages, weights):
    kept = {name: entry["average"] for name, entry in player["state"].items() if "average" in entry}
    assert kept.keys() == averages.keys()
    for name, average in kept.items():
        assert average.dtype not in HALVES
        _assert_close(scenario, average, averages[name], f"the average of {name}")
    for name, weight in player["averaged"].items():
        assert_identical(weight, kept.get(name, weights[name]).to(scenario.dtypes[name]))


def _assert_close(scenario, found, exact, what):
    """To a few roundings in the model's working precision, and for a half type, one in that too."""
    slack = 1e-12 if set(scenario.dtypes.values()) == {torch.float64} else 1e-6
    slack *= (
        scenario.steps / STEPS * max(ROUNDING.get(player.rule, 1) for player in scenario.players)
    )
    rtol = slack + (torch.finfo(found.dtype).eps / 2 if found.dtype in HALVES else 0)
    torch.testing.assert_close(
        found.double(), exact, rtol=rtol, atol=slack, msg=lambda text: f"{what}: {text}"
    )
