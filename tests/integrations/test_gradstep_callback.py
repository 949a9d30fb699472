import copy
import doctest
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from neighbour_models import assert_equal, batch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradstep as gs

L = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint  # noqa: E402

from gradstep.integrations.lightning import GradstepCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

DATA = TensorDataset(*(torch.cat(parts)[:12] for parts in zip(batch(0), batch(1), strict=True)))
LOADER = DataLoader(DATA, batch_size=4)


class Module(L.LightningModule):
    """It has tied weights, and buffers unless it is private. It notes each epoch's end."""

    def __init__(self, rule=gs.AdamW, reduction="mean", **options):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.Tanh() if "privacy" in options else nn.BatchNorm1d(4)
        self.net = nn.Sequential(nn.Linear(4, 4), norm, nn.Linear(4, 4), nn.Linear(4, 1))
        self.net[2].weight = self.net[0].weight
        self.rule, self.reduction, self.options = rule, reduction, options
        self.live, self.averages = {}, {}

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]).float(), batch[1].float(), reduction=self.reduction)

    def validation_step(self, batch):
        self.log("score", self.training_step(batch))

    def configure_optimizers(self):
        return self.rule(self, lr=0.05, **self.options)

    def on_train_epoch_end(self):
        self.live[self.global_step] = state_of(self)
        if (optimizer := self.trainer.optimizers[0]).has_average:
            with optimizer.averaged():
                self.averages[self.global_step] = state_of(self)


class Logger(L.pytorch.loggers.Logger):
    name = version = "test"

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append(metrics | {"step": step})

    def log_hyperparams(self, *_):
        """There are none."""


def state_of(module):
    return copy.deepcopy(module.state_dict())


def new_trainer(*callbacks, ours=True, **options):
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    usual = dict(accelerator="cpu", max_epochs=3, enable_checkpointing=saves)
    return L.Trainer(
        callbacks=[*callbacks, *[GradstepCallback()] * ours], **usual | quiet | options
    )


# The average


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_checkpoint_is_the_average_that_was_scored(weights_only, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="score", mode="max", save_weights_only=weights_only)
    trainer, module = new_trainer(best), Module(average=0.7)
    trainer.fit(module, LOADER, LOADER)
    assert_equal(module.state_dict(), module.averages[9])
    assert_equal(Module.load_from_checkpoint(best.best_model_path).state_dict(), module.averages[3])
    (scores,) = trainer.validate(module, LOADER, ckpt_path="best", verbose=False)
    assert scores["score"] == best.best_model_score
    assert_equal(module.state_dict(), module.averages[3])


@pytest.mark.parametrize(
    ("precision", "options"),
    [("bf16-true", {"average": 0.7}), ("32-true", {"rule": gs.ScheduleFreeAdamW})],
    ids=["bf16", "schedule-free"],
)
def test_the_live_weights_train_and_resume_as_without_the_callback(precision, options, tmp_path):
    def run(*callbacks, resume=None, **settings):
        trainer = new_trainer(*callbacks, precision=precision, **settings)
        module = Module(**options)
        trainer.fit(module, LOADER, LOADER, ckpt_path=resume, weights_only=True)
        return trainer, module

    _, plain = run(ours=False)
    best = ModelCheckpoint(tmp_path, monitor="score", mode="max", save_on_train_epoch_end=False)
    run(best, max_epochs=2)[0].save_checkpoint(tmp_path / "after.ckpt")
    for path in best.best_model_path, tmp_path / "after.ckpt":
        _, module = run(resume=path)
        assert_equal(module.live[9], plain.live[9])
        assert_equal(module.state_dict(), plain.averages[9])
    with pytest.raises(ValueError, match="GradstepCallback"):
        run(ours=False, resume=best.best_model_path)


def test_a_save_or_an_error_in_validation_keeps_both_kinds_of_weights(tmp_path):
    def save_and_fail(trainer, module, *_):
        trainer.save_checkpoint(tmp_path / "inside.ckpt")
        assert_equal(module.state_dict(), plain.averages[3])
        raise ZeroDivisionError

    new_trainer(ours=False, max_epochs=1).fit(plain := Module(average=0.7), LOADER)
    on_error = ModelCheckpoint(tmp_path, filename="error", save_on_exception=True)
    failing = LambdaCallback(on_validation_batch_start=save_and_fail)
    with pytest.raises(ZeroDivisionError):
        trainer = new_trainer(failing, on_error, num_sanity_val_steps=0)
        trainer.fit(module := Module(average=0.7), LOADER, LOADER)
    assert_equal(module.state_dict(), plain.live[3])
    for name in "inside.ckpt", "error.ckpt":
        saved = torch.load(tmp_path / name, weights_only=True)
        assert_equal(saved["state_dict"], plain.averages[3])
        module.load_state_dict(saved["state_dict"])
        module.load_state_dict(saved["optimizer_states"][0]["live_weights"], strict=False)
        assert_equal(module.state_dict(), plain.live[3])


def test_the_report_reaches_the_loggers_once_for_each_logged_step():
    options = dict(max_epochs=2, accumulate_grad_batches=2, log_every_n_steps=2)
    trainer = new_trainer(logger=(logger := Logger()), **options)
    trainer.fit(module := Module(), LOADER)
    assert [(row["step"], row["gradstep/updates"]) for row in logger.rows] == [(1, 2), (3, 4)]
    last, report = logger.rows[-1], trainer.optimizers[0].report
    assert (last["gradstep/lr"], last["gradstep/grad_norm"]) == (0.05, report.grad_norm)
    for name, _ in module.named_parameters():
        assert last[f"gradstep/grad_norm/{name}"] == report.tensors[name].norm


