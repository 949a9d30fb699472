"""Each recipe on an accelerator."""

import pytest
import stand_in
from PIL import Image
from recipe_support import PIXELS, QUICK, saved, train, write_data

from gradstep.recipes.cli import main


@pytest.mark.parametrize("recipe", [name for name in QUICK if name != "private"])
def test_it_trains_resumes_and_samples_without_float64(recipe, accelerator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()
    Image.fromarray(PIXELS[0]).save("image.png")
    device, inputs = f"--device={accelerator}", ["image.png"] * (recipe == "joint-glow")
    with stand_in.without_float64():
        for steps in 1, 2:
            assert train(recipe, device, "--precision=bf16", f"--steps={steps}") == 0
        assert main(["sample", "run", *inputs, device]) == 0
    runs = [state["param_groups"][0]["gradstep"] for state in saved()["optimizers"].values()]
    assert {run["updates"] for run in runs} == {2}
