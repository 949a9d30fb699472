"""The models of the private benchmark, each with a batch."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def prelu_mlp(*widths: int) -> nn.Module:
    return nn.Sequential(*(nn.PReLU() if type(x) is nn.ReLU else x for x in mlp(*widths)))


def small_cnn() -> nn.Module:
    """Tramer and Boneh's."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def vgg(*stages: int, side: int = 32, norm: bool = False) -> nn.Module:
    layers = []
    for a, b in pairwise((3, *stages)):
        for channels in a, b:
            layers += [
                nn.Conv2d(channels, b, 3, padding=1),
                *[nn.GroupNorm(8, b)] * norm,
                nn.ReLU(),
            ]
        layers.append(nn.AvgPool2d(2))
    features = stages[-1] * (side >> len(stages)) ** 2
    return nn.Sequential(*layers, nn.Flatten(), mlp(features, 128, 10))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), mlp(width, 4 * width, width))

    def forward(self, x):
        heads = self.mix(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        return self.head(self.blocks(self.words(tokens) + self.places(places)).mean(1))


class Scale(torch.autograd.Function):
    """In the form that Opacus's `vmap` can run."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, gain):
        return x * gain

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, gradient):
        x, gain = context.saved_tensors
        return gradient * gain, (gradient * x).sum(0)


class Custom(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return Scale.apply(x, self.gain).relu()


class Classifier(nn.Module):
    """Takes ten of the numbers that `run` gets out of a stock model."""

    def __init__(self, model: nn.Module, run) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, x):
        return self.run(self.model, x)[:, :10]


def hugging_face(name: str, run, **settings) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(name, **settings)
    is_pair = config.is_encoder_decoder
    kind = "SpeechSeq2Seq" if name == "whisper" else "Seq2SeqLM" if is_pair else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    return Classifier(model, lambda model, x: run(model, x).logits.mean(1))


def gpt2() -> nn.Module:
    sizes = dict(n_embd=128, n_layer=2, n_head=4, n_positions=64, vocab_size=4000)
    return hugging_face("gpt2", lambda m, x: m(x, use_cache=False), **sizes, **_IDS)


def t5() -> nn.Module:
    sizes = dict(d_model=128, d_kv=32, d_ff=512, num_layers=2, num_heads=4, vocab_size=2000)
    return hugging_face("t5", lambda m, x: m(x, x > 0, decoder_input_ids=x[:, :16]), **sizes)


def whisper() -> nn.Module:
    sizes = dict(layers=2, attention_heads=4, ffn_dim=512)
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    sizes |= dict(d_model=128, max_source_positions=50, max_target_positions=32, vocab_size=2000)
    return hugging_face(
        "whisper", lambda m, x: m(x, decoder_input_ids=x[:, :16].argmax(2)), **sizes, **_IDS
    )


def mixtral() -> nn.Module:
    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, vocab_size=2000)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, num_local_experts=4)
    return hugging_face("mixtral", lambda m, x: m(x, use_cache=False), **sizes)


def from_timm(name: str, **settings) -> nn.Module:
    """Batch norm is frozen, as privacy needs."""
    import timm

    model = timm.create_model(name, num_classes=10, **settings)
    for layer in model.modules():
        layer.training = not isinstance(layer, nn.BatchNorm2d)
    return model


def packed_lstm() -> nn.Module:
    def run(layers, x):
        lengths = x[:, 0] % x.shape[1] + 1
        packed = pack_padded_sequence(layers[0](x), lengths, True, enforce_sorted=False)
        return layers[1](packed)[1][0][0]

    return Classifier(nn.ModuleList([nn.Embedding(2000, 128), nn.LSTM(128, 256)]), run)


_IDS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=1, decoder_start_token_id=1)

MODELS = {
    "MLP": lambda: (mlp(784, 1024, 1024, 10), torch.randn(256, 784)),
    "small CNN": lambda: (small_cnn(), torch.rand(256, 1, 28, 28)),
    "CIFAR-sized CNN": lambda: (vgg(32, 64, 128), torch.randn(64, 3, 32, 32)),
    "small transformer": lambda: (Transformer(8000, 64, 256, 4), torch.randint(8000, (32, 64))),
}
OTHER_MODELS = {
    "deep narrow MLP": lambda: (mlp(50, *[200] * 8, 10), torch.randn(500, 50)),
    "CNN with group norm": lambda: (vgg(24, 48, side=40, norm=True), torch.randn(50, 3, 40, 40)),
    "wide CNN on few pixels": lambda: (vgg(96, 192, side=8), torch.randn(100, 3, 8, 8)),
    "narrow transformer": lambda: (Transformer(500, 150, 96, 3), torch.randint(500, (20, 150))),
}
# These layers have no code of their own, in gradstep or in Opacus.
GENERAL_MODELS = {
    "small MLP with PReLU": lambda: (prelu_mlp(30, 60, 60, 10), torch.randn(16, 30)),
    "MLP with PReLU": lambda: (prelu_mlp(500, 700, 700, 10), torch.randn(128, 500)),
    "the same, at 8 times the batch": lambda: (
        prelu_mlp(500, 700, 700, 10),
        torch.randn(1024, 500),
    ),
    "MLP with a custom function": lambda: (
        nn.Sequential(nn.Linear(500, 700), Custom(700), mlp(700, 700, 10)),
        torch.randn(128, 500),
    ),
}
STOCK_MODELS = {
    "GPT-2": lambda: (gpt2(), torch.randint(4000, (16, 48))),
    "T5": lambda: (t5(), torch.randint(2000, (16, 48)) * (torch.arange(48) < 44)),
    "Whisper": lambda: (whisper(), torch.randn(16, 80, 100)),
    "Mixtral": lambda: (mixtral(), torch.randint(2000, (16, 48))),
    "ResNet-18": lambda: (from_timm("resnet18", zero_init_last=False), torch.randn(16, 3, 64, 64)),
    "Swin": lambda: (
        from_timm("swin_tiny_patch4_window7_224", img_size=56, depths=(2, 2), num_heads=(3, 6)),
        torch.randn(8, 3, 56, 56),
    ),
    "bags of items": lambda: (
        nn.Sequential(nn.EmbeddingBag(10_000, 64), mlp(64, 256, 10)),
        torch.randint(10_000, (256, 20)),
    ),
    "packed LSTM": lambda: (packed_lstm(), torch.randint(2000, (32, 30))),
}