def test_another_optimizer_is_refused():
    module = Module(lambda module, lr: torch.optim.SGD(module.parameters(), lr))
    with pytest.raises(TypeError, match="needs a gradstep optimizer"):
        new_trainer().fit(module, LOADER)


# Privacy


class Manual(Module):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, lot):
        self.optimizers().minimize(super().training_step, lot=lot)


def fit_privately(privacy, trainer, kind=Module, resume=None, **options):
    module = kind(privacy=privacy, **options)
    trainer.fit(module, privacy.loader(DATA, batch_size=2), ckpt_path=resume, weights_only=True)
    return module


@pytest.mark.parametrize(
    ("kind", "reduction"), [(Module, "none"), (Module, "mean"), (Manual, "none")]
)
def test_a_private_run_and_its_resumptions_equal_the_plain_loop(
    kind, reduction, new_privacy, tmp_path
):
    plain = Module(reduction=reduction, privacy=(privacy := new_privacy()))
    opt = plain.configure_optimizers()
    for lot in privacy.lots(DATA, steps=8, batch_size=2):
        opt.minimize(plain.training_step, lot=lot)
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    # From the start, from the middle of an epoch, and from its last step.
    for resume in None, tmp_path / "step=2.ckpt", tmp_path / "step=4.ckpt":
        trainer = new_trainer(*[saving] * (resume is None), max_epochs=2)
        module = fit_privately(ours := new_privacy(), trainer, kind, resume, reduction=reduction)
        assert_equal(module.state_dict(), plain.state_dict())
        assert (trainer.global_step, ours.epsilon(1e-5)) == (8, privacy.epsilon(1e-5))


def test_a_budget_stops_the_run_in_order_and_no_raw_loss_is_told(new_privacy, tmp_path):
    budget, outputs = (gs.privacy.epsilon_for_noise(8, 1e-5, 2, 0.25), 1e-5), []
    noting = LambdaCallback(on_train_batch_end=lambda _, __, output, *rest: outputs.append(output))
    trainer = new_trainer(last := ModelCheckpoint(tmp_path), noting, logger=(logger := Logger()))
    with pytest.warns(UserWarning, match="stops after step 2"):
        fit_privately(new_privacy(budget=budget), trainer)
    assert logger.rows[-1]["gradstep/epsilon"] == pytest.approx(budget[0])
    assert [math.isnan(output["loss"]) for output in outputs] == [True, True]
    with pytest.raises(RuntimeError, match="past the privacy budget"):
        fit_privately(new_privacy(budget=budget), new_trainer(), resume=last.best_model_path)


def test_each_batch_of_a_lot_gets_the_precision_and_the_transfer_hook(new_privacy):
    class Doubling(Module):
        def on_after_batch_transfer(self, batch, _):
            assert batch[0].dtype is torch.float64
            return [2 * x for x in batch]

    plain = Module(privacy=(privacy := new_privacy())).double()
    opt = plain.configure_optimizers()
    for lot in privacy.loader(DATA, batch_size=2):
        opt.minimize(lambda batch: plain.training_step([2 * x.double() for x in batch]), lot=lot)
    module = fit_privately(new_privacy(), new_trainer(max_epochs=1, precision="64-true"), Doubling)
    assert_equal(module.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", [Module, Manual])
def test_an_epochs_mean_is_not_weighted_by_the_lots_sizes(kind, new_privacy):
    class Counting(kind):
        def on_train_batch_end(self, output, lot, index):
            self.log("index", float(index), on_step=False, on_epoch=True)

    fit_privately(new_privacy(), trainer := new_trainer(max_epochs=1), Counting)
    assert trainer.callback_metrics["index"] == 1.5


def test_a_private_run_must_keep_its_last_checkpoint(new_privacy, tmp_path):
    with pytest.raises(ValueError, match="save_last=True"):
        fit_privately(new_privacy(), new_trainer(ModelCheckpoint(tmp_path, monitor="score")))


class Telling(Module):
    def training_step(self, batch):
        self.log_dict({"train_loss": (loss := super().training_step(batch))})
        return loss


class Watching(Module):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm())


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (Module, {"accumulate_grad_batches": 2}, "no accumulate_grad_batches"),
        (Module, {"gradient_clip_val": 1.0}, "no gradient_clip_val"),
        (Telling, {}, "logs 'train_loss', which has had no noise"),
        (Watching, {}, "cannot call Watching.on_before_optimizer_step"),
    ],
)
def test_what_does_not_fit_privacy_is_refused(kind, options, cause, new_privacy):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        fit_privately(new_privacy(), new_trainer(**options), kind)


def test_other_data_than_a_private_loader_is_refused(new_privacy):
    privacy = new_privacy()
    for data in LOADER, privacy.lots(DATA, steps=4):
        with pytest.raises(TypeError, match=r"must be one privacy\.loader"):
            new_trainer().fit(Module(privacy=privacy), data)
    assert privacy.epsilon(1e-5) == 0


def test_a_loader_that_is_resumed_without_its_optimizer_raises(new_privacy):
    trainer = new_trainer(max_epochs=1)
    fit_privately(new_privacy(), trainer)
    loader = new_privacy().loader(DATA)
    loader.load_state_dict(trainer.train_dataloader.state_dict())
    with pytest.raises(RuntimeError, match="forgotten what that run spent"):
        next(iter(loader))


def test_the_docstrings_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(sys.modules[GradstepCallback.__module__])
    assert results.attempted and not results.failed
