"""Drawn combinations of all options follow the mathematics, and a resume changes no bit."""

import pytest
from library_run import Run
from scenario import draw, with_spikes
from table import check_column
from verdict import check_with_resume


def draws(**counts):
    """So many for each back end. Numba compiles for each draw, and Triton's interpreter is slow."""
    cases = [
        pytest.param(name, seed, marks=[pytest.mark.gpu] if name == "cuda" else [])
        for name, count in counts.items()
        for seed in range(count)
    ]
    return pytest.mark.parametrize(("backend", "seed"), cases, indirect=["backend"])


@draws(eager=48, numba=12, triton=2, cuda=24)
def test_a_drawn_run(seed, backend):
    scenario = draw(seed, backend)
    check_with_resume(scenario, lambda resume: [Run(scenario, backend).train(resume)])


@draws(eager=11, numba=3, triton=1, cuda=11)
def test_a_drawn_private_run(seed, backend):
    scenario = draw(seed, f"private {backend}", private=True)
    check_with_resume(scenario, lambda resume: [Run(scenario, backend).train(resume)])


@draws(eager=1, cuda=4)
def test_a_drawn_run_with_spikes(seed, backend):
    scenario = with_spikes(draw(seed, f"spikes {backend}"))
    check_with_resume(scenario, lambda resume: [Run(scenario, backend).train(resume)])


def test_the_manuals_table():
    check_column("privacy")
