"""Small models of many kinds. Each comes with the matrices that Muon must not get."""

from itertools import pairwise

import peft
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations

SIZES = dict(hidden_size=8, intermediate_size=12, num_hidden_layers=2, num_attention_heads=2)
TEXT = SIZES | dict(vocab_size=12, num_key_value_heads=2)


def holder(**parts):
    """A module with these children and parameters, in this order. A shape is a parameter."""
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)
    return module


def blocks(**others):
    def block():
        return holder(qkv=nn.Linear(8, 24), output=nn.Linear(8, 8), norm=nn.LayerNorm(8), **others)

    return nn.ModuleList([block(), block()])


def perceptron(*widths):
    return nn.Sequential(*(x for n in pairwise(widths) for x in (nn.Linear(*n), nn.ReLU())))


def gpt2():
    config = hf.GPT2Config(vocab_size=12, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return hf.GPT2LMHeadModel(config), ["wte", "wpe"]


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), ["embed_tokens", "lm_head"]


def mixtral():
    config = hf.MixtralConfig(**TEXT, num_local_experts=3)
    return hf.MixtralForCausalLM(config), ["embed_tokens", "lm_head"]


def experts_with_biases():
    config = hf.GptOssConfig(**TEXT, num_local_experts=4, head_dim=4)
    return hf.GptOssForCausalLM(config), ["embed_tokens", "lm_head", "*_bias"]


def bert():
    config = hf.BertConfig(**SIZES, vocab_size=12, max_position_embeddings=8)
    return hf.BertForPreTraining(config), ["embeddings", "seq_relationship"]


def t5():
    config = hf.T5Config(vocab_size=12, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(config), ["shared", "relative_attention_bias"]


def vit():
    config = hf.ViTConfig(**SIZES, image_size=4, patch_size=2, num_labels=3)
    return hf.ViTForImageClassification(config), ["embeddings", "classifier"]


def resnet18():
    sizes = dict(embedding_size=4, hidden_sizes=[4, 6, 8, 10], depths=[2] * 4, num_labels=3)
    config = hf.ResNetConfig(**sizes, layer_type="basic")
    return hf.ResNetForImageClassification(config), ["classifier"]


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj", "embed_tokens"])
    return peft.get_peft_model(llama()[0], config), ["embed_tokens", "lm_head"]


def lora_classifier():
    model = hf.LlamaForSequenceClassification(hf.LlamaConfig(**TEXT, num_labels=3))
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], task_type="SEQ_CLS")
    return peft.get_peft_model(model, config), ["embed_tokens", "modules_to_save"]


def nanogpt():
    body = nn.ModuleDict(dict(wte=nn.Embedding(12, 8), wpe=nn.Embedding(8, 8), h=blocks()))
    model = holder(transformer=body, lm_head=nn.Linear(8, 12, bias=False))
    body.wte.weight = model.lm_head.weight
    return model, ["wte", "wpe"]


def head_before_the_blocks():
    return holder(tok=nn.Embedding(12, 8), out=nn.Linear(8, 12), layers=blocks()), ["tok", "out"]


def timm_vit():
    tables = dict(cls_token=(1, 1, 8), pos_embed=(1, 4, 8), registers_token=(2, 8))
    layers = nn.Sequential(*blocks(relative_position_bias_table=(9, 2), gamma_1=(8, 1, 1)))
    patches = holder(proj=nn.Conv2d(3, 8, 2, 2))
    model = holder(**tables, patch_embed=patches, blocks=layers, head=nn.Linear(8, 3))
    return model, [*tables, "patch_embed", "*_table", "gamma_1", "head"]


def convolutions():
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LayerNorm([4, 2, 2]), nn.Conv1d(4, 4, 3))
    return holder(features=features, top=perceptron(4, 5, 3)), ["features.1", "top.2"]


def a_layer_as_wide_as_the_vocabulary():
    return nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12), nn.Linear(12, 3)), ["0", "2"]


def regression():
    return perceptron(4, 5, 5, 1), ["4"]


def several_heads():
    heads = nn.ModuleDict(dict(a=nn.Linear(5, 2), b=perceptron(5, 5, 3)))
    model = holder(heads=heads, body=perceptron(4, 5), actor=nn.Linear(5, 2), v=nn.Linear(5, 2))
    return model, ["heads.a", "heads.b.2", "actor", "v"]


def lstm():
    model = holder(decoder=nn.Linear(8, 12), rnn=nn.LSTM(8, 8, 2), encoder=nn.Embedding(12, 8))
    return model, ["decoder", "encoder"]


def attention():
    layer = nn.MultiheadAttention(8, 2, add_bias_kv=True)
    body = nn.Transformer(8, 2, 1, 1, 12, batch_first=True)
    return holder(pool=layer, body=body, fc=nn.Linear(8, 3)), ["bias_k", "bias_v", "fc"]


def parametrized():
    model = nn.Sequential(
        parametrizations.weight_norm(nn.Embedding(12, 4)),
        parametrizations.weight_norm(nn.Conv1d(4, 4, 3)),
        parametrizations.spectral_norm(nn.Linear(4, 4)),
        parametrizations.weight_norm(nn.Linear(4, 3)),
    )
    return model, ["0", "original0", "3"]


def autoencoder():
    return nn.Sequential(perceptron(6, 4, 2), perceptron(2, 4, 6)), ["1.2"]


def wrapped():
    return nn.Sequential(holder(a=nn.Linear(4, 4), b=nn.Linear(4, 3))), ["b"]


MODELS = [
    gpt2, llama, mixtral, experts_with_biases, bert, t5, vit, resnet18, lora, lora_classifier,
    nanogpt, head_before_the_blocks, timm_vit, convolutions, a_layer_as_wide_as_the_vocabulary,
    regression, several_heads, lstm, attention, parametrized, autoencoder, wrapped,
]  # fmt: skip
