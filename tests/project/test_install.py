"""What the package ships, and how it behaves without its extras."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling import build

import gradstep as gs

ROOT = Path(__file__).parents[2]

# None in `sys.modules` makes a package look as if it were not installed.
WITHOUT_EXTRAS = """
import runpy, sys
absent = "PIL cryptography dp_accounting filelock matplotlib ray scipy sklearn"
absent += " accelerate lightning tensorboard tqdm transformers triton"
sys.modules.update(dict.fromkeys(absent.split()))
sys.stderr = sys.stdout

import torch, gradstep as gs
from gradstep.recipes.cli import main

assert "numba" not in sys.modules  # it would be most of the import's time
model = torch.nn.Linear(2, 1).half()
opt = gs.AdamW(model, clip_norm=1, average=0.9, loss_scale=8)
for line in sys.argv[1:]:
    try:
        print(eval(line), "\\f")
    except (ImportError, SystemExit) as error:
        print(error, "\\f")
"""
TRAINING = "opt.minimize(model.weight.sum()).applied, opt.backend"
HELP = "sys.argv.__setitem__(slice(1, None), ['train', '--help']), runpy.run_module('gradstep')"
RECIPES = "exec('from gradstep.recipes import acgan, glow, joint_glow, private, sagan') or 'fine'"
WITH_PRIVACY = (
    "[sys.modules.pop(name) for name in ('cryptography', 'dp_accounting', 'scipy')]"
    " and main('epsilon --noise=10 --rate=1 --steps=1'.split())"
)
NEEDS = {
    "gs.Privacy(10, 1, clip=1, noise=1)": "privacy",
    "gs.privacy.epsilon_for_noise(1, 1e-5, 10, 0.1)": "privacy",
    "main('epsilon --examples 100 --lot-size 10 --steps 5 --noise 1'.split())": "privacy",
    "gs.TensorBoard('events')": "tensorboard",
    "gs.SGD([torch.ones(1)], replicas=gs.ParameterServer('name', 1))": "ray",
    "main(['train', 'acgan'])": "recipes",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """What each line prints or raises in a process that has only the core's dependencies."""
    lines, folder = [TRAINING, *NEEDS, HELP, RECIPES, WITH_PRIVACY], tmp_path_factory.mktemp("bare")
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *lines]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout
    return dict(zip(lines, result.stdout.split("\f")[:-1], strict=True))


def test_the_core_needs_no_extra(outputs):
    assert outputs[TRAINING].strip() == "(True, 'numba')"


@pytest.mark.parametrize("line", NEEDS)
def test_a_missing_extra_says_how_to_get_it(line, outputs):
    assert f'pip install ".[{NEEDS[line]}]"' in outputs[line]


def test_help_and_a_recipes_own_file_need_no_extra(outputs):
    assert "--loss-scale" in outputs[HELP] and outputs[HELP].split()[-1] == "0"
    assert outputs[RECIPES].strip() == "fine"


def test_the_calculator_needs_the_privacy_extra_and_no_other(outputs):
    (refused,) = (outputs[line] for line in NEEDS if "main('epsilon" in line)
    _error, status = refused.strip().splitlines()
    assert status == "1"
    assert outputs[WITH_PRIVACY].split()[::5] == ["epsilon", "0"]


@pytest.fixture
def used_checkout(tmp_path, monkeypatch):
    """A copy of the project, with what a run and a careless user leave behind."""
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", checkout / "src")
    for name in ".gitignore", "LICENSE", "README.md", "pyproject.toml":
        shutil.copy(ROOT / name, checkout)
    for name in "runs/acgan/junk.png", "junk.pt", "src/gradstep/__pycache__/junk.nbc":
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).touch()
    monkeypatch.chdir(checkout)
    return checkout


def test_the_wheel_ships_the_code_its_types_the_licence_and_the_command(used_checkout):
    source = used_checkout / "src"
    code = {path.relative_to(source).as_posix() for path in source.rglob("*.py")}
    with zipfile.ZipFile(build.build_wheel(".")) as wheel:
        notes = {n.split("/", 1)[1]: wheel.read(n) for n in wheel.namelist() if ".dist-info/" in n}
        package = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert package == code | {"gradstep/py.typed"}
    assert b"License-Expression: MIT" in notes["METADATA"]
    assert f"\nVersion: {gs.__version__}\n".encode() in notes["METADATA"]
    assert notes["licenses/LICENSE"].startswith(b"MIT License")
    assert b"gradstep = gradstep.recipes.cli:main" in notes["entry_points.txt"]


def test_the_sdist_ships_no_junk(used_checkout):
    with tarfile.open(build.build_sdist(".")) as sdist:
        names = [name.split("/", 1)[1] for name in sdist.getnames()]
    assert {"LICENSE", "README.md", "pyproject.toml", "src/gradstep/py.typed"} <= set(names)
    assert [name for name in names if "junk" in name] == []
