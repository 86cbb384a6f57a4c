"""A model with one of each thing that a stored file can hold. The stored samples are of it."""

import json

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import primcache


class Mixed(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.words, self.places = nn.Embedding(37, width), nn.Embedding(9, width)
        self.filter = nn.Conv1d(width, 32, 3, padding=1)
        self.depthwise = nn.Conv1d(32, 32, 3, padding=1, groups=32)
        self.norm, self.transposed = nn.BatchNorm1d(32), Conv1D(width, 32)
        self.head = nn.Linear(width, 37)
        self.head.weight = self.words.weight
        self.register_buffer("positions", torch.arange(9), persistent=False)

    def forward(self, tokens):
        states = self.words(tokens) + self.places(self.positions[: tokens.shape[1]])
        states = self.norm(self.depthwise(self.filter(states.mT)))
        return self.head(self.transposed(states.mT.contiguous()))


TOKENS = torch.tensor([[0, 36, 5, 17, 16, 5, 31]])


def frozen(dtype=torch.float32, **options):
    model = Mixed().eval()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5)
        model.transposed.weight.normal_(0, 0.2)
    return primcache.optimize(model.to(dtype), freeze=True, **options)


def on_meta(make=Mixed, *arguments):
    with torch.device("meta"):
        return make(*arguments)


def split(content):
    """A safetensors file's header and data."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def joined(header, data):
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data
