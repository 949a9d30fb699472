"""Runs every benchmark in turn, and writes its tables under the headings of docs/benchmarks.md."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
FASHION = "--data /usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist
SECTIONS = {
    "A whole training run": ["training_run.py"],
    "The full step": ["step.py", "step.py --other"],
    "Compiled peers": ["step.py --compile --heavyball --models 40M 30k --dtypes fp32 bf16"],
    "Bare rules": ["rules.py"],
    "Muon and the newer rules": ["modern_rules.py", "modern_rules.py --other", "muon_ranks.py"],
    "Sparse gradients": ["sparse.py"],
    "Compact state": ["compact.py", "compact_quality.py"],
    "Whole iterations": ["iteration.py"],
    "Interfaces": ["interfaces.py"],
    "Start-up, memory and statistics": ["startup.py", "statistics_cost.py"],
    "Ten times the size": ["scale.py"],
    "Private training": [
        "private.py",
        "private.py --other",
        "private.py --general",
        "private.py --stock",
        "lots.py",
    ],
    "The cost of the privacy check, and an audit": ["check_cost.py", "audit.py"],
    "Replicas": ["replicas.py", "replicas.py --other"],
    "Parameter servers": ["backup_workers.py"],
    "A fine-tune in bf16": ["../examples/finetune.py /usr/share/common-licenses/GPL-3 --compare"],
    "Recipes": [  # the results in docs/recipes.md
        "recipes.py acgan",
        f"recipes.py acgan {FASHION} --steps 600",
        f"recipes.py sagan {FASHION} --steps 5000 --precision bf16",
        f"recipes.py sagan {FASHION} --steps 4000 --precision bf16 --updates simultaneous",
        f"recipes.py glow {FASHION} --steps 4000 --precision bf16",
        f"recipes.py glow {FASHION} --steps 6000 --precision bf16 --conditional --lr 0.005",
        f"recipes.py joint-glow {FASHION} --steps 2500",
        f"recipes.py joint-glow {FASHION} --steps 2500 --separate",
        "recipes.py private",
        f"recipes.py private {FASHION} --noise 2.15 --lot-size 2048 --steps 1160 --lr 4 --clip 0.1",
    ],
}


def run(command: str, threads: dict[str, str]) -> str:
    """A benchmark that cannot run here says so, and does not hold up the others."""
    script, *arguments = command.split()
    result = subprocess.run(
        [sys.executable, HERE / script, *arguments],
        env=os.environ | threads,
        stdout=subprocess.PIPE,
        text=True,
    )
    return f"`{command}`{' FAILED' if result.returncode else ''}\n\n{result.stdout}\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, metavar="HEADING")
    arguments = parser.parse_args()
    text = ""
    for heading in arguments.only or [each for each in SECTIONS if each != "Recipes"]:
        threads = {"OMP_NUM_THREADS": "1"} if heading == "Recipes" else {}
        section = f"## {heading}\n\n" + "".join(run(each, threads) for each in SECTIONS[heading])
        print(section, flush=True)
        arguments.tables.write_text(text := text + section, "utf-8")
    sys.exit("FAILED" in text)
