"""Runs the GPU tests and the main benchmarks in under eight minutes, and writes one report.

It needs a checkout, torch, Triton, Numba and pytest, and no network. A part that fails or runs out
of time is noted in the report, and the others still run.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GRACE = 4  # seconds in which a part that is stopped may say what it has found so far
TAIL = 12_000  # characters of a part's output that the report keeps
MACHINE = """
import platform, sys, numba, torch, triton
print("Python", platform.python_version(), "on", platform.machine())
for package in torch, triton, numba:
    print(package.__name__, package.__version__)
print("CUDA", torch.version.cuda)
for i in range(torch.cuda.device_count()):
    gpu = torch.cuda.get_device_properties(i)
    print(gpu.name, f"sm_{gpu.major}{gpu.minor}", f"{gpu.total_memory / 2**30:.0f} GiB")
torch.ones(1, device=sys.argv[1]).item()
"""


class Part(NamedTuple):
    """Its commands run side by side. What it leaves of its seconds goes to the next part."""

    title: str
    seconds: float
    commands: dict[str, list[str]]


class Result(NamedTuple):
    name: str
    outcome: str
    output: str


def parts(device: str) -> list[Part]:
    """Their seconds add up to 460. A CPU gets small models, and Triton's interpreter."""
    is_gpu = device == "cuda"
    model = "40M" if is_gpu else "30k"

    def benchmark(title: str, seconds: float, script: str, *options: str) -> Part:
        command = [f"benchmarks/{script}", f"--device={device}", "--seconds=0.5", *options]
        return Part(title, seconds, {" ".join(command): command})

    usual = dict.fromkeys([model, "600 tensors", "30k"])
    largest = ["--models", "1B" if is_gpu else model, "--dtypes", "bf16"]
    return [
        Part("The machine", 20, {"versions": ["-c", MACHINE, device]}),
        benchmark("The full step", 60, "step.py", "--no-compile", "--models", *usual),
        benchmark("Bandwidth, on the largest model", 50, "step.py", "--no-compile", *largest),
        benchmark("Compact state and Muon", 30, "gpu_rules.py", f"--model={model}"),
        benchmark(
            "Against torch.compile",
            110,
            "step.py",
            "--compile",
            "--models",
            model,
            "--dtypes",
            "bf16",
        ),
        Part("Tests", 190, tests("gpu or test_triton.py" if is_gpu else "triton")),
    ]


def tests(keywords: str) -> dict[str, list[str]]:
    """A process for each file, so that a crash or a missing package costs only that file."""
    has_some = re.compile(r"mark\.gpu|def test\w*\([^)]*\b(backend|accelerator)\b").search
    files = [
        file for file in (ROOT / "tests").rglob("test_*.py") if has_some(file.read_text("utf-8"))
    ]
    first = "kernels", "rules", "step"
    files.sort(key=lambda file: (file.parent.name not in first, file))
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-k", f"({keywords}) and not on_host"]
    return {name: [*pytest, name] for name in (str(file.relative_to(ROOT)) for file in files)}


def run(name: str, arguments: list[str], deadline: float) -> Result:
    if (seconds := deadline - time.monotonic() - GRACE) <= 0:
        return Result(name, "OUT OF TIME, not started", "")
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile() as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "PYTHONUTF8": "1"},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
        )
        code = finish(process, seconds)
        file.seek(0)
        output = file.read().decode(errors="replace").strip()[-TAIL:]
    return Result(name, outcome_of(code, output, is_test="pytest" in arguments), output)


def finish(process: subprocess.Popen, seconds: float) -> int | None:
    """Its exit code, or None if it had to be stopped."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return None
    finally:
        process.kill()
        process.wait()


def outcome_of(code: int | None, output: str, is_test: bool) -> str:
    if code is None:
        return "OUT OF TIME"
    missing = re.search(r"No module named '(\w+)", output)
    if is_test and code in (2, 4) and missing:  # pytest could not import the file
        return f"not run, since it needs {missing[1]}"
    if is_test and code == 5:
        return "has no test for this device"
    return "passed" if code == 0 else f"FAILED with exit code {code}"


def section(title: str, results: list[Result]) -> str:
    text = f"## {title}\n\n"
    for name, outcome, output in results:
        if len(results) > 1 and not outcome.startswith(("FAILED", "OUT")):
            count = output.rpartition("\n")[2] if outcome == "passed" else outcome
            text += f"`{name}`: {count}\n\n"
        else:
            text += f"`{name}`: {outcome}\n\n" + f"````\n{output}\n````\n\n" * bool(output)
    return text


def run_all(todo: list[Part], report: Path) -> bool:
    """Writes the report anew after each part. Returns whether all went well."""
    report.parent.mkdir(parents=True, exist_ok=True)
    start = deadline = time.monotonic()
    text, faults = "", []
    for part in todo:
        deadline += part.seconds
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            results = list(pool.map(run, part.commands, part.commands.values(), repeat(deadline)))
        faults += [f"- `{r.name}`: {r.outcome}\n" for r in results if r.outcome[0].isupper()]
        text += (latest := section(part.title, results))
        summary = "These went wrong:\n\n" + "".join(faults) if faults else "Nothing went wrong.\n"
        head = f"# gradstep on a GPU\n\nIt took {time.monotonic() - start:.0f} s. {summary}\n"
        report.write_text(head + text, "utf-8")
        print(latest, end="", flush=True)
    print(f"{summary}\nThe report is in {report}")
    return not faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses")
    parser.add_argument("--report", type=Path, default=ROOT / "runs" / "gpu-report.md")
    arguments = parser.parse_args()
    sys.exit(not run_all(parts(arguments.device), arguments.report))
