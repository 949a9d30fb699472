"""Reading IDX files as people have them, and refusing broken ones."""

import gzip
import struct

import numpy as np
import pytest
import torch

from gradstep.recipes import data
from gradstep.recipes.cli import main

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 7), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0], dtype=np.uint8)
IMAGES_NAME, LABELS_NAME = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def header(*shape):
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)


def idx(array):
    return header(*array.shape) + array.tobytes()


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


def assert_is_the_data_set(images):
    assert np.array_equal(images.pixels[:, 0], PIXELS)
    assert images.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("pattern", "pack"),
    [
        ("train-{}-idx{}-ubyte", bytes),
        ("train-{}-idx{}-ubyte.gz", gzip.compress),
        ("train-{}-idx{}-ubyte.gz", bytes),
        ("train-{}-idx{}-ubyte", gzip.compress),
        ("train-{}.idx{}-ubyte", bytes),
        ("emnist-letters-train-{}-idx{}-ubyte.gz", gzip.compress),
        ("t10k-{}-idx{}-ubyte", bytes),
        ("{}-idx{}-ubyte", bytes),
    ],
)
def test_names_and_packing(tmp_path, pattern, pack):
    images, labels = pattern.format("images", 3), pattern.format("labels", 1)
    write(tmp_path, {images: pack(idx(PIXELS)), labels: pack(idx(LABELS))})
    assert_is_the_data_set(data.load(tmp_path))


def test_the_training_set_is_picked_from_a_crowded_folder(tmp_path):
    files = {
        IMAGES_NAME: idx(PIXELS),
        f"{IMAGES_NAME}.gz": gzip.compress(idx(PIXELS)),
        f"._{IMAGES_NAME}": b"a resource fork",
        LABELS_NAME: idx(LABELS),
        "t10k-images-idx3-ubyte": idx(PIXELS[:2]),
        "t10k-labels-idx1-ubyte": idx(LABELS[:2]),
    }
    write(tmp_path, files)
    (tmp_path / "train-images.idx3-ubyte").mkdir()
    assert_is_the_data_set(data.load(tmp_path))


def test_one_of_several_data_sets_is_chosen_by_its_file(tmp_path):
    for prefix, count in [("emnist-digits", 2), ("emnist-letters", 6)]:
        (tmp_path / f"{prefix}-{IMAGES_NAME}").write_bytes(idx(PIXELS[:count]))
        (tmp_path / f"{prefix}-{LABELS_NAME}").write_bytes(idx(LABELS[:count]))
    with pytest.raises(ValueError, match=r"several data sets.*emnist-digits.*emnist-letters"):
        data.load(tmp_path)
    assert_is_the_data_set(data.load(tmp_path / f"emnist-letters-{IMAGES_NAME}"))
    with pytest.raises(ValueError, match="neither a folder nor named like"):
        data.load(tmp_path / f"emnist-letters-{LABELS_NAME}")


def test_labels_may_start_anywhere_and_have_gaps(tmp_path):
    write(tmp_path, {IMAGES_NAME: idx(PIXELS), LABELS_NAME: idx(LABELS * 100 + 1)})
    images = data.load(tmp_path)
    assert_is_the_data_set(images)
    assert images.names == ["1", "101", "201"]


def with_a_wrong_checksum(packed):
    return packed[:-8] + bytes([packed[-8] ^ 1]) + packed[-7:]


BROKEN = {
    "no images": ({IMAGES_NAME: None}, "holds no IDX file"),
    "no labels": ({LABELS_NAME: None}, "has no *labels-idx1-ubyte"),
    "no bytes": ({IMAGES_NAME: b""}, "is truncated"),
    "cut header": ({IMAGES_NAME: idx(PIXELS)[:9]}, "bytes of its header"),
    "cut data": ({IMAGES_NAME: idx(PIXELS)[:-1]}, "209 of the 210 bytes"),
    "cut labels": ({LABELS_NAME: idx(LABELS)[:-1]}, f"{LABELS_NAME} is truncated"),
    "extra data": ({IMAGES_NAME: idx(PIXELS) + b"\0"}, "is longer"),
    "cut gzip": ({IMAGES_NAME: gzip.compress(idx(PIXELS))[:-20]}, "corrupt gzip"),
    "garbled gzip": ({IMAGES_NAME: gzip.compress(b"")[:10] + b"\xff" * 50}, "corrupt gzip"),
    "checksum": ({IMAGES_NAME: with_a_wrong_checksum(gzip.compress(idx(PIXELS)))}, "corrupt gzip"),
    "web page": ({IMAGES_NAME: b"<html>Not found</html>"}, "magic number 0x3c68746d"),
    "swapped": ({IMAGES_NAME: idx(LABELS)}, "0x00000801, not the 0x00000803"),
    "counts differ": ({LABELS_NAME: idx(LABELS[:4])}, "holds 4 labels"),
    "empty": ({IMAGES_NAME: header(0, 28, 28)}, "is empty"),
    "absurd count": ({IMAGES_NAME: header(2**32 - 1, 28, 28)}, "too large"),
    "absurd side": ({IMAGES_NAME: header(1, 30_000, 30_000)}, "too large"),
    "large claim": ({IMAGES_NAME: header(5_000_000, 28, 28)}, "is truncated"),
}


@pytest.mark.parametrize(("damage", "cause"), BROKEN.values(), ids=BROKEN)
def test_broken_data_is_one_line_and_writes_nothing(tmp_path, capsys, damage, cause):
    files = {IMAGES_NAME: idx(PIXELS), LABELS_NAME: idx(LABELS)} | damage
    write(tmp_path, {name: content for name, content in files.items() if content is not None})
    out = tmp_path / "out"
    assert main(["train", "acgan", "--steps=1", f"--data={tmp_path}", f"--out={out}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert str(tmp_path) in line
    assert not out.exists()


def test_a_tiny_data_set_of_odd_size_trains(tmp_path, capsys):
    write(tmp_path, {IMAGES_NAME: idx(PIXELS), LABELS_NAME: idx(LABELS + 1)})
    assert main(["train", "acgan", "--steps=2", f"--data={tmp_path}", f"--out={tmp_path}"]) == 0
    assert "6 images of 5x7 in 3 classes" in capsys.readouterr().out


def test_batches_visit_each_image_once_an_epoch_with_its_own_label():
    numbers = torch.arange(10)
    images = data.Images((numbers * 25).byte().view(10, 1, 1, 1), numbers, list("0123456789"))
    indices = torch.cat([images.batch_indices(number, 4, seed=0) for number in range(5)])
    assert torch.equal(indices, images.batch_indices(0, 20, seed=0))
    assert not torch.equal(indices, images.batch_indices(0, 20, seed=1))
    pixels, labels = images.take(indices, torch.device("cpu"))
    assert torch.equal(pixels.flatten(), labels * 25)
    first, second = labels.view(2, 10).tolist()
    assert sorted(first) == sorted(second) == numbers.tolist()
    assert first != second


def test_the_bundled_digits_fill_the_range_of_a_byte():
    digits = data.load(None)
    assert digits.pixels.shape == (1797, 1, 8, 8)
    assert (digits.pixels.min(), digits.pixels.max()) == (0, 255)
    assert digits.names == list("0123456789")
