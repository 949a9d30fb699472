"""Each recipe on an accelerator."""

import pytest
import stand_in
from PIL import Image
from recipe_support import PIXELS, QUICK, before_step, ctrl_c, saved, train, write_data

from gradstep.recipes.cli import main


@pytest.mark.parametrize("recipe", QUICK)
def test_it_trains_resumes_and_samples_without_float64(recipe, accelerator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()
    Image.fromarray(PIXELS[0]).save("image.png")
    device, inputs = f"--device={accelerator}", ["image.png"] * (recipe == "joint-glow")
    options = device, "--precision=bf16", "--steps=2"
    with stand_in.without_float64():
        with before_step(recipe, 0, ctrl_c):
            assert train(recipe, *options) == 130
        assert train(recipe, *options) == 0
        assert recipe == "private" or main(["sample", "run", *inputs, device]) == 0
    runs = [state["param_groups"][0]["gradstep"] for state in saved()["optimizers"].values()]
    assert {run["updates"] for run in runs} == {2}
