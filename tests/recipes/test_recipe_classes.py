"""The private recipe matches its training set's classes to the held-out ones, or refuses."""

from pathlib import Path

import numpy as np
import pytest
from recipe_support import exactly, listing, saved, train
from test_recipe_folders import put
from test_recipe_private import write_pair

from gradstep.recipes import data


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_folders(root, training, held_out):
    for split, names in {"train": training, "val": held_out}.items():
        for shade, name in enumerate(names):
            for number in range(5):
                put(f"{root}/{split}/{name}/{number}.png", 200 * shade % 256)


def write_archive(training, held_out):
    x_train, x_test = (np.zeros((len(labels), 2, 2), np.uint8) for labels in (training, held_out))
    np.savez("data.npz", x_train=x_train, y_train=training, x_test=x_test, y_test=held_out)
    return Path("data.npz")


def test_folders_in_another_letter_case_train_as_if_they_matched(capsys):
    for name, training in {"same": ["cat", "dog"], "other": ["Cat", "DOG"]}.items():
        write_folders(f"{name}-data", training, ["cat", "dog"])
        assert train("private", f"--data={name}-data", f"--out={name}") == 0
        assert "Classes: cat, dog." in capsys.readouterr().out
    assert exactly(saved("other")["model"]) == exactly(saved("same")["model"])


@pytest.mark.parametrize(
    ("training", "held_out", "labels"),
    [
        (["E\u0301", "STRASSE ", "odd"], ["\u00e9", "straße"], [1, 0, -1]),
        ([10, 2, 7], ["10", "2"], [0, 1, -1]),
        (["10", "2", "7"], [10, 2], [1, 0, -1]),
        (["ab", "AB", "Ab"], ["AB", "ab"], [1, 0, -1]),
    ],
)
def test_labels_match_whatever_their_form_unless_that_is_ambiguous(training, held_out, labels):
    images, _ = data.load_with_held_out(write_archive(training, held_out))
    assert images.labels.tolist() == labels


def refusal(capsys, path):
    assert train("private", f"--data={path}") == 1
    assert "run" not in listing(".")
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("training", [["secret", "hidden"], ["cat", "secret"], ["cat", "."]])
def test_a_held_out_class_needs_a_training_folder(capsys, training):
    write_folders("data", training, ["cat", "dog"])
    line = refusal(capsys, "data")
    assert "has no folder" in line and "dog" in line and "secret" not in line


def test_empty_folders_do_not_hide_that_every_image_is_left_out(capsys):
    write_folders("data", ["secret", "hidden"], ["cat", "dog"])
    for name in "cat", "dog":
        Path("data/train", name).mkdir()
    line = refusal(capsys, "data")
    assert "held-out classes (cat, dog)" in line and "secret" not in line


def test_numbers_that_do_not_overlap_are_refused(capsys):
    write_pair("train", np.zeros((10, 2, 2)), [7, 8] * 5)
    write_pair("t10k", np.zeros((2, 2, 2)), [0, 1])
    assert "held-out classes (0, 1)" in refusal(capsys, ".")


def test_labels_that_are_off_by_one_are_refused(capsys):
    path = write_archive(np.arange(300) % 10 + 1, np.arange(10))
    assert "would be left out" in refusal(capsys, path)


def test_one_training_image_changes_nothing_that_is_printed(capsys):
    printed = set()
    for number, name in enumerate(["cat", "Rare", "odd"]):
        write_folders(str(number), ["cat", "dog"], ["cat", "dog", "rare", "\x1b[2J"])
        for empty in "Rare", "\x1b[2J":
            Path(f"{number}/train/{empty}").mkdir()
        put(f"{number}/train/{name}/one.png")
        assert train("private", f"--data={number}", f"--out=run-{number}") == 0
        printed.add(capsys.readouterr().out.partition("Training in")[0])
    (text,) = printed
    assert "Classes: '\\x1b[2J', cat, dog, rare." in text
