"""Folders of image files, alone and in pairs, as people keep them."""

import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from recipe_support import train

from gradstep.recipes import data
from gradstep.recipes.data import decoding, pairs, sources


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, colour=0, mode="L", size=(4, 4), **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(name, **options)


def shades(images):
    return images.pixels[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("name", "mode", "colour", "seen"),
    [
        ("a.png", "1", 1, [255]),
        ("a.PNG", "L", 77, [77]),
        ("a.png", "LA", (0, 51), [204]),
        ("a.png", "I;16", 100 * 257, [100]),
        ("a.tif", "I;16B", 100 * 257, [100]),
        ("a.pgm", "I", 100 * 257, [100]),
        ("a.tiff", "F", 0.2, [51]),
        ("a.bmp", "RGB", (1, 2, 3), [1, 2, 3]),
        ("a.png", "RGBA", (9, 9, 9, 0), [255, 255, 255]),
        ("a.gif", "P", (200, 10, 30), [200, 10, 30]),
        ("a.JPG", "CMYK", (255, 0, 0, 0), [0, 255, 255]),
    ],
)
def test_each_mode_reads_as_a_viewer_shows_it(name, mode, colour, seen):
    put(name, colour, mode)
    assert data.load(Path()).pixels[0, :, 0, 0].tolist() == seen


def test_a_transparent_palette_entry_is_white():
    put("a.png", (200, 10, 30), "P", transparency=0)
    assert data.load(Path()).pixels.unique().tolist() == [255]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_rotation(name):
    stored, exif = np.zeros((16, 32), np.uint8), Image.Exif()
    stored[:, :16], exif[0x0112] = 255, 6  # turned clockwise, the left half is the top
    Image.fromarray(stored).save(name, exif=exif)
    upright = data.load(Path()).pixels[0, 0]
    assert upright[:6].min() > 240 and upright[10:].max() < 15


def test_mixed_sizes_are_scaled_and_cropped_about_the_middle():
    wide = np.zeros((100, 300), np.uint8)
    wide[:, 80:220] = 200
    Image.fromarray(wide).save("a.png")
    put("b.png", (5, 6, 7), "RGB", (3, 9))
    images = data.load(Path())
    assert images.shape == (3, 32, 32)
    assert [image.unique().tolist() for image in images.pixels] == [[200], [5, 6, 7]]
    assert data.load(Path(), size=6).shape == (3, 6, 6)


def test_classes_names_and_clutter():
    put("cafe\u0301 cre\u0300me/one two.PNG", 1)
    put("dogs/deeper/é.png", 2)
    put(os.fsdecode(b"lat\xe9n/a.png"), 3)
    for clutter in ".git/a.png", "dogs/.hidden.png", "__MACOSX/dogs/a.png", "run/samples.png":
        put(clutter, 99)
    for stray in "README.txt", "dogs/Thumbs.db", "dogs/._é.png", "run/checkpoint.pt":
        Path(stray).write_text("no image")
    Path("empty").mkdir()
    Path("dogs/loop").symlink_to("..")
    images = data.load(Path())
    assert images.names == ["café crème", "dogs", "lat\\xe9n"]
    assert (shades(images), images.labels.tolist()) == ([1, 2, 3], [0, 1, 2])


def test_train_and_test_folders_are_splits_and_not_classes():
    put("Train/cat/a.png", (1, 1, 1), "RGB", (9, 9))
    put("Train/rare/a.png", 2)
    put("test/cat/a.png", 3)
    images, held_out = data.load_with_held_out(Path())
    assert (shades(images), shades(held_out)) == ([1, 2], [3])
    # Nothing of a training image shows in a private model's shape.
    assert (images.shape, images.names, images.labels.tolist()) == ((1, 4, 4), ["cat"], [0, -1])
    images, _ = data.load_with_held_out(Path(), all_classes=True)
    assert (images.shape, images.names) == ((3, 9, 9), ["cat", "rare"])


