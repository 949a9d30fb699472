"""The manual's examples run, page by page."""

import re
from pathlib import Path

import pytest
import torch
from support import mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradstep as gs

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("step", "rules", "checkpoints", "privacy"))]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run_and_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gs.privacy.layers, "KINDS", dict(gs.privacy.layers.KINDS))
    model, dataset = mlp(), TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))
    x, y = dataset[:8]
    names = dict(torch=torch, gs=gs, F=nn.functional, model=model, x=x, y=y, dataset=dataset)
    names["loader"] = DataLoader(dataset, batch_size=8)
    names["gan"] = nn.ModuleDict({"gen": nn.Linear(3, 4), "disc": mlp(norm=True)})
    before = model[0].weight.clone()
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
