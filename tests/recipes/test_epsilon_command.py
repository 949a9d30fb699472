"""`gradstep epsilon`, and the rounding of privacy figures."""

import math

import pytest

from gradstep.privacy import epsilon_for_noise
from gradstep.recipes import cli
from gradstep.recipes.cli import main
from gradstep.recipes.rounding import round_up


def figure(capsys, options):
    assert main(["epsilon", *options.split()]) == 0
    return float(capsys.readouterr().out.split()[1])


@pytest.mark.parametrize("sampling", ["--rate=0.04", "--examples=50000 --lot-size=2000"])
def test_noise_gives_the_published_epsilon(capsys, sampling):
    epsilon = figure(capsys, f"--noise=1.5 --steps=2250 {sampling}")
    assert epsilon == pytest.approx(6.78, abs=0.02)  # from Opacus's tests
    assert epsilon >= epsilon_for_noise(1.5, 1e-5, 2250, 0.04)


@pytest.mark.parametrize(
    "form", ["{},000", "{}_000", "{}e3", "{}.0E+3", "{} 000", "{}\u202f000", "{}'000", " {}000.0 "]
)
def test_counts_are_taken_as_people_write_them(monkeypatch, form):
    asked = []
    monkeypatch.setattr(cli, "epsilon_for_noise", lambda *given: asked.append(given) or 1.0)
    counts = {"examples": 60, "lot-size": 3, "steps": 1}
    assert (
        main(["epsilon", "--noise=2", *(f"--{k}={form.format(v)}" for k, v in counts.items())]) == 0
    )
    assert asked == [(2, 1e-5, 1000, 0.05)]


def test_the_printed_noise_just_fits_the_budget(capsys):
    noise = figure(capsys, "--epsilon=0.5 --steps=100 --rate=0.05 --delta=1e-7")
    assert 0.498 < epsilon_for_noise(noise, 1e-7, 100, 0.05) <= 0.5


@pytest.mark.parametrize(
    ("value", "text"),
    [(2.38001, "2.381"), (0.1, "0.1"), (9.9991, "10"), (12341.0, "12350"), (math.inf, "inf")],
)
def test_figures_are_rounded_up(value, text):
    assert round_up(value) == text


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--rate=0.1", "--noise --epsilon"),
        ("--rate=0.1 --noise=1 --epsilon=1", "not allowed with"),
        ("--rate=0.1 --noise=nan", "--noise"),
        ("--rate=0.1 --epsilon=0", "--epsilon"),
        ("--rate=0.1 --noise=1 --delta=1", "--delta"),
        ("--rate=0.1 --noise=1,500", "--noise"),
        ("--noise=1 --examples=60000 --lot-size=2.048", "write 2048 or 2.0480"),
        ("--rate=1.1 --noise=1", "--rate"),
        ("--noise=1 --examples=10", "--lot-size, or --rate"),
        ("--noise=1 --examples=10 --lot-size=5 --rate=0.1", "--lot-size, or --rate"),
        ("--noise=1 --examples=10 --lot-size=11", "more than --examples"),
    ],
)
def test_bad_options_are_named_in_one_line(capsys, options, named):
    with pytest.raises(SystemExit) as stop:
        main(["epsilon", "--steps=10", *options.split()])
    assert stop.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


def test_a_billion_steps_are_answered():
    found = epsilon_for_noise(1, 1e-5, 10**9, 1e-6)
    assert epsilon_for_noise(1, 1e-5, 10**4, 1e-6) < found < 1
