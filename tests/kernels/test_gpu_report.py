"""The one command for a machine with a GPU."""

import runpy
from pathlib import Path
from types import SimpleNamespace

gpu = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))


def test_it_goes_on_past_a_crash_and_a_hang_and_reports_both(tmp_path):
    programs = {
        "hang": (gpu.GRACE + 0.5, "import time; time.sleep(600)"),
        "crash": (60, "import os; print('last words'); os._exit(3)"),
        "fine": (60, "print(6 * 7)"),
    }
    parts = [
        gpu.Part(name, limit, {name: ["-c", code]}) for name, (limit, code) in programs.items()
    ]
    assert not gpu.run_all(parts, tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text("utf-8")
    assert "- `hang`: OUT OF TIME\n- `crash`: FAILED with exit code 3\n" in text
    assert "last words" in text and "`fine`: passed\n\n````\n42\n" in text


def test_its_limits_add_up_to_under_eight_minutes():
    parts = gpu.parts("cuda")
    assert sum(part.seconds for part in parts) < 8 * 60
    assert any("tests/rules/test_rule_matrix.py" in part.commands for part in parts)
