import doctest
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from neighbour_models import assert_equal, assert_same_run, snapshot, weights

import gradstep as gs

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from gradstep.integrations.transformers import GradstepTrainer  # noqa: E402

TOKENS = torch.randint(32, (12, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.fixture(autouse=True)
def forget_settings():
    """Accelerate, which the Trainer runs on, keeps its settings in singletons."""
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def tied_model(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = dict(vocab_size=32, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).to(dtype)


def lora_model():
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(tied_model(), config)


class Recorder(transformers.TrainerCallback):
    """Notes the logs, and the run and its average after each step."""

    def __init__(self):
        self.logs, self.runs, self.averages = [], {}, {}

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))

    def on_step_end(self, args, state, control, model, optimizer, **_):
        self.runs[state.global_step] = snapshot(model, optimizer)
        if optimizer.has_average:
            with optimizer.averaged():
                self.averages[state.global_step] = weights(model)


def build(folder, model, options, kind=GradstepTrainer, rule=gs.AdamW, more=None, **arguments):
    usual = dict(max_steps=6, save_steps=3, per_device_train_batch_size=2, max_grad_norm=0)
    quiet = dict(use_cpu=True, report_to=[], disable_tqdm=True)
    recorder = Recorder()
    trainer = kind(
        model,
        transformers.TrainingArguments(folder, **usual | quiet | arguments),
        train_dataset=ROWS,
        eval_dataset=ROWS[:4],
        optimizer_cls_and_kwargs=(rule, {"lr": 0.05} | options),
        callbacks=[recorder],
        **more or {},
    )
    return trainer, recorder


def loaded(folder):
    return transformers.GPT2LMHeadModel.from_pretrained(folder)


# The average


def test_the_best_model_is_the_average_that_was_scored(tmp_path):
    best = dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    trainer, seen = build(
        tmp_path, tied_model(), {"average": 0.7}, eval_strategy="steps", eval_steps=3, **best
    )
    trainer.train()
    trainer.save_model(tmp_path / "out")
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-3")
    for model in trainer.model, loaded(tmp_path / "checkpoint-3"), loaded(tmp_path / "out"):
        assert_equal(weights(model), seen.averages[3])
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    plain, _ = build(tmp_path, loaded(tmp_path / "out"), {}, transformers.Trainer)
    assert plain.evaluate()["eval_loss"] == trainer.state.best_metric


@pytest.mark.parametrize(
    ("new_model", "rule", "options"),
    [
        (lambda: tied_model(torch.bfloat16), gs.AdamW, {"average": 0.7}),
        (lora_model, gs.AdamW, {"average": 0.7}),
        (tied_model, gs.ScheduleFreeAdamW, {}),
    ],
    ids=["bf16", "lora", "schedule-free"],
)
def test_the_live_weights_train_and_resume_as_under_the_plain_trainer(
    new_model, rule, options, tmp_path
):
    def run(folder, kind, resume=None):
        trainer, seen = build(tmp_path / folder, new_model(), options, kind, rule)
        trainer.train(resume and str(tmp_path / resume))
        return trainer, seen

    _, plain = run("plain", transformers.Trainer)
    for trainer, seen in run("a", GradstepTrainer), run("b", GradstepTrainer, "a/checkpoint-3"):
        assert_same_run(seen.runs[6], plain.runs[6])
        assert_equal(weights(trainer.model), plain.averages[6])
    with pytest.raises(ValueError, match="GradstepTrainer"):
        run("c", transformers.Trainer, "a/checkpoint-3")


def test_an_error_in_evaluation_leaves_the_live_weights_and_the_average_to_save(tmp_path):
    more = dict(compute_metrics=lambda _: 1 / 0)
    trainer, seen = build(
        tmp_path, tied_model(), {"average": 0.7}, more=more, eval_strategy="steps", eval_steps=2
    )
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.save_model(tmp_path / "out")
    assert_same_run(snapshot(trainer.model, trainer.optimizer), seen.runs[2])
    assert_equal(weights(loaded(tmp_path / "out")), seen.averages[2])


def test_the_report_reaches_the_loggers_and_only_its_summary_the_console(tmp_path, capsys):
    trainer, seen = build(tmp_path, tied_model(), {}, max_steps=2, logging_steps=2)
    trainer.train()
    summary, by_tensor = seen.logs[:2]
    assert summary["gradstep/lr"] == summary["learning_rate"] == 0.025
    assert summary["gradstep/grad_norm"] == pytest.approx(summary["grad_norm"], rel=1e-5)
    assert by_tensor == {
        f"gradstep/grad_norm/{name}": trainer.optimizer.report.tensors[name].norm
        for name, _ in trainer.model.named_parameters()
    }
    assert "gradstep/lr" in (printed := capsys.readouterr().out) and "wte" not in printed


def test_another_optimizer_is_refused(tmp_path):
    with pytest.raises(TypeError, match="needs a gradstep optimizer"):
        build(tmp_path, tied_model(), {}, rule=torch.optim.AdamW)[0].train()


# Privacy


def per_example(outputs, labels, **_):
    losses = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.mean(1)


@pytest.mark.parametrize("loss", [None, per_example], ids=["scalar", "vector"])
def test_a_private_run_and_its_resumption_equal_the_plain_loop(loss, new_privacy, tmp_path):
    def run(folder, resume=None):
        options, more = {"privacy": new_privacy(), "average": 0.7}, {"compute_loss_func": loss}
        trainer, seen = build(
            tmp_path / folder, lora_model(), options, more=more, lr_scheduler_type="constant"
        )
        trainer.train(resume and str(tmp_path / resume))
        return seen.runs[6][0][0], options["privacy"].epsilon(1e-5)

    def losses(batch):
        return loss(model(batch["input_ids"]), batch["labels"]) if loss else model(**batch).loss

    model, privacy = lora_model().train(), new_privacy()
    opt = gs.AdamW(model, lr=0.05, weight_decay=0, privacy=privacy)
    torch.manual_seed(42)  # as the Trainer does, for dropout
    for lot in privacy.lots(ROWS, steps=6, batch_size=2):
        opt.minimize(losses, lot=lot)
    for found, epsilon in run("a"), run("b", resume="a/checkpoint-3"):
        assert_equal(found, weights(model))
        assert epsilon == privacy.epsilon(1e-5)


def test_a_budget_stops_the_run_in_order_and_no_raw_loss_is_told(new_privacy, tmp_path):
    budget = gs.privacy.epsilon_for_noise(8, 1e-5, 2, 0.25), 1e-5

    def new_trainer():
        options = {"privacy": new_privacy(budget=budget)}
        return build(tmp_path, lora_model(), options, logging_steps=1)

    trainer, seen = new_trainer()
    with pytest.warns(UserWarning, match="stops after step 2"):
        result = trainer.train()
    assert result.global_step == 2 and result.metrics["gradstep/epsilon"] == budget[0]
    told = [*seen.logs, *trainer.state.log_history, result.metrics]
    assert not any({"loss", "train_loss"} & logs.keys() for logs in told)
    assert math.isnan(result.training_loss) and trainer.state.total_flos == 0
    assert seen.logs[0]["grad_norm"] == seen.logs[0]["gradstep/grad_norm"] > 0
    with pytest.raises(RuntimeError, match="past the privacy budget"):
        new_trainer()[0].train(resume_from_checkpoint=True)
    (tmp_path / "checkpoint-2" / "optimizer.pt").unlink()
    with pytest.raises(ValueError, match="forget what it has spent"):
        new_trainer()[0].train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    "argument",
    [
        {"max_grad_norm": 1.0},
        {"gradient_accumulation_steps": 2},
        {"fp16": True},
        {"include_num_input_tokens_seen": "all"},
        {"train_sampling_strategy": "sequential"},
        {"auto_find_batch_size": True},
        {"save_total_limit": 1, "metric_for_best_model": "loss"},
    ],
    ids=max,
)
def test_what_does_not_fit_privacy_is_refused_by_name(argument, new_privacy, tmp_path):
    trainer, _ = build(tmp_path, tied_model(), {"privacy": new_privacy()}, **argument)
    with pytest.raises(ValueError, match=max(argument)):
        trainer.train()


def test_a_loader_of_ones_own_is_refused_under_privacy(new_privacy, tmp_path):
    class Shuffling(GradstepTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(ROWS, batch_size=3, shuffle=True)

    trainer, _ = build(tmp_path, tied_model(), {"privacy": new_privacy()}, Shuffling)
    with pytest.raises(RuntimeError, match="draws its own lot"):
        trainer.train()


def test_the_docstrings_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.testmod(sys.modules[GradstepTrainer.__module__]).failed == 0
    assert (tmp_path / "ema" / "model.safetensors").exists()
