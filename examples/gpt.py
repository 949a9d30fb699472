"""Trains a small language model on a text file, then writes a sample and a plot of the loss.

    python examples/gpt.py book.txt --out runs/book

The weights are bf16, and gs.MuonAdamW keeps its state in 8 bits, so that weights, gradients and
state take about 6 bytes for each parameter. The model reads bytes, and needs no tokenizer.
Needs `pip install tqdm matplotlib`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import gradstep as gs

CONTEXT, BATCH = 64, 32  # bytes in a row, and rows in a batch
HEAD_WIDTH = 32
HELD_OUT_ROWS = 512  # at most
SETTINGS = dict(betas=(0.9, 0.95), weight_decay=0.1)


class Linear(nn.Linear):
    """Computes in the dtype of its input, since most CPUs are slow in bf16."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.mix = Linear(width, 3 * width), Linear(width, width)
        self.up, self.down = Linear(width, 4 * width), Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(normalize(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(normalize(x))))


class GPT(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = Linear(width, 256)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.02)

    def forward(self, rows):
        dtype = torch.bfloat16 if rows.is_cuda else torch.float32
        x = F.embedding(rows, self.tokens.weight.to(dtype)) + self.positions.weight[: rows.shape[1]]
        return self.head(normalize(self.blocks(x.to(dtype)))).float()

    def loss(self, rows):
        return F.cross_entropy(self(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    @torch.no_grad()
    def sample(self, start, length):
        row = start[None]
        for _ in range(length):
            chances = (self(row[:, -CONTEXT:])[:, -1] / 0.8).softmax(-1)
            row = torch.cat([row, chances.multinomial(1)], 1)
        return bytes(row[0].tolist()).decode(errors="replace")


def normalize(x):
    return F.layer_norm(x, x.shape[-1:])


def split(text):
    """Rows to train on, and rows from all over the text that are held out."""
    data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    rows = data[: len(data) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    count = min(HELD_OUT_ROWS, len(rows) // 10)
    return rows[count:], rows[:count].long()


def draw(rows):
    return rows[torch.randint(len(rows), (BATCH,))].long()


def rate(done):
    """The share of the peak learning rate, when this share of the run is done."""
    return min(done / 0.05, (1 - done) / 0.95)


def new_optimizer(model, lr):
    return gs.MuonAdamW(model, lr, clip_norm=1.0, compact=True, **SETTINGS)


def train(model, rows, held_out, steps, lr):
    """Returns the training loss at each step, and the held-out loss at some."""
    optimizer = new_optimizer(model, lambda n: lr * rate((n + 0.5) / steps))
    losses, held_out_losses = [], {}
    for step in (progress := trange(1, steps + 1)):
        loss = model.loss(draw(rows))
        optimizer.minimize(loss)
        losses.append(loss.item())
        if step == steps or step % max(1, steps // 10) == 0:
            with torch.no_grad():
                held_out_losses[step] = model.loss(held_out).item()
            progress.set_postfix(held_out=f"{held_out_losses[step]:.3f}")
    return losses, held_out_losses


def plot(losses, held_out_losses, path):
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, alpha=0.5, label="training")
    axes.plot(*zip(*held_out_losses.items(), strict=True), "o-", label="held out")
    axes.set(xlabel="step", ylabel="loss, in nats for each byte")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--out", type=Path, default=Path("runs/gpt"), help="a new folder")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.016, help="the peak learning rate")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.width, arguments.layers) < 1 or arguments.width % HEAD_WIDTH:
        parser.error(f"sizes must be at least 1, and --width a multiple of {HEAD_WIDTH}")
    if not 0 < arguments.lr < float("inf"):
        parser.error("--lr must be a positive number")
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")
    if (size := len(text.encode())) < (needed := 2 * BATCH * (CONTEXT + 1)):
        parser.error(f"{arguments.text} has {size} bytes, and {needed} are needed")
    try:
        arguments.out.mkdir(parents=True)
    except OSError as error:
        parser.error(f"cannot make the folder {arguments.out}, so choose another --out: {error}")

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    rows, held_out = (part.to(device) for part in split(text))
    torch.manual_seed(0)
    model = GPT(arguments.width, arguments.layers).to(device, torch.bfloat16)
    losses, held_out_losses = train(model, rows, held_out, arguments.steps, arguments.lr)
    torch.save(model.state_dict(), arguments.out / "model.pt")
    plot(losses, held_out_losses, arguments.out / "loss.png")
    sample = model.sample(held_out[0, :16], 400)
    (arguments.out / "sample.txt").write_text(sample, encoding="utf-8")
    # The model may draw any byte, and a terminal obeys some.
    print("".join(c if c.isprintable() or c == "\n" else " " for c in sample))
    print(f"\nThe held-out loss is {held_out_losses[arguments.steps]:.3f}. See {arguments.out}.")


if __name__ == "__main__":
    main()
