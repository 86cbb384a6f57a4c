import torch
import transformers
from torch import nn


def randomised(model):
    """As initialised, biases are zero and norms do nothing, which would hide a dropped operand."""
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            is_statistic = name.endswith(("running_mean", "running_var"))
            is_parameter = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            if (is_statistic or is_parameter) and (tensor == tensor.flatten()[:1]).all():
                tensor.add_(torch.empty_like(tensor).uniform_(-0.3, 0.3))
    return model


def mlp():
    layers = nn.Linear(24, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 8)
    return randomised(nn.Sequential(*layers)).eval()


class Residual(nn.Module):
    """A ResNet block, with batch norms that are far from the identity."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(8, 16, 3, padding=1, bias=False)
        self.second = nn.Conv2d(16, 8, 1)
        self.norms = nn.ModuleList([nn.BatchNorm2d(16), nn.BatchNorm2d(8)])
        for norm in self.norms:
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
        self.eval()

    def forward(self, image):
        hidden = self.norms[0](self.first(image)).relu_()
        hidden = self.norms[1](self.second(hidden))
        hidden += image
        return torch.relu(hidden)


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    return randomised(transformers.BertModel(config)).eval()


def gpt2():
    tokens = {"vocab_size": 99, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(
        n_embd=32, n_layer=2, n_head=2, initializer_range=0.3, **tokens
    )
    return randomised(transformers.GPT2LMHeadModel(config)).eval()


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2])
    return randomised(transformers.ResNetModel(config)).eval()


def assert_same(actual, expected):
    """Whole models are held to float32's rounding, relative to the size of their output."""
    scale = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * scale, equal_nan=True)
