import copy

import pytest
import torch
from neighbour_models import (
    assert_close,
    assert_same_run,
    by_minimize,
    loss_of,
    make_model,
    snapshot,
    train,
    weights,
)

import gradstep as gs

L = pytest.importorskip("lightning")

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Automatic(L.LightningModule):
    def __init__(self, build, seed=0):
        super().__init__()
        self.net, self.build = make_model(seed=seed), build

    def training_step(self, step, _):
        return loss_of(self.net, step)

    def configure_optimizers(self):
        optimizer = self.build(self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Automatic):
    def __init__(self, way):
        super().__init__(lambda m: gs.AdamW(m, lr=0.05))
        self.automatic_optimization, self.way = False, way

    def training_step(self, step, _):
        self.way(self.optimizers(), loss_of(self.net, step))


def fit(module, epochs=2, checkpoint=None, **options):
    trainer = L.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    steps = torch.utils.data.DataLoader(range(4), batch_size=None)
    trainer.fit(module, steps, ckpt_path=checkpoint, weights_only=True)
    return trainer


def torch_run(steps):
    model = make_model()
    train(model, torch.optim.AdamW(model.parameters(), lr=0.05), steps)
    return weights(model)


def by_backward(optimizer, loss):
    optimizer.backward(loss)
    optimizer.step()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_trainer_trains_as_with_torch(precision):
    ours = Automatic(lambda m: gs.AdamW(m, lr=0.05))
    theirs = Automatic(lambda m: torch.optim.AdamW(m.parameters(), lr=0.05))
    for module in ours, theirs:
        fit(module, precision=precision, accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert_close(weights(ours), weights(theirs))


def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    def run(seed, epochs, checkpoint=None):
        module = Automatic(lambda m: gs.AdamW(m, lr=0.05, clip_norm=0.5, average=0.9), seed)
        trainer = fit(module, epochs, checkpoint, precision="bf16-true")
        return trainer, snapshot(module, trainer.optimizers[0])

    run(0, 1)[0].save_checkpoint(tmp_path / "last.ckpt")
    assert_same_run(run(1, 2, tmp_path / "last.ckpt")[1], run(0, 2)[1])


@pytest.mark.parametrize("way", [by_minimize, by_backward, lambda o, loss: gs.minimize({o: loss})])
def test_manual_optimization_minimizes_through_the_wrapper(way):
    trainer = fit(module := Manual(way))
    assert_close(weights(module), torch_run([0, 1, 2, 3] * 2))
    assert trainer.global_step == trainer.optimizers[0].updates == 8


def test_fabric_minimizes_through_its_wrapper():
    model = make_model()
    model, optimizer = L.Fabric(accelerator="cpu", devices=1).setup(model, gs.AdamW(model, lr=0.05))
    train(model, optimizer, range(4), by_minimize)
    assert_close(weights(model), torch_run(range(4)))
    assert optimizer.report.updates == 4
    optimizer.clip_norm = 0.25
    assert optimizer.optimizer.clip_norm == 0.25


def test_what_is_loaded_or_set_on_the_wrapper_reaches_the_optimizer():
    trainer = fit(module := Manual(by_minimize))
    wrapper, optimizer = module.optimizers(), trainer.optimizers[0]
    saved = copy.deepcopy((module.state_dict(), wrapper.state_dict()))
    expected = snapshot(module, optimizer)
    train(module.net, wrapper, range(2), by_minimize)
    module.load_state_dict(saved[0])
    wrapper.load_state_dict(saved[1])
    assert_same_run(snapshot(module, optimizer), expected)
    wrapper.clip_norm, wrapper.average, wrapper.skip_spikes = 0.25, 0.5, 6
    assert (optimizer.clip_norm, optimizer.average, optimizer.skip_spikes) == (0.25, 0.5, 6)


def test_minimize_is_refused_under_lightnings_grad_scaler():
    scaler = torch.amp.GradScaler("cpu")
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    module = Manual(by_minimize)
    with pytest.raises(AssertionError, match="_scale is None"):
        fit(module, plugins=plugin)
    assert module.optimizers().updates == 0
