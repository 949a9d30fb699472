import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt.py"
TEXT = "Grüße aus Köln, wo der Dom am Rhein steht.\n" * 200


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(data, *options):
        (tmp_path / "text.txt").write_bytes(data)
        sizes = "--width=32", "--layers=1", "--steps=60", "--lr=0.02"
        monkeypatch.setattr(sys, "argv", ["gpt.py", "text.txt", *sizes, *options])
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


def test_it_learns_a_text_as_windows_saves_it(run, capsys):
    run(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert float(capsys.readouterr().out.rpartition("loss is ")[2].partition(". ")[0]) < 0.5
    assert "Rhein" in Path("runs/gpt/sample.txt").read_text("utf-8")
    assert Path("runs/gpt/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (TEXT.encode("utf-16"), [], "as UTF-8"),
        (b"too short", [], "has 9 bytes"),
        (TEXT.encode(), ["--width=50"], "multiple of 32"),
        (TEXT.encode(), ["--out=."], "another --out"),
    ],
    ids=["utf-16", "short", "width", "folder"],
)
def test_bad_input_is_refused_with_its_cause(run, capsys, data, options, cause):
    with pytest.raises(SystemExit):
        run(data, *options)
    assert cause in capsys.readouterr().err and not Path("runs").exists()
