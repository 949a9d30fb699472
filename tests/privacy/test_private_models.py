"""Stock models, unedited, against a loop over examples."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from private_support import (
    Recorder,
    assert_near,
    check_against_loop,
    clipped_sum,
    example_gradients,
)
from torch import nn

import gradstep as gs

SIZES = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
TOKENS = dict(vocab_size=11, bos_token_id=1, eos_token_id=1)
LENGTH = 6


def gpt2():
    config = hf.GPT2Config(n_positions=8, n_embd=16, n_layer=2, n_head=2, **TOKENS)
    return hf.GPT2LMHeadModel(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **TOKENS, num_key_value_heads=1))


def lora():
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), settings)


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, **TOKENS))


def token_losses(model, tokens, mask):
    logits = model(input_ids=tokens, attention_mask=mask).logits[:, :-1]
    return F.cross_entropy(logits.mT, tokens[:, 1:], reduction="none") * mask[:, 1:]


@pytest.mark.parametrize("examples", [4, LENGTH])
@pytest.mark.parametrize("make", [gpt2, llama, lora, bert])
def test_language_models(make, examples):
    tokens, mask = torch.randint(11, (examples, LENGTH)), torch.ones(examples, LENGTH).long()
    mask[1, 4:] = 0
    losses_of = lambda *arguments: token_losses(*arguments).sum(1)  # noqa: E731
    check_against_loop(make().eval(), losses_of, tokens, mask, tolerance=1e-4)


@pytest.mark.parametrize("make", [gpt2, llama, lora, bert])
def test_batches_of_other_sizes_and_lengths_are_not_probed_again(make, monkeypatch):
    probes, probe = [], gs.privacy.ownership.probe
    monkeypatch.setattr(gs.privacy.ownership, "probe", lambda tape: probes.append(1) or probe(tape))
    model = make().eval()
    opt = Recorder(model, clip=0.5)
    losses_of = lambda *arguments: token_losses(*arguments).sum(1)  # noqa: E731
    for shape in (5, 4), (4, 8), (3, 3):
        batch = torch.randint(11, shape), torch.ones(shape).long()
        expected = clipped_sum(example_gradients(model, losses_of, *batch), 0.5)
        assert_near(opt.sum_of(losses_of(model, *batch)), expected, 1e-4)
    assert len(probes) == 1


def class_losses(model, x, y):
    return F.cross_entropy(model(x).logits, y, reduction="none")


def test_vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=8, patch_size=4))
    images, labels = torch.randn(4, 3, 8, 8), torch.randint(2, (4,))
    check_against_loop(model, class_losses, images, labels, tolerance=1e-4)


def test_beit_with_as_many_examples_as_positions():
    config = hf.BeitConfig(**SIZES, image_size=8, patch_size=4, use_relative_position_bias=True)
    model = hf.BeitForImageClassification(config).eval()
    images, labels = torch.randn(5, 3, 8, 8), torch.randint(2, (5,))
    check_against_loop(model, class_losses, images, labels, tolerance=1e-4)


def test_a_batch_norm_of_constants_is_no_obstacle():
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

    model = nn.Sequential(nn.Conv2d(1, 2, 2), DetrFrozenBatchNorm2d(2), nn.Flatten())
    check_against_loop(model, lambda m, x: m(x).square().sum(1), torch.randn(4, 1, 3, 3))


def test_bert_as_a_classifier():
    model = hf.BertForSequenceClassification(hf.BertConfig(**SIZES, **TOKENS)).eval()
    tokens, labels = torch.randint(11, (LENGTH, LENGTH)), torch.randint(2, (LENGTH,))
    check_against_loop(model, class_losses, tokens, labels, tolerance=1e-4)


@pytest.mark.parametrize("in_a_lot", [False, True])
def test_one_loss_for_each_token_is_refused(in_a_lot):
    model, tokens = gpt2(), torch.randint(11, (4, LENGTH))
    privacy = gs.Privacy(examples=4, lot_size=4, clip=1, noise=1)
    opt, before = gs.SGD(model, privacy=privacy), model.lm_head.weight.clone()
    if in_a_lot:
        (tokens,) = next(privacy.lots(tokens, steps=1))
    opt.backward(token_losses(model, tokens, torch.ones_like(tokens)).flatten())
    with pytest.raises(RuntimeError, match="20 losses"):
        opt.step()
    assert privacy.epsilon(1e-5) == 0 and torch.equal(model.lm_head.weight, before)


def test_a_gan_with_a_private_discriminator():
    generator = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Unflatten(1, (2, 4)))
    critic = nn.Sequential(nn.Conv1d(2, 3, 2), nn.LeakyReLU(), nn.Flatten(), nn.Linear(9, 1))
    g_opt, d_opt = gs.Adam(generator), Recorder(critic, clip=0.5)

    def losses_of(critic, real, fake):
        return (F.softplus(-critic(real)) + F.softplus(critic(fake)))[:, 0]

    for _ in range(2):
        assert g_opt.minimize(F.softplus(-critic(generator(torch.randn(9, 3)))).mean()).applied
        real, fake = torch.randn(6, 2, 4), generator(torch.randn(6, 3))
        expected = clipped_sum(example_gradients(critic, losses_of, real, fake.detach()), 0.5)
        assert_near(d_opt.sum_of(losses_of(critic, real, fake)), expected)