def png(width=64, height=64):
    """Noise of 64x64, under a header that claims another size."""
    Image.effect_noise((64, 64), 50).save(buffer := io.BytesIO(), "PNG")
    real = buffer.getvalue()
    header = real[12:16] + struct.pack(">II", width, height) + real[24:29]
    return real[:12] + header + struct.pack(">I", zlib.crc32(header)) + real[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is broken"),
        (b"<html>Not found</html>", "is broken"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n", "is broken"),
        (png()[:500], "truncated"),
        (png(9000, 9000), "64 megapixels"),
        (png(10**5, 10**5), "64 megapixels"),
    ],
    ids=["empty", "web page", "postscript", "cut", "large", "absurd"],
)
def test_a_broken_image_is_named_and_nothing_is_written(capsys, content, cause):
    put("photos/good.png")
    Path("photos/bad one.png").write_bytes(content)
    assert train("acgan", "--data=photos") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "photos/bad one.png" in line and cause in line
    assert not Path("run").exists()


def test_limits_are_checked_before_any_image_is_decoded(monkeypatch):
    monkeypatch.delattr(decoding, "read")
    put("a.png")
    monkeypatch.setattr(sources, "MAX_BYTES", 15)
    with pytest.raises(ValueError, match="smaller --size"):
        data.load(Path())
    Path("z.png").write_bytes(png(9000, 9000))
    with pytest.raises(ValueError, match=r"z\.png is too large"):
        data.load(Path())


def test_a_run_inside_its_data_does_not_change_it(capsys):
    for number in range(5):
        put(f"{number}.png", number)
    assert train("glow", "--data=.") == train("glow", "--data=.") == 0
    assert "is complete" in capsys.readouterr().out


@pytest.mark.parametrize("paths", [(Path("A"), Path("B")), (Path(), None)])
def test_pairs_match_by_name_whatever_the_ending_or_accent(paths):
    for number in range(10):
        put(f"A/e\u0301 {number}.bmp", (number,) * 3, "RGB", (6, 6))
        put(f"B/\u00e9 {number}.PNG", 100 + number)
    training, held_out = data.load_pairs(*paths, size=None)
    assert (len(training.a), len(held_out.a)) == (8, 2)
    assert sorted(shades(training.a) + shades(held_out.a)) == list(range(10))
    for a, b, _ in training, held_out:
        assert a.shape == b.shape == (3, 6, 6)
        assert torch.equal(a.pixels + 100, b.pixels)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("A/y.png", "A/y.png has no image of the same name in B"),
        ("B/y.png", "B/y.png has no image of the same name in A"),
        ("A/x.jpg", "A/x.jpg and A/x.png have one name"),
    ],
)
def test_an_image_without_one_partner_is_named(extra, cause):
    for name in "A/x.png", "B/x.png", extra:
        put(name)
    with pytest.raises(ValueError, match=cause):
        data.load_pairs(Path("A"), Path("B"), None)


def test_one_data_set_is_paired_with_its_edges():
    step = torch.tensor([0, 0, 0, 200, 200], dtype=torch.uint8).expand(1, 1, 5, 5)
    edges = torch.tensor([0, 0, 200, 200, 0], dtype=torch.uint8).expand(1, 1, 5, 5)
    assert torch.equal(pairs.edge_maps(step), edges)
    assert torch.equal(pairs.edge_maps(step.mT), edges.mT)
    (a, b, _), _ = data.load_pairs(None, None, None)
    assert torch.equal(b.pixels, pairs.edge_maps(a.pixels))


def test_pairs_inside_the_training_and_test_sets():
    for shade, side in enumerate(["train/A", "train/B", "test/A", "test/B"]):
        put(f"data/{side}/one.png", shade)
    training, held_out = data.load_pairs(Path("data"), None, None)
    assert [shades(images) for images in (*training[:2], *held_out[:2])] == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("files", "command", "cause"),
    [
        (["train/a", "loose"], ["sagan"], "loose.png lies loose"),
        (["A/a", "B/a", "loose"], ["joint-glow"], "loose.png lies loose"),
        (["A/train/a", "A/test/b", "B/train/a"], ["joint-glow"], "has no partner"),
        (["train/cat/a", "train/dog/b", "test/c"], ["private"], "all of one"),
        (["train/cat/a", "train/dog/b", "test/c"], ["glow"], "training set's classes"),
    ],
)
def test_a_layout_that_would_train_on_the_wrong_thing_is_refused(files, command, cause, capsys):
    for name in files:
        put(f"data/{name}.png")
    assert train(*command, "--data=data") == 1
    assert cause in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_deep_images_transparent_shade_is_white():
    put("data/clear.png", 1000, "I;16", transparency=1000)
    assert shades(data.load(Path("data"))) == [255]
