"""Fine-tunes a language model with bf16 weights on a text file.

    python examples/finetune.py book.txt --out runs/book
    python examples/finetune.py book.txt --compare

A usual fine-tuning update is smaller than the gap between two bf16 numbers. gs.AdamW adds it to a
float32 master, while torch.optim.AdamW rounds it away. --compare shows both beside an fp32 run.
Needs `pip install transformers`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradstep as gs

LENGTH, BATCH, HELD_OUT = 64, 4, 16  # tokens in a row; rows in a batch; rows to evaluate on


def as_rows(tokens):
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def torchs_adamw(model, lr):
    return torch.optim.AdamW(model.parameters(), lr)


def finetune(name, rows, steps, lr, dtype=torch.bfloat16, new_optimizer=gs.AdamW, seed=0):
    """Returns the model, and its loss on held-out rows at five points of the run."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    # No dropout, so that runs differ in nothing but their precision.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    optimizer = new_optimizer(model, lr=lr)
    held_out, training = rows[:HELD_OUT].to(device), rows[HELD_OUT:].to(device)
    sampler, losses = torch.Generator().manual_seed(seed), {}
    for step in range(steps + 1):
        if step > 0:
            batch = training[torch.randint(len(training), (BATCH,), generator=sampler)]
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if step in {steps * quarter // 4 for quarter in range(5)}:
            with torch.no_grad():
                losses[step] = model(held_out, labels=held_out).loss.item()
    return model, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--out", type=Path, help="a new folder for the fine-tuned model")
    parser.add_argument("--compare", action="store_true", help="also train with torch.optim.AdamW")
    arguments = parser.parse_args()
    if arguments.out and arguments.out.exists():
        parser.error(f"{arguments.out} exists already")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, verbose=False).input_ids
    if len(tokens) < (needed := (HELD_OUT + BATCH) * LENGTH):
        parser.error(f"{arguments.text} has {len(tokens)} tokens, and {needed} are needed")

    job = arguments.model, as_rows(tokens), arguments.steps, arguments.lr
    model, losses = finetune(*job)
    if arguments.out:
        model.save_pretrained(arguments.out)
        tokenizer.save_pretrained(arguments.out)
    runs = {"gradstep bf16": losses}
    if arguments.compare:
        runs["torch fp32"] = finetune(*job, torch.float32, torchs_adamw)[1]
        runs["torch bf16"] = finetune(*job, torch.bfloat16, torchs_adamw)[1]
    print("held-out loss at step", *(f"{step:7}" for step in losses))
    for name, losses in runs.items():
        print(f"{name:21}", *(f"{loss:7.3f}" for loss in losses.values()))


if __name__ == "__main__":
    main()
