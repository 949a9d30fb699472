"""Stock models, unedited, against a loop over examples."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from private_support import (
    FORMS,
    Engine,
    Net,
    Recorder,
    assert_near,
    check_against_loop,
    clipped_sum,
    example_gradients,
    norm,
)
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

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
    options = dict(tolerance=1e-4, with_checks=examples == LENGTH)
    check_against_loop(make().eval(), losses_of, tokens, mask, **options)


@pytest.mark.parametrize("make", [gpt2, llama, lora, bert])
def test_batches_of_other_sizes_and_lengths_are_not_probed_again(make, probes):
    model = make().eval()
    engine = Engine(model, clip=0.5)
    losses_of = lambda *arguments: token_losses(*arguments).sum(1)  # noqa: E731
    for shape in (5, 4), (4, 8), (3, 3):
        batch = torch.randint(11, shape), torch.ones(shape).long()
        expected = clipped_sum(example_gradients(model, losses_of, *batch), 0.5)
        assert_near(engine.sum_of(losses_of(model, *batch)), expected, 1e-4)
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


@pytest.mark.filterwarnings("error:.*no fast path")
def test_resnet_18_with_its_batch_norm_in_eval_mode():
    """Case 51."""
    sizes = dict(embedding_size=4, hidden_sizes=[4, 4, 8, 8], depths=[2] * 4, layer_type="basic")
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))
    model(torch.randn(16, 3, 32, 32))  # public data, which moves the running statistics
    images, labels = torch.randn(4, 3, 32, 32), torch.randint(2, (4,))
    check_against_loop(model.eval(), class_losses, images, labels, tolerance=1e-4)
    opt, data = Recorder(model, 4, 1), TensorDataset(images, labels)
    opt.sum_of(lambda batch: class_losses(model, *batch), data)
    model.train()
    with pytest.raises(RuntimeError, match="batch norm in training mode"):
        opt.sum_of(lambda batch: class_losses(model, *batch), data)


def t5():
    sizes = dict(d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=11, **sizes, decoder_start_token_id=0)
    )


def pad(examples):
    tokens = pad_sequence(examples, batch_first=True)
    return dict(input_ids=tokens, attention_mask=(tokens > 0).long())


def sum_over_texts(model, losses_of, texts):
    examples = (next(example_gradients(model, losses_of, text[None])) for text in texts)
    return clipped_sum(examples, 0.5)


@pytest.mark.filterwarnings("error:.*no fast path")
@pytest.mark.parametrize("form", FORMS)
def test_t5_on_padded_texts(form):
    def losses_of(model, tokens):
        labels = tokens.masked_fill(tokens == 0, -100)
        logits = model(tokens, attention_mask=(tokens > 0).long(), labels=labels).logits
        return F.cross_entropy(logits.mT, labels, reduction="none").sum(1)

    model, texts = t5().eval(), [torch.randint(1, 11, (n,)) for n in (3, 6, 2, 5, 5, 4)]
    function = lambda batch: losses_of(model, batch["input_ids"])  # noqa: E731
    found = Recorder(model, 6, 0.5).sum_of(function, texts, form, collate_fn=pad)
    assert_near(found, sum_over_texts(model, losses_of, texts), 1e-4)
    if form == "minimize":  # with dropout
        Recorder(model.train(), 6, 0.5).sum_of(function, texts, collate_fn=pad)


def test_whisper_has_fast_paths_and_is_probed_once(probes):
    sizes = dict(layers=1, attention_heads=2, ffn_dim=8)
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    sizes |= dict(num_mel_bins=4, d_model=8, max_source_positions=5, max_target_positions=8)
    config = hf.WhisperConfig(**sizes, **TOKENS, pad_token_id=0, decoder_start_token_id=1)
    engine = Engine(model := hf.WhisperForConditionalGeneration(config).eval(), 0.5)

    def losses_of(model, sound, tokens):
        logits = model(sound, decoder_input_ids=tokens).logits
        return F.cross_entropy(logits.mT, tokens, reduction="none").sum(1)

    for examples, length in (5, 4), (3, 7):
        batch = torch.randn(examples, 4, 10), torch.randint(11, (examples, length))
        expected = clipped_sum(example_gradients(model, losses_of, *batch), 0.5)
        assert_near(engine.sum_of(losses_of(model, *batch)), expected, 1e-4)
    assert len(probes) == 1 and not engine.slow


@pytest.mark.parametrize("collate", [None, pad])
def test_a_models_own_scalar_loss_is_run_on_each_example_alone(collate):
    def loss_of(model, tokens):
        return model(tokens, labels=tokens).loss

    model, texts = gpt2().eval(), [torch.randint(1, 11, (n,)) for n in (3, 6, 2, 5)]
    function = lambda batch: loss_of(model, batch["input_ids"] if collate else batch)  # noqa: E731
    found = Recorder(model, 4, 0.5).sum_of(function, texts, collate_fn=collate)
    assert_near(found, sum_over_texts(model, loss_of, texts), 1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_gpt2_padded_on_the_left_needs_positions(form):
    """Case 40."""

    def losses_of(model, tokens, counts_padding=False):
        mask = (tokens > 0).long()
        positions = None if counts_padding else (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(tokens, attention_mask=mask, position_ids=positions).logits[:, :-1]
        return (F.cross_entropy(logits.mT, tokens[:, 1:], reduction="none") * mask[:, :-1]).sum(1)

    model, texts = gpt2().eval(), [torch.randint(1, 11, (n,)) for n in (3, 8, 2, 3, 4)]
    options = dict(collate_fn=lambda x: pad_sequence(x, batch_first=True, padding_side="left"))
    opt = Recorder(model, 5, 0.5)
    with pytest.raises(RuntimeError, match="padding"):
        opt.sum_of(lambda tokens: losses_of(model, tokens, True), texts, form, **options)
    found = opt.sum_of(lambda tokens: losses_of(model, tokens), texts, form, **options)
    assert_near(found, sum_over_texts(model, losses_of, texts), 1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_llama_on_one_packed_row_is_refused(form):
    """Case 42."""
    model = llama()

    def function(tokens):
        return model(tokens.view(1, -1), labels=tokens.view(1, -1)).loss.expand(len(tokens))

    with pytest.raises(RuntimeError, match="examples mix"):
        Recorder(model, 5, 1).sum_of(function, torch.randint(11, (5, 4)), form)


@pytest.mark.filterwarnings("error:.*no fast path")
def test_a_recommender_on_bags_of_items():
    def losses_of(model, items, offsets=None):
        return F.softplus(model.head(model.bags(items, offsets)))[:, 0]

    def collate(bags):
        return torch.cat(bags), torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)

    model = Net(bags=nn.EmbeddingBag(20, 4), head=nn.Linear(4, 1))
    bags = [torch.randint(20, (n,)) for n in (3, 1, 7, 2, 2, 5)]
    found = Recorder(model, 6, 0.5).sum_of(lambda b: losses_of(model, *b), bags, collate_fn=collate)
    assert_near(found, sum_over_texts(model, losses_of, bags))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(8, 8), nn.SiLU())
        self.first = nn.Conv2d(1, 8, 3, padding=1)
        self.down = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, 2, 1))
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)
        self.up = nn.Sequential(nn.Dropout2d(0.1), nn.ConvTranspose2d(8, 8, 4, 2, 1))
        self.last = nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, x, t):
        angles = t[:, None] * torch.logspace(0, -2, 4, dtype=x.dtype)
        skip = (
            self.first(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        )
        tokens = (low := self.down(skip)).flatten(2).mT
        low = low + self.attention(tokens, tokens, tokens)[0].mT.view_as(low)
        return self.last(torch.cat([skip, self.up(low)], 1))


def denoising_losses(model, x, t, noise):
    kept = (1 - t / 100).to(x.dtype).view(-1, 1, 1, 1)
    return (model(kept.sqrt() * x + (1 - kept).sqrt() * noise, t) - noise).square().mean((1, 2, 3))


def test_a_diffusion_unet():
    model, (x, noise) = UNet(), torch.randn(2, 6, 1, 8, 8)
    check_against_loop(model.eval(), denoising_losses, x, torch.randint(100, (6,)), noise)

    def drawing(x):
        return denoising_losses(model, x, torch.randint(100, (len(x),)), torch.randn_like(x))

    assert 0 < norm(Recorder(model.train(), 6, 0.5).sum_of(drawing, x)) <= 3


@pytest.mark.parametrize("form", FORMS)
def test_one_loss_for_each_token_is_refused(form):
    model, tokens = gpt2(), torch.randint(11, (4, LENGTH))
    opt = Recorder(model, 4, 1)
    with pytest.raises(RuntimeError, match="20 losses"):
        opt.sum_of(lambda x: token_losses(model, x, torch.ones_like(x)).flatten(), tokens, form)
    assert opt.privacy.epsilon(1e-5) == 0 == opt.updates


@pytest.mark.parametrize("form", FORMS)
def test_a_gan_with_a_private_discriminator(form):
    generator = nn.Sequential(nn.Linear(3, 8), nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2))
    critic = nn.Sequential(nn.Conv1d(2, 3, 2), nn.LeakyReLU(), nn.Flatten(), nn.Linear(9, 1))
    g_opt, d_opt, fakes = gs.Adam(generator), Recorder(critic, 6, clip=0.5), []

    def losses_of(critic, real, fake):
        return (F.softplus(-critic(real)) + F.softplus(critic(fake)))[:, 0]

    def function(real):
        fakes.append(generator(torch.randn(len(real), 3)))
        return losses_of(critic, real, fakes[-1])

    for steps in 1, 2:
        assert g_opt.minimize(F.softplus(-critic(generator(torch.randn(9, 3)))).mean()).applied
        fakes.clear()
        found = d_opt.sum_of(function, real := torch.randn(6, 2, 4), form)
        fake = next(x for x in fakes if len(x) == 6)  # the others are the check's
        examples = example_gradients(critic, losses_of, real, fake.detach())
        assert_near(found, clipped_sum(examples, 0.5))
        assert generator[2].num_batches_tracked == 2 * steps
