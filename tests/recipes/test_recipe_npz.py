"""NumPy archives: their names, layouts and types."""

from pathlib import Path

import numpy as np
import pytest

from gradstep.recipes import data
from gradstep.recipes.data import npz

GREY = np.random.RandomState(0).randint(0, 256, (6, 1, 5, 7), np.uint8)
COLOUR = np.concatenate([GREY, GREY // 2, GREY // 3], axis=1)
LABELS = np.array([0, 1, 2, 2, 1, 0])


@pytest.fixture
def archive(tmp_path):
    def write(**arrays):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return write


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        (dict(images=GREY[:, 0], labels=LABELS), GREY),
        (dict(X=GREY[:, 0, :, :, None], y=LABELS[:, None]), GREY),
        (dict(x_train=COLOUR.transpose(0, 2, 3, 1), y_train=LABELS + 7.0), COLOUR),
        (dict(arr_0=COLOUR / 255, arr_1=np.array(["ant", "bee", "é"])[LABELS]), COLOUR),
        (dict(x=(GREY / 255).astype(np.float16), y=LABELS.astype("S")), GREY),
        (dict(x=GREY.astype(np.uint16) * 257, y=LABELS), GREY),
        (dict(x=GREY.astype(np.int64), y=LABELS), GREY),
    ],
)
def test_layouts_and_types(archive, arrays, expected):
    images = data.load(archive(**arrays))
    assert np.array_equal(images.pixels, expected)
    assert images.labels.tolist() == LABELS.tolist()


def test_labels_are_optional_and_a_size_scales(archive):
    images = data.load(archive(images=np.full((2, 9, 20, 3), 50, np.uint8)), size=4)
    assert (images.shape, images.names) == ((3, 4, 4), ["0"])
    assert images.pixels.unique().tolist() == [50]


def test_its_test_set_is_held_out(archive):
    path = archive(x_train=GREY[:4], y_train=LABELS[:4], x_test=GREY[4:], y_test=LABELS[4:])
    images, held_out = data.load_with_held_out(path)
    assert np.array_equal(images.pixels, GREY[:4]) and np.array_equal(held_out.pixels, GREY[4:])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (dict(pictures=GREY), "it holds pictures"),
        (dict(images=np.array([{}, {}], object)), "allow_pickle"),
        (dict(images=GREY.reshape(6, 35)), r"shape \(6, 35\)"),
        (dict(images=GREY[:0]), "no axis empty"),
        (dict(images=np.zeros((1, 2, 257), np.uint8)), "256 pixels a side"),
        (dict(images=GREY.astype(np.float32)), "floats from 0 to 1"),
        (dict(images=GREY * np.nan), "floats from 0 to 1"),
        (dict(images=GREY, labels=LABELS[:5]), "6 images, but labels"),
        (dict(images=GREY, labels=np.eye(3)[LABELS]), "6 images, but labels"),
        (dict(images=GREY, labels=LABELS / 2), "whole numbers or text"),
        (dict(x_train=GREY, y_train=LABELS, x_test=GREY), "labels for only one"),
    ],
)
def test_what_is_wrong_is_named(archive, arrays, cause):
    with pytest.raises(ValueError, match=rf"data\.npz.*{cause}"):
        data.load(archive(**arrays))


def test_a_cut_or_oversized_archive_is_refused(archive, monkeypatch):
    path: Path = archive(images=GREY)
    monkeypatch.setattr(npz, "MAX_BYTES", GREY.size)
    with pytest.raises(ValueError, match="too large"):
        data.load(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"data\.npz cannot be read"):
        data.load(path)


def test_labels_under_an_unknown_name_are_not_passed_over(archive):
    with pytest.raises(ValueError, match="kinds looks like labels"):
        data.load(archive(images=GREY, kinds=LABELS))
