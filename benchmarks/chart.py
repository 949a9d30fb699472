"""Draws the ratios in the benchmarks' tables, one dot for each cell.

It reads Markdown under the headings of docs/benchmarks.md, which `make bench` writes too.
"""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

# For each heading, its label and the columns that hold a ratio to a peer.
SECTIONS = {
    "The full step": ("clip + AdamW + average, against torch", {"ratio", "fp32", "bf16", "fp16"}),
    "Bare rules": ("a bare rule, against torch", {"ratio", "40M", "600 tensors", "30k"}),
    "Muon and the newer rules": (
        "Muon and the newer rules, against their packages",
        {"ratio", "40M", "600 tensors", "30k", "25M convnet", "3M", "1500 tensors", "5k"},
    ),
    "Sparse gradients": ("a sparse step, against torch", {"ratio"}),
    "Compact state": ("8-bit AdamW, against bitsandbytes", {"bitsandbytes"}),
    "Whole iterations": (
        "forward, backward and step, against torch",
        {"ratio", "`step`", "`minimize`"},
    ),
    "Interfaces": ("each interface, against torch", {"5k", "1500 tensors", "25M convnet"}),
    "Private training": ("a private step, against Opacus", {"ratio"}),
    "Replicas": ("two ranks, against DDP or ZeRO", {"default", "sharded"}),
    "Replicas ": ("the same over Gloo alone", {"Gloo only"}),
    "Parameter servers": ("a backup worker, against waiting", {"ratio"}),
}


def ratios(markdown: str, heading: str, columns: set[str]) -> list[float]:
    sections = re.findall(rf"^## {heading}\n(.*?)(?=^## |\Z)", markdown, re.MULTILINE | re.DOTALL)
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", "\n".join(sections), re.MULTILINE):
        titles, _, *rows = (line.split("|") for line in table.splitlines())
        for row in rows:
            cells = [
                cell for title, cell in zip(titles, row, strict=True) if title.strip() in columns
            ]
            found += map(float, re.findall(r"([\d.]+)x", " ".join(cells)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    markdown = arguments.tables.read_text("utf-8")
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for row, (heading, (_, columns)) in enumerate(SECTIONS.items()):
        found = ratios(markdown, heading.strip(), columns)
        axes.plot(found, [row] * len(found), "o", color="tab:blue", alpha=0.5)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("times as fast as the peer, on two CPU cores")
    axes.set_yticks(range(len(SECTIONS)), [label for label, _ in SECTIONS.values()])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
