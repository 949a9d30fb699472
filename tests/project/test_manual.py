"""Every Python example of the manual and the docstrings runs, with nothing supplied.

The blocks of a page run in order, in one namespace that starts empty. A comment on the line before
a block changes that:

    <!-- example: two ranks -->   The page's blocks with this mark are one script for torchrun.
    <!-- example: not run -->     Only for another library's code that cannot be installed.
"""

import doctest
import functools
import inspect
import os
import re
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist

import gradstep as gs
from gradstep.kernels.cpu import target
from gradstep.privacy import accounting
from gradstep.privacy.per_example import site

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^(?: *<!-- example: (?P<mark>[^\n]*) -->\n+)? *```py(?:thon)?\n(?P<code>.*?)^ *```",
    re.DOTALL | re.MULTILINE,
)


class Example(NamedTuple):
    mark: str | None
    code: str  # after as many empty lines as make a traceback point into the page


def examples(page):
    text = (ROOT / page).read_text("utf-8")
    return [
        Example(x["mark"], "\n" * text.count("\n", 0, x.start("code")) + textwrap.dedent(x["code"]))
        for x in BLOCK.finditer(text)
    ]


def pages_with(mark):
    return [page for page in PAGES if any(each.mark == mark for each in examples(page))]


def run(page, mark=None):
    """Returns a copy of the namespace after each block."""
    names, after_each = {"__name__": "__main__"}, []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="__main__")
        warnings.filterwarnings("ignore", "Full backward hook is firing")  # Opacus's hooks
        for example in examples(page):
            if example.mark == mark:
                exec(compile(example.code, ROOT / page, "exec"), names)
                after_each.append(dict(names))
    return after_each


def untrained(page, mark=None):
    """The names of the optimizers that a page leaves behind without an update."""
    names = run(page, mark)[-1]
    return [name for name, x in names.items() if isinstance(x, gs.Optimizer) and not x.updates]


def as_under_torchrun(function, page, folder):
    """Our ranks have joined a group on loopback already, and keep it for the next page."""
    os.chdir(folder)
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    joining = dict.fromkeys(("init_process_group", "destroy_process_group"), mock.DEFAULT)
    with mock.patch.multiple(dist, **joining):
        return function(page, "two ranks")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Takes the files that an example writes, and the layers that it registers."""
    monkeypatch.chdir(tmp_path)
    # A coarser grid still bounds epsilon, and is much quicker. Its results are not kept.
    monkeypatch.setattr(accounting, "_GRID", 1e-3)
    monkeypatch.setattr(accounting, "_epsilon", functools.cache(accounting._epsilon.__wrapped__))
    with mock.patch.dict(site.KINDS):
        yield


@pytest.fixture(scope="module")
def two_ranks():
    with ranks.Group(2) as group:
        yield group


@pytest.mark.parametrize("page", pages_with(None))
def test_examples_run_and_train(page, scratch):
    assert untrained(page) == []


@pytest.mark.parametrize("page", pages_with("two ranks"))
def test_examples_run_and_train_on_two_ranks(page, two_ranks, tmp_path):
    assert two_ranks.run(as_under_torchrun, untrained, page, tmp_path) == [[], []]


def test_the_ported_nanogpt_loop_ends_with_the_same_weights(scratch):
    _, before, after, *_ = run("docs/porting.md")
    assert after["opt"].updates == after["max_iters"]
    weights = [names["model"].state_dict() for names in (before, after)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)  # they move by up to 0.05, in fp16


def both_emas(page, mark):
    return [dict(names["ema"].state_dict()) for names in run(page, mark)[1:]]


def test_the_ported_ddp_loop_ends_with_the_same_ema(two_ranks, tmp_path):
    for before, after in two_ranks.run(as_under_torchrun, both_emas, "docs/porting.md", tmp_path):
        torch.testing.assert_close(before, after, rtol=0, atol=1e-6)


@pytest.mark.parametrize("page", PAGES)
def test_only_other_libraries_code_is_left_out(page):
    for mark, code in examples(page):
        assert mark in (None, "two ranks", "not run")
        assert mark != "not run" or not re.search(r"\b(gs\.|gradstep)", code)


def public_names():
    modules = gs, gs.ops, gs.privacy, gs.schedules
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def test_the_api_reference_lists_every_class_and_function():
    listed = re.findall(r"^- `gradstep[\w.]*\.(\w+)`$", prose(ROOT / "docs/api.md"), re.MULTILINE)
    wanted = {n for n, x in public_names().items() if inspect.isclass(x) or inspect.isfunction(x)}
    assert wanted - set(listed) == set()


def public_docstrings():
    """By name, those that hold an example. The methods of a public class count."""
    found = public_names()
    for name, kind in list(found.items()):
        if inspect.isclass(kind):
            found |= {f"{name}.{key}": x for key, x in vars(kind).items() if key[0] != "_"}
    texts = {name: x.__doc__ or "" for name, x in found.items()}
    return {name: text for name, text in texts.items() if ">>>" in text}


@pytest.mark.parametrize("name", public_docstrings())
def test_a_docstrings_example_runs_and_prints_what_it_shows(name, scratch, monkeypatch):
    monkeypatch.setattr(target, "compiles", lambda: False)  # spares a kernel for each optimizer
    test = doctest.DocTestParser().get_doctest(public_docstrings()[name], {}, name, None, None)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    path = ROOT / page
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(path)):
        linked = path.parent / file if file else path
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)
