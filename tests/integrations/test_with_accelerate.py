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

accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def forget_settings():
    """Accelerate keeps its settings in singletons."""
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


class Run:
    """Accelerate's own loop, with two micro-batches to a step."""

    def __init__(self, build, dtype=torch.float32, seed=0, precision="no", scheduled=True):
        self.accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=2, mixed_precision=precision
        )
        model = make_model(dtype, seed)
        optimizer = build(model)
        schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)] if scheduled else []
        self.model, self.optimizer, *self.schedulers = self.accelerator.prepare(
            model, optimizer, *schedulers
        )

    def train(self, steps, clip_norm=None):
        for step in steps:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(loss_of(self.model, step))
                if clip_norm and self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), clip_norm)
                for stepper in self.optimizer, *self.schedulers:
                    stepper.step()
                self.optimizer.zero_grad()
        return self


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_trains_as_with_torch(precision):
    ours = Run(lambda m: gs.AdamW(m, lr=0.05, clip_norm=0.1), precision=precision)
    theirs = Run(lambda m: torch.optim.AdamW(m.parameters(), lr=0.05), precision=precision)
    assert_close(weights(ours.train(range(10)).model), weights(theirs.train(range(10), 0.1).model))
    assert ours.optimizer.optimizer.updates == 5


@pytest.mark.parametrize("rate", [0.05, gs.schedules.cosine(0.05, 8)], ids=["torch's", "ours"])
def test_save_state_and_load_state_resume_bit_for_bit(rate, tmp_path):
    def start(seed):
        def build(model):
            return gs.AdamW(model, lr=rate, average=0.9)

        return Run(build, torch.bfloat16, seed, scheduled=not callable(rate))

    first = start(0).train(range(6))
    first.accelerator.save_state(tmp_path)
    first.train(range(6, 12))
    second = start(1)
    second.accelerator.load_state(tmp_path, load_kwargs={"weights_only": True})
    second.train(range(6, 12))
    assert_same_run(
        snapshot(second.model, second.optimizer), snapshot(first.model, first.optimizer)
    )


def test_a_prepared_scheduler_is_refused_beside_a_callable_rate():
    run = Run(lambda m: gs.AdamW(m, lr=lambda n: 0.05))
    with pytest.raises(RuntimeError, match="scheduler"):
        run.train(range(8))


def test_minimize_is_absent_from_the_wrapper_and_right_on_the_optimizer():
    run, plain = Run(lambda m: gs.AdamW(m, lr=0.05), scheduled=False), make_model()
    assert not hasattr(run.optimizer, "minimize") and not hasattr(run.optimizer, "backward")
    with pytest.raises(TypeError, match="gradstep optimizers"):
        gs.minimize({run.optimizer: loss_of(run.model, 0)})
    train(run.model, run.optimizer.optimizer, range(3), by_minimize)
    train(plain, torch.optim.AdamW(plain.parameters(), lr=0.05), range(3))
    assert_close(weights(run.model), weights(plain))


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_skipped_step_is_told_and_holds_the_scheduler(has_scaler):
    accelerator, model = accelerate.Accelerator(cpu=True), make_model()
    accelerator.scaler = torch.amp.GradScaler("cpu") if has_scaler else None
    optimizer = gs.AdamW(model, lr=0.08)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    seen = []
    for factor in 1, torch.nan, 1:
        accelerator.backward(loss_of(model, 0) * factor)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        seen.append((accelerator.optimizer_step_was_skipped, optimizer.param_groups[0]["lr"]))
    assert seen == [(False, 0.04), (True, 0.04), (False, 0.02)]


def test_options_that_are_set_on_the_wrapper_reach_the_optimizer():
    options = dict(clip_norm=0.01, average=0.5, skip_spikes=6)
    late, early = Run(lambda m: gs.SGD(m, lr=0.5)), Run(lambda m: gs.SGD(m, lr=0.5, **options))
    for name, value in options.items():
        setattr(late.optimizer, name, value)
    runs = [run.train(range(4)) for run in (late, early)]
    assert_same_run(*(snapshot(run.model, run.optimizer) for run in runs))
    assert late.optimizer.clip_norm == 0.01 and late.optimizer.report.updates == 2
    with pytest.raises(AttributeError, match="compact"):
        late.optimizer.compact = True
    with late.optimizer.averaged():
        assert_close(weights(late.model), weights(early.optimizer.averaged_model(early.model)))
    assert copy.deepcopy(late.optimizer).clip_norm == 0.01


def test_the_wrappers_of_other_optimizers_stay_as_they_are():
    Run(gs.AdamW)
    wrapper = Run(lambda m: torch.optim.AdamW(m.parameters())).optimizer
    assert type(wrapper) is accelerate.optimizer.AcceleratedOptimizer
