"""The manual's examples run, page by page."""

import functools
import re
from pathlib import Path

import pytest
import ranks
import torch
from support import mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradstep as gs
from gradstep.privacy import accounting

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("step", "rules", "memory", "checkpoints", "privacy")),
]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run_and_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        gs.privacy.per_example.layers, "KINDS", dict(gs.privacy.per_example.layers.KINDS)
    )
    # A coarser grid still bounds epsilon, and is much quicker. Its results are not kept.
    monkeypatch.setattr(accounting, "_GRID", 1e-3)
    monkeypatch.setattr(accounting, "_epsilon", functools.cache(accounting._epsilon.__wrapped__))
    assert trains(page)


def test_examples_of_replicas_run_on_two_ranks():
    assert ranks.run(trains, "docs/replicas.md") == [True, True]


def test_the_example_of_a_parameter_server_runs():
    (example,), names = examples("docs/parameter-server.md"), dict(torch=torch, gs=gs)
    exec(example, names)
    assert [state["param_groups"][0]["gradstep"]["updates"] for state, _ in names["results"]] == [
        20
    ] * 3


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def trains(page):
    model, dataset = mlp(), TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))
    x, y = dataset[:8]
    names = dict(torch=torch, gs=gs, F=nn.functional, model=model, x=x, y=y, dataset=dataset)
    names["loader"] = DataLoader(dataset, batch_size=8)
    names["gan"] = nn.ModuleDict({"gen": nn.Linear(3, 4), "disc": mlp(norm=True)})
    before = model[0].weight.clone()
    for example in examples(page):
        if "gs.Towers" in example:  # which is another program than the ranks'
            del names["opt"]
        exec(example, names)
    return not torch.equal(model[0].weight, before.to(model[0].weight))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
