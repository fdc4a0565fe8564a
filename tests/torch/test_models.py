"""Small models of real architectures, with changing shapes. No op may be left to eager mode."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 99}


def assert_agrees(result, expected):
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    assert (result - expected).norm() <= 1e-5 * expected.norm()


def test_bert_on_padded_batches(compile_):
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **SMALL)).eval()
    function = compile_(model, fullgraph=True)
    for batch, length in [(2, 7), (3, 12), (4, 9)]:
        ids = torch.randint(99, (batch, length))
        mask = (torch.arange(length) < torch.randint(1, length, (batch, 1))).long()
        assert_agrees(function(ids, mask).last_hidden_state, model(ids, mask).last_hidden_state)


@pytest.mark.parametrize(("cache", "freezing"), [("dynamic", True), ("static", False)])
def test_llama_generates(cache, freezing):
    config = transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=2, **SMALL)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[5, 6, 7]])

    def logits():
        settings = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 6}
        result = model.generate(prompt, max_new_tokens=6, cache_implementation=cache, **settings)
        return torch.cat(result.logits)

    expected = logits()
    model.forward = torch.compile(model.forward, backend="graphc", options={"freezing": freezing})
    assert_agrees(logits(), expected)


def test_whispers_encoder(compile_):
    heads = {"encoder_attention_heads": 2, "encoder_ffn_dim": 64, "max_source_positions": 20}
    config = transformers.WhisperConfig(d_model=32, encoder_layers=1, **heads)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config).eval()
    x = torch.randn(2, 80, 40)
    assert_agrees(compile_(model, fullgraph=True)(x)[0], model(x)[0])


def resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10)


def mobilenet():
    return nn.Sequential(*timm.create_model("mobilenetv3_small_100").blocks[:2], nn.Hardswish())


def vit():
    return torchvision.models.VisionTransformer(32, 8, 1, 2, 32, 64)


@pytest.mark.parametrize(
    ("make", "shapes", "freezing"),
    [
        (resnet, [(1, 3, 64, 64)], False),
        (resnet, [(2, 3, 64, 48)], True),
        (mobilenet, [(2, 16, 20, 20), (3, 16, 31, 24), (2, 16, 18, 45)], True),
        (vit, [(2, 3, 32, 32), (3, 3, 32, 32), (5, 3, 32, 32)], False),
    ],
)
def test_image_models(make, shapes, freezing):
    model = make().eval()
    # Some start as zeros or ones, which would hide mistakes.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.uniform_(0.5, 1.5)
    function = torch.compile(
        model, backend="graphc", options={"freezing": freezing}, fullgraph=True
    )
    for shape in shapes:
        x = torch.randn(shape)
        assert_agrees(function(x), model(x))


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_torchs_own_encoder_layer(norm_first, activation):
    layer = nn.TransformerEncoderLayer(
        32, 4, 64, activation=activation, batch_first=True, norm_first=norm_first
    )
    for parameter in layer.eval().parameters():
        parameter.normal_(0, 0.3)
    x, future = torch.randn(2, 5, 32), torch.ones(5, 5, dtype=torch.bool).triu(1)
    function = torch.compile(layer, backend="graphc", fullgraph=True)
    for masks in [(None, None), (None, future[2:4]), (future, future[2:4])]:
        assert_agrees(function(x, *masks), layer(x, *masks))
