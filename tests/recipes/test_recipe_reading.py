"""A recipe says what it read, and refuses what it would misread."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from recipe_support import LABELS, PIXELS, saved, train
from test_recipe_folders import put, shades

from gradstep.recipes import data
from gradstep.recipes.cli import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill(*folders, classes=("cat", "dog"), count=1):
    """Each folder's images have its number as their shade."""
    for shade, folder in enumerate(folders):
        for name in classes:
            for number in range(count):
                put(f"data/{folder}/{name}/{number}.png", shade)


@pytest.mark.parametrize(
    "folders",
    [
        "Training Testing",
        "TRAIN dev",
        "TrainSet ValSet",
        "train2017 val2017",
        "train test1",
        "train test val",
        "archive/train archive/test",
        "a/b/train a/b/eval",
        "seg_train/seg_train seg_test/seg_test",
    ],
)
def test_sets_are_found_under_their_usual_names_and_inside_wrappers(folders):
    fill(*folders.split())
    images, held_out = data.load_with_held_out(Path("data"))
    assert (images.names, shades(images), shades(held_out)) == (["cat", "dog"], [0, 0], [1, 1])


@pytest.mark.parametrize("names", [["bullet_train", "test_tube"], ["car", "train"], ["only"]])
def test_classes_stay_classes_inside_a_wrapper(names):
    fill("wrapper", classes=names)
    assert data.load(Path("data")).names == names


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("train test pred", "data/pred lies beside the set train"),
        ("train unlabelled", "data/unlabelled lies beside the set train"),
        ("trainA testA trainB testB", "data/testB lies beside the set trainA"),
        ("trainval test", "data/test and trainval hold the same subfolders"),
        ("test val", "none to train on"),
        ("v1/train v1/test docs", "data/v1 holds the sets train, test"),
    ],
)
def test_a_layout_with_two_readings_is_refused(folders, cause):
    fill(*folders.split())
    with pytest.raises(ValueError, match=cause):
        data.load(Path("data"))


@pytest.mark.parametrize(
    "array",
    [
        PIXELS // 128,
        PIXELS.astype(np.int64) // 15 % 17,
        PIXELS.astype(np.uint16),
        PIXELS.astype(np.uint16) * 64,
        PIXELS / 255 / 255,
    ],
    ids=["0 and 1", "0 to 16", "8 bits of 16", "14 bits of 16", "divided twice"],
)
def test_arrays_that_would_be_nearly_black_are_refused(array):
    for arrays in dict(x=array), dict(x_train=PIXELS, x_test=array):
        np.savez("data.npz", **arrays)
        with pytest.raises(ValueError, match=r"data\.npz.*nearly black"):
            data.load(Path("data.npz"))


@pytest.mark.parametrize("array", [PIXELS[0].astype(np.uint16) * 16, PIXELS[0] // 128])
def test_files_that_would_be_nearly_black_are_refused(array):
    Image.fromarray(array).save("dark.png")
    if array.dtype == np.uint16:
        put("bright.png", 255)
    with pytest.raises(ValueError, match=r"dark\.png.*nearly black"):
        data.load(Path())


def test_one_bright_pixel_shows_that_the_range_is_used():
    stars = np.zeros((64, 64), np.uint16)
    stars[0, 0] = 60_000
    Image.fromarray(stars).save("stars.png")
    put("night.png", 257, "I;16")
    assert shades(data.load(Path(), size=1)) == [1, 0]


@pytest.mark.parametrize("name", ["a.tga", "a.jp2", "a.pcx"])
def test_rarer_types_are_read(name):
    put(name, 77)
    assert shades(data.load(Path())) == [77]


@pytest.mark.parametrize("name", ["data/bird", "data/cat/gone.png"])
def test_a_dead_link_is_refused(name):
    fill(".")
    Path(name).symlink_to("unmounted")
    with pytest.raises(ValueError, match=f"{name} is a link to unmounted, which does not exist"):
        data.load(Path("data"))


@pytest.fixture
def untidy():
    fill("train", "test", "val", count=4)
    for name in "train/cat/ann.dcm", "train/dog/bob.DCM", "README":
        Path("data", name).touch()
    put("data/train/cat/0.png", save_all=True, append_images=[Image.new("L", (4, 4), 9)])


def test_a_run_says_what_it_read_and_left_out(untidy, capsys):
    assert train("sagan", "--data=data", "--steps=1") == 0
    assert capsys.readouterr().out.splitlines()[1:8] == [
        "Read train",
        "Left out files without an ending (data/README)",
        "Left out files that end in .dcm (2, such as data/train/cat/ann.dcm)",
        "Left out the further test set data/val",
        "Left out all but the first frame of files (data/train/cat/0.png)",
        "Left out the test set data/test",
        "Classes: cat, dog",
    ]


def test_a_private_run_names_and_counts_no_file(untidy, capsys):
    assert train("private", "--data=data", "--steps=1") == 0
    output = capsys.readouterr().out
    assert "Read train, test\n" in output and "Left out files that end in .dcm\n" in output
    assert "frame" not in output


def test_unread_arrays_are_named(capsys):
    np.savez("data.npz", x=PIXELS, y=LABELS, x_val=PIXELS)
    assert train("glow", "--data=data.npz", "--steps=1") == 0
    assert "Left out the array x_val\nClasses: 0, 1, 2\n" in capsys.readouterr().out


@pytest.mark.parametrize(("recipe", "sides"), [("glow", ["."]), ("joint-glow", "AB")])
def test_a_conditional_flow_matches_classes_in_any_letter_case(recipe, sides, capsys):
    for side in sides:
        fill(f"{side}/train", classes=["Cat", "Dog"])
        fill(f"{side}/test", classes=["cat", "DOG"])
    assert train(recipe, "--data=data", "--conditional", "--steps=1") == 0
    assert saved()["classes"] == ["Cat", "Dog"]
    if recipe == "glow":
        assert main(["sample", "run", "--classes", "dog"]) == 0

    for side in sides:
        fill(f"{side}/test", classes=["cats"])
    assert train(recipe, "--data=data", "--conditional", "--out=other") == 1
    assert "has cats" in capsys.readouterr().err


def test_control_characters_in_names_are_escaped(capsys):
    odd = "a\x1b[2J\n\x9b\u202eb"
    fill(".", classes=[odd], count=5)
    Path("data", odd, f"{odd}.{odd}").touch()
    assert train("glow", "--data=data", f"--out={odd}", "--steps=1") == 0
    assert main(["sample", odd]) == 0
    Path("data", odd, f"{odd}.png").touch()
    assert train("glow", "--data=data") == 1
    with pytest.raises(SystemExit):
        train("glow", odd)
    text = "".join(capsys.readouterr())
    assert not set(text) & set("\x1b\x9b\u202e") and "J\n" not in text
    assert r"a\x1b[2J\n\x9b\u202eb.png is broken" in text


def test_a_class_that_the_terminal_cannot_spell_is_escaped(monkeypatch):
    fill(".", classes=["猫"], count=5)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "ascii"))
    assert train("glow", "--data=data", "--steps=1") == 0
    assert rb"Classes: \u732b" in output.getvalue()
