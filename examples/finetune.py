"""Fine-tunes a language model on a text file, with bf16 weights or privately with LoRA.

    python examples/finetune.py book.txt --out runs/book
    python examples/finetune.py book.txt --compare
    python examples/finetune.py notes.txt --epsilon 8 --out runs/notes

A usual fine-tuning update is smaller than the gap between two bf16 numbers. gs.AdamW adds it to a
float32 master, while torch.optim.AdamW rounds it away. --compare shows both beside an fp32 run.
Needs `pip install transformers`.

--epsilon trains a LoRA adapter with differential privacy (DP-SGD). It needs `pip install peft` and
gradstep's privacy extra. The text is cut into rows of 64 tokens, and epsilon protects one row. To
protect a person, make each example hold all of that person's text. The held-out rows are never
trained on, and their loss is printed without noise.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradstep as gs

LENGTH, BATCH, HELD_OUT = 64, 4, 16  # tokens in a row; rows in a batch; rows to evaluate on
LOT, CLIP, RANK = 32, 0.1, 4  # rows in a private step; the bound on a row's gradient; LoRA's rank


def as_rows(tokens):
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def torchs_adamw(model, lr):
    return torch.optim.AdamW(model.parameters(), lr)


def best_device():
    return torch.accelerator.current_accelerator(check_available=True) or "cpu"


@torch.no_grad()
def note_loss(losses, model, held_out, step, steps):
    if step in {steps * quarter // 4 for quarter in range(5)}:
        losses[step] = model(held_out, labels=held_out).loss.item()


def finetune(name, rows, steps, lr, dtype=torch.bfloat16, new_optimizer=gs.AdamW, seed=0):
    """Returns the model, and its loss on held-out rows at five points of the run."""
    device = best_device()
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
        note_loss(losses, model, held_out, step, steps)
    return model, losses


def finetune_privately(name, rows, steps, lr, epsilon, delta):
    """Like `finetune`, but it returns the model with a LoRA adapter."""
    from peft import LoraConfig, get_peft_model

    device = best_device()
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    is_transposed = base.config.model_type == "gpt2"
    lora = LoraConfig(r=RANK, target_modules="all-linear", fan_in_fan_out=is_transposed)
    model = get_peft_model(base, lora).to(device).eval()
    held_out, training = rows[:HELD_OUT].to(device), rows[HELD_OUT:].to(device)
    privacy = gs.Privacy.for_budget(
        epsilon, delta, steps, examples=len(training), lot_size=min(LOT, len(training)), clip=CLIP
    )
    optimizer = gs.AdamW(model, lr=lr, privacy=privacy)

    def loss_of_each_row(batch):
        logits = model(batch, use_cache=False).logits[:, :-1]
        losses = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="none")
        return losses.view(len(batch), -1).mean(1)

    losses = {}
    note_loss(losses, model, held_out, 0, steps)
    for step, lot in enumerate(privacy.lots(training, batch_size=BATCH), 1):
        optimizer.minimize(loss_of_each_row, lot=lot)
        note_loss(losses, model, held_out, step, steps)
    spent = privacy.epsilon(delta)
    print(f"epsilon {spent:.2f} at delta {delta:g}, with noise multiplier {privacy.noise:.2f}")
    return model, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", type=float, help="the learning rate: 2e-5, or 2e-3 for LoRA")
    parser.add_argument("--out", type=Path, help="a new folder for the fine-tuned model")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compare", action="store_true", help="also train with torch.optim.AdamW")
    mode.add_argument("--epsilon", type=float, help="train a LoRA adapter on this privacy budget")
    parser.add_argument("--delta", type=float, help="of the privacy budget: 1e-5")
    arguments = parser.parse_args()
    if arguments.out and arguments.out.exists():
        parser.error(f"{arguments.out} exists already")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    is_private = arguments.epsilon is not None
    if arguments.delta is not None and not is_private:
        parser.error("--delta needs --epsilon, without which training is not private")
    delta = 1e-5 if arguments.delta is None else arguments.delta
    if is_private and not (0 < arguments.epsilon < float("inf") and 0 < delta < 1):
        parser.error("--epsilon must be a positive number, and --delta between 0 and 1")
    if arguments.lr is None:
        arguments.lr = 2e-3 if is_private else 2e-5
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, verbose=False).input_ids
    if len(tokens) < (needed := (HELD_OUT + BATCH) * LENGTH):
        parser.error(f"{arguments.text} has {len(tokens)} tokens, and {needed} are needed")

    job = arguments.model, as_rows(tokens), arguments.steps, arguments.lr
    if is_private:
        model, losses = finetune_privately(*job, arguments.epsilon, delta)
    else:
        model, losses = finetune(*job)
    if arguments.out:
        model.save_pretrained(arguments.out)
        tokenizer.save_pretrained(arguments.out)
    runs = {"private LoRA" if is_private else "gradstep bf16": losses}
    if arguments.compare:
        runs["torch fp32"] = finetune(*job, torch.float32, torchs_adamw)[1]
        runs["torch bf16"] = finetune(*job, torch.bfloat16, torchs_adamw)[1]
    print("held-out loss at step", *(f"{step:7}" for step in losses))
    for name, losses in runs.items():
        print(f"{name:21}", *(f"{loss:7.3f}" for loss in losses.values()))


if __name__ == "__main__":
    main()
