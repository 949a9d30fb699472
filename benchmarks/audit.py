"""A membership inference attack on a canary, and the lower bound on epsilon that it proves.

A text classifier is trained many times, with and without one long record among short ones. The
attacker sees only the final weights. It learns a direction and a threshold from some runs, and
guesses on fresh ones. An (epsilon, delta)-private run has hit rate <= e^epsilon * false alarm rate
+ delta, so Clopper-Pearson bounds on the two rates bound epsilon from below.

With a masked mean the bound must stay below the reported epsilon. With a plain mean, the canary
pads every batch that holds it. gradstep refuses that program, so we run it with the check patched
out, and the bound must exceed the reported epsilon: that shows that this audit can fail.
"""

import argparse
import math
from contextlib import nullcontext
from unittest import mock

import torch
import torch.nn.functional as F
from race import print_header, print_row
from scipy.stats import beta
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

import gradstep as gs
from gradstep.privacy.checks.trial import Trial

EXAMPLES, LOT_SIZE, STEPS, WORDS = 1000, 500, 8, 20
EPSILON, DELTA, CONFIDENCE = 1, 1e-5, 0.95
PADDING, CANARY_WORD, NO_LABEL = 0, WORDS, -100


def collate(examples):
    texts, labels = zip(*examples, strict=True)
    return pad_sequence(texts, batch_first=True), torch.tensor(labels)


def data_set(with_canary: bool) -> list:
    """In the canary's place stands a record with no label, which adds nothing to any sum."""
    texts = torch.randint(1, WORDS, (EXAMPLES, 4), generator=torch.Generator().manual_seed(0))
    last = (torch.full((40,), CANARY_WORD), 1) if with_canary else (texts[-1], NO_LABEL)
    return [*((text, 0) for text in texts[:-1]), last]


def train(data: list, masked: bool, noise: float) -> tuple[torch.Tensor, float]:
    torch.manual_seed(0)  # of the first weights. Lots and noise are fresh in every run.
    words, head = nn.Embedding(WORDS + 1, 2), nn.Linear(2, 2).requires_grad_(False)
    privacy = gs.Privacy(EXAMPLES, LOT_SIZE, clip=0.01, noise=noise)
    optimizer = gs.SGD(words, lr=0.01, privacy=privacy)

    def losses_of(batch):
        tokens, labels = batch
        counted = (tokens != PADDING if masked else torch.ones_like(tokens))[..., None]
        mean = (words(tokens) * counted).sum(1) / counted.sum(1)
        return F.cross_entropy(head(mean), labels, reduction="none")

    for lot in privacy.lots(data, STEPS, collate_fn=collate):
        optimizer.minimize(losses_of, lot=lot)
    return parameters_to_vector(words.parameters()).detach().double(), privacy.epsilon(DELTA)


def lower_bound(hits: int, alarms: int, runs: int) -> float:
    tail = (1 - CONFIDENCE) / 2
    least_hits = beta.ppf(tail, hits, runs - hits + 1) if hits else 0
    most_alarms = beta.ppf(1 - tail, alarms + 1, runs - alarms) if alarms < runs else 1
    return math.log(max((least_hits - DELTA) / most_alarms, 1))


def audit(masked: bool, runs: int) -> tuple[float, int, int, float]:
    noise = gs.privacy.noise_for_budget(EPSILON, DELTA, STEPS, LOT_SIZE / EXAMPLES)
    results = [
        [train(data, masked, noise) for _ in range(2 * runs)]
        for data in map(data_set, (True, False))
    ]
    (known_in, new_in), (known_out, new_out) = (
        torch.stack([weights for weights, _ in each]).chunk(2) for each in results
    )
    direction = known_in.mean(0) - known_out.mean(0)

    def guesses(inside, outside, threshold) -> list[int]:
        return [int((weights @ direction > threshold).sum()) for weights in (inside, outside)]

    threshold = max(
        (known_out @ direction).tolist(),
        key=lambda each: lower_bound(*guesses(known_in, known_out, each), runs),
    )
    hits, alarms = guesses(new_in, new_out, threshold)
    return results[0][0][1], hits, alarms, lower_bound(hits, alarms, runs)


def pass_every_trial(trial: Trial, level: float):
    return
    yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="of each kind, to guess on")
    runs = parser.parse_args().runs
    print_header("program", "reported epsilon", "hits", "false alarms", "lower bound on epsilon")
    for name, masked in ("masked mean", True), ("plain mean, check patched out", False):
        with nullcontext() if masked else mock.patch.object(Trial, "check", pass_every_trial):
            epsilon, hits, alarms, bound = audit(masked, runs)
        print_row(
            name, f"{epsilon:.2f}", f"{hits} of {runs}", f"{alarms} of {runs}", f"{bound:.2f}"
        )
        if (bound <= epsilon) != masked:
            raise SystemExit(f"the audit of the {name} came out on the wrong side of epsilon")


if __name__ == "__main__":
    main()
