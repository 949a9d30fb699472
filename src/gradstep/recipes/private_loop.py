"""A private run from start to finish. All that it shows comes from the noised weights."""

from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradstep as gs
from gradstep.recipes import data, folder, pictures, private
from gradstep.recipes.loop import DTYPES, progress_bar
from gradstep.recipes.private_plan import Plan, make_plan
from gradstep.recipes.rounding import round_up
from gradstep.recipes.settings import PrivateSettings

_IMAGES_PER_STOP = 20_000  # training on these takes several times as long as accounting
_FEWEST_STOPS, _MOST_STOPS = 4, 20


def train_private(
    settings: PrivateSettings, out: Path | None = None, seed: int | None = None
) -> nn.Module:
    """Trains the classifier and plots its accuracy in `out`, also if the training is cut short.

    The seed is kept apart from the settings, because those are written down.
    """
    images, held_out = data.load_with_held_out(settings.data)
    plan = make_plan(settings, len(images.labels))
    budget = None if plan.epsilon is None else (plan.epsilon, plan.delta)
    privacy = gs.Privacy(
        plan.examples, plan.lot_size, plan.clip, plan.noise, seed=seed, budget=budget
    )
    # Not from the secret seed: the first weights would give away its 32 bits to a search.
    torch.manual_seed(0)
    model = private.make_model(images.shape, len(images.names)).to(DTYPES[settings.precision])
    optimizer = private.make_optimizer(model, privacy, plan.lr)
    total = plan.epsilon_after(plan.steps)
    out = folder.claim(out, "private", asdict(settings) | asdict(plan), [folder.ACCURACY])

    print(
        f"Private classifier in {settings.precision} on {images.describe()}\n"
        f"{plan.steps} steps, lot size {plan.lot_size}, clip {plan.clip}, lr {plan.lr}, "
        f"noise {round_up(plan.noise)}: epsilon {round_up(total)} at delta {plan.delta}\n"
        f"Accuracy is measured on {len(held_out.labels):,} held-out images, "
        "which are not protected",
        flush=True,
    )
    curve: dict[float, float] = {}  # from epsilon to accuracy

    def measure() -> tuple[float, float]:
        epsilon = privacy.epsilon(plan.delta)
        curve[epsilon] = private.accuracy(model, held_out.pixels, held_out.labels)
        return epsilon, curve[epsilon]

    dataset = TensorDataset(images.pixels, images.labels)
    try:
        with progress_bar(plan.steps) as progress:
            for stop in _stops(plan):
                # Accounting is slower than a step, so the bar shows the next stop's epsilon.
                ahead, (_, accuracy) = plan.epsilon_after(stop), measure()
                progress.set_postfix_str(f"epsilon<={round_up(ahead)}, accuracy={accuracy:.1%}")
                for lot in privacy.lots(dataset, stop, private.BATCH_SIZE):
                    private.train_step(model, optimizer, lot)
                    progress.update()
            progress.set_postfix_str(f"epsilon<={round_up(total)}")
    finally:
        epsilon, accuracy = measure()
        print(f"Held-out accuracy {accuracy:.2%}, epsilon {round_up(epsilon)}, delta {plan.delta}")
        pictures.save_accuracy(curve, plan.delta, out / folder.ACCURACY)
        print(f"Wrote {out / folder.ACCURACY} at step {optimizer.report.updates}")
    return model


def _stops(plan: Plan) -> list[int]:
    """The steps after which to measure. Epsilon grows as their root, so they go as squares."""
    count = min(max(plan.steps * plan.lot_size // _IMAGES_PER_STOP, _FEWEST_STOPS), _MOST_STOPS)
    return sorted({max(1, plan.steps * n**2 // count**2) for n in range(1, count + 1)})
