import pytest
import torch
from neighbour_models import assert_same_run, snapshot, weights

import gradstep as gs

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def forget_settings():
    """Accelerate, which the Trainer runs on, keeps its settings in singletons."""
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def fit(folder, build=None, by_class=None, dtype=torch.float32, resume=None, **options):
    torch.manual_seed(0 if resume is None else 1)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).to(dtype)
    tokens = torch.randint(32, (24, 6), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        max_steps=6,
        warmup_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=3,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        optimizers=(build and build(model), None),
        optimizer_cls_and_kwargs=by_class,
    )
    trainer.train(resume_from_checkpoint=resume)
    return model, trainer.optimizer


def assert_near(ours, theirs):
    torch.testing.assert_close(weights(ours[0]), weights(theirs[0]), rtol=1e-4, atol=1e-5)


def test_our_clipping_stands_in_for_the_trainers(tmp_path):
    ours = fit(tmp_path, lambda m: gs.AdamW(m, lr=0.01, clip_norm=0.1), max_grad_norm=0)
    theirs = fit(tmp_path, lambda m: torch.optim.AdamW(m.parameters(), lr=0.01), max_grad_norm=0.1)
    assert_near(ours, theirs)


def test_the_trainer_builds_our_class_with_its_own_groups(tmp_path):
    ours, theirs = (
        fit(tmp_path, by_class=(package.AdamW, {"lr": 0.01}), weight_decay=0.1)
        for package in (gs, torch.optim)
    )
    assert_near(ours, theirs)
    assert ours[1].optimizer.updates == 6


def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    def build(model):
        return gs.AdamW(model, lr=0.01, average=0.9)

    dtype = torch.bfloat16
    unbroken = fit(tmp_path, build, dtype=dtype)
    resumed = fit(tmp_path / "again", build, dtype=dtype, resume=str(tmp_path / "checkpoint-3"))
    assert_same_run(snapshot(*resumed), snapshot(*unbroken))


def test_a_callable_rate_is_refused_because_the_trainer_adds_a_scheduler(tmp_path):
    with pytest.raises(RuntimeError, match="scheduler"):
        fit(tmp_path, lambda m: gs.AdamW(m, lr=gs.schedules.cosine(0.01, 6)))
